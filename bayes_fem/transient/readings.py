"""The readings of an evolving state, as an observation of u, and the state at one time."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from bayes_fem.errors import ModelWarning
from bayes_fem.linalg.matrix import Array, as_rows, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.factored import FactoredObservation
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField
from bayes_fem.transient.exact_route import ExactRoute
from bayes_fem.transient.semidiscrete import SemiDiscrete
from bayes_fem.transient.sensors import TimeObservation
from bayes_fem.transient.stepping_route import SteppingRoute
from bayes_fem.transient.survey import USUAL_CARE, Care

# Factors are checked against a solution with this tolerance, or one so many times below theirs.
_PROBE_RTOL, _MARGIN, _FINEST = 5e-5, 8, 1e-11
# An error that cannot be lowered gets a warning if it is this many times the one that is aimed at.
_TOLERATED = 4
MOST_SITES = 3000


class Propagator:
    """From u to the states of an equation at any times. All methods are collective.

    Args:
        tolerance: A relative error to use in place of those that are asked for.
        care: By default the usual one, or that of the `tolerance`.
    """

    def __init__(
        self, equation: SemiDiscrete, tolerance: float | None, care: Care | None = None
    ) -> None:
        self.equation, self._tolerance = equation, tolerance
        self.care = care or (
            Care(tolerance, min(tolerance, USUAL_CARE.crowded_rtol)) if tolerance else USUAL_CARE
        )
        self.route = (SteppingRoute if equation.varies else ExactRoute)(equation, self.care)
        self._last: EvolvedReadings | None = None

    def finer(self, rtol: float) -> "Propagator":
        """One with far smaller errors in time: the tolerance `rtol`, or steps half as long."""
        finer = Propagator(self.equation, rtol, self.care.closer())
        if isinstance(self.route, SteppingRoute) and isinstance(finer.route, SteppingRoute):
            finer.route.halve_steps(self.route, self.rtol(0.0))
        return finer

    def on(self, equation: SemiDiscrete) -> "Propagator":
        """That of a copy of its equation in which u has further knots."""
        return Propagator(equation, None)

    def adopt_steps(self, other: "Propagator") -> None:
        """Take any steps of the same equation on a coarser mesh, so that errors in time cancel."""
        if isinstance(self.route, SteppingRoute) and isinstance(other.route, SteppingRoute):
            self.route.adopt_steps(other.route)

    def rtol(self, wanted: float) -> float:
        """The relative error to solve for. Steps are too slow for more than six digits."""
        return self._tolerance or max(wanted, 1e-6 if self.equation.varies else _FINEST)

    def states(self, u: Array, times: Array, rtol: float, known: bool = False) -> Iterator[Array]:
        """The states of a block of u at distinct, rising times; with `known` inputs, or without."""
        equation, later = self.equation, times[times > 0]
        if len(later) < len(times):
            yield equation.initial_states(equation.by_knot(u)[:, 0], np.full(len(u), float(known)))
        if not len(later):
            return
        parts = []
        if equation.space.comm.allreduce(int(u.any())):
            parts.append(self.route.states(u, later, rtol))
        if known and equation.has_known:
            accuracy = rtol if equation.varies else min(rtol, self.care.rtol)
            parts.append(self.route.known_states(later, accuracy))
        for _ in later:
            yield sum(map(next, parts), np.zeros((len(u), len(equation.volumes))))

    def adjoint(self, duals: Array, time: float, rtol: float) -> Array:
        """The transpose of `states` at one time, for a block of dual vectors."""
        if time > 0 and len(duals):
            return self.route.adjoint(duals, time, rtol)
        totals = np.zeros((len(duals), len(self.equation.domain.root_volumes)))
        if self.equation.impulse.matrix is not None:
            self.equation.by_knot(totals)[:, 0] = self.equation.initial_adjoint(duals)
        return totals

    def readings(self, observation: TimeObservation, options: SolverOptions) -> "EvolvedReadings":
        """The observation of u. The last one is kept, since a fit asks for it again and again."""
        last, comm = self._last, self.equation.space.comm
        is_same = last is not None and last.options.acceptable <= options.acceptable
        if last is None or comm.allreduce(
            int(not (is_same and observation.is_same_as(last.original)))
        ):
            self._last = last = EvolvedReadings(self, observation, options)
        return last


class EvolvedReadings(Observation):
    """The readings of the state that u causes. It is `Factorable` if the matrices are constant."""

    is_verified = True

    def __init__(
        self, propagator: Propagator, original: TimeObservation, options: SolverOptions
    ) -> None:
        self.original, self.options, self._propagator = original, options, propagator
        self.space, self.owned = propagator.equation.domain, original.owned
        self._times, self._time_of = np.unique(original.times, return_inverse=True)
        # Solvers that know nothing of the noise get this accuracy.
        self._rtol = propagator.rtol(options.acceptable / 100)
        # The copies for subspaces share what has been computed.
        self._found: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.original)

    def factored(self, rtol: float) -> FactoredObservation:
        route = self._propagator.route
        assert isinstance(route, ExactRoute)
        rtol = self._propagator.rtol(rtol)
        if self._found.get("rtol", np.inf) > rtol:
            self._found.pop("factors", None)
            self._found |= {
                "factors": route.factored(self.original, rtol, self.options),
                "rtol": rtol,
                "is_checked": False,
            }
        return self._found["factors"].within(self.space)

    def check(self, rtol: float, draws: Callable[[], Array], weights: Array) -> None:
        """As for `Checkable`. A reading that is a faint part of the state needs more digits."""
        self.factored(rtol)
        while not self._found.get("is_checked", True):
            rtol, self._found["is_checked"] = self._found["rtol"], True
            vectors, exact = self._found.pop("probes", (None, None))
            if exact is None or rtol < _MARGIN * _PROBE_RTOL:
                vectors = draws()
                exact = self._forward(vectors, min(rtol / _MARGIN, _PROBE_RTOL))
            errors = weights * (self.factored(rtol).apply(vectors) - exact)
            excess = global_norm(self.space.comm, errors) / math.sqrt(len(errors))
            if excess > 1 and self._propagator.rtol(rtol / (4 * excess)) < rtol:
                self.factored(rtol / (4 * excess))
            elif excess > _TOLERATED:
                warnings.warn(
                    "solving the equation in time errs by a fair share of the noise, so the "
                    "intervals may be too narrow: see time_error, and lower any tolerance in time",
                    ModelWarning,
                    stacklevel=1,
                )

    def roughly(self, vectors: Array) -> Array:
        if "factors" in self._found:
            return self._found["factors"].within(self.space).apply(vectors)
        # These readings will also check the factors.
        self._found["probes"] = vectors, self._forward(vectors, _PROBE_RTOL)
        return self._found["probes"][1]

    def _forward(self, vectors: Array, rtol: float) -> Array:
        return self.marched(self.space.embedding.extend(vectors), max(rtol, _FINEST))

    def apply(self, vectors: Array) -> Array:
        if self.has_factors:
            return self.factored(self._rtol).apply(vectors)
        found = self.marched(self.space.embedding.extend(as_rows(vectors)), self._rtol)
        return found.reshape(*vectors.shape[:-1], len(self.owned))

    def apply_adjoint(self, readings: Array) -> Array:
        if self.has_factors:
            return self.factored(self._rtol).apply_adjoint(readings)
        route, rows = self._propagator.route, as_rows(self.gathered(readings))
        duals = {t: partial(self._duals, rows, index) for index, t in enumerate(self._times)}
        totals = np.zeros((len(rows), len(route.equation.domain.root_volumes)))
        if isinstance(route, SteppingRoute) and self._times[-1] > 0:
            later = {time: duals.pop(time) for time in self._times if time > 0}
            totals += route.adjoint_of_series(later, len(rows), self._rtol)
        for time, at_time in duals.items():
            totals += self._propagator.adjoint(at_time(), time, self._rtol)
        return self.space.embedding.restrict(totals).reshape(
            *readings.shape[:-1], len(self.space.root_volumes)
        )

    def apply_to_field(self, field: GivenField) -> Array:
        u = self.space.whole.vector(field, "u")
        if self.space.comm.allreduce(int(not np.array_equal(u, self._found.get("u", [np.nan])))):
            self._found |= {"u": u, "readings": self.marched(u[None], self._rtol)[0]}
        return self._found["readings"] + self.at_zero()

    def at_zero(self) -> Array:
        if "zero" not in self._found:
            nothing = np.zeros((1, len(self.space.whole.root_volumes)))
            self._found["zero"] = self.marched(nothing, self._rtol, known=True)[0]
        return self._found["zero"]

    def marched(self, u: Array, rtol: float, known: bool = False) -> Array:
        """This rank's readings for a block of u on the whole space, by solving forward in time."""
        return self.read(self._propagator.states(u, self._times, rtol, known), len(u))

    def read(self, blocks: Iterator[Array], count: int) -> Array:
        """This rank's readings of a block of `count` states at each of their distinct times."""
        sites, readings = self.original.sites, np.zeros((count, len(self.owned)))
        # A reading belongs to the rank that owns its site.
        order = np.argsort(sites.owned)
        columns = order[np.searchsorted(sites.owned[order], self.original.site_of[self.owned])]
        for index, states in enumerate(blocks):
            now = self._time_of[self.owned] == index
            readings[:, now] = sites.apply(states)[:, columns[now]]
        return readings

    def on(self, space: Discretisation) -> "EvolvedReadings":
        self.require_space(space)
        moved = copy.copy(self)
        moved.space = space
        return moved

    @property
    def has_factors(self) -> bool:
        # Steps serve one time of reading only, and a field has too many sites to solve for each.
        sites = self.original.sites
        are_fields = any(part.volumes is not None for part in sites.parts)
        return len(sites) <= MOST_SITES and not (are_fields or self._propagator.equation.varies)

    def _duals(self, readings: Array, index: int) -> Array:
        """The dual vectors of the state at one of the times."""
        sites, now = self.original.sites, np.flatnonzero(self._time_of == index)
        entries = np.ones(len(now)), (np.arange(len(now)), self.original.site_of[now])
        amounts = readings[:, now] @ sparse.csr_array(entries, (len(now), len(sites)))
        return sites.apply_adjoint(amounts[:, sites.owned])
