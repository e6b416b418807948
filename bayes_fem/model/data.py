"""Finitely many observations of the state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import solve_triangular

from bayes_fem.errors import InputError
from bayes_fem.model.arrays import real_array
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array

MOST_CORRELATED = 3000
_MOST_NAMED = 5


class Readings(ABC):
    """Values of G z with Gaussian errors. Each rank works with the readings that it owns."""

    space: Discretisation
    owned: NDArray[np.integer]
    """The places of this rank's readings among all of them."""
    values: Array | None = None
    sd: Array | None = None
    covariates: Array | None = None
    correlation_root: Array | None = None
    """The Cholesky factor of the correlation of the errors."""
    is_field = False
    """Whether they stand for a field, and not for measurements of their own."""
    is_local = True
    """Whether each sees the state at one place only, so that `gram` is sparse."""
    log_jacobian = 0.0
    """What the log density of the user's readings exceeds that of these by."""
    memory: dict[Any, Any] | None = None
    """Shared by all copies of these sensors, for results that do not depend on their values."""
    _label: Callable[[int], str] = staticmethod(lambda index: f"sensor {index + 1}")

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, vectors: Array) -> Array:
        """G: from vectors to this rank's readings."""

    @abstractmethod
    def spread(self, values: Array) -> Array:
        """Gᵀ: from this rank's readings to loads."""

    def gram(self, weights: Array) -> Any:
        """Gᵀ diag(weights) G, for a solver that needs it as a matrix."""
        raise NotImplementedError

    def read_field(self, field: GivenField) -> Array:
        """This rank's readings of a user's field."""
        return self.read(self.space.vector(field, "the field"))

    def on(self, space: Any) -> Self:
        """The same readings of a state with other boundary conditions."""
        if space is not self.space:
            raise InputError("the sensors belong to another space than the problem")
        return self

    @property
    def weights(self) -> Array:
        """W: the precision of each of this rank's readings, as a multiple of n."""
        return np.ones(len(self.owned)) if self.sd is None else self.sd[self.owned] ** -2

    def listed(self, indices: NDArray[np.intp]) -> str:
        """The names of some readings, for a message."""
        names = "; ".join(self._label(int(index)) for index in indices[:_MOST_NAMED])
        more = len(indices) - _MOST_NAMED
        return f"{names} and {more} more" if more > 0 else names

    def on_walls(self) -> NDArray[np.intp]:
        """The indices of all measurements that see only prescribed values. Collective."""
        return np.zeros(0, np.intp)

    def differs_only_in_values(self, other: "Readings") -> bool:
        """Whether both read the same, with the same errors and covariates. Collective."""
        pairs = zip(self._description(), other._description(), strict=False)
        is_same = type(self) is type(other) and all(np.array_equal(*pair) for pair in pairs)
        return self.space.comm.allreduce(is_same, op=MPI.LAND)

    def _description(self) -> list[Any]:
        """Arrays that fix all but the values."""
        return [self.owned, self.weights, self.covariates, self.correlation_root]

    @property
    def node_spacing(self) -> float | None:
        """That of the mesh around the readings."""
        return None

    def with_values(self, values: ArrayLike) -> Self:
        """The same sensors with other readings, without locating them again."""
        changed = copy.copy(self)
        changed.values = self._one_each(values, "value")
        return changed

    @property
    def owned_values(self) -> Array:
        """This rank's part of the values."""
        if self.values is None:
            raise InputError("the sensors have no values")
        return self.values[self.owned]

    def with_owned_values(self, values: Array) -> Self:
        return self.with_values(self.gathered(values))

    def with_sd(self, sd: ArrayLike) -> Self:
        """The same sensors with other standard deviations."""
        changed = copy.copy(self)
        changed._describe(None, sd)
        return changed

    def decorrelated(self) -> "Readings":
        """Combinations of the readings that have the same weights and independent errors."""
        return self if self.correlation_root is None else _Decorrelated(self)

    def errors(self, n: float, seed: int, stream: int) -> Array:
        """A draw of the errors of this rank's readings."""
        normals = self.normals(seed, stream, range(1))[0]
        if self.correlation_root is not None:
            normals = self.correlation_root[self.owned] @ self.gathered(normals)
        return normals / np.sqrt(n * self.weights)

    def normals(self, seed: int, stream: int, draws: range) -> Array:
        """Independent standard normals for this rank's readings, the same on any ranks."""
        return random.normals(random.keys_of(self.owned), seed, stream, draws)

    def gathered(self, values: Array) -> Array:
        """From this rank's readings to all of them, on all ranks."""
        whole = np.zeros((*values.shape[:-1], len(self)))
        whole[..., self.owned] = values
        self.space.comm.Allreduce(MPI.IN_PLACE, whole)
        return whole

    def _describe(
        self,
        values: ArrayLike | None,
        sd: ArrayLike | None,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
    ) -> None:
        if len(self) == 0:
            raise InputError("there are no sensors")
        if values is not None:
            self.values = self._one_each(values, "value")
        if sd is not None:
            self.sd = self._one_each(np.full(len(self), sd) if np.ndim(sd) == 0 else sd, "sd")
            # Posteriors keep the sensors, and would not notice a change in place.
            self.sd.flags.writeable = False
            if (self.sd <= 0).any():
                first = int(np.argmax(self.sd <= 0))
                raise InputError(
                    f"{self._label(first)}: sd must be positive, not {self.sd[first]:g}"
                )
        if covariates is not None:
            self.covariates = self.checked_covariates(covariates)
        if correlation is not None:
            self.correlation_root = _correlation_root(correlation, len(self))

    def checked_covariates(self, covariates: ArrayLike) -> Array:
        """As an array with a row for each reading."""
        numbers = real_array(
            covariates, "the covariates must be real numbers, a row for each point"
        )
        columns = np.atleast_2d(numbers.T)
        return np.transpose([self._one_each(column, "covariate") for column in columns])

    def _one_each(self, numbers: ArrayLike, name: str) -> Array:
        array = real_array(numbers, f"each sensor's {name} must be a real number")
        if array.shape != (len(self),):
            raise InputError(
                f"expected one {name} for each of the {len(self)} sensors, not shape {array.shape}"
            )
        if not np.isfinite(array).all():
            first = int(np.argmin(np.isfinite(array)))
            raise InputError(f"{self._label(first)}: the {name} is {array[first]}")
        return array


def _correlation_root(correlation: ArrayLike, count: int) -> Array:
    if count > MOST_CORRELATED:
        raise InputError(f"at most {MOST_CORRELATED:,} sensors can have correlated errors")
    problem = f"the correlation must be a symmetric, positive definite {count} × {count} matrix"
    matrix = real_array(correlation, problem)
    if matrix.shape != (count, count) or not np.allclose(matrix, matrix.T):
        raise InputError(problem)
    if not np.allclose(matrix.diagonal(), 1):
        raise InputError("a correlation has ones on its diagonal: give the sizes of errors as sd")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError as error:
        raise InputError(problem) from error


class _Decorrelated(Readings):
    is_local = False

    def __init__(self, original: Readings) -> None:
        root = original.correlation_root
        assert root is not None
        self._original = original
        self.space, self.owned, self.sd = original.space, original.owned, original.sd
        self.memory = original.memory
        sizes = original.gathered(original.weights) ** -0.5
        self._mixing = sizes[:, None] * solve_triangular(root, np.diag(1 / sizes), lower=True)
        self.log_jacobian = -float(np.log(root.diagonal()).sum())
        self.values, self.covariates = (
            None if each is None else self._mixing @ each
            for each in (original.values, original.covariates)
        )

    def __len__(self) -> int:
        return len(self._original)

    def _description(self) -> list[Any]:
        return self._original._description()

    def read(self, vectors: Array) -> Array:
        return self.gathered(self._original.read(vectors)) @ self._mixing[self.owned].T

    def spread(self, values: Array) -> Array:
        return self._original.spread(self.gathered(values) @ self._mixing[:, self.owned])
