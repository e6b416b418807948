"""What the sampling of fields hands to the figures."""

from dataclasses import dataclass, field

from numpy.typing import NDArray

from bayes_fem.fem.globe import Globe

# The ends of the credible bands, and the field that each lies around.
BAND_ENDS = {
    prefix + end: centre
    for prefix, centre in {"": "mean", "state_": "state", "residual_": "residual"}.items()
    for end in ("lower", "upper")
}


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
        heights: For a view of a bent surface, how near each pixel is to the viewer.
    """

    axes: dict[int, NDArray]
    fixed: dict[int, float]
    images: dict[str, NDArray]
    layout: Layout = field(default_factory=Layout)
    heights: NDArray | None = None
