"""A nonlinear equation in time, linearised at one u: its states, and its readings."""

import copy
import weakref
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayes_fem.linalg.matrix import Array, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.factored import FactoredObservation, Series
from bayes_fem.model.types import GivenField
from bayes_fem.transient.autonomous_route import AutonomousRoute
from bayes_fem.transient.nonlinear_equation import EquationAt, NonlinearEquation
from bayes_fem.transient.readings import MOST_SITES, EvolvedReadings, Propagator
from bayes_fem.transient.sensors import TimeObservation
from bayes_fem.transient.survey import USUAL_CARE
from bayes_fem.transient.trajectory import Accuracy, Schedule, Trajectory

# The tolerance of the steps is this share of the noise, within these limits.
_SHARE_OF_NOISE, _TIGHTEST, _LOOSEST = 1e-2, 1e-10, 1e-4
# A solution without steps, and its derivative, get these shares of it. Their errors are not smooth
# in u, so they must be too small for the search for the mode to notice.
_EXACT_STATE, _EXACT_DERIVATIVE = 1e-5, 1e-1
_SCHEDULES_KEPT, _TRAJECTORIES_KEPT = 8, 2
# For at most so many values of u, and of the whole derivative, that is found column by column. For
# the third number that takes hardly longer than one adjoint solution.
_MOST_COLUMNS, _MOST_ENTRIES, _FEW_COLUMNS = 300, 2e7, 8
# Steps cost about as much as so many sites do without them.
_SITES_FOR_STEPS = 100


class Tangents:
    """What the tangents of one equation share: the steps that served. All is collective.

    Args:
        tolerance: That of the steps; None if it is to follow the noise.
    """

    def __init__(self, equation: NonlinearEquation, tolerance: float | None) -> None:
        self.equation, self.tolerance = equation, tolerance
        self._schedules: dict[Accuracy, Schedule] = {}
        self._last: weakref.ref[Trajectory] | None = None

    def rtol(self, options: SolverOptions) -> float:
        """The tolerance of the steps. It follows the noise if that is known."""
        rtol = options.acceptable
        if options.noise is not None:
            rtol = min(100 * rtol, _SHARE_OF_NOISE * options.noise)
        return self.tolerance or float(np.clip(rtol, _TIGHTEST, _LOOSEST))

    def trajectory(
        self, given: EquationAt, accuracy: Accuracy, options: SolverOptions
    ) -> Trajectory:
        """The solution by steps, which are those of the last u if they suit this one."""
        found = Trajectory(given, accuracy, options, self._schedules.get(accuracy))
        self._schedules.pop(accuracy, None)
        self._schedules = dict(
            [*self._schedules.items(), (accuracy, found.schedule)][-_SCHEDULES_KEPT:]
        )
        return found

    def in_use(self, trajectory: Trajectory) -> Trajectory:
        """Let this one keep its factors, and no other."""
        if self._last is not None and (last := self._last()) not in (None, trajectory):
            last.drop_factors()  # type: ignore[union-attr]
        self._last = weakref.ref(trajectory)
        return trajectory


class Tangent(Propagator):
    """The `Propagator` whose known part makes it exact at one u. All methods are collective.

    Attributes:
        u: A vector of the whole domain.
    """

    def __init__(self, source: Tangents, u: Array, options: SolverOptions) -> None:
        self._source, self.u, self._rtol, self._options = source, u, source.rtol(options), options
        self.equation: Any = source.equation
        self.care = USUAL_CARE
        self._given, self._is_finer = EquationAt(source.equation, u), False
        self._trajectories: dict[Accuracy, Trajectory] = {}
        self._found: list[tuple[TimeObservation, Array, dict[str, Any]]] = []

    def rtol(self, wanted: float) -> float:
        return self._source.tolerance or max(wanted, self._rtol)

    def finer(self, rtol: float) -> "Tangent":
        other = copy.copy(self)
        other._trajectories = dict(self._trajectories)
        other._is_finer, other._found, other.care = True, [], self.care.closer()
        other.__dict__.pop("exact", None)
        return other

    def on(self, equation: Any) -> "Tangent":
        u = self.equation.hats(equation.history.knots) @ self.equation.by_knot(self.u[None])[0]
        return Tangent(Tangents(equation, self._rtol), u.ravel(), self._options)

    @cached_property
    def exact(self) -> AutonomousRoute | None:
        """The route without steps, if the equation has one."""
        return AutonomousRoute(self._given, self.care) if self.equation.is_autonomous else None

    @property
    def exact_rtols(self) -> tuple[float, float]:
        """Those of the state and of its derivative on that route."""
        rtol = self._rtol / (50 if self._is_finer else 1)
        return max(rtol * _EXACT_STATE, 1e-12), max(rtol * _EXACT_DERIVATIVE, 1e-10)

    def states(self, u: Array, times: Array, rtol: float, known: bool = False) -> Iterator[Array]:
        changes = u - self.u if known else u
        parts = [self.own_states(times, self.exact is not None)] if known else []
        if self.equation.space.comm.allreduce(int(changes.any())):
            parts.append(self.changes(changes, times, rtol))
        for _ in times:
            yield sum(map(next, parts), np.zeros((len(u), len(self.equation.volumes))))

    def own_states(self, times: Array, without_steps: bool) -> Iterator[Array]:
        """The states of its own u, at distinct, rising times."""
        if len(later := times[times > 0]) < len(times):
            yield self._given.initial_state
        if len(later) and without_steps and self.exact is not None:
            yield from self.exact.known_states(later, self.exact_rtols[0])
        elif len(later):
            yield from self._trajectory(later, self._rtol).states(later)

    def changes(self, u: Array, times: Array, rtol: float) -> Iterator[Array]:
        """What a block of changes of u adds to those states, by steps."""
        fields, later = self.equation.by_knot(u), times[times > 0]
        first = self._given.initial_derivative.apply(fields[:, 0])
        if len(later) < len(times):
            yield first
        if len(later):
            yield from self._trajectory(later, rtol).tangent(first, fields, later)

    def adjoint(self, duals: Array, time: float, rtol: float) -> Array:
        return self.adjoint_of_series(lambda _: duals, len(duals), np.array([time]), rtol)

    def adjoint_of_series(self, duals: Any, count: int, times: Array, rtol: float) -> Array:
        """The transpose of `changes`, for a function that gives `count` duals for each index."""
        totals, skipped = np.zeros((count, len(self.u))), int(times[0] == 0)
        by_knot = self.equation.by_knot(totals)
        first = duals(0) if skipped else np.zeros((count, len(self.equation.volumes)))
        if len(later := times[skipped:]):
            trajectory = self._trajectory(later, rtol)
            first = first + trajectory.adjoint(lambda i: duals(i + skipped), later, by_knot)
        by_knot[:, 0] += self._given.initial_derivative.apply_adjoint(first)
        return totals

    def readings(self, observation: TimeObservation, options: SolverOptions) -> "TangentReadings":
        """The observation of u, for which the equation is solved now. The last ones are kept."""
        comm, found = self.equation.space.comm, TangentReadings(self, observation, options)
        for known, values, kept in self._found:
            if not comm.allreduce(int(not observation.is_same_as(known))):
                found.values, found._found = values, kept
                return found
        self._found = [(observation, found.values, found._found), *self._found[:1]]
        return found

    def _trajectory(self, times: Array, rtol: float) -> Trajectory:
        accuracy, kept = Accuracy(float(times[0]), float(times[-1]), rtol), self._trajectories
        found = kept.pop(accuracy, None) or self._source.trajectory(
            self._given, accuracy, self._options
        )
        self._trajectories = dict([*kept.items(), (accuracy, found)][-_TRAJECTORIES_KEPT:])
        return self._source.in_use(found.halved if self._is_finer else found)


class TangentReadings(EvolvedReadings):
    """The readings of a `Tangent`. They are `Factorable` without steps, or for few values of u."""

    _propagator: Tangent

    @cached_property
    def values(self) -> Array:
        """This rank's readings of the tangent's own u."""
        states = self._propagator.own_states(self._times, self._is_by_sites)
        return self.read((each[None] for each in states), 1)[0]

    @property
    def has_factors(self) -> bool:
        size = self._propagator.equation.domain.size
        return self._is_by_sites or (
            size <= min(len(self), _MOST_COLUMNS) and size * len(self) <= _MOST_ENTRIES
        )

    def factored(self, rtol: float) -> FactoredObservation:
        tangent = self._propagator
        if "factors" not in self._found and self._is_by_sites and tangent.exact is not None:
            self._found["factors"] = tangent.exact.derivative(
                self.original, tangent.exact_rtols[1], self.options
            )
        elif "factors" not in self._found:
            self._found["factors"] = self._by_columns()
        return self._found["factors"].within(self.space)

    def roughly(self, vectors: Array) -> Array:
        return self.factored(self._rtol).apply(vectors)

    def apply(self, vectors: Array) -> Array:
        found = self.marched(self.space.embedding.extend(as_rows(vectors)), self._rtol)
        return found.reshape(*vectors.shape[:-1], len(self.owned))

    def apply_adjoint(self, readings: Array) -> Array:
        if self._uses_factors:
            return self.factored(self._rtol).apply_adjoint(readings)
        rows, tangent = as_rows(self.gathered(readings)), self._propagator
        totals = [
            tangent.adjoint_of_series(
                partial(self._duals, rows[some]), len(some), self._times, self._rtol
            )
            for some in batches(tangent.equation.space, 0, len(rows), "solves")
        ]
        found = self.space.embedding.restrict(np.vstack([np.zeros((0, len(tangent.u))), *totals]))
        return found.reshape(*readings.shape[:-1], found.shape[1])

    def apply_to_field(self, field: GivenField) -> Array:
        return self.marched(self.space.whole.vector(field, "u")[None], self._rtol, known=True)[0]

    def at_zero(self) -> Array:
        return self.marched(0 * self._propagator.u[None], self._rtol, known=True)[0]

    def marched(self, u: Array, rtol: float, known: bool = False) -> Array:
        changes = u - self._propagator.u if known else u
        found = np.zeros((len(u), len(self.owned))) + (self.values if known else 0)
        if not self.space.comm.allreduce(int(changes.any())):
            return found
        if self._uses_factors:
            self.factored(rtol)
            return found + self._found["factors"].apply(changes)
        return found + self._stepped(changes, rtol)

    @cached_property
    def _is_by_sites(self) -> bool:
        """Whether there is a route without steps, and it is the quicker."""
        equation, sites = self._propagator.equation, self.original.sites
        if not equation.is_autonomous or any(part.volumes is not None for part in sites.parts):
            return False
        # An input that travels over the mesh leaves no small reduced basis.
        if self._times[-1] > 0 and equation.survey(float(self._times[-1])).is_crowded:
            return False
        return len(sites) <= min(_SITES_FOR_STEPS + 10 * equation.domain.size, MOST_SITES)

    @property
    def _uses_factors(self) -> bool:
        is_cheap = self._is_by_sites or self._propagator.equation.domain.size <= _FEW_COLUMNS
        return "factors" in self._found or (is_cheap and self.has_factors)

    def _stepped(self, changes: Array, rtol: float) -> Array:
        tangent, found = self._propagator, np.zeros((len(changes), len(self.owned)))
        for some in batches(tangent.equation.space, 0, len(changes), "solves"):
            found[some] = self.read(tangent.changes(changes[some], self._times, rtol), len(some))
        return found

    def _by_columns(self) -> FactoredObservation:
        domain, fields = self._propagator.equation.domain, self._propagator.equation.fields
        count, knots = len(fields.root_volumes), domain.size // fields.size
        basis = unit_vectors(range(fields.size), fields.comm.scan(count) - count + np.arange(count))
        units = np.kron(np.eye(knots), basis).astype(np.float64)
        columns = self.gathered(self._stepped(units, self._rtol))
        weights = columns.T.reshape(len(self), knots, fields.size)
        series = Series(np.arange(len(self)), weights, slice(0, fields.size))
        return FactoredObservation(domain, basis, [series], self.owned)
