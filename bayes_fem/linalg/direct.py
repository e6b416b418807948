"""Sparse direct solves of systems with several fields on the same nodes."""

import math
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import compress

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc
from scipy import sparse
from scipy.sparse.linalg import splu
from sksparse import cholmod

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.copies import Copies, are_copied
from bayes_fem.linalg.matrix import Array, Matrix, as_rows, global_norm, lasting_communicator
from bayes_fem.parallel import failing_together

type Term = tuple[Array, Matrix]
"""The Kronecker product of a small matrix that couples the fields and a sparse matrix."""

# Up to this many unknowns SuperLU is quicker than MUMPS, which also takes several of the 2,048
# communicators for as long as its factors live.
_REDUNDANT_LIMIT = 3000
# Up to this many nodes in 1D and 2D, nested dissection takes longer to find than it saves.
_MINIMUM_FILL_LIMIT = 300_000
# Up to this many nodes, rank 0 finds the order of elimination alone.
_CENTRAL_ORDERING_LIMIT = 20_000

# MUMPS's numbers for its controls, their values and its results.
_ORDERING, _EXTRA_WORKSPACE, _BLOCK_SIZE, _COLUMNS_AT_ONCE = 7, 14, 15, 27
_PLAIN_ROOT, _ANALYSIS, _PARALLEL_ORDERING, _DETERMINANT = 13, 28, 29, 33
_MINIMUM_FILL, _PARALLEL, _PARMETIS = 2, 2, 2
_MANTISSA, _EXPONENT = 12, 34


class Symmetry(Enum):
    """Whether a matrix is nonsymmetric, symmetric, or symmetric and positive definite."""

    NONE = auto()
    INDEFINITE = auto()
    DEFINITE = auto()


class Factorisation:
    """The sparse factors of a sum of Kronecker products. Creating and using it is collective.

    They come from CHOLMOD, SuperLU or MUMPS, whichever suits. Solves are not checked for accuracy
    here: `TwoLevelSystem.solve_by_factors` does that. Each rank keeps a whole copy of the factors
    of a small system, or of a single equation of moderate size.

    Args:
        dimension: That of the domain, which guides the order of elimination.
        symmetry: That of the system, once its equations are multiplied by `mixing`.
        mixing: A matrix of shape (fields, fields); None stands for the identity.
        is_for_solves: False if they serve only a determinant, for which copies would be slower.

    Raises:
        ConvergenceError: If the system is singular to working precision, or memory runs out.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        dimension: int,
        symmetry: Symmetry,
        mixing: Array | None = None,
        is_for_solves: bool = True,
    ) -> None:
        fields, comm = len(terms[0][0]), terms[0][1].comm
        self._nodes = nodes = terms[0][1].size
        self._comm, self._error = comm, math.nan
        sums = [np.outer(small.sum(axis=1), matrix.row_sums()) for small, matrix in terms]
        self._of_ones = np.sum(sums, axis=0)[:, None]
        is_small = fields * nodes <= _REDUNDANT_LIMIT
        is_copied = is_small or (
            is_for_solves and fields == 1 and are_copied(nodes, dimension, comm)
        )
        holders = lasting_communicator(MPI.COMM_SELF) if is_copied and comm.size > 1 else comm
        # On several ranks MUMPS finds 2 × 2 pivots only among the fields of a node.
        if symmetry is Symmetry.INDEFINITE and (is_small or (holders.size > 1 and fields == 1)):
            symmetry, mixing = Symmetry.NONE, None
        self._mixing = np.eye(fields) if mixing is None else mixing
        rows = _interleaved_rows([(self._mixing @ small, matrix) for small, matrix in terms])
        self._copies = Copies(rows.shape[0], comm) if holders is not comm else None
        rows = self._copies.whole_matrix(rows) if self._copies else rows
        self._factors: _SuperLU | _Cholmod | PetscFactors
        with failing_together(comm) if self._copies else nullcontext():
            if symmetry is Symmetry.DEFINITE and holders.size == 1:
                self._factors = _reused(self, rows, holders, _Cholmod, None)
            elif is_small:
                self._factors = _SuperLU(rows)
            else:
                controls = ordering(nodes, fields, dimension, holders)
                analyse = partial(PetscFactors, comm=holders, symmetry=symmetry, controls=controls)
                self._factors = _reused(self, rows, holders, analyse, (symmetry, controls))

    def solve(self, rhs: Array) -> Array:
        """The solutions for right-hand sides of shape (fields, columns, nodes), in that shape."""
        fields, columns, nodes = rhs.shape
        if fields == 1:
            return self.solve_one_field(rhs)
        mixed = rhs.reshape(fields, columns * nodes).T @ self._mixing.T
        solution = self._solved(mixed.reshape(columns, nodes * fields))
        return np.ascontiguousarray(solution.reshape(columns, nodes, fields).transpose(2, 0, 1))

    def solve_with_error(self, rhs: Array) -> Array:
        """`solve`, which the first time also finds the `error`, for less than a second solve."""
        if not math.isnan(self._error):
            return self.solve(rhs)
        found = self.solve(np.hstack([rhs, self._of_ones]))
        error = global_norm(self._comm, found[:, -1] - 1) / (len(found) * self._nodes) ** 0.5
        self._error = math.inf if math.isnan(error) else error
        return np.ascontiguousarray(found[:, :-1])

    @property
    def error(self) -> float:
        """The relative error of a solve for a constant, whose low modes rounding changes most."""
        if math.isnan(self._error):
            self.solve_with_error(self._of_ones[:, :0])
        return self._error

    def solve_one_field(self, rhs: Array, transposed: bool = False) -> Array:
        """For a system of one field, the solutions for right-hand sides of shape (..., nodes).

        With `transposed` they are those of the transposed system.
        """
        rows = np.multiply(as_rows(rhs), self._mixing[0, 0], order="C")
        return np.ascontiguousarray(self._solved(rows, transposed)).reshape(rhs.shape)

    def log_determinant(self) -> float:
        """log |det| of the system as it was given, without the mixing."""
        of_mixing = self._nodes * np.linalg.slogdet(self._mixing).logabsdet
        # Copies may round differently.
        return float(self._comm.bcast(self._factors.log_determinant()) - of_mixing)

    def _solved(self, rows: Array, transposed: bool = False) -> Array:
        solve = partial(self._factors.solve, transposed=transposed)
        return self._copies.applied(solve, rows) if self._copies else solve(rows)


@dataclass(eq=False)
class _Analysed:
    """Factors, which may be overwritten for the same `pattern` once their `user` is dropped."""

    comm: MPI.Intracomm
    pattern: object
    factors: "_Cholmod | PetscFactors"
    user: weakref.ref[Factorisation]


_analysed: ContextVar[list[_Analysed] | None] = ContextVar("analysed", default=None)


@contextmanager
def reusing_analyses() -> Iterator[None]:
    """In the block, a `Factorisation` takes over the analysis of a dropped one with its pattern.

    The analysis is up to half of the work, and hardly gains from more ranks. The dropped factors
    keep their memory until others need a new analysis, or the block ends. All ranks must enter it.
    """
    token = _analysed.set([])
    try:
        yield
    finally:
        _analysed.reset(token)


def _reused(
    user: Factorisation,
    rows: sparse.csr_array,
    comm: MPI.Intracomm,
    analyse: Callable[[sparse.csr_array], "_Cholmod | PetscFactors"],
    settings: object,
) -> "_Cholmod | PetscFactors":
    """The factors of these rows: from `analyse`, unless `reusing_analyses` has some to spare."""
    if (pool := _analysed.get()) is None:
        return analyse(rows)
    pattern = settings, rows.shape, rows.nnz, zlib.crc32(rows.indices, zlib.crc32(rows.indptr))
    # Ranks drop their objects at different times, and each sees only its own rows.
    own = [each for each in pool if each.comm is comm]
    differs = [(each.user() is not None, each.pattern != pattern) for each in own]
    in_use, is_other = comm.allreduce(np.reshape(differs, (-1, 2)).astype(int)).T > 0
    spare = next(compress(own, ~in_use & ~is_other), None)
    taken = [spare] if spare else list(compress(own, ~in_use))
    pool[:] = [each for each in pool if each not in taken]
    del own, taken
    factors = None
    # MUMPS plans its pivots and its memory for the values that it analysed, which others may break.
    with suppress(ConvergenceError):
        if spare:
            spare.factors.refactorise(rows)
            factors = spare.factors
    factors = factors or analyse(rows)
    pool.append(_Analysed(comm, pattern, factors, weakref.ref(user)))
    return factors


def _interleaved_rows(terms: Sequence[Term]) -> sparse.csr_array:
    """This rank's rows of the sum of the terms, with the fields of a node next to each other."""
    count, (owned, nodes) = len(terms[0][0]), terms[0][1].petsc.sizes[0]
    # On several ranks PETSc hands MUMPS a wrong triangle, unless the whole diagonal is stored.
    places = np.arange(count * owned, dtype=PETSc.IntType)
    first = count * terms[0][1].petsc.getOwnershipRange()[0]
    parts = [(np.zeros(len(places)), places, first + places)]
    for small, matrix in terms:
        starts, columns, values = matrix.petsc.getValuesCSR()
        rows = np.repeat(np.arange(owned, dtype=columns.dtype), np.diff(starts))
        parts += [
            (small[row, column] * values, count * rows + row, count * columns + column)
            for row, column in np.argwhere(small).tolist()
        ]
    values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((values, (rows, columns)), (count * owned, count * nodes))


def ordering(nodes: int, fields: int, dimension: int, comm: MPI.Comm) -> dict[int, int]:
    """The controls of MUMPS that decide the order of elimination."""
    # With all fields of a node in one front a pivot is always at hand. Otherwise delayed pivots
    # make the factorisation some twenty times slower.
    controls = {_BLOCK_SIZE: -fields} if fields > 1 else {}
    if comm.size > 1 and nodes > _CENTRAL_ORDERING_LIMIT:
        return controls | {_ANALYSIS: _PARALLEL, _PARALLEL_ORDERING: _PARMETIS}
    if dimension < 3 and nodes < _MINIMUM_FILL_LIMIT:
        return controls | {_ORDERING: _MINIMUM_FILL}
    return controls


def _failure(rows: sparse.csr_array) -> ConvergenceError:
    return ConvergenceError(
        f"the sparse factorisation of {rows.shape[1]:,} unknowns failed: "
        "the system is singular to working precision, or memory ran out"
    )


class _SuperLU:
    """LU factors of a small system on one rank."""

    def __init__(self, rows: sparse.csr_array) -> None:
        try:
            self._factors = splu(rows.tocsc(), "MMD_ATA")
        except RuntimeError as error:
            raise _failure(rows) from error

    def solve(self, rhs: Array, transposed: bool = False) -> Array:
        return self._factors.solve(rhs.T, "T" if transposed else "N").T

    def log_determinant(self) -> float:
        return np.log(np.abs(self._factors.U.diagonal())).sum()


class _Cholmod:
    """Cholesky factors on one rank."""

    def __init__(self, rows: sparse.csr_array) -> None:
        self._analysis = cholmod.CholeskyFactor(rows.T)
        self.refactorise(rows)

    def refactorise(self, rows: sparse.csr_array) -> None:
        # Factors lose the supernodes of their analysis, so they are made in a copy of it.
        self._factors = self._analysis.copy()
        try:
            self._factors.factorize(rows.T, ldl=False)
        except cholmod.CholmodError as error:
            raise _failure(rows) from error

    def solve(self, rhs: Array, transposed: bool = False) -> Array:
        return self._factors.solve(rhs.T).T

    def log_determinant(self) -> float:
        return self._factors.logdet()


class PetscFactors:
    """Distributed LU, LDLᵀ or Cholesky factors of the matrix with these rows. All is collective.

    Args:
        controls: Those of MUMPS, by their numbers.
        package: On one rank, "cholmod" gives supernodal Cholesky factors, which scikit-sparse
            would turn into slower ones.

    Raises:
        ConvergenceError: If the factorisation fails.
    """

    def __init__(
        self,
        rows: sparse.csr_array,
        comm: MPI.Intracomm,
        symmetry: Symmetry,
        controls: dict[int, int],
        package: str = "mumps",
    ) -> None:
        PETSc.garbage_cleanup(comm)
        self._comm = comm
        matrix = Matrix.from_rows(rows, rows.shape[0], comm).petsc
        self._layout = matrix.getSizes()[0]
        matrix.setOption(PETSc.Mat.Option.SYMMETRIC, symmetry is not Symmetry.NONE)
        matrix.setOption(PETSc.Mat.Option.SPD, symmetry is Symmetry.DEFINITE)
        # Only a KSP offers transposed solves for a block.
        self._ksp = PETSc.KSP().create(comm)
        self._ksp.setType("preonly")
        self._pc = pc = self._ksp.pc
        pc.setOperators(matrix)
        pc.setType("lu" if symmetry is Symmetry.NONE else "cholesky")
        pc.setFactorSolverType(package)
        pc.setFactorSetUpSolverType()
        usual = {_EXTRA_WORKSPACE: 100, _COLUMNS_AT_ONCE: 64, _DETERMINANT: 1}
        # ScaLAPACK, which would get the last front, has no LDLᵀ and takes twice the work.
        usual[_PLAIN_ROOT] = int(symmetry is Symmetry.INDEFINITE)
        for control, value in (usual | controls).items() if package == "mumps" else ():
            pc.getFactorMatrix().setMumpsIcntl(control, value)
        self._factorise(rows)

    def refactorise(self, rows: sparse.csr_array) -> None:
        """Become the factors of a matrix with the same pattern, without a new analysis."""
        matrix = self._pc.getOperators()[0]
        matrix.setValuesCSR(rows.indptr, rows.indices, rows.data)
        matrix.assemble()
        self._factorise(rows)

    def _factorise(self, rows: sparse.csr_array) -> None:
        try:
            self._pc.setUp()
        except PETSc.Error as error:
            raise _failure(rows) from error
        if self._comm.allreduce(self._pc.getFailedReason() != 0, op=MPI.LOR):
            raise _failure(rows)

    def solve(self, rhs: Array, transposed: bool = False) -> Array:
        """The solutions for right-hand sides of shape (columns, this rank's rows)."""
        solution = np.empty(rhs.shape)
        sizes = self._layout, (PETSc.DECIDE, len(rhs))
        source, image = (
            PETSc.Mat().createDense(sizes, array=values.ravel(), comm=self._comm)
            for values in (rhs, solution)
        )
        if transposed:
            self._ksp.matSolveTranspose(source, image)
        else:
            self._pc.getFactorMatrix().matSolve(source, image)
        source.destroy()
        image.destroy()
        return solution

    def log_determinant(self) -> float:
        """log |det|, from MUMPS."""
        factors = self._pc.getFactorMatrix()
        mantissa, exponent = factors.getMumpsRinfog(_MANTISSA), factors.getMumpsInfog(_EXPONENT)
        return math.log(abs(mantissa)) + exponent * math.log(2)
