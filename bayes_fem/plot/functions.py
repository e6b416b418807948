"""The fields that a user hands over to be drawn or saved: their kinds, and the check on them."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.components import components, has_components
from bayes_fem.posterior.estimate import Estimate

type Fields = Mapping[str, fem.Function | Estimate[fem.Function]]


@runtime_checkable
class Varying(Protocol):
    """A field that varies in time, such as a `History`."""

    @property
    def times(self) -> NDArray:
        """The rising times at which it is given."""

    def at(self, time: float) -> Any:
        """The field at one of those times. Collective."""


def named_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return at least one field by name, taking the value of each `Estimate`."""
    if not isinstance(fields, Mapping) or not fields or not all(type(n) is str for n in fields):
        raise InputError('the fields must be given by name, such as {"mean": posterior.mean}')
    return {
        name: each.value if isinstance(each, Estimate) else each for name, each in fields.items()
    }


def named_functions(fields: Fields) -> dict[str, fem.Function]:
    """Return the fields as Functions by name, taking the value of each `Estimate`.

    Raises:
        InputError: Unless there is at least one, and all are in one real, scalar Lagrange space.
    """
    found = named_values(fields)
    for name, field in found.items():
        if not isinstance(field, fem.Function):
            raise InputError(f"{name!r} must be a DOLFINx Function, not {type(field).__name__}")
        if field.function_space != next(iter(found.values())).function_space:
            raise InputError(f"{name!r} is not in the function space of the first field")
        element = field.function_space.ufl_element()
        is_nodal = element.family_name == "P" and element.degree > 0
        if field.ufl_shape or not is_nodal or field.x.array.dtype.kind != "f":
            raise InputError(
                f"{name!r} must be a real, scalar field of Lagrange elements of degree 1 or more: "
                "interpolate it into such a space"
            )
    return found


def scalar_parts(field: fem.Function) -> dict[str, fem.Function]:
    """The components of a Function as fields that can be drawn, by words to add to its name.

    Collective. A scalar field is its own only component, with no words.
    """
    V = field.function_space
    if not has_components(V):
        raise InputError("only fields of Lagrange elements can be drawn: use a view of one part")
    is_vector = V.value_shape == (V.mesh.geometry.dim,) and not V.ufl_element().is_mixed
    found = {}
    for index, component in enumerate(components(V)):
        own, values = component.V, field.x.array[component.dofs]
        if own.ufl_element().degree:
            part = fem.Function(own)
            part.x.array[:] = values
        else:
            part = fem.Function(fem.functionspace(V.mesh, ("DG", 1)))
            part.x.array[part.function_space.dofmap.list] = values[own.dofmap.list]
        words = f", {'xyz'[index]} component" if is_vector else f"[{index}]"
        found[words if V.value_shape else ""] = part
    return found


def largest_values(field: fem.Function, sign: int = 1) -> NDArray:
    """The largest value of each component of a Function, or of its negative. Collective."""
    V = field.function_space
    own = (sign * field.x.array.reshape(-1, V.dofmap.index_map_bs)).max(axis=0, initial=-np.inf)
    return V.mesh.comm.allreduce(own, op=np.maximum)
