"""A Matplotlib figure of one set of measurements beside their posterior means."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

from bayes_fem.fem.globe import Globe
from bayes_fem.plot.annotations import literal
from bayes_fem.plot.figures import dot_area, panels
from bayes_fem.plot.view import map_shape

type Columns = Mapping[str, NDArray]

_MOST_SITES, _MOST_RAYS, _MOST_GROUPS = 10, 3000, 20
_OF_SITE = "group", "experiment", *(axis + end for end in ("", "1", "2") for axis in "xyz")


def residuals(columns: Columns, name: str, globe: Globe | None = None) -> Figure:
    """Plot readings against their posterior means or against time, and their residuals by place.

    Args:
        columns: Those of the set's table: "value", "state_mean" and "sd"; the coordinates, the
            ends of rays or a "group"; and "t" if they have times. Counts have "expected".
        name: That of the set.
        globe: The globe, if x and y are longitude and latitude.
    """
    values, means = columns["value"], _expected(columns)
    scores, size = (values - means) / columns["sd"], np.sqrt(dot_area(len(values))) + 0.5
    figure, (fitted, placed) = panels(2, width=5.6, height=4.6)
    # Sites that are each read once, as along a track, have no history to draw.
    if "t" in columns and 2 * ((sites := _sites(columns)).max() + 1) <= len(values):
        _draw_in_time(fitted, columns, sites, name)
    else:
        fitted.plot(values, means, "o", ms=0.8 * size)
        fitted.axline((values.mean(),) * 2, slope=1, color="black", linewidth=0.8)
        fitted.set(xlabel="reading", ylabel="posterior mean", title=literal(name))
    placed.set_title(f"residual / sd of the noise, rms {np.sqrt(np.mean(scores**2)):.2g}")
    points, label = places(columns)
    if points.shape[1] == 1:
        placed.plot(points[:, 0], scores, "o", ms=0.8 * size)
        placed.set_xlabel(label or "x")
        if label == "group" and len(scores) <= _MOST_GROUPS:
            placed.set_xticks(points[:, 0], [literal(str(each)) for each in columns["group"]])
        return figure
    # The largest residuals are drawn last, so that they show.
    order = np.argsort(np.abs(scores))
    colours: dict[str, Any] = {"cmap": "coolwarm", "norm": Normalize(-3, 3)}
    marks: Any
    on_map = globe.wrapped if globe else np.asarray
    if "x1" in columns:
        order = order[-_MOST_RAYS:]
        ends = np.array([[columns[axis + end][order] for axis in "xy"] for end in "12"])
        segments = list(np.stack([on_map(each.T) for each in ends], axis=1))
        placed.add_collection(LineCollection(segments, linewidths=size / 2.5, colors="0.4"))
        lines = LineCollection(segments, linewidths=size / 3.5, **colours)
        lines.set_array(scores[order])
        marks = placed.add_collection(lines)
        placed.autoscale()
    else:
        x, y = on_map(points[order, :2]).T
        marks = placed.scatter(x, y, 1.5 * size**2, scores[order], edgecolors="0.4", **colours)
    figure.colorbar(marks, ax=placed, extend="both")
    sides = (np.ptp(limits) for limits in (placed.get_xlim(), placed.get_ylim()))
    along = " (seen along z)" * (points.shape[1] == 3)
    across, up = ("longitude", "latitude") if globe else (f"x{along}", "y")
    placed.set(xlabel=across, ylabel=up, box_aspect=map_shape(*sides))
    placed.grid(False)
    return figure


def places(columns: Columns) -> tuple[NDArray, str]:
    """Coordinates by which to show the readings of a table, and their name unless that is x, y, z.

    They are the times if there are any, the middles of rays, or else the points.
    """
    if "t" in columns:
        return columns["t"][:, None], "t"
    if "group" in columns:
        return np.arange(1, len(columns["group"]) + 1)[:, None], "group"
    if "x1" in columns:
        axes = [(columns[f"{a}1"] + columns[f"{a}2"]) / 2 for a in "xyz" if f"{a}1" in columns]
    else:
        axes = [columns[axis] for axis in "xyz" if axis in columns]
    return np.column_stack(axes), ""


def _expected(columns: Columns) -> NDArray:
    return columns.get("expected", columns["state_mean"])


def _sites(columns: Columns) -> NDArray:
    """For each reading a number from 0, which those that differ only in their time share."""
    codes = [np.unique(columns[key], return_inverse=True)[1] for key in _OF_SITE if key in columns]
    return np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].ravel()


def _draw_in_time(panel: Axes, columns: Columns, sites: NDArray, name: str) -> None:
    """The readings of some sites as dots, each with a line through their posterior means."""
    count, times = sites.max() + 1, columns["t"]
    shown = np.unique(np.linspace(0, count - 1, _MOST_SITES).round().astype(int))
    for number, site in enumerate(shown):
        rows = np.flatnonzero(sites == site)
        rows, colour = rows[np.argsort(times[rows])], f"C{number}"
        panel.plot(times[rows], columns["value"][rows], ".", ms=4, color=colour)
        style = "-" if len(rows) > 1 else "_"
        panel.plot(times[rows], _expected(columns)[rows], style, linewidth=1, color=colour)
    some = f", {len(shown)} of {count:,} sites" * (len(shown) < int(count))
    panel.set(xlabel="t", ylabel="readings, and their posterior means", title=literal(name) + some)
