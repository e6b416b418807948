"""Fields as VTU files, one per rank, with an index that ParaView opens.

DOLFINx's own VTU writer is text only and does not notice a full disk; its XDMF writer needs
field and mesh of one degree, and its VTX files need a ParaView built with ADIOS2.
"""

import base64
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, tostring

import numpy as np
from dolfinx import fem, plot
from numpy.typing import NDArray

_NUMBER_TYPES = {"Float64": "<f8", "Int32": "<i4", "UInt8": "u1"}
_LAGRANGE_HEXAHEDRON = 72
_CLOSING_TAGS = b"</PointData></Piece></UnstructuredGrid></VTKFile>"


def write_piece(path: Path, V: fem.FunctionSpace, fields: Mapping[str, fem.Function]) -> None:
    """Write this rank's cells, as Lagrange cells of the degree of `V`."""
    topology, cell_types, points = plot.vtk_mesh(V)  # type: ignore[arg-type]
    cell_count, nodes_per_cell = len(cell_types), V.dofmap.dof_layout.num_dofs
    # Each row of `topology` starts with its length.
    connectivity = topology.reshape(cell_count, 1 + nodes_per_cell)[:, 1:]

    # Before version 2.2 VTK had another node order for these cells; meshio reads only 1.0.
    version = "2.2" if _LAGRANGE_HEXAHEDRON in cell_types else "1.0"
    document, grid = _document("UnstructuredGrid", version)
    piece = SubElement(
        grid, "Piece", NumberOfPoints=str(len(points)), NumberOfCells=str(cell_count)
    )
    _add_array(SubElement(piece, "Points"), "Float64", points, NumberOfComponents="3")
    cells = SubElement(piece, "Cells")
    _add_array(cells, "Int32", connectivity, Name="connectivity")
    _add_array(cells, "Int32", nodes_per_cell * np.arange(1, cell_count + 1), Name="offsets")
    _add_array(cells, "UInt8", cell_types, Name="types")
    point_data = SubElement(piece, "PointData", Scalars=next(iter(fields)))
    for name, field in fields.items():
        _add_array(point_data, "Float64", field.x.array, Name=name)
    document.write(path, encoding="utf-8", xml_declaration=True)


def append_field(path: Path, name: str, field: fem.Function) -> None:
    """Add to a piece without reading it, so that it can hold more fields than memory does."""
    array = _add_array(Element("PointData"), "Float64", field.x.array, Name=name)
    with path.open("r+b") as file:
        file.seek(-len(_CLOSING_TAGS), os.SEEK_END)
        file.write(tostring(array) + _CLOSING_TAGS)


def write_index(path: Path, pieces: Iterable[str], names: list[str]) -> None:
    """Write the `.pvtu` file that joins `pieces`, which are paths relative to it."""
    document, grid = _document("PUnstructuredGrid", "1.0")
    SubElement(SubElement(grid, "PPoints"), "PDataArray", type="Float64", NumberOfComponents="3")
    point_data = SubElement(grid, "PPointData", Scalars=names[0])
    for name in names:
        SubElement(point_data, "PDataArray", type="Float64", Name=name)
    for piece in pieces:
        SubElement(grid, "Piece", Source=piece)
    document.write(path, encoding="utf-8", xml_declaration=True)


def _document(kind: str, version: str) -> tuple[ElementTree, Element]:
    root = Element(
        "VTKFile", type=kind, version=version, byte_order="LittleEndian", header_type="UInt64"
    )
    return ElementTree(root), SubElement(root, kind)


def _add_array(parent: Element, number_type: str, values: NDArray, **attributes: str) -> Element:
    data = values.astype(_NUMBER_TYPES[number_type], copy=False).tobytes()
    array = SubElement(parent, "DataArray", attributes, type=number_type, format="binary")
    array.text = base64.b64encode(len(data).to_bytes(8, "little") + data).decode()
    return array
