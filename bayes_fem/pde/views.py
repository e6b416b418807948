"""A linear expression of a PDE's state, such as a stress or the pressure, as a view."""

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
from bayes_fem.fem.space import Space
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.live import Live
from bayes_fem.model.types import Field
from bayes_fem.pde.interpolation import nodal_sums
from bayes_fem.pde.linearity import depends_on, require_linear
from bayes_fem.pde.statement import Statement


class ExpressionView(ForwardModel):
    """What `PDE.view` gives. It follows the model and the expression's Constants and Functions.

    Args:
        statement: That of the model.
        space: Where the expression is interpolated; None for elements of the state's degree.
    """

    is_linear = is_verified = True

    def __init__(
        self, model: ForwardModel, statement: Statement, expression: Any, space: Space | None
    ) -> None:
        states, state = statement.space, statement.state
        if not isinstance(expression, ufl.core.expr.Expr) or not depends_on(expression, [state]):
            raise InputError("a view needs a UFL expression of the state, such as z[0] or z.dx(1)")
        if depends_on(expression, [each.function for each in statement.unknowns.parts]):
            raise InputError("the expression of a view may hold the state, but not the unknown")
        zero, test = fem.Function(states.V), ufl.TestFunction(states.V)
        at_zero = ufl.replace(expression, {state: zero})
        slope = ufl.algorithms.expand_derivatives(ufl.derivative(at_zero, zero, test))
        require_linear(at_zero, slope, [zero], "the expression of a view", "the state")
        if space is None:
            tags: Any = {f"{kind}_tags": each for kind, each in states.coefficients.tags.items()}
            degree = min(max(states.degree, 1), 3)
            space = Space(states.mesh, degree, shape=expression.ufl_shape, cracks=True, **tags)
        if not isinstance(space, FiniteElements) or space.mesh is not states.mesh:
            raise InputError("the space of a view must be a Space on the mesh of the state")
        self.domain, self.range = model.domain, space.whole

        def build() -> ForwardModel:
            with statement.holding_values():
                known = space.vector(at_zero, "the expression of a view")
                matrix = _at_nodes(slope, states, space)
            return _Mapped(model.frozen(), matrix, known, space.whole)

        self._live = Live.lazy(build, lambda: (model.frozen(), space.fingerprint(at_zero)))

    def frozen(self) -> ForwardModel:
        return self._live.current()

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.frozen().state(u, options)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self.frozen().linearise(u, options)


def _at_nodes(slope: ufl.core.expr.Expr, states: FiniteElements, space: FiniteElements) -> Matrix:
    """From the state to the expression at the nodes, averaged over the cells around each."""
    parts, terms = components(space.V), []
    cells = space.coefficients.cells(None)
    for part, entry in zip(
        parts, vector_fields.entries(slope, len(parts), "the view"), strict=True
    ):
        every = np.arange(part.V.dofmap.list.shape[1])
        chosen = np.broadcast_to(every, (len(cells), len(every)))
        sums, counts = nodal_sums(entry, states.V, space.V, part, cells, chosen)
        terms.append(sums.scaled(1 / np.maximum(counts, 1)))
    return reduce(add, terms)


class _Mapped(ForwardModel):
    """A frozen model, whose whole state is multiplied by a matrix and added to a known vector."""

    is_linear = is_verified = True

    def __init__(
        self, model: ForwardModel, matrix: Matrix, known: Array, space: FiniteElements
    ) -> None:
        self.domain, self.range = model.domain, space
        self._model, self._matrix, self._known = model, matrix, known

    def state(self, u: Field, options: SolverOptions) -> Field:
        state = self._model.range.whole.vector(self._model.state(u, options), "the state")
        return self.range.function(self._known + self._matrix @ state, "view")

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        inner, kept = self._model.linearise(u, options), self._model.range.embedding

        def apply_adjoint(duals: Array) -> Array:
            return inner.apply_adjoint(kept.restrict(self._matrix.transposed_times(duals)))

        return LinearMap(lambda u: self._matrix @ kept.extend(inner.apply(u)), apply_adjoint)
