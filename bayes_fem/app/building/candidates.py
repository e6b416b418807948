"""Places for sensors, spread evenly over a mesh."""

import numpy as np
from dolfinx.mesh import Mesh, compute_midpoints
from numpy.typing import NDArray

from bayes_fem.fem.manifolds import globe_of
from bayes_fem.parallel import bounding_box


def evenly_spaced_points(
    mesh: Mesh, cells: NDArray[np.int32] | None, count: int
) -> NDArray[np.float64]:
    """Pick about `count` cell centres, one in each box of a regular grid. Collective.

    Args:
        mesh: The mesh.
        cells: This rank's cells to choose from, or None for all.
        count: The approximate number of points.

    Returns:
        Points of shape (J, dimension). They are the same on all ranks, and for any number of ranks.
        On the globe they are longitudes and latitudes.
    """
    dim, comm = mesh.topology.dim, mesh.comm
    if cells is None:
        cells = np.arange(mesh.topology.index_map(dim).size_local, dtype=np.int32)
    centres = compute_midpoints(mesh, dim, cells)[:, : mesh.geometry.dim]
    numbers = mesh.topology.original_cell_index[cells]
    low, high = bounding_box(comm, centres)

    def thinned(points: NDArray, numbers: NDArray, side: float) -> tuple[NDArray, NDArray]:
        scaled = (points - low) / side + 0.5
        boxes, offsets = np.divmod(scaled, 1)
        order = np.lexsort([numbers, np.square(offsets - 0.5).sum(axis=1).round(6)])
        kept = order[np.unique(boxes[order], axis=0, return_index=True)[1]]
        return points[kept], numbers[kept]

    def on_grid(side: float) -> NDArray[np.float64]:
        points, labels = zip(*comm.allgather(thinned(centres, numbers, side)), strict=True)
        return thinned(np.concatenate(points), np.concatenate(labels), side)[0]

    side = float((high - low).max() or 1) / count ** (1 / dim)
    # The first grid shows how much of its box the domain fills.
    points = on_grid(side * (len(on_grid(side)) / count) ** (1 / dim))
    return globe.places(points) if (globe := globe_of(mesh)) else points
