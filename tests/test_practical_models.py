"""Matérn priors, walls, the user's own PDE, trends and correlated errors."""

import numpy as np
import pytest
import ufl
from dense import Dense, box, relative_error
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.linalg import eigh
from scipy.special import gamma, kv
from scipy.stats import multivariate_normal

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

LEFT, RIGHT, EAST = 1, 2, 7


def tagged_square(count, degree=1, comm=MPI.COMM_WORLD):
    domain = box("triangle", count, comm, warp=lambda x: x)
    sides = [
        mesh.locate_entities_boundary(domain, 1, lambda x, at=at: np.isclose(x[0], at))
        for at in (0, 1)
    ]
    facets, marks = np.concatenate(sides), np.repeat([LEFT, RIGHT], [len(s) for s in sides])
    order = np.argsort(facets)
    cells = mesh.locate_entities(domain, 2, lambda x: x[0] > 0.5 - 1e-9)
    return bf.Space(
        domain,
        degree,
        cell_tags=mesh.meshtags(domain, 2, cells, EAST),
        facet_tags=mesh.meshtags(domain, 1, facets[order], marks[order].astype(np.int32)),
    )


def prior_covariance(prior, centre, points):
    """A very noisy sensor leaves the prior as it is, but for a mean in the shape of its kernel."""
    problem = bf.InverseProblem(prior=prior)
    readings = bf.Sensors(problem.space, [centre], [1.0], sd=1e4)
    posterior = problem.condition(readings)
    return 1e8 * bf.evaluate(posterior.mean, points), posterior


@pytest.mark.parametrize(
    ("cell", "nu"),
    [("interval", 1.5), ("interval", 0.9), ("quadrilateral", 1), ("quadrilateral", 1.5)],
)
def test_the_matern_prior_has_the_matern_covariance_and_its_variance_up_to_the_wall(cell, nu):
    space = bf.Space(box(cell, 100 if cell == "interval" else 20, width=50.0, warp=lambda x: x), 3)
    d, distances = space.dimension, np.array([2.5, 5, 10, 15])
    points = 25 + np.outer(distances, np.eye(d)[0])
    kernel, posterior = prior_covariance(
        bf.matern(space, range=15, sd=2, smoothness=nu), [25] * d, points
    )
    scaled = np.sqrt(8 * nu) / 15 * distances
    assert kernel == pytest.approx(
        4 * 2 ** (1 - nu) / gamma(nu) * scaled**nu * kv(nu, scaled), 0.01
    )
    sd = posterior.at(25 - np.outer([0, 15, 20, 22.5, 25], np.eye(d)[0])).sd
    assert sd[0] == pytest.approx(2, 0.01)
    assert sd == pytest.approx(2, 0.055)


def test_walls_by_tag_and_anisotropy():
    space = tagged_square(24, 2)
    prior = bf.matern(
        space,
        range=0.15,
        boundary={LEFT: "neumann", RIGHT: "dirichlet"},
        anisotropy=[[4, 0], [0, 1]],
    )
    kernel, posterior = prior_covariance(prior, [0.5, 0.5], [[0.75, 0.5], [0.5, 0.625]])
    assert kernel[0] == pytest.approx(kernel[1], 0.02)
    sd = posterior.at([[0.5, 0.5], [0, 0.5], [1, 0.5], [0.5, 0]]).sd
    assert sd == pytest.approx([1, np.sqrt(2), 0, 1], 0.04)


@pytest.mark.parallel
def test_advection_diffusion_reproduces_a_manufactured_solution():
    space = tagged_square(4, 2)
    x = ufl.SpatialCoordinate(space.mesh)
    # z = 1 + x² has no flux through the top and bottom; z' = 2 at the right wall, where z = 2.
    A = space.advection_diffusion(
        diffusivity=3.0,
        velocity=[lambda x: x[1], 1.0],
        q={EAST: 2.0, "others": 2.0},
        walls={LEFT: bf.Dirichlet(1.0), RIGHT: bf.Robin(5.0, 3 * 2 + 5 * 2)},
        source=2 * x[0] * x[1],
    )
    problem = bf.InverseProblem(A=A, prior=bf.matern(space, range=1.0))
    points = np.random.default_rng(0).uniform(size=(9, 2))
    state = problem.forward(-6 + 2 * (1 + x[0] ** 2))
    assert bf.evaluate(state, points) == pytest.approx(1 + points[:, 0] ** 2, 1e-10)


def test_diffusivity_by_tag_gives_the_flux_of_two_layers():
    space = tagged_square(6)
    walls = {LEFT: bf.Dirichlet(0.0), RIGHT: bf.Dirichlet(1.0)}
    A = space.advection_diffusion(diffusivity={EAST: 3.0, "others": 1.0}, walls=walls)
    assert bf.evaluate(A.particular_solution, [[0.5, 0.3]]) == pytest.approx(0.75)


class Plume:
    """A flow with a source and boundary values, a prior with a mean and other walls, a trend."""

    def __init__(self, alpha, correlated):
        dense = self.dense = Dense("triangle", 8, warp=lambda x: x)
        rng = np.random.default_rng(0)
        self.points, self.values = rng.uniform(size=(30, 2)), 5 + rng.normal(size=30) / 10
        self.sd, self.X = rng.uniform(0.01, 0.03, 30), self.covariates(self.points)
        gaps = np.linalg.norm(self.points[:, None] - self.points, axis=2)
        self.correlation = np.exp(-gaps / 0.2) if correlated else None
        self.alpha, self.nodes = alpha, dense.all_nodes[:, :2]

        u, v = ufl.TrialFunction(dense.V), ufl.TestFunction(dense.V)
        self.mass, free = dense.whole_mass, self.nodes[:, 0] > 1e-9
        A = dense._assemble(self.form(dense.V))
        inverse = np.zeros_like(A)
        inverse[np.ix_(free, free)] = np.linalg.inv(A[np.ix_(free, free)])
        self.F, wall = inverse @ self.mass, 2.0 * ~free
        self.u0 = self.nodes[:, 1]
        self.z0 = wall + inverse @ (self.mass @ (3 + self.u0) - A @ wall)
        K = dense._assemble(ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx) + 10 * self.mass
        values, modes = eigh(K, self.mass)
        self.C0 = 400 * modes * values**-alpha @ modes.T
        self.G = self.readings(self.points)

    @staticmethod
    def form(V):
        u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        return (0.2 * ufl.inner(ufl.grad(u), ufl.grad(v)) + (u.dx(0) + 0.5 * u.dx(1)) * v) * ufl.dx

    @staticmethod
    def covariates(points):
        return np.column_stack([np.ones(len(points)), 1e4 + points[:, 1]])

    def readings(self, points):
        function, columns = fem.Function(self.dense.V), []
        for unit in np.eye(len(self.nodes)):
            function.x.array[:] = unit
            columns.append(bf.evaluate(function, points))
        return np.transpose(columns)

    def problem(self, solver=None):
        space = self.dense.space
        inlet = fem.locate_dofs_geometrical(space.V, lambda x: x[0] < 1e-9)
        source = 3 * ufl.TestFunction(space.V) * ufl.dx
        A = space.operator(self.form(space.V), [fem.dirichletbc(2.0, inlet, space.V)], source)
        A0 = space.laplacian(walls=bf.Neumann(), reaction=10.0)
        prior = bf.Gaussian(A0**-self.alpha, mean=lambda x: x[1])
        return bf.InverseProblem(A=A, prior=prior, solver=solver)

    def posterior(self, solver=None):
        sensors = bf.Sensors(
            self.dense.space,
            self.points,
            self.values,
            self.sd,
            correlation=self.correlation,
            covariates=self.X,
        )
        return self.problem(solver).condition(sensors, tau=20.0)

    def expected(self):
        """The mean and covariance of (u, β), and the log evidence."""
        errors = np.outer(self.sd, self.sd) * (
            np.eye(30) if self.correlation is None else self.correlation
        )
        centred = self.X - [0, 1e4]
        H, y = np.hstack([self.G @ self.F, centred]), self.values - self.G @ self.z0
        precision = H.T @ np.linalg.solve(errors, H)
        precision[:-2, :-2] += np.linalg.inv(self.C0)
        covariance = np.linalg.inv(precision)
        mean = covariance @ H.T @ np.linalg.solve(errors, y)
        total = H[:, :-2] @ self.C0 @ H[:, :-2].T + errors
        evidence = multivariate_normal(cov=total).logpdf(y - centred @ mean[-2:])
        return (
            mean,
            covariance,
            evidence + np.linalg.slogdet(2 * np.pi * covariance[-2:, -2:])[1] / 2,
        )


# The power of the prior, and whether the errors are correlated.
MODELS = {"block-factors": (2, False), "low-rank": (1.6, True), "general": (2, True)}


@pytest.mark.parallel
@pytest.mark.parametrize("solver", MODELS)
def test_a_model_with_everything_agrees_with_dense_formulas(solver):
    plume = Plume(*MODELS[solver])
    posterior, (mean, covariance, evidence) = plume.posterior(solver), plume.expected()
    C, F = covariance[:-2, :-2], plume.F
    assert relative_error(bf.evaluate(posterior.mean, plume.nodes), plume.u0 + mean[:-2]) < 1e-7
    assert (
        relative_error(bf.evaluate(posterior.state, plume.nodes), plume.z0 + F @ mean[:-2]) < 1e-7
    )
    assert posterior.coefficients.mean[1] == pytest.approx(mean[-1], 1e-6)
    assert posterior.coefficients.sd[1] == pytest.approx(np.sqrt(covariance[-1, -1]), 1e-6)

    points = np.array([[0.3, 0.6], [0.02, 0.1]])
    seen = np.hstack([plume.readings(points) @ F, plume.covariates(points) - [0, 1e4]])
    predicted = posterior.at(points, of="state", covariates=plume.covariates(points))
    assert predicted.mean == pytest.approx(plume.readings(points) @ plume.z0 + seen @ mean, 1e-7)
    assert predicted.sd**2 == pytest.approx(np.diag(seen @ covariance @ seen.T), 1e-6)
    total = posterior.functional(ufl.TestFunction(plume.dense.space.V) * ufl.dx)
    weights = plume.mass.sum(axis=0)
    assert (total.mean, total.sd**2) == pytest.approx(
        (weights @ (plume.u0 + mean[:-2]), weights @ C @ weights), 1e-6
    )

    for of, expected in (("u", C), ("state", F @ C @ F.T)):
        sd = bf.evaluate(posterior.std(of=of).value, plume.nodes)
        assert sd**2 == pytest.approx(np.diag(expected), 1e-6, 1e-15)
    again = posterior.at(points, of="state", covariates=plume.covariates(points))
    nodes = np.array([[0.25, 0.5], [0, 0.5]])
    with_trend = posterior.std(of="state", covariates=[1.0, lambda x: 1e4 + x[1]]).value
    expected = posterior.at(nodes, of="state", covariates=plume.covariates(nodes)).sd
    assert bf.evaluate(with_trend, nodes) == pytest.approx(expected, 1e-6)
    assert again.sd == pytest.approx(predicted.sd, 1e-6)
    assert posterior.trace().value == pytest.approx(np.sum(C * plume.mass), 1e-6)
    assert posterior.log_evidence().value == pytest.approx(evidence, 1e-7)
    assert bf.evaluate(posterior.band(of="state")[0].value, [[0, 0.4]]) == pytest.approx(2)
    draws = posterior.sample(400, seed=1).at(points)
    at_points = posterior.at(points)
    assert draws.mean(axis=0) == pytest.approx(at_points.mean, abs=4 * at_points.sd.max() / 20)
    assert draws.std(axis=0) == pytest.approx(at_points.sd, 0.14)


@pytest.mark.parallel
def test_a_region_sees_the_field_on_its_cells_only():
    dense = Dense("triangle", 6, 2, warp=lambda x: x)
    A0, y = dense.space.laplacian(), lambda x: x[0] * x[1] / 50
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    data = dense.space.region(lambda x: x[0] > 0.5).observing(y)
    x, v = ufl.SpatialCoordinate(dense.mesh), ufl.TestFunction(dense.V)
    inside = ufl.conditional(x[0] > 0.5, 1, 0) * ufl.TrialFunction(dense.V) * v * ufl.dx
    rows = dense.operator(-1) @ dense.modes.T @ dense._assemble(inside)[dense.free]
    B = rows[:, dense.free] @ dense.modes @ dense.operator(-1) + 1e-8 * dense.operator(2)
    mean = np.linalg.solve(B, rows @ y(dense.all_nodes.T))
    assert relative_error(dense.of(problem.condition(data, n=1e8).mean), mean) < 1e-7


def test_the_laplacian_as_a_form_of_ones_own_gives_the_same_posterior():
    space = bf.Space(box("triangle", 12))
    A0, points = space.laplacian(), [[0.3, 0.4], [0.7, 0.9]]
    both = [
        bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-2)).condition(lambda x: x[0] / 50, n=1e8)
        for A in (A0 + 3, space.advection_diffusion(q=3.0))
    ]
    fast, general = ([*p.at(points).mean, *p.at(points).sd, p.log_normaliser().value] for p in both)
    assert general == pytest.approx(fast, 1e-7)


def test_simulated_errors_have_the_given_correlation():
    space = bf.Space(box("interval", 8))
    problem = bf.InverseProblem(prior=bf.matern(space, range=1.0, smoothness=0.5))
    sensors = bf.Sensors(space, [0.2, 0.7], sd=[1, 3], correlation=[[1, 0.8], [0.8, 1]])
    draws = [problem.simulate(0.0, seed=seed, sensors=sensors).values for seed in range(300)]
    assert np.cov(np.transpose(draws)) == pytest.approx(np.array([[1, 2.4], [2.4, 9]]), 0.25)


REFUSED = {
    "A is singular": lambda s: s.advection_diffusion(velocity=[1, 0], walls=bf.Neumann()),
    "A0 is singular": lambda s: s.laplacian(walls=bf.Neumann()),
    "take no values": lambda s: s.laplacian(walls=bf.Dirichlet(1.0)),
    "no facet tag 9": lambda s: s.laplacian(walls={9: bf.Dirichlet()}),
    "not given on all cells": lambda s: s.laplacian(diffusivity={EAST: 2.0}),
    "diffusivity falls to": lambda s: s.laplacian(diffusivity=lambda x: x[0] - 0.2),
    "positive definite 2 × 2": lambda s: bf.matern(s, range=1, anisotropy=[[1, 2], [2, 1]]),
    "range must be": lambda s: bf.matern(s, range=0),
    "boundary must be one of": lambda s: bf.matern(s, range=1, boundary="open"),
    "2 component": lambda s: s.advection_diffusion(velocity=[1.0]),
    "bilinear": lambda s: s.operator(ufl.TestFunction(s.V) * ufl.dx),
    "no cells": lambda s: s.region(lambda x: x[0] > 2),
    "ones on its diagonal": lambda s: bf.Sensors(s, [[0.5, 0.5]], correlation=[[2]]),
    "tell the 2 covariates apart": lambda s: bf.InverseProblem(
        prior=bf.matern(s, range=1)
    ).condition(bf.Sensors(s, np.full((3, 2), 0.5), [1, 2, 3], 1, covariates=np.ones((3, 2)))),
}


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("cause", "count"),
    [*((cause, 6) for cause in REFUSED), ("A is singular", 60), ("A0 is singular", 60)],
)
def test_bad_models_name_their_cause(cause, count):
    with pytest.raises(bf.InputError, match=cause):
        REFUSED[cause](tagged_square(count))


def test_a_mesh_that_is_too_coarse_is_reported_with_the_size_that_would_do(recwarn):
    space = tagged_square(10)
    A0 = space.laplacian()
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    problem.condition(0.01, n=1e6)
    assert not recwarn.list
    with pytest.warns(bf.ModelWarning, match=r"noise level.* 0\.009\d may do"):
        problem.condition(0.01, n=1e16)
    with pytest.warns(bf.ModelWarning, match=r"range of the prior.* 0\.02 may do"):
        bf.InverseProblem(prior=bf.matern(space, range=0.1)).condition(
            bf.Sensors(space, [[0.5, 0.5]], [1], 1)
        )
