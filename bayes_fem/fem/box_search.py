"""Finding which boxes of two sets meet, with DOLFINx's bounding-box trees."""

from collections.abc import Iterator

import numpy as np
from dolfinx import geometry
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import separate_intervals
from bayes_fem.linalg.matrix import Array

_PAIRS_AT_ONCE = 200_000
_FIRST_BATCH = 128


class BoxSearch:
    """Boxes with sides along the axes, from corners of shape (count, dimension), on one process."""

    def __init__(self, lows: Array, highs: Array) -> None:
        self._tree = _tree_of(lows, highs)

    def meeting(
        self, lows: Array, highs: Array
    ) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32]]]:
        """The pairs (given box, own box) that meet, in batches that never split a given box's."""
        start, size = 0, _FIRST_BATCH
        while start < len(lows):
            batch = slice(start, start + size)
            tree = _tree_of(lows[batch], highs[batch])
            given, own = geometry.compute_collisions_trees(tree, self._tree).reshape(-1, 2).T
            yield start + given, own
            start, size = batch.stop, min(8 * size, 1 + size * _PAIRS_AT_ONCE // (1 + len(own)))


def _tree_of(lows: Array, highs: Array) -> geometry.BoundingBoxTree:
    """DOLFINx makes trees of cells only, so each box becomes the interval along its diagonal."""
    return geometry.bb_tree(separate_intervals(lows, highs), 1)
