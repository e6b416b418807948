"""A coefficient that takes one of two values, as a smooth function of the unknown."""

from typing import Any

import ufl

from bayes_fem.errors import positive


def level_set(
    u: ufl.core.expr.Expr, low: Any, high: Any, *, width: Any = 0.1, at: Any = 0.0
) -> ufl.core.expr.Expr:
    """The UFL expression that is `low` where u is below `at`, and `high` where it is above.

    With a smooth prior on u, it describes blocky targets whose shapes are unknown. The step is
    (1 + tanh((u − at) / width)) / 2, so 76% of it lies within one `width` of `at`.

    Args:
        low, high, at: Numbers or UFL expressions, which may hold other unknowns.
        width: In the units of u. A tenth to a third of the prior's sd is usual. A Constant lets
            it be narrowed in stages.
    """
    if not isinstance(width, ufl.core.expr.Expr):
        width = positive(width, "the width")
    # UFL's derivative of tanh takes two more functions, and overflows far from the step.
    exponent = ufl.min_value(2 * (at - u) / width, 100.0)
    return low + (high - low) / (1 + ufl.exp(exponent))
