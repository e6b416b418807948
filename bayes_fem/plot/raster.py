"""Fields sampled on a grid of pixels, so that drawing costs the same for any size of mesh."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial import Delaunay

from bayes_fem.plot.charts import Chart
from bayes_fem.plot.view import Layout, View, map_shape

# Pairs of a simplex and a pixel are handled in batches that fit in the processor's cache.
_PAIRS_AT_ONCE = 20_000
_ROUNDING = 1e-9
# The pixels along a line, and along the longer side of a map and of a slice.
_PIXELS = {1: 2000, 2: 480, 3: 340}


class Raster:
    """Samples fields on grids of pixels, interpolating linearly between nodes. Collective.

    Args:
        fields: Functions of one Lagrange space.
        part: This rank's cells to show; by default all. The others count as outside the mesh.
        chart: Where the cells of a curve or surface are drawn, in place of `part`. Its heights, if
            it has any, are sampled as a last field.

    Attributes:
        lower: The lower corner of the box around the shown cells of all ranks.
        upper: The upper corner of that box.
    """

    def __init__(
        self,
        fields: Sequence[fem.Function],
        part: NDArray | None = None,
        chart: Chart | None = None,
    ) -> None:
        V = fields[0].function_space
        topology = V.mesh.topology
        self._comm = V.mesh.comm
        self._layout, self._poles = (chart.layout, chart.poles) if chart else (Layout(), ())
        # Here the axis, or the corner, is the first index, so that NumPy's loops are long.
        self._nodes = np.ascontiguousarray(V.tabulate_dof_coordinates()[:, : topology.dim].T)
        self._values = np.column_stack([field.x.array for field in fields])
        cells = V.dofmap.list[: topology.index_map(topology.dim).size_local]
        cells = cells if part is None else cells[part]
        self._splitting = _split_into_simplices(V.element.interpolation_points)
        self._has_heights = chart is not None and chart.heights is not None
        if chart is not None:
            dofs, dim = chart.dofs, chart.nodes.shape[-1]
            self._nodes = np.ascontiguousarray(chart.nodes.reshape(-1, dim).T)
            heights = [] if chart.heights is None else [chart.heights.ravel()]
            self._values = np.column_stack([self._values[dofs.ravel()], *heights])
            cells = np.arange(dofs.size).reshape(dofs.shape)
            if dim < topology.dim:
                self._splitting = np.arange(dim + 1)[np.newaxis]
        is_shown = np.zeros(self._nodes.shape[1], dtype=bool)
        is_shown[cells] = True
        shown = self._nodes[:, is_shown]
        self._cells = np.ascontiguousarray(cells.T)
        self.lower = self._reduced(shown.min(axis=1, initial=np.inf), MPI.MIN)
        self.upper = self._reduced(shown.max(axis=1, initial=-np.inf), MPI.MAX)
        for axis, limits in chart.limits.items() if chart else ():
            self.lower[axis], self.upper[axis] = limits

    def pixel_centres(self, counts: Sequence[int] | None = None) -> list[NDArray]:
        """Those of a grid over the box. By default it has the pixels that a picture needs."""
        counts = counts or self._counts(list(range(len(self.lower))))
        return [
            low + (high - low) * (np.arange(count) + 0.5) / count
            for low, high, count in zip(self.lower, self.upper, counts, strict=True)
        ]

    def view(self, names: Sequence[str], fixed: dict[int, float] | None = None) -> View:
        """Sample the fields under these names; a solid, where one coordinate is `fixed`."""
        fixed = fixed or {}
        free = [axis for axis in range(len(self.lower)) if axis not in fixed]
        counts = dict(zip(free, self._counts(free), strict=True))
        axes = self.pixel_centres([counts.get(axis, 1) for axis in range(len(self.lower))])
        image = self.sample([np.array([fixed[i]]) if i in fixed else x for i, x in enumerate(axes)])
        for is_covered, rows in zip(self._poles, (image[:, ::-1], image), strict=False):
            # No triangle in longitude and latitude covers a pole, so the last value goes on to it.
            for row in range(rows.shape[1] // 2, rows.shape[1]) if is_covered else ():
                is_beyond = np.isnan(rows[:, row:, 0]).all(axis=1)
                rows[is_beyond, row] = rows[is_beyond, row - 1]
        images = np.moveaxis(image.squeeze(tuple(fixed)), -1, 0)
        return View(
            {axis: axes[axis] for axis in free},
            fixed,
            dict(zip(names, images, strict=False)),
            self._layout,
            images[-1] if self._has_heights else None,
        )

    def sample(self, axes: Sequence[NDArray], below: NDArray | None = None) -> NDArray:
        """Sample the fields on a rectilinear grid. Collective.

        Args:
            axes: The ascending coordinates of the pixels along each axis.
            below: For a chart with heights, the height at each pixel above which all is left out.

        Returns:
            An array of shape (*lengths of the axes, fields) on every rank, NaN outside the mesh.
        """
        shape, count = tuple(map(len, axes)), self._values.shape[1]
        image = np.full((math.prod(shape), count), -np.inf)
        # For each node, the first pixel at or after it and the first one beyond it, by axis.
        slack = _ROUNDING * (self.upper - self.lower)[:, None]
        first, beyond = (
            np.array([np.searchsorted(a, x) for a, x in zip(axes, nodes, strict=True)], np.int32)
            for nodes in (self._nodes - slack, self._nodes + slack)
        )
        cells = self._cells
        # The axis with the fewest pixels rules out the most cells.
        for axis in np.argsort(shape)[:, None]:
            cells = cells[:, _pixel_boxes(cells, first[axis], beyond[axis])[1][0] > 0]
        for corners in self._splitting:
            for simplices, which, pixels in _candidates(cells[corners], first, beyond):
                centres = np.array([axis[i] for axis, i in zip(axes, pixels, strict=True)])
                weights = _barycentric(self._nodes[:, simplices], which, centres)
                inside = np.flatnonzero(weights.min(axis=0) >= -_ROUNDING)
                values = self._values.take(simplices[:, which[inside]], axis=0)
                places = np.ravel_multi_index(tuple(pixels[:, inside]), shape)
                values = np.einsum("cp,cpf->pf", weights[:, inside], values)
                if below is not None:
                    is_kept = values[:, -1] <= below.ravel()[places]
                    places, values = places[is_kept], values[is_kept]
                if self._has_heights:
                    np.maximum.at(image[:, -1], places, values[:, -1])
                    is_seen = values[:, -1] == image[places, -1]
                    places, values = places[is_seen], values[is_seen]
                image[places] = values
        if self._has_heights:
            image[image[:, -1] < self._reduced(image[:, -1].copy(), MPI.MAX)] = -np.inf
        image = self._reduced(image, MPI.MAX).reshape(*shape, count)
        return np.where(np.isfinite(image), image, np.nan)

    def _counts(self, free: list[int]) -> list[int]:
        """The pixels along some axes, which come out about square in the picture."""
        most, sides = _PIXELS[len(self.lower)], (self.upper - self.lower)[free]
        if len(free) == 1:
            return [most]
        aspect = map_shape(self._layout.shrinkage * sides[0], sides[1])
        return [
            round(most * min(x, 1) * min(max(x, 1 / x), 2) ** 0.4) for x in (1 / aspect, aspect)
        ]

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
) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Each simplex paired with each pixel of its bounding box, in batches of bounded size.

    A batch is some of the simplices and, for each pair, which of those it is, and the pixel.
    """
    start, shape = _pixel_boxes(simplices, first, beyond)
    counts = shape.prod(axis=0, dtype=np.int32)
    ends = np.cumsum(counts)
    for batch in np.split(
        np.arange(len(counts)), np.flatnonzero(np.diff(ends // _PAIRS_AT_ONCE)) + 1
    ):
        sizes = counts[batch]
        which = np.repeat(np.arange(len(batch)), sizes)
        position = (np.arange(len(which)) - np.repeat(sizes.cumsum() - sizes, sizes)).astype(
            np.int32
        )
        pixels = np.repeat(start[:, batch], sizes, axis=1)
        for axis, lengths in enumerate(shape[:, batch]):
            position, offset = np.divmod(position, np.repeat(lengths, sizes))
            pixels[axis] += offset
        yield simplices[:, batch], which, pixels


def _barycentric(corners: NDArray, which: NDArray, points: NDArray) -> NDArray:
    """Weights (corner, point) of each point in its simplex; NaN where the simplex is flat.

    `corners` is indexed (axis, corner, simplex), and `points` (axis, point).
    """
    edges = corners[:, 1:] - corners[:, :1]
    cofactors = _cofactors(edges)
    volumes = (edges[:, 0] * cofactors[:, 0]).sum(axis=0)
    is_solid = np.abs(volumes) > _ROUNDING * np.abs(edges).max(axis=1).prod(axis=0)
    gradients = cofactors / np.where(is_solid, volumes, np.nan)
    offsets = points - corners[:, 0].take(which, axis=1)
    weights = np.einsum("acp,ap->cp", gradients.take(which, axis=2), offsets)
    return np.vstack([1 - weights.sum(axis=0), weights])


def _cofactors(matrices: NDArray) -> NDArray:
    """Return the cofactors of matrices indexed (row, column, matrix), up to 3 by 3.

    NumPy's inverse would call LAPACK once for each tiny matrix.
    """
    if len(matrices) == 1:
        return np.ones_like(matrices)
    if len(matrices) == 2:
        return matrices[::-1, ::-1] * np.array([[1, -1], [-1, 1]])[..., None]
    return np.cross(matrices[:, [1, 2, 0]], matrices[:, [2, 0, 1]], axis=0)
