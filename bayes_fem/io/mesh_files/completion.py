"""Quadrilaterals of 8 nodes and hexahedra of 20, as the cells of 9 and 27 with the same shape."""

from dataclasses import replace

import basix
import dolfinx
import numpy as np

from bayes_fem.io.mesh_files.mesh_arrays import DIMENSIONS, MeshFile, check_indices

_INCOMPLETE = {("quadrilateral", 8), ("hexahedron", 20)}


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
