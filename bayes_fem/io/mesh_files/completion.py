"""Cells that DOLFINx lacks, as cells that it has and that cover the same domain."""

from dataclasses import replace

import basix
import dolfinx
import numpy as np

from bayes_fem.io.mesh_files.mesh_arrays import DIMENSIONS, Block, MeshFile, check_indices

_INCOMPLETE = {("quadrilateral", 8), ("hexahedron", 20)}


def with_one_shape(file: MeshFile) -> MeshFile:
    """Halve the quadrilaterals of a mesh of first order that has triangles too."""
    cells = [x for x in file.blocks if len(x.nodes) and DIMENSIONS[x.shape] == file.dimension]
    if {(x.shape, x.nodes.shape[1]) for x in cells} != {("triangle", 3), ("quadrilateral", 4)}:
        return file

    def halved(block: Block) -> Block:
        check_indices(file.path, block, len(file.points))
        # The cut starts at the lowest node, so that a cell that is listed twice is cut alike.
        turns = (block.nodes.argmin(axis=1)[:, None] + np.arange(4)) % 4
        halves = np.take_along_axis(block.nodes, turns, axis=1)[:, [0, 1, 2, 0, 2, 3]]
        tags = None if block.tags is None else np.ma.repeat(block.tags, 2)
        return Block("triangle", halves.reshape(-1, 3), tags)

    is_cut = [block.shape == "quadrilateral" and len(block.nodes) > 0 for block in file.blocks]
    blocks = [halved(x) if cut else x for x, cut in zip(file.blocks, is_cut, strict=True)]
    return replace(file, blocks=blocks)


def with_complete_cells(file: MeshFile) -> MeshFile:
    """Add the nodes that serendipity cells lack, at the centres of their faces and their volume."""
    cells = [x for x in file.blocks if len(x.nodes) and DIMENSIONS[x.shape] == file.dimension]
    kinds = {(block.shape, block.nodes.shape[1]) for block in cells}
    if len(kinds) != 1 or (kind := kinds.pop()) not in _INCOMPLETE:
        return file
    for block in cells:
        check_indices(file.path, block, len(file.points))
    (shape, count), nodes = kind, np.concatenate([block.nodes for block in cells])
    element = basix.create_element(basix.ElementFamily.P, basix.CellType[shape], 2)
    # In the file's order, which lists the nodes of the incomplete cell first.
    places = element.points[np.argsort(file.node_order(dolfinx.mesh.to_type(shape), element.dim))]
    is_middle = np.isclose(places, 0.5)
    is_corner = ~is_middle[:count].any(axis=1)
    names, centres = [], []
    for centre, is_free in zip(places[count:], is_middle[count:], strict=True):
        is_around = (np.isclose(places[:count], centre) | is_free).all(axis=1)
        weights = is_around * np.where(is_corner, -1 / 4, 2 / 2 ** is_free.sum())
        centres.append(weights @ file.points[nodes])
        # Cells that share a face agree on its corners.
        corners = np.where(is_around[is_corner], nodes[:, is_corner], -1)
        names.append(np.sort(corners, axis=1))
    _, first, shared = np.unique(np.vstack(names), True, True, axis=0)
    nodes = np.hstack([nodes, len(file.points) + shared.reshape(len(centres), -1).T])
    parts = iter(np.split(nodes, np.cumsum([len(block.nodes) for block in cells])))
    chosen = set(map(id, cells))
    blocks = [replace(x, nodes=next(parts)) if id(x) in chosen else x for x in file.blocks]
    points = np.vstack([file.points, np.vstack(centres)[first]])
    return replace(file, points=points, blocks=blocks)
