"""Solutions in time against closed forms, and the errors of models that cannot be stated."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem
from evolving import WORLD, case, dense_states, entries, interval, reading_matrix, square
from scipy.linalg import expm
from scipy.special import erfc

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.transient.exponentials import decayed

pytestmark = pytest.mark.parallel

POINTS = np.array([[0.1], [0.45], [0.8]])


def readings(model, points, times, u=0.0):
    """Of shape (times, points), from a solution forward in time."""
    sensors = bf.TimeSensors.grid(model.space, points, times)
    pulled = model.pull_back([sensors.observation], SolverOptions())
    return pulled.gathered(pulled.apply_to_field(u)).reshape(len(times), -1)


def adjoint_readings(model, points, times, u):
    """The part of those that u causes, from the adjoint solutions."""
    sensors = bf.TimeSensors.grid(model.space, points, times)
    pulled, vector = (
        model.pull_back([sensors.observation], SolverOptions()),
        model.domain.vector(u, "u"),
    )
    rows = pulled.apply_adjoint(np.eye(len(sensors))[:, pulled.owned])
    return WORLD.allreduce(rows @ vector).reshape(len(times), -1)


@pytest.mark.parametrize("seed", range(3))
def test_small_exponentials_keep_their_digits_over_many_decades(seed):
    random = np.random.default_rng(seed)
    rate = np.diag(10 ** random.uniform(-3, 7, 8)) + np.triu(random.normal(size=(8, 8)), 1)
    start, times = random.normal(size=8), np.append(10 ** random.uniform(-9, 0, 6), [0, 1])
    exact = np.array([expm(-time * rate) @ start for time in times])
    assert decayed(rate[None], start[None], times)[0] == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_sudden_wall_value_is_right_over_seven_decades_in_any_unit(unit):
    space = interval(200, 3)
    space.mesh.geometry.x[:, 0] **= 3
    space = bf.Space(space.mesh, 3, facet_tags=space.coefficients.tags["facet"])
    u = fem.Function((value := bf.scalar_space(space)).V)
    model = bf.Transient(
        space, unknown=u, capacity=unit, walls={1: bf.Dirichlet(u), 2: bf.Neumann()}
    )
    points, times = np.array([[3e-5], [1e-3], [0.1]]), 10.0 ** np.arange(-9, -1)
    exact = erfc(points.T / np.sqrt(4 * times[:, None]))
    assert value.size == 1
    assert readings(model, points, unit * times, 1.0) == pytest.approx(exact, abs=2e-5)
    assert adjoint_readings(model, points, unit * times, 1.0) == pytest.approx(exact, abs=2e-5)


def test_a_pulse_is_carried_far_at_a_high_peclet_number():
    space, diffusivity = interval(300), 1e-5
    u, walls = fem.Function(space.V), {1: bf.Dirichlet(), 2: bf.Neumann()}
    model = bf.Transient(
        space, unknown=u, initial=u, diffusivity=diffusivity, velocity=[1.0], walls=walls
    )

    def pulse(x, t):
        variance = 0.015**2 + 2 * diffusivity * t
        return np.exp(-((x - 0.1 - t) ** 2) / (2 * variance)) * 0.015 / np.sqrt(variance)

    times = np.concatenate([0.35 + np.linspace(-0.03, 0.03, 5), 0.7 + np.linspace(-0.03, 0.03, 5)])
    exact, start = pulse(POINTS.T, times[:, None]), lambda x: pulse(x[0], 0)
    forward = readings(model, POINTS, times, start)
    assert forward == pytest.approx(exact, abs=1e-3)
    assert adjoint_readings(model, POINTS, times, start) == pytest.approx(forward, abs=1e-6)


@pytest.mark.parametrize("style", ["python", "ufl"])
@pytest.mark.parametrize("coefficients", ["steady", "varying"])
def test_upwinding_and_inputs_in_time_leave_a_quadratic_state_exact(style, coefficients):
    space, varies = interval(6), coefficients == "varying"
    clock, place = fem.Constant(space.mesh, 0.0), ufl.SpatialCoordinate(space.mesh)
    sin, cos = (np.sin, np.cos) if style == "python" else (ufl.sin, ufl.cos)

    def given(function):
        return function if style == "python" else function(place, clock)

    def source(x, t):
        flow, capacity = (1 + t, 2 + t) if varies else (1, 2)
        return capacity * (3 * cos(3 * t) - 2 * sin(2 * t) * x[0] ** 2) + (
            2 * flow * x[0] - 0.02
        ) * cos(2 * t)

    model = bf.Transient(
        space,
        time=clock,
        capacity=given(lambda x, t: 2 + t) if varies else 2.0,
        diffusivity=0.01,
        velocity=[given(lambda x, t: 1 + t) if varies else 1.0],
        source=given(source),
        walls={
            1: bf.Dirichlet(given(lambda x, t: sin(3 * t))),
            2: bf.Neumann(given(lambda x, t: 0.02 * cos(2 * t))),
        },
        initial=lambda x: x[0] ** 2,
    )
    times = np.array([0, 0.05, 0.5])
    exact = np.sin(3 * times)[:, None] + np.outer(np.cos(2 * times), POINTS**2)
    assert readings(model, POINTS, times) == pytest.approx(exact, abs=2e-6 if varies else 1e-8)


@pytest.mark.parametrize("breaks", [(), (0.3123,)])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_source_that_is_switched_off(breaks, is_known):
    space = interval(4, 1)
    u, t = fem.Function(space.V), fem.Constant(space.mesh, 0.0)
    switch = ufl.conditional(t < 0.3123, 1.0, 0.0)
    source = u + switch if is_known else u * switch
    model = bf.Transient(
        space, unknown=u, time=t, q=2.0, source=source, walls=bf.Neumann(), breaks=breaks
    )
    times = np.array([0.2, 0.32, 1.0])
    exact = (np.exp(-2 * np.maximum(times - 0.3123, 0)) - np.exp(-2 * times)) / 2
    found = (
        readings(model, POINTS[:1], times)
        if is_known
        else adjoint_readings(model, POINTS[:1], times, 1.0)
    )
    assert found[:, 0] == pytest.approx(exact, rel=1e-7 if is_known else 1e-5)


@pytest.mark.parametrize("name", ["initial", "wall in time", "source in time"])
def test_steps_agree_with_exponentials_and_with_their_adjoint(name):
    space = square(3)
    model, prior = case(name, space)
    exact, times, points = model.frozen().propagator, [0.01, 0.45], [[0.3, 0.4], [0.05, 0.7]]
    u = prior.sample(1, seed=0)[0]
    expected = [
        reading_matrix(space, points) @ z @ entries(prior.space, u)
        for z in dense_states(model, times)
    ]
    exact.equation.varies = True
    model.frozen().propagator = type(exact)(exact.equation, None)
    forward = readings(model, points, times, u)
    assert forward == pytest.approx(np.array(expected), abs=2e-5 * np.abs(expected).max())
    assert adjoint_readings(model, points, times, u) == pytest.approx(forward, abs=1e-12)


def test_any_form_a_wave_with_a_constraint_that_has_no_rate():
    space = interval(12, 3)
    domain, scalar = space.mesh, space.V.ufl_element()
    W = fem.functionspace(domain, basix.ufl.mixed_element([scalar] * 3))
    states, z, rate, u = bf.Space(W), fem.Function(W), fem.Function(W), fem.Function(space.V)
    (height, speed, force), (a, b, c) = ufl.split(z), ufl.TestFunctions(W)
    F = (
        (rate[0] - speed) * a + (rate[1] - force) * b + force * c + height.dx(0) * c.dx(0)
    ) * ufl.dx
    model = bf.Transient.from_form(
        F, state=z, rate=rate, unknown=u, initial=ufl.as_vector([u, 0, 0])
    )
    start, options = space.vector(lambda x: np.cos(np.pi * x[0])), SolverOptions()
    amplitude = states.functional(
        2 * ufl.cos(np.pi * ufl.SpatialCoordinate(domain)[0]) * a * ufl.dx
    )
    for time in (0.3, 2.25):
        forward = model.at(time).linearise(None, options)
        found = forward.apply(start) @ amplitude, forward.apply_adjoint(amplitude) @ start
        assert WORLD.allreduce(np.array(found)) == pytest.approx(np.cos(np.pi * time), abs=1e-5)


def test_a_model_follows_its_constants_and_a_posterior_does_not():
    space = interval(8)
    u, q = fem.Function(space.V), fem.Constant(space.mesh, 1.0)
    model = bf.Transient(space, unknown=u, initial=u, q=q, walls=bf.Neumann())
    problem = bf.InverseProblem(forward=model, prior=bf.matern(space, range=2.0))
    sensors = bf.TimeSensors.grid(space, POINTS, [1.0], [[1.0] * 3], 1e-3)
    first = problem.condition(sensors)
    q.value = 2.0
    second = problem.condition(sensors)
    assert second.at([[0.5]]).mean / first.at([[0.5]]).mean == pytest.approx(np.e, rel=1e-3)
    (frame,) = bf.transient.series(first, [1.0], with_std=False)
    assert bf.evaluate(frame.mean, [[0.5]]) == pytest.approx(1, abs=1e-3)


def test_models_that_cannot_be_stated_get_one_clear_error():
    space = interval(4)
    u, prior = fem.Function(space.V), bf.matern(space, range=2.0)
    varying = bf.space_time_matern(prior, time_range=1.0, duration=1.0)
    model, in_time = bf.Transient(space), bf.Transient(space, times=varying.times)

    def condition(times, forward=model, prior=prior):
        sensors = bf.TimeSensors(space, POINTS[:2], times, [0, 0], 1.0)
        return bf.InverseProblem(forward=forward, prior=prior).condition(sensors)

    for attempt, message in [
        (lambda: condition([0.5, -0.1]), "reading 2 is at t = -0.1, before the start"),
        (lambda: model.at(-1), "before the start"),
        (lambda: condition([0.5, 2], in_time, varying), "after the last time of the prior, 1"),
        (lambda: condition([0.5, 2], None, varying), "outside the times of the prior"),
        (lambda: condition([0.5, 1], None), "need a field that varies in time"),
        (lambda: condition([0.5, 1], model, varying), "domain of the forward model"),
        (lambda: condition([0.5, np.nan]), "finite numbers"),
        (lambda: condition([0.5]), "one time for each"),
        (lambda: condition([0.5, 1]).state, r"model.at\(time\)"),
        (lambda: condition([0.5, 1], None, varying).at(POINTS), "at_time"),
        (
            lambda: bf.InverseProblem(forward=model, prior=prior).condition(
                bf.Sensors(space, POINTS, [0] * 3, 1.0)
            ),
            "need their times",
        ),
        (lambda: bf.Transient(space, unknown=u), "appears nowhere"),
        (lambda: bf.Transient(space, capacity=0), "the capacity cannot be 0"),
        (lambda: bf.Transient(space, times=[1, 2]), "must rise from t = 0"),
        (
            lambda: readings(
                bf.Transient(space, diffusivity=lambda t: 1 - 2 * t), POINTS, [1.0], 1.0
            ),
            "the diffusivity at t = .* falls to",
        ),
        (
            lambda: bf.space_time_matern(space, range=1.0, time_range=1.0),
            "`duration` or its `times`",
        ),
        (lambda: bf.space_time_matern(space, time_range=1.0, duration=1.0), "needs a `range`"),
    ]:
        with pytest.raises(bf.InputError, match=message):
            attempt()
