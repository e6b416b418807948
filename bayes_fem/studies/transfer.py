"""Moving functions and dual vectors between two meshes of one domain, partitioned in any way."""

import numpy as np
from dolfinx import fem
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.points import BULGE, found_by, searches
from bayes_fem.linalg.matrix import Array, Matrix, lasting_communicator


class Transfer:
    """Interpolation from one space to another, and its transpose. All of it is collective.

    It is exact if the spaces are nested. Every node of the target must lie in the source's mesh.
    """

    def __init__(self, source: fem.FunctionSpace, target: fem.FunctionSpace) -> None:
        self._target, self._owned = target, source.dofmap.index_map.size_local
        nodes = target.tabulate_dof_coordinates()[: target.dofmap.index_map.size_local]
        rows = _basis_at(source, nodes[:, : source.mesh.geometry.dim])
        self._matrix = Matrix.from_rows(rows, self._owned, lasting_communicator(source.mesh.comm))

    def __call__(self, function: fem.Function) -> fem.Function:
        """Interpolate a Function of the source in the target."""
        result, values = fem.Function(self._target), self._matrix @ function.x.array[: self._owned]
        result.x.array[: len(values)] = values
        result.x.scatter_forward()
        return result

    def prolong(self, coarse: FiniteElements, fine: FiniteElements, vectors: Array) -> Array:
        """Interpolate a block of vectors of `coarse`, in the source, as vectors of `fine`."""
        return fine.embedding.restrict(self._matrix @ coarse.embedding.extend(vectors))

    def restrict(self, coarse: FiniteElements, fine: FiniteElements, duals: Array) -> Array:
        """The transpose: from dual vectors of `fine`, in the target, to those of `coarse`."""
        return coarse.embedding.restrict(
            self._matrix.transposed_times(fine.embedding.extend(duals))
        )


def interpolated(function: fem.Function, space: FiniteElements) -> fem.Function:
    """Interpolate a Function from another mesh of the domain, at all nodes. Collective."""
    return Transfer(function.function_space, space.V)(function)


def _basis_at(V: fem.FunctionSpace, points: Array) -> sparse.csr_array:
    """The values of all basis functions, in a row for each of this rank's points. Collective.

    A point travels only to the ranks whose part of the mesh has a box around it.
    """
    mesh, comm, index_map = V.mesh, V.mesh.comm, V.dofmap.index_map
    numbers = index_map.local_to_global(np.arange(index_map.size_local + index_map.num_ghosts))
    columns = np.full((len(points), V.dofmap.list.shape[1]), -1)
    values, near = np.zeros(columns.shape), _near_each_rank(V, points)
    for search in searches(mesh):
        asked = [some[columns[some, 0] < 0] for some in near]
        answers = []
        for wanted in comm.alltoall([points[some] for some in asked]):
            which, cells, reference = found_by(search, mesh, wanted)
            basis = V.element.basix_element.tabulate(0, reference)[0, :, :, 0]
            answers.append((which, numbers[V.dofmap.list[cells]], basis))
        for some, (which, *found) in zip(asked, comm.alltoall(answers), strict=True):
            columns[some[which]], values[some[which]] = found
        if not comm.allreduce(np.count_nonzero(columns[:, 0] < 0)):
            starts = columns.shape[1] * np.arange(len(points) + 1)
            shape = len(points), index_map.size_global
            return sparse.csr_array((values.ravel(), columns.ravel(), starts), shape)
    raise InputError("the meshes must cover the same domain, but a node of one is outside another")


def _near_each_rank(V: fem.FunctionSpace, points: Array) -> list[np.ndarray]:
    mesh, dimension = V.mesh, V.mesh.topology.dim
    cells = np.arange(mesh.topology.index_map(dimension).size_local, dtype=np.int32)
    x, margin = (
        mesh.geometry.x[:, : points.shape[1]],
        BULGE * mesh.h(dimension, cells).max(initial=0),
    )
    box = x.min(axis=0, initial=np.inf) - margin, x.max(axis=0, initial=-np.inf) + margin
    return [
        np.flatnonzero(((low <= points) & (points <= high)).all(axis=1))
        for low, high in mesh.comm.allgather(box)
    ]
