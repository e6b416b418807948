"""A file's field between its points: on a grid, or on a mesh of its own.

Each can be cut into the parts that some boxes need, one for each rank.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import basix.ufl
import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import in_each_box
from bayes_fem.fem.points import BULGE, evaluate
from bayes_fem.io.files import place
from bayes_fem.io.mesh_files.mesh_arrays import MeshArrays, MeshFile, check_mesh
from bayes_fem.io.meshes import distribute
from bayes_fem.io.point_values import PointValues
from bayes_fem.linalg.matrix import Array

# A grid may lack points, as a raster does outside its region, down to this share of them.
_LEAST_FILL = 0.1


@dataclass(frozen=True)
class GridField:
    """A field on a rectilinear grid, interpolated multilinearly. Nothing here is collective.

    Attributes:
        lines: The ascending coordinates of the grid along each axis.
        table: The values, with one array axis for each of `lines`, and NaN in gaps.
        rounding: For each axis, how far saving to a file may have moved a coordinate.
        roundoff: How far floating-point arithmetic may have moved one.
    """

    lines: list[Array]
    table: Array
    rounding: Array
    roundoff: float

    @classmethod
    def of(cls, given: PointValues) -> Self | None:
        """Arrange the values as a grid, evenly spaced or not; return None if they form none."""
        distinct = map(np.unique, given.points.T)
        lines = [x[np.diff(x, prepend=-np.inf) > given.roundoff] for x in distinct]
        shape = [len(each) for each in lines]
        if min(shape) < 2 or len(given) < _LEAST_FILL * math.prod(shape):
            return None
        table = np.full(shape, np.nan)
        pairs = zip(lines, given.points.T, strict=True)
        table[tuple(np.searchsorted(*pair, side="right") - 1 for pair in pairs)] = given.values
        return cls(lines, table, given.rounding.max(axis=0), given.roundoff)

    def parts(self, boxes: Array) -> Iterator[Self]:
        """Yield the part of the grid that covers each of `boxes`, of shape (count, 2, dim)."""
        for box in boxes:
            ends = [_line_before(*pair) for pair in zip(self.lines, box.T, strict=True)]
            kept = tuple(slice(first, last + 2) for first, last in ends)
            lines = [each[part] for each, part in zip(self.lines, kept, strict=True)]
            yield replace(self, lines=lines, table=self.table[kept])

    def __call__(self, nodes: Array) -> Array:
        """Interpolate at points of shape (N, dim); NaN outside the grid and beside its gaps."""
        brackets = [self._bracket(axis, x) for axis, x in enumerate(nodes.T)]
        result = np.zeros(len(nodes))
        for corner in itertools.product(*brackets):
            weight = math.prod(weight for _, weight in corner)
            value = self.table[tuple(index for index, _ in corner)]
            result += np.where(weight == 0, 0, weight * value)
        return result

    def _bracket(self, axis: int, x: Array) -> tuple[tuple[NDArray[np.intp], Array], ...]:
        """The grid lines on either side of each x, and their weights; NaN beyond the ends."""
        lines = self.lines[axis]
        left = _line_before(lines, x)
        step = lines[left + 1] - lines[left]
        share, roundoff = (x - lines[left]) / step, self.roundoff / step
        # A grid saved to a few digits can fall just short of the boundary that it was made for.
        slack = np.minimum(self.rounding[axis] / step, 0.01) + roundoff
        outside = (share < -slack) | (share > 1 + slack)
        share = np.where(share < roundoff, 0, np.where(share > 1 - roundoff, 1, share))
        share[outside] = np.nan
        return (left, 1 - share), (left + 1, share)


def _line_before(lines: Array, x: Array) -> NDArray[np.intp]:
    return (np.searchsorted(lines, x) - 1).clip(0, len(lines) - 2)


@dataclass(frozen=True)
class MeshField:
    """A Lagrange field on the mesh of its own file. Nothing here is collective.

    Attributes:
        path: The file, for messages.
        mesh: The file's mesh.
        spacing: How the nodes of a cell of high degree are spaced.
        values: One value for each of `mesh.points`.
    """

    path: Path
    mesh: MeshArrays
    spacing: basix.LagrangeVariant
    values: Array

    @classmethod
    def of(cls, file: MeshFile, values: Array, dim: int) -> Self:
        """Check that the file's mesh is valid in `dim` dimensions; attach a value to each node."""
        mesh = check_mesh(file)
        if mesh.points.shape[1] != dim:
            raise InputError(f"{file.path}: the field's mesh is not {dim}D, as the problem's is")
        return cls(file.path, mesh, _node_spacing(mesh), values[mesh.kept_nodes])

    def parts(self, boxes: Array) -> Iterator[Self]:
        """Yield the field on the cells that meet each of `boxes`, of shape (count, 2, dim)."""
        whole = self.mesh
        nodes = whole.points[whole.cells.T]
        lows, highs = nodes.min(axis=0), nodes.max(axis=0)
        bulge = BULGE * (highs - lows)
        for rows in in_each_box(lows - bulge, highs + bulge, boxes):
            kept, cells = np.unique(whole.cells[rows], return_inverse=True)
            cells = cells.reshape(-1, whole.cells.shape[1])
            part = MeshArrays(
                whole.shape, whole.degree, whole.points[kept], cells, kept, None, None
            )
            yield replace(self, mesh=part, values=self.values[kept])

    def __call__(self, nodes: Array) -> Array:
        """Evaluate at points of shape (N, dim); raise an `InputError` if one is outside."""
        uncovered = f"{self.path}: its mesh does not cover the problem's"
        if not len(self.values):
            raise InputError(f"{uncovered}: {place(nodes[0])} lies outside the mesh")
        mesh = distribute(self.mesh, MPI.COMM_SELF, self.spacing)
        element = basix.ufl.element("P", self.mesh.shape, self.mesh.degree, self.spacing)
        field = fem.Function(fem.functionspace(mesh, element))
        at_points = self.values[mesh.geometry.input_global_indices]
        field.x.array[field.function_space.dofmap.list] = at_points[mesh.geometry.dofmaps[0]]
        try:
            return evaluate(field, nodes)
        except InputError as error:
            raise InputError(f"{uncovered}: {error}") from None


def _node_spacing(arrays: MeshArrays) -> basix.LagrangeVariant:
    """VTK puts a cubic's nodes at thirds of an edge; DOLFINx writes its own, at 0.276 and 0.724."""
    if arrays.degree == 3:
        vertices, edges, *_ = basix.topology(basix.CellType[arrays.shape])
        start, end, inner = arrays.points[arrays.cells[:, [*edges[0], len(vertices)]].T]
        share = np.linalg.norm(inner - start, axis=1) / np.linalg.norm(end - start, axis=1)
        if np.median(share) < 0.3:
            return basix.LagrangeVariant.gll_warped
    return basix.LagrangeVariant.equispaced
