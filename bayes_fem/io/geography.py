"""Meshes on the globe, for data with longitude and latitude, and the mesh of any sphere.

A region is meshed on a flat chart about its middle and then lifted onto the sphere. The model is
solved on the sphere, so the chart's distortion changes only the shapes of the cells.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from bayes_fem.dolfinx_private import with_coordinates
from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.fem import manifolds
from bayes_fem.fem.coefficients import positive_definite
from bayes_fem.fem.globe import RADIUS, REGION, Globe, require_degrees
from bayes_fem.fem.seams import accept_seams
from bayes_fem.io import polygons
from bayes_fem.io.mesh_files.mesh_arrays import Block, MeshFile
from bayes_fem.io.meshes import TaggedMesh, mesh_from_root
from bayes_fem.io.meshing import MAX_NODES, Box, mesh_around, mesh_outline
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array

__all__ = ["Globe", "mesh_on_globe", "onto_globe", "outline_on_globe", "sphere_mesh"]

# On the chart, the mesh of a region lies within 128° of its middle.
_WIDEST_MESH = 1.8 * RADIUS
# An icosahedron whose edges are cut into n parts has cells of about this size over n, in radii.
_EDGE = 1.2
# The nodes of a sphere from a file are within this share of one radius.
_ROUNDNESS = 0.02
_ELSE = "; for any other mesh, project the longitudes and latitudes of the data"


def sphere_mesh(size: float, comm: MPI.Comm = MPI.COMM_WORLD, radius: float = 1.0) -> TaggedMesh:
    """Cover a sphere about the origin with nearly equal triangles, in the group "domain".

    `size` is the length of their edges. Collective.
    """
    parts = math.ceil(_EDGE * positive(radius, "the radius") / positive(size, "the size") - 1e-9)
    if (nodes := 10 * parts**2 + 2) > MAX_NODES:
        raise InputError(f"size = {size:g} makes {nodes:.2g} nodes; the limit is {MAX_NODES:,}")
    tagged = mesh_from_root(lambda: _icosphere(parts, radius), comm)
    accept_seams(tagged.mesh)
    return tagged


def mesh_on_globe(
    places: ArrayLike | None,
    range: float,
    comm: MPI.Comm = MPI.COMM_WORLD,
    *,
    padding: float = 2.0,
    cells_per_range: float = 10.0,
    max_nodes: int = 50_000,
    anisotropy: ArrayLike | None = None,
    globe: Globe | None = None,
    box: Box | None = None,
) -> TaggedMesh:
    """Mesh the region around some places, or the whole Earth if they are far apart. Collective.

    Lengths are in km. On this mesh, points and functions of x take longitude and latitude, and a
    vector or matrix with two components has them east and north.

    Args:
        places: Longitudes and latitudes, of shape (count, 2); None for the whole Earth.
        range, padding, cells_per_range, max_nodes, anisotropy: As for `mesh_around`.
        globe: Which way the Earth is turned; by default `Globe.around(places)`.
        box: For a region, its domain on the chart of that globe.
    """
    size = positive(range, "range") / positive(cells_per_range, "cells_per_range")
    if places is not None:
        degrees = _checked(places, "the places")
        globe = globe or Globe.around(degrees)
        chart = globe.chart(globe.positions(degrees))
        if is_region(chart) and padding * range <= most_padding(chart, size, anisotropy):
            flat = mesh_around(
                chart,
                range,
                comm,
                padding=padding,
                cells_per_range=cells_per_range,
                max_nodes=max_nodes,
                anisotropy=anisotropy,
                box=box,
            )
            if _reach(flat) < 1.95 * RADIUS:
                return _moved(flat, globe, globe.lifted)
    least = _EDGE * RADIUS / max(math.isqrt((int(positive(max_nodes, "max_nodes")) - 2) // 10), 1)
    if size < least:
        warnings.warn(
            f"to stay within {max_nodes:,} nodes the mesh has cells of {least:.3g} km, "
            f"where the range {range:.3g} calls for {size:.3g}",
            ModelWarning,
            stacklevel=2,
        )
    tagged = sphere_mesh(max(size, least), comm, RADIUS)
    manifolds.mark_as_on(globe or Globe(), tagged.mesh)
    return tagged


def outline_on_globe(
    outline: polygons.Rings,
    size: float,
    comm: MPI.Comm = MPI.COMM_WORLD,
    holes: Sequence[ArrayLike] = (),
    padding: float = 0,
    anisotropy: ArrayLike | None = None,
    globe: Globe | None = None,
) -> TaggedMesh:
    """As `mesh_outline`, for vertices in longitude and latitude and lengths in km. Collective.

    An edge is straight in longitude and latitude, and takes the shorter way round.
    """
    rings = [_checked(each, "the vertices") for each in polygons.rings_of(outline)]
    globe = globe or Globe.around(np.vstack(rings), reach=90)
    parts = [ring_on_chart(globe, ring) for ring in rings]
    inner = [ring_on_chart(globe, _checked(each, "the vertices")) for each in holes]
    outer = np.vstack(parts)
    if np.hypot(*outer.T).max() > _WIDEST_MESH:
        raise InputError("the outline covers most of the globe: leave it out to take the whole")
    if padding > max(most := most_padding(outer, 0, anisotropy), 0):
        raise InputError(
            f"the padding would wrap round the globe; the most is {max(most, 0):.0f} km"
        )
    return _moved(mesh_outline(parts, size, comm, inner, padding, anisotropy), globe, globe.lifted)


def onto_globe(tagged: TaggedMesh, globe: Globe | None = None) -> TaggedMesh:
    """Put a mesh and its groups on the globe. Collective.

    Args:
        tagged: A plane mesh in degrees of longitude and latitude. Or a sphere about the origin, or
            a part of one, of any radius, with the north pole along z and longitude 0 along x.
        globe: Which way the Earth is turned; by default toward the middle of the mesh.
    """
    mesh = tagged.mesh
    if mesh.topology.dim != 2:
        raise InputError(f"a mesh on the globe must be a surface, not {mesh.topology.dim}D{_ELSE}")
    low, high = (corner[:2] for corner in manifolds.bounds(mesh))
    if not manifolds.is_embedded(mesh):
        if (np.abs([low, high]) > [360, 90]).any():
            raise InputError("a plane mesh goes on the globe only if it is in degrees" + _ELSE)
        if high[0] - low[0] >= 360 or np.abs([low[1], high[1]]).max() >= 90:
            raise InputError(
                "a mesh in degrees cannot reach a pole or go right round the globe: "
                "use the mesh of a sphere, or let one be made"
            )
        turned = globe or Globe(*((low + high) / 2).tolist())
        return _moved(tagged, turned, lambda x: turned.positions(x[:, :2]))
    radii = np.linalg.norm(mesh.geometry.x, axis=1)
    least = mesh.comm.allreduce(radii.min(initial=np.inf), op=MPI.MIN)
    if mesh.comm.allreduce(radii.max(initial=0), op=MPI.MAX) > (1 + _ROUNDNESS) * least:
        raise InputError("a curved mesh goes on the globe only if it is a sphere about the origin")
    middle = mesh.comm.allreduce(mesh.geometry.x.T @ (1 / radii))[None, [1, 2, 0]]
    is_region = np.linalg.norm(middle) > 0.5 * mesh.comm.allreduce(len(radii))
    turned = globe or (
        Globe(*Globe().places(middle)[0].round(4).tolist()) if is_region else Globe()
    )
    return _moved(tagged, turned, lambda x: turned.positions(Globe().places(x[:, [1, 2, 0]])))


def is_region(chart: Array) -> bool:
    """Whether points of a globe's chart lie close enough together to be meshed as a region."""
    return bool(np.hypot(*chart.T).max() <= 2 * RADIUS * math.sin(math.radians(REGION / 2)))


def most_padding(chart: Array, size: float, anisotropy: ArrayLike | None) -> float:
    """The widest padding around points of a chart for which the globe has room; it may be < 0."""
    matrix = np.eye(2) if anisotropy is None else positive_definite(anisotropy, 2, "the anisotropy")
    room = _WIDEST_MESH / math.sqrt(2) - np.hypot(*chart.T).max()
    return float(room / math.sqrt(np.linalg.eigvalsh(matrix)[-1])) - 3 * size


def ring_on_chart(globe: Globe, ring: Array) -> Array:
    """A polygon on the chart, with further vertices so that no edge spans more than a degree."""
    steps = polygons.edges(ring)
    steps[:, 0] = (steps[:, 0] + 180) % 360 - 180
    counts = np.maximum(np.ceil(np.abs(steps).max(axis=1)), 1).astype(int)
    edges = np.repeat(np.arange(len(ring)), counts)
    shares = (np.arange(len(edges)) - (counts.cumsum() - counts)[edges]) / counts[edges]
    return globe.chart(globe.positions(ring[edges] + shares[:, None] * steps[edges]))


def _checked(places: ArrayLike, name: str) -> Array:
    message = f"{name} must be finite longitudes and latitudes, of shape (count, 2)"
    degrees = real_array(places, message)
    if degrees.shape[1:] != (2,) or not degrees.size or not np.isfinite(degrees).all():
        raise InputError(message)
    require_degrees(degrees)
    return degrees


def _reach(flat: TaggedMesh) -> float:
    """The greatest distance of a node from the origin. Collective."""
    own = np.linalg.norm(flat.mesh.geometry.x, axis=1).max(initial=0)
    return float(flat.mesh.comm.allreduce(own, op=MPI.MAX))


def _moved(tagged: TaggedMesh, globe: Globe, move: Callable[[Array], Array]) -> TaggedMesh:
    """The same cells and groups, with the nodes moved to positions on the globe."""
    geometry = tagged.mesh.geometry
    mesh = with_coordinates(tagged.mesh, move(geometry.x[:, : geometry.dim]))
    manifolds.mark_as_on(globe, accept_seams(mesh))
    return replace(tagged, mesh=mesh)


def _icosphere(parts: int, radius: float) -> MeshFile:
    """An icosahedron with a vertex at each end of the y axis, its edges cut into `parts`."""
    belt = [(36 * k, (-1) ** k * math.degrees(math.atan(0.5))) for k in range(10)]
    vertices = Globe().positions(np.array([(0, 90), (0, -90), *belt]))
    faces = np.sort(ConvexHull(vertices).simplices, axis=1)
    steps = np.array(list(itertools.product(range(parts + 1), repeat=2)))
    steps = steps[steps.sum(axis=1) <= parts]
    number = np.zeros((parts + 2, parts + 2), dtype=np.int64)
    number[*steps.T] = np.arange(len(steps))
    i, j = steps.T
    below = np.column_stack([number[i, j], number[i + 1, j], number[i, j + 1]])
    above = np.column_stack([number[i + 1, j], number[i + 1, j + 1], number[i, j + 1]])
    triangles = np.vstack([below[i + j < parts], above[i + j < parts - 1]])
    weights = np.column_stack([steps, parts - i - j])
    # A node that faces share has the same whole weights on the same vertices, and so the same key.
    marks = np.random.default_rng(0).integers(2**63, size=len(vertices), dtype=np.uint64)
    keys = marks[faces] @ weights.T.astype(np.uint64)
    _, first, shared = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    # The sines even out the cells, which a plain projection makes smaller near the vertices.
    points = (np.sin(math.atan(2) * weights / parts) @ vertices[faces]).reshape(-1, 3)[first]
    points *= radius / np.linalg.norm(points, axis=1, keepdims=True)
    cells = shared.reshape(len(faces), -1)[:, triangles].reshape(-1, 3)
    block = Block("triangle", cells, np.ma.ones(len(cells), np.int32))
    names = {(2, 1): "domain"}
    return MeshFile(Path("the sphere"), points, [block], lambda _, count: range(count), names)
