"""Sparse direct solves of systems with several fields on the same nodes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc
from scipy import sparse
from scipy.sparse.linalg import splu

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.linalg.matrix import Array, Matrix

type Term = tuple[Array, Matrix]
"""The Kronecker product of a small matrix that couples the fields and a sparse matrix."""

# Up to this many unknowns every rank keeps its own factors. That is quicker than MUMPS, which
# also takes several of the 2,048 communicators for as long as its factors live.
_REDUNDANT_LIMIT = 3000
FACTOR_BYTES_PER_RANK = 2.5e9
_MUMPS_EXTRA_WORKSPACE, _MUMPS_BLOCK_SIZE, _MUMPS_COLUMNS_AT_ONCE = 14, 15, 27
_MUMPS_DISCARD_FACTORS, _MUMPS_DETERMINANT, _MUMPS_MANTISSA, _MUMPS_EXPONENT = 31, 33, 12, 34


def interleaved_rows(terms: Sequence[Term]) -> sparse.csr_array:
    """This rank's rows of the sum of the terms, with the fields of a node next to each other."""
    return sparse.csr_array(
        sum(sparse.kron(matrix.rows(), sparse.coo_array(small), "csr") for small, matrix in terms)
    )


def factor_seconds(nodes: int, fields: int, dimension: int) -> float:
    """A rough cost of factorising. Only its ratios to other such estimates are used."""
    operations = fields**3 * {1: 0, 2: 36 * nodes**1.5, 3: 30 * nodes**2}[dimension]
    return 2e-6 * nodes * fields * min(dimension, 2) + operations / 25e9


def factor_bytes(nodes: int, fields: float, dimension: int) -> float:
    """A rough size of the factors, from the fill of nested dissection."""
    fill = {1: 4, 2: 5.5 * np.log2(nodes + 1), 3: 20 * nodes ** (1 / 3)}[dimension]
    return 10 * fields**2 * nodes * fill


def require_room(nodes: int, fields: int, dimension: int, comm: MPI.Comm, what: str) -> None:
    needed, limit = factor_bytes(nodes, fields, dimension), 6 * FACTOR_BYTES_PER_RANK
    if needed > limit * comm.size:
        raise InputError(
            f"{what} is solved by factorisation, which for {nodes:,} unknowns takes about "
            f"{needed / 1e9:.0f} GB: the limit is {limit / 1e9:.0f} GB a rank"
        )


class Factorisation:
    """The LU factors of a sum of terms."""

    def __init__(self, terms: Sequence[Term], definite: bool) -> None:
        self._fields = len(terms[0][0])
        rows, comm = interleaved_rows(terms), terms[0][1].comm
        self._solve = (
            _RedundantFactors(rows, comm)
            if rows.shape[1] <= _REDUNDANT_LIMIT
            else _DistributedFactors(rows, self._fields, comm, definite, {})
        )

    def solve(self, loads: Array) -> Array:
        """Solve for loads of shape (fields, columns, nodes)."""
        fields, columns, nodes = loads.shape
        solution = self._solve(loads.transpose(1, 2, 0).reshape(columns, nodes * fields))
        return np.ascontiguousarray(solution.reshape(columns, nodes, fields).transpose(2, 0, 1))


def log_determinant(terms: Sequence[Term], definite: bool) -> float:
    """log |det| of a sum of terms."""
    rows, comm = interleaved_rows(terms), terms[0][1].comm
    if rows.shape[1] <= _REDUNDANT_LIMIT:
        return float(np.log(np.abs(_RedundantFactors(rows, comm).factors.U.diagonal())).sum())
    controls = {_MUMPS_DETERMINANT: 1, _MUMPS_DISCARD_FACTORS: 1}
    pc = _DistributedFactors(rows, len(terms[0][0]), comm, definite, controls).pc
    factors = pc.getFactorMatrix()
    mantissa, exponent = (
        factors.getMumpsRinfog(_MUMPS_MANTISSA),
        factors.getMumpsInfog(_MUMPS_EXPONENT),
    )
    return math.log(abs(mantissa)) + exponent * math.log(2)


def _failure(rows: sparse.csr_array) -> ConvergenceError:
    return ConvergenceError(
        f"the sparse factorisation of {rows.shape[1]:,} unknowns failed: "
        "the system is singular to working precision, or memory ran out"
    )


class _RedundantFactors:
    def __init__(self, rows: sparse.csr_array, comm: MPI.Intracomm) -> None:
        self._comm = comm
        start = comm.scan(rows.shape[0]) - rows.shape[0]
        self._owned = slice(start, start + rows.shape[0])
        try:
            self.factors = splu(sparse.vstack(comm.allgather(rows), "csc"), "MMD_ATA")
        except RuntimeError as error:
            raise _failure(rows) from error

    def __call__(self, loads: Array) -> Array:
        whole = np.hstack(self._comm.allgather(loads)) if self._comm.size > 1 else loads
        return self.factors.solve(whole.T).T[:, self._owned]


class _DistributedFactors:
    def __init__(
        self,
        rows: sparse.csr_array,
        fields: int,
        comm: MPI.Intracomm,
        definite: bool,
        controls: Mapping[int, int],
    ) -> None:
        PETSc.garbage_cleanup(comm)
        self._comm = comm
        matrix = Matrix.from_rows(rows, rows.shape[0], comm).petsc
        self._layout = matrix.getSizes()[0]
        matrix.setOption(PETSc.Mat.Option.SPD, definite)
        self.pc = PETSc.PC().create(comm)
        self.pc.setOperators(matrix)
        self.pc.setType("cholesky" if definite else "lu")
        if definite and comm.size == 1 and not controls:
            self.pc.setFactorSolverType("cholmod")
        else:
            self.pc.setFactorSolverType("mumps")
            self.pc.setFactorSetUpSolverType()
            factors = self.pc.getFactorMatrix()
            usual = {_MUMPS_EXTRA_WORKSPACE: 100, _MUMPS_COLUMNS_AT_ONCE: 64}
            for control, value in {**usual, **controls}.items():
                factors.setMumpsIcntl(control, value)
            if fields > 1:
                # With all fields of a node in one front a pivot is always at hand. Otherwise
                # delayed pivots make the factorisation some twenty times slower.
                factors.setMumpsIcntl(_MUMPS_BLOCK_SIZE, -fields)
        self.pc.setUp()
        if comm.allreduce(self.pc.getFailedReason() != 0, op=MPI.LOR):
            raise _failure(rows)

    def __call__(self, loads: Array) -> Array:
        solution = np.empty(loads.shape)
        sizes = self._layout, (PETSc.DECIDE, len(loads))
        source, image = (
            PETSc.Mat().createDense(sizes, array=values.ravel(), comm=self._comm)
            for values in (loads, solution)
        )
        self.pc.getFactorMatrix().matSolve(source, image)
        source.destroy()
        image.destroy()
        return solution
