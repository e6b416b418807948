"""The fast solver for whole powers and white noise or sensors.

When A and C0⁻¹ are products of second-order operators E_k = A0 + q_k, the normal equations are a
chain without inverses: x_1 is the state, E_k x_k = g_k x_(k+1), and the last equation closes the
loop with the data. The gains g_k give all fields the same size at the wavelength where the data
and the prior weigh the same.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import brentq

from bayes_fem.errors import ConvergenceError
from bayes_fem.inference.equations import Diagonals, Forcing, NormalEquations, Quantity, Solution
from bayes_fem.inference.operators import Operator
from bayes_fem.inference.sources import Sources
from bayes_fem.linalg.coupled import CoupledSystem, Field, prefers_factors
from bayes_fem.linalg.direct import log_determinant
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.selected_inverse import SelectedInverses

_MOST_REFINEMENTS = 8


class ChainSolver:
    def __init__(
        self, pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
    ) -> None:
        self._pencil, self._equations, self._options = pencil, equations, options
        self._sources, self._place = Sources(equations, options, solves), len(equations.forward)
        self._shift, self._gains = self._balance(equations.density)
        scales = [factor.scale for factor in equations.penalty]
        self._units = np.cumprod([1.0, *(self._gains * scales)])
        # What each equation is multiplied by, to be like the others.
        self._row_scales = self._gains / self._units[1:]
        self._closing = self._row_scales[-1] / equations.lam
        self.system = self._system(equations, solves)

    def solve(self, forcing: Forcing) -> Solution:
        loads = np.zeros((len(self._gains), forcing.columns, len(self.system.root_volumes)))
        for (branch, position), load in self._sources(forcing).items():
            if branch == "data":
                loads[-1] += self._closing * self._padded(-1, load)
            else:
                row = position - 1
                loads[row] -= self._row_scales[row] * self._padded(row, load)
        unknowns = np.zeros(loads.shape)
        if self._equations.sensors is not None:
            readings = 0.0 if forcing.data is None else forcing.data
            iterations = self._refine(loads, readings, unknowns)
        else:
            # At small λ the state is far larger than the other fields, and close to the data.
            if forcing.likely_state is not None and self._shift > 100 * self._pencil.lowest:
                unknowns[0] = forcing.likely_state
                loads -= self.system @ unknowns
            step, iterations = self._solve(loads, unknowns)
            unknowns += step
        u = self._units[self._place] * self._unpadded(self._place, unknowns[self._place])
        return Solution(u, self._unpadded(0, unknowns[0]).copy(), iterations)

    def diagonals(self) -> Diagonals:
        """With its equations divided by their gains and reversed, the system is symmetric."""
        terms, comm, mass = self.system.terms(), self._pencil.comm, self._mass_of(self._place)
        dimension, count = self._pencil.grid.dimension, len(self._gains)
        inverses = SelectedInverses([matrix for _, matrix in terms], count, dimension)
        smalls = np.array([(small / self._gains[:, None])[::-1] for small, _ in terms])
        scales = self._units / self._units[::-1] / self._equations.lam
        fields: dict[Quantity, int] = {"u": self._place, "state": 0}
        owned = np.arange(*mass.petsc.getOwnershipRange())
        kernels: dict[Quantity, sparse.csr_array] = {}
        diagonals = []
        for (name, field), block in zip(
            fields.items(), inverses(smalls, [*fields.values()]), strict=True
        ):
            if name == "u":
                trace = scales[field] * comm.allreduce((block[owned] * mass.rows()).sum())
            free = np.concatenate(comm.allgather(self._unpadded(field, owned)))
            kernels[name] = scales[field] * block[free][:, free]
            diagonals.append(scales[field] * self._unpadded(field, block.diagonal()[owned]))

        def at(probes: Any, of: Quantity) -> Array:
            rows = probes.matrix.rows()
            return (rows @ kernels[of] * rows).sum(axis=1)

        return Diagonals(diagonals[0], diagonals[1], float(trace), at)

    def log_determinant(self) -> float:
        """log det(I + C0 H / λ). Without the data the system would be block triangular."""
        total = log_determinant(self.system.terms(), definite=False)
        for factor, count in Counter(self._equations.penalty).items():
            total -= count * self._log_determinant_of(factor)
        return total

    def _balance(self, density: float) -> tuple[float, Array]:
        """The eigenvalue of A0 at which the penalty equals the data's weight, and the gains."""
        equations, space = self._equations, self._equations.space

        def gains(log_square: float) -> Array:
            square = math.exp(log_square)
            return np.array(
                [each.space.eigenvalue_at(square) + each.minimum for each in equations.penalty]
            )

        def excess(log_square: float) -> float:
            sizes = gains(log_square) * [each.scale for each in equations.penalty]
            return np.log(sizes).sum() + math.log(equations.lam / density)

        # Below the spectrum nothing changes, and the fields would only differ more in size.
        offset, slope = space.dispersion
        longest = max(
            (self._pencil.lowest - offset) / slope, space.volume ** (-2 / space.dimension)
        )
        floor = math.log(longest)
        root = floor if excess(floor) >= 0 else brentq(excess, floor, 600, xtol=1e-6)
        return space.eigenvalue_at(math.exp(root)), gains(root)

    def _refine(self, loads: Array, readings: Array | float, unknowns: Array) -> int:
        """Precise sensors put huge entries in the matrix, whose rounding errors act as forces.

        A residual formed from the misfit at the sensors has none, so it can correct them.
        """
        sensors, weights = self._equations.sensors, self._closing * self._equations.weights
        assert sensors is not None
        # A load next to a precise sensor is all but cancelled by it, which leaves rounding error.
        rounding = 1e-14 * self.system.norm(loads / self.system.root_volumes**2) / self._gains[-1]
        iterations = 0
        for _ in range(_MOST_REFINEMENTS):
            residual = loads - self.system.without_corner(unknowns)
            misfit = readings - sensors.read(self._unpadded(0, unknowns[0]))
            residual[-1] += self._padded(-1, sensors.spread(weights * misfit))
            step, count = self._solve(residual, unknowns)
            unknowns += step
            iterations += count
            change, allowed = (
                self.system.norm(step[self._place]),
                self._allowed(unknowns[self._place]),
            )
            if change <= allowed + rounding:
                return iterations
        if change <= allowed * self._options.needed / self._options.rtol:
            return iterations
        raise ConvergenceError(
            "the sensors are too precise, next to the prior, for double precision: "
            "use a larger noise level or a larger rtol"
        )

    def _solve(self, loads: Array, found: Array) -> tuple[Array, int]:
        """Solve for a correction to the unknowns found so far."""
        wants_krylov = self._options.petsc and isinstance(self.system, CoupledSystem)
        if self.system.is_factorised and not wants_krylov:
            return self.system.solve(loads), 1
        steps, iterations = np.empty(loads.shape), 0
        for column in range(loads.shape[1]):
            known = found[self._place, column]
            steps[:, column], count = self.system.iterate(
                loads[:, column], lambda step, known=known: self._allowed(known + step[self._place])
            )
            iterations = max(iterations, count)
        return steps, iterations

    def _allowed(self, u: Array) -> float:
        return self._options.rtol * self.system.norm(u)

    # What follows is different when the fields live on different nodes.

    def _system(self, equations: NormalEquations, solves: int) -> Any:
        factors, sensors, grid = equations.penalty, equations.sensors, self._pencil.grid
        coupling = np.diag([each.minimum for each in factors]) - np.diag(self._gains[:-1], 1)
        corner, finest_shift = None, self._shift
        if sensors is None:
            coupling[-1, 0] += self._closing
        else:
            corner = sensors.gram(self._closing * equations.weights)
            # Sensors cluster, and each makes a kink: resolve more than their mean density needs.
            finest_shift = 4 * self._balance(equations.mean_density)[0]
            # No coarse level resolves precise sensors this dense, so iterating takes far longer.
            if equations.sensor_strength > 1 and 20 * len(sensors) > self._pencil.size:
                solves *= 10
        return CoupledSystem(
            grid,
            coupling,
            [self._field(factor) for factor in factors],
            self._options,
            factorise=prefers_factors(grid, len(factors), solves, self._options),
            corner=corner,
            finest_shift=finest_shift,
        )

    def _field(self, factor: Operator) -> Field:
        reaction = None if factor.variable is None else factor.variable.excess
        # Fields that are preconditioned alike share one set of multigrid matrices.
        # A small q is felt by few modes, if any, and the coarse solve takes care of those.
        if factor.maximum < max(self._shift / 10, 10 * self._pencil.lowest):
            return Field(self._shift, reaction, True, factor.maximum < self._shift / 100)
        return Field(self._shift + factor.minimum, reaction)

    def _padded(self, field: int, values: Array) -> Array:
        return values

    def _unpadded(self, field: int, values: NDArray) -> NDArray:
        return values

    def _mass_of(self, field: int) -> Matrix:
        return self._pencil.grid.mass

    def _log_determinant_of(self, factor: Any) -> float:
        excess = None if factor.variable is None else factor.variable.excess
        return factor.space.pencil.log_determinant(factor.minimum, excess)
