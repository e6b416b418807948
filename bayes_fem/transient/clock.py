"""A user's inputs that depend on time, as UFL objects that follow one clock."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.errors import InputError
from bayes_fem.fem import cutting, fields
from bayes_fem.fem.derived import Derived
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.parallel import failing_together
from bayes_fem.pde.interpolation import compiled_at_nodes
from bayes_fem.transient import formulas
from bayes_fem.transient.events import Formula, OpaqueInput
from bayes_fem.transient.history import parameters_of
from bayes_fem.transient.survey import Input, Slab, Survey

_SYMBOLIC = ufl.Form, ufl.core.expr.Expr
_SURVEYS_KEPT = 4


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
        self._inputs: list[Input] = []
        self._surveys: dict[tuple[float, int], Survey] = {}
        self._slab: Slab | None = None

    def set(self, time: float, slab: Slab | None = None) -> None:
        """Give every input its value at a time; a crowded one that of its polynomial on a slab."""
        if float(self.time.value) != time or slab is not self._slab:
            self.time.value, self._slab = time, slab
            for update in self._updates.values():
                update(time)

    def survey(self, end: float, scrutiny: int = 1) -> Survey:
        """That of all the inputs, from t = 0 to `end`."""
        found = self._surveys.pop((end, scrutiny), None)
        found = found or Survey(self._inputs, end, scrutiny, self._mesh.comm)
        self._surveys = dict([*self._surveys.items(), ((end, scrutiny), found)][-_SURVEYS_KEPT:])
        return found

    def moves(self, item: Any) -> bool:
        """Whether any of some inputs follows the clock."""
        return any(each is self.time or id(each) in self._updates for each in terminals(item))

    def following(self, item: Any, V: fem.FunctionSpace, name: str, above: float = -np.inf) -> Any:
        """Some inputs, with each function of (t) as a Constant, and each of (x, t) on V.

        In a UFL expression, a weight that travels is put on V too, so that it can be projected.
        On the nodes of V that costs accuracy, unless the weight has jumps anyway.
        """
        only_jumps = not V.ufl_element().is_quadrature

        def weight(formula: Formula) -> fem.Function:
            given = Input(formula, fields.node_coordinates(V).T, name, True, above > -np.inf)
            return self._filled(fem.Function(V), given, -np.inf)

        def change(field: Any) -> Any:
            if "t" in parameters_of(field):
                given = self._input(field, V, name, True, above > -np.inf)
                is_uniform = parameters_of(field) == ("t",)
                target = fem.Constant(self._mesh, 0.0) if is_uniform else fem.Function(V)
                return self._filled(target, given, above)
            is_scalar = isinstance(field, ufl.core.expr.Expr) and not field.ufl_shape
            if is_scalar and formulas.travels(field, self.time, only_jumps):
                with suppress(OpaqueInput):
                    return formulas.with_weights(field, self.time, weight)
            self.watch(field, V, name)
            return field

        return mapped(item, change)

    def watch(self, item: Any, V: fem.FunctionSpace, name: str) -> None:
        """Add inputs to the surveys that stay as they are: UFL, or functions for the nodes of V."""
        found: list[formulas.Expression] = []

        def look(each: Any) -> Any:
            if "t" in parameters_of(each):
                self._inputs.append(self._input(each, V, name))
            elif isinstance(each, _SYMBOLIC):
                found.extend(formulas.switches(each, self.time))
            return each

        mapped(item, look)
        if found:
            self._inputs.append(self._of_switches(found, name))

    def _of_switches(self, switches: list[formulas.Expression], name: str) -> Input:
        """One input with the events of them all, at the corners of the cells and inside them."""
        mesh, shape = self._mesh, self._mesh.basix_cell()
        reference = np.vstack([basix.geometry(shape), cutting.inner_rule(shape, 4)[0]])
        cells = np.arange(mesh.topology.index_map(mesh.topology.dim).size_local, dtype=np.int32)
        rows = list(cutting.mapped(mesh, cells, reference[None])[0].reshape(-1, 3).T)

        def row_of(field: formulas.Expression) -> int:
            function = field.ufl_operands[0] if isinstance(field, ufl.classes.Indexed) else field
            if not isinstance(function, fem.Function) or function.function_space.mesh is not mesh:
                raise OpaqueInput
            if function.ufl_element().is_quadrature:
                raise OpaqueInput
            with exclusive_form_cache(mesh.comm):
                rows.append(fem.Expression(field, reference, mesh.comm).eval(mesh, cells).ravel())
            return len(rows) - 1

        parts = []
        for each in dict.fromkeys(switches):
            scalar = (
                ufl.conditional(each, 1, 0) if isinstance(each, ufl.classes.Condition) else each
            )
            if not (scalar.ufl_shape or scalar.ufl_free_indices):
                with suppress(OpaqueInput):
                    parts.append(
                        formulas.formula_of(formulas.in_scalars(scalar), self.time, row_of)
                    )
        # The arctangent keeps a large part from making the others seem negligible.
        return Input(
            lambda x, t: sum(np.arctan(part(x, t)) for part in parts), np.array(rows), name
        )

    def _input(self, function: Any, V: fem.FunctionSpace, name: str, *traits: bool) -> Input:
        if (names := parameters_of(function)) == ("t",):
            return Input(lambda x, t: function(t), np.zeros((3, 1)), name, *traits)
        if names[-1] != "t" or len(names) > 2:
            raise InputError(f"{name} must be a function of (x), (t) or (x, t), not of {names}")
        return Input(
            function, user_coordinates(V.mesh, fields.node_coordinates(V).T), name, *traits
        )

    def _filled[T: (fem.Constant, fem.Function)](self, target: T, given: Input, above: float) -> T:
        """A Constant or a Function, which holds the values of an input from now on."""

        def update(time: float) -> None:
            with failing_together(self._mesh.comm):
                found = given.at(time)
                if found.min(initial=np.inf) <= above:
                    raise InputError(f"{given.name} at t = {time:g} falls to {found.min():.6g}")
            if self._slab is not None:
                self._slab.smooth(given, time, found)
            if isinstance(target, fem.Constant):
                target.value = found[0]
            else:
                target.x.array[:] = found

        update(float(self.time.value))
        self._updates[id(target)] = update
        self._inputs.append(given)
        return target

    def updating(self, function: Derived) -> None:
        """Compute a Function again at each time, after the inputs that were added before."""
        self._updates[id(function)] = lambda _: function.update()

    def driving(self, condition: fem.DirichletBC, value: Any, V: fem.FunctionSpace) -> None:
        """Keep a Dirichlet condition, which has a copy of a value, equal to that value."""

        expression = fields.checked_expression(value, self._mesh, "a wall's value")
        compiled, values = compiled_at_nodes(expression, V), fem.Function(V)

        def update(time: float) -> None:
            values.interpolate(compiled)
            values.x.scatter_forward()
            with failing_together(self._mesh.comm):
                name = f"a wall's value at t = {time:g}"
                fields.require_finite(values.x.array, lambda: fields.node_coordinates(V), name)
            condition.g.x.array[:] = values.x.array

        self._updates[id(condition)] = update
