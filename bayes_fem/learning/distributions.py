"""Distributions of numbers that are not normal: a hyperparameter, and mixtures over them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize.elementwise import find_root

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import checked_level
from bayes_fem.posterior.estimate import Normal, quantile_of
from bayes_fem.posterior.transform import GivenTransform, Transform, Transformed

_TABLE_SIZE = 4000


def cumulative(places: Array, masses: Array) -> tuple[Array, Array]:
    """The edges of even cells with these midpoints, and the mass below each edge."""
    if places[0] > places[-1]:
        places, masses = places[::-1], masses[::-1]
    half = np.ptp(places) / max(2 * len(places) - 2, 1)
    return np.append(places - half, places[-1] + half), np.append(0, np.cumsum(masses))


def quantiles(places: Array, masses: Array, probabilities: Array) -> Array:
    """The quantiles of masses that are uniform within even cells with these midpoints."""
    edges, below = cumulative(places, masses)
    return np.interp(probabilities * below[-1], below, edges)


class Tabulated:
    """The distribution of a positive number, from rows of even cells in its logarithm.

    Args:
        logs, masses: The midpoints of the cells and their probabilities, of shape (rows, cells).

    Attributes:
        mean, sd, median: Those of the number itself.
    """

    def __init__(self, logs: Array, masses: Array) -> None:
        self.mean = float((masses * np.exp(logs)).sum())
        self.sd = float(np.sqrt((masses * (np.exp(logs) - self.mean) ** 2).sum()))
        if logs.shape[1] == 1:
            logs, masses = logs.T, masses.T
        rows = [cumulative(*row) for row in zip(logs, masses, strict=True) if row[1].sum() > 1e-12]
        ends = min(edges[0] for edges, _ in rows), max(edges[-1] for edges, _ in rows)
        self._logs = np.linspace(*ends, _TABLE_SIZE)
        self._below = np.sum([np.interp(self._logs, *row) for row in rows], axis=0)
        self.median = float(self.quantile(0.5))

    def __repr__(self) -> str:
        return "{:.4g} (95%: {:.4g} to {:.4g})".format(self.median, *self.interval())

    def quantile(self, probability: ArrayLike) -> Array:
        """The value that has this much probability below it."""
        return np.exp(np.interp(np.asarray(probability), self._below, self._logs))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The central interval that holds this much probability."""
        quantile_of(level)
        low, high = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return float(low), float(high)

    def density(self, bins: int = 40) -> tuple[Array, Array]:
        """Places, even in the logarithm, and the probability density around each."""
        edges = np.geomspace(*self.interval(0.998), bins + 1)
        masses = np.diff(np.interp(np.log(edges), self._logs, self._below))
        return (edges[1:] + edges[:-1]) / 2, masses / np.diff(edges)


@dataclass(frozen=True, eq=False)
class Mixture:
    """The distribution of one number, or of each of several, with the methods of `Normal`.

    The last axis of `parts` runs over the weights.
    """

    weights: Array
    parts: Normal

    def __repr__(self) -> str:
        return f"Mixture(mean={self.mean}, sd={self.sd})"

    @property
    def mean(self) -> Any:
        """The mean of each number."""
        return self.parts.mean @ self.weights

    @property
    def sd(self) -> Any:
        """The standard deviation of each number."""
        apart = self.parts.mean - np.expand_dims(self.mean, -1)
        return np.sqrt((self.parts.sd**2 + apart**2) @ self.weights)

    def exceedance(self, threshold: ArrayLike) -> Any:
        """The probability of a value above the threshold."""
        return self.parts.exceedance(np.expand_dims(threshold, -1)) @ self.weights

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval that holds this much probability."""
        return self.quantile((1 - checked_level(level)) / 2), self.quantile((1 + level) / 2)

    @property
    def median(self) -> Any:
        """The value that has half the probability below it."""
        return self.quantile(0.5)

    @property
    def components(self) -> list[tuple[float, Normal]]:
        """Each normal distribution in it, after its probability."""
        means, sds = (np.moveaxis(each, -1, 0) for each in (self.parts.mean, self.parts.sd))
        return list(zip(self.weights, map(Normal, means, sds), strict=True))

    def transformed(self, transform: GivenTransform) -> Transformed:
        """The distribution of a function of each number, such as `np.exp`."""
        return Transformed(self, Transform.of(transform).bound())

    def quantile(self, probability: float) -> Any:
        """The value that has this much probability below it."""
        # Those of the parts bracket it.
        of_parts = self.parts.quantile(probability)
        means, sds, ends = (
            np.reshape(each, (-1, len(self.weights)))
            for each in (self.parts.mean, self.parts.sd, of_parts)
        )

        def excess(x: Array, rows: Array) -> Array:
            some = Mixture(self.weights, Normal(means[rows], sds[rows]))
            return some.exceedance(x) - (1 - probability)

        low, high = ends.min(axis=1), ends.max(axis=1)
        found = find_root(excess, (low, high), args=(np.arange(len(ends)),))
        # Where all the parts agree, as on a Dirichlet boundary, there is no bracket.
        return np.where(found.success, found.x, low).reshape(of_parts.shape[:-1])[()]
