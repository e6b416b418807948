"""The keys for real measurements: Matérn priors, trends, a PDE, regions, columns by formula."""

import numpy as np
import pytest
from problem_files import SOLVE, WELLS, solved, write, write_csv, write_problem
from scipy.spatial.distance import cdist
from scipy.special import kv

from bayes_fem.app.cli import main
from bayes_fem.io.results import load_results

pytestmark = pytest.mark.usefixtures("folder")

MATERN = "range = 0.5\nsd = 2"
QUIET = "compute = []\nplots = false"


def read_csv(path):
    return np.genfromtxt(path, delimiter=",", names=True)


def test_a_file_without_a_mesh_gives_universal_kriging(folder):
    rng = np.random.default_rng(0)
    places, depth, zinc = rng.uniform(size=(26, 2)), rng.uniform(size=26), rng.uniform(1, 50, 26)
    for name, rows in {"wells.csv": slice(20), "at.csv": slice(20, None)}.items():
        columns = {"east": places[:, 0], "north": places[:, 1], "depth.m": depth, "Zinc": zinc}
        write_csv(folder / name, **{heading: each[rows] for heading, each in columns.items()})
    summary = solved(
        folder,
        mesh="degree = 2\nsize = 0.05\npadding = 0.8",
        forward=None,
        prior=f'{MATERN}\nsmoothness = 2\nanisotropy = [[4, 0], [0, 1]]\nmean = "y**2"\n'
        'trend = [1, "x", "sqrt(depth_m)"]',
        noise="sd = 0.5\ncorrelation_length = 0.1",
        data=f'{WELLS}\ncolumns = {{x = "east", y = "north", value = "log(zinc)"}}',
        output='points = "at.csv"\ncompute = ["point_std", "loo"]\nplots = false',
    )
    scaled = np.sqrt(8 * 2) / 0.5 * cdist(places / [2, 1], places / [2, 1]) + 1e-12
    K, X = 2 * scaled**2 * kv(2, scaled), np.column_stack([np.ones(26), places[:, 0], depth**0.5])
    errors = 0.25 * np.exp(-cdist(places, places) / 0.1)[:20, :20]
    inverse = np.linalg.inv(np.block([[K[:20, :20] + errors, X[:20]], [X[:20].T, 0 * np.eye(3)]]))
    weights = inverse[:, :20] @ (np.log(zinc) - places[:, 1] ** 2)[:20]
    links = np.hstack([K[20:, :20], X[20:]])
    predicted = links @ weights + places[20:, 1] ** 2
    points, trend = summary["points"], summary["trend"]
    assert points["state_mean"] == pytest.approx(predicted, abs=0.01)
    assert points["state_std"] == pytest.approx(
        np.sqrt(4 - np.vecdot(links @ inverse, links)), rel=0.01
    )
    rmse = np.sqrt(np.mean((predicted - np.log(zinc[20:])) ** 2))
    assert points["rmse"] == pytest.approx(rmse, rel=0.01)
    assert list(trend) == ["1", "x", "sqrt(depth_m)"]
    assert [each["mean"] for each in trend.values()] == pytest.approx(weights[20:], abs=0.02)
    residuals = (weights / inverse.diagonal())[:20]
    assert read_csv(folder / "out" / "loo.csv")["residual"] == pytest.approx(residuals, abs=0.02)
    assert summary["loo"]["rmse"] == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=0.01)


def test_the_map_of_a_prediction_holds_the_trend(folder):
    write_csv(folder / "wells.csv", x=[0.1, 0.4, 0.5, 0.9], value=[11, 14, 16, 19])
    summary = solved(
        folder,
        mesh="cells = [20]",
        forward=None,
        prior=f'{MATERN}\ntrend = ["1", "x"]',
        noise="sd = 0.1",
        data=WELLS,
        output="points = [0.75]\nthreshold = 17",
    )
    fields = load_results("out").fields
    node = np.isclose(fields["mean"].function_space.tabulate_dof_coordinates()[:, 0], 0.75)
    for field, key in {"": "mean", "_std": "std", "_exceedance": "exceedance"}.items():
        at_node = fields[f"prediction{field}"].x.array[node]
        assert at_node == pytest.approx(summary["points"][f"state_{key}"], rel=1e-5)


@pytest.mark.parametrize("term", ["e", "sqrt(x - 0.05)"])
def test_a_trend_that_is_not_known_everywhere_is_not_mapped(folder, term):
    write_csv(folder / "wells.csv", x=[0.1, 0.4, 0.9], e=[3, 1, 2], value=[11, 14, 16])
    keys = {"mesh": "cells = [20]", "noise": "sd = 0.1", "data": WELLS, "output": QUIET}
    summary = solved(folder, prior=f'trend = ["{term}"]', **keys)
    assert list(summary["trend"]) == [term]
    assert "prediction" not in summary["fields"]


@pytest.mark.parallel
def test_the_keys_of_a_pde_reproduce_a_manufactured_solution(folder):
    # The state is 1 + x² + y, and the prior leaves u at its mean.
    summary = solved(
        folder,
        mesh="cells = [4, 4]\ndegree = 2",
        forward="""diffusivity = [[3, 0], [0, 2]]
            velocity = ["y", 1]
            q = 2
            source = "2*x*y"
            walls.left = {dirichlet = "1 + y"}
            walls.2 = {robin = 5, value = "6 + 5*(2 + y)"}
            walls.bottom = {neumann = -2}
            walls.others = {neumann = 2}""",
        prior='tau = 1e-8\nmean = "-5 + 2*(1 + x**2 + y)"',
        data="expression = 0",
    )
    assert summary["points"]["state_mean"] == pytest.approx([1.75, 1.89], rel=1e-7)


@pytest.mark.parallel
def test_coefficients_by_tag_are_those_of_the_expression(folder):
    write(folder / "site.csv", "x,y\n0,0\n1,0\n1,1\n0,1\n")
    inside = "(0 < x < 1 and 0 < y < 1)"
    by_tag, by_formula = (
        solved(
            folder, mesh='outline = "site.csv"\nsize = 0.2\npadding = 0.5', forward=keys, data=data
        )
        for keys, data in [
            (
                "diffusivity = {domain = 3, others = 1}\nq = {1 = 0, padding = 'x**2'}\n"
                "velocity = {domain = [1, 0], others = [0, 0]}\nwalls = {outer = 'dirichlet'}",
                "expression = 0.1\nregion = 'domain'",
            ),
            (
                f"diffusivity = '1 + 2*{inside}'\nq = 'x**2*(not {inside})'\n"
                f"velocity = ['{inside}', 0]",
                f"expression = 0.1\nregion = '{inside}'",
            ),
        ]
    )
    assert by_tag["points"]["mean"] == pytest.approx(by_formula["points"]["mean"], rel=1e-6)


@pytest.mark.parallel
def test_a_field_is_needed_only_on_its_region(folder):
    x, y = (each.ravel() for each in np.meshgrid(np.linspace(0.5, 1, 7), np.linspace(0, 1, 13)))
    write_csv(folder / "y.csv", x=x, y=y, value=x * y / 50)
    from_file, from_formula, everywhere = (
        solved(folder, data=keys)["points"]["mean"]
        for keys in (
            'field = "y.csv"\nregion = "x > 0.5"',
            'expression = "x*y/50 + 9*(x < 0.49)"\nregion = "x > 0.5"',
            'expression = "x*y/50"',
        )
    )
    assert from_file == pytest.approx(from_formula, rel=1e-6)
    assert from_file != pytest.approx(everywhere, rel=0.01)


def test_the_walls_of_a_prior_go_by_name(folder):
    write(folder / "wells.csv", "x,value\n2,0\n")
    summary = solved(
        folder,
        mesh="cells = [200]\nextent = [0, 4]\ndegree = 2",
        forward=None,
        prior=f'{MATERN}\nsmoothness = 1.5\nboundary = {{left = "neumann", right = "dirichlet"}}',
        data=WELLS,
        output='points = [0, 1, 4]\ncompute = "point_std"\nplots = false',
    )
    assert summary["points"]["std"] == pytest.approx([2 * 2**0.5, 2, 0], rel=0.01)


@pytest.mark.parametrize(
    "matrix",
    [
        "Errors of the wells\n\n1 0.9 0.5\n0.9 1 0.6\n0.5 0.6 1\n",
        ",0,1,2\n0,1,0.9,0.5\n1,0.9,1,0.6\n2,0.5,0.6,1\n",
        '"";"a";"b";"c"\r\n"a";1;0,9;0,5\r\n"b";0,9;1;0,6\r\n"c";0,5;0,6;1\r\n',
    ],
)
def test_a_correlation_matrix_loses_the_row_of_a_skipped_sensor(folder, matrix):
    write(folder / "wells.csv", "x,y,value\n0.2,0.5,0.01\n0.4,0.4,NA\n0.7,0.5,0.02\n")
    write(folder / "matrix.csv", matrix)
    from_file, from_length = (
        solved(folder, noise=f"sd = 0.001\n{key}", data=WELLS)["points"]["mean"]
        for key in ('correlation_matrix = "matrix.csv"', f"correlation_length = {0.5 / np.log(2)}")
    )
    assert from_file == pytest.approx(from_length, rel=1e-8)


@pytest.mark.parametrize(
    ("header", "columns", "dimension"),
    [
        ("x,y", "", 1),
        ("x,y,z", "", 2),
        ("x,y,head", "", 2),
        ("x,y,z,head", "", 3),
        ("x,y,z,head", 'columns = {value = "2*Z"}', 2),
        ("x,y,z,head", 'columns = {x = "x", y = "y", value = "head"}', 2),
    ],
)
def test_without_a_mesh_the_columns_give_the_dimension(folder, header, columns, dimension):
    numbers = np.random.default_rng(0).uniform(size=(4, 5))
    write_csv(folder / "wells.csv", **dict(zip(header.split(","), numbers, strict=False)))
    solved(
        folder,
        mesh="size = 0.3",
        forward=None,
        prior="range = 1\nsd = 1\nsmoothness = " + ("1" if dimension == 2 else "0.5"),
        noise="sd = 1",
        data=f"{WELLS}\n{columns}",
        output=QUIET,
    )
    assert load_results("out").mesh.geometry.dim == dimension


def test_walls_that_nobody_chose_come_with_a_warning(folder):
    write(folder / "wells.csv", "x,value\n0,1\n3,2\n")
    summary = solved(folder, mesh=None, forward="q = 1", data=WELLS, output=QUIET)
    assert any("the walls were put 2 beyond the points" in line for line in summary["warnings"])


SENSED = {"data": WELLS, "noise": "sd = 1"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"prior": 'tau = "fitted"'}, 'prior.tau: should be greater than 0 and finite, or "fit"'),
        ({"prior": "range = -1\nsd = 1"}, "prior.range: should be greater than 0"),
        ({"prior": "range = 1\nsd = 1e200"}, "prior.sd: should be between"),
        ({"prior": "range = 1"}, "needs range and sd"),
        ({"prior": f"{MATERN}\ntau = 1"}, "takes no tau"),
        ({"prior": f"{MATERN}\nsmoothness = 0"}, "prior.smoothness: should be greater"),
        ({"prior": f'{MATERN}\nboundary = "open"'}, "prior.boundary: should be 'robin', "),
        ({"prior": f'{MATERN}\nboundary.north = "robin"'}, "no group of facets is 'north'"),
        ({"prior": f"{MATERN}\nanisotropy = [[1, 2], [2, 1]]"}, "positive definite 2 × 2"),
        ({"prior": f"{MATERN}\nanisotropy = 2"}, "prior.anisotropy: should be a valid list"),
        ({"prior": 'mean = "log(x - 2)"'}, "prior.mean: the mean is nan"),
        ({"prior": 'trend = ["1"]'}, "prior.trend needs data.sensors"),
        ({"prior": "trend = [true]"} | SENSED, "prior.trend, entry 1: should be a number or"),
        ({"prior": 'trend = ["dpeth"]'} | SENSED, "unknown name 'dpeth'; the names are x, y, "),
        ({"prior": 'trend = ["1", "2"]'} | SENSED, "cannot tell the 2 covariates apart"),
        ({"prior": 'trend = ["value"]'} | SENSED, "output.points: the trend needs more than"),
        ({"forward": "diffusivity = 0"}, "forward: the diffusivity cannot be 0"),
        ({"forward": "diffusivity = [1, 2]"}, "forward.diffusivity, entry 1: should be a valid"),
        ({"forward": "diffusivity = {rock = 1}"}, "the mesh has no groups of cells"),
        ({"forward": "velocity = [1]"}, "the velocity must have 2 component(s)"),
        ({"forward": 'velocity = [1, "z"]'}, "forward.velocity: there is no z"),
        ({"forward": "velocity = [1, 0]\npower = 2"}, "power and outer_power must be 1"),
        ({"forward": 'source = "import os"'}, "forward.source: expression"),
        ({"forward": 'walls = "open"'}, 'a wall is "dirichlet", '),
        ({"forward": "walls.left = {robin = -1}"}, "cannot be negative"),
        ({"forward": 'walls = {left = "neumann", 1 = "dirichlet"}'}, "by its name and by its"),
        ({"forward": 'walls = "neumann"'}, "the operator A is singular"),
        ({"forward": "source = 1", "noise": "n = 1\nr = 1"}, "do not go with forward.source"),
        ({"noise": 'n = "fit"', "data": "expression = 1"}, 'noise.n = "fit" needs data.sensors'),
        ({"noise": 'sd = "fit"', "data": f"{WELLS}\ntruth = 1"}, "data.noise_sd is missing"),
        ({"noise": "n = 1\ncorrelation_length = 1"}, "correlation_length needs data.sensors"),
        (SENSED | {"noise": "n = 1\ncorrelation_length = 0"}, "should be greater than 0"),
        (
            SENSED | {"noise": 'n = 1\ncorrelation_matrix = "wells.csv"'},
            "the correlation must be a symmetric",
        ),
        (SENSED | {"noise": 'n = 1\ncorrelation_matrix = "p.toml"'}, "expected 3 rows of 3"),
        ({"data": "expression = 1\nnoise_sd = 1"}, "goes with truth"),
        ({"data": 'truth = 1\nregion = "x > 2"'}, "data.region: the region has no cells"),
        ({"data": 'truth = 1\nregion = "lake"'}, "data.region: the mesh has no groups"),
        ({"data": f"{WELLS}\nregion = 1"}, "does not go with sensors"),
        (
            {"data": f'{WELLS}\ncolumns.value = "log(value - 1)"'},
            "line 2: 'log(value - 1)' is -inf",
        ),
        ({"data": f"{WELLS}\ncolumns.value = \"open('x')\""}, "unknown function 'open'"),
        ({"hyperprior": ""}, 'needs prior.tau or noise.sd to be "fit"'),
        ({"hyperprior": "tau = [2, 1]"}, "hyperprior.tau: should be [low, high]"),
        ({"hyperprior": "draws = 10"}, "hyperprior.draws: should be a multiple of 4"),
        ({"hyperprior": "sd = [1, 2]", "prior": 'tau = "fit"'}, 'needs prior.sd to be "fit"'),
        ({"mesh": None}, "only sensors can do without"),
        ({"mesh": "cells = [4, 4]\npadding = 1"}, "padding goes with outline, not with cells"),
        (SENSED | {"mesh": "size = 1e-9"}, "mesh.size"),
        ({"solver": "memory = 0"}, "solver.memory: should be greater than 0"),
        ({"solver": "memory = inf"}, "solver.memory: should be a finite number"),
        ({"solver": 'memory = "2 GB"'}, "solver.memory: should be a valid number"),
        ({"solver": 'name = "lu"'}, "solver.name: the solver must be one of block-factors, "),
        ({"solver": "name = 1"}, "solver.name: should be a valid string"),
        ({"solver": 'name = "low-rank"'}, "low-rank: the data are a field"),
        ({"solver": 'name = "low-rank"', "prior": 'tau = "fit"'}, "low-rank: the data are a field"),
        ({"solver": 'name = "block-factors"\nmethod = "iterative"'}, 'the method is "iterative"'),
    ],
)
def test_a_bad_value_gets_one_line(folder, capsys, changes, words):
    write(folder / "wells.csv", "x,y,value\n0.2,0.3,1\n0.3,0.8,2\n1,2e-1,3\n")
    write_problem(folder, **changes)
    assert main(SOLVE) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("bayes-fem: error: p.toml: ")
    assert words in line


@pytest.mark.parametrize(
    "command",
    [
        ("rates", "--gamma", "1"),
        ("refine", "--out", "out"),
        ("contraction", "--gamma=1", "--out=o"),
    ],
)
@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"prior": MATERN}, "prior.range"),
        ({"prior": "mean = 1"}, "prior.mean"),
        ({"prior": 'alpha = "fit"'}, 'prior.alpha = "fit"'),
        ({"forward": "velocity = [1, 0]"}, "forward.velocity"),
        ({"forward": "q = {a = 1}"}, "forward.q by tag"),
        ({"data": "truth = 1\nregion = 1"}, "data.region"),
        (SENSED | {"mesh": None}, "a mesh made around the sensors"),
    ],
)
def test_the_studies_refuse_what_the_theory_does_not_cover(folder, capsys, command, changes, key):
    write_problem(folder, **changes)
    assert main([*command, "p.toml"]) == 2
    assert f"p.toml: {key} is for solve and design" in capsys.readouterr().err
