"""Finding where parts of a mesh touch without sharing nodes, or overlap.

Finite elements treat both sides of such a seam as boundaries. Only boundary facets are examined.
A ray leaves each of them, and a sound mesh passes three tests:

- The ray meets no other facet at once.
- It leaves the mesh as often as it enters, so it did not start inside another part.
- No two facets cross, which finds overlaps too small for a ray to start in.

Both sides of a curved seam have their nodes on one curve. So either they cross, or a coarse facet
has all its corners on the finer side, with a sliver between them; the rays find that too.
"""

import warnings
from itertools import combinations
from weakref import WeakSet

import numpy as np
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.errors import ModelWarning
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.boundary import Boundary
from bayes_fem.fem.box_search import BoxSearch
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import on_root

type Indices = NDArray[np.integer]

# A gap is put down to rounding if coordinates saved to six digits could explain it, and if it is
# also far thinner than the cells on both sides.
_GAP_PER_EXTENT, _GAP_PER_DEPTH = 2e-6, 1e-3
# The cosine of the largest angle between the two sides of a seam, 26 degrees.
_PARALLEL = 0.9
# Where a ray starts on its panel. No regular mesh has an edge in line with such a point.
_RAY_START = np.sqrt([2.0, 3.0, 5.0])
# Panels are shrunk by this share before crossings are sought, so that neighbours do not meet.
_SHRINKAGE = 1e-4
# A second look at curved facets cuts them this many times finer, within a budget of panels.
_MOST_FINER, _MOST_FINE_PANELS = {2: 32, 3: 4}, 200_000
_SHAPES = "interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"

_TOUCH = (
    "parts of the mesh touch without sharing nodes near {}, so the seam would act as a boundary. "
    "Join them with matching nodes (in gmsh: BooleanFragments, or Coherence Mesh for double nodes)"
)
_OVERLAP = (
    "parts of the mesh overlap near {}, or meet along a curve without sharing nodes, so each would "
    "be solved on its own. Join them with matching nodes (in gmsh: BooleanFragments)"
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

    Curves and surfaces that lie in a space of higher dimension are not examined.
    """
    comm, dim = mesh.comm, mesh.topology.dim
    if mesh.geometry.dim != dim or mesh.topology.cell_name() not in _SHAPES:
        return None
    x = mesh.geometry.x[:, :dim]
    low = comm.allreduce(np.array([along.min(initial=np.inf) for along in x.T]), op=np.minimum)
    high = comm.allreduce(np.array([along.max(initial=-np.inf) for along in x.T]), op=np.maximum)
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
        for rays, hit in self.boxes.meeting(np.minimum(*ends), np.maximum(*ends)):
            rays, hit = rays[rays != hit], hit[rays != hit]
            slopes = _dot(directions[rays], self.normals[hit])
            meets = (slopes != 0) & self._in_line(starts[rays], self.axes[rays], hit)
            rays, hit, slopes = rays[meets], hit[meets], slopes[meets]
            distances = _dot(self.vertices[hit, 0] - starts[rays], self.normals[hit]) / slopes
            cosines = _dot(self.normals[rays], self.normals[hit])
            is_near = np.abs(distances * slopes) <= np.minimum(self.gaps[rays], self.gaps[hit])
            faces = cosines < -_PARALLEL
            if (touching := rays[is_near & faces]).size:
                return _TOUCH, starts[touching.min()]
            is_ahead = (distances > 0) | (is_near & (cosines > _PARALLEL))
            exits = np.bincount(rays[is_ahead], np.sign(slopes[is_ahead]))
            if (inside := np.flatnonzero(exits > 0)).size:
                return _OVERLAP, starts[inside[0]]
            self._match_corners(rays[faces & is_ahead], hit[faces & is_ahead], is_matched)
        if (spanned := np.flatnonzero(is_matched.all(axis=1))).size:
            return _TOUCH, self.corners[spanned[0]].mean(axis=0)
        return None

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

    def _match_corners(self, own: Indices, other: Indices, is_matched: NDArray[np.bool_]) -> None:
        """Mark the corners of the other panels' facets at which the own panels have a vertex."""
        facets, gaps = other // self.per_facet, np.minimum(self.gaps[own], self.gaps[other])
        for corner in range(self.corners.shape[1]):
            apart = np.abs(self.vertices[own] - self.corners[facets, corner, None]).max(axis=2)
            is_matched[facets[apart.min(axis=1) <= gaps], corner] = True


def _bounds(vertices: Array) -> tuple[Array, Array]:
    """The lowest and the highest corner of the box around each panel."""
    by_vertex = np.ascontiguousarray(vertices.swapaxes(0, 1))
    return by_vertex.min(axis=0), by_vertex.max(axis=0)


def _dot(first: Array, second: Array) -> Array:
    return np.einsum("...i,...i->...", first, second)
