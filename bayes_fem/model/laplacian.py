"""The elliptic operator A0 whose powers make up the paper's models."""

from typing import Any, Protocol

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField, Reaction


class Multiplier(Protocol):
    """Multiplication by a field that is not constant."""

    @property
    def minimum(self) -> float:
        """The least value of the field."""

    @property
    def mean(self) -> float:
        """The mean of the field over the domain."""

    @property
    def maximum(self) -> float:
        """The largest value of the field."""

    @property
    def excess(self) -> Reaction:
        """The field minus its minimum, in the form that `Pencil.with_reaction` takes."""

    def deviation(self, vectors: Array) -> Array:
        """The dual vectors of (field − mean) times a block of vectors. Collective."""

    def __add__(self, other: Any) -> "Multiplier": ...


class MatrixFunction(Protocol):
    """A small matrix of functions of A0.

    Attributes:
        rounding_error: What rounding may have added to the error of the last result.
    """

    rounding_error: float

    def __call__(self, duals: Array, atol: float, /) -> Array:
        """From dual vectors (inputs, columns, entries) to vectors (outputs, columns, entries).

        The error is about `atol` in the L² norm of the whole result. Collective.
        """


class Pencil(Protocol):
    """The stiffness and mass matrices (K, M) of A0 = M⁻¹K, and functions of A0. All collective."""

    @property
    def lowest(self) -> float:
        """A lower bound of the eigenvalues."""

    @property
    def highest(self) -> float:
        """An upper bound of the eigenvalues."""

    @property
    def eigenvalues(self) -> Array | None:
        """All the eigenvalues, if the basis is that of the eigenfunctions."""

    def with_reaction(self, reaction: Reaction) -> "Pencil":
        """The pencil of A0 plus a multiplier's `excess`."""

    def smoothed_norm(self, duals: Array, cutoff: float, /) -> float:
        """About the L² norm of the part of a block with eigenvalues below `cutoff`."""

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        of_duals: bool = False,
    ) -> Map:
        """symbol(A0), for a positive symbol that behaves like (μ + shift)^order.

        The map takes vectors, or with `of_duals` dual vectors, and gives vectors.
        """

    def matrix_function(
        self, symbol: Symbol, crossover: float, options: SolverOptions, /
    ) -> MatrixFunction:
        """The matrix of functions of A0 that `symbol` gives, which bend near one eigenvalue."""


class Laplacian(Protocol):
    """A0: a symmetric, positive operator of second order on a space.

    Attributes:
        dispersion: (offset, slope). A wave with the wavenumber k has about the eigenvalue
            offset + slope · k².
    """

    dispersion: tuple[float, float]

    @property
    def space(self) -> Discretisation:
        """The functions that it acts on, which vanish on its Dirichlet boundary."""

    @property
    def pencil(self) -> Pencil:
        """Its matrices, assembled on first use. Collective."""

    def multiplier(self, field: GivenField) -> Multiplier:
        """Multiplication by a user's field, on its space. Collective."""

    def kernel_diagonal(
        self, symbol: Symbol, options: SolverOptions, evaluation: Any = None
    ) -> tuple[Array, Array] | None:
        """The kernel of a positive function of A0 at (x, x), and a bound on its error. Collective.

        x runs over this rank's free nodes, or over its points of an `evaluation`. The result is
        None if it would take too much memory.
        """


def eigenvalue_at(laplacian: Laplacian, squared_wavenumber: Any) -> Any:
    """About the eigenvalue that a wave has, for a number or an array of squared wavenumbers."""
    offset, slope = laplacian.dispersion
    return offset + slope * squared_wavenumber
