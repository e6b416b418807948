"""The streamline upwind Petrov–Galerkin method (SUPG), which stabilises advection.

In each cell the residual of the equation is also tested with τ velocity·∇v. The exact solution has
no residual, so no order of accuracy is lost. Every quantity here is unchanged by a linear change of
coordinates, so stretched cells, anisotropy and the choice of units need no special care.
"""

from collections.abc import Callable
from functools import reduce

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.fem import forms
from bayes_fem.fem.coefficients import Expression
from bayes_fem.fem.derived import Derived
from bayes_fem.fem.manifolds import tangential
from bayes_fem.linalg.matrix import Array

# τ without diffusion, as a share of the time that the flow takes to cross a cell, by degree. In 1D
# these let the least of an outflow layer into the next cell: none, 7% and none.
_SHARE_OF_CROSSING = {1: 0.5, 2: 12**-0.5, 3: 0.2153}
# By degree, the largest ∫ z″² / ∫ z′² on the unit interval.
_INVERSE_ESTIMATE = {1: 0.0, 2: 12.0, 3: 60.0}


class Upwinding:
    """The terms of SUPG for −∇·(diffusivity ∇z) + velocity·∇z + q z. Creating it is collective.

    Args:
        varies: Whether the coefficients hold an unknown. τ is then a smooth UFL expression of them.

    Attributes:
        test: τ velocity·∇v, which is added to the test function v.
        residual: The equation's left side within a cell, for the trial function.
        peclet: The Péclet number of each owned cell, over the degree; empty if it varies.
    """

    def __init__(
        self,
        V: fem.FunctionSpace,
        diffusivity: Expression,
        velocity: Expression,
        q: Expression,
        varies: bool = False,
    ) -> None:
        mesh, degree = V.mesh, V.ufl_element().degree
        z, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        if varies:
            self.peclet, times = np.zeros(0), _smooth_times(V, diffusivity, velocity, q)
        else:
            self.peclet, times = _cell_times(V, diffusivity, velocity, q)
        slope = forms.along_mesh(ufl.grad(z), mesh)
        self.test = times * ufl.dot(velocity, forms.along_mesh(ufl.grad(v), mesh))
        self.residual = ufl.dot(velocity, slope) + q * z
        # Degree 1 has no second derivatives to speak of, and keeps its order without this term.
        if degree > 1:
            curvature = forms.along_mesh(ufl.grad(ufl.grad(z)), mesh)
            self.residual -= ufl.inner(diffusivity, curvature)
            if not ufl.checks.is_cellwise_constant(diffusivity):
                self.residual -= ufl.dot(_divergence(V, diffusivity, varies), slope)


def _cell_times(
    V: fem.FunctionSpace, diffusivity: Expression, velocity: Expression, q: Expression
) -> tuple[Array, Derived]:
    """The Péclet number over the degree, and τ, from the means of the coefficients in each cell."""
    mesh, degree = V.mesh, V.ufl_element().degree
    along = tangential(velocity, mesh)
    balancing = ufl.dot(along, ufl.inv(tangential(diffusivity, mesh)) * along)
    spreading, size = _spreading_rate(mesh, diffusivity), ufl.algebra.Abs(q)
    rates = _averaging(V, [crossing_rate(mesh, velocity), balancing, spreading, size], ufl.dx)
    cells, peclet = fem.functionspace(mesh, ("DG", 0)), np.zeros(0)

    def fill(times: fem.Function) -> None:
        nonlocal peclet
        peclet, values = _time_scales(degree, *rates().T)
        times.x.array[cells.dofmap.list[: len(values), 0]] = values

    times = Derived(cells, fill)
    return peclet, times


def _smooth_times(
    V: fem.FunctionSpace, diffusivity: Expression, velocity: Expression, q: Expression
) -> Expression:
    """A τ with the same limits for strong flow, diffusion and reaction, and without kinks."""
    mesh, degree = V.mesh, V.ufl_element().degree
    gradients = _coordinate_gradients(mesh)
    # On a simplex the gradients add up to zero, so each direction is counted twice.
    repeats = 2 if len(gradients) > mesh.topology.dim else 1
    speeds = [ufl.dot(velocity, each) / _SHARE_OF_CROSSING[degree] for each in gradients]
    spreading = _spreading_rate(mesh, diffusivity) / len(gradients)
    diffusing = 6 * degree / _SHARE_OF_CROSSING[degree] * spreading
    return 1 / ufl.sqrt(sum(each**2 for each in speeds) / repeats + diffusing**2 + q**2)


def _spreading_rate(mesh: Mesh, diffusivity: Expression) -> Expression:
    return sum(ufl.dot(each, diffusivity * each) for each in _coordinate_gradients(mesh))


def crossing_rate(mesh: Mesh, vector: Expression) -> Expression:
    """The length of a vector over that of the cell in its direction."""
    return reduce(ufl.max_value, (abs(ufl.dot(vector, g)) for g in _coordinate_gradients(mesh)))


def cell_means(V: fem.FunctionSpace, integrands: list[Expression], measure: ufl.Measure) -> Array:
    """The mean of each integrand over the part of a measure in each owned cell, or 0. Collective.

    The result has the shape (cells, integrands).
    """
    return _averaging(V, integrands, measure)()


def _averaging(
    V: fem.FunctionSpace, integrands: list[Expression], measure: ufl.Measure
) -> Callable[[], Array]:
    """A function that gives the `cell_means` for the present coefficients. Collective."""
    mesh, entries = V.mesh, ufl.as_vector([*integrands, 1.0])
    constants = fem.functionspace(mesh, ("DG", 0, entries.ufl_shape))
    form = ufl.dot(entries, ufl.TestFunction(constants)) * measure(
        **forms.quadrature_for(V, entries)
    )
    compiled = forms.compiled(form, mesh.comm)
    owned = constants.dofmap.list[: mesh.topology.index_map(mesh.topology.dim).size_local, 0]

    def means() -> Array:
        integrals = fem.assemble_vector(compiled).array.reshape(-1, len(integrands) + 1)[owned]
        return integrals[:, :-1] / np.maximum(integrals[:, -1:], np.finfo(float).tiny)

    return means


def cellwise(mesh: Mesh, values: Array) -> fem.Function:
    """The Function that has a given number, vector or matrix in each owned cell. Collective."""
    function = fem.Function(fem.functionspace(mesh, ("DG", 0, values.shape[1:])))
    places = function.function_space.dofmap.list[: len(values), 0]
    function.x.array.reshape(-1, *values.shape[1:])[places] = values
    function.x.scatter_forward()
    return function


def _time_scales(
    degree: int, crossing: Array, balancing: Array, spreading: Array, q: Array
) -> tuple[Array, Array]:
    """The Péclet number over the degree, and τ, from four rates of each cell.

    Args:
        crossing: The speed over the cell's length along the flow.
        balancing: The squared speed over the diffusivity.
        spreading: The diffusivity over the cell's squared width, summed over its directions.
    """
    moves = crossing > 0
    crossing = np.where(moves, crossing, 1.0)
    peclet = np.where(moves, balancing / (2 * degree * crossing), 0.0)
    # With coth x − 1/x, degree 1 is exact at the nodes in 1D. It cancels for a small x.
    large = np.maximum(peclet, 1e-3)
    share = np.where(peclet > 1e-3, 1 / np.tanh(large) - 1 / large, peclet / 3)
    times = _SHARE_OF_CROSSING[degree] * share / crossing
    # A larger τ would let the reaction or the second derivatives spoil the form's coercivity.
    limit = np.maximum(q, _INVERSE_ESTIMATE[degree] * spreading / 2)
    return peclet, times / np.maximum(1, times * limit)


def _coordinate_gradients(mesh: Mesh) -> list[Expression]:
    """The gradients of the coordinates that go from 0 to 1 across a cell; a simplex has d + 1."""
    inverse, dimension = ufl.JacobianInverse(mesh), mesh.topology.dim
    gradients = [forms.along_mesh(inverse[axis, :], mesh) for axis in range(dimension)]
    if dimension > 1 and mesh.ufl_cell().is_simplex:
        gradients.append(sum(gradients[1:], gradients[0]))
    return gradients


def _divergence(V: fem.FunctionSpace, tensor: Expression, varies: bool) -> Expression:
    """The divergence of a matrix field's projection on the polynomials in each cell. Collective.

    The field itself may be known at quadrature points only, or have a kink, as |velocity| does.
    One that `varies` with an unknown is differentiated as it stands.
    """
    mesh, axes = V.mesh, range(tensor.ufl_shape[0])
    if varies:
        return ufl.as_vector([sum(tensor[i, j].dx(i) for i in axes) for j in axes])
    element = basix.ufl.element(
        "DG",
        mesh.basix_cell(),
        V.ufl_element().degree,
        basix.LagrangeVariant.legendre,
        shape=tensor.ufl_shape,
    )
    polynomials = fem.functionspace(mesh, element)
    # This basis is orthonormal on the reference cell, so the moments there are the coefficients.
    moments = ufl.inner(tensor, ufl.TestFunction(polynomials))
    form = moments / ufl.algebra.Abs(ufl.JacobianDeterminant(mesh)) * ufl.dx(**forms.quadrature(V))
    compiled = forms.compiled(form, mesh.comm)
    projection = Derived(polynomials, lambda each: fem.assemble_vector(each.x.array, compiled))
    return ufl.as_vector([sum(projection[i, j].dx(i) for i in axes) for j in axes])
