"""Observations of the values of finite-element functions at points."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import basix
import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from bayes_fem.fem.coefficients import Entities
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.points import Labels, Located, locate, shared_points
from bayes_fem.fem.random_keys import point_keys
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.model.observation import Observation


class Evaluation(Observation):
    """The values at points that have been located, each on the rank that holds its cell.

    Args:
        space: `FiniteElements`.
        count: The number of points on all ranks together.

    Attributes:
        located: This rank's points, with their cells.
    """

    space: Any
    reads_points = True

    def __init__(self, space: Any, located: Located, count: int) -> None:
        space.geometry.require_unmoved()
        self.space, self.located, self.owned, self._count = space, located, located.indices, count
        self._dofs = space.V.dofmap.list[located.cells]
        self._on_last_subspace: Self | None = None

    def __len__(self) -> int:
        return self._count

    @property
    def is_local(self) -> bool:
        return True

    @cached_property
    def matrix(self) -> Matrix:
        space, basis = self.space, self.located.basis
        columns = space.embedding.numbers(space.V.dofmap.index_map)[self._dofs]
        rows, free = np.nonzero(columns >= 0)
        entries = basis[rows, free], (rows, columns[rows, free])
        matrix = sparse.csr_array(entries, (len(columns), space.size))
        return Matrix.from_rows(matrix, len(space.embedding.free), space.comm)

    def apply(self, vectors: Array) -> Array:
        return self.matrix @ vectors

    def apply_adjoint(self, readings: Array) -> Array:
        return self.matrix.transposed_times(readings)

    def apply_to_field(self, field: FieldLike) -> Array:
        return np.vecdot(self.located.basis, self.space.interpolate(field).x.array[self._dofs])

    @cached_property
    def node_spacing(self) -> float:
        space = self.space
        diameters = space.mesh.h(space.dimension, self.located.cells)
        typical = np.exp(space.comm.allreduce(np.log(diameters).sum()) / len(self))
        return float(typical) / space.degree / space.dimension**0.25

    def on(self, space: Any) -> Self:
        self.require_space(space)
        self.space.geometry.require_unmoved()
        if space == self.space:
            return self
        # A search for hyperparameters asks again and again for the same subspace.
        if self._on_last_subspace is None or self._on_last_subspace.space != space:
            moved = copy.copy(self)
            moved.space, moved._on_last_subspace = space, None
            moved.__dict__.pop("matrix", None)
            self._on_last_subspace = moved
        return self._on_last_subspace

    def is_same_as(self, other: Observation) -> bool:
        if not isinstance(other, Evaluation) or other.space != self.space:
            return False
        pairs = zip(vars(self.located).values(), vars(other.located).values(), strict=True)
        return other.located is self.located or all(np.array_equal(*pair) for pair in pairs)


class PointEvaluation(Evaluation):
    """The values at a user's points, of shape (count, dimension). Creating it is collective.

    A point outside the mesh is refused, under the name that `labels` gives its index.
    """

    def __init__(self, space: Any, points: ArrayLike, labels: Labels) -> None:
        self.points = shared_points(space.mesh, points)
        super().__init__(space, locate(space.V, self.points, labels), len(self.points))


class Quadrature(Evaluation):
    """The values at the points of a rule that integrates squares exactly on some owned `cells`."""

    def __init__(self, space: Any, cells: Entities) -> None:
        mesh, V = space.mesh, space.V
        reference, weights = squares_rule(space)
        # The points are in the order of the mesh file, so that they do not depend on the ranks.
        original = mesh.topology.original_cell_index[cells]
        cells, original = cells[np.argsort(original)], np.sort(original)
        first = len(weights) * _places_among_all(original, space.comm)

        geometry = mesh.ufl_domain().ufl_coordinate_element().basix_element
        self.cells, self._to_points = cells, geometry.tabulate(1, reference)[..., 0]
        corners = mesh.geometry.x[mesh.geometry.dofmaps[0][cells]]
        tangents = np.einsum("iqn,cnx->cqix", self._to_points[1:], corners - corners[:, :1])
        self.volumes = (weights * np.sqrt(np.linalg.det(tangents @ tangents.mT))).ravel()
        basis = V.element.basix_element.tabulate(0, reference)[0, :, :, 0]
        located = Located(
            np.add.outer(first, np.arange(len(weights))).ravel(),
            np.repeat(cells, len(weights)),
            np.tile(basis, (len(cells), 1)),
        )
        super().__init__(space, located, len(weights) * space.comm.allreduce(len(cells)))

    def normals(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return random.normals(self._keys, seed, stream, draws)

    @cached_property
    def _keys(self) -> random.Keys:
        """From the points' places, since refining a mesh numbers its cells by the ranks."""
        space, geometry = self.space, self.space.mesh.geometry
        places = (self._to_points[0] @ geometry.x[geometry.dofmaps[0][self.cells]]).reshape(-1, 3)
        width = space.volume ** (1 / space.dimension)
        spacing = width / len(self) ** (1 / space.dimension)
        return point_keys(places, width, spacing, lambda: (places, self.owned[:, None]), space.comm)


def squares_rule(space: Any) -> tuple[Array, Array]:
    """The reference points and positive weights that integrate squares of a space's functions."""
    is_simplex = space.dimension > 1 and space.mesh.ufl_cell().is_simplex
    rule = basix.QuadratureType["xiao_gimbutas" if is_simplex else "default"]
    points, weights = basix.make_quadrature(space.mesh.basix_cell(), 2 * space.degree, rule)
    return np.asarray(points), np.asarray(weights)


def _places_among_all(numbers: NDArray[np.int64], comm: MPI.Intracomm) -> NDArray[np.int64]:
    """The place of each in the sorted list of all ranks' numbers, which no rank needs to hold."""
    span = comm.allreduce(numbers.max(initial=0), op=MPI.MAX) + 1
    ones = np.ones(len(numbers))
    rows = sparse.csr_array((ones, numbers, np.arange(len(numbers) + 1)), (len(numbers), span))
    choice = Matrix.from_rows(rows, len(range(comm.rank, span, comm.size)), comm)
    is_taken = choice.transposed_times(ones)
    before = comm.scan(is_taken.sum()) - is_taken.sum()
    return (choice @ (before + is_taken.cumsum() - 1)).astype(np.int64)
