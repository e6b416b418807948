"""Elliptic equations coupled through their mass terms, solved all at once.

The system is I⊗K + C⊗M for a small matrix C, with a reaction matrix in each equation and one more
matrix in the corner. One field is a shifted solve, two are a complex shift, and a chain of m
fields is an operator of order 2m without any inverse in it.

The preconditioner changes the last row of C so that its eigenvalues become given positive shifts.
In a Krylov basis that C is bidiagonal, so the changed system is solved by one multigrid cycle a
field. An exact solve on a coarse level comes first, and takes care of the long waves, which feel
jumps in the reactions and gaps between sensors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.factor_costs import FACTOR_BYTES_PER_RANK, factor_bytes, factor_seconds
from bayes_fem.linalg.krylov import MOST_ITERATIONS, Progress, conjugate_gradients, gmres
from bayes_fem.linalg.matrix import Array, Matrix, global_norm
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions

_LEAST_ITERATIONS_PER_LEVEL = 45
# The preconditioner alone errs by at most so many times its result.
_SWEEP_ERROR = 5


@dataclass(frozen=True)
class Field:
    """One unknown and its equation."""

    shift: float
    reaction: Matrix | None = None
    reaction_is_small: bool = False
    """If so, the multigrid cycle leaves it out."""
    reaction_is_negligible: bool = False
    """If so, the coarse solve does too."""

    @property
    def inverted(self) -> tuple[float, Matrix | None]:
        """The preconditioner inverts K + reaction + shift M for this field."""
        return self.shift, None if self.reaction_is_small else self.reaction


def prefers_factors(
    grid: Multigrid, fields: int, solves: float, options: SolverOptions, copies: int = 1
) -> bool:
    """Whether to factorise, when `copies` such systems are each solved `solves` times."""
    if options.method != "auto":
        return options.method == "direct"
    size = grid.mass.size, fields, grid.dimension
    return copies * factor_bytes(*size) < FACTOR_BYTES_PER_RANK * grid.comm.size and factor_seconds(
        *size
    ) < solves * _iteration_seconds(grid, fields)


def _iteration_seconds(grid: Multigrid, fields: int) -> float:
    """A rough cost of one iterative solve, in the units of `factor_seconds`."""
    iterations = 6 * fields
    return iterations * fields * (4e-4 + 6e-8 * grid.mass.size)


class CoupledSystem:
    """See the module. `corner` is added to the last equation, and acts on the first field."""

    def __init__(
        self,
        grid: Multigrid,
        coupling: Array,
        fields: Sequence[Field],
        options: SolverOptions,
        *,
        factorise: bool,
        mixing: Array | None = None,
        corner: Matrix | None = None,
        finest_shift: float = 0.0,
    ) -> None:
        """Several equations need a `mixing`, which times them makes the system symmetric.

        `finest_shift` is the σ of the shortest waves that the coarse solve should resolve.
        """
        self._mixing = mixing
        self._grid, self._coupling, self._fields = grid, coupling, fields
        self._options, self._corner, self.root_volumes = options, corner, grid.root_volumes
        self._basis, self._gains = _bidiagonalise(coupling, [field.shift for field in fields])
        self._inverse_basis = np.linalg.inv(self._basis)
        self._level = 0 if factorise else self._first_coarse_level(finest_shift)

    @property
    def is_factorised(self) -> bool:
        return self._level == 0

    def terms(self, coarse: bool = False) -> list[Term]:
        count = len(self._fields)
        terms = [(np.eye(count), self._grid.stiffness), (self._coupling, self._grid.mass)]
        for reaction in dict.fromkeys(
            field.reaction
            for field in self._fields
            if not (coarse and field.reaction_is_negligible)
        ):
            if reaction is not None:
                where = [float(field.reaction is reaction) for field in self._fields]
                terms.append((np.diag(where), reaction))
        if self._corner is not None:
            terms.append((np.eye(count, k=1 - count), self._corner))
        return terms

    def __matmul__(self, unknowns: Array) -> Array:
        """Apply the system to an array of shape (fields, ..., nodes)."""
        loads = self.without_corner(unknowns)
        if self._corner is not None:
            loads[-1] += self._corner @ unknowns[0]
        return loads

    def without_corner(self, unknowns: Array) -> Array:
        first = self._fields[0]
        if (
            self._coupling.shape == (1, 1)
            and (self._coupling[0, 0], first.reaction) == first.inverted
        ):
            return self._grid.cycle(*first.inverted).matrices[0] @ unknowns
        loads = self._grid.mass @ np.tensordot(self._coupling, unknowns, 1)
        loads += self._grid.stiffness @ unknowns
        for field, unknown, load in zip(self._fields, unknowns, loads, strict=True):
            if field.reaction is not None:
                load += field.reaction @ unknown
        return loads

    def solve(self, loads: Array, atol: float = 0.0, rtol: float = 0.0) -> Array:
        """Solve for loads of shape (fields, columns, nodes), to a tolerance in the L² norm."""
        if self.is_factorised:
            return self.factors.solve(loads)
        columns = loads.shape[1]

        def allowed(iterate: Array) -> float:
            return atol / math.sqrt(columns) + rtol * self.norm(iterate)

        solution = np.empty(loads.shape)
        for column in range(columns):
            tolerance = allowed if rtol else atol / math.sqrt(columns)
            solution[:, column] = self.iterate(loads[:, column], tolerance)[0]
        return solution

    def norm(self, unknowns: Array) -> float:
        """The L² norm, to within the conditioning of the mass matrix."""
        return global_norm(self._grid.comm, unknowns * self.root_volumes)

    def iterate(
        self, loads: Array, allowed_error: float | Callable[[Array], float]
    ) -> tuple[Array, int]:
        """Solve for loads of shape (fields, nodes), and count the iterations.

        Slow convergence moves the exact solve to a finer level, at the last to the finest.
        """
        solution, iterations = np.zeros(loads.shape), 0

        def allowed(step: Array) -> float:
            assert callable(allowed_error)
            return allowed_error(solution + step if iterations else step)

        while True:
            finer = self._finer_level()
            # Iterate for as long as the next factorisation would take, and no longer.
            patience = np.inf if finer is None else 4 * len(self._fields) * self._factor_cost(finer)
            budget = int(np.clip(patience, _LEAST_ITERATIONS_PER_LEVEL, MOST_ITERATIONS))
            step, progress = self._krylov(
                loads - self @ solution if iterations else loads,
                allowed if callable(allowed_error) else allowed_error,
                budget,
                last_resort=finer is None,
            )
            solution += step
            iterations += progress.iterations
            stopped_by_user = self._options.petsc and progress.iterations != budget
            if finer is None or progress.converged or stopped_by_user:
                progress.require_convergence("the coupled elliptic solve")
                return solution, iterations
            self._level = finer
            self.__dict__.pop("factors", None)

    def _krylov(
        self,
        loads: Array,
        allowed: float | Callable[[Array], float],
        budget: int,
        last_resort: bool,
    ) -> tuple[Array, Progress]:
        weights, comm = self.root_volumes, self._grid.comm
        is_plain = len(self._fields) == 1 and self._level is None and self._corner is None
        if is_plain and not self._options.petsc:
            cycle = self._grid.cycle(*self._fields[0].inverted)
            return conjugate_gradients(
                self.without_corner, cycle, loads, allowed, weights, comm, budget
            )

        def preconditioned(scaled: Array) -> Array:
            image = self._precondition(self @ (scaled / weights))
            image *= weights
            return image

        rhs = weights * self._precondition(loads.copy())
        if not callable(allowed) and _SWEEP_ERROR * global_norm(comm, rhs) <= allowed:
            return rhs / weights, Progress(converged=True)
        step, progress = gmres(
            preconditioned,
            rhs,
            (lambda scaled: allowed(scaled / weights)) if callable(allowed) else allowed,
            comm,
            self._options,
            restart=self._restart(last_resort),
            most_iterations=budget,
        )
        return np.divide(step, weights, out=step), progress

    def _restart(self, last_resort: bool) -> int:
        """As many Krylov vectors as fit in the memory set aside for them."""
        bytes_per_rank = 1.5e9 if last_resort and self._corner is not None else 1.8e8
        vector_bytes = 8 * len(self._fields) * self._grid.mass.size / self._grid.comm.size
        return int(np.clip(bytes_per_rank / vector_bytes, 5, 200))

    def _precondition(self, loads: Array) -> Array:
        """It uses up `loads`: at this size every spare copy shows in the peak of memory."""
        if self._level is None:
            return self._sweep(loads)
        coarse_loads = self._grid.restrict(loads, self._level)
        coarse = self._grid.prolong(self.factors.solve(coarse_loads[:, None])[:, 0], self._level)
        if not self.is_factorised:
            loads -= self @ coarse
            coarse += self._sweep(loads)
        return coarse

    def _sweep(self, loads: Array) -> Array:
        parts = self._basis @ loads
        for index, field in reversed(list(enumerate(self._fields))):
            if index < len(self._gains):
                parts[index] += self._gains[index] * (self._grid.mass @ parts[index + 1])
            slot = [each.inverted for each in self._fields].index(field.inverted)
            parts[index] = self._grid.cycle(*field.inverted, slot)(parts[index])
        return np.matmul(self._inverse_basis, parts, out=loads)

    @cached_property
    def factors(self) -> Factorisation:
        """Of the level that is solved exactly."""
        level = self._level or 0
        terms = [
            (small, self._grid.projected(each, level)) for small, each in self.terms(level > 0)
        ]
        symmetry = Symmetry.DEFINITE if len(self._fields) == 1 else Symmetry.INDEFINITE
        return Factorisation(terms, self._grid.dimension, symmetry, self._mixing)

    def _factor_cost(self, level: int) -> float:
        """As a share of the cost of an iterative solve."""
        grid, count = self._grid, len(self._fields)
        # Coarse stencils are about twice as wide as those of the finest level.
        seconds = (3 if level else 1) * factor_seconds(grid.sizes[level], count, grid.dimension)
        return seconds / _iteration_seconds(grid, count)

    def _first_coarse_level(self, shift: float) -> int | None:
        """The coarsest level that resolves the shift well, or a cheap one that still sees it."""
        if not shift:
            return None
        grid, chosen = self._grid, None
        for level in reversed(range(1, len(grid.sizes))):
            size = 3 * factor_bytes(grid.sizes[level], len(self._fields), grid.dimension)
            if self._factor_cost(level) > 0.2 or size > max(300 * grid.sizes[0], 2e8):
                break
            # Without sensors, a level that barely helps costs more than the steps it saves.
            margin = 1 if self._corner is not None else 1.4 if grid.dimension < 3 else 3
            chosen = level if self._helps(level, margin) else None
            if grid.resolutions[level][0] >= 10 * shift:
                break
        return chosen

    def _helps(self, level: int, margin: float = 1.0) -> bool:
        """A level too coarse for the preconditioner's own shift would do harm."""
        return self._grid.resolutions[level][0] >= margin * min(each.shift for each in self._fields)

    def _finer_level(self) -> int | None:
        """The next level to solve exactly, if there is one whose factors fit in memory."""
        if self.is_factorised:
            return None
        grid, size = self._grid, self._grid.sizes[-1 if self._level is None else self._level]
        for level in reversed(range(int(self._options.method == "iterative"), len(grid.sizes))):
            if level == 0 or (grid.sizes[level] > 6 * size and self._helps(level)):
                needed = factor_bytes(grid.sizes[level], len(self._fields), grid.dimension)
                return level if needed < 3 * FACTOR_BYTES_PER_RANK * grid.comm.size else None
        return None


def _bidiagonalise(coupling: Array, shifts: Sequence[float]) -> tuple[Array, list[float]]:
    """Rows b_k and gains g_k with b_k C = shift_k b_k − g_k b_(k+1), for all k but the last."""
    rows, gains = [np.eye(len(shifts))[0]], []
    for shift in shifts[:-1]:
        following = shift * rows[-1] - rows[-1] @ coupling
        gains.append(float(np.linalg.norm(following)))
        rows.append(following / gains[-1])
    return np.array(rows), gains
