"""The colour scale of a group of fields, and its bar."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Colormap, ListedColormap, LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator, ScalarFormatter, StrMethodFormatter
from numpy.typing import NDArray

from bayes_fem.plot.annotations import finite_values, is_sd
from bayes_fem.plot.figures import spans_decades

# An sd falls steeply at walls, so its scale leaves out the outer shares of the map, and whatever is
# far below the quartiles.
_SD_QUANTILES = 0.01, 0.25, 0.75, 0.998
# A narrower scale, as a share of the sd, would show only the error of an sd that is constant.
_NARROWEST_SD_SCALE = 0.2
# Without its black and its white end, on which neither sensors nor the outline would show.
_SD_COLOURS = ListedColormap(colormaps["magma"](np.linspace(0.12, 0.97, 256)))


@dataclass(frozen=True)
class Scale:
    """The colours of some values.

    Attributes:
        cmap: The colours from 0 to 1.
        norm: Takes the values to the interval from 0 to 1.
    """

    cmap: Colormap
    norm: Normalize

    def colours(self, image: NDArray) -> NDArray:
        """Red, green, blue and opacity, from 0 to 1, on a further axis. NaN is transparent."""
        return self.cmap(self.norm(np.ma.masked_invalid(image)))

    def draw_bar(self, bar: Axes, shown: Sequence[NDArray], inches: float) -> None:
        """Draw the bar, so many inches high. It ends in arrows where `shown` values pass it."""
        values, (low, high) = finite_values(shown), self.norm.inverse(np.array([-0.01, 1.01]))
        ends = "neither", "min", "max", "both"
        extend = ends[int(values.min() < low) + 2 * int(values.max() > high)]
        drawn = Colorbar(bar, ScalarMappable(self.norm, self.cmap), extend=extend)  # type: ignore[arg-type]
        if isinstance(self.norm, LogNorm):
            drawn.locator = LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
            drawn.formatter = StrMethodFormatter("{x:g}")
        else:
            drawn.locator = MaxNLocator(int(np.clip(4 * inches, 4, 8)), steps=[1, 2, 5, 10])
            drawn.formatter = formatter = ScalarFormatter(useOffset=False, useMathText=True)
            formatter.set_powerlimits((-4, 6))
            bar.yaxis.set_offset_position("left")
        bar.minorticks_off()
        bar.tick_params(labelsize=9)
        bar.yaxis.get_offset_text().set_fontsize(9)


def scale_of(name: str, images: Sequence[NDArray], may_be_log: bool) -> Scale:
    """Choose the scale for the images of a group of fields, by the `name` of its main field."""
    values = finite_values(images)
    low, high = values.min(), values.max()
    if name.endswith("exceedance"):
        return Scale(colormaps["cividis"], Normalize(0, 1))
    if is_sd(name) and high > 0:
        low, first, third, high = np.quantile(values[values > 0], _SD_QUANTILES)
        low = max(low, min(first - 1.5 * (third - first), high / 2))
        missing = max(_NARROWEST_SD_SCALE * high - (high - low), 0) / 2
        is_log = may_be_log and spans_decades(low, high)
        return Scale(_SD_COLOURS, (LogNorm if is_log else Normalize)(low - missing, high + missing))
    if may_be_log and spans_decades(low, high):
        return Scale(colormaps["viridis"], LogNorm(low, high))
    largest = max(-low, high) or 1.0
    if name == "error" or min(-low, high) > 0.25 * largest:
        return Scale(colormaps["RdBu_r"], Normalize(-largest, largest))
    # A constant field differs between pixels by rounding, which the scale must not magnify.
    margin = 0.1 * largest if high - low <= 1e-10 * largest else 0
    return Scale(colormaps["viridis"], Normalize(low - margin, high + margin))
