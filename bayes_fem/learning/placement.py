"""Greedy choice of the next sensors.

A reading at c lowers the covariance by a term of rank one, and the variance of a target by
‖cov(target, reading)‖² / var(reading). So after one solve for each candidate, a choice costs few.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.learning.data import (
    Data,
    PointSensors,
    are_sensors,
    has_own_sd,
    known_precision,
)
from bayes_fem.learning.targets import Target, target_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import blocks, unit_vectors
from bayes_fem.model.data import Readings
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.samples import check_count
from bayes_fem.solvers.equations import Quantity, Solution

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
    candidates: PointSensors,
    count: int,
    *,
    data: Data | None = None,
    n: float | None = None,
    tau: float = 1.0,
    functional: Functional | None = None,
    over: PointSensors | None = None,
    of: Quantity = "u",
    covariates: Sequence[Field] = (),
) -> Design:
    """Choose `count` of the candidates, each time the one that removes most variance. Collective.

    Args:
        candidates: `Sensors`, which need no values. Their errors are independent, with their own
            sd or else the precision n. If the data have a trend, they need its covariates.
        data: The sensors there are, whose values are not needed; or a field; or None.
        n, tau: As for `InverseProblem.condition`.
        functional: A linear form whose variance is the target. By default, the total variance.
        over: `Sensors` at whose points the mean variance is the target instead. For the state,
            their covariates add the trend.
        of: Whether the target concerns "u" or the "state".
        covariates: A Function for each, to add the trend to a functional of the state.
    """
    noise = _noise_variances(candidates, count, data, n)
    posterior = _posterior_so_far(problem, candidates, data, n, tau)
    target = target_of(posterior, functional, over, of, covariates)
    greedy = _Greedy(posterior, problem.options.tighter(1e-3), candidates, noise, target)
    first_gains, gains = greedy.gains, []
    indices: list[int] = []
    for _ in range(count):
        index, gain = greedy.choose(indices)
        indices.append(index)
        gains.append(gain)
    chosen = np.array(indices, dtype=int)
    points = candidates.points[chosen, : problem.space.dimension]
    return Design(chosen, points, np.array(gains), target.variance, first_gains, greedy.gains)


def _noise_variances(
    candidates: PointSensors, count: int, data: Data | None, n: float | None
) -> Array:
    if not are_sensors(candidates):
        raise InputError("the candidates must be Sensors, such as Sensors(space, points, sd=0.1)")
    check_count(count, "the number of sensors to add")
    if not 0 < count <= len(candidates):
        raise InputError(f"cannot choose {count} of {len(candidates)} candidates")
    if candidates.correlation_root is not None:
        raise InputError("the errors of the candidates must be independent")
    trends = [np.shape(getattr(each, "covariates", 0))[1:] for each in (candidates, data)]
    if trends[0] != trends[1]:
        raise InputError(
            "the candidates need the covariates of the sensors there are, and no others: "
            "a trend that no sensor determines yet has infinite variance"
        )
    if candidates.sd is not None:
        return candidates.sd**2
    precision = known_precision(candidates, n, False) if data is None or are_sensors(data) else None
    if precision is None or has_own_sd(data):
        raise InputError("the noise of the candidates is not known: give them an sd")
    return np.full(len(candidates), 1 / precision)


def _posterior_so_far(
    problem: InverseProblem,
    candidates: PointSensors,
    data: Data | None,
    n: float | None,
    tau: float,
) -> Posterior:
    if data is not None:
        if isinstance(data, Readings):
            # Variances do not depend on the values, and there may be none yet.
            data = data.with_owned_values(np.zeros(len(data.owned)))
        return problem.condition(data, n=n, tau=tau)
    # One sensor so noisy that it changes no digit gives the prior the methods of a posterior.
    sd = float(n or 1) ** -0.5 if candidates.sd is None else candidates.sd[0]
    blind = candidates.space.probes(candidates.points[:1]).with_values([0.0]).with_sd(1e30 * sd)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        return problem.condition(blind, tau=tau)


class _Greedy:
    """The covariance is that for known trend coefficients, plus and minus terms of rank one.

    A term is kept as its effects on the target and on the readings of all candidates.
    """

    def __init__(
        self,
        posterior: Posterior,
        options: SolverOptions,
        candidates: PointSensors,
        noise: Array,
        target: Target,
    ) -> None:
        self._space, self._noise, self._target = posterior.space, noise, target
        self._candidates, trend = candidates.on(posterior.equations.A.space), posterior.trend
        self._covariance = Covariance(posterior.equations, posterior.n, options, len(candidates))
        self._on_target, self._on_readings = target.values(trend.effects), self._read(trend.effects)
        if target.covariates is not None:
            self._on_target += trend.root @ target.covariates.T
        if candidates.covariates is not None:
            self._on_readings += trend.root @ candidates.covariates.T
        self._signs = np.ones(len(self._on_target))
        # The numerators and the denominators of the gains.
        self._parts = np.zeros((2, len(candidates)))
        if target.is_scalar:
            readings = posterior.at(candidates.points, of="state", covariates=candidates.covariates)
            self._parts[:] = self._linked(np.ones(1)) ** 2, readings.sd**2 + noise
        self._as_solved = self._parts.copy()
        if not target.is_scalar:
            self._solve_for(np.arange(len(candidates)))

    @property
    def gains(self) -> Array:
        return self._parts[0] / self._parts[1]

    def choose(self, taken: list[int]) -> tuple[int, float]:
        """Add the best candidate that is not taken, and give its index and its gain."""
        comm, gains = self._space.comm, self.gains
        gains[taken] = -1
        # Symmetry makes ties, which rounding would break differently on other ranks.
        index = comm.bcast(int(np.argmax(gains >= (1 - 1e-7) * gains.max())))
        (effect,), (readings,) = self._covariances(np.array([index]))
        sd = (max(readings[index], 0) + self._noise[index]) ** 0.5
        effect, readings = effect / sd, readings / sd
        gain = float(self._target.product(effect, effect))
        self._parts += readings * (gain * readings - 2 * self._linked(effect)), -(readings**2)
        self._on_target = np.vstack([self._on_target, effect])
        self._on_readings = np.vstack([self._on_readings, readings])
        self._signs = np.append(self._signs, -1.0)
        if self._target.is_scalar:
            self._parts[0] = self._as_solved[0] = self._linked(np.ones(1)) ** 2
        worn = (self._parts < _LEAST_SHARE * self._as_solved).any(axis=0)
        self._solve_for(comm.bcast(np.flatnonzero(worn)))
        return index, gain

    def _linked(self, values: Array) -> Array:
        """The covariance of each candidate's reading with the product of the target and these."""
        target = self._target
        found = self._covariance.respond(target.loads(values[None]), target.of)
        shares = self._signs * target.product(values, self._on_target)
        return self._read(found)[0] + shares @ self._on_readings

    def _solve_for(self, indices: Indices) -> None:
        for block in blocks(self._space, 0, len(indices), "candidates"):
            some = indices[block]
            effects, readings = self._covariances(some)
            variances = np.maximum(readings[range(len(some)), some], 0) + self._noise[some]
            found = self._target.product(effects, effects), variances
            self._parts[:, some] = self._as_solved[:, some] = found

    def _covariances(self, some: Indices) -> tuple[Array, Array]:
        """Of some candidates' readings with the target, and with all candidates' readings."""
        loads = self._candidates.spread(unit_vectors(some, self._candidates.owned))
        found = self._covariance.respond(loads, "state")
        shares = self._on_readings[:, some].T * self._signs
        return (
            self._target.values(found) + shares @ self._on_target,
            self._read(found) + shares @ self._on_readings,
        )

    def _read(self, found: Solution) -> Array:
        return self._candidates.gathered(self._candidates.read(found.state))
