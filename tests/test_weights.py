"""Weights that jump or peak inside cells, against closed forms."""

import numpy as np
import pytest
from mpi4py import MPI
from problem_files import WELLS, solved, write_csv

import bayes_fem as bf
from bayes_fem.fem.weights import IntegratedWeight
from bayes_fem.io.breaks import breaks_of
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import box_mesh

pytestmark = pytest.mark.parallel
PI = np.pi


def integrals(space, text):
    """Those of the weight and of x times it, and the estimate of the first's error."""
    weight, cells = Expression(text), space.coefficients.cells(None)
    found = IntegratedWeight(space.V, weight, cells, breaks_of(weight))
    fields = space.interpolate(1.0), space.interpolate(lambda x: x[0])
    return *(space.functional_of(found.form(), each) for each in fields), found.error


def unit_box(dimension, cells="simplex", degree=1):
    return bf.Space(box_mesh([5] * dimension, None, cells, MPI.COMM_WORLD), degree)


@pytest.mark.parametrize(
    ("dimension", "text", "total", "centre", "tolerance"),
    [
        (1, "0.31 < x < 0.310001", 1e-6, 0.3100005, 1e-8),
        (1, "x % 0.01 < 0.002", 0.2, 0.496, 1e-9),
        (1, "1 / sqrt(x)", 2, 1 / 3, 1e-6),
        (2, "0.4 < x < 0.405 and 0.43 < y < 0.435", 25e-6, 0.4025, 1e-11),
        (2, "max(abs(x - 0.33), abs(y - 0.71)) < 1e-4", 4e-8, 0.33, 1e-9),
        (2, "x + 2*y < 0.9", 0.2025, 0.3, 1e-12),
        (2, "floor(3*x)", 1, 13 / 18, 1e-12),
        (2, "(x - 0.5)**2 + (y - 0.45)**2 < 0.09", 0.09 * PI, 0.5, 1e-7),
        (2, "hypot(x - 0.403, y - 0.401) < 1e-4", 1e-8 * PI, 0.403, 1e-7),
        (2, "exp(-((x - 0.33)**2 + (y - 0.47)**2) / 1e-7)", 1e-7 * PI, 0.33, 1e-8),
        (2, "1 + tanh(1e5 * (x - 0.5))", 1, 0.75, 1e-8),
        (3, "0.41 < x < 0.43 and 0.1 < y < 0.7 and 0.5 < z < 0.501", 12e-6, 0.42, 1e-11),
        (3, "hypot(x - 0.5, y - 0.45, z - 0.52) < 0.1", 4e-3 * PI / 3, 0.5, 1e-5),
    ],
)
def test_a_weight_is_integrated_wherever_it_breaks(dimension, text, total, centre, tolerance):
    found, moment, error = integrals(unit_box(dimension), text)
    assert found == pytest.approx(total, rel=tolerance, abs=0)
    assert moment == pytest.approx(total * centre, rel=tolerance, abs=0)
    assert abs(found - total) < 3 * error + 1e-9 * total
    assert error < 100 * tolerance * total


@pytest.mark.parametrize("cells", ["simplex", "tensor"])
def test_random_plots_on_bent_cells_in_map_coordinates(cells):
    mesh, rng = box_mesh([5, 5], None, cells, MPI.COMM_WORLD), np.random.default_rng(0)
    x = mesh.geometry.x
    x[:, 0] += 0.05 * np.sin(PI * x[:, 0]) * np.cos(5 * x[:, 1])
    x[:, :2] = 5e6 + 1000 * x[:, :2]
    space = bf.Space(mesh, 2)
    field = space.interpolate(lambda x: (x[0] - 5e6) ** 2)
    for _ in range(2):
        (a, b), r = 5e6 + rng.uniform(300, 700, 2), 10 ** rng.uniform(0, 2.4)
        weight = Expression(f"hypot(x - {a}, y - {b}) < {r} and y > {b}")
        found = IntegratedWeight(space.V, weight, space.coefficients.cells(None), breaks_of(weight))
        exact = PI * r**2 / 2 * ((a - 5e6) ** 2 + r**2 / 4)
        assert space.functional_of(found.form(), field) == pytest.approx(exact, rel=1e-7)


def test_a_weight_without_an_integral_is_refused():
    with pytest.raises(bf.ConvergenceError, match="cannot be integrated"):
        integrals(unit_box(1), "1 / x**2")


def test_a_plot_inside_a_cell_has_the_value_at_its_centre(folder):
    weight = "(0.51 < x < 0.512 and 0.53 < y < 0.532) / 4e-6"
    output = f'points = [[0.511, 0.531]]\nplots = false\nfunctionals.plot.weight = "{weight}"'
    summary = solved(folder, output=output)
    for key in ("mean", "std"):
        assert summary["functionals"]["plot"][key] == pytest.approx(summary["points"][key][0])


def test_an_error_that_remains_is_carried_into_the_sd(folder):
    write_csv(folder / "wells.csv", x=[0, 0.5, 1], value=[123456] * 3)
    summary = solved(
        folder,
        mesh="cells = [20]",
        forward=None,
        prior='range = 1\nsd = 1\ntrend = ["1"]',
        noise="sd = 0.1",
        data=WELLS,
        output='plots = false\nfunctionals.pole.weight = "x**-0.7"',
    )
    found = summary["functionals"]["pole"]
    assert found["lower"] < 123456 / 0.3 < found["upper"] < 1.001 * 123456 / 0.3
    assert summary["accuracy"]["functionals"] == "estimated"
