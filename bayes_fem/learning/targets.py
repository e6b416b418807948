"""What a design is to make certain: a vector that is linear in u and in the trend's coefficients.

Its variance is the expected square of its distance from its mean, in the target's own product.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import are_measurements, are_sensors
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Data
from bayes_fem.model.forward import Of
from bayes_fem.model.joined_data import JoinedData, data_list
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.prediction import Prediction
from bayes_fem.posterior.traces import USUAL_PROBES, estimate_traces
from bayes_fem.posterior.view import View
from bayes_fem.solvers.equations import Quantity, Solution

_TRACE_RTOL = 0.005


class Target(ABC):
    """A vector whose variance a design lowers. Creating it and its methods are collective.

    Attributes:
        variance: Its variance before any new sensor.
        of: The block of the solutions that it is made from.
        covariates: Of shape (entries, p): the trend adds `covariates @ β`. None if it adds nothing.
        is_scalar: Whether it has one entry, so that one solve gives its covariance with everything.
    """

    variance: Estimate[float]
    of: Quantity = "u"
    covariates: Array | None = None
    is_scalar = False

    @abstractmethod
    def values(self, found: Solution) -> Array:
        """The target's entries, of shape (rows, entries), for each row of a block of solutions."""

    @abstractmethod
    def duals(self, values: Array) -> Array:
        """For each row of entries, the dual vector of the target's product with that row."""

    @abstractmethod
    def product(self, first: Array, second: Array) -> Array:
        """The inner product of rows of entries, along the last axis; the same on all ranks."""


class WholeField(Target):
    """A field with the L² product, so that the variance is the trace of its covariance."""

    def __init__(self, posterior: Posterior, of: Of) -> None:
        marginal = posterior.marginal(of)
        self.of, self._space, self._map = (
            marginal.view.block,
            marginal.space,
            marginal.map(USUAL_PROBES),
        )
        self.variance = posterior.trace() if marginal.view == View("u") else self._trace(posterior)

    def values(self, found: Solution) -> Array:
        return self._map.apply(found.of(self.of))

    def duals(self, values: Array) -> Array:
        return self._map.apply_adjoint(self._space.apply_mass(values))

    def product(self, first: Array, second: Array) -> Array:
        return paired(self._space, self._space.apply_mass(first), second)

    def _trace(self, posterior: Posterior) -> Estimate[float]:
        options = posterior.problem.options.for_solves(USUAL_PROBES)
        covariance = Covariance(posterior.equations, posterior.n, options)

        def form(probes: Array) -> tuple[Array, Array]:
            found = covariance.respond(self.duals(probes), self.of)
            return np.reshape(np.asarray(found.quadratic_forms), (-1, 1)), self.values(found)

        trace = estimate_traces(self._space, form, options, _TRACE_RTOL, 0)[0]
        if not len(posterior.trend.mean):
            return trace
        effects = self.values(posterior.trend.effects)
        return replace(trace, value=trace.value + float(self.product(effects, effects).sum()))


class LinearFunctional(Target):
    """A linear form of a field. `trend` has a field for each covariate that adds to the state."""

    is_scalar = True

    def __init__(
        self, posterior: Posterior, form: Functional, of: Of, trend: Sequence[Field]
    ) -> None:
        marginal = posterior.marginal(of)
        self.of, self._space = marginal.view.block, marginal.space
        if len(trend):
            if of != "state" or len(trend) != len(posterior.trend.mean):
                raise InputError("`covariates` add to the state, and need a field for each")
            self.covariates = np.array([[self._space.functional_of(form, each) for each in trend]])
        found = (Prediction(posterior, trend) if len(trend) else posterior).functional(form, of=of)
        self.variance = Estimate(float(found.sd**2), 0.0, True)
        self._dual = marginal.map(1).apply_adjoint(self._space.functional(form)[None])[0]

    def values(self, found: Solution) -> Array:
        return paired(self._space, self._dual, found.of(self.of))[:, None]

    def duals(self, values: Array) -> Array:
        return values * self._dual

    def product(self, first: Array, second: Array) -> Array:
        return np.vecdot(first, second)


class Readings(Target):
    """What some data would read without their errors, with the mean variance of that."""

    def __init__(self, posterior: Posterior, sets: Sequence[Data]) -> None:
        problem, self.covariates = posterior.problem, JoinedData(sets).covariates
        self.variance = Estimate(float(np.mean(posterior.predict(sets).sd ** 2)), 0.0, True)
        self.of, self._observation = problem.joined(problem.views.readings(sets))

    def values(self, found: Solution) -> Array:
        return self._observation.gathered(self._observation.apply(found.of(self.of)))

    def duals(self, values: Array) -> Array:
        observation = self._observation
        return observation.apply_adjoint(values[..., observation.owned]) / len(observation)

    def product(self, first: Array, second: Array) -> Array:
        return np.vecdot(first, second) / len(self._observation)


def target_of(
    posterior: Posterior,
    functional: Functional | None,
    over: Data | Sequence[Data] | None,
    of: Of | None,
    covariates: Sequence[Field],
) -> Target:
    """The target that these arguments of `design` ask for, under a posterior. Collective."""
    if over is None:
        of = "u" if of is None else of
        is_whole = functional is None
        return (
            WholeField(posterior, of)
            if is_whole
            else LinearFunctional(posterior, functional, of, covariates)
        )
    if functional is not None or not are_measurements(over):
        raise InputError("`over` takes Sensors, such as Sensors(space, points), and no functional")
    if of is None and _are_places_of_u(posterior, over):
        of = "u"
    sets = [each if of is None else each.reading(of) for each in data_list(over, "`over` takes")]
    if of == "u" and posterior.problem.reads_own_state:
        for each in sets:
            each.covariates = None
    return Readings(posterior, sets)


def _are_places_of_u(posterior: Posterior, over: object) -> bool:
    """Whether these are plain sensors on the space of u, which only stand for their points."""
    if not are_sensors(over) or over.of != "state" or not over.observation.reads_points:
        return False
    return posterior.problem.views.model.has_state and over.space.whole == posterior.space.whole
