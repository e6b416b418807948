"""The Student, Poisson and binomial likelihoods, against SciPy's distributions."""

import numpy as np
import pytest
from dense import box
from scipy import special, stats

import bayes_fem as bf
from bayes_fem.model.data import sensor_label

COUNT = 40
RANDOM = np.random.default_rng(0)
SIZES, TRIALS = 10 ** RANDOM.uniform(-2, 4, COUNT), RANDOM.integers(1, 300, COUNT)
PREDICTED = RANDOM.normal(0, 2, COUNT)
FAMILIES = {
    "student": (bf.Student(SIZES, dof=3.5), lambda x: stats.t(3.5, x, SIZES)),
    "poisson": (bf.Poisson(SIZES), lambda x: stats.poisson(SIZES * np.exp(x))),
    "binomial": (bf.Binomial(TRIALS, 0.3), lambda x: stats.binom(TRIALS, special.expit(x + 0.3))),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    likelihood, exact = FAMILIES[request.param]
    return likelihood.checked(COUNT, sensor_label), exact


@pytest.fixture(scope="module")
def space():
    return bf.Space(box("interval", 8, warp=lambda x: x))


def test_densities_tails_and_moments(family):
    likelihood, exact = family
    values, at = exact(PREDICTED).rvs(random_state=1), PREDICTED + np.array([[0], [0.1]])
    logs = getattr(exact(at), "logpmf" if likelihood.is_discrete else "logpdf")(values)
    assert likelihood.log_densities(values, at) == pytest.approx(logs, 1e-9, 1e-9)
    change = likelihood.misfit(values, at[0]) - likelihood.misfit(values, at[1])
    assert change == pytest.approx(np.diff(logs.sum(axis=1))[0], 1e-9)
    for shifted in (values, values - 1, values + 300):
        expected = exact(at).cdf(shifted), exact(at).sf(shifted)
        np.testing.assert_allclose(likelihood.tails(shifted, at), expected, 1e-8, 1e-200)
    np.testing.assert_allclose(likelihood.moments(at), exact(at).stats(), 1e-12)


def test_derivatives_and_information(family):
    likelihood, exact = family
    values, step = exact(PREDICTED + 0.5).rvs(random_state=2), 1e-5
    ends = PREDICTED + np.array([[step], [-step]])
    slopes = np.diff(likelihood.log_densities(values, ends), axis=0)[0] / (2 * step)
    assert likelihood.gradient(values, PREDICTED) == pytest.approx(slopes, 1e-5, 1e-9)
    bends = -np.diff(likelihood.gradient(values, ends), axis=0)[0] / (2 * step)
    assert likelihood.curvature(values, PREDICTED) == pytest.approx(bends, 1e-5, 1e-12)
    draws = likelihood.draw(np.tile(PREDICTED, (4000, 1)), np.random.default_rng(0))
    information = likelihood.information(PREDICTED)
    for each in (likelihood.gradient(draws, PREDICTED) ** 2, likelihood.weights(draws, PREDICTED)):
        assert (each / information).mean() == pytest.approx(1, abs=0.05)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extreme", [-1e200, -800.0, -40.0, 40.0, 800.0, 1e200])
def test_extreme_predictions_give_no_nan(family, extreme):
    likelihood, exact = family
    values, predicted = exact(PREDICTED).rvs(random_state=3), np.full(COUNT, extreme)
    assert likelihood.misfit(values, predicted) > likelihood.misfit(values, PREDICTED)
    shifted, errors = likelihood.gaussian_at(values, predicted)
    assert np.isfinite([shifted, errors.sd]).all() and errors.sd.all()


def test_huge_counts_keep_their_digits():
    count, poisson = np.array([1e14]), bf.Poisson().checked(1, sensor_label)
    at = np.log(count) + 2e-7
    assert poisson.log_densities(count, at) == pytest.approx(stats.norm(0, 1e7).logpdf(2e7), 1e-6)
    certain = bf.Binomial(5).checked(1, sensor_label)
    assert certain.gradient(np.array([5.0]), np.array([60.0])) / np.exp(-60) == pytest.approx(-5)


@pytest.mark.parametrize(
    "likelihood, values, message",
    [
        (bf.Poisson(), [1, -1, 2], "sensor 2: a count must be a whole number, at least 0, not -1"),
        (bf.Poisson(), [1, 1, 2.5], "sensor 3: a count must be a whole number"),
        (bf.Poisson([1, 0, 1]), None, "sensor 2: the exposure must be positive"),
        (bf.Poisson([1, np.nan, 1]), None, "sensor 2: the exposure must be finite"),
        (bf.Poisson([1, 2]), None, "one for each of the 3 readings"),
        (bf.Binomial([2, 2, 1]), [1, 2, 2], "sensor 3: the successes must be at most the trials"),
        (bf.Binomial(2.5), None, "sensor 1: the trials must be a whole number"),
        (bf.Student([1, 1, -1]), None, "sensor 3: the scale must be positive"),
        ("poisson", None, "give either a Likelihood"),
    ],
)
def test_bad_numbers_are_refused_by_name(space, likelihood, values, message):
    with pytest.raises(bf.InputError, match=message):
        bf.Sensors(space, [[0.1], [0.2], [0.3]], values, likelihood=likelihood)


def test_later_values_and_noise_levels_are_checked(space):
    problem = bf.InverseProblem(prior=bf.matern(space, range=1))
    counts = bf.Sensors(space, [[0.1], [0.2]], likelihood=bf.Poisson())
    with pytest.raises(bf.InputError, match="sensor 2: a count"):
        problem.condition(counts.with_values([1, 0.5]))
    with pytest.raises(bf.InputError, match="no noise level"):
        counts.with_sd(1.0)
    with pytest.raises(bf.InputError, match="degrees of freedom"):
        bf.Student(1.0, dof=0)


@pytest.mark.parallel
def test_simulated_values_follow_the_likelihood(space):
    points = np.linspace(0, 1, 3000)[:, None]
    problem, trend = bf.InverseProblem(prior=bf.matern(space, range=1)), np.ones(len(points))
    sets = [
        bf.Sensors(space, points, covariates=trend, likelihood=each)
        for each in (bf.Student(dof=3), bf.Poisson(2.0), bf.Binomial(7))
    ]
    found = problem.simulate(lambda x: x[0], sensors=sets, n=4, seed=0, coefficients=[-0.5])
    assert all(np.array_equal(x.values, space.comm.bcast(x.values)) for x in found)
    at = points[:, 0] - 0.5
    assert stats.kstest(found[0].values - at, stats.t(3, scale=0.5).cdf).pvalue > 0.01
    exact = stats.poisson(2 * np.exp(at)), stats.binom(7, special.expit(at))
    for data, each in zip(found[1:], exact, strict=True):
        scores = (data.values - each.mean()) / each.std()
        assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.06)
