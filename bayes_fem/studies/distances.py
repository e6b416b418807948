"""Tools for measuring errors in L² and H¹ on a mesh."""

import math

import basix
import basix.ufl
import ufl
from dolfinx import fem

from bayes_fem.fem import fields, forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike
from bayes_fem.parallel import failing_together

_EXTRA_DEGREES = 2


def sobolev_norms(space: FiniteElements, field: ufl.core.expr.Expr) -> list[float]:
    """The L² norms of a field on the mesh of a space, and of its gradient. Collective."""
    squares = field**2, ufl.inner(ufl.grad(field), ufl.grad(field))
    parts = (fem.assemble_scalar(forms.compiled(each * ufl.dx, space.comm)) for each in squares)
    return [math.sqrt(max(space.comm.allreduce(part), 0.0)) for part in parts]


def finely_interpolated(space: FiniteElements, field: FieldLike, name: str) -> fem.Function:
    """Interpolate a field on the mesh of a space, in elements of a higher degree. Collective.

    The error of that is negligible beside the space's own. `name` is for messages.
    """
    # Equally spaced nodes of a box form a grid, on which a sine series is quick to evaluate.
    element = basix.ufl.element(
        "Lagrange",
        space.mesh.basix_cell(),
        space.degree + _EXTRA_DEGREES,
        basix.LagrangeVariant.equispaced,
    )
    result = fem.Function(fem.functionspace(space.mesh, element))
    points = result.function_space.tabulate_dof_coordinates().T.copy()
    with failing_together(space.comm):
        result.x.array[:] = fields.sampled(field, points, name)
    return result
