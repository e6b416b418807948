"""The Matérn covariance between any two points, for a space whose vectors are values at points."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import betainc

from bayes_fem.linalg.cluster_tree import Indices
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.vecchia import Tiling, VecchiaFactor
from bayes_fem.model.matern_correlation import matern_correlation
from bayes_fem.model.spaces import Discretisation

# A product with the covariance matrix is exact if it takes no more than so many of its entries.
_MOST_EXACT_ENTRIES = 1e8
_ENTRIES_AT_ONCE = 1_000_000
# A variance is exact if it involves no more points than this. By `root` it errs by some percent.
_MOST_EXACT_ROWS = 30_000


class PointSpace(Discretisation, Protocol):
    """A space whose vectors hold the values at points.

    Attributes:
        points: All of them, of shape (size, coordinates), in the same order on any number of ranks.
        positions: The same in the unit box, without rounding errors, for choosing neighbours.
        owned: The index among those of each of this rank's entries.
    """

    points: Array
    positions: Array
    owned: Indices

    def gathered(self, vectors: Array) -> Array:
        """From a block of shape (columns, entries) to its values at all points, (size, columns)."""

    def tiling(self, indices: Indices, metric: Array) -> Tiling:
        """That of `positions[indices] @ metric`. The space keeps the last few."""


@dataclass(frozen=True, eq=False)
class CovarianceFunction:
    """A stationary Matérn covariance. Blocks here have a row for every point of the space.

    Attributes:
        to_unit: The matrix that takes a row of coordinates to those in which κ = 1.
        metric: Like `to_unit`, up to a factor, but only for judging which points are near.
    """

    space: PointSpace
    to_unit: Array
    smoothness: float
    variance: float
    metric: Array

    def __call__(self, first: Array, second: Array) -> Array:
        """The covariances between two sets of points in the coordinates of `places`."""
        squares = cdist(first, second, "sqeuclidean")
        return matern_correlation(squares, self.smoothness, self.variance)

    @cached_property
    def places(self) -> Array:
        """The points of the space, in coordinates in which κ = 1."""
        return (self.space.points - self.space.points[0]) @ self.to_unit

    @cached_property
    def root(self) -> VecchiaFactor:
        """A triangular root of the covariance matrix of all the points."""
        tiling = self.space.tiling(np.arange(self.space.size), self.metric)
        return VecchiaFactor(
            tiling, self.places, np.full(self.space.size, 1e-30 * self.variance), self
        )

    def times(self, block: Array) -> Array:
        """The covariance matrix times a block: exact if few rows are not zero, else by `root`."""
        rows = np.flatnonzero(block.any(axis=1))
        if len(rows) * len(block) > _MOST_EXACT_ENTRIES:
            return self.root.times(self.root.transposed_times(block))
        places, used = self.places[rows], block[rows]
        parts = np.array_split(self.places, 1 + len(rows) * len(block) // _ENTRIES_AT_ONCE)
        return np.vstack([self(part, places) @ used for part in parts])

    def quadratic_forms(self, block: Array) -> Array:
        """Each column's product with its image under `times`. Only rows not zero cost time."""
        rows = np.flatnonzero(block.any(axis=1))
        if len(rows) > _MOST_EXACT_ROWS:
            return np.square(self.root.transposed_times(block)).sum(axis=0)
        places, used, total = self.places[rows], block[rows], np.zeros(block.shape[1])
        step = max(_ENTRIES_AT_ONCE // max(len(rows), 1), 1)
        for start in range(0, len(rows), step):
            # By symmetry, the rows before these count twice and those after them not at all.
            stop = start + step
            counted = np.vstack([2 * used[:start], used[start:stop]])
            total += (used[start:stop] * (self(places[start:stop], places[:stop]) @ counted)).sum(0)
        return total

    def variance_beyond(self, modes: float) -> float:
        """The variance of the waves that are shorter than the first so many modes of the domain."""
        share = 1 / (1 + self._squared_wavenumber(modes))
        return self.variance * float(betainc(self.smoothness, self.space.dimension / 2, share))

    def mode_variance(self, modes: float, count: int) -> float:
        """About that eigenvalue of the covariance matrix of `count` points, divided by count."""
        half, nu = self.space.dimension / 2, self.smoothness
        peak = (4 * math.pi) ** half * math.exp(math.lgamma(nu + half) - math.lgamma(nu))
        share = peak / self._volume * (1 + self._squared_wavenumber(modes)) ** -(nu + half)
        return self.variance * share / (1 + share) + self.variance_beyond(count) / count

    @property
    def _volume(self) -> float:
        # The points of a curve or surface have more coordinates than it has dimensions.
        power = self.space.dimension / len(self.to_unit)
        return self.space.volume * abs(float(np.linalg.det(self.to_unit))) ** power

    def _squared_wavenumber(self, modes: float) -> float:
        """By Weyl's law."""
        half = self.space.dimension / 2
        return 4 * math.pi * (modes * math.gamma(half + 1) / self._volume) ** (1 / half)
