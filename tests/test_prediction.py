"""With a trend and no forward operator, `solve` reports the prediction: against dense kriging."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from problem_files import WELLS, WORLD, solved, summary_in, write_csv, write_problem
from scipy.stats import norm

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.app.outputs import pictures
from bayes_fem.fem import matern_walls
from bayes_fem.io.results import load_results

X, VALUES = np.array([0.1, 0.25, 0.4, 0.5, 0.9]), np.array([11, 13.5, 14, 16, 19])
HEIGHTS = np.array([3.0, 1, 4, 1, 5])
MATERN = "range = 0.5\nsd = 2\nsmoothness = 1.5"
KRIGING = {
    "mesh": "cells = [50]\ndegree = 2",
    "forward": None,
    "prior": f'{MATERN}\ntrend = ["1", "x"]',
    "noise": "sd = 0.5",
    "data": WELLS,
}
# A wide mesh keeps its boundary from changing the covariance between 0 and 1.
WIDE = KRIGING | {"mesh": "cells = [150]\nextent = [[-1], [2]]\ndegree = 2"}


@pytest.fixture(autouse=True)
def wells(folder):
    write_csv(folder / "wells.csv", x=X, value=VALUES, height=HEIGHTS)


def kriged(places, at_sensors=X, at_places=None, errors=None):
    """The mean and covariance of universal kriging with a constant and one covariate."""

    def matern(a, b):
        scaled = np.sqrt(12) / 0.5 * np.abs(a[:, None] - b)
        return 4 * (1 + scaled) * np.exp(-scaled)

    trend = np.column_stack([np.ones(5), at_sensors])
    total = matern(X, X) + (0.25 * np.eye(5) if errors is None else errors)
    inverse = np.linalg.inv(np.block([[total, trend], [trend.T, np.zeros((2, 2))]]))
    covariate = places if at_places is None else at_places
    links = np.column_stack([matern(places, X), np.ones(len(places)), covariate])
    return links @ inverse[:, :5] @ VALUES, matern(places, places) - links @ inverse @ links.T


def at(field, places):
    return bf.evaluate(field, np.reshape(places, (-1, 1)))


@pytest.mark.parallel
def test_the_plain_names_are_those_of_universal_kriging(folder):
    places = np.array([0.3, 0.7])
    summary = solved(
        folder,
        **WIDE,
        output=f"""points = {places.tolist()}
            threshold = 17
            compute = ["std", "state_std", "trace"]
            plots = false
            functionals.part = {{weight = "0 < x < 1"}}""",
    )
    mean, covariance = kriged(places)
    exact, fields = norm(mean, np.sqrt(covariance.diagonal())), load_results("out").fields
    expected = {"mean": mean, "std": exact.std(), "exceedance": exact.sf(17)}
    expected |= dict(zip(("lower", "upper"), exact.interval(0.95), strict=True))
    for name, values in expected.items():
        for found in (summary["points"][name], at(fields[name], places)):
            assert found == pytest.approx(values, abs=1e-3)
        assert summary["points"][f"state_{name}"] == summary["points"][name]
    for alias in ("state", "state_std", "prediction", "prediction_std", "prediction_exceedance"):
        plain = fields[alias.partition("_")[2] or "mean"]
        assert np.array_equal(fields[alias].x.array, plain.x.array)
    level, slope = (each["mean"] for each in summary["trend"].values())
    for residual in (summary["points"]["residual_mean"], at(fields["residual"], places)):
        assert residual == pytest.approx(mean - level - slope * places, abs=1e-3)

    mean, covariance = kriged((np.arange(400) + 0.5) / 400)
    assert summary["functionals"]["part"]["mean"] == pytest.approx(mean.mean(), rel=1e-4)
    assert summary["functionals"]["part"]["std"] == pytest.approx(covariance.mean() ** 0.5, 1e-3)
    assert summary["std_max"] == WORLD.allreduce(fields["std"].x.array.max(), max)


@pytest.mark.parametrize("hyperprior", [None, "sd = [1, 4]\nnoise_sd = [0.2, 1]\ndraws = 4"])
def test_the_trace_and_the_functionals_agree_with_the_values_at_points(folder, hyperprior):
    keys = {"prior": KRIGING["prior"].replace("sd = 2", 'sd = "fit"'), "noise": 'sd = "fit"'}
    summary = solved(
        folder,
        **KRIGING | (keys if hyperprior else {}),
        hyperprior=hyperprior,
        output=f"""points = {((np.arange(200) + 0.5) / 200).tolist()}
            compute = ["std", "trace"]
            plots = false
            functionals.spot = {{weight = "50*(0.7 < x < 0.72)"}}""",
    )
    points, spot = summary["points"], summary["functionals"]["spot"]
    assert summary["trace"] == pytest.approx(np.mean(np.square(points["std"])), rel=1e-3)
    for name in ("mean", "std", "lower"):
        assert spot[name] == pytest.approx(np.mean(points[name][140:144]), rel=2e-3)


@pytest.mark.parallel
@pytest.mark.parametrize("correlated", [False, True])
def test_samples_have_the_distribution_of_the_prediction(folder, monkeypatch, correlated):
    monkeypatch.setattr(
        "bayes_fem.app.solving.solved._SAMPLE_BYTES_PER_RANK", 250 * 8 * 301 / WORLD.size
    )
    noise = "sd = 0.5" + "\ncorrelation_length = 0.3" * correlated
    solved(folder, **WIDE | {"noise": noise}, output="compute = []\nsamples = 600\nplots = false")
    results, places = load_results("out"), np.array([0.1, 0.5, 0.7])
    probes = bf.Space(results.fields["mean"].function_space).evaluation(places[:, None])
    drawn = probes.gathered(np.array([probes.apply_to_field(each) for each in results.samples]))
    errors = 0.25 * np.exp(-np.abs(X[:, None] - X) / 0.3) if correlated else None
    mean, covariance = kriged(places, errors=errors)
    scores = np.linalg.solve(np.linalg.cholesky(covariance), (drawn - mean).T)
    assert scores.mean(axis=1) == pytest.approx(0, abs=4 / 600**0.5)
    assert np.cov(scores) == pytest.approx(np.eye(3), abs=4 / 300**0.5)


def test_hierarchical_draws_at_points_are_of_the_prediction_even_if_it_has_no_map(folder):
    write_csv(folder / "at.csv", x=[0.4, 0.7], height=[4, 2])
    prior = 'range = 0.5\nsd = "fit"\nsmoothness = 1.5\ntrend = ["1", "height"]'
    points = solved(
        folder,
        **KRIGING | {"prior": prior, "noise": 'sd = "fit"'},
        hyperprior="sd = [1, 4]\nnoise_sd = [0.2, 1]\ndraws = 2000",
        output='points = "at.csv"\nplots = false',
    )["points"]
    with h5py.File(folder / "out" / "draws.nc") as file:
        drawn = file["posterior"]["u"][:].reshape(-1, 2)
    assert drawn.mean(axis=0) == pytest.approx(points["mean"], abs=0.1)
    assert drawn.std(axis=0) == pytest.approx(points["std"], rel=0.08)


@pytest.mark.parallel
def test_nothing_passes_for_a_prediction_that_cannot_be_mapped(folder, monkeypatch):
    drawn = {}
    monkeypatch.setattr(pictures, "plot_fields", lambda _, fields, *a, **k: drawn.update(fields))
    write_csv(folder / "at.csv", x=[0.3, 0.7], height=[2, 6])
    summary = solved(
        folder,
        **WIDE | {"prior": f'{MATERN}\ntrend = ["1", "height"]'},
        output="""points = "at.csv"
            threshold = 17
            compute = ["std", "state_std", "trace"]
            samples = 1
            functionals.total = {}""",
    )
    results = load_results("out")
    for name in (*drawn, *results.fields, results.samples[0].name):
        assert name.startswith("residual")
        assert "exceedance" not in name
    assert not {"functionals", "trace", "std_max", "mean_l2_norm"} & set(summary)
    assert {"residual_functionals", "residual_trace", "residual_std_max"} <= set(summary)
    assert any("threshold is not mapped" in each for each in summary["warnings"])
    mean, covariance = kriged(np.array([0.3, 0.7]), HEIGHTS, [2, 6])
    exact = norm(mean, np.sqrt(covariance.diagonal()))
    for name, values in {"mean": mean, "std": exact.std(), "exceedance": exact.sf(17)}.items():
        assert summary["points"][name] == pytest.approx(values, abs=1e-3)


def test_a_truth_and_a_total_are_taken_with_the_trend_and_without_the_padding(folder):
    write_csv(folder / "wells.csv", x=np.linspace(0, 1, 20))
    summary = solved(
        folder,
        **KRIGING | {"mesh": None, "noise": "sd = 0.01", "data": f'{WELLS}\ntruth = "100 + x**2"'},
        output='compute = []\nplots = false\nfunctionals = {all = {}, inside = {tag = "domain"}}',
    )
    assert summary["mean_l2_error"] < 0.05
    assert summary["functionals"]["all"] == summary["functionals"]["inside"]
    assert 100 < summary["functionals"]["all"]["mean"] < 130


@pytest.mark.parallel
def test_a_trend_folder_of_format_1_opens_unchanged_and_says_what_its_names_meant(
    folder, monkeypatch
):
    # The folder was solved with one Robin coefficient, which kept the variance on the wall itself.
    earlier = matern_walls.WallCoefficients(matern_walls.variance_keeping_coefficient(1.5))
    monkeypatch.setattr("bayes_fem.fem.matern.stationary_walls", lambda *_: earlier)
    with pytest.warns(bf.ModelWarning, match="leave out the trend"):
        old = load_results(Path(__file__).parent / "format_1_trend")
    write_csv(folder / "wells.csv", x=[0.1, 0.4, 0.5, 0.9], value=[11, 14, 16, 19])
    keys = KRIGING | {"mesh": "cells = [10]", "noise": "sd = 0.1"}
    summary = solved(folder, **keys, output="points = [0.7]\nthreshold = 17\nplots = false")
    new, places = load_results("out"), np.linspace(0, 1, 7)
    saved = json.loads((Path(__file__).parent / "format_1_trend" / "summary.json").read_text())
    assert (old.summary, list(old.fields)) == (saved, saved["fields"])
    for then, now in {"mean": "residual", "std": "residual_std", "prediction": "mean"}.items():
        assert at(old.fields[then], places) == pytest.approx(at(new.fields[now], places), abs=1e-5)
    assert old.summary["points"]["state_mean"] == pytest.approx(summary["points"]["mean"], 1e-5)
    assert [sample.name for sample in old.samples] == ["sample_0"]


def test_a_design_lowers_the_variance_of_the_integral_of_the_prediction(folder):
    keys = KRIGING | {"output": "compute = []\nplots = false\nfunctionals.total = {}"}
    write_problem(folder, **keys)
    assert main(["design", "p.toml", "--out", "out", "--add", "1", "--goal", "total"]) == 0
    design = summary_in(folder)["design"]
    before = solved(folder, **keys)["functionals"]["total"]["std"] ** 2
    write_csv(folder / "wells.csv", x=[*X, *design["points"][0]], value=[*VALUES, 0])
    after = solved(folder, **keys)["functionals"]["total"]["std"] ** 2
    assert [design["variance"], *design["remaining"]] == pytest.approx([before, after], rel=1e-5)
