"""The fast solver for whole powers and white noise or sensors.

When A and C0⁻¹ are products of second-order operators E_k = A0 + q_k, the normal equations are a
chain without inverses: x_1 is the state, E_k x_k = g_k x_(k+1), and the last equation closes the
loop with the data. The gains g_k give all fields the same size at the wavelength where the data
and the prior weigh the same.
"""

import math
from collections import Counter

import numpy as np
from scipy.optimize import brentq

from bayes_fem.errors import ConvergenceError
from bayes_fem.inference.equations import Diagonals, Forcing, NormalEquations, Solution
from bayes_fem.inference.operators import Operator
from bayes_fem.inference.sources import Sources
from bayes_fem.linalg.coupled import CoupledSystem, Field, prefers_factors
from bayes_fem.linalg.direct import log_determinant
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.selected_inverse import SelectedInverses

_MOST_REFINEMENTS = 8


class ChainSolver:
    def __init__(
        self, pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
    ) -> None:
        self._pencil, self._equations, self._options = pencil, equations, options
        factors, sensors = equations.penalty, equations.sensors
        minima = np.array([factor.minimum for factor in factors])
        self._shift = self._balancing_shift(equations.density)
        self._gains = gains = self._shift + minima
        self._sources = Sources(equations, options, solves)
        self._units = np.cumprod([1.0, *(gains * [factor.scale for factor in factors])])
        # What the last equation is multiplied by, to be like the others.
        self._closing = gains[-1] / (equations.lam * self._units[-1])
        self._row_scales = gains / self._units[1:]

        coupling = np.diag(minima) - np.diag(gains[:-1], 1)
        corner, finest_shift = None, self._shift
        if sensors is None:
            coupling[-1, 0] += self._closing
        else:
            corner = sensors.gram(self._closing * equations.weights)
            # Sensors cluster, and each makes a kink: resolve more than their mean density needs.
            finest_shift = 4 * self._balancing_shift(equations.mean_density)
        fields = [self._field(factor) for factor in factors]
        self.system = CoupledSystem(
            pencil.grid,
            coupling,
            fields,
            options,
            factorise=prefers_factors(pencil.grid, len(fields), solves, options),
            corner=corner,
            finest_shift=finest_shift,
        )

    def _field(self, factor: Operator) -> Field:
        reaction = None if factor.variable is None else factor.variable.excess
        # Fields that are preconditioned alike share one set of multigrid matrices.
        if factor.maximum < self._shift / 10:
            return Field(self._shift, reaction, reaction_is_small=True)
        return Field(self._shift + factor.minimum, reaction)

    def _balancing_shift(self, density: float) -> float:
        """The σ at which λ Π (σ + q_k) equals the weight of the data, or a floor below A0."""

        def excess(log_shift: float) -> float:
            shift = math.exp(log_shift)
            sizes = (each.scale * (shift + each.minimum) for each in self._equations.penalty)
            return sum(map(math.log, sizes)) + math.log(self._equations.lam / density)

        floor = math.log(self._pencil.lowest)
        return math.exp(floor if excess(floor) >= 0 else brentq(excess, floor, 700, xtol=1e-6))

    def solve(self, forcing: Forcing) -> Solution:
        equations = self._equations
        loads = np.zeros((len(self._gains), forcing.columns, len(self._pencil.root_volumes)))
        for (branch, position), load in self._sources(forcing).items():
            if branch == "data":
                loads[-1] += self._closing * load
            else:
                loads[position - 1] -= self._row_scales[position - 1] * load
        unknowns = np.zeros(loads.shape)
        if equations.sensors is not None:
            unknowns, iterations = self._refine(
                loads, 0.0 if forcing.data is None else forcing.data
            )
        else:
            # At small λ the state is far larger than the other fields, and close to the data.
            if forcing.likely_state is not None and self._shift > 100 * self._pencil.lowest:
                unknowns[0] = forcing.likely_state
                loads -= self.system @ unknowns
            step, iterations = self._solve(loads, unknowns)
            unknowns += step
        place = len(equations.forward)
        return Solution(self._units[place] * unknowns[place], unknowns[0], iterations)

    def diagonals(self) -> Diagonals:
        """With its equations divided by their gains and reversed, the system is symmetric."""
        grid, count, place = self._pencil.grid, len(self._gains), len(self._equations.forward)
        terms = sorted(self.system.terms(), key=lambda term: term[1] is not grid.mass)
        inverses = SelectedInverses([matrix for _, matrix in terms], count, grid.dimension)
        smalls = np.array([(small / self._gains[:, None])[::-1] for small, _ in terms])
        (u, state), (trace, _) = inverses(smalls, [place, 0])
        scales = self._units / self._units[::-1] / self._equations.lam
        return Diagonals(scales[place] * u, scales[0] * state, float(scales[place] * trace))

    def log_determinant(self) -> float:
        """log det(I + C0 H / λ). Without the data the system would be block triangular."""
        grid, one, total = self._pencil.grid, np.ones((1, 1)), log_determinant(self.system.terms())
        for factor, count in Counter(self._equations.penalty).items():
            terms = [(one, grid.stiffness), (factor.minimum * one, grid.mass)]
            terms += [] if factor.variable is None else [(one, factor.variable.excess)]
            total -= count * log_determinant(terms)
        return total

    def _refine(self, loads: Array, readings: Array | float) -> tuple[Array, int]:
        """Precise sensors put huge entries in the matrix, whose rounding errors act as forces.

        A residual formed from the misfit at the sensors has none, so it can correct them.
        """
        sensors, weights = self._equations.sensors, self._closing * self._equations.weights
        assert sensors is not None
        unknowns, iterations = np.zeros(loads.shape), 0
        # A load next to a precise sensor is all but cancelled by it, which leaves rounding error.
        rounding = 1e-14 * self.system.norm(loads / self._pencil.root_volumes**2) / self._shift
        for _ in range(_MOST_REFINEMENTS):
            residual = loads - self.system.without_corner(unknowns)
            residual[-1] += sensors.spread(weights * (readings - sensors.read(unknowns[0])))
            step, count = self._solve(residual, unknowns)
            unknowns, iterations = unknowns + step, iterations + count
            change = self.system.norm(step[len(self._equations.forward)])
            allowed = self._allowed(unknowns)
            if change <= allowed + rounding:
                return unknowns, iterations
        if change <= allowed * self._options.needed / self._options.rtol:
            return unknowns, iterations
        raise ConvergenceError(
            "the sensors are too precise, next to the prior, for double precision: "
            "use a larger noise level or a larger rtol"
        )

    def _solve(self, loads: Array, found: Array) -> tuple[Array, int]:
        """Solve for a correction to the unknowns found so far."""
        if self.system.is_factorised and not self._options.petsc:
            return self.system.solve(loads), 1
        steps, iterations = np.empty(loads.shape), 0
        for column in range(loads.shape[1]):
            steps[:, column], count = self.system.iterate(
                loads[:, column], lambda step, known=found[:, column]: self._allowed(known + step)
            )
            iterations = max(iterations, count)
        return steps, iterations

    def _allowed(self, unknowns: Array) -> float:
        return self._options.rtol * self.system.norm(unknowns[len(self._equations.forward)])
