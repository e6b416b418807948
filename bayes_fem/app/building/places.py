"""Which rows of a table are at one place: exactly, up to rounding, or up to a survey's scatter."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

type Numbers = NDArray[np.float64]
type Indices = NDArray[np.intp]

_DECIMALS = range(-2, 16)
# Arithmetic in double precision, as in a change of units and back, moves a number by less.
_DOUBLE_RTOL = 1e-15
# Rounding moves a point by less than this share of the points' mean spacing, and of the distance
# to its fourth neighbour. The second limit keeps the points of a dense transect apart.
_SHARE_OF_SPACING, _NEIGHBOUR = 0.1, 4
# Scattered positions of one place have an empty space around them, of this many times their
# volume. One in that many points has such a neighbour by chance, so a larger share must have one.
_EMPTY_VOLUMES, _LEAST_SHARE, _FEWEST_PLACES = 100, 0.1, 4
_SCATTER_PER_EXTENT, _ROWS_EXAMINED, _MOST_VISITS = 0.02, 300, 400


def groups_of(*columns: NDArray | None) -> Indices:
    """Return a number for each row, which rows share if they agree in all these columns."""
    rows = np.column_stack([each for each in columns if each is not None])
    order = np.lexsort(rows.T[::-1])
    groups = np.empty(len(rows), dtype=np.intp)
    groups[order] = np.append(0, np.cumsum(np.diff(rows[order], axis=0).any(axis=1)))
    return groups


def exact_places(points: Numbers) -> Indices:
    """Return a number for each point, which equal points share. The numbers run from 0."""
    # Most tables repeat no place, which one quick sort shows.
    mixed = points @ np.sqrt([1, 7, 11, 13, 17, 19])[: points.shape[1]]
    return np.arange(len(points)) if len(np.unique(mixed)) == len(mixed) else groups_of(points)


def agree_in_single_precision(first: Numbers, second: Numbers) -> NDArray[np.bool_]:
    """Return, entry by entry, whether one is the other after a passage through 32 bits.

    Two numbers that merely share their first seven digits are distinct. One of them must be the
    32-bit number, or the other one, to all the digits that it has.
    """
    with np.errstate(over="ignore"):
        is_equal = first.astype(np.float32) == second.astype(np.float32)
    # Numbers beyond the range of single precision all become zero or infinity.
    is_equal &= np.isclose(first, second, rtol=1e-6, atol=0)
    is_open = is_equal & ~np.isclose(first, second, rtol=_DOUBLE_RTOL, atol=0)
    singles = first[is_open].astype(np.float32).tolist()
    is_equal[is_open] = [
        any(_is_rounding(*pair) for pair in ((a, single), (b, single), (a, b), (b, a)))
        for a, b, single in zip(
            first[is_open].tolist(), second[is_open].tolist(), singles, strict=True
        )
    ]
    return is_equal


def _is_rounding(short: float, full: float) -> bool:
    """Return whether `short` is `full`, to the significant digits that `short` has."""
    digits = len(repr(short).partition("e")[0].replace(".", "").strip("-0"))
    return abs(float(f"{full:.{digits}g}") - short) <= _DOUBLE_RTOL * abs(short)


def agree_when_rounded(first: Numbers, second: Numbers) -> NDArray[np.bool_]:
    """Return, entry by entry, whether one is the other in single precision or with fewer digits."""
    agree = agree_in_single_precision(first, second)
    for decimals in _DECIMALS:
        with np.errstate(over="ignore"):
            is_round = (first == first.round(decimals)) | (second == second.round(decimals))
        agree |= is_round & (np.abs(first - second) <= 0.500001 * 10.0**-decimals)
    return agree


def rounded_places(points: Numbers, written: Numbers) -> Indices:
    """Return a number for each point, which points share if they differ only by rounding.

    Args:
        points: The coordinates, of shape (count, dimension).
        written: The columns of the file that they were computed from, with a row for each point.
    """
    places = exact_places(points)
    rows = np.empty(places.max() + 1, dtype=np.intp)
    rows[places] = np.arange(len(places))
    if len(rows) <= _NEIGHBOUR:
        return places
    sides = np.ptp(points, axis=0)
    volume = np.maximum(sides / sides.max(), 0.1).prod()
    spacing = sides.max() * (volume / len(rows)) ** (1 / points.shape[1])
    tree = _tree_of(points[rows])
    # Points in the order of the tree are found several times faster.
    own, reach = tree.indices, _SHARE_OF_SPACING * spacing
    distances, other = map(np.ravel, tree.query(tree.data[own], [2], distance_upper_bound=reach))
    pairs = np.flatnonzero(np.isfinite(distances))
    pairs = pairs[agree_when_rounded(written[rows[own[pairs]]], written[rows[other[pairs]]]).all(1)]
    around = tree.query(tree.data[own[pairs]], [_NEIGHBOUR + 1])[0][:, 0]
    pairs = pairs[distances[pairs] < _SHARE_OF_SPACING * around]
    if not len(pairs):
        return places
    links = coo_array((np.ones(len(pairs)), (own[pairs], other[pairs])), shape=(len(rows),) * 2)
    return connected_components(links, directed=False)[1][places]


def revisits(points: Numbers) -> tuple[Indices, Indices]:
    """Return pairs of rows that seem to be one place whose position was measured anew.

    Such rows form small, tight groups with much empty space around each. Of a large table only a
    sample is examined. The result is empty if chance could explain the groups.
    """
    count, dim = points.shape
    most, none = min(count // _FEWEST_PLACES, _MOST_VISITS), np.empty(0, dtype=np.intp)
    if most < 2:
        return none, none
    rows = np.sort(np.random.default_rng(0).permutation(count)[:_ROWS_EXAMINED])
    distances, neighbours = _tree_of(points).query(points[rows], most + 1)
    inner, outer = distances[:, 1:-1], distances[:, 2:]
    is_small = (inner > 0) & (inner < _SCATTER_PER_EXTENT * np.ptp(points, axis=0).max())
    is_edge = is_small & (outer > _EMPTY_VOLUMES ** (1 / dim) * inner)
    grouped = np.flatnonzero(is_edge.any(axis=1))
    if len(grouped) < max(_LEAST_SHARE * len(rows), 2 * _FEWEST_PLACES):
        return none, none
    which, position = np.nonzero(np.arange(most + 1) <= is_edge[grouped].argmax(1)[:, None] + 1)
    return rows[grouped[which]], neighbours[grouped[which], position]


def _tree_of(points: Numbers) -> KDTree:
    return KDTree(points, balanced_tree=False, compact_nodes=False)
