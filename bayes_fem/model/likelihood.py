"""The fourth contract: a likelihood, which says how measured values scatter about the readings."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import ndtr

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array

type Labels = Callable[[int], str]
"""Gives the name of a reading in messages, from its index."""


class Likelihood(ABC):
    """The distribution of the measured `values`, given the `predicted` readings of the state.

    Both are arrays with an entry for every reading, and are the same on all ranks. The prediction
    includes any trend. No method communicates.

    `misfit`, `gradient` and `weights` are enough for a posterior. The evidence and fits also need
    `log_densities`, simulating needs `draw`, and judging or predicting measurements needs `tails`
    and `moments`. For those four, the predictions may have leading axes.

    Attributes:
        has_scale: Whether it has a noise level, which `with_scale` sets.
        is_discrete: Whether the values are whole numbers.
        discounts_outliers: Whether a far value pulls less than a near one. The posterior may then
            have several modes, so the search begins with a wider `scale`.
    """

    has_scale = False
    is_discrete = False
    discounts_outliers = False

    @abstractmethod
    def misfit(self, values: Array, predicted: Array) -> float:
        """The negative log likelihood, up to a constant that does not depend on the prediction."""

    @abstractmethod
    def gradient(self, values: Array, predicted: Array) -> Array:
        """The derivative of the misfit with respect to each predicted reading."""

    @abstractmethod
    def weights(self, values: Array, predicted: Array) -> Array:
        """A positive precision for each reading: its second derivative, or Fisher's information."""

    def curvature(self, values: Array, predicted: Array) -> Array:
        """The second derivative of the misfit, of either sign. By default it is the `weights`."""
        return self.weights(values, predicted)

    def log_densities(self, values: Array, predicted: Array) -> Array:
        """The log probability or log density of each value, with all its constants."""
        self._refuse("log_densities")

    def tails(self, values: Array, predicted: Array) -> tuple[Array, Array]:
        """The probabilities of a measurement that is at most each value, and of a larger one."""
        self._refuse("tails")

    def moments(self, predicted: Array) -> tuple[Array, Array]:
        """The mean and the variance of each measurement."""
        self._refuse("moments")

    def draw(self, predicted: Array, generator: np.random.Generator) -> Array:
        """A random measurement for each prediction."""
        self._refuse("draw")

    def information(self, predicted: Array) -> Array:
        """The `weights` to expect of measurements that have not been made yet."""
        return self.weights(self.moments(predicted)[0], predicted)

    def first_guess(self, values: Array) -> Array | None:
        """Predictions that suit the values, if those are better to start from than the prior's."""
        return None

    def open_ends(self, values: Array) -> Array:
        """−1 or 1 for a value that only gets likelier as its prediction falls or rises; else 0."""
        return np.zeros(len(values))

    def checked(self, count: int, label: Labels) -> Self:
        """The likelihood of `count` readings; `InputError` if its own numbers do not suit them."""
        return self

    def require_possible(self, values: Array, label: Labels) -> None:
        """Refuse a value that no prediction could give, under its label."""
        return

    @property
    def scale(self) -> Array | None:
        """The noise level of each reading. It is None if there is none, or it is left to n."""
        return None

    def with_scale(self, scale: Array | None) -> Self:
        """The same likelihood with another noise level for each reading."""
        raise InputError(f"a {type(self).__name__} likelihood has no noise level to set or to fit")

    def gaussian_at(self, values: Array, predicted: Array) -> tuple[Array, "GaussianLikelihood"]:
        """Values with Gaussian errors that give the same gradient and weights at the prediction."""
        weights = self.weights(values, predicted)
        shifted = predicted - self.gradient(values, predicted) / weights
        return shifted, GaussianLikelihood(weights**-0.5)

    def gaussian_for_outliers(
        self, values: Array, predicted: Array
    ) -> tuple[Array, "GaussianLikelihood"]:
        """Values with Gaussian errors that are as many sd from the prediction as these deserve."""
        return self.gaussian_at(values, predicted)

    def _refuse(self, method: str) -> NoReturn:
        raise InputError(
            f"this needs the method `{method}` of the likelihood {type(self).__name__}"
        )


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Likelihood):
    """Gaussian errors. The posterior of a linear model is then Gaussian too, and exact.

    Attributes:
        sd: That of each error. None means that a precision n is given when conditioning.
        correlation_root: The lower Cholesky factor of their correlation; None if independent.
    """

    sd: Array | None = None
    correlation_root: Array | None = None
    has_scale = True

    def misfit(self, values: Array, predicted: Array) -> float:
        standard = self.decorrelated((predicted - values) / self._sizes(values))
        return float(standard @ standard) / 2

    def gradient(self, values: Array, predicted: Array) -> Array:
        standard = self.decorrelated((predicted - values) / self._sizes(values))
        return self.decorrelated(standard, transposed=True) / self._sizes(values)

    def weights(self, values: Array, predicted: Array) -> Array:
        return self._sizes(values) ** -2

    def log_densities(self, values: Array, predicted: Array) -> Array:
        """That of each value alone, whatever the correlation."""
        sd = self._sizes(values)
        return -(((values - predicted) / sd) ** 2) / 2 - np.log(sd * math.sqrt(math.tau))

    def tails(self, values: Array, predicted: Array) -> tuple[Array, Array]:
        scores = (values - predicted) / self._sizes(values)
        return ndtr(scores), ndtr(-scores)

    def moments(self, predicted: Array) -> tuple[Array, Array]:
        return predicted, np.broadcast_to(self._sizes(predicted) ** 2, predicted.shape)

    def draw(self, predicted: Array, generator: np.random.Generator) -> Array:
        normals, root = generator.standard_normal(predicted.shape), self.correlation_root
        return predicted + self._sizes(predicted) * (normals if root is None else normals @ root.T)

    @property
    def scale(self) -> Array | None:
        return self.sd

    def with_scale(self, scale: Array | None) -> Self:
        return replace(self, sd=scale)

    def gaussian_at(self, values: Array, predicted: Array) -> tuple[Array, "GaussianLikelihood"]:
        return values, self

    def decorrelated(self, columns: Array, transposed: bool = False) -> Array:
        """L⁻¹, or its transpose, times some columns, where LLᵀ is the correlation of the errors."""
        if self.correlation_root is None:
            return columns
        return solve_triangular(self.correlation_root, columns, trans=int(transposed), lower=True)

    def _sizes(self, values: Array) -> Array:
        return np.ones(values.shape[-1]) if self.sd is None else self.sd
