"""Making and saving Matplotlib figures. Nothing here knows about meshes or ranks."""

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from bayes_fem.errors import InputError

_SUFFIXES = ".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"
_LEAST_LOGARITHMIC = 10
_DOTS_PER_INCH = 120


class Picture(Figure):
    """A Matplotlib figure that shows itself in a notebook, and that pyplot does not keep alive.

    Attributes:
        is_copy: Whether another MPI rank holds the same figure. A copy neither saves nor shows.
    """

    is_copy = False

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Save the figure as any other, unless it is a copy."""
        if not self.is_copy:
            super().savefig(*arguments, **options)

    def show(self, warn: bool = True) -> None:
        """Show the figure in a window, or in the output of a notebook's cell."""
        if not self.is_copy:
            from matplotlib import pyplot

            pyplot.figure(self)
            pyplot.show()

    def _repr_png_(self) -> bytes:
        super().savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


class Sheet:
    """A figure that grows downwards, row by row. All lengths are in inches.

    Panels are placed by their sizes, because a layout engine would take longer than the drawing.
    """

    def __init__(self) -> None:
        self._figure, self._width, self._height = Picture(dpi=_DOTS_PER_INCH), 1.0, 0.0
        self._places: list[tuple[Axes, tuple[float, float, float, float]]] = []

    def panel(self, left: float, down: float, width: float, height: float) -> Axes:
        """A new panel, whose top is `down` from the top of the present row."""
        panel = self._figure.add_axes((0, 0, 1, 1))
        self._places.append((panel, (left, self._height + down + height, width, height)))
        return panel

    def end_row(self, width: float, height: float) -> None:
        """Close the present row, which takes this much room."""
        self._width, self._height = max(self._width, width), self._height + height

    def figure(self) -> Picture:
        """The finished figure."""
        self._figure.set_size_inches(size := (self._width, self._height))
        for panel, (left, bottom, width, height) in self._places:
            place = np.array([left, self._height - bottom, width, height]) / np.tile(size, 2)
            panel.set_position(tuple(place))
        return self._figure


def panels(
    columns: int, rows: int = 1, width: float = 5.0, height: float = 4.0
) -> tuple[Figure, Sequence[Axes]]:
    """Create a figure with a grid of panels, each `width` by `height` inches.

    Returns:
        The figure, and its axes row by row.
    """
    figure = Picture((width * columns, height * rows), dpi=90, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.grid(alpha=0.3)
    return figure, axes


def check_path(path: str | PathLike[str]) -> None:
    """Refuse a path under which no picture can be saved."""
    if not isinstance(path, str | PathLike):
        raise InputError(f"the path of a picture must name a file, not be {type(path).__name__}")
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: the name of a picture must end in one of {', '.join(_SUFFIXES)}")
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise InputError(f"{path}: a picture needs the name of a file, in a folder that exists")


def save(figure: Figure, path: str | PathLike[str]) -> None:
    """Write the figure in the format that the suffix of `path` names."""
    check_path(path)
    if (suffix := Path(path).suffix.lower()) == ".png":
        save_png(figure, path)
    else:
        figure.savefig(path, format=suffix[1:])


def save_png(figure: Figure, path: str | PathLike[str]) -> None:
    """Write the figure as a PNG file, faster than `savefig` does. Call it on one rank."""
    # `savefig` would draw everything twice, once for the layout.
    FigureCanvasAgg(figure).print_png(path, pil_kwargs={"compress_level": 3})


def spans_decades(low: float, high: float) -> bool:
    """Return whether values between these limits are better shown on a logarithmic scale."""
    return 0 < low * _LEAST_LOGARITHMIC < high


def dot_area(count: int) -> float:
    """Return a marker area, in points², that keeps `count` dots from hiding a map."""
    return float(np.clip(3000 / max(count, 1), 1, 30))
