"""Problem files whose posterior is not Gaussian, against closed forms and quadrature."""

import csv

import numpy as np
import pytest
from problem_files import SOLVE, solved, summary_in, write, write_csv, write_problem
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist

from bayes_fem.app.cli import main
from bayes_fem.io.results import load_results

Z95 = stats.norm.ppf(0.975)
SENSORS = 'sensors = "s.csv"'
AT_POINTS = '\ncompute = ["point_std"]\nplots = false'
X = np.array([0.2, 0.5, 0.7])
ROD = {
    "mesh": "cells = [20]\ndegree = 2\nestimate_error = false",
    "prior": "scalar = true\nsd = 0.8\nmean = 0.2",
    "data": SENSORS,
    "output": "points = [[0.5]]" + AT_POINTS,
}
ENDS = "walls = {left = {dirichlet = 1}, right = {dirichlet = 2}}"


def kirchhoff(u):
    """For the diffusivity exp(state), exp(state) solves a linear equation."""
    return np.log(np.e + (np.e**2 - np.e) * X + np.exp(u) * X * (1 - X) / 2)


def decay(u):
    root = np.exp(u / 2)
    return (np.sinh(root * (1 - X)) + 2 * np.sinh(root * X)) / np.sinh(root)


def two_values(u):
    return 1 + 9 * (1 + np.tanh(u / 2)) / 2


def rod_data(folder, state, share, **times):
    sd = share * np.abs(state(1.0) - state(0.0)).max()
    values = state(0.9) + sd * np.array([0.5, -1.0, 0.3])
    write_csv(folder / "s.csv", x=X, **times, value=values)
    return sd, lambda u: np.append((state(u) - values) / sd, (u - 0.2) / 0.8)


@pytest.mark.parametrize(
    ("forward", "state", "name", "physical"),
    [
        pytest.param(
            'diffusivity = "exp(u)"\nsource = 1',
            lambda u: X * (1 - X) / 2 / np.exp(u),
            "diffusivity",
            np.exp,
            marks=pytest.mark.parallel,
        ),
        ('q = "exp(u)"\n' + ENDS, decay, "q", np.exp),
        ('source = "exp(u)"\ndiffusivity = "exp(state)"\n' + ENDS, kirchhoff, "source", np.exp),
        (
            'walls = {left = {dirichlet = 1}, right = {robin = "exp(-u)"}}',
            lambda u: 1 - X / (1 + np.exp(u)),
            "robin",
            lambda u: np.exp(-u),
        ),
        (
            'diffusivity = "level_set(u, 1, 10, 2)"\nsource = 1',
            lambda u: X * (1 - X) / 2 / two_values(u),
            "diffusivity",
            two_values,
        ),
        (
            'capacity = "exp(u)"\ninitial = "sin(pi*x)"',
            lambda u: np.sin(np.pi * X) * np.exp(-(np.pi**2) * 0.2 / np.exp(u)),
            "capacity",
            np.exp,
        ),
    ],
)
def test_the_mode_and_the_sd_agree_with_the_closed_form(folder, forward, state, name, physical):
    times = {"t": [0.2] * 3} if name == "capacity" else {}
    sd, residuals = rod_data(folder, state, 0.05, **times)
    summary = solved(folder, **ROD, forward=forward, noise=f"sd = {sd}")
    best = optimize.least_squares(lambda u: residuals(u[0]), [0.2], xtol=1e-13)
    mode, spread, points = best.x[0], 1 / np.linalg.norm(best.jac), summary["points"]
    assert points["map"] == points["mean"] == pytest.approx([mode], abs=0.01 * spread)
    assert points["std"] == pytest.approx([spread], rel=2e-3)
    ends = np.sort(physical(mode + Z95 * spread * np.array([-1, 1])))
    row = summary["values"][name]
    assert [row["lower"], row["upper"]] == pytest.approx(ends, rel=1e-3)
    assert [row["median"], row["map"]] == pytest.approx([physical(mode)] * 2, rel=1e-3)
    assert points[f"{name}_upper"] == pytest.approx([row["upper"]])
    assert (summary["inference"]["method"], summary["inference"]["quality"]) == ("laplace", "good")
    assert summary["accuracy"]["points.std"] == "approximated"


def skewed_rod(folder, inference=""):
    """A problem file whose posterior is far from Gaussian, and that posterior on a grid."""
    sd, residuals = rod_data(folder, lambda u: X * (1 - X) / 2 / np.exp(u), 0.6)
    forward, inference = 'diffusivity = "exp(u)"\nsource = 1', f'method = "mcmc"\n{inference}'
    write_problem(folder, **ROD, forward=forward, noise=f"sd = {sd}", inference=inference)
    grid = np.linspace(-4, 6, 2001)
    return grid, special.softmax([-(residuals(u) ** 2).sum() / 2 for u in grid])


def assert_sampled(summary, quantity, grid, masses):
    for name, values in {"u": grid, quantity: np.exp(grid)}.items():
        row, mean = summary["values"][name], masses @ values
        assert abs(row["mean"] - mean) < 4 * row["mean_error"] < 0.5 * row["std"]
        assert abs(row["std"] - np.sqrt(masses @ (values - mean) ** 2)) < 4 * row["std_error"]
    assert summary["points"]["map"] == pytest.approx([grid[masses.argmax()]], abs=0.01)
    assert summary["points"]["r_hat"][0] < 1.05


def test_chains_that_have_not_mixed_are_an_error_and_go_on_when_run_again(folder, capfd):
    grid, masses = skewed_rod(folder, "max_solves = 300")
    write(folder / "p.toml", (text := (folder / "p.toml").read_text()).replace("mcmc", "laplace"))
    assert main(SOLVE) == 0
    earlier = summary_in(folder)
    write(folder / "p.toml", text)
    assert main(SOLVE) == 1
    assert "have not mixed" in capfd.readouterr().err.splitlines()[-1]
    assert summary_in(folder) == earlier

    skewed_rod(folder, "effective_draws = 200")
    assert main([*SOLVE, "--verbose"]) == 0
    assert "resuming" in capfd.readouterr().err
    assert_sampled(summary := summary_in(folder), "diffusivity", grid, masses)
    assert summary["inference"]["effective_draws"] >= 200
    assert "draws.nc" in summary["files"]
    assert not list(folder.rglob(".*"))


def test_chains_run_side_by_side(folder, start_python):
    write_csv(folder / "s.csv", x=X, value=[0, 1, 0])
    inference = 'method = "mcmc"\neffective_draws = 200'
    write_problem(folder, **ROD, forward=None, noise='likelihood = "poisson"', inference=inference)
    job = start_python(2, "-m", "bayes_fem", *SOLVE)
    output, errors = job.communicate()
    assert job.returncode == 0, errors
    assert output.count("by MCMC") == 1
    summary, grid = load_results("out").summary, np.linspace(-5, 4, 2001)
    assert (summary["ranks"], summary["pieces"]) == (2, 1)
    masses = special.softmax(grid - 3 * np.exp(grid) + stats.norm.logpdf(grid, 0.2, 0.8))
    assert_sampled(summary, "rate", grid, masses)


def test_a_formula_in_two_unknowns_is_sampled(folder):
    """The source is constant, so the data tell the sum of the two numbers."""
    write_csv(folder / "s.csv", x=[0.5], value=[np.exp(0.5) / 8])
    more = {"unknowns.a": "scalar = true\nsd = 0.6", "noise": f"sd = {0.1 * np.exp(0.5) / 8}"}
    summary = solved(folder, **ROD, **more, forward='source = "exp(u + a)"')
    row = summary["values"]["source"]
    assert abs(np.log(row["median"]) - 0.5) < 0.02
    assert np.log(row["upper"] / row["lower"]) == pytest.approx(2 * Z95 * 0.1, rel=0.15)
    assert summary["points"]["source_mean"] == pytest.approx([row["mean"]])


def matern(first, second):
    scaled = np.sqrt(12) * cdist(first, second) / 0.5
    return 0.7**2 * (1 + scaled) * np.exp(-scaled)


@pytest.mark.parametrize(
    "likelihood", [pytest.param("poisson", marks=pytest.mark.parallel), "binomial"]
)
def test_a_map_of_counts_agrees_with_dense_newton_steps(folder, likelihood):
    random, wanted = np.random.default_rng(3), np.array([[0.3, 0.4], [0.8, 0.1]])
    # Sites are visited twice, and equal counts there are no copies.
    places, sizes = np.tile(random.random((15, 2)), (2, 1)), np.tile(random.integers(1, 6, 15), 2)
    is_poisson, signal = likelihood == "poisson", np.sin(4 * places[:, 0]) - 0.5
    link, name = (np.exp, "rate") if is_poisson else (special.expit, "probability")
    counts = (
        random.poisson(sizes * link(signal)) if is_poisson else random.binomial(sizes, link(signal))
    )
    role = "exposure" if is_poisson else "trials"
    write_csv(folder / "s.csv", x=places[:, 0], y=places[:, 1], cases=counts, **{role: sizes})
    summary = solved(
        folder,
        mesh=None,
        forward=None,
        prior='range = 0.5\nsd = 0.7\nsmoothness = 1.5\ntrend = ["1"]',
        noise=f'likelihood = "{likelihood}"',
        data=SENSORS,
        output=f"points = {wanted.tolist()}" + AT_POINTS,
    )
    among, cross, field = matern(places, places) + 1e5, matern(wanted, places) + 1e5, 0 * signal
    for _ in range(30):
        expected = sizes * link(field)
        noise = np.diag(1 / (expected if is_poisson else expected * (1 - link(field))))
        weights = np.linalg.solve(among + noise, field + noise @ (counts - expected))
        field = among @ weights
    mode = cross @ weights
    sd = np.sqrt(0.7**2 + 1e5 - np.vecdot(cross, np.linalg.solve(among + noise, cross.T).T))
    points = summary["points"]
    assert points["map"] == pytest.approx(mode, abs=2e-3)
    assert points["std"] == pytest.approx(sd, rel=2e-3)
    assert points[f"{name}_lower"] == pytest.approx(link(mode - Z95 * sd), rel=5e-3)
    if is_poisson:
        assert points["rate_mean"] == pytest.approx(np.exp(mode + sd**2 / 2), rel=5e-3)
    rows = list(csv.DictReader((folder / "out" / "sensors.csv").read_text().splitlines()))
    assert [float(row["expected"]) for row in rows] == pytest.approx(expected, rel=3e-3)
    assert not summary["misfit"]["too_large"]


def test_each_set_has_a_likelihood_of_its_own(folder):
    write_csv(folder / "s.csv", x=[0.1, 0.4, 0.6, 0.9], value=[1.1, 0.8, 1.0, 50.0])
    write_csv(folder / "c.csv", x=[0.3, 0.5, 0.8], value=[7, 0, 4], hours=[2, 0, 1.5])
    write_csv(folder / "b.csv", x=[0.3, 0.5, 0.8], value=["TRUE", "FALSE", "TRUE"])
    sets = {
        "data.counter": 'sensors = "c.csv"\nlikelihood = "poisson"\ncolumns = {exposure = "hours"}',
        "data.alarm": 'sensors = "b.csv"\nlikelihood = "binomial"',
    }
    noise = 'likelihood = "student"\ndof = 3\nsd = 0.2'
    summary = solved(folder, **ROD, **sets, forward=None, noise=noise)

    def log_posterior(u):
        parts = [
            stats.t.logpdf([1.1, 0.8, 1.0, 50.0], 3, u, 0.2),
            stats.poisson.logpmf([7, 4], np.array([2, 1.5]) * np.exp(u)),
            stats.bernoulli.logpmf([1, 0, 1], special.expit(u)),
        ]
        return sum(map(np.sum, parts)) + stats.norm.logpdf(u, 0.2, 0.8)

    mode = optimize.minimize_scalar(lambda u: -log_posterior(u), (0.5, 1.5)).x
    assert summary["points"]["map"] == pytest.approx([mode], abs=1e-3)
    assert summary["values"]["rate"]["median"] == pytest.approx(np.exp(mode), rel=1e-3)
    assert summary["inputs"]["data.counter.sensors"]["skipped"][0]["lines"] == [3]


@pytest.mark.parametrize(
    ("forward", "caveat"),
    [
        ('diffusivity = "1 + u"\nsource = 1', "is negative or undefined for some values of u"),
        ('source = "u**2"', "may have several modes"),
    ],
)
def test_a_formula_that_loses_its_sign_or_turns_gets_a_warning(folder, forward, caveat):
    write_csv(folder / "s.csv", x=[0.5], value=[0.1])
    summary = solved(folder, **ROD, forward=forward, noise="sd = 0.002")
    assert any(caveat in each for each in summary["warnings"])


def test_the_scale_of_a_coefficient_is_fitted_beside_an_unknown_source(folder):
    """At the prior mean the source is zero, so the readings do not yet depend on k."""
    write_csv(folder / "s.csv", x=np.linspace(0.05, 0.95, 15))
    tables = {"unknowns.k": 'range = 0.5\nsd = "fit"', "unknowns.f": "scalar = true\nsd = 5"}
    data = SENSORS + '\ntruth = {k = "sin(6*x)", f = 5}'
    changes = ROD | tables | {"prior": None, "data": data, "noise": "sd = 0.001"}
    summary = solved(folder, **changes, forward='diffusivity = "exp(k)"\nsource = "f"')
    low, high = summary["fitted"]["intervals"]["k_sd"]
    assert 0.1 < low < 0.5**0.5 < high < 3


def test_a_functional_over_a_period_is_the_integral_of_those_at_its_times(folder):
    write_csv(folder / "s.csv", x=[0.2, 0.6, 0.4], t=[1, 2, 4], value=[1.0, 3.0, -2.0])
    times = {"early": 1, "late": 2, "period": [1, 2]}
    summary = solved(
        folder,
        **ROD | {"prior": ROD["prior"] + "\ntime_range = 3", "output": "plots = false"},
        **{"output.functionals": "\n".join(f"{k} = {{time = {x}}}" for k, x in times.items())},
        forward=None,
        noise="sd = 0.01",
    )
    means = {name: row["mean"] for name, row in summary["functionals"].items()}
    assert means == pytest.approx({"early": 1, "late": 3, "period": 2}, abs=0.01)


def test_new_counters_go_where_counts_are_expected(folder):
    write_csv(folder / "c.csv", x=[0.1, 0.9], exposure=[1, 3])
    changes = {
        "prior": "scalar = true\nsd = 0.5\nmean = 1",
        "data": None,
        "output": "plots = false",
    }
    write_problem(folder, **ROD | changes, forward=None, noise='likelihood = "poisson"')
    assert main(["design", "p.toml", "--add", "1", "--candidates", "c.csv", "--out", "out"]) == 0
    design = summary_in(folder)["design"]
    assert design["points"] == [[0.9]]
    assert design["remaining"] == pytest.approx([1 / (4 + 3 * np.e)], rel=1e-4)


POISSON = {"forward": None, "noise": 'likelihood = "poisson"', "data": SENSORS}
BINOMIAL = POISSON | {"noise": 'likelihood = "binomial"'}
HEADS = {"noise": "sd = 1", "data": SENSORS}
FAULTS = [
    ({"forward": 'diffusivity = "1 + 9*(u > 0)"'}, "", 'Write a smooth step, as in "level_set(u,'),
    ({"forward": 'q = "where(state, 1, 2)"'}, "", "has a condition or a step in state"),
    (
        {"forward": 'diffusivity = "u"\nsource = 1'},
        "",
        "forward.diffusivity = 'u' must be finite and positive",
    ),
    ({"forward": 'source = "log(u)"'}, "", "must be finite, but is not at the prior mean"),
    ({"forward": 'source = "u**2"'}, "", "forward.source = 'u**2' has no slope in u"),
    ({"forward": 'source = "1 + u**3"'}, "", "has no slope in u"),
    (HEADS | {"forward": 'diffusivity = "exp(u)"'}, "1", "u is not added to the source"),
    ({"forward": 'diffusivity = "1 + z*u"'}, "", "no z on a 2D mesh; the state is called state"),
    ({"forward": 'walls = {dirichlet = "state"}'}, "", "cannot depend on state"),
    ({"forward": 'q = "exp(u)"\npower = 2'}, "", "with forward.q, power and outer_power must be 1"),
    ({"forward": 'q = "exp(u)"', "output": 'compute = "spc"'}, "", '"spc" needs a linear model'),
    (POISSON, "2.5", "s.csv, line 3, column 'value': a count must be a whole number, not 2.5"),
    (POISSON, "-1", "s.csv, line 3, column 'value': a count cannot be negative"),
    (BINOMIAL, "3", "line 3, column 'value': the successes can be at most the 1 trial(s), not 3"),
    (
        POISSON | {"data": SENSORS + '\ncolumns = {exposure = "y - 0.6"}'},
        "1",
        "line 2, column 'y - 0.6': the exposure must be positive",
    ),
    (
        POISSON | {"noise": 'likelihood = "poisson"\nsd = 1'},
        "1",
        'likelihood = "poisson" takes no sd',
    ),
    (
        POISSON | {"noise": 'likelihood = "poisson"\nexposure = "area"'},
        "1",
        "name a column in data.columns",
    ),
    (HEADS | {"noise": "sd = 1\ntrials = 5"}, "1", 'trials goes with likelihood = "binomial"'),
    ({"noise": 'likelihood = "student"\nn = 1'}, "", "the noise on a field is Gaussian"),
    ({"inference": "effective_draws = 500"}, "", 'effective_draws goes with method = "mcmc"'),
    (
        POISSON | {"inference": 'method = "mcmc"\nranks_per_chain = 7'},
        "1",
        "inference.ranks_per_chain",
    ),
]


@pytest.mark.parametrize(("changes", "value", "cause"), FAULTS)
def test_a_fault_gets_one_line(folder, capfd, changes, value, cause):
    write(folder / "s.csv", f"x,y,value\n0.5,0.5,1\n0.3,0.7,{value}\n")
    write_problem(folder, **changes)
    assert main(SOLVE) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("changes", "key"), [({"forward": 'q = "exp(u)"'}, "forward.q"), (POISSON, "noise.likelihood")]
)
def test_the_studies_refuse_these_problems_by_name(folder, capfd, changes, key):
    write_problem(folder, **changes)
    assert main(["rates", "p.toml", "--gamma", "1"]) == 2
    assert f"{key} is for solve and design" in capfd.readouterr().err


@pytest.mark.parallel
def test_the_integral_and_the_threshold_of_a_source_are_those_of_a_log_normal(folder):
    sd, _ = rod_data(folder, lambda u: X * (1 - X) / 2 * np.exp(u), 0.5)
    output = (
        "points = [[0.5]]\nplots = false\nthresholds = {source = 3}\n[output.functionals]\n"
        'total = {of = "source", weight = "x > 0.43"}'
    )
    keys = {"forward": 'source = "2*x*exp(u)"', "noise": f"sd = {sd}", "output": output}
    summary = solved(folder, **ROD | keys)
    u, total = summary["values"]["u"], summary["functionals"]["total"]
    exact = stats.lognorm(u["std"], scale=(1 - 0.43**2) * np.exp(u["mean"]))
    assert abs(total["mean"] - exact.mean()) < 3 * total["mean_error"] < 0.15 * exact.std()
    assert exact.cdf([total["lower"], total["upper"]]) == pytest.approx([0.025, 0.975], abs=0.02)
    above = stats.norm.sf(np.log(3), u["mean"], u["std"])
    assert summary["points"]["source_exceedance"] == pytest.approx([above], 1e-3)


def test_the_total_of_a_rate_includes_the_trend_and_the_variance(folder):
    write_csv(folder / "s.csv", x=[0, 0.3, 0.5, 1], value=[4, 9, 2, 30])
    places = np.linspace(0, 1, 41)
    summary = solved(
        folder,
        mesh=None,
        forward=None,
        prior='range = 0.4\nsd = 0.8\nsmoothness = 1.5\ntrend = ["1"]',
        noise='likelihood = "poisson"',
        data=SENSORS,
        output=f"points = {places[:, None].tolist()}{AT_POINTS}\n"
        '[output.functionals]\ncases = {of = "rate", weight = "x >= 0 and x <= 1"}',
    )
    points, cases = summary["points"], summary["functionals"]["cases"]
    expected = np.trapezoid(np.exp(points["mean"] + np.square(points["std"]) / 2), places)
    assert abs(cases["mean"] - expected) < 3 * cases["mean_error"] < 0.05 * expected
