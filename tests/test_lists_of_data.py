"""Learning from several data sets of different views, each with its own noise."""

import numpy as np
import pytest
import ufl
from dense_views import DensePosterior, Survey
from dolfinx import mesh
from mpi4py import MPI
from scipy import stats
from scipy.linalg import block_diag
from scipy.optimize import minimize

import bayes_fem as bf
from bayes_fem.learning import cross_validation
from bayes_fem.solvers.low_rank import LowRankSolver

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


@pytest.fixture
def survey():
    return Survey(cells=6, count=30, noise=0.15)


def level_of(sensors):
    return sensors.dense_errors[0, 0] ** 0.5


def test_the_evidence_takes_a_precision_for_each_set(survey):
    sets = [
        survey.sensors("state", trend=True),
        survey.sensors("u", correlated=True, with_sd=False),
    ]
    evidence, n = bf.Evidence(survey.problem, sets), level_of(sets[1]) ** -2
    for given, factors in ((n, [1, 1]), ([4.0, n / 9], [0.5, 3]), ([None, n / 9], [1, 3])):
        expected = survey.expected(sets, 1.7, factors).log_evidence
        assert evidence(tau=1.7, n=given).value == pytest.approx(expected, abs=1e-5)
    with pytest.raises(bf.InputError, match="precision of the noise, is missing"):
        evidence()
    with pytest.raises(bf.InputError, match="one entry for each of the 2"):
        evidence(n=[1.0])


@pytest.mark.parallel
def test_each_set_gets_the_noise_level_of_the_dense_maximum(survey, monkeypatch):
    sets = [
        survey.sensors("state", with_sd=False),
        survey.sensors("operator", 8),
        survey.sensors("u", trend=True),
    ]
    calls, contrasts = [], LowRankSolver.contrasts
    monkeypatch.setattr(
        LowRankSolver, "contrasts", lambda *given: calls.append(1) or contrasts(*given)
    )
    found = bf.fit(survey.problem, sets, n=[None, None, "fit"])
    assert len(calls) == 1

    def objective(logs):
        tau, first, third = np.exp(logs)
        return -survey.expected(sets, tau, [first, 1, third]).log_evidence

    best = minimize(objective, np.zeros(3), method="Nelder-Mead", options={"xatol": 1e-4})
    tau, first, third = np.exp(best.x)
    expected = {"noise_sd_1": first * level_of(sets[0]), "noise_factor_3": third, "tau": tau}
    assert found.values == pytest.approx(expected, rel=5e-3)
    assert found.log_evidence.value == pytest.approx(-best.fun, abs=1e-3)
    low, high = found.intervals["noise_sd_1"]
    assert low < level_of(sets[0]) < high < 2.5 * low
    posterior = survey.expected(sets, tau, [first, 1, third])
    posterior.check(found.posterior.predict(sets[1]), sets[1].rows, rtol=5e-3)
    assert len(found.leave_one_out().of_set(1).sd) == 8


def test_a_matern_prior_is_fitted_to_two_kinds_of_data():
    space, rng = bf.Space(mesh.create_unit_interval(MPI.COMM_WORLD, 150)), np.random.default_rng(0)
    A, prior = space.laplacian(), bf.matern(space, range=0.25, smoothness=1.5)
    blank = [
        bf.Sensors(space, rng.uniform(size=60), sd=0.2, of="u"),
        bf.Sensors(space, rng.uniform(size=60), sd=1e-3),
    ]
    data = bf.InverseProblem(A=A, prior=prior).simulate(
        prior.sample(1, 1)[0], sensors=blank, seed=2
    )
    found = bf.fit_matern(space, data, A=A, smoothness=1.5, n="fit", level=0.999)
    for name, true in {"range": 0.25, "sd": 1, "noise_factor_1": 1, "noise_factor_2": 1}.items():
        assert found.intervals[name][0] < true < found.intervals[name][1]
    assert not found.flat


@pytest.mark.parallel
@pytest.mark.parametrize("decomposed", [True, False])
def test_leaving_one_out_of_a_list(survey, decomposed, monkeypatch):
    if not decomposed:
        monkeypatch.setattr(cross_validation, "can_decompose", lambda problem: False)
    sets = [survey.sensors("own", 7, trend=True), survey.sensors("u", 6, correlated=True)]
    found, expected = bf.leave_one_out(survey.problem, sets), survey.expected(sets)
    diagonal = expected.precision.diagonal()
    np.testing.assert_allclose(found.sd, diagonal**-0.5, rtol=1e-5)
    np.testing.assert_allclose(found.standardised, expected.weighted / diagonal**0.5, atol=1e-4)
    np.testing.assert_array_equal(found.of_set(1).residuals, found.residuals[7:])


def test_a_field_helps_to_predict_the_readings_that_are_left_out(survey):
    sensors, F = survey.sensors("u", 5), survey.views["state"][1]
    found = bf.leave_one_out(survey.problem, [0.0, sensors], n=1e6)
    errors = block_diag(sensors.dense_errors, 1e-6 * np.eye(len(F)))
    values = np.append(sensors.values, np.zeros(len(F)))
    expected = DensePosterior(survey.mean, survey.C, np.vstack([sensors.rows, F]), errors, values)
    residuals = (expected.weighted / expected.precision.diagonal())[:5]
    np.testing.assert_allclose(found.of_set(1).residuals, residuals, rtol=1e-4)
    assert len(found.of_set(0).sd) == 0


def test_hierarchical_bayes_for_a_list_is_the_dense_integral(survey):
    sets, (of, matrix, offset) = [survey.sensors(x, 10) for x in ("u", "own")], survey.views["own"]
    hyperprior, nodes = stats.lognorm(0.7), survey.dense.nodes[:3]
    found, logs = bf.hierarchical(survey.problem, sets, tau=hyperprior), np.linspace(-3, 3, 121)
    parts = [survey.expected(sets, tau) for tau in np.exp(logs)]
    weights = np.exp([x.log_evidence - parts[60].log_evidence for x in parts]) * stats.norm.pdf(
        logs, 0, 0.7
    )
    means, covariances = zip(*(x.of(survey.dense.modes[:3] @ matrix) for x in parts), strict=True)
    mean = np.average(means, 0, weights)
    sd = np.average((means - mean) ** 2 + [x.diagonal() for x in covariances], 0, weights) ** 0.5
    predicted = found.predict(bf.Sensors(survey.space, nodes, of=of))
    for each in (
        found.at(nodes, of=of).sd,
        predicted.sd,
        bf.evaluate(found.std(of=of).value, nodes),
    ):
        np.testing.assert_allclose(each, sd, rtol=2e-3)
    assert np.abs((bf.evaluate(found.mean_of(of), nodes) - mean - offset) / sd).max() < 2e-3
    scores = (found.sample(200, 0, of=of).at(nodes) - mean - offset) / sd
    assert np.abs(scores.mean(axis=0)).max() < 0.3 and np.abs(scores.std(axis=0) - 1).max() < 0.2


def test_hierarchical_bayes_fits_the_ratio_of_unknown_noise_levels(survey):
    sets = [survey.sensors(name, with_sd=False) for name in ("u", "state")]
    found = bf.hierarchical(survey.problem, sets)
    expected = {f"noise_sd_{k + 1}": level_of(each) for k, each in enumerate(sets)}
    assert found.noise_levels == pytest.approx(expected, rel=0.4)
    low, high = found.marginals["noise_factor"].interval(0.95)
    assert 0.7 < low < 1 < high < 1.4


@pytest.mark.parallel
def test_an_outlier_is_found_in_any_set(survey):
    sets = [survey.sensors("state"), survey.sensors("u")]
    assert len(bf.outliers(survey.problem, sets)) == 0
    spoiled = sets[1].with_values(sets[1].values + 40 * sets[1].sd * (np.arange(30) == 4))
    found, expected = bf.outliers(survey.problem, [sets[0], spoiled]), survey.expected(sets)
    assert list(found.indices) == [34]
    prediction = sets[1].values[4] - expected.weighted[34] / expected.precision[34, 34]
    assert found.predictions[0] == pytest.approx(prediction, rel=1e-4)


@pytest.mark.parametrize(
    "target", [pytest.param("field", marks=pytest.mark.parallel), "functional", "readings"]
)
def test_a_design_chooses_among_kinds_for_a_target_of_any_view(survey, target):
    data, candidates = [survey.sensors("state", 4)], [survey.sensors(x, 5) for x in ("u", "own")]
    of, matrix, _ = survey.views["operator"]
    over = [survey.sensors("own", 2), survey.sensors("u", 1)]
    arguments, rows = {
        "field": ({"of": of}, matrix),
        "functional": (
            {"of": of, "functional": ufl.TestFunction(survey.space.V) * ufl.dx},
            survey.dense.coefficients(lambda x: 1 + 0 * x[0])[None] @ matrix,
        ),
        "readings": ({"over": over}, np.vstack([x.rows for x in over]) / 3**0.5),
    }[target]
    found = bf.design(survey.problem, candidates, 3, data=data, **arguments)
    C = survey.expected(data).of(np.eye(len(matrix)))[1]
    assert found.variance.value == pytest.approx(np.trace(rows @ C @ rows.T), rel=1e-5)
    H, noise = (
        np.vstack([x.rows for x in candidates]),
        np.concatenate([x.sd**2 for x in candidates]),
    )
    for step, index in enumerate(found.indices):
        variances = (H @ C @ H.T).diagonal() + noise
        gains = ((rows @ C @ H.T) ** 2).sum(axis=0) / variances
        gains[found.indices[:step]] = 0
        assert index == gains.argmax() and found.gains[step] == pytest.approx(gains.max(), rel=1e-4)
        C = C - np.outer(C @ H[index], C @ H[index]) / variances[index]
