"""Where in time the inputs of an equation need care, so that no jump or pulse is missed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from mpi4py import MPI
from numpy.polynomial import legendre

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.observation import Indices
from bayes_fem.parallel import failing_together
from bayes_fem.transient.events import (
    Events,
    Formula,
    OpaqueInput,
    distinct,
    events_of,
    projection,
    rough_times,
)

# An input that travels is crowded if its points have more distinct times of jumps, or of events.
_MOST_JUMPS, _MOST_EVENTS = 100, 1000
# If it cannot be projected, it may have this many times as many.
_PATIENCE = 10
_MOST_BREAKS = 200_000
# An opaque input is sampled at so many times, unless that takes more than so many values.
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_VALUES = 500, 10_000, 2e7


@dataclass(frozen=True)
class Care:
    """How closely to follow the known inputs, whose state is only one vector.

    Attributes:
        rtol: The tolerance of that state, whatever the noise may be, unless steps are needed.
        crowded_rtol: The tolerance while a crowded input has events. It bounds an error that is
            nearly all in the shortest waves, so the state is more accurate.
        scrutiny: That of the `Survey`.
        rounding: The share by which to change the diagonal of A. Rounding makes a conserved total
            drift, which shows only against a solution that was rounded otherwise.
    """

    rtol: float = 1e-10
    crowded_rtol: float = 1e-4
    scrutiny: int = 1
    rounding: float = 0.0

    def closer(self) -> "Care":
        """That of a solution against which one with this care is measured."""
        return Care(
            min(self.rtol, USUAL_CARE.rtol) / 4, self.crowded_rtol / 10, 8 * self.scrutiny, 2.0**-52
        )


USUAL_CARE = Care()


@dataclass(frozen=True, eq=False)
class Input:
    """A formula at the points where an equation reads it, or at points that stand for those.

    Attributes:
        can_be_projected: Whether the equation takes its values from the `Clock`, at these points.
        is_bounded: Whether it must stay above a limit, which only its mean over a slab is sure to.
    """

    formula: Formula
    places: Array
    name: str
    can_be_projected: bool = False
    is_bounded: bool = False

    def at(self, time: float) -> Array:
        """Its values at one time, which must be finite."""
        with np.errstate(all="ignore"):
            return fields.sampled(
                lambda x: self.formula(x, time), self.places, f"{self.name} at t = {time:g}"
            )


class Survey:
    """The events of some inputs up to the time `end`. Creating it is collective.

    A sharp spot that travels has a jump whenever its edge passes a point of the mesh. If these are
    too many to stop at each, the input is *crowded*, and is replaced on each `Slab` of time by its
    projection on polynomials.

    Args:
        scrutiny: The factor by which to look more closely than usual at opaque inputs.

    Attributes:
        breaks: Rising times, between which no input hides anything, unless it is crowded.
        crowded: The events of those inputs.
    """

    def __init__(
        self, inputs: Sequence[Input], end: float, scrutiny: int, comm: MPI.Intracomm
    ) -> None:
        self._end, self._scrutiny, self._comm = end, scrutiny, comm
        self.crowded: dict[Input, Events] = {}
        breaks = distinct(np.concatenate([[], *map(self._breaks_of, inputs)]))
        self.breaks = breaks[(breaks > 0) & (breaks < end)]

    @property
    def is_crowded(self) -> bool:
        """Whether any input is."""
        return bool(self.crowded)

    def slab(self, start: float, stop: float, degree: int) -> "Slab | None":
        """A period for the `Clock`; None if no crowded input has an event in it. Collective."""
        has_events = any(
            ((each.times > start) & (each.times < stop)).any() for each in self.crowded.values()
        )
        if self.crowded and self._comm.allreduce(has_events, op=MPI.LOR):
            return Slab(self.crowded, start, stop, degree)
        return None

    def _breaks_of(self, given: Input) -> Array:
        found = None
        with failing_together(self._comm):
            try:
                found = [
                    events_of(given.formula, given.places, self._end, common, given.name)
                    for common in (True, False)
                ]
            except OpaqueInput:
                found = None
        if self._comm.allreduce(found is None, op=MPI.LOR) or found is None:
            return self._sampled(given)
        common, own = self._joined(found[0].times, _MOST_BREAKS), found[1]
        patience = 1 if given.can_be_projected else _PATIENCE
        jumps = self._joined(own.times[own.is_jump], patience * _MOST_JUMPS)
        times = (
            self._joined(own.times, _MOST_EVENTS) if given.can_be_projected else self._evenly(own)
        )
        if common is None:
            raise InputError(
                f"{given.name} jumps or peaks over {_MOST_BREAKS:,} times: give its mean over "
                "each cycle instead, or shorten the record"
            )
        if jumps is not None and times is not None:
            return np.append(common, times)
        if not given.can_be_projected:
            raise InputError(
                f"{given.name} has a jump or a narrow pulse that travels over too many points of "
                "the mesh to be followed: widen or smooth it, or write it in the source or "
                "a wall's value of the built-in equation, times any fields"
            )
        self.crowded[given] = own
        return common

    def _joined(self, times: Array, most: int) -> Array | None:
        """The distinct times of all ranks, or None if they are too many."""
        found = distinct(np.concatenate(self._comm.allgather(distinct(times)[: most + 1])))
        return found if len(found) <= most else None

    def _evenly(self, events: Events) -> Array | None:
        """Even times, so close that the points between the surveyed ones hide no pulse either."""
        gaps, firsts, lasts = zip(*self._comm.allgather(events.bunching()), strict=True)
        if math.isinf(min(gaps)):
            return np.zeros(0)
        count = math.ceil((max(lasts) - min(firsts)) / min(gaps))
        is_too_many = count > _PATIENCE * _MOST_EVENTS
        return None if is_too_many else np.linspace(min(firsts), max(lasts), count + 1)

    def _sampled(self, given: Input) -> Array:
        """The breaks of an opaque input, as far as a random mixture of its samples shows them."""
        places, comm = given.places, self._comm
        count = np.clip(
            _MOST_VALUES / comm.allreduce(places.shape[1]), _FEWEST_SAMPLES, _MOST_SAMPLES
        )
        # Irrational steps keep the samples out of time with any cycle in the input.
        times = np.arange(0.5**0.5, count * self._scrutiny) * self._end / (count * self._scrutiny)
        weights = 1.5 + np.sin(
            1e4 * (1 + places / (np.abs(places).max(initial=0) or 1)).prod(axis=0)
        )
        with failing_together(comm):
            values = [given.at(time) @ weights for time in times.tolist()]
        return comm.bcast(rough_times(times, comm.allreduce(np.array(values))))


@dataclass(frozen=True, eq=False)
class Slab:
    """A period, over which crowded inputs are polynomials in time at the points with events."""

    crowded: dict[Input, Events]
    start: float
    stop: float
    degree: int

    def smooth(self, given: Input, time: float, values: Array) -> None:
        """Change an input's values at a time in the period into those of its polynomials."""
        if given in self.crowded:
            points, series = self._series[given]
            share = (time - self.start) / (self.stop - self.start)
            values[points] = legendre.legval(2 * share - 1, series)

    @cached_property
    def _series(self) -> dict[Input, tuple[Indices, Array]]:
        return {
            each: projection(
                each.formula,
                each.places,
                events,
                self.start,
                self.stop,
                0 if each.is_bounded else self.degree,
            )
            for each, events in self.crowded.items()
        }
