"""The fast solver for whole powers and white noise or sensors.

When A and C0⁻¹ are products of second-order operators E_k = A0 + q_k, the normal equations are a
chain without inverses: x_1 is the state, E_k x_k = g_k x_(k+1), and the last equation closes the
loop with the data. The gains g_k give all fields the same size at the wavelength where the data
and the prior weigh the same.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy.optimize import brentq

from bayes_fem.errors import ConvergenceError
from bayes_fem.inference.equations import Node, NormalEquations, Solution
from bayes_fem.linalg.coupled import CoupledSystem, Field, prefers_factors
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil

_MOST_REFINEMENTS = 8


def is_chain(equations: NormalEquations) -> bool:
    return not equations.noise and all(each.is_second_order for each in equations.penalty)


class ChainSolver:
    def __init__(
        self, pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
    ) -> None:
        self._pencil, self._equations, self._options = pencil, equations, options
        factors, sensors = equations.penalty, equations.sensors
        minima = np.array([factor.minimum for factor in factors])
        self._shift = self._balancing_shift(equations.density)
        gains = self._shift + minima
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
        fields = [
            Field(gain, None if factor.variable is None else factor.variable.excess)
            for gain, factor in zip(gains, factors, strict=True)
        ]
        self.system = CoupledSystem(
            pencil.grid,
            coupling,
            fields,
            options,
            factorise=prefers_factors(pencil.grid, len(fields), solves, options),
            corner=corner,
            finest_shift=finest_shift,
        )

    def _balancing_shift(self, density: float) -> float:
        """The σ at which λ Π (σ + q_k) equals the weight of the data, or a floor below A0."""

        def excess(log_shift: float) -> float:
            shift = math.exp(log_shift)
            sizes = (each.scale * (shift + each.minimum) for each in self._equations.penalty)
            return sum(map(math.log, sizes)) + math.log(self._equations.lam / density)

        floor = math.log(self._pencil.lowest)
        return math.exp(floor if excess(floor) >= 0 else brentq(excess, floor, 700, xtol=1e-6))

    def solve(self, data: Array | None, sources: Mapping[Node, Array]) -> Solution:
        equations = self._equations
        columns = len(next(iter(sources.values())) if data is None else data)
        loads = np.zeros((len(equations.penalty), columns, len(self._pencil.grid.root_volumes)))
        for (branch, position), load in sources.items():
            if branch == "data":
                loads[-1] += self._closing * load
            else:
                loads[position - 1] -= self._row_scales[position - 1] * load
        if equations.sensors is None:
            if data is not None:
                loads[-1] += self._closing * data
            unknowns, iterations = self._solve(loads, np.zeros(loads.shape))
        else:
            unknowns, iterations = self._refine(loads, 0.0 if data is None else data)
        place = len(equations.forward)
        return Solution(self._units[place] * unknowns[place], unknowns[0], iterations)

    def _refine(self, loads: Array, readings: Array | float) -> tuple[Array, int]:
        """Precise sensors put huge entries in the matrix, whose rounding errors act as forces.

        A residual formed from the misfit at the sensors has none, so it can correct them.
        """
        sensors, weights = self._equations.sensors, self._closing * self._equations.weights
        assert sensors is not None
        unknowns, iterations = np.zeros(loads.shape), 0
        for _ in range(_MOST_REFINEMENTS):
            residual = loads - self.system.without_corner(unknowns)
            residual[-1] += sensors.spread(weights * (readings - sensors.read(unknowns[0])))
            step, count = self._solve(residual, unknowns)
            unknowns, iterations = unknowns + step, iterations + count
            if self.system.norm(step[len(self._equations.forward)]) <= self._allowed(unknowns):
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
