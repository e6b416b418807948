"""Krylov solves that are preconditioned by an exact coarse solve and a multigrid sweep.

If convergence is slow, the exact solve moves to a finer level, and finally to the whole system.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.costs import (
    factor_bytes,
    factor_seconds,
    iteration_seconds,
)
from bayes_fem.linalg.determinants import log_determinant
from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.krylov import MOST_ITERATIONS, Progress, gmres
from bayes_fem.linalg.matrix import Array, Matrix, global_norm
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.refinement import refine

type Tolerance = float | Callable[[Array], float]
"""An error in the L² norm, which may depend on the iterate."""

_LEAST_ITERATIONS_PER_LEVEL = 45
# The error of the preconditioner's result is at most so many times that result's norm.
_SWEEP_ERROR = 5


def prefers_factors(grid: Multigrid, fields: int, options: SolverOptions) -> bool:
    """Whether to factorise a system of so many fields, rather than iterate on it. Collective."""
    if options.method != "auto":
        return options.method == "direct"
    size = grid.mass.size, fields, grid.dimension
    fits = factor_bytes(*size) < options.budget(grid.comm).optional_factors
    return fits and factor_seconds(*size) < options.solves * iteration_seconds(*size)


class TwoLevelSystem(ABC):
    """Coupled elliptic equations, solved by factors or by GMRES. All methods are collective.

    Unknowns and right-hand sides have the shape (fields, ..., nodes), and `system @ unknowns` is
    the product. A subclass supplies the matrix, the multigrid sweep and the coarse solve.

    Args:
        grid: The hierarchy whose levels can be solved exactly.
        count: The number of fields.
        options: The tolerance for rounding errors, the method, the budget and PETSc's options.
        symmetry: That of the system, once its equations are multiplied by `mixing`.
        mixing: A matrix of shape (fields, fields); None stands for the identity.
        misfit_block: A matrix that acts on the first field and is added to the last equation.
    """

    root_volumes: Array
    options: SolverOptions
    _level: int | None
    """The level of the hierarchy that is solved exactly: 0 for the whole system, None for none."""

    def __init__(
        self,
        grid: Multigrid,
        count: int,
        options: SolverOptions,
        symmetry: Symmetry,
        mixing: Array | None,
        misfit_block: Matrix | None,
    ) -> None:
        self._grid, self._count, self.options = grid, count, options
        self._symmetry, self._mixing, self._misfit_block = symmetry, mixing, misfit_block
        # GMRES needs many steps to estimate this, so it is carried from one solve to the next.
        self._amplification = 1.0
        self._factor_error: float | None = None

    @abstractmethod
    def without_misfit(self, unknowns: Array) -> Array:
        """The product of the system, less its misfit block, with unknowns (fields, ..., nodes)."""

    @abstractmethod
    def _terms_without_misfit(self, coarse: bool) -> list[Term]:
        """The Kronecker products of that part; with `coarse`, those that a coarse solve needs."""

    @abstractmethod
    def _sweep(self, duals: Array) -> Array:
        """An approximate solution that is good on high modes. It may overwrite `duals`."""

    @abstractmethod
    def _coarse_factors(self, level: int) -> Factorisation:
        """The factors of the system's Galerkin projection on a level."""

    @abstractmethod
    def _coarse_solution(self, duals: Array, level: int) -> Array:
        """Restrict right-hand sides to a level, solve with its factors, and prolong the result."""

    @abstractmethod
    def _may_move_to(self, level: int) -> bool:
        """Whether the exact solve may be moved to a level."""

    @property
    def is_factorised(self) -> bool:
        """Whether the whole system is solved by factors, which may not have been made yet."""
        return self._level == 0

    @cached_property
    def factors(self) -> Factorisation:
        """The factors of the level that is solved exactly, made on first use."""
        return self._coarse_factors(self._level) if self._level else self._factorised(self.terms())

    @property
    def has_factors(self) -> bool:
        """Whether the factors of the whole system have been made."""
        return self.is_factorised and "factors" in vars(self)

    def resolve(self, resolution: float, effort: float) -> None:
        """Before any solve, move the exact solve toward a level that resolves an eigenvalue.

        Args:
            resolution: The eigenvalue, which is compared with `Multigrid.resolutions`.
            effort: The level's factors may cost as much as so many iterative solves.
        """

        def reaches(wanted: float) -> bool:
            return self._level is not None and self._grid.resolutions[self._level][0] >= wanted

        if self.is_factorised or reaches(resolution):
            return
        for level in reversed(range(1, self._level or len(self._grid.sizes))):
            cost = self._factor_cost(level)
            if cost <= effort and self._fits(level) and self._may_move_to(level):
                self._level = level
                if reaches(resolution):
                    break
        spent = (
            self._factor_cost(self._level) if self._level and reaches(resolution / 1.5) else effort
        )
        # Factors of the whole system also save the iterations, so they may cost somewhat more.
        if self._factor_cost(0) < spent + 2.5 and self._fits(0) and self.options.method == "auto":
            self._level = 0

    def log_determinant(self) -> float | None:
        """log |det| of the system, or None if rounding errors spoil it."""
        factors = self.factors if self.has_factors else None
        dimension, budget = self._grid.dimension, self.options.budget(self._grid.comm)
        terms = self.terms()
        return log_determinant(terms, dimension, budget, self._symmetry, self._mixing, factors)

    def terms(self, coarse: bool = False) -> list[Term]:
        """The Kronecker products that sum to the system; with `coarse`, less negligible ones."""
        place = np.eye(self._count, k=1 - self._count)
        misfit_block = [] if self._misfit_block is None else [(place, self._misfit_block)]
        return self._terms_without_misfit(coarse) + misfit_block

    def __matmul__(self, unknowns: Array) -> Array:
        duals = self.without_misfit(unknowns)
        if self._misfit_block is not None:
            duals[-1] += self._misfit_block @ unknowns[0]
        return duals

    def solve(self, duals: Array, atol: float = 0.0, rtol: float = 0.0) -> Array:
        """The solutions for right-hand sides of shape (fields, columns, nodes), in that shape.

        An iteration stops at an L² error of `atol`, plus `rtol` times their size. Factors solve to
        the tolerance of the options instead.
        """
        if self.is_factorised:
            return self.solve_by_factors(duals)
        columns = duals.shape[1]

        def allowed(iterate: Array) -> float:
            return atol / math.sqrt(columns) + rtol * self.norm(iterate)

        solution = np.empty(duals.shape)
        for column in range(columns):
            tolerance = allowed if rtol else atol / math.sqrt(columns)
            solution[:, column] = self.iterate(duals[:, column], tolerance)[0]
        return solution

    def solve_by_factors(self, duals: Array, watched: Sequence[int] | None = None) -> Array:
        """Solve with the factors of the whole system, and refine if they have lost accuracy.

        Args:
            duals: The right-hand sides, of shape (fields, columns, nodes).
            watched: The fields that must each be accurate; by default all are measured together.
                The first solve decides whether this and later ones are refined.

        Raises:
            ConvergenceError: If refinement stalls above the acceptable error.
        """
        groups = [slice(None)] if watched is None else watched

        def relative_size(step: Array, solution: Array) -> float:
            return max(self.norm(step[g]) / (self.norm(solution[g]) or 1e-300) for g in groups)

        solution, options = self.factors.solve(duals), self.options
        if self._factor_error is None and self.norm(solution):
            # One random mixture of the columns shows the error of them all.
            mixture = np.random.default_rng(0).uniform(1, 2, (1, duals.shape[1]))
            mixed = mixture @ solution
            step = self.factors.solve(mixture @ duals - self @ mixed)
            self._factor_error = relative_size(step, mixed)
        if self._factor_error is None or self._factor_error <= options.rounding:
            return solution
        error = refine(
            solution,
            lambda x: self.factors.solve(duals - self @ x),
            relative_size,
            options.rounding,
        )
        if not error <= options.acceptable:
            raise ConvergenceError(
                f"the equations are too ill-conditioned for double precision: a direct solve errs "
                f"by {error:.1g} of its result, and refinement does not mend that. Lessen the "
                "contrast of the coefficients or the number of cells, or use a larger rtol"
            )
        return solution

    def norm(self, unknowns: Array) -> float:
        """The L² norm of a whole block, approximated with the mass matrix's diagonal."""
        return global_norm(self._grid.comm, unknowns * self.root_volumes)

    def iterate(self, duals: Array, allowed_error: Tolerance) -> tuple[Array, int]:
        """Solve for one right-hand side of shape (fields, nodes), and count the iterations.

        Raises:
            ConvergenceError: If the error stays above `allowed_error` on the finest level that
                fits.
        """
        solution, iterations = np.zeros(duals.shape), 0

        def allowed(step: Array) -> float:
            assert callable(allowed_error)
            return allowed_error(solution + step if iterations else step)

        while True:
            finer = self._finer_level()
            # Iterate for as long as the next factorisation would take, and no longer.
            patience = np.inf if finer is None else 4 * self._count * self._factor_cost(finer)
            budget = int(np.clip(patience, _LEAST_ITERATIONS_PER_LEVEL, MOST_ITERATIONS))
            step, progress = self._krylov(
                duals - self @ solution if iterations else duals,
                allowed if callable(allowed_error) else allowed_error,
                budget,
                last_resort=finer is None,
            )
            solution += step
            iterations += progress.iterations
            self._amplification = progress.amplification
            stopped_by_user = self.options.petsc and progress.iterations != budget
            if finer is None or progress.converged or stopped_by_user:
                progress.require_convergence("the coupled elliptic solve")
                return solution, iterations
            self._level = finer
            if self.is_factorised:
                self._amplification = 1.0
            self.__dict__.pop("factors", None)

    def _krylov(
        self, duals: Array, allowed: Tolerance, budget: int, last_resort: bool
    ) -> tuple[Array, Progress]:
        weights, comm = self.root_volumes, self._grid.comm

        def preconditioned(scaled: Array) -> Array:
            image = self._precondition(self @ (scaled / weights))
            image *= weights
            return image

        rhs = weights * self._precondition(duals.copy())
        progress = Progress(amplification=self._amplification)
        margin = max(_SWEEP_ERROR, self._amplification)
        if not callable(allowed) and margin * global_norm(comm, rhs) <= allowed:
            progress.converged = True
            return rhs / weights, progress
        step, progress = gmres(
            preconditioned,
            rhs,
            (lambda scaled: allowed(scaled / weights)) if callable(allowed) else allowed,
            comm,
            self.options,
            restart=self._restart(last_resort),
            most_iterations=budget,
            progress=progress,
        )
        return np.divide(step, weights, out=step), progress

    def _restart(self, last_resort: bool) -> int:
        """As many Krylov vectors as fit in the memory set aside for them."""
        # Restarts do little harm, except with precise sensors when no finer level is left.
        room = self.options.budget(self._grid.comm).dense_vectors
        room *= 1.5 if last_resort and self._misfit_block is not None else 0.18
        return int(np.clip(room / (8 * self._count * self._grid.mass.size), 8, 200))

    def _precondition(self, duals: Array) -> Array:
        """The coarse solve, then the sweep. It overwrites `duals`, to keep the peak memory low."""
        if self._level is None:
            return self._sweep(duals)
        if self.is_factorised:
            return self.factors.solve(duals[:, None])[:, 0]
        coarse = self._coarse_solution(duals, self._level)
        duals -= self @ coarse
        coarse += self._sweep(duals)
        return coarse

    def _factorised(self, terms: list[Term]) -> Factorisation:
        return Factorisation(terms, self._grid.dimension, self._symmetry, self._mixing)

    def _factor_cost(self, level: int) -> float:
        """The time to factorise a level, as a multiple of that of an iterative solve."""
        grid, count = self._grid, self._count
        # Coarse stencils are about twice as wide as those of the finest level.
        seconds = (3 if level else 1) * factor_seconds(grid.sizes[level], count, grid.dimension)
        return seconds / iteration_seconds(grid.mass.size, count, grid.dimension)

    def _is_cheap(self, level: int) -> bool:
        """Whether the factors of a coarse level take little time and memory next to the rest."""
        grid = self._grid
        size = 3 * factor_bytes(grid.sizes[level], self._count, grid.dimension)
        share = 0.2 * min(max(self.options.solves, 1), 3)
        return self._factor_cost(level) <= share and size <= max(300 * grid.sizes[0], 2e8)

    def _finer_level(self) -> int | None:
        """The next level to solve exactly, if there is one whose factors fit in memory."""
        if self.is_factorised:
            return None
        grid, size = self._grid, self._grid.sizes[-1 if self._level is None else self._level]
        for level in reversed(range(len(grid.sizes))):
            if (level == 0 or grid.sizes[level] > 6 * size) and self._may_move_to(level):
                return level if self._fits(level) else None
        return None

    def _fits(self, level: int) -> bool:
        grid = self._grid
        needed = factor_bytes(grid.sizes[level], self._count, grid.dimension)
        return needed < self.options.budget(grid.comm).necessary_factors
