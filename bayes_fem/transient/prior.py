"""The Matérn prior in space and time."""

import copy
import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError, positive
from bayes_fem.fem.matern import matern
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.briefs import keywords
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.matern_correlation import matern_correlation
from bayes_fem.model.observation import Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.types import Field, GivenField
from bayes_fem.pde import independent
from bayes_fem.posterior.gaussian import Prior
from bayes_fem.transient.history import SpaceTime, checked_times

_MOST_KNOTS, _MOST_CHOSEN_KNOTS, _LEAST_KNOTS = 4000, 1000, 17
# Midway between two chosen knots, the error of the interpolated field has at most the first share
# of the variance, and the field lacks at most the second, unless that takes more knots a range.
_MISSED, _LOST, _MOST_PER_RANGE = 1e-3, 1.2e-2, 64
# A history with fewer entries than this gets more knots, until it misses a hundredth as much.
_CHEAP_ENTRIES = 200_000
_LARGEST_SMOOTHNESS = 10


class TooManyKnots(InputError):
    """The duration of a prior is too many times its range in time for the knots to be chosen."""


def space_time_matern(
    space: Any,
    *,
    time_range: float,
    duration: float | None = None,
    times: ArrayLike | None = None,
    range: float | None = None,
    sd: float = 1.0,
    time_smoothness: float = 1.5,
    mean: GivenField | None = None,
    **in_space: Any,
) -> "SpaceTimeMatern":
    """A field whose covariance is a Matérn one in space times a Matérn correlation in time.

    Its values at some times, the *knots*, have exactly that covariance. Between them it is linear.

    Args:
        space: That of the field at one time. In its place a `Prior` on that space gives the
            covariance in space, and with it the range and the sd.
        time_range: √(8ν)/κ, the time after which the correlation has fallen to about 0.13.
        duration: The field is defined from t = 0 to this time, on knots that follow `time_range`.
        times: The knots, in place of `duration`.
        range: As for `matern`. Leave it out for zones and scalars, which are then independent.
        time_smoothness: ν in time.
        mean: A field, a `History`, or a function of (x, t) or of (t); zero by default.
        in_space: `smoothness`, `boundary` and `anisotropy`, as for `matern`.
    """
    nu = positive(time_smoothness, "time_smoothness")
    if nu > _LARGEST_SMOOTHNESS:
        raise InputError(f"time_smoothness is past the limit of {_LARGEST_SMOOTHNESS}")
    rate = math.sqrt(8 * nu) / positive(time_range, "time_range")
    if isinstance(space, GaussianMeasure):
        if range is not None or sd != 1 or in_space:
            raise InputError("a prior in space has its own range and sd: give only those in time")
        steady, mean = space, space.mean if mean is None else mean
    elif range is not None:
        steady = matern(space, range=range, sd=sd, **in_space)
    elif in_space or not hasattr(space, "values"):
        raise InputError("a field in space needs a `range`; only zones and scalars have none")
    else:
        steady = independent(space, sd)
    if isinstance(steady.space, SpaceTime):
        raise InputError("the prior in space already varies in time")
    return SpaceTimeMatern(
        steady, _knots(duration, times, rate, nu, steady.space.size), rate, nu, mean
    )


def _knots(
    duration: float | None, times: ArrayLike | None, rate: float, nu: float, size: int
) -> Array:
    if (duration is None) == (times is None):
        raise InputError("give the prior either a `duration` or its `times`")
    if times is not None:
        knots = np.unique(checked_times(times, "the times of the prior"))
        # Times that differ by rounding alone, as sums of steps do, are one knot.
        knots = knots[np.diff(knots, prepend=-np.inf) > 1e-13 * np.abs(knots).max(initial=0)]
        if not 2 <= len(knots) <= _MOST_KNOTS:
            raise InputError(f"the prior needs 2 to {_MOST_KNOTS:,} times, not {len(knots):,}")
        return knots
    end = positive(duration, "the duration")
    steps = np.arange(_LEAST_KNOTS - 1, _MOST_CHOSEN_KNOTS + 1)
    half, whole = (matern_correlation((share * rate * end / steps) ** 2, nu) for share in (0.5, 1))
    missed, lost = 1.5 - 2 * half + whole / 2, (1 - whole) / 2
    is_fair = (missed <= _MISSED) & (lost <= _LOST)
    is_fair |= rate * end / steps <= math.sqrt(8 * nu) / _MOST_PER_RANGE
    is_fine = (missed <= _MISSED / 100) & (lost <= _LOST / 10)
    is_fine |= is_fair & (steps * size >= _CHEAP_ENTRIES)
    count = steps[np.argmax(is_fine)] if is_fine.any() else steps[-1]
    if rate * end / count > 0.5:
        raise TooManyKnots(
            f"the duration is too many times the time_range for {_MOST_CHOSEN_KNOTS:,} knots: "
            "give the knots as `times`, or split the record"
        )
    return np.linspace(0, end, count + 1)


class SpaceTimeMatern(Prior):
    """What `space_time_matern` gives. It is `Separable`; `GaussianMeasure` documents the rest.

    Its fields are of the class `History`.
    """

    space: SpaceTime
    is_verified = True

    def __init__(
        self, in_space: GaussianMeasure, knots: Array, rate: float, nu: float, mean: GivenField
    ) -> None:
        self.in_space, self.space, self.mean = in_space, SpaceTime(in_space.space, knots), mean
        self._rate, self._nu = rate, nu
        self._kept: tuple[GaussianMeasure, float, tuple[Array, Array] | None] | None = None
        self.in_time = self.correlation(np.subtract.outer(knots, knots))

    def in_brief(self) -> str:
        time_range = math.sqrt(8 * self._nu) / self._rate
        in_time = keywords(time_range=time_range, time_smoothness=self._nu, mean=self.mean)
        return f"space_time_matern({self.in_space.in_brief()}, {in_time})"

    @property
    def times(self) -> Array:
        """The knots."""
        return self.space.knots

    def correlation(self, lags: Array) -> Array:
        """That in time, between the values at one place so long apart."""
        return matern_correlation((self._rate * lags) ** 2, self._nu)

    def missed_variance(self, times: Array) -> Array:
        """The share of the variance at each time that interpolating between the knots misses."""
        hats, across = self.space.hats(times), self.correlation(times[:, None] - self.times)
        return np.maximum(1 + np.vecdot(hats, hats @ self.in_time - 2 * across), 0)

    def at_time(self, time: float) -> "FieldAt":
        """The view of u at one time, for the `of` of results and data."""
        return FieldAt(self.space.whole, float(time))

    def over(self, start: float, end: float) -> "FieldAt":
        """The view of the integral of u over a period, for the `of` of results and data."""
        return FieldAt(self.space.whole, float(start), float(end))

    def covariance_root(self, options: SolverOptions) -> Map:
        return self.space.product(
            self._power(0.5), self.in_space.covariance_root(self._inner(options))
        )

    def covariance_root_of_duals(self, options: SolverOptions) -> Map:
        in_space = self.in_space.covariance_root_of_duals(self._inner(options))
        return self.space.product(self._power(0.5) / self.space.durations, in_space)

    def covariance_of_duals(self, options: SolverOptions) -> Map:
        return self.space.product(
            self.in_time, self.in_space.covariance_of_duals(self._inner(options))
        )

    def precision_root(self, options: SolverOptions) -> Map:
        return self.space.product(
            self._power(-0.5), self.in_space.precision_root(self._inner(options))
        )

    def require_finite_trace(self) -> None:
        self.in_space.require_finite_trace()

    def variances(
        self, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        if evaluation is not None or (found := self.variances_in_space(options)) is None:
            return None
        return np.tile(found[0], len(self.times)), np.tile(found[1], len(self.times))

    def variances_in_space(self, options: SolverOptions) -> tuple[Array, Array] | None:
        """The `variances` of the field at one time. They are kept, since every time needs them."""
        steady, count = self.in_space, len(self.in_space.space.root_volumes)
        if (function := steady.covariance_function) is not None:
            return np.full(count, function.variance), np.zeros(count)
        if self._kept is None or self._kept[0] is not steady or self._kept[1] > options.rtol:
            self._kept = steady, options.rtol, steady.variances(options)
        return self._kept[2]

    def current(self) -> Self:
        return self._with(self.in_space.current())

    def frozen(self) -> Self:
        return self._with(self.in_space.frozen())

    def carried(self, carrier: Any) -> "SpaceTimeMatern":
        """The same prior on the fine mesh of a `Carrier`. Collective."""
        mean = self.space.carried_field(self.mean, carrier)
        return SpaceTimeMatern(carrier(self.in_space), self.times, self._rate, self._nu, mean)

    def _with(self, in_space: GaussianMeasure) -> Self:
        changed = copy.copy(self)
        changed.in_space = in_space
        return self if in_space is self.in_space else changed

    def _inner(self, options: SolverOptions) -> SolverOptions:
        return options.for_solves(options.solves * len(self.times))

    def _power(self, exponent: float) -> Array:
        """That of the covariance in time, as an operator that is self-adjoint in L²."""
        (squares, axes), roots = self._modes, np.sqrt(self.space.durations)
        return (axes * squares**exponent) @ axes.T * roots / roots[:, None]

    @cached_property
    def _modes(self) -> tuple[Array, Array]:
        roots = np.sqrt(self.space.durations)
        squares, axes = np.linalg.eigh(roots[:, None] * self.in_time * roots)
        return np.maximum(squares, 1e-16 * squares[-1]), axes


class FieldAt(ForwardModel):
    """The view of a `History` u at one time, or of its integral from then to an `end`.

    It is `AtOneTime`.
    """

    domain: SpaceTime
    is_linear = is_verified = True

    def __init__(self, domain: SpaceTime, time: float, end: float | None = None) -> None:
        self.domain, self.range, self.time, self.end = domain, domain.fields, time, end
        self.hats = (
            domain.hats(np.array([time]))[0] if end is None else domain.hat_integrals(time, end)
        )
        self._key = domain, time, end

    def __repr__(self) -> str:
        if self.end is None:
            return f"u at t = {self.time:g}"
        return f"the integral of u from t = {self.time:g} to {self.end:g}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FieldAt) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def state(self, u: Field, options: SolverOptions) -> Field:
        history = self.domain.interpolate(u, "u")
        return self.range.function(self.hats @ history.values, history.name)

    def state_at_zero(self, options: SolverOptions) -> None:
        return None

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return LinearMap(
            lambda vectors: self.hats @ self.domain.by_knot(vectors),
            lambda duals: self.domain.flat(self.hats[:, None] * duals[..., None, :]),
        )

    def carried(self, carrier: Any) -> "FieldAt":
        """The same view on the fine mesh of a `Carrier`. Collective."""
        return FieldAt(carrier(self.domain), self.time, self.end)
