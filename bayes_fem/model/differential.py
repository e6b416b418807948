"""What a differential operator A offers, so that the fast solvers can use its structure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable

from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.memory import MemoryBudget
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.laplacian import Laplacian
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field, GivenField, Reaction


@dataclass(frozen=True)
class LinearMap:
    """A linear map on blocks, with its transpose. Calling either is collective.

    Attributes:
        apply: Takes a block whose last axis has this rank's entries, and keeps the leading axes.
        apply_adjoint: The transposed matrix. It takes the duals of what `apply` gives to the duals
            of what `apply` takes, so no mass matrix enters.
    """

    apply: Map
    apply_adjoint: Map


class Load(Protocol):
    """How the unknown enters a PDE: the L of A z = L u. All methods are collective.

    L is the matrix of a bilinear form. It need not be symmetric or square, and is never inverted.
    """

    def dual(self, u: GivenField) -> Array:
        """L u for a user's field, as a dual vector of the state's space."""

    def on_vectors(self, domain: Any) -> LinearMap:
        """L, from vectors of a `Discretisation` of u to dual vectors of the state's space."""

    def matrix(self, domain: Any) -> Matrix:
        """L between whole spaces: from `domain`, which has no fixed node, to that of the state.

        Only the block solvers ask for it, with the state's own whole space as the domain.
        """


@dataclass(frozen=True)
class VolumeLoad:
    """The usual `Load`: u is a source in the whole domain, so L is the mass matrix."""

    space: Discretisation

    def dual(self, u: GivenField) -> Array:
        return self.space.dual(u, "u")

    def on_vectors(self, domain: Discretisation) -> LinearMap:
        return LinearMap(
            partial(self.space.duals_from, domain), partial(domain.duals_from, self.space)
        )

    def matrix(self, domain: Discretisation) -> Matrix:
        assert domain == self.space.whole and domain.mass is not None
        return domain.mass


class SparseFactor(Protocol):
    """A factor scale · (E + minimum) of second order, where E is a sparse matrix over the mass."""

    @property
    def laplacian(self) -> Laplacian:
        """An operator on the same space whose eigenvalues are about those of E."""

    @property
    def scale(self) -> float:
        """The number that is taken out of the factor."""

    @property
    def minimum(self) -> float:
        """The constant reaction, which the solvers treat exactly."""

    @property
    def excess(self) -> Reaction | None:
        """The part of E that its `hierarchy` leaves out."""

    @property
    def hierarchy(self) -> Multigrid | None:
        """A multigrid hierarchy for E; None if E is unlike diffusion. Collective."""

    def matrices(self, transposed: bool) -> list[tuple[float, Matrix]]:
        """Weighted matrices whose sum is the factor over its scale, or its transpose."""

    def log_determinant(self, budget: MemoryBudget) -> float | None:
        """That of the sum of the `matrices`; None if rounding errors spoil it. Collective."""


@runtime_checkable
class DifferentialOperator(Protocol):
    """The A of y = A⁻¹u: an `Operator`, or a discretisation's own kind of PDE.

    It may also have a `load` and a `slowdown`; see `load_of` and `slowdown_of`.
    """

    @property
    def space(self) -> Discretisation:
        """That of the state."""

    @property
    def laplacian(self) -> Laplacian:
        """The operator whose eigenvalues `symbol` takes."""

    @property
    def order(self) -> float:
        """The power of the Laplacian that A behaves like on short waves."""

    @property
    def particular_solution(self) -> Field | None:
        """The state for u = 0, from known sources and boundary values; None if that is zero."""

    def symbol(self, eigenvalues: Array) -> Array:
        """About the size of A on waves with these eigenvalues, for choosing scales and solvers."""

    def sparse_factors(self) -> Sequence[SparseFactor] | None:
        """Factors whose product is A: none for the identity, and None if A is no such product."""

    def inverse(self, options: SolverOptions) -> LinearMap:
        """A⁻¹, from dual vectors to vectors. Collective."""

    def current(self) -> Self:
        """The operator for the values that its Constants and Functions have now. Collective."""

    def frozen(self) -> Self:
        """The same operator, but one that no longer follows its Constants and Functions."""


def load_of(A: DifferentialOperator) -> Load:
    """The L with which the state is A⁻¹ L u: the operator's `load`, or else the mass matrix."""
    return getattr(A, "load", None) or VolumeLoad(A.space)


def slowdown_of(A: DifferentialOperator) -> float:
    """About how many times longer multigrid takes for A than for plain diffusion. Collective."""
    return getattr(A, "slowdown", 1.0)
