"""An expression of the state and the unknown at the nodes of a space, with its derivatives."""

from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem import fields, vector_fields
from bayes_fem.fem.components import components, global_numbers, owned_size
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.recipes import require_unchanged
from bayes_fem.linalg.embedding import picking
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.pde.inputs import Inputs
from bayes_fem.pde.interpolation import compiled_at_nodes, nodal_sums
from bayes_fem.pde.linearity import depends_on, is_linear_expression, slope_of
from bayes_fem.pde.statement import Statement
from bayes_fem.pde.variables import Variables, assign


class NodalExpression:
    """For the present Constants and Functions. A node takes the mean over the cells around it.

    Its methods take the whole vectors z and u of the state and the unknown. All is collective.

    Args:
        space: The whole elements into which it is interpolated.

    Attributes:
        is_linear: Whether it is so in z and u together, but for a constant.
        holds_unknown: Whether u is in it.
    """

    def __init__(
        self, statement: Statement, expression: ufl.core.expr.Expr, space: FiniteElements
    ) -> None:
        self.space, self._given, unknowns = space, (statement, expression), statement.unknowns
        self._seen = statement.fingerprint(expression)
        self._constant: tuple[Matrix, Matrix | None] | None = None
        self._state, self._variables = (
            fem.Function(statement.space.V),
            Variables(unknowns, space.mesh),
        )
        self._parts, self._cells = components(space.V), space.coefficients.cells(None)
        own = [self._state, *self._variables.functions]
        with statement.holding_values():
            moved = ufl.replace(expression, {statement.state: self._state})
            moved = self._variables.in_cells(unknowns.on_mesh_of_state(moved, space.mesh))
            self._inputs = Inputs(moved, without=own)
        fields.require_real(moved, "the expression of a view")
        self._entries = list(
            map(ufl.as_ufl, vector_fields.entries(moved, len(self._parts), "the view"))
        )
        self.is_linear = is_linear_expression(moved, own)
        self._present = [x for x in self._variables.all if depends_on(moved, [x.function])]
        self.holds_unknown = bool(self._present)
        self._slopes: dict[fem.Function, list[fem.Expression]] = {}

    def values(self, z: Array, u: Array) -> Array:
        """The vector of the expression."""
        self._set(z, u)
        sums = np.zeros((2, owned_size(self.space.V)))
        with self._inputs.restored():
            for part, (compiled, to_owners) in zip(self._parts, self._compiled, strict=True):
                nodes = part.V.dofmap.list[self._cells].ravel()
                found = compiled.eval(self.space.mesh, self._cells).ravel()
                terms = [np.bincount(nodes, each, len(part.dofs)) for each in (found, None)]
                sums += to_owners.transposed_times(np.array(terms, float))
        if self.space.comm.allreduce(not np.isfinite(sums).all()):
            kind = InputError if self.is_linear else ConvergenceError
            raise kind("the expression of a view is NaN or infinite at some node")
        return sums[0] / sums[1]

    def derivatives(self, z: Array, u: Array) -> tuple[Matrix, Matrix | None]:
        """Those by z and by u; the latter is None if u is not in it."""
        if self._constant is not None:
            return self._constant
        self._set(z, u)
        with self._inputs.restored():
            by_state = self._derivative(self._state)
            terms = [(self._derivative(each.function), each) for each in self._present]
        found = by_state, self._variables.joined(terms, 0) if terms else None
        self._constant = found if self.is_linear else None
        return found

    def carried(self, carrier: Any) -> "NodalExpression":
        """The same expression on a finer mesh."""
        statement, expression = self._given
        require_unchanged(statement.fingerprint(expression), self._seen)
        return NodalExpression(carrier(statement), carrier(expression), carrier(self.space).whole)

    def _set(self, z: Array, u: Array) -> None:
        assign(self._state, z)
        self._variables.set(u)

    @cached_property
    def _compiled(self) -> list[tuple[fem.Expression, Matrix]]:
        """For each component, its code, and the matrix from a vector to its local nodes."""
        V, comm = self.space.V, self.space.comm
        return [
            (compiled_at_nodes(entry, x.V), picking(global_numbers(V)[x.dofs], owned_size(V), comm))
            for x, entry in zip(self._parts, self._entries, strict=True)
        ]

    def _derivative(self, function: fem.Function) -> Matrix:
        if function not in self._slopes:
            pairs = zip(self._parts, self._entries, strict=True)
            self._slopes[function] = [
                compiled_at_nodes(slope_of(x, function), p.V) for p, x in pairs
            ]
        terms, cells, source = [], self._cells, function.function_space
        for part, slope in zip(self._parts, self._slopes[function], strict=True):
            every = np.arange(part.V.dofmap.list.shape[1])
            chosen = np.broadcast_to(every, (len(cells), len(every)))
            sums, counts = nodal_sums(slope, source, self.space.V, part, cells, chosen)
            terms.append(sums.scaled(1 / np.maximum(counts, 1)))
        return reduce(add, terms)
