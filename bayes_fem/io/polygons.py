"""Outlines as people save them, made into simple polygons or refused with the place."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.io.files import place

type Ring = NDArray[np.float64]
type Rings = ArrayLike | Sequence[ArrayLike]

MAX_VERTICES = 100_000
# Points closer than this fraction of the outline's extent touch, since gmsh cannot tell them apart.
TOUCHING = 1e-7
_ON_THE_EDGE = 1e-3
_EDGES_AT_ONCE = 200


@dataclass(frozen=True)
class Region:
    """Rings that neither cross nor touch, each anticlockwise from its leftmost corner.

    Attributes:
        rings: Their corners, without repeated or collinear vertices.
        parents: For each, the index of the smallest ring around it, or −1.
        is_hole: For each, whether it lies in an odd number of others.
    """

    rings: list[Ring]
    parents: NDArray[np.intp]
    is_hole: NDArray[np.bool_]


def region_of(outline: Rings, holes: Sequence[ArrayLike]) -> Region:
    """Check and tidy an outline, of one ring or several, and further holes in it.

    Raises:
        InputError: If rings cross, touch, enclose no area or are wrongly nested.
    """
    import shapely

    parts = rings_of(outline)
    names = [f"ring {number + 1} of the outline" for number in range(len(parts))]
    names = names if names[1:] else ["the outline"]
    names += [f"hole {number + 1}" for number in range(len(holes))]
    given = [_vertices(ring, name) for ring, name in zip([*parts, *holes], names, strict=True)]
    reach = TOUCHING * np.ptp(np.vstack(given[: len(parts)]), axis=0).max()
    rings = [_corners(ring, name, reach) for ring, name in zip(given, names, strict=True)]
    _check_apart(rings, names, reach)
    shapes = np.array(list(map(shapely.Polygon, rings)))
    outer, inner = shapely.STRtree(shapes).query(shapes, "contains_properly")
    depths, parents = np.bincount(inner, minlength=len(rings)), np.full(len(rings), -1)
    is_next = depths[outer] == depths[inner] - 1
    parents[inner[is_next]] = outer[is_next]
    for index in range(len(parts), len(rings)):
        if depths[index] % 2 == 0:
            where = "inside another hole" if depths[index] else "outside the outline"
            raise InputError(f"{names[index]}, at {place(rings[index][0])}, lies {where}")
    rings = [ring if area(ring) > 0 else ring[::-1] for ring in rings]
    rings = [np.roll(ring, -np.lexsort(ring.T[::-1])[0], axis=0) for ring in rings]
    return Region(rings, parents, depths % 2 == 1)


def rings_of(outline: Any) -> list[Any]:
    """Return the rings of an outline, which is either one ring or a list of them."""
    try:
        return list(outline) if np.ndim(outline[0]) == 2 else [outline]
    except (TypeError, ValueError, LookupError):
        return [outline]


def area(ring: Ring) -> float:
    """Return the signed area of a ring of shape (count, 2), negative if it runs clockwise."""
    return float(_cross(ring - ring[0], edges(ring)).sum() / 2)


def edges(ring: Ring) -> NDArray[np.float64]:
    """Return the vector from each vertex of a ring to the next, of shape (count, 2)."""
    return np.roll(ring, -1, axis=0) - ring


def holds_any(rings: Sequence[Ring], points: NDArray[np.float64]) -> bool:
    """Return whether any of `points`, of shape (count, 2), is inside any ring or on its edge.

    A point counts as on the edge within a thousandth of the rings' extent.
    """
    import shapely

    reach = _ON_THE_EDGE * np.ptp(np.vstack(rings), axis=0).max()
    shapes = np.array([shapely.Polygon(ring) for ring in rings if len(ring) > 2], dtype=object)
    return bool(shapely.STRtree(shapely.points(points)).query(shapes, "dwithin", reach).size)


def _cross(a: NDArray, b: NDArray) -> NDArray:
    return a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]


def _vertices(given: ArrayLike, name: str) -> Ring:
    try:
        ring = np.array(given, dtype=float)
    except (TypeError, ValueError):
        ring = np.empty(0)
    if ring.ndim != 2 or ring.shape[1] != 2 or not ring.size or not np.isfinite(ring).all():
        raise InputError(f"{name} must be finite vertices of shape (count, 2)")
    if len(ring) > MAX_VERTICES:
        raise InputError(f"{name} has {len(ring):,} vertices; the limit is {MAX_VERTICES:,}")
    return ring


def _corners(ring: Ring, name: str, reach: float) -> Ring:
    """Drop repeated vertices, and those on the straight line between their neighbours."""
    ring = ring[np.hypot(*edges(ring).T) > reach]
    after = edges(ring)
    before = np.roll(after, 1, axis=0)
    rounding = 4 * np.finfo(float).eps * np.abs(ring).max(initial=0)
    straight = np.abs(_cross(before, after)) <= rounding * np.hypot(*(before + after).T)
    if (~straight).sum() < 3:
        raise InputError(f"{name} encloses no area: it needs three vertices that are not in line")
    return ring[~straight | (np.vecdot(before, after) < 0)]


def _check_apart(rings: list[Ring], names: list[str], reach: float) -> None:
    starts, steps = np.concatenate(rings), np.concatenate([edges(ring) for ring in rings])
    owners = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
    following = np.concatenate(
        [np.roll(np.flatnonzero(owners == ring), -1) for ring in range(len(rings))]
    )
    middles, lengths = starts + steps / 2, np.hypot(*steps.T)
    tree = KDTree(middles)
    for first in range(0, len(starts), _EDGES_AT_ONCE):
        batch = np.arange(first, min(first + _EDGES_AT_ONCE, len(starts)))
        # Of two edges that meet, the longer has the other's middle within its own length.
        near = tree.query_ball_point(middles[batch], lengths[batch] + reach)
        one = np.repeat(batch, [len(found) for found in near])
        other = np.fromiter(itertools.chain.from_iterable(near), int)
        a, b = np.concatenate([one, other]), np.concatenate([other, one])
        # The point of edge a that is nearest to the start of edge b, or else where the two cross.
        offset, turn = starts[b] - starts[a], _cross(steps[a], steps[b])
        share = np.clip(np.vecdot(offset, steps[a]) / lengths[a] ** 2, 0, 1)
        touch = np.hypot(*(offset - share[:, None] * steps[a]).T) <= reach
        is_slanted = np.abs(turn) > TOUCHING * lengths[a] * lengths[b]
        along_a, along_b = (
            _cross(offset, steps[edge]) / np.where(is_slanted, turn, np.nan) for edge in (b, a)
        )
        cross = (np.abs(along_a - 0.5) < 0.5) & (np.abs(along_b - 0.5) < 0.5) & (following[b] != a)
        if (met := np.flatnonzero((touch | cross) & (a != b) & (following[a] != b))).size:
            pair = met[0]
            where = starts[a[pair]] + (share if touch[pair] else along_a)[pair] * steps[a[pair]]
            outer, inner = sorted(owners[[a[pair], b[pair]]])
            raise InputError(
                f"{names[inner]} crosses or touches "
                f"{'itself' if inner == outer else names[outer]} at {place(where)}"
            )
