"""The kriging predictor, from readings to the values at all the points of a space.

With few readings it is exact. With many, the points are taken a tile at a time, and each tile is
kriged from the readings near it and from the averages of ever larger clusters of those far away.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from scipy.linalg import cho_solve, lapack, solve_triangular

from bayes_fem.linalg.cluster_tree import Indices
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.vecchia import Averages
from bayes_fem.parallel import failing_together
from bayes_fem.solvers.point_readings import PointReadings

MOST_EXACT = 3000
"""Up to so many readings, kriging is always exact."""
_TILE, _POINTS_AT_ONCE = 128, 512
# The clusters that a tile is kriged from, by dimension: for a smoothness up to 1, and above it.
_CLUSTERS = {1: (300, 400), 2: (600, 1000), 3: (1200, 2000)}


@dataclass(frozen=True, eq=False)
class _Sources:
    """What some points are kriged from: readings, or averages of them.

    Attributes:
        indices: Their rows among all sources.
        points: The point that each reads, or −1 if it reads several.
        factor, noise: From `lower_factor`.
        across: Their covariances with the points that are kriged.
    """

    indices: Indices
    points: Indices
    factor: Array
    noise: Array
    across: Array


class _AllReadings:
    """Every point is kriged from every reading, so the inverse is applied to those once."""

    def __init__(self, readings: PointReadings) -> None:
        self._readings, self.size = readings, len(readings)
        self._factor, self._noise = readings.factor()
        self.given_noise = readings.noise
        count = readings.function.space.size
        self.tiles = np.array_split(np.arange(count), -(-count // _POINTS_AT_ONCE))

    def of(self, values: Array) -> Array:
        return _solve(self._factor, values)

    transposed = of

    def near(self, tile: Indices) -> _Sources:
        readings, function = self._readings, self._readings.function
        across = readings.mixed(function(readings.places, function.places[tile]))
        points = readings.indices if readings.mixing is None else np.full(self.size, -1)
        return _Sources(np.arange(self.size), points, self._factor, self._noise, across)

    def weigh(self, sources: _Sources, block: Array) -> Array:
        return block


class _Clusters:
    """Each tile is kriged from `most` clusters of readings, and has an inverse of its own."""

    def __init__(self, readings: PointReadings, most: int) -> None:
        self._function, self._most, space = readings.function, most, readings.function.space
        self._tree = space.tiling(readings.indices, self._function.metric).tree
        self.size, order = self._tree.size, self._tree.order
        self._averages = Averages(self._tree, readings.places[order], readings.noise[order])
        self.given_noise = self._averages.noise
        self._points = np.pad(
            readings.indices[order], (0, self.size - len(order)), constant_values=-1
        )
        everywhere = space.tiling(np.arange(space.size), self._function.metric).tree
        self.tiles = [everywhere.order[tile] for tile in everywhere.tiles(_TILE)]

    def of(self, values: Array) -> Array:
        return self._averages.of(values[self._tree.order])

    def transposed(self, amounts: Array) -> Array:
        return self._averages.transposed(amounts)[np.argsort(self._tree.order)]

    def near(self, tile: Indices) -> _Sources:
        function = self._function
        clusters = self._tree.cut(function.space.positions[tile] @ function.metric, self._most)
        across = function(self._averages.centres[clusters], function.places[tile])
        factor, noise = self._averages.factor(clusters, function)
        return _Sources(clusters, self._points[clusters], factor, noise, across)

    def weigh(self, sources: _Sources, block: Array) -> Array:
        return _solve(sources.factor, block)


def is_exact_for(readings: PointReadings) -> bool:
    """Whether every point is kriged from every one of these readings."""
    # Below this the tiles together would cost more than one exact factorisation.
    return len(readings) <= max(MOST_EXACT, 2.5 * _clusters_for(readings))


def _clusters_for(readings: PointReadings) -> int:
    return _CLUSTERS[readings.function.space.dimension][readings.function.smoothness > 1]


class KrigingWeights:
    """The matrix of kriging weights. Its methods are collective, as the ranks share the tiles.

    Blocks have a row for every reading or for every point, and are the same on all ranks.

    Args:
        room: The bytes in which each rank may keep weights for later calls.
        effort: A factor on the number of clusters.

    Attributes:
        is_exact: Whether every point is kriged from every reading.
        tiles: The indices of the points in each tile.
    """

    def __init__(self, readings: PointReadings, room: float = 0, effort: int = 1) -> None:
        self._function, self._room, space = readings.function, room, readings.function.space
        most, self.is_exact = _clusters_for(readings), is_exact_for(readings)
        self._sources = (
            _AllReadings(readings) if self.is_exact else _Clusters(readings, effort * most)
        )
        self.tiles, self._comm, self._size = self._sources.tiles, space.comm, space.size
        self._kept: dict[int, tuple[Indices, Array]] = {}

    def apply(self, values: Array, tiles: slice = slice(None)) -> Array:
        """The predictions from values of the readings, at the points of some tiles; else zero."""
        result, given = np.zeros((self._size, values.shape[1])), self._sources.of(values)
        with failing_together(self._comm):
            for number, tile in self._own(tiles):
                if known := self._weights(number):
                    result[tile] = known[1].T @ given[known[0]]
                else:
                    near = self._sources.near(tile)
                    result[tile] = near.across.T @ self._sources.weigh(near, given[near.indices])
        return self._comm.allreduce(result)

    def transposed(self, duals: Array) -> Array:
        """The weights of the readings in the predictions of linear functionals."""
        amounts = np.zeros((self._sources.size, duals.shape[1]))
        with failing_together(self._comm):
            for number, tile in self._own():
                if not duals[tile].any():
                    continue
                if known := self._weights(number):
                    amounts[known[0]] += known[1] @ duals[tile]
                else:
                    near = self._sources.near(tile)
                    amounts[near.indices] += self._sources.weigh(near, near.across @ duals[tile])
        return self._sources.transposed(self._comm.allreduce(amounts))

    def variances(self, tiles: slice = slice(None)) -> Array:
        """The kriging variance at the points of some tiles, and zero at the others."""
        result, prior = np.zeros(self._size), self._function.variance
        with failing_together(self._comm):
            for _, tile in self._own(tiles):
                near, before = self._sources.near(tile), np.full(len(tile), prior)
                # At a precise sensor the variance is that of its error less what the others
                # explain of that. Subtracting from the prior's would leave few digits.
                precise = np.where(near.noise < prior, near.points, -1)
                _, columns, rows = np.intersect1d(tile, precise, return_indices=True)
                near.across[:, columns] = 0
                near.across[rows, columns] = before[columns] = near.noise[rows]
                explained = solve_triangular(
                    near.factor, near.across, lower=True, check_finite=False
                )
                result[tile] = np.maximum(before - np.square(explained).sum(axis=0), 0)
        return self._comm.allreduce(result)

    def added_noise(self) -> tuple[float, float]:
        """How much noise was added against rounding errors.

        Returns:
            The largest share that it has of a reading's variance given all the others, and the
            variance of that reading's noise with it.
        """
        worst = 0.0, 0.0
        with failing_together(self._comm):
            for _, tile in self._own(slice(1 if self.is_exact else None)):
                near = self._sources.near(tile)
                added = near.noise - self._sources.given_noise[near.indices]
                if not added.any():
                    continue
                inverse = lapack.dtrtri(near.factor.T)[0]
                # Readings of one point have only their noise between them, so they count as one.
                labels = np.where(near.points < 0, -1 - np.arange(len(added)), near.points)
                groups = np.unique(labels, return_inverse=True)[1]
                rows = np.zeros((groups.max() + 1, len(added)))
                np.add.at(rows, groups, inverse)
                shares = added / np.bincount(groups)[groups] * np.vecdot(rows, rows)[groups]
                worst = max(worst, (float(shares.max()), float(near.noise[shares.argmax()])))
        return self._comm.allreduce(worst, op=MPI.MAX)

    def _own(self, tiles: slice = slice(None)) -> Iterator[tuple[int, Indices]]:
        for number in range(len(self.tiles))[tiles][self._comm.rank :: self._comm.size]:
            yield number, self.tiles[number]

    def _weights(self, number: int) -> tuple[Indices, Array] | None:
        """A tile's sources and their weights, which are kept; None once there is no room."""
        if number not in self._kept and self._room > 0:
            near = self._sources.near(self.tiles[number])
            self._kept[number] = near.indices, self._sources.weigh(near, near.across)
            self._room -= near.across.nbytes
        return self._kept.get(number)


def _solve(factor: Array, block: Array) -> Array:
    return cho_solve((factor.T, False), block, check_finite=False)
