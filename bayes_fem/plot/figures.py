"""Matplotlib figures of sampled fields. Nothing here knows about meshes or ranks."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import Locator, LogLocator, MaxNLocator
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.plot.view import BAND_ENDS, View

_TITLES = {
    "mean": "posterior mean",
    "state": "state A⁻¹m",
    "std": "posterior sd",
    "state_std": "sd of the state",
    "prediction": "prediction, with the trend",
    "prediction_std": "sd of the prediction",
    "residual": "residual, without the trend",
    "residual_std": "sd of the residual",
    "readings": "readings",
    "error": "mean − truth",
    "sample_0": "posterior sample",
}
_SAMPLE_LINE: dict[str, Any] = {"color": "C1", "linewidth": 0.5, "alpha": 0.7, "zorder": 1.5}
_LINES: dict[str, dict[str, Any]] = {
    "truth": {"color": "black", "linestyle": "--", "linewidth": 1.2},
    "data": {"color": "0.7", "linewidth": 0.7, "zorder": 1},
}
_SUFFIXES = ".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"
_LABEL_BOX = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
_LEAST_LOGARITHMIC = 10
_DARKEST_SHADOW = 0.4
_PANEL_INCHES = 4.0
# Around each map, in inches: room for its labels, its title and its colour bar.
_LEFT, _RIGHT, _BELOW, _ABOVE = 1.0, 1.3, 0.6, 0.5
_DOTS_PER_INCH = 100
# A map more elongated than this is stretched, since little could be seen at true scale.
_LONGEST_TRUE_ASPECT = 5.0
# Sensors this close to a slice, as a fraction of the picture's extent across it, are drawn on it.
_SLICE_THICKNESS = 0.05
# More sensors than this would hide the map, so a random subset is drawn.
_MOST_SENSORS_DRAWN = 10_000


def titles(level: float | None, threshold: float | None) -> dict[str, str]:
    """Return the usual title of each field, given the band's level and the threshold if known."""
    band = "credible band" if level is None else f"{100 * level:g}% band"
    above = "the threshold" if threshold is None else f"{threshold:g}"
    chances = {
        "exceedance": f"probability of u > {above}",
        "prediction_exceedance": f"probability of a value > {above}",
    }
    return _TITLES | {"band": band} | chances


def curves(
    views: Sequence[View],
    sensors: NDArray | None,
    readings: NDArray | None,
    titles: dict[str, str],
    may_be_log: bool = False,
) -> Figure:
    """Draw 1D fields, with one panel for each group of fields that share a scale.

    Args:
        views: Exactly one view, with the sampled fields.
        sensors: Their positions, of shape (J, 1) or (J, 3), or None.
        readings: The value at each sensor, or None.
        titles: The label of each field, by name.
        may_be_log: Whether fields that are positive and span decades get a logarithmic scale.
    """
    (view,) = views
    sensors = _placed(view, sensors)
    groups = _comparable(view.images)
    heights = [3.2 if leader == _unknown(view.images) else 1.9 for leader in groups]
    figure = Figure((8, sum(heights) + 0.5), dpi=_DOTS_PER_INCH, layout="constrained")
    axes = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (leader, names) in zip(axes, groups.items(), strict=True):
        for name in names:
            _draw_curve(panel, view, name, titles)
        if sensors is not None and readings is not None and leader == _observed(view.images):
            panel.plot(sensors[:, 0], readings, ".", color="C1", label=titles["readings"], zorder=1)
        if may_be_log and spans_decades(*_limits([view.images[name] for name in names])):
            panel.set_yscale("log")
        panel.margins(x=0)
        panel.grid(alpha=0.3)
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
    axes[-1].set_xlabel(view.layout.labels[0])
    return figure


def maps(
    views: Sequence[View],
    sensors: NDArray | None,
    readings: NDArray | None,
    titles: dict[str, str],
    may_be_log: bool = False,
) -> Figure:
    """Draw fields as colour maps, with one panel for each field and view.

    Args:
        views: One view of a 2D mesh, or several slices or sides, which get a row for each field.
        sensors: Points to mark, of shape (J, dim), or None.
        readings: The value at each sensor, which colours its mark, or None.
        titles: The title of each field, by name.
        may_be_log: As for `curves`.
    """
    groups = _comparable(views[0].images)
    count = len(views[0].images)
    columns = len(views) if len(views) > 1 else min(count, 3 if count > 4 else 2)
    height = _PANEL_INCHES * min(max(map(_aspect, views)), 1.5 if len(views) == 1 else 0.8)
    figure, grid = _grid_of_maps(count * len(views), columns, height, share_y=len(views) == 1)
    for leader, names in groups.items():
        # Noise would flatten everything else, so the data do not set the scale.
        scaled_by = [name for name in names if name != "data"] or names
        low, high = _limits([view.images[name] for view in views for name in scaled_by])
        is_log = may_be_log and spans_decades(low, high)
        colours = (
            {"cmap": "viridis", "norm": LogNorm(low, high)}
            if is_log
            else _colours(leader, low, high)
        )
        for name in names:
            for view in views:
                panel = next(grid)
                image = _draw_map(panel, view, name, _title(name, titles), colours)
                marks = _placed(view, sensors)
                if marks is not None and name == leader and not name.endswith("exceedance"):
                    observed = name == _observed(view.images)
                    shown = _shown_on(view, views, marks)
                    values = readings[shown] if observed and readings is not None else None
                    _draw_sensors(panel, view, marks[shown], values, colours)
            bar = panel.inset_axes((1.04, 0, 0.04, 1))
            extend = "neither" if name in scaled_by else "both"
            ticks: Locator = MaxNLocator(5, steps=[1, 2, 5, 10])
            if is_log:
                ticks = LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,))
            figure.colorbar(image, cax=bar, extend=extend, format="{x:g}", ticks=ticks)
            bar.minorticks_off()
    return figure


def panels(
    columns: int, rows: int = 1, width: float = 5.0, height: float = 4.0
) -> tuple[Figure, Sequence[Axes]]:
    """Create a figure with a grid of panels, each `width` by `height` inches.

    Returns:
        The figure, and its axes row by row.
    """
    figure = Figure((width * columns, height * rows), dpi=90, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.grid(alpha=0.3)
    return figure, axes


def save(figure: Figure, path: str | PathLike[str]) -> None:
    """Write the figure in the format that the suffix of `path` names."""
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"{path}: the name of a picture must end in one of {', '.join(_SUFFIXES)}")
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise InputError(f"{path}: a picture needs the name of a file, in a folder that exists")
    if suffix == ".png":
        save_png(figure, path)
    else:
        figure.savefig(path, format=suffix[1:])


def save_png(figure: Figure, path: str | PathLike[str]) -> None:
    """Write the figure as a PNG file, faster than `savefig` does. Call it on one rank."""
    # `savefig` would draw everything twice, once for the layout.
    FigureCanvasAgg(figure).print_png(path, pil_kwargs={"compress_level": 3})


def literal(text: str) -> str:
    """Escape a user's text, so that Matplotlib does not read it as a formula."""
    return text.replace("$", r"\$")


def spans_decades(low: float, high: float) -> bool:
    """Return whether values between these limits are better shown on a logarithmic scale."""
    return 0 < low * _LEAST_LOGARITHMIC < high


def dot_area(count: int) -> float:
    """Return a marker area, in points², that keeps `count` dots from hiding a map."""
    return float(np.clip(3000 / max(count, 1), 1, 30))


def map_shape(width: float, height: float) -> float:
    """Return a panel's height over its width for a map of these sides, limited to 1/5 to 5."""
    return float(np.clip(height / width, 1 / _LONGEST_TRUE_ASPECT, _LONGEST_TRUE_ASPECT))


def _grid_of_maps(
    count: int, columns: int, height: float, share_y: bool
) -> tuple[Figure, Iterator[Axes]]:
    """The maps of a column share their x axis. A layout engine would take longer than drawing."""
    rows, first_left = -(-count // columns), _LEFT * share_y
    across, down = _LEFT - first_left + _PANEL_INCHES + _RIGHT, height + _ABOVE
    size = np.array([first_left + columns * across, _BELOW + rows * down])
    figure, grid = Figure(tuple(size), dpi=_DOTS_PER_INCH), []
    for number in range(count):
        row, column = divmod(number, columns)
        corner = _LEFT + column * across, size[1] - (row + 1) * down
        panel = figure.add_axes((*(corner / size), *((_PANEL_INCHES, height) / size)))
        panel.xaxis.set_visible(number + columns >= count)
        panel.yaxis.set_visible(column == 0 or not share_y)
        grid.append(panel)
    return figure, iter(grid)


def _title(name: str, titles: dict[str, str]) -> str:
    return titles.get(name, literal(name))


def _observed(names: Iterable[str]) -> str:
    """The field that the data are noisy values of."""
    return next((name for name in ("prediction", "state") if name in names), _unknown(names))


def _unknown(names: Iterable[str]) -> str:
    """The field that the samples vary around."""
    return "residual" if "residual" in names and "mean" not in names else "mean"


def _is_sample(name: str) -> bool:
    return name.startswith("sample_")


def _comparable(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the fields that share a scale, under the name of each group's main field."""
    leaders = {"truth": "mean", "data": _observed(names)} | BAND_ENDS
    leaders |= dict.fromkeys(filter(_is_sample, names), _unknown(names))
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(leaders.get(name, name), []).append(name)
    return groups


def _limits(images: Sequence[NDArray]) -> tuple[float, float]:
    values = np.concatenate([image[np.isfinite(image)] for image in images])
    return (values.min(), values.max()) if values.size else (0.0, 1.0)


def _colours(name: str, low: float, high: float) -> dict[str, Any]:
    """Diverging colours around zero if both signs matter, else sequential ones."""
    if name.endswith("exceedance"):
        return {"cmap": "cividis", "norm": Normalize(0, 1)}
    largest = max(-low, high)
    if name in ("std", "state_std", "prediction_std", "residual_std"):
        return {"cmap": "magma", "norm": Normalize(0, high)}
    if name == "error" or min(-low, high) > 0.25 * largest:
        return {"cmap": "coolwarm", "norm": Normalize(-largest, largest)}
    return {"cmap": "viridis", "norm": Normalize(low, high)}


def _aspect(view: View) -> float:
    width, height = (np.ptp(centres) for centres in view.axes.values())
    return map_shape(view.layout.shrinkage * width, height)


def _placed(view: View, sensors: NDArray | None) -> NDArray | None:
    """The sensors in the coordinates of a view."""
    return sensors if sensors is None or view.layout.sensors is None else view.layout.sensors


def _edges(centres: NDArray) -> tuple[float, float]:
    half_pixel = (centres[1] - centres[0]) / 2
    return centres[0] - half_pixel, centres[-1] + half_pixel


def _other_end(name: str) -> str:
    """Return the name of the opposite end of a credible band, as "upper" for "lower"."""
    return name[:-5] + ("upper" if name.endswith("lower") else "lower")


def _draw_curve(panel: Axes, view: View, name: str, titles: dict[str, str]) -> None:
    x, values = view.axes[0], view.images[name]
    if _is_sample(name):
        panel.plot(x, values, label="samples" if name == "sample_0" else None, **_SAMPLE_LINE)
    elif name not in BAND_ENDS or _other_end(name) not in view.images:
        panel.plot(x, values, label=_title(name, titles), **_LINES.get(name, {}))
    elif name.endswith("lower"):
        upper = view.images[_other_end(name)]
        panel.fill_between(
            x, values, upper, color="C0", alpha=0.25, linewidth=0, label=titles["band"]
        )


def _draw_map(panel: Axes, view: View, name: str, title: str, colours: dict[str, Any]) -> AxesImage:
    (across, x), (up, y) = view.axes.items()
    extent = (*_edges(x), *_edges(y))
    image = panel.imshow(
        view.images[name].T,
        origin="lower",
        extent=extent,
        aspect="auto",
        interpolation="nearest",
        interpolation_stage="data",
        **colours,
    )
    cuts = [f"{'xyz'[axis]} = {position:.4g}" for axis, position in view.fixed.items()]
    # Without a height, Matplotlib measures all the labels to find one.
    panel.set_title(", ".join(filter(None, [title, *cuts, view.layout.caption])), y=1)
    labels = view.layout.labels
    panel.set(xlabel=labels[across], ylabel=labels[up], box_aspect=_aspect(view))
    panel.locator_params(nbins=5)
    # Maps share their axes, so sensors beyond the picture must not move them.
    panel.autoscale(False)
    if view.heights is not None:
        panel.imshow(_shadow(view.heights, x, y), origin="lower", extent=extent, aspect="auto")
        panel.set_axis_off()
    for label, line in view.layout.lines.items():
        panel.plot(*line[1:].T, color="0.3", linewidth=0.4)
        panel.annotate(label, line[0], size=6, ha="center", va="center", bbox=_LABEL_BOX)
    return image


def _shadow(heights: NDArray, x: NDArray, y: NDArray) -> NDArray:
    """A black image, more opaque where the surface turns away from a light, to show its shape."""
    across, up = np.gradient(heights, x, y)
    lit = (0.3 * across - 0.3 * up + 0.9) / np.sqrt(1 + across**2 + up**2)
    opacity = _DARKEST_SHADOW * np.nan_to_num(1 - lit).clip(0, 1)
    return np.pad(opacity.T[..., None], [(0, 0), (0, 0), (3, 0)])


def _shown_on(view: View, views: Sequence[View], sensors: NDArray) -> NDArray:
    """The indices of the sensors to draw on one of the `views`, in the order of drawing.

    A slice shows, for each of its pixels, only the sensor nearest to it, and only if that is near.
    """
    shown = np.random.default_rng(0).permutation(len(sensors))
    extents = {axis: np.ptp(at) for each in views for axis, at in each.axes.items()}
    for axis, position in view.fixed.items():
        gaps = np.abs(sensors[:, axis] - position)
        shown = shown[gaps[shown] <= _SLICE_THICKNESS * extents.get(axis, min(extents.values()))]
        shown = shown[np.argsort(gaps[shown], kind="stable")]
        pixels = [np.searchsorted(at, sensors[shown, along]) for along, at in view.axes.items()]
        shown = shown[np.sort(np.unique(pixels, axis=1, return_index=True)[1])]
    if view.heights is not None:
        thickness = _SLICE_THICKNESS * min(np.ptp(at) for at in view.axes.values())
        under = (np.searchsorted(at[:-1], sensors[shown, axis]) for axis, at in view.axes.items())
        shown = shown[sensors[shown, 2] >= view.heights[*under] - thickness]
    # Where marks overlap, as those of a slanting borehole do, the nearest comes out on top.
    return shown[:_MOST_SENSORS_DRAWN][::-1]


def _draw_sensors(
    panel: Axes, view: View, sensors: NDArray, readings: NDArray | None, colours: dict[str, Any]
) -> None:
    """Dots, or discs in the colour of their readings."""
    x, y = (sensors[:, axis] for axis in view.axes)
    area = dot_area(len(x))
    ink = "black" if colours["cmap"] == "coolwarm" else "white"
    if readings is None:
        panel.scatter(x, y, s=area / 5, color=ink, linewidths=0)
    else:
        panel.scatter(x, y, s=area, c=readings, edgecolors=ink, lw=area / 60, **colours)
