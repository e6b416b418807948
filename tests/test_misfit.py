"""The misfit and the search for outliers, against dense kriging and draws from the model."""

import re

import numpy as np
import pytest
from problem_files import SOLVE, WELLS, solved, summary_in, write_csv, write_problem
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from scipy.special import kv
from survey import Survey

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.io.meshes import box_mesh
from bayes_fem.learning import gross_errors
from bayes_fem.learning.gross_errors import outliers
from bayes_fem.posterior.misfit import misfit
from bayes_fem.posterior.screening import Screen

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

KRIGING = {
    "mesh": "cells = [24, 24]\nextent = [[-0.3, -0.3], [1.3, 1.3]]",
    "forward": None,
    "prior": 'range = 0.7\nsd = 3\ntrend = ["1"]',
    "noise": "sd = 0.5",
    "data": WELLS,
    "output": "compute = []\nplots = false",
}
FITTED = {"prior": 'range = "fit"\nsd = "fit"\ntrend = ["1"]', "noise": 'sd = "fit"'}
PRECISE = {"mesh": KRIGING["mesh"] + "\ndegree = 3", "noise": "sd = 0.001"}


def dense_precision(survey, noise):
    """Of the readings, with the trend integrated out."""
    inverse = np.linalg.inv(survey.covariance(300, noise))
    weighted = inverse @ survey.X
    return inverse - weighted @ np.linalg.solve(survey.X.T @ weighted, weighted.T)


def write_wells(folder, noise=0.5, change=lambda values: values):
    """60 readings of an exact Matérn field around 20, with the range 0.7 and the sd 3."""
    rng = np.random.default_rng(3)
    points = rng.uniform(size=(60, 2))
    scaled = np.sqrt(8) / 0.7 * cdist(points, points) + 1e-12
    covariance = 9 * scaled * kv(1, scaled) + noise**2 * np.eye(60)
    values = change(20 + np.linalg.cholesky(covariance) @ rng.normal(size=60))
    write_csv(folder / "wells.csv", x=points[:, 0], y=points[:, 1], value=values)


def shifted(lines, by):
    return lambda values: values + by * np.isin(np.arange(len(values)) + 2, lines)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("noise", "trend", "correlated"),
    [(0.1, False, False), (1e-5, False, False), (0.01, True, False), (0.01, False, True)],
)
def test_the_misfit_is_the_quadratic_form_of_the_readings(noise, trend, correlated):
    survey = Survey(noise=noise, trend=trend, correlated=correlated)
    found = misfit(survey.problem, survey.sensors, n=noise**-2, tau=300)
    expected = survey.y @ dense_precision(survey, noise) @ survey.y
    assert found.chi_squared == pytest.approx(expected, rel=1e-4)
    assert found.degrees_of_freedom == 40 - 2 * trend
    assert found.p_value == pytest.approx(stats.chi2(40 - 2 * trend).sf(expected), rel=1e-2)


@pytest.mark.parallel
@pytest.mark.parametrize("kind", ["field", "precise", "coloured", "region", "pde", "sensors"])
def test_the_misfit_of_draws_from_the_model_is_chi_squared(kind):
    space = bf.Space(box_mesh([30]))
    A0, n, seen, freedom = space.laplacian(), 1e16 if kind == "precise" else 1e6, None, 29
    A = space.advection_diffusion(diffusivity=1.0, velocity=[2.0]) if kind == "pde" else A0
    noise = bf.Gaussian((A0**0.25 + 1) ** -2) if kind == "coloured" else None
    problem = bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-2), noise=noise)
    if kind == "region":
        seen, freedom = space.region(lambda x: x[0] > 0.5), 15
    if kind == "sensors":
        points = np.linspace(0.1, 0.9, 12)[:, None]
        seen, freedom = bf.Sensors(space, points, covariates=np.ones(12)), 11
    found = [
        misfit(problem, problem.simulate(u, n=n, seed=seed, sensors=seen), n=n, tau=30)
        for seed, u in enumerate(problem.sample_prior(40, 0, tau=30))
    ]
    assert {each.degrees_of_freedom for each in found} == {freedom}
    assert stats.kstest([each.p_value for each in found], "uniform").pvalue > 0.01
    assert not any(each.is_too_large for each in found)


@pytest.mark.parallel
@pytest.mark.parametrize("trend", [False, True])
def test_the_misfit_of_a_list_of_sensors_is_that_of_them_all(trend):
    survey = Survey(noise=0.01, trend=trend)
    halves = [survey.sensors.subset(each) for each in np.split(np.arange(40), [15])]
    found = misfit(survey.problem, [halves[0], halves[1].with_sd(0.01)], n=1e4, tau=300)
    expected = survey.y @ dense_precision(survey, 0.01) @ survey.y
    assert found.chi_squared == pytest.approx(expected, rel=1e-4)
    assert found.degrees_of_freedom == 40 - 2 * trend


@pytest.mark.parallel
@pytest.mark.parametrize("kind", ["field", "coloured", "region"])
def test_the_misfit_of_a_field_beside_sensors_is_chi_squared(kind):
    space = bf.Space(box_mesh([30]))
    A0, region = space.laplacian(), space.region(lambda x: x[0] > 0.5) if kind == "region" else None
    noise = bf.Gaussian((A0**0.25 + 1) ** -2) if kind == "coloured" else None
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2), noise=noise)
    white = bf.InverseProblem(A=A0, prior=problem.prior)
    sensors = bf.Sensors(space, np.linspace(0.1, 0.9, 12)[:, None], sd=0.01, covariates=np.ones(12))
    found = []
    for seed, u in enumerate(problem.sample_prior(30, 0, tau=30)):
        field = problem.simulate(u, n=1e6, seed=seed, sensors=region)
        readings = white.simulate(u, seed=100 + seed, sensors=sensors)
        found.append(misfit(problem, [readings, field], n=1e6, tau=30))
    assert {each.degrees_of_freedom for each in found} == {11 + (15 if kind == "region" else 29)}
    assert stats.kstest([each.p_value for each in found], "uniform").pvalue > 0.01


@pytest.mark.parametrize("sd", [0.1, 1e-5])
def test_a_matrix_as_forward_model_has_the_misfit_of_the_operator_it_equals(sd):
    space, rng = bf.Space(box_mesh([30])), np.random.default_rng(0)
    prior = bf.Gaussian(space.laplacian() ** -2)
    sensors = bf.Sensors(space, np.linspace(0.1, 0.9, 9)[:, None], rng.normal(size=9), sd=sd)
    own = bf.InverseProblem(forward=2 * sparse.eye_array(space.dofs), prior=prior)
    expected = misfit(bf.InverseProblem(prior=prior), sensors, tau=60)
    assert misfit(own, sensors, tau=30).chi_squared == pytest.approx(expected.chi_squared, rel=1e-4)


def test_the_misfit_and_the_screen_refuse_what_they_cannot_judge():
    survey = Survey(count=6, trend=False)
    sensors = survey.sensors.with_sd(0.01)
    with pytest.raises(bf.InputError, match="needs data"):
        misfit(survey.problem, [])
    with pytest.raises(bf.InputError, match="no other data"):
        Screen(survey.problem.condition([sensors, sensors]), sensors)


@pytest.mark.parallel
@pytest.mark.parametrize("exhaustive", [True, False])
@pytest.mark.parametrize("kind", [{}, {"trend": False, "own_sd": True}, {"correlated": True}])
def test_outliers_are_predicted_by_kriging_from_the_other_readings(monkeypatch, kind, exhaustive):
    if not exhaustive:
        monkeypatch.setattr(gross_errors, "FEW_SENSORS", 39)
    survey = Survey(noise=0.01, **kind)
    sensors, n = survey.sensors, 1e4
    if sensors.sd is not None:
        sensors, n = sensors.with_sd(0.01 * sensors.sd), None
    assert len(outliers(survey.problem, sensors, n=n, tau=300)) == 0

    wrong, values = [7, 21], survey.y.copy()
    values[wrong] += [50, -5]
    found = outliers(survey.problem, sensors.with_values(values), n=n, tau=300)
    precision = dense_precision(survey, 0.01)[wrong]
    expected = values[wrong] - np.linalg.solve(precision[:, wrong], precision @ values)
    assert found.indices.tolist() == wrong
    assert found.predictions == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("alpha", "n"), [(2, 1e4), (2, 1e18), (3.5, 1e8), (4, 1e12), (4, 1e18)])
def test_the_misfit_of_a_field_is_the_sum_over_its_eigenvectors(alpha, n):
    space = bf.Space(box_mesh([200]), mass="lumped")
    A0, k = space.laplacian(), np.arange(1, 200)
    eigenvalues = (400 * np.sin(k * np.pi / 400)) ** 2
    scores = np.random.default_rng(0).normal(size=199)
    amplitudes = scores * np.sqrt(eigenvalues ** -(alpha + 2.0) + 1 / n)
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-alpha))
    found = misfit(problem, lambda x: 2**0.5 * np.sin(np.pi * np.outer(x[0], k)) @ amplitudes, n=n)
    assert found.chi_squared == pytest.approx(scores @ scores, rel=1e-3)


def test_many_outliers_among_many_sensors_do_not_hide_each_other():
    space, rng = bf.Space(box_mesh([16, 16])), np.random.default_rng(0)
    problem, points = bf.InverseProblem(prior=bf.matern(space, range=0.5)), rng.random((600, 2))
    values = problem.sample_prior(1, 0).at(points)[0] + rng.normal(0, 0.2, 600)
    sensors = bf.Sensors(space, points, values, sd=0.2)
    assert len(outliers(problem, sensors)) == 0
    values[:50] += 30
    assert sorted(outliers(problem, sensors.with_values(values)).indices) == list(range(50))


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("keys", "noise", "lines", "by"),
    [
        (FITTED, 0.5, [], 0),
        (FITTED, 0.5, [9], 1400),
        (FITTED, 0.5, [9, 30, 31, 55], 25),
        ({"prior": 'range = 0.7\nsd = "fit"\ntrend = ["1"]', "hyperprior": ""}, 0.5, [40], -25),
        (PRECISE, 0.001, [], 0),
        (PRECISE, 0.001, [12, 13], 15),
    ],
    ids=["clean", "swallowed", "several", "hierarchical", "clean and precise", "precise"],
)
def test_solve_names_the_lines_of_outliers_and_no_others(folder, keys, noise, lines, by):
    write_wells(folder, noise, shifted(lines, by))
    summary = solved(folder, **KRIGING | keys)
    assert sorted(each["line"] for each in summary["misfit"]["outliers"]) == lines
    named = " ".join(each for each in summary["warnings"] if "the others predict" in each)
    assert named.count("wells.csv, line") == len(lines)
    assert all(f"wells.csv, line {line} reads" in named for line in lines)
    assert not any("skewed" in each for each in summary["warnings"])


@pytest.mark.parametrize(
    ("changes", "is_refuted"),
    [({}, False), ({"prior": "range = 0.7\nsd = 0.3"}, True), ({"noise": "sd = 20"}, False)],
)
def test_solve_warns_of_a_model_that_cannot_explain_the_readings(folder, changes, is_refuted):
    write_wells(folder)
    summary = solved(folder, **KRIGING | changes)
    assert summary["misfit"]["too_large"] == is_refuted
    assert any("cannot explain the data" in each for each in summary["warnings"]) == is_refuted
    assert summary["misfit"]["outliers"] == []


@pytest.mark.parallel
def test_a_coarse_mesh_is_blamed_before_correct_readings(folder):
    rng, k = np.random.default_rng(0), np.pi * np.arange(1, 2000)
    x = np.linspace(0.05, 0.95, 40)
    state = 2**0.5 * np.sin(np.outer(x, k)) @ (rng.normal(size=len(k)) / k**3)
    write_csv(folder / "wells.csv", x=x, value=state + 1e-8 * rng.normal(size=len(x)))
    keys = {"forward": "", "prior": "alpha = 1\ntau = 1", "noise": "sd = 1e-8", "data": WELLS}
    keys["output"] = KRIGING["output"]
    coarse = solved(folder, mesh="cells = [38]", **keys)
    assert coarse["misfit"]["outliers"]
    doubts = [each for each in coarse["warnings"] if "wells.csv" in each]
    assert len(doubts) == 2
    assert all("the first suspect is the mesh" in each for each in doubts)
    assert not any("remove" in each or "outlier" in each for each in doubts)
    untested = solved(folder, mesh="cells = [38]\nestimate_error = false", **keys)
    assert any("try a finer one first" in each for each in untested["warnings"])
    assert solved(folder, mesh="cells = [400]\ndegree = 2", **keys)["warnings"] == []


def test_without_a_mesh_only_the_model_and_the_readings_are_blamed(folder):
    write_wells(folder)
    keys = KRIGING | {"mesh": None}
    [refuted] = solved(folder, **keys | {"prior": "range = 0.7\nsd = 0.3"})["warnings"]
    assert "cannot explain the data" in refuted
    assert "mesh" not in refuted
    write_wells(folder, change=shifted([9], 100))
    said = " ".join(solved(folder, **keys)["warnings"])
    assert "a gross outlier: wells.csv, line 9" in said
    assert "mesh" not in said


@pytest.mark.parametrize("region", ["", 'region = "x > 0.5"'])
@pytest.mark.parametrize("noise_sd", [0.001, 0.01])
def test_solve_warns_of_a_field_that_is_noisier_than_it_was_told(folder, capsys, region, noise_sd):
    data = f'truth = "sin(pi*x)*sin(pi*y)"\nnoise_sd = {noise_sd}\n{region}'
    write_problem(folder, prior="tau = 30", data=data)
    assert main(SOLVE) == 0
    printed, found = capsys.readouterr(), summary_in(folder)["misfit"]
    assert f"Misfit: {found['ratio']:.3g} times what the model expects" in printed.out
    assert ("cannot explain the data" in printed.err) == (noise_sd == 0.01)


def test_skewed_readings_get_the_advice_to_take_logarithms(folder):
    write_wells(folder, change=lambda values: np.exp((values - 20) / 1.5))
    advice = '{value = "log(value)"}'
    assert any(advice in each for each in solved(folder, **KRIGING | FITTED)["warnings"])
    summary = solved(folder, **KRIGING | FITTED | {"data": f"{WELLS}\ncolumns = {advice}"})
    assert not any("skewed" in each or "outlier" in each for each in summary["warnings"])


@pytest.mark.parametrize("values", [[1], [1, 900], [0, 0, 0, 0, 0], [5, 5, 5, 5, 5, 5, 5432]])
def test_very_few_or_equal_readings_are_checked_too(folder, values):
    write_csv(folder / "wells.csv", x=np.linspace(0.2, 0.8, len(values)), value=values)
    keys = {"mesh": "cells = [40]", "prior": "range = 0.5\nsd = 5\nsmoothness = 1.5"}
    found = solved(folder, **KRIGING | keys)["misfit"]
    assert found["too_large"] == (max(values) > 100)
    assert [each["line"] for each in found["outliers"]] == [8] * (max(values) == 5432)


def test_values_far_from_zero_are_printed_with_the_digits_that_differ(folder, capsys):
    write_wells(folder, change=lambda values: shifted([9], 100)(values) + 1e9)
    summary = solved(folder, **KRIGING | {"mesh": None})
    printed = capsys.readouterr()
    row, [outlier] = summary["trend"]["1"], summary["misfit"]["outliers"]
    shown = re.search(r"of 1: (\S+), sd .* interval (\S+) to (\S+)", printed.out).groups()
    expected = [row["mean"], row["lower"], row["upper"]]
    assert list(map(float, shown)) == pytest.approx(expected, abs=row["std"] / 20)
    shown = re.search(r"reads (\S+), .* predict \((\S+)\)", printed.err).groups()
    assert list(map(float, shown)) == pytest.approx(
        [outlier["value"], outlier["prediction"]], abs=5
    )
