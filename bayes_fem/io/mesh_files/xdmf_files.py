"""Reading meshes and nodal fields from XDMF, with the data inline or in HDF5.

DOLFINx's reader needs the grid's name and aborts on a bad index, and meshio's cannot read the
files with several grids that DOLFINx writes.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import choose_field, reading
from bayes_fem.io.mesh_files.groups import TagSet, are_whole, with_attributes
from bayes_fem.io.mesh_files.mesh_arrays import Block, MeshFile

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
# XDMF 2 has shorter names for the quadratic cells.
_BY_NAME |= {re.sub(r"^(tri|quad|tet|hex)\w+_", r"\1_", name): x for name, x in _BY_NAME.items()}
_BY_NUMBER = {number: (shape, count) for _, number, shape, count in _ELEMENTS}


def load_xdmf(path: Path, cell_tags: str | None = None, facet_tags: str | None = None) -> MeshFile:
    """Read the mesh, with the attributes of these names as its tags, on this process alone."""
    with _reading(path):
        root = _document(path)
        mesh, grids = _mesh(path, root)
        sets = [
            each for number, grid in enumerate(grids) for each in _tag_sets(path, number, *grid)
        ]
    return with_attributes(mesh, [blocks for _, blocks in grids], sets, cell_tags, facet_tags)


def load_xdmf_field(path: Path, name: str | None) -> tuple[MeshFile, NDArray[np.float64]]:
    """Read the mesh and one scalar value for each of its points, on this process alone."""
    with _reading(path):
        root = _document(path)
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
    return reading(path, "XDMF", SyntaxError, ValueError, LookupError, TypeError)


def _document(path: Path) -> Element:
    """The file's tree, in which each element that refers to another has that one's contents."""
    root = ElementTree.parse(path).getroot()
    top = Element("document")
    top.append(root)
    for element in list(root.iter()):
        target, seen = element, set()
        while reference := target.get("Reference"):
            xpath = (target.text or "").strip() if reference.upper() == "XML" else reference
            seen.add(target)
            if (found := top.find(f".{xpath}")) is None or found in seen:
                raise InputError(f"{path}: the reference {xpath!r} leads to no data in the file")
            target = found
        if target is not element:
            element.attrib, element.text, element[:] = target.attrib, target.text, list(target)
            if element in target.iter():
                raise InputError(f"{path}: the reference {xpath!r} leads to no data in the file")
    return root


def _mesh(path: Path, root: Element) -> tuple[MeshFile, list[tuple[Element, list[Block]]]]:
    """The mesh without tags, and each grid with its blocks."""
    geometries = list(root.iter("Geometry"))
    grids = [grid for grid in root.iter("Grid") if grid.find("Topology") is not None]
    if not geometries or not grids:
        raise InputError(f"{path}: no grid with a Topology and a Geometry was found")
    layout = geometries[0].get("GeometryType", geometries[0].get("Type", "XYZ")).upper()
    if layout not in ("X", "XY", "XYZ", "X_Y", "X_Y_Z"):
        raise InputError(f"{path}: geometry of type {layout} is not supported; use XY or XYZ")

    def read(geometry: Element) -> NDArray:
        if "_" not in layout:
            return _data(path, geometry)
        axes = range(len(layout.split("_")))
        return np.column_stack([_data(path, geometry, axis).ravel() for axis in axes])

    coordinates = read(geometries[0]).astype(float)
    if any(not np.array_equal(read(other), coordinates) for other in geometries[1:]):
        raise InputError(f"{path}: the file holds {len(geometries)} meshes; save just one")
    points = coordinates if coordinates.ndim == 2 else coordinates.reshape(-1, len(layout))
    by_grid = [(grid, list(_blocks(path, grid))) for grid in grids]
    blocks = [block for _, runs in by_grid for block in runs]
    return MeshFile(path, points, blocks, dolfinx.io.utils.cell_perm_vtk), by_grid


def _blocks(path: Path, grid: Element) -> Iterator[Block]:
    topology = grid.findall("Topology")[0]
    kind = topology.get("TopologyType", topology.get("Type", "")).lower()
    nodes = _data(path, topology)
    if not are_whole(nodes):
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
        if attribute.get("Center") == "Cell" and attribute.find("DataItem/DataItem") is None:
            values = _data(path, attribute).ravel()
            if len(values) == count and are_whole(values):
                yield TagSet(attribute.get("Name", grid.get("Name", "")), number, values)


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


def _data(path: Path, parent: Element, index: int = 0) -> NDArray:
    item = parent.find(f"DataItem[{index + 1}]")
    if item is None:
        raise InputError(f"{path}: a {parent.tag} has no DataItem")
    if (kind := item.get("ItemType", "Uniform")).lower() != "uniform":
        raise InputError(f"{path}: a DataItem of type {kind} is not supported; save plain arrays")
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
        if item.get("NumberType", item.get("DataType", "Float")) != "Float" and are_whole(array):
            array = array.astype(np.int64)
    else:
        raise InputError(f"{path}: data in format {storage} is not supported; use HDF or XML")
    shape = [int(extent) for extent in item.get("Dimensions", "").split()] or list(array.shape)
    if array.size != np.prod(shape):
        raise InputError(
            f"{path}: the {parent.tag} holds {array.size} numbers, but declares {np.prod(shape)}"
        )
    return array.reshape(shape)
