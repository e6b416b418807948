"""Greedy choice of the next sensors.

A reading at c lowers the covariance by a term of rank one, and the variance of a target by
‖cov(target, reading)‖² / var(reading). So after one solve for each candidate, a choice costs few.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayes_fem.errors import InputError, positive
from bayes_fem.learning.data import are_measurements, are_sensors, sets_of
from bayes_fem.learning.targets import Target, target_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.data import Data
from bayes_fem.model.forward import Of
from bayes_fem.model.joined_data import JoinedData
from bayes_fem.model.observation import Indices
from bayes_fem.model.types import Field, Functional, GivenField
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.samples import check_count
from bayes_fem.posterior.snapshot import GivenData
from bayes_fem.progress import tracked
from bayes_fem.solvers.equations import Solution

# Updates subtract, so a value that has shrunk to this share has few digits and is solved for again.
_LEAST_SHARE = 1e-5


@dataclass(frozen=True, eq=False)
class Design:
    """The result of `design`. Gains do not depend on what the sensors will read.

    Attributes:
        indices: The chosen candidates in the order of their choice; for a list, by their places
            among all its readings in turn.
        points: Theirs, for one set of `Sensors`. For other candidates it has no columns.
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
    candidates: Data | Sequence[Data],
    count: int,
    *,
    data: GivenData | None = None,
    n: float | None = None,
    tau: float = 1.0,
    functional: Functional | None = None,
    over: Data | Sequence[Data] | None = None,
    of: Of | None = None,
    covariates: Sequence[Field] = (),
) -> Design:
    """Choose `count` of the candidates, each time the one that removes most variance. Collective.

    Args:
        problem: The prior and the forward model. A nonlinear one is linearised at the mode.
        candidates: `Sensors`, `Rays` or other measurements, or a list of these. They need no
            values. Their errors are independent, with their own sd or else the precision n. If the
            data have a trend, they need its covariates. A count is taken to inform as it would at
            the posterior mean.
        count: How many to choose. None is chosen twice.
        data: The data so far, as for `InverseProblem.condition`. For a Gaussian posterior they
            need no values. With None, the design starts from the prior.
        n, tau: As for `InverseProblem.condition`.
        functional: A linear form whose variance is the target. By default, the total variance.
        over: Measurements, or a list of them, whose mean variance without their errors is the
            target instead. Their covariates add the trend.
        of: The field that the target concerns, as for a `Posterior`. By default it is u; but `over`
            keeps its own `of`, unless it is one set of plain `Sensors` on the space of u.
        covariates: A Function for each, to add the trend to a functional of the state.

    Returns:
        The chosen candidates and the variance that each removes, the same on all ranks.
    """
    sets = [] if data is None else sets_of(data)
    joined = _checked_candidates(candidates, count, sets)
    # The n of a field is a precision per unit volume, which says nothing of a sensor.
    shared = None if n is None or (sets and not are_measurements(sets)) else positive(n, "n")
    unknown = "the noise of the candidates is not known: give them an sd"
    has_fixed_noise = all(each.has_scale for each in joined.likelihoods(shared, unknown))
    if has_fixed_noise and problem.is_gaussian(sets):
        # Variances then do not depend on the values, and there may be none yet.
        sets = [each.with_zeros() if isinstance(each, Data) else each for each in sets]
    elif any(x.values is None for x in sets if isinstance(x, Data) and not x.is_field):
        raise InputError(
            "with a nonlinear model or with counts, a design depends on what has been measured: "
            "give the data so far their values"
        )
    posterior = problem.condition(sets, n=n, tau=tau)
    predicted = None if has_fixed_noise else posterior.predict(joined.sets).mean
    noise = joined.sd(shared, unknown, predicted) ** 2
    target = target_of(posterior, functional, over, of, covariates)
    greedy = _Greedy(posterior, joined, noise, target)
    first_gains, gains = greedy.gains, []
    indices: list[int] = []
    for _ in tracked(range(count), "new sensors"):
        index, gain = greedy.choose(indices)
        indices.append(index)
        gains.append(gain)
    chosen = np.array(indices, dtype=int)
    points = candidates.points if are_sensors(candidates) else np.zeros((len(joined), 0))
    # A flat mesh may have coordinates to spare.
    width = problem.space.dimension
    points = points[chosen] if np.ptp(points[:, width:], axis=0).any() else points[chosen, :width]
    return Design(chosen, points, np.array(gains), target.variance, first_gains, greedy.gains)


def _checked_candidates(
    given: Data | Sequence[Data], count: int, sets: Sequence[Data | GivenField]
) -> JoinedData:
    if not are_measurements(given):
        raise InputError(
            "the candidates must be Sensors or other measurements, such as "
            "Sensors(space, points, sd=0.1)"
        )
    candidates = JoinedData(sets_of(given))
    check_count(count, "the number of sensors to add")
    if not 0 < count <= len(candidates):
        raise InputError(f"cannot choose {count} of {len(candidates)} candidates")
    if candidates.is_correlated:
        raise InputError("the errors of the candidates must be independent")
    if max(map(_covariate_count, candidates.sets)) != max(map(_covariate_count, sets), default=0):
        raise InputError(
            "the candidates need the covariates of the sensors there are, and no others: "
            "a trend that no sensor determines yet has infinite variance"
        )
    return candidates


def _covariate_count(data: Data | GivenField) -> int:
    return data.covariates.shape[1] if isinstance(data, Data) and data.covariates is not None else 0


class _Greedy:
    """The gains of all candidates, kept up to date as they are chosen. All is collective.

    The covariance is that for known trend coefficients, plus and minus terms of rank one.
    A term is kept as its effects on the target and on the readings of all candidates.
    """

    def __init__(
        self, posterior: Posterior, candidates: JoinedData, noise: Array, target: Target
    ) -> None:
        self._space, self._noise, self._target = posterior.space, noise, target
        equations, trend = posterior.equations, posterior.trend
        problem = posterior.problem
        self._block, self._observation = problem.joined(problem.views.readings(candidates.sets))
        options = posterior.problem.options.tighter(1e-3).for_solves(len(candidates))
        self._covariance = Covariance(equations, posterior.n, options)
        # Not every model takes an empty block, so the effects follow a row that is dropped again.
        rows = Solution(
            np.vstack([trend.means.u, trend.effects.u]),
            np.vstack([trend.means.state, trend.effects.state]),
            0,
        )
        self._on_target, self._on_readings = target.values(rows)[1:], self._read(rows)[1:]
        if target.covariates is not None:
            self._on_target += trend.root @ target.covariates.T
        if candidates.covariates is not None:
            self._on_readings += trend.root @ candidates.covariates.T
        self._signs = np.ones(len(self._on_target))
        # The numerators and the denominators of the gains.
        self._parts = np.zeros((2, len(candidates)))
        if target.is_scalar:
            readings = posterior.predict(candidates.sets)
            self._parts[:] = self._linked(np.ones(1)) ** 2, readings.sd**2 + noise
        self._as_solved = self._parts.copy()
        if not target.is_scalar:
            self._solve_for(np.arange(len(candidates)))

    @property
    def gains(self) -> Array:
        """The variance of the target that each candidate would remove now."""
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
        found = self._covariance.respond(target.duals(values[None]), target.of)
        shares = self._signs * target.product(values, self._on_target)
        return self._read(found)[0] + shares @ self._on_readings

    def _solve_for(self, indices: Indices) -> None:
        for batch in batches(self._space, 0, len(indices), "candidates"):
            some = indices[batch]
            effects, readings = self._covariances(some)
            variances = np.maximum(readings[range(len(some)), some], 0) + self._noise[some]
            found = self._target.product(effects, effects), variances
            self._parts[:, some] = self._as_solved[:, some] = found

    def _covariances(self, some: Indices) -> tuple[Array, Array]:
        """The covariances of some candidates' readings with the target and with all readings."""
        duals = self._observation.apply_adjoint(unit_vectors(some, self._observation.owned))
        found = self._covariance.respond(duals, self._block)
        shares = self._on_readings[:, some].T * self._signs
        return (
            self._target.values(found) + shares @ self._on_target,
            self._read(found) + shares @ self._on_readings,
        )

    def _read(self, found: Solution) -> Array:
        return self._observation.gathered(self._observation.apply(found.of(self._block)))
