"""Finitely many observations of the state."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_fem.inference.discretisation import Discretisation
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array


class Readings(ABC):
    """Values of G z with independent errors. Each rank works with the readings that it owns."""

    space: Discretisation
    values: Array | None
    sd: Array | None
    owned: NDArray[np.integer]
    """The places of this rank's readings among all of them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def with_values(self, values: ArrayLike) -> Self: ...

    @abstractmethod
    def read(self, vectors: Array) -> Array:
        """G: from vectors to this rank's readings."""

    @abstractmethod
    def spread(self, values: Array) -> Array:
        """Gᵀ: from this rank's readings to loads."""

    @abstractmethod
    def gram(self, weights: Array) -> Any:
        """Gᵀ diag(weights) G, in the form that the discretisation's solver takes."""

    def normals(self, seed: int, stream: int, draws: range) -> Array:
        """Independent standard normals for this rank's readings, the same on any ranks."""
        return random.normals(random.keys_of(self.owned), seed, stream, draws)

    def gathered(self, values: Array) -> Array:
        """From this rank's readings to all of them, on all ranks."""
        whole = np.zeros((*values.shape[:-1], len(self)))
        whole[..., self.owned] = values
        return self.space.comm.allreduce(whole)
