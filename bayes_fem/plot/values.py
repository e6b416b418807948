"""Matplotlib figures of a few numbers: their intervals, and their histories."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from bayes_fem.plot.figures import literal, panels, spans_decades

_MOST_LABELS, _MOST_HISTORIES = 40, 12


def intervals(rows: Mapping[str, Mapping[str, float]], title: str, level: float) -> Figure:
    """Plot the "mean" of each named number, its "lower" and "upper" end, and any "truth".

    Numbers that have a "median" are shown by that, and on a logarithmic axis if that suits them.
    """
    first, places = next(iter(rows.values())), np.arange(len(rows))
    columns = {key: np.array([row[key] for row in rows.values()]) for key in first}
    figure, (panel,) = panels(1, width=7, height=1.6 + 0.25 * min(len(rows), _MOST_LABELS))
    panel.hlines(places, columns["lower"], columns["upper"], label=f"{100 * level:g}% interval")
    centre = "median" if "median" in columns else "mean"
    panel.plot(columns[centre], places, "o", label=f"posterior {centre}")
    if centre == "median" and spans_decades(columns["lower"].min(), columns["upper"].max()):
        panel.set_xscale("log")
    if "truth" in columns:
        panel.plot(columns["truth"], places, "x", color="black", label="truth")
    step = -(-len(rows) // _MOST_LABELS)
    panel.set_yticks(places[::step], list(map(literal, rows))[::step])
    panel.set(xlabel=literal(title), ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def histories(
    times: NDArray, curves: Mapping[str, NDArray], names: Sequence[str], level: float
) -> Figure:
    """Plot each of some numbers against time, in a panel of its own. Only the first 12 are drawn.

    Args:
        curves: The "mean", and any of "std", "lower", "upper" and "truth": (times, numbers).
        names: The title of each number.
        level: The probability of the band.
    """
    count = min(len(names), _MOST_HISTORIES)
    columns = 1 if count < 3 else 2 if count < 7 else 3
    figure, axes = panels(columns, -(-count // columns), 8 if columns == 1 else 5, 3.2)
    for index, panel in enumerate(axes[:count]):
        own = {key: each[:, index] for key, each in curves.items()}
        panel.plot(times, own["mean"], "-" if len(times) > 1 else "o", label="posterior mean")
        if "lower" in own:
            band, label = (own["lower"], own["upper"]), f"{100 * level:g}% band"
        elif "std" in own:
            band, label = (own["mean"] - 2 * own["std"], own["mean"] + 2 * own["std"]), "± 2 sd"
        if "std" in own:
            panel.fill_between(times, *band, alpha=0.25, linewidth=0, label=label)
        if "truth" in own:
            panel.plot(times, own["truth"], "--", color="black", linewidth=1.2, label="truth")
        panel.set(xlabel="t", title=literal(names[index]))
        panel.margins(x=0)
    for panel in axes[count:]:
        panel.remove()
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
    return figure
