"""How a mesh lies in space: it fills it, or is a curve or surface, perhaps on the globe.

Users give and get coordinates as the mesh has them, but on the globe as longitude and latitude.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI

from bayes_fem.fem.globe import Globe
from bayes_fem.linalg.matrix import Array

type Expression = ufl.core.expr.Expr

# A coordinate that varies by less than this share of the mesh's extent is constant.
_CONSTANT = 1e-10


@dataclass(frozen=True)
class _Origin:
    """What a mesh stands for.

    Attributes:
        globe: The globe that it lies on, if any.
        cell_size: The size of the largest cell in the meshes that it was refined from.
    """

    globe: Globe | None = None
    cell_size: float = 0.0


_origins: WeakKeyDictionary[Mesh, _Origin] = WeakKeyDictionary()


def globe_of(mesh: Mesh) -> Globe | None:
    """The globe that a mesh was made for; None for any other mesh."""
    return _origins.get(mesh, _Origin()).globe


def mark_as_on(globe: Globe, mesh: Mesh) -> None:
    """Note that the coordinates of a surface are positions on a globe."""
    _origins[mesh] = replace(_origins.get(mesh, _Origin()), globe=globe)


def inherit(parent: Mesh, child: Mesh) -> None:
    """Note that a mesh is a refinement or a part of another. Collective.

    It then lies on the same globe, and takes the points that its parent's flat cells passed by.
    """
    if (dim := parent.topology.dim) < parent.geometry.dim:
        cells = np.arange(parent.topology.index_map(dim).size_local, dtype=np.int32)
        largest = parent.h(dim, cells).max(initial=ancestral_cell_size(parent))
        _origins[child] = _Origin(globe_of(parent), parent.comm.allreduce(largest, op=MPI.MAX))


def ancestral_cell_size(mesh: Mesh) -> float:
    """The size of the largest cell in the curves or surfaces that a mesh comes from, or 0."""
    return _origins.get(mesh, _Origin()).cell_size


def bounds(mesh: Mesh) -> tuple[Array, Array]:
    """The lowest and the highest corner of the box around a mesh. Collective."""
    axes = mesh.geometry.x.T[: mesh.geometry.dim]
    own = np.array([[along.min(initial=np.inf), -along.max(initial=-np.inf)] for along in axes])
    low, high = mesh.comm.allreduce(own, op=np.minimum).T
    return low, -high


def axis_count(mesh: Mesh) -> int:
    """The number of coordinates that a mesh needs; any later ones are constant on it. Collective.

    DOLFINx gives a flat mesh three coordinates when it reads a gmsh file or refines uniformly.
    """
    if mesh.geometry.dim == mesh.topology.dim or globe_of(mesh):
        return mesh.geometry.dim
    low, high = bounds(mesh)
    varying = np.flatnonzero(high - low > _CONSTANT * (high - low).max())
    return max(mesh.topology.dim, int(varying.max(initial=0)) + 1)


def is_embedded(mesh: Mesh) -> bool:
    """Whether a mesh is a curve off the x axis, or a surface off the x-y plane. Collective."""
    return axis_count(mesh) > mesh.topology.dim


def kind_of(mesh: Mesh) -> str:
    """The word for an embedded mesh."""
    return "curve" if mesh.topology.dim == 1 else "surface"


def flat_frame(mesh: Mesh) -> Array | None:
    """Orthonormal rows that span a straight curve or flat surface; None if it is bent. Collective.

    The last row points as nearly along the last axis as it can, so that maps stand upright.
    """
    dim, (low, high) = mesh.topology.dim, bounds(mesh)
    x = (mesh.geometry.x[:, : len(low)] - (low + high) / 2) / (high - low).max()
    count, sums, products = (mesh.comm.allreduce(each) for each in (len(x), x.sum(0), x.T @ x))
    variances, axes = np.linalg.eigh(products / count - np.outer(sums, sums) / count**2)
    if variances[:-dim].sum() > 1e-13:
        return None
    projector = axes[:, -dim:] @ axes[:, -dim:].T
    rows: list[Array] = []
    for axis in reversed(range(len(low))) if dim > 1 else range(len(low)):
        if len(rows) < dim and projector[axis, axis] > 1e-6:
            rows.append(projector[axis] / np.sqrt(projector[axis, axis]))
            projector = projector - np.outer(rows[-1], rows[-1])
    return np.array(rows[::-1])


def positions(mesh: Mesh, points: Array) -> Array:
    """The Cartesian coordinates of a user's points, which are of shape (count, dimension)."""
    globe = globe_of(mesh)
    return globe.positions(points) if globe and points.shape[1] == 2 else points


def user_coordinates(mesh: Mesh, x: Array) -> Array:
    """Positions of shape (3, count) as a user's function of x takes them, in the same shape."""
    globe = globe_of(mesh)
    return np.pad(globe.places(x.T).T, [(0, 1), (0, 0)]) if globe else x


def coordinates(mesh: Mesh) -> Expression:
    """The `user_coordinates` as a UFL vector."""
    x = ufl.SpatialCoordinate(mesh)
    if (globe := globe_of(mesh)) is None:
        return x
    pole = fem.Constant(mesh, globe.axis)
    out = pole[1] * x[2] - pole[2] * x[1]
    east = fem.Constant(mesh, globe.longitude) + ufl.atan2(x[0], out) * (180 / np.pi)
    north = ufl.atan2(ufl.dot(pole, x), ufl.sqrt(x[0] ** 2 + out**2)) * (180 / np.pi)
    return ufl.as_vector([east, north, 0])


def east_and_north(mesh: Mesh, globe: Globe) -> Expression:
    """The UFL matrix whose two columns are these unit vectors."""
    x = ufl.SpatialCoordinate(mesh)
    # The small term gives a direction to a point right on the axis.
    east = ufl.cross(fem.Constant(mesh, globe.axis), x) + ufl.as_vector([1e-100, 0, 0])
    return ufl.as_matrix([list(_unit(east)), list(_unit(ufl.cross(x, _unit(east))))]).T


def tangents(mesh: Mesh) -> Expression:
    """The UFL matrix whose columns are orthonormal tangents of an embedded mesh. Collective."""
    jacobian, axes = ufl.Jacobian(mesh), range(axis_count(mesh))
    first, *others = (
        ufl.as_vector([jacobian[i, j] for i in axes]) for j in range(mesh.topology.dim)
    )
    columns = [first := _unit(first), *(_unit(v - ufl.dot(v, first) * first) for v in others)]
    return ufl.as_matrix([[column[i] for column in columns] for i in axes])


def tangential(tensor: Expression, mesh: Mesh) -> Expression:
    """A vector or matrix in the `tangents` of an embedded mesh, or else as it is. Collective."""
    if not is_embedded(mesh):
        return tensor
    frame = tangents(mesh)
    return frame.T * tensor if len(tensor.ufl_shape) == 1 else frame.T * tensor * frame


def _unit(vector: Expression) -> Expression:
    return vector / ufl.sqrt(ufl.dot(vector, vector))
