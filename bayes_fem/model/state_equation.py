"""The sparse matrices behind a linear or linearised PDE, which the fast solvers work with."""

from typing import Protocol

from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions


class StateEquation(Protocol):
    """A δz = L δu, for vectors of a model's range and domain. Its members are collective."""

    @property
    def matrix(self) -> Matrix:
        """A, the derivative of the residual F with respect to the state."""

    @property
    def load(self) -> Matrix:
        """L, minus the derivative of the residual with respect to u."""

    def solve(self, duals: Array, options: SolverOptions, transposed: bool = False) -> Array:
        """A⁻¹, or its transpose, times a block of dual vectors."""

    def second_derivatives(self, adjoint: Array) -> tuple[Matrix | None, ...]:
        """Those of the number F(z, u; adjoint) where the model was linearised: zz, zu and uu.

        The matrix zu has the rows of the state and the columns of u. None stands for zero.
        """
