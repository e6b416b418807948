"""Points in a mesh, and what sensors add to the posterior."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dense import CELLS, Dense, box, covariance_form_mean, relative_error
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh

pytestmark = pytest.mark.parallel


@pytest.mark.parametrize("cell", CELLS)
def test_values_at_points_are_exact_for_polynomials(cell):
    domain = box(cell, 3, warp=lambda x: x)
    # Bend the inside, so that tensor cells are not parallelograms.
    x = domain.geometry.x[:, : domain.topology.dim]
    x += 0.05 * np.sin(np.pi * x).prod(axis=1, keepdims=True)
    function = bf.Space(domain, 2).interpolate(lambda x: x[0] ** 2 - x[0] * x[1] + x[2])
    points = np.random.default_rng(0).uniform(size=(50, domain.topology.dim))
    points[:10] = points[:10].round()
    x = np.pad(points, [(0, 0), (0, 3 - domain.topology.dim)]).T
    assert bf.evaluate(function, points) == pytest.approx(x[0] ** 2 - x[0] * x[1] + x[2], abs=1e-11)


def test_sensors_on_vertices_and_facets_count_once_with_their_own_sd():
    dense = Dense("triangle", 6, warp=lambda x: x)
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, 13)] * 2), -1).reshape(-1, 2)
    points = np.vstack([points, points[80:85]])
    rng = np.random.default_rng(0)
    values, sd = rng.normal(size=len(points)), rng.uniform(1e-4, 1e-2, len(points))
    A0 = dense.space.laplacian()
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    posterior = problem.condition(bf.Sensors(dense.space, points, values, sd), tau=3.0)
    forward = dense.readings(points) @ dense.operator(-1)
    mean = covariance_form_mean(forward, dense.operator(-2), np.diag(sd**2), 1 / 9, values)
    assert relative_error(dense.of(posterior.mean), mean) < 1e-9


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 0), (1e6, 0), (100, 1e6)])
def test_a_sensor_just_outside_a_slanted_edge_is_refused(scale, offset):
    domain = box("triangle", 4, warp=lambda x: x + np.outer(x[:, 1], [1, 0, 0]))
    domain.geometry.x[:, :2] = scale * domain.geometry.x[:, :2] + offset
    space = bf.Space(domain)
    on_edge = np.array([[1.0, 0.5], [0.3, 0.3], [1.7, 0.7]])
    assert len(bf.Sensors(space, scale * on_edge + offset)) == 3
    with pytest.raises(bf.InputError, match=r"sensor 3: .* lies outside the mesh"):
        bf.Sensors(space, scale * (on_edge + np.array([1e-6, 0])) + offset)


@pytest.mark.parametrize(
    "cells", [[4], [4, 4], pytest.param([3, 3, 3], marks=pytest.mark.parallel)]
)
def test_a_sensor_outside_is_told_how_far_and_what_to_do(cells):
    space, inside = bf.Space(box_mesh(cells)), [0.4, 0.45][: len(cells) - 1]
    with pytest.raises(bf.InputError, match=r"outside the mesh by about 0\.002\. .* inward"):
        bf.Sensors(space, [[1.002, *inside]])
    with pytest.raises(bf.InputError, match=r"by about 3, and so do 1 more\. Check the coord"):
        bf.Sensors(space, [[-3, *inside], [9, *inside]])


def test_a_point_in_a_long_cell_far_from_its_centre_is_found():
    left = np.linspace(0, 1, 200)
    x = np.vstack(
        [np.column_stack([0 * left, left]), np.column_stack([0 * left - 0.01, left]), [[100, 0.5]]]
    )
    i = np.arange(199)
    cells = np.vstack(
        [
            np.column_stack(c)
            for c in ([i, i + 1, i + 200], [i + 1, i + 201, i + 200], [i, i + 1, 0 * i + 400])
        ]
    )
    mine = slice(None if MPI.COMM_WORLD.rank == 0 else 0)
    element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
    domain = mesh.create_mesh(MPI.COMM_WORLD, cells[mine], element, x[mine])
    function = fem.Function(fem.functionspace(domain, ("Lagrange", 1)))
    function.interpolate(lambda x: x[0] + x[1])
    assert bf.evaluate(function, [[0.1, 0.3], [99, 0.5]]) == pytest.approx([0.4, 99.5])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([0.5, 0.5],), "shape"),
        (([[0.5, np.nan]],), "finite"),
        (([],), "no sensors"),
        (([[0.5, 0.5]], [1, 2]), "one value for each"),
        (([[0.5, 0.5]], [np.inf]), "sensor 1: the value is inf"),
        (([[0.5, 0.5]], [1], 0), "sd must be positive"),
    ],
)
def test_bad_sensors_are_refused(arguments, cause):
    with pytest.raises(bf.InputError, match=cause):
        bf.Sensors(bf.Space(box("triangle", 3)), *arguments)
