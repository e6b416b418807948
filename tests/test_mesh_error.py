"""The estimate of the mesh's error, against continuum answers.

`BAYES_FEM_SWEEP=200 ./run test tests/test_mesh_error.py` tries that many random problems.
"""

import os

import numpy as np
import pytest
import ufl
from continuum_cases import random_case, spread
from dolfinx import fem
from mpi4py import MPI
from problem_files import SOLVE, solved, write_csv, write_problem
from scipy import sparse

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.fem.mesh_error import correction, estimate, second_solve
from bayes_fem.fem.mesh_error.cells import Cells
from bayes_fem.io.meshes import box_mesh

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
SWEEP = int(os.environ.get("BAYES_FEM_SWEEP", 0))
# These are quick, and cover each dimension, kind of cell, kind of data and family of answers.
SEEDS = range(SWEEP) or [2, 5, 11, 17, 20, 21, 24, 25, 33, 35, 57, 63]


@pytest.fixture(params=["with a finer mesh", "by residuals alone"])
def either_route(request, monkeypatch):
    if request.param == "by residuals alone":
        monkeypatch.setattr(estimate, "_affordable_parts", lambda scene: 1)


def distances(posterior, reference, points, **options):
    """Of the mean, of the sd field and of the sd at points, from those of a far finer mesh."""
    true, own = (each.at(points, **options) for each in (reference, posterior))
    return [
        np.linalg.norm(each) / np.linalg.norm(true.sd)
        for each in (own.mean - true.mean, own.sd - true.sd)
    ]


def assert_within_two(estimates, truths):
    ratios = np.divide(estimates, truths)
    assert ((ratios > 0.5) & (ratios < 2) | np.isnan(truths)).all(), (estimates, truths)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_estimate_is_within_a_factor_of_two(seed):
    case = random_case(seed)
    error = case.posterior.mesh_error(cells=case.cells, rtol=0.1)
    assert_within_two([error.mean, error.std], case.true_errors())


@pytest.mark.parallel
@pytest.mark.parametrize("seed", [8])
def test_both_routes_hold_on_any_ranks(seed, either_route):
    case = random_case(seed)
    error = case.posterior.mesh_error(cells=case.cells)
    assert_within_two([error.mean, error.std], case.true_errors())
    comm = case.posterior.space.comm
    assert comm.allreduce(error.causes.sum(axis=1)) == pytest.approx([error.mean, error.std])


@pytest.mark.parametrize("seed", [5, 20])
def test_at_points_the_sd_between_the_nodes_counts(seed):
    case = random_case(seed)
    error = case.posterior.mesh_error(cells=case.cells, at_points=True)
    assert error.std == error.point_std > case.posterior.mesh_error(cells=case.cells).std
    assert_within_two(error.std, case.true_point_error())


def kriged_in_box(cells, corner):
    """A Matérn field with a range of 1, and 25 readings that vary along the long sides only."""
    space = bf.Space(box_mesh(cells, [[0] * len(corner), corner]))
    places = spread(np.random.default_rng(0), len(corner), 25) * corner
    sensors = bf.Sensors(space, places, np.sin(7 * places[:, :-1]).sum(axis=1), sd=0.05)
    return bf.InverseProblem(prior=bf.matern(space, range=1.0)).condition(sensors)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("cells", "finer", "corner"),
    [([34, 34], [2000, 2], [4, 0.02]), ([8, 8, 3], [40, 40, 2], [2, 2, 0.02])],
)
def test_many_cells_across_a_thin_domain_do_not_hide_the_error(cells, finer, corner):
    posterior, points = kriged_in_box(cells, corner), spread(np.random.default_rng(1), len(corner))
    error = posterior.mesh_error()
    true = distances(posterior, kriged_in_box(finer, corner), points[:40] * corner)
    assert error.is_stretched
    assert_within_two([error.mean, error.point_std], true)


def test_stretched_cells_are_refined_everywhere_and_only_while_they_can_be_checked(monkeypatch):
    posterior = kriged_in_box([16, 4], [4, 0.02])
    assert bf.adapt(posterior, 0.1).unknowns[:2] == [17 * 5, 33 * 9]
    monkeypatch.setitem(estimate.MAX_UNKNOWNS, 2, 4 * 300)
    with pytest.warns(bf.ModelWarning, match="stopped at 297 unknowns, for its limit is 300"):
        bf.adapt(posterior, 0.01, max_unknowns=10_000)
    with pytest.raises(bf.ConvergenceError, match="long and thin"):
        kriged_in_box([34, 34], [4, 0.02]).mesh_error()


def flow(cells, peclet, own_form):
    """−k z″ + z′ = u, where 40 cells have this Péclet number, and the readings of u = 1."""
    space, k = bf.Space(box_mesh(cells)), 1 / 80 / peclet
    u, v = ufl.TrialFunction(space.V), ufl.TestFunction(space.V)
    ends = fem.locate_dofs_geometrical(space.V, lambda x: abs(x[0] - 0.5) > 0.49999)
    form = (fem.Constant(space.mesh, k) * u.dx(0) * v.dx(0) + u.dx(0) * v) * ufl.dx
    if own_form:
        A = space.operator(form, [fem.dirichletbc(0.0, ends, space.V)])
    else:
        A = space.advection_diffusion(diffusivity=k, velocity=[1.0])
    places = np.linspace(0.05, 0.94, 20)
    sensors = bf.Sensors(space, places, places - np.exp((places - 1) / k), sd=0.01)
    prior = bf.matern(space, range=0.5, smoothness=1.5)
    return bf.InverseProblem(A=A, prior=prior).condition(sensors)


@pytest.mark.parametrize(("peclet", "own_form"), [(1.9, True), (10, True), (10, False)])
def test_a_flow_that_the_mesh_cannot_follow_is_noticed(peclet, own_form):
    posterior, points = flow(40, peclet, own_form), np.linspace(0.002, 0.998, 300)
    error = posterior.mesh_error()
    true = distances(posterior, flow(4000, peclet, True), points)
    assert_within_two([error.mean, error.point_std], true)
    assert error.is_fine_enough != own_form


@pytest.mark.parallel
def test_a_prediction_with_a_trend_and_correlated_errors(either_route):
    rng = np.random.default_rng(0)
    places, points = rng.uniform(size=(25, 1)), spread(rng, 1, 400)
    values = 50 * places[:, 0] + rng.standard_normal(25)
    correlation = np.exp(-np.abs(places - places.T) / 0.02)

    def trend(x):
        return np.column_stack([np.ones(len(x)), x[:, 0]])

    def posterior_on(cells):
        space = bf.Space(box_mesh(cells))
        sensors = bf.Sensors(
            space, places, values, 0.3, correlation=correlation, covariates=trend(places)
        )
        return bf.InverseProblem(prior=bf.matern(space, range=0.2, smoothness=1.5)).condition(
            sensors
        )

    posterior = posterior_on(30)
    error = posterior.mesh_error(covariates=[1.0, lambda x: x[0]])
    true = distances(posterior, posterior_on(3000), points, of="state", covariates=trend(points))
    assert_within_two([error.mean, error.point_std], true)


def test_a_formula_has_values_between_the_nodes_and_a_function_has_not(either_route):
    def data(x):
        return np.sin(np.pi * x[0]) + 0.2 * np.sin(9 * np.pi * x[0])

    def posterior_on(cells, observed):
        space = bf.Space(box_mesh(cells))
        problem = bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2))
        return problem.condition(observed(space), n=1e7)

    def at_nodes(space):
        function = fem.Function(space.V)
        function.interpolate(data)
        return function

    nodes, points = np.linspace(0, 1, 61), np.linspace(0.001, 0.999, 700)
    pairs = (data, data), (at_nodes, lambda x: np.interp(x[0], nodes, data([nodes])))
    found = []
    for given, meant in pairs:
        posterior = posterior_on(60, given if given is at_nodes else lambda _: data)
        found.append(posterior.mesh_error().mean)
        true = distances(posterior, posterior_on(2400, lambda _, meant=meant: meant), points)[0]
        assert_within_two(found[-1], true)
    assert found[0] > 2 * found[1]


def test_the_estimate_does_not_depend_on_units():
    def error_in(metre, kelvin):
        space = bf.Space(box_mesh([40, 40], [[1e3 * metre] * 2, [1001 * metre] * 2]))
        places = (1e3 + np.random.default_rng(0).uniform(size=(20, 2))) * metre
        sensors = bf.Sensors(space, places, kelvin * np.sin(np.arange(20)), 0.05 * kelvin)
        prior = bf.matern(space, range=0.4 * metre, sd=kelvin)
        error = bf.InverseProblem(prior=prior).condition(sensors).mesh_error()
        return error.mean, error.std, error.cell_size / metre

    assert error_in(1e-5, 1e8) == pytest.approx(error_in(1, 1), rel=0.2)


def test_what_is_known_only_on_this_mesh_is_refused():
    space = bf.Space(box_mesh(8, comm=MPI.COMM_SELF))
    prior, identity = bf.matern(space, range=0.5), sparse.eye_array(space.dofs)
    with pytest.raises(bf.InputError, match="MatrixModel is known only on this mesh"):
        bf.InverseProblem(forward=identity, prior=prior).condition(1.0, n=10).mesh_error()
    readings = bf.Observations(space, identity, np.ones(space.dofs), sd=1)
    with pytest.raises(bf.InputError, match="MatrixObservation is known only on this mesh"):
        bf.InverseProblem(prior=prior).condition(readings).mesh_error()
    with pytest.raises(bf.InputError, match="one field for each"):
        bf.InverseProblem(prior=prior).condition(1.0, n=10).mesh_error(covariates=[1.0])


def test_a_coefficient_that_has_changed_is_refused():
    space = bf.Space(box_mesh(8))
    diffusivity = fem.Constant(space.mesh, 1.0)
    A, prior = space.advection_diffusion(diffusivity=diffusivity), bf.matern(space, range=0.5)
    posterior = bf.InverseProblem(A=A, prior=prior).condition(0.1, n=100)
    diffusivity.value = 5.0
    with pytest.raises(bf.InputError, match="has changed since"):
        posterior.mesh_error()


@pytest.mark.parallel
def test_solve_reports_the_error_and_its_advice_holds(folder, capsys):
    tables = {"noise": "n = 1e9", "data": 'expression = "sin(pi*x)*sin(2*pi*y)/50"'}
    summary = solved(folder, **tables)
    error = summary["mesh_error"]
    assert error["std"] > 0.05 and error["cell_size"] == pytest.approx(1 / 12)
    (warning,) = (each for each in summary["warnings"] if "too coarse:" in each)
    assert f"smaller, of size {error['cell_size_needed']:.2g}" in warning
    assert not any("noise level:" in each for each in summary["warnings"])
    assert "mesh_error" in summary["seconds"]["stages"]
    assert "on this mesh" in summary["accuracy_means"]

    cells = [int(1 / error["cell_size_needed"]) + 1] * 2
    summary = solved(folder, mesh=f"cells = {cells}", **tables)
    finer = summary["mesh_error"]
    assert 0.3 < max(finer["mean"] / 0.1, finer["std"] / 0.05) <= 1
    assert not any("too coarse:" in each for each in summary["warnings"])
    if MPI.COMM_WORLD.rank == 0:
        assert "the mesh is fine enough" in capsys.readouterr().out


def test_the_estimate_can_be_turned_off(folder, capsys):
    summary = solved(folder, mesh="cells = [4, 4]\nestimate_error = false", noise="n = 1e12")
    assert "mesh_error" not in summary
    assert any("too coarse for the noise level" in each for each in summary["warnings"])
    write_problem(folder, mesh="cells = [4, 4]\nestimate_error = false\ntolerance = 0.1")
    assert main(SOLVE) != 0
    assert "tolerance needs the estimate" in capsys.readouterr().err


def test_a_hierarchical_posterior_is_measured_at_its_medians(folder):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.05, 0.95, 40)
    write_csv(folder / "wells.csv", x=x, value=np.sin(6 * x) + 0.1 * rng.standard_normal(40))
    tables = {"mesh": "cells = 20", "forward": None, "data": 'sensors = "wells.csv"'}
    tables |= {"prior": 'tau = "fit"', "noise": 'sd = "fit"', "output": "plots = false"}
    fitted = solved(folder, **tables)["mesh_error"]
    mixed = solved(folder, **tables, hyperprior="draws = 4")["mesh_error"]
    assert (mixed["mean"], mixed["std"]) == pytest.approx((fitted["mean"], fitted["std"]), rel=0.3)


@pytest.mark.parallel
def test_one_step_and_a_few_nodes_give_the_error_of_a_nonlinear_problem(monkeypatch):
    points = np.random.default_rng(0).uniform(0.1, 0.9, (12, 2))
    heads = 1.3 * np.prod(points * (1 - points), axis=1) * (1 + points[:, 0]) ** -1

    def posterior_on(cells):
        space = bf.Space(box_mesh([cells, cells]))
        rain, v = bf.scalar_space(space), ufl.TestFunction(space.V)
        z, u, f = fem.Function(space.V), fem.Function(space.V), fem.Function(rain.V)
        F = (ufl.exp(u) * ufl.inner(ufl.grad(z), ufl.grad(v)) - (1 + 1e6 * f) * v) * ufl.dx
        walls = bf.Prescribed(0.0, lambda x: np.isclose(np.prod(x[:2] * (1 - x[:2]), axis=0), 0))
        problem = bf.InverseProblem(
            forward=bf.PDE(F, state=z, unknown={"u": u, "f": f}, bcs=[walls]),
            prior=bf.Joint({"u": bf.matern(space, range=0.7), "f": bf.independent(rain, 1e-7)}),
        )
        return problem.condition(bf.Sensors(space, points, heads, sd=2e-3), check=False)

    grid = np.stack(np.mgrid[0.5:9, 0.5:9], axis=-1).reshape(-1, 2) / 9
    coarse, fine = posterior_on(12), posterior_on(60)
    found, exact = (
        each.at(grid, of=each.conditioning.problem.prior.part("u")) for each in (coarse, fine)
    )
    of_mean, of_sd = (
        np.linalg.norm(x) / np.linalg.norm(exact.sd)
        for x in (found.mean - exact.mean, found.sd - exact.sd)
    )
    by_fields = coarse.mesh_error()
    monkeypatch.setattr(second_solve, "_MOST_FOR_FIELD", 0)
    by_probes = coarse.mesh_error()
    monkeypatch.setattr(correction, "_LEAST_READINGS", 0)
    monkeypatch.delattr(second_solve._Comparison, "by_solving")
    corrected = coarse.mesh_error()
    assert (corrected.mean, corrected.std) == pytest.approx((by_probes.mean, by_probes.std), 0.1)
    for error in (by_fields, by_probes, corrected, coarse.mesh_error(with_std=False)):
        assert 0.6 < error.mean / of_mean < 1.6 and 0.6 < error.point_std / of_sd < 1.6


@pytest.mark.parametrize("cells", [[3, 3], [2, 2, 2], [3, 3, 3], [6, 6, 6]])
def test_the_lattice_of_a_box_is_its_grid_whichever_cell_stands_for_all(cells):
    unit = np.eye(len(cells))
    assert Cells(bf.Space(box_mesh(cells))).typical_shape(unit) == pytest.approx(unit, abs=1e-12)
