"""Results for any linear view of u, and data that read any of them, against dense algebra."""

import numpy as np
import pytest
import ufl
from dense import relative_error
from dense_views import AtStep, Shifted, Step, Steps, Survey
from dolfinx import fem
from scipy.optimize import minimize

import bayes_fem as bf
from bayes_fem.posterior import sampled_variance

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

MIXES = {
    "state alone": ["state"],
    "u alone": ["u"],
    "all views": ["own", "state", "u", "operator", "state"],
}


@pytest.fixture(scope="module")
def survey():
    return Survey()


def mixed(survey, names, trend=False):
    return [
        survey.sensors(name, correlated=index == 1, trend=trend and index < 2)
        for index, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("mix", "trend"),
    [*((x, False) for x in MIXES), pytest.param("all views", True, marks=pytest.mark.parallel)],
)
def test_every_view_has_the_dense_posterior(survey, mix, trend):
    sets, dense, points = mixed(survey, MIXES[mix], trend), survey.dense, survey.points(4)
    posterior, expected = survey.problem.condition(sets, tau=2.0), survey.expected(sets, 2.0)
    form = ufl.TestFunction(survey.space.V) * ufl.dx
    at_points, at_nodes = dense.readings(points), dense.modes
    for of, matrix, offset in survey.views.values():
        expected.check(posterior.at(points, of=of), at_points @ matrix, offset=offset)
        integral = dense.coefficients(lambda x: 1 + 0 * x[0])[None] @ matrix
        expected.check(posterior.functional(form, of=of), integral, offset=offset)
        std = posterior.std(of=of)
        assert std.exact
        fields = (bf.evaluate(each, dense.nodes) for each in (posterior.mean_of(of), std.value))
        expected.check(bf.Normal(*fields), at_nodes @ matrix, offset=offset)
    np.testing.assert_allclose(posterior.state.x.array, posterior.mean_of("state").x.array)
    assert posterior.log_evidence().value == pytest.approx(expected.log_evidence, abs=1e-5)
    found = bf.misfit(survey.problem, sets, tau=2.0)
    assert found.chi_squared == pytest.approx(expected.chi_squared, rel=1e-3)


def test_data_of_one_field_keep_the_block_solvers():
    survey = Survey(solver="block-factors")
    for name in ("u", "state"):
        sets = [survey.sensors(name), survey.sensors(name)]
        posterior, points = survey.problem.condition(sets), survey.points()
        rows = survey.dense.readings(points) @ survey.views["state"][1]
        survey.expected(sets).check(posterior.at(points, of="state"), rows)
    same = survey.sensors("state").reading(survey.A0)
    assert survey.problem.condition(same).solver == "block-factors"


def test_one_observation_of_two_fields_shares_no_decomposition():
    survey = Survey(solver="low-rank")
    sensors = survey.sensors("state")
    survey.problem.condition(sensors)
    of_u = sensors.reading("u")
    of_u.rows = survey.dense.readings(sensors.points)
    survey.expected([of_u]).check(survey.problem.condition(of_u).predict(of_u), of_u.rows)


@pytest.mark.parallel
def test_predictions_further_data_bands_and_samples(survey):
    sets = mixed(survey, MIXES["all views"], trend=True)
    posterior, expected = (
        survey.problem.condition(sets[:3]).condition(sets[3:]),
        survey.expected(sets),
    )
    new = [survey.sensors("own", 3, trend=True), survey.sensors("u", 2)]
    rows, X = np.vstack([x.rows for x in new]), np.pad(new[0].covariates, [(0, 2), (0, 0)])
    found = posterior.predict(new)
    expected.check(found, rows, X, np.repeat([1.0, 0.0], [3, 2]))
    noise = np.concatenate([x.sd for x in new])
    np.testing.assert_allclose(posterior.predict(new, noise=True).sd, np.hypot(found.sd, noise))

    of, nodes = survey.views["own"][0], survey.dense.nodes[::7]
    normal = posterior.at(nodes, of=of)
    upper = bf.evaluate(posterior.band(of=of)[1].value, nodes)
    np.testing.assert_allclose(upper, normal.interval()[1], rtol=1e-8)
    chance = bf.evaluate(posterior.exceedance(normal.mean[2], of=of).value, nodes)
    np.testing.assert_allclose(chance, normal.exceedance(normal.mean[2]), atol=1e-4)
    scores = (posterior.sample(300, 1, of=of).at(nodes) - normal.mean) / normal.sd
    assert np.abs(scores.mean(axis=0)).max() < 0.25 and np.abs(scores.std(axis=0) - 1).max() < 0.17


@pytest.mark.parallel
def test_a_field_of_the_state_joins_a_region_of_u(survey):
    space, dense, F = survey.space, survey.dense, survey.views["state"][1]

    def wave(x):
        return np.sin(np.pi * x[0]) * np.sin(2 * np.pi * x[1])

    region = space.region().reading("u").observing(wave).with_sd(0.1)
    posterior = survey.problem.condition([region, lambda x: wave(x) / 40], n=1e6)
    precision = np.linalg.inv(survey.C) + 100 * np.eye(len(F)) + 1e6 * F @ F
    y = dense.coefficients(wave)
    mean = np.linalg.solve(
        precision, np.linalg.solve(survey.C, survey.mean) + 100 * y + 1e6 * F @ y / 40
    )
    assert relative_error(dense.of(posterior.mean), mean) < 1e-6


@pytest.mark.parallel
def test_a_model_without_a_state_serves_through_its_pull_back_and_its_views(survey):
    space, dense = survey.space, survey.dense
    steps = Steps(space, (survey.A0 + 50) / 50)
    step = 50 * dense.operator(1, 50.0, -1)
    problem = bf.InverseProblem(forward=steps, prior=survey.prior)
    survey.views |= {k: (Step(steps, k), np.linalg.matrix_power(step, k), 0.0) for k in (1, 3)}
    first, of_u, third = (survey.sensors(name) for name in (1, "u", 3))
    direct = bf.Observations(space, AtStep(third.observation, 3), third.values, third.sd)
    posterior = problem.condition([first, of_u, direct])
    assert steps.pull_backs == 1
    expected, points = survey.expected([first, of_u, third]), survey.points(3)
    expected.check(posterior.at(points, of=Step(steps, 2)), dense.readings(points) @ step @ step)
    expected.check(posterior.predict(direct), third.rows)
    exact = problem.simulate(
        prior_field := survey.prior.mean, sensors=[direct.with_sd(1e-12), of_u]
    )
    np.testing.assert_allclose(exact[0].values, third.rows @ survey.mean, rtol=1e-6)
    del survey.views[1], survey.views[3]
    for ask in (
        lambda: posterior.state,
        lambda: posterior.std(of="state"),
        lambda: problem.condition(prior_field, n=1.0),
        lambda: problem.forward(0.0),
    ):
        with pytest.raises(bf.InputError, match=r"not one field: give of=steps.at\(k\)"):
            ask()


def test_simulated_data_read_their_own_views(survey):
    sets = [survey.sensors(name).with_sd(1e-13) for name in survey.views]
    found = survey.problem.simulate(survey.prior.mean, sensors=sets, seed=0)
    for each, given in zip(found, sets, strict=True):
        np.testing.assert_allclose(each.values, given.rows @ survey.mean + given.offset, rtol=1e-7)


class Student(bf.Likelihood):
    def __init__(self, sd):
        self.sd = sd

    def misfit(self, values, predicted):
        return 2.5 * np.log1p(((values - predicted) / self.sd) ** 2 / 4).sum()

    def gradient(self, values, predicted):
        return self.weights(values, predicted) * (predicted - values)

    def weights(self, values, predicted):
        return 5 / (4 * self.sd**2 + (values - predicted) ** 2)


def test_a_mode_is_found_for_data_of_several_views(survey):
    wells, own = survey.sensors("u"), survey.sensors("own")
    robust, root = Student(own.sd), np.sqrt(survey.C.diagonal())
    posterior = survey.problem.condition([wells, own.with_likelihood(robust)])

    def objective(v):
        u = survey.mean + root * v
        errors, predicted = (wells.rows @ u - wells.values) / wells.sd, own.rows @ u + 1
        slope = wells.rows.T @ (errors / wells.sd) + own.rows.T @ robust.gradient(
            own.values, predicted
        )
        return (v @ v + errors @ errors) / 2 + robust.misfit(
            own.values, predicted
        ), v + root * slope

    best = minimize(objective, 0 * root, jac=True, options={"gtol": 1e-7}).x
    assert relative_error(survey.dense.of(posterior.mean), survey.mean + root * best) < 1e-4


@pytest.mark.parametrize("noise", [0.3, pytest.param(1e-4, marks=pytest.mark.parallel)])
def test_the_sd_of_a_large_view_is_exact_or_within_its_error(noise, monkeypatch):
    survey = Survey(cells=26, count=12, noise=noise)
    sets = mixed(survey, ["state", "own", "operator"])
    posterior, expected, dense = survey.problem.condition(sets), survey.expected(sets), survey.dense
    drawn, draw = [], sampled_variance.Covariance.fluctuations

    def counted(self, seed, draws):
        drawn.extend(draws)
        return draw(self, seed, draws)

    monkeypatch.setattr(sampled_variance.Covariance, "fluctuations", counted)
    for name in ("operator", "own"):
        of, matrix, _ = survey.views[name]
        exact = np.sqrt(expected.of(dense.modes @ matrix)[1].diagonal())
        std = posterior.std(of=of)
        sd, error = (bf.evaluate(each, dense.nodes) for each in (std.value, std.error))
        assert std.exact or name == "own" or noise < 0.1
        assert (error <= 0.0301 * sd).all()
        assert np.abs(sd / exact - 1).max() < 4 * 0.03
        assert np.mean(((sd - exact) / (error + 1e-5 * exact)) ** 2) < 2
    assert 0 < len(drawn) < sampled_variance.draws_for(0.03) / 2


def test_a_view_follows_its_constants_but_data_keep_theirs(survey):
    q = fem.Constant(survey.space.mesh, 30.0)
    A = survey.space.advection_diffusion(q=q)
    sensors = survey.sensors("operator")
    posterior, expected = survey.problem.condition(sensors.reading(A)), survey.expected([sensors])
    q.value, points = 5.0, survey.points(3)
    rows = survey.dense.readings(points) @ survey.dense.operator(1, 5.0, -1)
    expected.check(posterior.at(points, of=A), rows)
    more = survey.sensors("u")
    survey.expected([sensors, more]).check(posterior.condition(more).at(points, of=A), rows)


@pytest.mark.parallel
def test_views_that_cannot_be_used_are_refused(survey):
    space, posterior = survey.space, survey.problem.condition([])
    other = bf.Space(space.mesh, 2)
    bent = Shifted(space, survey.A0)
    bent.is_linear = False
    with pytest.raises(bf.InputError, match="must be linear"):
        posterior.std(of=bent)
    for of, message in (
        ("z", "must be 'u' or 'state'"),
        (Shifted(other, other.laplacian()), "must be the space of u"),
        (Shifted(space, survey.A0, adjoint_factor=1.0), "does not agree with its adjoint"),
    ):
        with pytest.raises(bf.InputError, match=message):
            posterior.std(of=of)
        with pytest.raises(bf.InputError, match=message):
            survey.problem.condition(bf.Sensors(space, [[0.5, 0.5]], [1.0], 0.1, of=of))
    with pytest.raises(bf.InputError, match="another space"):
        survey.problem.condition(bf.Sensors(other, [[0.5, 0.5]], [1.0], 0.1, of="u"))
    with pytest.raises(bf.InputError, match="needs measurements with an sd"):
        posterior.predict(bf.Sensors(space, [[0.5, 0.5]]), noise=True)
