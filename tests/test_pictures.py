"""What the pictures show: bodies, slices, sensors, names and colour scales."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI

from bayes_fem.io.meshes import box_mesh
from bayes_fem.plot.annotations import Annotations
from bayes_fem.plot.charts import EYE, frame_of
from bayes_fem.plot.fields import views_of
from bayes_fem.plot.figures import Sheet
from bayes_fem.plot.maps import draw_maps
from bayes_fem.plot.scales import scale_of
from bayes_fem.plot.view import View

UNIT = (np.arange(50) + 0.5) / 50


def drawn(images, **notes):
    draw_maps(sheet := Sheet(), [View({0: UNIT, 1: UNIT}, {}, images)], Annotations(**notes))
    return {x.get_title("left"): x for x in sheet.figure().axes if x.get_title("left")}


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("cell_type", "degree"), [(mesh.CellType.tetrahedron, 1), (mesh.CellType.hexahedron, 3)]
)
def test_a_body_is_cut_open_at_its_peak_and_shows_the_points_in_view(cell_type, degree):
    domain = mesh.create_unit_cube(MPI.COMM_WORLD, 5, 5, 5, cell_type)
    V, peak = fem.functionspace(domain, ("Lagrange", degree)), np.array([0.6, 0.4, 0.6])
    fields = {name: fem.Function(V) for name in ("mean", *"xyz")}
    fields["mean"].interpolate(lambda x: 20 + np.exp(-30 * ((x.T - peak) ** 2).sum(axis=1)))
    for axis, name in enumerate("xyz"):
        fields[name].x.array[:] = V.tabulate_dof_coordinates()[:, axis]
    body, *slices = views_of(fields, None, None)
    corner = np.array([each.fixed[axis] for axis, each in enumerate(slices[::-1])])
    assert corner == pytest.approx(peak, abs=0.03)

    # Each pixel's line of sight is followed into the cube, and on through the corner that is cut.
    starts = (
        corner + np.stack(np.meshgrid(*body.axes.values(), indexing="ij"), -1) @ frame_of(EYE)[:2]
    )
    planes = np.stack([-starts / EYE, (1 - starts) / EYE])
    near, far = planes.max(axis=0).min(axis=-1), planes.min(axis=0).max(axis=-1)
    heights = np.minimum(near, ((corner - starts) / EYE).max(axis=-1))
    seen, is_hit = np.stack([body.images[name] for name in "xyz"], axis=-1), heights > far + 1e-6
    assert 0.1 < (heights < near)[is_hit].mean() < 0.5
    assert np.abs(seen - starts - heights[..., None] * EYE)[is_hit].max() < 0.002
    assert np.isnan(seen[heights < far - 1e-6]).all()


def test_a_body_leaves_out_the_cells_that_are_not_shown():
    domain = box_mesh([4, 4, 4], comm=MPI.COMM_SELF)
    height = fem.Function(fem.functionspace(domain, ("Lagrange", 1)))
    height.interpolate(lambda x: x[2])
    lower_half = mesh.locate_entities(domain, 3, lambda x: x[2] < 0.51)
    body = views_of({"mean": height}, lower_half, None)[0]
    assert np.isclose(body.images["mean"], 0.5).mean() > 0.2
    assert np.nanmax(body.images["mean"]) == pytest.approx(0.5)


def test_the_scale_of_an_sd_spans_its_variation_but_not_its_walls_or_its_rounding():
    inside = np.linspace(7, 10, 1000)
    norm = scale_of("std", [np.append(inside, np.linspace(0, 7, 100))], False).norm
    assert 4 < norm.vmin < 7 and norm.vmax == pytest.approx(10, rel=0.01)
    assert scale_of("std", [inside], False).norm.vmin == pytest.approx(7, rel=0.01)
    constant = scale_of("state_std", [1 + 1e-4 * inside], False).norm
    assert constant.vmax - constant.vmin == pytest.approx(0.2, rel=0.01)


def test_maps_carry_the_names_of_their_variables_and_axes():
    images = dict.fromkeys(("mean", "state", "std", "mine"), np.add.outer(UNIT, UNIT))
    panels = drawn(images, labels={"u": "cost ($)", "state": "head", "x": "east"})
    titles = (
        r"cost (\$): posterior mean",
        "head: posterior mean",
        r"cost (\$): posterior sd",
        "mine",
    )
    assert tuple(panels) == titles and panels["mine"].get_xlabel() == "east"


@pytest.mark.parametrize(("count", "marked"), [(30, "posterior mean"), (3000, "readings")])
def test_readings_that_would_hide_the_map_get_a_panel_of_their_own(count, marked):
    sensors = np.random.default_rng(0).random((count, 2))
    panels = drawn({"mean": np.add.outer(UNIT, UNIT)}, sensors=sensors, readings=sensors[:, 0])
    assert [title for title, panel in panels.items() if panel.collections] == [marked]
    (dots,) = panels[marked].collections
    assert dots.get_array().tolist() == dots.get_offsets()[:, 0].tolist()
    assert len(dots.get_array()) == count


def test_a_slice_of_a_flat_site_shows_the_nearest_reading_of_each_hole_that_reaches_it():
    axes = {0: np.linspace(0, 1000, 50), 1: np.linspace(0, 1000, 50), 2: np.linspace(-20, 0, 50)}
    views = [
        View({k: x for k, x in axes.items() if k != axis}, {axis: at}, {"mean": np.eye(50)})
        for axis, at in {2: -15.1, 1: 500.0, 0: 0.0}.items()
    ]
    holes = {(200, 480): 20, (700, 100): 20, (800, 900): 8}
    sensors = np.array([[*at, -z] for at, end in holes.items() for z in np.arange(0, end, 0.5)])
    draw_maps(sheet := Sheet(), views, Annotations(sensors, sensors[:, 2]))
    plan, section, empty = (panel.collections[0] for panel in sheet.figure().axes[:3])
    assert sorted(plan.get_offsets().tolist()) == [[200, 480], [700, 100]]
    assert plan.get_array().tolist() == [-15, -15]
    assert np.sort(section.get_array().data) == pytest.approx(np.arange(-19.5, 0.1, 0.5))
    assert set(section.get_offsets()[:, 0].tolist()) == {200}
    assert len(empty.get_offsets()) == 0
