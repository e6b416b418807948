"""Values at the nodes of a mesh and at further points, with no finite elements between them."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc
from scipy import sparse
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, manifolds
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.point_sums import PointSum
from bayes_fem.fem.points import Labels, evaluate, point_label, shared_points
from bayes_fem.fem.space import Space
from bayes_fem.linalg import random
from bayes_fem.linalg.cluster_tree import Indices, rounded
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.vecchia import Tiling
from bayes_fem.model.observation import Observation
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.solvers.kriging import KrigingSolver

# The further points have no volume, but an inner product needs positive weights.
_VOLUME_OF_POINTS = 1e-12
# The tilings of the readings and of all the points are needed in turn.
_TILINGS_KEPT = 3


class PointField(fem.Function):
    """A Function that also has values at the further points of a `MeshFreeSpace`.

    Attributes:
        space: That space.
        vector: This rank's values at its nodes and points.
    """

    space: "MeshFreeSpace"
    vector: Array


class MeshFreeSpace:
    """The values of a field at some points, and at the nodes of a mesh that only shows it.

    On this space `matern` is the stationary process itself, with no walls and no error from the
    mesh. It serves kriging: `Sensors` read u itself, with any likelihood. Results are Functions
    with the right values at the nodes, and a UFL form is a sum over those. A `PointSum` is a
    functional with points of its own.

    `Discretisation` documents the methods that have no docstring here. All are collective.

    Args:
        elements: The `Space` of the results.
        points: Of shape (count, dimension): those of all sensors, and all at which `at` will be
            asked. They need not lie in the mesh. On a curve or surface, the covariance depends on
            the straight distance through space, which on the globe is the chord.

    Attributes:
        points: The nodes and the further points, in Cartesian coordinates, on every rank.
        positions: The same in the unit box, without the rounding errors that differ between ranks.
        owned: The index among those of each entry of this rank's vectors.
    """

    def __init__(self, elements: Space, points: ArrayLike) -> None:
        if not isinstance(elements, Space):
            raise InputError(f"a MeshFreeSpace needs a Space, not {type(elements).__name__}")
        self.elements, self.V, self.mesh = elements, elements.V, elements.mesh
        self.comm, self.dimension = elements.comm, elements.dimension
        self.setup_time, self.volume = elements.setup_time, elements.volume
        self.coefficients, self.degree, self.dofs = (
            elements.coefficients,
            elements.degree,
            elements.dofs,
        )
        comm, self._nodes = self.comm, len(elements.embedding.free)
        self._axes = manifolds.axis_count(self.mesh)
        nodes = comm.allgather(fields.node_coordinates(self.V)[: self._nodes, : self._axes])
        further = np.unique(self._cartesian(shared_points(self.mesh, points)), axis=0)
        places = np.vstack([*nodes, further])
        order = np.lexsort(rounded(places).T)
        self.points, self.size, self._further = places[order], len(places), further
        self.positions = rounded(self.points)
        self._share = slice(*(len(further) * (comm.rank + np.arange(2)) // comm.size))
        of_nodes, of_further = np.split(np.argsort(order), [self.dofs])
        first = sum(map(len, nodes[: comm.rank]))
        self.owned = np.append(of_nodes[first : first + self._nodes], of_further[self._share])
        self._everyones = np.concatenate(comm.allgather(self.owned))
        self._of_further = of_further
        self.embedding = Embedding(np.arange(len(self.owned)), len(self.owned), comm)
        self._tilings: dict[tuple[bytes, bytes], Tiling] = {}

    def __repr__(self) -> str:
        return f"MeshFreeSpace({len(self._further)} points, and the nodes of {self.elements})"

    def gathered(self, vectors: Array) -> Array:
        """From a block of shape (columns, entries) to its values at all points, (size, columns)."""
        whole = np.empty((self.size, len(vectors)))
        whole[self._everyones] = np.hstack(self.comm.allgather(vectors)).T
        return whole

    def tiling(self, indices: Indices, metric: Array) -> Tiling:
        """That of `positions[indices] @ metric`. The last few are kept. It does not communicate."""
        key = indices.tobytes(), metric.astype(np.float32).tobytes()
        tiling = self._tilings.pop(key, None)
        tiling = tiling or Tiling(self.positions[indices] @ metric, self.dimension)
        self._tilings = dict([*self._tilings.items(), (key, tiling)][-_TILINGS_KEPT:])
        return tiling

    def indices_of(self, points: Array, labels: Labels) -> Indices:
        """The place of each among `points`; one that is not there is refused under its label."""
        points, found = self._cartesian(points), np.full(len(points), -1)
        if len(self._further):
            gaps, nearest = self._tree_of_further.query(points)
            found[gaps == 0] = self._of_further[nearest[gaps == 0]]
        if len(rest := np.flatnonzero(found < 0)):
            gaps, found[rest] = KDTree(self.points).query(points[rest])
            if (is_absent := gaps > 1e-14 * np.abs(self.points).max()).any():
                raise InputError(
                    f"{labels(int(rest[is_absent][0]))} is not among the points or the nodes of "
                    "the MeshFreeSpace: give it to the space when you make that"
                )
        return found

    def mesh_error(self, posterior: Posterior, request: MeshErrorRequest) -> MeshError:
        """The error at the points and the nodes, which is 0 unless the readings are very many."""
        solver = KrigingSolver(posterior.equations, posterior.problem.options)
        mean, std = solver.approximation_errors(posterior.trend.residuals, posterior.tau)
        return MeshError(mean, std, std)

    def approximations(self, posterior: Posterior) -> tuple[bool, float | None]:
        """How a posterior differs from that of exact kriging.

        Returns:
            Whether the readings are so many that they are kriged by tiles; and the sd to which
            their noise was raised for double precision, or None if that changes nothing.
        """
        solver = KrigingSolver(posterior.equations, posterior.problem.options)
        raised = solver.raised_noise()
        return solver.is_tiled, None if raised is None else posterior.tau * math.sqrt(raised)

    def quadrature_sd(self, posterior: Posterior, form: ufl.Form | PointSum) -> float:
        """About the error of a functional from waves that are too short for its points."""
        function, weights = posterior.equations.prior.covariance_function, self.functional(form)
        assert function is not None
        modes = form.density * self.volume if isinstance(form, PointSum) else self.dofs
        missed = posterior.tau**2 * function.variance_beyond(modes)
        return math.sqrt(missed * self.comm.allreduce(weights @ weights))

    def evaluation(self, points: ArrayLike, labels: Labels = point_label) -> "PointValues":
        return PointValues(self, points, labels)

    def interpolate(self, field: FieldLike, name: str = "the field") -> PointField:
        """A new field from a number, UFL expression, Function or function of x."""
        return self.function(self.vector(field, name), name)

    def norm(self, field: FieldLike) -> float:
        """The L² norm on the mesh of a number, UFL expression, Function or function of x."""
        return self.elements.norm(field)

    def vector(self, field: FieldLike, name: str = "the field") -> Array:
        nodal, further = self.elements.vector(field, name), self._further
        if isinstance(field, PointField) and field.space is self:
            # A user may have changed the nodal values since, which leaves only those to go by.
            is_unchanged = np.array_equal(nodal, field.vector[: self._nodes])
            if self.comm.allreduce(is_unchanged, op=MPI.LAND):
                return field.vector.copy()
        if isinstance(field, Real):
            values = np.full(len(further), float(field))
        elif fields.is_python_function(field):
            x = np.pad(further.T, [(0, 3 - self._axes), (0, 0)])
            values = fields.sampled(field, manifolds.user_coordinates(self.mesh, x), name)
        else:
            values = evaluate(self.elements.function(nodal), further)
        return np.append(nodal, values[self._share])

    def function(self, vector: Array, name: str = "") -> PointField:
        self.elements.geometry.require_unmoved()
        field = PointField(self.V, name=name or None)
        field.x.array[: self._nodes] = vector[: self._nodes]
        field.x.scatter_forward()
        field.space, field.vector = self, vector.copy()
        return field

    def combined(self, terms: Sequence[tuple[float, FieldLike]], name: str = "") -> PointField:
        return self.function(np.sum([w * self.vector(field) for w, field in terms], axis=0), name)

    def dual(self, field: FieldLike, name: str) -> Array:
        return self.apply_mass(self.vector(field, name))

    def functional(self, form: ufl.Form | PointSum) -> Array:
        if isinstance(form, PointSum):
            indices = self.indices_of(form.points, point_label)
            return np.bincount(indices, form.weights, self.size)[self.owned].astype(float)
        return np.pad(self.elements.functional(form), (0, len(self.owned) - self._nodes))

    def functional_of(self, form: ufl.Form | PointSum, field: fem.Function) -> float:
        if isinstance(form, PointSum):
            return self.comm.allreduce(self.functional(form) @ self.vector(field))
        return self.elements.functional_of(form, field)

    @property
    def whole(self) -> Self:
        return self

    @cached_property
    def root_volumes(self) -> Array:
        shares = self.elements.whole.mass.diagonal
        volumes = np.full(len(self.owned), _VOLUME_OF_POINTS * self.volume / self.size)
        volumes[: self._nodes] = shares * self.volume / self.comm.allreduce(shares.sum())
        return np.sqrt(volumes)

    @cached_property
    def mass(self) -> Matrix:
        return Matrix.from_diagonal(self.root_volumes**2, self.comm)

    def apply_mass(self, vectors: Array) -> Array:
        return vectors * self.root_volumes**2

    def solve_mass(self, duals: Array) -> Array:
        return duals / self.root_volumes**2

    def from_orthonormal(self, coordinates: Array) -> Array:
        return coordinates / self.root_volumes

    def to_orthonormal(self, vectors: Array) -> Array:
        return vectors * self.root_volumes

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return random.normals(random.keys_of(self.owned), seed, stream, draws) / self.root_volumes

    def has_domain_of(self, other: object) -> bool:
        return other is self

    def duals_from(self, other: object, vectors: Array) -> Array:
        return self.apply_mass(vectors)

    def fingerprint(self, *inputs: object) -> int | None:
        return self.elements.fingerprint(*inputs)

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def boundary_values(self, field: fem.Function) -> Array:
        return np.zeros(0)

    def nodal_function(self, values: Array, name: str, on_boundary: object) -> PointField:
        return self.function(values, name)

    def quadrature(self) -> None:
        raise InputError("a MeshFreeSpace takes Sensors: for an observed field, use a Space")

    def petsc_matrix(self, action: Map, fixed_diagonal: float = 1.0) -> PETSc.Mat:
        raise InputError("matrices on the nodes need a Space, not a MeshFreeSpace")

    def _cartesian(self, points: Array) -> Array:
        return manifolds.positions(self.mesh, points)[:, : self._axes]

    @cached_property
    def _tree_of_further(self) -> KDTree:
        return KDTree(self._further, balanced_tree=False)


class PointValues(Observation):
    """The values at some of the points of a `MeshFreeSpace`. Creating it is collective."""

    space: Any
    reads_points = True

    def __init__(self, space: MeshFreeSpace, points: ArrayLike, labels: Labels) -> None:
        self.space, self.points = space, shared_points(space.mesh, points)
        entries = np.full(space.size, -1)
        entries[space.owned] = np.arange(len(space.owned))
        entries = entries[space.indices_of(self.points, labels)]
        self.owned = np.flatnonzero(entries >= 0)
        self._entries = entries[self.owned]

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def matrix(self) -> Matrix:
        comm, count, width = self.space.comm, len(self.owned), len(self.space.owned)
        entries = np.ones(count), comm.scan(width) - width + self._entries, np.arange(count + 1)
        return Matrix.from_rows(sparse.csr_array(entries, (count, self.space.size)), width, comm)

    def apply(self, vectors: Array) -> Array:
        return vectors[..., self._entries]

    def apply_adjoint(self, readings: Array) -> Array:
        return self.matrix.transposed_times(readings)

    def is_same_as(self, other: Observation) -> bool:
        is_alike = isinstance(other, PointValues) and other.space is self.space
        return is_alike and np.array_equal(self.points, other.points)  # type: ignore[attr-defined]
