"""The sizes and shapes of a mesh's cells, and integrals over each of them."""

import itertools
import math
from functools import cached_property

import basix
import numpy as np
from dolfinx import fem, la

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.manifolds import axis_count
from bayes_fem.fem.refinement import cell_count, kuhn_simplices
from bayes_fem.linalg.matrix import Array

_CELLS_AT_ONCE = 50_000
_SAMPLED_SHAPES = 500
_SIZES_PER_OCTAVE = 3


class Cells:
    """The cells that this rank owns, each taken as affine. Creating it is collective.

    Attributes:
        volumes: Of each cell.
        sizes: The side of the cube that such cells would fill, as one tensor cell or d! simplices.
        classes: For each cell, the place of its size among the `class_sizes`.
        class_sizes: A few sizes that stand for all, the same on every rank.
    """

    def __init__(self, space: FiniteElements) -> None:
        self._mesh, self.comm, self.dimension = space.mesh, space.comm, space.dimension
        self.count, self._is_simplex = cell_count(space.mesh), space.mesh.ufl_cell().is_simplex
        self._axes, self.volumes = axis_count(space.mesh), np.empty(self.count)
        for start in range(0, self.count, _CELLS_AT_ONCE):
            some = slice(start, min(start + _CELLS_AT_ONCE, self.count))
            self.volumes[some] = np.abs(_determinants(self._jacobians(some)))
        self.sizes = self.volumes ** (1 / self.dimension)
        self.volumes *= basix.cell.volume(space.mesh.basix_cell())
        steps = np.round(_SIZES_PER_OCTAVE * np.log2(self.sizes) + 0.123).astype(int)
        taken = np.unique(np.concatenate(self.comm.allgather(np.unique(steps))))
        self.classes = np.searchsorted(taken, steps)
        counts, sums = (
            self.comm.allreduce(np.bincount(self.classes, weights, len(taken)))
            for weights in (None, self.sizes)
        )
        self.class_sizes: Array = sums / counts

    def total(self, values: np.ndarray) -> float:
        """The sum of values on all ranks. Collective."""
        return float(self.comm.allreduce(values.sum()))

    def squares(self, V: fem.FunctionSpace, values: Array) -> Array:
        """∫ v² over each cell, given all local values of v, or a row of them for each cell."""
        rows = values[V.dofmap.list[: self.count]] if values.ndim == 1 else values
        return self.volumes * np.maximum(np.einsum("cn,cn->c", rows @ unit_mass(V), rows), 0)

    def summed(self, V: fem.FunctionSpace, rows: Array) -> Array:
        """At each local node, the sum over its cells, given a row for each cell. Collective."""
        sums = la.vector(V.dofmap.index_map)
        sums.array[:] = np.bincount(
            V.dofmap.list[: self.count].ravel(), rows.ravel(), len(sums.array)
        )
        sums.scatter_reverse(la.InsertMode.add)
        sums.scatter_forward()
        return sums.array.copy()

    def typical_shape(self, metric: Array) -> Array:
        """The linear map from the unit cube to a lattice of cells of median distortion. Collective.

        It is symmetric with determinant 1, and gives lengths as measured after the map `metric`.
        """
        vertices, volumes = self._sampled_simplices(metric)
        vertices /= volumes[:, None, None] ** (1 / self.dimension)
        median = np.argsort(vertices.var(axis=1).sum(axis=1))[len(volumes) // 2]
        # Each order of a simplex's vertices gives a lattice. That with the shortest edges is taken.
        orders = list(itertools.permutations(range(self.dimension + 1)))
        maps = np.diff(vertices[median][orders if self._is_simplex else orders[:1]], axis=1).mT
        edges = np.array(list(np.ndindex(*[2] * self.dimension))).T
        # Several orders give each lattice, and the least sheared map suits its quadrature best.
        lengths = ((maps @ edges) ** 2).sum(axis=(1, 2)) + 1e-6 * (maps**2).sum(axis=(1, 2))
        # Rounding decides between congruent cells, so how one is turned must not count.
        _, stretches, axes = np.linalg.svd(maps[lengths.argmin()])
        return axes.T * stretches @ axes

    def aspect_ratio(self, metric: Array) -> float:
        """The ratio of length to width that the cells in a fifth of the volume exceed. Collective.

        Lengths are measured after the linear map `metric`. The simplices of a cube have 1.7 to 2.4.
        """
        vertices, volumes = self._sampled_simplices(metric)
        ratios = np.linalg.cond(vertices - vertices.mean(axis=1, keepdims=True))
        return float(np.quantile(ratios, 0.8, weights=volumes, method="inverted_cdf"))

    def _sampled_simplices(self, metric: Array) -> tuple[Array, Array]:
        """For some cells, the vertices of a simplex in each, and their volumes up to a factor."""
        shapes = metric @ self._sampled_jacobians
        if self._is_simplex:
            vertices = np.pad(shapes.mT, [(0, 0), (1, 0), (0, 0)])
        else:
            vertices = kuhn_simplices(self.dimension)[0] @ shapes.mT
        return vertices, np.abs(_determinants(shapes))

    def random_points(self, weights: Array, count: int, seed: int) -> Array:
        """Points, the same on every rank, whose density follows a weight for each cell."""
        geometry, some = self._mesh.geometry, self._sampled
        numbers, chances, nodes = (
            np.concatenate(self.comm.allgather(each))
            for each in (
                self._mesh.topology.original_cell_index[some],
                (weights[some] + 1e-9) * self.volumes[some],
                geometry.x[geometry.dofmaps[0][some, : self._mesh.ufl_cell().num_vertices]],
            )
        )
        rng, order = np.random.default_rng(seed), numbers.argsort()
        chosen = nodes[rng.choice(order, count, p=chances[order] / chances.sum())]
        shares = rng.dirichlet(np.ones(chosen.shape[1]), count)
        return np.einsum("pn,pnx->px", shares, chosen[..., : geometry.dim])

    @cached_property
    def _sampled(self) -> np.ndarray:
        """This rank's part of some hundreds of cells that stand for all."""
        topology = self._mesh.topology
        # A prime step does not line up with the rows of a box.
        step = math.ceil(topology.index_map(self.dimension).size_global / _SAMPLED_SHAPES)
        marks = topology.original_cell_index[: self.count] * 7919 % 104_729 % step
        return np.flatnonzero(marks == 0)

    @cached_property
    def _sampled_jacobians(self) -> Array:
        return np.concatenate(self.comm.allgather(self._jacobians(self._sampled)))

    def _jacobians(self, cells: slice | np.ndarray) -> Array:
        """At the centres, of shape (cells, axes of space, reference axes).

        On a curve or surface, the axes of space are tangents of each cell.
        """
        geometry = self._mesh.geometry
        element = self._mesh.ufl_domain().ufl_coordinate_element().basix_element
        centre = basix.geometry(element.cell_type).mean(axis=0, keepdims=True)
        slopes, nodes = element.tabulate(1, centre)[1:, 0, :, 0].T, geometry.dofmaps[0][cells]
        jacobians = np.stack([geometry.x[:, axis][nodes] @ slopes for axis in range(self._axes)], 1)
        return jacobians if self._axes == self.dimension else np.linalg.qr(jacobians, mode="r")


def unit_mass(V: fem.FunctionSpace) -> Array:
    """The mass matrix of an affine cell of volume 1."""
    element = V.element.basix_element
    points, weights = basix.make_quadrature(element.cell_type, 2 * element.degree)
    basis = element.tabulate(0, points)[0, :, :, 0]
    return basis.T * weights @ basis / weights.sum()


def with_ghosts(V: fem.FunctionSpace, owned: Array) -> Array:
    """The values at all local nodes, given those at the owned ones. Collective."""
    values = la.vector(V.dofmap.index_map)
    values.array[: len(owned)] = owned
    values.scatter_forward()
    return values.array.copy()


def nodal(space: FiniteElements, vector: Array) -> Array:
    """A vector of a space as values at all local nodes. Collective."""
    return with_ghosts(space.V, space.embedding.extend(vector))


def _determinants(matrices: Array) -> Array:
    """Written out, since LAPACK takes many times as long for matrices this small."""
    m = np.moveaxis(matrices, 0, -1)
    if len(m) == 1:
        return m[0, 0]
    if len(m) == 2:
        return m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0]
    return sum(m[0, i] * (m[1, i - 2] * m[2, i - 1] - m[1, i - 1] * m[2, i - 2]) for i in range(3))
