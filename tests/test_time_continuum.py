"""Posteriors in time against answers without a mesh, and what is learned from series."""

import tracemalloc

import numpy as np
import pytest
from dolfinx import fem
from evolving import case, conditioned, interval, square
from scipy.special import kv

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions

PLACES, POINTS = np.array([[0.15], [0.4], [0.85]]), np.array([[0.1], [0.3], [0.55], [0.9]])


def require_close(found, mean, sd):
    assert np.abs((found.mean - mean) / sd).max() < 0.05
    assert found.sd == pytest.approx(sd, rel=0.03)


def in_time(lags, time_range):
    s = 12**0.5 * np.abs(lags) / time_range
    return (1 + s) * np.exp(-s)


@pytest.mark.parallel
@pytest.mark.parametrize("sd", [1e-3, 1e-6])
def test_backward_heat_is_that_of_the_sine_series(sd):
    space, waves = interval(60, 3), np.pi * np.arange(1, 400)
    u = fem.Function(space.V)
    model = bf.Transient(space, unknown=u, initial=u, capacity=2.0, diffusivity=0.1)
    problem = bf.InverseProblem(forward=model, prior=bf.Gaussian(space.laplacian() ** -2))
    sensors = bf.TimeSensors.grid(space, PLACES, np.geomspace(0.02, 5, 9), sd=sd)
    data = problem.simulate(lambda x: x[0] ** 2 * (1 - x[0]), sensors=sensors, seed=0)

    def modes(points, times):
        return 2**0.5 * np.sin(points[:, :1] * waves) * np.exp(-0.05 * np.outer(times, waves**2))

    mean, covariance, evidence = conditioned(
        np.diag(waves**-4), modes(data.points, data.times), data.values, sd
    )
    posterior = problem.condition(data)
    for of, time in (("u", 0.0), (model.at(0.01), 0.01), (model.at(0.3), 0.3)):
        rows = modes(POINTS, [time])
        require_close(
            posterior.at(POINTS, of=of), rows @ mean, np.vecdot(rows @ covariance, rows) ** 0.5
        )
    assert posterior.log_evidence().value == pytest.approx(evidence, abs=0.05)


@pytest.mark.parallel
def test_a_flux_in_time_is_that_of_the_cosine_series():
    space, waves = interval(20), np.pi * (np.arange(300) + 0.5)
    u = fem.Function((flux := bf.scalar_space(space)).V)
    prior = bf.space_time_matern(flux, time_range=0.3, duration=1.0, sd=2.0)
    model = bf.Transient(
        space, unknown=u, times=prior.times, walls={1: bf.Neumann(u), 2: bf.Dirichlet()}
    )
    problem = bf.InverseProblem(forward=model, prior=prior)
    times = np.random.default_rng(0).uniform(size=40)
    sensors = bf.TimeSensors(space, PLACES[np.arange(40) % 2], times, sd=0.02)
    data = problem.simulate(lambda t: 2 * np.sin(7 * t), sensors=sensors, seed=0)

    edges = np.linspace(0, 1, 1001)
    lags, middles = np.maximum(times[:, None] - edges, 0), (edges[1:] + edges[:-1]) / 2
    amplitudes = 2 * np.cos(data.points[:, :1] * waves) / waves**2
    G = np.diff(
        [
            np.exp(-np.outer(own, waves**2)) @ each
            for own, each in zip(lags, amplitudes, strict=True)
        ]
    )
    mean, covariance, _ = conditioned(
        4 * in_time(middles[:, None] - middles, 0.3), G, data.values, 0.02
    )
    posterior = problem.condition(data)
    for index in (3, 210, 555, 990):
        found = posterior.at([[0.0]], of=prior.at_time(middles[index]))
        require_close(found, mean[index], covariance[index, index] ** 0.5)


def test_the_error_from_the_knots_is_what_finer_knots_add():
    space, times = interval(10), np.linspace(0.1, 1, 10)
    u = fem.Function((flux := bf.scalar_space(space)).V)
    sensors = bf.TimeSensors.grid(space, np.linspace([0.0], [0.3], 3), times, sd=0.01).with_zeros()
    fine, coarse = (
        bf.space_time_matern(flux, time_range=0.3, times=np.linspace(0, 1, count))
        for count in (121, 16)
    )
    models = [
        bf.Transient(space, unknown=u, times=each.times, walls=bf.Neumann(u))
        for each in (fine, coarse)
    ]
    G = models[0].pull_back([sensors.observation], SolverOptions()).apply(np.eye(121)).T
    missed = G - G @ coarse.space.hats(fine.times) @ fine.space.hats(coarse.times)
    exact = np.sqrt(np.vecdot(missed @ fine.in_time, missed).mean()) / 0.01
    posterior = bf.InverseProblem(forward=models[1], prior=coarse).condition(sensors)
    assert exact / 2 < bf.transient.time_error(posterior).knots < 2 * exact


@pytest.mark.parametrize(
    ("varies", "diffusivity"), [(False, 0.1), (True, 0.1), (False, lambda t: 0.05 + t / 10)]
)
def test_the_mesh_error_is_the_distance_to_a_fine_mesh(varies, diffusivity):
    def posterior_on(space):
        prior = bf.Gaussian(100 * space.laplacian() ** -2)
        if varies:
            prior = bf.space_time_matern(prior, time_range=1.0, times=[0, 0.5, 1])
        model = bf.Transient(
            space,
            times=prior.times if varies else None,
            diffusivity=diffusivity,
            source=lambda x, t: t * x[0],
        )
        data = bf.TimeSensors.grid(
            space, PLACES, [0.4, 1.0], [[0.1, 0.2, 0], [0.3, 0.3, 0.2]], 0.01
        )
        return bf.InverseProblem(forward=model, prior=prior).condition(data)

    coarse, fine = posterior_on(interval(12, 1)), posterior_on(interval(48, 2))
    views = [fine.equations.prior.at_time(t) for t in (0, 0.5, 0.5, 1)] if varies else ["u"]
    others = [coarse.equations.prior.at_time(t) for t in (0, 0.5, 0.5, 1)] if varies else ["u"]
    points = np.linspace([0.01], [0.99], 50)
    exact = [fine.at(points, of=view) for view in views]
    gaps = [
        bf.evaluate(coarse.mean_of(view), points) - each.mean
        for view, each in zip(others, exact, strict=True)
    ]
    distance = np.linalg.norm(gaps) / np.linalg.norm([each.sd for each in exact])
    assert coarse.mesh_error().mean == pytest.approx(distance, rel=0.3)


def test_the_memory_of_a_source_in_time_does_not_follow_the_readings():
    space = square(24)
    prior = bf.space_time_matern(space, range=0.5, time_range=1.0, times=np.linspace(0, 1, 21))

    def peak(count):
        model = bf.Transient(space, times=prior.times, diffusivity=0.1)
        sensors = bf.TimeSensors.grid(
            space, [[0.3, 0.3], [0.6, 0.7]], np.linspace(0.1, 1, count), sd=0.01
        )
        tracemalloc.start()
        bf.InverseProblem(forward=model, prior=prior).condition(sensors.with_zeros())
        largest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return largest

    # A vector u for each reading would take 63 MB.
    assert peak(300) - peak(10) < 20e6


def scattered_field(count, sd):
    """Readings of a Matérn field in space and time, and its covariance between such readings."""
    random = np.random.default_rng(3)

    def covariance(a, b):
        s = 8**0.5 / 0.4 * np.linalg.norm(a[:, None, :2] - b[:, :2], axis=2) + 1e-12
        return 1.5**2 * s * kv(1, s) * in_time(a[:, 2:] - b[:, 2], 3.0)

    rows = np.column_stack(
        [random.uniform(size=(count // 5, 2)).repeat(5, 0), random.uniform(-2, 6, count)]
    )
    root = np.linalg.cholesky(covariance(rows, rows) + sd**2 * np.eye(count))
    return rows, root @ random.normal(size=count), covariance


@pytest.mark.parallel
@pytest.mark.parametrize("knots", ["at the readings", "even"])
def test_kriging_in_space_and_time_is_that_of_the_continuum(knots):
    rows, values, covariance = scattered_field(100, 0.2)
    targets = np.array([[0.5, 0.5, 1.0], [0.1, 0.9, 1.0], [*rows[0, :2], 1.0]])
    space = bf.MeshFreeSpace(square(3), np.vstack([rows, targets])[:, :2])
    times = np.append(rows[:, 2], 1.0) if knots == "at the readings" else np.linspace(-2, 6, 81)
    prior = bf.space_time_matern(space, range=0.4, time_range=3.0, times=times, sd=1.5)
    halves = [
        bf.TimeSensors(space, rows[h, :2], rows[h, 2], values[h], 0.2)
        for h in np.split(np.arange(100), 2)
    ]
    posterior = bf.InverseProblem(prior=prior).condition(halves)

    gain = np.linalg.solve(
        covariance(rows, rows) + 0.04 * np.eye(100), across := covariance(rows, targets)
    ).T
    mean, sd = gain @ values, np.sqrt(1.5**2 - np.vecdot(gain, across.T))
    require_close(found := posterior.at(targets[:, :2], of=prior.at_time(1.0)), mean, sd)
    (frame,) = bf.transient.series(posterior, [1.0])
    assert frame.std.exact
    assert space.evaluation(targets[:, :2]).gathered(
        space.evaluation(targets[:, :2]).apply_to_field(frame.std.value)
    ) == pytest.approx(found.sd, rel=1e-4)
    if knots == "at the readings":
        assert (found.mean, found.sd) == (
            pytest.approx(mean, abs=1e-6),
            pytest.approx(sd, rel=1e-6),
        )
        assert bf.transient.time_error(posterior).knots < 1e-6


@pytest.mark.parallel
def test_long_series_at_a_few_places_give_the_sd_of_the_continuum():
    covariance = scattered_field(5, 0.2)[2]
    places, targets = np.random.default_rng(0).uniform(size=(2, 4, 2))
    space, times = bf.MeshFreeSpace(square(24), np.vstack([places, targets])), np.linspace(0, 4, 9)
    prior = bf.space_time_matern(space, range=0.4, time_range=3.0, times=times, sd=1.5)
    data = bf.TimeSensors.grid(space, places, times, np.zeros((9, 4)), sd=0.2)
    (frame,) = bf.transient.series(bf.InverseProblem(prior=prior).condition(data), [1.0])
    rows = np.column_stack([np.tile(places, (9, 1)), times.repeat(4)])
    across = covariance(rows, np.column_stack([targets, np.ones(4)]))
    explained = across * np.linalg.solve(covariance(rows, rows) + 0.04 * np.eye(36), across)
    reading = space.evaluation(targets)
    found = reading.gathered(reading.apply_to_field(frame.std.value))
    assert found == pytest.approx(np.sqrt(1.5**2 - explained.sum(axis=0)), rel=1e-6)


def test_ranges_in_space_and_time_are_fitted():
    rows, values, covariance = scattered_field(200, 0.2)
    space, times = bf.MeshFreeSpace(square(2), rows[:, :2]), np.linspace(-2, 6, 61)
    data = bf.TimeSensors(space, rows[:, :2], rows[:, 2], values, 0.2)

    def problem(range, time_range):
        prior = bf.space_time_matern(space, range=range, time_range=time_range, times=times)
        return bf.InverseProblem(prior=prior)

    limits = {"range": bf.Parameter(0.2, 0.05, 3), "time_range": bf.Parameter(1.5, 0.7, 20)}
    found = bf.fit(problem, data, parameters=limits, level=0.99)
    for name, truth in {"range": 0.4, "time_range": 3.0, "tau": 1.5}.items():
        low, high = found.intervals[name]
        assert truth / 3 < low < truth < high < 3 * truth
    at_truth = conditioned(covariance(rows, rows), np.eye(200), values, 0.2)[2]
    assert at_truth - 0.2 < found.log_evidence.value < at_truth + 6


@pytest.fixture(scope="module")
def flux():
    space = square(5)
    model, prior = case("flux in time", space)
    problem = bf.InverseProblem(forward=model, prior=prior)
    places = [[0.05, 0.2], [0.1, 0.6], [0.3, 0.9]]
    return problem, model, bf.TimeSensors.grid(space, places, np.linspace(0.05, 1, 12), sd=0.02)


def test_intervals_cover_as_they_should_over_draws_from_the_prior(flux):
    problem, model, sensors = flux
    linear = model.pull_back([sensors.observation], problem.options)
    errors, truths = [], problem.sample_prior(100, seed=0)
    noise = np.random.default_rng(0).normal(0, 0.02, (100, len(sensors)))
    sd = problem.condition(sensors.with_zeros()).std().value.values
    for truth, values in zip(truths, linear.apply(truths.vectors) + noise, strict=True):
        errors.append(
            (problem.condition(sensors.with_values(values)).mean.values - truth.values) / sd
        )
    assert np.mean(np.abs(errors) < 1.96) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parallel
def test_series_are_fitted_cross_validated_and_designed(flux):
    problem, model, sensors = flux
    data = problem.simulate(problem.sample_prior(1, seed=4)[0], sensors=sensors, seed=5)
    others = problem.condition(data.subset(np.arange(1, len(data)))).predict(
        data.subset(np.arange(1)), noise=True
    )
    left_out = bf.leave_one_out(problem, data)
    assert (left_out.predictions[0], left_out.sd[0]) == pytest.approx(
        (others.mean[0], others.sd[0]), rel=1e-3
    )

    bare = bf.TimeSensors(model.space, data.points, data.times, data.values)
    low, high = bf.fit(problem, bare).intervals["noise_sd"]
    assert 0.01 < low < 0.02 < high < 0.04

    chosen = bf.design(problem, sensors, 2)
    best = problem.condition(sensors.subset(chosen.indices).with_zeros())
    worst = problem.condition(sensors.subset(np.array([1, 2])).with_zeros())
    assert best.trace().value < worst.trace().value
