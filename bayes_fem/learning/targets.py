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
    variance: Estimate[float]
    of: Quantity = "u"
    covariates: Array | None = None
    """By which the trend adds to it."""
    is_scalar = False

    @abstractmethod
    def values(self, found: Solution) -> Array:
        """For each row of a block."""

    @abstractmethod
    def loads(self, values: Array) -> Array:
        """Those of the functionals that are its products with these values."""

    @abstractmethod
    def product(self, first: Array, second: Array) -> Array: ...


class WholeField(Target):
    def __init__(self, posterior: Posterior) -> None:
        self._space, self.variance = posterior.space, posterior.trace()

    def values(self, found: Solution) -> Array:
        return found.u

    def loads(self, values: Array) -> Array:
        return self._space.pencil.load(values)

    def product(self, first: Array, second: Array) -> Array:
        return paired(self._space, self.loads(first), second)


class LinearFunctional(Target):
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
        self._load = self._space.functional(form)

    def values(self, found: Solution) -> Array:
        return paired(self._space, self._load, found.of(self.of))[:, None]

    def loads(self, values: Array) -> Array:
        return values * self._load

    def product(self, first: Array, second: Array) -> Array:
        return np.vecdot(first, second)


class PointValues(Target):
    def __init__(self, posterior: Posterior, over: PointSensors, of: Quantity) -> None:
        self.of, self.covariates = of, over.covariates if of == "state" else None
        sd = posterior.at(over.points, of=of, covariates=self.covariates).sd
        self.variance = Estimate(float(np.mean(sd**2)), 0.0, True)
        self._probes = over.on(posterior.equations.space_of(of))

    def values(self, found: Solution) -> Array:
        return self._probes.gathered(self._probes.read(found.of(self.of)))

    def loads(self, values: Array) -> Array:
        return self._probes.spread(values[..., self._probes.owned]) / len(self._probes)

    def product(self, first: Array, second: Array) -> Array:
        return np.vecdot(first, second) / len(self._probes)


def target_of(
    posterior: Posterior,
    functional: Functional | None,
    over: PointSensors | None,
    of: Quantity,
    covariates: Sequence[Field],
) -> Target:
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
