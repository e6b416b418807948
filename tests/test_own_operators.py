"""Multigrid for an A that does not share the prior's A0, against dense formulas."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.fem import pde
from bayes_fem.linalg.options import SolverOptions

pytestmark = [pytest.mark.parallel, pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")]
CELLS = 28


def diffusion(u, v):
    return ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx


FORMS = {
    "flow": lambda u, v, x: diffusion(u, v) + 12 * u.dx(0) * v * ufl.dx + u * v * ufl.ds,
    "layers": lambda u, v, x: (
        ufl.conditional(x[0] > 0.5, 30.0, 1.0) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx
        + u * v * ufl.dx
    ),
    "waves": lambda u, v, x: diffusion(u, v) - 30 * u * v * ufl.dx,
    "mass": lambda u, v, x: u * v * ufl.dx,
    "negated": lambda u, v, x: -diffusion(u, v) - u * v * ufl.dx,
}


def form_on(V, name):
    return FORMS[name](ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(V.mesh))


def dense_answer(name, sensors, values, lam):
    """The nodes, and there the mean and its state."""
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, CELLS, CELLS), ("Lagrange", 1))
    u, v, nodes = ufl.TrialFunction(V), ufl.TestFunction(V), V.tabulate_dof_coordinates()[:, :2]
    A, K, M = (
        fem.assemble_matrix(fem.form(each)).to_dense()
        for each in (form_on(V, name), diffusion(u, v), u * v * ufl.dx)
    )
    inside = np.abs(nodes - 0.5).max(axis=1) < 0.499
    K, forward = K[inside][:, inside], np.linalg.solve(A, M[:, inside])
    seen = forward[np.linalg.norm(sensors[:, None] - nodes, axis=-1).argmin(axis=1)]
    spread = np.linalg.solve(K, M[inside][:, inside] @ np.linalg.solve(K, seen.T))
    mean = np.zeros(len(nodes))
    mean[inside] = spread @ np.linalg.solve(seen @ spread + lam * np.eye(len(seen)), values)
    return nodes, mean, forward @ mean[inside]


@pytest.mark.parametrize(
    ("name", "lam", "iterates"),
    [
        ("flow", 1e-5, True),
        ("layers", 1e-6, True),
        ("waves", 1e-4, True),
        ("flow", 1e-14, False),
        ("mass", 1e-2, None),
        ("negated", 1e-5, False),
    ],
)
def test_the_mean_and_the_forward_map(name, lam, iterates, monkeypatch):
    rng = np.random.default_rng(0)
    points = np.unique(rng.integers(1, CELLS, (80, 2)), axis=0) / CELLS
    values = np.sin(3 * points[:, 0]) * points[:, 1] + 0.01 * rng.standard_normal(len(points))
    nodes, mean, state = dense_answer(name, points, values, lam)

    space = bf.Space(mesh.create_unit_square(MPI.COMM_WORLD, CELLS, CELLS))
    # On a mesh this small the operator would be factorised as soon as it is made.
    monkeypatch.setattr(pde, "_ROUGH", SolverOptions(1e-3, "iterative"))
    monkeypatch.setattr(pde, "_EXACT", SolverOptions(1e-12, "iterative"))
    A, prior = space.operator(form_on(space.V, name)), bf.Gaussian(space.laplacian() ** -2)
    problem = bf.InverseProblem(A=A, prior=prior, method="iterative", solver="block-multigrid")
    posterior = problem.condition(bf.Sensors(space, points, values), n=1 / lam)
    assert iterates in (None, posterior.iterations > 4)
    for found, exact in ((posterior.mean, mean), (problem.forward(posterior.mean), state)):
        assert np.linalg.norm(bf.evaluate(found, nodes) - exact) < 2e-6 * np.linalg.norm(exact)


def test_a_solve_that_moves_to_a_finer_level_keeps_its_accuracy():
    """Stretched cells and a nearly singular A hide a large error behind a small residual."""
    box = mesh.create_unit_cube(MPI.COMM_WORLD, 13, 13, 13, mesh.CellType.hexahedron)
    box.geometry.x[:] = (100**box.geometry.x - 1) / 99
    space = bf.Space(box)
    A = space.advection_diffusion(velocity=[-2.7, 3.2, -3.5], q=0.1, walls=bf.Neumann(1.0))
    prior = bf.matern(space, range=0.24, sd=0.01, smoothness=0.5)
    iterated, factorised = (
        bf.InverseProblem(A=A, prior=prior, method=method) for method in ("iterative", "direct")
    )
    y = factorised.simulate(lambda x: np.prod(np.sin(np.pi * x), axis=0), n=1e6, seed=0)
    found, exact = (each.condition(y, n=1e6).mean for each in (iterated, factorised))
    assert space.norm(found - exact) < 1e-6 * space.norm(exact)


def test_a_singular_operator_is_refused_on_a_mesh_too_large_to_factorise_first():
    space = bf.Space(mesh.create_unit_square(MPI.COMM_WORLD, 160, 160))
    with pytest.raises(bf.InputError, match="singular"):
        space.advection_diffusion(walls=bf.Neumann(), velocity=[1.0, 0.0])
