"""The potential Φ, and what follows from it by Gaussian integration."""

import math
from dataclasses import dataclass

import numpy as np

from bayes_fem.model.batches import paired
from bayes_fem.posterior.determinant import log_determinant
from bayes_fem.solvers.equations import Forcing, NormalEquations
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.model.forward import ForwardMap
from bayes_fem.posterior.penalty import penalties
from bayes_fem.posterior.trend import fit_readings
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


@dataclass(frozen=True)
class Likelihood:
    equations: NormalEquations
    n: float
    data: Array
    """The load of y, or this rank's readings."""
    options: SolverOptions

    def potential(self, u: Array) -> float:
        """Φ(u) = (n/2) ‖C1^(−1/2) A⁻¹u‖² − n ⟨C1^(−1/2) y, C1^(−1/2) A⁻¹u⟩."""
        return self._potential_of_state(
            ForwardMap(self.equations.A, self.equations.space, self._tight, 1)(u)
        )

    def log_normaliser(self, rtol: float, seed: int) -> Estimate[float]:
        """log Z = log ∫ exp(−Φ) d(prior)."""
        equations, space = self.equations, self.equations.space
        found = space.solver(equations, self._tight, solves=1).solve(Forcing(data=self.data[None]))
        penalty = self.n * penalties(equations, self.data[None], found, self._tight)[0, 0] / 2
        return self._integrated(
            self._potential_of_state(found.state[0]) + float(penalty), rtol, seed
        )

    def log_evidence(self, rtol: float, seed: int, log_volume: float = 0.0) -> Estimate[float]:
        """The log density of the readings. Its terms are all small, unlike those of log Z."""
        equations, sensors = self.equations, self.equations.sensors
        assert sensors is not None
        square = self.n * fit_readings(equations, self.data[None], self.options)[1][0, 0]
        scales = equations.space.comm.allreduce(np.log(self.n * sensors.weights / math.tau).sum())
        least = (square - scales) / 2 - sensors.log_jacobian - log_volume
        return self._integrated(float(least), rtol, seed)

    def hellinger(self, other_data: Array) -> float:
        # Solving for the difference keeps its digits when the data sets are close.
        difference, space = other_data - self.data, self.equations.space
        solver = space.solver(self.equations, self._tight, solves=1)
        state = solver.solve(Forcing(data=difference[None])).state[0]
        separation = self.n * max(float(paired(space, difference, self._weighted(state)[1])), 0)
        return math.sqrt(-math.expm1(-separation / 8))

    @property
    def _tight(self) -> SolverOptions:
        """These quantities are small differences of terms as large as n."""
        return self.options.tighter(1e-4)

    def _weighted(self, state: Array) -> tuple[Array, Array]:
        """The state in the form of the data, and times the precision of the noise over n."""
        equations = self.equations
        if equations.sensors is None:
            return equations.space.pencil.load(state), (equations.C1**-1).action(self._tight)(state)
        readings = equations.sensors.read(state)
        return readings, equations.weights * readings

    def _potential_of_state(self, state: Array) -> float:
        seen, weighted = self._weighted(state)
        return self.n * float(paired(self.equations.space, seen / 2 - self.data, weighted))

    def _integrated(self, minimum: float, rtol: float, seed: int) -> Estimate[float]:
        determinant = log_determinant(self.equations, self.options, rtol, seed)
        return Estimate(-minimum - determinant.value / 2, determinant.error / 2, determinant.exact)
