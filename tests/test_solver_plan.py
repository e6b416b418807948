"""Which solver each kind of model gets, how long it iterates, and how to ask for another."""

import logging
from functools import cache

import numpy as np
import pytest
from dense import Dense, relative_error
from dolfinx import mesh
from models import Model, q_field
from mpi4py import MPI

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
NAMES = ["block-factors", "block-multigrid", "low-rank", "rational", "sensor-space", "general"]


@cache
def space_of(name):
    if name == "cube":
        return bf.Space(mesh.create_unit_cube(MPI.COMM_WORLD, 24, 24, 24))
    cells = {"small": 24, "large": 200}[name]
    return bf.Space(mesh.create_unit_square(MPI.COMM_WORLD, cells, cells))


def wave(x):
    return 0.01 * np.sin(np.pi * x[0]) * np.sin(2 * np.pi * x[1])


def sensors(space, count, sd):
    points = np.random.default_rng(0).uniform(0.02, 0.98, (count, space.dimension))
    return bf.Sensors(space, points, wave(points.T), sd)


def powers(space, power=1.0, q=q_field, alpha=2.0, **options):
    A0 = space.laplacian()
    return bf.InverseProblem(A=A0**power + q, prior=bf.Gaussian(A0**-alpha), **options)


def kriging(space):
    return bf.InverseProblem(prior=bf.matern(space, range=0.2, sd=0.01))


def flow(space):
    A = space.advection_diffusion(velocity=[10.0, 0.0])
    return bf.InverseProblem(A=A, prior=bf.matern(space, range=0.2))


def fractional(space):
    return powers(space, q=0.0, alpha=1.6)


# The mesh, the problem, a precision n or the count and sd of sensors, the solver, and iterations.
KINDS = {
    "a small mesh": ("small", powers, 1e8, "block-factors", 1),
    "a noisy field": ("large", powers, 1e4, "block-multigrid", 8),
    "a field": ("large", powers, 1e10, "block-multigrid", 7),
    "a very precise field": ("large", powers, 1e16, "block-multigrid", 18),
    "a field in 3D": ("cube", powers, 1e10, "block-multigrid", 25),
    "fractional powers": ("large", lambda s: powers(s, 0.8, 5.0, 1.6), 1e8, "rational", 0),
    "fractional powers and q(x)": (
        "large",
        lambda s: powers(s, 0.8, alpha=1.6),
        1e8,
        "rational",
        6,
    ),
    "many sensors": ("large", powers, (5000, 1e-3), "block-multigrid", 8),
    "few precise sensors in 3D": ("cube", powers, (10, 1e-9), "low-rank", 1),
    "few precise sensors, fractional": ("small", fractional, (5, 1e-7), "low-rank", 1),
    "many sensors, fractional": ("large", fractional, (4000, 1e-3), "rational", 11),
    "a rough prior in 3D": ("cube", kriging, (1000, 1e-3), "sensor-space", 24),
    "many precise sensors in 3D": ("cube", powers, (400, 1e-9), "sensor-space", 80),
    "kriging": ("large", kriging, (2000, 1e-3), "block-factors", 2),
    "advection": ("large", flow, (500, 1e-3), "block-multigrid", 9),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_solver_and_its_iterations(kind):
    name, problem, noise, solver, most = KINDS[kind]
    space = space_of(name)
    if isinstance(noise, tuple):
        posterior = problem(space).condition(sensors(space, *noise))
    else:
        posterior = problem(space).condition(wave, n=noise)
    assert posterior.solver == solver
    assert posterior.iterations <= most


@pytest.fixture(scope="module")
def square():
    return Dense("triangle", 16)


@pytest.mark.parallel
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [0, 40])
def test_every_solver_can_be_asked_for_and_is_right(square, name, count):
    model = Model(square, lam=1e-7, sensors=count)
    if name in ("low-rank", "sensor-space") and not count:
        with pytest.raises(bf.InputError, match=f"{name}: (the data are a field|it needs indep)"):
            model.posterior(solver=name)
        return
    posterior = model.posterior(solver=name)
    assert posterior.solver == name
    assert relative_error(square.of(posterior.mean), model.mean) < 1e-6
    points = np.array([[0.3, 0.4], [0.8, 0.55]])
    assert posterior.at(points).sd == pytest.approx(model.sd(square.readings(points)), 1e-5)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"solver": "cholesky"}, "must be one of block-factors"),
        ({"solver": "block-factors", "alpha": 1.6}, "whole powers"),
        ({"memory": 0}, "memory"),
        ({"memory": "a lot"}, "memory"),
        ({"memory": np.nan}, "memory"),
    ],
)
def test_a_request_that_cannot_be_met_names_the_cause(options, cause):
    with pytest.raises(bf.InputError, match=cause):
        powers(space_of("small"), **options).condition(wave, n=1e6)


def test_the_plan_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "bayes_fem"):
        powers(space_of("small")).condition(wave, n=1e6)
    [line] = [each for each in caplog.messages if each.startswith("solving by")]
    assert line.startswith("solving by block-factors (block-factors: cost")
    assert "low-rank: the data are a field" in line


@pytest.mark.parallel
def test_a_small_budget_changes_the_plan_and_not_the_result():
    space = space_of("cube")
    data = sensors(space, 10, 1e-5)
    ample, tight = (powers(space, memory=each).condition(data) for each in (None, 0.005))
    assert (ample.solver, tight.solver) == ("low-rank", "sensor-space")
    assert space.norm(tight.mean - ample.mean) < 2e-6 * space.norm(ample.mean)
