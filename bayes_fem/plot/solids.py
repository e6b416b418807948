"""The views of a solid: its body with a corner cut away, and the three slices that bound the cut.

Each rank draws the surface of its own cells, and only images are exchanged.
"""

from collections.abc import Sequence

import basix
import numpy as np
from dolfinx import fem
from numpy.typing import NDArray
from scipy.spatial import Delaunay

from bayes_fem.plot.charts import EYE, Chart, axes_triad, frame_of
from bayes_fem.plot.raster import Raster
from bayes_fem.plot.view import Layout, View

_SEARCH_POINTS, _SMOOTHING_POINTS = 25, 2.0
# A side that is far shorter than this share of the longest is stretched to it.
_THINNEST = 0.3


def solid_views(
    fields: Sequence[fem.Function], names: list[str], cells: NDArray | None, sensors: NDArray | None
) -> list[View]:
    """The body, and the slices across z, y and x. The first field places the cut. Collective."""
    raster = Raster(fields, cells)
    corner = _most_telling_point(raster)
    slices = [raster.view(names, {axis: float(corner[axis])}) for axis in (2, 1, 0)]
    sides = raster.upper - raster.lower
    stretch = np.floor(_THINNEST * sides.max() / sides)
    stretch[stretch < 3] = 1
    stretch[stretch > 10] = stretch[stretch > 10] // 5 * 5
    # The corner that is cut away faces the viewer, who moves round if little would be left.
    left_over = np.where(EYE > 0, corner - raster.lower, raster.upper - corner) / sides
    eye = EYE * np.where((left_over < 0.2) & [True, True, False], -1, 1)
    to_view = frame_of(eye) * stretch

    V = fields[0].function_space
    triangles = _surface_triangles(V, cells)
    nodes = (V.tabulate_dof_coordinates()[triangles] - corner) @ to_view.T
    marks = None if sensors is None else (sensors - corner) @ to_view.T
    stretched = [f"{axis} × {x:g}" for axis, x in zip("xyz", stretch, strict=True) if x > 1]
    caption = "cut open along the slices" + (f" ({', '.join(stretched)})" if stretched else "")
    surface = Raster(fields, chart=Chart(triangles, nodes[..., :2], Layout(), nodes[..., 2]))
    axes = surface.pixel_centres()

    # Along each pixel's line of sight, the cut ends where the first of its three planes is met.
    from_view = np.linalg.inv(to_view)
    in_plane = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1) @ from_view[:, :2].T
    crossings = -in_plane / from_view[:, 2]
    floor, planes = crossings.max(axis=-1), crossings.argmax(axis=-1)
    image = surface.sample(axes, below=floor)
    on_floor = corner + in_plane + floor[..., None] * from_view[:, 2]
    is_in_box = ((on_floor >= raster.lower) & (on_floor <= raster.upper)).all(axis=-1)
    for cut in slices:
        pixels = np.nonzero((planes == next(iter(cut.fixed))) & is_in_box)
        found = _values_at(cut, on_floor[pixels])
        values = np.column_stack([found, floor[pixels]])
        is_solid = np.isfinite(values[:, 0])
        image[pixels[0][is_solid], pixels[1][is_solid]] = values[is_solid]
    lines = axes_triad(frame_of(eye), surface.lower, surface.upper)
    body = View(
        dict(enumerate(axes)),
        {},
        dict(zip(names, np.moveaxis(image, -1, 0), strict=False)),
        Layout(("", ""), marks, caption, lines=lines),
        heights=image[..., -1],
        uncut_heights=surface.sample(axes)[..., -1],
    )
    return [body, *slices]


def _values_at(cut: View, points: NDArray) -> NDArray:
    """The fields of a slice at points on it, a row for each; NaN if a pixel or more outside."""
    from scipy.ndimage import distance_transform_edt

    images = np.stack(list(cut.images.values()), axis=-1)
    nearest = tuple(
        np.searchsorted((at[1:] + at[:-1]) / 2, points[:, axis]) for axis, at in cut.axes.items()
    )
    # Without this margin the inside of the solid would show through cracks along the cut's rim.
    gaps, inside = distance_transform_edt(np.isnan(images[..., 0]), return_indices=True)
    return np.where(gaps[nearest][:, None] <= 1, images[*inside[:, *nearest]], np.nan)


def _most_telling_point(raster: Raster) -> NDArray:
    """The point around which the first field is furthest from its median. Collective.

    The field counts as its median outside the solid, which keeps the point off the surface.
    """
    from scipy.ndimage import gaussian_filter

    axes = raster.pixel_centres([_SEARCH_POINTS] * 3)
    values = raster.sample(axes)[..., 0]
    if not (is_inside := np.isfinite(values)).any():
        return (raster.lower + raster.upper) / 2
    apart = np.nan_to_num(np.abs(values - np.median(values[is_inside])))
    # The small constant decides for a constant field, whose innermost point is then taken.
    weights = apart + is_inside * max(1e-6 * np.nanmax(np.abs(values)), 1e-100)
    score = is_inside * gaussian_filter(weights, _SMOOTHING_POINTS, mode="constant", truncate=7)
    best = np.unravel_index((score / score.max()).round(10).argmax(), score.shape)
    return np.array([at[index] for at, index in zip(axes, best, strict=True)])


def _surface_triangles(V: fem.FunctionSpace, cells: NDArray | None) -> NDArray:
    """The nodes of triangles that cover the surface of this rank's cells, a row for each.

    Those between two ranks lie inside the solid, where its true surface or the cut hides them.
    """
    topology = V.mesh.topology
    topology.create_connectivity(3, 2)
    cells = np.arange(topology.index_map(3).size_local) if cells is None else cells
    cell_type, points = V.mesh.basix_cell(), V.element.interpolation_points
    corners = [basix.geometry(cell_type)[each] for each in basix.topology(cell_type)[2]]
    facets = topology.connectivity(3, 2).array.reshape(-1, len(corners))[cells]
    is_outside = np.bincount(facets.ravel())[facets] == 1
    found = []
    for facet, (origin, first, second, *_) in enumerate(corners):
        edges = np.array([first - origin, second - origin])
        (on,) = np.nonzero(np.abs((points - origin) @ np.cross(*edges)) < 1e-9)
        pattern = on[Delaunay((points[on] - origin) @ np.linalg.pinv(edges)).simplices]
        found.append(V.dofmap.list[cells[is_outside[:, facet]]][:, pattern].reshape(-1, 3))
    return np.concatenate(found)
