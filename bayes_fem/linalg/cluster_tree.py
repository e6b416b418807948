"""A binary tree of clusters of points, by which far points can be taken together.

The points are put in the order of a k-d tree whose halves have 2^level points. A *cluster* is such
a run of points, and those of level 0 are the points themselves. All clusters are numbered in one
sequence, level after level. Nothing here communicates.
"""

import numpy as np
from numpy.typing import NDArray

from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.intp]

# Coordinates are rounded to this share of their extent, so that rounding errors break no tie.
_RESOLUTION = 2.0**-34
# A cluster counts as at least this share of a tile's size, so that close pairs near it are opened.
_LEAST_SIZE = 0.1


def rounded(points: Array) -> Array:
    """Points of shape (count, dimension), moved into the unit box and rid of rounding errors."""
    shares = (points - points.min(axis=0)) / (np.ptp(points, axis=0).max() or 1.0)
    return np.round(shares / _RESOLUTION) * _RESOLUTION


class ClusterTree:
    """The tree of some points, of shape (count, dimension).

    Attributes:
        order: The indices of the points, in the order of the tree. Arrays over points have it.
        size: The number of clusters.
        diameters: That of each cluster's bounding box.
    """

    def __init__(self, points: Array) -> None:
        count = len(points)
        self._counts = -(-count // 2 ** np.arange((count - 1).bit_length() + 1))
        self._firsts = np.append(0, self._counts.cumsum())
        self.size, self.order, places = int(self._firsts[-1]), np.arange(count), rounded(points)
        for level in reversed(range(1, len(self._counts))):
            lows, highs = _boxes(places[self.order], level)
            clusters = np.arange(count) >> level
            along = places[self.order, (highs - lows).argmax(axis=1)[clusters]]
            self.order = self.order[np.lexsort([along, clusters])]
        ordered = points[self.order]
        boxes = [_boxes(ordered, level) for level in range(len(self._counts))]
        self._lows, self._highs = (np.vstack(each) for each in zip(*boxes, strict=True))
        self.diameters = np.linalg.norm(self._highs - self._lows, axis=1)

    def tiles(self, size: int) -> list[slice]:
        """The points in runs of `size`, a power of two, each of which is a cluster."""
        count = len(self.order)
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def sums(self, values: Array) -> Array:
        """From values of shape (points, columns) to their sums over all clusters."""
        sums = np.zeros((self.size, values.shape[1]))
        self.put(sums, slice(0, len(values)), values)
        return sums

    def put(self, sums: Array, run: slice, values: Array) -> None:
        """Give a run of points new values in an array of `sums`, and renew the clusters above."""
        sums[run] = values
        for level in range(1, len(self._counts)):
            start, stop = run.start >> level, -(-run.stop >> level)
            below = sums[self._firsts[level - 1] : self._firsts[level]][2 * start : 2 * stop]
            own = sums[self._firsts[level] :][start:stop]
            own[:] = below[::2]
            own[: len(below) // 2] += below[1::2]

    def spread(self, amounts: Array, run: slice) -> Array:
        """The transpose of `sums`: for each point of a run, the amounts of all its clusters."""
        points = np.arange(run.start, run.stop)
        return sum(
            amounts[first + (points >> level)] for level, first in enumerate(self._firsts[:-1])
        )

    def halves(self, clusters: Indices) -> Indices:
        """The clusters of the level below that make up these ones. Single points stay."""
        are_points = clusters < len(self.order)
        levels = np.searchsorted(self._firsts, clusters[~are_points], side="right") - 1
        places = 2 * (clusters[~are_points] - self._firsts[levels]) + np.arange(2)[:, None]
        below = (self._firsts[levels - 1] + places)[places < self._counts[levels - 1]]
        return np.append(clusters[are_points], below)

    def cut(self, tile: Array, most: int, before: int | None = None) -> Indices:
        """About `most` clusters that hold each point once, and are finest near some other points.

        Args:
            tile: Those other points.
            before: Only the points before this place in the order are to be held.
        """
        stop = len(self.order) if before is None else before
        if stop <= most:
            return np.arange(stop)
        low, high = tile.min(axis=0), tile.max(axis=0)
        least = _LEAST_SIZE * np.linalg.norm(high - low) + 1e-300
        # Clusters are opened in the order of the angle under which the tile sees them.
        angles, bounds, candidates = np.zeros(0), np.full(1, np.inf), []
        parents: Indices = np.zeros(1, np.intp)
        for level in reversed(range(len(self._counts))):
            places: Indices = np.add.outer(2 * parents, np.arange(2)).ravel()
            is_held = places << level < stop
            places, bounds = places[is_held], bounds.repeat(2)[is_held]
            clusters = self._firsts[level] + places
            gaps = np.maximum(self._lows[clusters] - high, low - self._highs[clusters]).clip(0)
            sizes = self.diameters[clusters]
            own = (sizes + least) / (np.linalg.norm(gaps, axis=1) + least / 10) * (sizes > 0)
            # No cluster is opened before its parent, and one that reaches past the stop always is.
            own = np.minimum(own, (1 - 1e-9) * bounds)
            own[np.minimum((places + 1) << level, len(self.order)) > stop] = np.inf
            candidates.append((clusters, bounds, own))
            angles = np.sort(np.append(angles, own[own < np.inf]))[-most:]
            limit = angles[0] if len(angles) == most else 0.0
            parents, bounds = places[own > limit], own[own > limit]
        clusters, above, own = map(np.concatenate, zip(*candidates, strict=True))
        return clusters[(above > limit) & (own <= limit)]


def _boxes(points: Array, level: int) -> tuple[Array, Array]:
    starts = np.arange(0, len(points), 2**level)
    return np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
