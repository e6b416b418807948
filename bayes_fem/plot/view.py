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
    """Fields on a line or a plane of pixels."""

    axes: dict[int, NDArray]  # Pixel centres, for each coordinate that varies.
    fixed: dict[int, float]  # Where a slice cuts.
    images: dict[str, NDArray]
