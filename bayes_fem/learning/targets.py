"""What a design is to make certain: a vector that is linear in u and in the trend's coefficients.

Its variance is the expected square of its distance from its mean, in the target's own product.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import PointSensors, are_sensors
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import paired
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.prediction import Prediction
from bayes_fem.solvers.equations import Quantity, Solution


class Target(ABC):
    """A vector whose variance a design lowers. Creating it and its methods are collective.

    Attributes:
        variance: Its variance before any new sensor.
        of: Whether it is made from u or from the state.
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
    """The field u with the L² product, so that the variance is the trace of the covariance."""

    def __init__(self, posterior: Posterior) -> None:
        self._space, self.variance = posterior.space, posterior.trace()

    def values(self, found: Solution) -> Array:
        return found.u

    def duals(self, values: Array) -> Array:
        return self._space.apply_mass(values)

    def product(self, first: Array, second: Array) -> Array:
        return paired(self._space, self.duals(first), second)


class LinearFunctional(Target):
    """A linear form of u or the state. `trend` has a field for each covariate that adds to it."""

    is_scalar = True

    def __init__(
        self, posterior: Posterior, form: Functional, of: Quantity, trend: Sequence[Field]
    ) -> None:
        self.of, self._space = of, posterior.equations.space_of(of)
        if len(trend):
            if of != "state" or len(trend) != len(posterior.trend.mean):
                raise InputError("`covariates` add to the state, and need a field for each")
            self.covariates = np.array([[self._space.functional_of(form, each) for each in trend]])
        found = (Prediction(posterior, trend) if len(trend) else posterior).functional(form, of=of)
        self.variance = Estimate(float(found.sd**2), 0.0, True)
        self._dual = self._space.functional(form)

    def values(self, found: Solution) -> Array:
        return paired(self._space, self._dual, found.of(self.of))[:, None]

    def duals(self, values: Array) -> Array:
        return values * self._dual

    def product(self, first: Array, second: Array) -> Array:
        return np.vecdot(first, second)


class PointValues(Target):
    """The values of u or the state at the points of `over`, with their mean variance."""

    def __init__(self, posterior: Posterior, over: PointSensors, of: Quantity) -> None:
        self.of, self.covariates = of, over.covariates if of == "state" else None
        sd = posterior.at(over.points, of=of, covariates=self.covariates).sd
        self.variance = Estimate(float(np.mean(sd**2)), 0.0, True)
        self._observation = over.observation.on(posterior.equations.space_of(of))

    def values(self, found: Solution) -> Array:
        return self._observation.gathered(self._observation.apply(found.of(self.of)))

    def duals(self, values: Array) -> Array:
        return self._observation.apply_adjoint(values[..., self._observation.owned]) / len(
            self._observation
        )

    def product(self, first: Array, second: Array) -> Array:
        return np.vecdot(first, second) / len(self._observation)


def target_of(
    posterior: Posterior,
    functional: Functional | None,
    over: PointSensors | None,
    of: Quantity,
    covariates: Sequence[Field],
) -> Target:
    """The target that these arguments of `design` ask for, under a posterior. Collective."""
    if over is not None:
        if functional is not None or not are_sensors(over):
            raise InputError(
                "`over` takes Sensors, such as Sensors(space, points), and no functional"
            )
        return PointValues(posterior, over, of)
    if functional is not None:
        return LinearFunctional(posterior, functional, of, covariates)
    if of != "u":
        raise InputError(
            "the total variance is that of u: for the state, give a functional or `over`"
        )
    return WholeField(posterior)
