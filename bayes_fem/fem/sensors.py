"""Point observations."""

import copy
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.points import Labels, checked_points, locate
from bayes_fem.inference.observations import Readings
from bayes_fem.linalg.matrix import Array, Matrix

if TYPE_CHECKING:
    from bayes_fem.fem.space import Space


class Sensors(Readings):
    """Readings of the state at points, with independent Gaussian errors.

    Args:
        space: The space of the problem.
        points: Of shape (count, dimension), inside the mesh. A repeated point is a repeated reading.
        values: One reading for each point. Leave it out to simulate readings.
        sd: The standard deviation of the errors: one number, or one for each point. Without it,
            the precision n is given when conditioning.
        labels: Names a sensor, by its index, in messages.

    Collective: all ranks pass the same arguments.
    """

    def __init__(
        self,
        space: "Space",
        points: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
    ) -> None:
        self.space = space
        self._label = labels or (lambda index: f"sensor {index + 1}")
        self.points = checked_points(space.mesh, points)
        if len(set(space.comm.allgather(hash(tuple(self.points.sum(axis=0)))))) > 1:
            raise InputError("all ranks must pass the same sensors")
        if len(self.points) == 0:
            raise InputError("there are no sensors")
        self.values = None if values is None else self._one_each(values, "value")
        self.sd = None if sd is None else self._standard_deviations(sd)
        with space.setup_time.running():
            found = locate(space.V, self.points, self._label)
            columns = space.nodes.numbers(space.V.dofmap.index_map)[found.dofs]
            rows, free = np.nonzero(columns >= 0)
            entries = found.basis[rows, free], (rows, columns[rows, free])
            matrix = sparse.csr_array(entries, (len(columns), space.nodes.count))
            self.owned = found.indices
            self._matrix = Matrix.from_rows(matrix, len(space.nodes.owned), space.comm)

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        return f"Sensors({len(self)} points{'' if self.values is None else ', with values'})"

    def with_values(self, values: ArrayLike) -> Self:
        """The same sensors with other readings, without locating them again."""
        sensors = copy.copy(self)
        sensors.values = self._one_each(values, "value")
        return sensors

    def read(self, vectors: Array) -> Array:
        return self._matrix @ vectors

    def spread(self, values: Array) -> Array:
        return self._matrix.transposed_times(values)

    def gram(self, weights: Array) -> Matrix:
        """Gᵀ diag(weights) G, where G takes the readings."""
        weighted = self._matrix.petsc.copy()
        scaling = weighted.createVecLeft()
        scaling.array_w[:] = weights
        weighted.diagonalScale(L=scaling)
        return Matrix(self._matrix.petsc.transposeMatMult(weighted), self.space.comm)

    def _standard_deviations(self, sd: ArrayLike) -> Array:
        each = self._one_each(np.full(len(self), sd) if np.ndim(sd) == 0 else sd, "sd")
        if (each <= 0).any():
            first = int(np.argmax(each <= 0))
            raise InputError(f"{self._label(first)}: sd must be positive, not {each[first]:g}")
        return each

    def _one_each(self, numbers: ArrayLike, name: str) -> Array:
        try:
            array = np.array(numbers, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"each sensor's {name} must be a number") from error
        if array.shape != (len(self),):
            raise InputError(
                f"expected one {name} for each of the {len(self)} sensors, not shape {array.shape}"
            )
        if not np.isfinite(array).all():
            first = int(np.argmin(np.isfinite(array)))
            raise InputError(f"{self._label(first)}: the {name} is {array[first]}")
        return array
