"""Finding which boxes of two sets meet, with DOLFINx's bounding-box trees."""

from collections.abc import Iterator

import numpy as np
from dolfinx import common, cpp, fem, geometry, graph, mesh
from mpi4py import MPI
from numpy.typing import NDArray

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
    count, comm, interval = len(lows), MPI.COMM_SELF, mesh.CellType.interval
    ends = np.stack([lows, highs], axis=1).reshape(2 * count, -1)
    cells = np.arange(2 * count, dtype=np.int32).reshape(count, 2)
    # `create_mesh` would reorder the cells, which takes quadratic time when all are separate.
    node_map, cell_map = common.IndexMap(comm, 2 * count), common.IndexMap(comm, count)
    links = graph.adjacencylist(cells)._cpp_object
    topology = cpp.mesh.Topology(interval, node_map, cell_map, links, None)
    element = fem.coordinate_element(interval, 1)
    shape = mesh.create_geometry(node_map, cells, element, ends, np.arange(2 * count))
    diagonals = cpp.mesh.Mesh_float64(comm, topology, shape._cpp_object)
    return geometry.bb_tree(mesh.Mesh(diagonals, None), 1)
