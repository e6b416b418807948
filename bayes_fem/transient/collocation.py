"""Radau IIA steps of a nonlinear equation, by Newton's method, with an estimate of their error."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.transient import radau
from bayes_fem.transient.events import resolution
from bayes_fem.transient.nonlinear_equation import EquationAt
from bayes_fem.transient.radau import LinearStep, StageFactors
from bayes_fem.transient.survey import USUAL_CARE, Slab, Survey

_MOST_ITERATIONS, _MOST_FACTORISATIONS = 40, 12
# Earlier factors serve for as long as each correction is below this share of the one before.
_SLOW = 0.1
# Newton's method leaves this share of the error that a step may have, so that the result is smooth
# in u. Where rounding keeps it from that, the second share will do.
_SOLVED, _ROUNDED = 1e-5, 1e-1
# Errors below this share of the state may be those of rounding.
_ROUNDING = 1e-11
# The cubic's residual is largest near these shares of a step. The weights make the response to it,
# at the first stage, about the largest error of the cubic.
_CHECKS, _CHECK_WEIGHTS = np.array([1e-9, 0.4]), np.array([0.45, 1.25])


@dataclass(frozen=True)
class Step:
    """The state from one time to another.

    Attributes:
        values: The state at the start and at the three stages.
        slab: The period over which crowded inputs are polynomials, if they have events in it.
    """

    start: float
    end: float
    values: Array
    slab: Slab | None = None

    @property
    def length(self) -> float:
        """The time that it spans."""
        return self.end - self.start

    def weights(self, times: ArrayLike) -> Array:
        """From the `values` to the states at some times."""
        return radau.cubic((np.asarray(times) - self.start) / self.length)

    def rates(self, slopes: Array) -> Array:
        """∂z/∂t, for some `radau.slopes`. A large constant in the state costs it no digits."""
        return slopes[:, 1:] @ (self.values[1:] - self.values[0]) / self.length


class Collocation:
    """Takes steps for one u. All methods are collective, and may raise `ConvergenceError`.

    Args:
        tolerance: The error that a step may have, as a share of the `changes`.
        survey: That of the inputs, up to the last step.

    Attributes:
        first: The step of length zero that ends at t = 0.
        changes: For each component of the state, the farthest that it has come from its start.
    """

    def __init__(self, given: EquationAt, tolerance: float, survey: Survey) -> None:
        self._given, self._tolerance, self._survey = given, tolerance, survey
        self._equation = equation = given.equation
        self.first = Step(0.0, 0.0, np.tile(given.initial_state, (4, 1)))
        self.changes = 0 * equation.norms(self.first.values[0])
        self._factors: dict[float, StageFactors] = {}
        self._most_kept = radau.most_kept(equation.space) if equation.has_constant_matrices else 1

    def following(self, before: Step, end: float) -> Step:
        """The step from the end of another to a time."""
        slab = self._survey.slab(before.end, end, 2)
        if end - before.end <= 4.1 * before.length:
            times = before.end + (end - before.end) * radau.STAGES
            guess = np.vstack([before.values[-1], before.weights(times) @ before.values])
            try:
                return self._solved(Step(before.end, end, guess, slab))
            except ConvergenceError:
                # The cubic of a step across a jump leads far astray.
                self._factors.pop(_key(end - before.end), None)
        return self._solved(Step(before.end, end, np.tile(before.values[-1], (4, 1)), slab))

    def errors(self, step: Step) -> Array:
        """About the largest error within the last step, in each component of the state."""
        times = step.start + np.maximum(step.length * _CHECKS, 2 * resolution(step.start))
        states, rates = radau.cubic(_CHECKS) @ step.values, step.rates(radau.slopes(_CHECKS))
        residuals = self._residuals(times, states, rates, step.slab)
        responses = self._factors[_key(step.length)].solve(np.array([residuals] * 3))[0]
        errors = self._equation.norms(_CHECK_WEIGHTS[:, None] * responses).max(axis=0)
        # The error that a crowded input causes is nearly all in short waves, which soon decay.
        lenience = 1 if step.slab is None else max(USUAL_CARE.crowded_rtol / self._tolerance, 1)
        return np.nan_to_num(errors / lenience, nan=np.inf, posinf=np.inf)

    def scales(self, step: Step) -> Array:
        """The `changes` with those of another step, but well above rounding errors."""
        rows = np.array([step.values[-1] - self.first.values[0], step.values[-1]])
        changes, sizes = self._equation.norms(rows)
        least = _ROUNDING * (sizes + sizes.max() / 10) / self._tolerance + 1e-300
        return np.maximum(np.maximum(self.changes, changes), least)

    def tangent(self, step: Step) -> tuple[LinearStep, StageFactors]:
        """The derivative of a step's stages with respect to u and to its start."""
        linear = self._linear(step, with_loads=True)
        factors = self._factors.get(_key(step.length))
        if factors is None or not self._equation.has_constant_matrices:
            factors = self._factorised(linear)
        return linear, factors

    def _solved(self, step: Step) -> Step:
        """Improve the stages in place. Factors are made anew only if the old ones are too slow."""
        equation, times = self._equation, radau.stage_times(step.start, step.length)
        factors, before, made = self._factors.get(_key(step.length)), math.inf, 0
        for _ in range(_MOST_ITERATIONS):
            residuals = self._residuals(times, step.values[1:], step.rates(radau.SLOPES), step.slab)
            if is_fresh := factors is None:
                if (made := made + 1) > _MOST_FACTORISATIONS:
                    break
                factors = self._factorised(self._linear(step, with_loads=False))
            assert factors is not None
            correction = factors.solve(residuals[:, None])[:, 0]
            step.values[1:] -= correction
            size = float((equation.norms(correction) / self.scales(step)).max()) / self._tolerance
            if not math.isfinite(size):
                break
            ratio = size / before
            left = size * ratio / (1 - ratio) if 0 < ratio < 0.5 else size
            is_exact = equation.has_constant_matrices or (is_fresh and equation.is_linear_in_state)
            if is_exact or left < _SOLVED or (ratio > 0.5 and size < _ROUNDED and made):
                return step
            if ratio > 1 and not is_fresh:
                step.values[1:] += correction
            factors, before = (
                (None, math.inf if ratio > 1 else size) if ratio > _SLOW else (factors, size)
            )
        raise ConvergenceError(f"Newton's method did not converge after t = {step.start:g}")

    def _residuals(self, times: Array, states: Array, rates: Array, slab: Slab | None) -> Array:
        points = zip(times.tolist(), states, rates, strict=True)
        return np.array([self._given.residual(*point, slab) for point in points])

    def _linear(self, step: Step, with_loads: bool) -> LinearStep:
        equation, times = self._equation, radau.stage_times(step.start, step.length)
        stages = zip(times.tolist(), step.values[1:], step.rates(radau.SLOPES), strict=True)
        matrices = [self._given.matrices(*stage, step.slab, with_loads) for stage in stages]
        return LinearStep(step.length, matrices, equation.hats(times), equation.is_free)

    def drop_factors(self) -> None:
        """Free those that were kept for further steps."""
        self._factors = {}

    def _factorised(self, step: LinearStep) -> StageFactors:
        found = StageFactors(step, self._equation.space.dimension)
        kept = [*self._factors.items(), (_key(step.length), found)]
        self._factors = dict(kept[-self._most_kept :])
        return found


def _key(length: float) -> float:
    """Steps whose lengths differ by rounding alone share their factors."""
    return round(math.log(length), 9)
