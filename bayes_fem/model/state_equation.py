"""The sparse matrices behind a linear or linearised PDE, which the fast solvers work with."""

from typing import Protocol

from bayes_fem.linalg.matrix import Matrix


class StateEquation(Protocol):
    """A δz = L δu, for vectors of a model's range and domain. Its members are collective."""

    @property
    def matrix(self) -> Matrix:
        """A, the derivative of the residual F with respect to the state."""

    @property
    def load(self) -> Matrix:
        """L, minus the derivative of the residual with respect to u."""
