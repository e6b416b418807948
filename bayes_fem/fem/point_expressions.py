"""The values at points of a linear UFL expression of the state, such as a gradient or a strain."""

import math
from collections.abc import Callable
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from ufl.algorithms import estimate_total_polynomial_degree, expand_derivatives, extract_arguments
from ufl.algorithms.check_arities import ArityMismatch, check_form_arity

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, manifolds
from bayes_fem.fem.cell_rows import Indices, column_numbers, summed_rows
from bayes_fem.fem.components import cell_dofs
from bayes_fem.fem.points import Labels, found_by, locate, searches, shared_points
from bayes_fem.fem.unchanged import require_unchanged
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array
from bayes_fem.model.sparse_observation import SparseObservation
from bayes_fem.parallel import failing_together

type Expression = ufl.core.expr.Expr
type OfState = Expression | Callable[[Expression], Expression]
"""A linear function of the state, or an expression in a test or trial function of its space."""

# In a cell that is not affine an expression is no polynomial, so it gets this many degrees more.
_EXTRA_DEGREES, _HIGHEST_DEGREE = 3, 7
_ON_FACET = 1e-7
_ENTRIES_AT_ONCE = 5_000_000


class PointExpression(SparseObservation):
    """The components of a linear expression of the state at points. Creating it is collective.

    Where the expression jumps between cells, a point on their border reads the mean over them.

    Args:
        expression: By default, the state itself.
        directions: Weights with which each point sums the components; see `Sensors`.
    """

    space: Any

    def __init__(
        self,
        space: Any,
        points: ArrayLike,
        labels: Labels,
        expression: OfState | None = None,
        directions: ArrayLike | None = None,
    ) -> None:
        self.points, self._labels = shared_points(space.mesh, points), labels
        self._expression = linear_expression(space.V, expression)
        self._seen, shape = space.fingerprint(self._expression), self._expression.ufl_shape
        self._weights = (
            None if directions is None else _weights(directions, len(self.points), shape)
        )
        self._shape = (len(self.points), *(shape if directions is None else ()))
        which, cells, reference = _cells_around(space, self.points, labels)
        sharing = space.comm.allreduce(np.bincount(which, minlength=len(self.points)))
        values = _tabulated(space, self._expression, cells, reference) / sharing[which, None, None]
        with failing_together(space.comm):
            if not (is_finite := np.isfinite(values).all(axis=(1, 2))).all():
                raise InputError(
                    f"{labels(int(which[is_finite.argmin()]))}: the expression is not finite there"
                )
        if self._weights is not None:
            values = self._weights.reshape(len(self.points), 1, -1)[which] @ values
        width = values.shape[1]
        rows = np.add.outer(width * which, np.arange(width)).ravel()
        columns = np.repeat(column_numbers(space)[cell_dofs(space.V, cells)], width, axis=0)
        size = math.prod(self._shape), space.whole.size
        terms = summed_rows(rows, columns, values.reshape(columns.shape), size)
        super().__init__(space, terms, reads_one_cell=bool(sharing.max(initial=1) == 1))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def places(self) -> Array:
        return places_by_component(self.points, len(self) // len(self.points))

    def carried(self, carrier: Any) -> "PointExpression":
        """The same readings on a finer mesh."""
        require_unchanged(self.space.fingerprint(self._expression), self._seen)
        space, expression = carrier(self.space), carrier(self._expression)
        return PointExpression(space, self.points, self._labels, expression, self._weights)


def places_by_component(points: Array, width: int) -> Array:
    """The `places` of so many readings at each point, with the components far from one another."""
    if width == 1:
        return points
    gaps = 100 * (np.ptp(points, axis=0).max() or 1.0) * np.arange(width)
    return np.column_stack([np.repeat(points, width, axis=0), np.tile(gaps, len(points))])


def linear_expression(V: fem.FunctionSpace, given: OfState | None) -> Expression:
    """A user's expression of the state, in the test function of V; refused unless it is linear."""
    v = ufl.TestFunction(V)
    expression: Any = v if given is None else given
    try:
        if fields.is_python_function(expression):
            expression = expression(v)
    except (IndexError, ValueError) as error:
        raise InputError(
            f"the expression does not suit a state of the shape {v.ufl_shape}: {error}"
        ) from error
    problem = (
        "the expression must be linear in the state: give a function such as "
        "lambda z: ufl.grad(z)[0], or a UFL expression in ufl.TestFunction(space.V)"
    )
    arguments = extract_arguments(expression) if isinstance(expression, ufl.core.expr.Expr) else []
    if len(arguments) != 1 or arguments[0].ufl_function_space() != V or expression.ufl_free_indices:
        raise InputError(problem)
    expression = ufl.replace(expression, {arguments[0]: v})
    fields.require_real(expression, "the expression")
    total = (
        sum(expression[index] for index in np.ndindex(expression.ufl_shape))
        if expression.ufl_shape
        else expression
    )
    require_linear(total * ufl.dx(V.mesh), problem)
    return expression


def require_linear(form: ufl.Form, problem: str) -> None:
    """Refuse a form, with this message, unless it is linear in its test function."""
    try:
        check_form_arity(expand_derivatives(form), form.arguments())
    except ArityMismatch as error:
        raise InputError(problem) from error


def _weights(directions: ArrayLike, count: int, shape: tuple[int, ...]) -> Array:
    """A weight for each component at each point."""
    problem = (
        f"directions must be finite, and of the shape {(count, *shape)} of the points and the "
        "expression; a square matrix also takes a vector for each point"
    )
    given = real_array(directions, problem)
    if given.shape == (count, *shape):
        weights = given
    elif len(shape) == 2 and shape[0] == shape[1] and given.shape == (count, shape[0]):
        weights = given[:, :, None] * given[:, None, :]
    else:
        raise InputError(problem)
    if not np.isfinite(weights).all():
        raise InputError(problem)
    return weights


def _cells_around(space: Any, points: Array, labels: Labels) -> tuple[Indices, Indices, Array]:
    """The triples (point, owned cell that holds it, reference coordinates there). Collective."""
    mesh, cell = space.mesh, space.mesh.basix_cell()
    found = locate(fem.functionspace(mesh, ("Lagrange", 1)), points, labels)
    reference, is_on_facet = found.basis @ basix.geometry(cell), np.zeros(len(points), int)
    is_on_facet[found.indices] = found.basis.min(axis=1) < _ON_FACET
    shared = np.flatnonzero(space.comm.allreduce(is_on_facet))
    if not len(shared) or manifolds.is_embedded(mesh):
        return found.indices, found.cells, reference
    *_, in_boxes = searches(mesh)
    which, cells = in_boxes(points[shared])
    is_owned = cells < mesh.topology.index_map(mesh.topology.dim).size_local
    which, cells = shared[which[is_owned]], cells[is_owned]
    pairs, cells, places = found_by(lambda each: (np.arange(len(each)), cells), mesh, points[which])
    inside = ~np.isin(found.indices, shared)
    return (
        np.concatenate([found.indices[inside], which[pairs]]),
        np.concatenate([found.cells[inside], cells]),
        np.concatenate([reference[inside], places]),
    )


def _tabulated(space: Any, expression: Expression, cells: Indices, reference: Array) -> Array:
    """The expression of each basis function at one point of each cell: (cells, components, basis).

    Compiled code knows only fixed reference points, so the values there are interpolated. That is
    exact for a polynomial.
    """
    mesh = space.mesh
    degree = estimate_total_polynomial_degree(expand_derivatives(expression))
    degree += 0 if mesh.ufl_domain().is_piecewise_linear_simplex_domain() else _EXTRA_DEGREES
    # These nodes lie inside the cell, where a coefficient has the cell's own value.
    element = basix.create_element(
        basix.ElementFamily.P,
        mesh.basix_cell(),
        min(degree, _HIGHEST_DEGREE),
        basix.LagrangeVariant.gl_centroid,
        discontinuous=True,
    )
    with exclusive_form_cache(space.comm):
        compiled = fem.Expression(expression, element.points, space.comm)
    shape = element.dim, math.prod(expression.ufl_shape), space.V.element.space_dimension
    weights = element.tabulate(0, reference)[0, :, :, 0]
    values, step = np.empty((len(cells), *shape[1:])), 1 + _ENTRIES_AT_ONCE // math.prod(shape)
    for start in range(0, len(cells), step):
        some = slice(start, start + step)
        at_nodes = compiled.eval(mesh, cells[some].astype(np.int32)).reshape(-1, *shape)
        values[some] = np.einsum("cq,cqvn->cvn", weights[some], at_nodes)
    return values
