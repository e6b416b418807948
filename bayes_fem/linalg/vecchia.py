"""Vecchia's approximation, in blocks, of the Cholesky factor of a covariance matrix of points.

The points are taken a tile at a time, and each tile is conditioned on all the points before it: on
the near ones singly, and on the far ones through the averages of ever larger clusters. An average
is taken for a value at the cluster's centre. Nothing here communicates.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.cluster_tree import ClusterTree, Indices
from bayes_fem.linalg.matrix import Array

type Covariances = Callable[[Array, Array], Array]
"""From two sets of points, of shape (count, dimension), to the matrix of their covariances."""

_TILE = 64
# The clusters that a tile is conditioned on, by dimension.
_CLUSTERS = {1: 128, 2: 256, 3: 512}
# Up to so many points, the exact factor costs little more than the approximate one.
MOST_EXACT = 2000
_ROWS_AT_ONCE = 64
_ROUNDING = 4e-15


def least_noise(count: int) -> float:
    """The least variance of the errors of so many values, as a share of the values' own."""
    return _ROUNDING * math.sqrt(max(count, 25))


def lower_factor(matrix: Array, noise: Array) -> tuple[Array, Array]:
    """The Cholesky factor of a covariance matrix with noise added, and the noise that was added.

    That is at least what rounding errors need. The matrix's lower triangle is read and overwritten.
    """
    diagonal = np.einsum("ii->i", matrix)
    noise = np.maximum(noise, least_noise(len(noise)) * diagonal)
    diagonal += noise
    lower, failure = lapack.dpotrf(matrix, lower=True, overwrite_a=True)
    if failure:
        raise ConvergenceError(
            "the points are too close and their values too precise, next to the prior, for double "
            "precision: use a larger noise level"
        )
    return lower, noise


def lower_covariances(points: Array, covariances: Covariances) -> Array:
    """A matrix whose lower triangle is that of the covariance matrix of some points."""
    # LAPACK is quickest on a lower triangle that is stored by columns.
    columns = np.empty((len(points), len(points)))
    for start in range(0, len(points), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        columns[start:stop, start:] = covariances(points[start:stop], points[start:])
    return columns.T


class Tiling:
    """The tiles of some points, and the clusters before each. It serves any covariance.

    Args:
        points: Of shape (count, axes), in coordinates in which distance measures correlation.
        dimension: That of the domain, which on a surface is less than the number of axes.
    """

    def __init__(self, points: Array, dimension: int) -> None:
        self.tree = ClusterTree(points)
        self._points, self._most = points[self.tree.order], _CLUSTERS[dimension]
        self.tiles = self.tree.tiles(len(points) if len(points) <= MOST_EXACT else _TILE)
        self._cuts: dict[tuple[int, float], Indices] = {}

    def before(self, tile: slice, share: float = 1.0) -> Indices:
        """The clusters that a tile is conditioned on, or a coarser choice of a `share` as many."""
        if (tile.start, share) not in self._cuts:
            most = round(share * self._most)
            self._cuts[tile.start, share] = self.tree.cut(self._points[tile], most, tile.start)
        return self._cuts[tile.start, share]


class Averages:
    """The average over each cluster of values with independent errors, weighted by precision.

    Args:
        points, noise: The place of each value and the variance of its error, in the tree's order.

    Attributes:
        centres, noise: The same for each cluster.
    """

    def __init__(self, tree: ClusterTree, points: Array, noise: Array) -> None:
        self._tree, self._weights = tree, 1 / noise[:, None]
        self.noise = 1 / tree.sums(self._weights)[:, 0]
        self.centres = self.of(points)

    def of(self, values: Array) -> Array:
        """From values of shape (points, columns) to their averages, (clusters, columns)."""
        averages = self._tree.sums(self._weights * values) * self.noise[:, None]
        averages[: len(values)] = values
        return averages

    def transposed(self, amounts: Array) -> Array:
        """The transpose of `of`."""
        everything = slice(0, len(self._weights))
        return self._weights * self._tree.spread(amounts * self.noise[:, None], everything)

    def factor(self, clusters: Indices, covariances: Covariances) -> tuple[Array, Array]:
        """`lower_factor` for the covariance matrix of some averages."""
        matrix = lower_covariances(self.centres[clusters], covariances)
        return lower_factor(matrix, self.noise[clusters])


class VecchiaFactor:
    """L, for which L Lᵀ is nearly the covariance of values at points, plus that of their errors.

    It is exact for up to 2,000 points. Blocks have the shape (points, columns).

    Args:
        points, noise: The place of each value, and the variance of its error.
    """

    def __init__(
        self, tiling: Tiling, points: Array, noise: Array, covariances: Covariances
    ) -> None:
        self._tiling, self._tree, self._covariances = tiling, tiling.tree, covariances
        order = self._tree.order
        self._averages = Averages(self._tree, points[order], noise[order])

    def whitened(
        self, values: Array, tiles: Iterable[slice], share: float = 1.0
    ) -> tuple[Array, Array]:
        """What some tiles add to L⁻¹ `values`, and what each adds to log det L Lᵀ.

        No factor is kept. `share` is as for `Tiling.before`.
        """
        averages, order = self._averages.of(values[self._tree.order]), self._tree.order
        result, log_determinants = np.zeros(values.shape), []
        for tile in tiles:
            before = self._tiling.before(tile, share)
            clusters = np.append(before, np.arange(tile.start, tile.stop))
            factor = self._averages.factor(clusters, self._covariances)[0]
            solved = blas.dtrsm(1.0, factor, averages[clusters], lower=True)
            result[order[tile]] = solved[len(before) :]
            log_determinants.append(2 * np.log(factor.diagonal()[len(before) :]).sum())
        return result, np.array(log_determinants)

    def solve(self, values: Array) -> Array:
        """L⁻¹ times a block."""
        return self.whitened(values, self._tiling.tiles)[0]

    def times(self, normals: Array) -> Array:
        """L times a block, which turns standard normals into draws. The noise must be uniform."""
        order, sums = self._tree.order, np.zeros((self._tree.size, normals.shape[1]))
        for tile, before, slopes, root in self._regressions:
            self._tree.put(sums, tile, slopes @ sums[before] + root @ normals[order[tile]])
        return sums[np.argsort(order)]

    def transposed_times(self, values: Array) -> Array:
        """The transpose of `times`."""
        order, result = self._tree.order, np.empty(values.shape)
        amounts = np.zeros((self._tree.size, values.shape[1]))
        amounts[: len(values)] = values[order]
        for tile, before, slopes, root in reversed(self._regressions):
            own = self._tree.spread(amounts, tile)
            amounts[before] += slopes.T @ own
            result[order[tile]] = root.T @ own
        return result

    @cached_property
    def _regressions(self) -> list[tuple[slice, Indices, Array, Array]]:
        """Each tile, the clusters before it, its slopes on their sums, and a root of the rest."""
        found, noise = [], self._averages.noise
        for tile in self._tiling.tiles:
            before = self._tiling.before(tile)
            factor, count = (
                self._averages.factor(np.r_[before, tile], self._covariances)[0],
                len(before),
            )
            earlier, across, own = (
                factor[:count, :count],
                factor[count:, :count],
                factor[count:, count:],
            )
            slopes = solve_triangular(earlier, across.T, trans=1, lower=True, check_finite=False).T
            found.append((tile, before, slopes * noise[before] / noise[0], own.copy()))
        return found
