"""A problem file's expressions, as the coefficients that the library takes."""

from typing import Any

from bayes_fem.errors import InputError
from bayes_fem.io.expressions import Expression


def expression_in(formula: float | str, dim: int, *names: str) -> Expression:
    """Parse a formula in the coordinates and `names`, refusing one that a `dim`-D mesh lacks."""
    expression = Expression(formula, ("x", "y", "z", *names))
    if absent := expression.names - {*"xyz"[:dim], *names}:
        raise InputError(f"there is no {min(absent)} on a {dim}D mesh")
    return expression


def coefficient(formula: float | str, space: Any, timed: bool = False) -> Any:
    """Return a formula as a number if it is constant, and otherwise as an `Expression` of x.

    If it is `timed` it may use t, and is then a function of (t) or of (x, t).
    """
    dim = space.mesh.geometry.dim if hasattr(space, "mesh") else space.dimension
    expression = expression_in(formula, dim, *["t"] * timed)
    if expression.names == {"t"}:
        return lambda t: expression.evaluate({"t": t})
    if "t" in expression.names:
        return lambda x, t: expression.evaluate(dict(zip("xyz", x, strict=False)) | {"t": t})
    return expression if expression.constant is None else expression.constant
