"""Equations in time that are not linear: derivatives, closed forms, and posteriors."""

import runpy
from functools import cache

import basix.ufl
import numpy as np
import pytest
import ufl
from conftest import CHECKOUT
from dolfinx import fem
from evolving import WORLD, interval, joined, square
from scipy.special import erfc

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.transient import series, time_error

pytestmark = pytest.mark.filterwarnings("ignore:the posterior is not Gaussian")

OPTIONS = SolverOptions()
TIMES = np.array([0, 0.004, 0.05, 0.3, 0.302, 0.45, 1])


@cache
def case(name):
    """A model, a prior and sensors."""
    space = square(5) if name == "coefficients" else interval(8)
    z, t = fem.Function(space.V), fem.Constant(space.mesh, 0.0)
    x, exp = ufl.SpatialCoordinate(space.mesh), ufl.exp
    if name == "coefficients":
        # The state is linear, and the source is switched off just before a reading.
        u, prior = fem.Function(space.V), bf.matern(space, range=0.5, sd=0.5)
        walls = {1: bf.Dirichlet(exp(u)), 2: bf.Robin(exp(-u), 1.0), "others": bf.Neumann()}
        terms = {"diffusivity": 0.2 * exp(u), "capacity": exp(u / 2), "q": u**2, "walls": walls}
        terms |= {"source": lambda t: 5.0 * (t < 0.3), "initial": ufl.sin(u)}
    elif name == "flow":
        home = bf.scalar_space(space, 2)
        u, prior = fem.Function(home.V), bf.independent(home, 0.5)
        terms = {"velocity": [exp(u[0])], "diffusivity": 0.01 * exp(u[1])}
        terms["walls"] = {1: bf.Dirichlet(lambda t: 1 + np.sin(5 * t)), 2: bf.Neumann()}
    else:
        # A radiating wall, a conductivity that follows the temperature, and u that varies in time.
        prior = bf.space_time_matern(space, range=0.5, time_range=1, times=[0, 0.2, 0.5, 1], sd=0.5)
        u = fem.Function(space.V)
        walls = {1: bf.Dirichlet(exp(u) + t), 2: bf.Neumann(-exp(u) * z**4)}
        terms = {"diffusivity": (0.1 + z**2) * exp(u), "capacity": 1 + z**2, "walls": walls}
        terms |= {"source": exp(u) * x[0] * (1 + t), "initial": exp(u), "times": prior.times}
    model = bf.Transient(space, unknown=u, state=z, time=t, **terms)
    points = np.array([[0.03, 0.4], [0.5, 0.6], [0.9, 0.2]])[:, : space.dimension]
    return model, prior, bf.TimeSensors.grid(space, points, TIMES, sd=0.01)


def draws(prior, count):
    """Vectors of the whole space."""
    space = prior.space
    root = prior.covariance_root(OPTIONS)
    return space.embedding.extend(root(space.white_noise(1, 0, range(count))))


def read(model, sensors, vector, options=OPTIONS):
    """The readings at a u, and the observation that is their derivative there."""
    u = model.domain.function(vector)
    pulled = model.linearised(u, options).pull_back([sensors.observation], options)
    return pulled.gathered(pulled.apply_to_field(u)), pulled


def state_of(model, u, time, points):
    """The values at some points of the state that a u causes."""
    state = model.at(time).state(model.domain.interpolate(u), OPTIONS)
    reading = model.space.whole.evaluation(np.reshape(points, (-1, 1)))
    return reading.gathered(reading.apply_to_field(state))


@pytest.mark.parametrize(
    "name",
    ["flow", *(pytest.param(x, marks=pytest.mark.parallel) for x in ("coefficients", "state"))],
)
def test_the_readings_pass_taylor_and_adjoint_tests(name):
    model, prior, sensors = case(name)
    u, change = draws(prior, 2)
    values, pulled = read(model, sensors, u)
    weights = np.cos(np.arange(len(values)))
    gradient = pulled.apply_adjoint(weights[pulled.owned])
    slopes = pulled.gathered(pulled.apply(change))
    assert WORLD.allreduce(gradient @ change) == pytest.approx(weights @ slopes, rel=1e-11)
    large, small = (
        np.abs(read(model, sensors, u + h * change)[0] - values - h * slopes).max()
        for h in (1e-2, 1e-4)
    )
    assert large / small == pytest.approx(1e4, rel=0.03)


@pytest.mark.parametrize("name", ["coefficients", "flow"])
def test_steps_and_the_route_without_them_agree(name):
    model, prior, sensors = case(name)
    u, change = draws(prior, 2)
    pulled, time = read(model, sensors, u)[1], TIMES[4]
    view = model.at(time).linearise(model.domain.function(u), OPTIONS)
    stepped, sites = view.apply(change), sensors.observation.sites
    expected = pulled.gathered(pulled.apply(change))[sensors.times == time]
    assert sites.gathered(sites.apply(stepped)) == pytest.approx(expected, abs=2e-6)
    there = WORLD.allreduce(view.apply_adjoint(np.cos(stepped)) @ change)
    assert there == pytest.approx(WORLD.allreduce(np.cos(stepped) @ stepped), rel=1e-11)


def test_the_derivative_follows_a_short_pulse_long_after_the_start():
    space, late = interval(8), 1.7e9
    home = bf.scalar_space(space)
    u = fem.Function(home.V)
    model = bf.Transient(
        space, unknown=u, diffusivity=ufl.exp(u), source=lambda t: 1.0 * (t > late) * (t < late + 1)
    )
    sensors = bf.TimeSensors.grid(space, [[0.3]], late + np.array([0.01, 0.1, 1, 1.1]), sd=1.0)
    (above, _), (below, _), (_, pulled) = (
        read(model, sensors, np.array([h])) for h in (1e-4, -1e-4, 0.0)
    )
    assert pulled.apply(np.ones(1)) == pytest.approx((above - below) / 2e-4, abs=1e-7)


def test_checkpoints_give_the_same_gradient_in_less_memory():
    model, prior, sensors = case("state")
    gradients, kept = [], []
    for u, memory in zip(np.add(draws(prior, 1), [[0], [1e-13]]), (None, 1e-6), strict=True):
        pulled = read(model, sensors, u, SolverOptions(memory=memory))[1]
        gradients.append(joined(pulled.apply_adjoint(np.ones(len(pulled.owned)))))
        (trajectory,) = pulled._propagator._trajectories.values()
        kept.append(len(trajectory._record.steps) + trajectory._record.stride)
    assert gradients[1] == pytest.approx(gradients[0], abs=1e-9 * np.abs(gradients[0]).max())
    assert kept[1] <= 3 * kept[0] ** 0.5 < kept[0] / 3


@cache
def reaction():
    """∂z/∂t = z″ + u₀ z + u₁ z², whose walls follow the travelling wave of u = (6, −6)."""
    space = interval(40)
    home = bf.scalar_space(space, 2)
    u, z = fem.Function(home.V), fem.Function(space.V)
    terms = {"source": u[0] * z + u[1] * z**2, "initial": wave, "walls": bf.Dirichlet(wave)}
    return bf.Transient(space, unknown=u, state=z, **terms)


def wave(x, t):
    return (1 + np.exp(x[0] - 5 * t)) ** -2.0


def test_fishers_equation_carries_its_travelling_wave():
    x = np.array([0.2, 0.5, 0.8])
    for time in (0.01, 0.6):
        assert state_of(reaction(), [6, -6], time, x) == pytest.approx(wave([x], time), abs=1e-6)


@pytest.mark.parametrize("u", [[0, 300], pytest.param([1e308, 1e308], marks=pytest.mark.parallel)])
def test_a_state_that_blows_up_raises(u):
    with pytest.raises(bf.ConvergenceError, match="did not converge after t = "):
        state_of(reaction(), u, 1.0, [0.5])


def test_a_conductivity_that_follows_the_temperature_in_engineers_units():
    """With a capacity in proportion to it, its integral over the temperature obeys erfc."""
    space = interval(120)
    space_of_u = bf.scalar_space(space)
    u, z = fem.Function(space_of_u.V), fem.Function(space.V)
    factor = ufl.exp(u * (z - 300))
    terms = {"diffusivity": 40 * factor, "capacity": 4e6 * factor, "initial": 300.0}
    walls = {1: bf.Dirichlet(1300.0), 2: bf.Neumann()}
    model = bf.Transient(space, unknown=u, state=z, walls=walls, **terms)
    x, time = np.array([0.05, 0.2, 0.4]), 2000.0
    exact = 300 + np.log1p(np.expm1(1.5) * erfc(x / np.sqrt(4e-5 * time))) / 1.5e-3
    assert state_of(model, 1.5e-3, time, x) == pytest.approx(exact, abs=0.02)


def test_a_mixed_state_whose_parts_differ_in_size_and_one_has_no_rate():
    """a′ = −b / 1e8 with b = 1e8 exp(u) a², so that a = 1 / (1 + exp(u) t)."""
    space = interval(2, degree=1)
    V = fem.functionspace(space.mesh, basix.ufl.mixed_element([space.V.ufl_element()] * 2))
    home = bf.scalar_space(space)
    u, z, rate = fem.Function(home.V), fem.Function(V), fem.Function(V)
    v, (a, b) = ufl.TestFunction(V), z
    F = ((rate[0] + b / 1e8) * v[0] + (b / 1e8 - ufl.exp(u) * a**2) * v[1]) * ufl.dx
    model = bf.Transient.from_form(F, state=z, rate=rate, unknown=u, initial=(1.0, 0.0))
    view = model.at(3.0).linearised(home.interpolate(np.log(2)), OPTIONS)
    state = view.state(home.interpolate(np.log(2)), OPTIONS)
    assert np.sort(state.x.array)[[0, -1]] == pytest.approx([1 / 7, 2e8 / 49], rel=1e-6)
    slopes = view.linearise(None, OPTIONS).apply(np.ones(1))
    assert np.sort(slopes)[[0, -1]] == pytest.approx([-1e9 / 343, -6 / 49], rel=1e-5)


@cache
def decay(is_linear_in_state):
    """A problem with one unknown, its data, and the closed form of their readings."""
    space, times = interval(12), np.array([0.05, 0.1, 0.2])
    home = bf.scalar_space(space)
    u, z = fem.Function(home.V), fem.Function(space.V)
    if is_linear_in_state:
        terms = {"diffusivity": ufl.exp(u), "initial": lambda x: np.sin(np.pi * x[0])}
    else:
        terms = {"q": 10 * ufl.exp(u) * z, "initial": 1.0, "walls": bf.Neumann()}

    def exact(u, t=times):
        rates = np.multiply.outer(np.exp(u), t)
        return np.exp(-(np.pi**2) * rates) if is_linear_in_state else 1 / (1 + 10 * rates)

    model = bf.Transient(space, unknown=u, state=z, **terms)
    data = bf.TimeSensors.grid(space, [[0.5]], times, (exact(0.4) + 0.004)[:, None], sd=0.005)
    return bf.InverseProblem(forward=model, prior=bf.independent(home, 1.0)), data, exact


@pytest.mark.parametrize("is_linear_in_state", [True, False])
def test_a_posterior_and_its_forecast_match_quadrature(is_linear_in_state):
    problem, data, exact = decay(is_linear_in_state)
    grid = np.linspace(0, 0.8, 4001)
    weights = np.exp(-(((exact(grid) - data.values) / 0.005) ** 2).sum(axis=1) / 2 - grid**2 / 2)
    posterior, model = problem.condition(data), problem.forward_model

    def require_close(mean, sd, values):
        expected = np.average(values, weights=weights)
        spread = np.average((values - expected) ** 2, weights=weights) ** 0.5
        assert mean == pytest.approx(expected, abs=0.03 * spread)
        assert sd == pytest.approx(spread, rel=0.01)

    found = posterior.at([[0.5]])
    require_close(found.mean[0], found.sd[0], grid)
    later = posterior.at([[0.5]], of=model.at(0.15))
    require_close(later.mean[0], later.sd[0], exact(grid, 0.15))
    middle = model.space.whole.evaluation([[0.5]])
    (frame,) = series(posterior, [0.15])
    fields = frame.mean, frame.std.value
    require_close(
        *(middle.gathered(middle.apply_to_field(x))[0] for x in fields), exact(grid, 0.15)
    )
    assert 0 < time_error(posterior).solution < 0.01
    assert posterior.mesh_error().is_fine_enough


def test_the_reported_error_in_time_is_the_true_one():
    problem, data, exact = decay(False)
    space, u = data.space, fem.Function(problem.space.V)
    z = fem.Function(space.V)
    terms = {"q": 10 * ufl.exp(u) * z, "initial": 1.0, "walls": bf.Neumann()}
    errors = []
    for tolerance in (1e-2, None):
        model = bf.Transient(space, unknown=u, state=z, tolerance=tolerance, **terms)
        precise = data.with_values(exact(0.4)).with_sd(1e-8)
        posterior = bf.InverseProblem(forward=model, prior=problem.prior).condition(precise)
        misses = posterior.predict(precise).mean - exact(posterior.at([[0.5]]).mean[0])
        errors.append([time_error(posterior).solution, np.mean(misses**2) ** 0.5 / 1e-8])
    assert errors[0][0] == pytest.approx(errors[0][1], rel=0.2)
    assert errors[0][0] > 1 > 0.02 > max(errors[1]), errors


def test_a_history_is_recovered_with_the_error_of_its_knots():
    space = interval(6)
    home = bf.scalar_space(space)
    prior = bf.space_time_matern(home, time_range=1.0, times=np.linspace(0, 1, 6))
    u = fem.Function(home.V)
    model = bf.Transient(space, unknown=u, times=prior.times, source=ufl.exp(u), walls=bf.Neumann())
    times = np.linspace(0.1, 1, 10)
    # For u = t the state is exp(t) − 1 everywhere.
    data = bf.TimeSensors.grid(space, [[0.3]], times, np.expm1(times)[:, None], sd=1e-4)
    posterior = bf.InverseProblem(forward=model, prior=prior).condition(data)
    assert posterior.mean.values.ravel() == pytest.approx(prior.times, abs=1e-4)
    error = time_error(posterior)
    assert error.solution < 0.02
    assert error.knots > 1


def test_the_oude_korendijk_pumping_test_gives_the_published_fit(shared_data):
    demo = runpy.run_path(CHECKOUT / "demos" / "oude_korendijk.py")
    posterior = demo["pumping_test"](shared_data / "data" / "oude_korendijk")
    found, errors = posterior.at([[30.0]]), np.array([1.655 / 66.089, 0.0945])
    assert (np.abs(found.mean[0] - np.log([66.089, 2.541e-5])) < 0.1 * errors).all()
    assert found.sd[0] == pytest.approx(errors, rel=0.05)


def test_what_cannot_be_stated_is_refused():
    space = interval(4)
    u, z, other = (fem.Function(space.V) for _ in range(3))
    for terms, message in [
        ({"state": u}, "must be different Functions"),
        ({"state": 1.0}, "Function on space.V"),
        ({"state": z, "initial": z}, "initial state cannot depend on the state"),
        ({"state": z, "walls": bf.Dirichlet(z)}, "cannot depend on the state"),
        ({"state": z, "source": other * z**2}, "appears nowhere"),
    ]:
        with pytest.raises(bf.InputError, match=message):
            bf.Transient(space, unknown=u, **terms)
