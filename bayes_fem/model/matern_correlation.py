"""The Matérn correlation, from a table that is as exact as the Bessel function and far quicker."""

import math
from functools import lru_cache

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from scipy.special import kv

from bayes_fem.linalg.matrix import Array

# The table has a polynomial for each step in log (κr)², between these limits. Beyond them the
# correlation is 1 or 0 to rounding, for any smoothness that a fit tries.
_LOWEST, _HIGHEST, _STEP, _DEGREE = -160.0, 8.5, 1 / 32, 5
# So many numbers fit in the processor's cache.
_AT_ONCE = 16_384


def matern_correlation(squares: Array, smoothness: float) -> Array:
    """2^(1−ν) / Γ(ν) · s^ν K_ν(s) for an array of s² = (κr)², where ν is the smoothness."""
    table, flat = _table(smoothness), squares.reshape(-1)
    result = np.empty(len(flat))
    for start in range(0, len(flat), _AT_ONCE):
        places = np.log(flat[start : start + _AT_ONCE].clip(math.exp(_LOWEST), math.exp(_HIGHEST)))
        places /= _STEP
        steps = np.rint(places)
        places -= steps
        rows = steps.astype(np.intp) - round(_LOWEST / _STEP)
        values = table[-1].take(rows, out=result[start : start + _AT_ONCE], mode="clip")
        for coefficients in table[-2::-1]:
            values *= places
            values += coefficients.take(rows, out=steps, mode="clip")
    return result.reshape(squares.shape)


@lru_cache(maxsize=4)
def _table(nu: float) -> Array:
    """The coefficients of each step's polynomial, of shape (powers, steps)."""
    nodes = chebyshev.chebpts1(_DEGREE + 1) / 2
    s = np.exp((np.arange(_LOWEST, _HIGHEST + _STEP / 2, _STEP) + _STEP * nodes[:, None]) / 2)
    values = np.ones(s.shape)
    # Nearer to zero the correlation rounds to 1, and the Bessel function may overflow.
    is_below_one = s ** (2 * min(nu, 1)) > 1e-19
    s = s[is_below_one]
    values[is_below_one] = 2 ** (1 - nu) / math.gamma(nu) * s**nu * kv(nu, s)
    values[:, 0], values[:, -1] = 1, 0
    return np.linalg.solve(polynomial.polyvander(nodes, _DEGREE), values)
