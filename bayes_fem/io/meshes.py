"""Distributed DOLFINx meshes, built in or from a file."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import basix.ufl
import dolfinx
import numpy as np
from basix import LagrangeVariant
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import Indices, RowFetcher, partitioned_mesh
from bayes_fem.fem.seams import find_seam
from bayes_fem.fem.tags import GroupTags, UnchosenTags, known_tags
from bayes_fem.io.boxes import FILLINGS, mesh_of_grid
from bayes_fem.io.mesh_files.completion import with_complete_cells, with_one_shape
from bayes_fem.io.mesh_files.loading import load_mesh
from bayes_fem.io.mesh_files.mesh_arrays import (
    DIMENSIONS,
    MAX_CELLS,
    MeshArrays,
    MeshFile,
    Tags,
    check_indices,
    check_mesh,
    varying_axes,
)
from bayes_fem.parallel import failing_together

_GROUPS_LISTED = 20
_NO_TAGS: Tags = np.empty(0, np.int64), np.empty(0, np.int32)

type Kind = Literal["cells", "facets"]
type _LocalTags = tuple[NDArray[np.int32], NDArray[np.int32]]


@dataclass(frozen=True)
class TaggedMesh:
    """A mesh with its groups of cells and facets. A cell or facet may be in several groups.

    Attributes:
        mesh: The distributed mesh.
        cell_tags: The groups of cells, or None if there are none.
        facet_tags: The groups of facets, or None if there are none.
        names: The (dimension, tag) of each named group. A name that is used in two dimensions has
            the higher one here; `tag_of` finds both.
    """

    mesh: Mesh
    cell_tags: GroupTags | None
    facet_tags: GroupTags | None
    names: dict[str, tuple[int, int]]

    def tags(self, kind: Kind) -> GroupTags:
        """Return `cell_tags` or `facet_tags`, or raise an `InputError` if the mesh lacks them."""
        tags = self.cell_tags if kind == "cells" else self.facet_tags
        if tags is None:
            is_emptied = self.names and self.cell_tags is None and self.facet_tags is None
            cause = "; gmsh empties them if it saves version 2.2 with Mesh.SaveAll, so save 4.1"
            raise InputError(f"the mesh has no groups of {kind}{cause if is_emptied else ''}")
        return tags

    def tag_of(self, group: int | str, kind: Kind) -> int:
        """Return the tag of a group of cells or facets, given its name or number. Collective."""
        tags = self.tags(kind)
        known = known_tags(tags, self.mesh.comm)
        names = {tag: name for tag, name in tags.names.items() if tag in known}
        found = [tag for tag, name in names.items() if name == group]
        found = found or [tag for tag in known if str(tag) == str(group)]
        if not found:
            listed = ", ".join(map(repr, [*names.values(), *known][:_GROUPS_LISTED]))
            raise InputError(f"no group of {kind} is {group!r}; the mesh has {listed}")
        if len(found) > 1:
            raise InputError(f"the groups of {kind} {found} are all called {group!r}; use numbers")
        return found[0]

    def cells_in(self, *groups: int | str) -> NDArray[np.int32]:
        """Return this rank's cells in any of the groups, given by tag or name. Collective."""
        parts = [self.tags("cells").find(self.tag_of(group, "cells")) for group in groups]
        return np.unique(np.concatenate(parts))


def box_mesh(
    cells: int | Sequence[int],
    extent: ArrayLike | None = None,
    cell_type: str = "simplex",
    comm: MPI.Comm = MPI.COMM_WORLD,
) -> Mesh:
    """Build the mesh of an interval, a rectangle or a box, without ghost cells. Collective.

    Args:
        cells: The number of divisions along each axis.
        extent: Two opposite corners; by default those of the unit box.
        cell_type: "simplex", or "tensor" for quadrilaterals and hexahedra.
    """
    counts = list(cells) if isinstance(cells, Sequence | np.ndarray) else [cells]
    dim = len(counts)
    if not 1 <= dim <= 3 or not all(np.issubdtype(type(n), np.integer) and n > 0 for n in counts):
        raise InputError(f"cells must be one to three positive whole numbers, not {cells!r}")
    if cell_type not in FILLINGS:
        raise InputError(f'cell_type must be "simplex" or "tensor", not {cell_type!r}')
    counts = [int(n) for n in counts]
    _, filling = FILLINGS[cell_type][dim - 1]
    total = math.prod(counts) * len(filling)
    if total > MAX_CELLS:
        raise InputError(f"cells = {counts} makes {total:,} cells; the limit is {MAX_CELLS:,}")
    low, high = _corners(extent, counts)
    lines = [np.linspace(low[axis], high[axis], n + 1) for axis, n in enumerate(counts)]
    return mesh_of_grid(lines, cell_type, comm)


def read_mesh(
    path: str | Path,
    comm: MPI.Comm = MPI.COMM_WORLD,
    *,
    cell_tags: str | None = None,
    facet_tags: str | None = None,
    cracks: bool = False,
    flatten: bool = True,
) -> TaggedMesh:
    """Read a mesh and its groups on rank 0, and distribute it without ghost cells. Collective.

    The suffix gives the format: gmsh, XDMF, Abaqus, Exodus, VTK, or any other that meshio reads.
    `topology.original_cell_index` is a cell's position in the file, on any number of ranks.

    Args:
        cell_tags: The attribute that holds the groups of cells, if the file has several.
        facet_tags: The attribute that holds the groups of facets, if the file has several.
        cracks: Accept parts that touch without sharing nodes, or overlap. Each side of such a
            seam is then a boundary.
        flatten: Make a mesh in a plane of constant x, y or z a 2D mesh in the other two, and a line
            along an axis a 1D mesh. With False it stays a surface or a curve in space.
    """
    path = Path(path)

    def load() -> MeshFile:
        file = with_complete_cells(with_one_shape(load_mesh(path, cell_tags, facet_tags)))
        return _flattened(file) if flatten else file

    tagged = mesh_from_root(load, comm)
    if not cracks and (seam := find_seam(tagged.mesh)):
        raise InputError(
            f"{path}: {seam}. If the crack is meant, set cracks = true under [mesh], "
            "or pass cracks=True to read_mesh"
        )
    return tagged


def _flattened(file: MeshFile) -> MeshFile:
    """The file without the coordinates that are constant, if its cells then fill their space."""
    if file.dimension == 3 or (file.dimension == 2 and not file.points[:, 2:].any()):
        return file
    is_used = np.zeros(len(file.points), dtype=bool)
    for block in file.blocks:
        check_indices(file.path, block, len(file.points))
        is_used[block.nodes] |= DIMENSIONS[block.shape] == file.dimension
    if not is_used.any() or not np.isfinite(points := file.points[is_used]).all():
        return file
    axes = varying_axes(points)
    return replace(file, points=file.points[:, axes]) if len(axes) == file.dimension else file


def mesh_from_root(make: Callable[[], MeshFile], comm: MPI.Comm) -> TaggedMesh:
    """Call `make` on rank 0, check its mesh, and distribute that with its groups. Collective."""
    arrays, names, doubts = None, {}, {}
    with failing_together(comm):
        if comm.rank == 0:
            file = make()
            arrays, names, doubts = check_mesh(file), file.names, file.doubts
    mesh = distribute(arrays, comm)
    names, doubts = comm.bcast((names, doubts))

    def group_tags(dim: int, local: _LocalTags | None) -> GroupTags | None:
        if local is None:
            return UnchosenTags(mesh, dim, doubts[dim]) if dim in doubts else None
        named = {tag: name for (of_dim, tag), name in names.items() if of_dim == dim}
        return GroupTags(mesh, dim, *local, named)

    return TaggedMesh(
        mesh,
        group_tags(mesh.topology.dim, _local_cell_tags(mesh, arrays)),
        group_tags(mesh.topology.dim - 1, _local_facet_tags(mesh, arrays)),
        {name: group for group, name in sorted(names.items())},
    )


def distribute(
    arrays: MeshArrays | None, comm: MPI.Comm, spacing: LagrangeVariant = LagrangeVariant.equispaced
) -> Mesh:
    """Distribute the mesh that rank 0 holds as `arrays`; other ranks pass None. Collective.

    `spacing` says how the nodes within a curved cell are spaced. Tags are not distributed.
    """
    shape, degree, dim, width = comm.bcast(
        arrays and (arrays.shape, arrays.degree, arrays.points.shape[1], arrays.cells.shape[1])
    )
    cells = arrays.cells if arrays else np.empty((0, width), dtype=np.int64)
    points = arrays.points if arrays else np.empty((0, dim))
    element = basix.ufl.element("Lagrange", shape, degree, spacing, shape=(dim,))
    centres = sum(points[column] for column in cells.T) / width
    return partitioned_mesh(comm, element, cells, points, centres)


def _corners(extent: ArrayLike | None, counts: list[int]) -> NDArray[np.float64]:
    dim = len(counts)
    try:
        corners = np.array([[0] * dim, [1] * dim] if extent is None else extent, dtype=float)
    except (TypeError, ValueError):
        corners = np.empty(0)
    corners = corners[:, None] if corners.ndim == 1 else corners
    if corners.shape != (2, dim) or not np.isfinite(corners).all():
        raise InputError(f"extent must be two corners of {dim} finite coordinates, not {extent!r}")
    corners.sort(axis=0)
    steps = (corners[1] - corners[0]) / counts
    if (thin := steps <= 1e3 * np.finfo(float).eps * np.abs(corners).max(axis=0)).any():
        raise InputError(f"extent {extent!r} leaves the cells no width in {'xyz'[thin.argmax()]}")
    return corners


def _local_cell_tags(mesh: Mesh, arrays: MeshArrays | None) -> _LocalTags | None:
    """This rank's tagged cells, once for each of their groups, and their tags. Collective."""
    cells, tags = (arrays and arrays.cell_tags) or _NO_TAGS
    count = len(arrays.cells) if arrays else 0
    fetch = RowFetcher(mesh.comm, count, mesh.topology.original_cell_index)
    parts = []
    for layer in _layers(cells, mesh.comm):
        has_tag, tag = np.zeros(count, dtype=bool), np.zeros(count, dtype=np.int32)
        has_tag[cells[layer]], tag[cells[layer]] = True, tags[layer]
        local = np.flatnonzero(fetch(has_tag)).astype(np.int32)
        parts.append((local, fetch(tag)[local]))
    return _joined(parts)


def _local_facet_tags(mesh: Mesh, arrays: MeshArrays | None) -> _LocalTags | None:
    """This rank's tagged facets, once for each of their groups, and their tags. Collective."""
    given, dim = arrays and arrays.facet_tags, mesh.topology.dim - 1
    if (none := mesh.comm.bcast(given and (given[0][:0], given[1][:0]))) is None:
        return None
    vertices, tags = given or none
    _, facets = np.unique(np.sort(vertices, axis=1), axis=0, return_inverse=True)
    mesh.topology.create_connectivity(dim, dim + 1)
    parts = []
    for layer in _layers(facets, mesh.comm):
        local, values = dolfinx.io.distribute_entity_data(mesh, dim, vertices[layer], tags[layer])
        found = dolfinx.mesh.meshtags_from_entities(
            mesh, dim, dolfinx.graph.adjacencylist(local.astype(np.int32)), values
        )
        parts.append((found.indices.copy(), found.values.copy()))
    return _joined(parts)


def _layers(entities: Indices, comm: MPI.Comm) -> Iterator[Indices]:
    """Split a list of entities on rank 0 into layers in which none repeats. Collective.

    Each layer is yielded as positions in `entities`. DOLFINx can distribute only one tag for each
    entity at a time.
    """
    left = np.arange(len(entities))
    while comm.bcast(len(left)):
        _, first = np.unique(entities[left], return_index=True)
        yield left[first]
        left = np.delete(left, first)


def _joined(parts: list[_LocalTags]) -> _LocalTags | None:
    if not parts:
        return None
    entities, tags = zip(*parts, strict=True)
    return np.concatenate(entities), np.concatenate(tags)
