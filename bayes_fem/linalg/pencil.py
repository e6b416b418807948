"""The matrices K and M of the operator A0 = M⁻¹K, and everything that is a function of it."""

import contextlib
import math
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.coupled import CoupledSystem, Field
from bayes_fem.linalg.determinants import log_determinant
from bayes_fem.linalg.direct import Symmetry
from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.low_modes import LowModes
from bayes_fem.linalg.mass import MassPowers
from bayes_fem.linalg.matrix import Array, Map, Matrix, as_rows, gram
from bayes_fem.linalg.matrix_function import MatrixFunction
from bayes_fem.linalg.memory import MemoryBudget
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol, fit, sample_points, split_power
from bayes_fem.linalg.selected_inverse import SelectedInverses
from bayes_fem.linalg.shifts import ShiftedSolves

_COLUMNS_SMOOTHED = 4


class SparsePencil:
    """The operator A0 = M⁻¹K, perhaps plus a reaction, and functions of it. All is collective.

    Args:
        grid: The multigrid hierarchy of K and M.
        mass: The powers of M.
        reaction: A positive semidefinite matrix that is added to K.
        floor: A lower bound of the eigenvalues, if one is known beforehand.

    Attributes:
        size: The number of nodes on all ranks together.
        eigenvalues: None, as the nodal basis is not that of the eigenfunctions.
    """

    eigenvalues = None

    def __init__(
        self, grid: Multigrid, mass: MassPowers, reaction: Matrix | None = None, floor: float = 0.0
    ) -> None:
        self._floor = floor
        self.grid, self.comm, self.size = grid, grid.comm, grid.mass.size
        self.root_volumes = grid.root_volumes
        self._mass, self._reaction = mass, reaction
        self._determinants: WeakKeyDictionary[Matrix, dict[float, float | None]]
        self._determinants = WeakKeyDictionary()
        self._low_modes: dict[int, LowModes] = {}

    def with_reaction(self, reaction: Matrix) -> "SparsePencil":
        """The pencil (K + reaction, M), which shares the multigrid hierarchy."""
        return SparsePencil(self.grid, self._mass, reaction)

    def apply_mass(self, vectors: Array) -> Array:
        """M times a block of vectors: their dual vectors."""
        return self.grid.mass @ vectors

    def solve_mass(self, duals: Array, rtol: float = 1e-14) -> Array:
        """M⁻¹ times a block of dual vectors, to the relative error rtol."""
        return self._mass.solve(duals, rtol)

    def smoothed_norm(self, duals: Array, cutoff: float) -> float:
        """About the L² norm of the modes with eigenvalues below `cutoff`, in a block of duals."""
        return math.sqrt(self.smoothed_gram(as_rows(duals)[None], cutoff)[0, 0])

    def smoothed_gram(self, duals: Array, cutoff: float) -> Array:
        """About the L² inner products of some inputs, in their modes below an eigenvalue.

        `duals` has the shape (inputs, columns, nodes). The result is summed over the columns, and
        has the shape (inputs, inputs).
        """
        if (columns := duals.shape[1]) > _COLUMNS_SMOOTHED:
            # A few random sums of the columns have the same inner products, on average.
            mixing = np.random.default_rng(0).standard_normal((_COLUMNS_SMOOTHED, columns))
            duals = mixing @ duals / math.sqrt(_COLUMNS_SMOOTHED)
        cycle = self.grid.cycle(cutoff, self._reaction)
        smoothed = np.array([[cycle(dual) for dual in block] for block in duals])
        return cutoff**2 * gram(self.comm, smoothed * self.root_volumes)

    @cached_property
    def lowest(self) -> float:
        """A lower bound of the eigenvalues, within a factor of about three."""
        if self._floor:
            # The least eigenvalue lies between the floor and the energy of a constant.
            ones = np.ones(len(self.root_volumes))
            energy, volume = (
                self.comm.allreduce((each @ ones).sum())
                for each in (self.grid.stiffness, self.grid.mass)
            )
            if energy <= 3 * self._floor * volume:
                return 0.99 * self._floor
        # With A0 w = 1, no eigenvalue is below 1 / max w. Half of it leaves room for a loose
        # solve and for elements without a discrete maximum principle.
        return 0.5 / self.comm.allreduce(self._torsion.max(initial=0), op=MPI.MAX)

    @cached_property
    def _torsion(self) -> Array:
        """The w with A0 w = 1, to a tenth."""
        fields = [Field(0, self._reaction)]
        system = CoupledSystem(
            self.grid, np.zeros((1, 1)), fields, SolverOptions(), factorise=False
        )
        ones = np.ones((1, 1, len(self.root_volumes)))
        return system.solve(self.apply_mass(ones), rtol=0.1)[0, 0]

    @cached_property
    def highest(self) -> float:
        """An upper bound of the eigenvalues, from Gershgorin's circles."""
        parts = [self.grid.stiffness] + ([] if self._reaction is None else [self._reaction])
        sums = sum(abs(part.rows()).sum(axis=1) for part in parts) / self.grid.mass.diagonal
        largest = self.comm.allreduce(sums.max(initial=0), op=MPI.MAX)
        return max(largest / self._mass.bounds[0], 4 * self.lowest)

    def low_modes(self, level: int) -> LowModes:
        """The modes of A0 on a level of its hierarchy. They are kept, and ignore the reaction."""
        if level not in self._low_modes:
            self._low_modes[level] = LowModes(self.grid, level, self._torsion)
        return self._low_modes[level]

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        of_duals: bool = False,
    ) -> Map:
        """symbol(A0) as a map on blocks, with the relative error `options.rtol` in every mode.

        The symbol must be positive, and behave like (μ + shift)^order. The map takes vectors, or
        with `of_duals` dual vectors, and gives vectors.
        """
        # A whole power needs no spectrum, which a singular A0 would not have.
        whole, fractions = split_power(
            symbol, order, shift, lambda: (self.lowest, self.highest), options.rtol
        )
        solves = self._shifted_solves(options)
        rtol = max(options.rtol * options.inner_share, 1e-13)

        def apply(given: Array) -> Array:
            block, steps = as_rows(given), whole
            # A shifted solve takes dual vectors, so doing one first saves a mass solve.
            if of_duals and steps < 0:
                block, steps = solves.solve(shift, block, rtol=rtol).real, steps + 1
            elif of_duals:
                block = self.solve_mass(block)
            for _ in range(steps):
                parts = self.parts(shift, self._reaction)
                terms = [weight * each.times(block, options.rounding) for weight, each in parts]
                block = self.solve_mass(np.sum(terms, axis=0))
            duals = self.apply_mass(block) if len(fractions.shifts) else block
            block = fractions.constant * block
            for pole, (residue,) in zip(fractions.shifts, fractions.residues, strict=True):
                block += (residue * solves.solve(pole, duals, rtol=rtol)).real
            for _ in range(-steps):
                block = solves.solve(shift, self.apply_mass(block), rtol=rtol).real
            return block.reshape(given.shape)

        return apply

    def matrix_function(
        self, symbol: Symbol, crossover: float, options: SolverOptions
    ) -> MatrixFunction:
        """A `MatrixFunction` of A0, to be applied to about `options.solves` columns in all."""

        def make_solves(rounding: float) -> ShiftedSolves:
            return self._shifted_solves(options.with_rtol(min(100 * rounding, options.acceptable)))

        return MatrixFunction(self, symbol, crossover, make_solves)

    def kernel(self, symbol: Symbol, options: SolverOptions) -> Kernel | None:
        """The entries of symbol(A0) M⁻¹ between neighbouring nodes, for a positive symbol.

        The result is None if the factors exceed the memory budget, or no rational function fits.
        """
        rtol, budget, grid = options.rtol, options.budget(self.comm), self.grid
        # Complex factors take twice the room of real ones, and room grows as the fields squared.
        if not SelectedInverses.fits(self.size, math.sqrt(2), grid.dimension, budget):
            return None
        mu = sample_points(self.lowest, self.highest)
        values = symbol(mu)
        # Rounding may keep the fit from the smallest absolute error, so larger ones are tried next.
        for floor in np.array([1e-14, 1e-12, 1e-10]) * values.max():
            with contextlib.suppress(ConvergenceError):
                fractions = fit(mu, values[None], (rtol * values + floor)[None])
                break
        else:
            return None
        # What the fit misses is at most a share of the function, plus a multiple of the identity.
        rest = (np.abs(fractions(mu)[0] - values) - rtol * values).max(initial=0)
        inverses = SelectedInverses([grid.mass, grid.stiffness], 1, grid.dimension, budget)

        def part(residue: complex, *weights: complex) -> Kernel:
            """The real part of residue / (weights · (M, K))."""
            smalls = np.reshape(weights, (2, 1, 1)) * (abs(residue) / residue)
            (inverse,), error = inverses(smalls if smalls.imag.any() else smalls.real, [0])
            return Kernel.with_relative_error(inverse, error).scaled(abs(residue), abs(residue))

        total = part(1.0, 1, 0)
        total = Kernel.with_relative_error(total.values, rest).scaled(fractions.constant[0], 1.0)
        for shift, residue in zip(fractions.shifts, fractions.residues[:, 0], strict=True):
            total.add(part(residue, shift, 1))
        total.errors.petsc.axpy(rtol, abs(total.values).petsc)
        return total

    def parts(self, shift: float, reaction: Matrix | None) -> list[tuple[float, Matrix]]:
        """The weighted matrices whose sum is K + shift M + reaction."""
        parts = [(1.0, self.grid.stiffness), (shift, self.grid.mass)]
        return parts + ([] if reaction is None else [(1.0, reaction)])

    def log_determinant(
        self, shift: float, reaction: Matrix | None, budget: MemoryBudget
    ) -> float | None:
        """log det(K + shift M + reaction), or None if rounding errors spoil it.

        The result is kept, as a search over τ and the noise level needs it at every step.
        """
        known = self._determinants.setdefault(reaction or self.grid.mass, {})
        if shift not in known:
            terms = [(weight * np.eye(1), matrix) for weight, matrix in self.parts(shift, reaction)]
            known[shift] = log_determinant(terms, self.grid.dimension, budget, Symmetry.DEFINITE)
        return known[shift]

    def _shifted_solves(self, options: SolverOptions) -> ShiftedSolves:
        return ShiftedSolves(self.grid, self._reaction, options.inner())
