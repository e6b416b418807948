"""Data at points, in the sine basis."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.model.observation import Observation

_MOST_ENTRIES = 200_000_000


class SineEvaluation(Observation):
    """The values of a `SineSpace`'s functions at points. Each sees every mode, so G is dense."""

    reads_points = True

    def __init__(self, space: Any, points: ArrayLike) -> None:
        self.space, self.points = space, space.box.points_inside(points)
        if not 0 < len(self) * space.dofs <= _MOST_ENTRIES:
            raise InputError(f"{space} takes 1 to {_MOST_ENTRIES // space.dofs:,} points")
        self.owned, self._sines = np.arange(len(self)), np.ones((len(self), 1))
        for axis, count in enumerate(space.modes):
            along = space.box.sines(axis, count, self.points[:, axis])
            self._sines = (self._sines[:, :, None] * along[:, None, :]).reshape(len(self), -1)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def is_local(self) -> bool:
        return True

    def apply(self, vectors: Array) -> Array:
        return vectors @ self._sines.T

    def apply_adjoint(self, readings: Array) -> Array:
        return readings @ self._sines

    def is_same_as(self, other: Observation) -> bool:
        return isinstance(other, SineEvaluation) and np.array_equal(self.points, other.points)


class SineSensors(Data):
    """`Sensors` for a `SineSpace`, at points of shape (count, dimension), with Gaussian errors."""

    def __init__(
        self,
        space: Any,
        points: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
    ) -> None:
        evaluation = SineEvaluation(space, points)
        self.points = evaluation.points
        super().__init__(evaluation, values, sd)
