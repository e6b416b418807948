"""Finding where parts of a mesh touch without sharing nodes, or overlap.

Finite elements treat both sides of such a seam as boundaries. Only boundary facets are examined.
A ray leaves each of them, and a sound mesh passes three tests:

- The ray meets no other facet at once.
- It leaves the mesh as often as it enters, so it did not start inside another part.
- No two facets cross, which finds overlaps too small for a ray to start in.

Both sides of a curved seam have their nodes on one curve. So either they cross, or a coarse facet
has all its corners on the finer side, with a sliver between them; the rays find that too. A single
sliver with steep sides is taken for a hole.
"""

import warnings
from itertools import combinations
from weakref import WeakSet

import numpy as np
from dolfinx.mesh import Mesh, compute_midpoints
from numpy.typing import NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import ModelWarning
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.boundary import Boundary, has_panels
from bayes_fem.fem.box_search import BoxSearch
from bayes_fem.fem.manifolds import bounds
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import on_root

type Indices = NDArray[np.integer]

# A gap is a seam if it is this much thinner than the cells on both sides. Points count as one if,
# besides, coordinates saved to six digits could explain their distance.
_GAP_PER_DEPTH, _GAP_PER_EXTENT = 1e-3, 2e-6
# Facets of a rim that are closer than this share of the mesh's extent are at one place.
_SAME = 1e-10
# The cosine of the largest angle between the two sides of a seam, 26 degrees.
_PARALLEL = 0.9
# A sliver that adjoins no other is a hole, unless its angles are below 10 degrees.
_FLAT = 0.985
# Where a ray starts on its panel. No regular mesh has an edge in line with such a point.
_RAY_START = np.sqrt([2.0, 3.0, 5.0])
# Panels are shrunk by this share before crossings are sought, so that neighbours do not meet.
_SHRINKAGE = 1e-4
# A second look at curved facets cuts them this many times finer, within a budget of panels.
_MOST_FINER, _MOST_FINE_PANELS = {2: 32, 3: 4}, 200_000

_TOUCH = (
    "parts of the mesh touch without sharing nodes near {}, so the seam would act as a boundary. "
    "Join them with matching nodes (in gmsh: BooleanFragments, or Coherence Mesh for double nodes)"
)
_OVERLAP = (
    "parts of the mesh overlap near {}, or meet along a curve without sharing nodes, so each would "
    "be solved on its own. Join them with matching nodes (in gmsh: BooleanFragments)"
)
_SLIVER = (
    "parts of the mesh touch without sharing nodes near {}, as hanging nodes on a curve do, or a "
    "very flat hole is there; either would act as a boundary. Join the parts with matching nodes "
    "(in gmsh: BooleanFragments). For a real hole, use several facets on each side"
)

_accepted: WeakSet[Mesh] = WeakSet()


def accept_seams(mesh: Mesh) -> Mesh:
    """Note that `mesh` has no seams but those that are meant, and return it."""
    _accepted.add(mesh)
    return mesh


def warn_of_seams(mesh: Mesh) -> None:
    """Give a `ModelWarning` if a mesh that this package did not make has a seam. Collective."""
    if mesh not in _accepted and (seam := find_seam(mesh)):
        warnings.warn(
            f"{seam}. If the crack is meant, pass cracks=True to Space", ModelWarning, stacklevel=3
        )


def find_seam(mesh: Mesh) -> str | None:
    """The place of a seam or overlap and its remedy, in words; None for a sound mesh. Collective.

    Of a curve or surface in a space of higher dimension, only the facets of its rim are compared.
    """
    comm, dim = mesh.comm, mesh.topology.dim
    if dim < mesh.geometry.dim:
        return _doubled_rim(mesh)
    if not has_panels(mesh):
        return None
    low, high = bounds(mesh)
    if not np.isfinite(high - low).all():
        return None
    divisions = mesh.geometry.cmaps[0].degree
    seam = _search(mesh, low, high, divisions)
    if seam and dim > 1 and (divisions > 1 or mesh.topology.cell_name() == "hexahedron"):
        # Flat panels cut the corners of curved or warped facets, so finer ones must confirm it.
        panels = comm.allreduce(len(boundary_facets(mesh))) * divisions ** (dim - 1)
        finer = min(int((_MOST_FINE_PANELS / panels) ** (1 / (dim - 1))), _MOST_FINER[dim])
        if finer:
            return _search(mesh, low, high, max(finer * divisions, 2))
    return seam


def _doubled_rim(mesh: Mesh) -> str | None:
    """Look for two facets of the rim at one place, as between patches that were meshed apart."""
    facets, (low, high) = boundary_facets(mesh), bounds(mesh)
    parts = mesh.comm.gather(compute_midpoints(mesh, mesh.topology.dim - 1, facets))

    def search() -> str | None:
        centres = np.concatenate(parts or [])[:, : mesh.geometry.dim]
        pairs = KDTree(centres).query_pairs(_SAME * (high - low).max(), output_type="ndarray")
        if not len(pairs):
            return None
        first = min(centres[pairs.ravel()].tolist())
        return _TOUCH.format("(" + ", ".join(f"{along:.6g}" for along in first) + ")")

    return on_root(mesh.comm, search)


def _search(mesh: Mesh, low: Array, high: Array, divisions: int) -> str | None:
    """Gather the panels of a mesh in the box from `low` to `high`, and test them on rank 0."""
    parts, extent = mesh.comm.gather(Boundary.of(mesh, low, divisions)), float((high - low).max())

    def search() -> str | None:
        boundary = Boundary.joined(parts or [])
        if not len(boundary.panels):
            return None
        panels = _Panels(boundary, extent, 4 * np.finfo(float).eps * np.abs([low, high]).max())
        if (found := panels.found_by_rays() or panels.crossing()) is None:
            return None
        message, point = found
        rounded = (low + point).round(6 - int(np.floor(np.log10(extent)))) + 0.0
        return message.format("(" + ", ".join(f"{along:.12g}" for along in rounded) + ")")

    return on_root(mesh.comm, search)


class _Panels:
    """The panels of a whole boundary in one list. Each search gives a message and a point."""

    def __init__(self, boundary: Boundary, extent: float, roundoff: float) -> None:
        _, self.per_facet, _, self.dim = boundary.panels.shape
        self.extent, self.corners = extent, boundary.corners
        self.vertices = boundary.panels.reshape(-1, self.dim, self.dim)
        self.normals = boundary.normals.reshape(-1, self.dim)
        self.axes = np.abs(self.normals).argmax(axis=1)
        gaps = np.minimum(_GAP_PER_EXTENT * extent, _GAP_PER_DEPTH * boundary.depths)
        self.gaps = np.repeat(np.maximum(gaps, roundoff), self.per_facet)
        # A slot that the facets along it resolve is meant, however deep their cells are.
        widths = np.ptp(self.corners, axis=1).max(axis=1) if self.dim > 1 else np.inf
        self.slits = np.repeat(_GAP_PER_DEPTH * np.minimum(boundary.depths, widths), self.per_facet)
        lows, highs = _bounds(self.vertices)
        self.boxes, self.bounds = BoxSearch(lows, highs), (lows.min(axis=0), highs.max(axis=0))

    def found_by_rays(self) -> tuple[str, Array] | None:
        """Follow a ray out of each panel, along the axis that is nearest to its normal."""
        starts = _RAY_START[: self.dim] / _RAY_START[: self.dim].sum() @ self.vertices
        directions = np.eye(self.dim)[self.axes] * np.sign(self.normals)
        # Rays end at the box around the mesh, as shorter ones are quicker to follow.
        far_ends = np.clip(starts + 2 * self.extent * directions, *self.bounds)
        ends = starts - 2 * self.gaps[:, None] * directions, far_ends
        is_matched = np.zeros(self.corners.shape[:2], dtype=bool)
        is_steep = np.zeros(len(self.corners), dtype=bool)
        for rays, hit in self.boxes.meeting(np.minimum(*ends), np.maximum(*ends)):
            rays, hit = rays[rays != hit], hit[rays != hit]
            slopes = _dot(directions[rays], self.normals[hit])
            meets = (slopes != 0) & self._in_line(starts[rays], self.axes[rays], hit)
            rays, hit, slopes = rays[meets], hit[meets], slopes[meets]
            distances = _dot(self.vertices[hit, 0] - starts[rays], self.normals[hit]) / slopes
            cosines = _dot(self.normals[rays], self.normals[hit])
            is_near = np.abs(distances * slopes) <= np.minimum(self.gaps[rays], self.gaps[hit])
            faces = cosines < -_PARALLEL
            is_slit = np.abs(distances * slopes) <= np.minimum(self.slits[rays], self.slits[hit])
            # The two sides of a sharp notch come as close as that, next to its tip.
            is_slit[is_slit] = ~self._share_a_corner(rays[is_slit], hit[is_slit])
            if (touching := rays[(is_near | is_slit) & faces]).size:
                return _TOUCH, starts[touching.min()]
            is_ahead = (distances > 0) | (is_near & (cosines > _PARALLEL))
            exits = np.bincount(rays[is_ahead], np.sign(slopes[is_ahead]))
            if (inside := np.flatnonzero(exits > 0)).size:
                return _OVERLAP, starts[inside[0]]
            across = faces & is_ahead
            meet = self._match_corners(rays[across], hit[across], is_matched)
            is_steep[hit[across][meet & (cosines[across] > -_FLAT)] // self.per_facet] = True
        return self._sliver(np.flatnonzero(is_matched.all(axis=1)), is_steep)

    def _sliver(self, spanned: Indices, is_steep: NDArray[np.bool_]) -> tuple[str, Array] | None:
        """Among the facets whose corners finer ones meet, find one that is not the side of a hole.

        The slivers of a curved seam adjoin each other, or else are very flat.
        """
        corners = self.corners[spanned]
        _, which, counts = np.unique(
            corners.reshape(-1, self.dim), axis=0, return_inverse=True, return_counts=True
        )
        adjoins = (counts[which] > 1).reshape(corners.shape[:2]).any(axis=1)
        seams = corners[adjoins | ~is_steep[spanned]]
        return (_SLIVER, seams[0].mean(axis=0)) if len(seams) else None

    def _share_a_corner(self, own: Indices, other: Indices) -> NDArray[np.bool_]:
        """Whether the facets of each pair of panels have a corner in common."""
        first, second = (self.corners[each // self.per_facet] for each in (own, other))
        return np.asarray((first[:, :, None] == second[:, None]).all(axis=3).any(axis=(1, 2)))

    def crossing(self) -> tuple[str, Array] | None:
        """Look for an edge of one panel that passes through another panel."""
        centres = self.vertices.mean(axis=1, keepdims=True)
        shrunk = self.vertices + _SHRINKAGE * (centres - self.vertices)
        for own, other in self.boxes.meeting(*_bounds(shrunk)):
            heights = _dot(shrunk[own] - centres[other], self.normals[other, None])
            is_clear = np.abs(heights) > np.minimum(self.gaps[own], self.gaps[other])[:, None]
            for a, b in combinations(range(self.dim), 2):
                changes_side = (heights[:, a] > 0) != (heights[:, b] > 0)
                rows = np.flatnonzero(changes_side & is_clear[:, a] & is_clear[:, b])
                share = heights[rows, a] / (heights[rows, a] - heights[rows, b])
                start, end = shrunk[own[rows], a], shrunk[own[rows], b]
                points = start + share[:, None] * (end - start)
                if (through := self._in_line(points, self.axes[other[rows]], other[rows])).any():
                    return _OVERLAP, points[through][own[rows][through].argmin()]
        return None

    def _in_line(self, points: Array, axes: Indices, panels: Indices) -> NDArray[np.bool_]:
        """Whether the line through each point, along its axis, passes through its panel."""
        if self.dim == 1:
            return np.ones(len(points), dtype=bool)
        rows = np.arange(len(points))
        across = [(axes + step) % self.dim for step in range(1, self.dim)]
        offsets = [self.vertices[panels, :, axis] - points[rows, axis, None] for axis in across]
        if self.dim == 2:
            return (offsets[0][:, 0] > 0) != (offsets[0][:, 1] > 0)
        u, v = offsets
        turns = u * np.roll(v, 1, axis=1) - v * np.roll(u, 1, axis=1)
        return (turns > 0).all(axis=1) | (turns < 0).all(axis=1)

    def _match_corners(
        self, own: Indices, other: Indices, is_matched: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Mark the corners of the other panels' facets at which the own panels have a vertex.

        Returns:
            For each pair of panels, whether it marked a corner.
        """
        facets, gaps = other // self.per_facet, np.minimum(self.gaps[own], self.gaps[other])
        meet = np.zeros(len(own), dtype=bool)
        for corner in range(self.corners.shape[1]):
            apart = np.abs(self.vertices[own] - self.corners[facets, corner, None]).max(axis=2)
            is_there = apart.min(axis=1) <= gaps
            is_matched[facets[is_there], corner] = True
            meet |= is_there
        return meet


def _bounds(vertices: Array) -> tuple[Array, Array]:
    """The lowest and the highest corner of the box around each panel."""
    by_vertex = np.ascontiguousarray(vertices.swapaxes(0, 1))
    return by_vertex.min(axis=0), by_vertex.max(axis=0)


def _dot(first: Array, second: Array) -> Array:
    return np.einsum("...i,...i->...", first, second)
