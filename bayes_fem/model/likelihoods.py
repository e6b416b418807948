"""The likelihoods for outliers, for counts, and for successes in trials."""

import copy
import math
from abc import abstractmethod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayes_fem.errors import InputError, positive
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array
from bayes_fem.model.briefs import keywords
from bayes_fem.model.likelihood import GaussianLikelihood, Labels, Likelihood

# A count's weight vanishes at an extreme prediction. These floors, the second as a share of the
# gradient, keep its Gaussian stand-in finite, and are too low to change a posterior.
_LEAST_WEIGHT, _LEAST_SHARE = 1e-14, 1e-7
# Past this logarithm of an expected count the misfit overflows, but gradient and weights do not.
_LARGEST_LOG = 300.0
_LARGEST_COUNT = 2.0**53


class Student(Likelihood):
    """Errors with Student's t distribution, whose heavy tails discount outliers.

    Args:
        scale: One number, or one for each reading. Ordinary errors are about this large. Without
            it the scale is 1/√n for the n given when conditioning, or is fitted.
        dof: The degrees of freedom ν. Fewer give heavier tails, and many give Gaussian errors.
    """

    has_scale = True
    discounts_outliers = True

    def __init__(self, scale: ArrayLike | None = None, dof: float = 4.0) -> None:
        self.dof = positive(dof, "Student's degrees of freedom")
        self._scale = None if scale is None else _numbers(scale, "scale")

    def __repr__(self) -> str:
        return f"Student({keywords(scale=self._scale, dof=self.dof)})"

    def checked(self, count: int, label: Labels) -> Self:
        if self._scale is None:
            return self
        return self.with_scale(_positive_each(self._scale, "scale", count, label))

    @property
    def scale(self) -> Array | None:
        return self._scale

    def with_scale(self, scale: Array | None) -> Self:
        changed = copy.copy(self)
        changed._scale = scale
        return changed

    def misfit(self, values: Array, predicted: Array) -> float:
        return float(self._misfits(values, predicted).sum())

    def gradient(self, values: Array, predicted: Array) -> Array:
        reach = np.hypot(self._width, predicted - values)
        return (self.dof + 1) * (predicted - values) / reach / reach

    def weights(self, values: Array, predicted: Array) -> Array:
        """The weights of reweighted least squares, scaled so that their mean is Fisher's.

        The second derivative is negative at an outlier, and Fisher's information alone would count
        one in full. These weights give the right sd for many readings of one value, and nearly the
        right evidence for a reading that alone determines its value.
        """
        reach = np.hypot(self._width, predicted - values)
        return ((self.dof + 1) / np.minimum(reach, 1e100 * self._width)) ** 2 / (self.dof + 3)

    def curvature(self, values: Array, predicted: Array) -> Array:
        reach = np.hypot(self._width, predicted - values)
        return (self.dof + 1) * (2 * (self._width / reach) ** 2 - 1) / reach / reach

    def log_densities(self, values: Array, predicted: Array) -> Array:
        constant = np.log(self._width) + special.betaln(self.dof / 2, 0.5)
        return -self._misfits(values, predicted) - constant

    def tails(self, values: Array, predicted: Array) -> tuple[Array, Array]:
        scores = (values - predicted) / self._sizes
        beyond = special.stdtr(self.dof, -np.abs(scores))
        return np.where(scores < 0, beyond, 1 - beyond), np.where(scores < 0, 1 - beyond, beyond)

    def moments(self, predicted: Array) -> tuple[Array, Array]:
        """The centre, and a variance that is infinite for ν ≤ 2."""
        variance = self._width**2 / (self.dof - 2) if self.dof > 2 else math.inf
        return predicted, np.broadcast_to(variance, predicted.shape)

    def draw(self, predicted: Array, generator: np.random.Generator) -> Array:
        return predicted + self._sizes * generator.standard_t(self.dof, predicted.shape)

    def information(self, predicted: Array) -> Array:
        return np.broadcast_to((self.dof + 1) / (self.dof + 3) / self._sizes**2, predicted.shape)

    def first_guess(self, values: Array) -> Array:
        """The values themselves, as if none were an outlier."""
        return values

    def gaussian_for_outliers(
        self, values: Array, predicted: Array
    ) -> tuple[Array, GaussianLikelihood]:
        """The values themselves, so that the readings which it discounts are the outliers."""
        return values, GaussianLikelihood(self.information(predicted) ** -0.5)

    def _misfits(self, values: Array, predicted: Array) -> Array:
        ratios = np.abs(predicted - values) / self._width
        # Neither the square of a huge ratio nor the rounding of a tiny one may show.
        large, small = np.maximum(ratios, 1), np.minimum(ratios, 1)
        return (self.dof + 1) * (np.log(large) + np.log1p((small / large) ** 2) / 2)

    @property
    def _sizes(self) -> Array | float:
        return 1.0 if self._scale is None else self._scale

    @property
    def _width(self) -> Array | float:
        return math.sqrt(self.dof) * self._sizes


class _Counts(Likelihood):
    """Whole numbers with their canonical link. The misfit is half the deviance."""

    is_discrete = True

    @abstractmethod
    def _misfits(self, values: Array, predicted: Array) -> Array:
        """Half the deviance of each value."""

    def misfit(self, values: Array, predicted: Array) -> float:
        with np.errstate(over="ignore"):
            return float(self._misfits(values, predicted).sum())

    def gradient(self, values: Array, predicted: Array) -> Array:
        return self.moments(predicted)[0] - values

    def curvature(self, values: Array, predicted: Array) -> Array:
        return self.moments(predicted)[1]

    def weights(self, values: Array, predicted: Array) -> Array:
        floor = _LEAST_WEIGHT + _LEAST_SHARE * np.abs(self.gradient(values, predicted))
        return np.maximum(self.curvature(values, predicted), floor)

    def gaussian_for_outliers(
        self, values: Array, predicted: Array
    ) -> tuple[Array, GaussianLikelihood]:
        """Those with the same gradient and the same deviance, which is fair to rare events."""
        deviances, slopes = 2 * self._misfits(values, predicted), self.gradient(values, predicted)
        is_off = deviances > 1e-8
        secants = slopes**2 / np.where(is_off, deviances, 1)
        weights = np.where(is_off, secants, self.weights(values, predicted))
        return predicted - slopes / weights, GaussianLikelihood(weights**-0.5)

    def require_possible(self, values: Array, label: Labels) -> None:
        is_wrong = (values < 0) | (values != np.rint(values))
        _refuse_first(is_wrong, values, "a count must be a whole number, at least 0", label)


class Poisson(_Counts):
    """Counts with the expected value exposure × exp(reading), so a reading is a log rate.

    Args:
        exposure: The time, area or population behind each count: one number, or one for each.
    """

    def __init__(self, exposure: ArrayLike = 1.0) -> None:
        self.exposure = _numbers(exposure, "exposure")

    def __repr__(self) -> str:
        return f"Poisson({keywords(exposure=self.exposure)})"

    def checked(self, count: int, label: Labels) -> Self:
        changed = copy.copy(self)
        changed.exposure = _positive_each(self.exposure, "exposure", count, label)
        return changed

    def log_densities(self, values: Array, predicted: Array) -> Array:
        return -self._misfits(values, predicted) - _stirling_rest(values)

    def tails(self, values: Array, predicted: Array) -> tuple[Array, Array]:
        shape, mean = np.maximum(np.floor(values) + 1, 0), self.moments(predicted)[0] + 1e-300
        return special.gammaincc(shape, mean), special.gammainc(shape, mean)

    def moments(self, predicted: Array) -> tuple[Array, Array]:
        mean = np.exp(np.minimum(predicted + np.log(self.exposure), _LARGEST_LOG))
        return mean, mean

    def draw(self, predicted: Array, generator: np.random.Generator) -> Array:
        if (mean := self.moments(predicted)[0]).max(initial=0) > _LARGEST_COUNT:
            raise InputError(
                f"an expected count of {mean.max():.3g} is too large to simulate: a reading is "
                "the logarithm of the rate"
            )
        return generator.poisson(mean).astype(float)

    def first_guess(self, values: Array) -> Array:
        return np.log((values + 0.5) / self.exposure)

    def open_ends(self, values: Array) -> Array:
        return -1.0 * (values == 0)

    def _misfits(self, values: Array, predicted: Array) -> Array:
        return _half_deviances(values, predicted + np.log(self.exposure))


class Binomial(_Counts):
    """Successes in trials with the probability 1 / (1 + exp(−reading)), so a reading is a logit.

    Args:
        trials: One whole number, or one for each reading. With 1, the values are 0 or 1.
        offset: A known term that adds to the logits: one number, or one for each reading.
    """

    def __init__(self, trials: ArrayLike = 1, offset: ArrayLike = 0.0) -> None:
        self.trials, self.offset = _numbers(trials, "trials"), _numbers(offset, "offset")

    def __repr__(self) -> str:
        return f"Binomial({keywords(trials=self.trials)})"

    def checked(self, count: int, label: Labels) -> Self:
        changed = copy.copy(self)
        changed.trials = trials = _positive_each(self.trials, "number of trials", count, label)
        changed.offset = _one_each(self.offset, "offset", count, label)
        _refuse_first(trials != np.rint(trials), trials, "the trials must be a whole number", label)
        return changed

    def require_possible(self, values: Array, label: Labels) -> None:
        super().require_possible(values, label)
        _refuse_first(
            values > self.trials, values, "the successes must be at most the trials", label
        )

    def gradient(self, values: Array, predicted: Array) -> Array:
        # This form keeps its digits where the probability is near 1.
        logits = predicted + self.offset
        return (self.trials - values) * special.expit(logits) - values * special.expit(-logits)

    def log_densities(self, values: Array, predicted: Array) -> Array:
        rests = _stirling_rest(values) + _stirling_rest(self.trials - values)
        return _stirling_rest(self.trials) - rests - self._misfits(values, predicted)

    def tails(self, values: Array, predicted: Array) -> tuple[Array, Array]:
        logits, most = predicted + self.offset, np.floor(values)
        inside = np.clip(most, 0, self.trials - 1)
        failures, is_inside = self.trials - inside, most == inside
        below = special.betainc(failures, inside + 1, special.expit(-logits))
        above = special.betainc(inside + 1, failures, special.expit(logits))
        return np.where(is_inside, below, most >= 0), np.where(is_inside, above, most < 0)

    def moments(self, predicted: Array) -> tuple[Array, Array]:
        mean = self.trials * special.expit(predicted + self.offset)
        return mean, mean * special.expit(-predicted - self.offset)

    def draw(self, predicted: Array, generator: np.random.Generator) -> Array:
        chances = special.expit(predicted + self.offset)
        return generator.binomial(self.trials.astype(np.int64), chances).astype(float)

    def first_guess(self, values: Array) -> Array:
        return np.log((values + 0.5) / (self.trials - values + 0.5)) - self.offset

    def open_ends(self, values: Array) -> Array:
        return 1.0 * (values == self.trials) - (values == 0)

    def _misfits(self, values: Array, predicted: Array) -> Array:
        logits, log_trials = predicted + self.offset, np.log(self.trials)
        of_successes = _half_deviances(values, log_trials + special.log_expit(logits))
        failures = self.trials - values
        return of_successes + _half_deviances(failures, log_trials + special.log_expit(-logits))


def _half_deviances(counts: Array, log_means: Array) -> Array:
    """μ − y − y log(μ / y), in a form that keeps its digits for huge counts y."""
    excess = log_means - np.log(np.maximum(counts, 1))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(counts > 0, counts * (np.expm1(excess) - excess), np.exp(log_means))


def _stirling_rest(counts: Array) -> Array:
    """log y! − y log y + y, by Stirling's series where those terms would cancel."""
    large = np.maximum(counts, 1)
    series = np.log(math.tau * large) / 2 + (1 - large**-2.0 / 30) / (12 * large)
    direct = special.gammaln(counts + 1) - special.xlogy(counts, counts) + counts
    return np.where(counts > 100, series, direct)


def _numbers(given: ArrayLike, name: str) -> Array:
    return real_array(given, f"the likelihood's {name} must be real numbers")


def _one_each(numbers: Array, name: str, count: int, label: Labels) -> Array:
    if numbers.ndim and numbers.size != count:
        raise InputError(
            f"expected one {name}, or one for each of the {count} readings, not shape "
            f"{numbers.shape}"
        )
    each = np.broadcast_to(numbers.flatten(), count)
    _refuse_first(~np.isfinite(each), each, f"the {name} must be finite", label)
    return each


def _positive_each(numbers: Array, name: str, count: int, label: Labels) -> Array:
    each = _one_each(numbers, name, count, label)
    _refuse_first(each <= 0, each, f"the {name} must be positive", label)
    return each


def _refuse_first(is_wrong: np.ndarray, numbers: Array, requirement: str, label: Labels) -> None:
    if is_wrong.any():
        first = int(np.argmax(is_wrong))
        raise InputError(f"{label(first)}: {requirement}, not {numbers[first]:.10g}")
