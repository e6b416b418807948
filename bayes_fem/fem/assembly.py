"""From UFL forms to matrices on the nodes that are free."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from dolfinx import fem, la, mesh
from dolfinx.common import IndexMap
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.components import owned_size
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix, lasting_communicator


class FreeDofs(Embedding):
    """The degrees of freedom of a space other than the `fixed` local ones. Collective.

    Attributes:
        checksum: The same on all ranks, and different for different sets.
    """

    def __init__(self, V: fem.FunctionSpace, fixed: NDArray[np.int32]) -> None:
        comm, owned = lasting_communicator(V.mesh.comm), owned_size(V)
        is_free = np.ones(owned, dtype=bool)
        is_free[fixed[fixed < owned]] = False
        super().__init__(np.flatnonzero(is_free), owned, comm)
        self.checksum: int = comm.allreduce(zlib.crc32(is_free.data, comm.rank))
        self._total = comm.allreduce(owned)
        self._first = comm.scan(len(self.free)) - len(self.free)
        if self.size == 0:
            raise InputError(
                "the mesh has no interior node, and the walls fix all the others: "
                "refine it or raise the degree"
            )

    def numbers(self, index_map: IndexMap) -> NDArray[np.int64]:
        """The global number among the free ones of each local and ghost entry, or −1.

        The index map may count the nodes of a vector-valued space or its entries. Collective.
        """
        numbers = la.vector(index_map, self._total // index_map.size_global, dtype=np.int64)
        numbers.array[:] = -1
        numbers.array[self.free] = self._first + np.arange(len(self.free))
        numbers.scatter_forward()
        return numbers.array.copy()


def boundary_dofs(V: fem.FunctionSpace) -> NDArray[np.int32]:
    """The local indices of the degrees of freedom on the whole boundary. Collective."""
    facets = boundary_facets(V.mesh)
    if V.mesh.comm.allreduce(len(facets)) == 0:
        raise InputError("the mesh has no boundary, so the Laplacian has no inverse on it")
    return fem.locate_dofs_topological(V, V.mesh.topology.dim - 1, facets)


def boundary_facets(domain: mesh.Mesh) -> NDArray[np.int32]:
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
class BoundaryEntries:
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

    def __init__(self, nodes: FreeDofs, example: fem.Form) -> None:
        self._nodes = nodes
        pattern = fem.create_sparsity_pattern(example)
        pattern.finalize()
        self._whole = whole = la.matrix_csr(pattern, la.BlockMode.expanded)
        numbers = nodes.numbers(whole.index_map(1))
        self._starts = whole.indptr[: whole.index_map(0).size_local + 1]
        lengths = np.diff(self._starts)
        columns = numbers.astype(np.int32)[whole.indices[: self._starts[-1]]]
        is_kept = np.repeat(numbers[: len(lengths)] >= 0, lengths) & (columns >= 0)
        self._on_boundary = np.flatnonzero(~is_kept)
        self._boundary_rows = np.searchsorted(self._starts, self._on_boundary, side="right") - 1
        lengths -= np.bincount(self._boundary_rows, minlength=len(lengths))
        starts = np.concatenate([[0], lengths[nodes.free].cumsum()]).astype(np.int32)
        self._places = sparse.csr_array(
            (np.flatnonzero(is_kept).astype(np.int32), columns[is_kept], starts),
            (len(nodes.free), nodes.size),
        )
        self._places.sort_indices()

    def assemble(
        self, form: fem.Form | Callable[[la.MatrixCSR], None], lumped: bool = False
    ) -> tuple[Matrix, BoundaryEntries]:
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
        rest = sparse.coo_array(
            (values[self._on_boundary], (self._boundary_rows, whole.indices[self._on_boundary])),
            (count, whole.index_map(1).size_local + whole.index_map(1).num_ghosts),
        )
        matrix = Matrix.from_rows(inner, places.shape[0], self._nodes.comm)
        return matrix, BoundaryEntries(rest, whole.index_map(1))
