"""The continuum posterior of a finite-element problem on a box, from the sine basis."""

import math

import numpy as np
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.points import evaluate
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.solvers.responses import Responses
from bayes_fem.spectral import SineSensors, SineSeries, SineSpace, TruncatedPosterior
from bayes_fem.spectral.truncation import unresolved_trace
from bayes_fem.studies.levels import RTOL, Data, Level, Model
from bayes_fem.studies.resolution import finest_wave
from bayes_fem.studies.scale import with_rtol

# Along each side of a cube of the same volume.
_MODES = {1: 4096, 2: 192, 3: 48}
# The data change the variance of modes this far beyond the knee by parts in a hundred thousand.
_TRACE_MODES_PER_KNEE = 4.0
_LARGEST_DENSE_WORK = 2e6


def sine_space_like(space: Space, modes: int | None = None) -> SineSpace:
    """On the box that a mesh fills, with so many modes along the side of an equal cube."""
    dimension, x = space.dimension, space.mesh.geometry.x
    low = space.comm.allreduce(x.min(axis=0, initial=np.inf), op=np.minimum)[:dimension]
    high = space.comm.allreduce(x.max(axis=0, initial=-np.inf), op=np.maximum)[:dimension]
    if not math.isclose(math.prod(high - low), space.volume, rel_tol=1e-9):
        raise InputError("the sine basis needs a mesh that fills an interval, rectangle or box")
    per_length = (modes or _MODES[dimension]) / space.volume ** (1 / dimension)
    return SineSpace(np.ceil(per_length * (high - low) - 1e-6).astype(int).tolist(), [low, high])


class SpectralReference:
    def __init__(self, finest: Space, model: Model, n: float | None, tau: float) -> None:
        self._finest, self._model, self._n, self._tau = finest, model, n, tau
        self._space = sine_space_like(finest)
        self._problem = with_rtol(model(self._space), RTOL / 10)

    def mean(self, data: Data) -> SineSeries:
        converted = _for_sines(data, self._space)
        return Level.of(self._problem, converted, self._n, self._tau).posterior.mean

    def simulated(self, truth: FieldLike, seed: int) -> tuple[SineSeries, SineSeries]:
        """The data and the noise in them, which has no waves that the finest mesh would alias."""
        space = self._space
        noise = self._problem.simulate(space.function(np.zeros(space.dofs)), n=self._n, seed=seed)
        is_held = space.eigenvalues <= (math.pi * finest_wave(self._finest) / 2) ** 2
        held = noise.coefficients.ravel() * is_held
        state = self._problem.forward(_for_sines(truth, space)).coefficients.ravel()
        return space.function(state + held), space.function(held)

    def manufactured(self) -> tuple[SineSeries, SineSeries]:
        """A sum of two sines m, and the data A⁻¹m + λ C1 A C0⁻¹m whose posterior mean it is."""
        space, options = self._space, self._problem.options
        equations, _ = self._problem.equations(self._n, self._tau)
        mean = np.zeros(space.modes)
        mean[(0,) * space.dimension], mean[(1,) + (0,) * (space.dimension - 1)] = 1.0, 0.3
        penalty = mean = mean.ravel()
        for operator in (equations.C0**-1, equations.A, equations.C1):
            penalty = operator.action(options)(penalty)
        data = (equations.A**-1).action(options)(mean) + equations.lam * penalty
        return space.function(data), space.function(mean)

    def trace(self, given: Sensors | None, rtol: float) -> Estimate[float]:
        """The modes that the data inform, and the prior variance of all others (Lemma 5.4)."""
        sensors = None if given is None else _sine_sensors(given, self._space)
        knee = Responses(self._problem.equations(self._n, self._tau, sensors)[0]).knee
        cutoff = _TRACE_MODES_PER_KNEE**2 * max(knee, 4 * self._space.pencil.lowest)
        dimension = self._space.dimension
        modes = math.sqrt(cutoff) / math.pi * self._space.volume ** (1 / dimension)
        # Cheap modes to spare, and more for sensors, whose effect reaches the shortest waves.
        spare = {1: 8.0, 2: 1.5, 3: 1.0}[dimension] * (1 if sensors is None else 2)
        space = sine_space_like(self._finest, min(math.ceil(spare * modes), _MODES[dimension]))
        problem = self._model(space)
        observed = space.interpolate(0.0) if given is None else _sine_sensors(given, space)
        posterior = Level.of(problem, observed, self._n, self._tau).posterior
        if space.dofs**2 <= _LARGEST_DENSE_WORK:
            return Estimate(TruncatedPosterior(posterior).trace(), 0.0, True)
        inside = posterior.trace(rtol=rtol)
        return Estimate(inside.value + unresolved_trace(posterior), inside.error, inside.exact)


def _sine_sensors(sensors: Sensors, space: SineSpace) -> SineSensors:
    if sensors.correlation_root is not None:
        raise InputError("the sine basis takes no sensors with correlated errors")
    return SineSensors(space, sensors.points, sensors.values, sensors.sd)


def _for_sines(data: Data, space: SineSpace) -> Data:
    if isinstance(data, Sensors):
        return _sine_sensors(data, space)
    if isinstance(data, fem.Function):
        return lambda x: evaluate(data, x.T)
    return data
