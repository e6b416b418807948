"""Meshes from arrays of nodes and cells, which a test may crack, move or renumber first."""

import basix.ufl
import numpy as np
import ufl
from dense import box
from dolfinx import mesh
from mpi4py import MPI


def box_arrays(cell, count):
    geometry = box(cell, count, MPI.COMM_SELF, warp=lambda x: x).geometry
    return geometry.x[:, : geometry.dim].copy(), geometry.dofmaps[0].astype(np.int64)


def cracked(nodes, cells):
    """The cells right of x = 1/2 get nodes of their own there."""
    on_crack = np.flatnonzero(np.isclose(nodes[:, 0], 0.5))
    twins = np.arange(len(nodes))
    twins[on_crack] = len(nodes) + np.arange(len(on_crack))
    is_right = nodes[cells, 0].mean(axis=1) > 0.5
    return np.vstack([nodes, nodes[on_crack]]), np.where(is_right[:, None], twins[cells], cells)


def renumbered(nodes, cells, rng):
    order = rng.permutation(len(nodes))
    return nodes[order], np.argsort(order)[rng.permutation(cells)]


def mesh_of(cell, nodes, cells, comm=MPI.COMM_WORLD):
    element = ufl.Mesh(basix.ufl.element("Lagrange", str(cell), 1, shape=nodes.shape[1:]))
    share = slice(None if comm.rank == 0 else 0)
    return mesh.create_mesh(comm, cells[share], element, nodes[share])
