"""A box, and the integrals of a function over it against sines or cosines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array

type PointFunction = Callable[[Array], Array]
"""Of coordinates of shape (3, count)."""

# Twelve Gauss points integrate the two waves of four half-waves to eleven digits.
_GAUSS_POINTS, _HALF_WAVES_PER_PANEL, _LEAST_PANELS = 12, 4, 6
_POINTS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Box:
    """An interval, rectangle or cuboid along the axes: its lowest corner and its side lengths."""

    corner: tuple[float, ...]
    sides: tuple[float, ...]

    @classmethod
    def between(cls, extent: ArrayLike | None, dimension: int) -> Self:
        """From two opposite corners; None gives the unit box."""
        unit = [[0.0] * dimension, [1.0] * dimension]
        try:
            corners = np.array(unit if extent is None else extent, float).reshape(2, dimension)
        except (TypeError, ValueError):
            corners = np.full((2, dimension), np.nan)
        sides = np.ptp(corners, axis=0)
        if not (np.isfinite(sides) & (sides > 0)).all():
            raise InputError(f"extent must be opposite corners of a {dimension}D box: {extent!r}")
        return cls(tuple(corners.min(axis=0).tolist()), tuple(sides.tolist()))

    def sines(self, axis: int, count: int, coordinates: Array) -> Array:
        """The first orthonormal sines along an axis, of shape (coordinates, count)."""
        side = self.sides[axis]
        angles = math.pi * (coordinates - self.corner[axis]) / side
        return math.sqrt(2 / side) * np.sin(np.outer(angles, np.arange(1, count + 1)))

    def points_inside(self, points: ArrayLike) -> Array:
        """As an array of shape (count, dimension)."""
        dimension = len(self.sides)
        try:
            array = real_array(points, "")
        except (TypeError, ValueError):
            array = np.empty(())
        array = array[:, None] if array.ndim == dimension == 1 else array
        if array.ndim != 2 or array.shape[1] != dimension:
            raise InputError(f"points must be numbers of shape (count, {dimension})")
        inside = (np.abs((array - self.corner) / self.sides - 0.5) <= 0.5 + 1e-9).all(axis=1)
        if not inside.all():
            raise InputError(f"point {np.argmin(inside) + 1} lies outside the box")
        return array

    def moments(
        self, function: PointFunction, highest: Sequence[int], kind: Literal["sin", "cos"]
    ) -> Array:
        """The averages of a function times Π sin(π k_i x_i / side_i), or cos, for 0 ≤ k ≤ highest.

        The function need not vanish on the walls, or extend smoothly across them. A plain sine or
        cosine transform would then be of second order only, so this takes a Gauss rule on equal
        panels, with a fast transform across the panels.
        """
        rules = [_PanelRule(count, kind) for count in highest]
        axes = [
            start + side * rule.points
            for start, side, rule in zip(self.corner, self.sides, rules, strict=True)
        ]
        slabs = math.ceil(math.prod(map(len, axes)) / _POINTS_AT_ONCE)
        parts = []
        for slab in np.array_split(axes[0], min(slabs, len(axes[0]))):
            grid = np.meshgrid(slab, *axes[1:], indexing="ij")
            x = np.zeros((3, grid[0].size))
            x[: len(grid)] = [coordinates.ravel() for coordinates in grid]
            values = function(x).reshape(grid[0].shape)
            for axis in range(len(rules) - 1, 0, -1):
                values = rules[axis].moments(values, axis)
            parts.append(values)
        return rules[0].moments(np.concatenate(parts), 0)


class _PanelRule:
    """Along one axis of the unit box."""

    def __init__(self, highest: int, kind: str) -> None:
        self._panels = max(fft.next_fast_len(-(-highest // _HALF_WAVES_PER_PANEL)), _LEAST_PANELS)
        nodes, weights = np.polynomial.legendre.leggauss(_GAUSS_POINTS)
        self._offsets, self._weights = (nodes + 1) / 2, weights / (2 * self._panels)
        self._waves, self._part = np.arange(highest + 1), np.imag if kind == "sin" else np.real
        self.points = np.add.outer(np.arange(self._panels), self._offsets).ravel() / self._panels

    def moments(self, values: Array, axis: int) -> Array:
        values, period = np.moveaxis(values, axis, -1), 2 * self._panels
        total = np.zeros((*values.shape[:-1], len(self._waves)))
        for node, (offset, weight) in enumerate(zip(self._offsets, self._weights, strict=True)):
            sums = fft.ifft(values[..., node::_GAUSS_POINTS], period, norm="forward")
            phases = weight * np.exp(1j * math.pi * offset / self._panels * self._waves)
            total += self._part(sums[..., self._waves % period] * phases)
        return np.moveaxis(total, -1, axis)
