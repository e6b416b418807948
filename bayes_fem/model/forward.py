"""The forward map from u to the state, which may have other boundary conditions than u."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


@dataclass(frozen=True)
class Inverse:
    """Of an operator and of its transpose, from loads to vectors."""

    solve: Callable[[Array], Array]
    solve_transposed: Callable[[Array], Array]


class Differential(Protocol):
    """What A must offer: an `Operator`, or a discretisation's own kind of PDE."""

    @property
    def space(self) -> Discretisation: ...

    @property
    def order(self) -> float: ...

    @property
    def particular(self) -> Field | None:
        """The state for u = 0, as a field, or None if that is zero."""

    def current(self) -> "Differential":
        """The operator for the values that its Constants and Functions have now. Collective."""

    def frozen(self) -> "Differential":
        """The same operator, but one that no longer follows its Constants and Functions."""

    def symbol(self, eigenvalues: Array) -> Array: ...

    def factors(self) -> Sequence[object]:
        """None at all for the identity."""

    def inverse(self, options: SolverOptions, solves: float) -> Inverse: ...


class ForwardMap:
    """The linear part of A⁻¹."""

    def __init__(
        self, A: Differential, space: Discretisation, options: SolverOptions, solves: float
    ) -> None:
        self._inverse, self._space, self._state_space = A.inverse(options, solves), space, A.space
        self._is_identity = A.space is space and not A.factors()

    def __call__(self, u: Array) -> Array:
        if self._is_identity:
            return u
        return self._inverse.solve(self._state_space.load_from(self._space, u))

    def pull_back(self, loads: Array) -> Array:
        """The transpose: from loads on the state to loads on u."""
        if self._is_identity:
            return loads
        return self._space.load_from(self._state_space, self._inverse.solve_transposed(loads))
