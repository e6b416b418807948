"""Spaces of a few numbers: one for each zone of a mesh, or some that hold everywhere."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self
from weakref import WeakValueDictionary

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from petsc4py import PETSc

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, forms
from bayes_fem.fem.coefficients import Tag
from bayes_fem.fem.components import local_size, owned_size
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fingerprints import fingerprint
from bayes_fem.fem.points import Labels, locate, point_label, shared_points
from bayes_fem.fem.tags import entry_of_each, known_tags
from bayes_fem.linalg import random
from bayes_fem.linalg.embedding import Embedding, picking
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.shell import shell_on_subset
from bayes_fem.model.arrays import real_array
from bayes_fem.model.observation import Observation
from bayes_fem.model.types import GivenField
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest

type Zone = Tag | Sequence[Tag]

_made: WeakValueDictionary[int, "FewValues"] = WeakValueDictionary()


class FewValues:
    """A `zone_space` or a `scalar_space`. Rank 0 holds its vectors, which are the values.

    Its fields are Functions on V, and a user may also give one as the sequence of its values.
    `Discretisation` documents the methods that have no docstring here. All are collective.

    Attributes:
        V: The DOLFINx space on which to make the unknown of a weak form.
        zones: The tags of each zone; None for numbers that hold everywhere.
        numbering: For each entry of a Function on V, the index of its value, or −1 if it is zero.
        elements: The whole space that it was made from.
    """

    def __init__(
        self,
        elements: FiniteElements,
        V: fem.FunctionSpace,
        numbering: NDArray[np.integer],
        size: int,
        zones: Sequence[Zone] | None,
    ) -> None:
        self.elements, self.V, self.numbering = elements.whole, V, numbering
        self.mesh, self.comm, self.size, self.zones = V.mesh, elements.comm, size, zones
        self.dimension, self.setup_time = elements.dimension, elements.setup_time
        self.coefficients = elements.coefficients
        self._owned = np.arange(size if self.comm.rank == 0 else 0)
        self.embedding = Embedding(self._owned, len(self._owned), self.comm)
        ones = ufl.as_vector([1.0] * V.value_size) if V.value_shape else 1.0
        self._weights = self._assembled(ufl.inner(ones, ufl.TestFunction(V)) * ufl.dx)
        self._volumes = self._summed(self._weights)
        _made[id(V)] = self

    @staticmethod
    def made_on(V: fem.FunctionSpace) -> "FewValues | None":
        """The one whose DOLFINx space this is, if it is still in use."""
        found = _made.get(id(V))
        return found if V.mesh.comm.allreduce(found is not None, op=MPI.LAND) else None

    def __repr__(self) -> str:
        return f"scalar_space({self.size})" if self.zones is None else f"zone_space({self.zones})"

    def values(self, field: GivenField, name: str = "the field") -> Array:
        """All the values of a field, such as the posterior mean, on every rank.

        A field that varies within a zone gives its mean there. `name` is for messages.
        """
        if isinstance(field, fem.Function) and field.function_space == self.V:
            function = field
        elif isinstance(field, Real | Sequence | np.ndarray) or self.zones is None:
            requirement = f"{name} must be one finite number, or {self.size} of them"
            given = real_array(field, requirement)
            if given.shape not in ((), (self.size,)) or not np.isfinite(given).all():
                raise InputError(requirement)
            return np.broadcast_to(given, self.size).copy()
        else:
            function = fields.interpolated(self.V, field, name)
        return self._summed(self._weights * function.x.array[: len(self._weights)]) / self._volumes

    def spreading(self, numbering: NDArray[np.integer]) -> Matrix:
        """The matrix that gives this rank the values with these indices, and 0 for −1."""
        return picking(numbering, len(self._owned), self.comm)

    @property
    def whole(self) -> Self:
        return self

    @property
    def volume(self) -> float:
        return self.elements.volume

    @cached_property
    def mass(self) -> Matrix:
        return Matrix.from_diagonal(self._volumes[self._owned], self.comm)

    @property
    def root_volumes(self) -> Array:
        return np.sqrt(self._volumes[self._owned])

    def apply_mass(self, vectors: Array) -> Array:
        return vectors * self._volumes[self._owned]

    def solve_mass(self, duals: Array) -> Array:
        return duals / self._volumes[self._owned]

    def from_orthonormal(self, coordinates: Array) -> Array:
        return coordinates / self.root_volumes

    def to_orthonormal(self, vectors: Array) -> Array:
        return vectors * self.root_volumes

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return random.normals(random.keys_of(self._owned), seed, stream, draws) / self.root_volumes

    def has_domain_of(self, other: object) -> bool:
        return other is self

    def duals_from(self, other: "FewValues", vectors: Array) -> Array:
        return self.apply_mass(vectors)

    def interpolate(self, field: GivenField, name: str = "the field") -> fem.Function:
        return self.function(self.vector(field, name))

    def vector(self, field: GivenField, name: str = "the field") -> Array:
        return self.values(field, name)[self._owned]

    def dual(self, field: GivenField, name: str) -> Array:
        return self.apply_mass(self.vector(field, name))

    def function(self, vector: Array, name: str = "") -> fem.Function:
        result = fem.Function(self.V, name=name or None)
        result.x.array[:] = np.append(self.comm.bcast(vector), 0.0)[self.numbering]
        return result

    def norm(self, field: GivenField) -> float:
        return math.sqrt(self._volumes @ self.values(field) ** 2)

    def combined(self, terms: Sequence[tuple[float, GivenField]], name: str = "") -> fem.Function:
        vectors = [weight * self.vector(field) for weight, field in terms]
        return self.function(np.sum(vectors, axis=0), name)

    def fingerprint(self, *inputs: object) -> int | None:
        return fingerprint(self.comm, *inputs)

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def boundary_values(self, field: fem.Function) -> Array:
        return np.zeros(0)

    def nodal_function(self, values: Array, name: str, on_boundary: object) -> fem.Function:
        return self.function(values, name)

    def functional(self, form: ufl.Form | ArrayLike) -> Array:
        """The dual vector of a form in the test function of V, or of a weight for each value."""
        if not isinstance(form, ufl.Form):
            return self.vector(np.asarray(form), "a functional that is no UFL form")
        forms.require_arguments(form, self.V, 1, "a functional")
        return self._summed(self._assembled(form))[self._owned]

    def functional_of(self, form: ufl.Form | ArrayLike, field: GivenField) -> float:
        return self.comm.allreduce(self.functional(form) @ self.vector(field))

    def evaluation(self, points: ArrayLike, labels: Labels = point_label) -> Observation:
        return _ValuesAtPoints(self, points, labels)

    def quadrature(self) -> None:
        return None

    def petsc_matrix(self, action: Map, fixed_diagonal: float = 1.0) -> PETSc.Mat:
        return shell_on_subset(self.embedding, action, fixed_diagonal)

    def mesh_error(self, posterior: Any, request: MeshErrorRequest) -> MeshError:
        """That of a `Posterior` on this space; `InputError` if it cannot be had."""
        return self.elements.mesh_error(posterior, request)

    def carried(self, carrier: Any) -> "FewValues":
        """The same space on a finer mesh."""
        elements = carrier(self.elements)
        if self.zones is not None:
            return zone_space(elements, self.zones)
        return scalar_space(elements, self.size if self.V.value_shape else None)

    def carried_field(self, field: GivenField, carrier: Any) -> fem.Function:
        """The same field on the finer mesh."""
        return carrier(self).interpolate(self.values(field))

    def _assembled(self, form: ufl.Form) -> Array:
        dual = fem.assemble_vector(forms.compiled(form, self.comm))
        dual.scatter_reverse(la.InsertMode.add)
        return dual.array[: owned_size(self.V)].copy()

    def _summed(self, entries: Array) -> Array:
        """For each value, the sum of the owned entries of all ranks that belong to it."""
        sums = np.bincount(self.numbering[: len(entries)] + 1, entries, self.size + 1)[1:]
        return self.comm.allreduce(sums.astype(np.float64))


def zone_space(space: FiniteElements, zones: Sequence[Zone] | None = None) -> FewValues:
    """The space of an unknown that has one value in each zone, and is zero elsewhere. Collective.

    Its `values(field)` gives them as an array, and `independent` is its prior.

    Args:
        space: A `Space` with cell tags. For zones of a wall, give its `facet_space`.
        zones: A tag, or a list of tags, for each zone. By default each tag is a zone, in order.
    """
    if not isinstance(space, FiniteElements):
        raise InputError(f"zone_space needs a Space, not {type(space).__name__}")
    if zones is None:
        if (tags := space.coefficients.tags["cell"]) is None:
            raise InputError("zone_space needs a space with cell tags")
        zones = list(known_tags(tags, space.comm))
    if not isinstance(zones, Sequence | np.ndarray) or isinstance(zones, str) or not len(zones):
        raise InputError("the zones must be a list, with a tag or a list of tags for each")
    V = fem.functionspace(space.mesh, ("DG", 0))
    named = [each if np.ndim(each) == 0 else tuple(each) for each in zones]  # type: ignore[arg-type]
    table = {each: index for index, each in enumerate(named)}
    if len(table) < len(named):
        raise InputError(f"a zone is named twice in {named}")
    numbers, dofs = la.vector(V.dofmap.index_map, dtype=np.int32), V.dofmap.list[:, 0]
    numbers.array[dofs] = entry_of_each(
        table, space.coefficients.cells, len(dofs), space.comm, "their zones"
    )
    numbers.scatter_forward()
    return FewValues(space, V, numbers.array.copy(), len(named), named)


def scalar_space(space: FiniteElements, count: int | None = None) -> FewValues:
    """The space of an unknown number u, or with a `count` of the numbers u[0], u[1], …. Collective.

    Its `values(field)` gives them as an array, and `independent` is its prior. `space` is any
    `Space` on the mesh of the state.
    """
    if not isinstance(space, FiniteElements):
        raise InputError(f"scalar_space needs a Space, not {type(space).__name__}")
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise InputError(f"the count must be a whole number, at least 1, not {count!r}")
    V = constants_on(space.mesh, () if count is None else (int(count),))
    return FewValues(space, V, np.arange(local_size(V)), V.value_size, None)


def constants_on(mesh: Any, shape: tuple[int, ...] = ()) -> fem.FunctionSpace:
    """The DOLFINx space of the functions that are constant on a whole mesh. Collective."""
    return fem.functionspace(mesh, basix.ufl.real_element(mesh.basix_cell(), shape))


class _ValuesAtPoints(Observation):
    """The value of each point's zone, or at each point all the numbers that hold everywhere."""

    is_verified = True

    def __init__(self, space: FewValues, points: ArrayLike, labels: Labels) -> None:
        self.space, self.points = space, shared_points(space.mesh, points)
        self._shape = (len(self.points), *space.V.value_shape)
        if space.zones is None:
            self.owned = np.arange(len(self) if space.comm.rank == 0 else 0)
            indices = self.owned % space.size
        else:
            found = locate(space.V, self.points, labels)
            self.owned = found.indices
            indices = space.numbering[space.V.dofmap.list[found.cells, 0]]
        self._matrix = space.spreading(indices)

    def __len__(self) -> int:
        return math.prod(self._shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def matrix(self) -> Matrix:
        return self._matrix

    def apply(self, vectors: Array) -> Array:
        return self._matrix @ vectors

    def apply_adjoint(self, readings: Array) -> Array:
        return self._matrix.transposed_times(readings)

    def carried(self, carrier: Any) -> Observation:
        """The same readings on a finer mesh."""
        return carrier(self.space).evaluation(self.points)
