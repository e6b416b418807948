"""Reading meshes and nodal fields from XDMF, with the data inline or in HDF5.

DOLFINx's reader needs the grid's name and aborts on a bad index, and meshio's cannot read the
files with several grids that DOLFINx writes.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import choose_field, reading
from bayes_fem.io.mesh_files.mesh_arrays import DIMENSIONS, Block, MeshFile
from bayes_fem.io.mesh_files.tag_sets import TagSet, choose_tag_set

# XDMF's name and number for each element, its shape, and its nodes if the name fixes them.
_ELEMENTS = (
    ("polyvertex", 1, "point", 1),
    ("polyline", 2, "interval", 2),
    ("triangle", 4, "triangle", 3),
    ("quadrilateral", 5, "quadrilateral", 4),
    ("tetrahedron", 6, "tetrahedron", 4),
    ("pyramid", 7, "pyramid", 5),
    ("wedge", 8, "prism", 6),
    ("hexahedron", 9, "hexahedron", 8),
    ("edge_3", 34, "interval", 3),
    ("quadrilateral_9", 35, "quadrilateral", 9),
    ("triangle_6", 36, "triangle", 6),
    ("quadrilateral_8", 37, "quadrilateral", 8),
    ("tetrahedron_10", 38, "tetrahedron", 10),
    ("hexahedron_20", 48, "hexahedron", 20),
    ("hexahedron_27", 50, "hexahedron", 27),
)
_BY_NAME = {name: (shape, count) for name, _, shape, count in _ELEMENTS}
_BY_NUMBER = {number: (shape, count) for _, number, shape, count in _ELEMENTS}


def load_xdmf(path: Path, cell_tags: str | None = None, facet_tags: str | None = None) -> MeshFile:
    """Read the mesh, with the attributes of these names as its tags, on this process alone."""
    with _reading(path):
        root = ElementTree.parse(path).getroot()
        mesh, grids = _mesh(path, root)
        top = max((DIMENSIONS[block.shape] for block in mesh.blocks), default=0)
        sets = [
            each for number, grid in enumerate(grids) for each in _tag_sets(path, number, *grid)
        ]
    blocks, doubts = [], {}
    for dim, keyword, wanted in (
        (top, "cell_tags", cell_tags),
        (top - 1, "facet_tags", facet_tags),
    ):
        has_dim = [any(DIMENSIONS[block.shape] == dim for block in runs) for _, runs in grids]
        among = [each for each in sets if has_dim[each.grid]]
        chosen, doubt = choose_tag_set(path, among, keyword, wanted)
        if doubt:
            doubts[dim] = doubt
        for number, (_, runs) in enumerate(grids):
            tagged = _with_tags(runs, chosen.values) if chosen and chosen.grid == number else runs
            blocks += [block for block in tagged if DIMENSIONS[block.shape] == dim]
    return replace(mesh, blocks=blocks, doubts=doubts)


def load_xdmf_field(path: Path, name: str | None) -> tuple[MeshFile, NDArray[np.float64]]:
    """Read the mesh and one scalar value for each of its points, on this process alone."""
    with _reading(path):
        root = ElementTree.parse(path).getroot()
        mesh, _ = _mesh(path, root)
        attributes = list(root.iter("Attribute"))
        nodal = [a for a in attributes if a.get("Center", "Node") == "Node"]
        name = choose_field(
            path,
            name,
            nodal=[a.get("Name", "") for a in nodal],
            others=[a.get("Name", "") for a in attributes],
        )
        steps = [attribute for attribute in nodal if attribute.get("Name", "") == name]
        if len(steps) > 1:
            raise InputError(f"{path}: {name!r} has {len(steps)} time steps; save just one")
        return mesh, _data(path, steps[0]).astype(float)


def _reading(path: Path) -> AbstractContextManager[None]:
    return reading(path, "XDMF", ElementTree.ParseError, ValueError, LookupError, TypeError)


def _mesh(path: Path, root: Element) -> tuple[MeshFile, list[tuple[Element, list[Block]]]]:
    """The mesh without tags, and each grid with its blocks."""
    geometries = list(root.iter("Geometry"))
    grids = [grid for grid in root.iter("Grid") if grid.find("Topology") is not None]
    if not geometries or not grids:
        raise InputError(f"{path}: no grid with a Topology and a Geometry was found")
    layout = geometries[0].get("GeometryType", geometries[0].get("Type", "XYZ")).upper()
    if layout not in ("X", "XY", "XYZ"):
        raise InputError(f"{path}: geometry of type {layout} is not supported; use XY or XYZ")
    coordinates = _data(path, geometries[0]).astype(float)
    if any(not np.array_equal(_data(path, other), coordinates) for other in geometries[1:]):
        raise InputError(f"{path}: the file holds {len(geometries)} meshes; save just one")
    points = coordinates if coordinates.ndim == 2 else coordinates.reshape(-1, len(layout))
    by_grid = [(grid, list(_blocks(path, grid))) for grid in grids]
    blocks = [block for _, runs in by_grid for block in runs]
    return MeshFile(path, points, blocks, dolfinx.io.utils.cell_perm_vtk), by_grid


def _blocks(path: Path, grid: Element) -> Iterator[Block]:
    topology = grid.findall("Topology")[0]
    kind = topology.get("TopologyType", topology.get("Type", "")).lower()
    nodes = _data(path, topology)
    if not _whole(nodes):
        raise InputError(f"{path}: the Topology holds entries that are not whole numbers")
    nodes = nodes.astype(np.int64) - int(topology.get("BaseOffset", 0))
    if kind == "mixed":
        runs = list(_mixed_runs(path, nodes.ravel()))
    elif kind in _BY_NAME:
        shape, count = _BY_NAME[kind]
        runs = [(shape, nodes if nodes.ndim == 2 else nodes.reshape(-1, count))]
    else:
        raise InputError(f"{path}: cells of type {kind!r} are not supported")
    return (Block(shape, run) for shape, run in runs)


def _tag_sets(path: Path, number: int, grid: Element, blocks: list[Block]) -> Iterator[TagSet]:
    """The attributes that give a whole number for each element of a grid."""
    count = sum(len(block.nodes) for block in blocks)
    for attribute in grid.findall("Attribute"):
        if attribute.get("Center") == "Cell":
            values = _data(path, attribute).ravel()
            if len(values) == count and _whole(values):
                yield TagSet(attribute.get("Name", grid.get("Name", "")), number, values)


def _with_tags(blocks: list[Block], tags: NDArray) -> list[Block]:
    parts = np.split(tags.astype(np.int32), np.cumsum([len(block.nodes) for block in blocks]))
    pairs = zip(blocks, parts[:-1], strict=True)
    return [replace(block, tags=np.ma.array(part)) for block, part in pairs]


def _mixed_runs(path: Path, stream: NDArray[np.int64]) -> Iterator[tuple[str, NDArray[np.int64]]]:
    """Split a list of (type, nodes) records into runs of one type."""
    while len(stream):
        if stream[0] not in _BY_NUMBER:
            raise InputError(f"{path}: cells of XDMF type {stream[0]} are not supported")
        shape, count = _BY_NUMBER[stream[0]]
        # Polyvertices and polylines state their length after their type.
        width = count + (2 if stream[0] <= 2 else 1)
        same = stream[::width] == stream[0]
        length = len(same) if same.all() else int(same.argmin())
        yield shape, stream[: length * width].reshape(length, width)[:, -count:]
        stream = stream[length * width :]


def _whole(array: NDArray) -> bool:
    in_range = float(array.min(initial=0)) >= -(2**31) and float(array.max(initial=0)) < 2**31
    return bool(in_range and (array.dtype.kind in "iu" or (array == array.round()).all()))


def _data(path: Path, parent: Element) -> NDArray:
    item = parent.find("DataItem")
    if item is None:
        raise InputError(f"{path}: a {parent.tag} has no DataItem")
    text, storage = (item.text or "").strip(), item.get("Format", "XML")
    if storage == "HDF":
        import h5py

        file_name, _, dataset = text.rpartition(":")
        heavy = path.parent / file_name
        if not heavy.is_file():
            raise InputError(f"{path}: its data file {heavy} is missing")
        with reading(heavy, "HDF5", KeyError), h5py.File(heavy, "r") as file:
            array = np.asarray(file[dataset])
    elif storage == "XML":
        array = np.array(text.split(), dtype=float)
        if item.get("NumberType", item.get("DataType", "Float")) != "Float" and _whole(array):
            array = array.astype(np.int64)
    else:
        raise InputError(f"{path}: data in format {storage} is not supported; use HDF or XML")
    shape = [int(extent) for extent in item.get("Dimensions", "").split()] or list(array.shape)
    if array.size != np.prod(shape):
        raise InputError(
            f"{path}: the {parent.tag} holds {array.size} numbers, but declares {np.prod(shape)}"
        )
    return array.reshape(shape)
