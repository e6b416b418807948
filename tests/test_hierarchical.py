"""The hierarchical posterior against quadrature over dense Gaussian posteriors."""

import numpy as np
import pytest
import ufl
from scipy import stats
from survey import Survey

import bayes_fem as bf
from bayes_fem.spectral import SineSpace

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
POINTS = np.array([[0.3, 0.6], [0.85, 0.1]])


class DenseQuadrature:
    """A product of Gauss–Legendre rules in log τ and the log of the noise level."""

    def __init__(self, survey, tau, noise, limits):
        rules = []
        for prior, ends in zip((tau, noise), np.log(limits), strict=True):
            nodes, weights = np.polynomial.legendre.leggauss(36 if np.ptp(ends) else 1)
            values = np.exp(ends.mean() + np.ptp(ends) / 2 * nodes)
            rules.append(
                list(
                    zip(values, weights * (prior.pdf(values) * values if prior else 1), strict=True)
                )
            )
        self.places = np.array([(a, b) for a, _ in rules[0] for b, _ in rules[1]])
        logs = np.array([survey.log_evidence(*place) for place in self.places])
        weights = np.exp(logs - logs.max()) * [a * b for _, a in rules[0] for _, b in rules[1]]
        kept = weights > 1e-10 * weights.sum()
        self.places, self.weights = self.places[kept], weights[kept] / weights.sum()
        self.parts = [survey.posterior(*place) for place in self.places]

    def normals(self, rows):
        means = np.array([rows @ mean for mean, _ in self.parts])
        return means, np.sqrt([np.vecdot(rows @ covariance, rows) for _, covariance in self.parts])

    def moments(self, rows):
        means, sds = self.normals(rows)
        mean = self.weights @ means
        return mean, np.sqrt(self.weights @ (sds**2 + (means - mean) ** 2))

    def check(self, found, rows):
        mean, sd = self.moments(rows)
        assert (found.mean - mean) / sd == pytest.approx(0, abs=1e-3)
        assert found.sd == pytest.approx(sd, 1e-3)


CASES = {
    "lognormal": (
        stats.lognorm(1, scale=100),
        stats.lognorm(1, scale=0.02),
        [[20, 3e3], [3e-3, 0.04]],
    ),
    "uniform": (stats.uniform(100, 150), stats.uniform(0.005, 0.006), [[100, 250], [0.005, 0.011]]),
    "known noise": (stats.expon(scale=100), None, [[10, 3e3], [0.01, 0.01]]),
    "known tau": (None, stats.expon(scale=0.1), [[200, 200], [3e-3, 0.04]]),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param("known noise", marks=pytest.mark.parallel), "uniform", "known tau", "lognormal"],
)
def test_it_matches_dense_quadrature(case):
    survey, (tau, noise, limits) = Survey(), CASES[case]
    problem = survey.problem.with_options(solver="block-factors" if case == "lognormal" else None)
    found = bf.hierarchical(
        problem, survey.sensors, tau=tau or 200.0, noise_sd=noise, n=None if noise else 1e4
    )
    dense, space = DenseQuadrature(survey, tau, noise, limits), survey.dense.space
    at_points, rows = found.at(POINTS), survey.u_at(POINTS)
    dense.check(at_points, rows)
    readings = found.at(POINTS, of="state", covariates=survey.covariates(POINTS))
    dense.check(readings, survey.readings_at(POINTS))
    dense.check(found.coefficients, np.eye(rows.shape[1])[-2:])
    integral = survey.dense.coefficients(lambda x: 1 + 0 * x[0])[None] @ survey.u_at()
    dense.check(found.functional(ufl.TestFunction(space.V) * ufl.dx), integral)
    nodes = survey.dense.nodes
    fields = bf.Normal(*(bf.evaluate(each, nodes) for each in (found.mean, found.std().value)))
    dense.check(fields, survey.u_at(nodes))
    everywhere = survey.dense.all_nodes[:, :2]
    spread = found.std(of="state", covariates=[1.0, lambda x: 3 * x[1]]).value
    expected = dense.moments(survey.readings_at(everywhere))[1]
    assert bf.evaluate(spread, everywhere) == pytest.approx(expected, 1e-3)
    assert found.trace().value == pytest.approx((dense.moments(survey.u_at())[1] ** 2).sum(), 1e-3)
    for end, share in zip(at_points.interval(0.9), (0.05, 0.95), strict=True):
        below = dense.weights @ stats.norm(*dense.normals(rows)).cdf(end)
        assert below == pytest.approx(share, abs=3e-4)
    for name, marginal in found.marginals.items():
        values = dense.places[:, int(name != "tau")]
        mean = dense.weights @ values
        sd = np.sqrt(dense.weights @ (values - mean) ** 2)
        assert (marginal.mean, marginal.sd) == pytest.approx((mean, sd), 1e-3)
        places, density = marginal.density()
        assert (np.diff(np.sign(np.diff(density[density > density.max() / 10]))) != 0).sum() <= 1
        assert np.trapezoid(places * density, places) == pytest.approx(mean, 0.03)


def test_sampled_components_give_the_dense_sd_within_the_error_that_was_asked_for():
    survey, (tau, noise, limits) = Survey(alpha=1.7), CASES["known noise"]
    found = bf.hierarchical(survey.problem, survey.sensors, tau=tau, n=1e4).std(rtol=0.08)
    nodes = survey.dense.nodes
    expected = DenseQuadrature(survey, tau, noise, limits).moments(survey.u_at(nodes))[1]
    sd, error = (bf.evaluate(each, nodes) for each in (found.value, found.error))
    assert 0 < (error / sd).max() < 0.08
    assert 0.5 < np.sqrt(np.mean(((sd - expected) / error) ** 2)) < 1.5


def test_default_hyperpriors_weigh_a_signal_against_none():
    survey = Survey(count=20, noise=0.1, trend=False)
    found = bf.hierarchical(survey.problem, survey.sensors)
    dense = DenseQuadrature(survey, *found.hyperpriors.values(), [[0.01, 1e4], [0.03, 0.4]])
    dense.check(found.at(POINTS), survey.u_at(POINTS))


def test_a_field_gives_the_mixture_of_its_series():
    space, n = SineSpace(50), 1e8
    A0 = space.laplacian()
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    data = problem.simulate(problem.sample_prior(1, 0, tau=3.0)[0], seed=0, n=n)
    found = bf.hierarchical(problem, data, tau=stats.lognorm(2), n=n)
    mu, y, taus = space.eigenvalues, space.vector(data, "y"), np.geomspace(0.1, 300, 999)
    signal = taus[:, None] ** 2 * mu**-4.0
    weights = stats.norm(0, np.sqrt(signal + 1 / n)).logpdf(y).sum(axis=1) - np.log(taus) ** 2 / 8
    mean = np.average(signal / (signal + 1 / n) * mu * y, 0, np.exp(weights - weights.max()))
    assert space.vector(found.mean, "mean") == pytest.approx(mean, abs=1e-5 * np.abs(mean).max())


@pytest.fixture(scope="module")
def heavy_tailed():
    survey = Survey(count=12)
    return bf.hierarchical(survey.problem, survey.sensors)


def test_draws_follow_the_marginals_and_go_together(heavy_tailed):
    draws = heavy_tailed.draws(4000, seed=0, points=POINTS)
    u, exact = draws["u"].reshape(-1, 2), heavy_tailed.at(POINTS)
    for column in range(2):
        below = 1 - exact.exceedance(u[:, None, column])[:, column]
        assert stats.kstest(below, "uniform").pvalue > 1e-3
    for name, marginal in heavy_tailed.marginals.items():
        low, high = marginal.interval(0.8)
        assert np.mean((low < draws[name]) & (draws[name] < high)) == pytest.approx(0.8, abs=0.025)
    assert stats.spearmanr(draws["tau"].ravel(), np.abs(u - exact.mean)[:, 1]).statistic > 0.1


def test_arviz_opens_the_draws(heavy_tailed, shared_tmp_path):
    arviz = pytest.importorskip("arviz")
    draws = heavy_tailed.draws(800, seed=0, points=POINTS)
    bf.write_draws(shared_tmp_path / "draws.nc", draws)
    opened = arviz.from_netcdf(shared_tmp_path / "draws.nc")
    assert opened.posterior["u"].dims == ("chain", "draw", "point")
    assert (opened.posterior["tau"].values == draws["tau"]).all()
    assert arviz.ess(opened)["tau"] > 500


def test_bad_hyperpriors_name_their_cause():
    survey = Survey(count=8)
    for cause, options in {
        "positive numbers": {"tau": stats.norm()},
        "must be frozen": {"tau": stats.lognorm},
        "or a frozen": {"tau": "flat"},
        "both known": {"tau": 1.0, "n": 1.0},
        "cannot be learned as well": {"noise_sd": "default", "n": 1.0},
    }.items():
        with pytest.raises(bf.InputError, match=cause):
            bf.hierarchical(survey.problem, survey.sensors, **options)
