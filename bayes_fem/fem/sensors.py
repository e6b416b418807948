"""Point observations."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.points import Labels, Located, checked_points, locate
from bayes_fem.model.data import Readings
from bayes_fem.linalg.matrix import Array, Matrix

if TYPE_CHECKING:
    from bayes_fem.fem.elements import FiniteElements

# A sensor is on a wall if the free nodes have less than this share in its reading.
_ON_WALL = 1e-7


class PointReadings(Readings):
    """The values of the state at points that have been located."""

    space: "FiniteElements"

    def __init__(self, space: "FiniteElements", located: Located) -> None:
        space.geometry.require_unmoved()
        self.space, self._located, self.owned = space, located, located.indices
        self._dofs = space.V.dofmap.list[located.cells]
        self.matrix, self.memory = self._matrix_on(space), {}

    def on(self, space: Any) -> Self:
        if not self.space.has_nodes_of(space):
            raise InputError("the sensors belong to another space than the problem")
        self.space.geometry.require_unmoved()
        if space is self.space:
            return self
        moved = copy.copy(self)
        moved.space, moved.matrix = space, self._matrix_on(space)
        return moved

    def read(self, vectors: Array) -> Array:
        return self.matrix @ vectors

    def read_field(self, field: FieldLike) -> Array:
        return np.vecdot(self._located.basis, self.space.interpolate(field).x.array[self._dofs])

    def spread(self, values: Array) -> Array:
        return self.matrix.transposed_times(values)

    def gram(self, weights: Array) -> Matrix:
        weighted = self.matrix.scaled(weights).petsc
        return Matrix(self.matrix.petsc.transposeMatMult(weighted), self.space.comm)

    @cached_property
    def node_spacing(self) -> float:
        space = self.space
        diameters = space.mesh.h(space.dimension, self._located.cells)
        typical = np.exp(space.comm.allreduce(np.log(diameters).sum()) / len(self))
        return float(typical) / space.degree / space.dimension**0.25

    def _description(self) -> list[Any]:
        return [*super()._description(), self._located.cells, self._located.basis]

    def _matrix_on(self, space: "FiniteElements") -> Matrix:
        columns = space.nodes.numbers(space.V.dofmap.index_map)[self._dofs]
        rows, free = np.nonzero(columns >= 0)
        entries = self._located.basis[rows, free], (rows, columns[rows, free])
        matrix = sparse.csr_array(entries, (len(columns), space.nodes.count))
        return Matrix.from_rows(matrix, len(space.nodes.owned), space.comm)


class Sensors(PointReadings):
    """Readings of the state at points, with Gaussian errors.

    Args:
        space: The space of the problem.
        points: Of shape (count, dimension), inside the mesh. A point may be repeated.
        values: One reading for each point. Leave it out to simulate readings.
        sd: The standard deviation of the errors: one number, or one for each point. Without it,
            the precision n is given when conditioning.
        labels: Names a sensor, by its index, in messages.
        correlation: Of the errors, as a matrix of shape (count, count). By default there is none.
        covariates: Of shape (count, p). The sensors see the state plus `covariates @ β`, and the
            coefficients β are inferred under a flat prior.

    Collective: all ranks pass the same arguments.
    """

    def __init__(
        self,
        space: "FiniteElements",
        points: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
    ) -> None:
        self.points = checked_points(space.mesh, points)
        # They are located once, so a change in place would go unnoticed.
        self.points.flags.writeable = False
        if labels is not None:
            self._label = labels
        self._describe(values, sd, correlation, covariates)
        given = self.points, self.values, self.sd, self.covariates
        fingerprint = [None if each is None else each.sum() for each in given], len(self)
        if any(other != fingerprint for other in space.comm.allgather(fingerprint)):
            raise InputError("all ranks must pass the same sensors")
        with space.setup_time.running():
            super().__init__(space, locate(space.V, self.points, self._label))

    def __len__(self) -> int:
        return len(self.points)

    def subset(self, indices: NDArray[np.intp]) -> "Sensors":
        """Some of the sensors, with their names in messages unchanged. Collective."""
        values, sd, covariates, root = (
            None if each is None else each[indices]
            for each in (self.values, self.sd, self.covariates, self.correlation_root)
        )
        return Sensors(
            self.space,
            self.points[indices],
            values,
            sd,
            lambda index: self._label(int(indices[index])),
            correlation=None if root is None else root @ root.T,
            covariates=covariates,
        )

    def on_walls(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.gathered(abs(self.matrix.rows()).sum(axis=1)) < _ON_WALL)

    def __repr__(self) -> str:
        return f"Sensors({len(self)} points{'' if self.values is None else ', with values'})"
