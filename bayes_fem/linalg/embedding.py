"""Moving vectors and matrices between all degrees of freedom and a subset of them."""

from functools import cached_property

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.linalg.flux_form import FluxMatrix
from bayes_fem.linalg.matrix import Array, Matrix, as_rows

# NumPy scatters a block column by column, which for longer rows is slower than a loop over them.
_LONG_ROW = 2000


class Embedding:
    """The free degrees of freedom among all of them. Creating it is collective.

    Args:
        free: The places of this rank's free degrees of freedom among all that it owns.
        owned: How many it owns in all.

    Attributes:
        size: The number of free degrees of freedom on all ranks together.
    """

    def __init__(self, free: NDArray[np.intp], owned: int, comm: MPI.Intracomm) -> None:
        self.free, self.comm, self.owned = free, comm, owned
        self.size: int = comm.allreduce(len(free))

    def extend(self, vectors: Array) -> Array:
        """Vectors on the free degrees of freedom, with zeros put in for all others."""
        whole = np.zeros((*vectors.shape[:-1], self.owned))
        if self.owned < _LONG_ROW:
            whole[..., self.free] = vectors
        else:
            for row, vector in zip(as_rows(whole), as_rows(vectors), strict=True):
                row[self.free] = vector
        return whole

    def restrict(self, vectors: Array) -> Array:
        """The entries of vectors at the free degrees of freedom: the transpose of `extend`."""
        return np.take(vectors, self.free, axis=-1)

    def extend_matrix(self, matrix: Matrix) -> Matrix:
        """A matrix on the free degrees of freedom, with zero rows and columns added. Collective."""
        if self.comm.allreduce(self.owned) == self.size:
            return matrix
        extended = Matrix(matrix.petsc.ptap(self._restriction.petsc).copy(), self.comm)
        if not matrix.rounding:
            return extended
        return FluxMatrix(extended, self.extend(matrix.row_sums()), matrix.rounding)

    def restrict_matrix(self, matrix: Matrix) -> Matrix:
        """The rows and columns of a matrix at the free degrees of freedom. Collective."""
        return Matrix(matrix.petsc.ptap(self.matrix.petsc).copy(), self.comm)

    @cached_property
    def matrix(self) -> Matrix:
        """`extend` as a sparse matrix. Collective."""
        return self._restriction.transposed()

    @cached_property
    def _restriction(self) -> Matrix:
        return selection(self.free, self.owned, self.comm)


def selection(places: NDArray[np.integer], owned: int, comm: MPI.Intracomm) -> Matrix:
    """The matrix that picks these among the `owned` entries of each rank. Collective."""
    return picking(comm.scan(owned) - owned + places, owned, comm)


def picking(numbers: NDArray[np.integer], owned: int, comm: MPI.Intracomm) -> Matrix:
    """The matrix that gives each rank the entries with these global numbers; 0 for a negative one.

    `owned` is the number of entries that this rank owns of a vector to be multiplied. Collective.
    """
    (rows,) = np.nonzero(numbers >= 0)
    entries = np.ones(len(rows)), (rows, numbers[rows])
    picked = sparse.csr_array(entries, (len(numbers), comm.allreduce(owned)))
    return Matrix.from_rows(picked, owned, comm)
