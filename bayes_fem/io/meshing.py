"""Meshes made by gmsh, for those who have only points or an outline.

Rank 0 makes the mesh, so it is the same on any number of ranks. gmsh works about the origin and
in units of a cell, since its tolerances are absolute and map coordinates are large.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.fem.coefficients import isotropic_axes, positive_definite
from bayes_fem.io import polygons
from bayes_fem.io.mesh_files.gmsh_files import contents_of, scratch_model
from bayes_fem.io.mesh_files.mesh_arrays import MeshFile
from bayes_fem.io.meshes import TaggedMesh, mesh_from_root

if TYPE_CHECKING:
    import gmsh

MAX_NODES = 2_000_000
# The least `max_nodes`. It exceeds the size of the coarsest padded mesh, so coarsening always ends.
_LEAST_BUDGET = 500

_DOMAIN, _PADDING = 1, 2
_OUTER, _HOLES = 1, 2
# The frontal algorithm makes better triangles, but leaves slivers beside very short edges.
_DELAUNAY, _FRONTAL = 5, 6
# The HXT algorithm makes tetrahedra as good as gmsh's default does, in a sixth of the time.
_HXT = 10
# By how much cells grow over a unit of distance into the padding.
_GROWTH = 0.25
# Nodes that gmsh puts in a volume of size^dimension.
_NODE_DENSITY = {1: 1.0, 2: 1.16, 3: 0.8}
# Halving the edges of triangles is ten times as quick as making them, and keeps their shapes.
# But the coarser mesh must be this large, and its cells grow faster, which limits the halvings.
_LEAST_NODES_TO_HALVE, _LEAST_NODES_PER_CORNER = 4000, 20
_MOST_HALVINGS = {_DELAUNAY: 2, _FRONTAL: 1}
# A box reaches past the points by this share of each side, and no side is less than this share of
# their diameter.
_MARGIN, _LEAST_SIDE = 0.05, 0.04
# gmsh's defaults, which a caller's own use of it may have changed.
_OPTIONS = {
    "General.NumThreads": 1,
    "Mesh.ElementOrder": 1,
    "Mesh.MeshSizeExtendFromBoundary": 1,
    "Mesh.MeshSizeFromPoints": 1,
    "Mesh.MeshSizeMax": 1e22,
    "Mesh.MeshSizeMin": 0,
    "Mesh.RandomSeed": 1,
    "Mesh.RecombineAll": 0,
    "Mesh.SubdivisionAlgorithm": 0,
}


@dataclass(frozen=True)
class Box:
    """A domain, as its centre and a row for each of the edges that meet at a corner."""

    centre: NDArray[np.float64]
    edges: NDArray[np.float64]

    @classmethod
    def around(cls, points: NDArray, range: float, anisotropy: ArrayLike | None = None) -> "Box":
        """The bounding box of some points with a margin, turned if that halves it.

        The anisotropy only tells which sides are too thin. Points at one place get half the range.
        """
        axes = _isotropic_axes(anisotropy, points.shape[1])
        origin, spans = _centre_and_spans(points)
        points, least = points - origin, _LEAST_SIDE * float(np.linalg.norm(spans[:, None] * axes))

        def along(turn: NDArray) -> "Box":
            middle, sides = _centre_and_spans(points @ turn.T)
            thinnest = (least or range / 2) / np.linalg.norm(turn @ axes, axis=1)
            sides = np.maximum((1 + 2 * _MARGIN) * sides, thinnest)
            return cls(origin + middle @ turn, sides[:, None] * turn)

        deviations = points - points.mean(axis=0)
        upright = along(np.eye(len(origin)))
        turned = along(np.linalg.eigh(deviations.T @ deviations).eigenvectors.T)
        is_halved = 2 * abs(np.linalg.det(turned.edges)) < np.linalg.det(upright.edges)
        return turned if is_halved else upright


def mesh_around(
    points: ArrayLike,
    range: float,
    comm: MPI.Comm = MPI.COMM_WORLD,
    *,
    padding: float = 2.0,
    cells_per_range: float = 10.0,
    max_nodes: int = 50_000,
    anisotropy: ArrayLike | None = None,
    box: Box | None = None,
) -> TaggedMesh:
    """Mesh a box around the points evenly, and pad it with cells that grow outward. Collective.

    The groups of cells are "domain" and "padding", and the boundary is "outer".

    Args:
        points: Of shape (count, dimension), in 1 to 3 dimensions.
        range: The distance over which the field is correlated.
        padding: The width of the padding, in ranges.
        cells_per_range: Sets the size of the inner cells.
        max_nodes: To stay within it, the cells are made larger, with a `ModelWarning`.
        anisotropy: The matrix that `matern` takes. Cells and padding are stretched as the range is.
        box: The domain, in place of `Box.around` the points. Neither depends on the cells' size.
    """
    cloud = _checked_points(points)
    axes = _isotropic_axes(anisotropy, cloud.shape[1])
    wanted = _length(range, "range") / _length(cells_per_range, "cells_per_range")
    width = _length(padding, "padding", or_zero=True) * range
    if not _LEAST_BUDGET <= _length(max_nodes, "max_nodes") <= MAX_NODES:
        raise InputError(f"max_nodes must be {_LEAST_BUDGET} to {MAX_NODES:,}, not {max_nodes:,}")
    dim, size, domain = cloud.shape[1], wanted, box or Box.around(cloud, range, anisotropy)
    # Where the anisotropy has vanished the box may be sheared. Its longest edge is put along x.
    edges = domain.edges @ axes
    turn, upper = np.linalg.qr(edges[np.argsort(-np.linalg.norm(edges, axis=1), kind="stable")].T)
    edges, spans, back = upper.T, np.abs(upper.diagonal()), turn.T @ np.linalg.inv(axes)

    def make() -> MeshFile:
        nonlocal size
        while _nodes_in_boxes(spans, width, size) > max_nodes:
            size *= 1.02
        while True:
            # The padding follows the cells, or a coarsened mesh would have slivers for one.
            sides, margin = spans / size, width and max(width / size, 1)
            room = (
                _room_to_coarsen(sides.prod(), 8, min(*sides, margin or np.inf)) if dim == 2 else 1
            )
            file = _generate(dim, partial(_draw_boxes, edges / size, margin), _FRONTAL, room)
            if len(file.points) <= max_nodes:
                return replace(file, points=domain.centre + size * file.points[:, :dim] @ back)
            size *= 1.02 * (len(file.points) / max_nodes) ** (1 / dim)

    tagged = mesh_from_root(make, comm)
    if (size := comm.bcast(size)) > wanted:
        warnings.warn(
            f"to stay within {max_nodes:,} nodes the mesh has cells of size {size:.3g}, "
            f"where the range {range:.3g} calls for {wanted:.3g}",
            ModelWarning,
            stacklevel=2,
        )
    return tagged


def mesh_outline(
    outline: polygons.Rings,
    size: float,
    comm: MPI.Comm = MPI.COMM_WORLD,
    holes: Sequence[ArrayLike] = (),
    padding: float = 0,
    anisotropy: ArrayLike | None = None,
) -> TaggedMesh:
    """Fill a polygon with triangles, keeping each of its corners as a vertex. Collective.

    The groups of cells are "domain" and "padding"; those of facets are "outer" and "holes".

    Args:
        outline: Vertices of shape (count, 2), in either direction, closed or not. Or a list of
            such rings, as `read_outline` gives it, in which a ring inside another is a hole.
        size: The length of the cells' edges. They are shorter where corners are closer.
        holes: Polygons inside the outline that are left out.
        padding: Surround the outline with a rectangle this far from it, with cells growing outward.
        anisotropy: The matrix that `matern` takes. Cells and padding are stretched as the range is.
    """
    size, padding = _length(size, "size"), _length(padding, "padding", or_zero=True)
    axes = _isotropic_axes(anisotropy, 2)

    def make() -> MeshFile:
        region = polygons.region_of(outline, holes)
        origin = _centre_and_spans(np.vstack(region.rings))[0]
        rings = [(ring - origin) @ axes for ring in region.rings]
        centre, spans = _centre_and_spans(np.vstack(rings))
        perimeter = sum(np.hypot(*polygons.edges(ring).T).sum() for ring in rings)
        area = float(np.abs(list(map(polygons.area, rings))) @ np.where(region.is_hole, -1, 1))
        inside = _NODE_DENSITY[2] * area / size**2 + perimeter / size
        if (nodes := max(inside, padding and _nodes_in_boxes(spans, padding, size))) > MAX_NODES:
            raise InputError(
                f"size = {size:g} makes about {nodes:.2g} nodes; the limit is {MAX_NODES:,}"
            )
        unit = min(size, spans.max())
        scaled = replace(region, rings=[(ring - centre) / unit for ring in rings])
        narrowest = min(2 * area / perimeter, padding or np.inf) / size
        room = _room_to_coarsen(inside, sum(map(len, rings)), narrowest)
        file = _generate(2, partial(_draw_rings, scaled, padding / unit), _DELAUNAY, room)
        places = centre + unit * file.points[:, :2]
        return replace(file, points=origin + places @ np.linalg.inv(axes))

    return mesh_from_root(make, comm)


def _length(value: object, name: str, or_zero: bool = False) -> float:
    if not isinstance(value, Real) or not (1e-50 < float(value) < 1e50 or (or_zero and value == 0)):
        raise InputError(f"{name} must be a positive number from 1e-50 to 1e50, not {value!r}")
    return float(value)


def _isotropic_axes(anisotropy: ArrayLike | None, dim: int) -> NDArray[np.float64]:
    if anisotropy is None:
        return np.eye(dim)
    return isotropic_axes(positive_definite(anisotropy, dim, "the anisotropy"))


def _checked_points(points: ArrayLike) -> NDArray[np.float64]:
    try:
        cloud = np.array(points, dtype=float)
    except (TypeError, ValueError):
        cloud = np.empty(0)
    cloud = cloud[:, None] if cloud.ndim == 1 else cloud
    if cloud.ndim != 2 or not cloud.size or cloud.shape[1] > 3 or not np.isfinite(cloud).all():
        raise InputError("points must be finite, and of shape (count, dimension) in 1D to 3D")
    return cloud


def _centre_and_spans(points: NDArray) -> tuple[NDArray, NDArray]:
    return (points.min(axis=0) + points.max(axis=0)) / 2, np.ptp(points, axis=0)


def _nodes_in_boxes(spans: NDArray, padding: float, size: float) -> float:
    """Estimate the number of nodes in a padded box, from shells of ever larger cells."""
    dim, distances = len(spans), np.geomspace(1, 1 + padding / size, 50) - 1
    volumes = np.prod(spans / size + 2 + 2 * distances[:, None], axis=1)
    shells = np.diff(volumes, prepend=0) / (1 + _GROWTH * distances) ** dim
    return _NODE_DENSITY[dim] * float(shells.sum())


def _room_to_coarsen(nodes: float, corners: int, narrowest: float) -> float:
    """Return the factor by which gmsh may mesh more coarsely, before the edges are halved.

    `narrowest` is the width of the domain's narrowest part, in cells of the final size.
    """
    least = max(_LEAST_NODES_TO_HALVE, _LEAST_NODES_PER_CORNER * corners)
    return min((nodes / least) ** 0.5, narrowest / 2)


def _generate(
    dim: int, draw: "Callable[[type[gmsh.model]], None]", algorithm: int, room: float
) -> MeshFile:
    halvings = int(np.clip(np.log2(room), 0, _MOST_HALVINGS[algorithm]))
    options = {
        "Mesh.Algorithm": algorithm,
        "Mesh.Algorithm3D": _HXT,
        "Mesh.MeshSizeFactor": 2**halvings,
        # All edges are straight, so new nodes need no projecting onto the geometry.
        "Mesh.SecondOrderLinear": 1,
    }
    with scratch_model(_OPTIONS | options) as gmsh:
        # gmsh raises nothing more specific than Exception.
        try:
            draw(gmsh.model)
            gmsh.model.mesh.generate(dim)
            for _ in range(halvings):
                gmsh.model.mesh.refine()
        except Exception as error:
            raise ConvergenceError(f"gmsh could not make the mesh: {error}") from error
        return contents_of(gmsh.model, Path("the generated mesh"))


def _draw_boxes(edges: NDArray, padding: float, model: "type[gmsh.model]") -> None:
    dim, geo = len(edges), model.geo
    inner = outer = _draw_walls(edges, 1, model)
    if padding:
        around = np.diag(np.abs(edges).sum(axis=0) + 2 * padding)
        outer = _draw_walls(around, 1 + _GROWTH * padding, model)

    def filled(*shells: list[int]) -> int:
        if dim == 2:
            return int(geo.addPlaneSurface([geo.addCurveLoop(each) for each in shells]))
        return int(geo.addVolume([geo.addSurfaceLoop(each) for each in shells]))

    domain, layer = [geo.addLine(*inner) if dim == 1 else filled(inner)], []
    if padding and dim == 1:
        layer = [geo.addLine(outer[0], inner[0]), geo.addLine(inner[1], outer[1])]
    elif padding:
        layer = [filled(outer, inner)]
    geo.synchronize()
    model.addPhysicalGroup(dim, domain, _DOMAIN, "domain")
    if padding:
        model.addPhysicalGroup(dim, layer, _PADDING, "padding")
    model.addPhysicalGroup(dim - 1, [abs(wall) for wall in outer], _OUTER, "outer")


def _draw_walls(edges: NDArray, size: float, model: "type[gmsh.model]") -> list[int]:
    """Draw the boundary of a box about the origin: two points, a loop of lines, or six faces."""
    dim, geo = len(edges), model.geo
    signs = np.array(list(product((-0.5, 0.5), repeat=dim)))
    corners = [geo.addPoint(*np.pad(x, (0, 3 - dim)), size) for x in signs @ edges]
    lines: dict[tuple[int, int], int] = {}

    def loop(face: NDArray) -> list[int]:
        ring = [corners[index] for index in face[[0, 1, 3, 2]]]
        pairs = list(zip(ring, [*ring[1:], ring[0]], strict=True))
        for a, b in pairs:
            if (a, b) not in lines:
                lines[a, b] = geo.addLine(a, b)
                lines[b, a] = -lines[a, b]
        return [lines[pair] for pair in pairs]

    if dim == 1:
        return corners if edges[0, 0] > 0 else corners[::-1]
    if dim == 2:
        return loop(np.arange(4))
    faces = (np.flatnonzero(column == side) for column in signs.T for side in (-0.5, 0.5))
    return [geo.addPlaneSurface([geo.addCurveLoop(loop(face))]) for face in faces]


def _draw_rings(region: polygons.Region, padding: float, model: "type[gmsh.model]") -> None:
    geo = model.geo

    def sides(ring: ArrayLike, size: float) -> list[int]:
        corners = [geo.addPoint(x, y, 0, size) for x, y in np.asarray(ring)]
        return [geo.addLine(a, b) for a, b in zip(corners, np.roll(corners, -1), strict=True)]

    borders, corner = [sides(ring, 1) for ring in region.rings], np.vstack(region.rings).max(axis=0)
    loops = [geo.addCurveLoop(lines) for lines in borders]

    def filled(loop: int, ring: int) -> int:
        inner = np.flatnonzero(region.parents == ring)
        return int(geo.addPlaneSurface([loop, *(loops[each] for each in inner)]))

    def lines_of(is_chosen: NDArray[np.bool_]) -> list[int]:
        return [line for ring in np.flatnonzero(is_chosen) for line in borders[ring]]

    domain = [filled(loops[ring], ring) for ring in np.flatnonzero(~region.is_hole).tolist()]
    boundary, layer = lines_of(region.parents < 0), []
    if padding:
        x, y = corner + padding
        boundary = sides([(-x, -y), (x, -y), (x, y), (-x, y)], 1 + _GROWTH * padding)
        layer = [filled(geo.addCurveLoop(boundary), -1)]
    geo.synchronize()
    for dim, members, tag, name in (
        (2, domain, _DOMAIN, "domain"),
        (2, layer, _PADDING, "padding"),
        (1, boundary, _OUTER, "outer"),
        (1, lines_of(region.parents >= 0), _HOLES, "holes"),
    ):
        if members:
            model.addPhysicalGroup(dim, members, tag, name)
    edges = [line for lines in borders for line in lines]
    _grow_cells_from(edges, domain, layer, 4 * (corner.max() + padding), model)


def _grow_cells_from(
    edges: list[int], domain: list[int], layer: list[int], reach: float, model: "type[gmsh.model]"
) -> None:
    """Let cells grow with the distance from `edges`, but only to size 1 in the surfaces `domain`.

    Otherwise gmsh would fill the surfaces with cells as small as the edges.
    """
    field = model.mesh.field
    growing, capped, least = (field.add(kind) for kind in ("Extend", "Constant", "Min"))
    field.setNumbers(growing, "CurvesList", edges)
    field.setNumber(growing, "DistMax", reach)
    field.setNumber(growing, "SizeMax", 1 + _GROWTH * reach)
    field.setNumbers(capped, "SurfacesList", domain)
    field.setNumber(capped, "VIn", 1)
    field.setNumbers(least, "FieldsList", [growing, capped])
    field.setAsBackgroundMesh(least)
    for surface in domain + layer:
        model.mesh.setSizeFromBoundary(2, surface, 0)
