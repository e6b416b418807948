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
from bayes_fem.studies.hierarchy import RTOL, Level, Observed, ProblemFactory
from bayes_fem.studies.resolution import highest_wavenumber
from bayes_fem.studies.scope import field_equations, paper_model

# The reference has so many modes along each side of a cube of the domain's volume.
_MODES = {1: 4096, 2: 192, 3: 48}
# At this multiple of the crossover wavenumber, the data change a mode's variance by about 1e-5.
_TRACE_MODES_PER_CROSSOVER = 4.0
_LARGEST_DENSE_WORK = 2e6


def sine_space_like(space: Space, modes: int | None = None) -> SineSpace:
    """The sine basis of the box that a mesh fills. Collective.

    Args:
        space: Its mesh must fill an interval, rectangle or box.
        modes: How many a cube of the same volume would have along a side. The default is ample for
            a reference solution.
    """
    dimension, x = space.dimension, space.mesh.geometry.x
    low = space.comm.allreduce(x.min(axis=0, initial=np.inf), op=np.minimum)[:dimension]
    high = space.comm.allreduce(x.max(axis=0, initial=-np.inf), op=np.maximum)[:dimension]
    if not math.isclose(math.prod(high - low), space.volume, rel_tol=1e-9):
        raise InputError("the sine basis needs a mesh that fills an interval, rectangle or box")
    per_length = (modes or _MODES[dimension]) / space.volume ** (1 / dimension)
    return SineSpace(np.ceil(per_length * (high - low) - 1e-6).astype(int).tolist(), [low, high])


class SpectralReference:
    """Solves a problem in so large a sine basis that the results stand for the continuum's.

    Creating it and calling its methods is collective.

    Args:
        finest: The finest space of the study. Its mesh must fill a box.
        model: Builds the problem on a `SineSpace`.
        n: The precision of the noise; None for sensors with their own sd.
        tau: The scale of the prior.
    """

    def __init__(self, finest: Space, model: ProblemFactory, n: float | None, tau: float) -> None:
        self._finest, self._model, self._n, self._tau = finest, model, n, tau
        self._space = sine_space_like(finest)
        self._problem = model(self._space).with_options(rtol=RTOL / 10)

    def mean(self, data: Observed) -> SineSeries:
        """The posterior mean for an observed field or `Sensors`."""
        converted = _for_sines(data, self._space)
        return Level.of(self._problem, converted, self._n, self._tau).posterior.mean

    def simulated(self, truth: FieldLike, seed: int) -> tuple[SineSeries, SineSeries]:
        """Simulated data, and their noise, cut off below the modes that the finest mesh aliases."""
        space = self._space
        noise = self._problem.simulate(space.function(np.zeros(space.dofs)), n=self._n, seed=seed)
        is_resolved = space.eigenvalues <= (math.pi * highest_wavenumber(self._finest) / 2) ** 2
        resolved = noise.coefficients.ravel() * is_resolved
        state = self._problem.forward(_for_sines(truth, space)).coefficients.ravel()
        return space.function(state + resolved), space.function(resolved)

    def manufactured(self) -> tuple[SineSeries, SineSeries]:
        """The data A⁻¹m + λ C1 A C0⁻¹m, and their posterior mean m: a sum of two sines."""
        space, options = self._space, self._problem.options
        A, C0, C1 = paper_model(self._problem, "a manufactured solution")
        lam = field_equations(self._problem, self._n, self._tau).lam
        mean = np.zeros(space.modes)
        mean[(0,) * space.dimension], mean[(1,) + (0,) * (space.dimension - 1)] = 1.0, 0.3
        penalty = mean = mean.ravel()
        for operator in (C0**-1, A, C1):
            penalty = operator.action(options)(penalty)
        data = (A**-1).action(options)(mean) + lam * penalty
        return space.function(data), space.function(mean)

    def trace(self, given: Sensors | None, rtol: float) -> Estimate[float]:
        """tr C for the given sensors, or for a field if there are none.

        Modes far beyond the crossover keep their prior variance, as in Lemma 5.4. `rtol` is the
        standard error allowed if the part of the others has to be estimated.
        """
        if given is None:
            equations = field_equations(self._problem, self._n, self._tau)
        else:
            sensors = _sine_sensors(given, self._space)
            equations = self._problem.linear_problem(sensors, n=self._n, tau=self._tau).equations
        assert equations.structure is not None
        crossover = Responses(equations.structure).crossover
        cutoff = _TRACE_MODES_PER_CROSSOVER**2 * max(
            crossover, 4 * equations.structure.laplacian.pencil.lowest
        )
        dimension = self._space.dimension
        modes = math.sqrt(cutoff) / math.pi * self._space.volume ** (1 / dimension)
        # Spare modes are added where they are cheap, and more for sensors, which affect all modes.
        spare = {1: 8.0, 2: 1.5, 3: 1.0}[dimension] * (1 if given is None else 2)
        space = sine_space_like(self._finest, min(math.ceil(spare * modes), _MODES[dimension]))
        problem = self._model(space)
        observed = space.interpolate(0.0) if given is None else _sine_sensors(given, space)
        posterior = Level.of(problem, observed, self._n, self._tau).posterior
        if space.dofs**2 <= _LARGEST_DENSE_WORK:
            return Estimate(TruncatedPosterior(posterior).trace(), 0.0, True)
        inside = posterior.trace(rtol=rtol)
        return Estimate(inside.value + unresolved_trace(posterior), inside.error, inside.exact)


def _sine_sensors(sensors: Sensors, space: SineSpace) -> SineSensors:
    if sensors.errors.correlation_root is not None:
        raise InputError("the sine basis takes no sensors with correlated errors")
    return SineSensors(space, sensors.points, sensors.values, sensors.sd)


def _for_sines(data: Observed, space: SineSpace) -> Observed:
    if isinstance(data, Sensors):
        return _sine_sensors(data, space)
    if isinstance(data, fem.Function):
        return lambda x: evaluate(data, x.T)
    return data
