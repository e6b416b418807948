"""A scalar field from a file, as a function on the user's mesh.

Rank 0 reads the file, and sends each rank the part that lies in the box of that rank's nodes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import dolfinx
import numpy as np
from dolfinx.fem import Function, FunctionSpace
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.fields import node_coordinates
from bayes_fem.fem.globe import Globe
from bayes_fem.fem.manifolds import globe_of, user_coordinates
from bayes_fem.io.crs import WGS84, crs_named, require_lengths
from bayes_fem.io.files import place
from bayes_fem.io.formats import is_grid
from bayes_fem.io.grids import Grid, load_grid
from bayes_fem.io.interpolants import GridField, MeshField
from bayes_fem.io.mesh_files.mesh_arrays import MeshFile, varying_axes
from bayes_fem.io.mesh_files.vtk_files import SUFFIXES, load_vtk_field
from bayes_fem.io.mesh_files.xdmf_files import load_xdmf_field
from bayes_fem.io.point_values import PointValues
from bayes_fem.io.sources import InputRecord
from bayes_fem.io.tables import select_points
from bayes_fem.io.tabular.delimited import load_table
from bayes_fem.io.tabular.missing import without_codes
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together, on_root

_MESH_READERS = {
    **dict.fromkeys((".xdmf", ".xmf"), load_xdmf_field),
    **dict.fromkeys(SUFFIXES, load_vtk_field),
}
# A list of vertices may hold a few that no cell uses, such as the centre of a circle.
_SPARE_VERTICES = 1.1


@dataclass(frozen=True)
class _Contents:
    """A file's values at its points. `between` builds an interpolant, if the file allows one."""

    given: PointValues
    between: Callable[[], GridField | MeshField] | None
    source: InputRecord

    def interpolants(self, boxes: Array) -> Iterable[Callable[[Array], Array]]:
        """Return the part of the interpolant that covers each box."""
        assert self.between is not None
        return self.between().parts(boxes)


def read_field(
    path: str | Path,
    V: FunctionSpace,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    cells: NDArray[np.int32] | None = None,
    *,
    missing: Sequence[float] | None = None,
    plane: bool = False,
    crs: str | None = None,
) -> Function:
    """Read a table, a grid, or an XDMF or VTK file into the scalar Lagrange space `V`. Collective.

    Args:
        name: The field, the band or the column of values, where the file has several.
        columns: For a table, the headings of x, y, z and value.
        cells: This rank's cells on which the field is wanted; other nodes get zero. By default all.
        missing: Codes for a missing value, besides the usual ones. With `[]` every number is real.
        plane: Take a table's longitude and latitude as lengths; otherwise they are refused. For
            a mesh on the globe, the coordinates of any file are longitude and latitude.
        crs: The coordinate reference system of the mesh, for a grid that states another.

    Raises:
        InputError: Also if the file leaves a node without a value; nothing is extrapolated.
    """
    return field_and_source(
        Path(path), V, name, columns or {}, cells, missing, plane, crs and crs_named(crs)
    )[0]


def field_and_source(
    path: Path,
    V: FunctionSpace,
    name: str | None,
    columns: Mapping[str, str],
    cells: NDArray[np.int32] | None,
    missing: Sequence[float] | None,
    plane: bool,
    crs: str | None,
) -> tuple[Function, InputRecord]:
    """Read a field as `read_field` does, and also return how the file was used. Collective."""
    mesh, element = V.mesh, V.ufl_element()
    if element.reference_value_shape or element.family_name != "P" or element.discontinuous:
        raise InputError(f"{path}: a field is read into a scalar, continuous Lagrange space")
    dim, globe = _width(V), globe_of(mesh)
    if on_root(mesh.comm, lambda: is_grid(path)):
        load = partial(
            load_grid, path, WGS84 if globe else crs, missing, name or columns.get("value")
        )
        return _from_grid(V, cells, on_root(mesh.comm, load), plane or bool(globe))
    contents = cache(partial(_load, path, dim, name, columns, missing, plane, globe))
    source = on_root(mesh.comm, lambda: contents().source)
    field = _onto_nodes(V, cells, contents, source)
    source.warn()
    return field, source


def is_table(path: Path) -> bool:
    """Whether a field's file is a table, and not a grid or a mesh with values."""
    return path.suffix.lower() not in _MESH_READERS and not is_grid(path)


def _from_grid(
    V: FunctionSpace, cells: NDArray[np.int32] | None, grid: Grid, takes_degrees: bool
) -> tuple[Function, InputRecord]:
    source, nodes = grid.source, _Nodes(V, cells)
    if grid.dimension != _width(V):
        raise InputError(
            f"{source.path}: the grid is {grid.dimension}D, but the mesh is {_width(V)}D. In "
            'NetCDF, "FILE.nc#z=10" chooses a level, and "FILE.nc#z=depth" names a third axis'
        )
    if not takes_degrees:
        require_lengths(source.path, source.crs)
    if not nodes.fill(lambda places: grid(places.T)):
        extent = f"The grid reaches {grid.extent}"
        raise nodes.missing_value_error(replace(source, caveats=(extent, *source.caveats)))
    source.warn()
    return nodes.field, source


def _width(V: FunctionSpace) -> int:
    """The number of coordinates in a file."""
    return 2 if globe_of(V.mesh) else V.mesh.geometry.dim


def _onto_nodes(
    V: FunctionSpace,
    cells: NDArray[np.int32] | None,
    contents: Callable[[], _Contents],
    source: InputRecord,
) -> Function:
    """Match the file's points to the nodes, or else interpolate. Only rank 0 calls `contents`."""
    mesh, element, nodes = V.mesh, V.ufl_element(), _Nodes(V, cells)
    count, has_interpolant = on_root(
        mesh.comm, lambda: (len(contents().given), bool(contents().between))
    )
    near = nodes.part_of(lambda boxes: contents().given.parts(boxes))

    def match(nodes: _Nodes) -> bool:
        # Points near the nodes pass for rounded nodes only if they cannot be another mesh or grid.
        rounded = not has_interpolant or count == nodes.count
        return nodes.fill(partial(near.at_nodes, rounded=rounded))

    if match(nodes):
        return nodes.field
    if element.degree > 1:
        vertices = _Nodes(dolfinx.fem.functionspace(mesh, ("Lagrange", 1)), cells)
        if count <= (1 if has_interpolant else _SPARE_VERTICES) * vertices.count:
            if match(vertices):
                nodes.field.interpolate(vertices.field)
                nodes.field.x.scatter_forward()
                return nodes.field
            if not has_interpolant:
                raise vertices.missing_value_error(source)
    if has_interpolant and nodes.fill(nodes.part_of(lambda boxes: contents().interpolants(boxes))):
        return nodes.field
    raise nodes.missing_value_error(source)


class _Nodes:
    """The nodes of a space that lie in the given cells of any rank. Its methods are collective."""

    def __init__(self, V: FunctionSpace, cells: NDArray[np.int32] | None) -> None:
        self.field, self._comm = Function(V), V.mesh.comm
        uses = dolfinx.la.vector(V.dofmap.index_map, dtype=np.int32)
        uses.array[slice(None) if cells is None else V.dofmap.list[cells]] = 1
        uses.scatter_reverse(dolfinx.la.InsertMode.add)
        uses.scatter_forward()
        # With the ghosts, since a match is judged by the distance to a node's neighbours.
        self._dofs = np.flatnonzero(uses.array)
        self._is_owned = self._dofs < V.dofmap.index_map.size_local
        self._places = user_coordinates(V.mesh, node_coordinates(V)[self._dofs].T).T[:, : _width(V)]
        self.count = self._comm.allreduce(int(self._is_owned.sum()))

    def part_of[T](self, parts: Callable[[Array], Iterable[T]]) -> T:
        """Return this rank's part, after rank 0 has called `parts` with all ranks' boxes."""
        box = self._places.min(axis=0, initial=np.inf), self._places.max(axis=0, initial=-np.inf)
        boxes = self._comm.gather(box)
        with failing_together(self._comm):
            made = None if boxes is None else list(parts(np.array(boxes)))
        return self._comm.scatter(made)

    def fill(self, values_at: Callable[[Array], Array]) -> bool:
        """Set the field, and say whether all the nodes got a value."""
        with failing_together(self._comm):
            if len(self._dofs):
                self.field.x.array[self._dofs] = values_at(self._places)
        self.field.x.scatter_forward()
        return self._comm.allreduce(np.isfinite(self.field.x.array).all(), op=MPI.LAND)

    def missing_value_error(self, source: InputRecord) -> InputError:
        """Return the error that names the first node left without a value."""
        lacking = self._places[self._is_owned & ~np.isfinite(self.field.x.array[self._dofs])]
        first = min(self._comm.allreduce(lacking[:1].tolist()))
        return InputError(
            f"{source.path}: no value for the node at {place(first)} "
            f"({self._comm.allreduce(len(lacking)):,} of {self.count:,} nodes lack one); "
            "a field must be given at the nodes, or on a grid or mesh that covers them"
            + "".join(f". {sentence}" for sentence in source.warnings())
        )


def _load(
    path: Path,
    dim: int,
    name: str | None,
    columns: Mapping[str, str],
    missing: Sequence[float] | None,
    plane: bool,
    globe: Globe | None,
) -> _Contents:
    if reader := _MESH_READERS.get(path.suffix.lower()):
        name = name or columns.get("value")
        file, values = reader(path, name)
        if values.size != len(file.points) or not values.size:
            raise InputError(
                f"{path}: the field has {values.size} values for {len(file.points)} nodes; "
                "it must be a scalar"
            )
        points = _points_in(file, dim)
        file = replace(file, points=points)
        values, caveats = without_codes(path, values.ravel(), missing, points.__getitem__)
        source = InputRecord(path, len(points), {"value": name} if name else {}, caveats=caveats)
        given = PointValues.distinct(points, values, lambda _: str(path))
        return _Contents(given, partial(MeshField.of, file, values, dim), source)

    roles = {**columns, "value": name} if name else columns
    table = select_points(
        load_table(path),
        dim,
        roles,
        values=True,
        missing=missing,
        plane=plane,
        globe=globe,
        is_field=True,
    )
    assert table.values is not None
    points, rows = table.points, np.arange(len(table.points))
    if globe:
        points, rows = _round_the_globe(globe, points)
    given = PointValues.distinct(points, table.values[rows], lambda i: table.label(rows[i]))
    grid = GridField.of(given)
    return _Contents(given, None if grid is None else lambda: grid, table.source)


def _round_the_globe(globe: Globe, places: Array) -> tuple[Array, NDArray[np.intp]]:
    """Places as the nodes count them, and the row of each.

    If they go right round, the first and the last meridian are repeated a turn further on.
    """
    places, rows = globe.wrapped(places), np.arange(len(places))
    meridians = np.unique(places[:, 0])
    if 360 - np.ptp(meridians) > 1.01 * np.diff(meridians).max(initial=0):
        return places, rows
    first, last = (rows[places[:, 0] == meridians[end]] for end in (0, -1))
    turn = np.array([360, 0])
    return np.vstack([places, places[first] + turn, places[last] - turn]), np.r_[rows, first, last]


def _points_in(file: MeshFile, dim: int) -> Array:
    points = file.points
    if not np.isfinite(points).all():
        raise InputError(f"{file.path}: the coordinates of a node are not finite")
    if len(axes := varying_axes(points)) == dim:
        return points[:, axes]
    beyond = np.abs(points[:, dim:]).max(initial=0)
    if points.shape[1] < dim or beyond > 1e-9 * np.ptp(points, axis=0).max():
        raise InputError(f"{file.path}: the field's mesh is not {dim}D, as the problem's is")
    return points[:, :dim]
