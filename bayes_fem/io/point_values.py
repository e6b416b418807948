"""Values at points from a file, and matching those points to the nodes of a mesh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import in_each_box
from bayes_fem.io.files import place
from bayes_fem.linalg.matrix import Array

# Coordinates that differ by this fraction of their size are the same but for arithmetic.
_ROUNDOFF = 1e-13
# However coarsely it was rounded, a point must be this much nearer its node than the next node is.
# It must stay below 0.206, at which the thirds of an edge would pass for the nodes of a cubic.
_NODE_SHARE = 0.2


@dataclass(frozen=True)
class PointValues:
    """Values at distinct points, as read from a file. Nothing here is collective.

    Attributes:
        points: The coordinates, of shape (N, dim).
        values: One value for each point.
        rounding: How far saving to a file may have moved each coordinate, of shape (N, dim).
        roundoff: How far floating-point arithmetic may have moved any coordinate.
    """

    points: Array
    values: Array
    rounding: Array
    roundoff: float

    @classmethod
    def distinct(cls, points: Array, values: Array, origin: Callable[[int], str]) -> Self:
        """Merge repeated points, and refuse any that has two different values.

        `points` has the shape (N, dim). `origin(i)` names the file and line of point i.
        """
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
        points, values = points[~repeated], values[~repeated]
        rounding = np.column_stack([_rounding_error(axis) for axis in points.T])
        return cls(points, values, rounding, _ROUNDOFF * np.abs(points).max())

    def __len__(self) -> int:
        return len(self.values)

    def parts(self, boxes: Array) -> Iterator[Self]:
        """Yield the points within rounding of each of `boxes`, of shape (count, 2, dim)."""
        reach = self.rounding + self.roundoff
        for rows in in_each_box(self.points - reach, self.points + reach, boxes):
            points, values, rounding = self.points[rows], self.values[rows], self.rounding[rows]
            yield replace(self, points=points, values=values, rounding=rounding)

    def at_nodes(self, nodes: Array, *, rounded: bool) -> Array:
        """Return the value at each of `nodes`, of shape (M, dim), or NaN if no point is there.

        With `rounded`, a point may be off by the rounding that its digits show.
        """
        if not len(self):
            return np.full(len(nodes), np.nan)
        reach = 2 * (self.roundoff + rounded * np.linalg.norm(self.rounding.max(axis=0)))
        distance, nearest = _tree_of(self.points).query(nodes, distance_upper_bound=reach)
        nearest = nearest.clip(max=len(self) - 1)
        found = distance <= self.roundoff
        if rounded and not found.all():
            error = np.abs(self.points[nearest] - nodes)
            near = ~found & (error <= self.rounding[nearest] + self.roundoff).all(axis=1)
            if near.any():
                spacing = _tree_of(nodes).query(nodes[near], k=[2])[0][:, 0]
                found[near] = distance[near] <= _NODE_SHARE * spacing
        return np.where(found, self.values[nearest], np.nan)


def _tree_of(points: Array) -> KDTree:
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
