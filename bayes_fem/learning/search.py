"""The search for the maxima of the evidence.

The *shape* holds the logarithms of the parameters that change the problem. The overall scale is
profiled in closed form, which leaves the shape and log λ.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.polynomial import Polynomial
from scipy.optimize import brentq, minimize_scalar

from bayes_fem.learning.climbing import NEGLIGIBLE, climb, peaks, summit, walk
from bayes_fem.learning.curves import Curve, curve_of
from bayes_fem.learning.observed import Observed
from bayes_fem.learning.spectrum import FEW_SENSORS
from bayes_fem.linalg.matrix import Array

logger = logging.getLogger("bayes_fem")

# Where each value costs a solve, no other maximum is sought beyond a valley this deep.
_DEEPEST_VALLEY = 30.0
# A parameter whose logarithm has a range wider than this is scanned before any climb.
_SCANNED_WIDTH, _SCAN_STEP, _SCAN_DEPTH = 3.5, 1.1, 6.0
# A climb needs only one or two λ for each shape. Their sparse factors cost as much as solves for
# so many sensors, by dimension.
_FEW_FOR_SHAPES = {1: 100, 2: 200, 3: 500}


@dataclass(frozen=True)
class Point:
    shape: tuple[float, ...]
    log_lam: float
    log_n: float
    height: float
    end: int = 0
    """1 at the largest λ that is tried, −1 at the smallest, and 0 between them."""

    @property
    def logs(self) -> Array:
        """Of the parameters, τ and the noise level."""
        return np.array([*self.shape, -(self.log_lam + self.log_n) / 2, -self.log_n / 2])


def scan_lam(
    curve: Curve, height: Callable[[float], float], start: float, limits: tuple[float, float]
) -> tuple[Array, Array]:
    """Heights along log λ, as closely as the curve can afford."""
    step, depth = (0.5, math.inf) if curve.is_cheap else (2.5, _DEEPEST_VALLEY)
    return walk(height, start, limits, step, depth)


def likely_log_lam(curve: Curve) -> float:
    seen = curve.observed
    return seen.log_lam_for(min(seen.count / 10, 3 * math.sqrt(seen.count)))


class Search:
    """`tau` and `n` are None if they are to be fitted. `limits` has a row for each of the shape."""

    def __init__(
        self,
        observe: Callable[[tuple[float, ...]], Observed],
        start: Array,
        limits: Array,
        tau: float | None,
        n: float | None,
        seed: int,
        may_average: bool,
    ) -> None:
        self._observe, self._limits, self._tau, self._n = observe, limits, tau, n
        self._start, self._seed, self._may_average = tuple(start), seed, may_average
        self._first: Curve | None = None
        self._points: dict[tuple[tuple[float, ...], float], Point] = {}
        self._bests: dict[tuple[float, ...], Point] = {}
        # Each curve holds matrices on the mesh.
        self.curve = lru_cache(maxsize=2)(self._new_curve)
        self.evaluations = 0
        """The number of models that were set up, or of values of λ that were solved for."""
        self._is_cheap = self.curve(self._start).is_cheap
        self._modes = 0.0

    def maxima(self) -> tuple[list[Point], Array]:
        """The local maxima, highest first, and the covariance of the first's `logs`."""
        if not self._start:
            found = self._along_lam((), None, polish=True)
        else:
            tops = [self._climb(start) for start in self._starts(self._best(self._start))]
            top = max(tops, key=lambda point: point.height)
            if top.end > 0:
                # Without a signal all shapes are as good, and the first is the most natural.
                top = self._best(self._start)
            found = self._along_lam(top.shape, top.log_lam, polish=True) + tops
        found.sort(key=lambda point: -point.height - NEGLIGIBLE * abs(point.end))
        best, covariance = self._summit(found[0])
        distinct = [best]
        for point in found[1:]:
            if not any(_are_alike(point, other) for other in distinct):
                distinct.append(point)
        return distinct, covariance

    def profile_end(self, top: Point, drop: float) -> Point | None:
        """The farthest λ from a maximum at an end whose evidence is within `drop` of it."""
        places, heights = self._scan(top.shape, top.log_lam)
        inside = np.flatnonzero(heights > top.height - drop)
        last = inside[0] if top.end > 0 else inside[-1]
        if not 0 <= last - top.end < len(places):
            return None
        crossing = brentq(
            lambda place: self._point(top.shape, place).height - top.height + drop,
            places[last],
            places[last - top.end],
            xtol=1e-3,
        )
        return self._point(top.shape, crossing)

    def _new_curve(self, shape: tuple[float, ...]) -> Curve:
        observed = self._observe(shape)
        if self._first:
            curve = self._first.for_other(observed)
        else:
            few = _FEW_FOR_SHAPES[observed.space.dimension] if shape else FEW_SENSORS
            curve = self._first = curve_of(observed, self._seed, few, self._may_average)
        self.evaluations += curve.is_cheap
        return curve

    def _point(self, shape: tuple[float, ...], log_lam: float) -> Point:
        if (shape, log_lam) not in self._points:
            curve = self.curve(shape)
            terms = curve.terms(log_lam)
            if self._n is not None:
                log_n = math.log(self._n)
            elif self._tau is not None:
                log_n = -log_lam - 2 * math.log(self._tau)
            else:
                log_n = math.log(curve.observed.count / terms[0])
            height = curve.observed.space.comm.bcast(float(curve.log_density(terms, log_n)))
            self._points[shape, log_lam] = Point(shape, log_lam, log_n, height)
            if not curve.is_cheap:
                self.evaluations += 1
                logger.info("fitting: evaluation %d gives %.3f", self.evaluations, height)
        return self._points[shape, log_lam]

    @property
    def _known_log_lam(self) -> float | None:
        return -math.log(self._n * self._tau**2) if self._n and self._tau else None

    def _lam_limits(self, shape: tuple[float, ...]) -> tuple[float, float]:
        return self.curve(shape).limits(self._tau, self._n)

    def _scan(self, shape: tuple[float, ...], start: float | None) -> tuple[Array, Array]:
        curve = self.curve(shape)
        return scan_lam(
            curve,
            lambda place: self._point(shape, place).height,
            likely_log_lam(curve) if start is None else start,
            self._lam_limits(shape),
        )

    def _along_lam(self, shape: tuple[float, ...], top: float | None, polish: bool) -> list[Point]:
        """The maxima for one shape, highest first. `top` is one that is known already."""
        if self._known_log_lam is not None:
            return [self._point(shape, self._known_log_lam)]
        (places, heights), found = self._scan(shape, top), []
        for index in peaks(heights):
            place, end = places[index], int(index == len(places) - 1) - int(index == 0)
            if not end and (self._is_cheap or (polish and place != top)):
                place = minimize_scalar(
                    lambda place: -self._point(shape, place).height,
                    bounds=places[[index - 1, index + 1]],
                    options={"xatol": 1e-5 if self._is_cheap else 0.05},
                ).x
            elif not end and top is None:
                around = slice(index - 1, index + 2)
                vertex = Polynomial.fit(places[around], heights[around], 2).deriv().roots()[0]
                place = max(place, vertex, key=lambda place: self._point(shape, place).height)
            point = self._point(shape, place)
            found.append(Point(shape, place, point.log_n, point.height, end))
        return sorted(found, key=lambda point: -point.height)

    def _best(self, shape: tuple[float, ...]) -> Point:
        if shape not in self._bests:
            self._bests[shape] = self._along_lam(shape, None, polish=False)[0]
        return self._bests[shape]

    def _starts(self, first: Point) -> list[Point]:
        """Where to climb from, highest first."""
        starts = [first]
        for axis in np.flatnonzero(np.ptp(self._limits, axis=1) > _SCANNED_WIDTH):
            starts = self._along_axis(starts[0], int(axis)) + starts[1:]
        return starts

    def _along_axis(self, base: Point, axis: int) -> list[Point]:
        place, tried = self._coordinates(base)[0], {}

        def height(value: float) -> float:
            place[axis] = value
            # Where τ → 0 is best, no ridge leads to the λ of another shape.
            follows = not self._is_cheap and not base.end
            tried[value] = self._located(place) if follows else self._best(tuple(place[:-1]))
            return tried[value].height

        values, heights = walk(height, place[axis], self._limits[axis], _SCAN_STEP, _SCAN_DEPTH)
        return [tried[values[index]] for index in peaks(heights)]

    def _climb(self, start: Point) -> Point:
        if start.end > 0:
            return start
        if self._is_cheap or self._known_log_lam is not None:
            shape = climb(
                lambda x: self._best(tuple(x)).height, np.array(start.shape), self._limits
            )
            return self._best(tuple(shape))
        place, limits = self._coordinates(start)
        top = self._located(climb(lambda x: self._located(x).height, place, limits))
        # A climb stalls on a ridge that bends away from its coordinates.
        is_bent = abs(math.log(self._modes_at(top) / self._modes)) > 0.4
        return self._climb(top) if is_bent and top.height > start.height + 1 else top

    def _summit(self, top: Point) -> tuple[Point, Array]:
        place, limits = self._coordinates(top)
        # Without a signal, the shape has no effect.
        free = np.append(np.full(len(top.shape), top.end <= 0), not top.end)
        free[-1] &= self._known_log_lam is None

        def measure(x: Array) -> Array:
            point = self._located(x)
            return np.append(point.height, point.logs)

        place, covariance = summit(measure, place, limits, free)
        if self._tau is None and self._n is None:
            covariance[-2:, -2:] += 0.5 / self.curve(top.shape).observed.count
        point = self._located(place)
        return Point(point.shape, point.log_lam, point.log_n, point.height, top.end), covariance

    # The data fix the number of modes that they determine far better than they fix λ or the shape.
    # Counting log λ from where that number is reached straightens the ridge of the evidence.

    def _modes_at(self, point: Point) -> float:
        seen = self.curve(point.shape).observed
        numbers = np.geomspace(seen.count, 1, 30)
        return float(np.interp(point.log_lam, [seen.log_lam_for(k) for k in numbers], numbers))

    def _origin(self, shape: tuple[float, ...]) -> float:
        seen = self.curve(shape).observed
        return seen.space.comm.bcast(seen.log_lam_for(self._modes))

    def _coordinates(self, point: Point) -> tuple[Array, Array]:
        """Those of a point, from which they are counted from now on, and their limits."""
        self._modes = self._modes_at(point)
        origin = self._origin(point.shape)
        low, high = self._lam_limits(point.shape)
        ends = np.array([min(low, point.log_lam), max(high, point.log_lam)]) - origin
        return np.append(point.shape, point.log_lam - origin), np.vstack([self._limits, ends])

    def _located(self, coordinates: Array) -> Point:
        shape, known = tuple(coordinates[:-1]), self._known_log_lam
        log_lam = self._origin(shape) + coordinates[-1] if known is None else known
        # A point that comes back from its coordinates is not solved for again.
        near = (key[1] for key in self._points if key[0] == shape and abs(key[1] - log_lam) < 1e-12)
        return self._point(shape, next(near, log_lam))


def _are_alike(first: Point, second: Point) -> bool:
    """Whether they are one maximum, or lie on one plateau."""
    close = np.abs(first.logs - second.logs).max() < 0.3
    return close or abs(first.height - second.height) < 10 * NEGLIGIBLE
