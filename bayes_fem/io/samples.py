"""Values at points from a file: matching them to nodes, and interpolating them on a grid."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import place

if TYPE_CHECKING:
    from scipy.spatial import KDTree

type Array = NDArray[np.float64]

# Coordinates that differ by this fraction of their size are the same but for arithmetic.
_ROUNDOFF = 1e-13
# However coarsely it was rounded, a point must be this much nearer its node than the next node is.
_NODE_SHARE = 0.25
# A grid may lack points, as a raster does outside its region, down to this share of them.
_LEAST_FILL = 0.1


class Samples:
    """Distinct points of shape (N, dim) with a value each.

    `origin(i)` names the file, and the place in it, of entry i of the arrays given.
    """

    def __init__(self, points: Array, values: Array, origin: Callable[[int], str]) -> None:
        order = np.lexsort(points.T)
        points, values = points[order], values[order]
        repeated = np.append(False, (points[1:] == points[:-1]).all(axis=1))
        jumps = np.abs(np.diff(values, prepend=values[0]))
        size = np.abs(values[np.isfinite(values)]).max(initial=0)
        if (clash := np.flatnonzero(repeated & (jumps > 1e-6 * size))).size:
            raise InputError(
                f"{origin(order[clash[0]])}: a second, different value at "
                f"{place(points[clash[0]])}; a field has one value at each point"
            )
        self.points, self.values = points[~repeated], values[~repeated]
        self._roundoff = _ROUNDOFF * np.abs(points).max()

    def __len__(self) -> int:
        return len(self.values)

    def at_nodes(self, nodes: Array, *, rounded: bool) -> Array:
        """The value at each node, or NaN where no point is that node.

        With `rounded`, a point may be off by the rounding that its digits show.
        """
        distance, nearest = self._tree.query(nodes)
        found = distance <= self._roundoff
        if rounded and not found.all():
            error = np.abs(self.points[nearest] - nodes)
            near = ~found & (error <= self._rounding[nearest] + self._roundoff).all(axis=1)
            if near.any():
                spacing = _tree_of(nodes).query(nodes[near], k=[2])[0][:, 0]
                found[near] = distance[near] <= _NODE_SHARE * spacing
        return np.where(found, self.values[nearest], np.nan)

    @property
    def is_grid(self) -> bool:
        """Whether the points lie on lines parallel to the axes, evenly spaced or not."""
        counts = [len(lines) for lines, _ in self._grid_lines]
        return min(counts) > 1 and len(self) >= _LEAST_FILL * math.prod(counts)

    def on_grid(self, nodes: Array) -> Array:
        """Multilinear interpolation, with NaN outside the grid and next to its gaps."""
        table = np.full([len(lines) for lines, _ in self._grid_lines], np.nan)
        table[tuple(index for _, index in self._grid_lines)] = self.values
        brackets = [
            _bracket(lines, nodes[:, axis], self._rounding[:, axis].max(), self._roundoff)
            for axis, (lines, _) in enumerate(self._grid_lines)
        ]
        result = np.zeros(len(nodes))
        for corner in itertools.product(*brackets):
            weight = math.prod(weight for _, weight in corner)
            value = table[tuple(index for index, _ in corner)]
            result += np.where(weight == 0, 0, weight * value)
        return result

    @functools.cached_property
    def _tree(self) -> "KDTree":
        return _tree_of(self.points)

    @functools.cached_property
    def _rounding(self) -> Array:
        return np.column_stack([_rounding_error(axis) for axis in self.points.T])

    @functools.cached_property
    def _grid_lines(self) -> list[tuple[Array, NDArray[np.intp]]]:
        """For each axis, its distinct coordinates, and which of them each point has."""
        axes = []
        for coordinates in self.points.T:
            distinct = np.unique(coordinates)
            lines = distinct[np.diff(distinct, prepend=-np.inf) > self._roundoff]
            axes.append((lines, np.searchsorted(lines, coordinates, side="right") - 1))
        return axes


def _tree_of(points: Array) -> "KDTree":
    from scipy.spatial import KDTree

    return KDTree(points, balanced_tree=False, compact_nodes=False)


def _rounding_error(numbers: Array) -> Array:
    """How far saving may have moved each number, judged by the digits that they all keep.

    Files keep a fixed count of decimals, or of significant digits, or single precision.
    """
    single = float(np.finfo(np.float32).eps) * np.abs(numbers)
    probe = numbers[:: 1 + len(numbers) // 2000]
    probe = probe[probe != 0]
    if not probe.size:
        return single

    def decade(x: Array) -> Array:
        return 10.0 ** np.floor(np.log10(np.abs(x) + np.finfo(float).tiny))

    def last_place(leading: Array | float) -> float:
        for digits in range(13):
            scaled = probe / leading * 10.0**digits
            if np.allclose(scaled, scaled.round(), rtol=1e-15, atol=0):
                return 10.0**-digits
        return 0.0

    largest = decade(probe).max()
    fixed, significant = largest * last_place(largest), decade(numbers) * last_place(decade(probe))
    return single + 0.5 * np.maximum(fixed, significant)


def _bracket(
    lines: Array, x: Array, rounding: float, roundoff: float
) -> tuple[tuple[NDArray[np.intp], Array], ...]:
    """The grid lines on either side of each x, and their weights; NaN beyond the ends."""
    left = (np.searchsorted(lines, x) - 1).clip(0, len(lines) - 2)
    step = lines[left + 1] - lines[left]
    share = (x - lines[left]) / step
    # A grid saved to a few digits can fall just short of the boundary that it was made for.
    slack = np.minimum(rounding / step, 0.01) + roundoff / step
    outside = (share < -slack) | (share > 1 + slack)
    share = np.where(share < roundoff / step, 0, np.where(share > 1 - roundoff / step, 1, share))
    share[outside] = np.nan
    return (left, 1 - share), (left + 1, share)
