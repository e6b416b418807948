"""Light and edges for a view of a surface or a solid, from the height of each of its pixels."""

import numpy as np
from numpy.typing import NDArray

from bayes_fem.plot.view import View

_DARKEST_SHADOW = 0.36
# A line sets in where the slope turns by the first angle between pixels, and is full at the second.
_EDGE_ANGLES = np.radians([14.0, 34.0])
# Edges are dark, but light on colours that are darker than the last number.
_DARK_INK, _LIGHT_INK, _GHOST_INK, _DARK = 0.08, 0.6, 0.6, 0.3


class Shading:
    """Shows the shape of what a view with heights sees, in images of any of its fields."""

    def __init__(self, view: View) -> None:
        assert view.heights is not None
        x, y = view.axes.values()
        across, up = np.gradient(view.heights, x, y)
        lit = (0.45 * across - 0.35 * up + 0.82) / np.sqrt(1 + across**2 + up**2)
        self._light = 1 - _DARKEST_SHADOW * np.nan_to_num(1 - lit).clip(0, 1)
        self._edges = 0.9 * _edges(view.heights, x, y)[..., None]
        # The edges of the part that was cut away stay as faint lines.
        uncut = view.uncut_heights
        self._ghost = 0.0 if uncut is None else 0.5 * _edges(uncut, x, y)[..., None]

    def __call__(self, colours: NDArray) -> NDArray:
        """Shade an image of shape (across, up, 4), and put it on white."""
        opacity = colours[..., 3:]
        image = colours[..., :3] * opacity + 1 - opacity
        ink = np.where(image.mean(axis=-1, keepdims=True) < _DARK, _LIGHT_INK, _DARK_INK)
        image *= self._light[..., None]
        image += self._ghost * (_GHOST_INK - image)
        return (image + self._edges * (ink - image)).clip(0, 1)


def _edges(heights: NDArray, x: NDArray, y: NDArray) -> NDArray:
    """From 0 to 1 at each pixel: how clearly it lies on a crease or on an outline."""
    padded, turns = np.pad(heights, 1, constant_values=np.nan), []
    for axis, centres in enumerate((x, y)):
        slopes = np.arctan(np.diff(padded, axis=axis) / (centres[1] - centres[0]))
        turns.append(np.delete(np.diff(slopes, axis=axis), [0, -1], axis=1 - axis))
    weight = np.interp(np.nan_to_num(np.hypot(*turns), nan=np.pi), _EDGE_ANGLES, [0, 1])
    weight = np.pad(weight * np.isfinite(heights), 1)
    # A little blur takes the steps out of slanting lines.
    around = weight[2:, 1:-1] + weight[:-2, 1:-1] + weight[1:-1, 2:] + weight[1:-1, :-2]
    return (0.55 * weight[1:-1, 1:-1] + 0.14 * around).clip(0, 1)
