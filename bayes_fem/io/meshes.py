"""Distributed DOLFINx meshes, built in or from a file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import basix.ufl
import dolfinx
import numpy as np
from basix import LagrangeVariant
from dolfinx.mesh import Mesh, MeshTags
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.boxes import FILLINGS, mesh_of_grid
from bayes_fem.io.distribution import Indices, RowFetcher, partitioned_mesh
from bayes_fem.io.files import reading
from bayes_fem.io.gmsh_files import load_gmsh
from bayes_fem.io.mesh_arrays import MAX_CELLS, MeshArrays, MeshFile, Tags, check_mesh
from bayes_fem.io.xdmf_files import load_xdmf
from bayes_fem.parallel import failing_together

_READERS = {".msh": load_gmsh, ".xdmf": load_xdmf, ".xmf": load_xdmf}
_GROUPS_LISTED = 20
_NO_TAGS: Tags = np.empty(0, np.int64), np.empty(0, np.int32)

type Kind = Literal["cells", "facets"]


@dataclass(frozen=True)
class TaggedMesh:
    """A mesh, the tags of its cells and facets, and the (dimension, tag) of each named group.

    A cell in several groups has one tag; `overlaps` holds the local cells that each other tag lost.
    """

    mesh: Mesh
    cell_tags: MeshTags | None
    facet_tags: MeshTags | None
    names: dict[str, tuple[int, int]]
    overlaps: dict[int, NDArray[np.int32]] = field(default_factory=dict)

    def tag_of(self, group: int | str, kind: Kind) -> int:
        """The number of a group, from its name or its number. Collective."""
        tags = self.cell_tags if kind == "cells" else self.facet_tags
        if tags is None:
            raise InputError(f"the mesh has no groups of {kind}")
        by_rank = self.mesh.comm.allgather(np.unique(tags.values).tolist())
        known = sorted(set(self.overlaps if kind == "cells" else ()).union(*by_rank))
        named = {name: tag for name, (dim, tag) in self.names.items() if dim == tags.dim}
        tag = ({str(tag): tag for tag in known} | named).get(str(group))
        if tag not in known or tag is None:
            listed = ", ".join(map(repr, [*named, *known][:_GROUPS_LISTED]))
            raise InputError(f"no group of {kind} is {group!r}; the mesh has {listed}")
        return tag

    def cells_in(self, *groups: int | str) -> NDArray[np.int32]:
        """This rank's cells in any of the groups, given by tag or name. Collective."""
        parts = []
        for tag in [self.tag_of(group, "cells") for group in groups]:
            assert self.cell_tags is not None
            parts += [self.cell_tags.find(tag), self.overlaps.get(tag, [])]
        return np.unique(np.concatenate(parts)).astype(np.int32)


def box_mesh(
    cells: int | Sequence[int],
    extent: ArrayLike | None = None,
    cell_type: str = "simplex",
    comm: MPI.Comm = MPI.COMM_WORLD,
) -> Mesh:
    """An interval, rectangle or box without ghost cells. Collective.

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


def read_mesh(path: str | Path, comm: MPI.Comm = MPI.COMM_WORLD) -> TaggedMesh:
    """Read a gmsh or XDMF mesh on rank 0 and distribute it without ghost cells. Collective.

    `topology.original_cell_index` is a cell's position in the file, on any number of ranks.
    """
    path = Path(path)

    def load() -> MeshFile:
        with reading(path, "a mesh"):
            if path.suffix.lower() not in _READERS:
                raise InputError(f"{path}: not a mesh format that is read; use .msh or .xdmf")
        return _READERS[path.suffix.lower()](path)

    return mesh_from_root(load, comm)


def mesh_from_root(make: Callable[[], MeshFile], comm: MPI.Comm) -> TaggedMesh:
    """Check and distribute what `make` gives on rank 0. Collective."""
    arrays, names = None, None
    with failing_together(comm):
        if comm.rank == 0:
            file = make()
            arrays, names = check_mesh(file), file.names
    mesh = distribute(arrays, comm)
    cell_tags, overlaps = _cell_tags(mesh, arrays)
    return TaggedMesh(mesh, cell_tags, _facet_tags(mesh, arrays), comm.bcast(names), overlaps)


def distribute(
    arrays: MeshArrays | None, comm: MPI.Comm, spacing: LagrangeVariant = LagrangeVariant.equispaced
) -> Mesh:
    """The mesh of the arrays that rank 0 holds; other ranks pass None. Collective."""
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


def _cell_tags(
    mesh: Mesh, arrays: MeshArrays | None
) -> tuple[MeshTags | None, dict[int, NDArray[np.int32]]]:
    """The first tag of each cell, and the cells that have each further tag."""
    if not mesh.comm.bcast(bool(arrays and arrays.cell_tags)):
        return None, {}
    count = len(arrays.cells) if arrays else 0
    fetch = RowFetcher(mesh.comm, count, mesh.topology.original_cell_index)

    def local(cells: Indices, values: ArrayLike) -> NDArray[np.int32]:
        by_cell = np.zeros(count, dtype=np.int32)
        by_cell[cells] = values
        return fetch(by_cell)

    cells, tags = (arrays and arrays.cell_tags) or _NO_TAGS
    tagged = np.flatnonzero(local(cells, 1)).astype(np.int32)
    first = dolfinx.mesh.meshtags(mesh, mesh.topology.dim, tagged, local(cells, tags)[tagged])
    cells, tags = (arrays and arrays.further_cell_tags) or _NO_TAGS
    return first, {
        tag: np.flatnonzero(local(cells[tags == tag], 1)).astype(np.int32)
        for tag in mesh.comm.bcast(np.unique(tags).tolist())
    }


def _facet_tags(mesh: Mesh, arrays: MeshArrays | None) -> MeshTags | None:
    tags, dim = arrays and arrays.facet_tags, mesh.topology.dim - 1
    if (none := mesh.comm.bcast(tags and (tags[0][:0], tags[1][:0]))) is None:
        return None
    local, values = dolfinx.io.distribute_entity_data(mesh, dim, *(tags or none))
    mesh.topology.create_connectivity(dim, dim + 1)
    return dolfinx.mesh.meshtags_from_entities(
        mesh, dim, dolfinx.graph.adjacencylist(local.astype(np.int32)), values
    )
