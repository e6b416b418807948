"""The sine basis against closed forms, dense matrices and the continuum values."""

import numpy as np
import pytest
from scipy import integrate, linalg
from test_continuum import CASES

import bayes_fem as bf
from bayes_fem.io.expressions import Expression
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.spectral import SineSensors, SineSpace, TruncatedPosterior
from bayes_fem.spectral.prior_tail import whole_variance
from bayes_fem.spectral.truncation import unresolved_trace

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


def problem_of(case, space, **options):
    A0, noise = space.laplacian(), None
    if case.get("noise_power"):
        noise = bf.Gaussian((A0 ** case["noise_power"] + Expression(case["r"])) ** -2)
    A = A0 ** case["forward_power"] + Expression(case["q"])
    return bf.InverseProblem(A=A, prior=bf.Gaussian(A0 ** -case["alpha"]), noise=noise, **options)


def posterior_of(case, modes):
    space, data = SineSpace([modes] * case["dim"]), Expression(case["data"])
    if "obs_points" in case:
        data = SineSensors(space, case["obs_points"], case["obs_values"])
    return problem_of(case, space, rtol=1e-9).condition(data, n=case["n"], tau=case["tau"])


def dense_multiplier(q, modes, side=1.0):
    x, weights = np.polynomial.legendre.leggauss(300)
    sines = np.sin(np.outer(np.arange(1, modes + 1), np.pi * (x + 1) / 2))
    return sines * weights * q([side * (x + 1) / 2]) @ sines.T


@pytest.mark.parametrize("name", CASES)
def test_mean_matches_the_continuum(name):
    case = CASES[name]
    posterior = posterior_of(case, {1: 256, 2: 60, 3: 16}[case["dim"]])
    rtol = 2e-5 if "obs_points" in case else 1e-6
    values = case["values"]
    assert posterior.mean(np.transpose(case["points"])) == pytest.approx(values["mean"], rtol)
    assert posterior.space.norm(posterior.mean) == pytest.approx(values["mean_l2_norm"], rtol)


@pytest.mark.parametrize("name", ["ex1-1d", "ex2-1d", "ex3-1d", "ex2-2d", "points-1d"])
def test_truncated_posterior_has_the_variance_of_the_continuum(name):
    case = CASES[name]
    modes, count = {1: (128, 96), 2: (22, 300)}[case["dim"]]
    truncated = TruncatedPosterior(posterior_of(case, modes), count)
    assert truncated.trace() == pytest.approx(case["values"]["trace"], 1e-5)
    assert truncated.variance(case["points"]) == pytest.approx(case["values"]["variance"], 2e-4)


def test_contraction_matches_the_continuum():
    case = CASES["ex3-1d"]
    posterior, values = posterior_of(case, 96), case["values"]
    parts = posterior.spc(Expression(case["truth"]), rtol=1e-6)
    assert parts.bias_squared == pytest.approx(values["bias_squared"], 1e-5)
    assert parts.noise_variance.value == pytest.approx(values["noise_variance"], 1e-4)
    assert parts.spread.value + unresolved_trace(posterior) == pytest.approx(values["trace"], 1e-5)


def test_lemma_5_4_against_dense_matrices():
    case, modes, count = CASES["ex1-1d"], 48, 3
    posterior, mu = posterior_of(case, modes), (np.pi * np.arange(1, modes + 1)) ** 2
    forward = linalg.inv(np.diag(mu) + dense_multiplier(Expression(case["q"]), modes))
    block = (forward @ forward + posterior.lam * np.diag(mu**2))[:count, :count]
    rhs = forward @ posterior.space.vector(Expression(case["data"]), "")
    truncated = TruncatedPosterior(posterior, count)
    assert truncated.mean.coefficients[:count] == pytest.approx(linalg.solve(block, rhs[:count]))
    assert not truncated.mean.coefficients[count:].any()
    unresolved = case["tau"] ** 2 * (1 / 90 - (mu[:count] ** -2).sum())
    assert truncated.trace() == pytest.approx(np.trace(linalg.inv(block)) / case["n"] + unresolved)


def test_two_million_diagonal_modes_match_the_closed_form():
    space, n, tau = SineSpace([2000, 1000], extent=[[1, 0], [3, 0.5]]), 1e14, 0.3
    A0, mu = (
        space.laplacian(),
        np.add.outer(np.arange(1, 2001) ** 2 / 4, 4 * np.arange(1, 1001) ** 2),
    )
    mu = np.pi**2 * mu.ravel()
    problem = bf.InverseProblem(
        A=A0**0.5 + 2, prior=bf.Gaussian(A0**-2), noise=bf.Gaussian((A0**0.1 + 1) ** -2)
    )
    h, penalty = ((mu**0.1 + 1) / (mu**0.5 + 2)) ** 2, mu**2 / (n * tau**2)
    parts, b = problem.spc(space.function(mu**-1.5), n=n, tau=tau), h + penalty
    assert parts.total.exact
    assert parts.bias_squared == pytest.approx(((penalty * mu**-1.5 / b) ** 2).sum(), 1e-7)
    assert parts.noise_variance.value == pytest.approx((h / b**2).sum() / n, 1e-10)
    assert parts.spread.value == pytest.approx((1 / b).sum() / n, 1e-10)


@pytest.mark.parametrize("q", [3.0, lambda x: 3 + x[0] * x[1]])
def test_sd_field_agrees_with_the_sd_at_points(q):
    space = SineSpace([7, 4], extent=[[0, 1], [2, 2]])
    A0 = space.laplacian()
    posterior = bf.InverseProblem(A=A0 + q, prior=bf.Gaussian(A0**-2)).condition(1.0, n=1e6)
    nodes = np.array([[0.25, 1.2], [1.0, 1.6]])
    for of in ("u", "state"):
        assert posterior.std(of=of).value(nodes.T) == pytest.approx(posterior.at(nodes, of=of).sd)
    lower, upper = posterior.band()
    assert (lower.value(nodes.T) + upper.value(nodes.T)) / 2 == pytest.approx(
        posterior.mean(nodes.T)
    )


def test_diagonal_short_cuts_agree_with_the_general_route():
    space = SineSpace(40)
    A0 = space.laplacian()
    constant, almost = (
        bf.InverseProblem(A=A0 + q, prior=bf.Gaussian(A0**-2)).condition(lambda x: x[0] / 99, n=1e7)
        for q in (3.0, lambda x: 3 + 1e-9 * x[0])
    )
    assert constant.log_normaliser().value == pytest.approx(almost.log_normaliser().value)
    assert constant.trace().value == pytest.approx(almost.trace().value)
    unit, image = constant.B.createVecs()
    unit[0] = 1
    unit.assemble()
    constant.B.mult(unit, image)
    assert image.array_r[0] == pytest.approx((np.pi**2 + 3) ** -2 + 1e-7 * np.pi**4)


@pytest.mark.parametrize("outer", [-2, -0.6, 1, 1.3])
def test_powers_of_an_operator_with_a_varying_field(outer):
    space, q = SineSpace(24, extent=[0, 2]), lambda x: 30 * np.exp(np.sin(4 * x[0]))
    values, vectors = linalg.eigh(np.diag(space.eigenvalues) + dense_multiplier(q, 24, side=2))
    block = space.white_noise(0, 0, range(2))
    found = ((space.laplacian() + q) ** outer).action(SolverOptions(1e-9))(block)
    expected = block @ (vectors * values**outer @ vectors.T)
    assert np.linalg.norm(found - expected) < 1e-8 * np.linalg.norm(expected)


def test_projection_of_a_field_that_does_not_vanish_on_the_boundary():
    space = SineSpace([50, 3], extent=[[0, 0], [2, 1]])
    j, k = np.arange(1, 51)[:, None], np.arange(1, 4)
    along_x, along_y = -4 * (-1.0) ** j / (np.pi * j), np.sqrt(2) * (1 - (-1.0) ** k) / (np.pi * k)
    found = space.interpolate(lambda x: x[0]).coefficients
    assert found == pytest.approx(along_x * along_y, abs=1e-11)


def test_series_gives_the_same_values_on_a_grid_and_at_scattered_points():
    space = SineSpace([5, 4, 3], extent=[[0, 0, -1], [1, 2, 1]])
    series = space.function(space.white_noise(0, 0, [0])[0])
    grid = np.reshape(np.meshgrid(*[np.linspace(0.1, 0.9, 4)] * 3), (3, -1))
    scattered = np.random.default_rng(0).uniform(size=(3, 50))
    for x in (grid, scattered):
        assert series(x) == pytest.approx(space.evaluation(x.T).apply(series.coefficients.ravel()))


def test_noise_of_a_mode_does_not_depend_on_the_number_of_modes():
    few, many = (SineSpace([count, count]).white_noise(3, 0, [0]) for count in (4, 9))
    assert (few.reshape(4, 4) == many.reshape(9, 9)[:4, :4]).all()


def test_prior_variance_of_all_modes():
    space, x = SineSpace(4, extent=[1, 4]), np.array([[1.3], [2.5]])
    A0, s = space.laplacian(), x[:, 0] - 1
    assert whole_variance(A0**-1, space.box, x) == pytest.approx(s * (3 - s) / 3, 1e-12)

    def screened(s):
        return np.sinh(2 * s) * np.sinh(2 * (3 - s)) / (2 * np.sinh(6))

    assert whole_variance(5 * (A0 + 4) ** -1, space.box, x) == pytest.approx(5 * screened(s), 1e-12)
    trace = integrate.quad(screened, 0, 3)[0]
    assert whole_variance((A0 + 4) ** -1, space.box) == pytest.approx(trace, 1e-12)
    case, cube = CASES["ex1-3d"], SineSpace([1, 1, 1])
    found = case["tau"] ** 2 * whole_variance(cube.laplacian() ** -2, cube.box)
    assert found == pytest.approx(case["values"]["prior_trace"], 1e-9)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: SineSpace([4, 0]), "positive whole"),
        (lambda: SineSpace(2.5), "positive whole"),
        (lambda: SineSpace([9000, 9000]), "limit"),
        (lambda: SineSpace([4, 4], extent=[[0, 0], [1, 0]]), "corners"),
        (lambda: SineSpace(4).interpolate("x"), "function of x"),
        (lambda: SineSpace(4).interpolate(lambda x: np.where(x[0] > 0.5, np.nan, 0)), "nan"),
        (lambda: SineSpace(4).evaluation([1.5]), "outside"),
        (lambda: TruncatedPosterior(posterior_of(CASES["ex1-1d"], 8), 9), "count"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises(bf.InputError, match=cause):
        make()
