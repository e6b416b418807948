"""Problem files with the unknown anywhere, with time and with any data, against closed forms."""

import itertools

import numpy as np
import pytest
from manual import blocks_of
from mesh_files import write_with_gmsh
from problem_files import SOLVE, WORLD, solved, summary_in, write, write_csv, write_problem
from scipy.spatial.distance import cdist

import bayes_fem as bf
from bayes_fem.app.building.symbolic import as_ufl
from bayes_fem.app.cli import main
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import box_mesh

QUICK = "\nestimate_error = false"
AT_POINTS = '\ncompute = ["point_std"]\nplots = false'
WAVES = np.pi * np.arange(1, 41)
SENSORS = 'sensors = "s.csv"'


def conditioned(readings, variances, values, sd, wanted):
    """The mean and the sd of `wanted @ c`, for independent c and data `readings @ c` + noise."""
    cross = wanted * variances @ readings.T
    data = readings * variances @ readings.T + np.diag(np.broadcast_to(sd, len(values)) ** 2)
    return kriged(data, cross, wanted**2 @ variances, values)


def kriged(data, cross, variances, values):
    gain = np.linalg.solve(data, cross.T).T
    return gain @ values, np.sqrt(variances - np.vecdot(gain, cross))


def assert_agrees(found, expected, prefix="", within=0.05):
    mean, sd = expected
    assert np.abs((np.array(found[f"{prefix}mean"]) - mean) / sd).max() < within
    np.testing.assert_allclose(found[f"{prefix}std"], sd, rtol=0.6 * within)


def sines(x):
    return np.sqrt(2) * np.sin(np.outer(x, WAVES))


def drawn(readings, variances, sd):
    random = np.random.default_rng(1)
    exact = readings @ (np.sqrt(variances) * random.normal(size=len(variances)))
    return exact + sd * random.normal(size=len(exact))


def matern(distances, length):
    """The correlation for the smoothness 3/2."""
    scaled = np.sqrt(12) * np.abs(distances) / length
    return (1 + scaled) * np.exp(-scaled)


@pytest.mark.parametrize(
    ("wall", "gain"),
    [
        pytest.param(
            '{neumann = "u"}', 1 / (3 * WAVES * np.cosh(WAVES)), marks=pytest.mark.parallel
        ),
        ('{dirichlet = "2*u"}', 2 / np.sinh(WAVES)),
        ('{robin = 5, value = "u/2"}', 0.5 / (3 * WAVES * np.cosh(WAVES) + 5 * np.sinh(WAVES))),
    ],
)
def test_an_unknown_on_a_wall_agrees_with_the_series(folder, wall, gain):
    x, y = np.tile(np.linspace(0.15, 0.85, 5), 2), np.repeat([0.7, 0.85], 5)
    readings, variances = sines(x) * np.sinh(np.outer(y, WAVES)) * gain, 20.0**2 * WAVES**-4
    sd = 0.02 * np.sqrt(readings**2 @ variances).max()
    write_csv(folder / "s.csv", x=x, y=y, value=(values := drawn(readings, variances, sd)))
    summary = solved(
        folder,
        mesh="cells = [20, 20]\ndegree = 2" + QUICK,
        forward=f'diffusivity = 3\nwalls = {{top = {wall}, others = "dirichlet"}}',
        prior="alpha = 2\ntau = 20",
        noise=f"sd = {sd}",
        data=SENSORS,
        output="points = [[0.3, 1], [0.55, 1]]" + AT_POINTS,
    )
    assert_agrees(
        summary["points"], conditioned(readings, variances, values, sd, sines([0.3, 0.55]))
    )


@pytest.mark.parallel
def test_an_initial_state_agrees_with_the_series_beside_a_source_in_time(folder):
    x, t = np.tile([0.2, 0.4, 0.6, 0.8], 3), np.repeat([0.01, 0.03, 0.1], 4)
    readings, variances = sines(x) * np.exp(-np.outer(t, WAVES**2) / 2), 10.0**2 * WAVES**-4
    values = drawn(readings, variances, 0.02)
    # The source and the right wall add t x to the state.
    write_csv(folder / "s.csv", t=t, x=x, value=values + t * x)
    summary = solved(
        folder,
        mesh="cells = [40]\ndegree = 2" + QUICK,
        forward='capacity = 2\ninitial = "u"\nsource = "2*x"\nwalls = {dirichlet = "t*x"}',
        prior="tau = 10",
        noise="sd = 0.02",
        data=SENSORS,
        output="points = [[0.3, 0.02], [0.5, 0.2]]" + AT_POINTS,
    )
    at, later = sines([0.3, 0.5]), np.exp(-np.outer([0.02, 0.2], WAVES**2) / 2)
    assert_agrees(summary["points"], conditioned(readings, variances, values, 0.02, at))
    mean, sd = conditioned(readings, variances, values, 0.02, at * later)
    assert_agrees(summary["points"], (mean + np.array([0.006, 0.1]), sd), "state_")


def test_a_source_that_varies_in_time_is_the_slope_of_an_insulated_rod(folder):
    t, fine = np.linspace(0.25, 2, 8), (np.arange(800) + 0.5) / 400
    values, integrals = np.sin(2 * t), (fine < t[:, None]) / 400 / 4
    write_csv(folder / "s.csv", x=np.full(8, 0.5), time=t, value=values + 7)
    summary = solved(
        folder,
        mesh="cells = [4]" + QUICK,
        forward='capacity = 4\ninitial = 7\nwalls = "neumann"',
        prior="scalar = true\nsd = 6\ntime_range = 1.5",
        noise="sd = 0.05",
        data=SENSORS,
        output="times = [0.6, 1.3]" + AT_POINTS,
    )
    data = 36 * integrals @ matern(fine[:, None] - fine, 1.5) @ integrals.T + 0.05**2 * np.eye(8)
    cross = 36 * matern(np.array([[0.6], [1.3]]) - fine, 1.5) @ integrals.T
    assert_agrees(summary["values"]["u"], kriged(data, cross, 36, values))


@pytest.mark.parametrize(
    "pulses",
    [
        "(t % 0.5 < 0.001)",
        "u*(0.3 < t <= 0.302)",
        "0.002*exp(-((t - 0.373)/1e-4)**2)/1e-4/sqrt(pi)",
        "0.002*exp(-((t - 0.37301)/1e-6)**2)/1e-6/sqrt(pi)",
    ],
)
def test_no_short_pulse_is_missed(folder, pulses):
    write_csv(folder / "s.csv", x=[0.5], t=[0.9], value=[3])
    summary = solved(
        folder,
        mesh="cells = [4]" + QUICK,
        forward=f'capacity = 1\nwalls = "neumann"\nsource = "1000*{pulses}"\ninitial = "u"',
        prior="scalar = true\nsd = 100",
        noise="sd = 0.01",
        data=SENSORS,
        output=AT_POINTS,
    )
    # The pulses add 2, or 2 u, to the initial state u.
    assert summary["values"]["u"]["mean"] == pytest.approx(1, abs=1e-3)


def test_kriging_in_space_and_time_keeps_equal_readings_at_two_times(folder):
    places = np.random.default_rng(0).random((8, 2))
    points, t = np.tile(places, (3, 1)), np.repeat([2001.0, 2002.0, 2004.0], 8)
    values = np.sin(3 * points[:, 0] + t)
    values[8] = values[0]
    write_csv(folder / "s.csv", x=points[:, 0], y=points[:, 1], t=t, value=values)
    wanted = np.array([[0.5, 0.5, 2003], [0.2, 0.7, 2005]])
    summary = solved(
        folder,
        mesh=None,
        forward=None,
        prior="range = 0.8\nsd = 2\nsmoothness = 1.5\ntime_range = 5",
        noise="sd = 0.1",
        data=SENSORS,
        output=f"points = {wanted.tolist()}" + AT_POINTS,
    )
    data = 4 * matern(cdist(points, points), 0.8) * matern(t[:, None] - t, 5) + 0.01 * np.eye(24)
    cross = 4 * matern(cdist(wanted[:, :2], points), 0.8) * matern(wanted[:, 2:] - t, 5)
    assert_agrees(summary["points"], kriged(data, cross, 4, values), within=1e-3)


def test_rays_without_a_mesh_agree_with_the_covariance(folder):
    ends = np.random.default_rng(2).random((10, 4))
    shares = (np.arange(60)[:, None] + 0.5) / 60
    nodes = (ends[:, None, :2] * (1 - shares) + ends[:, None, 2:] * shares).reshape(-1, 2)
    sums = np.kron(np.diag(np.linalg.norm(ends[:, 2:] - ends[:, :2], axis=1)), np.ones(60) / 60)
    values = sums @ np.sin(3 * nodes[:, 0] + nodes[:, 1])
    write_csv(
        folder / "r.csv", **dict(zip(["x1", "y1", "x2", "y2"], ends.T, strict=True)), value=values
    )
    summary = solved(
        folder,
        mesh=QUICK,
        forward=None,
        prior="range = 1\nsd = 1\nsmoothness = 1.5",
        noise="sd = 0.05",
        data='rays = "r.csv"',
        output="points = [[0.5, 0.5], [0.3, 0.2]]" + AT_POINTS,
    )
    data = sums @ matern(cdist(nodes, nodes), 1) @ sums.T + 0.05**2 * np.eye(10)
    cross = matern(cdist([[0.5, 0.5], [0.3, 0.2]], nodes), 1) @ sums.T
    assert_agrees(summary["points"], kriged(data, cross, 1, values))


@pytest.mark.parallel
def test_every_kind_of_data_from_two_experiments_meets_two_numbers(folder):
    """The state is s (x − x²/2) + f x, for the source s and the flux f."""
    write_csv(folder / "s.csv", x=[0.5, 1, 0.5], experiment=["low", "low", "high"], value=[1, 2, 3])
    write_csv(folder / "g.csv", x=[0.25, 0.75], dx=[2, -1], value=[2.5, -1], sd=[0.3, 0.4])
    write_csv(folder / "r.csv", x1=[0], x2=[1], value=[1.2])
    write_csv(folder / "u.csv", x=[0.1], value=[1.1])
    write_csv(folder / "a.csv", group=["right"], value=[3.9])
    sets = {
        "data.slopes": 'gradients = "g.csv"\nexperiment = "low"',
        "data.beam": 'rays = "r.csv"\nsd = 0.2\nexperiment = "low"',
        "data.half": 'averages = {"x < 0.5" = 0.7}\nn = 4\nexperiment = "low"',
        "data.end": 'averages = "a.csv"\nsd = 0.6\nexperiment = "high"',
        "data.loss": 'fluxes = {left = 5}\nsd = 0.7\nexperiment = "high"',
        "data.meter": 'sensors = "u.csv"\nof = "inflow"\nsd = 0.8',
    }
    summary = solved(
        folder,
        mesh="cells = [8]\ndegree = 2" + QUICK,
        forward='source = "heat"\nwalls = {left = "dirichlet", right = {neumann = "inflow"}}',
        noise="sd = 0.1",
        data=SENSORS,
        output=AT_POINTS,
        **sets,
        **{"experiments.low": "", "experiments.high": 'source = "3*heat + 1"'},
        **{
            "unknowns.heat": "scalar = true\nsd = 2",
            "unknowns.inflow": "scalar = true\nsd = 3\nmean = 1",
        },
    )
    # A row has the weights of the source and the flux, the value, its sd, and 1 for "high".
    source, flux, values, sd, is_high = np.transpose([
        (0.375, 0.5, 1, 0.1, 0), (0.5, 1, 2, 0.1, 0), (0.375, 0.5, 3, 0.1, 1),
        (0.75, 1, 2.5, 0.3, 0), (-0.25, -1, -1, 0.4, 0), (1 / 3, 0.5, 1.2, 0.2, 0),
        (5 / 24, 0.25, 0.7, 0.5, 0), (0.5, 1, 3.9, 0.6, 1), (1, 1, 5, 0.7, 1), (0, 1, 1.1, 0.8, 0),
    ])  # fmt: skip
    readings = np.column_stack([source * (1 + 2 * is_high), flux])
    mean, sd = conditioned(
        readings, np.array([4, 9]), values - source * is_high - flux, sd, np.eye(2)
    )
    assert_agrees(summary["values"]["heat"], (mean[0], sd[0]), within=1e-4)
    assert_agrees(summary["values"]["inflow"], (mean[1] + 1, sd[1]), within=1e-4)


def two_blocks(model):
    left, right = (model.occ.addRectangle(x, 0, 0, 0.5, 0.25) for x in (0, 0.5))
    model.occ.fragment([(2, left)], [(2, right)])
    model.occ.synchronize()
    model.addPhysicalGroup(2, [left], 1, name="cold")
    model.addPhysicalGroup(2, [right], 2, name="hot")
    model.addPhysicalGroup(
        1,
        [tag for _, tag in model.getEntitiesInBoundingBox(-0.1, -1, -1, 0.01, 1, 1, 1)],
        3,
        name="sink",
    )
    model.mesh.generate(2)


@pytest.mark.parallel
def test_zones_and_a_source_by_tag(folder):
    write_with_gmsh(folder / "m.msh", two_blocks)
    write_csv(
        folder / "s.csv", x=[0.25, 0.5, 1], y=[0.1] * 3, value=(values := np.array([0.5, 0.9, 1.3]))
    )
    common = {"mesh": 'file = "m.msh"\ndegree = 2' + QUICK, "noise": "sd = 0.01", "data": SENSORS}
    walls = 'walls = {sink = "dirichlet"}\n'
    readings = np.array([[3 / 32, 1 / 8], [1 / 8, 1 / 4], [1 / 8, 3 / 8]])
    mean, sd = conditioned(readings, np.array([4, 9]), values, 0.01, np.eye(2))
    prior = 'zones = ["hot", "cold"]\nsd = [3, 2]'
    summary = solved(folder, forward=walls, prior=prior, output=AT_POINTS, **common)
    assert_agrees(summary["values"]["cold"], (mean[0], sd[0]), within=1e-4)
    assert_agrees(summary["values"]["hot"], (mean[1], sd[1]), within=1e-4)

    # With so long a range, u is nearly one number on the cells in which it is written.
    summary = solved(
        folder,
        forward=walls + 'source = {hot = "2*u", others = 1}',
        prior='range = 100\nsd = 1\nboundary = "neumann"',
        output="points = [[0.7, 0.1], [0.2, 0.1]]\nfunctionals = {total = {}}" + AT_POINTS,
        **common,
    )
    mean, sd = conditioned(
        2 * readings[:, 1:], np.array([1e6]), values - readings[:, 0], 0.01, np.eye(1)
    )
    assert_agrees(summary["functionals"]["total"], (mean / 8, sd / 8))
    assert summary["points"]["mean"][1] is None
    assert any("only the state is reported" in each for each in summary["warnings"])


def test_a_field_on_facets_is_read_from_a_table_on_them(folder):
    x = np.linspace(0, 1, 41)
    write_csv(folder / "f.csv", x=x, y=0 * x + 1, value=0.2 * np.sin(np.pi * x))
    summary = solved(
        folder,
        mesh="cells = [20, 20]\ndegree = 2" + QUICK,
        forward='walls = {top = {neumann = "u"}, others = "dirichlet"}',
        prior="tau = 10",
        noise="n = 1e4",
        data='field = "f.csv"\nfacets = "top"',
        output="points = [[0.4, 1]]" + AT_POINTS,
    )
    readings, values = np.diag(np.tanh(WAVES) / WAVES), 0.2 / np.sqrt(2) * (np.arange(40) == 0)
    assert_agrees(
        summary["points"], conditioned(readings, 100 * WAVES**-4, values, 0.01, sines([0.4]))
    )


@pytest.mark.parametrize(
    ("written", "known"), [('"u"', None), ('"u + 1"', 1), ('"x - (2 - u)"', '"x - 2"')]
)
def test_a_u_that_is_simply_added_takes_the_same_route_as_none(folder, written, known):
    found = solved(folder, forward=f"q = 2\nsource = {written}")
    expected = solved(folder, forward="q = 2" + f"\nsource = {known}" * bool(known))
    assert found["solver"] == expected["solver"]
    np.testing.assert_allclose(found["points"]["mean"], expected["points"]["mean"], rtol=1e-9)
    write_problem(folder, forward=f"source = {written}")
    assert read_problem_file(folder / "p.toml", WORLD).problem.is_plain


def test_each_function_of_an_expression_means_the_same_in_ufl():
    text = """(floor(7*x + 0.01) + ceil(3*y - 0.01) + (9*x + 0.01) % 2 + max(x, y, 0.3) - min(x, y)
        + hypot(x, y, 1) + (0.22 < x <= 0.73 and not y > 0.61 or x == 2) + where(x != 3, erf(x), 1)
        + asinh(-x) + acosh(2 + x) + atanh(x/2) + atan2(y, x + 1) + log10(1 + x) + log2(1 + y)
        + abs(x - y)**1.5 + 2**x + pow(x - 2, 3) + sign(x - 0.51) + arcsin(x/2) * -tan(y))"""
    space = bf.Space(box_mesh([8, 8]))
    found = space.interpolate(as_ufl(expression := Expression(text), space.mesh, {}))
    np.testing.assert_allclose(found.x.array, space.interpolate(expression).x.array, atol=1e-9)


@pytest.mark.parametrize(
    ("text", "is_affine"),
    [
        ("exp(x)*u/(1 + t) - 3", True),
        ("u if x < t else -(v + 1)*sin(y)", True),
        ("u**1 + v", True),
        ("u*v", False),
        ("1/u", False),
        ("abs(u)", False),
        ("x*(u > 0)", False),
        ("where(u, 1, 2)", False),
    ],
)
def test_linearity_is_read_off_the_formula(text, is_affine):
    assert Expression(text, "xytuv").is_affine_in("uv") == is_affine


def test_fits_maximise_the_dense_evidence_of_two_unknowns_and_two_noise_levels(folder):
    from scipy.optimize import minimize

    random, x = np.random.default_rng(3), np.linspace(0.05, 1, 20)
    readings = np.vstack([np.column_stack([x - x**2 / 2, x]), np.column_stack([1 - x, 1 + 0 * x])])
    values = readings @ [3e4, -500] + np.repeat([20, 100], 20) * random.normal(size=40)
    write_csv(folder / "s.csv", x=x, value=values[:20])
    write_csv(folder / "g.csv", x=x, value=values[20:])
    summary = solved(
        folder,
        mesh="cells = [4]\ndegree = 2" + QUICK,
        forward='source = "a"\nwalls = {left = "dirichlet", right = {neumann = "b"}}',
        noise='sd = "fit"',
        data=SENSORS + '\ngradients = "g.csv"',
        output=AT_POINTS,
        **dict.fromkeys(["unknowns.a", "unknowns.b"], 'scalar = true\nsd = "fit"'),
    )

    def cost(logs):
        variances = np.exp(2 * logs)
        data = readings * variances[:2] @ readings.T + np.diag(np.repeat(variances[2:], 20))
        return np.linalg.slogdet(data)[1] + values @ np.linalg.solve(data, values)

    best = np.exp(minimize(cost, np.log([3e4, 500, 20, 100]), method="Nelder-Mead").x)
    names = "a_sd", "b_sd", "noise_sd_sensors", "noise_sd_gradients"
    np.testing.assert_allclose([summary["fitted"][name] for name in names], best, rtol=0.05)


def test_a_fitted_range_in_time_maximises_the_dense_evidence(folder):
    from scipy.optimize import minimize_scalar

    x, t = np.tile([0.1, 0.5, 0.9], 15), np.repeat(np.arange(15.0), 3)

    def covariance(length):
        return matern(x[:, None] - x, 1) * matern(t[:, None] - t, length) + 0.01 * np.eye(45)

    values = np.linalg.cholesky(covariance(6)) @ np.random.default_rng(4).normal(size=45)
    write_csv(folder / "s.csv", x=x, t=t, value=values)
    prior = 'range = 1\nsd = 1\nsmoothness = 1.5\ntime_range = "fit"'
    summary = solved(
        folder,
        mesh=None,
        forward=None,
        prior=prior,
        noise="sd = 0.1",
        data=SENSORS,
        output=AT_POINTS,
    )
    best = minimize_scalar(
        lambda length: (
            np.linalg.slogdet(c := covariance(length))[1] + values @ np.linalg.solve(c, values)
        ),
        bounds=(1, 30),
    )
    assert summary["fitted"]["time_range"] == pytest.approx(best.x, rel=0.02)


def test_design_reads_a_decaying_state_where_and_when_it_is_largest(folder):
    write_csv(folder / "c.csv", x=[0.1, 0.5])
    write_problem(
        folder,
        mesh="cells = [40]\ndegree = 2",
        forward='capacity = 1\ninitial = "u"',
        noise="sd = 0.01",
        data=None,
        output="times = [0.3, 0.05]",
    )
    assert main(["design", "p.toml", "--add", "1", "--candidates", "c.csv", "--out", "out"]) == 0
    design, seen = summary_in(folder)["design"], sines([0.5])[0] * np.exp(-0.05 * WAVES**2)
    assert (design["points"], design["times"]) == ([[0.5]], [0.05])
    gain = np.sum((seen * WAVES**-4) ** 2) / (seen**2 @ WAVES**-4 + 1e-4)
    assert design["gains"][0] == pytest.approx(gain, rel=1e-3)


def test_design_chooses_among_rays(folder):
    write_csv(folder / "r.csv", x1=[0], x2=[0.1], value=[1])
    write_csv(folder / "c.csv", x1=[0, 0.2], x2=[0.1, 0.8])
    write_problem(
        folder,
        mesh="cells = [20]",
        forward=None,
        noise="sd = 0.01",
        data='rays = "r.csv"',
        output="",
    )
    assert main(["design", "p.toml", "--add", "1", "--candidates", "c.csv", "--out", "out"]) == 0
    assert (
        (folder / "out" / "design.csv")
        .read_text()
        .startswith("order,x1,x2,gain,remaining\n1,0.2,0.8,")
    )


FLUX = 'walls = {top = {neumann = "u"}, others = "dirichlet"}'
HEAT = {"forward": "capacity = 1", "noise": "sd = 1", "data": SENSORS}
FAULTS = [
    ({"forward": 'source = "1 + 0*u"'}, "forward: u appears nowhere in the equation"),
    ({"forward": 'source = "u*(x > 2)"'}, "its weight in 'u*(x > 2)' is zero on the whole mesh"),
    ({"forward": 'source = "w"'}, "forward.source: expression 'w': unknown name 'w'"),
    ({"forward": 'source = "t*u"'}, "forward.source: t needs forward.capacity"),
    ({"forward": 'initial = "u"'}, "forward: initial is the state at t = 0, so it needs capacity"),
    (
        {"unknowns.leak": "scalar = true\nsd = 1"},
        "unknowns.leak: leak appears nowhere in [forward]",
    ),
    ({"unknowns.pi": "tau = 1"}, "unknowns: 'pi' cannot name an unknown"),
    ({"unknowns.a": "rnage = 1"}, "unknowns.a.rnage: unknown key; did you mean range?"),
    ({"prior": "time_range = 1"}, "prior.time_range: with [forward] it needs forward.capacity"),
    ({"prior": "zones = true\nsd = 1"}, "prior: the mesh has no groups of cells"),
    (
        {"forward": FLUX, "output": "points = [[0.5, 1.5]]"},
        "output.points: entry 1: (0.5, 1.5) lies outside",
    ),
    (
        {"forward": FLUX.replace("top", "left"), "mesh": "cells = [4]", "output": ""},
        "set scalar = true",
    ),
    (HEAT, "data.sensors: s.csv, line 3: the time -1 is before the start, t = 0"),
    (HEAT | {"data": 'sensors = "steady.csv"'}, "steady.csv: the times need a column t or time"),
    (HEAT | {"output": "times = [-2]"}, "output.times: -2 is before the start"),
    (HEAT | {"data": "truth = 1"}, "data.time is missing"),
    (
        {"prior": 'trend = "1"', "data": SENSORS + "\ntruth = 1", "output": 'compute = "spc"'},
        'output.compute: "spc" is not defined for sensors with a trend',
    ),
    ({"output": "times = [1]"}, "output.times: it needs forward.capacity"),
    (
        {"data": 'rays = "r.csv"'},
        "data.rays: r.csv, line 2: the segment from (0.5, 0.5) to (2, 0.5) leaves",
    ),
    ({"data": "averages = {lid = 1}"}, "no group of facets is 'lid'"),
    ({"data": 'fluxes = ["top"]'}, "data.fluxes: give each group a value"),
    (
        {"data": None, "data.a": 'sensor = "s.csv"'},
        "data.a.sensor: unknown key; did you mean sensors?",
    ),
    ({"data": SENSORS + '\ncolums = {x = "a"}'}, "data.colums: unknown key; did you mean columns?"),
    ({"data": SENSORS + '\nof = "v"'}, "data.of: should be 'u' or 'state', not 'v'"),
    (
        {"data": None, "noise": None, "data.a": 'sensors = "steady.csv"'},
        "data.a.sensors: the error of the readings is missing",
    ),
    (
        {"data": 'sensors = "steady.csv"', "experiments.a": "", "experiments.b": "q = 2"},
        "say which experiment",
    ),
]


@pytest.mark.parallel
@pytest.mark.parametrize(("changes", "cause"), FAULTS)
def test_a_model_that_cannot_be_stated_gets_one_line(folder, capfd, changes, cause):
    write(folder / "s.csv", "x,y,t,value\n0.5,0.5,1,1\n0.5,0.5,-1,2\n")
    write(folder / "steady.csv", "x,y,value\n0.5,0.5,1\n")
    write(folder / "r.csv", "x1,y1,x2,y2,value\n0.5,0.5,2,0.5,1\n")
    write_problem(folder, **changes)
    assert main(SOLVE) == 2
    if WORLD.rank == 0:
        (line,) = capfd.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"forward": FLUX}, "forward.walls"),
        (HEAT, "forward.capacity"),
        ({"forward": 'source = "2*u"'}, "forward.source"),
        ({"data": 'rays = "r.csv"'}, "data.rays"),
        ({"data.more": SENSORS}, "data.more"),
        ({"prior": "scalar = true\nsd = 1"}, "prior.scalar"),
        ({"experiments.a": "q = 1"}, "experiments"),
    ],
)
def test_the_studies_refuse_these_keys_by_name(folder, capfd, changes, key):
    write_problem(folder, **changes)
    assert main(["rates", "p.toml", "--gamma", "1"]) == 2
    assert f"{key} is for solve and design" in capfd.readouterr().err


@pytest.mark.parametrize("example", blocks_of("stating-models.md", "toml"), ids=itertools.count())
def test_the_examples_of_the_manual_explain_their_data(folder, example):
    random = np.random.default_rng(5)
    x, y = np.tile(0.05 + 0.9 * random.random((2, 20)), 4)
    t = np.repeat([0.1, 0.2, 0.4, 0.6], 20)
    write_csv(folder / "points.csv", x=x[:20], y=y[:20])
    write_csv(folder / "history.csv", x=x, y=y, t=t)
    write_csv(
        folder / "survey.csv",
        x=x,
        y=y,
        t=t,
        value=np.sin(3 * x + 4 * t) + random.normal(0, 0.05, 80),
    )
    write_csv(folder / "runs.csv", x=x[:40], y=y[:40], experiment=np.repeat(["still", "windy"], 20))
    write_csv(folder / "rays.csv", x1=0 * x[:20], y1=x[:20], x2=1 + 0 * x[:20], y2=y[:20])
    people = random.integers(500, 5000, 20)
    cases = random.poisson(people * np.exp(np.sin(3 * x[:20]) - 5))
    write_csv(folder / "cases.csv", x=x[:20], y=y[:20], cases=cases, population=people)
    quick = "[output]\ncompute = []\nplots = false\n"
    text = example.replace("[output]\n", quick) if "[output]" in example else example + quick
    write(folder / "p.toml", text.replace("[mesh]", "[mesh]" + QUICK))
    assert main(SOLVE) == 0
    sets = summary_in(folder)["misfit"]["sets"]
    assert sets and all(each["residual_rms"] < 2 for each in sets.values())
