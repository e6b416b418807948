"""Small mesh files for tests, written by rank 0 through meshio and gmsh."""

from contextlib import contextmanager

import gmsh
import meshio
import numpy as np
from mpi4py import MPI

from bayes_fem.io.meshes import box_mesh
from bayes_fem.parallel import on_root

WORLD = MPI.COMM_WORLD
# By dimension and count of nodes: meshio's name for a cell, and its order of DOLFINx's nodes.
_CELLS = {
    (1, 2): ("line", [0, 1]),
    (2, 3): ("triangle", [0, 1, 2]),
    (2, 4): ("quad", [0, 1, 3, 2]),
    (3, 4): ("tetra", [0, 1, 2, 3]),
    (3, 8): ("hexahedron", [0, 1, 3, 2, 4, 5, 7, 6]),
}


def block(counts, low, high, cell_type="simplex"):
    """The points and cells of a box."""
    geometry = box_mesh(counts, [low, high], cell_type, MPI.COMM_SELF).geometry
    return geometry.x[:, : len(counts)].copy(), geometry.dofmaps[0].astype(np.int64)


def together(*pieces):
    """The points and cells of several pieces, which share no nodes."""
    starts = np.cumsum([0, *(len(points) for points, _ in pieces)])
    cells = [cells + start for (_, cells), start in zip(pieces, starts, strict=False)]
    return np.concatenate([points for points, _ in pieces]), np.concatenate(cells)


def fused(points, cells, where=lambda points: np.ones(len(points), bool)):
    """With one node for each group of coincident points at which `where` holds."""
    apart = np.where(where(points), -1, np.arange(len(points)))
    keys = np.column_stack([points.round(12), apart])
    _, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return points[first], inverse[cells]


def write_cells(path, points, cells):
    name, order = _CELLS[points.shape[1], cells.shape[1]]
    mesh = meshio.Mesh(np.pad(points, ((0, 0), (0, 3 - points.shape[1]))), {name: cells[:, order]})
    on_root(WORLD, lambda: mesh.write(path))
    return path


@contextmanager
def _gmsh_session(options):
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        for option, value in options.items():
            gmsh.option.setNumber(f"Mesh.{option}", value)
        yield
    finally:
        gmsh.finalize()


def write_with_gmsh(path, make, **options):
    """Save the mesh that `make(gmsh.model)` generates. `options` are those of gmsh's `Mesh.`."""

    def write():
        with _gmsh_session(options):
            make(gmsh.model)
            gmsh.write(str(path))

    on_root(WORLD, write)
    return path
