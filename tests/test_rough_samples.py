"""The sd field and the trace for readings, as large meshes get them, against dense algebra."""

import math
from dataclasses import replace

import numpy as np
import pytest
import ufl
from dense import box
from mpi4py import MPI
from scipy import linalg

import bayes_fem as bf
from bayes_fem.model.batches import unit_vectors
from bayes_fem.posterior import rough_samples, variances
from bayes_fem.posterior.rough_samples import RoughSamples

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

POINTS = np.random.default_rng(0).uniform(size=(150, 2))


@pytest.fixture
def rough(monkeypatch):
    """Makes rough samples the only route, and gives a function that chooses their design."""

    def choose(is_stored):
        def made(equations, options, rtol, draws):
            return RoughSamples(equations, options, rtol, is_stored)

        monkeypatch.setattr(RoughSamples, "if_quicker", made)

    monkeypatch.setattr(variances.Variances, "_selected_inverse", None)
    monkeypatch.setattr("bayes_fem.posterior.sampled_variance._Sampler", None)
    monkeypatch.setattr("bayes_fem.posterior.covariance.Covariance.estimated_trace", None)
    return choose


def roots(posterior):
    """Rows whose outer products sum to the covariances of u and of the state, on one rank."""
    equations, options = posterior.equations, posterior.problem.options
    grid, C0 = equations.prior.operator.laplacian.pencil.grid, equations.prior.operator
    mu, modes = linalg.eigh(grid.stiffness.rows().toarray(), grid.mass.rows().toarray())
    u = (modes * np.sqrt(C0.symbol(mu) / equations.lam)).T
    states = equations.forward_map(options.with_rtol(1e-12).for_solves(1e4)).apply(u)
    seen = equations.readings.apply(states) * np.sqrt(equations.readings.weights)
    count = seen.shape[1]
    unseen = np.linalg.qr(np.vstack([seen, np.eye(count)]), "complete").Q[: len(u), count:].T
    return unseen @ u / posterior.n**0.5, unseen @ states / posterior.n**0.5


def conditioned(model, comm=MPI.COMM_WORLD, width=1.0):
    space = bf.Space(box("triangle", 28, comm, width))
    A0, x, points = space.laplacian(), ufl.SpatialCoordinate(space.mesh), width * POINTS
    matern, A = bf.matern(space, range=0.3 * width, smoothness=0.5), None
    prior, noise = matern, 0.05
    if model == "at nodes":
        points, noise = space.V.tabulate_dof_coordinates()[::9, :2], 1e-6
    elif model == "smooth cluster":
        prior, points, noise = bf.matern(space, range=1, smoothness=2.7), 0.4 + 0.15 * POINTS, 2e-3
    elif model == "noiseless cluster":
        A, prior, points, noise = A0, bf.Gaussian(A0**-2), 0.35 + 0.25 * POINTS, 1e-11
    elif model == "PDE":
        A, noise = A0 + (lambda x: 100 * x[0] / width**3), 3e-4 * width**2
    elif model == "contrast":
        inside = ufl.And(abs(x[0] - 0.5) < 0.2, x[1] < 0.4)
        A, noise = space.laplacian(diffusivity=ufl.conditional(inside, 1e5, 1.0)), 1e-5
    elif model == "fractional A":
        A, noise = A0**0.7 + 3, 1e-4
    elif model == "flow":
        A, noise = space.advection_diffusion(velocity=(20.0, 5.0)), 3e-4
    data = bf.Sensors(space, points, np.zeros(len(points)), noise)
    return bf.InverseProblem(A=A, prior=prior).condition(data)


@pytest.mark.parametrize(
    ("model", "width"),
    [
        *((name, 1.0) for name in ("at nodes", "smooth cluster", "noiseless cluster")),
        *((name, 1.0) for name in ("contrast", "fractional A", "flow")),
        ("PDE", 1e-7),
        ("PDE", 1e7),
    ],
)
def test_the_rough_model_has_nearly_the_same_sd_at_every_node(model, width):
    """Unit vectors in place of random signs and noise give its variances with no scatter."""
    posterior = conditioned(model, MPI.COMM_SELF, width)
    equations = posterior.equations
    maps = RoughSamples(equations, posterior.problem.options.for_solves(1e4), 0.015, True).model
    stored, nodes = rough_samples._Stored(maps), equations.space.size
    entries = nodes + len(equations.readings)
    units = unit_vectors(range(16 * math.ceil(entries / 16)), np.arange(entries))
    u = [maps.u(x) for x in stored.unexplained(units[:, :nodes].T.copy(), units[:, nodes:])]
    found = (
        maps.size * np.hstack(u, dtype=float),
        maps.state_size * np.hstack([*map(maps.state, u)]),
    )
    for columns, rows in zip(found, roots(posterior), strict=True):
        sd = np.linalg.norm(columns, axis=1) / posterior.n**0.5
        np.testing.assert_allclose(sd, np.linalg.norm(rows, axis=0), rtol=0.0075)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("model", "of", "is_stored"),
    [("Matérn", "u", True), ("Matérn", "u", False), ("PDE", "state", True), ("PDE", "u", False)],
)
def test_the_error_of_the_sd_is_honest(rough, model, of, is_stored):
    alone = conditioned(model, MPI.COMM_SELF)
    space = alone.equations.space_of(of)
    nodes = space.V.tabulate_dof_coordinates()[space.embedding.free, :2]
    exact = np.linalg.norm(roots(alone)[of == "state"], axis=0)
    rough(is_stored)
    sd = conditioned(model).std(of=of, rtol=0.06)
    values, errors = (bf.evaluate(field, nodes) for field in (sd.value, sd.error))
    assert not sd.exact
    assert (errors <= 0.06001 * values).all()
    assert np.sqrt(np.mean(((values - exact) / errors) ** 2)) == pytest.approx(1, abs=0.25)


@pytest.mark.parallel
@pytest.mark.parametrize(("model", "is_stored"), [("Matérn", False), ("PDE", True)])
def test_the_trace(rough, model, is_stored):
    alone = conditioned(model, MPI.COMM_SELF)
    rows = roots(alone)[0]
    exact = np.vdot(rows, alone.equations.space.apply_mass(rows))
    rough(is_stored)
    trace = conditioned(model).trace()
    assert 0 < trace.error <= 0.005 * trace.value
    assert trace.value == pytest.approx(exact, abs=3 * trace.error)


def test_small_problems_and_a_chosen_solver_keep_the_planned_solves(monkeypatch):
    posterior = conditioned("Matérn", MPI.COMM_SELF)
    equations, options = posterior.equations, posterior.problem.options.for_solves(100)
    assert RoughSamples.if_quicker(equations, options, 0.01, 100) is None
    monkeypatch.setattr(rough_samples, "_FEWEST_NODES", 0)
    assert RoughSamples.if_quicker(equations, options, 0.01, 100) is not None
    assert RoughSamples.if_quicker(equations, replace(options, solver="low-rank"), 0.01, 9) is None
