"""The groups of cells and facets in a mesh file, from its attributes or its named sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import Indices
from bayes_fem.io.mesh_files.mesh_arrays import DIMENSIONS, Block, MeshFile

# meshio saves gmsh's numbers of geometric entities under this name, beside the physical groups.
_NOT_GROUPS = "gmsh:geometrical"
# The shape of a cell's facets and their corners, for nodes in VTK's order. The facets are listed as
# Abaqus numbers them.
_FACETS = {
    "interval": ("point", [[0], [1]]),
    "triangle": ("interval", [[0, 1], [1, 2], [2, 0]]),
    "quadrilateral": ("interval", [[0, 1], [1, 2], [2, 3], [3, 0]]),
    "tetrahedron": ("triangle", [[0, 1, 2], [0, 3, 1], [1, 3, 2], [2, 3, 0]]),
    "hexahedron": (
        "quadrilateral",
        [[0, 1, 2, 3], [4, 7, 6, 5], [0, 4, 5, 1], [1, 5, 6, 2], [2, 6, 7, 3], [3, 7, 4, 0]],
    ),
}


@dataclass(frozen=True)
class TagSet:
    """An attribute with a whole number for each element, which may therefore be tags.

    Attributes:
        name: The attribute's name.
        grid: The index, within the file, of the grid that it belongs to.
        values: One number for each element of that grid.
    """

    name: str
    grid: int
    values: np.ndarray


@dataclass(frozen=True)
class ElementSet:
    """A set of elements or of nodes that a file lists.

    Attributes:
        name: Its name, or "" if it has only a number.
        blocks: Its elements. Nodes are elements of the shape "point".
        number: Its number in the file, if it has one.
    """

    name: str
    blocks: Sequence[Block]
    number: int | None = None


def are_whole(array: NDArray) -> bool:
    """Return whether an array holds only whole numbers that fit in 32 bits."""
    if array.dtype.kind not in "iuf":
        return False
    in_range = float(array.min(initial=0)) >= -(2**31) and float(array.max(initial=0)) < 2**31
    return bool(in_range and (array.dtype.kind in "iu" or (array == array.round()).all()))


def with_attributes(
    file: MeshFile,
    grids: Sequence[Sequence[Block]],
    sets: Sequence[TagSet],
    cell_tags: str | None,
    facet_tags: str | None,
) -> MeshFile:
    """Return the file's cells and facets, each tagged by one of its attributes.

    Args:
        grids: The blocks of each grid in the file.
        sets: The attributes that could be tags.
        cell_tags, facet_tags: The names of those that the user chose, if any.
    """
    top, blocks, doubts = file.dimension, [], dict(file.doubts)
    for dim, keyword, wanted in (top, "cell_tags", cell_tags), (top - 1, "facet_tags", facet_tags):
        has_dim = [any(DIMENSIONS[block.shape] == dim for block in runs) for runs in grids]
        among = [each for each in sets if has_dim[each.grid]]
        chosen, doubt = _choose(file.path, among, keyword, wanted)
        if doubt:
            doubts[dim] = doubt
        for number, runs in enumerate(grids):
            tagged = _with_tags(runs, chosen.values) if chosen and chosen.grid == number else runs
            blocks += [block for block in tagged if DIMENSIONS[block.shape] == dim]
    return replace(file, blocks=blocks, doubts=doubts)


def with_sets(file: MeshFile, sets: Iterable[ElementSet]) -> MeshFile:
    """Return the file with a group for each set of cells or facets. Its nodes are in VTK's order.

    A set of nodes gives the group of the boundary facets that have all their corners in it, unless
    a group of facets has its name already. A set keeps its number if no other group has that.
    """
    top, blocks, names = file.dimension, list(file.blocks), dict(file.names)
    cells = [block for block in blocks if DIMENSIONS[block.shape] == top]
    taken: dict[int, set[int]] = {top: set(), top - 1: set()}
    for block in blocks:
        if block.tags is not None and DIMENSIONS[block.shape] in taken:
            taken[DIMENSIONS[block.shape]].update(np.unique(block.tags.compressed()).tolist())
    for each in sets:
        members = [block for block in each.blocks if len(block.nodes)]
        if members and all(block.shape == "point" for block in members) and top > 1:
            if (top - 1, each.name) in {(dim, name) for (dim, _), name in names.items()}:
                continue
            members = _boundary_among(cells, np.concatenate([x.nodes.ravel() for x in members]))
        for dim, numbers in taken.items():
            if not (own := [x for x in members if DIMENSIONS[x.shape] == dim and len(x.nodes)]):
                continue
            is_free = each.number is not None and each.number not in numbers
            numbers.add(tag := int(each.number or 0) if is_free else max(numbers | {0}) + 1)
            names |= {(dim, tag): each.name} if each.name else {}
            blocks += _with_tags(own, np.full(sum(len(x.nodes) for x in own), tag))
    return replace(file, blocks=blocks, names=names)


def facets_of(cells: Block, side: int | None = None) -> Block:
    """Return the facets of cells in VTK's order: all, or those that Abaqus numbers `side`."""
    shape, corners = _FACETS[cells.shape]
    chosen = corners if side is None else corners[side - 1 : side]
    return Block(shape, cells.nodes[:, chosen].reshape(-1, len(corners[0])))


def _boundary_among(cells: Sequence[Block], nodes: Indices) -> list[Block]:
    """The facets that have all their corners among `nodes`, and belong to one cell only."""
    if len(shapes := {_FACETS.get(x.shape, [None])[0] for x in cells}) > 1 or None in shapes:
        # Such a mesh is refused when it is checked.
        return []
    near = [
        facets_of(replace(x, nodes=x.nodes[np.isin(x.nodes, nodes).any(axis=1)])) for x in cells
    ]
    corners = np.concatenate([x.nodes[np.isin(x.nodes, nodes).all(axis=1)] for x in near])
    _, first, counts = np.unique(np.sort(corners), axis=0, return_index=True, return_counts=True)
    return [Block(near[0].shape, corners[first[counts == 1]])]


def _with_tags(blocks: Sequence[Block], tags: NDArray) -> list[Block]:
    parts = np.split(tags.astype(np.int32), np.cumsum([len(block.nodes) for block in blocks]))
    pairs = zip(blocks, parts[:-1], strict=True)
    return [replace(block, tags=np.ma.array(part)) for block, part in pairs]


def _choose(
    path: Path, sets: Sequence[TagSet], keyword: str, wanted: str | None
) -> tuple[TagSet | None, str | None]:
    """Choose the attribute that holds the groups of cells, or of facets.

    Unless one is `wanted`, the only set is taken. Among several, none is guessed.

    Args:
        path: The file, for messages.
        sets: The candidates, all of one dimension. A repeated name is told apart as "name (2)".
        keyword: The argument through which the user gives `wanted`, for messages.
        wanted: The name that the user gave, if any.

    Returns:
        The chosen set or None, and a message if there are sets but none was chosen, or else None.
    """
    by_name: dict[str, TagSet] = {}
    for position, each in enumerate(sets):
        copy = 1 + sum(other.name == each.name for other in sets[:position])
        by_name[each.name if copy == 1 else f"{each.name} ({copy})"] = each
    listed = ", ".join(map(repr, by_name)) or "none"
    if wanted is not None:
        if wanted not in by_name:
            raise InputError(
                f"{path}: {keyword} = {wanted!r} names no set of whole numbers on the "
                f"{keyword.removesuffix('_tags')}s; the file has {listed}"
            )
        return by_name[wanted], None
    likely = [each for each in sets if each.name != _NOT_GROUPS]
    if len(likely) == 1:
        return likely[0], None
    if not sets:
        return None, None
    return None, f"{path}: say with {keyword} which set of tags holds the groups; it has {listed}"
