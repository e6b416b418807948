"""Partial fractions with shared poles for several functions on a positive interval.

This is the AAA algorithm of Nakatsukasa, Sète and Trefethen in its set-valued, weighted form.
`scipy.interpolate.AAA` fits one function to an error relative to its largest value; here many
functions share each pole, since a pole costs a sparse solve, and the error is bounded point by
point over ten or more decades.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array

type ComplexArray = NDArray[np.complex128]
type Symbol = Callable[[Array], Array]
"""A function of the eigenvalues of A0."""

_POINTS_PER_DECADE = 24
_MOST_POLES = 100
_MOST_DISTANT_POLES = 10


@dataclass(frozen=True)
class PartialFractions:
    """Several functions constant + Re Σ residue / (x + shift), which share their shifts.

    Calling it with points x gives the values, of shape (functions, points).

    Attributes:
        constant: Of shape (functions,).
        shifts: A complex one stands for a conjugate pair. The smallest come first, as their solves
            gain most from factors, and memory for factors is given out in this order.
        residues: Of shape (shifts, functions).
    """

    constant: Array
    shifts: ComplexArray
    residues: ComplexArray

    def __call__(self, x: Array) -> Array:
        return self.constant[:, None] + (self.residues.T @ (1 / (x + self.shifts[:, None]))).real


def sample_points(lowest: float, highest: float) -> Array:
    """Points of a positive interval to fit on: even in the logarithm, but closer at the ends."""
    span = np.log(highest / lowest)
    even = np.linspace(0, 1, max(int(_POINTS_PER_DECADE * span / np.log(10)), 60))
    ends = even[1] * np.array([0.1, 0.3, 0.6, 1.5, 2.5])
    return lowest * np.exp(span * np.sort(np.concatenate([even, ends, 1 - ends])))


def fit(x: Array, values: Array, allowed: Array) -> PartialFractions:
    """Partial fractions that match some functions at the rising, positive points x.

    Args:
        values: Those of the functions, of shape (functions, points).
        allowed: The absolute error allowed in each value.

    Raises:
        ConvergenceError: If no fit is that accurate.
    """
    centre = np.sqrt(x[0] * x[-1])
    support: list[int] = []
    excess = np.abs(values) / allowed
    for _ in range(min(_MOST_POLES, len(x) // 2)):
        worst = excess.max(axis=0)
        worst[support] = -1
        support.append(int(worst.argmax()))
        weights, excess = _barycentric(x / centre, values, allowed, support)
        # The residues are fitted anew by least squares, which does better than interpolation.
        if excess.max() >= 30:
            continue
        shifts = _usable(-centre * _poles(x[support] / centre, weights))
        # A function that grows like a polynomial has poles at infinity. Distant poles mimic them.
        for distant in range(_MOST_DISTANT_POLES + 1 if excess.max() < 0.01 else 1):
            added = np.append(shifts, x[-1] * np.geomspace(100, 3, distant))
            added = added[np.argsort(np.abs(added))]
            fractions = _with_best_residues(x, values, allowed, added)
            if (np.abs(fractions(x) - values) <= allowed).all():
                return fractions
    # On a very wide spectrum, rounding can spoil AAA's poles. Geometrically spaced ones then serve,
    # at about twice the number.
    for spacing in (1.0, 0.7, 0.5):
        shifts = np.exp(np.arange(np.log(x[0]) - 6, np.log(x[-1]) + 6, spacing))
        fractions = _with_best_residues(x, values, allowed, shifts.astype(complex))
        if (np.abs(fractions(x) - values) <= allowed).all():
            return fractions
    raise ConvergenceError(
        f"no rational function reaches the tolerance on the spectrum [{x[0]:.3g}, {x[-1]:.3g}]: "
        "in double precision it is too wide for these exponents. Try a larger rtol, whole powers, "
        "or less contrast and grading"
    )


def split_power(
    symbol: Symbol,
    order: float,
    shift: float,
    spectrum: Callable[[], tuple[float, float]],
    rtol: float,
) -> tuple[int, PartialFractions]:
    """Write a symbol as (μ + shift)^whole times partial fractions, and return both parts.

    What the whole power leaves falls no faster than 1/μ, so its fractions do not cancel.

    Args:
        symbol: A positive function that behaves like (μ + shift)^order.
        spectrum: Gives bounds on μ. It is not called if the symbol is a multiple of a whole power.
        rtol: The relative error allowed at each μ.
    """
    whole = math.ceil(order - 1e-12)

    def rest(mu: Array) -> Array:
        return symbol(mu) / (mu + shift) ** whole

    # Any function of the model that is constant over these decades is so everywhere.
    some = rest(np.logspace(-15, 15, 7))
    if np.ptp(some) <= 1e-12 * some[3]:
        return whole, PartialFractions(some[3:4], np.zeros(0, complex), np.zeros((0, 1), complex))
    mu = sample_points(*spectrum())
    return whole, fit(mu, rest(mu)[None], max(rtol / 2, 1e-13) * rest(mu)[None])


def _barycentric(
    x: Array, values: Array, allowed: Array, support: list[int]
) -> tuple[Array, Array]:
    """The barycentric weights for these support points, and the error as a share of `allowed`."""
    others = np.setdiff1d(np.arange(len(x)), support)
    # Scaled so, the Cauchy matrix depends on ratios of points only, and all decades count alike.
    cauchy = np.sqrt(np.outer(x[others], x[support])) / np.subtract.outer(x[others], x[support])
    gaps = values[:, others, None] - values[:, None, support]
    loewner = (gaps * cauchy / allowed[:, others, None]).reshape(-1, len(support))
    scales = np.linalg.norm(loewner, axis=0)
    scales[scales == 0] = 1
    weights = np.linalg.svd(np.linalg.qr(loewner / scales, mode="r"))[2][-1] / scales
    excess = np.zeros(values.shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = (loewner @ weights).reshape(len(values), -1) / (cauchy @ weights)
    excess[:, others] = np.nan_to_num(np.abs(errors), nan=np.inf)
    return weights * np.sqrt(x[support]), excess


def _poles(support: Array, weights: Array) -> ComplexArray:
    """The zeros of Σ weight / (x − support), one of each complex pair."""
    arrow = np.diag([0, *support])
    arrow[1:, 0], arrow[0, 1:] = np.sqrt(support), weights / np.sqrt(support)
    arrow[0] /= np.abs(arrow[0]).max()
    poles = linalg.eigvals(arrow, np.diag([0] + [1] * len(support)))
    poles = poles[np.isfinite(poles) & (poles.imag <= 0)]
    # An eigenvalue solver is accurate relative to the largest pole only.
    with np.errstate(divide="ignore", invalid="ignore"):
        for _ in range(4):
            cauchy = 1 / np.subtract.outer(poles, support)
            step = (cauchy @ weights) / (cauchy**2 @ weights)
            poles = np.where(np.abs(step) < 0.3 * np.abs(poles), poles + step, poles)
    return poles


def _usable(shifts: ComplexArray) -> ComplexArray:
    """Reflect the shifts that would make K + shift M singular or nearly so."""
    return np.where(np.abs(np.angle(shifts)) > np.pi - 0.05, np.abs(shifts), shifts)


def _with_best_residues(
    x: Array, values: Array, allowed: Array, shifts: ComplexArray
) -> PartialFractions:
    fractions = 1 / (x[:, None] + shifts)
    paired = shifts.imag != 0
    basis = np.hstack([np.ones((len(x), 1)), fractions.real, -fractions[:, paired].imag])
    coefficients = np.empty((basis.shape[1], len(values)))
    for index, (function, bound) in enumerate(zip(values, allowed, strict=True)):
        weighted = basis / bound[:, None]
        scales = np.linalg.norm(weighted, axis=0)
        solution = np.linalg.lstsq(weighted / scales, function / bound, rcond=1e-15)[0]
        coefficients[:, index] = solution / scales
    residues = coefficients[1 : len(shifts) + 1].astype(complex)
    residues[paired] += 1j * coefficients[len(shifts) + 1 :]
    return PartialFractions(coefficients[0], shifts, residues)
