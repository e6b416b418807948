"""Stabilised advection: against closed forms, and its load in every solver."""

import numpy as np
import pytest
import ufl
from dense import CELLS, box, relative_error
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.linalg import eigh
from scipy.stats import multivariate_normal

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.forward import InverseOperator

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


def even(cell, count, degree=1, width=1.0, **more):
    return bf.Space(box(cell, count, width=width, warp=lambda x: x), degree, **more)


def layer(x, k):
    """The solution of −k z″ + z′ = 1 that vanishes at 0 and 1."""
    return x - np.exp((x - 1) / k) * np.expm1(-x / k) / np.expm1(-1 / k)


@pytest.mark.parallel
@pytest.mark.parametrize("peclet", [0.1, 1.9, 10, 1000])
@pytest.mark.parametrize(("length", "speed"), [(1, 1), (1e-6, 1e-9), (1e5, 1e3)])
def test_degree_1_is_exact_at_the_nodes_in_any_units(peclet, length, speed):
    space, k, x = even("interval", 20, width=length), 1 / (40 * peclet), np.linspace(0, 1, 21)
    rate = speed / length
    A = space.advection_diffusion(diffusivity=k * length * speed, velocity=[speed], source=rate / 4)
    state = bf.InverseProblem(A=A, prior=bf.matern(space, range=length)).forward(0.75 * rate)
    assert bf.evaluate(state, length * x) == pytest.approx(layer(x, k), abs=1e-8)


@pytest.mark.parametrize("degree", [2, 3])
@pytest.mark.parametrize("peclet", [0.1, 3, 10, 1000])
def test_an_outflow_layer_stays_at_its_wall(degree, peclet):
    space, k, x = even("interval", 20, degree), 1 / (40 * peclet), np.linspace(0, 0.85, 100)
    A = space.advection_diffusion(diffusivity=k, velocity=[1.0], source=1.0)
    assert bf.evaluate(A.particular_solution, x) == pytest.approx(layer(x, k), abs=5e-4)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("peclet", [0.1, 1.9, 10, 1000])
def test_the_posterior_is_that_of_the_green_function(degree, peclet):
    k, points, sd = 1 / (80 * peclet), np.linspace(0.05, 0.92, 20), 0.01
    s = (np.arange(1000) + 0.5) / 1000
    x, values = points[:, None], layer(points, k)
    green = np.expm1(-np.minimum(x, s) / k) * np.expm1((np.maximum(x, s) - 1) / k)
    green *= np.exp(np.minimum(x - s, 0) / k) / -np.expm1(-1 / k) / len(s)

    def covariance(a, b):
        waves = np.pi * np.arange(1, 200)
        variances = 2e3 / (waves**2 + 50) ** 2
        return np.sin(np.outer(a, waves)) * variances @ np.sin(np.outer(waves, b))

    links = covariance(points, s) @ green.T
    gain = links @ np.linalg.inv(green @ covariance(s, s) @ green.T + sd**2 * np.eye(20))
    expected_sd = np.sqrt(np.diag(covariance(points, points)) - np.vecdot(gain, links))

    space = even("interval", 40, degree)
    A = space.advection_diffusion(diffusivity=k, velocity=[1.0])
    problem = bf.InverseProblem(A=A, prior=bf.Gaussian(1e3 * (space.laplacian() + 50) ** -2))
    found = problem.condition(bf.Sensors(space, points, values, sd)).at(points)
    assert np.abs((found.mean - gain @ values) / expected_sd).max() < 0.1
    # With or without a flow, degree 1 drops some variance between its nodes.
    assert found.sd == pytest.approx(expected_sd, 0.08 if degree == 1 else 0.02)


@pytest.mark.parametrize(
    ("cell", "degree"),
    [("triangle", 3), ("quadrilateral", 2), ("tetrahedron", 2), ("hexahedron", 1)],
)
def test_a_solution_in_the_space_is_found_whatever_the_coefficients(cell, degree):
    """The flow stops in half of the box, and the diffusivity is a matrix that varies."""
    space, d = bf.Space(box(cell, 3), degree), CELLS[cell][0]
    x = ufl.SpatialCoordinate(space.mesh)
    z = (1 + x[0] - 2 * x[1] + x[d - 1]) ** degree
    k = 1e-2 * ufl.as_matrix(np.eye(d) + 0.4) * (1 + x[0] * (degree > 1))
    speed = ufl.max_value(x[0] - 0.4, 0)
    flow = speed * ufl.as_vector([9, -5, 3][:d])
    u = 1 + x[1]
    source = -ufl.div(k * ufl.grad(z)) + ufl.dot(flow, ufl.grad(z)) + 2 * z - u
    A = space.advection_diffusion(
        diffusivity=k, velocity=flow, q=2.0, walls=bf.Dirichlet(z), source=source
    )
    state = bf.InverseProblem(A=A, prior=bf.Gaussian(space.laplacian() ** -2)).forward(u)
    assert space.norm(state - z) < 1e-7 * space.norm(z)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize(("size", "loss"), [(1.0, 0.1), (1e-6, 0.55)])
def test_the_order_is_full_with_diffusion_and_falls_by_at_most_a_half_without(degree, size, loss):
    errors = []
    for count in (8, 16):
        space = bf.Space(box("triangle", count), degree)
        x, scale = ufl.SpatialCoordinate(space.mesh), fem.Constant(space.mesh, size)
        z, flow = ufl.sin(2 * x[0] + x[1]), ufl.as_vector([2 + x[1], 1 - x[0]])
        source = ufl.dot(flow, ufl.grad(z)) - scale * ufl.div(ufl.exp(x[0]) * ufl.grad(z))
        state = space.advection_diffusion(
            diffusivity=lambda x: size * np.exp(x[0]),
            velocity=[lambda x: 2 + x[1], lambda x: 1 - x[0]],
            walls=bf.Dirichlet(z),
            source=source,
        ).particular_solution
        errors.append(fem.assemble_scalar(fem.form((state - z) ** 2 * ufl.dx(degree=10))) ** 0.5)
    assert np.log2(errors[0] / errors[1]) > degree + 1 - loss


class Channel:
    """SUPG written out for squares and a flow along x, with dense matrices on every rank."""

    COUNT, K, Q = 14, 2e-3, 0.5

    def __init__(self, mass):
        self.space = even("quadrilateral", self.COUNT, mass=mass)
        own = box("quadrilateral", self.COUNT, MPI.COMM_SELF, warp=lambda x: x)
        V = fem.functionspace(own, ("Lagrange", 1))
        u, v, self.nodes = ufl.TrialFunction(V), ufl.TestFunction(V), V.tabulate_dof_coordinates()
        self.nodes = self.nodes[:, :2]
        peclet = 1 / (2 * self.COUNT * self.K)
        tau = (1 / np.tanh(peclet) - 1 / peclet) / (2 * self.COUNT)
        M, K, flow, streamline = (
            fem.assemble_matrix(fem.form(each * ufl.dx)).to_dense()
            for each in (u * v, ufl.dot(ufl.grad(u), ufl.grad(v)), u.dx(0) * v, u.dx(0) * v.dx(0))
        )
        A = self.K * K + flow + tau * streamline + self.Q * (M + tau * flow.T)
        M = np.diag(M.sum(axis=1)) if mass == "lumped" else M
        free = np.abs(self.nodes - 0.5).max(axis=1) < 0.499
        self.F = np.zeros_like(M)
        self.F[free] = np.linalg.solve(A[np.ix_(free, free)], (M + tau * flow.T)[free])
        values, modes = eigh(K + 10 * M, M)
        self.C0 = modes * values**-2.0 @ modes.T

    def problem(self, **options):
        A = self.space.advection_diffusion(diffusivity=self.K, velocity=[1.0, 0.0], q=self.Q)
        A0 = self.space.laplacian(walls=bf.Neumann(), reaction=10.0)
        return bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-2), **options)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("solver", "mass"),
    [
        ("block-factors", "consistent"),
        ("block-factors", "lumped"),
        ("block-multigrid", "consistent"),
        ("low-rank", "lumped"),
        ("general", "consistent"),
    ],
)
def test_every_solver_agrees_with_dense_algebra(solver, mass):
    model, rng = Channel(mass), np.random.default_rng(0)
    inside = np.flatnonzero(model.F.any(axis=1))
    chosen, y, sd = rng.choice(inside, 25, replace=False), rng.normal(size=25) / 100, 0.003
    seen, nodes = model.F[chosen], model.nodes
    total = seen @ model.C0 @ seen.T + sd**2 * np.eye(25)
    gain = model.C0 @ seen.T @ np.linalg.inv(total)
    C = model.C0 - gain @ seen @ model.C0

    problem = model.problem(solver=solver, rtol=1e-8)
    posterior = problem.condition(bf.Sensors(model.space, nodes[chosen], y, sd))
    assert relative_error(bf.evaluate(posterior.mean, nodes), gain @ y) < 1e-7
    assert relative_error(bf.evaluate(posterior.state, nodes), model.F @ gain @ y) < 1e-7
    for of, expected in (("u", np.diag(C)), ("state", np.diag(model.F @ C @ model.F.T))):
        assert posterior.at(nodes[inside[:3]], of=of).sd ** 2 == pytest.approx(
            expected[inside[:3]], 1e-6
        )
        if solver == "block-factors":
            found = bf.evaluate(posterior.std(of=of).value, nodes)
            assert found**2 == pytest.approx(expected, 1e-6, 1e-15)
    if solver in ("block-factors", "low-rank"):
        evidence = multivariate_normal(cov=total).logpdf(y)
        assert posterior.log_evidence().value == pytest.approx(evidence, 1e-7)
        draws = posterior.sample(400, seed=1).at(nodes[chosen])
        assert draws.std(axis=0) == pytest.approx(np.diag(C)[chosen] ** 0.5, 0.15)


@pytest.mark.parallel
@pytest.mark.parametrize("degree_of_u", [1, 2])
def test_the_adjoint_is_exact_and_keeps_the_velocity_that_it_was_built_with(degree_of_u):
    states = bf.Space(box("triangle", 6), 2)
    space = states if degree_of_u == 2 else bf.Space(states.mesh)
    speed = fem.Constant(states.mesh, 3.0)
    A = states.advection_diffusion(diffusivity=0.01, velocity=[speed, lambda x: x[0]])
    problem = bf.InverseProblem(A=A, prior=bf.Gaussian(space.laplacian() ** -2))
    u = space.interpolate(lambda x: x[0] * (1 - x[0]) * x[1] * (1 - x[1]))
    model = InverseOperator(A.frozen(), Affine(problem.prior.space))
    again = states.advection_diffusion(diffusivity=0.01, velocity=[3.0, lambda x: x[0]], source=u)
    speed.value = -1.0

    options, comm = SolverOptions(1e-10), space.comm
    F, vector = model.linearise(None, options), model.domain.vector(u)
    expected = model.range.vector(again.particular_solution)
    assert F.apply(vector) == pytest.approx(expected, abs=1e-11)
    assert model.range.vector(model.state(u, options)) == pytest.approx(expected, abs=1e-11)
    dual = np.random.default_rng(comm.rank).normal(size=len(expected))
    assert comm.allreduce(F.apply_adjoint(dual) @ vector) == pytest.approx(
        comm.allreduce(dual @ expected), 1e-8
    )


def test_a_strong_flow_is_factorised_from_the_start(caplog):
    space, points = even("triangle", 100), np.random.default_rng(0).uniform(size=(1000, 2))
    sensors = bf.Sensors(space, points, points[:, 0], 1.0)
    for diffusivity, solver in ((1.0, "block-multigrid"), (1e-4, "block-factors")):
        A = space.advection_diffusion(diffusivity=diffusivity, velocity=[0.8, -0.6])
        with caplog.at_level("INFO", "bayes_fem"):
            bf.InverseProblem(A=A, prior=bf.Gaussian(space.laplacian() ** -2)).condition(sensors)
        assert f"solving by {solver}" in caplog.text
        caplog.clear()


@pytest.mark.parallel
def test_only_an_unresolved_layer_at_a_dirichlet_outflow_is_reported(recwarn):
    domain = box("triangle", 10, warp=lambda x: x)
    right = mesh.locate_entities_boundary(domain, 1, lambda x: x[0] > 0.999)
    space = bf.Space(domain, facet_tags=mesh.meshtags(domain, 1, right, 1))
    open_end = {1: bf.Neumann(), "others": bf.Dirichlet()}
    space.advection_diffusion(diffusivity=1e-5, velocity=[1, 0], walls=open_end)
    space.advection_diffusion(diffusivity=0.05, velocity=[1, 0])
    assert not recwarn.list
    with pytest.warns(bf.ModelWarning, match=r"flow leaves.*number 5\).*size 0\.02 there"):
        space.advection_diffusion(diffusivity=0.01, velocity=[1, 0])
