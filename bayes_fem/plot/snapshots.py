"""Fields that vary in time: some frames side by side, or on a line a map in x and t."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.plot.fields import views_of
from bayes_fem.plot.view import Layout, View

MOST_CURVES = 4
"""A field on a line is drawn as curves at up to so many times, and at more as a map."""

_PIXELS_IN_TIME, _PIXELS_IN_SPACE = 400, slice(2, None, 5)


def views_in_time(
    frames: Mapping[float, Mapping[str, fem.Function]],
    cells: NDArray | None,
    sensors: NDArray | None,
) -> list[View]:
    """Sample a view for each time, or one in x and t. Collective.

    A solid is cut open, and a bent surface is seen, where the first field is largest.

    Args:
        frames: For each of some rising times, the same scalar fields of one space, by name.
        cells: This rank's cells to show; None for all.
        sensors: Points to mark, or None.
    """
    times, names = list(frames), list(next(iter(frames.values())))
    size = frames[times[0]][names[0]].copy()
    size.x.array[:] = sum(np.abs(fields[names[0]].x.array) for fields in frames.values())
    functions = {f"{name} {time}": frames[time][name] for time in times for name in names}
    views = [x for x in views_of({"size": size} | functions, cells, sensors) if not x.fixed]
    view = max(views, key=lambda each: np.nan_to_num(each.images["size"]).mean())
    shown = [
        replace(
            view,
            images={name: view.images[f"{name} {time}"] for name in names},
            layout=replace(view.layout, caption=f"t = {time:.4g}"),
        )
        for time in times
    ]
    is_map = len(view.axes) == 1 and len(times) > MOST_CURVES
    return [_in_space_and_time(shown, times)] if is_map else shown


def _in_space_and_time(curves: list[View], times: list[float]) -> View:
    """The curves side by side as a map, which is linear in time between them."""
    x = curves[0].axes[0][_PIXELS_IN_SPACE]
    t = times[0] + np.ptp(times) * (np.arange(_PIXELS_IN_TIME) + 0.5) / _PIXELS_IN_TIME
    weights = np.array([np.interp(t, times, unit) for unit in np.eye(len(times))])
    images = {
        name: np.column_stack([each.images[name][_PIXELS_IN_SPACE] for each in curves]) @ weights
        for name in curves[0].images
    }
    # The two axes have different units, so the map is made as high as 0.8 times its width.
    labels, shrinkage = (curves[0].layout.labels[0], "t"), np.ptp(t) / np.ptp(x) / 0.8
    layout = Layout(labels, sensors=np.empty((0, 2)), shrinkage=shrinkage)
    return View({0: x, 1: t}, {}, images, layout)
