"""The solution of a nonlinear equation by steps in time, with its tangent and adjoint."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.observation import Indices
from bayes_fem.transient import radau
from bayes_fem.transient.collocation import Collocation, Step
from bayes_fem.transient.events import resolution
from bayes_fem.transient.nonlinear_equation import EquationAt
from bayes_fem.transient.radau import LinearStep, StageFactors

_MOST_STEPS, _MOST_FORCED = 20_000, 12
# Inputs that depend on time get the second number, so that their pulses are seen.
_LEAST_STEPS, _LEAST_STEPS_IF_DRIVEN = 16, 32
# The first step is at most this share of the first time that is read, and a later one this share of
# the time so far. That resolves the decay of any change of u, however quiet the state itself is.
_FIRST_STEP, _GRADING = 1 / 32, 1 / 2
# Steps serve another u until their error is so many times too large, or they are so many times more
# than it needs.
_SLACK, _WASTE = 4.0, 1.7
# All the steps are kept if they take at most this share of the memory for vectors.
_SHARE_KEPT = 1 / 16
# A step of this share of the time between two breaks is taken whatever its error, which a jump on a
# wall keeps large.
_SHORTEST = 1e-9
# A state that has decayed before it is read is followed down to this share of its change.
_DECAYED = 1e-3


@dataclass(frozen=True)
class Accuracy:
    """From a `first` time to a `last` one, the error may be a `tolerance` of the state's change."""

    first: float
    last: float
    tolerance: float

    def allowed(self, ends: Array | float) -> Array:
        """For steps that end at some times. Early ones count only by their more accurate ends."""
        return self.tolerance * np.clip((self.first / ends) ** 1.5, 1, self.tolerance ** (-1 / 3))


@dataclass(frozen=True)
class Schedule:
    """The ends of the steps that were chosen for some u.

    Attributes:
        is_forced: Whether each was too short to be cut further.
        need: In proportion to the number of steps that would just have been enough for that u.
    """

    ends: Array
    is_forced: Array
    need: float


@dataclass
class _Record:
    """The errors of the steps so far, or None if forced, and every `stride`-th step itself.

    Attributes:
        size: The largest norm of each component of the state since the first time that is read.
    """

    most: int
    steps: list[Step]
    stride: int = 1
    size: Array | float = 0.0
    ends: list[float] = field(default_factory=list)
    errors: list[Array | None] = field(default_factory=list)

    def add(self, step: Step, errors: Array | None) -> None:
        self.ends.append(step.end)
        self.errors.append(errors)
        if len(self.ends) % self.stride == 0:
            self.steps.append(step)
        if len(self.steps) > max(self.most, 2 * self.stride):
            self.steps, self.stride = self.steps[::2], 2 * self.stride


class Trajectory:
    """The state of one u up to a time. Creating it and all its methods are collective.

    The steps of an `earlier` schedule are used if they are accurate for this u too, so that the
    state is a smooth function of u near that one. If the steps are too many to keep, about the root
    of their number serve as checkpoints, from which the others are taken again.

    Args:
        earlier: If all its steps are forced, they are taken whatever their error.

    Attributes:
        schedule: That of its steps.

    Raises:
        ConvergenceError: If a step fails, however short it is.
    """

    def __init__(
        self,
        given: EquationAt,
        accuracy: Accuracy,
        options: SolverOptions,
        earlier: Schedule | None = None,
    ) -> None:
        self._given, self._accuracy, self._options = given, accuracy, options
        self._equation = equation = given.equation
        self._solver = Collocation(given, accuracy.tolerance, equation.survey(accuracy.last))
        room = _SHARE_KEPT * options.budget(equation.space.comm).dense_vectors
        self._most = int(room / (32 * equation.space.size))
        self._tangents: dict[float, tuple[LinearStep, StageFactors]] = {}
        if earlier is not None and self._follows(earlier):
            self.schedule = earlier
            return
        self._solver.changes *= 0
        # The size of the state is known only at the end, and may show the steps to be unsuitable.
        if not self._suits(self._choose(np.inf)):
            self._choose(self._scales())
        record = self._record
        is_forced = np.array([each is None for each in record.errors])
        self.schedule = Schedule(np.array(record.ends), is_forced, self._need())

    @cached_property
    def halved(self) -> "Trajectory":
        """The same with each step cut in two, which makes its error at least 16 times smaller."""
        ends = self.schedule.ends
        ends = np.union1d(ends, ends - np.diff(ends, prepend=0) / 2)
        finer = Schedule(ends, np.ones(len(ends), bool), 0.0)
        return Trajectory(self._given, self._accuracy, self._options, finer)

    def states(self, times: Array) -> Iterator[Array]:
        """Those at rising, positive times."""
        for step, own in self._with_times(times):
            yield from (weights @ step.values for weights in step.weights(times[own]))

    def tangent(self, states: Array, changes: Array, times: Array) -> Iterator[Array]:
        """What a block of changes of the initial state and of u, by knot, adds to the `states`."""
        for step, own in self._with_times(times):
            linear, factors = self._tangent_of(step)
            values = np.array([states, *linear.forward(factors, states, changes)])
            yield from (np.tensordot(weights, values, 1) for weights in step.weights(times[own]))
            states = values[-1]

    def adjoint(self, duals: Callable[[int], Array], times: Array, totals: Array) -> Array:
        """The transpose of the steps of `tangent`, which returns the duals of the initial states.

        Args:
            duals: Gives the block at the time with an index.
            totals: The duals of u, by knot, to which this adds.
        """
        comm = self._equation.space.comm
        current = np.zeros((len(totals), len(self._equation.is_free)))
        for step, own in self._with_times(times, backward=True):
            values = np.array([0 * current] * 3 + [current])
            for index, weights in zip(own, step.weights(times[own]), strict=True):
                values += weights[:, None, None] * duals(index)
            # The column of an early reading is zero until that is reached.
            used = np.flatnonzero(comm.allreduce(values.any(axis=(0, 2)).astype(int)))
            current = values[0]
            if len(used):
                (linear, factors), near = self._tangent_of(step), np.zeros(totals[used].shape)
                current[used] += linear.backward(factors, values[1:, used], near)
                totals[used] += near
        return current

    def drop_factors(self) -> None:
        """Free the matrices and factors of the tangent, which are made again if they are needed."""
        self._tangents.clear()
        self._solver.drop_factors()

    def _tangent_of(self, step: Step) -> tuple[LinearStep, StageFactors]:
        if (found := self._tangents.get(step.end)) is None:
            found = self._solver.tangent(step)
            if len(self._tangents) < min(self._most_tangents, self._most):
                self._tangents[step.end] = found
        return found

    @cached_property
    def _most_tangents(self) -> int:
        return radau.most_kept(self._equation.space)

    def _with_times(self, times: Array, backward: bool = False) -> Iterator[tuple[Step, Indices]]:
        """Each step up to the last of some times, with the indices of the times within it."""
        record, order = self._record, -1 if backward else 1
        places = np.searchsorted(record.ends, times)
        for first in range(0, places[-1] + 1, record.stride)[::order]:
            steps = [record.steps[first // record.stride]]
            for index in range(first + 1, min(first + record.stride, places[-1] + 1) + 1):
                is_kept = index % record.stride == 0
                steps.append(
                    record.steps[index // record.stride]
                    if is_kept
                    else self._solver.following(steps[-1], record.ends[index - 1])
                )
            for index, step in list(enumerate(steps[1:], first))[::order]:
                yield step, np.arange(*np.searchsorted(places, [index, index + 1]))

    def _follows(self, schedule: Schedule) -> bool:
        """Take the steps of a schedule, and return whether they suit this u."""
        solver, step = self._solver, self._solver.first
        self._record = _Record(self._most, [step])
        try:
            for end, is_forced in zip(schedule.ends.tolist(), schedule.is_forced, strict=True):
                step = solver.following(step, end)
                self._add(step, None if is_forced else solver.errors(step))
        except ConvergenceError:
            if schedule.is_forced.all():
                raise
            return False
        return self._suits(schedule.need)

    def _choose(self, largest: Array | float) -> float:
        """Take steps that are just accurate enough, and return their need as it seemed then.

        Errors are measured against the change of the state so far, or a `largest` one.
        """
        solver, accuracy, step = self._solver, self._accuracy, self._solver.first
        self._record = record = _Record(self._most, [step])
        longest = accuracy.last / (
            _LEAST_STEPS_IF_DRIVEN if self._equation.is_driven else _LEAST_STEPS
        )
        wanted, need, forced, stops = math.inf, 0.0, 0, self._equation.stops(accuracy.last)
        for start, stop in pairwise(stops.tolist()):
            span = stop - start
            shortest = _SHORTEST * min(span, max(accuracy.first, start))
            while (time := step.end) < stop:
                graded = max(_FIRST_STEP * accuracy.first, _GRADING * time)
                least = max(shortest, 64 * resolution(time))
                wanted = max(min(wanted, graded, longest), least)
                # Lengths that are the span over powers of two let steps share their factors.
                length = span * 2.0 ** min(math.floor(math.log2(wanted / span) + 1e-9), 0)
                end, is_forced = (
                    stop if stop - time < 1.001 * length else time + length,
                    wanted == least,
                )
                try:
                    trial = solver.following(step, end)
                except ConvergenceError as failure:
                    if is_forced:
                        raise _unsolved(time) from failure
                    wanted = (end - time) / 8
                    continue
                scales = np.minimum(solver.scales(trial), largest)
                errors = None if is_forced else solver.errors(trial)
                excess = (
                    0.0
                    if errors is None
                    else float((errors / scales).max() / accuracy.allowed(end))
                )
                if excess > 1:
                    wanted = (end - time) * float(np.clip(excess**-0.25, 1 / 64, 1 / 2))
                    continue
                forced = forced + 1 if is_forced else 0
                if forced > _MOST_FORCED or len(record.ends) >= _MOST_STEPS + len(stops):
                    raise _unsolved(time)
                step, need = trial, need + excess**0.25
                self._add(step, errors)
                grown = (end - time) * min(0.9 * (excess + 1e-9) ** -0.25, 8.0)
                wanted = max(grown, length if end < stop else wanted)
        return need

    def _add(self, step: Step, errors: Array | None) -> None:
        self._solver.changes, record = self._solver.scales(step), self._record
        record.add(step, errors)
        if step.end >= self._accuracy.first:
            record.size = np.maximum(record.size, self._equation.norms(step.values[-1]))

    def _suits(self, need: float) -> bool:
        """Whether the steps are accurate, and not far more than are needed."""
        return float(self._excesses().max()) <= _SLACK and _WASTE * self._need() + 1 >= need

    def _scales(self) -> Array:
        """The change of each component, or its size while it is read if that is less."""
        return np.clip(self._record.size, _DECAYED * self._solver.changes, self._solver.changes)

    def _excesses(self) -> Array:
        """The error of each step over what it may be, now that the state's size is known."""
        record, scales = self._record, self._scales()
        shares = [0.0 if each is None else (each / scales).max() for each in record.errors]
        return np.array(shares) / self._accuracy.allowed(np.array(record.ends))

    def _need(self) -> float:
        return float((self._excesses() ** 0.25).sum())


def _unsolved(time: float) -> ConvergenceError:
    return ConvergenceError(
        f"the solution in time did not converge after t = {time:g}: the state may blow up, or "
        "leave the range in which the coefficients are finite and positive"
    )
