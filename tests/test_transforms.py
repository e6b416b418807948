"""Physical quantities, against the closed forms of their distributions."""

import numpy as np
import pytest
from dense import box
from scipy import special, stats

import bayes_fem as bf
from bayes_fem.posterior.estimate import Normal

MEAN, SD = np.array([-3.0, 0.2, 30.0, 1.0]), np.array([1e-6, 1.0, 0.3, 5.0])
NODES = np.linspace(0, 1, 11)[:, None]


@pytest.mark.parametrize("sign", [1, -1])
def test_an_exponential(sign):
    found = Normal(MEAN, SD).transformed(lambda u: np.exp(sign * u))
    exact = stats.lognorm(SD, scale=np.exp(sign * MEAN))
    np.testing.assert_allclose(found.mean, exact.mean(), 1e-6)
    np.testing.assert_allclose(found.sd, exact.mean() * np.expm1(SD**2) ** 0.5, 1e-6)
    np.testing.assert_allclose(
        [found.median, *found.interval(0.9)], exact.ppf([[0.5], [0.05], [0.95]])
    )
    np.testing.assert_allclose(found.exceedance(exact.isf(1e-4)), 1e-4, 1e-5)


def test_a_jump_and_a_square():
    level_set = Normal(MEAN, SD).transformed(lambda u: np.where(u > 0, 100, 1))
    chance = special.ndtr(MEAN / SD)
    assert level_set.mean == pytest.approx(1 + 99 * chance, abs=0.03)
    assert level_set.sd == pytest.approx(99 * np.sqrt(chance * (1 - chance)), abs=0.03)
    assert level_set.exceedance(50) == pytest.approx(chance, abs=1e-8)
    assert np.array(level_set.interval()).tolist() == [[1, 1, 100, 1], [1, 100, 100, 100]]
    square, exact = Normal(0.5, 2.0).transformed(np.square), stats.ncx2(1, 1 / 16, scale=4)
    assert (square.mean, square.sd) == pytest.approx((exact.mean(), exact.std()))
    assert square.interval(0.5) == pytest.approx(exact.interval(0.5), 5e-3)
    assert square.exceedance(3.0) == pytest.approx(exact.sf(3.0))


@pytest.fixture(scope="module")
def posterior():
    space = bf.Space(box("interval", 10, warp=lambda x: x))
    prior = bf.Gaussian(covariance=30 * space.laplacian() ** -1, mean=0.5)
    points = np.array([[0.25], [0.5], [0.8]])
    data = bf.Sensors(space, points, [1.0, -1.0, 0.3], 0.3, covariates=points)
    return bf.InverseProblem(prior=prior).condition(data)


@pytest.mark.parallel
def test_fields_with_a_trend_and_a_known_factor(posterior):
    normal = posterior.at(NODES, of="state", covariates=NODES)
    exact = stats.lognorm(normal.sd + 1e-100, scale=(1 + NODES[:, 0]) * np.exp(normal.mean))
    transform = bf.Transform(lambda u, k: k * np.exp(u), lambda x: 1 + x[0])
    how = {"of": "state", "covariates": [lambda x: x[0]], "transform": transform}
    lower, upper = posterior.band(0.8, **how)
    for field, expected in [
        (posterior.mean_of(**how), exact.mean()),
        (posterior.median_of(**how), exact.median()),
        (posterior.std(**how).value, exact.std()),
        (lower.value, exact.ppf(0.1)),
        (upper.value, exact.ppf(0.9)),
        (posterior.exceedance(2.0, **how).value, exact.sf(2.0)),
    ]:
        assert bf.evaluate(field, NODES) == pytest.approx(expected, 1e-4, 1e-9)
    found = posterior.at(NODES, of="state", covariates=NODES, transform=transform)
    assert found.mean == pytest.approx(exact.mean(), 1e-4)
    quantiles = exact.cdf(posterior.sample(200, seed=0, **how).at(NODES))[:, [3, 10]]
    assert all(stats.kstest(each, "uniform").pvalue > 0.01 for each in quantiles.T)


@pytest.mark.parametrize(
    "transform, message",
    [
        ("exp", "must be a function of arrays"),
        (np.log, "not defined at -"),
        (np.sum, "one number for each entry"),
        (lambda u: 1 if u > 0 else 0, "must act on NumPy arrays"),
        (lambda u: np.exp(u**4), "use its median"),
    ],
)
def test_a_bad_transform_is_refused(posterior, transform, message):
    with pytest.raises(bf.InputError, match=message):
        posterior.mean_of("u", transform=transform)
