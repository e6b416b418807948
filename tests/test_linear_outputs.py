"""What `solve` reports, saves and draws for unknowns anywhere, any data, and time.

Values at points come from other solves than fields, series and functionals do, so each is a check
on the others.
"""

import csv

import numpy as np
import pytest
from mpi4py import MPI
from problem_files import solved, write_csv

import bayes_fem as bf
from bayes_fem.io.results import load_results

WORLD = MPI.COMM_WORLD
SQUARE = "cells = [8, 8]\nestimate_error = false"
MATERN = "range = 0.6\nsd = 1"
TOP_FLUX = 'walls = {top = {neumann = "u"}, others = "dirichlet"}'


@pytest.fixture
def folder(shared_tmp_path, monkeypatch):
    monkeypatch.chdir(shared_tmp_path)
    return shared_tmp_path


def scattered(folder, name="wells.csv", count=25, **columns):
    x, y = np.random.default_rng(len(name)).uniform(0.1, 0.9, (2, count))
    write_csv(folder / name, x=x, y=y, **columns)


def in_time(folder, times=(0.02, 0.05, 0.1, 0.2)):
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 6))
    x, y, t = np.tile(x, len(times)), np.tile(y, len(times)), np.repeat(times, 6)
    write_csv(folder / "wells.csv", x=x, y=y, t=t)
    return x, y, t


def table(folder, name):
    with (folder / "out" / name).open() as file:
        return {heading: list(cells) for heading, *cells in zip(*csv.reader(file), strict=True)}


def numbers(cells):
    return np.array(cells, float)


def at(field, *points):
    return bf.evaluate(field, points)


def pictures(summary):
    return {name for name in summary["files"] if name.endswith(".png")}


@pytest.mark.parallel
def test_a_flux_lies_on_its_wall_and_the_state_in_the_volume(folder):
    scattered(folder)
    on_wall, inside = [0.375, 1.0], [0.5, 0.5]
    summary = solved(
        folder,
        mesh=SQUARE,
        forward=TOP_FLUX,
        prior="alpha = 2\ntau = 10",
        noise="sd = 0.002",
        data='sensors = "wells.csv"\ntruth = "sin(pi*x)"',
        output=f"points = {[on_wall, inside]}\nthreshold = 0.9\nsamples = 2\n"
        'compute = ["std", "state_std", "trace", "evidence", "loo", "spc"]\n'
        "functionals = {total = {}}",
    )
    results, points = load_results("out"), summary["points"]
    assert results.mesh.topology.dim == 1 and (summary["dofs"], summary["unknown_values"]) == (
        81,
        7,
    )
    for name in ("mean", "std", "lower", "upper", "exceedance"):
        assert points[name] == [pytest.approx(at(results.fields[name], on_wall)[0], 1e-4), None]
    for key, name in (("state_mean", "state"), ("state_std", "state_std")):
        assert points[key] == pytest.approx(at(results.fields[name], on_wall, inside), 1e-4)
    assert table(folder, "points.csv")["mean"][1] == ""
    along = np.column_stack([np.linspace(0, 1, 9), np.ones(9)])
    integral = np.trapezoid(at(results.fields["mean"], *along), dx=1 / 8)
    assert summary["functionals"]["total"]["mean"] == pytest.approx(integral)
    assert abs(integral - 2 / np.pi) < 4 * summary["functionals"]["total"]["std"]
    assert results.samples[1].function_space == results.fields["mean"].function_space
    sensors = table(folder, "sensors.csv")
    places = numbers([sensors["x"], sensors["y"]]).T
    assert numbers(sensors["state_mean"]) == pytest.approx(
        at(results.fields["state"], *places), 1e-4
    )
    assert summary["trace"] == pytest.approx(summary["spc"]["spread"]) and "log_evidence" in summary
    assert pictures(summary) == {"posterior.png", "state.png", "sensors.png", "loo.png"}


def test_several_unknowns_are_reported_by_name(folder):
    scattered(folder)
    tables = {
        "unknowns.flux": MATERN,
        "unknowns.heat": "scalar = true\nsd = 5",
        "unknowns.level": 'zones = ["left", "right"]\nsd = 1',
    }
    summary = solved(
        folder,
        mesh=SQUARE,
        forward='source = "heat"\nwalls = {top = {neumann = "flux"}, left = {neumann = "level"}, '
        'right = {neumann = "level"}, others = "dirichlet"}',
        noise="sd = 0.002",
        data='sensors = "wells.csv"\ntruth = {flux = "x", heat = 2, level = [0.5, -1]}',
        output="points = [[0.5, 1.0], [0.0, 0.4]]\nsamples = 1\nthreshold = 0",
        **tables,
    )
    results, values, points = load_results("out"), summary["values"], summary["points"]
    assert table(folder, "values.csv")["name"] == ["heat", "level_left", "level_right"]
    assert [row["truth"] for row in values.values()] == pytest.approx([2, 0.5, -1])
    assert all(abs(row["mean"] - row["truth"]) < 4 * row["std"] for row in values.values())
    for key in ("mean", "std"):
        assert points[f"level_{key}"] == [None, pytest.approx(values["level_left"][key], 1e-4)]
        assert points[f"heat_{key}"] == pytest.approx([values["heat"][key]] * 2, 1e-4)
        expected = at(results.fields[f"flux_{key}"], [0.5, 1.0])[0]
        assert points[f"flux_{key}"] == [pytest.approx(expected, 1e-4), None]
    assert set(results.samples[0]) == {"flux", "heat", "level"}
    assert {"posterior.png", "posterior_heat.png", "posterior_level.png"} < pictures(summary)


@pytest.mark.parametrize("is_hierarchical", [False, True])
def test_the_series_of_the_state_agrees_with_the_points(folder, is_hierarchical):
    in_time(folder)
    summary = solved(
        folder,
        mesh="cells = [6, 6]\nestimate_error = " + ("false" if is_hierarchical else "true"),
        forward='capacity = 1\ndiffusivity = 0.2\ninitial = "u"\nsource = "t"',
        prior='alpha = 2\ntau = "fit"' if is_hierarchical else "alpha = 2\ntau = 20",
        noise="sd = 0.01",
        hyperprior="draws = 8" if is_hierarchical else None,
        data='sensors = "wells.csv"\ntruth = "sin(pi*x)*sin(pi*y)"',
        output='points = [[0.5, 0.5]]\ntimes = [0, 0.1, 0.5]\ncompute = ["std", "state_std"]\n'
        f"plots = {str(not is_hierarchical).lower()}",
    )
    results, points = load_results("out"), summary["points"]
    series = results.series["state"]
    assert series.times.tolist() == points["t"] == [0, 0.1, 0.5] and "state.pvd" in summary["files"]
    for key, name in (("state_mean", "state"), ("state_std", "state_std")):
        assert points[key] == pytest.approx([at(x[name], [0.5, 0.5])[0] for x in series], 1e-3)
    assert points["std"] == pytest.approx([points["state_std"][0]] * 3, 1e-3)
    assert summary["state_std_max"] == pytest.approx(summary["std_max"], 1e-3)
    assert list(table(folder, "sensors.csv")) == ["x", "y", "t", "value", "state_mean", "sd"]
    if not is_hierarchical:
        assert summary["time_error"]["solution"] < 0.01 < summary["mesh_error"]["mean"]
        assert pictures(summary) == {"posterior.png", "state.png", "sensors.png"}


@pytest.mark.parametrize(
    "times", [pytest.param("", marks=pytest.mark.parallel), "times = [0.033, 0.15]"]
)
def test_a_flux_that_varies_in_time_is_a_series(folder, times):
    in_time(folder)
    summary = solved(
        folder,
        mesh=SQUARE,
        forward=f"capacity = 1\n{TOP_FLUX}",
        prior=f"{MATERN}\ntime_range = 0.3",
        noise="sd = 0.005",
        data='sensors = "wells.csv"\ntruth = "x + 5*t"',
        output=f"points = [[0.5, 1.0]]\nsamples = 2\n{times}",
    )
    results, points = load_results("out"), summary["points"]
    series = results.series["u"]
    time = points["t"][-1]
    for name in ("mean", "std", "upper"):
        assert points[name][-1] == pytest.approx(at(series.at(time)[name], [0.5, 1.0])[0], 1e-3)
    assert at(series.at(time)["truth"], [0.5, 1.0]) == pytest.approx(0.5 + 5 * time)
    assert len(series) == 2 if times else len(series) == len(results.samples[1]) > 10
    assert pictures(summary) == {"posterior.png", "history.png", "state.png", "sensors.png"}


def test_a_number_that_varies_in_time_is_a_table(folder):
    write_csv(folder / "wells.csv", x=[0.2] * 20, t=np.linspace(0.05, 1, 20))
    summary = solved(
        folder,
        mesh="cells = [20]\nestimate_error = false",
        forward='capacity = 1\nwalls = {left = {neumann = "u"}, others = "dirichlet"}',
        prior="scalar = true\nsd = 1\ntime_range = 0.7",
        noise="sd = 0.005",
        data='sensors = "wells.csv"\ntruth = "sin(4*t)"',
        output="compute = []",
    )
    t, mean, std = (numbers(table(folder, "values.csv")[key]) for key in ("t", "mean", "std"))
    assert summary["values"]["u"]["mean"] == mean.tolist() and np.median(std) < 0.1
    assert (np.abs(mean - np.sin(4 * t)) < 4 * std).all()


def test_kriging_in_time_maps_the_prediction(folder):
    x, y, t = in_time(folder)
    write_csv(folder / "wells.csv", x=x, y=y, t=t, value=10 + 20 * t + np.sin(3 * x))
    summary = solved(
        folder,
        mesh=SQUARE,
        forward=None,
        prior=f'{MATERN}\ntime_range = 0.3\ntrend = ["1", "t"]',
        noise="sd = 0.05",
        data='sensors = "wells.csv"',
        output="points = [[0.5, 0.5]]\ntimes = [0.05, 0.15]\nthreshold = 13",
    )
    series, points = load_results("out").series, summary["points"]
    assert list(series) == ["u"] and points["mean"] == pytest.approx([12, 14], abs=0.5)
    for key, name in [(x, x) for x in ("mean", "std", "exceedance")] + [
        ("residual_mean", "residual")
    ]:
        expected = [at(frame[name], [0.5, 0.5])[0] for frame in series["u"]]
        assert points[key] == pytest.approx(expected, 1e-3, 1e-4)


def test_each_set_has_its_table_its_noise_and_its_outliers(folder):
    rng = np.random.default_rng(1)
    x1, y1, x2, y2, x, y = rng.uniform(0, 1, (6, 40))
    along = np.hypot(x2 - x1, y2 - y1) * (1 + (x1 + x2) / 2) + rng.normal(0, 0.002, 40)
    write_csv(folder / "rays.csv", x1=x1, y1=y1, x2=x2, y2=y2, value=along)
    along[7] += 1
    write_csv(folder / "faulty.csv", x1=x1, y1=y1, x2=x2, y2=y2, value=along)
    write_csv(folder / "wells.csv", x=x, y=y, value=1 + x + rng.normal(0, 0.1, 40))
    common = {"mesh": SQUARE, "forward": None, "prior": "range = 3\nsd = 1\nsmoothness = 2"}
    common |= {"noise": "sd = 0.002"}
    summary = solved(
        folder,
        data='rays = "rays.csv"',
        output='compute = ["loo"]',
        **common | {"data.wells": 'sensors = "wells.csv"\nsd = "fit"'},
    )
    rays, wells = table(folder, "rays.csv"), table(folder, "data_wells.csv")
    assert numbers(rays["y2"]) == pytest.approx(y2) and numbers(wells["x"]) == pytest.approx(x)
    assert numbers(wells["sd"]) == pytest.approx(summary["fitted"]["noise_sd_wells"])
    assert summary["fitted"]["noise_sd_wells"] == pytest.approx(0.1, 0.3)
    for name, columns in (("rays", rays), ("wells", wells)):
        scores = (numbers(columns["value"]) - numbers(columns["state_mean"])) / numbers(
            columns["sd"]
        )
        assert summary["misfit"]["sets"][name]["residual_rms"] == pytest.approx(
            np.mean(scores**2) ** 0.5
        )
        left_out = numbers(table(folder, f"loo_{name}.csv")["residual"])
        assert summary["loo"]["sets"][name]["rmse"] == pytest.approx(np.mean(left_out**2) ** 0.5)
    assert not summary["misfit"]["outliers"] and {"rays.png", "loo_wells.png"} < pictures(summary)

    tables = {"data.shots": 'rays = "faulty.csv"\nsd = 0.002', "noise": "sd = 0.1"}
    summary = solved(
        folder, data='sensors = "wells.csv"', output="plots = false", **common | tables
    )
    assert [(row["set"], row["line"]) for row in summary["misfit"]["outliers"]] == [("shots", 9)]
    assert any("faulty.csv, line 9 reads" in each for each in summary["warnings"])


def test_experiments_share_a_table_and_one_has_its_state_saved(folder):
    scattered(folder, count=20, experiment=["cold", "warm"] * 10)
    tables = {"experiments.cold": "", "experiments.warm": "source = 30"}
    summary = solved(
        folder,
        mesh=SQUARE,
        forward=TOP_FLUX,
        prior=MATERN,
        noise="sd = 0.01",
        data='sensors = "wells.csv"\ntruth = "x"',
        output='experiment = "warm"\nplots = false',
        **tables,
    )
    columns, state = table(folder, "sensors.csv"), load_results("out").fields["state"]
    is_warm = np.array(columns["experiment"]) == "warm"
    saved = at(state, *numbers([columns["x"], columns["y"]]).T)
    assert is_warm.sum() == 10 and summary["misfit"]["sets"]["sensors"]["readings"] == 20
    assert (np.isclose(numbers(columns["state_mean"]), saved, 1e-4) == is_warm).all()


@pytest.mark.parallel
def test_functionals_over_facets_integrate_the_saved_state(folder):
    scattered(folder)
    summary = solved(
        folder,
        mesh=SQUARE,
        forward=TOP_FLUX,
        prior=MATERN,
        noise="sd = 0.01",
        data='sensors = "wells.csv"\ntruth = "x"',
        output='plots = false\n[output.functionals]\nflux = {facets = "top"}\nall = {}\n'
        'hot = {of = "state", tag = "top"}\n'
        'left = {of = "state", facets = ["top", "left"], weight = "2*(x < 0.5)"}',
    )
    found = {name: row["mean"] for name, row in summary["functionals"].items()}
    state = at(load_results("out").fields["state"], *([x / 8, 1] for x in range(9)))
    assert found["flux"] == pytest.approx(found["all"])
    assert found["hot"] == pytest.approx(np.trapezoid(state, dx=1 / 8))
    assert found["left"] == pytest.approx(2 * np.trapezoid(state[:5], dx=1 / 8))


def test_a_tolerance_refines_the_wall_with_the_volume(folder):
    scattered(folder, count=10)
    tables = {"forward": TOP_FLUX, "prior": "alpha = 2\ntau = 10", "noise": "sd = 0.01"}
    tables |= {"data": 'sensors = "wells.csv"\ntruth = "sin(pi*x)"'}
    tables |= {"output": "points = [[0.5, 1.0]]\nplots = false"}
    summary = solved(folder, mesh="cells = [4, 4]\ntolerance = 0.1", **tables)
    error, sensors = summary["mesh_error"], table(folder, "sensors.csv")
    assert error["within_tolerance"] and error["unknowns"][0] == 25 < summary["dofs"]
    write_csv(folder / "wells.csv", **{key: sensors[key] for key in ("x", "y", "value")})
    tables["data"] = 'sensors = "wells.csv"'
    fine = solved(folder, mesh="cells = [64, 64]\nestimate_error = false", **tables)["points"]
    assert abs(summary["points"]["mean"][0] - fine["mean"][0]) < 0.2 * fine["std"][0]
    assert summary["points"]["std"] == pytest.approx(fine["std"], 0.15)


def test_knots_that_are_too_far_apart_are_named(folder):
    write_csv(folder / "wells.csv", x=[0.1] * 20, t=np.linspace(0.05, 1, 20))
    summary = solved(
        folder,
        mesh="cells = [10]",
        forward='capacity = 1\nwalls = {left = {neumann = "u"}, others = "dirichlet"}',
        prior="scalar = true\nsd = 1\ntime_range = 0.3\ntime_steps = 4",
        noise="sd = 0.005",
        data='sensors = "wells.csv"\ntruth = "t"',
        output="plots = false",
    )
    assert summary["time_error"]["knots"] > 0.5 > 10 * summary["time_error"]["solution"]
    assert any("raise prior.time_steps" in each for each in summary["warnings"])


def test_a_number_that_is_read_directly_has_the_textbook_posterior(folder):
    scattered(folder, count=4, value=[1, 2, 3, 6])
    summary = solved(
        folder,
        mesh="cells = [4, 4]",
        forward=None,
        prior="scalar = true\nsd = 1",
        noise="sd = 2",
        data='sensors = "wells.csv"',
        output='compute = ["std", "state_std"]\nsamples = 1',
    )
    row = summary["values"]["u"]
    assert (row["mean"], row["std"]) == pytest.approx((1.5, 0.5**0.5), 1e-5)
    assert load_results("out").fields["state_std"].x.array == pytest.approx(row["std"])
    assert pictures(summary) == {"posterior.png", "sensors.png"}
