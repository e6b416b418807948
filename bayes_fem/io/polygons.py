"""Outlines as people save them, made into simple polygons or refused with the place."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.io.files import place

type Ring = NDArray[np.float64]

MAX_VERTICES = 100_000
# Points closer than this fraction of the outline's extent touch, since gmsh cannot tell them apart.
_TOUCHING = 1e-7
_ON_THE_EDGE = 1e-3
_EDGES_AT_ONCE = 200


def simple_rings(outline: ArrayLike, holes: Sequence[ArrayLike]) -> list[Ring]:
    """Check and tidy an outline and its holes, each given as vertices of shape (count, 2).

    Returns:
        The corners of the outline and then of each hole, anticlockwise from the leftmost, without
        repeated or collinear vertices.

    Raises:
        InputError: If rings cross, touch, enclose no area or are wrongly nested.
    """
    names = ["the outline", *(f"hole {number + 1}" for number in range(len(holes)))]
    given = [_vertices(ring, name) for ring, name in zip([outline, *holes], names, strict=True)]
    reach = _TOUCHING * np.ptp(given[0], axis=0).max()
    rings = [_corners(ring, name, reach) for ring, name in zip(given, names, strict=True)]
    _check_apart(rings, names, reach)
    for name, hole in zip(names[1:], rings[1:], strict=True):
        if not _encloses(rings[0], hole[0]):
            raise InputError(f"{name}, at {place(hole[0])}, lies outside the outline")
        if any(other is not hole and _encloses(other, hole[0]) for other in rings[1:]):
            raise InputError(f"{name}, at {place(hole[0])}, lies inside another hole")
    rings = [ring if area(ring) > 0 else ring[::-1] for ring in rings]
    return [np.roll(ring, -np.lexsort(ring.T[::-1])[0], axis=0) for ring in rings]


def area(ring: Ring) -> float:
    """Return the signed area of a ring of shape (count, 2), negative if it runs clockwise."""
    return float(_cross(ring - ring[0], edges(ring)).sum() / 2)


def edges(ring: Ring) -> NDArray[np.float64]:
    """Return the vector from each vertex of a ring to the next, of shape (count, 2)."""
    return np.roll(ring, -1, axis=0) - ring


def holds_any(ring: Ring, points: NDArray[np.float64]) -> bool:
    """Return whether any of `points`, of shape (count, 2), is inside the ring or on its edge.

    A point counts as on the edge within a thousandth of the ring's extent.
    """
    reach, steps = _ON_THE_EDGE * np.ptp(ring, axis=0).max(), edges(ring)
    squares = np.maximum(np.vecdot(steps, steps), np.finfo(float).tiny)

    def is_on_edge(point: NDArray) -> bool:
        share = np.clip(np.vecdot(point - ring, steps), 0, squares) / squares
        return bool(np.hypot(*(point - ring - share[:, None] * steps).T).min() <= reach)

    is_in_box = (points >= ring.min(axis=0) - reach) & (points <= ring.max(axis=0) + reach)
    return any(_encloses(ring, each) or is_on_edge(each) for each in points[is_in_box.all(axis=1)])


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
        is_slanted = np.abs(turn) > _TOUCHING * lengths[a] * lengths[b]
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


def _encloses(ring: Ring, point: NDArray) -> bool:
    arms = ring - point
    following = np.roll(arms, -1, axis=0)
    return bool(abs(np.arctan2(_cross(arms, following), np.vecdot(arms, following)).sum()) > np.pi)
