"""Greedy choice of the next sensors.

A reading at c lowers the covariance by a term of rank one, and the variance of a target by
‖cov(target, reading)‖² / var(reading). So after one solve for each candidate, a choice costs two.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.inference.blocks import blocks, paired, unit_vectors
from bayes_fem.inference.covariance import Covariance
from bayes_fem.inference.equations import Quantity, Solution
from bayes_fem.inference.estimate import Estimate
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.posterior import Posterior
from bayes_fem.inference.problem import InverseProblem
from bayes_fem.inference.samples import check_count
from bayes_fem.learning.curves import are_sensors, has_own_sd
from bayes_fem.learning.noise import known_precision, with_precision
from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.intp]

# Updates are differences. What has shrunk to this share has few digits, and is solved for again.
_LEAST_SHARE = 1e-5


@dataclass(frozen=True, eq=False)
class Design:
    """The result of `design`. Gains do not depend on what the sensors will read.

    Attributes:
        indices, points: The chosen candidates, in the order of their choice.
        gains: The variance that each removes, given those before it.
        variance: Of the target, before any of them.
        first_gains, last_gains: What each candidate would remove, before the first choice and
            after the last.
    """

    indices: Indices
    points: Array
    gains: Array
    variance: Estimate[float]
    first_gains: Array
    last_gains: Array

    @property
    def remaining(self) -> Array:
        """The variance after each choice. It has the error of `variance`."""
        return self.variance.value - np.cumsum(self.gains)

    def __repr__(self) -> str:
        return f"Design({len(self.gains)} sensors remove {self.gains.sum():.4g} of {self.variance})"


def design(
    problem: InverseProblem,
    candidates: Any,
    count: int,
    *,
    data: Any = None,
    n: float | None = None,
    tau: float = 1.0,
    functional: Any = None,
    of: Quantity = "u",
) -> Design:
    """Choose `count` of the candidates, each time the one that removes most variance. Collective.

    Args:
        candidates: `Sensors`, which need no values. Their errors are independent, with their own
            sd or else the precision n. If the data have a trend, they need its covariates.
        data: The sensors there are, whose values are not needed; or a field; or None.
        n, tau: As for `InverseProblem.condition`.
        functional: A linear form whose variance is the target. By default, the total variance.
        of: Whether the target concerns "u" or the "state".
    """
    noise = _noise_variances(candidates, count, data, n)
    if functional is None and of != "u":
        raise InputError("the total variance is that of u: for the state, give a functional")
    posterior = _posterior_so_far(problem, candidates, data, n, tau)
    if functional is None:
        variance, load = posterior.trace(), None
    else:
        variance = Estimate(float(posterior.functional(functional, of=of).sd ** 2), 0.0, True)
        load = posterior.equations.space_of(of).functional(functional)
    greedy = _Greedy(problem, posterior, candidates.on(problem.A.space), noise, load, of)
    first_gains, indices, gains = greedy.gains, [], []
    for _ in range(count):
        index, gain = greedy.choose(indices)
        indices.append(index)
        gains.append(gain)
    chosen = np.array(indices, dtype=int)
    points = candidates.points[chosen, : problem.space.dimension]
    return Design(chosen, points, np.array(gains), variance, first_gains, greedy.gains)


def _noise_variances(candidates: Any, count: int, data: Any, n: float | None) -> Array:
    if not are_sensors(candidates):
        raise InputError("the candidates must be Sensors, such as Sensors(space, points, sd=0.1)")
    check_count(count, "the number of sensors to add")
    if not 0 < count <= len(candidates):
        raise InputError(f"cannot choose {count} of {len(candidates)} candidates")
    if candidates.correlation_root is not None:
        raise InputError("the errors of the candidates must be independent")
    trends = [np.shape(getattr(each, "covariates", None))[1:] for each in (candidates, data)]
    if trends[0] != trends[1]:
        raise InputError(
            "the candidates need the covariates of the sensors there are, and no others: "
            "a trend that no sensor determines yet has infinite variance"
        )
    if has_own_sd(candidates):
        return candidates.sd**2
    precision = known_precision(candidates, n, False) if data is None or are_sensors(data) else None
    if precision is None or has_own_sd(data):
        raise InputError("the noise of the candidates is not known: give them an sd")
    return np.full(len(candidates), 1 / precision)


def _posterior_so_far(
    problem: InverseProblem, candidates: Any, data: Any, n: float | None, tau: float
) -> Posterior:
    if data is not None:
        is_unread = isinstance(data, Readings) and data.values is None
        return problem.condition(
            data.with_values(np.zeros(len(data))) if is_unread else data, n=n, tau=tau
        )
    # One sensor so noisy that it changes no digit leaves the prior, with every method of a posterior.
    sd = candidates.sd[0] if has_own_sd(candidates) else float(n or 1) ** -0.5
    blind = type(candidates)(candidates.space, candidates.points[:1], [0.0], sd)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        return problem.condition(with_precision(blind, 1e-60)[0], tau=tau)


class _Greedy:
    """The covariance is that for known trend coefficients, plus and minus terms of rank one.

    A term is kept as its effect on the target, which is u or the value of the functional, and its
    effect on the readings of all candidates.
    """

    def __init__(
        self,
        problem: InverseProblem,
        posterior: Posterior,
        candidates: Any,
        noise: Array,
        load: Array | None,
        of: Quantity,
    ) -> None:
        self._space, self._candidates, self._noise = posterior.space, candidates, noise
        self._load, self._of, trend = load, of, posterior._trend
        options = problem.options.tighter(1e-3)
        self._covariance = Covariance(posterior.equations, posterior.n, options, len(candidates))
        self._on_target, self._on_readings = self._target(trend.effects), self._read(trend.effects)
        if candidates.covariates is not None:
            self._on_readings += trend.root @ candidates.covariates.T
        self._signs = np.ones(len(self._on_target))
        if load is None:
            self._squares, self._variances = np.zeros((2, len(candidates)))
            self._as_solved = np.zeros((2, len(candidates)))
            self._refresh(np.arange(len(candidates)))
            return
        points, covariates = candidates.points, candidates.covariates
        self._variances = posterior.at(points, of="state", covariates=covariates).sd ** 2
        self._linked = self._read(self._covariance.respond(load[None], of))[0]
        self._linked += self._on_target[:, 0] @ self._on_readings
        self._squares = self._linked**2

    @property
    def gains(self) -> Array:
        return np.maximum(self._squares, 0) / (np.maximum(self._variances, 0) + self._noise)

    def choose(self, taken: list[int]) -> tuple[int, float]:
        """Add the best candidate that is not taken, and give its index and its gain."""
        gains = self.gains
        gains[taken] = -1
        # Symmetry makes ties, which rounding would break differently on other ranks.
        index = self._space.comm.bcast(int(np.argmax(gains >= (1 - 1e-7) * gains.max())))
        (target,), (readings,) = self._covariances(np.array([index]))
        variance = max(readings[index], 0) + self._noise[index]
        gain = float(self._product(target, target)) / variance
        self._subtract(target / variance**0.5, readings / variance**0.5, gain)
        if self._load is None:
            now = np.array([self._squares, self._variances + self._noise])
            worn = np.flatnonzero((now < _LEAST_SHARE * self._as_solved).any(axis=0))
            self._refresh(self._space.comm.bcast(worn))
        return index, gain

    def _subtract(self, target: Array, readings: Array, gain: float) -> None:
        if self._load is None:
            linked = self._read(self._covariance.respond(self._space.pencil.load(target)[None]))[0]
            linked += self._signs * self._product(target, self._on_target) @ self._on_readings
            self._squares = self._squares + readings * (gain * readings - 2 * linked)
        else:
            self._linked = self._linked - target * readings
            self._squares = self._linked**2
        self._variances = self._variances - readings**2
        self._on_target = np.vstack([self._on_target, target])
        self._on_readings = np.vstack([self._on_readings, readings])
        self._signs = np.append(self._signs, -1.0)

    def _refresh(self, indices: Indices) -> None:
        for block in blocks(self._space, 0, len(indices), "candidates"):
            some = indices[block]
            targets, readings = self._covariances(some)
            self._squares[some] = self._product(targets, targets)
            self._variances[some] = readings[range(len(some)), some]
            self._as_solved[:, some] = (
                self._squares[some],
                self._variances[some] + self._noise[some],
            )

    def _covariances(self, some: Any) -> tuple[Array, Array]:
        """Of some candidates' readings with the target, and with all candidates' readings."""
        loads = self._candidates.spread(unit_vectors(some, self._candidates.owned))
        found = self._covariance.respond(loads, "state")
        shares = self._on_readings[:, some].T * self._signs
        return (
            self._target(found) + shares @ self._on_target,
            self._read(found) + shares @ self._on_readings,
        )

    def _target(self, found: Solution) -> Array:
        if self._load is None:
            return found.u
        return paired(self._space, self._load, found.of(self._of))[:, None]

    def _read(self, found: Solution) -> Array:
        return self._candidates.gathered(self._candidates.read(found.state))

    def _product(self, first: Array, second: Array) -> Array:
        if self._load is None:
            return paired(self._space, self._space.pencil.load(first), second)
        return np.vecdot(first, second)
