"""An approximate inverse root of the covariance matrix of readings at points, for preconditioning.

The readings are ordered from coarse to fine, and each is regressed on the near ones before it. That
gives a sparse inverse Cholesky factor, as in Vecchia's approximation. Unlike the factor in
`vecchia`, it uses no averages of far points, which a smooth field without noise would tell from
values. Near readings say little of the long waves if they are noisy, so those waves can be split
off first, as the part of the field that some inducing points explain.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.spatial import KDTree

from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.intp]
type Correlations = Callable[[Array, Array], Array]
"""From two sets of points, of shape (count, dimension), to the matrix of their correlations."""

_TILE, _FIRST_TILE, _FINEST_LEVEL = 32, 400, 20
# A tile is regressed on the union of so many neighbours of each of its readings, by dimension. It
# is split if that union is so many times as large.
_NEIGHBOURS, _LARGEST_UNION = {1: 8, 2: 16, 3: 24}, 7
# Rounding errors in the correlations stay below this.
_ROUNDING = 1e-13


def scale_levels(points: Array) -> Indices:
    """A level for each point, so that those up to level l lie about 2^−l of their extent apart.

    Each level adds the most central point of every box of that size which has none yet.
    """
    shares = (points - points.min(axis=0)) / (1.001 * np.ptp(points, axis=0).max() or 1.0)
    levels, strides = np.full(len(points), _FINEST_LEVEL), 2 ** (_FINEST_LEVEL * np.arange(3))
    active = np.arange(len(points))
    for level in range(_FINEST_LEVEL):
        rests, boxes = np.modf(shares[active] * 2**level)
        keys = boxes.astype(np.int64) @ strides[: points.shape[1]]
        order = np.lexsort([((rests - 0.5) ** 2).sum(axis=1), levels[active] >= level, keys])
        active, is_first = active[order], np.diff(keys[order], prepend=-1) > 0
        levels[active[is_first]] = np.minimum(levels[active[is_first]], level)
        # A point that is alone in its box has no further part to play.
        if not len(active := active[~(is_first & np.append(is_first[1:], True))]):
            break
    return levels


@dataclass(frozen=True)
class WeightedValues:
    """Readings that are each a weighted sum of a field's values at a few nodes, plus an error.

    Attributes:
        places: Where each reading lies, of shape (readings, axes).
        nodes: Of shape (nodes, axes).
        weights: Of shape (readings, nodes).
        noise: The variance of each error.
    """

    places: Array
    nodes: Array
    weights: sparse.csr_array
    noise: Array

    def stencil(self, readings: Indices) -> tuple[Array, Array]:
        """The nodes that some readings see, and their weights as a dense matrix."""
        starts, stops = self.weights.indptr[readings], self.weights.indptr[readings + 1]
        rows = np.repeat(np.arange(len(readings)), stops - starts)
        entries = np.arange(len(rows)) + (stops - np.cumsum(stops - starts))[rows]
        seen, columns = np.unique(self.weights.indices[entries], return_inverse=True)
        dense = np.zeros((len(readings), len(seen)))
        dense[rows, columns] = self.weights.data[entries]
        return self.nodes[seen], dense


class InverseRoot:
    """R, for which RᵀR is about the inverse of the covariance matrix of some readings.

    The ranks share its rows. All pass the same arguments, and all its methods are collective.

    Args:
        correlations: Those of a stationary field with the variance 1.
        dimension: That of the domain.
        inducing: How many inducing points to use.

    Attributes:
        resolution: The typical variance of a reading given those before it.
    """

    def __init__(
        self,
        readings: WeightedValues,
        correlations: Correlations,
        dimension: int,
        inducing: int,
        comm: MPI.Intracomm,
    ) -> None:
        self._comm, places, count = comm, readings.places, len(readings.places)
        levels = scale_levels(places)
        # Only a part of the last level is needed, and any regular choice would favour a region.
        coarsest = np.argsort(levels + np.random.default_rng(0).uniform(size=count))
        waves = _long_waves(readings, correlations, places[coarsest[:inducing]])
        rows, whitened, left = [sparse.csr_array((0, count))], [waves[:0]], [np.zeros(0)]
        for tile, before in _tiles(places, levels, _NEIGHBOURS[dimension], comm):
            both = np.append(before, tile)
            (nodes, weights), own = readings.stencil(both), waves[both]
            matrix = weights @ correlations(nodes, nodes) @ weights.T - own @ own.T
            least = _ROUNDING * np.vecdot(weights, weights)
            lower = _cholesky(matrix, np.maximum(readings.noise[both], least))
            last = np.eye(len(both), len(tile), -len(before))
            root = linalg.solve_triangular(lower, last, "T", lower=True, check_finite=False).T
            entries = root.ravel(), np.tile(both, len(tile)), len(both) * np.arange(len(tile) + 1)
            rows.append(sparse.csr_array(entries, (len(tile), count)))
            whitened.append(root @ own)
            left.append(lower.diagonal()[len(before) :] ** 2)
        self.resolution = float(np.median(np.concatenate(comm.allgather(np.hstack(left)))))
        self._sparse, self._waves = sparse.vstack(rows, "csr"), np.vstack(whitened)
        # With the whitened waves V, this matrix S makes I + V S Vᵀ the inverse root of I + V Vᵀ.
        squares, axes = comm.bcast(np.linalg.eigh(comm.allreduce(self._waves.T @ self._waves)))
        roots = np.sqrt(1 + np.maximum(squares, 0))
        self._shrinking = axes / -(roots * (1 + roots)) @ axes.T

    def __call__(self, values: Array) -> Array:
        """From vectors with all the readings to this rank's entries of R times each."""
        return self._without_waves((self._sparse @ values.T).T)

    def transposed(self, whitened: Array) -> Array:
        """From this rank's entries of vectors to all those of Rᵀ times each."""
        return self._comm.allreduce(self._without_waves(whitened) @ self._sparse)

    def _without_waves(self, rows: Array) -> Array:
        return rows + self._comm.allreduce(rows @ self._waves) @ self._shrinking @ self._waves.T


def _long_waves(readings: WeightedValues, correlations: Correlations, points: Array) -> Array:
    """Columns whose outer products sum to what the values at some points explain of readings."""
    if not len(points):
        return np.zeros((len(readings.noise), 0))
    matrix = correlations(points, points)
    lower = _cholesky(matrix, 1e3 * _ROUNDING * matrix.diagonal())
    parts = np.array_split(points, math.ceil(len(points) / _TILE))
    across = np.hstack([readings.weights @ correlations(readings.nodes, each) for each in parts])
    solved = linalg.solve_triangular(lower, across.T, lower=True, check_finite=False)
    return np.ascontiguousarray(solved.T)


def _cholesky(matrix: Array, noise: Array) -> Array:
    """The lower factor of a covariance matrix plus noise, which is raised if rounding needs it."""
    for factor in np.geomspace(1, 1 / _ROUNDING, 14):
        lower, failure = linalg.lapack.dpotrf(matrix + np.diag(factor * noise), lower=True)
        if not failure:
            break
    return lower


def _tiles(
    places: Array, levels: Indices, neighbours: int, comm: MPI.Intracomm
) -> Iterator[tuple[Indices, Indices]]:
    """This rank's share of the tiles, each with the earlier points on which it is regressed."""
    counts = np.bincount(levels).cumsum()
    first = max(int((counts <= _FIRST_TILE).sum()) - 1, 0)
    # The last levels hold only the partners of close pairs, which would make scattered tiles.
    levels = np.minimum(levels, max(int((counts < 0.75 * len(levels)).sum()), first + 1))
    order = np.flatnonzero(levels <= first)
    if comm.rank == 0:
        yield order, order[:0]
    for level in np.unique(levels[levels > first]):
        (added,), known = np.nonzero(levels == level), len(order)
        order = np.append(order, added[KDTree(places[added], _TILE // 4).indices])
        # Halving follows the splits of the tree, so that every tile is compact.
        parts = 2 ** max(math.ceil(math.log2(len(added) / _TILE)), 0)
        edges = known + np.arange(parts + 1) * len(added) // parts
        tree, ranks = KDTree(places[order]), np.arange(1, min(neighbours, len(order)) + 1)
        pending = list(pairwise(edges))[comm.rank :: comm.size]
        while pending:
            start, stop = pending.pop()
            near = tree.query(places[order[start:stop]], ranks)[1]
            before = np.unique(near[near < start])
            if len(before) > _LARGEST_UNION * neighbours:
                pending += pairwise([start, (start + stop) // 2, stop])
            else:
                yield order[start:stop], order[before]
