"""The weak form of −∇·(diffusivity ∇z) + velocity·∇z + q z = u + source."""

import warnings

import ufl
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.errors import ModelWarning
from bayes_fem.fem import forms
from bayes_fem.fem.boundary_conditions import BoundaryTerms, Walls
from bayes_fem.fem.coefficients import Expression, Scalar, Tensor
from bayes_fem.fem.elements import FiniteElements


def advection_diffusion_forms(
    space: FiniteElements,
    diffusivity: Tensor,
    velocity: Tensor | None,
    q: Scalar,
    walls: Walls,
    source: Scalar | None,
) -> tuple[ufl.Form, list[fem.DirichletBC], ufl.Form | None]:
    """The bilinear form, the Dirichlet conditions and the known source. Collective.

    The arguments are those of `Space.advection_diffusion`.
    """
    V, given = space.V, space.coefficients
    u, v, dx = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.dx(**forms.quadrature(V))
    terms, tensor = BoundaryTerms(given, walls), given.diffusivity(diffusivity)
    a = forms.stiffness_form(V, tensor) + given.scalar(q, "q", above=-1e-300) * u * v * dx
    if velocity is not None:
        flow = given.vector(velocity, "the velocity")
        a += ufl.dot(flow, forms.along_mesh(ufl.grad(u), V.mesh)) * v * dx
        _warn_of_oscillations(space, flow, tensor)
    known = terms.linear + (0 if source is None else given.scalar(source, "the source") * v * dx)
    return a + terms.bilinear, terms.bcs, known if isinstance(known, ufl.Form) else None


def _warn_of_oscillations(space: FiniteElements, flow: Expression, tensor: Expression) -> None:
    cellwise = fem.functionspace(space.mesh, ("DG", 0))
    v, dx = ufl.TestFunction(cellwise), ufl.dx(**forms.quadrature(space.V))
    speed_over_diffusion = ufl.sqrt(ufl.dot(flow, flow)) * space.dimension / ufl.tr(tensor)
    integral, volume = (
        fem.assemble_vector(forms.compiled(each * v * dx, space.comm)).array
        for each in (speed_over_diffusion, 1)
    )
    cells = space.coefficients.cells(None)
    places = cellwise.dofmap.list[cells, 0]
    rates = integral[places] / volume[places] / (2 * space.degree)
    peclet = rates * space.mesh.h(space.dimension, cells)
    worst, fastest = (
        space.comm.allreduce(each.max(initial=0), op=MPI.MAX) for each in (peclet, rates)
    )
    if worst > 2:
        warnings.warn(
            f"the mesh is too coarse for the flow (cell Péclet number {worst:.2g}), so the state "
            f"may oscillate: cells of size {1 / fastest:.2g} would do",
            ModelWarning,
            stacklevel=6,
        )
