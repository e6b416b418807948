"""Laplace approximations as posteriors, and the estimate of their error."""

import basix.ufl
import numpy as np
import pytest
import ufl
from conftest import WORLD
from dense import box
from dolfinx import mesh
from exact_posteriors import dense_laplace, log_likelihood, maximum, on_grid, prior_covariance
from mpi4py import MPI
from rod import Rod
from scipy import special, stats
from test_sampling import Formula, by_quadrature, each_read

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
POINTS = (np.arange(24)[:, None] + 0.3) / 24
ONES = np.ones(len(POINTS))


def line(cells, comm=WORLD):
    return bf.Space(box("interval", cells, comm, warp=lambda x: x))


@pytest.fixture(scope="module")
def problem():
    return bf.InverseProblem(prior=bf.matern(line(48), range=0.4, smoothness=1.5))


def measured(problem, likelihood, points=POINTS, seed=0, trend=0.5):
    truth = problem.sample_prior(1, seed=seed)[0]
    covariates = None if trend is None else np.ones(len(points))
    sensors = bf.Sensors(problem.space, points, likelihood=likelihood, covariates=covariates)
    return problem.simulate(truth, sensors=sensors, seed=seed, coefficients=trend)


class Nodewise(bf.ForwardModel):
    """The state exp(u) plus half its mirror image, which mixes the nodes of one rank."""

    def __init__(self, space):
        self.domain = self.range = space

    @staticmethod
    def mixed(values):
        return values + values[..., ::-1] / 2

    def state(self, u, options):
        return self.range.function(self.mixed(np.exp(self.domain.vector(u, "u"))), "state")

    def linearise(self, u, options):
        slopes = np.exp(self.domain.vector(u, "u"))
        return bf.LinearMap(lambda x: self.mixed(slopes * x), lambda x: slopes * self.mixed(x))


@pytest.mark.parametrize(
    "likelihood",
    [
        pytest.param(bf.Poisson(np.geomspace(0.01, 100, 24)), marks=pytest.mark.parallel),
        bf.Poisson(1e8),
        bf.Binomial(),
        bf.Binomial(1000, offset=-5),
    ],
)
def test_counts_against_dense_matrices(problem, likelihood):
    data = measured(problem, likelihood)
    posterior = problem.condition(data)
    mode, sd, evidence = dense_laplace(prior_covariance(problem, POINTS), data, ONES)
    found = posterior.predict(data)
    assert (found.mean - mode) / sd == pytest.approx(0 * sd, abs=3e-3)
    assert found.sd == pytest.approx(sd, 2e-3)
    assert posterior.log_evidence().value == pytest.approx(evidence, abs=5e-3)
    assert bf.Evidence(problem, data)().value == pytest.approx(evidence, abs=5e-3)
    assert "Laplace" in repr(posterior) and "Laplace" in repr(posterior.log_evidence())


def test_counts_without_a_mesh(problem):
    space = bf.MeshFreeSpace(line(48), POINTS)
    counts = measured(problem, bf.Poisson(5)).values
    data = bf.Sensors(space, POINTS, counts, likelihood=bf.Poisson(5), covariates=ONES)
    posterior = bf.InverseProblem(prior=bf.matern(space, range=0.4, smoothness=0.5)).condition(data)
    mode, sd, evidence = dense_laplace(np.exp(-2 * np.abs(POINTS - POINTS.T) / 0.4), data, ONES)
    found = posterior.predict(data)
    assert np.array([found.mean, found.sd]) == pytest.approx(np.array([mode, sd]), abs=1e-3)
    assert posterior.log_evidence().value == pytest.approx(evidence, abs=5e-3)
    assert posterior.laplace_error().mean == pytest.approx(0.17, abs=0.1)


ENDS = np.array([[0.0], [1.0]])


@pytest.mark.parametrize(
    "likelihood, values, is_linear, verdict",
    [
        (bf.Poisson(30), [70, 20, 60], True, "good"),
        (bf.Poisson(10), [0, 1, 0], True, "rough"),
        (bf.Binomial(40), [30, 9, 35], True, "good"),
        (bf.Student(0.05, 30), [0.3, 1.0, 0.32], True, "good"),
        (bf.Student(0.05, 2), [0.3, 1.0, 0.5], True, "poor"),
        (0.05, [2.0, 1.6, 2.05], False, "good"),
        (0.3, [2.0, 1.9, 2.05], False, "rough"),
        (bf.Student(0.03, 30), [2.0, 1.6, 2.05], False, "good"),
    ],
)
def test_two_unknowns_against_quadrature(likelihood, values, is_linear, verdict):
    space, places = line(1, MPI.COMM_SELF), [0, 1, 0]
    forward = None if is_linear else Nodewise(space)
    problem = bf.InverseProblem(forward=forward, prior=bf.matern(space, range=0.7, smoothness=1.5))
    errors = {"sd" if np.isscalar(likelihood) else "likelihood": likelihood}
    data = bf.Sensors(space, ENDS[places], values, **errors)
    posterior, prior = problem.condition(data), prior_covariance(problem, ENDS)
    found, error = posterior.at(ENDS), posterior.laplace_error(effort=4)

    def log_density(u):
        predicted = (u if is_linear else Nodewise.mixed(np.exp(u)))[:, places]
        of_data = log_likelihood(data.likelihood, data.values, predicted).sum(axis=1)
        return of_data + stats.multivariate_normal(cov=prior).logpdf(u)

    mean, sd, evidence = on_grid(log_density, found.mean, found.sd)
    shift, scaling = np.abs(mean - found.mean) / found.sd, np.abs(sd / found.sd - 1)
    assert error.verdict == verdict
    for each in (error, posterior.laplace_error()):
        assert shift.max() / 2 - 0.01 < each.worst_mean < 2 * shift.max() + 0.05
        assert scaling.max() / 2 - 0.01 < each.worst_std < 2 * scaling.max() + 0.1
    if verdict == "good":
        assert posterior.log_evidence().value == pytest.approx(evidence, abs=0.05)


def test_a_response_that_levels_off_on_both_sides_widens_the_posterior():
    """No skew shows this error, which is of the third order in the model."""
    space = bf.scalar_space(line(2, MPI.COMM_SELF))
    model = Formula(space, np.tanh, lambda u: np.cosh(u) ** -2)
    problem, grid = (
        bf.InverseProblem(forward=model, prior=bf.independent(space, 1.0)),
        np.linspace(-6, 6, 999),
    )
    posterior = problem.condition(each_read(space, [0.0], sd=0.25))
    sd = by_quadrature(grid, -((np.tanh(grid) / 0.25) ** 2) / 2 - grid**2 / 2)[1]
    exact = sd / space.values(posterior.std().value)[0] - 1
    assert exact / 2 < posterior.laplace_error().std < 2 * exact


def test_the_noise_of_the_check_raises_no_false_alarm():
    """By MCMC, these means are off by less than 0.1 sd and the sds by less than 3%."""
    rod, points = Rod(30), [[0.3], [0.5], [0.7]]
    heads = bf.Sensors(rod.space, points, [0.45, 0.55, 0.85], sd=0.03)
    posterior = rod.problem().condition(heads, tau=0.3, check=False)
    assert {posterior.laplace_error(seed=seed).verdict for seed in range(8)} == {"good"}


def test_the_verdict_is_logged_and_warns_unless_it_is_good(problem, caplog, recwarn):
    with caplog.at_level("INFO", "bayes_fem"):
        problem.condition(measured(problem, bf.Poisson(1000)))
    assert "approximation is good: its means may be off by about 0.0" in caplog.text
    assert not [each for each in recwarn if "Laplace" in str(each.message)]
    with pytest.warns(bf.ModelWarning, match="approximation is poor.*use MCMC"):
        problem.condition(measured(problem, bf.Poisson(0.05), trend=None), tau=10)
    assert problem.condition([]).laplace_error().verdict == "exact"


def test_the_estimate_follows_neither_the_mesh_nor_the_number_of_data():
    found = []
    for cells, count in [(40, 40), (640, 40), (40, 8000)]:
        problem = bf.InverseProblem(prior=bf.matern(line(cells), range=0.3, smoothness=1.5))
        points, counts = (np.arange(count)[:, None] + 0.5) / count, np.zeros(count)
        counts[count // 80 :: count // 40] = 1
        data = bf.Sensors(problem.space, points, counts, likelihood=bf.Poisson(40 / count))
        found.append(problem.condition(data).laplace_error(effort=4).mean)
    assert found == pytest.approx([found[0]] * 3, 0.2)


def test_the_estimate_holds_for_precise_data_of_a_nonlinear_model():
    """Draws of the approximation miss such data by thousands of sd, yet its marginals are right."""
    space = line(30, MPI.COMM_SELF)
    prior = bf.matern(space, range=0.5, sd=0.3, smoothness=1.5)
    problem = bf.InverseProblem(forward=Nodewise(space), prior=prior)
    points, errors = [[0.1], [0.25], [0.6]], []
    for sd in (1e-3, 1e-6):
        posterior = problem.condition(bf.Sensors(space, points, [1.2, 1.7, 1.9], sd))
        errors.append(posterior.laplace_error())
    assert errors[1].mean == pytest.approx(errors[0].mean, 0.05) and errors[1].mean < 0.3


def test_the_error_of_the_mesh_against_a_far_finer_one(problem):
    counts, places, found = measured(problem, bf.Poisson(30)).values, np.linspace(0, 1, 401), []
    for space in (line(10), line(320)):
        data = bf.Sensors(space, POINTS, counts, likelihood=bf.Poisson(30))
        prior = bf.matern(space, range=0.4, smoothness=1.5)
        found.append(bf.InverseProblem(prior=prior).condition(data, check=False))
    coarse, fine = (each.at(places[:, None]) for each in found)
    exact = np.linalg.norm(coarse.mean - fine.mean) / np.linalg.norm(fine.sd)
    assert found[0].mesh_error().mean == pytest.approx(exact, 0.2)


def test_intervals_are_calibrated_over_draws_from_the_prior(problem):
    scores, new = [], bf.Sensors(problem.space, POINTS[1::6] + 0.01, likelihood=bf.Poisson(20))
    for seed in range(30):
        truth = problem.sample_prior(1, seed=seed)[0]
        data = measured(problem, bf.Poisson(20), seed=seed, trend=None)
        posterior = problem.condition(data, check=False)
        found, later = (
            posterior.at(new.points),
            problem.simulate(truth, sensors=new, seed=99 + seed),
        )
        of_u = (bf.evaluate(truth, new.points) - found.mean) / found.sd
        scores.append([of_u, posterior.predict(new, noise=True).scores(later.values)])
    for each in np.swapaxes(scores, 0, 1):
        assert stats.kstest(each.ravel(), "norm").pvalue > 0.01


def test_a_nonlinear_model_is_calibrated_over_draws_from_the_prior():
    space = line(12, MPI.COMM_SELF)
    prior = bf.matern(space, range=0.4, sd=0.3, smoothness=1.5)
    problem = bf.InverseProblem(forward=Nodewise(space), prior=prior)
    sensors, places, scores = bf.Sensors(space, POINTS[::3], sd=0.03), [[0.2], [0.5], [0.9]], []
    for seed, truth in enumerate(prior.sample(25, seed=0)):
        data = problem.simulate(truth, sensors=sensors, seed=seed)
        found = problem.condition(data, check=False).at(places)
        scores.append((bf.evaluate(truth, places) - found.mean) / found.sd)
    assert stats.kstest(np.ravel(scores), "norm").pvalue > 0.01


def test_a_model_that_fails_at_the_draws_gives_a_poor_approximation():
    class Limited(Nodewise):
        def state(self, u, options):
            if np.abs(u.x.array).max() > 0.3:
                raise bf.ConvergenceError("no solution")
            return super().state(u, options)

    space = line(12, MPI.COMM_SELF)
    problem = bf.InverseProblem(forward=Limited(space), prior=bf.matern(space, range=0.4))
    with pytest.warns(bf.ModelWarning, match="poor: the model, the likelihood or a solve fails"):
        problem.condition(bf.Sensors(space, [[0.5]], [1.55], sd=0.1))


def test_new_counts_against_sums(problem):
    posterior = problem.condition(measured(problem, bf.Poisson(3)), check=False)
    sets = [
        bf.Sensors(problem.space, POINTS[:2], likelihood=each, covariates=ONES[:2])
        for each in (bf.Poisson([2, 3000]), bf.Binomial(9), bf.Student(0.01))
    ]
    normal, new = posterior.predict(sets[0]), posterior.predict(sets, noise=True)
    at = normal.mean + normal.sd * special.ndtri((np.arange(4000)[:, None] + 0.5) / 4000)
    exact = stats.poisson([2, 3000] * np.exp(at)), stats.binom(9, special.expit(at))
    exact = *exact, stats.t(4, at, 0.01)

    def cdf(values):
        parts = zip(exact, np.split(values, 3), strict=True)
        return np.concatenate([each.cdf(own).mean(axis=0) for each, own in parts])

    means, variances = np.concatenate([each.stats() for each in exact], axis=-1)
    assert new.mean == pytest.approx(means.mean(axis=0), 1e-3)
    assert new.sd**2 == pytest.approx(means.var(axis=0) + variances.mean(axis=0), 1e-2)
    assert new.exceedance(new.median) == pytest.approx(1 - cdf(new.median), abs=1e-3)
    for end, level in zip(new.interval(0.9), (0.05, 0.95), strict=True):
        assert (cdf(end - [1, 1, 1, 1, 0, 0]) < level + 1e-3).all() and (
            cdf(end) > level - 1e-3
        ).all()


def test_more_data_and_a_design_of_counts(problem):
    counts = measured(problem, bf.Poisson(30), trend=None)
    wells = bf.Sensors(problem.space, [[0.2]], [0.5], sd=0.2)
    both, first = problem.condition([counts, wells]), problem.condition(counts)
    found, expected = (x.at(POINTS) for x in (first.condition(wells), both))
    assert found.mean == pytest.approx(expected.mean, abs=1e-3)
    candidates = bf.Sensors(problem.space, POINTS, likelihood=bf.Poisson(400))
    plan = bf.design(problem, candidates, 1, data=counts)
    # A count that is as expected leaves the mode where it is.
    count = np.rint(400 * np.exp(first.at(plan.points).mean))
    after = first.condition(
        bf.Sensors(problem.space, plan.points, count, likelihood=bf.Poisson(400))
    )
    assert plan.gains[0] == pytest.approx(first.trace().value - after.trace().value, 0.02)
    with pytest.raises(bf.InputError, match="give the data so far their values"):
        bf.design(problem, candidates, 1, data=candidates)


def test_a_trend_without_a_posterior_is_refused(problem):
    groups = np.column_stack([ONES, POINTS > 0.8])
    for likelihood, values in [(bf.Poisson(), 3 - 3 * groups[:, 1]), (bf.Binomial(), groups[:, 1])]:
        data = bf.Sensors(problem.space, POINTS, values, likelihood=likelihood, covariates=groups)
        with pytest.raises(bf.InputError, match=r"the trend has no posterior.*sensor"):
            problem.condition(data)


def test_fitted_and_integrated_tau_against_dense_matrices(problem):
    data, covariance = measured(problem, bf.Poisson(8)), prior_covariance(problem, POINTS)
    taus = np.geomspace(0.15, 6, 41)
    modes, sds, logs = map(
        np.array, zip(*(dense_laplace(t**2 * covariance, data, ONES) for t in taus), strict=True)
    )
    (best,), highest = maximum(lambda tau: dense_laplace(tau**2 * covariance, data, ONES)[2], [1])
    fit = bf.fit(problem, data)
    assert (fit.tau, fit.log_evidence.value) == pytest.approx((best, highest), abs=0.01)
    assert fit.posterior.mode.steps <= 1
    mixed = bf.hierarchical(problem, data, tau=stats.lognorm(1))
    weights = special.softmax(logs + stats.norm.logpdf(np.log(taus)))
    assert mixed.marginals["tau"].mean == pytest.approx(weights @ taus, 2e-3)
    rates = mixed.at(POINTS, of="state", covariates=ONES, transform=np.exp)
    assert rates.mean == pytest.approx(weights @ np.exp(modes + sds**2 / 2), 2e-3)
    field = mixed.mean_of("state", covariates=[1.0], transform=np.exp)
    node = mixed.at([[0.5]], of="state", covariates=[1.0], transform=np.exp)
    assert bf.evaluate(field, [[0.5]]) == pytest.approx(node.mean, 1e-3)


def test_students_scale_is_fitted_in_spite_of_outliers(problem):
    points = (np.arange(200)[:, None] + 0.5) / 200
    clean = measured(problem, bf.Student(0.1), points, trend=400.0)
    values = clean.values + np.bincount([20, 21, 150], [5.0, 1e4, -30.0], 200)
    data = clean.with_likelihood(bf.Student()).with_values(values)
    fit = bf.fit(problem, data, tau=1)
    low, high = fit.intervals["noise_scale"]
    assert 0.08 < low < 0.105 < high < 0.15
    for factor in (0.9, 1.1):
        n = (factor * fit.values["noise_scale"]) ** -2
        assert problem.condition(data, n=n).log_evidence().value < fit.log_evidence.value
    assert {20, 21, 150} <= set(bf.outliers(problem, fit.data).indices[:4])


def test_what_has_no_meaning_is_refused(problem):
    data = measured(problem, bf.Poisson())
    with pytest.raises(bf.InputError, match="Poisson likelihood has no noise level"):
        bf.fit(problem, data, n="fit")
    with pytest.raises(bf.InputError, match="only τ is integrated out"):
        bf.hierarchical(problem, data, noise_sd="default")
    with pytest.raises(bf.InputError, match="not available for a Laplace approximation"):
        problem.condition(data).spc(0.0)


def test_leaving_a_count_out_against_a_posterior_without_it(problem):
    data = measured(problem, bf.Poisson(20))
    found, keep = bf.leave_one_out(problem, data), np.arange(24) != 7
    others, alone = (
        bf.Sensors(
            problem.space, POINTS[x], data.values[x], likelihood=bf.Poisson(20), covariates=ONES[x]
        )
        for x in (keep, ~keep)
    )
    expected = problem.condition(others).predict(alone, noise=True)
    assert (found.predictions[7], found.sd[7]) == pytest.approx(
        (*expected.mean, *expected.sd), 0.02
    )
    assert found.residuals[7] == pytest.approx(data.values[7] - found.predictions[7])


def test_rare_events_are_no_misfit_but_a_wrong_count_is(problem):
    points = (np.arange(600)[:, None] + 0.5) / 600
    rare = measured(problem, bf.Poisson(np.geomspace(1e-5, 1, 600)), points)
    rare = rare.with_values(np.append(1, rare.values[1:]))
    assert bf.misfit(problem, rare).ratio == pytest.approx(1, abs=0.1)
    assert not bf.outliers(problem, rare)
    assert bf.leave_one_out(problem, rare).standardised.std() == pytest.approx(1, abs=0.1)
    counts = measured(problem, bf.Poisson(50), points[::6])
    wrong = counts.with_values(np.where(np.arange(100) == 40, 10, 1) * counts.values)
    found = bf.outliers(problem, wrong)
    assert found.indices.tolist() == [40]
    assert found.predictions == pytest.approx(counts.values[40], 0.4)
    assert bf.misfit(problem, wrong).is_too_large and not bf.misfit(problem, counts).is_too_large


def test_sdmtmbs_fit_to_the_cod_trawls(shared_data):
    """sdmTMB maximises over the effects of the years, so here they are offsets."""
    folder = shared_data / "data" / "pcod"
    tows = np.genfromtxt(folder / "pcod_2011.csv", delimiter=",", names=True)
    nodes, cells = (
        np.loadtxt(folder / f"mesh_2011_{name}.csv", delimiter=",", skiprows=1)
        for name in ("nodes", "triangles")
    )
    element = ufl.Mesh(basix.ufl.element("P", "triangle", 1, shape=(2,)))
    space = bf.Space(
        mesh.create_mesh(MPI.COMM_SELF, cells.astype(int), element, nodes), mass="lumped"
    )
    years = np.column_stack([tows["year"] > 0, *(tows["year"] == x for x in (2013, 2015, 2017))])
    sensors = bf.Sensors(space, np.column_stack([tows["X"], tows["Y"]]), tows["present"])

    def with_effects(effects):
        return sensors.with_likelihood(bf.Binomial(offset=years @ effects))

    published = np.array([-0.606, 0.990, 0.750, 0.013])
    fit = bf.fit_matern(
        space, with_effects(published), range=bf.Parameter(80, 10, 500), boundary="neumann"
    )
    assert fit.values == pytest.approx({"range": 48.45, "sd": 1.837}, 0.01)
    assert fit.log_evidence.value == pytest.approx(-564.495, abs=2e-3)
    for step in 0.1 * np.eye(4):
        behind, ahead = (
            bf.Evidence(fit.problem, with_effects(published + x))(tau=fit.tau).value
            for x in (-step, step)
        )
        fall = 2 * fit.log_evidence.value - ahead - behind
        assert fall > 0 and abs(0.1 * (ahead - behind) / (2 * fall)) < 0.01
