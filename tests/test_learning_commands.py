"""Fitted values, hyperpriors and `bayes-fem design`, from problem files."""

import h5py
import numpy as np
import pytest
from problem_files import SOLVE, WELLS, solved, summary_in, write, write_csv, write_problem
from scipy import stats
from test_fitting import matern_covariance, maximum

from bayes_fem.app.cli import main
from bayes_fem.io.results import load_results

pytestmark = pytest.mark.usefixtures("folder")

DESIGN = ("design", "p.toml", "--out", "out", "--add")
KRIGING = {
    "mesh": None,
    "forward": None,
    "prior": 'range = "fit"\nsd = "fit"\nsmoothness = 1.5\ntrend = ["1"]',
    "noise": 'sd = "fit"',
    "data": WELLS,
    "output": 'points = [0.5]\ncompute = ["point_std", "loo"]\nplots = false',
}
GIVEN_MESH = KRIGING | {"mesh": "cells = [100]"}
GIVEN = GIVEN_MESH | {"prior": "range = 0.3\nsd = 1\nsmoothness = 1.5", "noise": "sd = 0.1"}


def write_transect(folder, length=0.3, count=40, extra=None):
    """Readings of a Matérn field with ν = 3/2 and sd 1 around 5, with errors of 0.1."""
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(size=count))
    scaled = np.sqrt(12) / length * np.abs(x[:, None] - x)
    covariance = (1 + scaled) * np.exp(-scaled) + 0.01 * np.eye(count)
    values = 5 + np.linalg.cholesky(covariance) @ rng.normal(size=count)
    write_csv(folder / "wells.csv", x=x, value=values, **(extra or {}))
    return x, values


def test_the_fit_is_the_same_on_1_and_2_ranks_and_its_values_can_be_plugged_in(
    folder, start_python
):
    write_transect(folder)
    serial = solved(folder, **KRIGING)
    fitted = serial["fitted"]
    for name, truth in {"range": 0.3, "sd": 1, "noise_sd": 0.1}.items():
        low, high = fitted["intervals"][name]
        assert low < truth < high < 10 * low
    job = start_python(2, "-m", "bayes_fem", *SOLVE)
    errors = job.communicate()[1]
    assert job.returncode == 0, errors
    prior = f"range = {fitted['range']}\nsd = {fitted['sd']}\nsmoothness = 1.5\ntrend = [1]"
    plugged = KRIGING | {"prior": prior, "noise": f"sd = {fitted['noise_sd']}"}
    for other, rtol in ((summary_in(folder), 1e-5), (solved(folder, **plugged), 1e-3)):
        for key in ("state_mean", "state_std"):
            assert other["points"][key] == pytest.approx(serial["points"][key], rel=rtol)
        assert other["loo"]["rmse"] == pytest.approx(serial["loo"]["rmse"], rel=rtol)


def test_a_range_far_below_the_guess_gets_a_finer_mesh(folder, capsys):
    write_transect(folder, length=0.025, count=90)
    output = "points = [-2, 3]\ncompute = []\nplots = false"
    write_problem(folder, **KRIGING | {"mesh": 'mass = "lumped"', "output": output})
    assert main([*SOLVE, "-v"]) == 0
    assert "calls for another mesh" in capsys.readouterr().err
    summary = summary_in(folder)
    assert summary["fitted"]["range"] == pytest.approx(0.025, rel=0.3)
    assert summary["warnings"] == []


def test_tau_and_alpha_are_fitted_to_a_field(folder):
    k, x = np.pi * np.arange(1, 60), np.linspace(0, 1, 121)
    draws = np.random.default_rng(0).normal(size=len(k))
    write_csv(folder / "y.csv", x=x, y=np.sqrt(2) * np.sin(np.outer(x, k)) @ (3 * draws / k**2))
    fitted = solved(
        folder,
        mesh='cells = [120]\nmass = "lumped"',
        forward=None,
        prior='tau = "fit"\nalpha = "fit"',
        noise="n = 1e7",
        data='field = "y.csv"',
        output="compute = []\nplots = false",
    )["fitted"]
    assert fitted["alpha"] == pytest.approx(2, abs=0.4)
    assert fitted["intervals"]["tau"][0] < 3 < fitted["intervals"]["tau"][1]


def test_the_smoothness_and_the_precision_are_those_of_the_covariance_function(folder):
    x, values = write_transect(folder)
    prior = 'range = 0.3\nsd = 1\nsmoothness = "fit"\nmean = 5'
    mesh, output = (
        "cells = [400]\nextent = [[-0.5], [1.5]]\ndegree = 2",
        "compute = []\nplots = false",
    )
    keys = {"mesh": mesh, "prior": prior, "noise": 'n = "fit"', "output": output}
    fitted = solved(folder, **KRIGING | keys)["fitted"]

    def log_density(smoothness, noise):
        covariance = matern_covariance(x, 0.3, smoothness) + noise**2 * np.eye(len(x))
        return stats.multivariate_normal(cov=covariance).logpdf(values - 5)

    best, height = maximum(log_density, 1.5, 0.1)
    assert [fitted["smoothness"], fitted["noise_sd"]] == pytest.approx(best, 0.01)
    assert fitted["log_evidence"] == pytest.approx(height, abs=0.05)


def test_a_column_of_errors_is_scaled_by_a_fitted_factor(folder):
    write_transect(folder, extra={"sd": np.full(40, 0.05)})
    factor = solved(folder, **GIVEN_MESH)["fitted"]["noise_factor"]
    write_transect(folder)
    assert 0.05 * factor == pytest.approx(solved(folder, **GIVEN_MESH)["fitted"]["noise_sd"], 1e-2)


def test_a_wrong_noise_level_shows_in_leaving_one_out(folder):
    write_transect(folder)
    summary = solved(folder, **GIVEN | {"noise": "sd = 0.01"})
    assert any("standard deviations are too small" in line for line in summary["warnings"])


def test_a_hierarchical_posterior_writes_draws_of_what_it_reports(folder):
    write_transect(folder)
    summary = solved(
        folder,
        **GIVEN_MESH
        | {
            "prior": 'range = 0.3\nsd = "fit"\nsmoothness = 1.5\ntrend = ["1"]',
            "hyperprior": "sd = [0.1, 10]\nnoise_sd = [0, 1]\ndraws = 2000",
            "output": 'points = [0.5]\ncompute = ["std", "loo"]\nsamples = 2\nthreshold = 5',
        },
    )
    assert summary["hyperprior"]["sd"] == pytest.approx([0.1, 10])
    assert {"hyperparameters.png", "loo.png"} <= set(summary["files"])
    assert len(load_results("out").samples) == 2
    with h5py.File(folder / "out" / "draws.nc") as file:
        draws = {name: file["posterior"][name][:] for name in ("sd", "noise_sd", "u")}
    for name in ("sd", "noise_sd"):
        assert draws[name].shape == (4, 500)
        assert np.median(draws[name]) == pytest.approx(summary["fitted"][name], rel=0.02)
        ends = np.quantile(draws[name], [0.025, 0.975])
        assert ends == pytest.approx(summary["fitted"]["intervals"][name], rel=0.08)
    assert [draws["u"].std()] == pytest.approx(summary["points"]["std"], rel=0.08)


@pytest.mark.parallel
@pytest.mark.parametrize("goal", [None, "left"])
def test_the_designed_sensors_bring_the_promised_gain(folder, goal):
    output = 'compute = ["std", "trace"]\nfunctionals.left = {weight = "x < 0.5"}\nplots = '
    keys = {"noise": "sd = 0.001", "data": WELLS}
    write(folder / "wells.csv", "x,y\n0.2,0.3\n0.6,0.5\n")
    write_problem(folder, **keys, output=output + ("true" if goal else "false"))
    assert main([*DESIGN, "3", *(["--goal", goal] if goal else [])]) == 0
    design = summary_in(folder)["design"]
    assert (folder / "out" / "design.png").exists() == bool(goal)

    def variance(points):
        write_csv(folder / "wells.csv", x=points[:, 0], y=points[:, 1], value=0 * points[:, 0])
        summary = solved(folder, **keys, output=output + "false")
        return summary["functionals"][goal]["std"] ** 2 if goal else summary["trace"]

    before = variance(np.array([[0.2, 0.3], [0.6, 0.5]]))
    after = variance(np.array([[0.2, 0.3], [0.6, 0.5], *design["points"]]))
    assert sum(design["gains"]) == pytest.approx(before - after, rel=1e-4)


def test_design_picks_from_a_file_for_the_prediction_inside_the_padding(folder):
    write(folder / "wells.csv", "x,value\n0,1\n0.1,2\n0.9,1\n1,3\n")
    write(folder / "free.csv", "name,x,sd\na,0.05,0.1\nb,0.45,0.1\nc,0.5,9\n")
    write_problem(folder, **GIVEN | {"mesh": None, "prior": GIVEN["prior"] + "\ntrend = [1]"})
    assert main([*DESIGN, "1", "--candidates", "free.csv"]) == 0
    design = summary_in(folder)["design"]
    assert (design["goal"], design["points"]) == ("mean variance of the prediction", [[0.45]])


def test_a_first_layout_needs_no_data(folder):
    write_problem(folder, **GIVEN | {"data": None, "output": "plots = false"})
    assert main([*DESIGN, "3"]) == 0
    design = summary_in(folder)["design"]
    assert design["variance"] == pytest.approx(1, rel=0.05)
    assert np.diff(np.sort(np.ravel(design["points"]))).min() > 0.2


@pytest.mark.parametrize(
    ("arguments", "changes", "words"),
    [
        (["0"], {}, "--add must be from 1 to"),
        (["1", "--goal", "heat"], {}, "'heat' is not in the [output.functionals]"),
        (["1", "--candidates", "absent.csv"], {}, "absent.csv: no such file"),
        (["1", "--candidates", "far.csv"], {}, "far.csv, line 3"),
        (["3", "--candidates", "wells.csv"], {}, "cannot choose 3 of 2"),
        (["1"], {"data": "truth = 1"}, "a column sd"),
        (["1"], {"data": None, "prior": 'tau = "fit"'}, "needs [data]"),
        (["1"], {"prior": 'trend = ["value"]'}, "--candidates: the trend needs more"),
    ],
)
def test_a_bad_design_gets_one_line(folder, capsys, arguments, changes, words):
    write(folder / "wells.csv", "x,value\n0.2,1\n0.6,2\n")
    write(folder / "far.csv", "x\n0.2\n7\n")
    write_problem(folder, **GIVEN | {"output": ""} | changes)
    assert main([*DESIGN, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
