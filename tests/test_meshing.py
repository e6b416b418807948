"""Meshes made around points and from outlines."""

import numpy as np
import pytest
from dolfinx import fem
from dolfinx.mesh import compute_midpoints
from mpi4py import MPI

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.points import evaluate
from bayes_fem.io.meshing import mesh_around, mesh_outline
from bayes_fem.io.tables import read_points

WORLD, SELF = MPI.COMM_WORLD, MPI.COMM_SELF
L_SHAPE = np.array([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]], dtype=float)
HOLE = np.array([[0.25, 0.25], [0.75, 0.25], [0.25, 0.75]])


def corners(tagged, *groups):
    """Of the cells on all ranks, in the order in which they were made."""
    mesh = tagged.mesh
    cells = tagged.cells_in(*groups)
    parts = mesh.comm.allgather(
        (
            mesh.topology.original_cell_index[cells],
            mesh.geometry.x[mesh.geometry.dofmaps[0][cells], : mesh.geometry.dim],
        )
    )
    order, places = map(np.concatenate, zip(*parts, strict=True))
    return places[np.argsort(order)]


def area(cells):
    return np.abs(np.linalg.det(cells[:, 1:] - cells[:, :1])).sum() / 2


def edge_lengths(cells):
    return np.linalg.norm(cells[:, 1] - cells[:, 0], axis=1)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_points_on_a_map_get_fine_cells_and_a_coarse_padding(dim, capfd):
    points = 1e6 + np.random.default_rng(0).uniform(0, 1, (30, dim))
    tagged = mesh_around(points, 0.8, SELF, cells_per_range=4)
    inner, outer = corners(tagged, "domain"), corners(tagged, "padding")
    assert np.median(edge_lengths(inner)) == pytest.approx(0.2, rel=0.4)
    assert edge_lengths(outer).max() > 0.45
    assert (inner.min(axis=(0, 1)) < points.min(axis=0)).all()
    assert inner.min(axis=(0, 1)) - outer.min(axis=(0, 1)) == pytest.approx([1.6] * dim)
    height = fem.Function(fem.functionspace(tagged.mesh, ("Lagrange", 1)))
    height.interpolate(lambda x: x[0] - 1e6)
    assert evaluate(height, points) == pytest.approx(points[:, 0] - 1e6, abs=1e-8)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_budget_of_nodes_is_kept_and_reported(dim):
    points = np.random.default_rng(0).uniform(0, 1, (30, dim))
    with pytest.warns(ModelWarning, match="within 500 nodes"):
        tagged = mesh_around(points, 1e-4, SELF, max_nodes=500)
    assert 200 < len(tagged.mesh.geometry.x) <= 500


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("cells_per_range", [0.5, 4])
def test_the_domain_is_the_same_for_any_cells_and_anisotropy(dim, cells_per_range):
    points = np.vstack([np.zeros(dim), np.eye(dim), np.ones(dim)])
    H = np.eye(dim) + 2 * np.ones((dim, dim))
    tagged = mesh_around(points, 1, SELF, padding=1, cells_per_range=cells_per_range, anisotropy=H)
    inner = corners(tagged, "domain")[..., :dim]
    assert [inner.min(), inner.max()] == pytest.approx([-0.05, 1.05])
    assert 2 * area(inner) / max(dim * (dim - 1), 1) == pytest.approx(1.1**dim)


def test_a_slanted_transect_gets_a_narrow_box_and_one_point_a_small_one():
    transect = np.outer(np.linspace(0, 10, 7), [1, 1])
    assert area(corners(mesh_around(transect, 1, SELF), "domain")) < 10
    assert area(corners(mesh_around([[3, 4]], 1, SELF, padding=0), "domain")) < 1


@pytest.mark.parallel
def test_an_outline_gives_one_mesh_however_it_is_saved_and_on_any_ranks():
    plain = corners(mesh_outline(L_SHAPE, 0.3, SELF, [HOLE]), "domain")
    assert area(plain) == pytest.approx(2.875)
    untidy = [[1, 1], [2, 1], [2, 1], [2, 0], [0.7, 0], [0, 0], [0, 2], [1, 2], [1, 1]]
    assert np.array_equal(corners(mesh_outline(untidy, 0.3, WORLD, [HOLE[::-1]]), 1), plain)


def test_padding_surrounds_the_outline_and_holes_stay():
    tagged = mesh_outline(L_SHAPE + 1e6, 0.2, SELF, [HOLE + 1e6], padding=3)
    assert area(corners(tagged, "domain")) == pytest.approx(2.875)
    assert area(corners(tagged, "padding")) == pytest.approx(64 - 3)
    for name, (low, high) in {"outer": (-3, 5), "holes": (0.25, 0.75)}.items():
        facets = tagged.facet_tags.find(tagged.names[name][1])
        places = compute_midpoints(tagged.mesh, 1, facets)[:, :2] - 1e6
        assert (places.min(), places.max()) == pytest.approx((low, high), abs=0.1)


def test_a_large_mesh_keeps_its_size_its_groups_and_well_shaped_cells():
    tagged = mesh_outline(L_SHAPE, 0.012, SELF, [HOLE], padding=1)
    inner, outer = corners(tagged, "domain"), corners(tagged, "padding")
    assert (area(inner), area(outer)) == pytest.approx((2.875, 13))
    assert np.median(edge_lengths(inner)) == pytest.approx(0.012, rel=0.1)
    assert len(outer) < len(inner) / 2
    cells = np.concatenate([inner, outer])
    squares = np.square(cells - np.roll(cells, 1, axis=1)).sum(axis=(1, 2))
    # This is 1 for an equilateral triangle.
    assert (12**0.5 * np.abs(np.linalg.det(cells[:, 1:] - cells[:, :1])) / squares).min() > 0.4
    around_hole = tagged.mesh.h(1, tagged.facet_tags.find(tagged.names["holes"][1]))
    assert around_hole.sum() == pytest.approx(1 + 0.5**0.5)


def test_a_finely_drawn_outline_refines_only_the_cells_beside_it():
    angles = np.linspace(0, 2 * np.pi, 600)
    cells = corners(mesh_outline(np.column_stack([np.cos(angles), np.sin(angles)]), 0.1, SELF), 1)
    central = cells[np.linalg.norm(cells[:, 0], axis=1) < 0.5]
    assert np.median(edge_lengths(central)) == pytest.approx(0.1, rel=0.1)


def test_the_meuse_outline_holds_its_samples(shared_data):
    outline, samples = (
        read_points(shared_data / "data" / "meuse" / name, SELF, 2, values=False).points
        for name in ("meuse_area.csv", "meuse.csv")
    )
    tagged = mesh_outline(outline, 80, SELF)
    # The outline follows 3,103 grid squares of 40 m.
    assert area(corners(tagged, "domain")) == pytest.approx(3103 * 40**2)
    east = fem.Function(fem.functionspace(tagged.mesh, ("Lagrange", 1)))
    east.interpolate(lambda x: x[0])
    assert evaluate(east, samples) == pytest.approx(samples[:, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("outline", "keys", "words"),
    [
        ([[0, 0], [2, 2], [2, 0], [0, 2]], {}, r"crosses or touches itself at \(1, 1\)"),
        ([[0, 0], [4, 0], [4, 2], [1, 0], [0, 2]], {}, r"itself at \(1, 0\)"),
        ([[0, 0], [3, 0], [2, 0], [2, 2]], {}, r"itself at \(2, 0\)"),
        ([[0, 0], [1, 1], [2, 2], [0, 0]], {}, "no area"),
        ([[1, 1]] * 3, {}, "no area"),
        ([[0, 0], [1, np.nan], [2, 2]], {}, "finite"),
        (L_SHAPE, {"holes": [HOLE + 1.2]}, "outside the outline"),
        (L_SHAPE, {"holes": [HOLE - 0.3]}, "hole 1 crosses or touches the outline"),
        (L_SHAPE, {"holes": [HOLE, 0.3 + HOLE / 9]}, "hole 2, .* inside another"),
        (L_SHAPE, {"size": 1e-5}, "the limit is"),
        (L_SHAPE, {"size": 0}, "size must be"),
        (L_SHAPE, {"padding": -1}, "padding must be"),
    ],
)
def test_bad_outlines_are_refused_with_the_place(outline, keys, words):
    with pytest.raises(InputError, match=words):
        mesh_outline(outline, **{"size": 0.5} | keys)


@pytest.mark.parametrize(
    ("points", "reach", "words"),
    [([], 1, "points"), ([[0] * 4], 1, "shape"), ([0], np.inf, "range"), ([0], "fit", "range")],
)
def test_bad_points_and_ranges_are_refused(points, reach, words):
    with pytest.raises(InputError, match=words):
        mesh_around(points, reach)
