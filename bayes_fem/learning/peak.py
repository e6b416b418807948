"""Climbing a peak of the evidence in few evaluations, where each of them costs a solve.

The coordinates are θ and s = ½ log(λ + λ₀), with λ counted from an origin that follows the ridge of
the evidence. Where the data determine the noise well, λ₀ is zero. Where they allow it to vanish, λ₀
is about the largest λ that they allow. That turns the long plateau of small log λ into a short
stretch, over which the evidence is nearly quadratic.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from bayes_fem.learning.local_model import LocalModel, Slopes, surrounding
from bayes_fem.learning.surface import Point
from bayes_fem.linalg.matrix import Array

# Below this curvature in s, the interval of the noise level is too wide to be symmetric.
_SHARP = 30.0
# λ₀ is then this far above the best λ, in the logarithm.
_FLOOR_ABOVE = 2.5
# Below this curvature in any direction, the evidence has a plateau rather than a peak.
_FLAT = 0.05
# A plateau reaches a limit if the evidence there is at most this much lower.
_LEVEL = 0.01
# The evidence has no plateau if it is so much lower without noise.
_CLIFF = 100.0
_EVALUATIONS_PER_TERM = 4
# Known points that are farther than this from the start tell nothing about the peak.
_FARTHEST = 5.0
# The first step along each coordinate, and that from a start which no scan has improved.
_STEP, _WIDE_STEP = 0.25, 0.6
# The end of an interval stands if the evidence puts it within this share of the right quantile.
_QUANTILE_RTOL = 0.08


class Peak:
    """A local maximum of the evidence. Its methods are collective.

    Args:
        evaluate: Gives the point for a θ and a log λ.
        origin: Gives the origin of log λ for a θ.
        limits: A row (lower, upper) for each entry of θ, and one for log λ less its origin.
        known_log_lam: The value of log λ, if it is not fitted.
        may_vanish: Whether the noise is fitted, so that the evidence may level off at small λ.
        floor: log λ₀ less the origin, if the noise is already known to be poorly determined.

    Attributes:
        point: The maximum, once `climb` has found it.
    """

    point: Point

    def __init__(
        self,
        evaluate: Callable[[tuple[float, ...], float], Point],
        origin: Callable[[tuple[float, ...]], float],
        limits: Array,
        known_log_lam: float | None,
        may_vanish: bool,
        floor: float = -math.inf,
    ) -> None:
        self._evaluate, self._origin, self._lam_limits = evaluate, origin, limits[-1]
        self._theta_limits, self._known_log_lam = limits[:-1].copy(), known_log_lam
        self._may_vanish, self.floor, self._is_on_trial = may_vanish, floor, False

    def climb(self, start: Point, known: Iterable[Point], rough: "Peak | None" = None) -> bool:
        """Find the maximum near a start, and return False if the evidence has no regular one.

        The `known` points, which include the start, save evaluations. So does a `rough` peak, of a
        sample of the data, which shows how far the maximum may be.
        """
        centre, count = self._place_of(start), len(self._limits)
        points = [each for each in known if np.abs(self._place_of(each) - centre).max() < _FARTHEST]
        places = np.array([self._place_of(each) for each in points])
        steps = np.full(count, _STEP) if rough is None else rough._widths().clip(_STEP / 10, _STEP)
        if self._has_scores(points) and start.score and self.floor == -math.inf:
            centre[-1] += np.clip(
                start.score.of_objective / start.score.information / 2, -_STEP, _STEP
            )
            steps = np.full(count - 1, _WIDE_STEP)
        points += map(self._at, surrounding(places, centre, self._limits, steps))
        for _ in range(_EVALUATIONS_PER_TERM * (count + 1) * (count + 2) // 2):
            self._model = model = self._modelled(points)
            if self._may_vanish and self.floor == -math.inf and self._is_blunt(points):
                self.floor = 2 * model.centre[-1] + _FLOOR_ABOVE
                self._model = model = self._modelled(points)
            if (place := model.next_place()) is None and (place := self._end_of_plateau()) is None:
                break
            if (point := self._at(place)) in points:
                return False
            drop = max(each.objective for each in points) - point.objective
            if self._is_on_trial and drop > _LEVEL:
                return False
            self._is_on_trial = False
            is_steep = point.score.of_objective > 1 if point.score else place is model.centre
            is_noiseless = self.floor > -math.inf and place[-1] <= self._limits[-1, 0]
            if is_noiseless and is_steep and drop > _CLIFF:
                # A mesh that cannot interpolate the readings leaves no plateau.
                self.floor, self._may_vanish = -math.inf, False
            else:
                points.append(point)
        else:
            return False
        free = model.is_free
        best = next(each for each in reversed(points) if model.is_maximum(self._place_of(each)))
        is_at_end = self._known_log_lam is None and not free[-1]
        if is_at_end and (model.slopes[-1, 0] > 0 or self.floor == -math.inf):
            return False
        self.point = replace(best, end=-is_at_end)
        return bool((np.linalg.eigvalsh(model.curvature[np.ix_(free, free)]) > _FLAT).all())

    def covariance(self) -> Array:
        """That of `point.logs` from the curvature, with any coordinate at a limit held."""
        model, count = self._model, len(self.point.theta)
        of_tau, of_lam = model.slopes[:, 1], model.slopes[:, 2].copy()
        if self._known_log_lam is None:
            of_lam[-1] += self._log_lam_per_s(self.point)
        else:
            of_lam[:] = 0
        slopes = np.column_stack([np.eye(len(of_tau), count), of_tau, of_tau + of_lam / 2])
        slopes, free = slopes[model.is_free], np.ix_(model.is_free, model.is_free)
        return slopes.T @ np.linalg.solve(model.curvature[free], slopes)

    def noise_end(self, side: int, quantile: float) -> Point | None:
        """The point at which the profile of λ has fallen to a normal quantile, on one side.

        The model predicts it and one evaluation checks it; it is None if that fails. If the noise
        may vanish, it is the point at the least λ, with `end` = −1.
        """
        if self.floor == -math.inf:
            return None
        model, drop = self._model, quantile**2 / 2
        others = np.flatnonzero(model.is_free[:-1])
        way = np.eye(len(model.centre))[-1]
        way[others] = -np.linalg.solve(
            model.curvature[np.ix_(others, others)], model.curvature[others, -1]
        )
        falling, bending = -side * way @ model.slopes[:, 0], max(way @ model.curvature @ way, 1e-9)
        distance = 2 * drop / (falling + math.sqrt(falling**2 + 2 * bending * drop))
        room = abs(self._limits[-1, int(side > 0)] - model.centre[-1])
        for _ in range(3):
            distance = min(distance, room)
            point = self._at((model.centre + side * distance * way).clip(*self._limits.T))
            share = math.sqrt(max(self.point.objective - point.objective, 0) / drop)
            if distance == room and share < 1:
                return replace(point, end=-1) if side < 0 else None
            if abs(share - 1) < _QUANTILE_RTOL:
                return point
            if not 0.5 < share < 2:
                break
            distance /= share ** (1 + max(falling, 0) * distance / drop)
        return None

    @property
    def _limits(self) -> Array:
        if self._known_log_lam is not None:
            return self._theta_limits
        return np.vstack([self._theta_limits, np.logaddexp(self._lam_limits, self.floor) / 2])

    def _place_of(self, point: Point) -> Array:
        above = point.log_lam - self._origin(point.theta)
        return np.append(point.theta, np.logaddexp(above, self.floor) / 2)[: len(self._limits)]

    def _at(self, place: Array) -> Point:
        if self._known_log_lam is not None:
            return self._evaluate(tuple(place), self._known_log_lam)
        theta, above = tuple(place[:-1]), self._lam_limits[0]
        if place[-1] > self._limits[-1, 0] + 1e-12:
            above = 2 * place[-1] + math.log1p(-math.exp(self.floor - 2 * place[-1]))
        return self._evaluate(theta, self._origin(theta) + above)

    def _modelled(self, points: list[Point]) -> LocalModel:
        places = np.array([self._place_of(each) for each in points])
        values = [[each.objective, each.logs[-2], self._origin(each.theta)] for each in points]
        if not self._has_scores(points):
            return LocalModel(places, np.array(values), self._limits)
        scores = [
            (x.of_objective, x.of_log_tau, 0, x.error) for each in points if (x := each.score)
        ]
        in_s = np.array(scores) * np.array([self._log_lam_per_s(each) for each in points])[:, None]
        return LocalModel(places, np.array(values), self._limits, Slopes(in_s[:, :3], in_s[:, 3]))

    def _end_of_plateau(self) -> Array | None:
        """If the evidence is flat in a parameter, hold that at its nearer limit and go there.

        A range does this when the data show no sill.
        """
        model, count = self._model, len(self._theta_limits)
        free = np.flatnonzero(model.is_free)
        sizes, ways = np.linalg.eigh(model.curvature[np.ix_(free, free)])
        if (
            not len(free)
            or sizes[0] > _FLAT
            or (axis := free[np.abs(ways[:, 0]).argmax()]) >= count
        ):
            return None
        place, ends = model.centre.copy(), self._theta_limits[axis]
        place[axis] = ends[:] = ends[np.abs(ends - place[axis]).argmin()]
        self._is_on_trial = True
        return place

    def _widths(self) -> Array:
        """Along each coordinate alone, about the distance at which the evidence has fallen by 2."""
        model = self._model
        return 2 / np.sqrt(np.abs(model.curvature.diagonal()) + model.slopes[:, 0] ** 2 + 1)

    def _is_blunt(self, points: list[Point]) -> bool:
        """Whether the data determine the noise poorly, near the best of the points."""
        if self._known_log_lam is not None:
            return False
        if score := max(points, key=lambda each: each.objective).score:
            return 4 * score.information + 2 * abs(score.of_objective) < _SHARP
        return bool(abs(self._model.curvature[-1, -1]) + abs(self._model.slopes[-1, 0]) < _SHARP)

    def _has_scores(self, points: list[Point]) -> bool:
        return self._known_log_lam is None and all(each.score for each in points)

    def _log_lam_per_s(self, point: Point) -> float:
        return 2 * (1 + math.exp(self.floor - point.log_lam + self._origin(point.theta)))
