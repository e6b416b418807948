"""Sparse matrices that act on 16 vectors at once, as sampling needs them.

Here a block has the shape (nodes, 16). A product then reads each entry of the matrix once for all
columns, and in single precision costs about a tenth of PETSc's for each.
"""

from importlib import import_module

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from bayes_fem.linalg.matrix import Matrix

COLUMNS = 16


class ColumnMatrix:
    """A distributed sparse matrix that multiplies blocks of columns. All is collective.

    Args:
        rows: This rank's rows, with columns numbered globally.
        owned: The number of rows that this rank owns of a block to be multiplied.
        kind: The precision of the blocks.

    Attributes:
        own: The part of this rank's rows that acts on those.
        loops: The module `column_kernels`.
    """

    def __init__(
        self, rows: sparse.csr_array, owned: int, comm: MPI.Intracomm, kind: DTypeLike
    ) -> None:
        # Numba takes half a second to load, which most jobs need not pay.
        self.loops = import_module("bayes_fem.linalg.column_kernels")
        edges, rows = np.cumsum([0, *comm.allgather(owned)]), rows.astype(kind)
        first, self._comm, self.own = edges[comm.rank], comm, rows
        if comm.size > 1:
            seen = np.unique(rows.indices)
            ghosts = seen[(seen < first) | (seen >= first + owned)]
            self.own, outer = rows[:, first : first + owned], rows[:, ghosts]
            self._border = np.flatnonzero(np.diff(outer.indptr))
            self._outer = _arrays(outer[self._border])
            wanted = np.split(ghosts, np.searchsorted(ghosts, edges[1:-1]))
            sent = comm.alltoall(wanted)
            self._sent = np.concatenate(sent) - first
            self._counts = np.array([[len(each) for each in side] for side in (sent, wanted)])
        self._own = _arrays(self.own)

    @classmethod
    def of(cls, matrix: Matrix, kind: DTypeLike, factor: float = 1.0) -> "ColumnMatrix":
        """A multiple of a `Matrix`."""
        return cls(factor * matrix.rows(), matrix.petsc.local_size[1], matrix.comm, kind)

    def __matmul__(self, block: NDArray) -> NDArray:
        return self.times(block)

    def times(
        self, block: NDArray, factor: float = 1.0, base: NDArray | None = None, weight: float = 1.0
    ) -> NDArray:
        """A new block: `factor` times the product, plus `weight` times `base` if that is given."""
        out = np.empty((self.own.shape[0], COLUMNS), block.dtype)
        added = (out, 0.0) if base is None else (base, weight)
        self.loops.multiply(*self._own, block, factor, *added, out)
        return self._with_others(block, factor, out)

    def _with_others(self, block: NDArray, factor: float, out: NDArray) -> NDArray:
        """Add `factor` times what the other ranks' rows of a block give to the product."""
        if self._comm.size > 1:
            ghosts = np.empty((self._counts[1].sum(), COLUMNS), block.dtype)
            sent, received = self._counts * COLUMNS
            self._comm.Alltoallv([block[self._sent], sent], [ghosts, received])
            border = out[self._border]
            self.loops.multiply(*self._outer, ghosts, factor, border, 1.0, border)
            out[self._border] = border
        return out


class SmoothingMatrix(ColumnMatrix):
    """A definite `ColumnMatrix`, with Gauss–Seidel sweeps over each rank's own rows."""

    def __init__(self, rows: sparse.csr_array, comm: MPI.Intracomm, kind: DTypeLike) -> None:
        super().__init__(rows, rows.shape[0], comm, kind)
        own, (_, stops, columns, entries) = self.own, self._own
        is_diagonal = columns == np.repeat(np.arange(own.shape[0]), np.diff(own.indptr))
        diagonals = np.flatnonzero(is_diagonal).astype(np.uint32)
        self._upper = diagonals + np.uint32(1), stops, columns, entries
        self._sweep = own.indptr.astype(np.uint32), diagonals, columns, entries, 1 / own.diagonal()

    def down(self, rhs: NDArray) -> NDArray:
        """A forward sweep from zero."""
        self.loops.sweep(*self._sweep, rhs, x := np.empty_like(rhs), False)
        return x

    def residual(self, swept: NDArray) -> NDArray:
        """What the result of `down` leaves of its right-hand side."""
        self.loops.multiply(*self._upper, swept, -1.0, out := np.empty_like(swept), 0.0, out)
        return self._with_others(swept, -1.0, out)

    def up(self, rhs: NDArray, x: NDArray) -> NDArray:
        """A backward sweep, which overwrites x."""
        own = self._with_others(x, -1.0, rhs.copy()) if self._comm.size > 1 else rhs
        self.loops.sweep(*self._sweep, own, x, True)
        return x


def _arrays(rows: sparse.csr_array) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Where each row starts and stops, and the column and the value of each entry."""
    rows.sort_indices()
    edges = rows.indptr.astype(np.uint32)
    return edges[:-1], edges[1:], rows.indices.astype(np.uint32), rows.data
