"""A scalar field from a file, as a function on the user's mesh.

Rank 0 reads the file, and sends each rank the part that lies in the box of that rank's nodes.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import dolfinx
import numpy as np
from dolfinx.fem import Function, FunctionSpace
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.fields import node_coordinates
from bayes_fem.io.delimited import load_table
from bayes_fem.io.files import place
from bayes_fem.io.interpolants import GridField, MeshField
from bayes_fem.io.mesh_arrays import MeshFile
from bayes_fem.io.point_values import PointValues
from bayes_fem.io.tables import select_points
from bayes_fem.io.vtk_files import load_vtk_field
from bayes_fem.io.xdmf_files import load_xdmf_field
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together, on_root

_MESH_READERS = {
    **dict.fromkeys((".xdmf", ".xmf"), load_xdmf_field),
    **dict.fromkeys((".vtu", ".pvtu", ".pvd"), load_vtk_field),
}
# A list of vertices may hold a few that no cell uses, such as the centre of a circle.
_SPARE_VERTICES = 1.1


@dataclass(frozen=True)
class _Source:
    """`between` makes the field between the given points, if the file defines one."""

    given: PointValues
    between: Callable[[], GridField | MeshField] | None

    def interpolants(self, boxes: Array) -> Iterable[Callable[[Array], Array]]:
        assert self.between is not None
        return self.between().parts(boxes)


def read_field(
    path: str | Path,
    V: FunctionSpace,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    cells: NDArray[np.int32] | None = None,
) -> Function:
    """Read a table, XDMF or VTU file into the scalar Lagrange space `V`. Collective.

    Args:
        name: The field, or the column of values, where the file has several.
        columns: For a table, the headings of x, y, z and value.
        cells: This rank's cells on which the field is wanted; other nodes get zero. By default all.

    Raises:
        InputError: Also if the file leaves a node without a value; nothing is extrapolated.
    """
    path, mesh, element = Path(path), V.mesh, V.ufl_element()
    if element.reference_value_shape or element.family_name != "P" or element.discontinuous:
        raise InputError(f"{path}: a field is read into a scalar, continuous Lagrange space")
    comm, nodes = mesh.comm, _Nodes(V, cells)
    source = cache(partial(_load, path, mesh.geometry.dim, name, columns or {}))
    count, has_interpolant = on_root(comm, lambda: (len(source().given), bool(source().between)))
    near = nodes.part_of(lambda boxes: source().given.parts(boxes))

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
                raise vertices.lack(path)
    if has_interpolant and nodes.fill(nodes.part_of(lambda boxes: source().interpolants(boxes))):
        return nodes.field
    raise nodes.lack(path)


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
        self._places = node_coordinates(V)[self._dofs, : V.mesh.geometry.dim]
        self.count = self._comm.allreduce(int(self._is_owned.sum()))

    def part_of[T](self, parts: Callable[[Array], Iterable[T]]) -> T:
        """This rank's one of the `parts`, which rank 0 makes for the boxes of all ranks' nodes."""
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

    def lack(self, path: Path) -> InputError:
        lacking = self._places[self._is_owned & ~np.isfinite(self.field.x.array[self._dofs])]
        first = min(self._comm.allreduce(lacking[:1].tolist()))
        return InputError(
            f"{path}: no value for the node at {place(first)} "
            f"({self._comm.allreduce(len(lacking)):,} of {self.count:,} nodes lack one); "
            "a field must be given at the nodes, or on a grid or mesh that covers them"
        )


def _load(path: Path, dim: int, name: str | None, columns: Mapping[str, str]) -> _Source:
    if reader := _MESH_READERS.get(path.suffix.lower()):
        file, values = reader(path, name or columns.get("value"))
        if values.size != len(file.points) or not values.size:
            raise InputError(
                f"{path}: the field has {values.size} values for {len(file.points)} nodes; "
                "it must be a scalar"
            )
        given = PointValues.distinct(_points_in(file, dim), values.ravel(), lambda _: str(path))
        return _Source(given, partial(MeshField.of, file, values.ravel(), dim))

    roles = {**columns, "value": name} if name else columns
    table = select_points(load_table(path), dim, roles, values=True)
    table.warn_of_skipped_rows()
    assert table.values is not None
    given = PointValues.distinct(table.points, table.values, table.label)
    grid = GridField.of(given)
    return _Source(given, None if grid is None else lambda: grid)


def _points_in(file: MeshFile, dim: int) -> Array:
    points = file.points
    if not np.isfinite(points).all():
        raise InputError(f"{file.path}: the coordinates of a node are not finite")
    beyond = np.abs(points[:, dim:]).max(initial=0)
    if points.shape[1] < dim or beyond > 1e-9 * np.ptp(points, axis=0).max():
        raise InputError(f"{file.path}: the field's mesh is not {dim}D, as the problem's is")
    return points[:, :dim]
