"""The diagnostics of a fit: intervals for its values, and notes on what makes them doubtful."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.learning.marginal_likelihood import MarginalLikelihood
from bayes_fem.learning.profile import Profile
from bayes_fem.learning.search import Search
from bayes_fem.learning.surface import Point
from bayes_fem.linalg.matrix import Array

_FLAT_FACTOR = 10.0
# A maximum this far below the highest is no rival.
_IRRELEVANT = 10.0
# The curvature is trusted for an interval with at most this half-width in the logarithm. The noise,
# and a τ with no parameter to trade against, only add a variance, whose evidence levels off sooner.
_NARROW, _NARROW_FOR_VARIANCE = math.log(3), 0.35
# Two maxima whose parameters differ by less than this, in their logarithms, have the same model.
_SAME_PARAMETER = 0.05


@dataclass(frozen=True)
class Maximum:
    """A local maximum of the evidence: the fitted values by name, and its logarithm there."""

    values: dict[str, float]
    log_evidence: float


class Diagnostics:
    """Runs a search, and examines its maxima. Collective. The attributes become those of a `Fit`.

    Args:
        names, is_fitted: An entry for each parameter, for τ and for the noise level.
        limits: A row (lower, upper) for the logarithm of each parameter.
        quantile: The half-width of an interval, in standard errors.
    """

    def __init__(
        self, search: Search, names: list[str], is_fitted: Array, limits: Array, quantile: float
    ) -> None:
        self._names, self._is_fitted = names, is_fitted
        (best, *others), covariance = search.maxima()
        self.best, self.values = best, self._values_at(best)
        self.log_evidence = search.evidence(best.theta).estimate(best.log_lam, best.log_n)
        self.intervals: dict[str, tuple[float, float]] = {}
        self.methods = dict.fromkeys(self.values, "curvature")
        self.at_boundary: list[str] = []
        self.flat: list[str] = []
        self.notes: list[str] = []
        widths = np.minimum(quantile * np.sqrt(np.abs(covariance.diagonal())), 100)
        for name, log, width in zip(names, best.logs, widths, strict=True):
            if name in self.values:
                self.intervals[name] = math.exp(log - width), math.exp(log + width)
                self.flat += [name] * bool(width > math.log(_FLAT_FACTOR))
        for name, log, ends in zip(names, best.theta, limits, strict=False):
            self._check_parameter(name, log, ends)
        profile = Profile(search, best, covariance, is_fitted, limits, quantile)
        if best.end:
            self._check_end(search, profile, quantile)
        if best.end <= 0 and (index := search.blending_parameter(best.theta)) is not None:
            self._follow_profile(profile, index, limits)
        for index, (name, width) in enumerate(zip(names, widths, strict=True)):
            is_variance = name == names[-1] or not best.theta
            is_wide = width > (_NARROW_FOR_VARIANCE if is_variance else _NARROW)
            if is_wide and best.end <= 0 and self.methods.get(name) == "curvature":
                # A model far from the best may not be computable, which must not cost the fit.
                with contextlib.suppress(ConvergenceError, InputError):
                    self._check_interval(profile, index, width)
        if self.flat:
            self.notes.append(
                f"the evidence is flat in {' and '.join(self.flat)}: the data leave a factor of "
                f"more than {_FLAT_FACTOR:g} open, so give a value, or more data"
            )
        self._check_mesh(search.evidence(best.theta), quantile)
        self.evaluations = search.evaluations
        offset = self.log_evidence.value - best.objective
        rivals = [point for point in others if point.objective > best.objective - _IRRELEVANT]
        self.other_maxima = tuple(Maximum(self._values_at(p), p.objective + offset) for p in rivals)
        for point in rivals:
            place = ", ".join(f"{name} = {x:.3g}" for name, x in self._values_at(point).items())
            self.notes.append(
                f"the evidence has another maximum at {place}, lower by "
                f"{best.objective - point.objective:.2g} in its logarithm: the data allow that "
                f"explanation too, and {self._weighing(point)}"
            )

    def _weighing(self, rival: Point) -> str:
        """What a hierarchical posterior makes of the best maximum and another one."""
        gaps = np.abs(np.subtract(rival.theta, self.best.theta))
        names = [
            name for name, gap in zip(self._names, gaps, strict=False) if gap > _SAME_PARAMETER
        ]
        if not names:
            return "a hierarchical posterior weighs both"
        return (
            f"no posterior here weighs both, since a hierarchical one holds {', '.join(names)} "
            "fixed: solve with those values too, and compare"
        )

    def _follow_profile(self, profile: Profile, index: int, limits: Array) -> None:
        """Replace all intervals but the noise's, as the curvature in a parameter means nothing."""
        if self.methods[self._names[index]] != "curvature":
            return
        intervals = profile.intervals_along(index)
        intervals[: len(limits)] = intervals[: len(limits)].clip(*np.exp(limits).T[..., None])
        for name, (low, high) in zip(self._names[:-1], intervals.tolist(), strict=False):
            if self.methods.get(name) == "curvature":
                self.intervals[name], self.methods[name] = (low, high), "profile"
                if name in self.flat and high < _FLAT_FACTOR**2 * low:
                    self.flat.remove(name)

    def _check_interval(self, profile: Profile, index: int, width: float) -> None:
        """Replace those ends of a wide interval that the evidence itself does not bear out."""
        name = self._names[index]
        lower, upper = (profile.corrected_end(index, side, width) for side in (-1, 1))
        if lower is None and upper is None:
            return
        low, high = self.intervals[name]
        low, high = low if lower is None else lower, high if upper is None else upper
        self.intervals[name], self.methods[name] = (low, high), "profile"
        # A noise level that the data bound from above is known well enough, however small. The
        # profile makes nothing flat: a range that is open upwards still fixes the predictions.
        is_bounded = math.isfinite(high) if name == self._names[-1] else high < _FLAT_FACTOR * low
        if is_bounded and name in self.flat:
            self.flat.remove(name)

    def _values_at(self, point: Point) -> dict[str, float]:
        entries = zip(self._names, point.logs, self._is_fitted, strict=True)
        return {name: math.exp(log) for name, log, is_fitted in entries if is_fitted}

    def _check_parameter(self, name: str, log: float, ends: Array) -> None:
        lower, upper = (math.exp(end) for end in ends)
        is_at_limit = np.abs(ends - log).min() <= 1e-3
        low, high = self.intervals[name]
        self.intervals[name] = max(low, lower), min(high, upper)
        if self.best.end > 0:
            self.flat.append(name)
        elif is_at_limit:
            self.at_boundary.append(name)
            side = "lower" if log < ends.mean() else "upper"
            self.notes.append(
                f"{name} = {self.values[name]:.3g} is at the {side} limit of the search, and the "
                "evidence still rises there: the other intervals hold for that value only"
            )
        if self.best.end > 0 or is_at_limit:
            self.intervals[name], self.methods[name] = (lower, upper), "bounds"

    def _check_mesh(self, evidence: MarginalLikelihood, quantile: float) -> None:
        """Note a coarse mesh, if the data can tell the variance that it leaves out from none."""
        problem, log_lam = evidence.problem, self.best.log_lam
        if problem.linear.data.is_field or self.best.end > 0:
            return
        share = problem.unresolved_variance(log_lam) / math.exp(
            evidence.terms(log_lam).determinant / problem.count
        )
        # m readings fix that variance to √(2/m) of itself.
        if share > quantile * math.sqrt(2 / problem.count):
            self.notes.append(
                f"waves too short for the mesh make up about {share / (1 + share):.0%} of the "
                "variance of a reading given the others, which can shift the fitted values beyond "
                "their intervals: refine the mesh, and fit again"
            )

    def _check_end(self, search: Search, profile: Profile, quantile: float) -> None:
        """Describe a maximum at a limit of λ, and give it a profile interval."""
        vanishing, other = (-2, -1) if self.best.end > 0 else (-1, -2)
        index = vanishing if self._is_fitted[vanishing] else other
        name, of_noise = self._names[index], len(self._names) - 1
        end = profile.end_from_peak(of_noise, 1)
        if end is None and (crossing := search.profile_end(self.best, quantile**2 / 2)):
            end = math.exp(crossing.logs[index])
            if index == vanishing == -1 and self.best.theta:
                # The crossing holds the parameters, but a smoother field allows more noise.
                with contextlib.suppress(ConvergenceError, InputError):
                    end = profile.end(of_noise, 1) or math.inf
        self.intervals[name] = (
            (0.0, end or math.inf) if index == vanishing else (end or 0, math.inf)
        )
        self.methods[name] = "profile"
        self.at_boundary.append(name)
        self.flat = [each for each in self.flat if each != name] + [name] * (end is None)
        if index != vanishing:
            meaning = f"at the upper limit of {name}: the model does not suit the data"
        elif self.best.end > 0:
            meaning = (
                f"as {name} → 0: noise alone, with any trend, explains the data best, so they give "
                "no sign of a field u under this model. The fitted posterior is the prior mean "
                "with next to no spread, which overstates what is known"
            )
        else:
            meaning = (
                f"as {name} → 0: the data cannot tell noise from short-range variation of the "
                "field, and the fitted posterior interpolates them"
            )
        low, high = self.intervals[name]
        self.notes.append(
            f"the evidence is highest {meaning}; {name} from {low:.3g} to {high:.3g} is plausible"
        )
