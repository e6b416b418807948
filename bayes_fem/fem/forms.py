"""The bilinear forms that every operator of the model is made of."""

from collections.abc import Callable
from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.fem import petsc
from dolfinx.mesh import Mesh
from mpi4py import MPI

from bayes_fem.dolfinx_private import kernel_form
from bayes_fem.errors import InputError
from bayes_fem.fem.fields import require_real
from bayes_fem.fem.inner_facets import without_need_of_ghosts
from bayes_fem.fem.manifolds import axis_count
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.linalg.matrix import Array, Matrix

_POINTS_AT_ONCE = 100_000


def compiled(form: ufl.Form, comm: MPI.Comm) -> fem.Form:
    """The DOLFINx form of a real UFL form, from the cache if it is there. Collective."""
    require_real(form, "a form or coefficient")
    form = without_need_of_ghosts(form)
    with exclusive_form_cache(comm):
        return fem.form(form)


def rectangular_matrix(form: ufl.Form | fem.Form, comm: MPI.Intracomm) -> Matrix:
    """The matrix of a bilinear form on two spaces, with all their nodes. Collective."""
    # DOLFINx's own matrices cannot have blocks of different sizes in the rows and the columns.
    whole = petsc.assemble_matrix(form if isinstance(form, fem.Form) else compiled(form, comm))
    whole.assemble()
    rows, columns = Matrix(whole, comm).rows(), whole.getLocalSize()[1]
    whole.destroy()
    return Matrix.from_rows(rows, columns, comm)


def require_arguments(form: object, V: fem.FunctionSpace, count: int, name: str) -> None:
    """Refuse a user's form unless it is linear (`count` 1) or bilinear (2) on V."""
    arguments = form.arguments() if isinstance(form, ufl.Form) else ()
    if len(arguments) != count or any(each.ufl_function_space() != V for each in arguments):
        kind = (
            "linear in the test function"
            if count == 1
            else "bilinear in the trial and test functions"
        )
        raise InputError(f"{name} must be a UFL form that is {kind} of space.V")


def stiffness_form(V: fem.FunctionSpace, diffusivity: ufl.core.expr.Expr | None = None) -> ufl.Form:
    """∫ (diffusivity ∇u) · ∇v, for a scalar or matrix diffusivity; by default 1."""
    u, v = ufl.grad(ufl.TrialFunction(V)), ufl.grad(ufl.TestFunction(V))
    if diffusivity is None:
        return ufl.inner(u, v) * ufl.dx
    flux = diffusivity * along_mesh(u, V.mesh)
    return ufl.inner(flux, along_mesh(v, V.mesh)) * ufl.dx(**quadrature_for(V, diffusivity))


def along_mesh(tensor: ufl.core.expr.Expr, mesh: Mesh) -> ufl.core.expr.Expr:
    """A vector or matrix without the axes along which the mesh does not extend. Collective."""
    axes = range(axis_count(mesh))
    if tensor.ufl_shape[0] == len(axes):
        return tensor
    if len(tensor.ufl_shape) == 1:
        return ufl.as_vector([tensor[i] for i in axes])
    return ufl.as_matrix([[tensor[i, j] for j in axes] for i in axes])


def mass_form(V: fem.FunctionSpace) -> ufl.Form:
    """∫ u v."""
    return ufl.inner(ufl.TrialFunction(V), ufl.TestFunction(V)) * ufl.dx


def reaction_form(V: fem.FunctionSpace, q: ufl.core.expr.Expr) -> ufl.Form:
    """∫ q u v, by the quadrature rule that all varying coefficients share."""
    return q * ufl.TrialFunction(V) * ufl.TestFunction(V) * ufl.dx(**quadrature(V))


def against_one(form: ufl.Form, argument: int) -> ufl.Form:
    """A bilinear form with 1 for its test (0) or trial (1) function, as a linear form.

    UFL drops the terms with a gradient of that 1, so they leave no rounding error.
    """
    replaced, kept = form.arguments()[argument], form.arguments()[1 - argument]
    V = kept.ufl_function_space()
    ones = {replaced: fem.Constant(V.mesh, 1.0), kept: ufl.TestFunction(V)}
    return ufl.algorithms.expand_derivatives(ufl.replace(form, ones))


def quadrature(V: fem.FunctionSpace) -> dict[str, Any]:
    """A rule that is exact for a q of degree two."""
    degree = 2 * V.ufl_element().degree + 2
    # A negative weight would make the matrix of a q that jumps indefinite.
    is_positive = basix.make_quadrature(V.mesh.basix_cell(), degree)[1].min() > 0
    return {"degree": degree, "scheme": "default" if is_positive else "xiao_gimbutas"}


def quadrature_for(V: fem.FunctionSpace, *coefficients: ufl.core.expr.Expr) -> dict[str, Any]:
    """The `quadrature`, with no degree if the coefficients and the Jacobian are cellwise constant.

    The integrand is then a polynomial, for which UFL finds an exact rule with far fewer points.
    """
    is_polynomial = all(map(ufl.checks.is_cellwise_constant, (ufl.Jacobian(V.mesh), *coefficients)))
    # A measure that is called with no argument at all forgets its subdomains.
    return {"scheme": "default"} if is_polynomial else quadrature(V)


class SampledReaction:
    """`reaction_form` for a q that is a Python function of the coordinates.

    One compiled kernel serves every such q. It is fed a few cells at a time, since a Function
    with a value at each quadrature point would take more memory than the whole solver.
    """

    def __init__(self, V: fem.FunctionSpace) -> None:
        self._V = V
        element = basix.ufl.quadrature_element(V.mesh.basix_cell(), **quadrature(V))
        q = ufl.Coefficient(ufl.FunctionSpace(V.mesh.ufl_domain(), element))
        with exclusive_form_cache(V.mesh.comm):
            options = {"scalar_type": np.float64}
            self._compiled = fem.compile_form(V.mesh.comm, reaction_form(V, q), options)
        geometry = V.mesh.ufl_domain().ufl_coordinate_element().basix_element
        self._to_points = geometry.tabulate(0, element.custom_quadrature()[0])[0, :, :, 0].T

    def add_to(self, matrix: la.MatrixCSR, q: Callable[[Array], Array]) -> None:
        """Add ∫ q u v over this rank's cells, for a function q of points of shape (3, count)."""
        mesh = self._V.mesh
        count = mesh.topology.index_map(mesh.topology.dim).size_local
        step = _POINTS_AT_ONCE // self._to_points.shape[1]
        axes = np.ascontiguousarray(mesh.geometry.x.T)
        for start in range(0, count, step):
            cells = np.arange(start, min(start + step, count), dtype=np.int32)
            points = axes.take(mesh.geometry.dofmaps[0][cells], axis=1) @ self._to_points
            values = q(points.reshape(3, -1)).reshape(len(cells), -1)
            form = kernel_form(self._compiled, self._V, cells)
            fem.assemble_matrix(matrix, form, coeffs={(fem.IntegralType.cell, 0): values})
