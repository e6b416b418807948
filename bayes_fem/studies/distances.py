"""The distance of a finite-element function from a field that is known everywhere."""

import math

import basix
import basix.ufl
import ufl
from dolfinx import fem

from bayes_fem.fem import fields
from bayes_fem.fem.space import Space
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together
from bayes_fem.spectral.box import PointFunction

_EXTRA_DEGREES = 2


class FieldOnMesh:
    """A function of x, interpolated with so high a degree that this adds no error of note."""

    def __init__(self, space: Space, field: PointFunction, name: str) -> None:
        # Equally spaced nodes of a box form a grid, on which a sine series is quick to evaluate.
        element = basix.ufl.element(
            "Lagrange",
            space.mesh.basix_cell(),
            space.degree + _EXTRA_DEGREES,
            basix.LagrangeVariant.equispaced,
        )
        self._space, self._field = space, fem.Function(fem.functionspace(space.mesh, element))
        points = self._field.function_space.tabulate_dof_coordinates().T.copy()
        with failing_together(space.comm):
            self._field.x.array[:] = fields.sampled(field, points, name)

    def distances(self, function: fem.Function) -> tuple[float, float]:
        """In L², and in H¹ by the L² norm of the gradient."""
        error = self._field - function
        return self._root(error**2), self._root(ufl.inner(ufl.grad(error), ufl.grad(error)))

    def projection(self) -> Array:
        """The vector of its L² projection."""
        space = self._space
        return space.pencil.unload(
            space.functional(self._field * ufl.TestFunction(space.V) * ufl.dx)
        )

    def _root(self, square: ufl.core.expr.Expr) -> float:
        with exclusive_form_cache(self._space.mesh.comm):
            form = fem.form(square * ufl.dx)
        total = self._space.comm.allreduce(fem.assemble_scalar(form))
        return math.sqrt(max(total, 0.0))
