"""Multiplication by a field in the sine basis, by fast transforms."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import fft

from bayes_fem.linalg.matrix import Array, as_rows
from bayes_fem.spectral.box import Box, PointFunction

_NUMBERS_AT_ONCE = 2_000_000


@dataclass(frozen=True, eq=False)
class SineMultiplier:
    """The Galerkin matrix ⟨q φ_j, φ_k⟩, without aliasing, as a `Multiplier`.

    A product of two of the K sines sees only the first 2K cosines of q. With q cut to those, the
    midpoint rule on more than 2K points integrates all three factors exactly.
    """

    modes: tuple[int, ...]
    midpoint_deviation: Array
    """The cut field minus its mean, at the midpoints."""
    minimum: float
    mean: float
    maximum: float

    @classmethod
    def of(cls, field: PointFunction, box: Box, modes: tuple[int, ...]) -> Self:
        """The multiplier of a field q on a box, for so many sines along each axis."""
        extremes = []

        def recorded(x: Array) -> Array:
            values = field(x)
            extremes.extend([values.min(), values.max()])
            return values

        cosines = box.moments(recorded, [2 * count for count in modes], "cos")
        mean, cosines.flat[0] = float(cosines.flat[0]), 0.0
        grid = [fft.next_fast_len(2 * count + 1, real=True) for count in modes]
        return cls(modes, fft.dctn(cosines, 3, grid), min(extremes), mean, max(extremes))

    @property
    def excess(self) -> Self:
        return self

    def deviation(self, vectors: Array) -> Array:
        rows, grid = as_rows(vectors), self.midpoint_deviation.shape
        result = np.empty(rows.shape)
        step = max(1, _NUMBERS_AT_ONCE // self.midpoint_deviation.size)
        for start in range(0, len(rows), step):
            values = rows[start : start + step].reshape(-1, *self.modes)
            for axis, count in enumerate(grid, 1):
                values = fft.idst(values, 2, count, axis)
            values *= self.midpoint_deviation
            for axis in range(len(grid), 0, -1):
                values = fft.dst(values, 2, axis=axis).take(np.arange(self.modes[axis - 1]), axis)
            result[start : start + step] = values.reshape(len(values), -1)
        return result.reshape(vectors.shape)

    def __add__(self, other: "SineMultiplier") -> "SineMultiplier":
        """The sums of the extremes only bound those of the sum, which is all the solvers need."""
        return SineMultiplier(
            self.modes,
            self.midpoint_deviation + other.midpoint_deviation,
            self.minimum + other.minimum,
            self.mean + other.mean,
            self.maximum + other.maximum,
        )
