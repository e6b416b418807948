"""Physical quantities, such as exp(u), and their distribution where u is normal."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import checked_level, checked_threshold
from bayes_fem.model.observation import Indices
from bayes_fem.model.types import GivenField

type GivenTransform = Callable[[Array], Array] | Transform
"""An elementwise function of arrays, such as `np.exp`, or a `Transform`."""
type AtPlaces = Callable[[Array, Indices], Array]
"""Transforms values whose last axis runs over the places with these indices."""

# Shapes and thresholds are looked for at these normal scores.
_SCORES = np.linspace(-8, 8, 65)
_ENTRIES_AT_ONCE = 1_000_000
_MOMENT_RTOL, _WIDEST_REACH = 1e-4, 32
_QUANTILE_CELLS, _BISECTIONS = 2000, 30


class Transform:
    """A physical quantity as a function of a field's value, and of known fields at the same place.

    For example, `Transform(lambda u, k0: k0 * np.exp(u), background)`.

    Args:
        function: It takes an array of the field's values, then one for each of the `fields`, and
            acts on each entry alone. It may jump, and need not be monotone.
        fields: Numbers, Functions, UFL expressions or functions of x. They are interpolated.
    """

    def __init__(self, function: Callable[..., Array], *fields: GivenField) -> None:
        if not callable(function):
            raise InputError(
                f"a transform must be a function of arrays, such as np.exp, not {function!r}"
            )
        self.function, self.fields = function, fields

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", "a function")
        return f"Transform({name}, {len(self.fields)} known field(s))"

    @staticmethod
    def of(given: GivenTransform) -> "Transform":
        """A user's transform in this form."""
        return given if isinstance(given, Transform) else Transform(given)

    def bound(self, read: Callable[[GivenField], ArrayLike] | None = None) -> Callable[..., Array]:
        """The function of values alone, whose last axis runs over some places.

        Its optional second argument picks some of those places by their indices.

        Args:
            read: Gives a known field's values at all the places. Each call may be collective.
        """
        if self.fields and read is None:
            raise InputError("a Transform with known fields is for fields and values at points")
        known = [np.ravel(read(each)) for each in self.fields] if read else []

        def apply(values: Array, some: Indices | slice = slice(None)) -> Array:
            try:
                with np.errstate(all="ignore"):
                    found = self.function(values.copy(), *(each[some] for each in known))
                found = np.asarray(found, float)
            except (TypeError, ValueError) as error:
                raise InputError(f"the transform must act on NumPy arrays: {error}") from error
            if found.shape != values.shape:
                raise InputError("the transform must give one number for each entry of an array")
            if (is_undefined := np.isnan(found)).any():
                raise InputError(
                    f"the transform is not defined at {values[is_undefined][0]:.3g}, which the "
                    "posterior allows"
                )
            return found

        return apply


class NormalMixture(Protocol):
    """The distribution of each of some numbers: a `Normal`, or a mixture of such."""

    @property
    def components(self) -> list[tuple[float, Any]]:
        """Each `Normal` in it, after its probability."""

    def quantile(self, probability: float) -> Any:
        """The value that has this much probability below it."""


class Transformed:
    """The distribution of a function of one number, or of each of several.

    Medians and intervals are those of the function itself, so they keep its sign and its bounds.
    Nothing in it communicates.

    Args:
        finest: The least step in normal scores with which moments are integrated. A jump in the
            function leaves an error of at most a fifth of this times its height.
    """

    def __init__(self, base: NormalMixture, function: AtPlaces, finest: float = 2.0**-10) -> None:
        self._base, self._function, self._finest = base, function, finest
        self._shape = np.shape(base.components[0][1].mean)
        self._parts = [
            (weight, np.ravel(each.mean), np.broadcast_to(each.sd, self._shape).ravel())
            for weight, each in base.components
        ]
        self._places = np.arange(math.prod(self._shape))

    def __repr__(self) -> str:
        return f"Transformed(median={self.median}, mean={self.mean}, sd={self.sd})"

    @property
    def mean(self) -> Any:
        """The mean of each number."""
        return self._shaped(self._moments[0])

    @property
    def sd(self) -> Any:
        """The standard deviation of each number."""
        return self._shaped(np.sqrt(self._moments[1]))

    @property
    def median(self) -> Any:
        """The value that has half the probability below it."""
        return self.quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval that holds this much probability."""
        return self.quantile((1 - checked_level(level)) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: float) -> Any:
        """The value that has this much probability below it."""
        rises, falls = self._directions
        below, above = (np.ravel(self._base.quantile(x)) for x in (probability, 1 - probability))
        found = self._function(np.where(rises, below, above), self._places)
        scores = ndtri((np.arange(_QUANTILE_CELLS) + 0.5) / _QUANTILE_CELLS)[:, None]
        weights = np.repeat([part[0] for part in self._parts], len(scores))
        for some in _chunks(self._places[~rises & ~falls], len(weights)):
            at = np.vstack([mean[some] + sd[some] * scores for _, mean, sd in self._parts])
            found[some] = np.quantile(
                self._function(at, some), probability, 0, method="inverted_cdf", weights=weights
            )
        return self._shaped(found)

    def exceedance(self, threshold: ArrayLike) -> Any:
        """The probability of a value above the threshold."""
        limits = np.broadcast_to(checked_threshold(threshold), self._shape).ravel()
        total = np.zeros(len(limits))
        for weight, mean, sd in self._parts:
            for some in _chunks(self._places, len(_SCORES)):
                at = mean[some] + sd[some] * _SCORES[:, None]
                is_above = self._function(at, some) > limits[some]
                cells, columns = np.nonzero(is_above[1:] != is_above[:-1])
                places, rises = some[columns], is_above[cells + 1, columns]
                low, width = _SCORES[cells], _SCORES[1] - _SCORES[0]
                for _ in range(_BISECTIONS):
                    width /= 2
                    middle = self._function(mean[places] + sd[places] * (low + width), places)
                    low = low + width * ((middle > limits[places]) != rises)
                total[some] += weight * is_above[0]
                np.add.at(total, places, weight * np.where(rises, 1, -1) * ndtr(-low))
        return self._shaped(np.clip(total, 0, 1))

    @cached_property
    def _directions(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether the function never falls, and whether it never rises, around each number."""
        rises, falls = np.ones((2, len(self._places)), bool)
        for _, mean, sd in self._parts:
            for some in _chunks(self._places, len(_SCORES)):
                values = self._function(mean[some] + sd[some] * _SCORES[8:-8:2, None], some)
                rises[some] &= (values[1:] >= values[:-1]).all(axis=0)
                falls[some] &= (values[1:] <= values[:-1]).all(axis=0)
        return rises, falls

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        weights = np.array([part[0] for part in self._parts])
        with np.errstate(all="ignore"):
            means, variances = np.swapaxes([self._of_normal(*x[1:]) for x in self._parts], 0, 1)
            mean = weights @ means
            variance = weights @ (variances + (means - mean) ** 2)
        if not np.isfinite(variance).all():
            raise InputError(
                "the mean and the sd of the transform are past the range of numbers: use its "
                "median and its intervals"
            )
        return mean, variance

    def _of_normal(self, mean: Array, sd: Array) -> Array:
        """The mean and the variance by the trapezoidal rule, with more nodes where they change."""
        centre = self._function(mean, self._places)

        def sums(scores: Array, places: Indices) -> Array:
            found, density = np.zeros((3, len(places))), np.exp(-(scores**2) / 2)
            for own in _chunks(np.arange(len(places)), len(scores)):
                some = places[own]
                at = mean[some] + sd[some] * scores[:, None]
                changes = self._function(at, some) - centre[some]
                found[0, own], found[1:, own] = density.sum(), density @ [changes, changes**2]
            return found

        def moments(found: Array) -> Array:
            shift, square = found[1:] / found[0]
            return np.array([shift, np.maximum(square - shift**2, 0)])

        open_, reach, step = self._places[sd > 0], 8, 0.5
        # A function that grows as fast as exp has its variance far out in a tail.
        totals = sums(np.arange(-reach, reach + step, step), open_)
        while (sums(np.array([-reach, reach]), open_)[2] > 1e-2 * _MOMENT_RTOL * totals[2]).any():
            if (reach := 2 * reach) > _WIDEST_REACH:
                return np.full((2, len(mean)), np.inf)
            totals = sums(np.arange(-reach, reach + step, step), open_)
        result = np.zeros((2, len(mean)))
        result[:, open_] = moments(totals)
        while len(open_) and step > self._finest:
            totals += sums(np.arange(step / 2 - reach, reach, step), open_)
            changes, step = np.abs(moments(totals) - result[:, open_]), step / 2
            result[:, open_] = moments(totals)
            allowed = _MOMENT_RTOL * result[1, open_] ** np.array([[0.5], [1]])
            is_open = (changes > allowed).any(axis=0)
            open_, totals = open_[is_open], totals[:, is_open]
        result[0] += centre
        return result

    def _shaped(self, values: Array) -> Any:
        return values.reshape(self._shape)[()]


def _chunks(places: Indices, rows: int) -> Iterator[Indices]:
    """Parts that are small enough for an array with so many rows."""
    size = max(_ENTRIES_AT_ONCE // rows, 1)
    return (places[start : start + size] for start in range(0, len(places), size))
