"""The posterior with a flow, against that on a fine mesh: `./run bench advection`."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.fem.boundary_conditions import BoundaryTerms
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import heading, report

# Whether the flow is an eddy, q, and the walls. The tag 1 marks where an oblique flow comes in.
FLOWS = {
    "Oblique, leaving through Neumann walls": (False, 0.0, {1: bf.Dirichlet()}),
    "Oblique, leaving through Dirichlet walls": (False, 0.0, bf.Dirichlet()),
    "A closed eddy, q = 0.3": (True, 0.3, bf.Dirichlet()),
    "A closed eddy, q = 0": (True, 0.0, bf.Dirichlet()),
}
# The cells along a side, the degree, and whether advection is stabilised.
MESHES = {
    "Degree 1 without SUPG": (32, 1, False),
    "Degree 1": (32, 1, True),
    "Degree 2": (16, 2, True),
    "Degree 3": (11, 3, True),
}


def _truth(x: Array) -> Array:
    return 0.5 + 2 * np.exp(-((x[0] - 0.3) ** 2 + (x[1] - 0.35) ** 2) / 0.03)


def _problem(
    flow: str, peclet: float, cells: int, degree: int, stabilised: bool, graded: bool = False
) -> tuple[bf.Space, bf.InverseProblem]:
    (is_eddy, q, walls), k = FLOWS[flow], 1 / (64 * peclet)
    square = mesh.create_unit_square(MPI.COMM_WORLD, cells, cells)
    if graded:
        square.geometry.x[:, :2] = np.sin(np.pi / 2 * square.geometry.x[:, :2]) ** 2
    inflow = mesh.locate_entities_boundary(square, 1, lambda x: x[:2].min(axis=0) < 1e-9)
    space = bf.Space(square, degree, facet_tags=mesh.meshtags(square, 1, inflow, 1))
    x, y = np.pi * ufl.SpatialCoordinate(square)
    eddy = ufl.as_vector([ufl.sin(x) * ufl.cos(y), -ufl.cos(x) * ufl.sin(y)])
    b = eddy if is_eddy else fem.Constant(square, [0.9, 0.43])
    if stabilised:
        A = space.advection_diffusion(diffusivity=k, velocity=b, q=q, walls=walls)
    else:
        u, v, numbers = ufl.TrialFunction(space.V), ufl.TestFunction(space.V), [k, q]
        k, q = fem.Constant(square, numbers)
        a = ufl.dot(ufl.grad(u), k * ufl.grad(v) + b * v) + q * u * v
        A = space.operator(a * ufl.dx(degree=4), BoundaryTerms(space.coefficients, walls).bcs)
    prior = bf.matern(space, range=0.5, smoothness=2, boundary="neumann")
    return space, bf.InverseProblem(A=A, prior=prior, solver="low-rank", method="direct")


def _errors(flow: str, peclet: float) -> list[str]:
    """For each mesh, the largest error of the mean in units of the sd."""
    rng = np.random.default_rng(0)
    sensors, points = rng.uniform(0.08, 0.9, (30, 2)), rng.uniform(0.05, 0.95, (40, 2))
    models = [_problem(flow, peclet, 48, 3, True, graded=True)]
    models += [_problem(flow, peclet, *each) for each in MESHES.values()]
    values = bf.evaluate(models[0][1].forward(_truth), sensors)
    fine, *coarse = (
        problem.condition(bf.Sensors(space, sensors, values, 0.02 * abs(values).max())).at(points)
        for space, problem in models
    )
    return [f"{np.abs((each.mean - fine.mean) / fine.sd).max():.2f}" for each in coarse]


def advection() -> None:
    """Print the table."""
    heading("The error of the mean in sd, for cell Péclet numbers of 10 and 1,000", "Flow", *MESHES)
    for flow in FLOWS:
        report(flow, *map("; ".join, zip(_errors(flow, 10), _errors(flow, 1000), strict=True)))
