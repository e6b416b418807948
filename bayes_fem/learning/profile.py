"""The ends of the interval of a fitted value, from the profile of the evidence.

The profile of a value is the largest log evidence that the other fitted values can reach while it
is held. Its interval ends where that has fallen by half the square of the normal quantile.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from bayes_fem.learning.optimiser import maximise, scan
from bayes_fem.learning.search import Search
from bayes_fem.learning.surface import Point
from bayes_fem.linalg.matrix import Array

# The curvature's end stands if the evidence puts it within this factor of the right quantile.
_TOLERATED = 1.3
# An end is found when it is at the right quantile to this share, or bracketed this closely.
_QUANTILE_RTOL, _LOG_ATOL = 0.04, 0.02
_MOST_OPTIMISATIONS = 8
# No data tell values apart that lie further than this from the best, in their logarithms.
_FARTHEST = 20.0


@dataclass(frozen=True)
class _Path:
    """The points at which one value is held, on one side of the maximum.

    Attributes:
        at: The point for a distance of the held coordinate from the maximum, and the other ones.
        start, limits: The other coordinates at the maximum, and a row (lower, upper) for each.
        slopes: How the curvature expects them to change with the distance.
        farthest: The largest distance that can be tried.
        beyond: The end of the interval, if the evidence has not fallen enough by then.
    """

    at: Callable[[float, Array], Point]
    start: Array
    limits: Array
    slopes: Array
    farthest: float
    beyond: float

    def moved(self, others: Array, by: float) -> Array:
        return np.clip(others + by * self.slopes, *self.limits.T)


class Profile:
    """Finds the ends of intervals around the maximum of a search. Its methods are collective.

    An `index` is that of a value in `Point.logs`, and a `side` is −1 for the lower end or 1.

    Args:
        covariance: Of `best.logs`, from the curvature.
        is_fitted: An entry for each parameter, for τ and for the noise level.
        limits: A row (lower, upper) for the logarithm of each parameter.
        quantile: The half-width of an interval, in standard errors.
    """

    def __init__(
        self,
        search: Search,
        best: Point,
        covariance: Array,
        is_fitted: Array,
        limits: Array,
        quantile: float,
    ) -> None:
        self._search, self._best, self._covariance = search, best, covariance
        self._is_fitted, self._limits, self._quantile = is_fitted, limits, quantile
        evidence = search.evidence(best.theta)
        self._is_cheap, self._lam_limits = evidence.is_cheap, search.lam_limits(best.theta)
        self._place, self._count = search.coordinates(best)[0], evidence.problem.count

    def corrected_end(self, index: int, side: int, width: float) -> float | None:
        """The end of an interval; None if the curvature's, `width` away in the logarithm, holds."""
        if (end := self.end_from_peak(index, side)) is not None:
            return end
        if (path := self._path(index, side)) is None:
            return None
        distance = expected = width
        if not self._is_cheap:
            # These paths hold ½ log λ, so the check is made at the end of its own interval.
            with_lam = self._covariance[:, -1] - self._covariance[:, -2]
            deviation = math.sqrt(abs(with_lam[-1] - with_lam[-2])) or 1.0
            distance = self._quantile * deviation
            expected = self._quantile * abs(with_lam[index]) / deviation
        distance = min(distance, path.farthest)
        guesses = path.start, path.moved(path.start, distance)
        point = max((path.at(distance, each) for each in guesses), key=lambda x: x.objective)
        reached = side * (point.logs[index] - self._best.logs[index])
        if 1 / _TOLERATED < self._share(point) * expected / max(reached, 1e-9) < _TOLERATED:
            return None
        return self._end(path, index, side)

    def end(self, index: int, side: int) -> float | None:
        """The end of an interval; None if its profile would take too many solves."""
        path = self._path(index, side)
        return None if path is None else self._end(path, index, side)

    def intervals_along(self, index: int) -> Array:
        """A row (lower, upper) for each value, from the profile of one parameter at any cost.

        Each other value goes as far as it does at the ends of that profile, and further by its
        error while the parameter is held. So the curvature in that parameter is not used.
        """
        best, column, reached = self._best, self._covariance[index], []
        for side in (-1, 1):
            path = self._parameter_path(index, side, self._slopes(index, side))
            distance = abs(math.log(self._end(path, index, side)) - best.theta[index])
            others = self._optimised(path, distance, path.moved(path.start, distance))
            reached.append(path.at(distance, others).logs - best.logs)
        held = np.abs(self._covariance.diagonal() - column**2 / (column[index] or 1.0))
        spans = np.abs([np.minimum(*reached).clip(max=0), np.maximum(*reached).clip(min=0)])
        widths = np.minimum(np.hypot(spans, self._quantile * np.sqrt(held)), 100)
        return np.exp(best.logs + [[-1], [1]] * widths).T

    def end_from_peak(self, index: int, side: int) -> float | None:
        """The end for the noise level, if the search's local model gives it; else None."""
        peak, best = self._search.peak, self._best.logs[-1]
        if peak is None or index != len(self._best.logs) - 1:
            return None
        if (point := peak.noise_end(side, self._quantile)) is None:
            return None
        if point.end:
            return 0.0
        # The common factor on τ and the noise has the variance 1 / (2 count) in its logarithm.
        slack = self._is_fitted[-2] * self._quantile / math.sqrt(2 * self._count)
        return math.exp(best + side * math.hypot(point.logs[-1] - best, slack))

    def _share(self, point: Point) -> float:
        """How far a point is from the maximum: 1 at the end of an interval, and about linear."""
        return math.sqrt(2 * max(self._best.objective - point.objective, 0)) / self._quantile

    def _end(self, path: _Path, index: int, side: int) -> float:
        is_scale, others = index >= len(self._best.theta), path.start
        inside, step = (0.0, 0.0), 0.3
        if is_scale:
            # With the parameters held no model is set up, and the end can only come out too near.
            if (distance := self._held_crossing(path)) is None:
                return path.beyond
            if not len(others):
                return self._value(path, index, side, distance, others)
        else:
            deviation = math.sqrt(abs(self._covariance[index, index]))
            distance, step = min(self._quantile * deviation, 1.5, path.farthest), 1.0
            others = path.moved(others, distance)
        outside = None
        for _ in range(_MOST_OPTIMISATIONS):
            others = self._optimised(path, distance, others)
            share = self._share(path.at(distance, others))
            if share < 1 and distance >= path.farthest:
                return path.beyond
            before = inside
            if share < 1:
                inside = distance, share
            else:
                outside = distance, share
            (near, low), (far, high) = (inside, outside) if outside else (before, inside)
            aim = near + (far - near) * (1 - low) / max(high - low, 1e-9)
            if abs(share - 1) < _QUANTILE_RTOL or (outside and far - near < _LOG_ATOL):
                break
            if outside:
                aim = float(np.clip(aim, near + (far - near) / 5, far - (far - near) / 10))
            else:
                aim, step = min(aim, distance + step, path.farthest), 3 * step
            slopes = (others - path.start) / distance
            others = np.clip(others + (aim - distance) * slopes, *path.limits.T)
            distance = aim
        return self._value(path, index, side, distance, others)

    def _value(self, path: _Path, index: int, side: int, distance: float, others: Array) -> float:
        """The end of an interval, given where its path has fallen to the quantile."""
        reach = side * path.at(distance, others).logs[index]
        if not self._is_cheap and self._is_fitted[-2:].all():
            # This path holds λ. Short of its end, a common factor on τ and the noise, whose
            # logarithm has the variance 1 / (2 count), can use up the rest of the quantile.
            for part in (0.5, 0.7, 0.85):
                point = path.at(part * distance, path.start + part * (others - path.start))
                rest = max(1 - self._share(point) ** 2, 0)
                slack = self._quantile * math.sqrt(rest / (2 * self._count))
                reach = max(reach, side * point.logs[index] + slack)
        return math.exp(side * reach)

    def _optimised(self, path: _Path, distance: float, others: Array) -> Array:
        if not len(others):
            return others
        return maximise(lambda x: path.at(distance, x).objective, others, path.limits, rough=True)

    def _held_crossing(self, path: _Path) -> float | None:
        def excess(distance: float) -> float:
            return self._share(path.at(distance, path.start)) - 1

        near, far = 0.0, min(0.5, path.farthest)
        while excess(far) < 0:
            if far >= path.farthest:
                return None
            near, far = far, min(2 * far, path.farthest)
        return brentq(excess, near, far, xtol=1e-3 if self._is_cheap else _LOG_ATOL)

    def _path(self, index: int, side: int) -> _Path | None:
        best, count = self._best, len(self._best.theta)
        slopes = self._slopes(index, side)
        if index < count:
            # With a solve for each λ, this profile would cost several times the fit.
            return self._parameter_path(index, side, slopes) if self._is_cheap else None
        # λ is the square of the noise level over τ.
        rises = side if index > count else -side
        farthest = abs(self._lam_limits[rises > 0] - best.log_lam) / 2
        theta, beyond = np.array(best.theta), math.inf if side > 0 else 0.0
        if self._is_cheap:
            log = best.logs[index]

            def at(distance: float, others: Array) -> Point:
                return self._with_scale(tuple(others), index, log + side * distance)

            farthest = _FARTHEST if side > 0 else farthest
            return _Path(at, theta, self._limits, slopes, farthest, beyond)
        if index == count and count:
            # τ trades against the parameters at the same number of modes, which no path here does.
            return None

        def at_modes(distance: float, others: Array) -> Point:
            return self._search.located(np.append(others, self._place[-1] + 2 * rises * distance))

        if side > 0 and self._is_fitted[-2:].all():
            # Once the other one has vanished, this one explains all the data and grows no further.
            beyond = math.exp(at_modes(farthest, theta).logs[index])
        return _Path(at_modes, theta, self._limits, np.zeros(count), farthest, beyond)

    def _slopes(self, index: int, side: int) -> Array:
        """How the curvature expects the parameters to change as one value moves to a side."""
        row = self._covariance[index]
        return side * row[: len(self._best.theta)] / (row[index] or 1.0)

    def _parameter_path(self, index: int, side: int, slopes: Array) -> _Path:
        log, limit = self._best.theta[index], self._limits[index, int(side > 0)]
        # With a solve for each λ, a scan finds it only roughly. It is optimised with the others.
        has_lam = not self._is_cheap and self._is_fitted[-2:].any()
        place, bounds = np.array(self._best.theta), self._limits
        if has_lam:
            (place, bounds), slopes = self._search.coordinates(self._best), np.append(slopes, 0)

        def at(distance: float, others: Array) -> Point:
            moved = np.insert(others, index, log + side * distance)
            return self._search.located(moved) if has_lam else self._search.best_at(tuple(moved))

        start, limits, slopes = (np.delete(each, index, 0) for each in (place, bounds, slopes))
        return _Path(at, start, limits, slopes, abs(limit - log), math.exp(limit))

    def _with_scale(self, theta: tuple[float, ...], index: int, log: float) -> Point:
        """The best point for a θ and the logarithm of τ or of the noise level, without a solve."""
        objective, scales = self._search.rough_objective(theta, self._best), self._best.logs[-2:]
        held = index - len(theta)
        scales[held] = log

        def point(other: float) -> Point:
            scales[1 - held] = other
            log_lam, log_n = 2 * (scales[1] - scales[0]), -2 * scales[1]
            return Point(theta, log_lam, log_n, objective(log_lam, log_n))

        other = scales[1 - held]
        if not self._is_fitted[-1 - held]:
            return point(other)
        limits = other - _FARTHEST, other + _FARTHEST
        places, values = scan(lambda x: point(x).objective, other, limits, 1.0, 10.0)
        top = places[values.argmax()]
        found = minimize_scalar(
            lambda x: -point(x).objective, bounds=(top - 1, top + 1), options={"xatol": 1e-3}
        )
        return point(found.x)
