"""Finding points in a distributed mesh, and the values of functions there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import basix
import numpy as np
from dolfinx import fem, geometry
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.fem import manifolds
from bayes_fem.fem.boundary import distance_to_boundary, has_panels
from bayes_fem.fem.globe import require_degrees
from bayes_fem.fem.nearest_points import NearestPoints
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array

type Indices = NDArray[np.integer]
type Labels = Callable[[int], str]
type Search = Callable[[Array], tuple[Indices, Indices]]

# How far outside a cell a point may lie, as a fraction of the cell: room for rounding only.
_TOLERANCE = 1e-8
# How far a curved cell may reach out of the box of its nodes, as a share of its size.
BULGE = 0.25
_NEWTON_STEPS = 12
_PAIRS_AT_ONCE = 200_000
_CHECK = ". Check the coordinates and their unit, or use a mesh that reaches that far"


@dataclass(frozen=True)
class Located:
    """The points that this rank answers for. Each point has one such rank."""

    indices: Indices
    """Their positions in the list of all points, in rising order."""
    cells: Indices
    basis: Array
    """The values there of the basis functions of each one's cell."""


def point_label(index: int) -> str:
    """The name of a point in messages, unless the caller has another."""
    return f"point {index + 1}"


def evaluate(function: fem.Function, points: ArrayLike) -> Array:
    """The values of a Function at points of shape (count, dimension).

    The result has the shape (count,), or (count, ...) for a vector or tensor whose components are
    Lagrange functions. Collective: all ranks pass the same points and get all the values.
    """
    if not isinstance(function, fem.Function):
        raise InputError(f"evaluate needs a DOLFINx Function, not {type(function).__name__}")
    space, element = function.function_space, function.ufl_element()
    if (
        element.is_mixed
        or element.is_symmetric
        or element.element_family not in (basix.ElementFamily.P, basix.ElementFamily.DPC)
        or space.element.needs_dof_transformations
        or space.mesh.geometry.x.dtype != np.float64
    ):
        raise InputError(
            "evaluate needs a Function of Lagrange elements, on a mesh in double precision: "
            "interpolate into such a space, or take a part of a mixed one with .sub(i)"
        )
    points = checked_points(space.mesh, points)
    found = locate(space, points)
    nodal = function.x.array.reshape(-1, space.dofmap.bs)[space.dofmap.list[found.cells]]
    nodal = nodal.reshape(*found.basis.shape, element.reference_value_size)
    values = np.zeros((len(points), nodal.shape[-1]), np.result_type(nodal, np.float64))
    values[found.indices] = np.einsum("pn,pnc->pc", found.basis, nodal)
    return space.mesh.comm.allreduce(values).reshape(len(points), *function.ufl_shape)


def checked_points(mesh: Mesh, points: ArrayLike) -> Array:
    """Points as an array of shape (count, dimension). Collective.

    DOLFINx's padding to 3D is accepted, and coordinates that are constant on the mesh may be left
    out. On the globe, two coordinates are the longitude and the latitude, and stay so.
    """
    dimension, globe = mesh.geometry.dim, manifolds.globe_of(mesh)
    needed = 2 if globe else manifolds.axis_count(mesh)
    array = real_array(points, f"points must be real numbers of shape (count, {needed})")
    if array.ndim == 1 and (needed == 1 or array.size == 0):
        array = array.reshape(-1, needed)
    if array.ndim == 2 and array.shape[1] == 3 and not array[:, dimension:].any():
        array = array[:, :dimension]
    if array.ndim != 2 or not needed <= array.shape[1] <= dimension:
        raise InputError(f"points must have shape (count, {needed}), not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError("points must have finite coordinates")
    if (given := array.shape[1]) == dimension:
        return array
    if globe:
        require_degrees(array)
        return array
    return np.hstack([array, np.tile(manifolds.bounds(mesh)[0][given:], (len(array), 1))])


def shared_points(mesh: Mesh, points: ArrayLike) -> Array:
    """`checked_points` that cannot be changed, refused unless alike on all ranks. Collective."""
    array = checked_points(mesh, points)
    # They are located once, so a change in place would go unnoticed.
    array.flags.writeable = False
    summary = array.sum(), len(array)
    if any(other != summary for other in mesh.comm.allgather(summary)):
        raise InputError("all ranks must pass the same sensors")
    return array


def locate(space: fem.FunctionSpace, points: Array, labels: Labels = point_label) -> Located:
    """Give each point to one cell of one rank, or refuse it. All ranks pass the same points.

    On a curve or surface, a point that lies a little off stands for the nearest one on it.
    """
    mesh, places = space.mesh, manifolds.positions(space.mesh, points)
    nearest = NearestPoints(mesh) if manifolds.is_embedded(mesh) else None
    owners, cells, reference = nearest.find(places) if nearest else _find(mesh, places)
    if (missing := np.flatnonzero(owners == mesh.comm.size)).size:
        first = int(missing[0])
        place = ", ".join(f"{coordinate:.12g}" for coordinate in points[first])
        others = f", and so do {len(missing) - 1} more" if len(missing) > 1 else ""
        gap, remedy = _off(mesh, nearest, places[first]) if nearest else _out(mesh, places[first])
        raise InputError(f"{labels(first)}: ({place}) lies outside the mesh{gap}{others}{remedy}")
    mine = np.flatnonzero(owners == mesh.comm.rank)
    basis = space.element.basix_element.tabulate(0, reference[mine])[0, :, :, 0]
    return Located(mine, cells[mine], basis)


def are_on(mesh: Mesh, points: ArrayLike) -> NDArray[np.bool_]:
    """For each point, whether `locate` would find it. Collective."""
    places = manifolds.positions(mesh, checked_points(mesh, points))
    find = NearestPoints(mesh).find if manifolds.is_embedded(mesh) else lambda x: _find(mesh, x)
    return find(places)[0] < mesh.comm.size


def _find(mesh: Mesh, points: Array) -> tuple[Indices, Indices, Array]:
    """As `NearestPoints.find`, for points that must lie in the cells."""
    comm, cells = mesh.comm, np.zeros(len(points), dtype=np.int32)
    reference = np.zeros((len(points), mesh.topology.dim))
    owners, remaining = np.full(len(points), comm.size), searches(mesh)
    while (missing := np.flatnonzero(owners == comm.size)).size:
        if (search := next(remaining, None)) is None:
            break
        which, *found = found_by(search, mesh, points[missing])
        cells[missing[which]], reference[missing[which]] = found
        owners[missing[which]] = comm.rank
        comm.Allreduce(MPI.IN_PLACE, owners, op=MPI.MIN)
    return owners, cells, reference


def found_by(search: Search, mesh: Mesh, points: Array) -> tuple[Indices, Indices, Array]:
    """Which points it finds in this rank's cells, those cells, and the reference coordinates."""
    cells = np.full(len(points), -1, dtype=np.int32)
    reference = np.zeros((len(points), mesh.topology.dim))
    which, candidates = search(points)
    for start in range(0, len(which), _PAIRS_AT_ONCE):
        tried, tried_cells = (each[start : start + _PAIRS_AT_ONCE] for each in (which, candidates))
        position, inside = _pull_back(mesh, points[tried], tried_cells)
        cells[tried[inside]], reference[tried[inside]] = tried_cells[inside], position[inside]
    found = np.flatnonzero(cells >= 0)
    return found, cells[found], reference[found]


def _out(mesh: Mesh, point: Array) -> tuple[str, str]:
    """The parts of a message that say how far outside a point is, and what to do. Collective."""
    if not has_panels(mesh):
        return "", ""
    distance, depth = distance_to_boundary(mesh, point)
    remedy = _CHECK
    if distance < depth / 4:
        remedy = (
            ". Coordinates are rounded and cells cut the corners of a curved boundary, so move a "
            "point on the boundary inward by a little more than that"
        )
    return f" by about {distance:.2g}", remedy


def _off(mesh: Mesh, nearest: NearestPoints, point: Array) -> tuple[str, str]:
    """As `_out`, for a point that is too far from a curve or surface."""
    distance, reach = nearest.distance(point)
    if manifolds.globe_of(mesh):
        return f" by about {distance:,.3g} km", _CHECK
    kind = manifolds.kind_of(mesh)
    limit = f". The mesh is a {kind}, and a point there may lie up to {reach:.2g} off it"
    return f" by about {distance:.2g}", limit + _CHECK


def searches(mesh: Mesh) -> Iterator[Search]:
    """Ever wider ways to pair points with the local cells that may hold them.

    The nearest cell centres nearly always do, and their tree is far quicker to build than that
    of the bounding boxes, which misses nothing.
    """
    dimension, tdim = mesh.geometry.dim, mesh.topology.dim
    count = mesh.topology.index_map(tdim).size_local
    nodes = mesh.geometry.dofmaps[0][:count, : mesh.ufl_cell().num_vertices]
    coordinates = np.ascontiguousarray(mesh.geometry.x[:, :dimension])
    centres = sum(coordinates.take(corner, axis=0) for corner in nodes.T) / nodes.shape[1]
    tree = KDTree(centres, leafsize=32, balanced_tree=False, compact_nodes=False)

    def nearest(points: Array, neighbours: int) -> tuple[Indices, Indices]:
        # Points of other ranks would make the search visit much of the tree.
        reach = (tree.maxes - tree.mins) / max(count, 1) ** (1 / tdim) * 4
        close = np.flatnonzero(
            ((points >= tree.mins - reach) & (points <= tree.maxes + reach)).all(1)
        )
        found = tree.query(points[close], k=range(1, neighbours + 1))[1]
        which, order = np.nonzero(found < count)
        return close[which], found[which, order]

    def in_boxes(points: Array) -> tuple[Indices, Indices]:
        sizes = mesh.h(tdim, owned := np.arange(count, dtype=np.int32))
        margin = BULGE if mesh.geometry.cmaps[0].degree > 1 else 1e-6
        boxes = geometry.bb_tree(mesh, tdim, padding=margin * sizes.max(initial=0), entities=owned)
        hits = geometry.compute_collisions_points(
            boxes, np.pad(points, [(0, 0), (0, 3 - dimension)])
        )
        return np.repeat(np.arange(len(points)), np.diff(hits.offsets)), hits.array

    yield lambda points: nearest(points, 1)
    yield lambda points: nearest(points, 6)
    yield lambda points: nearest(points, 48)
    yield in_boxes


def _pull_back(mesh: Mesh, points: Array, cells: Indices) -> tuple[Array, NDArray[np.bool_]]:
    """The reference coordinates of points in their cells, and whether they lie inside."""
    element = mesh.ufl_domain().ufl_coordinate_element().basix_element
    nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][cells], : mesh.geometry.dim]
    # Measured from a corner and in units of the cell, neither offset nor scale costs digits.
    origin = nodes[:, :1]
    size = np.abs(nodes - origin).max(axis=(1, 2), keepdims=True)
    nodes, targets = (nodes - origin) / size, (points[:, None] - origin) / size
    rounding = 4e-16 * np.abs(origin).max(axis=2)[:, 0] / size[:, 0, 0]

    position = np.tile(basix.geometry(element.cell_type).mean(axis=0), (len(cells), 1))
    for _ in range(_NEWTON_STEPS):
        mapped = element.tabulate(1, position)[..., 0].transpose(1, 0, 2) @ nodes
        tangents, gap = mapped[:, 1:], targets - mapped[:, :1]
        # Least squares also serves a surface in 3D. The ridge keeps a far point's step finite.
        metric = tangents @ tangents.mT * (1 + 1e-15 * np.eye(position.shape[1]))
        step = np.linalg.solve(metric, tangents @ gap.mT)[..., 0]
        position, previous = np.clip(position + step, -0.5, 1.5), position
        if np.abs(position - previous).max(initial=0) < 1e-10:
            break
    upper = position.sum(axis=1) if mesh.ufl_cell().is_simplex else position.max(axis=1)
    excess = np.maximum.reduce([-position.min(axis=1), upper - 1, np.abs(gap).max(axis=(1, 2))])
    return position, excess <= _TOLERANCE + 10 * rounding
