"""One picture of named fields: curves in 1D, maps in 2D, and the body with three slices in 3D."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.manifolds import globe_of, is_embedded
from bayes_fem.fem.points import checked_points
from bayes_fem.parallel import on_root
from bayes_fem.plot.annotations import BAND_ENDS, Annotations
from bayes_fem.plot.charts import charts_of
from bayes_fem.plot.functions import Fields, named_functions
from bayes_fem.plot.raster import Raster
from bayes_fem.plot.solids import solid_views
from bayes_fem.plot.view import View

if TYPE_CHECKING:
    from bayes_fem.plot.figures import Sheet


def plot_fields(
    path: str | PathLike[str],
    fields: Fields,
    sensors: ArrayLike | None = None,
    readings: ArrayLike | None = None,
    *,
    samples: Iterable[fem.Function] = (),
    level: float | None = None,
    threshold: float | None = None,
    cells: NDArray | None = None,
    labels: Mapping[str, str] | None = None,
    titles: Mapping[str, str] | None = None,
    maps_band: bool = False,
    may_be_log: bool = False,
) -> None:
    """Draw fields into one picture: curves in 1D, and otherwise maps. Collective.

    A curve in space is unrolled, a bent surface is seen from two sides, and the globe is mapped. A
    solid is shown cut open, beside three slices. To draw a posterior, its own `plot` is simpler.

    Args:
        path: The file. Its suffix chooses the format: .png, .pdf, .svg, .jpg, .tif or .webp.
        fields: Functions or Estimates of one space, by name. The names used in a results folder get
            titles, and share scales where they are comparable. Any other gets its own panel.
        sensors: Points to mark, of shape (J, dim).
        readings: The value at each sensor, of shape (J,).
        samples: Functions of the same space. All are drawn in 1D, the first in 2D and none in 3D.
        level: The probability of the credible band, for its label. Bands are drawn in 1D.
        threshold: The threshold of the exceedance probability, for its title.
        cells: This rank's cells to show; by default all.
        labels: What to call the unknown "u", the "state", and the axes "x", "y" and "z".
        titles: Titles to use in place of the usual ones, by the name of the field.
        maps_band: Show the ends of a band as maps too.
        may_be_log: Use a logarithmic scale for fields that are positive and span a decade or more.
    """
    functions = named_functions(fields)
    mesh = next(iter(functions.values())).function_space.mesh
    dim, (points, values) = mesh.topology.dim, checked_sensors(mesh, sensors, readings)
    if dim > 1 and not maps_band:
        # The ends of a band are left off the maps, unless nothing else was asked for.
        functions = {name: f for name, f in functions.items() if name not in BAND_ENDS} or functions
    shown = itertools.islice(samples, {1: None, 2: 1, 3: 0}[dim])
    functions = named_functions(functions | {f"sample_{i}": each for i, each in enumerate(shown)})
    if cells is not None and not mesh.comm.allreduce(len(cells)):
        raise InputError("there are no cells to show")
    notes = Annotations(points, values, labels or {}, titles or {}, level, threshold, may_be_log)
    write_picture(path, mesh.comm, partial(draw_views, views_of(functions, cells, points), notes))


def write_picture(
    path: str | PathLike[str], comm: MPI.Comm, draw: Callable[["Sheet"], object]
) -> None:
    """Let rank 0 draw on a new sheet, and save that. Collective."""

    def write() -> None:
        from bayes_fem.plot import figures

        draw(sheet := figures.Sheet())
        figures.save(sheet.figure(), path)

    on_root(comm, write)


def draw_views(views: Sequence[View], notes: Annotations, sheet: "Sheet") -> None:
    """Add views to a sheet: as curves if they are lines, and otherwise as maps."""
    from bayes_fem.plot.curves import draw_curves
    from bayes_fem.plot.maps import draw_maps

    if len(views[0].axes) > 1:
        draw_maps(sheet, views, notes)
        return
    for view in views:
        draw_curves(sheet, view, notes)


def views_of(
    functions: Mapping[str, fem.Function], cells: NDArray | None, sensors: NDArray | None
) -> list[View]:
    """Sample Functions of one space for a picture. The first places any slices. Collective."""
    names, drawn = list(functions), list(functions.values())
    V = drawn[0].function_space
    if is_embedded(V.mesh):
        return [Raster(drawn, chart=chart).view(names) for chart in charts_of(V, cells, sensors)]
    if V.mesh.topology.dim == 3:
        return solid_views(drawn, names, cells, sensors)
    return [Raster(drawn, cells).view(names)]


def checked_sensors(
    mesh: Mesh, sensors: ArrayLike | None, readings: ArrayLike | None = None
) -> tuple[NDArray | None, NDArray | None]:
    """A user's points to mark on a mesh, and their values, as arrays. Collective."""
    dim, width = mesh.topology.dim, mesh.geometry.dim
    if is_embedded(mesh) and sensors is not None:
        sensors = checked_points(mesh, sensors)
    try:
        points, values = (None if x is None else np.asarray(x, float) for x in (sensors, readings))
    except (TypeError, ValueError) as error:
        raise InputError("give sensors and readings as arrays, such as sensors.points") from error
    if points is not None and dim == points.ndim == 1:
        points = points[:, np.newaxis]
    if points is not None and (points.ndim != 2 or points.shape[1] not in (dim, width, 3)):
        raise InputError(f"the sensors must have the shape (count, {dim}), not {points.shape}")
    if values is not None and (points is None or values.shape != points.shape[:1]):
        raise InputError("there must be one sensor for each reading")
    return points, values


def silhouette(V: fem.FunctionSpace, cells: NDArray | None) -> View | None:
    """Return the shape of a 2D mesh or one on the globe as an image, or else None. Collective.

    The view's image "domain" is 1 on this rank's `cells` (None for all), and NaN outside them.
    """
    chart = charts_of(V, cells, None, polar=False)[0] if globe_of(V.mesh) else None
    if not chart and (V.mesh.topology.dim, V.mesh.geometry.dim) != (2, 2):
        return None
    ones = fem.Function(V)
    ones.x.array[:] = 1
    return Raster([ones], cells, chart).view(["domain"])
