"""The third contract: an observation, the linear map G from the state to the data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField

type Indices = NDArray[np.integer]


class Observation(ABC):
    """A linear map from the state to finitely many *readings*, each of which one rank owns.

    A subclass sets `space` and `owned`, and implements `__len__`, `apply` and `apply_adjoint`.
    Every method that takes an array or a field is collective.

    Attributes:
        space: The `Space` of the state. Its vectors hold the values at the nodes that a rank owns.
        owned: The indices of this rank's readings among all of them.
        reads_points: Whether each reading is the value of the state at a point, or nearly so. The
            solvers can then tell from the number of readings how much they determine.
        volumes: For readings that sample a field, this rank's quadrature weights.
        is_verified: Whether it is one of the package's own, whose adjoint needs no check.
    """

    space: Discretisation
    owned: Indices
    reads_points: bool = False
    volumes: Array | None = None
    is_verified: bool = False

    @abstractmethod
    def __len__(self) -> int:
        """The number of readings on all ranks together."""

    @abstractmethod
    def apply(self, vectors: Array) -> Array:
        """G: from vectors of shape (..., entries) to this rank's readings, (..., len(owned))."""

    @abstractmethod
    def apply_adjoint(self, readings: Array) -> Array:
        """Gᵀ: from this rank's readings to dual vectors. No mass matrix enters."""

    def apply_to_field(self, field: GivenField) -> Array:
        """This rank's readings of a user's field."""
        return self.apply(self.space.vector(field, "the field"))

    def at_zero(self) -> Array | float:
        """This rank's readings of the field 0. Known sources make them differ from 0 for u."""
        return 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        """How results arrange the readings, such as (points, components)."""
        return (len(self),)

    @property
    def parts(self) -> Sequence["Observation"]:
        """The observation of each data set that it joins, as that reads its own field."""
        return [self]

    @property
    def places(self) -> Array | None:
        """A capability: a row of coordinates for each reading, in which near ones are alike."""
        points = getattr(self, "points", None)
        return points if points is not None and len(points) == len(self) else None

    @property
    def is_local(self) -> bool:
        """A capability: each reading sees one place, so that GᵀG acts like a multiplication."""
        return False

    @property
    def matrix(self) -> Matrix | None:
        """A capability: G as a sparse matrix, if each of its rows reads one cell."""
        return None

    @property
    def sparse_matrix(self) -> Matrix | None:
        """A capability: G as a sparse matrix, whose rows may read many cells."""
        return self.matrix

    @property
    def reads_nodes(self) -> bool:
        """A capability: it interpolates a scalar field between nodes, and has `node_places`."""
        return False

    def node_places(self) -> Array:
        """A row of coordinates for each node of the whole space that this rank owns."""
        raise NotImplementedError

    @property
    def node_spacing(self) -> float | None:
        """The distance between the mesh's nodes around the readings, if they have places."""
        return None

    def on(self, space: Discretisation) -> "Observation":
        """The same readings of the functions in a subspace, such as those that vanish on a wall."""
        self.require_space(space)
        return self if space == self.space else _Restriction(self, space)

    def require_space(self, space: Discretisation) -> None:
        """Refuse the space of a state that this observation was not made for."""
        if space.whole != self.space.whole:
            raise InputError(
                "the sensors belong to another space than the state of the problem, or than the "
                "field that their `of` names"
            )

    def is_same_as(self, other: "Observation") -> bool:
        """Whether both are known to give the same readings on this rank."""
        return other is self

    def gathered(self, readings: Array) -> Array:
        """From this rank's readings, of shape (..., len(owned)), to all of them on every rank."""
        whole = np.zeros((*readings.shape[:-1], len(self)))
        whole[..., self.owned] = readings
        self.space.comm.Allreduce(MPI.IN_PLACE, whole)
        return whole

    def normals(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        """Independent standard normals of shape (draws, len(owned)), the same on any ranks."""
        return random.normals(random.keys_of(self.owned), seed, stream, draws)


class _Restriction(Observation):
    """An observation of the functions in a subspace."""

    def __init__(self, original: Observation, space: Discretisation) -> None:
        self._original, self.space, self.owned = original, space, original.owned
        self._inner, self._outer = space.embedding, original.space.embedding

    def __len__(self) -> int:
        return len(self._original)

    def apply(self, vectors: Array) -> Array:
        return self._original.apply(self._outer.restrict(self._inner.extend(vectors)))

    def apply_adjoint(self, readings: Array) -> Array:
        return self._inner.restrict(self._outer.extend(self._original.apply_adjoint(readings)))

    def apply_to_field(self, field: GivenField) -> Array:
        return self._original.apply_to_field(field)

    def at_zero(self) -> Array | float:
        return self._original.at_zero()

    def on(self, space: Discretisation) -> Observation:
        return self._original.on(space)

    def is_same_as(self, other: Observation) -> bool:
        return isinstance(other, _Restriction) and self._original.is_same_as(other._original)
