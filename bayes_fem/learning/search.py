"""The search for the maxima of the evidence.

Where each value costs a solve and the data are clear, it climbs a single `Peak`. Otherwise it
scans, optimises from each local maximum that the scans show, and ends with Newton's method. For
few readings and one parameter, that runs on an `Interpolant` where it can.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
from scipy.optimize import brentq, minimize_scalar

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.learning.interpolant import LEAST_GAP, Interpolant
from bayes_fem.learning.marginal_likelihood import MarginalLikelihood
from bayes_fem.learning.optimiser import NEGLIGIBLE, local_maxima, maximise, refine_maximum, scan
from bayes_fem.learning.peak import Peak
from bayes_fem.learning.surface import Point, Surface
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.evidence import EvidenceTerms

# Where each value costs a solve, no other maximum is sought beyond a valley this deep.
_DEEPEST_VALLEY = 30.0
# λ₀ of a `Peak` is where the evidence has fallen this far for each datum.
_FLOOR_DROP = 0.01
# The imbalance of a score falls at about this rate in log λ, and far more slowly near a plateau.
_USUAL_RATE, _LEAST_RATE = 0.55, 0.1
# The secant steps end this near to the best log λ.
_BALANCED, _MOST_SECANT_STEPS = 0.7, 5
# With less information on log λ, a scan along it looks for a plateau or another maximum.
_LEAST_INFORMATION = 8.0
# A parameter whose logarithm has a range wider than this is scanned before it is optimised.
_SCANNED_WIDTH, _SCAN_STEP, _SCAN_DEPTH = 3.5, 1.1, 6.0
# Interpolants must agree so well on the place of a maximum, and on its standard errors.
_SAME_PLACE, _SAME_ERRORS, _MOST_GUESSES = 0.003, 0.03, 6
_FARTHEST_PARTNER = 0.15


def scan_lam(
    evidence: MarginalLikelihood,
    objective: Callable[[float], float],
    start: float,
    limits: tuple[float, float],
) -> tuple[Array, Array]:
    """Values of log λ and the objective at each, as densely as their cost allows. Collective."""
    step, depth = (0.5, math.inf) if evidence.is_cheap else (2.5, _DEEPEST_VALLEY)
    # The first guess at λ is mostly too large, but a search for a mode is easiest at a large one.
    return scan(objective, start, limits, step, depth, -1 if evidence.problem.exact is None else 1)


class Search(Surface):
    """Finds the maxima of the evidence over θ and λ. It and its methods are collective.

    Attributes:
        pilot: A search on a sample of the data. If it finds a single peak, this one starts there.
        peak: The highest maximum, if it is a regular one that was found with a local model.
    """

    pilot: "Search | None" = None
    peak: Peak | None = None

    def maxima(self) -> tuple[list[Point], Array]:
        """The local maxima, highest first, and the covariance of the first's `logs`."""
        # Along λ alone, bracketing finds the maximum more exactly for a few more evaluations.
        self.peak = self._single_peak() if self._start or self.pilot else None
        if self.peak is not None:
            return [self.peak.point], self._with_common_scale(self.peak.covariance())
        self._uses_scores = False
        if not self._start:
            found = self._along_lam((), None, polish=True)
        else:
            optima = [self._maximise(start) for start in self._starts(self.best_at(self._start))]
            optimum = max(optima, key=lambda point: point.objective)
            if optimum.end > 0:
                # Without a signal all θ are as good, and the user's start is the most natural.
                optimum = self.best_at(self._start)
            found = self._along_lam(optimum.theta, optimum.log_lam, polish=True) + optima
        found.sort(key=lambda point: -point.objective - NEGLIGIBLE * abs(point.end))
        best, covariance = self._refine(found[0])
        distinct = [best]
        for point in found[1:]:
            if not any(_are_alike(point, other) for other in distinct):
                distinct.append(point)
        return distinct, covariance

    def _single_peak(self) -> Peak | None:
        """The maximum, if each value costs a solve and the scans show a strong signal and no rival.

        Otherwise the slower search follows, which copes with plateaus and with several maxima.
        """
        if self._is_cheap:
            return None
        with contextlib.suppress(ConvergenceError, InputError):
            if self.pilot and (rough := self.pilot._single_peak()):
                guess, floor = rough.point, rough.floor + self.pilot._origin(rough.point.theta)
                start = self._point(guess.theta, self._within_limits(guess.theta, guess.log_lam))
                if peak := self._climbed(start, floor - guess.log_lam + start.log_lam, rough):
                    return peak
        if (balanced := self._balanced()) is not None:
            peak = self._climbed(balanced, -math.inf)
            return peak if peak and not self._has_rival(peak) else None
        floor = -math.inf
        if self._known_log_lam is None:
            places, objectives = self._scan(self._start, None)
            drops = objectives.max() - objectives
            if len(local_maxima(objectives)) > 1 or drops[-1] < _DEEPEST_VALLEY:
                return None
            if drops[0] < _DEEPEST_VALLEY and self._n is None:
                top = drops.argmin()
                floor = float(
                    np.interp(_FLOOR_DROP * self._mode_counts[0], drops[top:], places[top:])
                )
        first = self.best_at(self._start)
        start, *rivals = self._starts(first, follows_ridge=True)
        if rivals or start.end > 0:
            return None
        self._modes = self._modes_at(first)
        return self._climbed(start, floor - self._origin(first.theta) + self._origin(start.theta))

    def _balanced(self) -> Point | None:
        """A point near the best λ for the first θ, by secant steps on the scores.

        It is None without scores, and unless the data clearly show both the signal and the noise.
        """
        if not self._uses_scores:
            return None
        evidence, rate = self.evidence(self._start), _USUAL_RATE
        point = self._point(self._start, self._within_limits(self._start, evidence.first_log_lam()))
        for _ in range(_MOST_SECANT_STEPS):
            if point.score is None or rate < _LEAST_RATE:
                break
            if abs(step := point.score.imbalance / rate) < _BALANCED:
                problem, log_n = evidence.problem, point.log_n
                if self._n is None:
                    log_n = math.log(problem.count / problem.total)
                no_signal = problem.log_density(EvidenceTerms(problem.total, 0.0), log_n)
                is_clear = problem.space.comm.bcast(point.objective > no_signal + _DEEPEST_VALLEY)
                return point if is_clear and point.score.information > _LEAST_INFORMATION else None
            log_lam = self._within_limits(self._start, point.log_lam + np.clip(step, -4, 4))
            last, point = point, self._point(self._start, log_lam)
            if point is last or not (point.score and last.score):
                break
            rate = (last.score.imbalance - point.score.imbalance) / (log_lam - last.log_lam)
        return None

    def _has_rival(self, peak: Peak) -> bool:
        """Whether a scan finds another maximum, along a parameter in which the peak is shallow."""
        drops = _SCAN_STEP**2 / 2 / np.maximum(peak.covariance().diagonal()[:-2], 1e-300)
        axes = np.flatnonzero(
            (np.ptp(self._limits, axis=1) > _SCANNED_WIDTH) & (drops < _SCAN_DEPTH)
        )
        # A scan moves the origin of log λ, on which the peak's coordinates rest.
        modes, found = self._modes, [self._along_axis(peak.point, int(x), True) for x in axes]
        self._modes = modes
        return any(len(x) > 1 or x[0].objective > peak.point.objective + 0.1 for x in found)

    def _within_limits(self, theta: tuple[float, ...], log_lam: float) -> float:
        return self._known_log_lam or float(np.clip(log_lam, *self.lam_limits(theta)))

    def _climbed(self, start: Point, log_floor: float, rough: Peak | None = None) -> Peak | None:
        """The peak near a start, if it is regular. `log_floor` is log λ₀ for the start's θ."""
        limits, floor = self.coordinates(start)[1], log_floor - self._origin(start.theta)
        peak = Peak(self._point, self._origin, limits, self._known_log_lam, self._n is None, floor)
        return peak if peak.climb(start, self._points.values(), rough) else None

    def profile_end(self, optimum: Point, drop: float) -> Point | None:
        """The farthest λ from a maximum at an end whose evidence is within `drop` of it."""
        places, objectives = self._scan(optimum.theta, optimum.log_lam)
        inside = np.flatnonzero(objectives > optimum.objective - drop)
        last = inside[0] if optimum.end > 0 else inside[-1]
        if not 0 <= last - optimum.end < len(places):
            return None
        crossing = brentq(
            lambda place: self._point(optimum.theta, place).objective - optimum.objective + drop,
            places[last],
            places[last - optimum.end],
            xtol=1e-3,
        )
        return self._point(optimum.theta, crossing)

    def _scan(self, theta: tuple[float, ...], start: float | None) -> tuple[Array, Array]:
        evidence = self.evidence(theta)
        return scan_lam(
            evidence,
            lambda place: self._point(theta, place).objective,
            evidence.first_log_lam() if start is None else start,
            self.lam_limits(theta),
        )

    def _along_lam(
        self, theta: tuple[float, ...], optimum: float | None, polish: bool
    ) -> list[Point]:
        """The maxima for one θ, highest first. `optimum` is the log λ of one, if known."""
        if self._known_log_lam is not None:
            return [self._point(theta, self._known_log_lam)]
        (places, objectives), found = self._scan(theta, optimum), []
        for index in local_maxima(objectives):
            place, end = places[index], int(index == len(places) - 1) - int(index == 0)
            if not end and (self._is_cheap or (polish and place != optimum)):
                place = minimize_scalar(
                    lambda place: -self._point(theta, place).objective,
                    bounds=places[[index - 1, index + 1]],
                    options={"xatol": 1e-5 if self._is_cheap else 0.05},
                ).x
            elif not end and optimum is None:
                around = slice(index - 1, index + 2)
                vertex = Polynomial.fit(places[around], objectives[around], 2).deriv().roots()[0]
                place = max(place, vertex, key=lambda place: self._point(theta, place).objective)
            point = self._point(theta, place)
            found.append(Point(theta, place, point.log_n, point.objective, end))
        return sorted(found, key=lambda point: -point.objective)

    def best_at(self, theta: tuple[float, ...]) -> Point:
        """The highest point for a θ."""
        if theta not in self._bests:
            self._bests[theta] = self._along_lam(theta, None, polish=False)[0]
        return self._bests[theta]

    def _starts(self, first: Point, follows_ridge: bool = False) -> list[Point]:
        """The points to optimise from, highest first.

        With `follows_ridge`, λ is not scanned again for each θ even if it is at a limit.
        """
        starts = [first]
        for axis in np.flatnonzero(np.ptp(self._limits, axis=1) > _SCANNED_WIDTH):
            starts = self._along_axis(starts[0], int(axis), follows_ridge) + starts[1:]
        return starts

    def _along_axis(self, base: Point, axis: int, follows_ridge: bool) -> list[Point]:
        place, tried = self.coordinates(base)[0], {}

        def objective(value: float) -> float:
            place[axis] = value
            # Where τ → 0 is best, no ridge leads to the λ of another θ.
            follows = follows_ridge or not (self._is_cheap or base.end)
            tried[value] = self.located(place) if follows else self.best_at(tuple(place[:-1]))
            return tried[value].objective

        values, objectives = scan(
            objective, place[axis], self._limits[axis], _SCAN_STEP, _SCAN_DEPTH
        )
        return [tried[values[index]] for index in local_maxima(objectives)]

    def _maximise(self, start: Point) -> Point:
        if start.end > 0:
            return start
        for _ in range(_MOST_GUESSES):
            if not (guesses := self._interpolated_maxima(start)):
                break
            step, is_close = guesses[0][0] - start.theta[0], self._has_partner(start)
            if is_close and abs(step) < _SAME_PLACE:
                return start
            step = step if is_close else math.copysign(max(abs(step), 2 * LEAST_GAP), step)
            point = self.best_at((float(np.clip(start.theta[0] + step, *self._limits[0])),))
            if point.objective > start.objective:
                start = point
            elif is_close:
                return start
        if self._is_cheap or self._known_log_lam is not None:
            theta = maximise(
                lambda x: self.best_at(tuple(x)).objective, np.array(start.theta), self._limits
            )
            return self.best_at(tuple(theta))
        place, limits = self.coordinates(start)
        optimum = self.located(maximise(lambda x: self.located(x).objective, place, limits))
        # The optimiser stalls on a ridge that bends away from its coordinates.
        is_bent = abs(math.log(self._modes_at(optimum) / self._modes)) > 0.4
        return (
            self._maximise(optimum)
            if is_bent and optimum.objective > start.objective + 1
            else optimum
        )

    def _has_partner(self, point: Point) -> bool:
        """Whether another known model is near. Far ones alone leave the slope open."""
        gaps = np.abs(np.array([*self._nodes]) - point.theta[0])
        return bool(((gaps > LEAST_GAP) & (gaps < _FARTHEST_PARTNER)).any())

    def _interpolated_maxima(self, start: Point) -> list[tuple[float, Array]]:
        """By each of an `Interpolant.pair`, the θ of the maximum and the covariance of its `logs`.

        It is sought between the known models next to the start. The list ends at the first
        interpolant that has none there.
        """
        found = []
        with contextlib.suppress(ConvergenceError):
            for each in Interpolant.pair(self._nodes, start.theta[0]) if self._nodes else []:
                found.append(self._maximum_of(each, start))
        return self._comm.bcast(found)

    def _maximum_of(self, interpolant: Interpolant, start: Point) -> tuple[float, Array]:
        (theta,), density = start.theta, interpolant.log_density

        def measure(x: Array) -> Array:
            known = self._known_log_lam
            log_lam = x[1] + interpolant.origin(x[0]) if known is None else known
            terms = interpolant.terms(x[0], log_lam)
            log_n = self._best_log_n(log_lam, terms, density.count)
            return np.append(density(terms, log_n), Point((x[0],), log_lam, log_n, 0.0).logs)

        place = np.array([theta, start.log_lam - interpolant.origin(theta)])
        limits = np.add.outer(place, [-_SCAN_STEP, _SCAN_STEP])
        limits[0] = limits[0].clip(min(self._nodes), max(self._nodes))
        limits[1] = place[1] - 20, place[1] + 20
        # The second run starts at the maximum, and so gives the curvature there.
        for _ in range(2):
            place, covariance = refine_maximum(measure, place, limits, self._free_at(start))
        if not covariance[0, 0]:
            raise ConvergenceError("the interpolant rises up to its limit")
        return float(place[0]), self._with_common_scale(covariance)

    def _free_at(self, optimum: Point) -> NDArray[np.bool_]:
        """Which of the `coordinates` to optimise. Without a signal, θ has no effect."""
        is_lam_free = not optimum.end and self._known_log_lam is None
        return np.append(np.full(len(optimum.theta), optimum.end <= 0), is_lam_free)

    def _refine(self, optimum: Point) -> tuple[Point, Array]:
        if len(guesses := self._interpolated_maxima(optimum)) == 2 and self._has_partner(optimum):
            is_there = all(abs(place - optimum.theta[0]) < _SAME_PLACE for place, _ in guesses)
            finer, coarser = (np.sqrt(np.abs(covariance.diagonal())) for _, covariance in guesses)
            if is_there and np.allclose(coarser, finer, rtol=_SAME_ERRORS):
                return optimum, guesses[0][1]
        (place, limits), free = self.coordinates(optimum), self._free_at(optimum)

        def measure(x: Array) -> Array:
            point = self.located(x)
            return np.append(point.objective, point.logs)

        place, covariance = refine_maximum(measure, place, limits, free)
        return replace(self.located(place), end=optimum.end), self._with_common_scale(covariance)

    def _with_common_scale(self, covariance: Array) -> Array:
        """Add the variance of the common factor on τ and the noise, if that was profiled."""
        if self._tau is None and self._n is None:
            covariance[-2:, -2:] += 0.5 / self._mode_counts[0]
        return covariance


def _are_alike(first: Point, second: Point) -> bool:
    """Whether they are one maximum, or lie on one plateau."""
    close = np.abs(first.logs - second.logs).max() < 0.3
    return close or abs(first.objective - second.objective) < 10 * NEGLIGIBLE
