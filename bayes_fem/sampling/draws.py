"""What the draws of the chains say about some numbers, and how well.

ArviZ gives the effective sample sizes and R̂. The draws may have weights. ArviZ takes none, so it
gets draws that are repeated or dropped in proportion to them.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import checked_level, checked_threshold

# So many numbers are picked by each of three measures of poor mixing.
_SUSPECTS = 24


class Weights:
    """The weights of the draws, from their logarithms of shape (chains, draws).

    Attributes:
        values: The weights, with the mean 1.
        picks: For each chain, as many of its draws again, in order and in proportion to weight.
    """

    def __init__(self, logarithms: Array) -> None:
        values = np.exp(logarithms - logarithms.max())
        self.values, count = values / values.mean(), logarithms.shape[1]
        sums = np.cumsum(np.exp(logarithms - logarithms.max(axis=1, keepdims=True)), axis=1)
        places = (np.arange(count) + 0.5) / count
        self.picks: NDArray[np.intp] = np.array([np.searchsorted(x, places * x[-1]) for x in sums])

    def of(self, rows: Array) -> "Draws":
        """The draws of some numbers, from a row for each draw in which the chains take turns."""
        chains, count = self.values.shape
        return Draws(rows.reshape(count, chains, *rows.shape[1:]).swapaxes(0, 1), self)


class Draws:
    """The sampled distribution of one number, or of each of several, with the methods of `Normal`.

    Args:
        visited: The values that the chains took, of shape (chains, draws, ...).
    """

    def __init__(self, visited: Array, weights: Weights) -> None:
        self._visited, self._weights = visited, weights

    def __repr__(self) -> str:
        return f"Draws(mean={self.mean}, error={self.error}, sd={self.sd})"

    @cached_property
    def values(self) -> Array:
        """Draws of equal weight, of shape (chains, draws, ...), as ArviZ takes them."""
        picks = self._weights.picks
        return self._visited[np.arange(len(picks))[:, None], picks]

    @cached_property
    def mean(self) -> Any:
        """The mean of each number."""
        # Measured from one of the draws, a number that never changes has no rounding error.
        first = self._visited[0, 0]
        return first + self._weighted(self._visited - first).mean(axis=(0, 1))

    @cached_property
    def error(self) -> Any:
        """The Monte Carlo standard error of the `mean`."""
        return _standard_error(self._weighted(self._visited - self.mean))

    @property
    def sd(self) -> Any:
        """The standard deviation of each number."""
        return np.sqrt(self._squares.mean)

    @property
    def sd_error(self) -> Any:
        """The Monte Carlo standard error of the `sd`."""
        return self._squares.error / np.where(self.sd > 0, 2 * self.sd, 1)

    @property
    def median(self) -> Any:
        """The median of each number."""
        return self.quantile(0.5)

    @cached_property
    def effective_draws(self) -> Any:
        """The bulk effective sample size of each number; infinite for one that never changes."""
        return _from_arviz("ess", self.values, np.inf)

    @cached_property
    def r_hat(self) -> Any:
        """The rank-normalised split R̂ of each number, which is near 1 if the chains agree."""
        return _from_arviz("rhat", self.values, 1.0)

    @cached_property
    def tail_index(self) -> Any:
        """ArviZ's Pareto k of the heavier tail of each number; 0 or less for a Gaussian.

        Moments of an order above 1 / k do not exist in such a tail. From about 1/3 on, the `mean`
        depends on rare draws, and `error` cannot cover those that the chains have not yet made.
        """
        return _from_arviz("pareto_khat", self.values, 0.0)

    def least_mixed(self) -> "Draws":
        """The draws of those of a row of numbers that seem to have mixed worst; all, if few.

        ArviZ takes a millisecond for each number. So for a field, quick versions of its
        diagnostics, without ranks, choose the nodes that it is asked about.
        """
        values = self.values
        if values.shape[-1] <= 4 * _SUSPECTS:
            return self
        centred = values - np.median(values, axis=(0, 1))
        with np.errstate(all="ignore"):
            centred /= np.abs(centred).mean(axis=(0, 1))
            scores = [_standard_error(centred) / centred.std(axis=(0, 1))]
            for each in (centred, np.abs(centred)):
                scores.append(_split(each).mean(axis=1).var(axis=0) / each.var(axis=(0, 1)))
        # A number that never changes has no score, and is sorted to the end.
        chosen = np.unique(np.argsort(-np.array(scores))[:, :_SUSPECTS])
        return Draws(self._visited[..., chosen], self._weights)

    def quantile(self, probability: Array | float) -> Any:
        """The value that has this much probability below it: one, or one for each number."""
        ordered, below = self._ordered
        after = np.clip((below < probability).sum(axis=0, keepdims=True), 1, len(ordered) - 1)
        low, high, start, end = (
            np.take_along_axis(each, after + k, axis=0)[0]
            for each in (ordered, below)
            for k in (-1, 0)
        )
        return low + np.clip((probability - start) / (end - start), 0, 1) * (high - low)

    def quantile_error(self, probability: float) -> Any:
        """The Monte Carlo standard error of a `quantile`."""
        error = self.above(self.quantile(probability)).error
        return (self.quantile(probability + error) - self.quantile(probability - error)) / 2

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval that holds this much probability."""
        low, high = ends_of(level)
        return self.quantile(low), self.quantile(high)

    def exceedance(self, threshold: ArrayLike) -> Any:
        """The probability of a value above the threshold. `above` also has its error."""
        return self.above(threshold).mean

    def above(self, threshold: ArrayLike) -> "Draws":
        """The draws of the number that is 1 above the threshold, and 0 otherwise."""
        threshold = checked_threshold(threshold)
        more = (1,) * max(np.ndim(threshold) + 2 - self._visited.ndim, 0)
        values = self._visited.reshape(*self._visited.shape[:2], *more, *self._visited.shape[2:])
        return Draws((values > threshold).astype(float), self._weights)

    def transformed(self, function: Callable[[Array], ArrayLike]) -> "Draws":
        """The distribution of a function of the numbers, such as `np.exp`.

        The function gets an array of shape (chains, draws, ...), and must keep those two axes.
        """
        values = np.asarray(function(self._visited), float)
        if values.shape[:2] != self._visited.shape[:2]:
            raise InputError("a transform must give a value for each value that it is given")
        return Draws(values, self._weights)

    @cached_property
    def _squares(self) -> "Draws":
        return Draws((self._visited - self.mean) ** 2, self._weights)

    @cached_property
    def _ordered(self) -> tuple[Array, Array]:
        """The values of each number in order, and the probability below each."""
        values = np.concatenate(self._visited)
        order = np.argsort(values, axis=0)
        shares = self._weights.values.ravel()[order] / len(values)
        return np.take_along_axis(values, order, axis=0), shares.cumsum(axis=0) - shares / 2

    def _weighted(self, values: Array) -> Array:
        return (values.T * self._weights.values.T).T


def ends_of(level: float) -> tuple[float, float]:
    """The probabilities below the ends of a central interval that holds this much probability."""
    return (1 - checked_level(level)) / 2, (1 + level) / 2


def _split(values: Array) -> Array:
    """Draws of shape (chains, draws, ...) as twice as many chains of half the length."""
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, -half:]])


def _standard_error(values: Array) -> Any:
    """The standard error of the mean of each number, from draws of shape (chains, draws, ...).

    Like ArviZ, it sums the autocovariances of split chains by Geyer's initial monotone sequence.
    ArviZ takes one number at a time, which is too slow for the nodes of a field.
    """
    halves = _split(values.reshape(*values.shape[:2], -1))
    chains, length, _ = halves.shape
    # Numbers of any size can be squared once they are scaled.
    sizes = np.abs(halves).max(axis=(0, 1))
    halves = np.ascontiguousarray((halves / np.where(sizes > 0, sizes, 1)).transpose(2, 0, 1))
    means, padded = halves.mean(axis=2), fft.next_fast_len(2 * length, real=True)
    spectra = np.abs(fft.rfft(halves - means[..., None], padded)) ** 2
    covariances = fft.irfft(spectra.mean(axis=1), padded)[:, : length - length % 2] / length
    # Chains that disagree look correlated at every lag.
    covariances += (means.var(axis=1, ddof=1) - covariances[:, 0] / length)[:, None]
    pairs = np.minimum.accumulate(covariances[:, ::2] + covariances[:, 1::2], axis=1)
    variances, count = covariances[:, 0], chains * length
    sums = np.maximum(2 * pairs.clip(0).sum(axis=1) - variances, variances / np.log10(count))
    return (sizes * np.sqrt(sums / count)).reshape(values.shape[2:])[()]


def _from_arviz(name: str, values: Array, if_constant: float) -> Any:
    """One of ArviZ's diagnostics, for each number in draws of shape (chains, draws, ...)."""
    # This import takes over a second.
    from arviz_stats.base import array_stats

    columns = np.moveaxis(values.reshape(*values.shape[:2], -1), -1, 0)
    found, varies = np.full(len(columns), if_constant), np.ptp(columns, axis=(1, 2)) != 0
    if varies.any():
        with np.errstate(all="ignore"):
            found[varies] = getattr(array_stats, name)(columns[varies])
    return found.reshape(values.shape[2:])[()]
