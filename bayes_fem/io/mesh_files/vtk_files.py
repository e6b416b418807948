"""Reading nodal fields from VTK's unstructured grids: `.vtu`, `.pvtu` and `.pvd`.

VTK's own reader is used because meshio's refuses the version that DOLFINx writes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import choose_field, reading
from bayes_fem.io.mesh_files.mesh_arrays import Block, MeshFile

if TYPE_CHECKING:
    from vtkmodules.vtkCommonCore import vtkStringOutputWindow
    from vtkmodules.vtkCommonDataModel import vtkFieldData, vtkUnstructuredGrid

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


def load_vtk_field(path: Path, name: str | None) -> tuple[MeshFile, NDArray[np.float64]]:
    """Read the mesh and one scalar value for each of its points, on this process alone."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    grid = _read_grid(_only_step(path) if path.suffix.lower() == ".pvd" else path)
    point_data = grid.GetPointData()
    name = choose_field(path, name, _array_names(point_data), _array_names(grid.GetCellData()))
    cells = grid.GetCells()
    blocks = _blocks(
        path,
        vtk_to_numpy(grid.GetCellTypes()),
        vtk_to_numpy(cells.GetOffsetsArray()),
        vtk_to_numpy(cells.GetConnectivityArray()).astype(np.int64),
    )
    points = vtk_to_numpy(grid.GetPoints().GetData()).astype(float)
    mesh = MeshFile(path, points, list(blocks), dolfinx.io.utils.cell_perm_vtk)
    return mesh, vtk_to_numpy(point_data.GetArray(name)).astype(float)


def _only_step(path: Path) -> Path:
    with reading(path, "a VTK collection", ElementTree.ParseError, KeyError):
        files = [step.attrib["file"] for step in ElementTree.parse(path).iter("DataSet")]
    if len(files) != 1:
        raise InputError(f"{path}: it lists {len(files)} time steps; name the file of just one")
    return path.parent / files[0]


def _read_grid(path: Path) -> "vtkUnstructuredGrid":
    from vtkmodules.vtkIOXML import vtkXMLPUnstructuredGridReader, vtkXMLUnstructuredGridReader

    in_pieces = path.suffix.lower() == ".pvtu"
    reader = vtkXMLPUnstructuredGridReader() if in_pieces else vtkXMLUnstructuredGridReader()
    with reading(path, "a VTK grid"), _captured_messages() as messages:
        reader.SetFileName(str(path))
        reader.Update()
    if "ERROR" in messages.GetOutput():
        raise InputError(
            f"{path}: not a VTK unstructured grid, or one that is truncated or damaged"
        )
    if not reader.GetOutput().GetNumberOfCells():
        raise InputError(f"{path}: the grid has no cells")
    return reader.GetOutput()


@contextmanager
def _captured_messages() -> "Iterator[vtkStringOutputWindow]":
    """VTK reports a failure by printing it, and carries on."""
    from vtkmodules.vtkCommonCore import vtkLogger, vtkOutputWindow, vtkStringOutputWindow

    window, verbosity = vtkOutputWindow.GetInstance(), vtkLogger.GetCurrentVerbosityCutoff()
    messages = vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(messages)
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    try:
        yield messages
    finally:
        vtkOutputWindow.SetInstance(window)
        vtkLogger.SetStderrVerbosity(verbosity)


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
