"""Finding out what a UFL form or expression depends on, and whether it does so linearly."""

from collections.abc import Mapping, Sequence
from typing import Any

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


def is_linear(
    item: ufl.Form | ufl.core.expr.Expr, derivatives: object, functions: Sequence[fem.Function]
) -> bool:
    """Whether an item's expanded `derivatives` are the same for all values of the Functions."""
    # UFL takes the derivative of a step to be zero, so conditions are looked at as well.
    conditions = list(ufl.algorithms.extract_type(item, ufl.classes.Condition))
    return not depends_on([derivatives, *conditions], functions)


def is_linear_expression(expression: Any, functions: Sequence[fem.Function]) -> bool:
    """Whether a number or expression is linear in the Functions together, but for a constant."""
    present = [each for each in functions if depends_on(expression, [each])]
    slopes = [slope_of(expression, each) for each in present]
    return not present or is_linear(expression, slopes, functions)


def slope_of(expression: ufl.core.expr.Expr, function: fem.Function) -> ufl.core.expr.Expr:
    """The expanded derivative of an expression, in the direction of the test function."""
    test = ufl.TestFunction(function.function_space)
    return ufl.algorithms.expand_derivatives(ufl.derivative(expression, function, test))


def require_linear(
    item: ufl.Form | ufl.core.expr.Expr,
    derivative: ufl.Form | ufl.core.expr.Expr,
    functions: Sequence[fem.Function],
    name: str,
    variable: str,
) -> None:
    """Refuse an item unless it `is_linear`. `name` says what it is, and `variable` in what."""
    if not is_linear(item, derivative, functions):
        refuse_nonlinear(name, variable)


def refuse_nonlinear(name: str, variable: str) -> None:
    """Raise the error for something, called `name`, that is not linear in a `variable`."""
    raise InputError(f"{name} is not linear in {variable}, as it must be here")
