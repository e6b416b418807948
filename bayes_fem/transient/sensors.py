"""Data that are read at given times."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.fem.points import shared_points
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array
from bayes_fem.model.batches import unit_vectors
from bayes_fem.model.briefs import span
from bayes_fem.model.composite_observations import Stack
from bayes_fem.model.data import Data, Labels
from bayes_fem.model.factored import FactoredObservation, Series
from bayes_fem.model.forward import Of
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Indices, Observation
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField
from bayes_fem.transient.history import SpaceTime, checked_times


def reading_label(index: int) -> str:
    """The name of a reading in messages, unless the user gives another."""
    return f"reading {index + 1}"


class TimeObservation(Observation):
    """Each reading is one of a steady observation, its *site*, at some time.

    A history has no vector, so this has no maps: a `Transient` or a `SpaceTime` gives them.

    Args:
        sites: The steady observation.
        site_of, times: For each reading, the index of its site, and its time.
        labels: Names a reading, by its index, in messages.
    """

    is_verified = True

    def __init__(
        self, sites: Observation, site_of: Indices, times: Array, labels: Labels = reading_label
    ) -> None:
        self.sites, self.site_of, self.times, self.label = sites, site_of, times, labels
        self.space, self.owned = sites.space, np.flatnonzero(np.isin(site_of, sites.owned))
        self._of_u: HistoryReadings | None = None

    @classmethod
    def at(cls, sites: Observation, time: float) -> Self:
        """All the readings of a steady observation at one time."""
        made = cls(sites, np.arange(len(sites)), np.full(len(sites), time))
        made.owned = sites.owned
        return made

    @classmethod
    def joined(cls, parts: "Sequence[TimeObservation]") -> "TimeObservation":
        """The readings of several, one after the other."""
        if len(parts) == 1:
            return parts[0]
        space, firsts = parts[0].space, np.cumsum([0, *(len(part.sites) for part in parts)])
        site_of = [first + part.site_of for first, part in zip(firsts, parts, strict=False)]
        sites, times = Stack(space, [part.sites for part in parts]), [part.times for part in parts]
        made = cls(sites, np.concatenate(site_of), np.concatenate(times))
        made.owned = Stack(space, parts).owned
        return made

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def series(self) -> list[Indices]:
        """The indices of the readings of each site."""
        ends = np.bincount(self.site_of, minlength=len(self.sites)).cumsum()
        return np.split(np.argsort(self.site_of, kind="stable"), ends[:-1])

    @property
    def places(self) -> Array | None:
        if (of_sites := self.sites.places) is None:
            return None
        # The record's length counts as much as the distance across the sites.
        width = float(np.ptp(of_sites, axis=0).max()) or 1.0
        return np.column_stack(
            [of_sites[self.site_of], self.times * width / (np.ptp(self.times) or 1)]
        )

    def apply(self, vectors: Array) -> Array:
        self._refuse()

    def apply_adjoint(self, readings: Array) -> Array:
        self._refuse()

    def on(self, space: Discretisation) -> Observation:
        if not isinstance(space, SpaceTime):
            self._refuse()
        self.sites.require_space(space.fields)
        if self._of_u is None or self._of_u.space != space:
            self._of_u = HistoryReadings(self, space)
        return self._of_u

    def is_same_as(self, other: Observation) -> bool:
        if not isinstance(other, TimeObservation) or not self.sites.is_same_as(other.sites):
            return False
        return np.array_equal(self.site_of, other.site_of) and np.array_equal(
            self.times, other.times
        )

    def carried(self, carrier: Any) -> "TimeObservation":
        """The same readings on the fine mesh of a `Carrier`. Collective."""
        return TimeObservation(carrier(self.sites), self.site_of, self.times, self.label)

    def _refuse(self) -> NoReturn:
        raise InputError(
            "readings at times need a field that varies in time: the state of a Transient, or u "
            "under space_time_matern"
        )


class HistoryReadings(Observation):
    """The readings of a `TimeObservation` of u itself. It is `Factorable`, with no error."""

    space: SpaceTime
    is_verified = has_factors = True

    def __init__(self, original: TimeObservation, space: SpaceTime) -> None:
        self.original, self.space, self.owned = original, space, original.owned
        sites, hats = original.sites.on(space.fields.whole), space.hats(original.times)
        basis = sites.apply_adjoint(unit_vectors(range(len(sites)), sites.owned))
        series = [
            Series(own, hats[own, :, None], slice(site, site + 1))
            for site, own in enumerate(original.series)
            if len(own)
        ]
        self._whole = FactoredObservation(space.whole, basis, series, self.owned)
        self._own = self._whole.within(space)

    def __len__(self) -> int:
        return len(self.original)

    def apply(self, vectors: Array) -> Array:
        return self._own.apply(vectors)

    def apply_adjoint(self, readings: Array) -> Array:
        return self._own.apply_adjoint(readings)

    def apply_to_field(self, field: GivenField) -> Array:
        return self._whole.apply(self.space.whole.vector(field, "u"))

    def roughly(self, vectors: Array) -> Array:
        return self.apply(vectors)

    def factored(self, rtol: float) -> FactoredObservation:
        return self._own

    def on(self, space: Discretisation) -> Observation:
        return self if space == self.space else self.original.on(space)

    @property
    def places(self) -> Array | None:
        return self.original.places

    def is_same_as(self, other: Observation) -> bool:
        is_alike = isinstance(other, HistoryReadings) and other.space == self.space
        return is_alike and self.original.is_same_as(other.original)  # type: ignore[attr-defined]


class TimeSensors(Data):
    """Readings of a field at points and times. Collective: all ranks pass the same arguments.

    The field is the state of a `Transient`, or u itself under `space_time_matern`.

    Args:
        space: The space of that field at one time.
        points: Of shape (count, dimension): a row for each reading. Equal rows are one site, and
            the cost follows the number of sites.
        times: One for each reading, in any order.
        values, sd, labels, correlation, covariates, likelihood, of: As for `Sensors`.
    """

    observation: TimeObservation

    def __init__(
        self,
        space: Any,
        points: ArrayLike,
        times: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
        of: Of = "state",
    ) -> None:
        space = space.fields if isinstance(space, SpaceTime) else space
        if not hasattr(space, "V") or space.V.value_shape:
            raise InputError(
                "TimeSensors need a scalar Space: for any other readings, use TimeSensors.repeating"
            )
        self.points, label = shared_points(space.mesh, points), labels or reading_label
        self.times = checked_times(times, "the times of the readings")
        if len(self.times) != len(self.points):
            raise InputError(
                f"expected one time for each of the {len(self.points)} points, not "
                f"{len(self.times)}: to read every point at every time, use TimeSensors.grid"
            )
        places, firsts, site_of = np.unique(self.points, True, True, axis=0)
        with space.setup_time.running():
            sites = space.whole.evaluation(places, lambda index: label(int(firsts[index])))
        observation = TimeObservation(sites, site_of.ravel(), self.times, label)
        self._space = space
        errors = {"correlation": correlation, "likelihood": likelihood}
        super().__init__(observation, values, sd, label, covariates=covariates, of=of, **errors)  # type: ignore[arg-type]
        self._require_same_on_all_ranks(self.times)

    @classmethod
    def grid(
        cls,
        space: Any,
        points: ArrayLike,
        times: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        **keywords: Any,
    ) -> Self:
        """Readings of every point at every time, time after time.

        `values` has the shape (times, points), and `sd` that shape, (points,) or (). The keywords
        are those of the class.
        """
        times = checked_times(times, "the times of the readings")
        rows = shared_points((space.fields if isinstance(space, SpaceTime) else space).mesh, points)
        values, sd = _flat(values, sd, (len(times), len(rows)))
        return cls(
            space,
            np.tile(rows, (len(times), 1)),
            np.repeat(times, len(rows)),
            values,
            sd,
            **keywords,
        )

    @staticmethod
    def repeating(
        steady: Data,
        times: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        *,
        sites: ArrayLike | None = None,
        **keywords: Any,
    ) -> Data:
        """The readings of any steady data, such as `Rays` or `Integrals`, at every time.

        The arguments are as for `grid`. With `sites` there is one reading for each time instead:
        that of the steady data with this index.
        """
        times, count = checked_times(times, "the times of the readings"), len(steady)
        if steady.is_field:
            raise InputError("a region is observed at one time: use region.reading(model.at(time))")
        if sites is None:
            values, sd = _flat(values, sd, (len(times), count))
            site_of, times = np.tile(np.arange(count), len(times)), np.repeat(times, count)
        else:
            site_of = np.asarray(sites)
            if site_of.shape != times.shape or not np.isin(site_of, np.arange(count)).all():
                raise InputError(f"`sites` needs an index below {count} for each of the times")
        label = keywords.pop("labels", None) or reading_label
        observation = TimeObservation(steady.observation, site_of.astype(np.intp), times, label)
        return Data(observation, values, sd, label, **keywords)

    def __repr__(self) -> str:
        size = f"{len(self):,} readings at {len(self.observation.sites):,} points"
        return f"TimeSensors({size}, t {span(self.times)}, {self.in_brief()})"

    @property
    def space(self) -> Any:
        """The space that the sensors were made for."""
        return self._space

    def subset(self, indices: Indices) -> "TimeSensors":
        """Some of the readings, with Gaussian errors. Collective."""
        values, sd, covariates, root = (
            None if each is None else each[indices]
            for each in (self.values, self.sd, self.covariates, self.errors.correlation_root)
        )
        return TimeSensors(
            self._space,
            self.points[indices],
            self.times[indices],
            values,
            sd,
            lambda index: self.label(int(indices[index])),
            correlation=None if root is None else root @ root.T,
            covariates=covariates,
            of=self.of,
        )

    def carried(self, carrier: Any) -> "TimeSensors":
        """The same readings on the fine mesh of a `Carrier`. Collective."""
        space, of = carrier(self._space), carrier(self.of)
        moved = TimeSensors(
            space,
            self.points,
            self.times,
            self.values,
            None,
            self.label,
            covariates=self.covariates,
            of=of,
        )
        return moved.with_likelihood(self.likelihood)


def _flat(
    values: ArrayLike | None, sd: ArrayLike | None, shape: tuple[int, int]
) -> tuple[Array | None, Array | None]:
    """The values and the sd of every site at every time, time after time."""
    found: list[Array | None] = []
    for name, given, shapes in (("values", values, [shape]), ("sd", sd, [shape, shape[1:], ()])):
        numbers = None if given is None else real_array(given, f"the {name} must be real numbers")
        if numbers is not None and numbers.shape not in shapes:
            raise InputError(
                f"the {name} need a row for each time and a column for each site, "
                f"{shape}, not the shape {numbers.shape}"
            )
        found.append(None if numbers is None else np.broadcast_to(numbers, shape).flatten())
    return found[0], found[1]
