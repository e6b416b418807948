"""The search for the maxima of the evidence.

θ holds the logarithms of the parameters that change the problem. The common scale of τ and the
noise is profiled in closed form, which leaves θ and log λ to be searched.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.polynomial import Polynomial
from scipy.optimize import brentq, minimize_scalar

from bayes_fem.learning.marginal_likelihood import MarginalLikelihood
from bayes_fem.learning.optimiser import NEGLIGIBLE, local_maxima, maximise, refine_maximum, scan
from bayes_fem.learning.unit_problem import UnitProblem
from bayes_fem.linalg.matrix import Array

logger = logging.getLogger("bayes_fem")

# Where each value costs a solve, no other maximum is sought beyond a valley this deep.
_DEEPEST_VALLEY = 30.0
# A parameter whose logarithm has a range wider than this is scanned before it is optimised.
_SCANNED_WIDTH, _SCAN_STEP, _SCAN_DEPTH = 3.5, 1.1, 6.0


@dataclass(frozen=True)
class Point:
    """Values of the hyperparameters, with the log evidence that they have.

    Attributes:
        objective: The log evidence; for a field, up to a constant.
        end: 1 at the largest λ that is tried, −1 at the smallest, and 0 between them.
    """

    theta: tuple[float, ...]
    log_lam: float
    log_n: float
    objective: float
    end: int = 0

    @property
    def logs(self) -> Array:
        """The logarithms of the parameters, of τ and of the noise level."""
        return np.array([*self.theta, -(self.log_lam + self.log_n) / 2, -self.log_n / 2])


def scan_lam(
    evidence: MarginalLikelihood,
    objective: Callable[[float], float],
    start: float,
    limits: tuple[float, float],
) -> tuple[Array, Array]:
    """Values of log λ and the objective at each, as densely as their cost allows. Collective."""
    step, depth = (0.5, math.inf) if evidence.is_cheap else (2.5, _DEEPEST_VALLEY)
    return scan(objective, start, limits, step, depth)


class Search:
    """Finds the maxima of the evidence over θ and λ. It and its methods are collective.

    Args:
        problem_at: Gives the problem for a θ.
        method: Gives the evidence of the first problem. The later ones get the same method.
        start: The first θ.
        limits: A row (lower, upper) for each entry of θ.
        tau, n: Their known values, or None if they are to be fitted.

    Attributes:
        evaluations: The number of models that were set up, or of λ that were solved for.
    """

    def __init__(
        self,
        problem_at: Callable[[tuple[float, ...]], UnitProblem],
        method: Callable[[UnitProblem], MarginalLikelihood],
        start: Array,
        limits: Array,
        tau: float | None,
        n: float | None,
    ) -> None:
        self._problem_at, self._method = problem_at, method
        self._start, self._limits, self._tau, self._n = tuple(start), limits, tau, n
        self._first: MarginalLikelihood | None = None
        self._points: dict[tuple[tuple[float, ...], float], Point] = {}
        self._bests: dict[tuple[float, ...], Point] = {}
        # Only two are kept, since each holds matrices on the mesh.
        self.evidence = lru_cache(maxsize=2)(self._new_evidence)
        self.evaluations = 0
        self._is_cheap = self.evidence(self._start).is_cheap
        self._modes = 0.0

    def maxima(self) -> tuple[list[Point], Array]:
        """The local maxima, highest first, and the covariance of the first's `logs`."""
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
        self.evaluations += evidence.is_cheap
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
            self._points[theta, log_lam] = Point(theta, log_lam, log_n, objective)
            if not evidence.is_cheap:
                self.evaluations += 1
                logger.info("fitting: evaluation %d gives %.3f", self.evaluations, objective)
        return self._points[theta, log_lam]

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

    def _starts(self, first: Point) -> list[Point]:
        """The points to optimise from, highest first."""
        starts = [first]
        for axis in np.flatnonzero(np.ptp(self._limits, axis=1) > _SCANNED_WIDTH):
            starts = self._along_axis(starts[0], int(axis)) + starts[1:]
        return starts

    def _along_axis(self, base: Point, axis: int) -> list[Point]:
        place, tried = self.coordinates(base)[0], {}

        def objective(value: float) -> float:
            place[axis] = value
            # Where τ → 0 is best, no ridge leads to the λ of another θ.
            follows = not self._is_cheap and not base.end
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
        if self._tau is None and self._n is None:
            covariance[-2:, -2:] += 0.5 / self.evidence(optimum.theta).problem.count
        point = self.located(place)
        return Point(
            point.theta, point.log_lam, point.log_n, point.objective, optimum.end
        ), covariance

    # The data fix the number of modes that they determine far better than they fix λ or θ.
    # Counting log λ from where that number is reached straightens the ridge of the evidence.

    def _modes_at(self, point: Point) -> float:
        problem = self.evidence(point.theta).problem
        numbers = np.geomspace(problem.count, 1, 30)
        return float(np.interp(point.log_lam, [problem.log_lam_for(k) for k in numbers], numbers))

    def _origin(self, theta: tuple[float, ...]) -> float:
        problem = self.evidence(theta).problem
        return problem.space.comm.bcast(problem.log_lam_for(self._modes))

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
