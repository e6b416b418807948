"""Taking the fields that a user hands over apart into those that the files can hold."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem.components import owned_size
from bayes_fem.plot.functions import Varying, named_values


class Splitter:
    """Splits fields into Functions of Lagrange elements. Its methods are collective.

    It keeps the spaces that it makes, so fields of one space always get parts of the same spaces.
    """

    def __init__(self) -> None:
        self._made: list[tuple[fem.FunctionSpace, Any]] = []

    def named(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The `parts` of all the fields. The part "flux" of "mean" is called "flux_mean"."""
        found: dict[str, Any] = {}
        for name, field in named_values(fields).items():
            for prefix, part in self.parts(field, name):
                if prefix + name in found:
                    raise InputError(f"two of the fields would be called {prefix + name!r}")
                found[prefix + name] = part
        return found

    def parts(self, field: Any, name: str) -> Iterator[tuple[str, fem.Function | Varying]]:
        """The parts of a joint or mixed field, each with a prefix for its name; else the field."""
        if isinstance(field, fem.Function) and field.function_space.ufl_element().is_mixed:
            field = self._subfields(field)
        if isinstance(field, Mapping | tuple):
            for key, part in field.items() if isinstance(field, Mapping) else enumerate(field):
                own = f"{key}_" if isinstance(key, str) else f"part{key}_"
                yield from ((own + inner, each) for inner, each in self.parts(part, name))
        else:
            yield "", field if isinstance(field, Varying) else self.function(field, name)

    def function(self, field: Any, name: str) -> fem.Function:
        """A Function that the files can hold, with its ghost values up to date."""
        if not isinstance(field, fem.Function):
            raise InputError(f"{name!r} must be a DOLFINx Function, not {type(field).__name__}")
        V = field.function_space
        element = V.ufl_element()
        if element.is_real:
            return self._in_each_cell(field)
        is_lagrange = element.family_name == "P" and V.value_size == V.dofmap.index_map_bs
        if not is_lagrange or field.x.array.dtype.kind != "f":
            raise InputError(
                f"{name!r} must be a real field of Lagrange elements: interpolate it into such a "
                "space"
            )
        if element.discontinuous and 0 < element.degree < V.mesh.geometry.cmaps[0].degree:
            raise InputError(f"{name!r} is discontinuous, so it needs degree 0 or that of its mesh")
        field.x.scatter_forward()
        return field

    def _subfields(self, field: fem.Function) -> tuple[fem.Function, ...]:
        V = field.function_space
        if (spaces := self._made_for(V)) is None:
            spaces = [V.sub(index).collapse() for index in range(V.num_sub_spaces)]
            self._made.append((V, spaces))
        found = tuple(fem.Function(own) for own, _ in spaces)
        for part, (_, dofs) in zip(found, spaces, strict=True):
            part.x.array[:] = field.x.array[np.ravel(dofs).astype(np.intp)]
        return found

    def _in_each_cell(self, field: fem.Function) -> fem.Function:
        """Numbers that hold everywhere, as a field of degree 0."""
        V = field.function_space
        if (by_cell := self._made_for(V)) is None:
            by_cell = fem.functionspace(V.mesh, ("DG", 0, tuple(V.value_shape) or None))
            self._made.append((V, by_cell))
        values = np.concatenate(V.mesh.comm.allgather(field.x.array[: owned_size(V)]))
        spread = fem.Function(by_cell)
        spread.x.array.reshape(-1, len(values))[:] = values
        return spread

    def _made_for(self, V: fem.FunctionSpace) -> Any:
        return next((made for given, made in self._made if given == V), None)
