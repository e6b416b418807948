"""Complex numbers, vectors and unusual spaces work, or are refused with the cause."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dense import box
from dolfinx import fem, mesh
from mapped_meshes import box_arrays, mesh_of
from mpi4py import MPI
from petsc4py import PETSc

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh

pytestmark = pytest.mark.filterwarnings("ignore:the mesh is too coarse")
POINTS = np.array([[0.3, 0.4], [0.7, 0.1]])


@pytest.fixture(scope="module")
def space():
    return bf.Space(box("triangle", 8))


def kriging(space, **more):
    return bf.InverseProblem(prior=bf.matern(space, range=0.5), **more)


@pytest.mark.parallel
def test_vectors_their_parts_and_complex_functions_are_evaluated(space):
    vector = fem.Function(fem.functionspace(space.mesh, ("P", 2, (2,))))
    vector.interpolate(lambda x: [x[0], 10 + x[1]])
    assert bf.evaluate(vector, POINTS) == pytest.approx(POINTS + np.array([0, 10]))
    assert bf.evaluate(vector.sub(1), POINTS) == pytest.approx(10 + POINTS[:, 1])
    wave = fem.Function(space.V, dtype=complex)
    wave.interpolate(lambda x: x[0] + 1j * x[1])
    assert bf.evaluate(wave, POINTS) == pytest.approx(POINTS @ [1, 1j])


def function(space, element):
    return fem.Function(fem.functionspace(space.mesh, element))


def element(degree=1, **more):
    return basix.ufl.element("P", "triangle", degree, **more)


REFUSED = {
    "value must be a real": lambda s: bf.Sensors(s, POINTS, np.array([1 + 2j, 0])),
    "sd must be a real": lambda s: bf.Sensors(s, POINTS, sd=1j),
    "points must be real": lambda s: bf.Sensors(s, POINTS + 0j),
    "covariates must be real": lambda s: bf.Sensors(s, POINTS, covariates=np.array([1j, 1])),
    "the correlation must": lambda s: bf.Sensors(s, POINTS, correlation=np.eye(2) + 0j),
    "sensor 2: the value is nan": lambda s: bf.Sensors(s, POINTS, np.ma.masked_less([1, -999], 0)),
    "not complex128": lambda s: kriging(s).condition(fem.Function(s.V, dtype=complex), n=1),
    "not complex ones": lambda s: s.laplacian() + 1j * ufl.SpatialCoordinate(s.mesh)[0],
    "not float32": lambda s: s.laplacian(diffusivity=fem.Constant(s.mesh, np.float32(1))),
    "stay positive": lambda s: s.laplacian() - 100,
    "Lagrange elements": lambda s: bf.evaluate(function(s, ("RT", 1)), POINTS),
    r"\.sub\(i\)": lambda s: bf.evaluate(
        function(s, basix.ufl.mixed_element([element(), element(2)])), POINTS
    ),
    "needs a DOLFINx Function": lambda s: bf.evaluate(1.0, POINTS),
    "collapse": lambda s: bf.Space(fem.functionspace(s.mesh, ("P", 1, (2,))).sub(0)),
    "bernstein": lambda s: bf.Space(
        fem.functionspace(s.mesh, element(2, lagrange_variant=basix.LagrangeVariant.bernstein))
    ),
    "double-precision": lambda _: bf.Space(
        fem.functionspace(mesh.create_unit_square(MPI.COMM_WORLD, 2, 2, dtype="f4"), ("P", 1))
    ),
}


@pytest.mark.parallel
@pytest.mark.parametrize("cause", REFUSED)
def test_the_cause_is_named(space, cause):
    with pytest.raises(bf.InputError, match=cause):
        REFUSED[cause](space)


@pytest.mark.parametrize("scalar", [np.complex128, np.float32])
def test_another_build_of_petsc_is_refused(space, scalar, monkeypatch):
    monkeypatch.setattr(PETSc, "ScalarType", scalar)
    with pytest.raises(bf.InputError, match="real numbers in double precision"):
        bf.Space(space.mesh)


def test_a_flat_mesh_with_three_coordinates_is_a_plane_one():
    nodes, cells = box_arrays("triangle", 8)
    found = []
    for x in (nodes, np.pad(nodes, [(0, 0), (0, 1)])):
        space = bf.Space(mesh_of("triangle", x, cells))
        A = space.advection_diffusion(diffusivity=[[2, 1], [1, 3]], velocity=[1, 2])
        at = kriging(space, A=A).condition(bf.Sensors(space, POINTS, [1, 2], 0.01)).at(POINTS)
        found.append([*at.mean, *at.sd])
    assert found[1] == pytest.approx(found[0])


@pytest.mark.parallel
def test_a_reading_on_a_dirichlet_wall_is_named(space):
    sensors = bf.Sensors(space, [[0.5, 0.5], [0, 0.5]], [0.01, 5], sd=0.01)
    with pytest.warns(bf.ModelWarning, match="^sensor 2: on a Dirichlet wall"):
        kriging(space, A=space.laplacian()).condition(sensors)


@pytest.mark.parallel
@pytest.mark.parametrize("dim", [2, 3])
def test_a_reading_in_a_cell_without_a_free_node_is_not_said_to_be_on_a_wall(dim):
    space = bf.Space(box_mesh([4] * dim))
    points = np.array([[0.5, 0.5, 0.5], [0.95, 0.05, 0.4], [0, 0.3, 0.3]])[:, :dim]
    with pytest.warns(bf.ModelWarning) as caught:
        kriging(space, A=space.laplacian()).condition(bf.Sensors(space, points, [0, 0, 0], sd=1))
    said = [str(each.message) for each in caught]
    assert any(each.startswith("sensor 2: the nodes around this place inside") for each in said)
    assert any(each.startswith("sensor 3: on a Dirichlet wall") for each in said)


@pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
@pytest.mark.parametrize("tie", ["copy", "wall"])
def test_readings_that_agree_exactly_do_not_drive_a_fitted_noise_to_zero(space, tie):
    rng = np.random.default_rng(0)
    points = rng.uniform(0.1, 0.9, (30, 2))
    values = np.sin(np.pi * points).prod(axis=1) + rng.normal(0, 0.1, 30)
    more = (points[:6], values[:6]) if tie == "copy" else (points[:6] * [0, 1], np.zeros(6))
    tied = bf.Sensors(space, np.vstack([points, more[0]]), np.append(values, more[1]))
    problem = bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2))
    expected = bf.fit(problem, bf.Sensors(space, points, values)).values
    with pytest.warns(bf.ModelWarning, match="^sensor 31; .* left out"):
        assert bf.fit(problem, tied).values == pytest.approx(expected)
    noise = bf.hierarchical(problem, tied).marginals["noise_sd"].median
    assert noise == pytest.approx(expected["noise_sd"], rel=0.1)


@pytest.mark.parallel
@pytest.mark.parametrize("sd", [0.1, 1e-3, 1e-5])
@pytest.mark.parametrize("smoothness", [1, 0.5])
def test_the_sd_at_a_point_does_not_depend_on_the_other_points(space, smoothness, sd):
    points = np.random.default_rng(0).uniform(size=(130, 2))
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.5, smoothness=smoothness))
    sensors = bf.Sensors(space, points[:10], np.zeros(10), np.where(np.arange(10) < 5, sd, 0.1))
    alone = problem.condition(sensors).at(points[:20]).sd
    posterior = problem.condition(sensors)
    assert posterior.at(points).sd[:20] == pytest.approx(alone, 3e-6, 0)
    posterior.std()
    assert posterior.at(points[:20]).sd == pytest.approx(alone, 3e-6, 0)
