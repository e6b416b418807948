"""One picture of named fields: curves in 1D, maps in 2D, three slices in 3D."""

from collections.abc import Mapping, Sequence
from os import PathLike

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.parallel import on_root
from bayes_fem.plot.raster import Raster
from bayes_fem.plot.view import BAND_ENDS, View

_PIXELS_PER_AXIS = {1: 2000, 2: 400, 3: 300}


def plot_fields(
    path: str | PathLike[str],
    fields: Mapping[str, fem.Function],
    sensors: NDArray | None = None,
    readings: NDArray | None = None,
    *,
    samples: Sequence[fem.Function] = (),
    level: float | None = None,
    threshold: float | None = None,
    cells: NDArray | None = None,
) -> None:
    """Draw `fields`, which share one space, into the PNG file `path`. Collective.

    The names of a results folder get titles, and share scales where they are comparable; any other
    name gets a panel of its own. `sensors` are points of shape (J, dim), and `readings` their
    values. Bands and all `samples` are drawn in 1D; a 2D picture shows the first sample. `level`
    and `threshold` label the band and the exceedance. `cells` limits what a rank shows.
    """
    mesh = next(iter(fields.values())).function_space.mesh
    dim = mesh.topology.dim
    if dim != mesh.geometry.dim:
        raise InputError("a curve or surface in space is not plotted; open it in ParaView")
    if dim > 1:
        fields = {name: f for name, f in fields.items() if name not in BAND_ENDS}
    shown = samples[: {1: len(samples), 2: 1, 3: 0}[dim]]
    fields = {**fields, **{f"sample_{number}": sample for number, sample in enumerate(shown)}}
    raster = Raster(list(fields.values()), cells)
    cuts = [{}] if dim < 3 else _cuts(raster)
    views = [_view(raster, list(fields), fixed) for fixed in cuts]

    def draw() -> None:
        from bayes_fem.plot import figures

        layout = figures.curves if dim == 1 else figures.maps
        figures.save_png(layout(views, sensors, readings, figures.titles(level, threshold)), path)

    on_root(mesh.comm, draw)


def silhouette(V: fem.FunctionSpace, cells: NDArray | None) -> View | None:
    """Of a plane mesh, or some of its cells: the image "domain" is 1 on them. Collective."""
    if (V.mesh.topology.dim, V.mesh.geometry.dim) != (2, 2):
        return None
    ones = fem.Function(V)
    ones.x.array[:] = 1
    return _view(Raster([ones], cells), ["domain"], {})


def _cuts(raster: Raster) -> list[dict[int, float]]:
    """Across each axis, the plane that holds most of the first field; the middle may be empty."""
    axes = _pixel_centres(raster, 25)
    size = np.abs(raster.sample(axes)[..., 0])
    totals = {axis: np.nansum(np.moveaxis(size, axis, 0), axis=(1, 2)) for axis in (2, 1, 0)}
    return [{axis: float(axes[axis][total.argmax()])} for axis, total in totals.items()]


def _pixel_centres(raster: Raster, count: int) -> list[NDArray]:
    fractions = (np.arange(count) + 0.5) / count
    return list(raster.lower[:, np.newaxis] + np.outer(raster.upper - raster.lower, fractions))


def _view(raster: Raster, names: list[str], fixed: dict[int, float]) -> View:
    axes = dict(enumerate(_pixel_centres(raster, _PIXELS_PER_AXIS[len(raster.lower)])))
    image = raster.sample([np.array([fixed[i]]) if i in fixed else a for i, a in axes.items()])
    return View(
        axes={i: centres for i, centres in axes.items() if i not in fixed},
        fixed=fixed,
        images=dict(zip(names, np.moveaxis(image.squeeze(tuple(fixed)), -1, 0), strict=True)),
    )
