"""What the sampling of fields hands to the figures."""

from dataclasses import dataclass

from numpy.typing import NDArray

# The ends of the credible bands, and the field that each lies around.
BAND_ENDS = {
    prefix + end: centre
    for prefix, centre in {"": "mean", "state_": "state", "residual_": "residual"}.items()
    for end in ("lower", "upper")
}


@dataclass(frozen=True)
class View:
    """Fields sampled on a line or a plane of pixels.

    Attributes:
        axes: The pixel centres along each coordinate that varies, by its index.
        fixed: For a slice, the value of the coordinate that is held fixed, by its index.
        images: Each field's values by name, with one array axis for each of `axes`.
    """

    axes: dict[int, NDArray]
    fixed: dict[int, float]
    images: dict[str, NDArray]
