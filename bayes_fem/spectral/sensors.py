"""Point observations in the sine basis."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.model.data import Readings
from bayes_fem.linalg.matrix import Array

if TYPE_CHECKING:
    from bayes_fem.spectral.space import SineSpace

_MOST_ENTRIES = 200_000_000


class SineSensors(Readings):
    """`Sensors` for a `SineSpace`. Each sees every mode, so G is a dense matrix."""

    def __init__(
        self,
        space: "SineSpace",
        points: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
    ) -> None:
        self.space = space
        self.points = space.box.points_inside(points)
        if not 0 < len(self) * space.dofs <= _MOST_ENTRIES:
            raise InputError(f"{space} takes 1 to {_MOST_ENTRIES // space.dofs:,} points")
        self._describe(values, sd)
        self.owned, self._sines = np.arange(len(self)), np.ones((len(self), 1))
        for axis, count in enumerate(space.modes):
            along = space.box.sines(axis, count, self.points[:, axis])
            self._sines = (self._sines[:, :, None] * along[:, None, :]).reshape(len(self), -1)

    def __len__(self) -> int:
        return len(self.points)

    def _description(self) -> list[Any]:
        return [*super()._description(), self.points]

    def read(self, vectors: Array) -> Array:
        return vectors @ self._sines.T

    def spread(self, values: Array) -> Array:
        return values @ self._sines
