"""Observations of the values of finite-element functions at points."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import basix
import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.coefficients import Entities
from bayes_fem.fem.facets import SideFinder
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.point_expressions import PointExpression, places_by_component
from bayes_fem.fem.points import Labels, Located, locate, shared_points
from bayes_fem.fem.random_keys import point_keys
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.model.observation import Observation


class Evaluation(Observation):
    """The values at points that have been located, each on the rank that holds its cell.

    A vector field has a reading for each point and component, point by point.

    Args:
        space: `FiniteElements`.
        count: The number of points on all ranks together.

    Attributes:
        located: This rank's points, with their cells.
    """

    space: Any
    reads_points = is_verified = True

    def __init__(self, space: Any, located: Located, count: int) -> None:
        space.geometry.require_unmoved()
        self.space, self.located, self._count = space, located, count
        self._width = width = space.V.dofmap.bs
        self.owned = np.add.outer(width * located.indices, np.arange(width)).ravel()
        nodes = space.V.dofmap.list[located.cells]
        self._dofs = (width * nodes[:, None] + np.arange(width)[:, None]).reshape(
            -1, nodes.shape[1]
        )
        self._basis = located.basis if width == 1 else np.repeat(located.basis, width, axis=0)
        self._on_last_subspace: Self | None = None

    def __len__(self) -> int:
        return self._count * self._width

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._count, *self.space.V.value_shape)

    @property
    def is_local(self) -> bool:
        return True

    @property
    def reads_nodes(self) -> bool:
        return self._width == 1

    def node_places(self) -> Array:
        owned, axes = self.space.embedding.owned, self.space.mesh.geometry.dim
        return self.space.V.tabulate_dof_coordinates()[:owned, :axes]

    @cached_property
    def matrix(self) -> Matrix:
        space, basis = self.space, self._basis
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
        return np.vecdot(self._basis, self.space.interpolate(field).x.array[self._dofs])

    @cached_property
    def node_spacing(self) -> float:
        space = self.space
        diameters = space.mesh.h(space.dimension, self.located.cells)
        typical = np.exp(space.comm.allreduce(np.log(diameters).sum()) / self._count)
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
        self.points, self._labels = shared_points(space.mesh, points), labels
        super().__init__(space, locate(space.V, self.points, labels), len(self.points))

    @property
    def places(self) -> Array:
        return places_by_component(self.points, self._width)

    def carried(self, carrier: Any) -> "PointEvaluation":
        """The same readings on a finer mesh."""
        return PointEvaluation(carrier(self.space).whole, self.points, self._labels)


def at_points(space: Any, points: ArrayLike, labels: Labels) -> PointEvaluation | PointExpression:
    """The values of the functions in any finite-element space at a user's points. Collective."""
    if has_nodal_values(space.V):
        return PointEvaluation(space, points, labels)
    return PointExpression(space, points, labels).on(space)


def has_nodal_values(V: fem.FunctionSpace) -> bool:
    """Whether all components of a space's functions are made of the same scalar basis."""
    element = V.ufl_element()
    is_plain = not element.is_mixed and not V.element.needs_dof_transformations
    return is_plain and V.dofmap.bs == V.value_size


class Rule(Evaluation):
    """The values at the points of quadrature rules on parts of some owned cells.

    Args:
        cells: That of each part. The parts have a number each, by which all ranks order them.
        numbers: Those numbers, rising.
        kinds: For each part, the index of its rule.
        points: The reference points of each rule, of shape (rules, points, dimension).
        axes: For each rule, the reference vectors that span its part: (rules, axes, dimension).
        weights: Of shape (parts, points), or (points,) for all.
    """

    def __init__(
        self,
        space: Any,
        cells: Entities,
        numbers: NDArray[np.int64],
        kinds: NDArray[np.intp],
        points: Array,
        axes: Array,
        weights: Array,
    ) -> None:
        if not has_nodal_values(space.V):
            raise InputError(
                "a region needs a scalar or vector Lagrange space: for a part of a mixed state, "
                "observe a view of it"
            )
        mesh, count = space.mesh, points.shape[1]
        geometry = mesh.ufl_domain().ufl_coordinate_element().basix_element
        self._cells, self._kinds = cells, kinds
        self._to_points = np.array([geometry.tabulate(1, each)[..., 0] for each in points])
        volumes = np.empty((len(cells), count))
        for kind, (table, along) in enumerate(zip(self._to_points, axes, strict=True)):
            corners = mesh.geometry.x[mesh.geometry.dofmaps[0][cells[kinds == kind]]]
            slopes = np.einsum("ai,iqn->aqn", along, table[1:])
            tangents = np.einsum("aqn,cnx->cqax", slopes, corners - corners[:, :1])
            volumes[kinds == kind] = np.sqrt(np.linalg.det(tangents @ tangents.mT))
        element = space.V.element.basix_element
        bases = np.array([element.tabulate(0, each)[0, :, :, 0] for each in points])
        first = count * _places_among_all(numbers, space.comm)
        located = Located(
            np.add.outer(first, np.arange(count)).ravel(),
            np.repeat(cells, count),
            bases[kinds].reshape(-1, bases.shape[2]),
        )
        super().__init__(space, located, count * space.comm.allreduce(len(cells)))
        self.volumes = np.repeat((weights * volumes).ravel(), self._width)

    def normals(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return random.normals(self._keys, seed, stream, draws)

    @cached_property
    def _keys(self) -> random.Keys:
        """From the points' places, since refining a mesh numbers its cells by the ranks."""
        space, geometry = self.space, self.space.mesh.geometry
        corners = geometry.x[geometry.dofmaps[0][self._cells]]
        places = (self._to_points[self._kinds, 0] @ corners).reshape(-1, 3)
        centres = np.repeat(corners.mean(axis=1), self._to_points.shape[2], axis=0)
        width = space.volume ** (1 / space.dimension)
        spacing = width / self._count ** (1 / space.dimension)
        marks = self.located.indices[:, None]
        keys = point_keys(places, width, spacing, lambda: (centres, marks), space.comm)
        if self._width == 1:
            return keys
        return random.keys_of(np.repeat(keys, self._width), self.owned % self._width)


class Quadrature(Rule):
    """The values at the points of a rule that integrates squares exactly on some owned `cells`."""

    def __init__(self, space: Any, cells: Entities) -> None:
        reference, weights = squares_rule(space)
        # The points are in the order of the mesh file, so that they do not depend on the ranks.
        original = space.mesh.topology.original_cell_index[cells]
        self.cells, axes = cells[np.argsort(original)], np.eye(space.dimension)[None]
        kinds = np.zeros(len(cells), np.intp)
        super().__init__(
            space, self.cells, np.sort(original), kinds, reference[None], axes, weights
        )

    def carried(self, carrier: Any) -> "Quadrature":
        """The rule on the same part of a finer mesh."""
        return Quadrature(carrier(self.space).whole, carrier.refinement.cells(self.cells))


class FacetQuadrature(Rule):
    """As `Quadrature`, on some local `facets`. One inside the mesh counts half from each side."""

    def __init__(self, space: Any, facets: Entities) -> None:
        cell, sides = space.mesh.basix_cell(), SideFinder(space.mesh)(facets)
        self.facets, dimension = facets, space.dimension - 1
        on_facet, weights = np.zeros((1, 0)), np.ones(1)
        if dimension:
            on_facet, weights = squares_rule(space, basix.cell.subentity_types(cell)[dimension][0])
        corners = basix.geometry(cell)[np.array(basix.topology(cell)[dimension])]
        axes = corners[:, 1 : dimension + 1] - corners[:, :1]
        numbers = space.mesh.topology.original_cell_index[sides.cells] * len(axes) + sides.indices
        order = np.argsort(numbers)
        super().__init__(
            space,
            sides.cells[order],
            numbers[order],
            sides.indices[order],
            corners[:, :1] + on_facet @ axes,
            axes,
            sides.shares[order, None] * weights,
        )

    def carried(self, carrier: Any) -> "FacetQuadrature":
        """The rule on the same facets of a finer mesh."""
        return FacetQuadrature(carrier(self.space).whole, carrier.refinement.facets(self.facets))


def squares_rule(space: Any, cell: basix.CellType | None = None) -> tuple[Array, Array]:
    """The reference points and positive weights that integrate squares of a space's functions.

    They are for the cells of its mesh, or for another kind of `cell`, such as that of its facets.
    """
    cell = space.mesh.basix_cell() if cell is None else cell
    is_simplex = cell in (basix.CellType.triangle, basix.CellType.tetrahedron)
    rule = basix.QuadratureType["xiao_gimbutas" if is_simplex else "default"]
    points, weights = basix.make_quadrature(cell, 2 * space.degree, rule)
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
