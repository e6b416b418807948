"""Wide intervals of fitted values, against the profile of a dense likelihood."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.learning.profile import Profile

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
CELLS = 64


class Rod:
    """Readings at nodes of a field with the covariance (A0 + q)⁻¹, whose modes are sines."""

    def __init__(self, seed, noise, count=40, q=100.0):
        rng, self.k = np.random.default_rng(seed), np.arange(1, CELLS)
        x = np.sort(rng.choice(self.k, count, replace=False)) / CELLS
        self.modes = 2**0.5 * np.sin(np.pi * np.outer(x, self.k))
        self.y = np.linalg.cholesky(self.covariance(q, 1, noise)) @ rng.normal(size=count)
        self.space = bf.Space(box_mesh([CELLS]), mass="lumped")
        self.sensors = bf.Sensors(self.space, x[:, None], self.y)

    def covariance(self, q, tau, noise_sd):
        variances = tau**2 / ((2 * CELLS * np.sin(self.k * np.pi / (2 * CELLS))) ** 2 + q)
        return self.modes * variances @ self.modes.T + noise_sd**2 * np.eye(len(self.modes))

    def model(self, q, solver=None):
        prior = bf.Gaussian((self.space.laplacian() + q) ** -1)
        return bf.InverseProblem(prior=prior).with_options(solver=solver)

    def quantile(self, fit, name, value, **known):
        """The normal quantile at which the dense profile likelihood puts a value."""
        free = {key: x for key, x in fit.values.items() if key != name}

        def cost(logs):
            values = known | dict(zip(free, np.exp(logs), strict=True)) | {name: value}
            return -stats.multivariate_normal.logpdf(self.y, cov=self.covariance(**values))

        start = np.log(list(free.values()))
        least = minimize(cost, start, method="Nelder-Mead").fun if free else cost(start)
        return np.sqrt(2 * max(fit.log_evidence.value + least, 0))

    def assert_profiled(self, fit, name, rtol=0.05, **known):
        assert fit.interval_methods[name] == "profile"
        low, high = fit.intervals[name]
        assert self.quantile(fit, name, high, **known) == pytest.approx(1.96, rtol)
        if low:
            assert self.quantile(fit, name, low, **known) == pytest.approx(1.96, 0.3)
        else:
            assert self.quantile(fit, name, 1e-9, **known) < 1.96


@pytest.mark.parallel
@pytest.mark.parametrize("solver", [None, "block-factors"])
@pytest.mark.parametrize("fitted", ["noise", "scales", "all"])
def test_a_small_noise_is_bounded_from_above_only(solver, fitted):
    rod = Rod(0 if fitted == "noise" else 1, 0.03)
    if fitted == "all":
        parameters, known = {"q": bf.Parameter(100, 1e-2, 1e5)}, {}
        fit = bf.fit(lambda q: rod.model(q, solver), rod.sensors, parameters=parameters)
    else:
        known = {"q": 100.0} | ({"tau": 1.0} if fitted == "noise" else {})
        fit = bf.fit(rod.model(100.0, solver), rod.sensors, tau=known.get("tau", "fit"))
    assert fit.intervals["noise_sd"][0] == 0
    assert "noise_sd" not in fit.flat + fit.at_boundary
    # Where each λ costs a solve, the number of determined modes is held in place of the noise.
    rod.assert_profiled(fit, "noise_sd", 0.05 if solver is None else 0.15, **known)


@pytest.mark.parallel
@pytest.mark.parametrize(("seed", "noise"), [(2, 0.1), (4, 0.15), (1, 0.03)])
def test_one_parameter_is_fitted_with_few_models(seed, noise, monkeypatch):
    monkeypatch.setattr(Profile, "corrected_end", lambda *_: None)
    rod = Rod(seed, noise, count=60)
    fit = bf.fit(rod.model, rod.sensors, parameters={"q": bf.Parameter(100, 10, 1e4)})

    def cost(logs):
        return -stats.multivariate_normal.logpdf(rod.y, cov=rod.covariance(*np.exp(logs)))

    logs = np.log(list(fit.values.values()))
    assert fit.log_evidence.value == pytest.approx(-cost(logs), abs=1e-6)
    assert cost(logs) < minimize(cost, logs, method="Nelder-Mead").fun + 1e-4
    assert fit.evaluations <= 10
    steps = 0.01 * np.eye(3)
    hessian = [
        [sum(s * t * cost(logs + s * a + t * b) for s in (1, -1) for t in (1, -1)) for a in steps]
        for b in steps
    ]
    error = np.sqrt(np.linalg.pinv(np.array(hessian) / 4e-4)[1, 1])
    assert np.ptp(np.log(fit.intervals["tau"])) == pytest.approx(2 * 1.96 * error, rel=0.03)


def test_a_lopsided_parameter_and_a_noise_at_zero_are_profiled():
    rod = Rod(0, 0.0, q=30.0)
    fit = bf.fit(rod.model, rod.sensors, parameters={"q": bf.Parameter(100, 1e-2, 1e5)})
    assert fit.at_boundary == ("noise_sd",)
    rod.assert_profiled(fit, "noise_sd")
    assert fit.intervals["q"][0] == pytest.approx(1e-2)
    assert rod.quantile(fit, "q", fit.intervals["q"][1]) == pytest.approx(1.96, 0.05)


def test_the_lower_end_of_a_weak_signal_is_profiled():
    rod = Rod(0, 0.5)
    fit = bf.fit(rod.model(100.0), rod.sensors)
    assert not fit.at_boundary
    assert fit.interval_methods["tau"] == "profile"
    low = fit.intervals["tau"][0]
    quantile = rod.quantile(fit, "tau", low or 1e-9, q=100.0)
    assert quantile == pytest.approx(1.96, 0.02) if low else quantile < 1.96


def test_narrow_intervals_cost_no_profile(monkeypatch):
    monkeypatch.delattr(Profile, "corrected_end")
    rod = Rod(0, 0.15, count=63)
    fit = bf.fit(rod.model(100.0), rod.sensors, tau=1.0)
    assert fit.interval_methods == {"noise_sd": "curvature"}


def test_a_hierarchical_posterior_is_not_said_to_weigh_maxima_of_other_parameters():
    rod = Rod(1, 0.03)

    def model(turn):
        # The evidence is highest near q = 90, which this nears twice.
        return rod.model(150 * turn**0.15 * np.exp(1.5 * np.sin(np.log(turn)) ** 2))

    fit = bf.fit(model, rod.sensors, parameters={"turn": bf.Parameter(1, 0.5, 60)})
    [note] = (each for each in fit.notes if "another maximum" in each)
    assert "a hierarchical one holds turn fixed" in note
