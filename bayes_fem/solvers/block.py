"""The fast solver for whole powers and white noise or sensors.

When A and C0⁻¹ are products of second-order operators E_k = A0 + q_k, the normal equations are a
chain without inverses: x_1 is the state, E_k x_k = g_k x_(k+1), and the last equation closes the
loop with the data.
"""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.solvers.balance import Balance
from bayes_fem.solvers.block_systems import chain_system
from bayes_fem.solvers.equations import Diagonals, Forcing, NormalEquations, Quantity, Solution
from bayes_fem.model.operators import Operator
from bayes_fem.solvers.sources import Sources
from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.refinement import refine
from bayes_fem.linalg.selected_inverse import SelectedInverses


class ChainSolver:
    def __init__(
        self, pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
    ) -> None:
        self._pencil, self._equations, self._options = pencil, equations, options
        self._sources, self._u = Sources(equations, options, solves), len(equations.forward)
        self._balance = Balance(equations)
        self._system = chain_system(pencil, equations, self._balance, options, solves)
        # The places of each field's own nodes among those of the system.
        self._places = [
            each.space.nodes.owned if equations.is_mixed else slice(None)
            for each in equations.penalty
        ]

    @property
    def has_factors(self) -> bool:
        return self._system.has_factors

    def solve(self, forcing: Forcing) -> Solution:
        balance, system, places = self._balance, self._system, self._places
        loads = np.zeros((len(places), forcing.columns, len(system.root_volumes)))
        for (branch, position), load in self._sources(forcing).items():
            row = -1 if branch == "data" else position - 1
            weight = balance.closing if branch == "data" else -balance.row_scales[row]
            loads[row][:, places[row]] += weight * load
        unknowns = np.zeros(loads.shape)
        if self._equations.sensors is not None:
            readings = 0.0 if forcing.data is None else forcing.data
            iterations = self._refine(loads, readings, unknowns)
        else:
            # At small λ the state is far larger than the other fields, and close to the data.
            watched = [0, self._u]
            if forcing.likely_state is not None and balance.shift > 100 * self._pencil.lowest:
                unknowns[0], watched = forcing.likely_state, [self._u] if self._u else []
                loads -= system.without_corner(unknowns)
            step, iterations = self._solve(loads, unknowns, watched or None)
            unknowns += step
        u, state = (self._values(unknowns, field) for field in (self._u, 0))
        penalty = self._penalty(unknowns) if forcing.is_data_alone else None
        return Solution(u, state, iterations, penalty=penalty)

    def diagonals(self) -> Diagonals:
        """By selected inversion."""
        equations, balance, terms = self._equations, self._balance, self._system.terms()
        dimension, count = equations.space.dimension, len(balance.gains)
        inverses = SelectedInverses([matrix for _, matrix in terms], count, dimension)
        smalls = np.array([balance.mixing @ small for small, _ in terms])
        scales = balance.units / balance.units[::-1] / equations.lam
        fields: dict[Quantity, int] = {"u": self._u, "state": 0}
        blocks, error = inverses(smalls, [*fields.values()])
        kernels = {}
        for (name, field), block in zip(fields.items(), blocks, strict=True):
            if equations.is_mixed:
                block = equations.penalty[field].space.nodes.unpadded_matrix(block)
            block.petsc.scale(scales[field])
            kernels[name] = block

        def at(probes: Any, of: Quantity) -> tuple[Array, Array]:
            return Kernel.with_relative_error(kernels[of], error).variances(probes.matrix)

        trace = self._pencil.comm.allreduce(
            (kernels["u"].rows() * self._pencil.grid.mass.rows()).sum()
        )
        return Diagonals(kernels["u"].diagonal, kernels["state"].diagonal, float(trace), at, error)

    def log_determinant(self) -> float | None:
        """log det(I + C0 H / λ); None if rounding errors spoil it."""
        total = self._system.log_determinant()
        # Without the data the system would be block triangular.
        for factor, count in Counter(self._equations.penalty).items():
            if total is None or (part := _log_determinant_of(factor)) is None:
                return None
            total -= count * part
        return total

    def _values(self, unknowns: Array, field: int) -> Array:
        return self._balance.units[field] * unknowns[field][:, self._places[field]]

    def _penalty(self, unknowns: Array) -> Array | None:
        """From the fields halfway through the factors of C0⁻¹, if there are two or more."""
        count = len(self._equations.prior)
        if count < 2:
            return None
        left, right = (self._values(unknowns, self._u + n) for n in (count // 2, (count + 1) // 2))
        return self._pencil.comm.allreduce(self._pencil.load(left) @ right.T)

    def _refine(self, loads: Array, readings: Array | float, unknowns: Array) -> int:
        """Precise sensors put huge entries in the matrix, whose rounding errors act as forces.

        A residual formed from the misfit at the sensors has none, so it can correct them.
        """
        system, options, iterations = self._system, self._options, 0
        sensors, weights = self._equations.sensors, self._balance.closing * self._equations.weights
        assert sensors is not None
        # A load next to a precise sensor is all but cancelled by it, which leaves rounding error.
        rounding = 1e-14 * system.norm(loads / system.root_volumes**2) / self._balance.gains[-1]

        def correction(found: Array) -> Array:
            nonlocal iterations
            residual = loads - system.without_corner(found)
            misfit = readings - sensors.read(found[0][:, self._places[0]])
            residual[-1][:, self._places[-1]] += sensors.spread(weights * misfit)
            step, count = self._solve(residual, found)
            iterations += count
            return step

        def relative_size(step: Array, found: Array) -> float:
            change = max(system.norm(step[self._u]) - rounding, 0)
            return change / (system.norm(found[self._u]) or 1e-300)

        if not refine(unknowns, correction, relative_size, options.rtol) <= options.acceptable:
            raise ConvergenceError(
                "the sensors are too precise, next to the prior, for double precision: "
                "use a larger noise level or a larger rtol"
            )
        return iterations

    def _solve(
        self, loads: Array, found: Array, watched: list[int] | None = None
    ) -> tuple[Array, int]:
        """Solve for a correction to the unknowns found so far."""
        system = self._system
        # A user's PETSc options are for a Krylov solver, so they get one even around factors.
        if system.is_factorised and not self._options.petsc:
            if self._equations.sensors is not None:
                return system.factors.solve(loads), 1
            return system.solve_by_factors(loads, watched), 1
        steps, iterations = np.empty(loads.shape), 0
        for column in range(loads.shape[1]):
            allowed = partial(self._allowed, known=found[self._u, column])
            steps[:, column], count = system.iterate(loads[:, column], allowed)
            iterations = max(iterations, count)
        return steps, iterations

    def _allowed(self, unknowns: Array, known: Array | float = 0.0) -> float:
        """The error allowed in u, if these unknowns are added to the part of u that is known."""
        return self._options.rtol * self._system.norm(known + unknowns[self._u])


def _log_determinant_of(factor: Any) -> float | None:
    """Of a factor divided by its scale."""
    if not isinstance(factor, Operator):
        return factor.log_determinant
    pencil: Any = factor.space.pencil
    return pencil.log_determinant(factor.minimum, factor.excess)
