"""The distribution of a measurement with any likelihood, whose noiseless reading is normal."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, softmax

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import checked_level, checked_threshold
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Indices
from bayes_fem.posterior.estimate import Normal
from bayes_fem.posterior.transform import Transformed

type Tails = Callable[[Array], tuple[Array, Array]]
"""Gives the probabilities of a measurement that is at most each value, and of a larger one."""

_MOST_NODES, _REACH, _STEP = 65, 9.0, 0.2
_QUANTILE_RTOL, _MOST_DOUBLINGS = 1e-5, 200


def graded_rule(centre: Array, width: Array, normal: Normal, step: float) -> tuple[Array, Array]:
    """Nodes, and log weights up to a constant, that cover a normal and resolve a narrower feature.

    They are about `step` times its `width` apart near the feature's centre, and spaced
    geometrically beyond. Both results have a row for each node and a column for each number. The
    weights lack the normal's density.
    """
    ends = normal.mean - centre + _REACH * np.multiply.outer([-1, 1], normal.sd)
    low, high = np.arcsinh(ends / width)
    low, high = np.minimum(low, -np.arcsinh(_REACH)), np.maximum(high, np.arcsinh(_REACH))
    steps = np.linspace(low, high, int(np.fmin((high - low).max() / step + 2, _MOST_NODES)))
    return centre + width * np.sinh(steps), np.log(np.cosh(steps))


def normal_scores(tails: Tails, values: Array, is_discrete: bool | np.ndarray) -> Array:
    """Quantile residuals: numbers that are standard normal if the values follow the distribution.

    A count covers a range of quantiles, and gets a point in it at random, with a fixed seed.
    """
    below, above = tails(values)
    if np.any(is_discrete):
        shares = is_discrete * np.random.default_rng(0).uniform(size=len(values))
        less, at_least = tails(values - is_discrete)
        below, above = below + shares * (less - below), above + shares * (at_least - above)
    return np.sign(above - below) * ndtri(np.maximum(np.minimum(below, above), 1e-300))


class Predictive:
    """The distribution of each of some new measurements, such as counts. It does not communicate.

    Args:
        noiseless: That of their noiseless readings.
        likelihoods, slices: That of each data set, and the place of its readings among all.
    """

    def __init__(
        self, noiseless: Normal, likelihoods: Sequence[Likelihood], slices: Sequence[slice]
    ) -> None:
        self._shape = np.shape(noiseless.mean)
        self._normal = Normal(np.ravel(noiseless.mean), np.ravel(noiseless.sd))
        self._sets = list(zip(likelihoods, slices, strict=True))
        self._is_discrete = self._each(lambda x, at: np.full(len(at), x.is_discrete))

    def __repr__(self) -> str:
        return f"Predictive(mean={self.mean}, sd={self.sd})"

    @cached_property
    def mean(self) -> Array:
        """The mean of each measurement."""
        return self._moment(0).mean.reshape(self._shape)

    @cached_property
    def sd(self) -> Array:
        """The standard deviation of each measurement, which heavy tails may make infinite."""
        is_infinite = np.isinf(self._each(lambda x, at: x.moments(at)[1]))
        variance = self._moment(0).sd ** 2 + self._moment(1).mean
        return np.sqrt(np.where(is_infinite, np.inf, variance)).reshape(self._shape)

    @property
    def median(self) -> Array:
        """The least value that has half the probability at or below it."""
        return self.quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The central interval that holds this much probability; for counts, at least as much."""
        return self.quantile((1 - checked_level(level)) / 2), self.quantile((1 + level) / 2)

    def exceedance(self, threshold: ArrayLike) -> Array:
        """The probability of a value above the threshold."""
        limits = np.broadcast_to(checked_threshold(threshold), self._shape)
        return self._tails(limits.ravel())[1].reshape(self._shape)

    def scores(self, values: Array) -> Array:
        """The quantile residuals of measured values, which are standard normal if all is right."""
        return normal_scores(self._tails, values, self._is_discrete)

    def quantile(self, probability: float) -> Array:
        """The least value that has this much probability at or below it."""
        is_whole, centre = self._is_discrete, self._each(lambda x, at: x.moments(at)[0])
        noise = self._each(lambda x, at: x.information(at)) ** -0.5
        width = np.where(is_whole, np.ceil(np.sqrt(centre.clip(1))), noise + self._normal.sd)
        centre, tolerance = np.where(is_whole, np.rint(centre), centre), _QUANTILE_RTOL * width
        low, high = centre - 2 * width, centre + 2 * width
        for _ in range(_MOST_DOUBLINGS):
            is_high, is_low = self._tails(low)[0] >= probability, self._tails(high)[0] < probability
            if not (is_high | is_low).any():
                break
            low, high = low - is_high * (high - low), high + is_low * (high - low)
        else:
            raise ConvergenceError(
                "the predicted measurements are spread too widely for a quantile"
            )
        while (high - low > np.where(is_whole, 1, tolerance) + 1e-14 * np.abs(high)).any():
            middle = np.where(is_whole, np.ceil((low + high) / 2), (low + high) / 2)
            is_enough = self._tails(middle)[0] >= probability
            low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
        return high.reshape(self._shape)

    def _tails(self, values: Array) -> tuple[Array, Array]:
        mean, sd = self._normal.mean, np.maximum(self._normal.sd, 1e-150)

        def turning(likelihood: Likelihood, own: Array) -> Array:
            guess = likelihood.first_guess(own)
            return own if guess is None else guess

        # As a function of the prediction, the probability turns from 1 to 0 around this centre.
        with np.errstate(all="ignore"):
            centre = np.nan_to_num(self._each(turning, values) - mean).clip(-8 * sd, 8 * sd)
            width = np.fmin(self._each(lambda x, at: x.information(at), mean + centre) ** -0.5, sd)
        nodes, logs = graded_rule(centre, width, Normal(0.0, sd), _STEP)
        weights = softmax(logs - (nodes / sd) ** 2 / 2, axis=0)
        both = self._each(lambda x, own, at: np.array(x.tails(own, at)), values, mean + nodes)
        below, above = (weights * both).sum(axis=1)
        return below, above

    def _moment(self, which: int) -> Transformed:
        """The mean or the variance of the measurement, as a function of the noiseless reading."""

        def function(values: Array, some: Indices) -> Array:
            found = np.empty(values.shape)
            for row, own in zip(np.atleast_2d(found), np.atleast_2d(values), strict=True):
                at = self._normal.mean.copy()
                at[some] = own
                row[:] = self._each(lambda x, at: x.moments(at)[which], at)[some]
            return np.where(np.isinf(found), 0, found)

        return Transformed(self._normal, function)

    def _each(self, function: Callable[..., Any], *arrays: Array) -> Array:
        """A function of each likelihood and its part of some arrays, by default of the means."""
        arrays = arrays or (self._normal.mean,)
        parts = [function(x, *(each[..., own] for each in arrays)) for x, own in self._sets]
        return np.concatenate(parts, axis=-1)
