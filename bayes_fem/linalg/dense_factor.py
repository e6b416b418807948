"""The Cholesky factor of a large dense matrix, which the first rank holds."""

import itertools
from collections.abc import Iterable

import numpy as np
from mpi4py import MPI
from scipy import sparse
from scipy.linalg import blas, lapack

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together

SECONDS_PER_OPERATION = 3e-11


class DenseFactor:
    """The lower factor L of a positive definite matrix B. Creating and using it is collective.

    Args:
        count: The number of entries of a vector that this rank owns.
        rows: Blocks of the rows of B in order, each with this rank's entries. Those before the
            diagonal are not read.
        failure: The message of the `ConvergenceError` if rounding has made B indefinite.

    Attributes:
        error: The relative error of its solves, if its user has measured that.
    """

    def __init__(
        self, comm: MPI.Intracomm, count: int, rows: Iterable[Array], failure: str
    ) -> None:
        self._comm, self._ends = comm, np.cumsum(comm.allgather(count))
        self._is_root, self._is_inverted = comm.rank == 0, False
        self.error: float | None = None
        size, filled, total = int(self._ends[-1]) * self._is_root, 0, 0.0
        self._lower = np.empty((size, size), order="F")
        for block in map(self._gathered, rows):
            if self._is_root:
                self._lower.T[filled : filled + len(block)] = block
            filled += len(block)
        with failing_together(comm):
            if self._is_root:
                self._lower, status = lapack.dpotrf(self._lower, lower=1, clean=1, overwrite_a=1)
                if status:
                    raise ConvergenceError(failure)
                total = 2 * float(np.log(self._lower.diagonal()).sum())
        self.log_determinant: float = comm.bcast(total)

    def solve(self, duals: Array) -> Array:
        """B⁻¹ times a block of dual vectors."""
        whole = self._gathered(duals).T
        if self._is_root:
            whole = self._half(self._half(whole, False), True)
        pieces = np.split(whole.T, self._ends[:-1], axis=1) if self._is_root else None
        return np.ascontiguousarray(self._comm.scatter(pieces))

    def quadratic_forms(self, duals: Array) -> Array:
        """fᵀB⁻¹f for each of a block of dual vectors."""
        whole = self._gathered(duals).T
        return self._comm.bcast(
            (self._half(whole, False) ** 2).sum(axis=0) if self._is_root else None
        )

    def inverse_on(self, pattern: sparse.csr_array) -> sparse.csr_array:
        """The entries of B⁻¹ in this rank's rows of a symmetric pattern."""
        patterns, pieces = self._comm.gather(pattern), None
        if patterns is not None:
            upper, columns = sparse.triu(sparse.vstack(patterns), format="csr"), self._inverse().T
            for row in range(len(columns)):
                own = slice(*upper.indptr[row : row + 2])
                upper.data[own] = [columns[k, k:] @ columns[row, k:] for k in upper.indices[own]]
            whole = (upper + sparse.triu(upper, 1).T).tocsr()
            pieces = [whole[a:b] for a, b in itertools.pairwise([0, *self._ends])]
        return self._comm.scatter(pieces)

    def rows_of_inverse(self, rows: range) -> Array:
        """These rows of L⁻¹ on every rank, without the zero columns past the last row."""
        some = self._inverse()[rows.start : rows.stop, : rows.stop] if self._is_root else None
        return self._comm.bcast(some)

    def _inverse(self) -> Array:
        """L⁻¹, which takes the place of L. Only the first rank may ask for it."""
        if not self._is_inverted:
            self._lower = lapack.dtrtri(self._lower, lower=1, overwrite_c=1)[0]
            self._is_inverted = True
        return self._lower

    def _half(self, columns: Array, transposed: bool) -> Array:
        """L⁻¹, or its transpose, times some columns."""
        apply = blas.dtrmm if self._is_inverted else blas.dtrsm
        return apply(1.0, self._lower, columns, lower=1, trans_a=int(transposed))

    def _gathered(self, block: Array) -> Array:
        """The whole vectors of a block on the first rank; the others keep their part."""
        pieces = self._comm.gather(block) if self._comm.size > 1 else None
        return block if pieces is None else np.hstack(pieces)
