"""Fields as VTU files, one per rank, with an index that ParaView opens.

DOLFINx's own VTU writer is text only and does not notice a full disk; its XDMF writer needs
field and mesh of one degree, and its VTX files need a ParaView built with ADIOS2.
"""

import base64
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, tostring

import basix
import numpy as np
from dolfinx import fem, plot
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.fem.boundary import basis_at

_NUMBER_TYPES = {"Float64": "<f8", "Int32": "<i4", "UInt8": "u1"}
_LAGRANGE_HEXAHEDRON = 72
_CLOSING_TAGS = b"</PointData></Piece></UnstructuredGrid></VTKFile>"


class _EvenNodes:
    """The nodes of the Lagrange cells that show a space exactly. Nothing here is collective.

    VTK takes the nodes of a cell to be evenly spaced, which DOLFINx's are not from degree 3. Its
    cells have one degree for both shape and field, so they get the higher of the two.
    """

    def __init__(self, V: fem.FunctionSpace) -> None:
        self._V, geometry = V, V.mesh.geometry
        self._field_element = element = V.element.basix_element
        self._shape_element = V.mesh.ufl_domain().ufl_coordinate_element().basix_element
        self.numbered_as_mesh = self._shape_element.degree > element.degree
        self.of_cells = geometry.dofmaps[0] if self.numbered_as_mesh else V.dofmap.list
        nodes = geometry.index_map() if self.numbered_as_mesh else V.dofmap.index_map
        self._count = nodes.size_local + nodes.num_ghosts
        degree = max(element.degree, self._shape_element.degree)
        self._reference = basix.create_element(
            basix.ElementFamily.P, element.cell_type, degree, basix.LagrangeVariant.equispaced
        ).points

    def points(self) -> NDArray[np.float64]:
        """Return the coordinates of the nodes, of shape (count, 3)."""
        geometry = self._V.mesh.geometry
        axes = [self._at_nodes(self._shape_element, x[geometry.dofmaps[0].T]) for x in geometry.x.T]
        return np.column_stack(axes)

    def values(self, field: fem.Function) -> NDArray[np.float64]:
        """Return the field's value at each node."""
        if self._field_element.degree < 3 and not self.numbered_as_mesh:
            return field.x.array
        return self._at_nodes(self._field_element, field.x.array[self._V.dofmap.list.T])

    def _at_nodes(self, element: basix.finite_element.FiniteElement, by_cell: NDArray) -> NDArray:
        """A function at the nodes, from its coefficients in `element`: a column for each cell."""
        weights = basis_at(element, self._reference)
        values = np.zeros(self._count)
        values[self.of_cells.T] = sparse.csr_array(weights) @ by_cell
        return values


def write_piece(path: Path, V: fem.FunctionSpace, fields: Mapping[str, fem.Function]) -> None:
    """Write this rank's cells and `fields`, all in `V`, as a VTU file. Not collective.

    The cells are VTK's Lagrange cells, in which it interpolates exactly as `V` does.
    """
    nodes = _EvenNodes(V)
    topology, cell_types, _ = plot.vtk_mesh(V.mesh if nodes.numbered_as_mesh else V)  # type: ignore[arg-type]
    points, cell_count, nodes_per_cell = nodes.points(), len(cell_types), nodes.of_cells.shape[1]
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
        _add_array(point_data, "Float64", nodes.values(field), Name=name)
    document.write(path, encoding="utf-8", xml_declaration=True)


def append_field(path: Path, name: str, field: fem.Function) -> None:
    """Add a field to a file from `write_piece`, without reading that back. Not collective."""
    values = _EvenNodes(field.function_space).values(field)
    array = _add_array(Element("PointData"), "Float64", values, Name=name)
    with path.open("r+b") as file:
        file.seek(-len(_CLOSING_TAGS), os.SEEK_END)
        file.write(tostring(array) + _CLOSING_TAGS)


def write_index(path: Path, pieces: Iterable[str], names: list[str]) -> None:
    """Write the `.pvtu` file that joins the pieces. Call it on one rank.

    `pieces` are paths relative to that file, and `names` are the fields in them.
    """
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
