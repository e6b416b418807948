"""The Matérn correlation, from a table that is as exact as the Bessel function and far quicker."""

import math
from functools import cache, lru_cache

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from scipy.special import kv

from bayes_fem.linalg.matrix import Array

# Each octave of (κr)² is cut into cells with a cubic each, so the leading bits of a number are the
# index of its cell. From the last octave on, the correlation is 0 to rounding.
_CELL_BITS, _LAST_OCTAVE, _LEAST_OCTAVE = 10, 13, -230
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
# The cubics are fitted to a polynomial through so many values of the Bessel function an octave.
_NODES = 24
# So many numbers fit in the processor's cache.
_AT_ONCE = 24_576


def matern_correlation(squares: Array, smoothness: float, variance: float = 1.0) -> Array:
    """`variance` · 2^(1−ν) / Γ(ν) · s^ν K_ν(s) for an array of s² = (κr)² and the smoothness ν."""
    (first, table), flat = _table(smoothness), np.ascontiguousarray(squares, float).reshape(-1)
    result = np.empty(len(flat))
    for start in range(0, len(flat), _AT_ONCE):
        x, values = flat[start : start + _AT_ONCE], result[start : start + _AT_ONCE]
        cells = x.view(np.int64) >> _MANTISSA_BITS - _CELL_BITS
        cells -= first
        constant, linear, square, cube = table.take(cells, axis=0, mode="clip").T
        np.multiply(cube, x, out=values)
        values += square
        values *= x
        values += linear
        values *= x
        values += constant
        values *= variance
    return result.reshape(squares.shape)


@lru_cache(maxsize=2)
def _table(nu: float) -> tuple[int, Array]:
    """The index of the first cell, and a row for each with its coefficients of 1, s², s⁴ and s⁶."""
    # Nearer to zero the correlation rounds to 1, and the Bessel function may overflow.
    lowest = max(math.floor(-62 / min(nu, 1)), _LEAST_OCTAVE)
    scales = 2.0 ** np.arange(lowest, _LAST_OCTAVE)[:, None]
    s = np.sqrt(scales * (1.5 + chebyshev.chebpts1(_NODES) / 2))
    values = 2 ** (1 - nu) / math.gamma(nu) * s**nu * kv(nu, s)
    to_cells, to_powers, centres = _interpolation()
    # Without its mean, a nearly constant octave loses no digits in the sums.
    means = values.mean(axis=1, keepdims=True)
    local = to_powers @ ((values - means) @ to_cells).reshape(len(s), 4, -1)
    a, b, c, d = local.swapaxes(0, 1)
    powers = (
        means + (a - centres * (b - centres * (c - centres * d))),
        (b - centres * (2 * c - 3 * centres * d)) / scales,
        (c - 3 * centres * d) / scales**2,
        d / scales**3,
    )
    table = np.stack(powers, axis=-1).reshape(-1, 4)
    table[0], table[-1] = (1, 0, 0, 0), 0
    return lowest + _EXPONENT_BIAS << _CELL_BITS, table


@cache
def _interpolation() -> tuple[Array, Array, Array]:
    """The maps that turn values in the octave from 1 to 2 into cubics.

    Returns:
        The matrix from the values at the octave's nodes to those at four nodes in each cell; the
        matrix from those to the coefficients about the cell's centre; and the centres.
    """
    centres = 1 + (np.arange(2**_CELL_BITS) + 0.5) / 2**_CELL_BITS
    offsets = chebyshev.chebpts1(4) / 2 ** (_CELL_BITS + 1)
    coarse = chebyshev.chebvander(chebyshev.chebpts1(_NODES), _NODES - 1)
    fine = chebyshev.chebvander(2 * np.add.outer(offsets, centres).ravel() - 3, _NODES - 1)
    to_powers = np.linalg.inv(polynomial.polyvander(offsets, 3))
    return np.linalg.solve(coarse.T, fine.T), to_powers, centres
