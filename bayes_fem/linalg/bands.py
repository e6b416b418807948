"""A positive function of A0 as a sum of squares of a few others, its *bands*.

The diagonal of f(A0) is the mean square of f(A0)^(1/2) ξ, for white noise ξ. Much of that square is
products of different parts of the spectrum, which are zero on average and only add scatter. The
sum of the squares of bands that each keep to one part has the same mean, and less scatter.

The bands are combinations of functions that take one solve each with a real shift: Chebyshev
polynomials in t = σ / (μ + σ) for where f bends, and larger shifts for a fractional tail.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bayes_fem.linalg.matrix import Array

# Fewer bands than this would save less than their scatter costs.
_FEWEST_BANDS, _MOST_SOLVES = 3, 20
# Without a ridge, differences of near functions would amplify the errors of their solves.
_RIDGE = 1e-4
_FEW_MODES = 30


@dataclass(frozen=True)
class Bands:
    """f = Σ weight · (mixing · basis)².

    Attributes:
        shift: σ.
        power: Every function of the basis falls like t to this power.
        polynomials: How many of them are polynomials in t.
        tail: The shift of each of the others.
    """

    shift: float
    power: int
    polynomials: int
    tail: tuple[float, ...]
    weights: Array | None = None
    mixing: Array | None = None

    def basis(self, given: NDArray, solve: Callable[[float, NDArray], NDArray]) -> NDArray:
        """The functions applied to something, given a `solve` that applies σ / (A0 + σ)."""
        for _ in range(self.power - 1):
            given = solve(self.shift, given)
        parts = np.empty((self.polynomials + len(self.tail), *given.shape), given.dtype)
        parts[0] = solve(self.shift, given)
        for degree in range(1, self.polynomials):
            mapped = 2 * solve(self.shift, parts[degree - 1]) - parts[degree - 1]
            parts[degree] = mapped if degree == 1 else 2 * mapped - parts[degree - 2]
        for index, shift in enumerate(self.tail, self.polynomials):
            parts[index] = solve(shift, given)
        return parts

    def squares(self, basis: NDArray) -> NDArray:
        """The weighted sum of the squares of the bands, from the result of `basis`."""
        assert self.weights is not None and self.mixing is not None
        bands = np.tensordot(self.mixing.astype(basis.dtype), basis, 1)
        return np.tensordot(self.weights.astype(basis.dtype), np.square(bands, out=bands), 1)


def fit_bands(mu: Array, values: Array, counts: Array, rtol: float) -> Bands | None:
    """The bands of a function that take the fewest solves; None if they would take too many.

    Args:
        mu: Rising eigenvalues that cover the spectrum.
        values: Those of the function.
        counts: The number of modes that each eigenvalue stands for.
        rtol: The relative error allowed in the function.
    """
    slope = math.log(values[-8] / values[-1]) / math.log(mu[-1] / mu[-8])
    power, bend = max(math.ceil(slope / 2 - 0.02), 1), mu[values >= 0.8 * values.max()][-1]
    # The few lowest modes need be right only next to larger ones that follow them.
    lowest = values * (counts.cumsum() < max(counts.sum() / 1000, _FEW_MODES))
    sizes = np.maximum(values, 0.3 * np.maximum.accumulate(lowest[::-1])[::-1])
    # Beside a wall or in small cells any part of the spectrum may dominate, so all parts count.
    even = np.gradient(np.log(mu)) / math.log(mu[-1] / mu[0])
    counts = (counts * values / (counts @ values) + even / 2) / sizes
    for solves in range(_FEWEST_BANDS, _MOST_SOLVES - power):
        for tails in range(solves):
            for shift in bend * np.array([1, 0.5, 3, 10]):
                tail = np.geomspace(shift, max(mu[-1], 2 * shift), tails + 1)[1:] / 1.5
                bands = Bands(float(shift), power, solves - tails, tuple(tail.tolist()))
                basis = bands.basis(np.ones(len(mu)), lambda s, given: given * s / (mu + s))
                if form := _least_form(basis, values, sizes, counts, rtol):
                    return replace(bands, weights=form[0], mixing=form[1])
    return None


def _least_form(
    basis: Array, values: Array, sizes: Array, counts: Array, rtol: float
) -> tuple[Array, Array] | None:
    """The weights and the mixing with the least scatter that are within rtol · sizes, or None."""
    gram, total = basis * counts @ basis.T, counts @ values
    whitening = np.linalg.inv(np.linalg.cholesky(gram + _RIDGE * np.diag(gram.diagonal())))
    rows, wanted = whitening @ basis * np.sqrt(total / sizes), values / sizes
    products = np.einsum("ie,je->eij", rows, rows).reshape(len(values), -1)
    left, gains, right = np.linalg.svd(products, full_matrices=False)
    # In an orthonormal basis the scatter is the norm of the form, which the damping keeps small.
    for damping in np.geomspace(3, 0.01, 6):
        form = wanted @ left * gains / (gains**2 + damping**2) @ right
        # The damping must not shrink the function as a whole.
        form *= total / (counts * sizes @ products @ form)
        if np.abs(products @ form - wanted).max() <= rtol:
            weights, mixing = np.linalg.eigh(form.reshape(len(basis), -1))
            return total * weights, mixing.T @ whitening
    return None
