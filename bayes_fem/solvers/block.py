"""The fast solvers for whole powers, with white noise or sensors.

When A and C0⁻¹ are products of second-order operators E_k, the normal equations are a mixed block
system without inverses. Its first field x_1 is the state, E_k x_k = g_k x_(k+1) for constants g_k,
and the last equation ties the last field to the misfit of the first. Where u drives A, the `Load`
of A takes the place of the mass matrix, and its transpose does so in the adjoint equation.
"""

import math
from collections import Counter
from functools import partial

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.costs import factor_bytes, factor_seconds, iteration_seconds
from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.refinement import refine
from bayes_fem.linalg.selected_inverse import SelectedInverses
from bayes_fem.model.differential import slowdown_of
from bayes_fem.solvers.balance import Balance
from bayes_fem.solvers.block_systems import block_system
from bayes_fem.solvers.costs import is_past_double_precision, pins_the_mesh
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.handover import HandingOver
from bayes_fem.solvers.solver import SelectedInverse, Solver, Task
from bayes_fem.solvers.sources import Sources

# The costs of `linalg.costs` are those of the hard cases. With one A0 and noisy data the system
# takes a quarter of their iterations, and needs no refinement.
_PLAIN_DISCOUNT = 0.25


class BlockSolver(Solver):
    """What the two solvers of the block system share. They differ in how they start."""

    starts_with_factors: bool

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        structure = equations.structure
        if structure is None or structure.sparse_factors is None:
            return "it needs finite elements, whole powers, and white noise or independent sensors"
        budget = options.budget(equations.space.comm)
        too_large = factor_bytes(*_size(equations)) > budget.necessary_factors
        if too_large and not all(each.hierarchy for each in structure.sparse_factors):
            return "the PDE has no multigrid, and its factors are past the memory budget"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        structure = equations.structure
        assert structure is not None
        if is_past_double_precision(equations):
            return math.inf
        seconds = factor_seconds(*_size(equations))
        if not cls.starts_with_factors:
            iterating = options.solves * iteration_seconds(*_size(equations))
            iterating *= slowdown_of(structure.A)
            # With precise sensors the iteration mostly ends in factorising the system.
            is_flat = equations.space.dimension < 3
            share = 0.9 * (structure.has_precise_sensors if is_flat else pins_the_mesh(equations))
            seconds = share * seconds + (1 - share) * iterating
        is_plain = task == "solve" and structure.shared_A and not structure.has_precise_sensors
        return seconds * (_PLAIN_DISCOUNT if is_plain else 1)

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        structure = equations.structure
        assert structure is not None and structure.sparse_factors is not None
        self._structure, self._factors = structure, structure.sparse_factors
        self._sources, self._u = Sources(structure, options), structure.forward_count
        self._balance = Balance(structure)
        self._system = block_system(structure, self._balance, options, self.starts_with_factors)
        # Fields with different boundary conditions are all extended to the whole space.
        self._places = [
            slice(None) if structure.shared_A else each.laplacian.space.embedding.free
            for each in self._factors
        ]

    def solve(self, rhs: RightHandSide) -> Solution:
        balance, system, places = self._balance, self._system, self._places
        duals = np.zeros((len(places), rhs.columns, len(system.root_volumes)))
        for (side, position), source in self._sources(rhs).items():
            row = -1 if side == "data" else position - 1
            weight = balance.misfit_weight if side == "data" else -balance.row_scales[row]
            duals[row][:, places[row]] += weight * source
        unknowns = np.zeros(duals.shape)
        if (readings := self._structure.readings) is not None:
            data = rhs.noisy_data(readings, self.options)
            iterations = self._refine(duals, 0.0 if data is None else data, unknowns)
        else:
            watched, lowest = [0, self._u], self._structure.laplacian.pencil.lowest
            # At small λ the state is far larger than the other fields, and close to the data.
            if rhs.likely_state is not None and balance.crossover > 100 * lowest:
                unknowns[0], watched = rhs.likely_state, [self._u] if self._u else []
                duals -= system.without_misfit(unknowns)
            step, iterations = self._solve(duals, unknowns, watched or None)
            unknowns += step
        if system.is_factorised:
            self.name = BlockFactors.name
        u, state = (self._values(unknowns, field) for field in (self._u, 0))
        penalty = self._penalty(unknowns) if rhs.is_data_alone else None
        return Solution(u, state, iterations, penalty=penalty)

    def selected_inverse(self) -> SelectedInverse:
        equations, balance, terms = self.equations, self._balance, self._system.terms()
        space, (_, count, dimension) = equations.space, _size(equations)
        budget, matrices = self.options.budget(space.comm), [matrix for _, matrix in terms]
        smalls = np.array([balance.mixing @ small for small, _ in terms])
        fields: dict[Quantity, int] = {"u": self._u, "state": 0}
        inverses = SelectedInverses(matrices, count, dimension, budget)
        blocks, error = inverses(smalls, [*fields.values()])
        scales, kernels = balance.units / balance.units[::-1] / equations.lam, {}
        for (name, field), block in zip(fields.items(), blocks, strict=True):
            if not self._structure.shared_A:
                block = equations.space_of(name).embedding.restrict_matrix(block)
            block.petsc.scale(scales[field])
            kernels[name] = Kernel.with_relative_error(block, error)
        assert space.mass is not None
        trace = space.comm.allreduce((kernels["u"].values.rows() * space.mass.rows()).sum())
        return SelectedInverse(kernels, float(trace), error)

    def log_determinant(self) -> float | None:
        total, budget = (
            self._system.log_determinant(),
            self.options.budget(self.equations.space.comm),
        )
        # Without the data the system would be block triangular.
        for factor, count in Counter(self._factors).items():
            if total is None or (part := factor.log_determinant(budget)) is None:
                return None
            total -= count * part
        return total

    def _values(self, unknowns: Array, field: int) -> Array:
        """One field of the solutions, in the user's units and on its own space."""
        return self._balance.units[field] * unknowns[field][:, self._places[field]]

    def _penalty(self, unknowns: Array) -> Array | None:
        """⟨u, C0⁻¹u′⟩, from the fields halfway through the factors of C0⁻¹, if it has several."""
        count, space = len(self._structure.prior_factors), self.equations.space
        if count < 2:
            return None
        left, right = (self._values(unknowns, self._u + n) for n in (count // 2, (count + 1) // 2))
        return space.comm.allreduce(space.apply_mass(left) @ right.T)

    def _refine(self, duals: Array, data: Array | float, unknowns: Array) -> int:
        """Solve in place for data that are readings, and count the iterations.

        Precise sensors put huge entries in the matrix, whose rounding errors act as sources. A
        residual formed from the misfit at the sensors has none, so it can correct them.
        """
        system, options, readings = self._system, self.options, self._structure.readings
        assert readings is not None
        weights, iterations = self._balance.misfit_weight * readings.weights, 0
        # A source next to a precise sensor is all but cancelled by it, which leaves rounding error.
        rounding = 1e-14 * system.norm(duals / system.root_volumes**2) / self._balance.couplings[-1]
        is_plain = not (rounding or self._structure.has_precise_sensors)

        def correction(found: Array) -> Array:
            nonlocal iterations
            residual = duals - system.without_misfit(found)
            errors = data - readings.apply(found[0][:, self._places[0]])
            residual[-1][:, self._places[-1]] += readings.apply_adjoint(weights * errors)
            step, count = self._solve(residual, found)
            iterations += count
            return step

        def relative_size(step: Array, found: Array) -> float:
            # An iteration has bounded its own error, and noisy sensors add none.
            if is_plain and not system.is_factorised:
                return 0.0
            # Factors that are exact for a constant leave nothing to correct.
            is_direct = system.is_factorised and not (rounding or options.petsc)
            if (
                is_direct
                and system.factors.error * self._structure.sensor_strength < options.rtol / 100
            ):
                return 0.0
            change = max(system.norm(step[self._u]) - rounding, 0)
            return change / (system.norm(found[self._u]) or 1e-300)

        if not refine(unknowns, correction, relative_size, options.rtol) <= options.acceptable:
            raise ConvergenceError(
                "the sensors are too precise, next to the prior, for double precision: "
                "use a larger noise level or a larger rtol"
            )
        return iterations

    def _solve(
        self, duals: Array, found: Array, watched: list[int] | None = None
    ) -> tuple[Array, int]:
        """Solve for a correction to the unknowns found so far, and count the iterations."""
        system = self._system
        # A user's PETSc options are for a Krylov solver, so they get one even around factors.
        if system.is_factorised and not self.options.petsc:
            if self._structure.readings is not None:
                return system.factors.solve_with_error(duals), 1
            return system.solve_by_factors(duals, watched), 1
        steps, iterations = np.empty(duals.shape), 0
        for column in range(duals.shape[1]):
            allowed = partial(self._allowed, known=found[self._u, column])
            steps[:, column], count = system.iterate(duals[:, column], allowed)
            iterations = max(iterations, count)
        return steps, iterations

    def _allowed(self, unknowns: Array, known: Array) -> float:
        """The error allowed in u, if these unknowns are added to the part of u that is known."""
        return self.options.rtol * self._system.norm(known + unknowns[self._u])


class BlockFactors(BlockSolver):
    """A sparse factorisation of the block system, which also gives variances and determinants."""

    name, starts_with_factors = "block-factors", True
    tasks = "solve", "selected inverse", "determinant"

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if general := super().obstacle(equations, options, task):
            return general
        size, budget = _size(equations), options.budget(equations.space.comm)
        if task == "solve":
            if options.method == "iterative":
                return 'the method is "iterative"'
            is_asked_for = options.method == "direct" or options.solver is not None
            fits = is_asked_for or factor_bytes(*size) < budget.optional_factors
        elif is_past_double_precision(equations):
            return "the sensors are too precise for its factors"
        elif task == "determinant":
            fits = factor_bytes(*size) < budget.largest_factors
        else:
            fits = SelectedInverses.fits(*size, budget)
        return None if fits else "its factors are past the memory budget"


class BlockMultigrid(HandingOver, BlockSolver):
    """GMRES on the block system, with multigrid and an exact solve on a coarse level.

    If that converges slowly, the exact solve moves to finer levels, and at the last to the mesh.
    Where that is past the memory budget, it may have to hand over.
    """

    name, starts_with_factors = "block-multigrid", False

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if options.method == "direct":
            return 'the method is "direct"'
        return super().obstacle(equations, options, task)

    def attempt(self, rhs: RightHandSide) -> Solution:
        return BlockSolver.solve(self, rhs)


def _size(equations: NormalEquations) -> tuple[int, int, int]:
    """The nodes, the fields and the dimension of the block system."""
    structure, space = equations.structure, equations.space
    assert structure is not None and structure.sparse_factors is not None
    return space.size, len(structure.sparse_factors), space.dimension
