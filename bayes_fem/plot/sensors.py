"""Matplotlib figures about sensors: their leave-one-out errors, and where to put more."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from scipy.special import ndtri

from bayes_fem.fem.globe import Globe
from bayes_fem.plot.annotations import literal
from bayes_fem.plot.figures import dot_area, panels
from bayes_fem.plot.view import View, map_shape

if TYPE_CHECKING:
    from bayes_fem.learning import Design

_MOST_ERROR_BARS, _MOST_NUMBERED = 500, 40


def leave_one_out(
    points: NDArray, columns: Mapping[str, NDArray], globe: Globe | None = None
) -> Figure:
    """Plot leave-one-out predictions against readings, a Q-Q plot, and residuals by place.

    Args:
        points: The sensors, of shape (J, dim).
        columns: The columns of loo.csv: value, prediction, residual, std and standardised.
        globe: The globe, if the points are longitudes and latitudes.
    """
    values, scores = columns["value"], columns["standardised"]
    points = globe.wrapped(points) if globe else points
    figure, (against, ranked, placed) = panels(3, width=4.8, height=4.4)
    size = np.sqrt(dot_area(len(values))) + 0.5
    bars = columns["std"] if len(values) <= _MOST_ERROR_BARS else None
    against.errorbar(values, columns["prediction"], bars, fmt="o", ms=size * 0.8, ecolor="0.8")
    against.axline((values.mean(),) * 2, slope=1, color="black", linewidth=0.8)
    rmse = np.sqrt(np.mean(columns["residual"] ** 2))
    against.set(xlabel="reading", ylabel="prediction from the others, ± sd")
    against.set_title(f"leave-one-out RMSE {rmse:.4g}")

    quantiles = ndtri((np.arange(len(scores)) + 0.5) / len(scores))
    ranked.plot(quantiles, np.sort(scores), "o", ms=size * 0.8)
    ranked.axline((0, 0), slope=1, color="black", linewidth=0.8)
    ranked.set(
        xlabel="normal quantile", ylabel="residual / sd", title="on the line if the sd is right"
    )

    placed.set_title("residual / sd")
    if points.shape[1] == 1:
        placed.plot(points[:, 0], scores, "o", ms=size)
        placed.set_xlabel("x")
        return figure
    colours: dict[str, Any] = {"c": scores, "cmap": "coolwarm", "norm": Normalize(-3, 3)}
    dots = placed.scatter(
        points[:, 0], points[:, 1], size**2 * 1.5, edgecolors="0.4", lw=size / 15, **colours
    )
    figure.colorbar(dots, ax=placed, extend="both")
    _label_map(placed, points, globe)
    return figure


def densities(curves: Mapping[str, tuple[NDArray, NDArray]]) -> Figure:
    """Plot the posterior density of the logarithm of each hyperparameter.

    `curves` gives for each name an ascending grid of values, and the ordinary density on it.
    """
    figure, axes = panels(len(curves), height=3.5)
    for panel, (name, (x, density)) in zip(axes, curves.items(), strict=True):
        panel.semilogx(x, x * density)
        if x[-1] < 10 * x[0]:
            panel.set_xscale("linear")
        panel.set(xlabel=name, ylabel="posterior density of the logarithm", ylim=(0, None))
    return figure


def design_map(
    design: "Design", candidates: NDArray, existing: NDArray | None, domain: View | None, goal: str
) -> Figure:
    """Map the gain of one more sensor before and after a design, and plot the variance left.

    Args:
        design: The chosen sensors and their gains.
        candidates: The possible places, of shape (K, dim).
        existing: The earlier sensors, of shape (J, dim), or None.
        domain: The result of `plot.fields.silhouette` to draw behind the map, or None.
        goal: The name of the variance that is reduced.
    """
    chosen, globe = design.points, domain.layout.globe if domain else None
    if globe:
        chosen, candidates = globe.wrapped(chosen), globe.wrapped(candidates)
        existing = None if existing is None else globe.wrapped(existing)
    figure, (before, after, progress) = panels(3, width=5.4, height=4.6)
    for panel, gains, when in (
        (before, design.first_gains, "now"),
        (after, design.last_gains, "after the new ones"),
    ):
        panel.set_title(f"gain of one more sensor, {when}")
        if candidates.shape[1] == 1:
            _draw_on_line(panel, candidates[:, 0], gains, chosen, existing)
            continue
        if domain is not None:
            x, y = domain.axes.values()
            panel.contourf(x, y, domain.images["domain"].T, [0.5, 1.5], colors="0.35")
        # In 3D the best of the candidates above each other is drawn last.
        order, area = np.argsort(gains), 10 * dot_area(len(gains) // 2)
        x, y = candidates[order].T[:2]
        dots = panel.scatter(x, y, area, gains[order], marker="s", vmin=0, lw=0)
        _draw_sensors(panel, chosen, existing)
        _label_map(panel, candidates, globe)
        figure.colorbar(dots, cax=panel.inset_axes((1.03, 0, 0.04, 1)), format="{x:g}")
    figure.legend(*before.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    progress.plot([design.variance.value, *design.remaining], "o-", ms=4)
    progress.set(xlabel="sensors added", title=literal(goal))
    progress.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _draw_on_line(
    panel: Axes, x: NDArray, gains: NDArray, chosen: NDArray, existing: NDArray | None
) -> None:
    def on_axis(points: NDArray) -> NDArray:
        return np.column_stack([points[:, 0], np.zeros(len(points))])

    panel.plot(np.sort(x), gains[np.argsort(x)], ".-", ms=3, zorder=0.5)
    _draw_sensors(panel, on_axis(chosen), None if existing is None else on_axis(existing))
    panel.set_xlabel("x")


def _draw_sensors(panel: Axes, chosen: NDArray, existing: NDArray | None) -> None:
    if existing is not None:
        (x, y), area = existing.T[:2], dot_area(len(existing)) * 0.7
        panel.scatter(x, y, area, "white", edgecolors="black", lw=0.5, label="existing")
    is_numbered = len(chosen) <= _MOST_NUMBERED
    (x, y), area = chosen.T[:2], 150 if is_numbered else dot_area(len(chosen))
    panel.scatter(x, y, area, "C3", edgecolors="white", label="new", clip_on=False)
    for number, place in enumerate(chosen[:, :2] if is_numbered else (), 1):
        panel.annotate(str(number), place, color="white", size=7, ha="center", va="center_baseline")


def _label_map(panel: Axes, points: NDArray, globe: Globe | None) -> None:
    across, up = "x" + " (seen along z)" * (points.shape[1] == 3), "y"
    width, height = (np.ptp(limits) for limits in (panel.get_xlim(), panel.get_ylim()))
    if globe:
        across, up = "longitude", "latitude"
        width *= np.cos(np.radians(np.mean(panel.get_ylim())))
    panel.set(xlabel=across, ylabel=up, box_aspect=map_shape(width, height))
    panel.locator_params(nbins=4)
    panel.grid(False)
