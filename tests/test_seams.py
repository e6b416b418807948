"""Parts of a mesh that touch without sharing nodes, or overlap."""

import re
import warnings

import basix.ufl
import dolfinx
import numpy as np
import pytest
import ufl
from mesh_files import WORLD, block, fused, together, write_cells, write_with_gmsh
from mpi4py import MPI
from problem_files import SOLVE, solved, write_problem

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.refinement import subdivided
from bayes_fem.fem.seams import warn_of_seams
from bayes_fem.io.meshes import read_mesh
from bayes_fem.io.results import load_results

KINDS = [(1, "simplex"), (2, "simplex"), (2, "tensor"), (3, "simplex"), (3, "tensor")]


def box(kind, count, low, high):
    """`low` and `high` are given for three axes, of which the first few count."""
    dim, cell_type = kind
    return block([count] * dim, low[:dim], high[:dim], cell_type)


def side_by_side(kind, count=2, gap=0.0):
    left = box(kind, 2, [0, 0, 0], [1, 1, 1])
    return together(left, box(kind, count, [1 + gap, 0, 0], [2, 1, 1]))


def soup(kind):
    points, cells = box(kind, 2, [0, 0, 0], [1, 1, 1])
    return points[cells.ravel()], np.arange(cells.size).reshape(cells.shape)


def with_unit_box(kind, count, low, high):
    return together(box(kind, 2, [0, 0, 0], [1, 1, 1]), box(kind, count, low, high))


def hollow(kind):
    """A box with a cavity, and a separate piece inside the cavity."""
    points, cells = box(kind, 3, [0, 0, 0], [3, 3, 3])
    shell = cells[np.abs(points[cells].mean(axis=1) - 1.5).max(axis=1) > 0.5]
    return together((points, shell), box(kind, 1, [1.01] * 3, [1.99] * 3))


def mapped(mesh, move):
    return move(mesh[0]), mesh[1]


def wedge(x):
    """Opens the seam at x = 1 by 0.06 degrees, from where y = 0."""
    is_right = np.arange(len(x)) >= len(x) // 2
    return x + np.outer(1e-3 * is_right * x[:, 1], np.eye(x.shape[1])[0])


def bent(x):
    return x + np.outer(0.2 * x[:, 1] * (1 - x[:, 1]), np.eye(x.shape[1])[0])


FAULTY = {
    "double nodes": side_by_side,
    "nodes that do not match": lambda kind: side_by_side(kind, 3),
    "a gap from rounding": lambda kind: side_by_side(kind, 3, 1e-7),
    "a gap far thinner than the cells": lambda kind: side_by_side(kind, 3, 1e-4),
    "an overlap from rounding": lambda kind: side_by_side(kind, 2, -1e-7),
    "soup": soup,
    "overlap by whole cells": lambda kind: with_unit_box(kind, 2, [0.5, 0, 0], [1.5, 1, 1]),
    "overlap along the diagonal": lambda kind: with_unit_box(kind, 2, [0.5] * 3, [1.5] * 3),
    "overlap of corners": lambda kind: with_unit_box(kind, 1, [0.99, 0.98, 0.97], [2, 2, 2]),
    "one inside the other": lambda kind: with_unit_box(kind, 1, [0.1] * 3, [0.12] * 3),
    "two copies": lambda kind: with_unit_box(kind, 2, [0, 0, 0], [1, 1, 1]),
}
FAULTY_FROM_2D = {
    "hanging nodes": lambda kind: fused(*side_by_side(kind, 4)),
    "a slit": lambda kind: fused(*side_by_side(kind), lambda x: x[:, 1] < 0.6),
    "a small contact": lambda kind: with_unit_box(kind, 1, [1, 0.1, 0.1], [1.1, 0.11, 0.11]),
    "crossed bars": lambda kind: with_unit_box(kind, 1, [-9, 0.1, 0.1], [90, 0.11, 0.11]),
    "curved, not matching": lambda kind: mapped(side_by_side(kind, 3), bent),
    "curved, hanging nodes": lambda kind: mapped(fused(*side_by_side(kind, 4)), bent),
}
SOUND = {
    "joined": lambda kind: fused(*side_by_side(kind)),
    "a narrow slot": lambda kind: side_by_side(kind, 3, 2e-3),
    "a piece in a cavity": hollow,
    "graded": lambda kind: mapped(box(kind, 4, [0, 0, 0], [1, 1, 1]), lambda x: x**7),
    "a thin layer": lambda kind: box(kind, 3, [0, 0, 0], [1e-6, 1, 1]),
    "thin layers apart": lambda kind: together(
        box(kind, 2, [0, 0, 0], [1e-6, 1, 1]), box(kind, 3, [1.1e-6, 0, 0], [2e-6, 1, 1])
    ),
}
SOUND_FROM_2D = {
    "a notch": lambda kind: fused(*mapped(side_by_side(kind), wedge)),
    "a curved slot": lambda kind: mapped(side_by_side(kind, 2, 1e-3), bent),
    "corner to corner": lambda kind: fused(*with_unit_box(kind, 2, [1, 1, 1], [2, 2, 2])),
    "a thin, bent layer": lambda kind: mapped(box(kind, 3, [0, 0, 0], [1e-6, 1, 1]), bent),
}


def cases(everywhere, from_2d):
    return [
        pytest.param(make, kind, id=f"{name}-{kind[0]}D-{kind[1]}")
        for name, make in (everywhere | from_2d).items()
        for kind in KINDS[name in from_2d :]
    ]


def placements(points):
    """As they are; tiny; and turned, in metres on a map."""
    dim = points.shape[1]
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(dim, dim))).Q
    return points, -1e-9 * points, 1e3 * points @ turn + [4e5, 5e6, 300][:dim]


def boundary_facet_count(mesh):
    return mesh.comm.allreduce(len(boundary_facets(mesh)))


@pytest.mark.parametrize(("make", "kind"), cases(FAULTY, FAULTY_FROM_2D))
def test_seams_and_overlaps_are_refused(shared_tmp_path, make, kind):
    points, cells = make(kind)
    for placed in placements(points):
        path = write_cells(shared_tmp_path / "mesh.xdmf", placed, cells)
        with pytest.raises(InputError, match=r"(touch|overlap).* near \(.*Join.*cracks = true"):
            read_mesh(path)
    assert read_mesh(path, cracks=True).mesh.topology.index_map(kind[0]).size_global == len(cells)


@pytest.mark.parametrize(("make", "kind"), cases(SOUND, SOUND_FROM_2D))
def test_sound_meshes_raise_no_alarm(shared_tmp_path, make, kind):
    points, cells = make(kind)
    for placed in placements(points):
        read_mesh(write_cells(shared_tmp_path / "mesh.xdmf", placed, cells))


def test_a_flat_hole_is_told_from_a_hanging_node(shared_tmp_path):
    def with_hole(height):
        points = np.array([[0, 0], [1, 0], [0.5, height], [0.5, -1], [0.5, 1]])
        cells = np.array([[0, 1, 3], [0, 2, 4], [2, 1, 4]])
        return write_cells(shared_tmp_path / "mesh.xdmf", points, cells)

    read_mesh(with_hole(0.16))
    with pytest.raises(InputError, match="hanging nodes on a curve do, or a very flat hole"):
        read_mesh(with_hole(0.03))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parallel
def test_the_place_is_on_the_seam_and_the_same_on_any_ranks(shared_tmp_path, kind):
    points, cells = side_by_side(kind, 3)
    path, messages = write_cells(shared_tmp_path / "mesh.xdmf", points + 5e6, cells), set()
    for comm in (WORLD, MPI.COMM_SELF):
        with pytest.raises(InputError, match="touch without sharing nodes") as caught:
            read_mesh(path, comm)
        messages.add(str(caught.value))
    (message,) = messages
    place = np.array(re.search(r"near \((.*?)\)", message)[1].split(","), dtype=float) - 5e6
    assert place[0] == 1 and ((place >= 0) & (place <= 1)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_folded_over_its_neighbour_is_refused(shared_tmp_path, kind):
    points, cells = box(kind, 3, [0, 0, 0], [3, 3, 3])
    points[np.isclose(points[:, 0], 1), 0] = 2.5
    with pytest.raises(InputError, match="overlaps itself"):
        read_mesh(write_cells(shared_tmp_path / "mesh.xdmf", points, cells))


@pytest.mark.parametrize(
    ("dim", "order"),
    [(2, 1), pytest.param(2, 2, marks=pytest.mark.parallel), (2, 3), (3, 1), (3, 2)],
)
def test_a_round_inclusion_must_be_joined_or_stand_clear(shared_tmp_path, dim, order):
    def inclusion(radius, size, join=False):
        def make(model):
            occ = model.occ
            ball = occ.addSphere if dim == 3 else lambda x, y, z, r: occ.addDisk(x, y, z, r, r)
            outer, _ = occ.cut([(dim, ball(0, 0, 0, 2))], [(dim, ball(0, 0, 0, 1))])
            inner = [(dim, ball(0, 0, 0, radius))]
            if join:
                occ.fragment(outer, inner)
            occ.synchronize()
            model.mesh.setSize(model.getEntities(0), 0.7)
            model.mesh.setSize(model.getBoundary(inner, recursive=True), size)
            model.mesh.generate(dim)

        return write_with_gmsh(shared_tmp_path / "mesh.msh", make, ElementOrder=order)

    for size in (0.5, 0.7, 0.9):
        with pytest.raises(InputError, match="without sharing nodes"):
            read_mesh(inclusion(1, size))
    read_mesh(inclusion(1, 0.5, join=True))
    # Straight facets cut the corners of the hole, so the piece must be smaller to stay clear.
    read_mesh(inclusion(0.8 if order == 1 else 0.995, 0.5))


@pytest.mark.parallel
def test_a_mesh_built_in_python_gets_a_warning():
    def built(points, cells):
        element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
        rows = slice(None if WORLD.rank == 0 else 0)
        ghosts = dolfinx.mesh.create_cell_partitioner(
            dolfinx.graph.partitioner_scotch(), dolfinx.mesh.GhostMode.shared_facet, 2
        )
        return dolfinx.mesh.create_mesh(WORLD, cells[rows], element, points[rows], ghosts)

    points, cells = side_by_side((2, "simplex"))
    with pytest.warns(ModelWarning, match=r"near \(1, .*cracks=True"):
        bf.Space(built(points, cells))
    with warnings.catch_warnings(action="error"):
        bf.Space(built(points, cells), cracks=True)
        bf.Space(built(*fused(points, cells)))
        cube = dolfinx.mesh.create_unit_cube(WORLD, 3, 3, 3)
        slab = dolfinx.mesh.locate_entities(cube, 3, lambda x: x[0] < 0.7)
        warn_of_seams(dolfinx.mesh.create_submesh(cube, 3, slab)[0])


@pytest.mark.parallel
def test_a_crack_that_is_meant_is_solved_refined_and_saved(folder, capfd):
    halves = block([8, 8], [0, 0], [1, 1]), block([8, 8], [1, 0], [2, 1])
    write_cells(folder / "mesh.xdmf", *together(*halves))
    tables = {
        "forward": "source = 1",
        "prior": "alpha = 2\ntau = 1e-9",
        "data": 'expression = "0"',
        "output": "points = [[0.5, 0.5], [1, 0.5]]\ncompute = []\nplots = false",
    }
    write_problem(folder, mesh='file = "mesh.xdmf"', **tables)
    assert main(SOLVE) != 0
    assert WORLD.bcast("cracks = true" in capfd.readouterr().err)

    with warnings.catch_warnings(action="error", category=ModelWarning):
        solved(folder, mesh='file = "mesh.xdmf"\ncracks = true\ndegree = 2', **tables)
        saved = load_results(folder / "out").mesh
        warn_of_seams(saved)
    # Each square is solved alone: the Fourier series gives 0.07367 at its centre.
    state = np.genfromtxt(folder / "out" / "points.csv", delimiter=",", names=True)["state_mean"]
    assert state == pytest.approx([0.07367, 0], abs=2e-5)
    assert (boundary_facet_count(saved), boundary_facet_count(subdivided(saved).fine)) == (64, 128)
