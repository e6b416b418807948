"""Probes, which are columns of random signs, and the mean square of what is made of them."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.polynomial import Chebyshev
from numpy.typing import NDArray

from bayes_fem.linalg import random
from bayes_fem.linalg.column_matrix import COLUMNS, ColumnMatrix
from bayes_fem.linalg.column_solves import ColumnLevels
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.progress import progress_bar

FEWEST_PROBES, _SMOOTHING_STEPS = 64, 4


def probe_signs(space: Any, seed: int, draw: int) -> NDArray[np.int8]:
    """The 64 columns of signs with one number in a seed's series, on `FiniteElements`."""
    return random.signs(space.random_keys, seed, Stream.PROBE, draw)


def in_blocks(columns: NDArray, kind: type[np.floating]) -> list[NDArray]:
    """Some columns, as the blocks that a `ColumnMatrix` takes."""
    return [np.ascontiguousarray(x, kind) for x in np.hsplit(columns, columns.shape[1] // COLUMNS)]


class WhiteNoise:
    """Turns a block of signs into white noise, in the unit of the levels. All is collective.

    Args:
        space: `FiniteElements`.
        power: With −½ it gives vectors, whose covariance is M⁻¹. With ½ it gives their duals.
    """

    def __init__(self, space: Any, levels: ColumnLevels, power: float, rtol: float) -> None:
        (least, largest), scales = space.mass_powers.bounds, space.root_volumes
        self._scales = ((scales**2 * levels.unit) ** power).astype(levels.kind)[:, None]
        # A polynomial in the scaled mass matrix stands for its power.
        self._matrix = ColumnMatrix.of(space.mass.scaled(1 / scales, 1 / scales), levels.kind)
        points = np.linspace(least, largest, 50)
        for degree in count():
            series = Chebyshev.interpolate(lambda x: x**power, degree, [0.999 * least, largest])
            if np.abs(series(points) / points**power - 1).max() <= rtol:
                break
        self._series = series

    def __call__(self, signs: NDArray) -> NDArray:
        return self._scales * self._polynomial(signs)

    def transposed(self, block: NDArray) -> NDArray:
        """The transposed map."""
        return self._polynomial(self._scales * block)

    def _polynomial(self, block: NDArray) -> NDArray:
        (offset, slope), coefficients = map(float, self._series.mapparms()), self._series.coef
        current, previous = float(coefficients[-1]) * block, np.zeros((), block.dtype)
        # This is Clenshaw's recurrence.
        for degree in reversed(range(len(coefficients) - 1)):
            factor, following = 2 if degree else 1, float(coefficients[degree]) * block
            following += factor * offset * current
            following -= previous
            current, previous = self._matrix.times(current, factor * slope, following), current
        return current


def mean_squares(
    space: Discretisation,
    squares: Iterator[NDArray],
    rtol: float,
    bias: float,
    most_scatter: float = math.inf,
) -> Estimate[Array] | None:
    """The mean at each node of an endless series of blocks, whose columns are random squares.

    Its root has a standard error of at most a share rtol at each node. The result is None if that
    takes three times as many columns as samples of a Gaussian field would. Collective.

    Args:
        bias: The share by which the squares err on average, which counts toward the error.
        most_scatter: A known bound on the variance of a square, over its squared mean.
    """
    sums, usual = np.zeros((2, len(space.root_volumes))), 0.5 / rtol**2
    with progress_bar("probes", math.ceil(usual)) as task:
        blocks = islice(squares, math.ceil((3 * usual + FEWEST_PROBES) / COLUMNS))
        drawn, wanted = 0, FEWEST_PROBES
        for block in blocks:
            # The squares of squares would leave the range of single precision.
            block, drawn = block.astype(float), drawn + COLUMNS
            sums += block @ np.ones(COLUMNS), np.vecdot(block, block)
            task.advance(COLUMNS if drawn <= usual else 0)
            if drawn < wanted:
                continue
            means = np.maximum(sums[0] / drawn, 1e-150)
            # Each node's own scatter is known only roughly, and that of its neighbours is alike.
            scatter = smoothed(space, np.maximum(sums[1] / drawn / means**2 - 1, 0))
            scatter = np.minimum(scatter, most_scatter)
            worst = space.comm.allreduce(scatter.max(initial=0), op=MPI.MAX)
            if drawn >= (needed := 1 + worst / (4 * rtol**2 - bias**2)):
                return Estimate(means, np.sqrt(scatter / (drawn - 1) + bias**2) * means, False)
            wanted = (drawn + needed) // 2 - COLUMNS
    return None


def smoothed(space: Discretisation, values: Array) -> Array:
    """Values at this rank's nodes, each averaged with those a few cells around. Collective."""
    assert space.mass is not None
    weights = abs(space.mass)
    totals = weights.row_sums()
    for _ in range(_SMOOTHING_STEPS):
        values = weights @ values / totals
    return values
