"""One picture of fields that vary in time: a map in x and t in 1D, and otherwise some frames."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.fem.manifolds import is_embedded
from bayes_fem.fem.points import checked_points
from bayes_fem.parallel import on_root
from bayes_fem.plot.fields import views_of
from bayes_fem.plot.view import Layout, View

_PIXELS_IN_TIME, _PIXEL_STEP_IN_SPACE = 400, 4


def plot_snapshots(
    path: str | PathLike[str],
    frames: Mapping[float, Mapping[str, fem.Function]],
    sensors: NDArray | None = None,
    *,
    threshold: float | None = None,
    cells: NDArray | None = None,
    titles: Mapping[str, str] | None = None,
) -> None:
    """Draw a row for each field and a column for each time, with one scale in a row. Collective.

    A solid is cut, and a bent surface is seen, where the first field is largest.

    Args:
        frames: For each of some rising times, the same scalar fields of one space, by name.
        path, sensors, threshold, cells, titles: As for `plot_fields`.
    """
    times, names = list(frames), list(next(iter(frames.values())))
    mesh = frames[times[0]][names[0]].function_space.mesh
    if sensors is not None and is_embedded(mesh):
        sensors = checked_points(mesh, sensors)
    size = frames[times[0]][names[0]].copy()
    size.x.array[:] = sum(np.abs(fields[names[0]].x.array) for fields in frames.values())
    functions = {f"{name} {time}": frames[time][name] for time in times for name in names}
    views = views_of({"size": size} | functions, cells, sensors)

    def draw() -> None:
        from bayes_fem.plot import figures

        view = max(views, key=lambda each: np.nan_to_num(each.images["size"]).mean())
        shown = [
            replace(
                view,
                images={name: view.images[f"{name} {time}"] for name in names},
                layout=replace(view.layout, caption=f"t = {time:.4g}"),
            )
            for time in times
        ]
        own = {name: figures.literal(title) for name, title in (titles or {}).items()}
        layout, marks = figures.curves if len(view.axes) == 1 else figures.maps, sensors
        if len(view.axes) == 1 and len(times) > 1:
            layout, shown, marks = figures.maps, [_in_space_and_time(shown, times)], None
        figures.save(layout(shown, marks, None, figures.titles(None, threshold) | own), path)

    on_root(mesh.comm, draw)


def _in_space_and_time(curves: list[View], times: list[float]) -> View:
    """The curves side by side as a map, which is linear in time between them."""
    x = curves[0].axes[0][::_PIXEL_STEP_IN_SPACE]
    t = times[0] + np.ptp(times) * (np.arange(_PIXELS_IN_TIME) + 0.5) / _PIXELS_IN_TIME
    weights = np.array([np.interp(t, times, unit) for unit in np.eye(len(times))])
    images = {
        name: np.column_stack([each.images[name][::_PIXEL_STEP_IN_SPACE] for each in curves])
        @ weights
        for name in curves[0].images
    }
    # The two axes have different units, so the map is made as high as 0.8 times its width.
    layout = Layout((curves[0].layout.labels[0], "t"), shrinkage=np.ptp(t) / np.ptp(x) / 0.8)
    return View({0: x, 1: t}, {}, images, layout)
