"""The solver that iterates on forces at the sensors, against dense answers and other solvers."""

import numpy as np
import pytest
from dense import Dense
from dolfinx import mesh
from models import Model
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.linalg.inverse_cholesky import scale_levels
from bayes_fem.solvers import plan, sensor_space
from bayes_fem.solvers.handover import HandingOver

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
NAME = "sensor-space"


@pytest.fixture(scope="module")
def square():
    return Dense("triangle", 24, warp=lambda x: x**2)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("sensors", "lam", "power"), [(700, 1e-8, 1), (700, 1e-3, 0), (150, 1e-15, 0.6)]
)
def test_the_mean_on_a_graded_mesh(square, sensors, lam, power):
    Model(square, lam, power, q=0.0, alpha=1.6, sensors=sensors).check_mean(solver=NAME)


@pytest.mark.parallel
def test_samples_a_trend_and_the_sd_at_precise_sensors_are_those_of_the_decomposition():
    space = bf.Space(mesh.create_unit_square(MPI.COMM_WORLD, 16, 16))
    points = np.random.default_rng(0).uniform(size=(30, 2))
    values, covariates = np.sin(5 * points[:, 0]), np.c_[np.ones(30), points[:, 1]]
    parts = slice(0, 20), slice(20, 30)
    data = [
        bf.Sensors(space, points[part], values[part], sd, covariates=covariates[part])
        for part, sd in zip(parts, (1e-5, 0.1), strict=True)
    ]
    prior = bf.matern(space, range=0.4, smoothness=0.7)
    ours, exact = (
        bf.InverseProblem(prior=prior, solver=name).condition(data) for name in (NAME, "low-rank")
    )
    assert ours.coefficients.mean == pytest.approx(exact.coefficients.mean, 1e-6)
    assert ours.coefficients.sd == pytest.approx(exact.coefficients.sd, 1e-6)
    some = np.vstack([points[[0, 25]], [0.5, 0.5]])
    assert ours.at(some).sd == pytest.approx(exact.at(some).sd, 1e-5)
    drawn, wanted = (each.sample(1, seed=0)[0] for each in (ours, exact))
    assert space.norm(drawn - wanted) < 1e-6 * space.norm(wanted)


@pytest.mark.parallel
def test_anisotropy_clusters_and_repeated_places_cost_few_iterations():
    space, random = (
        bf.Space(mesh.create_unit_square(MPI.COMM_WORLD, 48, 48)),
        np.random.default_rng(0),
    )
    centres = random.uniform(0.2, 0.8, (6, 2)).repeat(80, axis=0)
    points = np.vstack([centres + 0.04 * random.normal(size=centres.shape), centres[::4]])
    points = np.vstack([points, random.uniform(size=(400, 2))])
    prior = bf.matern(space, range=0.3, anisotropy=[[5.0, 4.0], [4.0, 5.0]])
    data = bf.Sensors(space, points, np.sin(5 * points[:, 0]), 0.05)
    ours, exact = (
        bf.InverseProblem(prior=prior, solver=name).condition(data)
        for name in (NAME, "block-factors")
    )
    assert space.norm(ours.mean - exact.mean) < 1e-6 * space.norm(exact.mean)
    # Distances that ignore the anisotropy take twice as many.
    assert ours.iterations <= 36


def contrasting(space, **options):
    def diffusivity(x):
        return np.where(np.sin(9 * x[0]) * np.sin(7 * x[1] + 1) > 0.3, 1e6, 1.0)

    A = space.laplacian(diffusivity=diffusivity)
    points = np.random.default_rng(0).uniform(size=(120, 2))
    prior = bf.matern(space, range=0.3, smoothness=0.5)
    problem = bf.InverseProblem(A=A, prior=prior, **options)
    values = problem.simulate(
        lambda x: np.cos(4 * x[0]), n=1e10, seed=0, sensors=bf.Sensors(space, points)
    )
    return problem.condition(bf.Sensors(space, points, values.values, 1e-5))


@pytest.fixture(scope="module")
def contrast():
    space = bf.Space(mesh.create_unit_square(MPI.COMM_WORLD, 24, 24))
    return space, contrasting(space, solver="low-rank").mean


def test_the_tolerance_holds_at_high_contrast(contrast):
    space, exact = contrast
    found = contrasting(space, solver=NAME, method="iterative")
    assert space.norm(found.mean - exact) < 1e-6 * space.norm(exact)


@pytest.mark.parallel
def test_a_slow_iteration_hands_over_to_the_runner_up(contrast, monkeypatch):
    space, exact = contrast
    monkeypatch.setattr(sensor_space, "_CHEAP_DECOMPOSITION", 0)
    monkeypatch.setattr(sensor_space, "_usual_iterations", lambda equations: 1)
    found = contrasting(space)
    assert found.solver == "low-rank"
    assert space.norm(found.mean - exact) < 1e-6 * space.norm(exact)


def test_each_level_fills_the_boxes_of_its_size():
    points = np.random.default_rng(0).uniform(size=(500, 2)) ** 3
    shares = (points - points.min(axis=0)) / (1.001 * np.ptp(points, axis=0).max())
    levels = scale_levels(points)
    for level in range(12):
        boxes = np.floor(shares * 2**level)
        assert (levels <= level).sum() == len(np.unique(boxes, axis=0))
        assert (levels <= level).sum() == len(np.unique(boxes[levels <= level], axis=0))


def test_block_multigrid_hands_over_where_its_coarse_level_is_past_the_budget():
    space = bf.Space(mesh.create_unit_cube(MPI.COMM_SELF, 16, 16, 16))
    points = np.random.default_rng(0).uniform(size=(5000, 3)) * [0.3, 1, 1]
    data = bf.Sensors(space, points, np.sin(6 * points).prod(axis=1), 0.05)
    prior = bf.matern(space, range=0.5, smoothness=0.5)
    found, exact = (bf.InverseProblem(prior=prior, memory=x).condition(data) for x in (0.15, 8))
    assert (found.solver, exact.solver) == (NAME, "block-factors")
    assert space.norm(found.mean - exact.mean) < 1e-6 * space.norm(exact.mean)


def test_it_goes_on_if_the_runner_up_fails_too(contrast, monkeypatch):
    class Failing(HandingOver):
        name = "failing"

        def attempt(self, rhs):
            raise bf.ConvergenceError("no convergence")

    space, exact = contrast
    chosen = plan.Plan(sensor_space.SensorSpaceSolver, "", 1.0, (Failing, 1.0))
    monkeypatch.setattr(plan, "planned", lambda *given: chosen)
    monkeypatch.setattr(sensor_space, "_usual_iterations", lambda equations: 1)
    found = contrasting(space)
    assert found.solver == NAME
    assert space.norm(found.mean - exact) < 1e-6 * space.norm(exact)
