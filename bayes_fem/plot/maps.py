"""Fields as colour maps: of a plane domain, of the globe, or of the views of a surface or solid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from bayes_fem.plot.annotations import Annotations, comparable, is_sample, is_sd, observed
from bayes_fem.plot.figures import Sheet, dot_area
from bayes_fem.plot.scales import Scale, scale_of
from bayes_fem.plot.shading import Shading
from bayes_fem.plot.view import View

# In inches: the width of a map that stands alone, of one among several views, and of a body.
_ALONE, _AMONG, _BODY = 3.8, 2.6, 3.5
# In inches: the room for the labels of the axes, for a title, and for a colour bar with its labels.
_LEFT, _BELOW, _ABOVE, _BAR = 1.05, 0.55, 0.4, 0.9
_GAP, _NARROWEST, _KEY = 0.2, 2.9, 0.3
_LABEL_BOX = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
# Sensors this close to a slice, as a fraction of the picture's extent across it, are drawn on it.
_SLICE_THICKNESS = 0.05
# More readings than the first number would hide a map, and get a panel of their own. More sensors
# than the second are shown only there, and of more than the third a random subset is drawn.
_MOST_ON_MAP, _MOST_MARKED, _MOST_DRAWN = 400, 2000, 30_000


def draw_maps(sheet: Sheet, views: Sequence[View], notes: Annotations) -> None:
    """Add a panel for each field and view.

    Args:
        views: One view of a plane domain; or several slices, sides or times, which get a row for
            each field.
    """
    maps = _Maps(views, notes)
    if len(views) == 1:
        maps.in_grid(sheet)
    else:
        maps.in_rows(sheet)


class _Maps:
    def __init__(self, views: Sequence[View], notes: Annotations) -> None:
        self._views, self._notes, self._fields = views, notes, list(views[0].images)
        self._shadings = [None if view.heights is None else Shading(view) for view in views]
        marks = [notes.placed(view) for view in views]
        self._shown = [
            np.zeros(0, int) if x is None else _shown_on(view, views, x)
            for view, x in zip(views, marks, strict=True)
        ]
        self._count = max(map(len, self._shown))
        # For each panel's field, its scale and its marks: "readings", "sensors" or none.
        self._panels: dict[str, tuple[Scale, str]] = {}
        for leader, names in comparable(self._fields).items():
            # Noise would flatten everything else, so the data do not set the scale.
            scaled_by = [name for name in names if name != "data"] or names
            images = [view.images[name] for view in views for name in scaled_by]
            scale = scale_of(leader, images, notes.may_be_log)
            self._panels |= {name: (scale, self._marks_on(name, leader)) for name in names}
            is_read = leader == observed(self._fields) and notes.readings is not None
            if is_read and self._count > _MOST_ON_MAP:
                self._panels["readings"] = scale, "readings"

    def in_grid(self, sheet: Sheet) -> None:
        count, aspect = len(self._panels), self._views[0].aspect
        columns = min(count, 2 if count == 4 or aspect < 0.3 else 3)
        width = min(_ALONE * (1.35 if aspect < 0.6 and columns < 3 else 1), 1.15 * _ALONE / aspect)
        height, pitch = width * aspect, max(width + _BAR + _GAP, _NARROWEST + _GAP)
        for number, name in enumerate(self._panels):
            column = number % columns
            left = _LEFT + column * pitch
            panel = self._draw(sheet.panel(left, _ABOVE, width, height), 0, name)
            title = self._title(name, self._caption(self._views[0]))
            panel.set_title(title, size=min(11, 150 * pitch / max(len(title), 1)), y=1, loc="left")
            _hide_labels(panel, across=number + columns < count, up=column > 0)
            self._draw_bar(sheet, name, left + width, _ABOVE, height)
            if column == columns - 1 or number == count - 1:
                sheet.end_row(_LEFT + columns * pitch - _GAP, _ABOVE + height)
        self._end(sheet)

    def in_rows(self, sheet: Sheet) -> None:
        views, above = self._views, _ABOVE + 0.25
        is_large = [
            view.heights is not None and (len(views) < 3 or views[1].fixed) for view in views
        ]
        sizes = [_BODY if each else _AMONG for each in is_large]
        widths = [size * min(1 / x.aspect, 1.1) for size, x in zip(sizes, views, strict=True)]
        height = max(width * view.aspect for width, view in zip(widths, views, strict=True))
        is_alike = [False] + [x.fixed == views[0].fixed for x in views[1:]]
        for row, name in enumerate(self._panels, 1):
            right = 0.0
            for index, (view, width) in enumerate(zip(views, widths, strict=True)):
                has_labels = view.heights is None and not is_alike[index]
                left, own = right + (_LEFT - 0.1 if has_labels else 0.4), width * view.aspect
                panel = sheet.panel(left, above + (height - own) / 2, width, own)
                self._draw(panel, index, name).set_title(self._caption(view), size=9, y=1)
                _hide_labels(panel, across=row < len(self._panels), up=not has_labels)
                if not index:
                    up = 1 + ((height - own) / 2 + 0.32) / own
                    panel.text(0, up, self._title(name), size=12, transform=panel.transAxes)
                right = left + max(width, 1.0)
            tall = min(height, _AMONG)
            self._draw_bar(sheet, name, right, above + (height - tall) / 2, tall)
            sheet.end_row(right + _BAR, above + height)
        self._end(sheet)

    def _marks_on(self, name: str, leader: str) -> str:
        if name != leader or name.endswith("exceedance") or is_sample(name) or not self._count:
            return ""
        if name == observed(self._fields) and self._notes.readings is not None:
            return "readings" if self._count <= _MOST_ON_MAP else ""
        is_sparse = self._count <= _MOST_MARKED or (is_sd(name) and self._notes.readings is None)
        return "sensors" if is_sparse else ""

    def _title(self, name: str, caption: str = "") -> str:
        variable, statistic = self._notes.variable(name, self._fields), self._notes.statistic(name)
        return ", ".join(filter(None, [": ".join(filter(None, [variable, statistic])), caption]))

    def _caption(self, view: View) -> str:
        cuts = [f"{'xyz'[axis]} = {_rounded(view, axis, self._views)}" for axis in view.fixed]
        return ", ".join(filter(None, [*cuts, view.layout.caption]))

    def _draw(self, panel: Axes, index: int, name: str) -> Axes:
        view, (scale, marks) = self._views[index], self._panels[name]
        (across, x), (up, y) = view.axes.items()
        if name == "readings":
            inside = np.isfinite(view.images[self._fields[0]])[..., None]
            colours = inside * np.array([0.85, 0.85, 0.85, 1])
        else:
            colours = scale.colours(view.images[name])
        if shading := self._shadings[index]:
            colours = shading(colours)
            panel.set_axis_off()
        elif not colours[..., 3].all():
            inside = colours[..., 3].T
            panel.contour(x, y, inside, [0.5], colors="0.25", linewidths=0.5)
        pixels = (255 * colours.transpose(1, 0, 2)).round().astype(np.uint8)
        panel.imshow(pixels, origin="lower", extent=view.extent, aspect="auto")
        panel.set(xlabel=self._notes.axis(view, across), ylabel=self._notes.axis(view, up))
        steps = [1, 1.5, 3, 6, 9, 10] if view.layout.globe else [1, 2, 5, 10]
        panel.locator_params(nbins=int(np.clip(8 * view.aspect, 2, 6)), steps=steps)
        most = 5 if len(self._views) == 1 and np.abs(x).max() < 1e4 else 4
        panel.locator_params("x", nbins=int(np.clip(most / view.aspect, 1, most)))
        panel.ticklabel_format(scilimits=(-5, 8), useOffset=False)
        panel.tick_params(labelsize=9)
        # Sensors beyond the picture must not move its axes.
        panel.autoscale(False)
        for label, line in view.layout.lines.items():
            panel.plot(*line[1:].T, color="0.3", linewidth=0.5, clip_on=not shading)
            size, box = (8, None) if shading else (6, _LABEL_BOX)
            panel.text(line[0, 0], line[0, 1], label, size=size, ha="center", va="center", bbox=box)
        if marks and (sensors := self._notes.placed(view)) is not None:
            self._draw_sensors(panel, view, sensors, self._shown[index], name)
        return panel

    def _draw_sensors(
        self, panel: Axes, view: View, sensors: NDArray, shown: NDArray, name: str
    ) -> None:
        """Discs in the colours of their readings, or white ones. A rim sets off either."""
        (x, y), (scale, marks) = (sensors[shown, axis] for axis in view.axes), self._panels[name]
        area, has_rim = (
            dot_area(self._count) * (1.7 if self._count <= 30 else 1),
            self._count <= _MOST_MARKED,
        )
        style: dict[str, Any] = {"clip_on": False, "rasterized": not has_rim, "zorder": 3}
        ends = np.reshape(view.extent, (2, 2))
        offsets = np.abs(np.column_stack([x, y]) - ends.mean(axis=1))
        within = (offsets <= 0.51 * np.ptp(ends, axis=1)).all(axis=1)
        x, y = x[within], y[within]
        if marks == "sensors":
            rim = min(0.6, area / 20 + 0.15) * has_rim
            panel.scatter(x, y, area / 2.7 + 1, "white", edgecolors="black", lw=rim, **style)
            return
        assert self._notes.readings is not None
        style |= {"c": self._notes.readings[shown][within], "cmap": scale.cmap, "norm": scale.norm}
        if name == "readings":
            panel.scatter(x, y, 3.5 * area, lw=0, **style)
        else:
            halo = [withStroke(linewidth=0.6 + min(area, 30) / 20, foreground="white")]
            panel.scatter(x, y, area, edgecolors="black", lw=0.5, path_effects=halo, **style)

    def _draw_bar(self, sheet: Sheet, name: str, right: float, down: float, height: float) -> None:
        scale, marks = self._panels[name]
        # The bars of fields that share a scale should look alike.
        alike = [x for x, (own, _) in self._panels.items() if own is scale and x != "readings"]
        shown = [view.images[each] for view in self._views for each in alike]
        if marks == "readings" and self._notes.readings is not None:
            shown.append(self._notes.readings)
        scale.draw_bar(sheet.panel(right + 0.12, down, 0.14, height), shown, height)

    def _end(self, sheet: Sheet) -> None:
        """Leave room for the last labels, and explain the marks below them."""
        sheet.end_row(0, _BELOW if any(view.heights is None for view in self._views) else 0.25)
        kinds = {marks for name, (_, marks) in self._panels.items() if name != "readings"} - {""}
        if not kinds or self._notes.sensors is None:
            return
        count = len(self._notes.sensors)
        sensors = f"{count:,} sensor{'s' * (count != 1)}"
        readings = f"{self._notes.statistic('readings')}, on the scale of the map"
        if any(view.fixed for view in self._views):
            sensors += " (those in view or near a slice)"
        entries = {
            "sensors": (sensors, "white", 3.8),
            "readings": (readings if len(kinds) > 1 else f"{sensors}: {readings}", "#21918c", 6),
        }
        handles = [
            Line2D([], [], ls="", marker="o", mec="black", mew=0.6, label=text, mfc=face, ms=size)
            for kind, (text, face, size) in entries.items()
            if kind in kinds
        ]
        key = sheet.panel(_LEFT - 0.2, 0, 1, _KEY)
        key.set_axis_off()
        options: dict[str, Any] = {"frameon": False, "fontsize": 9, "handletextpad": 0.1}
        key.legend(handles=handles, loc="center left", ncols=2, **options)
        sheet.end_row(0, _KEY)


def _hide_labels(panel: Axes, across: bool, up: bool) -> None:
    panel.xaxis.set_visible(not across)
    panel.yaxis.set_visible(not up)


def _extent_along(axis: int, view: View, views: Sequence[View]) -> float:
    """The extent of the picture along an axis that a slice holds fixed."""
    extents = {k: np.ptp(at) for each in views if each.fixed for k, at in each.axes.items()}
    return float(extents.get(axis, min(extents.values())))


def _rounded(view: View, axis: int, views: Sequence[View]) -> str:
    """The position of a slice, to about a thousandth of the picture's extent."""
    digits = 2 - int(np.floor(np.log10(_extent_along(axis, view, views))))
    return f"{round(view.fixed[axis], digits) + 0.0:.12g}"


def _shown_on(view: View, views: Sequence[View], sensors: NDArray) -> NDArray:
    """The indices of the sensors to draw on one of the `views`, in the order of drawing.

    A slice shows, for each of its pixels, only the sensor nearest to it, and only if that is near.
    """
    shown = np.random.default_rng(0).permutation(len(sensors))
    for axis, position in view.fixed.items():
        gaps = np.abs(sensors[:, axis] - position)
        shown = shown[gaps[shown] <= _SLICE_THICKNESS * _extent_along(axis, view, views)]
        shown = shown[np.argsort(gaps[shown], kind="stable")]
        pixels = [np.searchsorted(at, sensors[shown, along]) for along, at in view.axes.items()]
        shown = shown[np.sort(np.unique(pixels, axis=1, return_index=True)[1])]
    if view.heights is not None:
        thickness = _SLICE_THICKNESS * min(np.ptp(at) for at in view.axes.values())
        under = (np.searchsorted(at[:-1], sensors[shown, axis]) for axis, at in view.axes.items())
        shown = shown[~(sensors[shown, 2] < view.heights[*under] - thickness)]
    # Where marks overlap, as those of a slanting borehole do, the nearest comes out on top.
    return shown[:_MOST_DRAWN][::-1]
