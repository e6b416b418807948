"""The boundary of a mesh as a connected surface, with its curvature at a given scale.

The surface is far smaller than the mesh, so every rank holds all of it and gets the same numbers.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, depth_first_order
from scipy.spatial import KDTree
from sksparse import cholmod

from bayes_fem.fem.boundary import facet_loops, normals_of
from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.intp]

# A first search among a sample of the panels bounds the gap, and mostly settles a thin domain.
_SAMPLING_STEP = 50


@dataclass(frozen=True)
class WallSurface:
    """Flat panels (points, segments or triangles) that share vertices as the mesh's cells do.

    The two sides of a crack therefore stay apart.

    Attributes:
        numbers: The vertices' global numbers in a space of degree 1, in increasing order.
        points: Their coordinates, of shape (vertices, axes of space).
        panels: The vertices of each panel, of shape (panels, dimension).
        normals: The outward unit normal of each panel; at a rim, the one along the mesh.
    """

    numbers: NDArray[np.int64]
    points: Array
    panels: Indices
    normals: Array

    @classmethod
    def of(cls, linear: fem.FunctionSpace, facets: NDArray[np.int32], transform: Array) -> Self:
        """The surface of some owned boundary facets of all ranks. Collective.

        Args:
            linear: The Lagrange space of degree 1 on the mesh.
            transform: A positive definite matrix that is applied to the coordinates.
        """
        mesh, dim = linear.mesh, linear.mesh.topology.dim
        cells_of = mesh.topology.connectivity(dim - 1, dim)
        cells = cells_of.array[cells_of.offsets[facets]]
        element = mesh.ufl_domain().ufl_coordinate_element().basix_element
        loops = np.array([loop for loop, _ in facet_loops(element.cell_type)])
        facets_of = mesh.topology.connectivity(dim, dim - 1).array.reshape(-1, len(loops))
        sides = (facets_of[cells] == facets[:, None]).argmax(axis=1)
        nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][cells], : len(transform)]
        centres = nodes[:, : mesh.ufl_cell().num_vertices].mean(axis=1)
        # A quadrilateral becomes two triangles.
        pieces = [[0, 1, 2], [0, 2, 3]] if loops.shape[1] == 4 else [list(range(dim))]
        corners = np.arange(len(cells))[:, None, None], loops[sides][:, pieces]
        local = linear.dofmap.list[cells][corners].ravel()
        own = (
            linear.dofmap.index_map.local_to_global(local),
            nodes[corners].reshape(-1, len(transform)),
            np.repeat(centres, len(pieces), axis=0),
        )
        numbers, points, centres = map(np.concatenate, zip(*mesh.comm.allgather(own), strict=True))
        numbers, first, panels = np.unique(numbers, return_index=True, return_inverse=True)
        points, centres = ((each - points[:1]) @ transform for each in (points[first], centres))
        panels = panels.reshape(-1, dim)
        # The normal is that part of the way from the cell's centre which is not along the panel.
        ways = np.concatenate([points[panels[:, 1:]], centres[:, None]], axis=1)
        frames, sides = np.linalg.qr((points[panels[:, :1]] - ways).mT)
        return cls(numbers, points, panels, frames[..., -1] * np.sign(sides[:, -1, -1:]))

    @property
    def dimension(self) -> int:
        """That of the domain."""
        return self.panels.shape[1]

    @cached_property
    def areas(self) -> Array:
        """That of each panel; 1 for a point."""
        edges = self.points[self.panels[:, 1:]] - self.points[self.panels[:, :1]]
        if self.dimension == 3:
            return np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1) / 2
        return np.linalg.norm(edges, axis=2).prod(axis=1)

    @cached_property
    def radii(self) -> Array:
        """For each vertex, the radius of gyration of the connected piece that it belongs to."""
        d = self.dimension
        points = self._unrolled() if d == 2 < self.points.shape[1] else self.points
        centres, area = points[self.panels].mean(axis=1), self._over_pieces(self.areas)
        middle = np.column_stack([self._over_pieces(self.areas * x) / area for x in centres.T])
        corners = points[self.panels] - middle[self.panels]
        squares = ((corners**2).sum(axis=(1, 2)) + (corners.sum(axis=1) ** 2).sum(axis=1)) / (d + 1)
        return np.sqrt(self._over_pieces(self.areas * squares / d) / area)

    def curvatures(self, length: float, count: int) -> Array:
        """The sum and the product of the principal curvatures, averaged along the surface.

        A convex wall has positive curvatures, and an edge or a corner counts with its angle.

        Args:
            length: The average has weights that fall like exp(−distance / length).
            count: 1 for the sum alone, and 2 for both.

        Returns:
            A row for each, with a value at each vertex. In 1D there is no row, and in 2D one.
        """
        size, d = len(self.points), self.dimension
        if d == 1:
            return np.zeros((0, size))
        gradients, panels = self._gradients, self.panels
        entries = length**2 * self.areas[:, None, None] * (gradients @ gradients.mT)
        entries += (self.areas / d)[:, None, None] * np.eye(d)
        places = np.repeat(panels, d, axis=1).ravel(), np.tile(panels, d).ravel()
        matrix = sparse.csc_array((entries.ravel(), places), (size, size))
        turning, is_on_rim = self._turning
        totals = [turning] if min(count, d - 1) == 1 else [turning, self._angle_defects(is_on_rim)]
        return cholmod.cho_factor(matrix).solve(np.column_stack(totals)).T

    def least_gap(
        self, other: "WallSurface", handicaps: Array, limits: tuple[float, float]
    ) -> float:
        """How nearly some panel has one of another surface close by, with the opposite normal.

        The gap of two panels is √(distance² + 1 + cos(angle of normals) + handicap²). So it is 1
        where walls meet at a right angle, and their distance where they are parallel.

        Args:
            handicaps: One for each vertex of this surface.
            limits: The result is clipped to these, which saves most of the search.
        """
        places = np.column_stack([other._centres, other.normals / np.sqrt(2)])
        opposite = np.column_stack([self._centres, -self.normals / np.sqrt(2)])
        handicaps, (enough, least) = handicaps[self.panels].mean(axis=1), limits
        # With a tree for each main direction of the normals, most queries end at its root.
        directions = np.hstack([other.normals, -other.normals]).argmax(axis=1)
        trees = [
            KDTree(places[directions == each], 64, compact_nodes=False, balanced_tree=False)
            for each in np.unique(directions)
        ]
        for step, tree in product((_SAMPLING_STEP, 1), trees):
            if least > enough:
                gaps = tree.query(opposite[::step], distance_upper_bound=least)[0]
                least = np.hypot(gaps, handicaps[::step]).min(initial=least)
        return float(max(least, enough))

    @cached_property
    def _centres(self) -> Array:
        return self.points[self.panels].mean(axis=1)

    @cached_property
    def _gradients(self) -> Array:
        """Those of each panel's barycentric coordinates, of shape (panels, vertices, dimension)."""
        corners = self.points[self.panels]
        if self.dimension == 2:
            edges = corners - corners[:, ::-1]
            return edges / (self.areas**2)[:, None, None]
        edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
        return np.cross((normals_of(corners) / (2 * self.areas[:, None]) ** 2)[:, None], edges)

    @cached_property
    def _pieces(self) -> Indices:
        """The number of the connected piece that each vertex belongs to."""
        return connected_components(self._links, directed=False)[1]

    @cached_property
    def _links(self) -> sparse.csr_array:
        count, ends = len(self.points), (self.panels.ravel(), np.roll(self.panels, 1, 1).ravel())
        return sparse.csr_array((np.ones(self.panels.size), ends), (count, count))

    def _unrolled(self) -> Array:
        """The rim of a surface, laid in the plane with the same lengths and the same turns."""
        (angles, is_end), flat = self._turning, np.zeros(len(self.points), complex)
        starts = np.lexsort([*self.points.round(9).T, ~is_end])
        for start in starts[np.unique(self._pieces[starts], return_index=True)[1]]:
            path = depth_first_order(self._links, start, return_predecessors=False)
            lengths = np.linalg.norm(np.diff(self.points[path], axis=0), axis=1)
            flat[path[1:]] = np.cumsum(lengths * np.exp(1j * angles[path[:-1]].cumsum()))
        return np.column_stack([flat.real, flat.imag])

    def _over_pieces(self, of_panels: Array) -> Array:
        """For each vertex, the sum of a number over the panels of its piece."""
        return np.bincount(self._pieces[self.panels[:, 0]], of_panels)[self._pieces]

    @cached_property
    def _turning(self) -> tuple[Array, NDArray[np.bool_]]:
        """The integral of the sum of the curvatures at each vertex, and whether it is on a rim."""
        count, d = len(self.points), self.dimension
        # Ridge d·p + j is the side of panel p that lies opposite its vertex j.
        ridges = np.stack([np.roll(self.panels, -k, axis=1).ravel() for k in range(1, d)], axis=1)
        keys = ridges.min(axis=1) * count + ridges.max(axis=1)
        order = np.argsort(keys)
        _, starts, sharers = np.unique(keys[order], return_index=True, return_counts=True)
        first, second = order[starts[sharers == 2]], order[starts[sharers == 2] + 1]
        is_on_rim = np.zeros(count, dtype=bool)
        is_on_rim[ridges[order[starts[sharers != 2]]]] = True

        inward = self._gradients.reshape(d * len(self.panels), -1)[second]
        steepness, normals = np.linalg.norm(inward, axis=1), self.normals[first // d]
        sines = -np.vecdot(inward, normals) / steepness
        angles = np.arctan2(sines, np.vecdot(normals, self.normals[second // d]))
        # A wall that turns right back is the tip of a crack, since no cell has an angle of zero.
        angles[angles > np.pi - 1e-9] = -np.pi
        shares = np.repeat(angles * self.areas[second // d] * steepness, d - 1)
        return np.bincount(ridges[first].ravel(), shares, count).astype(float), is_on_rim

    def _angle_defects(self, is_on_rim: NDArray[np.bool_]) -> Array:
        """The integral of the Gaussian curvature at each vertex, as if no piece had a tunnel."""
        count, gradients = len(self.points), self._gradients
        cosines = -np.vecdot(np.roll(gradients, 1, axis=1), np.roll(gradients, -1, axis=1))
        angles = np.arctan2(1 / (2 * self.areas[:, None]), cosines)
        sums = np.bincount(self.panels.ravel(), angles.ravel(), count)
        defects = np.where(is_on_rim, 0.0, 2 * np.pi - sums)
        pieces, areas = self._pieces, self.areas
        is_closed = np.bincount(pieces, is_on_rim)[pieces] == 0
        # Each tunnel takes 4π from the total, which is to count the solid pieces of the domain.
        missing = is_closed * (4 * np.pi - np.bincount(pieces, defects)[pieces])
        shares = np.bincount(self.panels.ravel(), np.repeat(areas / 3, 3), count)
        defects += missing * shares / self._over_pieces(areas)
        volumes = self._over_pieces(areas * np.vecdot(self._centres, self.normals) / 3)
        is_cavity = is_closed & (volumes < 1e-9 * self._over_pieces(areas) * self.radii)
        return np.where(is_cavity, 0.0, defects)
