"""What the statistics need to know of a space of functions.

A *vector* is the array of the coefficients of a function that this rank owns. A *dual vector* holds
the function's inner products with the basis functions: it is the mass matrix times the vector.
Leading axes make a *block* of either. Every method here is collective.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, Protocol, Self

from mpi4py import MPI

from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.model.types import Field, Functional, GivenField
from bayes_fem.stopwatch import Stopwatch


class Stream(IntEnum):
    """What random numbers are for. One seed gives independent numbers for each purpose."""

    DRAW = 0
    DATA_NOISE = 1
    SAMPLE_PRIOR = 2
    SAMPLE_NOISE = 3
    PROBE = 4
    SAMPLE_TREND = 5


class InnerProductSpace(Protocol):
    """Distributed vectors with an inner product."""

    comm: MPI.Intracomm

    @property
    def size(self) -> int:
        """The number of entries of a vector on all ranks together."""

    @property
    def root_volumes(self) -> Array:
        """Weights for this rank's entries that make a vector's Euclidean norm about its own."""

    def apply_mass(self, vectors: Array) -> Array:
        """The dual vectors of a block of vectors."""

    def from_orthonormal(self, coordinates: Array) -> Array:
        """The vectors that have these coordinates in a fixed orthonormal basis."""

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        """A vector of white noise for each of the numbered draws, the same on any ranks."""


class Discretisation(InnerProductSpace, Protocol):
    """Finite elements or a sine basis, perhaps with some degrees of freedom fixed at zero.

    Two are equal if they hold the same functions.

    Attributes:
        dimension: That of the domain.
        setup_time: Counts the assembly and solver set-up on this space and its subspaces.
    """

    dimension: int
    setup_time: Stopwatch

    @property
    def volume(self) -> float:
        """That of the domain."""

    @property
    def whole(self) -> Self:
        """The same space with no degree of freedom fixed."""

    @property
    def embedding(self) -> Embedding:
        """The place of its vectors among those of the `whole` space."""

    @property
    def mass(self) -> Matrix | None:
        """The mass matrix, or None if the basis is orthonormal."""

    def solve_mass(self, duals: Array) -> Array:
        """The vectors of a block of dual vectors."""

    def to_orthonormal(self, vectors: Array) -> Array:
        """The inverse of `from_orthonormal`."""

    def has_domain_of(self, other: "Discretisation") -> bool:
        """Whether functions of both spaces can be multiplied and integrated."""

    def duals_from(self, other: Any, vectors: Array) -> Array:
        """The dual vectors, in this space, of vectors of another space on the same domain."""

    def interpolate(self, field: GivenField, name: str) -> Field:
        """A copy of a user's field, in the form of a result. `name` is for messages."""

    def vector(self, field: GivenField, name: str) -> Array:
        """The free coefficients of a user's field."""

    def dual(self, field: GivenField, name: str) -> Array:
        """The dual vector of a user's field, which need not vanish where the space does."""

    def function(self, vector: Array, name: str) -> Field:
        """A vector as a field for the user."""

    def norm(self, field: GivenField) -> float:
        """The L² norm of a user's field."""

    def combined(self, terms: Sequence[tuple[float, GivenField]], name: str = "") -> Field:
        """The sum of weight × field over the terms, as a new field."""

    def fingerprint(self, *inputs: object) -> int | None:
        """A number that changes if a user changes these fields; None if they cannot be changed."""

    def nodal_values(self, vectors: Array) -> Array:
        """The values of a block of vectors at this rank's free nodes."""

    def boundary_values(self, field: Field) -> Any:
        """What `nodal_function` needs to give a new field the same values at the fixed nodes."""

    def nodal_function(self, values: Array, name: str, on_boundary: Any) -> Field:
        """The field with these values at the free nodes, and `on_boundary` at the others."""

    def functional(self, form: Functional) -> Array:
        """The dual vector of a user's linear functional."""

    def functional_of(self, form: Functional, field: GivenField) -> float:
        """The value of a user's linear functional for a field."""

    def evaluation(self, points: Any) -> Any:
        """The `Observation` of the values at points of shape (count, dimension)."""

    def quadrature(self) -> Any:
        """An `Observation` whose weighted sum of squares is the squared L² norm, or None."""

    def petsc_matrix(self, action: Any, fixed_diagonal: float = 1.0) -> Any:
        """A symmetric map between vectors and dual vectors, as a PETSc matrix.

        It acts on the whole space, as `fixed_diagonal` times the identity at the fixed nodes.
        """
