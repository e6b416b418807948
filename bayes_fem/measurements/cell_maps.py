"""The maps from a mesh's reference cell to this rank's cells, for following straight lines."""

import basix
import numpy as np
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.fem.refinement import cell_count, facets_of_cells
from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.integer]

# A line leaves a cell only when it is this far outside, as a share of the cell, or farther if
# coordinates have fewer digits. So rounding cannot push a line off a facet that it runs along.
_SLACK = 1e-12


class CellMaps:
    """Geometry in the first `dimension` coordinates. Arrays of points have a column for each.

    Attributes:
        neighbours: For each owned cell and each of its facets, the owned cell beyond it, or −1.
        is_affine: For each owned cell.
        slack: How far outside each cell a point still counts as inside, as a share of the cell.
        sizes: About the width of each cell.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.dimension = d = mesh.topology.dim
        self._element = mesh.ufl_domain().ufl_coordinate_element().basix_element
        self._x, self._nodes = mesh.geometry.x[:, :d], mesh.geometry.dofmaps[0][: cell_count(mesh)]
        self._normals, self._offsets = _facet_planes(mesh.basix_cell())
        self.neighbours = _neighbours(facets_of_cells(mesh))
        nodes = self._x[self._nodes]
        origins, nodes = nodes[:, 0], nodes - nodes[:, :1]
        # The vertices at the ends of the reference axes give the map of an affine cell.
        edges = nodes[:, 1 + np.arange(d) if mesh.ufl_cell().is_simplex else 2 ** np.arange(d)]
        inverses = np.linalg.inv(edges)
        self.sizes = np.abs(nodes).max(axis=(1, 2))
        self.slack = _SLACK + 4e-15 * np.abs(np.abs(origins)[:, None] @ np.abs(inverses)).max(
            axis=(1, 2)
        )
        bends = np.abs(nodes @ inverses - self._element.points).max(axis=(1, 2))
        self.is_affine = bends <= self.slack
        self._affine = np.hstack([origins, inverses.reshape(len(nodes), d * d)])

    def straight(self, cells: Indices, places: Array, steps: Array) -> tuple[Array, Array]:
        """The reference coordinates of places and of steps, if the cells are taken as affine."""
        d, table = self.dimension, np.ascontiguousarray(self._affine.take(cells, axis=0).T)
        inverses, relative = table[d:].reshape(d, d, len(cells)), places - table[:d]
        return np.einsum("xk,xik->ik", relative, inverses), np.einsum("xk,xik->ik", steps, inverses)

    def corrected(
        self, cells: Indices, guesses: Array, places: Array, steps: Array
    ) -> tuple[Array, Array]:
        """`straight` for any cells, by one step of Newton's method from reference `guesses`."""
        nodes = self._x[self._nodes[cells]]
        table = self._element.tabulate(1, np.ascontiguousarray(guesses.T))[..., 0]
        mapped = table.transpose(1, 0, 2) @ (nodes - nodes[:, :1])
        given = np.stack([places.T - nodes[:, 0] - mapped[:, 0], steps.T], axis=-1)
        tangents = mapped[:, 1:].mT
        # Outside a bent cell its map may be singular, and any finite step will do there.
        tangents[np.linalg.det(tangents) == 0] = np.eye(self.dimension)
        change, rates = np.linalg.solve(tangents, given).T
        return guesses + change, rates

    def depths(self, reference: Array) -> Array:
        """How far inside each facet some reference points are, with a row for each facet."""
        return self._normals @ reference + self._offsets

    def exits(self, cells: Indices, reference: Array, rates: Array) -> tuple[Array, Indices]:
        """After how many steps straight lines in the reference cell leave it, and by which facet.

        The number is negative for a point that has left already.
        """
        speeds = np.maximum(-self._normals @ rates, 0)
        depths = self.depths(reference) + self.slack[cells]
        times = np.divide(depths, speeds, out=np.full(speeds.shape, np.inf), where=speeds > 1e-200)
        first, facets = times[0], np.zeros(len(cells), np.intp)
        for facet in range(1, len(times)):
            facets[times[facet] < first] = facet
            first = np.minimum(first, times[facet])
        return first, facets


def _facet_planes(cell: basix.CellType) -> tuple[Array, Array]:
    """N and c for which N x + c is the distance of a reference point inside each facet."""
    vertices, facets = basix.geometry(cell), basix.topology(cell)[-2]
    normals = np.array([[1.0], [-1.0]])
    if cell != basix.CellType.interval:
        normals = -np.asarray(basix.cell.facet_outward_normals(cell))
    return normals, -np.vecdot(normals, vertices[[each[0] for each in facets]])[:, None]


def _neighbours(facets: Indices) -> Indices:
    order = np.argsort(facets, axis=None)
    pairs = np.flatnonzero(np.diff(facets.ravel()[order]) == 0)
    found, first, second = np.full(facets.size, -1, np.int32), order[pairs], order[pairs + 1]
    found[first], found[second] = second // facets.shape[1], first // facets.shape[1]
    return found.reshape(facets.shape)
