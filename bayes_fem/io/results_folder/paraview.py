"""Fields as VTU files, one per rank, with the indices that ParaView opens.

DOLFINx's own VTU writer is text only and does not notice a full disk; its XDMF writer needs
field and mesh of one degree, and its VTX files need a ParaView built with ADIOS2.
"""

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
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
_OUTER_TAGS = b"</Piece></UnstructuredGrid></VTKFile>"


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

    def values(self, column: NDArray) -> NDArray[np.float64]:
        """Return a scalar field's value at each node, from its coefficients."""
        if self._field_element.degree < 3 and not self.numbered_as_mesh:
            return column
        return self._at_nodes(self._field_element, column[self._V.dofmap.list.T])

    def _at_nodes(self, element: basix.finite_element.FiniteElement, by_cell: NDArray) -> NDArray:
        """A function at the nodes, from its coefficients in `element`: a column for each cell."""
        weights = basis_at(element, self._reference)
        values = np.zeros(self._count)
        values[self.of_cells.T] = sparse.csr_array(weights) @ by_cell
        return values


class Grid:
    """This rank's cells, for any number of files with fields of `V`. Nothing here is collective.

    The cells are VTK's Lagrange cells, in which it interpolates exactly as `V` does. Fields of
    degree 0 are written as data of the cells.
    """

    def __init__(self, V: fem.FunctionSpace) -> None:
        self._V, self._nodes = V, _EvenNodes(V)
        self._is_by_cell = V.element.basix_element.degree == 0
        self._data = "CellData" if self._is_by_cell else "PointData"
        # ParaView draws arrows only for vectors with three components.
        self._width = 3 if V.value_shape == (2,) else V.value_size
        nodes = self._nodes
        topology, cell_types, _ = plot.vtk_mesh(V.mesh if nodes.numbered_as_mesh else V)  # type: ignore[arg-type]
        points, count, nodes_per_cell = nodes.points(), len(cell_types), nodes.of_cells.shape[1]
        # Each row of `topology` starts with its length.
        connectivity = topology.reshape(count, 1 + nodes_per_cell)[:, 1:]
        self._cell_count = count

        # Before version 2.2 VTK had another node order for these cells; meshio reads only 1.0.
        version = "2.2" if _LAGRANGE_HEXAHEDRON in cell_types else "1.0"
        self._document, grid = _document("UnstructuredGrid", version)
        piece = SubElement(grid, "Piece", NumberOfPoints=str(len(points)), NumberOfCells=str(count))
        _add_array(SubElement(piece, "Points"), "Float64", points, NumberOfComponents="3")
        cells = SubElement(piece, "Cells")
        _add_array(cells, "Int32", connectivity, Name="connectivity")
        _add_array(cells, "Int32", nodes_per_cell * np.arange(1, count + 1), Name="offsets")
        _add_array(cells, "UInt8", cell_types, Name="types")
        self._fields = SubElement(piece, self._data)

    def write(self, path: Path, fields: Mapping[str, fem.Function]) -> None:
        """Write the cells and the `fields` as a VTU file."""
        self._fields.attrib = self._shown(next(iter(fields)))
        for name, field in fields.items():
            self._add_field(self._fields, name, field)
        self._document.write(path, encoding="utf-8", xml_declaration=True)
        self._fields.clear()

    def append(self, path: Path, name: str, field: fem.Function) -> None:
        """Add a field to a file from `write`, without reading that back."""
        array = self._add_field(Element(self._data), name, field)
        closing = f"</{self._data}>".encode() + _OUTER_TAGS
        with path.open("r+b") as file:
            file.seek(-len(closing), os.SEEK_END)
            file.write(tostring(array) + closing)

    def write_index(self, path: Path, pieces: Iterable[str], names: Sequence[str]) -> None:
        """Write the `.pvtu` file that joins the pieces. Call it on one rank.

        `pieces` are paths relative to that file, and `names` are the fields in them.
        """
        document, grid = _document("PUnstructuredGrid", "1.0")
        points = SubElement(grid, "PPoints")
        SubElement(points, "PDataArray", type="Float64", NumberOfComponents="3")
        data = SubElement(grid, f"P{self._data}", self._shown(names[0]))
        for name in names:
            SubElement(data, "PDataArray", self._attributes(name), type="Float64")
        for piece in pieces:
            SubElement(grid, "Piece", Source=piece)
        document.write(path, encoding="utf-8", xml_declaration=True)

    def _shown(self, name: str) -> dict[str, str]:
        """The attribute that makes ParaView show this field first."""
        kind = {1: "Scalars", 3: "Vectors"}.get(self._width)
        return {kind: name} if kind else {}

    def _attributes(self, name: str) -> dict[str, str]:
        return {"Name": name} | (
            {"NumberOfComponents": str(self._width)} if self._width > 1 else {}
        )

    def _add_field(self, parent: Element, name: str, field: fem.Function) -> Element:
        columns = field.x.array.reshape(-1, self._V.value_size).T
        if self._is_by_cell:
            values = list(columns[:, self._V.dofmap.list[: self._cell_count, 0]])
        else:
            values = [self._nodes.values(column) for column in columns]
        values += [np.zeros(len(values[0]))] * (self._width - len(values))
        return _add_array(parent, "Float64", np.column_stack(values), **self._attributes(name))


def write_collection(path: Path, times: Iterable[float], frames: Iterable[str]) -> None:
    """Write the `.pvd` file of a series, whose `frames` are relative paths. Call it on one rank."""
    document, collection = _document("Collection", "1.0")
    for time, frame in zip(times, frames, strict=True):
        SubElement(collection, "DataSet", timestep=repr(float(time)), part="0", file=frame)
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
