"""Fields on a line or a curve, drawn against the distance along it."""

from typing import Any

from matplotlib.axes import Axes

from bayes_fem.plot.annotations import (
    BAND_ENDS,
    Annotations,
    comparable,
    finite_values,
    is_sample,
    is_sd,
    observed,
    unknown,
)
from bayes_fem.plot.figures import Sheet, dot_area, spans_decades
from bayes_fem.plot.view import View

_SAMPLE_LINE: dict[str, Any] = {"color": "C2", "linewidth": 0.6, "alpha": 0.8, "zorder": 1.5}
_LINES: dict[str, dict[str, Any]] = {
    "truth": {"color": "black", "linestyle": "--", "linewidth": 1.2},
    "data": {"color": "0.7", "linewidth": 0.7, "zorder": 1},
}
# In inches: the panels, and the room around them for labels and a legend.
_WIDTH, _TALL, _LOW = 6.8, 2.6, 1.3
_LEFT, _RIGHT, _ABOVE, _BELOW = 1.0, 0.3, 0.42, 0.6
_MOST_TICKS = 300


def draw_curves(sheet: Sheet, view: View, notes: Annotations) -> None:
    """Add a panel for each group of the view's fields that share a scale."""
    names, sensors = list(view.images), notes.placed(view)
    for leader, group in comparable(names).items():
        panel = line_panel(sheet, is_tall=leader == unknown(names))
        for name in group:
            _draw_curve(panel, view, name, notes)
        if sensors is not None and notes.readings is not None and leader == observed(names):
            size, label = 0.8 * dot_area(len(sensors)) ** 0.5 + 0.5, notes.statistic("readings")
            style: dict[str, Any] = {"mec": "black", "mew": 0.5 * (size > 3), "ms": size}
            zorder = 3 if size > 3 else 1
            panel.plot(sensors[:, 0], notes.readings, "oC1", label=label, zorder=zorder, **style)
        elif sensors is not None and len(sensors) <= _MOST_TICKS and leader == unknown(names):
            places, along = (sensors[:, 0], 0 * sensors[:, 0]), panel.get_xaxis_transform()
            panel.plot(*places, "^k", ms=5, transform=along, clip_on=False, label="sensors")
        values = finite_values([view.images[name] for name in group])
        if notes.may_be_log and spans_decades(values.min(), values.max()):
            panel.set_yscale("log")
        elif is_sd(leader) and values.max() > 0:
            panel.set_ylim(0, 1.08 * values.max())
        variable = notes.variable(leader, names)
        is_same_quantity = not is_sd(leader) and not leader.endswith("exceedance")
        panel.set_ylabel(variable if is_same_quantity else "sd" if is_sd(leader) else "probability")
        panel.set_title(view.layout.caption, loc="right", size=10, y=1)
        panel.set_xlim(*view.extent)
        legend_above(panel)
    end_panels(sheet, panel, notes.axis(view, 0))


def line_panel(sheet: Sheet, is_tall: bool = True) -> Axes:
    """Add a row with one wide panel, which has no labels along its x axis until `end_panels`."""
    height = _TALL if is_tall else _LOW
    panel = sheet.panel(_LEFT, _ABOVE, _WIDTH, height)
    sheet.end_row(_LEFT + _WIDTH + _RIGHT, _ABOVE + height)
    panel.grid(alpha=0.3)
    panel.tick_params(labelbottom=False)
    panel.ticklabel_format(scilimits=(-5, 7), useOffset=False)
    return panel


def end_panels(sheet: Sheet, last: Axes, label: str) -> None:
    """Label the x axis below some panels that share it."""
    last.tick_params(labelbottom=True)
    last.set_xlabel(label)
    sheet.end_row(0, _BELOW)


def legend_above(panel: Axes) -> None:
    """Put the legend in one line above a panel."""
    spacing: dict[str, Any] = {"columnspacing": 1.0, "handletextpad": 0.4, "borderaxespad": 0.1}
    panel.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False, fontsize=9, **spacing
    )


def _draw_curve(panel: Axes, view: View, name: str, notes: Annotations) -> None:
    x, values = view.axes[0], view.images[name]
    other_end = name[:-5] + ("upper" if name.endswith("lower") else "lower")
    if is_sample(name):
        panel.plot(x, values, label="samples" if name == "sample_0" else None, **_SAMPLE_LINE)
    elif name not in BAND_ENDS or other_end not in view.images:
        panel.plot(x, values, label=notes.statistic(name), **_LINES.get(name, {}))
    elif name.endswith("lower"):
        upper = view.images[other_end]
        panel.fill_between(x, values, upper, color="C0", alpha=0.25, linewidth=0, label=notes.band)
