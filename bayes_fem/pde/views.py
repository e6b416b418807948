"""An expression of a PDE's state, such as a stress, a flux or the pressure, as a view."""

from functools import cached_property
from typing import Any, Protocol

import numpy as np
import ufl

from bayes_fem.errors import InputError
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.space import Space
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.live import Live
from bayes_fem.model.observation import Observation
from bayes_fem.model.types import Field
from bayes_fem.pde.linearity import depends_on, is_linear_expression
from bayes_fem.pde.nodal_expression import NodalExpression
from bayes_fem.pde.statement import Statement


class ExpressionView(ForwardModel):
    """What `PDE.view` gives. It follows the model and the expression's Constants and Functions.

    Args:
        statement: That of the model.
        space: Where the expression is interpolated; None for elements of the state's degree.
    """

    is_verified = True

    def __init__(
        self,
        model: ForwardModel,
        statement: Statement,
        expression: ufl.core.expr.Expr,
        space: Space | None,
    ) -> None:
        states, state, parts = statement.space, statement.state, statement.unknowns.parts
        if not isinstance(expression, ufl.core.expr.Expr) or not depends_on(expression, [state]):
            raise InputError("a view needs a UFL expression of the state, such as z[0] or z.dx(1)")
        if depends_on(expression, [x.function for x in parts if x.origin and x.origin.is_facets]):
            raise InputError("the expression of a view cannot hold an unknown that lives on facets")
        if space is None:
            tags: Any = {f"{kind}_tags": each for kind, each in states.coefficients.tags.items()}
            degree = min(max(states.degree, 1), 3)
            space = Space(states.mesh, degree, shape=expression.ufl_shape, cracks=True, **tags)
        if not isinstance(space, FiniteElements) or space.mesh is not states.mesh:
            raise InputError("the space of a view must be a Space on the mesh of the state")
        self.domain, self.range = statement.unknowns.space, space
        own = [state, *(each.function for each in parts)]
        self.is_linear = model.is_linear and is_linear_expression(expression, own)
        self._live = Live.lazy(
            lambda: Interpolated(
                model.frozen(), NodalExpression(statement, expression, space.whole)
            ),
            lambda: (model.frozen(), statement.fingerprint(expression)),
        )

    def frozen(self) -> ForwardModel:
        return self._live.current()

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.frozen().state(u, options)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self.frozen().linearise(u, options)

    def linearised(self, u: Field, options: SolverOptions) -> ForwardModel:
        return self.frozen().linearised(u, options)


class Terms(Protocol):
    """A function of the vectors z and u, with the members of a `NodalExpression`."""

    space: FiniteElements
    is_linear: bool
    holds_unknown: bool

    def values(self, z: Array, u: Array) -> Array:
        """The vector of the view."""

    def derivatives(self, z: Array, u: Array) -> tuple[Matrix, Matrix | None]:
        """Those by z and by u; the latter is None if u is not in it."""


class Interpolated(ForwardModel):
    """The frozen view that some terms make of a frozen model.

    Args:
        at: For a tangent of a nonlinear expression, the vectors z and u at which it touches.
    """

    is_verified = True
    range: FiniteElements

    def __init__(
        self, model: ForwardModel, terms: Terms, at: tuple[Array, Array] | None = None
    ) -> None:
        self.domain, self.range, self.model, self._terms = model.domain, terms.space, model, terms
        self._at, self.is_linear = at, model.is_linear and (terms.is_linear or at is not None)

    def __repr__(self) -> str:
        return "a view of a PDE"

    def state(self, u: Field, options: SolverOptions) -> Field:
        point = _point(self.model, u, options)
        if self._at is None:
            return self.range.function(self._terms.values(*point), "view")
        vector = self._terms.values(*self._at)
        if self.range.comm.allreduce(not all(map(np.array_equal, point, self._at))):
            for matrix, new, old in zip(self._derivatives, point, self._at, strict=True):
                vector += 0 if matrix is None else matrix @ (new - old)
        return self.range.function(vector, "view")

    def linearised(self, u: Field, options: SolverOptions) -> ForwardModel:
        if self.is_linear:
            return self
        tangent = self.model.linearised(u, options)
        at = None if self._terms.is_linear else _point(tangent, u, options)
        return Interpolated(tangent, self._terms, at)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        if not self.is_linear:
            return self.linearised(u, options).linearise(None, options)
        inner, kept = self.model.linearise(None, options), self.model.range.embedding
        matrix, direct = self._derivatives

        def apply(vectors: Array) -> Array:
            through_state = matrix @ kept.extend(inner.apply(vectors))
            return through_state if direct is None else through_state + direct @ vectors

        def apply_adjoint(duals: Array) -> Array:
            found = inner.apply_adjoint(kept.restrict(matrix.transposed_times(duals)))
            return found if direct is None else found + direct.transposed_times(duals)

        return LinearMap(apply, apply_adjoint)

    def lift(self, observation: Observation) -> tuple[ForwardModel, Observation]:
        terms = self._terms
        if not terms.is_linear or terms.holds_unknown:
            return self, observation
        # An observation of the state is linear, so it has no place for a constant term.
        if self.range.comm.allreduce(np.count_nonzero(terms.values(*self._zeros))):
            return self, observation
        return self.model, _OfState(self._derivatives[0], self.model.range.whole, observation)

    def carried(self, carrier: Any) -> ForwardModel:
        """The same view on a finer mesh."""
        model, terms = carrier(self.model), carrier(self._terms)
        if self._at is None:
            return Interpolated(model, terms)
        u = carrier.field(self.domain, self.domain.function(self._at[1], "u"))
        return Interpolated(model, terms, _point(model, u, SolverOptions().tighter(1e-4)))

    @cached_property
    def _derivatives(self) -> tuple[Matrix, Matrix | None]:
        return self._terms.derivatives(*(self._at or self._zeros))

    @property
    def _zeros(self) -> tuple[Array, Array]:
        return np.zeros(self.model.range.embedding.owned), np.zeros(self.domain.embedding.owned)


class _OfState(Observation):
    """The readings of a view that is a matrix times the state, as an observation of that."""

    is_verified = True

    def __init__(self, matrix: Matrix, states: Any, observation: Observation) -> None:
        self._matrix, self._observation = matrix, observation
        self.space, self.owned = states, observation.owned

    def __len__(self) -> int:
        return len(self._observation)

    def apply(self, vectors: Array) -> Array:
        return self._observation.apply(self._matrix @ vectors)

    def apply_adjoint(self, readings: Array) -> Array:
        return self._matrix.transposed_times(self._observation.apply_adjoint(readings))

    def is_same_as(self, other: Observation) -> bool:
        is_alike = isinstance(other, _OfState) and other._matrix is self._matrix
        return is_alike and self._observation.is_same_as(other._observation)  # type: ignore[attr-defined]


def _point(model: ForwardModel, u: Field, options: SolverOptions) -> tuple[Array, Array]:
    """The whole vectors of the state of u, and of u."""
    z = model.range.whole.vector(model.state(u, options), "the state")
    return z, model.domain.vector(u, "u")
