"""The fourth contract: a likelihood, which says how measured values scatter about the readings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from bayes_fem.linalg.matrix import Array


class Likelihood(ABC):
    """The distribution of the measured `values`, given the `predicted` readings of the state.

    Both are arrays with an entry for every reading, and are the same on all ranks. The prediction
    includes any trend. No method communicates.
    """

    @abstractmethod
    def misfit(self, values: Array, predicted: Array) -> float:
        """The negative log likelihood, up to a constant that does not depend on the prediction."""

    @abstractmethod
    def gradient(self, values: Array, predicted: Array) -> Array:
        """The derivative of the misfit with respect to each predicted reading."""

    @abstractmethod
    def weights(self, values: Array, predicted: Array) -> Array:
        """A positive precision for each reading: its second derivative, or Fisher's information."""

    def gaussian_at(self, values: Array, predicted: Array) -> tuple[Array, "GaussianLikelihood"]:
        """Values with Gaussian errors that give the same gradient and weights at the prediction."""
        weights = self.weights(values, predicted)
        shifted = predicted - self.gradient(values, predicted) / weights
        return shifted, GaussianLikelihood(weights**-0.5)


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Likelihood):
    """Gaussian errors. The posterior of a linear model is then Gaussian too, and exact.

    Attributes:
        sd: That of each error. None means that a precision n is given when conditioning.
        correlation_root: The lower Cholesky factor of their correlation; None if independent.
    """

    sd: Array | None = None
    correlation_root: Array | None = None

    def misfit(self, values: Array, predicted: Array) -> float:
        standard = self.decorrelated((predicted - values) / self._sizes(values))
        return float(standard @ standard) / 2

    def gradient(self, values: Array, predicted: Array) -> Array:
        standard = self.decorrelated((predicted - values) / self._sizes(values))
        return self.decorrelated(standard, transposed=True) / self._sizes(values)

    def weights(self, values: Array, predicted: Array) -> Array:
        return self._sizes(values) ** -2

    def gaussian_at(self, values: Array, predicted: Array) -> tuple[Array, "GaussianLikelihood"]:
        return values, self

    def decorrelated(self, columns: Array, transposed: bool = False) -> Array:
        """L⁻¹, or its transpose, times some columns, where LLᵀ is the correlation of the errors."""
        if self.correlation_root is None:
            return columns
        return solve_triangular(self.correlation_root, columns, trans=int(transposed), lower=True)

    def _sizes(self, values: Array) -> Array:
        return np.ones(len(values)) if self.sd is None else self.sd
