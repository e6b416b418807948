"""A problem file's expressions, as the coefficients that the library takes."""

from typing import Any

import numpy as np

from bayes_fem.app.problem_file.forward import STATE
from bayes_fem.errors import InputError
from bayes_fem.io.expressions import Expression


def expression_in(formula: float | str, dim: int, *names: str) -> Expression:
    """Parse a formula in the coordinates and `names`, refusing one that a `dim`-D mesh lacks."""
    expression = Expression(formula, ("x", "y", "z", *names))
    if absent := expression.names - {*"xyz"[:dim], *names}:
        hint = f"; the state is called {STATE}" * (STATE in names and "z" in absent)
        raise InputError(f"there is no {min(absent)} on a {dim}D mesh{hint}")
    return expression


def coefficient(formula: float | str, space: Any, timed: bool = False) -> Any:
    """Return a formula as a number if it is constant, and otherwise as an `Expression` of x.

    If it is `timed` it may use t, and is then a function of (t) or of (x, t).
    """
    dim = space.mesh.geometry.dim if hasattr(space, "mesh") else space.dimension
    expression = expression_in(formula, dim, *["t"] * timed)
    if expression.names == {"t"}:
        return lambda t: _plain(expression.evaluate({"t": t}))
    if "t" in expression.names:
        return lambda x, t: expression.evaluate(dict(zip("xyz", x, strict=False)) | {"t": t})
    return expression if expression.constant is None else expression.constant


def _plain(value: Any) -> Any:
    """The value at one time as a number. That for an interval of time stays as it is."""
    return value[()] if isinstance(value, np.ndarray) else value
