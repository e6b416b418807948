"""The nearest point of a curve or surface, since the true one passes by its flat cells."""

import basix
import numpy as np
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.fem import manifolds
from bayes_fem.fem.box_search import BoxSearch
from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.integer]

# A point may lie off a bent mesh by this share of a cell. An icosahedron needs 0.2 for its sphere.
_SHARE_OF_CELL = 0.25
# It may lie off any mesh by this share of its extent, which allows for rounded coordinates.
_SHARE_OF_EXTENT = 1e-3
_STEPS = 20


class NearestPoints:
    """Finds the points of an embedded mesh that stand for some others. All is collective."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, count = mesh, mesh.topology.index_map(mesh.topology.dim).size_local
        self._nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][:count], : mesh.geometry.dim]
        self._sizes = mesh.h(mesh.topology.dim, np.arange(count, dtype=np.int32))
        low, high = manifolds.bounds(mesh)
        share = _SHARE_OF_CELL * (manifolds.flat_frame(mesh) is None)
        # On the globe every point is on the true surface, and this would reach past a fine rim.
        rounding = 0.0 if manifolds.globe_of(mesh) else _SHARE_OF_EXTENT * (high - low).max()
        least = max(rounding, share * manifolds.ancestral_cell_size(mesh))
        self._reaches = np.maximum(share * self._sizes, least)

    def find(self, points: Array) -> tuple[Indices, Indices, Array]:
        """For points that all ranks pass, the rank that holds each, its cell and its place there.

        The rank is the size of the communicator if the point is too far off. The cell and the
        reference coordinates are known on that rank.
        """
        comm, dim = self._mesh.comm, self._mesh.topology.dim
        owners, cells = np.full(len(points), comm.size), np.zeros(len(points), np.int32)
        reference = np.zeros((len(points), dim))
        # Most points are close to the mesh, where a short reach leaves few cells to try.
        for reaches in (np.minimum(self._reaches, self._sizes / 50), self._reaches):
            if not len(missing := np.flatnonzero(owners == comm.size)):
                break
            gaps, cells[missing], reference[missing] = self._within(reaches, points[missing])
            least = gaps.copy()
            comm.Allreduce(MPI.IN_PLACE, least, op=MPI.MIN)
            owners[missing[(gaps == least) & np.isfinite(gaps)]] = comm.rank
            comm.Allreduce(MPI.IN_PLACE, owners, op=MPI.MIN)
        return owners, cells, reference

    def distance(self, point: Array) -> tuple[float, float]:
        """How far a point is from the mesh, and how far it may be from the nearest cell."""
        gaps = _nearest_in(self._mesh, self._nodes, point[None])[0]
        nearest = min(zip(gaps.tolist(), self._reaches.tolist(), strict=True), default=(np.inf, 0))
        return min(self._mesh.comm.allgather(nearest))

    def _within(self, reaches: Array, points: Array) -> tuple[Array, Indices, Array]:
        """Each point's nearest cell among this rank's that reach it; else the gap is infinite."""
        gaps, cells = np.full(len(points), np.inf), np.zeros(len(points), np.int32)
        reference = np.zeros((len(points), self._mesh.topology.dim))
        if not len(self._nodes):
            return gaps, cells, reference
        bulges = _SHARE_OF_CELL * self._sizes * (self._mesh.geometry.cmaps[0].degree > 1)
        margins, corners = (reaches + bulges)[:, None], self._nodes.swapaxes(0, 1).copy()
        boxes = BoxSearch(corners.min(axis=0) - margins, corners.max(axis=0) + margins)
        for which, tried in boxes.meeting(points, points):
            apart, places = _nearest_in(self._mesh, self._nodes[tried], points[which])
            order = np.lexsort((apart, which))
            order = order[apart[order] <= reaches[tried[order]]]
            found, first = np.unique(which[order], return_index=True)
            best = order[first]
            gaps[found], cells[found], reference[found] = apart[best], tried[best], places[best]
        return gaps, cells, reference


def _nearest_in(mesh: Mesh, nodes: Array, points: Array) -> tuple[Array, Array]:
    """The distance of each point from its cell, and the reference coordinates of the nearest place.

    Each Gauss–Newton step finds the nearest place in the linearised cell.
    """
    element = mesh.ufl_domain().ufl_coordinate_element().basix_element
    # Measured from a corner, the offset of the mesh costs no digits.
    nodes, targets = nodes - nodes[:, :1], points - nodes[:, 0]
    position = np.tile(basix.geometry(element.cell_type).mean(axis=0), (len(nodes), 1))
    is_affine = element.dim == mesh.topology.dim + 1
    for _ in range(1 if is_affine else _STEPS):
        mapped = element.tabulate(1, position)[..., 0].transpose(1, 0, 2) @ nodes
        tangents, gap = mapped[:, 1:], targets - mapped[:, 0]
        metric = tangents @ tangents.mT
        free = position + np.linalg.solve(metric, tangents @ gap[..., None])[..., 0]
        position, previous = _into_cell(element.cell_type, free, metric), position
        if np.abs(position - previous).max(initial=0) < 1e-10:
            break
    places = element.tabulate(0, position)[0, :, None, :, 0] @ nodes
    return np.linalg.norm(targets - places[:, 0], axis=1), position


def _into_cell(cell: basix.CellType, position: Array, metric: Array) -> Array:
    """The points of the reference cell that are nearest to some others, each in its own metric."""
    if cell == basix.CellType.interval:
        return position.clip(0, 1)
    upper = position.sum(axis=1) if cell == basix.CellType.triangle else position.max(axis=1)
    outside = np.flatnonzero((position.min(axis=1) < 0) | (upper > 1))
    starts, ends = np.asarray(basix.geometry(cell))[np.transpose(basix.topology(cell)[1])]
    offsets, pulled = position[outside, None] - starts, (ends - starts) @ metric[outside]
    shares = np.clip(np.vecdot(offsets, pulled) / np.vecdot(ends - starts, pulled), 0, 1)
    moves = shares[..., None] * (ends - starts) - offsets
    best = np.vecdot(moves @ metric[outside], moves).argmin(axis=1)
    result = position.copy()
    result[outside] += moves[np.arange(len(outside)), best]
    return result
