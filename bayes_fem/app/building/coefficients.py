"""A problem file's expressions, as the coefficients that the library takes."""

from typing import TYPE_CHECKING

import bayes_fem as bf
from bayes_fem.errors import InputError
from bayes_fem.io.expressions import Expression

if TYPE_CHECKING:
    from bayes_fem.spectral import SineSpace


def expression_in(formula: float | str, dim: int) -> Expression:
    """Parse a formula, refusing any coordinate that a mesh of dimension `dim` lacks."""
    expression = Expression(formula)
    if absent := expression.names - set("xyz"[:dim]):
        raise InputError(f"there is no {min(absent)} on a {dim}D mesh")
    return expression


def coefficient(
    formula: float | str, space: "bf.Space | bf.MeshFreeSpace | SineSpace"
) -> float | Expression:
    """Return a formula as a number if it is constant, and otherwise as an `Expression`."""
    dim = space.mesh.geometry.dim if isinstance(space, bf.Space) else space.dimension
    expression = expression_in(formula, dim)
    return expression if expression.constant is None else expression.constant
