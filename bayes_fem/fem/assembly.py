"""From UFL forms to matrices on the nodes that are free."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from dolfinx import fem, la, mesh
from dolfinx.common import IndexMap
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.linalg.flux_form import FluxMatrix
from bayes_fem.linalg.matrix import Array, Matrix, lasting_communicator


class FreeNodes:
    """The unknowns: all nodes but those where functions are pinned to zero."""

    def __init__(self, V: fem.FunctionSpace, wall: NDArray[np.int32]) -> None:
        self.comm, index_map = lasting_communicator(V.mesh.comm), V.dofmap.index_map
        self._all = index_map
        is_free = np.ones(index_map.size_local, dtype=bool)
        is_free[wall[wall < index_map.size_local]] = False
        self.owned = np.flatnonzero(is_free)
        """Their places among the local values of a Function."""
        self.count = self.comm.allreduce(len(self.owned))
        self._first = self.comm.scan(len(self.owned)) - len(self.owned)
        if self.count == 0:
            raise InputError("the mesh has no interior node: refine it or raise the degree")

    def numbers(self, index_map: IndexMap) -> NDArray[np.int64]:
        """The global number as an unknown of each local and ghost node, or −1."""
        numbers = la.vector(index_map, dtype=np.int64)
        numbers.array[:] = -1
        numbers.array[self.owned] = self._first + np.arange(len(self.owned))
        numbers.scatter_forward()
        return numbers.array.copy()

    def padded(self, values: Array) -> Array:
        """Values at the unknowns, with zeros at all other owned nodes."""
        whole = np.zeros((*values.shape[:-1], self._all.size_local))
        whole[..., self.owned] = values
        return whole

    def padded_matrix(self, matrix: Matrix) -> Matrix:
        """A matrix among the unknowns, with zero rows and columns for all other nodes."""
        choice = self._choice.petsc
        padded = Matrix(matrix.petsc.ptap(choice).copy(), self.comm)
        if not matrix.rounding:
            return padded
        return FluxMatrix(padded, self.padded(matrix.row_sums()), matrix.rounding)

    def unpadded_matrix(self, matrix: Matrix) -> Matrix:
        """The part of a matrix on all nodes that lies among the unknowns."""
        return Matrix(matrix.petsc.ptap(self.embedding.petsc).copy(), self.comm)

    @cached_property
    def embedding(self) -> Matrix:
        """From the unknowns to all nodes."""
        return self._choice.transposed()

    @cached_property
    def _choice(self) -> Matrix:
        first, stop = self._all.local_range
        entries = np.ones(len(self.owned)), first + self.owned, np.arange(len(self.owned) + 1)
        rows = sparse.csr_array(entries, (len(self.owned), self._all.size_global))
        return Matrix.from_rows(rows, stop - first, self.comm)


def wall_nodes(V: fem.FunctionSpace) -> NDArray[np.int32]:
    facets = wall_facets(V.mesh)
    if V.mesh.comm.allreduce(len(facets)) == 0:
        raise InputError("the mesh has no boundary, so the Laplacian has no inverse on it")
    return fem.locate_dofs_topological(V, V.mesh.topology.dim - 1, facets)


def wall_facets(domain: mesh.Mesh) -> NDArray[np.int32]:
    """The owned facets with one cell.

    DOLFINx's `exterior_facet_indices` adds the points between ranks of a 1D mesh without ghosts.
    """
    topology, tdim = domain.topology, domain.topology.dim
    topology.create_connectivity(tdim - 1, tdim)
    facets = topology.connectivity(tdim, tdim - 1)
    cells = la.vector(topology.index_map(tdim - 1), dtype=np.int32)
    owned = facets.array[: facets.offsets[topology.index_map(tdim).size_local]]
    cells.array[:] = np.bincount(owned, minlength=len(cells.array))
    cells.scatter_reverse(la.InsertMode.add)
    return np.flatnonzero(cells.array[: cells.index_map.size_local] == 1).astype(np.int32)


@dataclass(frozen=True)
class WallEntries:
    """The entries of a matrix whose row or column is on the boundary."""

    entries: sparse.coo_array
    columns: IndexMap

    def __matmul__(self, function: fem.Function) -> Array:
        """Their product with a function, on all owned nodes."""
        values, owned = la.vector(self.columns), self.columns.size_local
        values.array[:owned] = function.x.array[:owned]
        values.scatter_forward()
        return self.entries.tocsr() @ values.array

    def sums(self, of_columns: bool) -> Array:
        """The sums of the rows, or of the columns, that belong to the owned nodes."""
        if not of_columns:
            return self.entries.sum(axis=1)
        sums = la.vector(self.columns)
        sums.array[:] = self.entries.sum(axis=0)
        sums.scatter_reverse(la.InsertMode.add)
        return sums.array[: self.columns.size_local].copy()


class Assembler:
    """Assembles all forms on one sparsity pattern, so that their sums are cheap."""

    def __init__(self, nodes: FreeNodes, example: fem.Form) -> None:
        self._nodes = nodes
        pattern = fem.create_sparsity_pattern(example)
        pattern.finalize()
        self._whole = whole = la.matrix_csr(pattern)
        numbers = nodes.numbers(whole.index_map(1))
        self._starts = whole.indptr[: whole.index_map(0).size_local + 1]
        lengths = np.diff(self._starts)
        columns = numbers.astype(np.int32)[whole.indices[: self._starts[-1]]]
        is_kept = np.repeat(numbers[: len(lengths)] >= 0, lengths) & (columns >= 0)
        self._on_wall = np.flatnonzero(~is_kept)
        self._wall_rows = np.searchsorted(self._starts, self._on_wall, side="right") - 1
        lengths -= np.bincount(self._wall_rows, minlength=len(lengths))
        starts = np.concatenate([[0], lengths[nodes.owned].cumsum()]).astype(np.int32)
        self._places = sparse.csr_array(
            (np.flatnonzero(is_kept).astype(np.int32), columns[is_kept], starts),
            (len(nodes.owned), nodes.count),
        )
        self._places.sort_indices()

    def assemble(
        self, form: fem.Form | Callable[[la.MatrixCSR], None], lumped: bool = False
    ) -> tuple[Matrix, WallEntries]:
        """The matrix among the unknowns, and the rest: the entries that touch the boundary.

        In place of a form, a function may add this rank's cells to the matrix.
        """
        whole, places = self._whole, self._places
        whole.set_value(0.0)
        if isinstance(form, fem.Form):
            fem.assemble_matrix(whole, form)
        else:
            form(whole)
        whole.scatter_reverse()
        values, count = whole.data[: self._starts[-1]], len(self._starts) - 1
        if lumped:
            rows = np.repeat(np.arange(count), np.diff(self._starts))
            sums = np.bincount(rows, values, count)
            values = np.where(rows == whole.indices[: len(rows)], sums[rows], 0.0)
        inner = sparse.csr_array((values[places.data], places.indices, places.indptr), places.shape)
        wall = sparse.coo_array(
            (values[self._on_wall], (self._wall_rows, whole.indices[self._on_wall])),
            (count, whole.index_map(1).size_local + whole.index_map(1).num_ghosts),
        )
        matrix = Matrix.from_rows(inner, places.shape[0], self._nodes.comm)
        return matrix, WallEntries(wall, whole.index_map(1))
