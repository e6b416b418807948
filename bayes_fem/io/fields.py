"""A scalar field from a file, as a function on the user's mesh."""

from collections.abc import Callable, Mapping
from pathlib import Path

import basix.ufl
import dolfinx
import numpy as np
from dolfinx.fem import Function, FunctionSpace
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.points import evaluate
from bayes_fem.io.delimited import load_table
from bayes_fem.io.files import place
from bayes_fem.io.mesh_arrays import MeshArrays, MeshFile, check_mesh
from bayes_fem.io.meshes import distribute
from bayes_fem.io.samples import Array, Samples
from bayes_fem.io.tables import select_points
from bayes_fem.io.vtk_files import load_vtk_field
from bayes_fem.io.xdmf_files import load_xdmf_field
from bayes_fem.parallel import failing_together

_MESH_READERS = {
    **dict.fromkeys((".xdmf", ".xmf"), load_xdmf_field),
    **dict.fromkeys((".vtu", ".pvtu", ".pvd"), load_vtk_field),
}
# A list of vertices may hold a few that no cell uses, such as the centre of a circle.
_SPARE_VERTICES = 1.1

type Interpolant = Callable[[Array], Array]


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
    spaces = [V] if element.degree == 1 else [V, dolfinx.fem.functionspace(mesh, ("Lagrange", 1))]
    wanted = [_owned_nodes(space, cells) for space in spaces]
    nodes_by_rank = [
        mesh.comm.gather(space.tabulate_dof_coordinates()[nodes, : mesh.geometry.dim])
        for space, nodes in zip(spaces, wanted, strict=True)
    ]

    parts = None
    with failing_together(mesh.comm):
        if mesh.comm.rank == 0:
            node_sets = [np.concatenate(nodes) for nodes in nodes_by_rank]
            source = _load(path, mesh.geometry.dim, name, columns or {})
            chosen, values = _transfer(path, *source, node_sets)
            ends = np.cumsum([len(nodes) for nodes in nodes_by_rank[chosen]])
            parts = [(chosen, part) for part in np.split(values, ends[:-1])]
    chosen, owned = mesh.comm.scatter(parts)

    field = Function(spaces[chosen])
    field.x.array[wanted[chosen]] = owned
    field.x.scatter_forward()
    if field.function_space is V:
        return field
    raised = Function(V)
    raised.interpolate(field)
    raised.x.scatter_forward()
    return raised


def _owned_nodes(V: FunctionSpace, cells: NDArray[np.int32] | None) -> NDArray[np.intp]:
    """Those that lie in the cells of any rank."""
    uses = dolfinx.la.vector(V.dofmap.index_map, dtype=np.int32)
    uses.array[slice(None) if cells is None else V.dofmap.list[cells]] = 1
    uses.scatter_reverse(dolfinx.la.InsertMode.add)
    return np.flatnonzero(uses.array[: V.dofmap.index_map.size_local])


def _load(
    path: Path, dim: int, name: str | None, columns: Mapping[str, str]
) -> tuple[Samples, Interpolant | None]:
    """The file's values, and what gives values between them if the file defines any."""
    if reader := _MESH_READERS.get(path.suffix.lower()):
        file, values = reader(path, name or columns.get("value"))
        if values.size != len(file.points) or not values.size:
            raise InputError(
                f"{path}: the field has {values.size} values for {len(file.points)} nodes; "
                "it must be a scalar"
            )
        values = values.ravel()
        samples = Samples(_points_in(file, dim), values, lambda _: str(path))
        return samples, lambda nodes: _on_other_mesh(file, values, nodes)

    roles = {**columns, "value": name} if name else columns
    table = select_points(load_table(path), dim, roles, values=True)
    table.warn_of_skipped_rows()
    assert table.values is not None
    samples = Samples(table.points, table.values, lambda i: f"{path}, line {table.rows[i]}")
    return samples, samples.on_grid if samples.is_grid else None


def _points_in(file: MeshFile, dim: int) -> Array:
    points = file.points
    if not np.isfinite(points).all():
        raise InputError(f"{file.path}: the coordinates of a node are not finite")
    beyond = np.abs(points[:, dim:]).max(initial=0)
    if points.shape[1] < dim or beyond > 1e-9 * np.ptp(points, axis=0).max():
        raise InputError(f"{file.path}: the field's mesh is not {dim}D, as the problem's is")
    return points[:, :dim]


def _transfer(
    path: Path, samples: Samples, interpolant: Interpolant | None, node_sets: list[Array]
) -> tuple[int, Array]:
    """Which set of nodes the file serves, all of them (0) or the vertices (1), and its values."""
    nodes = node_sets[0]
    # Points near the nodes pass for rounded nodes only if they cannot be another mesh or grid.
    values = samples.at_nodes(nodes, rounded=not interpolant or len(samples) == len(nodes))
    if np.isfinite(values).all():
        return 0, values
    for vertices in node_sets[1:]:
        if len(samples) <= (1 if interpolant else _SPARE_VERTICES) * len(vertices):
            rounded = not interpolant or len(samples) == len(vertices)
            nodes, values = vertices, samples.at_nodes(vertices, rounded=rounded)
            if np.isfinite(values).all():
                return 1, values
    if interpolant:
        nodes, values = node_sets[0], interpolant(node_sets[0])
    if (lacking := np.flatnonzero(~np.isfinite(values))).size:
        raise InputError(
            f"{path}: no value for the node at {place(nodes[lacking[0]])} ({len(lacking):,} of "
            f"{len(nodes):,} nodes lack one); a field must be given at the nodes, or on a grid "
            "or mesh that covers them"
        )
    return 0, values


def _on_other_mesh(file: MeshFile, values: Array, nodes: Array) -> Array:
    arrays = check_mesh(file)
    if arrays.points.shape[1] != nodes.shape[1]:
        raise InputError(
            f"{file.path}: the field's mesh is not {nodes.shape[1]}D, as the problem's is"
        )
    spacing = _node_spacing(arrays)
    mesh = distribute(arrays, MPI.COMM_SELF, spacing)
    element = basix.ufl.element("P", arrays.shape, arrays.degree, spacing)
    field = Function(dolfinx.fem.functionspace(mesh, element))
    in_file = arrays.kept_nodes[mesh.geometry.input_global_indices]
    field.x.array[field.function_space.dofmap.list] = values[in_file][mesh.geometry.dofmaps[0]]
    try:
        return evaluate(field, nodes)
    except InputError as error:
        raise InputError(f"{file.path}: its mesh does not cover the problem's: {error}") from None


def _node_spacing(arrays: MeshArrays) -> basix.LagrangeVariant:
    """VTK puts a cubic's nodes at thirds of an edge; DOLFINx writes its own, at 0.276 and 0.724."""
    if arrays.degree == 3:
        vertices, edges, *_ = basix.topology(basix.CellType[arrays.shape])
        start, end, inner = arrays.points[arrays.cells[:, [*edges[0], len(vertices)]].T]
        share = np.linalg.norm(inner - start, axis=1) / np.linalg.norm(end - start, axis=1)
        if np.median(share) < 0.3:
            return basix.LagrangeVariant.gll_warped
    return basix.LagrangeVariant.equispaced
