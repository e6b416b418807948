"""Reading meshes and nodal fields through VTK: its own formats, Exodus II and Fluent's.

meshio refuses the version of VTU that DOLFINx writes, drops the side sets of Exodus, and cannot
make Fluent's cells from their faces.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import choose_field, reading
from bayes_fem.io.mesh_files.groups import ElementSet, TagSet, are_whole, with_attributes, with_sets
from bayes_fem.io.mesh_files.mesh_arrays import Block, MeshFile

if TYPE_CHECKING:
    from vtkmodules.vtkCommonDataModel import vtkFieldData, vtkUnstructuredGrid

SUFFIXES = (".vtu", ".pvtu", ".pvd", ".vtk", ".vtp", ".vts", ".vtr", ".vti")

# VTK's numbers for the linear, quadratic and Lagrange cells of each shape.
_CELL_TYPES = {
    "point": (1, 2),
    "interval": (3, 21, 68),
    "triangle": (5, 22, 69),
    "quadrilateral": (9, 23, 28, 70),
    "tetrahedron": (10, 24, 71),
    "hexahedron": (12, 25, 29, 72),
    "prism": (13, 26, 73),
    "pyramid": (14, 27),
}
_SHAPES = {number: shape for shape, numbers in _CELL_TYPES.items() for number in numbers}
# Pixels and voxels number their corners row by row, where other cells go round.
_ALIGNED = {8: ("quadrilateral", [0, 1, 3, 2]), 11: ("hexahedron", [0, 1, 3, 2, 4, 5, 7, 6])}
# VTK's reader of Fluent's files aborts on one that is damaged, so it gets a process of its own.
# It gives the faces of a zone, and not the cells beside them, only if no cells are asked for.
_FLUENT_TO_VTM = """
from vtkmodules import vtkIOGeometry, vtkIOXML
reader, writer = vtkIOGeometry.vtkFLUENTReader(), vtkIOXML.vtkXMLMultiBlockDataWriter()
reader.SetFileName("mesh.msh")
writer.SetInputConnection(reader.GetOutputPort())
writer.SetFileName("cells.vtm")
writer.Write()
zones = reader.GetZoneSectionSelection()
for name in map(zones.GetArrayName, range(zones.GetNumberOfArrays())):
    zones.SetArraySetting(name, not name.endswith((":fluid", ":solid", ":interior")))
writer.SetFileName("faces.vtm")
writer.Write()
"""


def load_vtk(path: Path, cell_tags: str | None, facet_tags: str | None) -> MeshFile:
    """Read the mesh, with the cell data of these names as its tags, on this process alone."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    grid = _read_grid(step := _only_step(path))
    file, order = _mesh_file(path, grid)
    if step.suffix.lower() == ".pvtu":
        # Each piece has its own copy of the nodes that it shares.
        points, shared = np.unique(file.points, return_inverse=True, axis=0)
        blocks = [replace(x, nodes=shared.ravel()[x.nodes]) for x in file.blocks]
        file = replace(file, points=points, blocks=blocks)
    data = grid.GetCellData()
    arrays = {name: vtk_to_numpy(data.GetArray(name)) for name in _array_names(data)}
    sets = [TagSet(k, 0, x[order]) for k, x in arrays.items() if x.ndim == 1 and are_whole(x)]
    return with_attributes(file, [file.blocks], sets, cell_tags, facet_tags)


def load_vtk_field(path: Path, name: str | None) -> tuple[MeshFile, NDArray[np.float64]]:
    """Read the mesh and one scalar value for each of its points, on this process alone."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    grid = _read_grid(_only_step(path))
    point_data = grid.GetPointData()
    name = choose_field(path, name, _array_names(point_data), _array_names(grid.GetCellData()))
    return _mesh_file(path, grid)[0], vtk_to_numpy(point_data.GetArray(name)).astype(float)


def load_exodus(path: Path) -> MeshFile:
    """Read an Exodus II mesh with its blocks, side sets and node sets, on this process alone."""
    import netCDF4
    from vtkmodules.vtkIOExodus import vtkExodusIIReader

    reader = vtkExodusIIReader()
    kinds = {
        "Element Blocks": reader.ELEM_BLOCK,
        "Side Sets": reader.SIDE_SET,
        "Node Sets": reader.NODE_SET,
    }
    with _checked(path, "an Exodus II mesh"):
        # VTK's library would print its own complaint about a file that is not NetCDF.
        netCDF4.Dataset(path.resolve()).close()
        reader.SetFileName(str(path.resolve()))
        reader.UpdateInformation()
        # Each part then has all the nodes, under the file's own numbers.
        reader.SetSqueezePoints(False)
        reader.ApplyDisplacementsOff()
        for kind in kinds.values():
            for index in range(reader.GetNumberOfObjects(kind)):
                reader.SetObjectStatus(kind, index, 1)
        reader.Update()
    folders, sets, parts = dict(_children(reader.GetOutput())), [], []
    for title, kind in kinds.items():
        for index, (name, grid) in enumerate(_children(folders[title])):
            if grid is not None and grid.GetNumberOfCells():
                part, number = _mesh_file(path, grid)[0], reader.GetObjectId(kind, index)
                parts += [part] * (kind == reader.ELEM_BLOCK)
                unnamed = f"nodeset_{number}" * (kind == reader.NODE_SET)
                name = unnamed if name.startswith("Unnamed") else name
                sets.append(ElementSet(name, part.blocks, number))
    if not parts:
        raise InputError(f"{path}: the mesh has no cells")
    return with_sets(replace(parts[0], blocks=[x for each in parts for x in each.blocks]), sets)


def load_fluent(path: Path) -> MeshFile:
    """Read a Fluent mesh with its zones, on this process alone."""
    from vtkmodules.vtkIOXML import vtkXMLMultiBlockDataReader

    zones: dict[str, MeshFile] = {}
    with TemporaryDirectory() as folder:
        Path(folder, "mesh.msh").symlink_to(path.resolve())
        subprocess.run([sys.executable, "-c", _FLUENT_TO_VTM], cwd=folder, capture_output=True)
        for part in "cells", "faces":
            with _checked(path, "an ANSYS Fluent mesh with named zones"):
                reader = vtkXMLMultiBlockDataReader()
                reader.SetFileName(str(Path(folder, f"{part}.vtm")))
                reader.Update()
            for name, grid in _children(reader.GetOutput()):
                if grid is not None and grid.GetNumberOfCells() and not name.endswith(":interior"):
                    zones[name] = _mesh_file(path, grid)[0]
    if not zones:
        raise InputError(f"{path}: the mesh has no cells")
    file = replace(next(iter(zones.values())), blocks=[x for y in zones.values() for x in y.blocks])
    return with_sets(file, [ElementSet(k.partition(":")[0], x.blocks) for k, x in zones.items()])


def _children(folder: Any) -> Iterator[tuple[str, Any]]:
    """The name and the contents of each part of a `vtkMultiBlockDataSet`."""
    for index in range(folder.GetNumberOfBlocks()):
        yield folder.GetMetaData(index).Get(folder.NAME()) or "", folder.GetBlock(index)


def _mesh_file(path: Path, grid: "vtkUnstructuredGrid") -> tuple[MeshFile, NDArray[np.intp]]:
    """A grid's nodes and elements, and the index in the grid of each element of the blocks."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    if not grid.GetNumberOfCells():
        raise InputError(f"{path}: the grid has no cells")
    types, cells = vtk_to_numpy(grid.GetCellTypes()), grid.GetCells()
    offsets = vtk_to_numpy(cells.GetOffsetsArray())
    nodes = vtk_to_numpy(cells.GetConnectivityArray()).astype(np.int64)
    points = vtk_to_numpy(grid.GetPoints().GetData()).astype(float)
    blocks = list(_blocks(path, types, offsets, nodes))
    order = np.lexsort([np.diff(offsets), types])
    return MeshFile(path, points, blocks, dolfinx.io.utils.cell_perm_vtk), order


def _only_step(path: Path) -> Path:
    """The file that a collection lists, or the file itself if it is no collection."""
    if path.suffix.lower() != ".pvd":
        return path
    with reading(path, "a VTK collection", ElementTree.ParseError, KeyError):
        files = [step.attrib["file"] for step in ElementTree.parse(path).iter("DataSet")]
    if len(files) != 1:
        raise InputError(f"{path}: it lists {len(files)} time steps; name the file of just one")
    return path.parent / files[0]


def _read_grid(path: Path) -> "vtkUnstructuredGrid":
    """Read any of VTK's data sets as an unstructured grid."""
    from vtkmodules.vtkFiltersCore import vtkAppendFilter
    from vtkmodules.vtkIOLegacy import vtkDataSetReader
    from vtkmodules.vtkIOXML import vtkXMLGenericDataObjectReader

    reader: Any = vtkXMLGenericDataObjectReader()
    if path.suffix.lower() == ".vtk":
        reader = vtkDataSetReader()
        reader.ReadAllScalarsOn()
        reader.ReadAllFieldsOn()
    with _checked(path, "a VTK grid"):
        reader.SetFileName(str(path))
        reader.Update()
    with _checked(path, "a VTK grid"):
        grids = vtkAppendFilter()
        grids.SetOutputPointsPrecision(grids.DOUBLE_PRECISION)
        grids.AddInputData(reader.GetOutput())
        grids.Update()
    return grids.GetOutput()


@contextmanager
def _checked(path: Path, kind: str) -> Iterator[None]:
    """Raise an `InputError` for a failure in the block, which VTK would print and pass over."""
    from vtkmodules.vtkCommonCore import vtkLogger, vtkOutputWindow, vtkStringOutputWindow

    window, verbosity = vtkOutputWindow.GetInstance(), vtkLogger.GetCurrentVerbosityCutoff()
    messages = vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(messages)
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    try:
        with reading(path, kind):
            yield
    finally:
        vtkOutputWindow.SetInstance(window)
        vtkLogger.SetStderrVerbosity(verbosity)
    # The reader of the legacy format only warns of data that end too soon.
    if re.search("ERROR|Error reading", messages.GetOutput()):
        raise InputError(f"{path}: not {kind}, or one that is truncated or damaged")


def _array_names(data: "vtkFieldData") -> list[str]:
    """Names that start with `vtk` are bookkeeping, such as the marks of ghost points."""
    arrays = (data.GetArray(index) for index in range(data.GetNumberOfArrays()))
    names = (array.GetName() for array in arrays if array is not None)
    return [name for name in names if name and not name.startswith("vtk")]


def _blocks(path: Path, types: NDArray, offsets: NDArray, nodes: NDArray) -> Iterator[Block]:
    sizes = np.diff(offsets)
    for kind in np.unique(types):
        if kind not in _SHAPES and kind not in _ALIGNED:
            raise InputError(f"{path}: cells of VTK type {kind} are not supported")
        for size in np.unique(sizes[types == kind]):
            shape, order = _ALIGNED.get(kind) or (_SHAPES[kind], np.arange(size))
            starts = offsets[:-1][(types == kind) & (sizes == size)]
            yield Block(shape, nodes[starts[:, None] + order])
