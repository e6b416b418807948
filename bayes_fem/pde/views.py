"""A linear expression of a PDE's state, such as a stress or the pressure, as a view."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem import vector_fields
from bayes_fem.fem.components import components
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.recipes import require_unchanged
from bayes_fem.fem.space import Space
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.live import Live
from bayes_fem.model.observation import Observation
from bayes_fem.model.types import Field
from bayes_fem.pde.assembled import AssembledPDE
from bayes_fem.pde.interpolation import nodal_sums
from bayes_fem.pde.linearity import depends_on, require_linear
from bayes_fem.pde.statement import Statement


class ExpressionView(ForwardModel):
    """What `PDE.view` gives. It follows the model and the expression's Constants and Functions.

    Args:
        model: Gives the model for the present values.
        statement: That of the model.
        space: Where the expression is interpolated; None for elements of the state's degree.
    """

    is_linear = is_verified = True

    def __init__(
        self,
        model: Callable[[], AssembledPDE],
        statement: Statement,
        expression: ufl.core.expr.Expr,
        space: Space | None,
    ) -> None:
        states, state = statement.space, statement.state
        if not isinstance(expression, ufl.core.expr.Expr) or not depends_on(expression, [state]):
            raise InputError("a view needs a UFL expression of the state, such as z[0] or z.dx(1)")
        if depends_on(expression, [each.function for each in statement.unknowns.parts]):
            raise InputError("the expression of a view may hold the state, but not the unknown")
        at_zero, _ = _parts_of(expression, state)
        if space is None:
            tags: Any = {f"{kind}_tags": each for kind, each in states.coefficients.tags.items()}
            degree = min(max(states.degree, 1), 3)
            space = Space(states.mesh, degree, shape=expression.ufl_shape, cracks=True, **tags)
        if not isinstance(space, FiniteElements) or space.mesh is not states.mesh:
            raise InputError("the space of a view must be a Space on the mesh of the state")
        self.domain, self.range = statement.unknowns.space, space
        self._live = Live.lazy(
            lambda: _Interpolated(model(), expression, space.whole),
            lambda: (model(), states.fingerprint(at_zero)),
        )

    def frozen(self) -> ForwardModel:
        return self._live.current()

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.frozen().state(u, options)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self.frozen().linearise(u, options)


class _Interpolated(ForwardModel):
    """The view for fixed values: `known` plus `matrix` times the whole state of the model."""

    is_linear = is_verified = True
    range: FiniteElements

    def __init__(
        self, model: AssembledPDE, expression: ufl.core.expr.Expr, space: FiniteElements
    ) -> None:
        self.domain, self.range, self.model, self._expression = (
            model.domain,
            space,
            model,
            expression,
        )
        self._at_zero, slope = _parts_of(expression, model.statement.state)
        self._seen = space.fingerprint(self._at_zero)
        with model.statement.holding_values():
            self.known = space.vector(self._at_zero, "the expression of a view")
            self.matrix = _at_nodes(slope, model.range.V, space)

    def __repr__(self) -> str:
        return "a view of a PDE"

    def state(self, u: Field, options: SolverOptions) -> Field:
        vector = self.model.range.whole.vector(self.model.state(u, options), "the state")
        return self.range.function(self.known + self.matrix @ vector, "view")

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        inner, kept = self.model.linearise(u, options), self.model.range.embedding

        def apply_adjoint(duals: Array) -> Array:
            return inner.apply_adjoint(kept.restrict(self.matrix.transposed_times(duals)))

        return LinearMap(lambda u: self.matrix @ kept.extend(inner.apply(u)), apply_adjoint)

    def lift(self, observation: Observation) -> tuple[ForwardModel, Observation]:
        # An observation of the state is linear, so it has no place for a constant term.
        if self.range.comm.allreduce(np.count_nonzero(self.known)):
            return self, observation
        return self.model, _OfState(self, observation)

    def carried(self, carrier: Any) -> "_Interpolated":
        require_unchanged(self.range.fingerprint(self._at_zero), self._seen)
        return _Interpolated(
            carrier(self.model), carrier(self._expression), carrier(self.range).whole
        )


class _OfState(Observation):
    """The readings of a view, as an observation of the state that it is made from."""

    is_verified = True

    def __init__(self, view: _Interpolated, observation: Observation) -> None:
        self._view, self._observation = view, observation
        self.space, self.owned = view.model.range.whole, observation.owned

    def __len__(self) -> int:
        return len(self._observation)

    def apply(self, vectors: Array) -> Array:
        return self._observation.apply(self._view.matrix @ vectors)

    def apply_adjoint(self, readings: Array) -> Array:
        return self._view.matrix.transposed_times(self._observation.apply_adjoint(readings))

    def is_same_as(self, other: Observation) -> bool:
        is_alike = isinstance(other, _OfState) and other._view is self._view
        return is_alike and self._observation.is_same_as(other._observation)  # type: ignore[attr-defined]


def _parts_of(
    expression: ufl.core.expr.Expr, state: fem.Function
) -> tuple[ufl.core.expr.Expr, ufl.core.expr.Expr]:
    """An expression for a state of zero, and its linear part in the state's test function."""
    zero, test = fem.Function(state.function_space), ufl.TestFunction(state.function_space)
    at_zero = ufl.replace(expression, {state: zero})
    slope = ufl.algorithms.expand_derivatives(ufl.derivative(at_zero, zero, test))
    require_linear(at_zero, slope, [zero], "the expression of a view", "the state")
    return at_zero, slope


def _at_nodes(slope: ufl.core.expr.Expr, V: fem.FunctionSpace, space: FiniteElements) -> Matrix:
    """From a state on V to the expression at the nodes, averaged over the cells around each."""
    parts, terms = components(space.V), []
    cells = space.coefficients.cells(None)
    for part, entry in zip(
        parts, vector_fields.entries(slope, len(parts), "the view"), strict=True
    ):
        every = np.arange(part.V.dofmap.list.shape[1])
        chosen = np.broadcast_to(every, (len(cells), len(every)))
        sums, counts = nodal_sums(entry, V, space.V, part, cells, chosen)
        terms.append(sums.scaled(1 / np.maximum(counts, 1)))
    return reduce(add, terms)
