"""A model of a log likelihood near its maximum, from all the values that are known so far.

The model is a Taylor series whose terms beyond the second order are random, with sizes in
proportion to the curvature. Near values thus count for more than far ones, and the model knows the
errors of its gradient and its Hessian, and which further value would lessen them most. All
coordinates are logarithms. Values may come with an estimated slope along the last coordinate.
Nothing here communicates.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from bayes_fem.learning.optimiser import NEGLIGIBLE
from bayes_fem.linalg.matrix import Array

# The curvature changes by about itself over this distance, and a ridge bends by this share of the
# square of the distance along it.
_LENGTH, _BEND = 1.5, 0.1
# The errors allowed in the gradient and in the Hessian, in coordinates in which the Hessian is one.
_GRADIENT_ERROR, _HESSIAN_ERROR = 0.05, 0.1
# The maximum is placed to this error, or to this share of its variance if that is more.
_PLACE_ERROR, _SHARE_OF_VARIANCE = 0.0025, 0.0125
_VALUE_ERROR, _LEAST_CURVATURE = 1e-4, 0.05
_NEWTON_STEP, _LONGEST_STEP, _NEAR = 0.25, 0.8, 0.1
_RADII = 0.03, 0.06, 0.12, 0.25
_MOST_NEWTON_STEPS, _DIFFERENCE = 30, 0.01
# Values that are much deeper than this below the best are trusted only to a share of their depth.
_DEEP, _SHARE_OF_DEPTH = 100.0, 0.1


class Slopes(NamedTuple):
    """Estimates of the slopes along the last coordinate, at each known place.

    Attributes:
        values: Of shape (count, quantities).
        errors: The standard error of each slope of the log likelihood. It comes from fixed random
            probes, and so is nearly the same at near places.
    """

    values: Array
    errors: Array


class _Observations(NamedTuple):
    """Values and slopes, as weighted sums of the model at two steps from the centre.

    Attributes:
        steps: Of shape (2, count, coordinates).
        weights: Of shape (2, count).
        errors: As for `Slopes`; zero for a value.
    """

    steps: Array
    weights: Array
    errors: Array

    @classmethod
    def at(cls, steps: Array, errors: Array | None) -> "_Observations":
        """The values at some steps, and then their slopes if those have `errors`."""
        values = cls(np.array([steps, steps]), np.full((2, len(steps)), 0.5), np.zeros(len(steps)))
        if errors is None:
            return values
        sides = np.array([1, -1])[:, None]
        shifted = steps + _DIFFERENCE * sides[..., None] * np.eye(steps.shape[1])[-1]
        weights = np.hstack([values.weights, sides * values.weights / _DIFFERENCE])
        return cls(np.hstack([values.steps, shifted]), weights, np.append(values.errors, errors))


class LocalModel:
    """The model, centred on its own maximum within a step of the best known place.

    Args:
        places: Of shape (count, coordinates). They must surround a place along every coordinate.
        values: Of shape (count, quantities): the log likelihood, and then other smooth quantities.
        limits: A row (lower, upper) for each coordinate.
        known_slopes: If there are any, the places need not differ in the last coordinate.

    Attributes:
        centre: The maximiser.
        slopes: The gradients of all quantities there, of shape (coordinates, quantities).
        curvature: Minus the Hessian of the log likelihood there.
        is_free: For each coordinate, whether the maximum is not held by its limit.
    """

    def __init__(
        self, places: Array, values: Array, limits: Array, known_slopes: Slopes | None = None
    ) -> None:
        self._pairs, self._limits = np.triu_indices(len(limits)), limits
        best = values[:, 0].argmax()
        self._places, self._values = places, values - values[best]
        depths = -self._values[:, 0]
        shares = _SHARE_OF_DEPTH * depths / (depths + _DEEP)
        self._own_errors, self._slope_errors = _VALUE_ERROR + shares * depths, None
        if known_slopes is not None:
            self._values = np.vstack([self._values, known_slopes.values])
            own = shares * np.abs(known_slopes.values[:, 0]) + 0.01 * known_slopes.errors
            self._own_errors = np.append(self._own_errors, _VALUE_ERROR + own)
            self._slope_errors, self._next_error = known_slopes.errors, known_slopes.errors[best]
        self.centre, self.curvature = places[best].clip(*limits.T), np.eye(len(limits))
        low, high = np.clip(np.add.outer([-_LONGEST_STEP, _LONGEST_STEP], self.centre), *limits.T)
        for _ in range(3):
            self._fit()
        for count in range(_MOST_NEWTON_STEPS):
            step = self._newton_step(low, high)
            if step @ self._metric @ step < NEGLIGIBLE / 100:
                break
            # The weights move with the centre, so full steps may swing about the maximum.
            share = min(1 / (1 + count / 5), _NEWTON_STEP / np.abs(step).max())
            self.centre = self.centre + share * step
            self._fit()
        self.centre = (self.centre + self._newton_step(low, high)).clip(low, high)
        self._fit()
        self.is_free = self._free_within(*limits.T)

    def is_maximum(self, place: Array) -> bool:
        """Whether a place is as good as the centre."""
        step = place - self.centre
        loss = step @ self._metric @ step / 2 + abs(step @ self.slopes[:, 0])
        is_near = (np.abs(step) < np.where(self.is_free, self._place_errors(), 1e-9)).all()
        return bool(is_near and loss < NEGLIGIBLE)

    def next_place(self) -> Array | None:
        """Where to evaluate next; None once the maximum and its curvature are known well enough."""
        if np.linalg.norm(self._places - self.centre, axis=1).min() > _NEAR:
            return self.centre
        # Each row takes the model's standardised errors to one error, over what is allowed for it.
        errors = self._judged_errors()
        if np.vecdot(errors, errors).max() * self._inflation < 1:
            return None if any(map(self.is_maximum, self._places)) else self.centre
        axes = np.linalg.eigh(self._metric)[1].T
        pairs = itertools.combinations(axes, 2)
        ways = np.array([*axes, *((a + s * b) / 2**0.5 for a, b in pairs for s in (1, -1))])
        steps = np.multiply.outer(_RADII, np.vstack([ways, -ways])).reshape(-1, len(axes))
        candidates = np.vstack([self.centre, self.centre + steps]).clip(*self._limits.T)
        count, has_slopes = len(candidates), self._slope_errors is not None
        new = _Observations.at(
            candidates - self.centre, np.full(count, self._next_error) if has_slopes else None
        )
        across = self._whiten(self._covariance(self._known, new))
        shared = (self._terms(new) - across.T @ self._design) @ self._root
        own = self._covariance(new, new) - across.T @ across + shared @ shared.T
        own += np.diag((_VALUE_ERROR + 0.01 * new.errors) ** 2 + 1e-8 * np.abs(own.diagonal()))
        # Each candidate gives a value, and perhaps a slope.
        rows = np.arange(len(own)).reshape(-1, count).T
        among, gains = own[rows[:, :, None], rows[:, None]], (shared @ errors.T)[rows]
        left = np.vecdot(errors, errors) - (gains * np.linalg.solve(among, gains)).sum(axis=1)
        return candidates[np.log1p(left.clip(0) * self._inflation).sum(axis=1).argmin()]

    def _place_errors(self) -> Array:
        return np.maximum(_PLACE_ERROR, _SHARE_OF_VARIANCE * np.linalg.inv(self._metric).diagonal())

    def _fit(self) -> None:
        """Generalised least squares for the terms up to the second order, about the centre."""
        sizes, axes = np.linalg.eigh(self.curvature)
        self._metric = axes * np.maximum(np.abs(sizes), _LEAST_CURVATURE) @ axes.T
        count = len(self.centre)
        self._known = _Observations.at(self._places - self.centre, self._slope_errors)
        covariance = self._covariance(self._known, self._known)
        covariance += np.diag(self._own_errors**2 + 1e-8 * covariance.diagonal())
        self._factor = np.linalg.cholesky(covariance)
        self._design, data = self._whiten(self._terms(self._known)), self._whiten(self._values)
        # Until values tell otherwise, the coordinates are taken to be about uncorrelated.
        (rows, columns), roots = self._pairs, np.sqrt(self._metric.diagonal())
        prior = np.where(rows == columns, 1e-6, 1) / (roots[rows] * roots[columns])
        prior = np.append(np.full(1 + count, 1e-9), prior)
        left, right = np.linalg.qr(np.vstack([self._design, np.diag(prior)]))
        self._root = np.linalg.inv(right)
        terms = self._root @ (left[: len(data)].T @ data)
        self.slopes, self.curvature = terms[1 : 1 + count], -self._hessians(terms[:, 0])
        misfit = np.square(data[:, 0] - self._design @ terms[:, 0]).sum()
        self._inflation = max(misfit / max(len(data) - len(terms), 1), 1)

    def _whiten(self, columns: Array) -> Array:
        return solve_triangular(self._factor, columns, lower=True, check_finite=False)

    def _terms(self, seen: _Observations) -> Array:
        """A row for each observation, with its factors on the value, gradient and Hessian."""
        (rows, columns), steps = self._pairs, seen.steps
        squares = steps[..., rows] * steps[..., columns] / (1 + (rows == columns))
        terms = np.concatenate([np.ones_like(steps[..., :1]), steps, squares], axis=-1)
        return (seen.weights[..., None] * terms).sum(axis=0)

    def _hessians(self, terms: Array) -> Array:
        """From coefficients of the `_terms`, along the last axis, to their symmetric matrices."""
        (rows, columns), count = self._pairs, len(self.centre)
        matrices = np.empty((*terms.shape[:-1], count, count))
        matrices[..., rows, columns] = matrices[..., columns, rows] = terms[..., 1 + count :]
        return matrices

    def _covariance(self, first: _Observations, second: _Observations) -> Array:
        """That of the terms beyond the second order, and of the errors of the slopes."""
        left, right, metric = first.steps[:, None], second.steps.mT, self._metric
        plain = left @ right
        changing = (left @ metric @ right / 2) ** 2 * np.expm1(plain / _LENGTH**2)
        bent = (_BEND * plain) ** 2
        bent = bent * (left @ metric @ metric @ right + bent * metric.trace() ** 2 / 4)
        remainder = np.einsum("ai,abij,bj->ij", first.weights, changing + bent, second.weights)
        gaps = cdist(first.steps.mean(axis=0), second.steps.mean(axis=0), "sqeuclidean")
        return remainder + np.outer(first.errors, second.errors) * np.exp(-gaps / _LENGTH**2)

    def _free_within(self, low: Array, high: Array) -> NDArray[np.bool_]:
        rising = self.slopes[:, 0] > 0
        return np.where(rising, self.centre < high - 1e-9, self.centre > low + 1e-9)

    def _newton_step(self, low: Array, high: Array) -> Array:
        """To the maximum of the quadratic terms, with the coordinates held that meet a limit."""
        free, step = self._free_within(low, high), np.zeros(len(low))
        while free.any():
            pull = self.slopes[:, 0] - self._metric[:, ~free] @ step[~free]
            step[free] = np.linalg.solve(self._metric[np.ix_(free, free)], pull[free])
            inside = step.clip(low - self.centre, high - self.centre)
            if (inside == step).all():
                break
            free, step = free & (inside == step), inside
        return step

    def _judged_errors(self) -> Array:
        # At a limit the likelihood falls by its slope too, which may leave the curvature no say.
        held = np.where(self.is_free, 0, self.slopes[:, 0])
        units = np.linalg.inv(np.linalg.cholesky(self._metric + np.diag(held**2 + 0.5))).T
        gradients = self._root[1 : 1 + len(units)].T @ units / _GRADIENT_ERROR
        hessians = units.T @ self._hessians(self._root.T) @ units / _HESSIAN_ERROR
        places = gradients @ units.T * _GRADIENT_ERROR / (4 * self._place_errors())
        return np.vstack([gradients.T, places.T, hessians[:, *self._pairs].T])


def surrounding(places: Array, centre: Array, limits: Array, steps: Array) -> list[Array]:
    """The further places that a `LocalModel` needs: three values of each coordinate in all.

    They lie about one of the `steps` from the centre, along each coordinate that has a step.
    """
    wanted = []
    for axis, step in enumerate(steps):
        low, high = limits[axis]
        size = min(step, (high - low) / 4)
        seen = np.unique(np.round(4 * places[:, axis] / size)) * size / 4
        values = centre[axis] + size * np.array([1, -1, 2, -2])
        values = values[(low <= values) & (values <= high)]
        values = values[np.abs(values[:, None] - seen).min(axis=1) > size / 2]
        for value in values[: max(3 - len(seen), 0)]:
            wanted.append(np.where(np.arange(len(centre)) == axis, value, centre))
    return wanted
