"""One picture of named fields: curves in 1D, maps in 2D, three slices in 3D."""

import itertools
from collections.abc import Iterable, Mapping
from os import PathLike

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.manifolds import globe_of, is_embedded
from bayes_fem.fem.points import checked_points
from bayes_fem.parallel import on_root
from bayes_fem.plot.charts import charts_of
from bayes_fem.plot.functions import Fields, named_functions
from bayes_fem.plot.raster import Raster
from bayes_fem.plot.view import BAND_ENDS, Layout, View

_PIXELS_PER_AXIS = {1: 2000, 2: 400, 3: 300}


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
    titles: Mapping[str, str] | None = None,
    maps_band: bool = False,
    may_be_log: bool = False,
) -> None:
    """Draw fields into one picture: curves in 1D, maps in 2D, three slices in 3D. Collective.

    A curve in space is unrolled, a bent surface is seen from two sides, and the globe is mapped.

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
        titles: Titles to use in place of the usual ones, by the name of the field.
        maps_band: Show the ends of a band as maps too.
        may_be_log: Use a logarithmic scale for fields that are positive and span a decade or more.
    """
    functions = named_functions(fields)
    mesh = next(iter(functions.values())).function_space.mesh
    dim, needs_charts = mesh.topology.dim, is_embedded(mesh)
    if needs_charts and sensors is not None:
        sensors = checked_points(mesh, sensors)
    points, values = _checked_sensors(sensors, readings, dim, mesh.geometry.dim)
    if dim > 1 and not maps_band:
        # The ends of a band are left off the maps, unless nothing else was asked for.
        functions = {name: f for name, f in functions.items() if name not in BAND_ENDS} or functions
    shown = itertools.islice(samples, {1: None, 2: 1, 3: 0}[dim])
    functions = named_functions(functions | {f"sample_{i}": each for i, each in enumerate(shown)})
    if cells is not None and not mesh.comm.allreduce(len(cells)):
        raise InputError("there are no cells to show")
    views = views_of(functions, cells, points)

    def draw() -> None:
        from bayes_fem.plot import figures

        layout = figures.curves if dim == 1 else figures.maps
        own = {name: figures.literal(title) for name, title in (titles or {}).items()}
        named = figures.titles(level, threshold) | own
        figures.save(layout(views, points, values, named, may_be_log), path)

    on_root(mesh.comm, draw)


def views_of(
    functions: Mapping[str, fem.Function], cells: NDArray | None, sensors: NDArray | None
) -> list[View]:
    """Sample Functions of one space for a picture. The first chooses any slices. Collective."""
    names, drawn = list(functions), list(functions.values())
    V = drawn[0].function_space
    if is_embedded(V.mesh):
        charts = charts_of(V, cells, sensors)
        return [_view(Raster(drawn, chart=chart), names, {}, chart.layout) for chart in charts]
    raster = Raster(drawn, cells)
    cuts = [{}] if V.mesh.topology.dim < 3 else _cuts(raster)
    return [_view(raster, names, fixed) for fixed in cuts]


def _checked_sensors(
    sensors: ArrayLike | None, readings: ArrayLike | None, dim: int, width: int
) -> tuple[NDArray | None, NDArray | None]:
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
    return _view(Raster([ones], cells, chart), ["domain"], {}, chart.layout if chart else None)


def _cuts(raster: Raster) -> list[dict[int, float]]:
    """Choose for each axis the slice where the first field is largest; the middle may be empty."""
    axes = _pixel_centres(raster, 25)
    size = np.abs(raster.sample(axes)[..., 0])
    totals = {axis: np.nansum(np.moveaxis(size, axis, 0), axis=(1, 2)) for axis in (2, 1, 0)}
    return [{axis: float(axes[axis][total.argmax()])} for axis, total in totals.items()]


def _pixel_centres(raster: Raster, count: int) -> list[NDArray]:
    fractions = (np.arange(count) + 0.5) / count
    return list(raster.lower[:, np.newaxis] + np.outer(raster.upper - raster.lower, fractions))


def _view(
    raster: Raster, names: list[str], fixed: dict[int, float], layout: Layout | None = None
) -> View:
    axes = dict(enumerate(_pixel_centres(raster, _PIXELS_PER_AXIS[len(raster.lower)])))
    image = raster.sample([np.array([fixed[i]]) if i in fixed else a for i, a in axes.items()])
    images = np.moveaxis(image.squeeze(tuple(fixed)), -1, 0)
    return View(
        axes={i: centres for i, centres in axes.items() if i not in fixed},
        fixed=fixed,
        images=dict(zip(names, images, strict=False)),
        layout=layout or Layout(),
        heights=images[-1] if len(images) > len(names) else None,
    )
