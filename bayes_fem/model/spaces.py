"""What the inference code needs of a discretisation.

A *vector* holds the coefficients of a function that this rank owns, and a *load* its inner products
with the basis. Leading axes make a block of them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc

from bayes_fem.model.types import Field, Functional, GivenField, Reaction
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol
from bayes_fem.stopwatch import Stopwatch

if TYPE_CHECKING:
    from bayes_fem.solvers.equations import Diagonals, NormalEquations, Solver
    from bayes_fem.model.data import Readings


class Multiplier(Protocol):
    """Multiplication by a field that is not constant."""

    @property
    def minimum(self) -> float: ...

    @property
    def mean(self) -> float: ...

    @property
    def maximum(self) -> float: ...

    @property
    def excess(self) -> Reaction:
        """The field minus its minimum, in the form that `Pencil.with_reaction` takes."""

    def deviation(self, vectors: Array) -> Array:
        """The loads of the field minus its mean, times the vectors."""

    def __add__(self, other: Any) -> "Multiplier": ...


class Pencil(Protocol):
    """The inner product, and functions of A0."""

    size: int

    @property
    def lowest(self) -> float:
        """A lower bound of the eigenvalues."""

    @property
    def highest(self) -> float:
        """An upper bound of the eigenvalues."""

    def with_reaction(self, reaction: Reaction) -> "Pencil":
        """The pencil of A0 plus a multiplier's excess."""

    def load(self, vectors: Array) -> Array: ...

    def unload(self, loads: Array) -> Array:
        """The inverse of `load`."""

    @property
    def root_volumes(self) -> Array:
        """Multiplied by these, a vector's Euclidean norm is about its L² norm."""

    def whiten(self, coordinates: Array) -> Array:
        """The vectors that have these coordinates in a fixed orthonormal basis."""

    def smoothed_norm(self, loads: Array, knee: float) -> float:
        """About the L² norm of the part of a block with eigenvalues below `knee`."""

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        solves: float,
        of_loads: bool = False,
    ) -> Callable[[Array], Array]:
        """A positive function like (μ + shift)^order, from vectors, or their loads, to vectors."""

    def matrix_function(
        self, symbol: Symbol, knee: float, options: SolverOptions, solves: float
    ) -> Callable[[Array, float], Array]:
        """A matrix of functions, from loads and an absolute tolerance to vectors."""


class Discretisation(Protocol):
    """Finite elements or a sine basis. Fields come and go in the form that its users know."""

    comm: MPI.Intracomm
    dimension: int
    setup_time: Stopwatch
    dispersion: tuple[float, float]
    """A wave with the wavenumber k has about the eigenvalue dispersion[0] + dispersion[1] k²."""

    @property
    def pencil(self) -> Pencil: ...

    @property
    def volume(self) -> float: ...

    def eigenvalue_at(self, squared_wavenumber: Any) -> Any: ...

    def fingerprint(self, *inputs: object) -> int | None:
        """A number that changes if a user changes these fields; None if they cannot be changed."""

    def has_nodes_of(self, other: object) -> bool:
        """Whether the other is this space, perhaps with other walls or another A0."""

    def interpolate(self, field: GivenField, name: str) -> Field:
        """A user's field, in the form of a result."""

    def vector(self, field: GivenField, name: str) -> Array:
        """The coefficients of a user's field. `name` is for messages."""

    def load(self, field: GivenField, name: str) -> Array:
        """The load of a user's field, which need not vanish on the boundary."""

    def load_from(self, other: Any, vectors: Array) -> Array:
        """The loads of vectors of this space, or of one that differs only in its walls."""

    def function(self, vector: Array, name: str) -> Field:
        """A vector as a field for the user."""

    def norm(self, field: GivenField) -> float:
        """The L² norm of a user's field."""

    def combined(self, terms: Sequence[tuple[float, GivenField]], name: str = "") -> Field:
        """A weighted sum of a user's fields, as a new field."""

    def wall_values(self, field: Field) -> Any:
        """What `nodal_function` needs to give a new field the same values on the walls."""

    def nodal_values(self, vectors: Array) -> Array:
        """The values at this rank's interior nodes."""

    def nodal_function(self, values: Array, name: str, on_wall: Any) -> Field:
        """The field with these values at the interior nodes."""

    def probes(self, points: ArrayLike) -> "Readings":
        """The map to the values at points."""

    def everywhere(self) -> Any:
        """Readings that amount to observing the whole field. Needed only with a second A0."""

    def functional(self, form: Functional) -> Array:
        """The load of a user's linear functional."""

    def functional_of(self, form: Functional, field: GivenField) -> float:
        """Its value for a field."""

    def multiplier(self, field: GivenField) -> Multiplier: ...

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        """Vectors of white noise that depend on the arguments only, not on the ranks."""

    def solver(self, equations: "NormalEquations", options: SolverOptions, solves: int) -> "Solver":
        """The quickest solver, if it is to solve for that many columns in all."""

    # Short cuts. Each gives None where it does not apply or costs too much.

    def exact_variances(self, equations: "NormalEquations") -> "Diagonals | None": ...

    def exact_traces(self, equations: "NormalEquations") -> tuple[float, float] | None:
        """tr B⁻¹ and tr B⁻¹HB⁻¹."""

    def exact_log_determinant(
        self, equations: "NormalEquations", solver: "Solver | None" = None
    ) -> float | None:
        """log det(I + C0 H / λ). A solver that has solved these equations may lend its factors."""

    def exact_diagonal(
        self, symbol: Symbol, rtol: float, probes: "Readings | None" = None
    ) -> tuple[Array, Array] | None:
        """The kernel of a positive function of A0 at (x, x), and a bound on its error.

        x runs over this rank's interior nodes, or its points of the `probes`.
        """

    def petsc_matrix(
        self, action: Callable[[Array], Array], pinned_diagonal: float = 1.0
    ) -> PETSc.Mat:
        """A symmetric map from vectors to loads, as a PETSc matrix."""
