"""Refining meshes with all that lives on them, and refining to a tolerance."""

import basix.ufl
import dolfinx
import numpy as np
import pytest
import ufl
from conftest import CHECKOUT
from continuum_cases import graded_l_shape, l_shape, spread
from dolfinx import fem
from mpi4py import MPI
from problem_files import solved, write_csv

import bayes_fem as bf
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.forms import compiled
from bayes_fem.fem.refinement import bisected, can_bisect, cell_count, subdivided
from bayes_fem.fem.tags import GroupTags
from bayes_fem.io.mesh_files.mesh_arrays import MeshArrays
from bayes_fem.io.meshes import box_mesh, distribute
from bayes_fem.io.results import load_results

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
WORLD = MPI.COMM_WORLD


def integral(form):
    return WORLD.allreduce(fem.assemble_scalar(compiled(form, WORLD)))


def where(mesh, dim, entities, condition):
    mesh.topology.create_connectivity(dim, mesh.topology.dim)
    return entities[condition(dolfinx.mesh.compute_midpoints(mesh, dim, entities).T)]


def refinements(mesh):
    cells = np.arange(cell_count(mesh), dtype=np.int32)
    yield subdivided(mesh, 3)
    if can_bisect(mesh):
        yield bisected(mesh, where(mesh, mesh.topology.dim, cells, lambda x: x[0] < 0.3))


def overlapping(mesh, dim, entities, *conditions):
    groups = [where(mesh, dim, entities, each) for each in conditions]
    values = np.repeat(np.arange(len(groups), dtype=np.int32), list(map(len, groups)))
    return GroupTags(mesh, dim, np.concatenate(groups), values, {0: "first"})


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([4], "simplex"),
        ([4, 2], "simplex"),
        ([4, 2], "tensor"),
        ([4, 2, 1], "simplex"),
        ([4, 1, 2], "tensor"),
    ],
)
def test_functions_and_overlapping_groups_stay_the_same(cells, kind):
    mesh, d = box_mesh(cells, cell_type=kind), len(cells)
    owned = np.arange(cell_count(mesh), dtype=np.int32)
    inside = overlapping(mesh, d, owned, lambda x: x[0] < 0.5, lambda x: x[0] > 0.25)
    walls = overlapping(
        mesh, d - 1, boundary_facets(mesh), lambda x: x[0] < 0.5, lambda x: x[0] < 1e-9
    )
    function = fem.Function(fem.functionspace(mesh, ("Lagrange", 3)))
    function.interpolate(lambda x: np.cos(9 * x[0] + 5 * x[1] - 7 * x[2]))
    points = spread(np.random.default_rng(0), d, 50)
    for refinement in refinements(mesh):
        carry, fine = Carrier(refinement, bf.Space), refinement.fine
        assert bf.evaluate(carry(function), points) == pytest.approx(bf.evaluate(function, points))
        assert carry(inside).names == {0: "first"}
        owned = np.arange(cell_count(fine), dtype=np.int32)
        assert np.array_equal(carry(inside).find(0), where(fine, d, owned, lambda x: x[0] < 0.5))
        assert np.array_equal(carry(inside).find(1), where(fine, d, owned, lambda x: x[0] > 0.25))
        # The mesh conforms, or facets inside it would count as boundary.
        outer = boundary_facets(fine)
        centres = dolfinx.mesh.compute_midpoints(fine, d - 1, outer)[:, :d]
        assert (np.abs(centres - 0.5).max(axis=1, initial=0) > 0.5 - 1e-9).all()
        for tag, limit in enumerate([0.5, 1e-9]):
            assert np.array_equal(carry(walls).find(tag), outer[centres[:, 0] < limit])
        assert WORLD.allreduce(refinement.to_parents(np.ones(len(owned))).sum()) == WORLD.allreduce(
            len(owned)
        )


@pytest.mark.parallel
def test_curved_cells_keep_their_shape_and_cracks_stay_open():
    element = basix.ufl.element("Lagrange", "triangle", 2).basix_element
    curved = element.points + 0.2 * element.points.prod(axis=1, keepdims=True)
    cracked = np.array([[0, 0], [1, 0], [0, 1], [1, 0], [0, 1], [1, 1.0]])
    for degree, points in (2, curved), (1, cracked):
        cells = np.arange(6).reshape(-1, 3 * degree)
        arrays = MeshArrays("triangle", degree, points, cells, cells.ravel(), None, None)
        mesh = distribute(arrays if WORLD.rank == 0 else None, WORLD)
        for refinement in refinements(mesh):
            for measure in ufl.dx, ufl.ds:
                before, after = (
                    integral(1 * measure(each, degree=10)) for each in (mesh, refinement.fine)
                )
                assert after == pytest.approx(before)


def own_problem(mesh):
    """A form with tags, a flux, a Function, geometry, a wall with values, and a fixed point."""
    space = bf.Space(mesh, 2)
    u, v, x = ufl.TrialFunction(space.V), ufl.TestFunction(space.V), ufl.SpatialCoordinate(mesh)
    top = overlapping(mesh, 1, boundary_facets(mesh), lambda x: x[1] > 0.999)
    ds, speed = ufl.ds(subdomain_data=top), fem.Function(fem.functionspace(mesh, ("RT", 1)))
    speed.interpolate(lambda x: np.vstack([1 + x[0], x[1]]))
    a = (ufl.inner(ufl.grad(u), ufl.grad(v)) + ufl.dot(speed, ufl.grad(u)) * v) * ufl.dx
    wall = fem.Function(space.V)
    wall.interpolate(lambda x: x[1] ** 2)
    left = fem.locate_dofs_geometrical(space.V, lambda x: x[0] < 1e-9)
    point = fem.locate_dofs_geometrical(space.V, lambda x: np.hypot(x[0] - 0.5, x[1] - 0.5) < 1e-9)
    conditions = [fem.dirichletbc(wall, left), fem.dirichletbc(0.3, point, space.V)]
    A = space.operator(a + u * v * ds(0), conditions, x[0] * v * ds(0))
    prior = bf.Gaussian((space.laplacian() + (lambda x: 9 * x[0])) ** -2, mean=lambda x: x[0] ** 3)
    region = space.region(lambda x: x[1] < 0.5).observing(lambda x: np.sin(3 * x[0]))
    sensors = bf.Sensors(space, [[0.3, 0.8]], [1.0], sd=0.1)
    return bf.InverseProblem(A=A, prior=prior).condition([region, sensors], n=1e3, tau=3.0)


@pytest.mark.parallel
def test_a_carried_posterior_is_that_built_on_the_fine_mesh():
    mesh, points = box_mesh([4, 4]), spread(np.random.default_rng(0), 2, 20)
    refinement = list(refinements(mesh))[1]
    carried, built = Carrier(refinement, bf.Space)(own_problem(mesh)), own_problem(refinement.fine)
    assert carried.at(points).mean == pytest.approx(built.at(points).mean, rel=1e-5)
    assert carried.at(points).sd == pytest.approx(built.at(points).sd, rel=1e-5)


def on_l_shape(mesh, degree):
    space = bf.Space(mesh, degree)
    problem = bf.InverseProblem(
        A=space.laplacian() + 10, prior=bf.Gaussian(space.laplacian() ** -2)
    )
    return problem.condition(lambda x: x[0] * x[1], n=1e6)


def among_precise_sensors(mesh, degree):
    space, places = bf.Space(mesh, degree), [[0.31, 0.27], [0.36, 0.29], [0.72, 0.55], [0.43, 0.81]]
    problem = bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2))
    return problem.condition(bf.Sensors(space, places, [0.1, -0.1, 0.05, 0.2], sd=1e-4))


@pytest.mark.parametrize("case", ["corner", "sensors"])
def test_adapting_meets_the_tolerance_with_a_fifth_of_the_unknowns(case):
    points, tolerance = spread(np.random.default_rng(1), 2, 400), 0.01 if case == "corner" else 0.05
    if case == "corner":
        posterior_on, uniform = on_l_shape, l_shape
        degree = 2
        points, reference = points[points.min(axis=1) < 0.5], on_l_shape(graded_l_shape(), 3)
    else:
        posterior_on, uniform = among_precise_sensors, lambda count: box_mesh([count] * 2)
        reference = bf.adapt(posterior_on(uniform(8), 3), tolerance / 5).posterior
        degree = 1
    true = reference.at(points)

    def errors(posterior):
        found = (bf.evaluate(each, points) for each in (posterior.mean, posterior.std().value))
        gaps = np.array(list(found)) - [true.mean, true.sd]
        return np.linalg.norm(gaps, axis=1) / np.linalg.norm(true.sd)

    adapted = bf.adapt(posterior_on(uniform(8), degree), tolerance)
    assert adapted.is_within_tolerance and (errors(adapted.posterior) < 1.5 * tolerance).all()
    count = int((5 * adapted.space.dofs / adapted.space.volume) ** 0.5 / degree / 2 + 1) * 2
    even = posterior_on(uniform(count), degree)
    assert even.space.dofs > 5 * adapted.space.dofs
    assert errors(even).max() > max(tolerance, errors(adapted.posterior).max())


@pytest.mark.parallel
def test_a_limit_stops_the_refinement_and_says_how_far_it_got():
    for kind, count in ("simplex", 15), ("tensor", 6):
        space = bf.Space(box_mesh([count] * 2, cell_type=kind))
        problem = bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2))
        posterior = problem.condition(lambda x: x[0] * x[1], n=1e4)
        with pytest.warns(bf.ModelWarning, match="its limit is 300 unknowns.*still about"):
            adapted = bf.adapt(posterior, 1e-3, max_unknowns=300)
        assert not adapted.is_within_tolerance and space.dofs < adapted.unknowns[-1] <= 300
        cells = WORLD.allgather(cell_count(adapted.space.mesh))
        assert max(cells) < 1.3 * min(cells)


@pytest.mark.parametrize("region", ["", 'region = "x < 0.5"'])
def test_simulated_data_stay_the_same_on_finer_meshes(folder, region):
    tables = {"forward": 'walls = {left = "neumann", others = "dirichlet"}', "noise": "n = 1e6"}
    tables |= {
        "data": f'truth = "0.2*sin(pi*x)"\n{region}',
        "output": "points = [0.3]\nplots = false",
    }
    solved(folder, mesh="cells = 8", **tables)
    before, points = load_results(folder / "out").fields.get("data"), np.linspace(0, 1, 30)
    loose, tight = (
        solved(folder, mesh=f"cells = 8\ntolerance = {each}", **tables) for each in (0.03, 0.003)
    )
    assert tight["mesh_error"]["within_tolerance"] and tight["mesh_error"]["std"] <= 0.003
    assert 9 < loose["mesh_error"]["unknowns"][-1] < tight["mesh_error"]["unknowns"][-1]
    change = np.subtract(loose["points"]["mean"], tight["points"]["mean"])
    assert abs(change) < 0.1 * tight["points"]["std"][0]
    assert not tight["warnings"]
    if before is not None:
        after = load_results(folder / "out").fields["data"]
        assert bf.evaluate(after, points) == pytest.approx(bf.evaluate(before, points))


def test_fits_are_made_again_on_the_last_mesh(folder):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.02, 0.98, 60)
    write_csv(folder / "wells.csv", x=x, value=np.sin(25 * x) + 0.05 * rng.standard_normal(60))
    tables = {"forward": None, "prior": 'tau = "fit"\ntrend = ["1"]', "noise": 'sd = "fit"'}
    tables |= {"data": 'sensors = "wells.csv"', "output": "plots = false"}
    coarse, adapted, fine = (
        solved(folder, mesh=mesh, **tables)
        for mesh in ("cells = 6", "cells = 6\ntolerance = 0.03", "cells = 600")
    )
    assert adapted["mesh_error"]["within_tolerance"]
    assert any("the mesh may be the cause" in each for each in coarse["warnings"])
    for name in "tau", "noise_sd":
        assert adapted["fitted"][name] == pytest.approx(fine["fitted"][name], rel=0.03)
        assert coarse["fitted"][name] != pytest.approx(fine["fitted"][name], rel=0.3)


def test_the_program_answers_for_a_mesh_of_its_own(folder):
    rng = np.random.default_rng(0)
    write_csv(folder / "wells.csv", x=rng.uniform(size=8), value=rng.standard_normal(8))
    prior = 'range = 0.3\nsd = 1\nsmoothness = 0.5\nboundary = "neumann"'
    tables = {
        "forward": None,
        "prior": prior,
        "noise": "sd = 1e-3",
        "data": 'sensors = "wells.csv"',
    }
    error = solved(folder, mesh=None, output="plots = false", **tables)["mesh_error"]
    assert error["tolerance"] == {"mean": 0.1, "std": 0.05} and error["within_tolerance"]


@pytest.mark.parallel
def test_solve_keeps_the_named_groups_of_a_mesh_file(folder):
    tables = {
        "forward": "q = {domain = 10}",
        "data": 'expression = "x*y"',
        "output": 'compute = []\nplots = false\nfunctionals = {all = {tag = "domain"}}',
    }
    mesh = f'file = "{CHECKOUT}/meshes/l_shape.msh"'
    before, after = (
        solved(folder, mesh=mesh + more, **tables) for more in ("", "\ntolerance = 0.1")
    )
    assert before["mesh_error"]["mean"] > 0.1 >= after["mesh_error"]["mean"]
    assert before["dofs"] < after["dofs"] == after["mesh_error"]["unknowns"][-1]
    integrals = [each["functionals"]["all"]["mean"] for each in (before, after)]
    assert integrals[1] == pytest.approx(integrals[0], rel=0.01)


def test_a_flux_into_a_transient_model_refines_the_mesh_of_the_state():
    space = bf.Space(box_mesh([4, 4]))
    wall = bf.facet_space(space, lambda x: np.isclose(x[0], 1))
    flux = fem.Function(wall.V)
    model = bf.Transient(space, unknown=flux, walls=bf.Neumann(flux))
    problem = bf.InverseProblem(forward=model, prior=bf.matern(wall, range=2.0))
    posterior = problem.condition(bf.TimeSensors(space, [[0.7, 0.3]], [0.1], [1.0], sd=0.01))
    adapted = bf.adapt(posterior, tolerance=0.01, max_unknowns=70)
    assert adapted.unknowns[0] == 25 < adapted.space.dofs
