"""Products with a stiffness matrix that lose no digits to its diagonal.

A row of a stiffness matrix nearly sums to zero, so the rounding error of its diagonal entry acts as
a reaction of 1e-16 times the diffusivity over h². In a conductive inclusion, or on a very fine
mesh, that changes the solution. In the *flux form*,

    (K x)_i = Σ_j K_ij (x_j − x_i) + s_i x_i,

with row sums s that come from the weak form itself, rounding errors only change the diffusivity.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy import sparse

from bayes_fem.linalg.matrix import Array, Matrix, as_rows

# The relative error of a solution for each unit of the condition number, as measured on meshes
# whose cells are all alike, so that their rounding errors add up.
_ERROR_PER_CONDITION = 2e-18
_NEGLIGIBLE = 1e-11


class FluxMatrix(Matrix):
    """A square matrix with exact row sums, whose `times` uses the flux form where that matters.

    Args:
        row_sums: Those of this rank's rows, more accurate than the sums of the rounded entries.
        rounding: About the relative error that plain products would cause in a solution.
    """

    def __init__(self, matrix: Matrix, row_sums: Array, rounding: float) -> None:
        super().__init__(matrix.petsc, matrix.comm)
        self._row_sums, self.rounding = row_sums, rounding

    def row_sums(self) -> Array:
        return self._row_sums

    def times(self, block: Array, rtol: float) -> Array:
        if self.rounding <= rtol:
            return self @ block
        differences, weights = self._edges
        products = [weights @ (differences @ vector) for vector in as_rows(block)]
        return np.reshape(products, block.shape)

    @cached_property
    def _edges(self) -> tuple[Matrix, Matrix]:
        """Two matrices: from x to x_j − x_i for each entry (x_i on the diagonal), and on to K x."""
        rows, comm = self.rows(), self.comm
        count, owned = rows.nnz, rows.shape[0]
        local = np.repeat(np.arange(owned), np.diff(rows.indptr))
        own = local + self.petsc.getOwnershipRange()[0]
        is_diagonal, entries = rows.indices == own, np.arange(count)
        signs = np.concatenate([np.ones(count), np.where(is_diagonal, 0.0, -1.0)])
        places = np.tile(entries, 2), np.concatenate([rows.indices, own])
        differences = sparse.csr_array((signs, places), (count, rows.shape[1]))
        values = np.where(is_diagonal, self._row_sums[local], rows.data)
        columns = entries + comm.scan(count) - count
        weights = sparse.csr_array((values, columns, rows.indptr), (owned, comm.allreduce(count)))
        return Matrix.from_rows(differences, owned, comm), Matrix.from_rows(weights, count, comm)


def in_flux_form(
    stiffness: Matrix, mass: Matrix, dimension: int, row_sums: Callable[[], Array]
) -> Matrix:
    """The stiffness matrix, as a `FluxMatrix` if rounding could matter. Collective.

    `row_sums` gives the exact sums of this rank's rows, and is called only in that case.
    """
    diagonal, comm = np.abs(stiffness.diagonal), stiffness.comm
    total, absorbed = comm.allreduce(np.array([diagonal.sum(), stiffness.row_sums().sum()]))
    # The second estimate is large if little flux leaves the domain, as with a weak Robin condition.
    condition = max(
        contrast(stiffness, mass, dimension) * stiffness.size ** (2 / dimension),
        total / max(abs(absorbed), 1e-18 * total),
    )
    rounding = _ERROR_PER_CONDITION * condition
    return stiffness if rounding < _NEGLIGIBLE else FluxMatrix(stiffness, row_sums(), rounding)


def contrast(stiffness: Matrix, mass: Matrix, dimension: int) -> float:
    """About the ratio of the largest diffusivity to the least, from the diagonals. Collective."""
    local = np.abs(stiffness.diagonal) * mass.diagonal ** (2 / dimension - 1)
    largest = mass.comm.allreduce(local.max(initial=0), op=MPI.MAX)
    least = mass.comm.allreduce(local[local > 0].min(initial=np.inf), op=MPI.MIN)
    return float(largest / least)
