"""The search for the maxima of the evidence.

θ holds the logarithms of the parameters that change the problem. The common scale of τ and the
noise is profiled in closed form, which leaves θ and log λ to be searched.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.polynomial import Polynomial
from scipy.optimize import brentq, minimize_scalar

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.learning.marginal_likelihood import MarginalLikelihood
from bayes_fem.learning.optimiser import NEGLIGIBLE, local_maxima, maximise, refine_maximum, scan
from bayes_fem.learning.peak import Peak, Point
from bayes_fem.learning.unit_problem import UnitProblem
from bayes_fem.linalg.matrix import Array
from bayes_fem.progress import Task

# Where each value costs a solve, no other maximum is sought beyond a valley this deep.
_DEEPEST_VALLEY = 30.0
# λ₀ of a `Peak` is where the evidence has fallen this far for each datum.
_FLOOR_DROP = 0.01
# A parameter whose logarithm has a range wider than this is scanned before it is optimised.
_SCANNED_WIDTH, _SCAN_STEP, _SCAN_DEPTH = 3.5, 1.1, 6.0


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


class Search:
    """Finds the maxima of the evidence over θ and λ. It and its methods are collective.

    Args:
        problem_at: Gives the problem for a θ.
        method: Gives the evidence of the first problem. The later ones get the same method.
        start: The first θ.
        limits: A row (lower, upper) for each entry of θ.
        tau, n: Their known values, or None if they are to be fitted.
        task: Counts the evaluations for the user.
        pilot: A search on a sample of the data. If it finds a single peak, this one starts there.

    Attributes:
        evaluations: The number of models that were set up, or of λ that were solved for.
        peak: The highest maximum, if it is a regular one that was found with a local model.
    """

    def __init__(
        self,
        problem_at: Callable[[tuple[float, ...]], UnitProblem],
        method: Callable[[UnitProblem], MarginalLikelihood],
        start: Array,
        limits: Array,
        tau: float | None,
        n: float | None,
        task: Task,
        pilot: "Search | None" = None,
    ) -> None:
        self._problem_at, self._method = problem_at, method
        self._start, self._limits, self._tau, self._n = tuple(start), limits, tau, n
        self._first: MarginalLikelihood | None = None
        self._points: dict[tuple[tuple[float, ...], float], Point] = {}
        self._bests: dict[tuple[float, ...], Point] = {}
        self._origins: dict[tuple[float, ...], Array] = {}
        # Only the last two and the best are kept, since each holds matrices on the mesh.
        self._recent = lru_cache(maxsize=2)(self._new_evidence)
        self._highest: tuple[Point, MarginalLikelihood] | None = None
        self._task, self._pilot, self.evaluations = task, pilot, 0
        self.peak: Peak | None = None
        self._is_cheap = self.evidence(self._start).is_cheap
        self._modes = 0.0

    def maxima(self) -> tuple[list[Point], Array]:
        """The local maxima, highest first, and the covariance of the first's `logs`."""
        # Along λ alone, bracketing finds the maximum more exactly for a few more evaluations.
        self.peak = self._single_peak() if self._start or self._pilot else None
        if self.peak is not None:
            return [self.peak.point], self._with_common_scale(self.peak.covariance())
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

    def evidence(self, theta: tuple[float, ...]) -> MarginalLikelihood:
        """That of the model for a θ."""
        if self._highest and self._highest[0].theta == theta:
            return self._highest[1]
        return self._recent(theta)

    def _single_peak(self) -> Peak | None:
        """The maximum, if each value costs a solve and the scans show a strong signal and no rival.

        Otherwise the slower search follows, which copes with plateaus and with several maxima.
        """
        if self._is_cheap:
            return None
        with contextlib.suppress(ConvergenceError, InputError):
            if self._pilot and (rough := self._pilot._single_peak()):
                guess, floor = rough.point, rough.floor + self._pilot._origin(rough.point.theta)
                start = self._point(guess.theta, self._within_limits(guess.theta, guess.log_lam))
                if peak := self._climbed(start, floor - guess.log_lam + start.log_lam):
                    return peak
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

    def _within_limits(self, theta: tuple[float, ...], log_lam: float) -> float:
        return self._known_log_lam or float(np.clip(log_lam, *self.lam_limits(theta)))

    def _climbed(self, start: Point, log_floor: float) -> Peak | None:
        """The peak near a start, if it is regular. `log_floor` is log λ₀ for the start's θ."""
        limits, floor = self.coordinates(start)[1], log_floor - self._origin(start.theta)
        peak = Peak(self._point, self._origin, limits, self._known_log_lam, self._n is None, floor)
        return peak if peak.climb(start, self._points.values()) else None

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

    def _new_evidence(self, theta: tuple[float, ...]) -> MarginalLikelihood:
        problem = self._problem_at(theta)
        if self._first:
            evidence = self._first.for_other(problem)
        else:
            evidence = self._first = self._method(problem)
        if evidence.is_cheap:
            self._count_evaluation()
        origins = [problem.log_lam_for(modes) for modes in self._mode_counts]
        self._origins[theta] = np.array(problem.space.comm.bcast(origins))
        return evidence

    def _point(self, theta: tuple[float, ...], log_lam: float) -> Point:
        if (theta, log_lam) not in self._points:
            evidence = self.evidence(theta)
            problem, terms = evidence.problem, evidence.terms(log_lam)
            if self._n is not None:
                log_n = math.log(self._n)
            elif self._tau is not None:
                log_n = -log_lam - 2 * math.log(self._tau)
            else:
                log_n = math.log(problem.count / terms.square)
            objective = problem.space.comm.bcast(float(problem.log_density(terms, log_n)))
            point = self._points[theta, log_lam] = Point(theta, log_lam, log_n, objective)
            if self._highest is None or objective > self._highest[0].objective:
                self._highest = point, evidence
            if not evidence.is_cheap:
                self._count_evaluation()
        return self._points[theta, log_lam]

    def _count_evaluation(self) -> None:
        self.evaluations += 1
        best = self._highest and f"log evidence {self._highest[0].objective:.3f}"
        self._task.advance(note=best)

    @property
    def _known_log_lam(self) -> float | None:
        return -math.log(self._n * self._tau**2) if self._n and self._tau else None

    def lam_limits(self, theta: tuple[float, ...]) -> tuple[float, float]:
        """The least and the largest log λ worth trying for a θ."""
        return self.evidence(theta).limits(self._tau, self._n)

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

    def _refine(self, optimum: Point) -> tuple[Point, Array]:
        place, limits = self.coordinates(optimum)
        # Without a signal, θ has no effect.
        free = np.append(np.full(len(optimum.theta), optimum.end <= 0), not optimum.end)
        free[-1] &= self._known_log_lam is None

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

    # The data fix the number of modes that they determine far better than they fix λ or θ.
    # Counting log λ from where that number is reached straightens the ridge of the evidence.

    @cached_property
    def _mode_counts(self) -> Array:
        """The numbers of modes, from all down to one, for which the origins are tabulated."""
        assert self._first is not None
        return np.geomspace(self._first.problem.count, 1, 30)

    def _origins_of(self, theta: tuple[float, ...]) -> Array:
        if theta not in self._origins:
            self.evidence(theta)
        return self._origins[theta]

    def _modes_at(self, point: Point) -> float:
        return float(np.interp(point.log_lam, self._origins_of(point.theta), self._mode_counts))

    def _origin(self, theta: tuple[float, ...]) -> float:
        return float(np.interp(-self._modes, -self._mode_counts, self._origins_of(theta)))

    def coordinates(self, point: Point) -> tuple[Array, Array]:
        """The coordinates of a point, and their limits. It also sets the origin of log λ."""
        self._modes = self._modes_at(point)
        origin = self._origin(point.theta)
        low, high = self.lam_limits(point.theta)
        ends = np.array([min(low, point.log_lam), max(high, point.log_lam)]) - origin
        return np.append(point.theta, point.log_lam - origin), np.vstack([self._limits, ends])

    def located(self, coordinates: Array) -> Point:
        """The point that has these `coordinates`."""
        theta, known = tuple(coordinates[:-1]), self._known_log_lam
        log_lam = self._origin(theta) + coordinates[-1] if known is None else known
        # A point that comes back from its coordinates is not solved for again.
        near = (key[1] for key in self._points if key[0] == theta and abs(key[1] - log_lam) < 1e-12)
        return self._point(theta, next(near, log_lam))


def _are_alike(first: Point, second: Point) -> bool:
    """Whether they are one maximum, or lie on one plateau."""
    close = np.abs(first.logs - second.logs).max() < 0.3
    return close or abs(first.objective - second.objective) < 10 * NEGLIGIBLE
