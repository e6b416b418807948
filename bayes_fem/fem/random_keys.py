"""Keys for random numbers: distinct for distinct nodes, and the same on any number of ranks.

No numbering of a mesh is the same on every number of ranks, so a key is a hash of the small box
that holds the node. Nodes that share a box are told apart by ever smaller ones, and the twin nodes
of a crack by the cells beside them.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from dolfinx import fem, la, mesh
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.fem import fields
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array

type Marks = NDArray[np.integer]
"""Whole numbers that describe each point, of shape (points, columns)."""

# Boxes have an odd size and offset, so that no node of a regular mesh lies on the edge of one,
# where rounding would decide.
_FIRST_HALVINGS, _OFFSET = 4.321, 0.41421356
_SHRINKAGE = 64
# Rounding errors would decide which box of this size, next to the coordinates, a point lies in.
_SMALLEST_BOX = 1e-13


def node_keys(
    V: fem.FunctionSpace, nodes: NDArray[np.intp], width: float, spacing: float
) -> random.Keys:
    """A key for each of some owned nodes. Collective.

    Args:
        width: About that of the domain.
        spacing: About the least distance between nodes. It need only be the same on all ranks.
    """
    domain, count = V.mesh, V.mesh.topology.index_map(V.mesh.topology.dim).size_local
    dofs = V.dofmap.list[:count]

    def summed(values: Array) -> Array:
        """Over the cells around each node, given a value for each cell or each of its nodes."""
        sums = la.vector(V.dofmap.index_map)
        weights = np.broadcast_to(values, dofs.shape).ravel()
        sums.array[:] = np.bincount(dofs.ravel(), weights, len(sums.array))
        sums.scatter_reverse(la.InsertMode.add)
        return sums.array[nodes]

    def surroundings() -> tuple[Array, Marks]:
        centres = mesh.compute_midpoints(domain, domain.topology.dim, np.arange(count, dtype="i4"))
        middles = np.transpose([summed(along[:, None]) for along in centres.T])
        numbers = domain.topology.original_cell_index[:count, None] * dofs.shape[1]
        numbers = summed(1.0 + numbers + np.arange(dofs.shape[1])).astype(np.int64)
        return middles / summed(np.ones((1, 1)))[:, None], numbers[:, None]

    places = fields.node_coordinates(V)[nodes]
    return point_keys(places, width, spacing, surroundings, domain.comm)


def point_keys(
    places: Array,
    width: float,
    spacing: float,
    surroundings: Callable[[], tuple[Array, Marks]],
    comm: MPI.Intracomm,
) -> random.Keys:
    """A key for each of this rank's points, of shape (points, 3). Collective.

    `surroundings` is called only if points share a box. It gives the centre of the cells around
    each point, and numbers from the mesh file, which tell apart even cells that coincide.
    """
    corner = comm.allreduce(places.min(axis=0, initial=np.inf), op=np.minimum)
    reach = comm.allreduce(np.abs(places).max(initial=width), op=MPI.MAX)
    first_size = width * 2.0 ** math.floor(math.log2(spacing / width) - _FIRST_HALVINGS)

    def boxes(points: Array, size: float) -> Marks:
        return np.floor((points - corner) / size + _OFFSET).astype(np.int64)

    def further_marks() -> Iterator[Marks]:
        (middles, numbers), size = surroundings(), first_size
        while (size := size / _SHRINKAGE) > _SMALLEST_BOX * reach:
            yield np.hstack([boxes(places, size), boxes(middles, size)])
        yield numbers

    keys, remaining = random.keys_of(*boxes(places, first_size).T), further_marks()
    while comm.allreduce((shared := _are_shared(keys, comm)).any(), op=MPI.LOR):
        if (marks := next(remaining, None)) is None:
            break
        keys[shared] = random.keys_of(keys[shared], *marks[shared].T)
    return keys


def _are_shared(keys: random.Keys, comm: MPI.Intracomm) -> NDArray[np.bool_]:
    """Whether each key occurs again, on any rank. Equal keys meet on one rank to be counted."""
    homes = keys % np.uint64(comm.size)
    sent = [np.flatnonzero(homes == rank) for rank in range(comm.size)]
    received = comm.alltoall([keys[each] for each in sent])
    ordered = np.sort(np.concatenate(received))
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    shared = np.zeros(len(keys), dtype=bool)
    answers = comm.alltoall([np.isin(each, repeated) for each in received])
    shared[np.concatenate(sent)] = np.concatenate(answers)
    return shared
