"""The matrices K and M of the operator A0 = M⁻¹K, and everything that is a function of it."""

import math
from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.coupled import CoupledSystem, Field, prefers_factors
from bayes_fem.linalg.direct import log_determinant
from bayes_fem.linalg.mass import MassPowers
from bayes_fem.linalg.matrix import Array, Matrix, as_rows, global_norm
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import PartialFractions, fit, sample_points, split_power
from bayes_fem.linalg.selected_inverse import SelectedInverses
from bayes_fem.linalg.shifts import ShiftedSolves

type Symbol = Callable[[Array], Array]


class SparsePencil:
    """A0, or A0 plus a reaction, on vectors of nodal values.

    A *load* is M times a vector: the integrals of a function against the basis.
    """

    def __init__(self, grid: Multigrid, mass: MassPowers, reaction: Matrix | None = None) -> None:
        self.grid, self.comm, self.size = grid, grid.comm, grid.mass.size
        self.root_volumes = grid.root_volumes
        self._mass, self._reaction = mass, reaction
        self._determinants: WeakKeyDictionary[Matrix, dict[float, float]] = WeakKeyDictionary()

    def with_reaction(self, reaction: Matrix) -> "SparsePencil":
        return SparsePencil(self.grid, self._mass, reaction)

    def load(self, vectors: Array) -> Array:
        return self.grid.mass @ vectors

    def unload(self, loads: Array) -> Array:
        return self._mass.solve(loads)

    def whiten(self, normals: Array, rtol: float = 1e-13) -> Array:
        return self._mass.whiten(normals, rtol)

    def coordinates(self, loads: Array) -> Array:
        return self._mass.coordinates(loads)

    def smoothed_norm(self, loads: Array, knee: float) -> float:
        """About the L² norm of the part of the functions with eigenvalues below `knee`."""
        cycle = self.grid.cycle(knee, self._reaction)
        rows = as_rows(loads)
        # A few columns stand for a large block, whose columns are alike.
        some = rows[:: max(1, len(rows) // 4)]
        smoothed = np.array([cycle(load) for load in some])
        norm = global_norm(self.comm, smoothed * self.root_volumes)
        return knee * norm * math.sqrt(len(rows) / len(some))

    @cached_property
    def lowest(self) -> float:
        """A lower bound of the eigenvalues, within a factor of about three."""
        # With A0 w = 1, no eigenvalue is below 1 / max w. Half of it leaves room for a loose
        # solve and for elements without a discrete maximum principle.
        system = CoupledSystem(
            self.grid,
            np.zeros((1, 1)),
            [Field(0, self._reaction)],
            SolverOptions(),
            factorise=False,
        )
        torsion = system.solve(self.load(np.ones((1, 1, len(self.root_volumes)))), rtol=0.1)
        return 0.5 / self.comm.allreduce(torsion.max(initial=0), op=MPI.MAX)

    @cached_property
    def highest(self) -> float:
        """An upper bound of the eigenvalues, from Gershgorin's circles."""
        parts = [self.grid.stiffness] + ([] if self._reaction is None else [self._reaction])
        sums = sum(abs(part.rows()).sum(axis=1) for part in parts) / self.grid.mass.diagonal
        largest = self.comm.allreduce(sums.max(initial=0), op=MPI.MAX)
        return max(largest / self._mass.bounds[0], 4 * self.lowest)

    def scalar_function(
        self, symbol: Symbol, order: float, shift: float, options: SolverOptions, solves: float
    ) -> Callable[[Array], Array]:
        """Apply a positive function that behaves like (μ + shift)^order, mode by mode to rtol."""
        if order == 0 and np.ptp(ends := symbol(np.array([1.0, 2.0]))) == 0:
            # A multiple of the identity needs no spectrum, which a singular A0 would not have.
            return lambda vectors: ends[0] * vectors
        whole, fractions = split_power(
            symbol, order, shift, (self.lowest, self.highest), options.rtol
        )
        bank = self._bank(options, solves, len(fractions.shifts) + 1)
        # A rough function is far larger than its long waves, which decide a smoothed result.
        rtol = max(options.rtol * 1e-3, 1e-13)

        def apply(vectors: Array) -> Array:
            block = as_rows(vectors)
            for _ in range(whole):
                loads = self.grid.stiffness @ block + shift * self.load(block)
                block = self.unload(
                    loads if self._reaction is None else loads + self._reaction @ block
                )
            loads = self.load(block)
            block = fractions.constant * block
            for pole, (residue,) in zip(fractions.shifts, fractions.residues, strict=True):
                block += (residue * bank.solve(pole, loads, rtol=rtol)).real
            for _ in range(-whole):
                block = bank.solve(shift, self.load(block), rtol=rtol).real
            return block.reshape(vectors.shape)

        return apply

    def matrix_function(
        self, symbol: Symbol, knee: float, options: SolverOptions, solves: float
    ) -> "MatrixFunction":
        """See `MatrixFunction`. It is expected to be applied to `solves` columns in all."""
        return MatrixFunction(self, symbol, knee, lambda poles: self._bank(options, solves, poles))

    def diagonal(self, symbol: Symbol, knee: float, rtol: float) -> Array | None:
        """The diagonal of the kernel of a positive function of A0; None if memory is too small."""
        # A complex number takes the room of √2 fields.
        if not SelectedInverses.fits(self.size, math.sqrt(2), self.grid.dimension):
            return None
        mu = sample_points(self.lowest, self.highest)
        values = symbol(mu)
        # Next to a wall the short waves count most, so the error must fall fast beyond the knee.
        envelope = np.maximum(values, values.max() * (knee / (knee + mu)) ** 2)
        fractions = fit(mu, values[None], np.maximum(rtol * envelope, 1e-14 * values.max())[None])
        inverses = SelectedInverses([self.grid.mass, self.grid.stiffness], 1, self.grid.dimension)

        owned = slice(*self.grid.mass.petsc.getOwnershipRange())

        def part(*weights: complex) -> Array:
            return inverses(np.reshape(weights, (2, 1, 1)), [0])[0].diagonal()[owned]

        total = fractions.constant * part(1.0, 0.0)
        for shift, (residue,) in zip(fractions.shifts, fractions.residues, strict=True):
            total += (residue * part(shift if shift.imag else shift.real, 1.0)).real
        return total

    def parts(self, shift: float, reaction: Matrix | None) -> list[tuple[float, Matrix]]:
        """The weighted matrices whose sum is K + shift M + reaction."""
        parts = [(1.0, self.grid.stiffness), (shift, self.grid.mass)]
        return parts + ([] if reaction is None else [(1.0, reaction)])

    def log_determinant(self, shift: float, reaction: Matrix | None) -> float:
        """Of that sum. It is kept, as a search over τ and the noise level needs it every time."""
        known = self._determinants.setdefault(reaction or self.grid.mass, {})
        if shift not in known:
            terms = [(weight * np.eye(1), matrix) for weight, matrix in self.parts(shift, reaction)]
            known[shift] = log_determinant(terms, definite=True)
        return known[shift]

    def _bank(self, options: SolverOptions, solves: float, poles: int) -> ShiftedSolves:
        factorise = prefers_factors(self.grid, 1, solves, options, copies=2 * poles)
        return ShiftedSolves(self.grid, self._reaction, options.inner(), factorise)


class MatrixFunction:
    """A matrix of functions of A0, from loads (inputs, columns, nodes) to vectors (outputs, ...).

    `symbol` maps eigenvalues to values of shape (outputs, inputs, eigenvalues). The functions
    change their behaviour near the eigenvalue `knee`, and mostly decay beyond it.
    """

    def __init__(
        self,
        pencil: SparsePencil,
        symbol: Symbol,
        knee: float,
        make_bank: Callable[[int], ShiftedSolves],
    ) -> None:
        self._pencil, self._knee, self._make_bank = pencil, knee, make_bank
        self._mu = sample_points(pencil.lowest, pencil.highest)
        self._values = symbol(self._mu)
        # Short waves may be far larger in the input than `smoothed_norm` says, so the error must
        # fall beyond the knee, unless the function itself does not.
        sizes = np.abs(self._values)
        below_knee = sizes[..., self._mu <= max(knee, self._mu[0])].max(axis=-1, keepdims=True)
        self._envelope = np.maximum(knee / (knee + self._mu), sizes / (below_knee + 1e-300))
        self._fits: dict[int, tuple[PartialFractions, ShiftedSolves]] = {}

    def __call__(self, loads: Array, atol: float) -> Array:
        """Apply it with an error of about `atol` in the L² norm of the whole result."""
        outputs, inputs, _ = self._values.shape
        result = np.zeros((outputs, *loads.shape[1:]))
        size = math.hypot(*(self._pencil.smoothed_norm(load, self._knee) for load in loads))
        if size == 0:
            return result
        tolerance = atol / size
        fractions, bank = self._fit(tolerance)
        # Most solves end well within their share, and errors at distant poles are orthogonal.
        share = 2 * atol / math.sqrt(len(fractions.shifts) * min(outputs, inputs) + 4)
        for shift, residue in zip(
            [math.inf, *fractions.shifts], [fractions.constant, *fractions.residues], strict=True
        ):
            # One solve serves each singular direction of the residue, however many inputs it has.
            matrix = residue.reshape(outputs, inputs)
            left, gains, right = np.linalg.svd(matrix if shift.imag else matrix.real, False)
            reach = self._reach(shift, left, right)
            for direction in np.flatnonzero(gains * reach > tolerance / 8):
                load = np.tensordot(gains[direction] * right[direction], loads, 1)
                solution = (
                    self._pencil.unload(load)
                    if shift == math.inf
                    else bank.solve(shift, load, atol=share)
                )
                for output, weight in zip(result, left[:, direction], strict=True):
                    output += (weight * solution).real
        return result

    def _reach(self, shift: complex, left: Array, right: Array) -> Array:
        """For each singular direction, its largest effect as a share of the error's envelope."""
        profile = np.ones(len(self._mu)) if shift == math.inf else np.abs(1 / (self._mu + shift))
        effect = (profile / self._envelope).max(axis=-1)
        return (np.abs(left.T[:, :, None] * right[:, None, :]) * effect).max(axis=(1, 2))

    def _fit(self, tolerance: float) -> tuple[PartialFractions, ShiftedSolves]:
        digits = math.ceil(-math.log10(tolerance))
        for known, (fractions, bank) in self._fits.items():
            # Fewer poles pay for a new fit, but not for new factorisations.
            if known >= digits and (bank.factorises or known <= digits + 1):
                return fractions, bank
        values = self._values.reshape(-1, len(self._mu))
        rounding = 3e-13 * np.abs(values).max(axis=1, keepdims=True)
        allowed = np.maximum(10.0**-digits * self._envelope.reshape(values.shape), rounding)
        fractions = fit(self._mu, values, allowed)
        self._fits[digits] = fractions, self._make_bank(len(fractions.shifts))
        return self._fits[digits]
