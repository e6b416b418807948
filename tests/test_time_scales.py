"""Problems in time with quantities in any units, with constraints, and with many readings."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem
from evolving import (
    case,
    conditioned,
    dense_prior,
    dense_states,
    entries,
    interval,
    reading_matrix,
    square,
)
from scipy import sparse
from scipy.sparse.linalg import spsolve

import bayes_fem as bf
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.refinement import subdivided
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.sweeps import Sweeps
from bayes_fem.pde import Prescribed
from bayes_fem.solvers import reading_covariance
from bayes_fem.solvers.data_space import factored
from bayes_fem.transient import evolution

POINTS = np.array([[0.2], [0.7]])


@pytest.mark.parallel
@pytest.mark.parametrize("unit", [1e-6, 3e7])
def test_a_start_and_a_rate_are_a_straight_line_fit_in_any_unit_of_time(unit):
    space = interval(6, 1)
    first, second = bf.scalar_space(space), bf.scalar_space(space)
    start, rate = fem.Function(first.V), fem.Function(second.V)
    model = bf.Transient(
        space,
        unknown=[start, rate],
        initial=start,
        source=rate,
        diffusivity=0.1 / unit,
        walls=bf.Neumann(),
    )
    prior = bf.Joint([bf.independent(first, 1.0), bf.independent(second, 1 / unit)])
    times = np.array([0, 0.25, 0.5])
    data = bf.TimeSensors.grid(space, POINTS, unit * times, np.outer(1 + times, [1, 1]), 0.03)
    posterior = bf.InverseProblem(forward=model, prior=prior).condition(data)
    G = np.column_stack([np.ones(6), times.repeat(2)])
    mean, covariance, _ = conditioned(np.eye(2), G, data.values, 0.03)
    for found, exact in (
        (posterior.mean, mean),
        (posterior.std().value, covariance.diagonal() ** 0.5),
    ):
        values = np.append(first.values(found[0]), unit * second.values(found[1]))
        assert values == pytest.approx(exact, rel=1e-4)


@pytest.mark.parallel
def test_the_unit_of_one_component_of_the_state_changes_nothing():
    fields = interval(16, 1)
    space, unit = bf.Space(fields.mesh, shape=(2,)), fem.Constant(fields.mesh, 1.0)
    u, z, rate = fem.Function(fields.V), fem.Function(space.V), fem.Function(space.V)
    v, exchange = ufl.TestFunction(space.V), z[0] - z[1] / unit
    F = ufl.dot(rate, v) + 0.1 * z[0].dx(0) * v[0].dx(0) + 0.01 * z[1].dx(0) * v[1].dx(0)
    F += exchange * (v[0] - unit * v[1])
    model = bf.Transient.from_form(
        F * ufl.dx, state=z, rate=rate, unknown=u, initial=ufl.as_vector([u, 0])
    )
    problem, results = bf.InverseProblem(forward=model, prior=bf.matern(fields, range=0.5)), []
    for unit.value in (1.0, 1e-12, 1e12):
        scales, values = np.array([1, float(unit.value)]), np.array([[0.1, 0.3], [0.2, 0.2]])
        sets = [
            bf.TimeSensors.repeating(
                bf.Sensors(space, POINTS, component=i), [0.1, 1], k * values, 0.01 * k
            )
            for i, k in enumerate(scales)
        ]
        later = problem.condition(sets).at([[0.3]], of=model.at(0.7))
        results.append(np.array([later.mean, later.sd]) / scales)
    assert np.array(results[1:]) == pytest.approx(np.array([results[0]] * 2), rel=1e-5)


def channel(drive):
    """Stokes flow between walls at y = 0 and 1. `drive` gives the load and further bcs, from u."""
    plane = square(3, 2)
    elements = [
        basix.ufl.element("P", "triangle", 2, shape=(2,)),
        basix.ufl.element("P", "triangle", 1),
    ]
    space = bf.Space(fem.functionspace(plane.mesh, basix.ufl.mixed_element(elements)))
    w, rate, (v, q) = fem.Function(space.V), fem.Function(space.V), ufl.TestFunctions(space.V)
    (z, p), u = ufl.split(w), fem.Function((scalar := bf.scalar_space(space)).V)
    F = (
        ufl.dot(ufl.split(rate)[0], v)
        + ufl.inner(ufl.grad(z), ufl.grad(v))
        - p * ufl.div(v)
        - q * ufl.div(z)
    )
    load, bcs, times = drive(space, u, v)
    given = {"state": w, "rate": rate, "unknown": u, "bcs": bcs, "times": times}
    return space, scalar, bf.Transient.from_form(F * ufl.dx(plane.mesh) - load, **given)


def side(axis, value):
    return lambda x: np.isclose(x[axis], value)


@pytest.mark.parallel
def test_stokes_flow_starts_up_as_its_series_says():
    def drive(space, u, v):
        walls = [Prescribed([0.0, 0.0], side(1, y), 0) for y in (0, 1)]
        return u * v[0] * bf.facet_space(space, side(0, 0)).measure, walls, None

    space, scalar, model = channel(drive)
    problem, waves = (
        bf.InverseProblem(forward=model, prior=bf.independent(scalar, 10.0)),
        np.pi * np.arange(1, 99, 2),
    )
    pressures = bf.Sensors(space, [[0.3, 0.5]], component=2)
    posterior = problem.condition(bf.TimeSensors.repeating(pressures, [0.1, 1], [[0.7]] * 2, 1e-3))
    speed = (4 / waves**3 * np.sin(waves / 2) * (1 - np.exp(-0.1 * waves**2))).sum()
    found = posterior.at([[0.3, 0.5]], of=model.at(0.1))
    assert found.mean[0] == pytest.approx([speed, 0, 0.7], abs=3e-4)
    assert found.sd[0, 2] == pytest.approx(1e-3 / 2**0.5, rel=1e-3)


def test_the_pressure_that_accelerates_a_plug_of_fluid_is_the_slope_of_its_speed():
    knots = np.linspace(0, 1, 5)

    def drive(space, u, v):
        plug = [u, 0.0]
        bcs = [Prescribed(plug, each, 0) for each in (side(0, 0), side(1, 0), side(1, 1))]
        return 0, bcs, knots

    space, _, model = channel(drive)
    times, speeds = np.array([0.1, 0.3, 0.6, 0.9]), np.array([0, 1, 0.5, 2, 2.5])
    data = bf.TimeSensors.repeating(bf.Sensors(space, [[0.3, 0.5]], component=2), times, sd=1.0)
    pulled = model.pull_back([data.observation], SolverOptions())
    exact = 0.7 * np.diff(speeds) / 0.25
    assert pulled.apply(speeds) == pytest.approx(exact, abs=1e-5)
    assert pulled.marched(speeds[None], 1e-8)[0] == pytest.approx(exact, abs=1e-5)


def faint_readings(**settings):
    """Of a flux under a wide prior, so early that they see only 1e-5 of the state."""
    space = interval(40)
    u = fem.Function((flux := bf.scalar_space(space)).V)
    model = bf.Transient(space, unknown=u, walls={1: bf.Neumann(u), 2: bf.Neumann()}, **settings)
    data = bf.TimeSensors.grid(space, [[1.0]], [0.02, 0.025], [[0.0], [1.0]], 0.1)
    problem = bf.InverseProblem(forward=model, prior=bf.independent(flux, 1e6))
    return problem.condition(data)


def test_faint_readings_get_the_digits_that_they_need_or_a_warning():
    assert bf.transient.time_error(faint_readings()).solution < 0.05
    with pytest.warns(bf.ModelWarning, match="in time errs"):
        assert bf.transient.time_error(faint_readings(tolerance=1e-2)).solution > 0.2


@pytest.mark.parallel
@pytest.mark.parametrize("name", ["initial", "source in time"])
def test_the_routes_for_many_readings_agree_with_dense_algebra(monkeypatch, name):
    monkeypatch.setattr(reading_covariance, "_MANY", 10)
    monkeypatch.setattr(reading_covariance, "_FEWEST_SKETCHED", 10)
    monkeypatch.setattr(reading_covariance, "_BLOCK", 8)
    space, times = square(5), np.linspace(0.05, 1, 40)
    model, prior = case(name, space)
    points = np.random.default_rng(0).uniform(size=(6, 2))
    problem = bf.InverseProblem(forward=model, prior=prior)
    sensors = bf.TimeSensors.grid(space, points, times, sd=0.01)
    data = problem.simulate(problem.sample_prior(1, seed=0)[0], sensors=sensors, seed=0)
    posterior = problem.condition(data)
    (kept,) = factored(posterior.equations, problem.options).covariance
    assert kept.sketch is not None if name == "initial" else kept.combinations.shape[1] < 200

    G = np.vstack([reading_matrix(space, points) @ z for z in dense_states(model, times)])
    mean, covariance, evidence = conditioned(dense_prior(prior), G, data.values, 0.01)
    sd = covariance.diagonal() ** 0.5
    assert (np.abs(entries(prior.space, posterior.mean) - mean) / sd).max() < 0.02
    assert entries(prior.space, posterior.std().value) == pytest.approx(sd, rel=2e-3)
    assert posterior.log_evidence().value == pytest.approx(evidence, abs=0.05)


@pytest.mark.parametrize(("rtol", "kind"), [(1e-4, np.float32), (1e-10, np.float64)])
def test_sweeps_solve_a_matrix_that_needs_pivoting(rtol, kind):
    random, line = (
        np.random.default_rng(0),
        sparse.diags_array([-1.5, 2.2, -0.5], offsets=[-1, 0, 1], shape=(30, 30)),
    )
    matrix = sparse.csr_array(sparse.kronsum(line, line))[np.r_[1, 0, 500, 3:500, 2, 501:900]]
    other, rows = abs(matrix), random.normal(size=(3, 900))
    sweeps = Sweeps(matrix, other, rtol)
    assert sweeps.kind == kind
    for found, given in (
        (1e60 * sweeps.solve(1e-60 * rows), rows.T),
        (sweeps.solve_product(rows), other @ rows.T),
    ):
        exact = spsolve(matrix, given).T
        assert np.linalg.norm(found - exact) < rtol * np.linalg.norm(exact)


@pytest.mark.parallel
def test_many_sites_give_the_same_readings_by_sweeps(monkeypatch):
    space = square(46)
    model, prior = case("initial", space)
    sensors = bf.TimeSensors.grid(space, np.random.default_rng(0).uniform(size=(24, 2)), [0.3, 1])
    pulled, u = (
        model.pull_back([sensors.observation], SolverOptions()),
        prior.sample(1, seed=0).vectors,
    )
    made = []
    monkeypatch.setattr(evolution, "Sweeps", lambda *given: made.append(Sweeps(*given)) or made[-1])
    exact = pulled.marched(u, 1e-9)
    assert pulled.factored(1e-4).apply(u) == pytest.approx(exact, abs=1e-4 * np.abs(exact).max())
    assert len(made) == 1


@pytest.fixture(scope="module")
def release():
    """A rate in time, whose integral since t = 0 is read; and the dense covariance of its knots."""
    space, knots = interval(2, 1), np.linspace(0, 1, 9)
    u = fem.Function((rate := bf.scalar_space(space)).V)
    prior = bf.space_time_matern(rate, time_range=0.7, times=knots)
    model = bf.Transient(space, unknown=u, times=knots, source=u, walls=bf.Neumann())
    G = np.cumsum(np.eye(8, 9) + np.eye(8, 9, 1), axis=0) / 16
    return rate, prior, bf.InverseProblem(forward=model, prior=prior), G


def test_an_sd_is_not_interpolated_and_a_period_has_its_integral(release):
    rate, prior, problem, G = release
    values = np.sin(prior.times[1:])
    data = bf.TimeSensors.grid(
        problem.forward_model.space, [[0.3]], prior.times[1:], values[:, None], 1e-3
    )
    posterior = problem.condition(data)
    mean, covariance, _ = conditioned(prior.in_time, G, values, 1e-3)
    assert rate.values(posterior.std().value.at(0.5)) == pytest.approx(
        covariance[4, 4] ** 0.5, rel=1e-4
    )
    for field in (
        posterior.std().value,
        posterior.band()[0].value,
        posterior.exceedance(0.0).value,
    ):
        with pytest.raises(bf.InputError, match=r"of=prior.at_time"):
            field.at(0.44)
        with pytest.raises(bf.InputError, match=r"of=prior.over"):
            field.over(0, 1)

    middles = 0.2 + 0.5 * (np.arange(4000) + 0.5) / 4000
    weights = 0.5 * np.array([np.interp(middles, prior.times, each).mean() for each in np.eye(9)])
    found = posterior.at([[0.5]], of=prior.over(0.2, 0.7))
    assert found.mean == pytest.approx(weights @ mean, rel=1e-5)
    assert rate.values(posterior.mean.over(0.2, 0.7)) == pytest.approx(found.mean)
    sd = rate.values(posterior.std(of=prior.over(0.2, 0.7)).value)
    assert [*found.sd, *sd] == pytest.approx(
        [(weights @ covariance @ weights) ** 0.5] * 2, rel=1e-3
    )


def test_a_series_has_the_prediction_with_the_trend(release):
    _, prior, problem, G = release
    times, space = prior.times[1:], problem.forward_model.space
    trend, values = np.cos(9 * times), np.sin(times)
    data = bf.TimeSensors.grid(
        space, [[0.3]], times, values[:, None], 0.01, covariates=trend[:, None]
    )
    (frame,) = bf.transient.series(
        problem.condition(data), [0.5], covariates=[lambda t: np.cos(9 * t)]
    )
    wide, G = np.pad(prior.in_time, (0, 1)) + np.diag([0] * 9 + [1e3]), np.column_stack([G, trend])
    mean, covariance, _ = conditioned(wide, G, values, 0.01)
    for found, row in ((frame, G[3] * (np.arange(10) < 9)), (frame.prediction, G[3])):
        assert found.mean.x.array == pytest.approx(row @ mean, rel=1e-4)
        assert found.std.value.x.array == pytest.approx((row @ covariance @ row) ** 0.5, rel=1e-3)


def test_the_mesh_error_of_a_flux_in_time_is_the_distance_to_a_fine_mesh():
    knots, points = np.array([0, 0.5, 1]), np.linspace([0, 0.02], [0, 0.98], 25)

    def posterior_on(space):
        u = fem.Function((wall := bf.facet_space(space, 1)).V)
        steady = bf.Gaussian(
            wall.laplacian(walls=bf.Neumann(), diffusivity=0.05, reaction=1.0) ** -2
        )
        prior = bf.space_time_matern(steady, time_range=1.0, times=knots)
        model = bf.Transient(
            space, unknown=u, times=knots, diffusivity=0.1, walls={1: bf.Neumann(u)}
        )
        values = [[0.5, 0.1, -0.2], [1.2, 0.4, -0.6]]
        data = bf.TimeSensors.grid(
            space, [[0.1, 0.2], [0.2, 0.55], [0.15, 0.8]], [0.4, 1.0], values, 0.01
        )
        posterior = bf.InverseProblem(forward=model, prior=prior).condition(data)
        return posterior, [posterior.at(points, of=prior.at_time(t)) for t in (0, 0.5, 0.5, 1)]

    (coarse, found), (_, exact) = posterior_on(square(8)), posterior_on(square(24, 2))
    gaps = [a.mean - b.mean for a, b in zip(found, exact, strict=True)]
    distance = np.linalg.norm(gaps) / np.linalg.norm([each.sd for each in exact])
    assert coarse.mesh_error().mean == pytest.approx(distance, rel=0.3)


@pytest.mark.parallel
def test_the_error_of_steps_in_time_is_the_distance_to_far_shorter_ones():
    space = square(3)
    level = bf.scalar_space(space)
    u, start = fem.Function(level.V), space.interpolate(lambda x: np.sin(np.pi * x[0]))

    def problem(tolerance):
        model = bf.Transient(
            space,
            unknown=u,
            initial=u * start,
            diffusivity=lambda t: 0.3 + 0.25 * np.sin(40 * t),
            tolerance=tolerance,
        )
        return bf.InverseProblem(forward=model, prior=bf.independent(level, 1e-9, mean=1.0))

    sensors = bf.TimeSensors.grid(space, [[0.4, 0.6]], [0.3, 0.6], sd=1e-8)
    exact = problem(1e-8).simulate(1.0, sensors=sensors, seed=0)
    posterior = problem(0.1).condition(exact)
    true = np.mean((posterior.predict(sensors).mean - exact.values) ** 2) ** 0.5 / 1e-8
    assert true > 100 and bf.transient.time_error(posterior).solution == pytest.approx(true, 0.2)


@pytest.mark.parallel
def test_a_long_history_is_carried_without_a_function_for_each_knot():
    space = square(2)
    history = bf.space_time_matern(space, range=1.0, time_range=1.0, duration=2.0).sample(1, 0)[0]
    carry = Carrier(subdivided(space.mesh), bf.Space)
    fine = carry.field(history.space, history)
    assert fine.space.norm(fine) == pytest.approx(history.space.norm(history))
    assert not any(isinstance(part, fem.Function) for part, _ in carry._carried.values())
