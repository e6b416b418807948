"""What a search found: values, intervals, and in words what the user should know about them."""

import math
from dataclasses import dataclass

import numpy as np

from bayes_fem.learning.curves import Curve
from bayes_fem.learning.search import Point, Search
from bayes_fem.linalg.matrix import Array

_FLAT_FACTOR = 10.0
# A maximum this far below the highest is no rival.
_IRRELEVANT = 10.0


@dataclass(frozen=True)
class Maximum:
    """A local maximum of the evidence."""

    values: dict[str, float]
    log_evidence: float


class Verdict:
    """`names` and `is_fitted` run over the parameters, τ and the noise level. See `Fit`."""

    def __init__(
        self, search: Search, names: list[str], is_fitted: Array, limits: Array, quantile: float
    ) -> None:
        self._names, self._is_fitted = names, is_fitted
        (best, *others), covariance = search.maxima()
        self.best, self.values = best, self._values_at(best)
        self.log_evidence = search.curve(best.shape).estimate(best.log_lam, best.log_n)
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
        for name, log, ends in zip(names, best.shape, limits, strict=False):
            self._judge_parameter(name, log, ends)
        if best.end:
            self._judge_end(search.profile_end(best, quantile**2 / 2))
        if self.flat:
            self.notes.append(
                f"the evidence is flat in {' and '.join(self.flat)}: the data leave a factor of "
                f"more than {_FLAT_FACTOR:g} open, so give a value, or more data"
            )
        self._judge_mesh(search.curve(best.shape), quantile)
        self.evaluations = search.evaluations
        offset = self.log_evidence.value - best.height
        rivals = [point for point in others if point.height > best.height - _IRRELEVANT]
        self.other_maxima = tuple(Maximum(self._values_at(p), p.height + offset) for p in rivals)
        for point in rivals:
            place = ", ".join(f"{name} = {x:.3g}" for name, x in self._values_at(point).items())
            self.notes.append(
                f"the evidence has another maximum at {place}, lower by "
                f"{best.height - point.height:.2g} in its logarithm: the data allow that "
                "explanation too, and a hierarchical posterior weighs both"
            )

    def _values_at(self, point: Point) -> dict[str, float]:
        entries = zip(self._names, point.logs, self._is_fitted, strict=True)
        return {name: math.exp(log) for name, log, is_fitted in entries if is_fitted}

    def _judge_parameter(self, name: str, log: float, ends: Array) -> None:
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

    def _judge_mesh(self, curve: Curve, quantile: float) -> None:
        """The readings fix the variance of their errors of prediction to √(2/m) of itself."""
        seen, log_lam = curve.observed, self.best.log_lam
        if seen.is_field or self.best.end > 0:
            return
        share = seen.unresolved_variance(log_lam) / math.exp(curve.terms(log_lam)[1] / seen.count)
        if share > quantile * math.sqrt(2 / seen.count):
            self.notes.append(
                f"waves too short for the mesh make up about {share / (1 + share):.0%} of the "
                "variance of a reading given the others, which can shift the fitted values beyond "
                "their intervals: refine the mesh, and fit again"
            )

    def _judge_end(self, crossing: Point | None) -> None:
        """The maximum is at the largest or the smallest λ."""
        vanishing, other = (-2, -1) if self.best.end > 0 else (-1, -2)
        index = vanishing if self._is_fitted[vanishing] else other
        name = self._names[index]
        if index == vanishing:
            self.intervals[name] = 0.0, math.exp(crossing.logs[index]) if crossing else math.inf
        else:
            self.intervals[name] = math.exp(crossing.logs[index]) if crossing else 0.0, math.inf
        self.methods[name] = "profile"
        self.at_boundary.append(name)
        self.flat = [each for each in self.flat if each != name] + [name] * (crossing is None)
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
