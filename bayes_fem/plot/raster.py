"""Fields sampled on a grid of pixels, so that drawing costs the same for any size of mesh."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial import Delaunay

_PAIRS_AT_ONCE = 200_000
_ROUNDING = 1e-9


class Raster:
    """Samples fields of one space on grids, linearly between the nodes.

    With `part`, this rank's cells to show, the rest of the mesh counts as outside.
    """

    def __init__(self, fields: Sequence[fem.Function], part: NDArray | None = None) -> None:
        V = fields[0].function_space
        topology = V.mesh.topology
        self._comm = V.mesh.comm
        self._nodes = V.tabulate_dof_coordinates()[:, : topology.dim]
        self._values = np.column_stack([field.x.array for field in fields])
        cells = V.dofmap.list[: topology.index_map(topology.dim).size_local]
        cells = cells if part is None else cells[part]
        shown = self._nodes if part is None else self._nodes[np.unique(cells)]
        self._cells = np.ascontiguousarray(cells.T)
        self._splitting = _split_into_simplices(V.element.interpolation_points)
        self.lower = self._reduced(shown.min(axis=0, initial=np.inf), MPI.MIN)
        self.upper = self._reduced(shown.max(axis=0, initial=-np.inf), MPI.MAX)

    def sample(self, axes: Sequence[NDArray]) -> NDArray:
        """Values on the product of the ascending `axes`: NaN outside the mesh, the field last.

        Collective.
        """
        image = np.full((*map(len, axes), self._values.shape[1]), -np.inf)
        # For each node, the first pixel at or after it and the first one beyond it, by axis.
        slack = _ROUNDING * (self.upper - self.lower)
        first, beyond = (
            np.array([np.searchsorted(a, x) for a, x in zip(axes, nodes.T, strict=True)], np.int32)
            for nodes in (self._nodes - slack, self._nodes + slack)
        )
        cells = self._cells[:, _pixel_boxes(self._cells, first, beyond)[1].all(axis=0)]
        for corners in self._splitting:
            for simplices, pixels in _candidates(cells[corners], first, beyond):
                centres = np.column_stack([axis[i] for axis, i in zip(axes, pixels, strict=True)])
                weights = _barycentric(self._nodes[simplices], centres)
                inside = (weights >= -_ROUNDING).all(axis=0)
                image[tuple(pixels[:, inside])] = np.einsum(
                    "cp,cpf->pf", weights[:, inside], self._values[simplices[:, inside]]
                )
        image = self._reduced(image, MPI.MAX)
        return np.where(np.isfinite(image), image, np.nan)

    def _reduced(self, array: NDArray, operation: MPI.Op) -> NDArray:
        self._comm.Allreduce(MPI.IN_PLACE, array, op=operation)
        return array


def _split_into_simplices(nodes: NDArray) -> NDArray:
    """Simplices that fill the reference cell and have its nodes as corners."""
    count, dim = nodes.shape
    if count == dim + 1:
        return np.arange(count)[np.newaxis]
    if dim == 1:
        return np.array(list(itertools.pairwise(np.argsort(nodes[:, 0]))))
    return Delaunay(nodes).simplices


def _pixel_boxes(cells: NDArray, first: NDArray, beyond: NDArray) -> tuple[NDArray, NDArray]:
    """The first pixel and the number of pixels in each cell's bounding box, by axis."""
    start = np.array([along_axis[cells].min(axis=0) for along_axis in first])
    stop = np.array([along_axis[cells].max(axis=0) for along_axis in beyond])
    return start, stop - start


def _candidates(
    simplices: NDArray, first: NDArray, beyond: NDArray
) -> Iterator[tuple[NDArray, NDArray]]:
    """Each simplex paired with each pixel of its bounding box, in batches of bounded size."""
    start, shape = _pixel_boxes(simplices, first, beyond)
    counts = shape.prod(axis=0)
    ends, total = np.cumsum(counts), counts.sum()
    for batch in range(0, total, _PAIRS_AT_ONCE):
        pair = np.arange(batch, min(batch + _PAIRS_AT_ONCE, total))
        simplex = np.searchsorted(ends, pair, side="right")
        position = pair - (ends - counts)[simplex]
        pixels = start[:, simplex]
        for axis, lengths in enumerate(shape):
            position, offset = np.divmod(position, lengths[simplex])
            pixels[axis] += offset
        yield simplices[:, simplex], pixels


def _barycentric(corners: NDArray, points: NDArray) -> NDArray:
    """Weights (corner, point) of each point in its simplex; NaN where the simplex is flat."""
    # Signed volumes of the simplices with one corner replaced by the point.
    arms = corners - points
    others = [np.delete(arms, corner, axis=0) for corner in range(len(arms))]
    volumes = np.array([(-1) ** i * _determinant(rows) for i, rows in enumerate(others)])
    whole = volumes.sum(axis=0)
    return volumes / np.where(np.abs(whole) > _ROUNDING * np.abs(volumes).sum(0), whole, np.nan)


def _determinant(rows: NDArray) -> NDArray:
    """For (row, matrix, column) arrays; NumPy's own calls LAPACK once per tiny matrix."""
    if len(rows) == 1:
        return rows[0, :, 0]
    if len(rows) == 2:
        return rows[0, :, 0] * rows[1, :, 1] - rows[0, :, 1] * rows[1, :, 0]
    return np.einsum("pi,pi->p", rows[0], np.cross(rows[1], rows[2]))
