"""Results that carry their error."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from bayes_fem.errors import InputError
from bayes_fem.model.arrays import checked_level, checked_threshold
from bayes_fem.model.briefs import keywords
from bayes_fem.posterior.transform import GivenTransform, Transform, Transformed


@dataclass(frozen=True)
class Estimate[T]:
    """A number or a field, and its standard error.

    An exact result has the error zero: it is as accurate as the solver's tolerance allows.
    Neither covers the error that the mesh causes, which `Posterior.mesh_error` estimates.

    Attributes:
        value: The number or the field.
        error: Its standard error, in the same form.
        exact: Whether it was computed without random sampling.
        is_laplace: Whether it is an evidence by Laplace's method, whose own error is left out.
    """

    value: T
    error: T
    exact: bool
    is_laplace: bool = False

    def __repr__(self) -> str:
        if not isinstance(self.value, float) or not isinstance(self.error, float | int):
            accuracy = "exact on this mesh" if self.exact else "with a standard error"
            name = getattr(self.value, "name", None)
            return (
                f"Estimate({f'the field {name!r}' if name else 'a field'}, {accuracy}; see .value)"
            )
        if self.exact:
            label = "by Laplace's method" if self.is_laplace else "exact on this mesh"
            return f"{self.value:.8g} ({label})"
        known = np.log10(abs(self.value) / self.error) if self.value and self.error else 0
        return f"{self.value:.{int(np.clip(known + 3, 6, 16))}g} ± {self.error:.2g}"


@dataclass(frozen=True)
class Normal:
    """The normal distribution of one number, or of each of several. Nothing in it communicates.

    It does not hold the correlations between the numbers: use samples or a functional for those.

    Attributes:
        mean: The mean, as a number or an array.
        sd: The standard deviation, in the same shape.
    """

    mean: Any
    sd: Any

    def __repr__(self) -> str:
        return f"Normal({keywords(mean=self.mean, sd=self.sd)})"

    @property
    def median(self) -> Any:
        """The median, which for a Gaussian is the mean."""
        return self.mean

    @property
    def components(self) -> list[tuple[float, "Normal"]]:
        """Itself with the probability 1, as a mixture would list it."""
        return [(1.0, self)]

    def quantile(self, probability: float) -> Any:
        """The value that has this much probability below it."""
        return self.mean + float(ndtri(probability)) * self.sd

    def transformed(self, transform: GivenTransform) -> Transformed:
        """The distribution of a function of each number, such as `np.exp`."""
        return Transformed(self, Transform.of(transform).bound())

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval that holds this much probability."""
        half_width = quantile_of(level) * self.sd
        return self.mean - half_width, self.mean + half_width

    def exceedance(self, threshold: ArrayLike) -> Any:
        """The probability of a value above the threshold."""
        return ndtr(self.score(threshold))

    def score(self, threshold: ArrayLike) -> Any:
        """By how many standard deviations the mean is above the threshold."""
        excess = np.subtract(self.mean, checked_threshold(threshold))
        certain = np.where(excess > 0, np.inf, -np.inf)
        with np.errstate(over="ignore"):
            return np.divide(excess, self.sd, out=certain, where=np.greater(self.sd, 0))


def quantile_of(level: float) -> float:
    """The half width, in standard deviations, of a normal interval with this probability."""
    return float(ndtri((1 + checked_level(level)) / 2))


def checked_rtol(rtol: float) -> float:
    """A user's relative tolerance for an estimate, refused unless it lies between 0 and 1."""
    if not 0 < rtol < 1:
        raise InputError(f"rtol must lie between 0 and 1, not {rtol}")
    return rtol
