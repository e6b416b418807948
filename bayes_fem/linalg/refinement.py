"""Iterative refinement: solving again for the residual, until the correction is small."""

import math
from collections.abc import Callable

from bayes_fem.linalg.matrix import Array

_MOST_STEPS = 30


def refine(
    unknowns: Array,
    correction: Callable[[Array], Array],
    relative_size: Callable[[Array, Array], float],
    rtol: float,
) -> float:
    """Correct `unknowns` in place, until a step is within rtol or the steps no longer shrink.

    Args:
        correction: From the unknowns to an approximate solution for their residual.
        relative_size: Of a step, next to the unknowns that include it; the same on all ranks.

    Returns:
        The relative size of the last step, which bounds the error that is left. The caller
        decides whether that will do.
    """
    sizes = [math.inf, math.inf]
    while len(sizes) < _MOST_STEPS + 2:
        step = correction(unknowns)
        unknowns += step
        sizes.append(relative_size(step, unknowns))
        # The first step may be far off without the second being so, hence two steps are compared.
        if sizes[-1] <= rtol or not sizes[-1] < sizes[-3] / 3:
            break
    return sizes[-1]
