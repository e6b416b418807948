"""The exponentials of many small matrices at many times."""

import math

import numpy as np

from bayes_fem.linalg.matrix import Array

# Taylor's series with so many terms is exact to rounding for a matrix of this norm.
_TERMS, _SMALL_NORM = 8, 1 / 16


def decayed(rates: Array, starts: Array, times: Array) -> Array:
    """exp(−time · rate) @ start, of shape (matrices, times, size).

    The exponentials for times that double come from squaring, and each time is a sum of those. So
    a further time costs only products with vectors, and no eigenvectors are needed, which advection
    makes nearly dependent. A matrix whose exponential overflows gives infinity or NaN.

    Args:
        rates: Of shape (matrices, size, size).
        starts: Of shape (matrices, size).
        times: Of shape (times,) or (matrices, times), from 0 to 1.
    """
    times = np.broadcast_to(times, (len(rates), np.shape(times)[-1]))[..., None]
    norm = float(np.abs(rates).sum(axis=2).max(initial=0))
    doublings = math.ceil(math.log2(min(max(norm / _SMALL_NORM, 1), 2.0**60)))
    step = -(0.5**doublings) * rates.mT
    rest, whole = np.modf(times * 2.0**doublings)
    counts = whole.astype(np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        values, change = np.repeat(starts[:, None], times.shape[1], axis=1), step / _TERMS
        for term in range(_TERMS, 0, -1):
            values = starts[:, None] + (rest / term) * (values @ step)
        for term in range(_TERMS - 1, 0, -1):
            change = (step + change @ step) / term
        # Leaving the identity out of each exponential keeps the digits of the slow modes.
        for bit in range(doublings + 1):
            if (is_set := (counts >> bit) & 1).any():
                values += is_set * (values @ change)
            change = 2 * change + change @ change
    return values
