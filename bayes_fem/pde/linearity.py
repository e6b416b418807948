"""Finding out what a UFL form or expression depends on, and whether it does so linearly."""

from collections.abc import Mapping, Sequence

import ufl
from dolfinx import fem

from bayes_fem.errors import InputError


def depends_on(item: object, functions: Sequence[fem.Function]) -> bool:
    """Whether any of the Functions is in a form or expression, or in a list or mapping of these."""
    if isinstance(item, ufl.Form | ufl.core.expr.Expr):
        return not set(functions).isdisjoint(ufl.algorithms.extract_coefficients(item))
    if isinstance(item, Mapping):
        return depends_on(list(item.values()), functions)
    return isinstance(item, list | tuple) and any(depends_on(each, functions) for each in item)


def require_linear(
    item: ufl.Form | ufl.core.expr.Expr,
    derivative: ufl.Form | ufl.core.expr.Expr,
    functions: Sequence[fem.Function],
    name: str,
    variable: str,
) -> None:
    """Refuse an item unless its expanded `derivative` is the same for all values of the Functions.

    `name` says what the item is, and `variable` what the Functions are.
    """
    # UFL takes the derivative of a step to be zero, so conditions are looked at as well.
    conditions = list(ufl.algorithms.extract_type(item, ufl.classes.Condition))
    if depends_on([derivative, *conditions], functions):
        refuse_nonlinear(name, variable)


def refuse_nonlinear(name: str, variable: str) -> None:
    """Raise the error for something, called `name`, that is not linear in a `variable`."""
    raise InputError(
        f"{name} is not linear in {variable}. Only linear problems are supported: the unknown may "
        "be a source, a flux or a wall's value, times any known weight, but not a coefficient"
    )
