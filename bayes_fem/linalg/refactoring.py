"""Factors of many matrices with one sparsity pattern, which is analysed once."""

import copy
import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy import sparse
from sksparse import cholmod, klu

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.copies import Copies, are_copied
from bayes_fem.linalg.direct import PetscFactors, Symmetry, ordering
from bayes_fem.linalg.embedding import Embedding, picking
from bayes_fem.linalg.matrix import Array, as_rows, lasting_communicator
from bayes_fem.parallel import failing_together

type Substitution = Callable[[Array, bool], Array]
"""From rows of right-hand sides, and whether the matrix is transposed, to rows of solutions."""

_SYMMETRIC, _STABLE = 1e-13, 1e-11
# The relative error of a solution for each unit of the condition number, with room to spare.
_ERROR_PER_CONDITION = 1e-16
# By dimension, the sizes up to which Cholesky and LU factors are quicker without dense blocks.
_SMALL = {1: (np.inf, np.inf), 2: (200_000, 4000), 3: (1000, 600)}

_suitesparse = ctypes.CDLL(cholmod.__file__)
_suitesparse.SuiteSparse_config_printf_func_get.restype = ctypes.c_void_p


class Factors:
    """Cholesky or LU factors of a scaled matrix. Solving is collective.

    Attributes:
        error: About the relative error that rounding may leave in a solution.
    """

    def __init__(self, substitute: Substitution, scales: Array, error: float) -> None:
        self._substitute, self._scales, self.error = substitute, scales, error

    def solve(self, duals: Array, transposed: bool) -> Array:
        """The solutions for a block of right-hand sides."""
        found = self._substitute(np.multiply(as_rows(duals), self._scales, order="C"), transposed)
        found *= self._scales
        return found.reshape(duals.shape)


class Refactoring:
    """Factorises the matrices on a symmetric pattern, among some of its nodes. All is collective.

    Args:
        pattern: This rank's rows, with sorted columns that are numbered globally.
        dimension: That of the domain.
    """

    def __init__(self, pattern: sparse.csr_array, nodes: Embedding, dimension: int) -> None:
        self._comm, self._dimension = comm, _ = nodes.comm, dimension
        count, places = len(nodes.free), np.arange(pattern.nnz, dtype=np.int32)
        first = comm.scan(count) - count
        rows = sparse.csr_array((places, pattern.indices, pattern.indptr), pattern.shape)[
            nodes.free
        ]
        met = np.flatnonzero(np.bincount(rows.indices, minlength=1))
        numbers = picking(met, nodes.owned, comm) @ nodes.extend(first + 1.0 + np.arange(count))
        columns = numbers[numbers > 0].astype(np.int32) - 1
        # The columns of these rows are just those that this rank meets.
        self._rows = rows = rows[:, met[numbers > 0]]
        self._gather = picking(columns, count, comm) if comm.size > 1 else None
        self._places, self._lengths = rows.data, np.diff(rows.indptr)
        indices = columns[rows.indices] if comm.size > 1 else rows.indices
        self._diagonal = rows.data[indices == np.repeat(first + np.arange(count), self._lengths)]
        rows.data = np.broadcast_to(0.0, len(indices))
        self._global = sparse.csr_array((rows.data, indices, rows.indptr), (count, nodes.size))
        self._copies = Copies(count, comm) if are_copied(nodes.size, dimension, comm) else None
        self._probes = np.random.default_rng(comm.rank).uniform(0.5, 1.5, (2, count))
        self._analyses: dict[Symmetry, cholmod.CholeskyFactor | klu.KLUFactor] = {}
        self._pools: dict[Symmetry, list[tuple[PetscFactors, weakref.ref[Substitution]]]] = {}

    def factors(self, entries: Array) -> Factors | None:
        """Those of the matrix with these entries on the whole pattern; None if they fail."""
        comm, diagonal, probe = self._comm, entries[self._diagonal], self._probes[0]
        rows = _with_entries(self._rows, entries[self._places])
        scales = self._scales(rows, np.abs(diagonal))
        rows.data *= scales.repeat(self._lengths)
        rows.data *= self._met(scales)[rows.indices]
        may_be_definite = self._is_symmetric(rows) and not comm.allreduce((diagonal <= 0).any())
        for kind in [Symmetry.DEFINITE] * may_be_definite + [Symmetry.NONE]:
            with quietly():
                try:
                    substitute = self._factorised(rows.data, kind)
                    solution = substitute(probe[None].copy(), False)[0]
                except (cholmod.CholmodError, klu.KLUError, ConvergenceError):
                    continue
            found = np.abs([solution, rows @ self._met(solution) - probe]).max(axis=1, initial=0)
            growth, residual = comm.allreduce(found, op=np.maximum)
            if residual <= _STABLE * growth < np.inf:
                return Factors(substitute, scales, _ERROR_PER_CONDITION * growth)
        return None

    def _met(self, vector: Array) -> Array:
        """The entries of a vector at the columns of this rank's rows."""
        return vector if self._gather is None else self._gather @ vector

    def _scales(self, rows: sparse.csr_array, diagonal: Array) -> Array:
        """Factors for the rows and the columns that bring the entries to about 1."""
        if not self._comm.allreduce(not diagonal.all()):
            return diagonal**-0.5
        # A constraint, such as that on a divergence, takes its scale from what it constrains.
        scales = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
        coupled = _with_entries(rows, np.abs(rows.data)) @ self._met(scales)
        return np.where(diagonal > 0, scales, 1 / np.where(coupled > 0, coupled, 1.0))

    def _is_symmetric(self, rows: sparse.csr_array) -> bool:
        vector = self._probes[1]
        mirrored = _with_entries(self._transposed, rows.data) @ vector
        if self._gather is not None:
            mirrored = self._gather.transposed_times(mirrored)
        gap = np.abs(rows @ self._met(vector) - mirrored).max(initial=0)
        return bool(self._comm.allreduce(gap, op=MPI.MAX) < _SYMMETRIC)

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return _with_entries(self._rows, np.ones(len(self._places))).T

    def _factorised(self, values: Array, kind: Symmetry) -> Substitution:
        comm, copies = self._comm, self._copies
        if copies is None:
            return self._by_petsc(_with_entries(self._global, values), kind, comm)
        whole, transposed = self._whole
        values = values if comm.size == 1 else np.concatenate(comm.allgather(values))
        with failing_together(comm):
            if whole.shape[0] > _SMALL[self._dimension][kind is Symmetry.NONE]:
                alone = lasting_communicator(MPI.COMM_SELF)
                substitute = self._by_petsc(_with_entries(whole, values), kind, alone)
            else:
                substitute = self._by_suitesparse(_with_entries(transposed, values), kind)
        return lambda duals, flipped: copies.applied(lambda rows: substitute(rows, flipped), duals)

    @cached_property
    def _whole(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        """The pattern of all ranks, and that of its transpose."""
        assert self._copies is not None
        whole = self._copies.whole_matrix(_with_entries(self._global, np.ones(len(self._places))))
        return whole, whole.T

    def _by_suitesparse(self, matrix: sparse.csc_array, kind: Symmetry) -> Substitution:
        """These libraries take columns, so it is the transpose that they are given to factorise."""
        is_definite = kind is Symmetry.DEFINITE
        if kind not in self._analyses:
            self._analyses[kind] = (cholmod.CholeskyFactor if is_definite else klu.KLUFactor)(
                matrix
            )
        factors = self._analyses[kind].copy()
        factors.factorize(matrix)
        if is_definite:
            return lambda rows, transposed: factors.solve(rows.T).T
        return lambda rows, transposed: (
            factors.solve(rows.T).T if transposed else factors.solve(rows, transpose=True)
        )

    def _by_petsc(
        self, rows: sparse.csr_array, kind: Symmetry, comm: MPI.Intracomm
    ) -> Substitution:
        """PETSc cannot copy an analysis, so factors that no one uses any more are made anew."""
        pool = self._pools.setdefault(kind, [])
        users = comm.allreduce(np.array([user() is not None for _, user in pool], int))
        if users.all():
            package = "cholmod" if kind is Symmetry.DEFINITE and comm.size == 1 else "mumps"
            controls = ordering(rows.shape[1], 1, self._dimension, comm)
            # The new matrix keeps its arrays, and later overwrites them.
            factors = PetscFactors(rows.copy(), comm, kind, controls, package)
        else:
            factors = pool.pop(int(users.argmin()))[0]
            factors.refactorise(rows)

        def substitute(duals: Array, transposed: bool) -> Array:
            return factors.solve(duals, transposed and kind is Symmetry.NONE)

        pool.append((factors, weakref.ref(substitute)))
        return substitute


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the solvers' warnings of a doubtful matrix, which is judged by what they give.

    CHOLMOD prints its own, and neither wrapper passes on the setting that would stop it.
    """
    printer = _suitesparse.SuiteSparse_config_printf_func_get()
    _suitesparse.SuiteSparse_config_printf_func_set(None)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        _suitesparse.SuiteSparse_config_printf_func_set(ctypes.c_void_p(printer))


def _with_entries[T: (sparse.csr_array, sparse.csc_array)](pattern: T, entries: Array) -> T:
    """A matrix on the same pattern, without the checks that SciPy's constructor spends time on."""
    matrix = copy.copy(pattern)
    matrix.data = entries
    return matrix
