"""The kriging predictor, from readings to the values at all the points of a space.

With few readings it is exact. With many, the points are taken a tile at a time, and each tile is
kriged from the readings near it and from the averages of ever larger clusters of those far away.
Clusters that weigh much in the prediction, as those on the edge of a gap do, are split further.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy.linalg import blas, cho_solve, lapack

from bayes_fem.linalg.cluster_tree import Indices
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.vecchia import Averages
from bayes_fem.parallel import failing_together
from bayes_fem.progress import tracked
from bayes_fem.solvers.point_readings import PointReadings

MOST_EXACT = 3000
"""Up to so many readings, kriging is always exact."""
_TILE, _POINTS_AT_ONCE = 128, 512
# A tile starts from so many clusters, by dimension, for each of these values of the smoothness.
# Splitting may add so many more.
_SMOOTHNESS = 0.5, 1.0, 1.25
_CLUSTERS = {1: (200, 300, 400), 2: (300, 600, 1000), 3: (600, 1200, 2000)}
_FURTHER_CLUSTERS = {1: 400, 2: 1400, 3: 900}
# The clusters are split until their estimated error is this share of the sd.
_TOLERANCE = 3e-3
# Each round splits the worst clusters, which together make at most this share of its square.
_SPLIT_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class _Sources:
    """What the points of a tile are kriged from: readings, or averages of them.

    Attributes:
        tile: The indices of those points.
        prior: Their variance under the prior.
        indices: The rows of the sources among all.
        points: The point that each reads, or −1 if it reads several.
        factor, noise: From `lower_factor`.
        across: Their covariances with the points of the tile.
    """

    tile: Indices
    prior: float
    indices: Indices
    points: Indices
    factor: Array
    noise: Array
    across: Array

    @cached_property
    def variances(self) -> Array:
        """The kriging variance at each point of the tile."""
        (rows, columns), before = self._precise, np.full(len(self.tile), self.prior)
        before[columns] = self.noise[rows]
        return np.maximum(before - np.einsum("ij,ij->j", self._explained, self._explained), 0)

    @cached_property
    def weights(self) -> Array:
        """The weight of each source in the prediction at each point, (sources, points)."""
        weights = blas.dtrsm(1.0, self.factor, self._explained.T, side=1, lower=True).T
        rows, columns = self._precise
        weights[:, columns] *= -1
        weights[rows, columns] += 1
        return weights

    @cached_property
    def _precise(self) -> tuple[Indices, Indices]:
        """The sources that are precise readings of a point of the tile, and those points."""
        points = np.where(self.noise < self.prior, self.points, -1)
        return np.intersect1d(points, self.tile, return_indices=True)[1:]

    @cached_property
    def _explained(self) -> Array:
        # At a precise sensor it is the error of the reading that is kriged, and not the field.
        # Subtracting from the prior's variance would leave few digits.
        (rows, columns), across = self._precise, self.across.copy()
        across[:, columns] = 0
        across[rows, columns] = self.noise[rows]
        options = {"side": 1, "lower": True, "trans_a": True, "overwrite_b": True}
        return blas.dtrsm(1.0, self.factor, across.T, **options).T


class _AllReadings:
    """Every point is kriged from every reading, so the inverse is applied to those once."""

    def __init__(self, readings: PointReadings, points: Indices) -> None:
        self._readings, self.size = readings, len(readings)
        self._factor, self._noise = readings.factor()
        self.given_noise = readings.noise
        self.tiles = np.array_split(points, 1 + len(points) // _POINTS_AT_ONCE)

    def of(self, values: Array) -> Array:
        return cho_solve((self._factor, True), values, check_finite=False)

    transposed = of

    def near(self, number: int) -> _Sources:
        readings, function, tile = self._readings, self._readings.function, self.tiles[number]
        across = readings.mixed(function(readings.places, function.places[tile]))
        points = readings.indices if readings.mixing is None else np.full(self.size, -1)
        rows = np.arange(self.size)
        return _Sources(tile, function.variance, rows, points, self._factor, self._noise, across)


class _Clusters:
    """Each tile is kriged from clusters of readings, and has an inverse of its own.

    Args:
        points: The indices of the points to krige.
        effort: A factor on the number of clusters.
    """

    def __init__(self, readings: PointReadings, points: Indices, effort: int) -> None:
        self._function, space = readings.function, readings.function.space
        self._fewest = effort * _clusters_for(readings)
        self._most = self._fewest + effort * _FURTHER_CLUSTERS[space.dimension]
        self._tolerance = _TOLERANCE / effort**2
        self._chosen: dict[int, Indices] = {}
        self._tree = space.tiling(readings.indices, self._function.metric).tree
        self.size, order = self._tree.size, self._tree.order
        self._averages = Averages(self._tree, readings.places[order], readings.noise[order])
        self.given_noise = self._averages.noise
        self._points = np.pad(
            readings.indices[order], (0, self.size - len(order)), constant_values=-1
        )
        of_points = space.tiling(points, self._function.metric).tree
        self.tiles = [points[of_points.order[tile]] for tile in of_points.tiles(_TILE)]

    def of(self, values: Array) -> Array:
        return self._averages.of(values[self._tree.order])

    def transposed(self, amounts: Array) -> Array:
        return self._averages.transposed(amounts)[np.argsort(self._tree.order)]

    def near(self, number: int) -> _Sources:
        function, tile = self._function, self.tiles[number]
        if number in self._chosen:
            return self._sources(tile, self._chosen[number])
        clusters = self._tree.cut(function.space.positions[tile] @ function.metric, self._fewest)
        sources = self._sources(tile, clusters)
        while (finer := self._split(sources)) is not None:
            sources = self._sources(tile, finer)
        self._chosen[number] = sources.indices
        return sources

    def _sources(self, tile: Indices, clusters: Indices) -> _Sources:
        function, points = self._function, self._points[clusters]
        across = function(self._averages.centres[clusters], function.places[tile])
        factor, noise = self._averages.factor(clusters, function)
        return _Sources(tile, function.variance, clusters, points, factor, noise, across)

    def _split(self, sources: _Sources) -> Indices | None:
        """The clusters with the worst ones quartered; None if they will do, or are too many."""
        clusters, allowed = sources.indices, self._tolerance**2
        precisions = 1 / np.maximum(sources.variances, sources.noise.min())
        errors = sources.weights**2 @ precisions / len(precisions) * self._roughness[clusters]
        room = min(self._most - len(clusters), len(clusters)) // 3
        if errors.sum() < allowed or room < len(clusters) // 20:
            return None
        worst = np.argsort(-errors, kind="stable")
        mended = min(errors.sum() - allowed / 2, _SPLIT_SHARE * errors.sum())
        count = min(1 + int(np.searchsorted(errors[worst].cumsum(), mended)), room)
        finer = np.append(
            clusters[worst[count:]], self._tree.halves(self._tree.halves(clusters[worst[:count]]))
        )
        return finer if len(finer) > len(clusters) else None

    @cached_property
    def _roughness(self) -> Array:
        """For each cluster, about the variance of its average less the value at its centre."""
        function, origin = self._function, np.zeros((1, 1))
        places = self._averages.centres
        scale = np.linalg.norm(np.ptp(places, axis=0)) / (self._tree.diameters[-1] or 1.0)
        # The cluster is taken for two points, at the centres of its halves.
        gaps = scale * self._tree.diameters[:, None] / 4
        near, far = (function(origin, factor * gaps)[0] for factor in (1, 2))
        return np.maximum(1.5 * function.variance + far / 2 - 2 * near, 0)


def is_exact_for(readings: PointReadings) -> bool:
    """Whether every point is kriged from every one of these readings."""
    # Below this the tiles together would cost more than one exact factorisation.
    return len(readings) <= max(MOST_EXACT, 2.5 * _clusters_for(readings))


def _clusters_for(readings: PointReadings) -> int:
    function = readings.function
    return round(np.interp(function.smoothness, _SMOOTHNESS, _CLUSTERS[function.space.dimension]))


class KrigingWeights:
    """The matrix of kriging weights. Its methods are collective, as the ranks share the tiles.

    Blocks have a row for every reading or for every point, and are the same on all ranks.

    Args:
        room: The bytes in which each rank may keep weights for later calls.
        effort: A factor on the number of clusters.
        only_where_read: Whether to krige only the points that are read, and leave the others zero.

    Attributes:
        is_exact: Whether every point is kriged from every reading.
        tiles: The indices of the points in each tile.
    """

    def __init__(
        self,
        readings: PointReadings,
        room: float = 0,
        effort: int = 1,
        only_where_read: bool = False,
    ) -> None:
        space, self.is_exact = readings.function.space, is_exact_for(readings)
        points = np.unique(readings.indices) if only_where_read else np.arange(space.size)
        self._sources = (
            _AllReadings(readings, points) if self.is_exact else _Clusters(readings, points, effort)
        )
        self.tiles, self._comm, self._size = self._sources.tiles, space.comm, space.size
        self._room = room
        self._kept: dict[int, tuple[Indices, Array]] = {}
        self._variances: dict[int, Array] = {}

    def apply(self, values: Array, tiles: Sequence[int] | None = None) -> Array:
        """The predictions from values of the readings; with `tiles`, zero outside those."""
        result = np.zeros((self._size, values.shape[1]))
        given = self._sources.of(values)
        with failing_together(self._comm):
            for number in self._own(tiles):
                rows, weights = self._weights(number)
                result[self.tiles[number]] = weights.T @ given[rows]
        return self._comm.allreduce(result)

    def transposed(self, duals: Array) -> Array:
        """The weights of the readings in the predictions of linear functionals."""
        amounts = np.zeros((self._sources.size, duals.shape[1]))
        with failing_together(self._comm):
            for number in self._own():
                if (own := duals[self.tiles[number]]).any():
                    rows, weights = self._weights(number)
                    amounts[rows] += weights @ own
        return self._sources.transposed(self._comm.allreduce(amounts))

    def variances(self, tiles: Sequence[int] | None = None) -> Array:
        """The kriging variance at all points; with `tiles`, zero outside those."""
        result = np.zeros(self._size)
        with failing_together(self._comm):
            for number in self._own(tiles):
                if number not in self._variances:
                    self._variances[number] = self._sources.near(number).variances
                result[self.tiles[number]] = self._variances[number]
        return self._comm.allreduce(result)

    def added_noise(self) -> tuple[float, float]:
        """How much noise was added against rounding errors.

        Returns:
            The largest share that it has of a reading's variance given all the others, and the
            variance of that reading's noise with it.
        """
        worst = 0.0, 0.0
        with failing_together(self._comm):
            for number in self._own([0] if self.is_exact else None):
                near = self._sources.near(number)
                added = near.noise - self._sources.given_noise[near.indices]
                if not added.any():
                    continue
                inverse = lapack.dtrtri(near.factor, lower=True)[0].T
                # Readings of one point have only their noise between them, so they count as one.
                labels = np.where(near.points < 0, -1 - np.arange(len(added)), near.points)
                groups = np.unique(labels, return_inverse=True)[1]
                rows = np.zeros((groups.max() + 1, len(added)))
                np.add.at(rows, groups, inverse)
                shares = added / np.bincount(groups)[groups] * np.vecdot(rows, rows)[groups]
                worst = max(worst, (float(shares.max()), float(near.noise[shares.argmax()])))
        return self._comm.allreduce(worst, op=MPI.MAX)

    def _own(self, tiles: Sequence[int] | None = None) -> Iterator[int]:
        """This rank's share of some tiles, or of all. A tile always goes to the same rank."""
        numbers, comm = range(len(self.tiles)) if tiles is None else tiles, self._comm
        return tracked([each for each in numbers if each % comm.size == comm.rank], "tiles")

    def _weights(self, number: int) -> tuple[Indices, Array]:
        """A tile's sources, and the matrix that takes their values from `of` to its predictions."""
        if number in self._kept:
            return self._kept[number]
        near = self._sources.near(number)
        found = near.indices, near.across if self.is_exact else near.weights
        if not self.is_exact:
            self._variances[number] = near.variances
        if self._room > 0:
            self._kept[number], self._room = found, self._room - found[1].nbytes
        return found
