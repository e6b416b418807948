"""The check on the fields that a user hands over to be drawn or saved."""

from collections.abc import Mapping
from typing import Any

from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.posterior.estimate import Estimate

type Fields = Mapping[str, fem.Function | Estimate[fem.Function]]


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
