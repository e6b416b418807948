"""What the sampling of fields hands to the figures."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.fem.globe import Globe

# A map more elongated than this is stretched, since little could be seen at true scale.
_LONGEST_TRUE_ASPECT = 5.0


@dataclass(frozen=True)
class Layout:
    """How the axes of a view are labelled, and what is drawn on it.

    Attributes:
        labels: The name of each coordinate; "" if its values mean nothing to the reader.
        sensors: Their coordinates in the view, if those are not the mesh's. In a view with
            heights, the third is the height.
        caption: Words to add to the title.
        shrinkage: The length of a unit across, over that of a unit up.
        lines: Lines of shape (points, 2), by their labels. A label is put at the first point.
        globe: The globe, if the coordinates are its longitudes and latitudes.
    """

    labels: tuple[str, ...] = ("x", "y", "z")
    sensors: NDArray | None = None
    caption: str = ""
    shrinkage: float = 1.0
    lines: dict[str, NDArray] = field(default_factory=dict)
    globe: Globe | None = None


@dataclass(frozen=True)
class View:
    """Fields sampled on a line or a plane of pixels.

    Attributes:
        axes: The pixel centres along each coordinate that varies, by its index.
        fixed: For a slice, the value of the coordinate that is held fixed, by its index.
        images: Each field's values by name, with one array axis for each of `axes`.
        layout: Its labels and marks.
        heights: For a view of a bent surface or a body, how near each pixel is to the viewer.
        uncut_heights: For a body that is cut open, the heights that it had before.
    """

    axes: dict[int, NDArray]
    fixed: dict[int, float]
    images: dict[str, NDArray]
    layout: Layout = field(default_factory=Layout)
    heights: NDArray | None = None
    uncut_heights: NDArray | None = None

    @property
    def extent(self) -> Any:
        """The outer edges of its pixels: the lower and the upper one along each of the `axes`."""
        ends = [(at[0], at[-1], (at[1] - at[0]) / 2) for at in self.axes.values()]
        return tuple(x for low, high, half in ends for x in (low - half, high + half))

    @property
    def aspect(self) -> float:
        """The height over the width with which a plane is drawn."""
        left, right, bottom, top = self.extent
        return map_shape(self.layout.shrinkage * (right - left), top - bottom)


def map_shape(width: float, height: float) -> float:
    """Return a panel's height over its width for a map of these sides, limited to 1/5 to 5."""
    return float(np.clip(height / width, 1 / _LONGEST_TRUE_ASPECT, _LONGEST_TRUE_ASPECT))
