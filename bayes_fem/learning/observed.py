"""A problem together with its data, and the least sum of misfit and penalty at any λ."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import Data, are_sensors, has_own_sd
from bayes_fem.learning.spectrum import Detrended
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Readings
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.gaussian import Stream
from bayes_fem.posterior.penalty import penalties
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.trend import reading_products
from bayes_fem.solvers.equations import Forcing, NormalEquations, Solver

# Linear elements lose about as much variance as lies beyond this wavenumber, times the spacing.
_FINEST_WAVE = 2.2


def checked_problem(problem: object) -> InverseProblem:
    if not isinstance(problem, InverseProblem):
        raise InputError(f"the model must give an InverseProblem, not {type(problem).__name__}")
    return problem


class Observed:
    """For n = τ = 1, in the notation of `curves`.

    Attributes:
        count: m.
        total: Q for λ → ∞.
    """

    def __init__(self, problem: InverseProblem, data: Data) -> None:
        problem = checked_problem(problem).frozen()
        self.options, self.is_field = problem.options, not are_sensors(data)
        space = self.space = problem.space
        if not isinstance(data, Readings) and problem.A.space is not space:
            data = space.everywhere().observing(data)
        known = problem.less_known_state(data) if isinstance(data, Readings) else None
        self.equations = problem.equations(None if has_own_sd(data) else 1.0, 1.0, known)[0]
        sensors, self.constant = self.equations.sensors, 0.0
        if sensors is None:
            field = problem.states.less(space.interpolate(data, "the observed field"))
            self._data, self.count = space.load(field, "")[None], space.pencil.size
            self._projection = space.pencil.unload(self._data[0])
            self.total = whole = self._square(self.equations.C1, self._projection)
        elif sensors.is_field:
            # A region has as many readings as the mesh is large, so no rank may hold them all.
            values, self.count = sensors.owned_values, len(sensors)
            self.total = whole = float(paired(space, sensors.weights * values, values))
            self._data = values[None] / (math.sqrt(self.total) or 1)
        else:
            readings = self.readings
            self.count = len(sensors) - readings.basis.shape[1]
            self.total, whole = (float(each @ each) for each in (readings.rest, readings.weighted))
            columns = np.vstack([readings.basis.T, readings.rest / (math.sqrt(self.total) or 1)])
            self._data = (columns / readings.roots)[:, sensors.owned]
            self.constant = (
                float(np.log(readings.roots).sum())
                + sensors.log_jacobian
                - readings.log_volume
                - self.count * math.log(math.tau) / 2
            )
        if self.total <= 1e-26 * whole:
            raise InputError(
                "the trend and the prior mean explain the data exactly: nothing can be learned"
            )

    @cached_property
    def readings(self) -> Detrended:
        assert self.equations.sensors is not None
        return Detrended(self.equations.sensors)

    def noise_response(self) -> Array:
        """The root of the noise's covariance times a fixed vector, by which to compare noises."""
        if not self.equations.noise:
            return np.zeros(0)
        root = (self.equations.C1**0.5).action(self.options.tighter(1e-3))
        return root(self.space.white_noise(0, Stream.PROBE, [0])[0])

    def at(self, log_lam: float) -> NormalEquations:
        return replace(self.equations, lam=math.exp(log_lam))

    def log_lam_for(self, modes: float) -> float:
        """Roughly where the data determine so many modes, and at least the first."""
        # The symbol of a PDE knows nothing of its walls, and vanishes on the longest waves.
        modes = max(modes, 0.25 * self.equations.is_mixed)
        return math.log(self.equations.mean_density / self.equations.weight_for_modes(modes))

    def unresolved_variance(self, log_lam: float) -> float:
        """What the mesh leaves out of the prior variance of a reading, over that of its noise."""
        equations = self.at(log_lam)
        if equations.sensors is None or equations.sensors.node_spacing is None:
            return 0.0
        edges = (np.geomspace(1, 1e4, 201) * _FINEST_WAVE / equations.sensors.node_spacing) ** 2
        modes = np.diff(equations.modes_below(self.space.eigenvalue_at(edges)))
        with np.errstate(over="ignore"):
            needed = equations.weight_needed(np.sqrt(edges[1:] * edges[:-1]))
        return float(equations.mean_density / len(equations.sensors) * (modes / needed).sum())

    def solver(self, log_lam: float, options: SolverOptions) -> Solver:
        return self.space.solver(self.at(log_lam), options.tighter(1e-4), len(self._data))

    def solved_terms(self, log_lam: float, solver: Solver) -> tuple[float, float]:
        """Q, and what the trend adds to D."""
        equations = self.at(log_lam)
        if equations.sensors is None:
            # Unlike the terms of log Z, misfit and penalty stay small when n is huge.
            forcing = Forcing(data=self._data, likely_state=self._projection[None])
            found = solver.solve(forcing)
            misfit = self._square(equations.C1, self._projection - found.state[0])
            penalty = penalties(equations, self._data, found, self.options.tighter(1e-4))
            return misfit + float(penalty[0, 0]), 0.0
        found = solver.solve(Forcing(data=self._data))
        products = reading_products(equations, self._data, found, self.options)
        pivots = np.linalg.cholesky(products).diagonal()
        return self.total * pivots[-1] ** 2, 2 * float(np.log(pivots[:-1]).sum())

    def _square(self, covariance: Operator, vector: Array) -> float:
        whitened = (covariance**-0.5).action(self.options.tighter(1e-4))(vector)
        return float(paired(self.space, self.space.pencil.load(whitened), whitened))
