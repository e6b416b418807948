"""Maximising a smooth log density in few evaluations. All coordinates are logarithms."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array

NEGLIGIBLE = 2e-3
"""A difference of log densities that is too small to prefer either."""
_MOST_EVALUATIONS, _MOST_NEWTON_STEPS = 150, 40
_DIFFERENCE_STEP = 0.05
_LEAST_CURVATURE = 1e-4
_WELL_BELOW = 3.0
_LINEAR, _LARGEST_RISE_TO_PLATEAU = 0.2, 300.0


def scan(
    objective: Callable[[float], float],
    start: float,
    limits: tuple[float, float],
    step: float,
    depth: float,
    first_side: int = 1,
) -> tuple[Array, Array]:
    """Evaluate in even steps to both sides of `start`, and return the sorted places and values.

    Each side ends at its limit, or where the objective has fallen `depth` below its largest value.
    Unless that is infinite, it skips along a plateau to the limit. The upper side comes first,
    unless `first_side` is −1.
    """
    start = float(np.clip(start, *limits))
    found = {start: objective(start)}
    for limit in limits[::-first_side]:
        place = start
        rises: list[float] = []
        if found[start] < max(found.values()) - depth:
            break
        while place != limit:
            last = place
            place += np.copysign(step, limit - place)
            place = limit if abs(limit - last) < 1.5 * step else place
            try:
                if depth < np.inf and (rest := _rise_to_plateau(rises, step)):
                    value = objective(limit)
                    if abs(value - found[last] - rest) < _LINEAR * abs(rest) + NEGLIGIBLE:
                        found[limit] = value
                        break
                found[place] = objective(place)
            except ConvergenceError:
                # A model far from the best may not be computable, which must not cost the search.
                if found[last] > max(found.values()) - _WELL_BELOW:
                    raise
                break
            rises.append(found[place] - found[last])
            if found[place] < min(max(found.values()) - depth, found[last]):
                break
    places = sorted(found)
    return np.array(places), np.array([found[place] for place in places])


def _rise_to_plateau(rises: list[float], step: float) -> float | None:
    """The rise that is left, if an objective levels off like an exponential; else None.

    The evidence does so as a variance vanishes, since it is then linear in that variance.
    """
    if len(rises) < 2 or not rises[-2] or abs(rises[-1]) > _LARGEST_RISE_TO_PLATEAU:
        return None
    is_linear = abs(rises[-1] / rises[-2] * np.exp(step) - 1) < _LINEAR
    return rises[-1] / np.expm1(step) if is_linear else None


def local_maxima(values: Sequence[float] | Array) -> list[int]:
    """The indices of the local maxima, largest first. A plateau up to an end counts as that end."""
    found = set()
    for index, value in enumerate(values):
        first = last = index
        while first > 0 and values[first - 1] > value - NEGLIGIBLE:
            first -= 1
        while last < len(values) - 1 and values[last + 1] > value - NEGLIGIBLE:
            last += 1
        if index == first + np.argmax(values[first : last + 1]):
            found.add(last if last == len(values) - 1 else 0 if first == 0 else index)
    return sorted(found, key=lambda index: -values[index])


def maximise(
    objective: Callable[[Array], float], start: Array, limits: Array, rough: bool = False
) -> Array:
    """A place close to a local maximum, found with quadratic models in a trust region.

    `limits` has a row (lower, upper) for each coordinate. A `rough` search starts near the maximum
    and needs only its height.
    """
    first, last = (0.3, 0.1) if rough else (0.6, 0.04)
    result = minimize(
        lambda x: -objective(x),
        start,
        method="COBYQA",
        bounds=Bounds(*limits.T),
        options={
            "initial_tr_radius": min(first, np.ptp(limits, axis=1).min() / 4),
            "final_tr_radius": min(last, np.ptp(limits, axis=1).min() * last / 1.6),
            "maxfev": _MOST_EVALUATIONS * len(start),
        },
    )
    if not result.success:
        raise ConvergenceError(f"the search for the largest evidence failed: {result.message}")
    return result.x


def refine_maximum(
    measure: Callable[[Array], Array], start: Array, limits: Array, free: NDArray[np.bool_]
) -> tuple[Array, Array]:
    """Newton's method from near a maximum, in the `free` coordinates that are not at a limit.

    Args:
        measure: Gives the objective at a place, followed by other quantities.
        limits: A row (lower, upper) for each coordinate.

    Returns:
        The maximiser, and the covariance of the other quantities from the curvature there.
    """
    place, here = start, measure(start)
    metric: Array | None = None
    for _ in range(_MOST_NEWTON_STEPS):
        room = np.abs(limits - place[:, None]).min(axis=1)
        axes = np.flatnonzero(free & (room > 1e-3))
        if len(axes) == 0:
            return place, np.zeros((len(here) - 1, len(here) - 1))
        stencil = _stencil(metric, axes, room)
        slopes, hessian = _derivatives(measure, place, here, stencil)
        curvatures, directions = np.linalg.eigh(-hessian)
        # Differences across a narrow ridge drown its curvature, unless they are taken along it.
        is_resolved = metric is not None or curvatures[0] > 1e-2 * curvatures[-1]
        inverse = np.linalg.pinv(stencil)
        metric = -inverse @ hessian @ inverse.T
        least = _LEAST_CURVATURE * ((directions.T @ stencil) ** 2).sum(axis=1)
        covariance = directions / np.maximum(np.abs(curvatures), least) @ directions.T
        step, gain = slopes[:, 0] @ covariance @ stencil, 0.0
        for share in np.array([1, 1 / 4, 1 / 16]) / max(np.linalg.norm(step) / 2, 1):
            trial = np.clip(place + share * step, *limits.T)
            there = measure(trial)
            if there[0] >= here[0]:
                place, here, gain = trial, there, there[0] - here[0]
                break
        else:
            if is_resolved and share * slopes[:, 0] @ covariance @ slopes[:, 0] > 25 * NEGLIGIBLE:
                raise ConvergenceError("the evidence is not smooth enough to find its maximum")
        if is_resolved and (gain < NEGLIGIBLE or np.abs(step).max() < _DIFFERENCE_STEP):
            return place, slopes[:, 1:].T @ covariance @ slopes[:, 1:]
    raise ConvergenceError(
        f"the evidence still rose after {_MOST_NEWTON_STEPS} Newton steps: fix a parameter"
    )


def _stencil(metric: Array | None, axes: NDArray[np.intp], room: Array) -> Array:
    """Steps for differences, as rows: along the coordinates, or the principal axes of `metric`."""
    steps = _DIFFERENCE_STEP * np.eye(len(room))[axes]
    if metric is not None:
        curvatures, directions = np.linalg.eigh(steps @ metric @ steps.T)
        steps = directions.T @ steps / np.sqrt(np.maximum(4 * np.abs(curvatures), 1))[:, None]
    reach = np.abs(steps[:, axes]) / room[axes]
    return steps / np.maximum(2 * reach.max(axis=1), 1)[:, None]


def _derivatives(
    measure: Callable[[Array], Array], place: Array, here: Array, steps: Array
) -> tuple[Array, Array]:
    """The gradients of all quantities and the Hessian of the first, in units of the steps."""
    ahead, behind = np.swapaxes([[measure(place + s), measure(place - s)] for s in steps], 0, 1)
    second = np.diag(ahead[:, 0] + behind[:, 0] - 2 * here[0])
    for i, j in itertools.combinations(range(len(steps)), 2):
        both = steps[i] + steps[j]
        along = measure(place + both)[0] + measure(place - both)[0] - 2 * here[0]
        second[i, j] = second[j, i] = (along - second[i, i] - second[j, j]) / 2
    return (ahead - behind) / 2, second
