"""UFL expressions in time as NumPy functions, which can take intervals or a time for each point."""

import operator
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy.special import erf
from ufl import classes
from ufl.algorithms import expand_derivatives, expand_indices, extract_type
from ufl.algorithms.traversal import iter_expressions
from ufl.corealg.traversal import unique_pre_traversal

from bayes_fem.transient.enclosures import HIGH_POWER
from bayes_fem.transient.events import Formula, OpaqueInput

type Expression = ufl.core.expr.Expr

_OPERATIONS: dict[type, Callable[..., Any]] = {
    **{
        getattr(classes, name.title()): getattr(np, name)
        for name in ("sqrt", "exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "abs")
    },
    **{
        getattr(classes, "A" + name): getattr(np, "arc" + name)
        for name in ("sin", "cos", "tan", "tan2")
    },
    **{
        getattr(classes, n.upper()): getattr(operator, n)
        for n in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    classes.Sum: np.add,
    classes.Product: np.multiply,
    classes.Division: np.divide,
    classes.Power: np.power,
    classes.Ln: np.log,
    classes.Erf: erf,
    classes.MinValue: np.minimum,
    classes.MaxValue: np.maximum,
    classes.AndCondition: np.logical_and,
    classes.OrCondition: np.logical_or,
    classes.NotCondition: np.logical_not,
    classes.Conditional: np.where,
}
_LOGICAL = classes.AndCondition, classes.OrCondition, classes.NotCondition
_JUMPING = classes.Condition, classes.Abs, classes.MinValue, classes.MaxValue, classes.Atan2
_STEEP = classes.Exp, classes.Tanh, classes.Cosh, classes.Erf, classes.Power


def has(expression: Expression, terminal: Any) -> bool:
    """Whether a Constant or a Function stands in an expression."""
    return any(each is terminal for each in unique_pre_traversal(expression))


def switches(expression: Expression | ufl.Form, time: fem.Constant) -> Iterator[Expression]:
    """The operations in an expression that may jump or be steep in time."""
    for each in chain.from_iterable(map(unique_pre_traversal, iter_expressions(expression))):
        is_switch = isinstance(each, _JUMPING + _STEEP) and not isinstance(each, _LOGICAL)
        if is_switch and not _is_low_power(each) and has(each, time):
            yield each


def travels(expression: Expression, time: fem.Constant, only_jumps: bool) -> bool:
    """Whether one of its `switches` depends on the place too."""
    return any(
        extract_type(each, classes.SpatialCoordinate)
        for each in switches(expression, time)
        if isinstance(each, _JUMPING) or not only_jumps
    )


def in_scalars(expression: Expression) -> Expression:
    """A scalar expression without tensor algebra: only terminals have indices, which are fixed."""
    return expand_indices(expand_derivatives(expression))


def formula_of(
    expression: Expression, time: fem.Constant, row_of: Callable[[Expression], int] | None = None
) -> Formula:
    """The function of the places and t, for an expression `in_scalars`.

    Args:
        row_of: Gives the row of the places that holds the values of a steady field.

    Raises:
        OpaqueInput: If it has an operation or a field that is not known here.
    """
    terminal, index = expression, tuple[int, ...]()
    if isinstance(expression, classes.Indexed):
        terminal, index = expression.ufl_operands[0], tuple(map(int, expression.ufl_operands[1]))
    if terminal is time:
        return lambda x, t: t
    if isinstance(terminal, classes.SpatialCoordinate):
        return lambda x, t: x[index]
    if isinstance(terminal, fem.Constant | classes.ScalarValue | classes.Zero):
        number = terminal.value[index] if isinstance(terminal, fem.Constant) else terminal
        value = np.float64(number)
        return lambda x, t: value
    if type(expression) in _OPERATIONS:
        operands = [formula_of(each, time, row_of) for each in expression.ufl_operands]
        return lambda x, t: _OPERATIONS[type(expression)](*(each(x, t) for each in operands))
    if row_of is None or has(expression, time):
        raise OpaqueInput
    row = row_of(expression)
    return lambda x, t: x[row]


def with_weights(
    expression: Expression, time: fem.Constant, field_of: Callable[[Formula], Expression]
) -> Expression:
    """A scalar expression as a sum of products of its Functions, each times a weight.

    Args:
        field_of: Gives what is to stand for a weight that depends on time.

    Raises:
        OpaqueInput: If it is not affine in each of its Functions.
    """
    if not has(expression, time):
        return expression
    if not (functions := ufl.algorithms.extract_coefficients(expression)):
        return field_of(formula_of(in_scalars(expression), time))
    first = functions[0]
    hidden = extract_type(expression, (classes.Condition, classes.Derivative, classes.Restricted))
    if first.ufl_shape or any(has(each, first) for each in hidden):
        raise OpaqueInput
    if has(slope := expand_derivatives(ufl.diff(expression, first)), first):
        raise OpaqueInput
    rest = ufl.replace(expression, {first: ufl.zero()})
    return with_weights(rest, time, field_of) + first * with_weights(slope, time, field_of)


def _is_low_power(each: Expression) -> bool:
    exponent = each.ufl_operands[1] if isinstance(each, classes.Power) else None
    return isinstance(exponent, classes.ScalarValue) and abs(float(exponent)) <= HIGH_POWER
