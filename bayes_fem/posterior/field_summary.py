"""The distribution of one field, reduced to the fields that a picture or a file can hold."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.arrays import checked_level, real_array
from bayes_fem.model.data import Data
from bayes_fem.model.forward import ForwardModel, Of
from bayes_fem.model.types import Field, GivenField
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.posterior.samples import Samples, check_count
from bayes_fem.posterior.transform import GivenTransform, Transform

type Kind = Literal["prior", "exact", "laplace", "mcmc", "hierarchical"]

SNAPSHOTS = 4
"""A field that varies in time is shown at so many times, unless others are asked for."""


@dataclass(frozen=True)
class Request:
    """The arguments of `Presentable.plot` and `Presentable.save` for one field.

    Attributes:
        is_picture: Whether it comes from `plot`, which adds a trend that is only a constant, and
            shows an unknown that varies in time at the `times`, and not at its knots.
    """

    of: Of
    name: str | Mapping[Any, str] | None = None
    truth: GivenField | None = None
    samples: int | None = None
    level: float | None = None
    threshold: float | None = None
    transform: GivenTransform | None = None
    covariates: Sequence[GivenField] | None = None
    times: ArrayLike | None = None
    sensors: bool | ArrayLike = True
    rtol: float = 0.03
    seed: int = 0
    is_picture: bool = False

    def __post_init__(self) -> None:
        check_count(self.samples or 0, "the number of samples")
        checked_level(0.95 if self.level is None else self.level)
        checked_rtol(self.rtol)
        if not isinstance(self.name, str | Mapping | None):
            raise InputError(f"the name of a field must be text, not {self.name!r}")
        if self.times is not None:
            times = np.unique(real_array(self.times, "the times must be real numbers"))
            if not times.size or not np.isfinite(times).all():
                raise InputError("the times must be finite numbers, and at least one")
            object.__setattr__(self, "times", times)


@dataclass(frozen=True)
class Frames:
    """A field at some times.

    Attributes:
        at: Gives the field at one of the `times`.
    """

    times: Array
    at: Callable[[float], Field]


@dataclass(eq=False)
class FieldSummary:
    """The statistics of one field, each computed when it is first asked for. All is collective.

    Attributes:
        distribution: A posterior of any kind, with `mean_of`, `std`, `band` and so on.
        kind: What that is.
        comm: The ranks that share it.
        is_unknown: Whether the field is u itself.
        description: The distribution in words.
        space: That of the field; None if it is not known, or the field has no single value.
        sensors: The points of all sensors, with a row for each; None if there are none.
        readings: What each of them read, if they all read the values of this field.
        lacks_trend: Whether the data have a trend, which the field and the readings leave out.
        transform_name: What a transform of the field is called, such as "exp"; None without one.
        statistics: Those that are known, with "sample" among them; None if all can be computed.
        has_own_state: Whether the problem has one state that is not u.
        in_time: For a field that is found time by time: some times, and its `of` at each.
    """

    distribution: Any
    request: Request
    kind: Kind
    comm: MPI.Comm
    is_unknown: bool = False
    description: str = ""
    space: Any = None
    sensors: Array | None = None
    readings: Array | None = None
    lacks_trend: bool = False
    transform_name: str | None = None
    statistics: Container[str] | None = None
    has_own_state: bool = False
    in_time: Frames | None = None

    def __post_init__(self) -> None:
        self._known: dict[str, Estimate[Field] | Field] = {}
        self._frames: dict[float, FieldSummary] = {}
        self.level = self.request.level or 0.95
        if self.request.transform is not None:
            transform = Transform.of(self.request.transform)
            name = getattr(transform.function, "__name__", "")
            self.transform_name = name if name.isidentifier() else "f"
            is_known = self.readings is not None and not transform.fields
            self.readings = transform.bound()(self.readings) if is_known else None

    @property
    def is_transformed(self) -> bool:
        """Whether the values are those of a transform."""
        return self.transform_name is not None

    def has(self, statistic: str) -> bool:
        """Whether a statistic is known, or can be computed."""
        return self.statistics is None or statistic in self.statistics

    def field(self, statistic: str) -> Field:
        """The "mean", "median", "std", "lower", "upper", "exceedance" or "truth"."""
        if self.in_time and statistic != "truth":
            return Frames(self.in_time.times, lambda time: self._at(time).field(statistic))
        found = self._estimate(statistic)
        return found.value if isinstance(found, Estimate) else found

    def error(self, statistic: str) -> Field | None:
        """The standard error of a `field`; None if that is exact."""
        if self.in_time:
            if self._at(self.in_time.times[-1]).error(statistic) is None:
                return None
            return Frames(self.in_time.times, lambda time: self._at(time)._error(statistic))
        if statistic == "mean" and hasattr(self.distribution, "mean_error"):
            return self._error(statistic)
        found = self._estimate(statistic)
        return None if not isinstance(found, Estimate) or found.exact else found.error

    def samples(self, count: int) -> Sequence[Field]:
        """The first samples of the request's seed."""
        if not count:
            return []
        if self.in_time:
            drawn = {time: self._at(time).samples(count) for time in self.in_time.times}

            def of_one(index: int) -> Frames:
                return Frames(np.array(list(drawn)), lambda time: drawn[time][index])

            return list(map(of_one, range(count)))
        return self.distribution.sample(count, self.request.seed, **self._keywords)

    @cached_property
    def _keywords(self) -> dict[str, Any]:
        request = self.request
        trend = {} if request.covariates is None else {"covariates": request.covariates}
        return {"of": request.of, "transform": request.transform, **trend}

    def _at(self, time: float) -> "FieldSummary":
        assert self.in_time is not None
        if time not in self._frames:
            request = replace(self.request, of=self.in_time.at(time))
            self._frames[time] = FieldSummary(self.distribution, request, self.kind, self.comm)
        return self._frames[time]

    def _error(self, statistic: str) -> Field:
        found = self._estimate(statistic)
        if isinstance(found, Estimate):
            return found.error
        return self.distribution.mean_error(**self._keywords)

    def _estimate(self, statistic: str) -> Estimate[Field] | Field:
        if statistic not in self._known:
            self._known |= self._computed(statistic)
        return self._known[statistic]

    def _computed(self, statistic: str) -> dict[str, Estimate[Field] | Field]:
        source, keywords = self.distribution, self._keywords
        accuracy = {"rtol": self.request.rtol, "seed": self.request.seed}
        match statistic:
            case "mean" | "median":
                method = source.mean_of if statistic == "mean" else source.median_of
                needs_sd = self.kind != "mcmc" and self.statistics is None
                return {statistic: method(**keywords, **(accuracy if needs_sd else {}))}
            case "std":
                return {"std": source.std(**keywords, **accuracy)}
            case "exceedance":
                return {
                    statistic: source.exceedance(self.request.threshold, **keywords, **accuracy)
                }
            case "truth":
                return {"truth": self._truth()}
        lower, upper = source.band(self.level, **keywords, **accuracy)
        return {"lower": lower, "upper": upper}

    def _truth(self) -> Field:
        if self.space is None:
            raise InputError(
                "a truth needs the space of the field: load the posterior with its `space`, or "
                "name a state at one time, as in of=model.at(time)"
            )
        whole, transform = self.space.whole, self.request.transform
        if transform is None:
            return whole.interpolate(self.request.truth, "the truth")
        vector = whole.vector(self.request.truth, "the truth")
        return Samples(Affine(whole), 1, [vector[None]]).transformed(transform)[0]


def summarise(distribution: Any, gaussian: Any, kind: Kind, request: Request) -> FieldSummary:
    """The summary of a field of any posterior. Collective.

    Args:
        gaussian: A `Posterior` of the same problem and data, which may be the `distribution`.
    """
    views, conditioning = gaussian.problem.views, gaussian.conditioning
    model, sets = views.model_of(request.of), conditioning.data if conditioning else []
    space, in_time = model.range if model.has_state else None, None
    given = request.of if isinstance(request.of, ForwardModel) else None
    if not model.has_state and conditioning:
        in_time = _in_time(given or conditioning.problem.forward_model, sets, request)
    elif model is views.identity and request.is_picture and request.times is not None:
        at_time = getattr(gaussian.equations.prior, "at_time", None)
        in_time = at_time and Frames(np.asarray(request.times), at_time)
    at_points = [x for x in sets if isinstance(x, Data) and hasattr(x, "points")]
    points = np.vstack([x.points for x in at_points]) if at_points else None
    is_read = [x for x in sets if isinstance(x, Data) and views.model_of(x.of) == model]
    trends = [x.covariates for x in is_read if x.covariates is not None]
    if request.is_picture and request.covariates is None and trends and not in_time:
        columns = np.vstack(trends)
        if columns.shape[1] == 1 and not np.ptp(columns):
            request = replace(request, covariates=[float(columns[0, 0])])
    if request.covariates is not None and model is views.identity and views.model.is_identity:
        # A trend adds to the state, which here is u itself.
        request = replace(request, of="state")
    lacks_trend, readings = bool(trends) and request.covariates is None, None
    if at_points and all(x in is_read and _reads_values(x) for x in at_points):
        coefficients = distribution.coefficients.mean if lacks_trend else None
        readings = np.concatenate([_on_scale_of_field(x, coefficients) for x in at_points])
    elif points is not None:
        points = np.unique(points, axis=0)
    return FieldSummary(
        distribution,
        request,
        kind if sets or not conditioning else "prior",
        gaussian.space.comm,
        is_unknown=model is views.identity,
        description=repr(distribution),
        space=space,
        sensors=points,
        readings=readings,
        lacks_trend=lacks_trend,
        has_own_state=views.model.has_state and not views.model.is_identity,
        in_time=in_time,
    )


def some_times(times: Array, count: int = SNAPSHOTS) -> Array:
    """At most so many of some rising times, evenly picked, with the last one among them."""
    return times[np.unique(np.ceil(len(times) * np.arange(1, count + 1) / count).astype(int) - 1)]


def _in_time(model: Any, sets: Sequence[Any], request: Request) -> Frames | None:
    """The times and the views of a model whose state varies in time; None for any other."""
    if not hasattr(model.frozen(), "require_times"):
        return None
    if request.times is not None:
        return Frames(np.asarray(request.times), model.at)
    observations = [each.observation for each in sets if isinstance(each, Data)]
    read = [each.times for each in observations if hasattr(each, "times")]
    if not read:
        raise InputError("the state varies in time, and no readings have times: give `times`")
    return Frames(some_times(np.unique(np.concatenate(read))), model.at)


def _reads_values(data: Any) -> bool:
    is_steady = not hasattr(data, "times") and len(data) == len(data.points)
    return is_steady and data.observation.reads_points


def _on_scale_of_field(data: Data, coefficients: Array | None) -> Array:
    """The readings as values of the field: counts through their link, and less any trend."""
    values = np.asarray(data.values)
    if data.likelihood.is_discrete and (guess := data.likelihood.first_guess(values)) is not None:
        values = guess
    if coefficients is None or data.covariates is None:
        return values
    return values - data.covariates @ coefficients
