"""Curves and surfaces in space, for the tests."""

import basix.ufl
import dolfinx
import numpy as np
from mpi4py import MPI
from scipy.spatial.transform import Rotation

from bayes_fem.dolfinx_private import with_coordinates
from bayes_fem.fem.distribution import partitioned_mesh
from bayes_fem.io.meshes import box_mesh

WORLD = MPI.COMM_WORLD
TURN = Rotation.from_rotvec([0.4, -0.9, 0.6]).as_matrix()


def turned(points):
    """Points of a line or a plane, moved rigidly to a general place in space."""
    return np.pad(points, [(0, 0), (0, 3 - points.shape[1])]) @ TURN.T + [3, -1, 2]


def rolled(points, radius=0.4):
    """Points of a line or a plane, with x wound round a cylinder. Lengths stay as they are."""
    angles = points[:, :1] / radius
    return np.hstack([radius * np.cos(angles), radius * np.sin(angles), points[:, 1:]])


def moved(mesh, move):
    return with_coordinates(mesh, move(mesh.geometry.x[:, : mesh.geometry.dim]))


def on_circle(angles, radius=1.0):
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


def circle(count, radius=1.0, degree=1, move=lambda points: points):
    nodes = move(on_circle(2 * np.pi * np.arange(count * degree) / (count * degree), radius))
    cells = np.add.outer(degree * np.arange(count), [0, degree, *range(1, degree)]) % len(nodes)
    spacing = basix.LagrangeVariant.equispaced
    element = basix.ufl.element("P", "interval", degree, spacing, shape=nodes.shape[1:])
    own = slice(None if WORLD.rank == 0 else 0)
    return partitioned_mesh(WORLD, element, cells[own], nodes[own], nodes[cells[own, 0]])


def sides(cells, where, cell_type="simplex"):
    """The submesh of some boundary facets of a unit box. Some ranks may own none of its cells."""
    box, dim = box_mesh(cells, cell_type=cell_type), len(cells) - 1
    facets = dolfinx.mesh.locate_entities_boundary(box, dim, where)
    return dolfinx.mesh.create_submesh(box, dim, facets)[0]


def on_sphere(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)
