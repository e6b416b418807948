"""The state of one u, and the derivatives of its readings, with no steps in time.

This serves an equation that is linear in the state, with matrices that are constant in time. For a
fixed u that is an equation of the `ExactRoute`, and so is its tangent, but for the part of the load
that follows the state.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.factored import FactoredObservation
from bayes_fem.transient.exact_route import ExactRoute
from bayes_fem.transient.nonlinear_equation import EquationAt
from bayes_fem.transient.semidiscrete import Matrices, Start
from bayes_fem.transient.sensors import TimeObservation
from bayes_fem.transient.survey import Care, Slab
from bayes_fem.transient.varying_load import StateLoad


class _Linear:
    """What the `ExactRoute` reads of a `SemiDiscrete`, for one u. All methods are collective."""

    def __init__(self, given: EquationAt) -> None:
        self._given, self._zero = given, 0 * given.initial_state
        self._matrices = given.matrices(0.0, given.initial_state, self._zero, with_loads=False)
        self.impulse = Start(self._matrices.capacity @ given.initial_state, None)
        self.known_varies = given.equation.is_driven

    def __getattr__(self, name: str) -> Any:
        return getattr(self._given.equation, name)

    def matrices(self, time: float) -> Matrices:
        return self._matrices

    def known(self, time: float, slab: Slab | None = None) -> Array:
        equation, residual = (
            self._given.equation,
            self._given.residual(time, self._zero, self._zero, slab),
        )
        equation.require_finite(residual)
        return -residual * np.array([equation.is_free, ~equation.is_free])


class AutonomousRoute(ExactRoute):
    """Its `known_states` are those of u. Creating it and all its methods are collective."""

    def __init__(self, given: EquationAt, care: Care) -> None:
        linear: Any = _Linear(given)
        super().__init__(linear, care)
        self._given = given

    def derivative(
        self, observation: TimeObservation, rtol: float, options: SolverOptions
    ) -> FactoredObservation:
        """That of some readings with respect to u, from one adjoint solution for each site."""
        route, times = copy.copy(self), np.unique(observation.times[observation.times > 0])
        route._matrices = self._first
        route._inputs = inputs = route._inputs
        if self._given.equation.has_unknown_start:
            initial, capacity = self._given.initial_derivative.apply_adjoint, self._first.capacity
            inputs = replace(
                inputs,
                initial=initial,
                impulse=lambda rows: initial(capacity.transposed_times(rows)),
            )
        if len(times) and any(self._given.equation.load_has):
            impulses, accuracy = self.equation.impulse.known[None], rtol / 10
            stretches = self._evolution.stretches(
                impulses, self.pieces(times, accuracy), times, accuracy
            )
            starts = self._given.equation.stops(times[-1])[:-1]
            load = StateLoad(self._given, self._evolution, stretches, starts, times, rtol)
            inputs = replace(inputs, varying=load)
        route._inputs = inputs
        return route.factored(observation, rtol, options)

    @cached_property
    def _first(self) -> Matrices:
        """Those of the tangent, with L(0) for its load."""
        start = self._given.initial_state
        return self._given.matrices(0.0, start, 0 * start)
