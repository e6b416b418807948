"""Solves with any square sparse matrix and its transpose, such as that of a user's weak form."""

import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc
from scipy import sparse
from sksparse.cholmod import CholmodWarning

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.linalg.costs import factor_bytes, factor_seconds, require_room
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.krylov import Progress, conjugate_gradients, gmres
from bayes_fem.linalg.matrix import Array, Map, Matrix, as_rows, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.refinement import refine

type Preconditioner = Callable[[Matrix], Map | None]
"""From the symmetric part of a matrix to an approximate inverse for one vector a call, or None."""

# Past this condition number, rounding errors alone change the solution in its third digit.
_SINGULAR = 1e13
_NEGLIGIBLE, _SYMMETRIC = 1e-15, 1e-13
_ROUGH = 1e-3
_PATIENCE, _LAST_PATIENCE = 80, 2000
# The seconds for each unknown of setting up multigrid, and of gaining one digit with it.
_SETUP_SECONDS, _DIGIT_SECONDS = 4e-6, 1.5e-7


class SingularMatrix(InputError):
    """A matrix has no inverse, to working precision.

    Attributes:
        vector: This rank's part of a vector that it takes to about zero, if one was found.
    """

    vector: Array | None = None


class SparseInverse:
    """Checked solves by factors or by multigrid, whichever is quicker. All is collective.

    The matrix may be indefinite or nonsymmetric, and its unknowns may have any units. Nothing is
    computed before the first solve, and factors, once made, serve all later ones.

    Args:
        dimension: That of the domain.
        fields: The number of unknown functions, for the costs.
        preconditioner: Without one, the matrix is always factorised.
        transposed: The transpose, if it is a `FluxMatrix` like the matrix.
    """

    def __init__(
        self,
        matrix: Matrix,
        dimension: int,
        fields: int = 1,
        preconditioner: Preconditioner | None = None,
        transposed: Matrix | None = None,
    ) -> None:
        self.comm, self._dimension, self._preconditioner = matrix.comm, dimension, preconditioner
        self._matrices = {False: matrix, True: transposed or matrix.transposed()}
        self._size = matrix.size // fields, fields, dimension
        self._factors: Factorisation | None = None
        self._factor_errors: dict[bool, float] = {}
        self._amplification = 1.0

    @property
    def is_factorised(self) -> bool:
        """Whether factors have been made."""
        return self._factors is not None

    def solve(self, duals: Array, options: SolverOptions, transposed: bool = False) -> Array:
        """The solutions for a block of right-hand sides, each to `options.rtol`.

        Raises:
            SingularMatrix: If the matrix has no inverse.
            ConvergenceError: If the accuracy is out of reach.
        """
        rows = as_rows(duals)
        if self._factors is None and not self._prefers_factors(len(rows), options):
            if self._cycle and (found := self._by_iteration(rows, options, transposed)) is not None:
                return found.reshape(duals.shape)
            self._cycle = None
        if self._factors is None:
            self._factorise(options)
        return self._by_factors(rows, options, transposed).reshape(duals.shape)

    def _prefers_factors(self, count: int, options: SolverOptions) -> bool:
        if self._preconditioner is None or options.method != "auto":
            return self._preconditioner is None or options.method == "direct"
        if factor_bytes(*self._size) > options.budget(self.comm).optional_factors:
            return False
        nodes, fields, dimension = self._size
        digits = max(options.solves, count) * -np.log10(options.rtol) * (dimension - 1) / 2
        iterating = 1e-3 * digits + nodes * fields**2 * (_SETUP_SECONDS + _DIGIT_SECONDS * digits)
        # The estimate is for LU factors, which take twice the work.
        return factor_seconds(*self._size) / (2 if self._is_symmetric else 1) < iterating

    @cached_property
    def _scales(self) -> tuple[Array, Array]:
        """Factors for the rows and the columns that bring the matrix's entries to about 1."""
        sizes, other = (abs(each) for each in self._matrices.values())
        diagonal = np.abs(self._matrices[False].diagonal)
        sums = np.array([sizes.row_sums(), other.row_sums()])
        if self.comm.allreduce(not (sums > 0).all(), op=MPI.LOR):
            raise SingularMatrix("the matrix has a row or a column of zeros")
        rows = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
        # A constraint, such as that on a divergence, takes its scale from what it constrains.
        coupled = sizes @ rows
        rows = np.where(diagonal > 0, rows, 1 / np.where(coupled > 0, coupled, np.sqrt(sums[0])))
        columns = rows
        for _ in range(6):
            rows, columns = np.sqrt(rows / (sizes @ columns)), np.sqrt(columns / (other @ rows))
        return rows, columns

    @cached_property
    def _is_symmetric(self) -> bool:
        matrix, transposed = self._matrices.values()
        rows = self._scales[0]
        vector = rows * np.random.default_rng(self.comm.rank).standard_normal(len(rows))
        gap = np.abs(rows * (matrix @ vector - transposed @ vector)).max(initial=0)
        return bool(self.comm.allreduce(gap, op=MPI.MAX) < _SYMMETRIC)

    def _scaled(self, matrix: Matrix, rows: Array, columns: Array) -> Matrix:
        """Without the entries that only rounding keeps from zero, but with its whole diagonal."""
        entries = matrix.scaled(rows, columns).rows().tocoo()
        is_diagonal = entries.col == entries.row + matrix.petsc.getOwnershipRange()[0]
        kept = is_diagonal | (np.abs(entries.data) > _NEGLIGIBLE)
        places = entries.row[kept], entries.col[kept]
        left = sparse.csr_array((entries.data[kept], places), entries.shape)
        return Matrix.from_rows(left, len(rows), self.comm)

    @cached_property
    def _cycle(self) -> Map | None:
        """The preconditioner; None if there is none, or it cannot show the matrix to be regular."""
        assert self._preconditioner is not None
        (matrix, transposed), scales = self._matrices.values(), self._scales[0]
        if not self._is_symmetric:
            matrix = Matrix(matrix.petsc.copy(), self.comm)
            matrix.petsc.axpy(1.0, transposed.petsc, PETSc.Mat.Structure.DIFFERENT_NONZERO_PATTERN)
            matrix.petsc.scale(0.5)
        # Multigrid needs the constants to be smooth, so the entries are chosen but not scaled.
        kept = self._scaled(matrix, scales, scales).scaled(1 / scales, 1 / scales)
        if (cycle := self._preconditioner(kept)) is None:
            return None

        def solve(duals: Array) -> Array:
            found = self._krylov(cycle, duals, SolverOptions(_ROUGH), False, _PATIENCE)
            return np.full(len(duals), np.nan) if found is None else found

        return cycle if self._null_vector(solve) is None else None

    def _by_iteration(self, rows: Array, options: SolverOptions, transposed: bool) -> Array | None:
        """None if an iteration is so slow that factors should take over."""
        assert self._cycle is not None
        has_room = factor_bytes(*self._size) <= options.budget(self.comm).largest_factors
        patience = _PATIENCE if has_room and options.method == "auto" else _LAST_PATIENCE
        solutions = np.empty(rows.shape)
        for duals, solution in zip(rows, solutions, strict=True):
            if (found := self._krylov(self._cycle, duals, options, transposed, patience)) is None:
                return None
            solution[:] = found
        return solutions

    def _krylov(
        self, cycle: Map, duals: Array, options: SolverOptions, transposed: bool, patience: int
    ) -> Array | None:
        matrix, comm = self._matrices[transposed], self.comm
        progress = Progress(amplification=self._amplification)

        def product(vector: Array) -> Array:
            return matrix.times(vector, min(options.rounding, options.rtol))

        def allowed(iterate: Array) -> float:
            return options.rtol * global_norm(comm, iterate)

        if self._is_symmetric:
            ones = np.ones(len(duals))
            found, _ = conjugate_gradients(
                product, cycle, duals, allowed, ones, comm, patience, progress
            )
        else:
            found, _ = gmres(
                lambda vector: cycle(product(vector)),
                cycle(duals),
                allowed,
                comm,
                options.inner(),
                most_iterations=patience,
                progress=progress,
            )
        self._amplification = progress.amplification
        return found if progress.converged else None

    def _factorise(self, options: SolverOptions) -> None:
        nodes, fields, dimension = self._size
        require_room(nodes, dimension, options.budget(self.comm), "this equation", fields)
        self.__dict__.pop("_cycle", None)
        scaled = self._scaled(self._matrices[False], *self._scales)
        is_positive = self.comm.allreduce((scaled.diagonal > 0).all(), op=MPI.LAND)
        kinds = [Symmetry.INDEFINITE if self._is_symmetric else Symmetry.NONE]
        kinds = [Symmetry.DEFINITE, *kinds] if self._is_symmetric and is_positive else kinds
        failure = SingularMatrix("the matrix is singular to working precision")
        for kind in kinds:
            try:
                self._factors = Factorisation([(np.eye(1), scaled)], dimension, kind)
            except ConvergenceError:
                continue
            # Factors without pivoting may go through on an indefinite matrix, and be unstable.
            if kind is Symmetry.DEFINITE and not self._is_stable(scaled):
                continue
            failure.vector = self._null_vector(lambda duals: self._substitute(duals, False))
            if failure.vector is None:
                return
            break
        self._factors = None
        raise failure

    def _is_stable(self, scaled: Matrix) -> bool:
        """Whether the factors solve a system that differs from the given one by rounding only."""
        duals = np.random.default_rng(self.comm.rank).standard_normal(len(scaled.diagonal))
        solution = self._solve_scaled(duals)
        residual = global_norm(self.comm, scaled @ solution - duals)
        return residual <= 1e-13 * global_norm(self.comm, solution)

    def _null_vector(self, solve: Map) -> Array | None:
        """Solvers report success on a singular matrix, so inverse iteration looks for its cause."""
        (rows, columns), matrix, comm = self._scales, self._matrices[False], self.comm
        vector = columns * np.random.default_rng(comm.rank).uniform(size=len(rows))
        for _ in range(2):
            duals = vector / columns / (rows * global_norm(comm, vector / columns))
            if not np.isfinite(growth := global_norm(comm, (vector := solve(duals)) / columns)):
                return vector
        if growth >= _SINGULAR and matrix.rounding:
            # A high contrast gives such growth too, but there the flux form confirms the solve.
            work = comm.allreduce(np.array([matrix.times(vector, 0), duals]) @ vector)
            return None if abs(work[0] - work[1]) < 0.1 * abs(work[1]) else vector
        return None if growth < _SINGULAR else vector

    def _substitute(self, duals: Array, transposed: bool) -> Array:
        before, after = self._scales[::-1] if transposed else self._scales
        flipped = transposed and not self._is_symmetric
        return after * self._solve_scaled(before * duals, flipped)

    def _solve_scaled(self, duals: Array, transposed: bool = False) -> Array:
        assert self._factors is not None
        # CHOLMOD warns of a nearly singular matrix, which is judged here by what the solves give.
        with warnings.catch_warnings(action="ignore", category=CholmodWarning):
            return self._factors.solve_one_field(duals, transposed)

    def _by_factors(self, rows: Array, options: SolverOptions, transposed: bool) -> Array:
        matrix, scales = self._matrices[transposed], self._scales[not transposed]

        def correction(duals: Array, solution: Array) -> Array:
            return self._substitute(duals - matrix.times(solution, 0.0), transposed)

        def relative_size(step: Array, solution: Array) -> float:
            change, size = (global_norm(self.comm, each / scales) for each in (step, solution))
            return change / (size or 1e-300)

        if transposed not in self._factor_errors:
            duals = np.random.default_rng(self.comm.rank).uniform(size=len(scales))
            duals /= self._scales[transposed]
            probe = self._substitute(duals, transposed)
            self._factor_errors[transposed] = relative_size(correction(duals, probe), probe)
        solution = self._substitute(rows, transposed)
        if self._factor_errors[transposed] <= max(options.rtol, options.rounding / 100):
            return solution
        error = refine(solution, lambda x: correction(rows, x), relative_size, options.rounding)
        if not error <= options.acceptable:
            raise ConvergenceError(
                f"the equation is too ill-conditioned for double precision: a direct solve errs by "
                f"{error:.1g} of its result, and refinement does not mend that. Lessen the "
                "contrast of the coefficients or the number of cells, or use a larger rtol"
            )
        return solution
