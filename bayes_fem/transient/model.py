"""An equation in time as a forward model, and its state at one time as a view."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError, positive
from bayes_fem.fem.boundary_conditions import Dirichlet, Walls
from bayes_fem.fem.coefficients import Scalar, Tensor
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.matrix import Array, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel, StatelessModel
from bayes_fem.model.live import Live
from bayes_fem.model.observation import Observation
from bayes_fem.model.types import Field
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.prescribed import Condition, Prescribed, carried_condition, require_conditions
from bayes_fem.pde.unknowns import GivenUnknowns, Unknowns, elements_on
from bayes_fem.transient.built_in import heat_equation
from bayes_fem.transient.clock import Clock, mapped, replaced, terminals
from bayes_fem.transient.history import at_time, checked_times, parameters_of
from bayes_fem.transient.nonlinear_equation import NonlinearEquation, is_linear_form
from bayes_fem.transient.readings import Propagator
from bayes_fem.transient.semidiscrete import SemiDiscrete, WeakForm
from bayes_fem.transient.sensors import TimeObservation
from bayes_fem.transient.tangent import Tangent, Tangents

type Builder = Callable[[FiniteElements, Unknowns, Clock, dict[str, Any]], WeakForm]


class Transient(StatelessModel):
    """capacity ∂z/∂t − ∇·(diffusivity ∇z) + velocity·∇z + q z = source, from t = 0. Collective.

    The unknown may stand in any term, in the value or coefficient of any wall and in the initial
    state, and the `state` in any term but a Dirichlet value. Any input may depend on time: as a
    Python function of (t) or of (x, t), whose parameter must be called t, or as a UFL expression in
    the Constant `time`. Data are `TimeSensors`, and results for the state take `of=model.at(time)`.

    Args:
        space: The `Space` of the state.
        unknown: As for `PDE`: a Function on the V of the prior's space, or several. Without it,
            the unknown is a source on `space`, which is added to the known one.
        state: A Function on `space.V` that stands for z, for terms that depend on it.
        times: For an unknown that varies in time, the knots of its prior: `prior.times`.
        capacity: A positive field, or one for each cell tag.
        diffusivity, velocity, q, walls, source: As for `Space.advection_diffusion`.
        initial: The state at t = 0.
        breaks: Times at which a known input jumps or bends. They are found without this, except
            for a very short pulse in a Python function that is not written with NumPy.
        tolerance: The relative error of the solution in time. By default it follows the noise.

    Attributes:
        space: As given.
        is_linear: Whether the equation is linear in the state and the unknown together.
    """

    is_verified = True
    advice = "give of=model.at(time), or use TimeSensors"

    def __init__(
        self,
        space: FiniteElements,
        *,
        unknown: GivenUnknowns | None = None,
        state: fem.Function | None = None,
        times: ArrayLike | None = None,
        capacity: Scalar = 1.0,
        diffusivity: Tensor = 1.0,
        velocity: Tensor | None = None,
        q: Scalar = 0.0,
        walls: Walls | None = None,
        source: Scalar | None = None,
        initial: Any = 0.0,
        time: fem.Constant | None = None,
        breaks: ArrayLike = (),
        tolerance: float | None = None,
    ) -> None:
        if not isinstance(space, FiniteElements):
            raise InputError(f"a Transient needs a Space, not {type(space).__name__}")
        if state is not None and getattr(state, "function_space", None) != space.V:
            raise InputError("the state must be a DOLFINx Function on space.V")
        terms: dict[str, Any] = {"diffusivity": diffusivity, "velocity": velocity, "q": q}
        terms |= {"walls": Dirichlet() if walls is None else walls, "source": source}
        terms |= {"capacity": capacity, "initial": initial, "added": None, "state": state}
        if unknown is None:
            terms["added"] = unknown = fem.Function(space.V)
        self._set_up(space, heat_equation, terms, unknown, time, times, breaks, tolerance)

    @classmethod
    def from_form(
        cls,
        F: ufl.Form,
        *,
        state: fem.Function,
        rate: fem.Function,
        unknown: GivenUnknowns,
        bcs: Sequence[Condition] = (),
        initial: Any = 0.0,
        time: fem.Constant | None = None,
        times: ArrayLike | None = None,
        breaks: ArrayLike = (),
        tolerance: float | None = None,
    ) -> "Transient":
        """Any residual in the state, its rate and the unknown, linear or not. Collective.

        The state may be vector-valued or mixed, and some of its parts, such as a pressure, may have
        no rate.

        Args:
            F, state, unknown, bcs: As for `PDE`. A `Prescribed` value may depend on time.
            rate: A Function on the state's space, which stands for ∂z/∂t.
            initial, time, times, breaks, tolerance: As for the class.
        """
        are_functions = isinstance(state, fem.Function) and isinstance(rate, fem.Function)
        if not are_functions or rate is state or rate.function_space != state.function_space:
            raise InputError("the state and the rate must be two Functions on one space")
        V, made = state.function_space, cls.__new__(cls)
        terms = {"F": F, "state": state, "rate": rate, "initial": initial}
        terms["bcs"] = require_conditions(bcs, state)
        made._set_up(elements_on(V), _own_equation, terms, unknown, time, times, breaks, tolerance)
        return made

    def _set_up(
        self,
        space: FiniteElements,
        build: Builder,
        terms: dict[str, Any],
        unknown: GivenUnknowns,
        time: fem.Constant | None,
        times: ArrayLike | None,
        breaks: ArrayLike,
        tolerance: float | None,
    ) -> None:
        if time is not None and (not isinstance(time, fem.Constant) or time.ufl_shape):
            raise InputError("`time` must be a scalar DOLFINx Constant, which stands for t")
        if tolerance is not None and not 1e-12 <= positive(tolerance, "the tolerance") < 1:
            raise InputError(f"the tolerance must be at least 1e-12 and below 1, not {tolerance}")
        knots = None if times is None else checked_times(times, "the times of the unknown")
        if knots is not None and (len(knots) < 2 or knots[0] != 0 or (np.diff(knots) <= 0).any()):
            raise InputError("the times of the unknown must rise from t = 0: give prior.times")
        self.space, unknowns = space, Unknowns(unknown, space.V)
        settings = build, knots, checked_times(breaks, "the breaks"), tolerance
        symbols = [each.function for each in unknowns.parts]
        if any(each is terms["state"] for each in symbols):
            raise InputError("the state and the unknown must be different Functions")
        if depends_on(terms["initial"], [terms["state"], terms.get("rate")]):
            raise InputError("the initial state cannot depend on the state or its rate")
        others = {id(each) for each in (*symbols, time, terms.get("state"), terms.get("rate"))}
        inputs = [each for each in terminals(terms) if id(each) not in others]

        def freeze() -> Evolving:
            copies = {each: _copy(each, space) for each in inputs}
            own = fem.Constant(space.mesh, 0.0)
            copies |= {} if time is None else {time: own}
            return Evolving(space.whole, replaced(terms, copies), unknowns, own, *settings)

        look = partial(space.fingerprint, inputs, terms.get("bcs", []))
        self._live = Live(freeze(), look(), freeze, look)
        self.domain, self.is_linear = self.frozen().domain, self.frozen().is_linear

    def __repr__(self) -> str:
        kind = "linear" if self.is_linear else "nonlinear"
        return f"Transient({kind}, u on {self.domain}, state on {self.space})"

    def __str__(self) -> str:
        return "an equation in time"

    def frozen(self) -> "Evolving":
        return self._live.current()

    def at(self, time: float) -> "StateAt":
        """The view of the state at one time, for the `of` of results and data."""
        return StateAt(self, time)

    def pull_back(self, observations: Sequence[Observation], options: SolverOptions) -> Observation:
        return self.frozen().pull_back(observations, options)

    def linearised(self, u: Field, options: SolverOptions) -> ForwardModel:
        return self.frozen().linearised(u, options)

    def carried(self, carrier: Any) -> "Evolving":
        """The same equation on the fine mesh of a `Carrier`. Collective."""
        return carrier(self.frozen())


class Evolving(StatelessModel):
    """What `Transient.frozen` gives: the equation for fixed Constants and Functions. Collective.

    Attributes:
        propagator: Only a linear one has it, such as the tangent of any other.
    """

    is_verified, advice = True, Transient.advice

    def __init__(
        self,
        space: FiniteElements,
        terms: dict[str, Any],
        unknowns: Unknowns,
        time: fem.Constant,
        build: Builder,
        knots: Array | None,
        breaks: Array,
        tolerance: float | None,
    ) -> None:
        self.space, self._terms, self._unknowns, self._time = space, terms, unknowns, time
        self._settings, clock = (build, knots, breaks, tolerance), Clock(space.mesh, time)
        form = build(space, unknowns, clock, terms)
        parts = space, form, unknowns, clock, knots, breaks
        self.is_linear = is_linear_form(space, form, unknowns)
        if self.is_linear:
            self.propagator = Propagator(SemiDiscrete(*parts), tolerance)
        else:
            self._tangents = Tangents(NonlinearEquation(*parts), tolerance)
        self.domain = (self.propagator if self.is_linear else self._tangents).equation.domain
        self._end = math.inf if knots is None else knots[-1]
        self._last: tuple[Evolving, Array, float] | None = None

    def __repr__(self) -> str:
        return "an equation in time"

    def frozen(self) -> "Evolving":
        return self

    def at(self, time: float) -> "StateAt":
        """The view of the state at one time."""
        return StateAt(self, time)

    def require_times(self, times: Array, label: Callable[[int], str]) -> None:
        """Refuse times at which the state is not defined. `label` names one by its index."""
        end = self._end
        for wrong, cause in (
            (times < 0, "before the start, t = 0"),
            (times > end * (1 + 1e-13), f"after the last time of the prior, {end:g}"),
        ):
            if wrong.any():
                first = int(np.argmax(wrong))
                raise InputError(f"{label(first)} is at t = {times[first]:g}, {cause}")

    def linearised(self, u: Field, options: SolverOptions) -> "Evolving":
        """The tangent at u, which solves the equation when it is read. The last one is kept."""
        if self.is_linear:
            return self
        vector, rtol = self.domain.vector(u, "u"), self._tangents.rtol(options)
        last = self._last
        is_same = last is not None and np.array_equal(last[1], vector) and last[2] <= rtol
        if last is None or self.space.comm.allreduce(int(not is_same)):
            tangent = copy.copy(self)
            tangent.is_linear, tangent._last = True, None
            tangent.propagator = Tangent(self._tangents, vector, options)
            self._last = last = tangent, vector, rtol
        return last[0]

    def pull_back(self, observations: Sequence[Observation], options: SolverOptions) -> Observation:
        if not self.is_linear:
            raise InputError("this equation in time is not linear: pull back through its tangent")
        timed = []
        for each in observations:
            if not isinstance(each, TimeObservation):
                raise InputError(f"readings of an equation in time need their times: {self.advice}")
            each.sites.require_space(self.space)
            self.require_times(each.times, each.label)
            timed.append(each)
        return self.propagator.readings(TimeObservation.joined(timed), options)

    def carried(self, carrier: Any) -> "Evolving":
        """The same equation on the fine mesh of a `Carrier`. Collective."""
        space, unknowns, terms = carrier(self.space).whole, self._unknowns, dict(self._terms)

        def anew(function: fem.Function, elements: Any) -> fem.Function:
            return carrier.once(function, lambda: fem.Function(carrier(elements).V))

        given = unknowns.like_given([anew(each.function, each.space) for each in unknowns.parts])
        for name in ("rate", "state"):
            if terms.get(name) is not None:
                anew(terms[name], self.space)
        conditions = [
            found
            for each in terms.pop("bcs", [])
            for found in (
                [carrier(each)]
                if isinstance(each, Prescribed)
                else carried_condition(each, self.space.V, space.V, carrier)
            )
        ]
        terms = carrier(terms) | {"bcs": conditions}
        made = Evolving(
            space, terms, Unknowns(given, space.V), carrier(self._time), *self._settings
        )
        if self.is_linear:
            made.propagator.adopt_steps(self.propagator)
        return made


class StateAt(ForwardModel):
    """The view of the state of a `Transient` at one time."""

    is_verified = True

    def __init__(self, model: Transient | Evolving, time: float) -> None:
        if np.ndim(time):
            raise InputError("a view has one time: for many, use bf.transient.series")
        self.model, self.time = model, float(checked_times(time, "the time")[0])
        self.domain, self.range, self.is_linear = model.domain, model.space.whole, model.is_linear
        model.frozen().require_times(np.array([self.time]), lambda _: "the state that is asked for")

    def __repr__(self) -> str:
        return f"the state at t = {self.time:g}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StateAt) and other.model is self.model and other.time == self.time

    def __hash__(self) -> int:
        return hash((id(self.model), self.time))

    def frozen(self) -> "StateAt":
        return StateAt(self.model.frozen(), self.time)

    def lift(self, observation: Observation) -> tuple[ForwardModel, Observation]:
        return self.model.frozen(), TimeObservation.at(observation, self.time)

    def state(self, u: Field, options: SolverOptions) -> Field:
        linear = self if self.is_linear else self.linearised(u, options)
        return self.range.function(
            linear._states(self.domain.vector(u, "u"), options, True), "state"
        )

    def linearised(self, u: Field, options: SolverOptions) -> "StateAt":
        return StateAt(self.model.frozen().linearised(u, options), self.time)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        if not self.is_linear:
            return self.linearised(u, options).linearise(None, options)
        propagator = self.model.frozen().propagator

        def apply_adjoint(duals: Array) -> Array:
            found = propagator.adjoint(as_rows(duals), self.time, self._rtol(options))
            return found.reshape(*duals.shape[:-1], found.shape[1])

        return LinearMap(partial(self._states, options=options, known=False), apply_adjoint)

    def carried(self, carrier: Any) -> "StateAt":
        """The same view on the fine mesh of a `Carrier`. Collective."""
        return StateAt(carrier(self.model.frozen()), self.time)

    def _states(self, u: Array, options: SolverOptions, known: bool) -> Array:
        propagator, times = self.model.frozen().propagator, np.array([self.time])
        found = next(propagator.states(as_rows(u), times, self._rtol(options), known))
        return found.reshape(*u.shape[:-1], found.shape[1])

    def _rtol(self, options: SolverOptions) -> float:
        return self.model.frozen().propagator.rtol(options.acceptable / 10)


def _own_equation(
    space: FiniteElements, unknowns: Unknowns, clock: Clock, terms: dict[str, Any]
) -> WeakForm:
    """The weak form for the arguments of `Transient.from_form`. Collective."""
    state, rate = fem.Function(space.V), fem.Function(space.V)
    F = replaced(terms["F"], {terms["state"]: state, terms["rate"]: rate})

    def now(field: Any) -> Any:
        if "t" not in parameters_of(field):
            return field
        if parameters_of(field) == ("t",):
            return lambda x: field(float(clock.time.value))
        return lambda x: at_time(field, float(clock.time.value))(x)

    clock.watch(F, space.V, "a term of F")
    clock.watch(terms["bcs"], space.V, "a value in bcs")
    timed: list[bool] = []
    mapped(terms["bcs"], lambda each: timed.append("t" in parameters_of(each)) or each)  # type: ignore[func-returns-value]
    bcs = [mapped(each, now) if isinstance(each, Prescribed) else each for each in terms["bcs"]]
    return WeakForm(state, rate, F, bcs, mapped(terms["initial"], now), any(timed))


def _copy(terminal: fem.Constant | fem.Function, space: FiniteElements) -> Any:
    if isinstance(terminal, fem.Function):
        return terminal.copy()
    return fem.Constant(space.mesh, terminal.value.copy())
