"""Posteriors in time against dense algebra."""

import numpy as np
import pytest
import ufl
from evolving import (
    WORLD,
    case,
    conditioned,
    dense_prior,
    dense_states,
    entries,
    reading_matrix,
    square,
    units,
)

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions

pytestmark = pytest.mark.parallel

CASES = ["initial", "source", "both", "flux", "wall"]
CASES += [f"{where} in time" for where in ("source", "flux", "wall", "scalar")]
PLACES = np.array([[0.2, 0.3], [0.5, 0.75], [0.05, 0.6], [0.7, 0.4]])


@pytest.fixture(scope="module")
def space():
    return square(5)


def scattered(space, count=30, sd=0.01):
    random = np.random.default_rng(1)
    times = np.append(10 ** random.uniform(-2.5, 0, count - 2), [0.3, 1.0])
    points, sds = PLACES[random.integers(4, size=count)], sd * random.uniform(1, 2, count)
    return bf.TimeSensors(space, points, times, sd=sds)


def rows_of(model, sensors):
    G = reading_matrix(model.space, sensors.points)
    return np.array([g @ z for g, z in zip(G, dense_states(model, sensors.times), strict=True)])


@pytest.mark.parametrize("name", CASES)
def test_posterior_is_that_of_dense_algebra(space, name):
    model, prior = case(name, space)
    problem = bf.InverseProblem(forward=model, prior=prior)
    truth = problem.sample_prior(1, seed=2)[0]
    data = problem.simulate(truth, sensors=scattered(space), seed=3)
    G = rows_of(model, data)
    assert np.abs((G @ entries(prior.space, truth) - data.values) / data.sd).max() < 4
    mean, covariance, evidence = conditioned(dense_prior(prior), G, data.values, data.sd)
    sd, posterior = np.sqrt(covariance.diagonal()), problem.condition(data)

    assert posterior.solver == "data-space"
    assert np.abs((entries(prior.space, posterior.mean) - mean) / sd).max() < 5e-3
    assert (found := posterior.std()).exact
    assert entries(prior.space, found.value) == pytest.approx(sd, rel=1e-3)
    assert posterior.log_evidence().value == pytest.approx(evidence, abs=0.01)
    assert bf.transient.time_error(posterior).solution < 0.01

    times = [0.004, 0.45]
    frames = bf.transient.series(posterior, times)
    for frame, F in zip(frames, dense_states(model, times), strict=True):
        state_sd = np.sqrt(np.vecdot(F @ covariance, F))
        assert entries(space, frame.std.value) == pytest.approx(state_sd, rel=2e-3, abs=1e-5)
        assert entries(space, frame.mean) == pytest.approx(F @ mean, abs=5e-3 * state_sd.max())
    at, rows = (
        posterior.at(PLACES[:2] + 0.1, of=model.at(0.45)),
        reading_matrix(space, PLACES[:2] + 0.1) @ F,
    )
    assert at.sd == pytest.approx(np.sqrt(np.vecdot(rows @ covariance, rows)), rel=1e-3)
    assert np.abs((at.mean - rows @ mean) / at.sd).max() < 5e-3


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("time", [0.0, 0.7])
def test_state_at_a_time_agrees_with_its_adjoint(space, name, time):
    model, _ = case(name, space)
    forward = model.at(time).linearise(None, SolverOptions(1e-9))
    u, duals = model.domain.white_noise(0, 0, range(2)), space.whole.white_noise(1, 0, range(2))
    left = WORLD.allreduce(forward.apply(u) @ duals.T)
    right = WORLD.allreduce(u @ forward.apply_adjoint(duals).T)
    assert left == pytest.approx(right, abs=1e-8 * np.abs(left).max())


@pytest.mark.parametrize("sd", [1e-4, 1e-7])
def test_precise_readings_give_what_the_singular_values_give(space, sd):
    model, prior = case("initial", space)
    sensors = bf.TimeSensors.grid(space, PLACES, np.linspace(0, 1, 40), sd=sd)
    problem = bf.InverseProblem(forward=model, prior=prior)
    data = problem.simulate(problem.sample_prior(1, seed=2)[0], sensors=sensors, seed=3)
    G = np.vstack(
        [
            reading_matrix(space, PLACES) @ z
            for z in [np.eye(space.size), *dense_states(model, data.times[4::4])]
        ]
    )
    root = np.linalg.cholesky(dense_prior(prior))
    left, values, right = np.linalg.svd(G @ root / sd, full_matrices=False)
    mean = root @ right.T @ (values / (1 + values**2) * (left.T @ data.values / sd))
    sds = np.linalg.norm(root @ right.T / np.hypot(1, values), axis=1)

    posterior = problem.condition(data)
    assert np.abs((entries(space, posterior.mean) - mean) / sds).max() < 0.02
    assert entries(space, posterior.std().value) == pytest.approx(sds, rel=0.01)


def test_samples_functionals_and_views_of_a_history(space):
    model, prior = case("flux in time", space)
    problem = bf.InverseProblem(forward=model, prior=prior)
    data = problem.simulate(lambda x, t: np.sin(3 * t) + x[1], sensors=scattered(space), seed=3)
    mean, covariance, _ = conditioned(
        dense_prior(prior), rows_of(model, data), data.values, data.sd
    )
    posterior, home = problem.condition(data), prior.space.fields

    draws = np.array([entries(home, each) for each in posterior.sample(400, seed=1)]) - mean
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), draws.T)
    assert np.abs(np.cov(whitened) - np.eye(len(mean))).max() < 0.25

    midway = np.kron([0, 0, 0, 0.5, 0.5, 0], np.eye(home.size))
    (frame,) = bf.transient.series(posterior, [0.45], of="u")
    assert frame.std.exact
    assert entries(home, frame.std.value) == pytest.approx(
        np.sqrt((midway @ covariance @ midway.T).diagonal()), rel=1e-3
    )
    assert entries(home, frame.mean) == pytest.approx(midway @ mean, abs=1e-3)

    form = ufl.TestFunction(space.V) * ufl.dx
    row = (
        np.concatenate(WORLD.allgather(space.whole.functional(form)))
        @ dense_states(model, [0.8])[0]
    )
    total = posterior.functional(form, of=model.at(0.8))
    assert (total.mean, total.sd) == pytest.approx(
        (row @ mean, np.sqrt(row @ covariance @ row)), rel=1e-3
    )


@pytest.mark.parametrize("correlated", [False, True])
def test_lists_of_series_snapshots_and_integrals_are_one_data_set(space, correlated):
    model, _ = case("initial", space)
    prior = bf.Gaussian(space.laplacian() ** -2, mean=lambda x: x[0] * (1 - x[0]))
    problem, first = bf.InverseProblem(forward=model, prior=prior), scattered(space, 10, 1e-3)
    correlation = 0.5 * np.eye(4) + 0.5 if correlated else None
    snapshot = bf.Sensors(space, PLACES + 0.1, sd=1e-3, correlation=correlation, of=model.at(0.2))
    repeated = bf.TimeSensors.repeating(bf.Sensors(space, PLACES[:2] + 0.2), [0.1, 0.5], sd=1e-3)
    data = problem.simulate(
        problem.sample_prior(1, 1)[0], sensors=[first, snapshot, repeated], seed=2
    )
    points = np.vstack([first.points[:, :2], PLACES + 0.1, *[PLACES[:2] + 0.2] * 2])
    G = rows_of(
        model, bf.TimeSensors(space, points, [*first.times, *[0.2] * 4, 0.1, 0.1, 0.5, 0.5])
    )
    base, C = entries(space, prior.mean), dense_prior(prior)
    errors = np.diag(np.concatenate([each.sd for each in data]) ** 2)
    errors[10:14, 10:14] = 1e-6 * (np.eye(4) if correlation is None else correlation)
    values = np.concatenate([each.values for each in data])
    mean = base + C @ G.T @ np.linalg.solve(G @ C @ G.T + errors, values - G @ base)
    assert entries(space, problem.condition(data).mean) == pytest.approx(mean, abs=2e-5)


@pytest.mark.parametrize("kind", ["points", "field"])
def test_a_noisy_snapshot_soon_after_the_start(space, kind):
    model, prior = case("initial", space)
    steady = (
        space.region()
        if kind == "field"
        else bf.Sensors(space, np.random.default_rng(0).random((60, 2)))
    )
    data = steady.with_values(np.ones(len(steady))).with_sd(1.0).reading(model.at(0.1))
    rows = data.observation.gathered(data.observation.apply(units(len(space.root_volumes)))).T
    G, sd = (
        rows @ dense_states(model, [0.1])[0],
        data.observation.gathered(data.weights(1.0)) ** -0.5,
    )
    mean = conditioned(dense_prior(prior), G, data.values, sd)[0]
    posterior = bf.InverseProblem(forward=model, prior=prior).condition(data)
    assert entries(space, posterior.mean) == pytest.approx(mean, abs=2e-3)
