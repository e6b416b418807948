"""States and readings of an equation whose matrices depend on time, by Radau IIA steps."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.matrix import Array, global_norms
from bayes_fem.model.spaces import Stream
from bayes_fem.transient import radau
from bayes_fem.transient.events import resolution, with_others
from bayes_fem.transient.semidiscrete import SemiDiscrete
from bayes_fem.transient.survey import USUAL_CARE, Care, Survey

_LEAST_STEPS, _MOST_STEPS = 16, 100_000
# The first step is this share of the first time that is needed. Its error decays before then.
_FIRST_STEP = 1e-3
# The tolerance of the known inputs and of white noise, which is far rougher than any u.
_LENIENCE = np.array([1.0, 10.0])
# The decay of an error counts if the next reading is so many steps away, and for half that time.
_FAR_AHEAD = 4


class _Step:
    """The linear map from the state and u at the start of a step to the state at its end."""

    def __init__(self, route: "SteppingRoute", start: float, length: float, survey: Survey) -> None:
        self._route, self._equation, self.length = route, route.equation, length
        self._times = radau.stage_times(start, length)
        # The stages integrate a polynomial of this degree times a quadratic one exactly.
        self.slab = survey.slab(start, start + length, 2)
        self.matrices, self._known = [], []
        for time in self._times:
            self.matrices.append(self._equation.matrices(time, self.slab))
            self._known.append(self._equation.known(time, self.slab))
        history = self._equation.history
        self._hats = np.ones((3, 1)) if history is None else history.hats(self._times)
        # Steps with the same matrices share their factors.
        self._key = round(math.log(length), 9), start if self._equation.operator_varies else 0.0

    def forward(self, states: Array, fields: Array, known: Array) -> Array:
        """`fields` is u by knot, and `known` says how much each column has of the known inputs."""
        sources, walls = np.array(self._known).swapaxes(0, 1)
        rhs = np.where(self._route.is_free, sources, walls)[:, None] * known[:, None]
        return self._linear.forward(self._factors(), states, fields, rhs)[-1]

    def backward(self, duals: Array, totals: Array) -> Array:
        """The transpose: it adds to the `totals` by knot, and returns the duals at the start."""
        return self._linear.backward(self._factors(), np.array([0 * duals] * 2 + [duals]), totals)

    def release(self) -> None:
        """Drop its factors, unless other steps may share them."""
        if self._equation.operator_varies:
            self._route.factors.pop(self._key, None)

    @property
    def _linear(self) -> radau.LinearStep:
        return radau.LinearStep(self.length, self.matrices, self._hats, self._route.is_free)

    def _factors(self) -> radau.StageFactors:
        route = self._route
        if (found := route.factors.get(self._key)) is None:
            found = radau.StageFactors(self._linear, self._equation.space.dimension)
            if len(route.factors) >= route.most_kept:
                route.factors.popitem()
            route.factors[self._key] = found
        return found


class SteppingRoute:
    """Solves by steps in time. All methods are collective.

    The steps are chosen once for a set of times, so each map is linear and has an exact transpose.
    """

    def __init__(self, equation: SemiDiscrete, care: Care = USUAL_CARE) -> None:
        self.equation, self._care, space = equation, care, equation.space
        self.is_free = equation.free.extend(np.ones(len(equation.free.free))) > 0
        self.factors: dict[tuple[float, float], radau.StageFactors] = {}
        self._dampings: dict[float, Factorisation] = {}
        self.most_kept = radau.most_kept(space)
        self._last: tuple[bytes, float, Array] | None = None
        self._coarser: tuple[SteppingRoute, float] | None = None
        self._kept: dict[tuple[float, float], _Step] = {}

    def states(self, u: Array, times: Array, rtol: float) -> Iterator[Array]:
        """The states that a block of u alone causes, at rising, positive times."""
        return self._march(self.equation.by_knot(u), np.zeros(len(u)), times, rtol)

    def known_states(self, times: Array, rtol: float) -> Iterator[Array]:
        """The states for u = 0, at rising, positive times."""
        nothing = self.equation.by_knot(np.zeros((1, len(self.equation.domain.root_volumes))))
        return (block[0] for block in self._march(nothing, np.ones(1), times, rtol))

    def adjoint(self, duals: Array, time: float, rtol: float) -> Array:
        """The transpose of `states` at one positive time, for a block of dual vectors."""
        return self.adjoint_of_series({time: lambda: duals}, len(duals), rtol)

    def adjoint_of_series(
        self, duals: Mapping[float, Callable[[], Array]], count: int, rtol: float
    ) -> Array:
        """The transpose of `states`, for a function that gives `count` duals at each time."""
        equation, edges = self.equation, self._edges(np.array(list(duals)), rtol)
        totals = np.zeros((count, len(equation.domain.root_volumes)))
        by_knot, current = equation.by_knot(totals), np.zeros((count, len(self.is_free)))
        for start, end in zip(edges[-2::-1], edges[:0:-1], strict=True):
            if end in duals:
                current = current + duals[end]()
            current = self._step(start, end, edges[-1]).backward(current, by_knot)
        if equation.impulse.matrix is not None:
            by_knot[:, 0] += equation.initial_adjoint(current)
        return totals

    def adopt_steps(self, other: "SteppingRoute") -> None:
        """Take the last steps of the same equation on another mesh, in place of choosing them."""
        self._last = other._last

    def halve_steps(self, other: "SteppingRoute", rtol: float) -> None:
        """From now on, cut in two the steps that another route takes with a tolerance."""
        self._coarser = other, rtol

    def _march(self, fields: Array, known: Array, times: Array, rtol: float) -> Iterator[Array]:
        edges, states = self._edges(times, rtol), self.equation.initial_states(fields[:, 0], known)
        for start, end, is_needed in zip(
            edges[:-1], edges[1:], np.isin(edges[1:], times), strict=True
        ):
            states = self._step(start, end, edges[-1]).forward(states, fields, known)
            if is_needed:
                yield states

    def _step(self, start: float, end: float, last: float) -> _Step:
        if (step := self._kept.get((start, end))) is None:
            step = _Step(self, start, end - start, self.equation.survey(last, self._care.scrutiny))
            if len(self._kept) < self.most_kept:
                self._kept[start, end] = step
        return step

    def _edges(self, times: Array, rtol: float) -> Array:
        """The ends of the steps for these times. The last ones are kept."""
        if self._coarser is not None:
            edges = self._coarser[0]._edges(times, self._coarser[1])
            # A closer survey may find pulses that those steps have missed.
            edges = self.equation.with_breaks(edges, self._care.scrutiny)
            return np.union1d(edges, (edges[1:] + edges[:-1]) / 2)
        if self._last is None or self._last[0] != times.tobytes() or self._last[1] > rtol:
            self._kept.clear()
            self.factors.clear()
            self._last = times.tobytes(), rtol, np.array(list(self._chosen_edges(times, rtol)))
        return self._last[2]

    def _chosen_edges(self, times: Array, rtol: float) -> Iterator[float]:
        """Steps that agree with their two halves, for the known inputs and for a rough u."""
        equation, end, known = self.equation, float(times[-1]), np.array([1.0, 0.0])
        knots = np.zeros(0) if equation.history is None else equation.history.knots
        survey, stops = equation.survey(end, self._care.scrutiny), np.append(0, times)
        stops = equation.with_breaks(with_others(stops, knots), self._care.scrutiny)
        states, roots = equation.initial_states(self._probe[:, 0], known), np.sqrt(equation.volumes)
        time, length, largest, count = 0.0, _FIRST_STEP * float(times[0]), np.zeros(2), 0
        yield time
        for previous, stop in pairwise(stops):
            while time < stop:
                # Lengths that are powers of two let steps share their factors.
                step = 2.0 ** math.floor(math.log2(min(length, end / _LEAST_STEPS)))
                reached = stop if stop - time < 1.01 * step else time + step
                step, middle = reached - time, (time + reached) / 2
                if not equation.operator_varies:
                    self.factors = dict(list(self.factors.items())[-8:])
                trial = _Step(self, time, step, survey)
                whole = trial.forward(states, self._probe, known)
                halves = states
                for start in (time, middle):
                    half = _Step(self, start, step / 2, survey)
                    halves = half.forward(halves, self._probe, known)
                    half.release()
                ahead = times[np.searchsorted(times, time, "right")] - time
                lasting = self._lasting(np.array([halves, whole - halves]), trial, ahead / step)
                sizes, errors = global_norms(equation.space.comm, lasting * roots)
                shares = np.maximum(rtol * _LENIENCE, self._care.crowded_rtol * bool(trial.slab))
                allowed = shares * np.maximum(sizes, largest / 100) + 1e-300
                excess = float((errors / allowed).max())
                if (count := count + 1) > _MOST_STEPS or not math.isfinite(excess):
                    raise ConvergenceError(
                        f"the solution in time did not converge after t = {time:g}"
                    )
                # A jump that the survey has not found is crossed by a step this short.
                shortest = max(1e-3 * rtol * (stop - previous), 8 * resolution(stop))
                if excess <= 1 or time == 0 or step < shortest:
                    if len(self._kept) < self.most_kept:
                        self._kept[time, reached] = trial
                    time, states, largest = reached, halves, np.maximum(largest, sizes)
                    grown = step * min(1.2 * (excess + 1e-9) ** -0.2, 4.0)
                    length = max(grown, step, length if reached == stop else 0)
                    yield time
                else:
                    length = step / 2
                    trial.release()

    def _lasting(self, states: Array, step: _Step, steps_ahead: float) -> Array:
        """A bound on what diffusion and decay leave of some states, so many steps later.

        Every jump of an input excites short waves, which would take short steps to follow.
        """
        equation, parts = self.equation, step.matrices[-1]
        if steps_ahead < _FAR_AHEAD or equation.space.V.value_shape:
            return states
        rate, free = (
            2.0 ** math.ceil(math.log2(_FAR_AHEAD / (steps_ahead * step.length))),
            equation.free,
        )
        if equation.operator_varies or rate not in self._dampings:
            terms = [
                (rate, parts.capacity),
                (0.5, parts.operator),
                (0.5, parts.operator.transposed()),
            ]
            inner = [(weight * np.eye(1), free.restrict_matrix(each)) for weight, each in terms]
            self._dampings = dict(list(self._dampings.items())[-2:])
            self._dampings[rate] = Factorisation(inner, equation.space.dimension, Symmetry.NONE)
        for _ in range(2):
            duals = free.restrict(rate * (parts.capacity @ states))
            states = np.where(
                self.is_free, free.extend(self._dampings[rate].solve_one_field(duals)), states
            )
        return states

    @cached_property
    def _probe(self) -> Array:
        """u by knot for two columns: zero, and white noise that varies slowly in time."""
        equation = self.equation
        knots = 1 if equation.history is None else len(equation.history.knots)
        noise = equation.fields.white_noise(0, Stream.PROBE, [0])[0]
        rough = np.outer(1 + np.cos(np.arange(knots) / 3) / 2, noise)
        return np.array([0 * rough, rough])
