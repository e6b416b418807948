"""Pictures of a few numbers: their intervals, and their histories."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.plot.annotations import Annotations, is_sample, literal
from bayes_fem.plot.curves import end_panels, legend_above, line_panel
from bayes_fem.plot.figures import Sheet, spans_decades

_MOST_LABELS, _MOST_HISTORIES = 40, 12
_BAND: dict[str, Any] = {"color": "C0", "alpha": 0.25, "linewidth": 0}


def draw_intervals(
    columns: Mapping[str, NDArray], names: Sequence[str], notes: Annotations, sheet: Sheet
) -> None:
    """Add a panel with a line for each of some numbers.

    Args:
        columns: Their "mean", the "lower" and "upper" ends, and any "truth" and samples.
        names: What each number is called.
    """
    places, step = np.arange(len(names)), -(-len(names) // _MOST_LABELS)
    left = float(np.clip(0.45 + 0.085 * max(map(len, names)), 1.0, 3.5))
    height = 0.3 + 0.25 * len(names[::step])
    panel = sheet.panel(left, 0.42, 7.8 - left, height)
    sheet.end_row(8.1, 0.42 + height)
    panel.plot(columns["mean"], places, "o", label=notes.statistic("mean"), zorder=3)
    panel.hlines(places, columns["lower"], columns["upper"], linewidth=2, label=notes.band)
    for name in filter(is_sample, columns):
        panel.plot(columns[name], places, "|C2", label="samples" if name == "sample_0" else None)
    if "truth" in columns:
        panel.plot(columns["truth"], places, "x", color="black", label="truth", zorder=4)
    if notes.may_be_log and spans_decades(columns["lower"].min(), columns["upper"].max()):
        panel.set_xscale("log")
    panel.set_yticks(places[::step], list(map(literal, names))[::step])
    panel.set_ylim(len(names) - 0.5, -0.5)
    panel.grid(alpha=0.3)
    legend_above(panel)
    end_panels(sheet, panel, notes.variable("mean", columns))


def draw_histories(
    times: NDArray,
    curves: Mapping[str, NDArray],
    names: Sequence[str],
    notes: Annotations,
    sheet: Sheet,
) -> None:
    """Add a panel against time for each of some numbers. Only the first 12 are drawn.

    Args:
        curves: The "mean", and any of "std", "lower", "upper", "truth" and samples, each of shape
            (times, numbers).
        names: The title of each number.
    """
    for index, name in enumerate(names[:_MOST_HISTORIES]):
        own = {key: each[:, index] for key, each in curves.items()}
        panel, mean = line_panel(sheet, is_tall=len(names) < 3), own["mean"]
        panel.plot(times, mean, "-" if len(times) > 1 else "o", label=notes.statistic("mean"))
        if "lower" in own:
            panel.fill_between(times, own["lower"], own["upper"], label=notes.band, **_BAND)
        elif "std" in own:
            reach = 2 * own["std"]
            panel.fill_between(times, mean - reach, mean + reach, label="± 2 sd", **_BAND)
        for key in filter(is_sample, own):
            panel.plot(times, own[key], "C2", lw=0.6, label="samples" * (key == "sample_0"))
        if "truth" in own:
            panel.plot(times, own["truth"], "--", color="black", linewidth=1.2, label="truth")
        if name != (variable := notes.labels.get("u", "")):
            box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 2}
            panel.text(0.01, 0.97, literal(name), transform=panel.transAxes, va="top", bbox=box)
        panel.set_ylabel(literal(variable))
        panel.margins(x=0, y=0.1)
        if not index:
            legend_above(panel)
    end_panels(sheet, panel, literal(notes.labels.get("t", "t")))
