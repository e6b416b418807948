"""Functions given by their coefficients in the sine basis."""

import math
from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.spectral.box import Box

_NUMBERS_AT_ONCE = 4_000_000


@dataclass(frozen=True, eq=False)
class SineSeries:
    """Σ c_k Π √(2/side_i) sin(π k_i x_i / side_i), where c_k is `coefficients[k − 1]`.

    It is a function of x, so a finite-element space takes it as a field too.
    """

    box: Box
    coefficients: Array

    def __repr__(self) -> str:
        modes, norm = (
            " × ".join(map(str, self.coefficients.shape)),
            np.linalg.norm(self.coefficients),
        )
        return f"SineSeries({modes} modes, L² norm {norm:.6g})"

    def __call__(self, x: Array) -> Array:
        """The values at coordinates of shape (dimension or 3, count)."""
        x = np.asarray(x, dtype=float)[: self.coefficients.ndim]
        lines = [np.unique(row.round(14 - _magnitude(row)), return_inverse=True) for row in x]
        if len(x) > 1 and math.prod(len(places) for places, _ in lines) <= 8 * x.shape[1]:
            return self._on_grid([places for places, _ in lines])[tuple(i for _, i in lines)]
        shape = self.coefficients.shape
        step = max(1, _NUMBERS_AT_ONCE // max(*shape, math.prod(shape[1:])))
        parts = [self._at(x[:, start : start + step]) for start in range(0, x.shape[1], step)]
        return np.concatenate([np.zeros(0), *parts])

    def resized(self, modes: tuple[int, ...]) -> Array:
        """The coefficients, cut or filled with zeros to this many modes along each axis."""
        kept = self.coefficients[tuple(map(slice, modes))]
        return np.pad(kept, [(0, new - old) for new, old in zip(modes, kept.shape, strict=True)])

    def _on_grid(self, axes: list[Array]) -> Array:
        values = self.coefficients
        for axis, coordinates in enumerate(axes):
            values = np.tensordot(values, self.box.sines(axis, len(values), coordinates), (0, 1))
        return values

    def _at(self, x: Array) -> Array:
        shape = self.coefficients.shape
        if len(shape) == 1:
            return self._on_line(x[0])
        values = np.tensordot(self.box.sines(0, shape[0], x[0]), self.coefficients, 1)
        for axis in range(1, len(shape)):
            values = np.einsum("pk,pk...->p...", self.box.sines(axis, shape[axis], x[axis]), values)
        return values

    def _on_line(self, x: Array) -> Array:
        """With k = width · i + j, K sines at a point take only 2√K exponentials."""
        count, (corner,), (side,) = len(self.coefficients), self.box.corner, self.box.sides
        width = math.isqrt(count) + 1
        table = np.pad(self.coefficients, (1, width**2 - count - 1)).reshape(width, width)
        phases = 1j * math.pi / side * np.outer(x - corner, np.arange(width))
        return math.sqrt(2 / side) * (np.exp(width * phases) @ table * np.exp(phases)).sum(1).imag


def _magnitude(coordinates: Array) -> int:
    """The nodes of one line of a mesh differ by rounding errors, relative to this power of ten."""
    return math.ceil(math.log10(np.abs(coordinates).max(initial=1e-200)))
