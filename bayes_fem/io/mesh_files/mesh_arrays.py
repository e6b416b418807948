"""A mesh as plain arrays on one process, and the checks that make it safe to give to DOLFINx.

DOLFINx aborts or hangs on several kinds of bad mesh, so they are caught before it sees them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import basix
import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.boundary import facet_loops
from bayes_fem.fem.distribution import Indices
from bayes_fem.io.files import place

MAX_CELLS = 100_000_000

DIMENSIONS = {
    "point": 0,
    "interval": 1,
    "triangle": 2,
    "quadrilateral": 2,
    "tetrahedron": 3,
    "hexahedron": 3,
    "prism": 3,
    "pyramid": 3,
}
# Nodes in a cell of geometric degree 1, 2 and 3.
_NODE_COUNTS = {
    "interval": (2, 3, 4),
    "triangle": (3, 6, 10),
    "quadrilateral": (4, 9, 16),
    "tetrahedron": (4, 10, 20),
    "hexahedron": (8, 27, 64),
}
_FLATNESS = 1e-9
_CELLS_AT_ONCE = 20_000

type Tags = tuple[Indices, NDArray[np.int32]]


@dataclass(frozen=True)
class Block:
    """Elements of one shape, a row of node indices each, in the file's own convention.

    `tags` has an entry per element, masked where the element has none.
    """

    shape: str
    nodes: Indices
    tags: np.ma.MaskedArray | None = None


@dataclass(frozen=True)
class MeshFile:
    """The contents of a mesh file, not yet checked.

    Attributes:
        path: The file, for messages.
        points: The coordinates of the nodes, of shape (count, 1 to 3).
        blocks: The elements of every dimension.
        node_order: Given a cell type and a node count, returns the permutation from the file's
            order of a cell's nodes to DOLFINx's.
        names: The name of each group that has one, by its dimension and tag.
        doubts: By dimension, a message if the file has several sets of tags that could be meant.
    """

    path: Path
    points: NDArray[np.float64]
    blocks: Sequence[Block]
    node_order: Callable[..., Sequence[int]]
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    doubts: dict[int, str] = field(default_factory=dict)

    @property
    def dimension(self) -> int:
        """The highest dimension of its elements, which is that of its cells."""
        return max((DIMENSIONS[x.shape] for x in self.blocks if len(x.nodes)), default=0)


@dataclass(frozen=True)
class MeshArrays:
    """A sound mesh of one cell type, in DOLFINx's convention, with no unused node.

    Attributes:
        kept_nodes: The index in the file of each point.
        cell_tags: Indices of cells, and their tags. A cell is listed once for each of its groups.
        facet_tags: Facets as rows of vertices, and their tags, once for each group too.
    """

    shape: str
    degree: int
    points: NDArray[np.float64]
    cells: Indices
    kept_nodes: Indices
    cell_tags: Tags | None
    facet_tags: Tags | None


def check_mesh(file: MeshFile) -> MeshArrays:
    """Take a file's elements of the highest dimension as its mesh, and check it. Not collective.

    Raises:
        InputError: If the cells are of mixed or unsupported types, degenerate or overlapping.
    """
    path = file.path
    blocks = [block for block in file.blocks if len(block.nodes) and block.shape != "point"]
    if not blocks:
        raise InputError(f"{path}: the mesh has no cells")
    dim = file.dimension
    cell_blocks = [block for block in blocks if DIMENSIONS[block.shape] == dim]
    shape, degree = _cell_type(path, cell_blocks)
    for block in file.blocks:
        check_indices(path, block, len(file.points))

    cell_type = basix.CellType[shape]
    cells = np.concatenate([block.nodes for block in cell_blocks])
    if len(cells) > MAX_CELLS:
        raise InputError(f"{path}: {len(cells):,} cells exceed the limit of {MAX_CELLS:,}")
    try:
        cells = cells[:, file.node_order(dolfinx.mesh.to_type(shape), cells.shape[1])]
    except RuntimeError:
        raise InputError(
            f"{path}: DOLFINx cannot read {shape} cells of order {degree}; save a lower order"
        ) from None
    # The sum of its vertices' random keys identifies an entity, whatever their order.
    keys = 2 * np.random.default_rng(0).integers(2**63, size=len(file.points), dtype=np.uint64)
    cells, cell_tags = _without_repeats(cells, _joined_tags(cell_blocks), keys)

    used = np.zeros(len(file.points), dtype=bool)
    used[cells] = True
    renumbered = np.cumsum(used) - 1
    points = _needed_coordinates(path, file.points[used], dim)
    compact_cells = renumbered[cells]
    is_mirrored = _check_jacobians(path, cell_type, degree, points, compact_cells)

    facets = basix.topology(cell_type)[dim - 1]
    facet_keys = np.stack([keys[cells[:, vertices]].sum(axis=1) for vertices in facets], axis=1)
    # The last bit tells the two sides of a facet apart, and each side has room for one cell.
    side_keys = facet_keys + (_sides(cell_type, cells) ^ is_mirrored[:, None])
    sorted_keys = np.sort(side_keys, axis=None)
    crowded = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    # A curve or surface in space has no sides, and may branch, as a network of pipes does.
    if crowded.size and points.shape[1] == dim:
        cell = np.argwhere(side_keys == crowded[0])[0, 0]
        raise InputError(
            f"{path}: {_cell_place(points, compact_cells, cell)} lies on the same side of a facet "
            "as another cell; the mesh branches or overlaps itself, so make it again"
        )
    sorted_keys &= ~np.uint64(1)
    facet_blocks = [b for b in file.blocks if DIMENSIONS[b.shape] == dim - 1]
    facet_tags = _tagged_facets(facet_blocks, len(facets[0]), keys, sorted_keys)
    if facet_tags is not None:
        facet_tags = renumbered[facet_tags[0]], facet_tags[1]
    kept_nodes = np.flatnonzero(used)
    return MeshArrays(shape, degree, points, compact_cells, kept_nodes, cell_tags, facet_tags)


def _sides(cell_type: basix.CellType, cells: Indices) -> NDArray[np.bool_]:
    """For each facet of each cell, whether its vertex numbers ascend around the outward normal.

    Two cells of one orientation that lie on either side of a facet get different answers.
    """
    sides = []
    for loop, is_outward in facet_loops(cell_type):
        vertices = cells[:, loop].T
        if len(loop) == 1:
            ascends = np.ones(len(cells), dtype=bool)
        elif len(loop) == 2:
            ascends = vertices[0] < vertices[1]
        elif len(loop) == 3:
            a, b, c = vertices
            ascends = (a < b) ^ (b < c) ^ (a < c)
        else:
            a, b, c, d = vertices
            ascends = (a < c) ^ (b < d) ^ (np.minimum(a, c) < np.minimum(b, d))
        sides.append(ascends == is_outward)
    return np.stack(sides, axis=1)


def _cell_type(path: Path, blocks: list[Block]) -> tuple[str, int]:
    kinds = sorted({(block.shape, block.nodes.shape[1]) for block in blocks})
    if len(kinds) > 1:
        described = " and ".join(f"{count}-node {shape}" for shape, count in kinds)
        raise InputError(f"{path}: mixed cells ({described}) are not supported; use one type")
    shape, count = kinds[0]
    if count not in _NODE_COUNTS.get(shape, ()):
        raise InputError(
            f"{path}: {count}-node {shape} cells are not supported; use intervals, triangles, "
            "quadrilaterals, tetrahedra or hexahedra of order 1 to 3"
        )
    return shape, _NODE_COUNTS[shape].index(count) + 1


def check_indices(path: Path, block: Block, node_count: int) -> None:
    """Refuse a block that refers to a node which its file lacks."""
    if block.nodes.min(initial=0) < 0 or block.nodes.max(initial=0) >= node_count:
        row, corner = np.argwhere((block.nodes < 0) | (block.nodes >= node_count))[0]
        raise InputError(
            f"{path}: {block.shape} {row + 1} refers to node {block.nodes[row, corner]}, "
            f"but the nodes run from 0 to {node_count - 1}"
        )


def varying_axes(points: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the axes along which points of shape (count, 1 to 3) differ by more than rounding."""
    spans, rounding = np.ptp(points, axis=0), 8 * np.finfo(float).eps * np.abs(points).max(axis=0)
    return np.flatnonzero(spans > np.maximum(_FLATNESS * spans.max(), rounding))


def _joined_tags(blocks: list[Block]) -> np.ma.MaskedArray:
    return np.ma.concatenate(
        [np.ma.masked_all(len(b.nodes), np.int32) if b.tags is None else b.tags for b in blocks]
    )


def _without_repeats(
    cells: Indices, tags: np.ma.MaskedArray, keys: NDArray[np.uint64]
) -> tuple[Indices, Tags | None]:
    """The first copy of each cell, and the tags of all its copies.

    gmsh 2.2 lists a cell once for each of its groups, and XDMF lists it again to tag it.
    """
    cell_keys = keys[cells].sum(axis=1)
    position = np.arange(len(cells))
    if (np.diff(np.sort(cell_keys)) == 0).any():
        _, first, copy_of = np.unique(cell_keys, return_index=True, return_inverse=True)
        kept = np.sort(first)
        cells, position = cells[kept], np.searchsorted(kept, first[copy_of])
    position, values = position[~np.ma.getmaskarray(tags)], tags.compressed().astype(np.int32)
    return cells, (position, values) if len(position) else None


def _needed_coordinates(path: Path, points: NDArray[np.float64], dim: int) -> NDArray[np.float64]:
    """The points without those last coordinates that are zero, but with at least `dim`."""
    if (bad := ~np.isfinite(points).all(axis=1)).any():
        raise InputError(f"{path}: the node at {place(points[bad][0])} is not finite")
    if points.shape[1] < dim:
        raise InputError(f"{path}: {dim}D cells, but nodes with {points.shape[1]} coordinates")
    used = np.flatnonzero(np.abs(points).max(axis=0) > _FLATNESS * np.ptp(points, axis=0).max())
    return np.ascontiguousarray(points[:, : max(dim, int(used.max(initial=0)) + 1)])


def _check_jacobians(
    path: Path, cell_type: basix.CellType, degree: int, points: NDArray[np.float64], cells: Indices
) -> NDArray[np.bool_]:
    """Whether each cell's Jacobian is negative. It must keep one sign, clear of rounding."""
    is_mirrored = np.empty(len(cells), dtype=bool)
    dim = DIMENSIONS[cell_type.name]
    affine = cells.shape[1] == dim + 1
    samples, _ = basix.make_quadrature(cell_type, 1 if affine else 2 * degree)
    element = basix.create_element(
        basix.ElementFamily.P, cell_type, degree, basix.LagrangeVariant.equispaced
    )
    gradients = np.asarray(element.tabulate(1, np.asarray(samples)))[1:, :, :, 0]
    rounding = 8 * np.finfo(float).eps * np.abs(points).max()
    for start in range(0, len(cells), _CELLS_AT_ONCE):
        nodes = points[cells[start : start + _CELLS_AT_ONCE].T]
        nodes -= nodes[0].copy()
        size = np.abs(nodes).max(axis=0).max(axis=1) + np.finfo(float).tiny
        jacobians = np.tensordot(gradients, nodes / size[:, None], axes=1)
        jacobians = jacobians.transpose(1, 2, 0, 3)
        if points.shape[1] > dim:
            # A cell of a curve or surface is seen in the tangents at its first sample.
            jacobians = jacobians @ np.linalg.qr(jacobians[0].mT).Q
        volumes = np.linalg.det(jacobians)
        smallest = (volumes * np.sign(volumes[0])).min(axis=0)
        if (bad := np.flatnonzero(smallest * size <= rounding)).size:
            raise InputError(
                f"{path}: {_cell_place(points, cells, start + bad[0])} is degenerate: "
                "it has no volume or is folded"
            )
        is_mirrored[start : start + _CELLS_AT_ONCE] = volumes[0] < 0
    return is_mirrored


def _cell_place(points: NDArray[np.float64], cells: Indices, cell: int) -> str:
    return f"cell {cell + 1}, near {place(points[cells[cell]].mean(axis=0))},"


def _tagged_facets(
    blocks: list[Block], corners: int, keys: NDArray[np.uint64], facet_keys: NDArray[np.integer]
) -> Tags | None:
    """The tagged elements that are facets of the mesh; gmsh also saves lines that no cell has."""
    blocks = [block for block in blocks if block.nodes.shape[1] >= corners]
    if not blocks:
        return None
    tags = _joined_tags(blocks)
    vertices = np.concatenate([block.nodes[:, :corners] for block in blocks])
    vertices = vertices[~np.ma.getmaskarray(tags)]
    wanted, values = keys[vertices].sum(axis=1), tags.compressed().astype(np.int32)
    # A facet may be listed twice in one group, for example once in each direction.
    _, first = np.unique(np.stack([wanted, values.astype(np.uint64)]), axis=1, return_index=True)
    first.sort()
    wanted = wanted[first]
    found = first[facet_keys.take(np.searchsorted(facet_keys, wanted), mode="clip") == wanted]
    return (vertices[found], values[found]) if len(found) else None
