"""The weak form of −∇·(diffusivity ∇z) + velocity·∇z + q z = u + source."""

import warnings
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.errors import ModelWarning
from bayes_fem.fem import forms
from bayes_fem.fem.boundary_conditions import BoundaryTerms, Walls
from bayes_fem.fem.coefficients import Expression, Scalar, Tensor
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.loads import RightSide
from bayes_fem.fem.upwinding import Upwinding, cell_means, cellwise, crossing_rate

_LARGEST_RESOLVED_PECLET = 2.0


def advection_diffusion_forms(
    space: FiniteElements,
    diffusivity: Tensor,
    velocity: Tensor | None,
    q: Scalar,
    walls: Walls,
    source: Scalar | None,
    varies: bool = False,
) -> tuple[ufl.Form, list[fem.DirichletBC], Any]:
    """The bilinear form, the Dirichlet conditions and the `RightSide`, stabilised. Collective.

    The arguments are those of `Space.advection_diffusion`. With `varies` the coefficients hold an
    unknown, so the stabilisation must follow them and have a derivative.
    """
    V, given = space.V, space.coefficients
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    terms, tensor = BoundaryTerms(given, walls), given.diffusivity(diffusivity)
    reaction = given.scalar(q, "q", above=-1e-300)
    flow = None if velocity is None else given.vector(velocity, "the velocity")
    dx = ufl.dx(**forms.quadrature_for(V, tensor, reaction, *([] if flow is None else [flow])))
    a, test, added_load = forms.stiffness_form(V, tensor) + reaction * u * v * dx, v, None
    if flow is not None:
        upwinding = Upwinding(V, tensor, flow, reaction, varies)
        a += ufl.dot(flow, forms.along_mesh(ufl.grad(u), V.mesh)) * v * dx
        a += upwinding.residual * upwinding.test * dx
        test, added_load = v + upwinding.test, u * upwinding.test * dx
        worst = space.comm.allreduce(upwinding.peclet.max(initial=0), op=MPI.MAX)
        if worst > _LARGEST_RESOLVED_PECLET and terms.dirichlet_measure is not None:
            _warn_of_outflow_layer(space, flow, tensor, terms.dirichlet_measure)
    known = terms.linear
    if source is not None:
        known += given.scalar(source, "the source") * test * ufl.dx(**forms.quadrature(V))
    right_side = RightSide(known if isinstance(known, ufl.Form) else None, added_load)
    return a + terms.bilinear, terms.bcs, right_side


def _warn_of_outflow_layer(
    space: FiniteElements, flow: Expression, tensor: Expression, walls: ufl.Measure
) -> None:
    """Upwinding keeps an unresolved layer to the cells at its wall, but there it is wrong."""
    mesh, dimension = space.mesh, flow.ufl_shape[0]
    # Coefficients that are known only at quadrature points have no values on a facet.
    entries = [flow[i] for i in range(dimension)]
    entries += [tensor[index] for index in np.ndindex(dimension, dimension)]
    means = cell_means(space.V, entries, ufl.dx)
    flow = cellwise(mesh, means[:, :dimension])
    tensor = cellwise(mesh, means[:, dimension:].reshape(-1, dimension, dimension))
    normal = forms.along_mesh(ufl.FacetNormal(mesh), mesh)
    outflow = ufl.max_value(ufl.dot(flow, normal), 0) / ufl.dot(normal, tensor * normal)
    across = outflow / crossing_rate(mesh, normal)
    rates = cell_means(space.V, [across, outflow], walls) / (2 * space.degree)
    worst, fastest = space.comm.allreduce(rates.max(axis=0, initial=0), op=np.maximum)
    if worst > _LARGEST_RESOLVED_PECLET:
        warnings.warn(
            "the flow leaves through a Dirichlet wall, where the state has a layer within one cell "
            f"(cell Péclet number {worst:.2g}). Do not read the state in the cells next to that "
            "wall, even where u is accurate; if you need it, use a Neumann wall, or cells of size "
            f"{1 / fastest:.2g} there",
            ModelWarning,
            stacklevel=6,
        )
