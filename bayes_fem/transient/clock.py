"""A user's inputs that depend on time, as UFL objects that follow one clock."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.derived import Derived
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.parallel import failing_together
from bayes_fem.transient.history import at_time, parameters_of

_SYMBOLIC = ufl.Form, ufl.core.expr.Expr


def mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    """Some inputs, in lists, mappings and walls, with a change made to each."""
    if isinstance(item, Mapping):
        return {key: mapped(value, change) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(mapped(each, change) for each in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type) and not callable(item):
        return dataclasses.replace(item, **mapped(vars(item), change))
    return change(item)


def terminals(item: Any) -> list[fem.Constant | fem.Function]:
    """The Constants and Functions in some inputs, in the same order on all ranks."""
    found: set[Any] = set()

    def look(each: Any) -> Any:
        if isinstance(each, _SYMBOLIC):
            found.update(ufl.algorithms.extract_type(each, (fem.Constant, fem.Function)))
        return each

    mapped(item, look)
    return sorted(found, key=lambda each: (type(each).__name__, each.count()))


def replaced(item: Any, changes: Mapping[Any, Any]) -> Any:
    """Some inputs with other Constants and Functions in them."""
    return mapped(
        item, lambda each: ufl.replace(each, changes) if isinstance(each, _SYMBOLIC) else each
    )


class Clock:
    """Sets the time in all the inputs that depend on it. All methods are collective.

    Attributes:
        time: The Constant that holds it.
    """

    def __init__(self, mesh: Mesh, time: fem.Constant) -> None:
        self.time, self._mesh = time, mesh
        self.time.value = 0.0
        self._updates: dict[int, Callable[[float], None]] = {}

    def set(self, time: float) -> None:
        """Give every input its value at a time."""
        if float(self.time.value) != time:
            self.time.value = time
            for update in self._updates.values():
                update(time)

    def moves(self, item: Any) -> bool:
        """Whether any of some inputs follows the clock."""
        return any(each is self.time or id(each) in self._updates for each in terminals(item))

    def following(self, item: Any, V: fem.FunctionSpace, name: str, above: float = -np.inf) -> Any:
        """Some inputs, with each function of (t) as a Constant, and each of (x, t) on V."""

        def change(field: Any) -> Any:
            if "t" not in (names := parameters_of(field)):
                return field
            if names[-1] != "t" or len(names) > 2:
                raise InputError(f"{name} must be a function of (x), (t) or (x, t), not of {names}")
            target = fem.Constant(self._mesh, 0.0) if len(names) == 1 else fem.Function(V)
            places = (
                np.zeros((3, 1))
                if len(names) == 1
                else user_coordinates(V.mesh, fields.node_coordinates(V).T)
            )

            def update(time: float) -> None:
                now, label = at_time(field, time), f"{name} at t = {time:g}"
                with failing_together(self._mesh.comm):
                    found = fields.sampled(now if callable(now) else lambda x: now, places, label)
                    if found.min(initial=np.inf) <= above:
                        raise InputError(f"{label} falls to {found.min():.6g}")
                if len(names) == 1:
                    target.value = found[0]
                else:
                    target.x.array[:] = found

            update(float(self.time.value))
            self._updates[id(target)] = update
            return target

        return mapped(item, change)

    def updating(self, function: Derived) -> None:
        """Compute a Function again at each time, after the inputs that were added before."""
        self._updates[id(function)] = lambda _: function.update()

    def driving(self, condition: fem.DirichletBC, value: Any, V: fem.FunctionSpace) -> None:
        """Keep a Dirichlet condition, which has a copy of a value, equal to that value."""

        def update(time: float) -> None:
            condition.g.x.array[:] = fields.interpolated(
                V, value, f"a wall's value at t = {time:g}"
            ).x.array

        self._updates[id(condition)] = update
