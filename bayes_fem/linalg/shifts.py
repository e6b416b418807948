"""Solves with K + shift M for real and complex shifts, in real arithmetic."""

import math
from contextlib import suppress
from functools import cached_property
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.column_matrix import COLUMNS
from bayes_fem.linalg.column_solves import ColumnLevels, ColumnSolves
from bayes_fem.linalg.costs import factor_bytes, factor_seconds, iteration_seconds
from bayes_fem.linalg.coupled import CoupledSystem, Field
from bayes_fem.linalg.direct import Factorisation
from bayes_fem.linalg.matrix import Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.two_level import prefers_factors

# On a smaller mesh, loading the compiled loops would cost more than they save.
_FEWEST_NODES = 20_000
# Setting up `ColumnSolves` takes as long as so many of its cycles.
_SETTING_UP = 10
# A solve for many right-hand sides passes through so many bytes of factors a second, for each.
_BYTES_A_SECOND = 4e10

_in_use: WeakKeyDictionary[Multigrid, WeakValueDictionary[object, Factorisation]] = (
    WeakKeyDictionary()
)


class ShiftedSolves:
    """Solves with K + reaction + shift M, for any number of shifts. All is collective.

    Each shift is expected to get about `options.solves` right-hand sides. It is factorised if that
    is quicker than multigrid, and the factors are kept as far as the memory budget allows. On a
    large mesh, multigrid takes the right-hand sides of a real shift 16 at a time.
    """

    def __init__(self, grid: Multigrid, reaction: Matrix | None, options: SolverOptions) -> None:
        self._grid, self._reaction, self._options = grid, reaction, options
        self._systems: dict[complex, CoupledSystem] = {}
        self._columns: dict[float, ColumnSolves] = {}
        self._failed: set[complex] = set()
        self._in_use = _in_use.setdefault(grid, WeakValueDictionary())
        self._room = options.budget(grid.comm).optional_factors

    @property
    def keeps_factors(self) -> bool:
        """Whether the system of any shift so far is solved by factors that are kept."""
        return any(system.is_factorised for system in self._systems.values())

    def solve(
        self, shift: complex, duals: NDArray, atol: float = 0.0, rtol: float = 0.0
    ) -> NDArray:
        """The solutions for dual vectors of shape (columns, nodes), complex only if the shift is.

        Their error in the L² norm is about `atol`, plus `rtol` times their size.
        """
        if self._suits_columns(shift, len(duals), rtol):
            with suppress(ConvergenceError):
                return self._by_columns(shift.real, duals, atol / math.sqrt(len(duals)), rtol)
            self._failed.add(shift)
        grid, options, fields = self._grid, self._options, 2 if shift.imag else 1
        # Iterations grow with the digits asked for. A complex shift takes half as many as the cost
        # model expects of two fields.
        effort = (max(-math.log10(rtol) / 5, 1) if rtol else 1) / fields
        if shift not in self._systems and (shared := self._shared(shift)) is not None:
            self._systems[shift] = self._system(shift, factorise=True)
            self._systems[shift].factors = shared
        elif shift not in self._systems:
            # The factors of a real shift are one triangle.
            needed = factor_bytes(grid.mass.size, fields, grid.dimension) / (1 if shift.imag else 2)
            fits = needed < self._room or options.method == "direct"
            factorise = fits and prefers_factors(
                grid, fields, options.for_solves(effort * options.solves)
            )
            self._room -= factorise * needed
            self._systems[shift] = self._system(shift, factorise)
            if factorise:
                self._in_use[self._reaction, shift] = self._systems[shift].factors
        system = self._systems[shift]
        if not system.is_factorised and prefers_factors(
            grid, fields, options.for_solves(effort * len(duals))
        ):
            # There is no room to keep factors, but this block alone is worth making them for.
            system = self._system(shift, factorise=True)
        if not shift.imag:
            return system.solve(duals[None], atol, rtol)[0]
        real, imaginary = system.solve(np.array([duals.real, duals.imag]), atol, rtol)
        return real + 1j * imaginary

    def _suits_columns(self, shift: complex, count: int, rtol: float) -> bool:
        """Whether `ColumnSolves` can take so many dual vectors, and is the quickest way."""
        grid, options, nodes = self._grid, self._options, self._grid.mass.size
        if shift.imag or shift.real < 0 or shift in self._failed or options.method == "direct":
            return False
        if (
            nodes < _FEWEST_NODES
            or 3 * count < COLUMNS
            or grid.stiffness.rounding > options.rounding
        ):
            return False
        if shift in self._systems and self._systems[shift].has_factors:
            return False
        solves, digits = max(options.solves, count), -math.log10(rtol or options.rtol)
        # A cycle on a block gains about a digit, in a fifth of the time of a plain iterative solve.
        cycles = _SETTING_UP + solves / min(count, COLUMNS) * digits
        seconds = cycles * iteration_seconds(nodes, 1, grid.dimension) / 5
        room = factor_bytes(nodes, 1, grid.dimension)
        by_factors = factor_seconds(nodes, 1, grid.dimension) + solves * room / _BYTES_A_SECOND
        is_unfactored = room / 2 > self._room or options.method == "iterative"
        # In 1D and 2D a solve by Cholesky factors costs about as much as two cycles.
        is_quicker = grid.dimension == 3 and seconds < by_factors
        return (is_unfactored or is_quicker) and self._shared(shift) is None

    def _by_columns(self, shift: float, duals: NDArray, atol: float, rtol: float) -> NDArray:
        solves = self._columns.get(shift) or ColumnSolves(self._levels, shift, 1.0, self._reaction)
        if shift not in self._columns and solves.bytes < self._room:
            self._columns[shift], self._room = solves, self._room - solves.bytes
        return solves.solve(duals, atol, rtol)

    @cached_property
    def _levels(self) -> ColumnLevels:
        return ColumnLevels(self._grid, np.float64)

    def _shared(self, shift: complex) -> Factorisation | None:
        """The factors for a shift that other solves on this hierarchy are still holding."""
        factors = self._in_use.get((self._reaction, shift))
        is_there = factors is not None and self._options.method != "iterative"
        return factors if self._grid.comm.allreduce(is_there, op=MPI.LAND) else None

    def _system(self, shift: complex, factorise: bool) -> CoupledSystem:
        coupling = np.array([[shift.real, -shift.imag], [shift.imag, shift.real]])
        count = 2 if shift.imag else 1
        return CoupledSystem(
            self._grid,
            coupling[:count, :count],
            [Field(abs(shift), self._reaction)] * count,
            # Without a coarse solve an indefinite system takes as long as several with one.
            self._options.for_solves(max(self._options.solves, 2)),
            factorise=factorise,
            mixing=np.diag([1.0, -1.0][:count]),
            # With a negative real part the low modes are indefinite, and need a coarse solve.
            finest_shift=abs(shift) if shift.real < 0 else 0,
        )
