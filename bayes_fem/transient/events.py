"""The times at which an input jumps, has a kink or is steep, at each of its points.

Nothing here communicates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.observation import Indices
from bayes_fem.transient.enclosures import Enclosure, Marks

type Formula = Callable[[Array, Any], Any]
"""A function of places, with a column for each point, and of t."""

_POINTS_AT_ONCE, _MOST_INTERVALS, _HALVINGS = 20_000, 1_000_000, 64
# Values below this share of an input's largest do not matter, nor do kinks that it hides so long.
_NEGLIGIBLE, _FAINT_KINK = 1e-14, 30
# So many Gauss points integrate an exponential that is just not steep to ten digits.
_GAUSS = legendre.leggauss(24)
# Samples of an opaque input count as smooth if a polynomial fits them to this share of their range.
_DEGREE, _FIT, _FEWEST_SAMPLES = 7, 1e-6, 24


class OpaqueInput(Exception):
    """An input does something with t that interval arithmetic cannot follow."""


def resolution(time: Any) -> Any:
    """The distance from a time within which others may differ from it by rounding alone."""
    return 8 * np.spacing(np.abs(time))


def distinct(times: Array) -> Array:
    """Some times in rising order, without those that rounding alone sets apart from the last."""
    times = np.unique(times)
    return times[np.diff(times, prepend=-np.inf) > resolution(times)]


def with_others(times: Array, others: Array) -> Array:
    """Some rising times, with those others that lie among them and are `distinct` from them."""
    margin = resolution(others := distinct(others))
    after = np.searchsorted(times, others - margin)
    is_new = (after == np.searchsorted(times, others + margin, "right")) & (after > 0)
    return np.union1d(times, others[is_new & (after < len(times))])


@dataclass(frozen=True)
class Events:
    """Pairs of a point and a time, by point and then by time. Between them an input is tame.

    Attributes:
        is_jump: Whether the input jumps or has a kink there, and is not merely steep.
    """

    points: Indices
    times: Array
    is_jump: Array

    def bunching(self) -> tuple[float, float, float]:
        """The usual shortest time between two events at a point, and the period of such pairs."""
        gaps = np.diff(self.times)
        pairs = np.flatnonzero((np.diff(self.points) == 0) & (gaps > resolution(self.times[1:])))
        if not len(pairs):
            return np.inf, np.inf, -np.inf
        firsts = np.unique(self.points[pairs], return_index=True)[1]
        usual = float(np.median(np.minimum.reduceat(gaps[pairs], firsts)))
        close = pairs[gaps[pairs] <= 4 * usual]
        return usual, self.times[close].min(), self.times[close + 1].max()


def events_of(formula: Formula, places: Array, end: float, common: bool, name: str) -> Events:
    """Those up to the time `end`: either the ones `common` to all points, or the others.

    Raises:
        OpaqueInput: If the formula cannot take an `Enclosure`.
    """
    found: list[tuple[Indices, Array, Array]] = [(np.zeros(0, int), np.zeros(0), np.zeros(0, bool))]
    count, largest = min(places.shape[1], 1) if common else places.shape[1], 0.0
    for first in range(0, count, _POINTS_AT_ONCE):
        points = np.arange(first, min(first + _POINTS_AT_ONCE, count))
        low, high = np.zeros(len(points)), np.full(len(points), end)
        for depth in range(_HALVINGS + 1):
            least, most, jumps, steep = _bounds(formula, places[:, points], low, high, common)
            middle = (low + high) / 2
            is_last = (middle <= low) | (middle >= high) | (depth == _HALVINGS)
            if not common:
                sizes = np.maximum(least, -most)
                largest = sizes[np.isfinite(sizes)].max(initial=largest)
                is_idle = (least == most) | (np.maximum(most, -least) <= _NEGLIGIBLE * largest)
                jumps, steep = jumps & (~is_idle | (depth > _FAINT_KINK)), steep & ~is_idle
                is_last |= is_idle
            for kept, times, kind in ((jumps & is_last, high, True), (steep, middle, False)):
                found.append((points[kept], times[kept], np.full(len(kept), kind)[kept]))
            if not (goes_on := (jumps | steep) & ~is_last).any():
                break
            if 2 * goes_on.sum() > _MOST_INTERVALS:
                raise InputError(
                    f"{name} jumps or peaks too often to be followed: give its mean over each "
                    "cycle instead, or shorten the record"
                )
            points, middle = np.tile(points[goes_on], 2), middle[goes_on]
            low, high = np.append(low[goes_on], middle), np.append(middle, high[goes_on])
    points, times, is_jump = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((times, points))
    return Events(points[order], times[order], is_jump[order])


def _bounds(formula: Formula, places: Array, low: Array, high: Array, common: bool) -> list[Any]:
    """The least and the greatest value in each interval, and its two `Marks`."""
    # With one more interval, an operand that has a single column cannot depend on the place.
    places, low, high = (np.append(x, x[..., :1], axis=-1) for x in (places, low, high))
    marks = Marks(np.zeros(len(low), bool), np.zeros(len(low), bool), common)
    try:
        values = formula(places, Enclosure(low, high, marks))
        bounds = (values.low, values.high) if isinstance(values, Enclosure) else (values, values)
        rows = [np.broadcast_to(np.ravel(each).astype(float), low.shape) for each in bounds]
    except Exception as error:
        # A user's function may raise anything when it meets an object that it was not made for.
        raise OpaqueInput from error
    return [each[:-1] for each in (*rows, marks.jumps, marks.steep)]


def projection(
    formula: Formula, places: Array, events: Events, start: float, stop: float, degree: int
) -> tuple[Indices, Array]:
    """The points with events in a period, and the Legendre series in time that is nearest at each.

    It has the input's own integral over the period, however short its pulses are.
    """
    is_inside = (events.times > start) & (events.times < stop)
    points, firsts, counts = np.unique(events.points[is_inside], True, return_counts=True)
    times, series = events.times[is_inside], np.zeros((len(points), degree + 1))
    lows, highs = np.insert(times, firsts, start), np.insert(times, firsts + counts, stop)
    owners, step = np.arange(len(points)).repeat(counts + 1), _POINTS_AT_ONCE // len(_GAUSS[0])
    for first in range(0, len(owners), step):
        low, high, own = (each[first : first + step, None] for each in (lows, highs, owners))
        nodes = low + (high - low) * (_GAUSS[0] + 1) / 2
        with np.errstate(all="ignore"):
            values = formula(places[:, points[own].repeat(nodes.shape[1])], nodes.ravel())
        weighted = np.reshape(values, nodes.shape) * _GAUSS[1] * (high - low) / (stop - start)
        basis = legendre.legvander(2 * (nodes - start) / (stop - start) - 1, degree)
        np.add.at(series, owners[first : first + step], np.einsum("pn,pnk->pk", weighted, basis))
    return points, series.T * (np.arange(degree + 1)[:, None] + 0.5)


def rough_times(times: Array, values: Array) -> Array:
    """Those of some even times at which to split samples, so that a polynomial fits each part."""
    allowed, waiting, found = _FIT * np.ptp(values) + 1e-13 * np.abs(values).max(), [], []
    waiting.append((0, len(times) - 1))
    while waiting:
        first, last = waiting.pop()
        part = values[first : last + 1]
        fit = legendre.Legendre.fit(nodes := np.arange(len(part)), part, _DEGREE)
        if (errors := np.abs(fit(nodes) - part)).max() <= allowed:
            continue
        if len(part) < 2 * _FEWEST_SAMPLES:
            found += [first, first + int(errors.argmax()), last]
        else:
            found.append(middle := (first + last) // 2)
            waiting += [(first, middle), (middle, last)]
    return times[found]
