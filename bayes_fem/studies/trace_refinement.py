"""How the posterior sd, and the trace of the covariance, converge as the mesh is refined."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.posterior.variances import Variances
from bayes_fem.solvers.plan import plan
from bayes_fem.studies.hierarchy import Hierarchy, Level
from bayes_fem.studies.journal import Journal
from bayes_fem.studies.orders import Convergence, Rates
from bayes_fem.studies.variance_steps import VarianceStep, probing_covariance, variance_step

logger = logging.getLogger("bayes_fem")

# Past so many unknowns, probes to a study's loose tolerance are quicker than a selected inverse.
_LARGEST_BY_FACTORS = {1: 1_000_000, 2: 250_000, 3: 6_000}
# Up to so many, a selected inverse costs less than the step from the level before.
_QUICK_BY_FACTORS = {1: 20_000, 2: 5_000, 3: 500}
# Up to this many unknowns, an exact trace is worth one solve for each.
_LARGEST_BY_BASIS = 300
# A difference gives an order only above so many standard errors plus the solver's error.
_STANDARD_ERRORS, _SOLVER_ERROR = 6.0, 1e-5
# The first trace leaves some of the tolerance to the steps that are added to it.
_FIRST_SHARE = 0.8


@dataclass(frozen=True)
class TraceStudy:
    """The convergence of the posterior's uncertainty.

    Attributes:
        values: tr C on each level.
        reference: The continuum's trace, or else that of the finest level.
        convergence: Of the values towards the reference.
        std: The convergence of the sd, as a field, in L².
    """

    values: list[Estimate[float]]
    reference: Estimate[float]
    convergence: Convergence
    std: Convergence

    @property
    def sd(self) -> float:
        """The L² norm of the posterior sd, with what the finest level is known to lack."""
        sign = math.copysign(1, self.values[-1].value - self.values[-2].value)
        return math.sqrt(self.reference.value + max(sign * self.convergence.remainder[0], 0))


@dataclass(frozen=True)
class _OnLevel:
    """tr C on a level, the change in it from the level before, and the step in the variance."""

    trace: Estimate[float]
    change: Estimate[float] | None = None
    step: VarianceStep | None = None


class Uncertainties:
    """Follows the posterior variance from level to level. Its methods are collective.

    Args:
        hierarchy: The meshes.
        rtol: The standard error allowed in a trace that has to be estimated, as a share of it.
        seed: For the probes.
        journal: Keeps each level's results, for a run that is resumed.
    """

    def __init__(self, hierarchy: Hierarchy, rtol: float, seed: int, journal: Journal) -> None:
        self._hierarchy, self._rtol, self._seed, self._journal = hierarchy, rtol, seed, journal
        self._found: list[_OnLevel] = []
        # The factors of a level serve the step to it and the step from it.
        self._last: Covariance | None = None

    def add(self, level: Level) -> None:
        """Take the next finer level."""
        covariance = probing_covariance(level)
        step = f"the variance on level {len(self._found)}"
        self._found.append(self._journal(step, _OnLevel, lambda: self._measure(level, covariance)))
        self._last = covariance

    @property
    def sd(self) -> float:
        """The L² norm of the posterior sd on the last level."""
        return math.sqrt(self._found[-1].trace.value)

    @property
    def sd_steps(self) -> list[Estimate[float]]:
        """The L² distance between the sd of each level and that of the next.

        The change in the variance is divided by the root mean squares of the two sd fields, not by
        their values at each point. That errs by about a tenth.
        """
        steps = []
        for coarse, fine in pairwise(self._found):
            assert fine.step is not None
            size, both = fine.step.size, coarse.trace.value**0.5 + fine.trace.value**0.5
            steps.append(Estimate(size.value / both, size.error / both, size.exact))
        return steps

    def study(self, rates: Rates, limit: Estimate[float] | None) -> TraceStudy:
        """The convergence so far: towards `limit`, the continuum's trace, or the finest level."""
        values, steps = [each.trace for each in self._found], self.sd_steps
        sizes, finest = self._hierarchy.sizes[: len(values)], values[-1].value
        lengths = [step.value for step in steps]
        gaps = [sum(lengths[level:]) for level in range(len(steps))]
        std = Convergence.of(sizes, gaps, _floors(steps, self.sd), rates, lengths)
        noise = [math.hypot(*(each.error for each in steps[level:])) for level in range(len(sizes))]
        std = replace(std, noise=noise)
        if limit is None:
            changes = [each.change for each in self._found if each.change is not None]
            errors = [abs(each.value - finest) for each in values[:-1]]
            lengths = [abs(each.value) for each in changes]
            trace = Convergence.of(sizes, errors, _floors(changes, finest), rates, lengths)
            return TraceStudy(values, values[-1], trace, std)
        misses = [_difference(limit, each) for each in values]
        errors = [abs(each.value) for each in misses]
        trace = Convergence.of(sizes, errors, _floors(misses, finest), rates)
        if not std.has_settled:
            std = replace(std, remainder=self._sd_remainder(misses[-1], limit, std))
        return TraceStudy(values, limit, trace, std)

    def _sd_remainder(
        self, miss: Estimate[float], limit: Estimate[float], std: Convergence
    ) -> tuple[float, float]:
        """Bounds on the finest sd's error, if the variance that it lacks is like the last step."""
        step = self._found[-1].step
        assert step is not None
        if abs(step.integral.value) < step.size.value / 2:
            # Changes of both signs hide from the trace.
            return std.remainder
        factor = step.size.value / abs(step.integral.value) / (self.sd + math.sqrt(limit.value))
        least, most = (factor * (abs(miss.value) + sign * 2 * miss.error) for sign in (-1, 1))
        return max(least, 0), most

    def _measure(self, level: Level, covariance: Covariance) -> _OnLevel:
        logger.info("the variance on %s unknowns", f"{level.problem.space.size:,}")
        if self._last is None:
            return _OnLevel(_trace(level, _FIRST_SHARE * self._rtol, self._seed))
        before, transfer = self._found[-1].trace, self._hierarchy.transfer(len(self._found))
        # Each step has probes of its own, so that the errors of the steps are independent.
        seed = self._seed + len(self._found)
        # A step may use half of the variance that the tolerance leaves.
        left = max((self._rtol * before.value) ** 2 - before.error**2, before.error**2 / 100)
        step = variance_step(
            self._last, covariance, transfer, before.value, (left / 2) ** 0.5, seed
        )
        change = step.integral
        error, is_exact = math.hypot(before.error, change.error), before.exact and change.exact
        trace = Estimate(before.value + change.value, error, is_exact)
        is_good = is_exact or (error <= self._rtol * trace.value and not _is_quickly_exact(level))
        if step.is_nested and is_good:
            return _OnLevel(trace, change, step)
        trace = _trace(level, self._rtol, self._seed)
        direct = _difference(trace, before)
        return _OnLevel(trace, change if step.is_nested and error < direct.error else direct, step)


def _difference(first: Estimate[float], second: Estimate[float]) -> Estimate[float]:
    error = math.hypot(first.error, second.error)
    return Estimate(first.value - second.value, error, first.exact and second.exact)


def _floors(differences: Sequence[Estimate[float]], scale: float) -> list[float]:
    return [_STANDARD_ERRORS * each.error + _SOLVER_ERROR * scale for each in differences]


def _is_quickly_exact(level: Level) -> bool:
    space = level.problem.space
    if space.size > _QUICK_BY_FACTORS[space.dimension]:
        return False
    return bool(plan(level.posterior.equations, level.problem.options, "selected inverse").solver)


def _trace(level: Level, rtol: float, seed: int) -> Estimate[float]:
    """tr C: exact where that is affordable, since sampling errors would hide those of the mesh."""
    posterior, space = level.posterior, level.problem.space
    if space.size <= _LARGEST_BY_BASIS:
        # Probes cannot reach this accuracy, so the trace is summed over a whole basis.
        rtol = _SOLVER_ERROR
    options = level.problem.options.with_rtol(rtol / 30)
    variances = Variances(posterior.equations, posterior.n, options)
    if space.size > _LARGEST_BY_FACTORS[space.dimension]:
        return variances.covariance(USUAL_PROBES).estimated_trace(rtol, seed)
    return variances.trace(rtol, seed)
