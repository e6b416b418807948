"""Moving fields between two copies of a mesh, however each is numbered and partitioned."""

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import Points, RowFetcher, in_each_box

# Nodes count as the same within these shares of their cell's size and of their coordinates.
_OF_CELL, _OF_COORDINATES = 1e-6, 1e-13


def require_same_cells(saved: Mesh, given: Mesh) -> None:
    """Refuse two meshes that differ in the kind or the number of their cells."""
    kinds = (each.topology for each in (saved, given))
    words = [f"{x.index_map(x.dim).size_global:,} {x.cell_name()} cells" for x in kinds]
    if words[0] != words[1]:
        raise InputError(f"the saved mesh has {words[0]}, and that of the space has {words[1]}")


def matching_nodes(saved: fem.FunctionSpace, given: fem.FunctionSpace) -> NDArray[np.int64]:
    """For each local node of `given`, the global number of the same node of `saved`. Collective.

    Both have the same elements and communicator. Cells are matched first, so that the two sides of
    a crack, or of a jump in a discontinuous field, stay apart.

    Raises:
        InputError: If the meshes differ.
    """
    require_same_cells(saved.mesh, mesh := given.mesh)
    comm, topology = mesh.comm, saved.mesh.topology
    if saved.dofmap.index_map.size_global != given.dofmap.index_map.size_global:
        raise InputError("the cells of the saved mesh are joined in another way than the space's")
    own = saved.dofmap.list[: topology.index_map(topology.dim).size_local]
    theirs = saved.tabulate_dof_coordinates()[own]
    ours = given.tabulate_dof_coordinates()[given.dofmap.list]
    corners = mesh.geometry.x[mesh.geometry.dofmaps[0]]
    allowed = _OF_CELL * np.ptp(corners, axis=1).max(axis=1)
    allowed += _OF_COORDINATES * np.abs(corners).max(initial=0)
    cells, gaps = _nearest(comm, theirs.mean(axis=1), ours.mean(axis=1), allowed)
    _require_close(comm, gaps > allowed, ours.mean(axis=1)[:, : mesh.geometry.dim])

    of_match = RowFetcher(comm, len(own), cells)
    numbers = saved.dofmap.index_map.local_to_global(own.ravel()).reshape(own.shape)
    theirs, numbers, rows = of_match(theirs), of_match(numbers), np.arange(len(ours))
    nodes = given.dofmap.index_map
    found = np.empty(nodes.size_local + nodes.num_ghosts, np.int64)
    for node in range(ours.shape[1]):
        distances = np.linalg.norm(theirs - ours[:, node, None], axis=-1)
        found[given.dofmap.list[:, node]] = numbers[rows, distances.argmin(axis=1)]
        gaps = np.maximum(gaps, distances.min(axis=1))
    _require_close(comm, gaps > allowed, ours.mean(axis=1)[:, : mesh.geometry.dim])
    return found


def _nearest(
    comm: MPI.Intracomm, held: Points, wanted: Points, reach: NDArray
) -> tuple[NDArray[np.int64], NDArray]:
    """The global index of the held point nearest to each wanted one, and its distance.

    A point is looked for only on the ranks whose points come within its `reach`.
    """
    box = held.min(axis=0, initial=np.inf), held.max(axis=0, initial=-np.inf)
    boxes, first = np.array(comm.allgather(box)), comm.scan(len(held)) - len(held)
    sent = list(in_each_box(wanted - reach[:, None], wanted + reach[:, None], boxes))
    tree = KDTree(held)
    answers = [tree.query(asked) for asked in comm.alltoall([wanted[each] for each in sent])]
    answers = comm.alltoall([(gaps, first + indices) for gaps, indices in answers])
    found, least = np.zeros(len(wanted), np.int64), np.full(len(wanted), np.inf)
    for asked, (gaps, indices) in zip(sent, answers, strict=True):
        is_nearer = gaps < least[asked]
        found[asked[is_nearer]], least[asked[is_nearer]] = indices[is_nearer], gaps[is_nearer]
    return found, least


def _require_close(comm: MPI.Comm, is_far: NDArray[np.bool_], centres: Points) -> None:
    if unmatched := comm.allreduce(centres[is_far][:1].tolist()):
        place = ", ".join(f"{x:.6g}" for x in unmatched[0])
        raise InputError(f"the saved mesh lacks the cell that the space has at ({place})")
