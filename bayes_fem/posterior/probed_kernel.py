"""The variances of a covariance f(A0) at all nodes, from probes, where factors would take too long.

A probe costs far less than a sample of a posterior: its few scalar solves need only two digits, and
are made for many probes at once. The `Bands` of f halve the number of probes or better.
"""

import math
from itertools import count
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.polynomial import Chebyshev
from numpy.typing import DTypeLike, NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg import random
from bayes_fem.linalg.bands import fit_bands
from bayes_fem.linalg.column_solves import ColumnMatrix, ColumnSolves
from bayes_fem.linalg.costs import factor_seconds
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.rational import Symbol, sample_points
from bayes_fem.model.laplacian import Laplacian
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.posterior.estimate import Estimate

_COLUMNS, _FEWEST_PROBES = 16, 64
# The fit and the solves err in the variance by about this share of the error allowed in the sd.
_BIAS = 0.5
# Single precision holds the low modes of a spectrum this wide, and a tolerance this small.
_WIDEST_IN_SINGLE, _FINEST_IN_SINGLE = 1e5, 3e-3
_SMOOTHING_STEPS = 4
_TRIAL_COLUMNS, _MOST_TRIALS = 6, 5


def probing_is_quicker(space: Discretisation, rtol: float, factorisations: float) -> bool:
    """Whether `probed_kernel` takes less time than so many scalar factorisations, roughly."""
    probing = (3e-4 + 6e-8 * space.size) / rtol**2
    return probing < factorisations * factor_seconds(space.size, 1, space.dimension)


def probed_kernel(
    laplacian: Laplacian, symbol: Symbol, rtol: float, seed: int
) -> Estimate[Array] | None:
    """The kernel of a positive function of A0 at this rank's free nodes. Collective.

    Its root has a standard error of at most a share rtol at each. The result is None if the space
    is not one of finite elements, the function bends too sharply for a few solves, or rough solves
    are not right at every node.
    """
    space, pencil = laplacian.space, laplacian.pencil
    if not isinstance(pencil, SparsePencil):
        return None
    comm, d, (offset, slope) = space.comm, space.dimension, laplacian.dispersion
    mu = sample_points(pencil.lowest, pencil.highest)
    # By Weyl's law, so many modes lie below each eigenvalue.
    waves = (np.maximum(mu - offset, 0) / slope / (4 * math.pi)) ** (d / 2) / math.gamma(d / 2 + 1)
    counts = np.diff(np.clip(space.volume * waves, 1, space.size), prepend=0)
    values = symbol(mu)
    bands = fit_bands(mu, values / values.max(), counts, 0.75 * rtol) if comm.rank == 0 else None
    if (bands := comm.bcast(bands)) is None:
        return None
    is_mild = mu[-1] < _WIDEST_IN_SINGLE * bands.shift and rtol > _FINEST_IN_SINGLE
    kind = np.float32 if is_mild and bands.power < 3 else np.float64
    noise = _WhiteNoise(space, kind, rtol / 20)
    solves = {shift: ColumnSolves(pencil.grid, shift, kind) for shift in (bands.shift, *bands.tail)}

    def squares_of(signs: NDArray[np.int8], accuracy: float) -> Array:
        basis = bands.basis(noise(signs), lambda shift, given: solves[shift](given, accuracy))
        return bands.squares(basis).astype(float)

    # A solve estimates its error as a whole, and may overlook modes that multigrid hardly sees, as
    # at a jump inside a cell. So a few probes compare it at every node with a far tighter one.
    trial, tight = noise.signs(seed, 0)[:, :_TRIAL_COLUMNS], rtol / math.sqrt(mu[-1] / bands.shift)
    try:
        fine = squares_of(trial, min(tight, rtol / 10) / 30).sum(axis=1)
    except ConvergenceError:
        return None
    for accuracy in rtol / 2 / 3.0 ** np.arange(_MOST_TRIALS):
        rough = squares_of(trial, accuracy).sum(axis=1)
        changes = smoothed(space, (rough - fine) / (np.abs(rough) + np.abs(fine) + 1e-300))
        if comm.allreduce(2 * np.abs(changes).max(initial=0), op=MPI.MAX) <= 1.5 * rtol:
            break
    else:
        return None
    sums = np.zeros((2, len(space.root_volumes)))
    # Plain samples would need a third as many draws, so bands that need more have failed.
    for draw in range(math.ceil(1.5 / rtol**2 / 64) + 1):
        for part, signs in enumerate(np.hsplit(noise.signs(seed, draw), 64 // _COLUMNS), 1):
            squares = squares_of(signs, accuracy)
            sums += squares.sum(axis=1), np.vecdot(squares, squares)
            if (drawn := 64 * draw + part * _COLUMNS) < _FEWEST_PROBES:
                continue
            means = np.maximum(sums[0] / drawn, 1e-150)
            # Each node's own scatter is known only roughly, and that of its neighbours is alike.
            scatter = smoothed(space, np.maximum(sums[1] / drawn / means**2 - 1, 0))
            shares = np.sqrt(scatter / (drawn - 1) + (_BIAS * rtol) ** 2)
            if comm.allreduce(shares.max(initial=0), op=MPI.MAX) <= 2 * rtol:
                variances = values.max() * noise.variance * means
                return Estimate(variances, shares * variances, False)
    return None


def smoothed(space: Discretisation, values: Array) -> Array:
    """Values at this rank's nodes, each averaged with those a few cells around. Collective."""
    assert space.mass is not None
    weights = abs(space.mass)
    totals = weights.row_sums()
    for _ in range(_SMOOTHING_STEPS):
        values = weights @ values / totals
    return values


class _WhiteNoise:
    """Turns columns of random signs into vectors with the covariance M⁻¹ / `variance`, to rtol.

    Args:
        space: `FiniteElements`.
    """

    def __init__(self, space: Any, kind: DTypeLike, rtol: float) -> None:
        self._space, self._kind, self.variance = space, kind, space.size / space.volume
        (least, largest), scales = space.mass_powers.bounds, 1 / space.root_volumes
        self._scales = (scales / math.sqrt(self.variance)).astype(kind)[:, None]
        # A polynomial in the scaled mass matrix stands for its inverse root.
        self._matrix = ColumnMatrix.of(space.mass.scaled(scales, scales), kind)
        points = np.linspace(least, largest, 50)
        for degree in count():
            series = Chebyshev.interpolate(lambda x: x**-0.5, degree, [0.999 * least, largest])
            if np.abs(series(points) * points**0.5 - 1).max() <= rtol:
                break
        self._series = series

    def signs(self, seed: int, draw: int) -> NDArray[np.int8]:
        """The 64 columns of signs with one number in a seed's series."""
        return random.signs(self._space.random_keys, seed, Stream.PROBE, draw)

    def __call__(self, signs: NDArray[np.int8]) -> NDArray:
        block, (offset, slope) = signs.astype(self._kind), map(float, self._series.mapparms())
        coefficients, current, previous = self._series.coef.tolist(), 0 * block, 0 * block
        # This is Clenshaw's recurrence.
        for degree in reversed(range(len(coefficients))):
            factor, following = 2 if degree else 1, coefficients[degree] * block - previous
            if degree + 1 < len(coefficients):
                following += factor * slope * (self._matrix @ current) + factor * offset * current
            current, previous = following, current
        return current * self._scales
