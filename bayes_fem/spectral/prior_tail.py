"""The prior variance of all the modes of a box, by the heat kernel.

(μ + c)^−α is the integral of t^(α−1) e^(−t(μ + c)) / Γ(α), and on a box the sum of e^(−tμ) over
the modes is a product of one sum for each axis.
"""

import math

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.operators import Operator
from bayes_fem.spectral.box import Box

# The trapezoidal rule in log t is exact to rounding with this step.
_STEP = 0.2
_TERMS = 6


def whole_variance(covariance: Operator, box: Box, points: Array | None = None) -> Array:
    """Of the continuum prior at points of shape (count, dimension); without them, its trace."""
    if covariance.variable is not None or (covariance.constant and covariance.power != 1):
        raise InputError(
            f"the variance of the unresolved modes needs a prior (A0 + c)**-alpha, not {covariance}"
        )
    alpha = -covariance.order
    excess = alpha - len(box.sides) / 2
    times = min(box.sides) ** 2 * np.exp(np.arange(-80, 5, _STEP))
    terms = np.exp(-covariance.constant * times) * times**excess
    for axis, side in enumerate(box.sides):
        places = None if points is None else (points[:, axis] - box.corner[axis]) / side
        terms = terms * _heat_kernel(times / side**2, places) * (side if points is None else 1)
    # At earlier times the terms are a geometric series.
    total = terms.sum(axis=-1) + terms[..., 0] / math.expm1(excess * _STEP)
    return covariance.scale * _STEP * total / math.gamma(alpha)


def _heat_kernel(times: Array, places: Array | None) -> Array:
    """√t times the kernel of the unit interval on its diagonal, or times its trace.

    The sum over modes converges quickly at late times, and that over mirror images at early ones.
    """
    modes, images = np.arange(1, _TERMS + 1), np.arange(-_TERMS, _TERMS + 1)
    decays = np.sqrt(times) * np.exp(-np.outer((math.pi * modes) ** 2, times))
    direct = np.exp(-np.outer(images**2, 1 / times)).sum(axis=0)
    if places is None:
        late, mirrored = decays.sum(axis=0), np.sqrt(math.pi * times)
    else:
        late = 2 * np.sin(math.pi * np.outer(places, modes)) ** 2 @ decays
        mirrored = np.exp(-(np.add.outer(places, images)[..., None] ** 2) / times).sum(axis=1)
    return np.where(times < 0.3, (direct - mirrored) / math.sqrt(4 * math.pi), late)
