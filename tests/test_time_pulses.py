"""Inputs with short pulses, sharp spots that travel, or times as large as those of Unix."""

import math
import re

import numpy as np
import pytest
import ufl
from dolfinx import fem
from evolving import interval, square
from problem_files import SOLVE, solved, write_csv, write_problem
from scipy.special import erf

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.io.expressions import Expression
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.transient.enclosures import Enclosure, Marks
from bayes_fem.transient.events import events_of

FORMULAS = [
    "sin(9*t + x) * cos(t*t) - tan(t/3) + atan(t - x) / (t - 0.5)",
    "abs(t - x)**1.5 + (t - x)**3 + (t - 1)**-2 + cos(7*t)**30 + sin(t - x)**11 + 2**t",
    "where(t % 0.3 < x or not t > 1, floor(5*t), ceil(t/x)) + sign(t - x) + (t == 1)",
    "min(t, x, 1 - t) * max(t*x, 0.2) + hypot(t - 1, x) + atan2(t - 1, x - 0.5)",
    "exp(-((t - x)/0.01)**2) + tanh(50*(t - 1)) * erf(t - x) + 1/cosh(9*(t - x)) + log(t)*sqrt(t)",
]


@pytest.mark.parametrize("text", FORMULAS)
def test_an_enclosure_holds_all_values_and_shrinks_with_its_interval(text):
    random, formula = np.random.default_rng(0), Expression(text, "xt")
    x, low = random.uniform(size=2000), random.uniform(0, 2, 2000)
    widths = 10 ** random.uniform(-10, 0, 2000)
    marks = Marks(*np.zeros((2, 2000), bool), False)
    found = formula.evaluate({"x": x, "t": Enclosure(low, low + widths, marks)})
    values = formula.evaluate({"x": x, "t": low + np.linspace(0, 1, 30)[:, None] * widths})
    slack = 1e-12 * (1 + np.abs(values))
    assert ((found.low <= values + slack) & (values - slack <= found.high)).all()
    assert np.median((found.high - found.low)[widths < 1e-8]) < 1e-7


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x, t: (t > x[0]) & (t < x[0] + 1e-9), [0.3, 0.3 + 1e-9]),
        (lambda x, t: np.clip(1 - abs(t - x[0]) / 1e-6, 0, 2), 0.3 + np.array([-1e-6, 0, 1e-6])),
        (lambda x, t: np.interp(t - x[0], [0, 1e-5, 3e-5], [0, 1, 0]), [0.3, 0.30001, 0.30003]),
        (lambda x, t: np.linalg.norm(x - np.array([[1], [0]]) * t, axis=0) < 0.5, [0.6]),
    ],
)
def test_jumps_and_kinks_are_found_to_rounding(formula, expected):
    events = events_of(formula, np.array([[0.3], [0.4]]), 100.0, False, "it")
    assert events.times[events.times > 1e-9] == pytest.approx(expected, abs=1e-13)


def between(t, start, stop):
    return ufl.conditional(t > start, 1.0, 0.0) * ufl.conditional(t < stop, 1.0, 0.0)


def start_and_error(space, source, end=100.0, as_form=False, diffusivity=1.0):
    """The uniform initial state that a late reading of 3 implies, and `time_error`."""
    u, t = fem.Function((start := bf.scalar_space(space)).V), fem.Constant(space.mesh, 0.0)
    if source.__code__.co_argcount == 3:
        source = source(ufl.SpatialCoordinate(space.mesh), t, u)
    given = {"unknown": u, "initial": u, "time": t}
    if as_form:
        z, rate, v = fem.Function(space.V), fem.Function(space.V), ufl.TestFunction(space.V)
        F = ((rate - source) * v + z.dx(0) * v.dx(0)) * ufl.dx
        model = bf.Transient.from_form(F, state=z, rate=rate, **given)
    else:
        walls = bf.Neumann()
        model = bf.Transient(space, walls=walls, source=source, diffusivity=diffusivity, **given)
    problem = bf.InverseProblem(forward=model, prior=bf.independent(start, 100.0))
    posterior = problem.condition(bf.TimeSensors(space, [[0.5]], [end], [3.0], 1e-3))
    return start.values(posterior.mean)[0], bf.transient.time_error(posterior).solution


def travelling(x, t):
    return 100 * (t > 37.3 + x[0]) * (t < 37.31 + x[0])


def travelling_in_ufl(x, t, u):
    return 100 * between(t, 37.3 + x[0], 37.31 + x[0])


@pytest.mark.parametrize(
    ("cells", "source", "as_form", "start"),
    [
        pytest.param(4, travelling, False, 2, marks=pytest.mark.parallel),
        pytest.param(200, travelling, False, 2, marks=pytest.mark.parallel),
        (2, travelling_in_ufl, True, 2),
        (200, lambda x, t, u: u * travelling_in_ufl(x, t, u), False, 1.5),
        (200, lambda x, t: 1e4 * np.exp(-np.pi * (1e4 * (t - 37.3 - x[0])) ** 2), False, 2),
        (200, lambda x, t, u: 1e6 * between(t, 37.3, 37.300001), False, 2),
        (4, lambda t: 50.0 if math.fabs(t - 37.3) < 0.01 else 0.0, False, 2),
    ],
)
def test_a_short_pulse_adds_all_its_heat(cells, source, as_form, start):
    found, error = start_and_error(interval(cells, 1), source, as_form=as_form)
    assert found == pytest.approx(start, abs=1e-6)
    assert error < 0.01


def test_the_error_in_time_shows_a_pulse_that_the_samples_of_an_opaque_function_miss():
    found, error = start_and_error(interval(4, 1), lambda t: 500.0 if 37.3 < t < 37.302 else 0.0)
    assert error == pytest.approx(abs(found - 2) / 1e-3, rel=1e-3)
    assert error > 100


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (lambda t: 1.0 * (t > 1.7e9) * (t < 1.7e9 + 1), 2),
        (lambda t: np.exp(-np.pi * (t - 1.7e9) ** 2), 2),
        (lambda x, t, u: u * between(t, 1.7e9, 1.7e9 + 1), 1.5),
    ],
)
def test_a_second_counts_in_full_at_unix_times(source, start):
    found, error = start_and_error(interval(16, 1), source, 1.7e9 + 10, diffusivity=1e-3)
    assert found == pytest.approx(start, abs=1e-5)
    assert error < 0.01


def test_the_error_in_time_covers_the_drift_from_rounding():
    found, error = start_and_error(interval(100, 1), lambda t: 0 * t, 1.7e9)
    assert abs(found - 3) / 1e-3 < error < 100


def test_a_sharp_spot_that_travels_heats_as_its_closed_form_says():
    space, diffusivity, half = square(40, 2), 0.002, 0.1
    u = fem.Function(space.V)

    def spot(x, t):
        return 1.0 * (abs(x[0] - 0.25 - 0.4 * t) < half) * (abs(x[1] - 0.35 - 0.3 * t) < half)

    model = bf.Transient(space, unknown=u, initial=u, diffusivity=diffusivity, source=spot)
    points, times = np.array([[0.42, 0.46], [0.5, 0.55]]), np.array([0.5, 1.0])
    sensors = bf.TimeSensors.grid(space, points, times, sd=1e-3)
    pulled = model.pull_back([sensors.observation], SolverOptions())
    assert model.frozen().propagator.equation.survey(1.0).is_crowded

    ages = sensors.times[:, None, None] * (np.arange(2000)[:, None] + 0.5) / 2000
    offsets = (
        sensors.points[:, None] - [0.25, 0.35] - (sensors.times[:, None, None] - ages) * [0.4, 0.3]
    )
    widths = np.sqrt(4 * diffusivity * ages)
    shares = (erf((offsets + half) / widths) - erf((offsets - half) / widths)) / 2
    exact = sensors.times * shares.prod(axis=2).mean(axis=1)
    assert pulled.at_zero() == pytest.approx(exact, rel=0.01)


def test_a_pulse_that_cannot_be_followed_is_refused():
    with pytest.raises(bf.InputError, match=r"a term of F has a jump .* too many points"):
        start_and_error(interval(1000, 1), travelling_in_ufl, as_form=True)
    with pytest.raises(bf.InputError, match="the source jumps or peaks too often"):
        start_and_error(interval(4, 1), lambda t: t % 1e-5 < 1e-6)


@pytest.mark.parametrize("cells", [4, 64])
def test_a_problem_file_keeps_a_pulse_that_travels(folder, cells):
    write_csv(folder / "s.csv", x=[0.5], t=[100], value=[3])
    source = "100*(t > 37.3 + x)*(t < 37.31 + x)"
    summary = solved(
        folder,
        mesh=f"cells = [{cells}]",
        forward=f'capacity = 1\nwalls = "neumann"\nsource = "{source}"\ninitial = "u"',
        prior="scalar = true\nsd = 100",
        noise="sd = 0.001",
        data='sensors = "s.csv"',
        output="plots = false",
    )
    assert summary["values"]["u"]["mean"] == pytest.approx(2, abs=1e-6)
    assert summary["time_error"]["solution"] < 1e-3


@pytest.mark.parametrize(
    ("time", "message"),
    [
        (-1, "data.sensors: s.csv, line 2: the time -1 is before the start"),
        (1000, "prior.time_range: it is too short .* or set time_steps"),
    ],
)
def test_a_time_at_fault_is_blamed_on_one_key(folder, capfd, time, message):
    write_csv(folder / "s.csv", x=[0.5], t=[time], value=[3])
    write_problem(
        folder,
        mesh="cells = [4]",
        forward="capacity = 1",
        prior="scalar = true\nsd = 1\ntime_range = 1",
        noise="sd = 0.001",
        data='sensors = "s.csv"',
        output="points = [[0.5]]",
    )
    assert main(SOLVE) != 0
    assert re.match(rf"bayes-fem: error: [^:]*: {message}", capfd.readouterr().err)


def test_a_sharp_spot_on_a_wall_carries_an_unknown_flux():
    space = square(4)
    u, t = fem.Function(bf.facet_space(space, 1).V), fem.Constant(space.mesh, 0.0)
    y = ufl.SpatialCoordinate(space.mesh)[1]
    flux = bf.Neumann(100 * u * between(t, 1 + y, 1.01 + y))
    model = bf.Transient(space, unknown=u, time=t, walls={1: flux})
    pulled = model.pull_back(
        [bf.TimeSensors(space, [[0.5, 0.5]], [9.0]).observation], SolverOptions()
    )
    assert pulled.apply_to_field(lambda x: 2 * x[1]) == pytest.approx([1], abs=1e-5)
