"""Meshes and their fields as NumPy archives, written per rank and read on any number of ranks.

Each piece holds what its rank owns, in DOLFINx's global numbering, so that the pieces joined in
rank order are the global arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import basix
import basix.ufl
import numpy as np
from dolfinx import fem, mesh
from dolfinx.common import IndexMap
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import Element
from bayes_fem.fem.components import owned_size
from bayes_fem.fem.distribution import RowFetcher, partitioned_mesh, share_of
from bayes_fem.fem.globe import Globe
from bayes_fem.fem.manifolds import globe_of, mark_as_on
from bayes_fem.fem.matching import matching_nodes
from bayes_fem.parallel import failing_together


def describe_space(V: fem.FunctionSpace) -> dict[str, Any]:
    """Describe the elements of `V` and of its mesh for JSON, as `SavedSpace` needs them."""
    element, cell_map = V.element.basix_element, V.mesh.geometry.cmaps[0]
    globe = globe_of(V.mesh)
    return {
        **({"globe": [globe.longitude, globe.latitude]} if globe else {}),
        "cell": V.mesh.topology.cell_name(),
        "degree": element.degree,
        "variant": element.lagrange_variant.name,
        "geometry_degree": cell_map.degree,
        "geometry_variant": basix.LagrangeVariant(cell_map.variant).name,
        **({"shape": list(V.value_shape)} if V.value_shape else {}),
        **({"discontinuous": True} if element.discontinuous else {}),
    }


def write_piece(
    path: Path, V: fem.FunctionSpace, fields: Sequence[fem.Function], with_mesh: bool
) -> None:
    """Save this rank's part of `V`, of `fields` in it and of its mesh as .npz. Not collective."""
    geometry, topology, nodes = V.mesh.geometry, V.mesh.topology, V.dofmap.index_map
    owned_cells = topology.index_map(topology.dim).size_local
    columns = [_owned(field).reshape(nodes.size_local, V.value_size) for field in fields]
    arrays: dict[str, Any] = {
        "cell_dofs": _global_indices(nodes, V.dofmap.list[:owned_cells]),
        "values": np.hstack([np.empty((nodes.size_local, 0)), *columns]),
    }
    if with_mesh:
        numbers = geometry.index_map()
        arrays["nodes"] = geometry.x[: numbers.size_local, : geometry.dim]
        arrays["cell_nodes"] = _global_indices(numbers, geometry.dofmaps[0][:owned_cells])
    np.savez(path, **arrays)


def append_row(path: Path, field: fem.Function) -> None:
    """Append this rank's owned values to a file of little-endian doubles. Not collective."""
    with path.open("ab") as file:
        file.write(_owned(field).astype("<f8").tobytes())


def element_in_words(V: fem.FunctionSpace) -> str:
    """What tells the elements of two spaces on one mesh apart, such as "degree 2"."""
    element = V.ufl_element()
    shape = f" with values of the shape {V.value_shape}" if V.value_shape else ""
    return f"{'discontinuous, of ' * element.discontinuous}degree {element.degree}{shape}"


class SavedSpace:
    """A saved space, on a mesh that is partitioned anew. All of it is collective.

    Args:
        archives: The file from `write_piece` of each rank that wrote. One rank reads each.
        description: The result of `describe_space`.
        names: Those of the fields in the archives, in order.
        comm: The ranks that are to share the mesh.
        on: The mesh, if it was saved with another space.

    Attributes:
        V: The space.
    """

    def __init__(
        self,
        archives: Sequence[Path],
        description: Mapping[str, Any],
        names: Sequence[str],
        comm: MPI.Comm,
        on: mesh.Mesh | None = None,
    ) -> None:
        keys = ["values", "cell_dofs", *(() if on else ("nodes", "cell_nodes"))]
        self._share, pieces = share_of(len(archives), comm), []
        with failing_together(comm):
            for number in self._share:
                with np.load(archives[number]) as arrays:
                    pieces.append([arrays[key] for key in keys])
        self._lengths = [len(piece[0]) for piece in pieces]
        # The last rank always has a piece, and tells those without one the shapes of the arrays.
        empty = comm.bcast([array[:0] for array in pieces[0]] if pieces else None, comm.size - 1)
        values, cell_dofs, *geometry = map(np.concatenate, zip(empty, *pieces, strict=True))

        on = on or _restored_mesh(description, geometry, comm)
        element = _lagrange(
            *(description[key] for key in ("cell", "degree", "variant")),
            shape=tuple(description.get("shape", ())),
            discontinuous=description.get("discontinuous", False),
        )
        self.V = V = fem.functionspace(on, element)
        # A cell keeps the order of its nodes, and with it the order of its degrees of freedom.
        of_own_cells = RowFetcher(comm, len(cell_dofs), on.topology.original_cell_index)
        nodes = V.dofmap.index_map
        saved_dofs = np.empty(nodes.size_local + nodes.num_ghosts, np.int64)
        saved_dofs[V.dofmap.list] = of_own_cells(cell_dofs)
        self._at_own_dofs = RowFetcher(comm, len(values), saved_dofs)
        self._saved_V, self._held, self._saved_dofs = V, len(values), saved_dofs
        columns = values.reshape(len(values), len(names), V.value_size)
        self._columns = {name: columns[:, i] for i, name in enumerate(names)}

    def fields(self) -> dict[str, fem.Function]:
        """Make its fields, by name."""
        return {name: self._field(values, name) for name, values in self._columns.items()}

    def move_to(self, V: fem.FunctionSpace) -> None:
        """Make all further fields on a space with the same elements, on a copy of the same mesh."""
        comm, owned = V.mesh.comm, self._saved_V.dofmap.index_map.size_local
        of_match = RowFetcher(comm, owned, matching_nodes(self._saved_V, V))
        self.V, self._at_own_dofs = V, RowFetcher(comm, self._held, of_match(self._saved_dofs))

    def rows(self, files: Sequence[Path], count: int) -> Callable[[int, str], fem.Function]:
        """Return a collective function that reads a row of `append_row`, by its index and a name.

        `files` has the file of each rank that wrote, with `count` rows. They stay on the disk.
        """
        width, pieces = self.V.value_size, []
        with failing_together(self.V.mesh.comm):
            for number, length in zip(self._share, self._lengths, strict=True):
                if count and length:
                    pieces.append(
                        np.memmap(files[number], "<f8", "r", shape=(count, length, width))
                    )

        def read(index: int, name: str) -> fem.Function:
            parts = [np.empty((0, width)), *(piece[index] for piece in pieces)]
            return self._field(np.concatenate(parts), name)

        return read

    def _field(self, values: NDArray, name: str) -> fem.Function:
        field = fem.Function(self.V, name=name)
        field.x.array[:] = self._at_own_dofs(values).ravel()
        return field


def _restored_mesh(
    description: Mapping[str, Any], arrays: Sequence[NDArray], comm: MPI.Comm
) -> mesh.Mesh:
    nodes, cell_nodes = arrays
    keys = "cell", "geometry_degree", "geometry_variant"
    cell_map = _lagrange(*(description[key] for key in keys), shape=nodes.shape[1:])
    places = RowFetcher(comm, len(nodes), cell_nodes[:, 0])(nodes)
    restored = partitioned_mesh(comm, cell_map, cell_nodes, nodes, places)
    if "globe" in description:
        mark_as_on(Globe(*description["globe"]), restored)
    return restored


def _owned(field: fem.Function) -> NDArray:
    return field.x.array[: owned_size(field.function_space)]


def _global_indices(index_map: IndexMap, local: NDArray) -> NDArray:
    return index_map.local_to_global(local.ravel()).reshape(local.shape)


def _lagrange(cell: str, degree: int, variant: str, **options: Any) -> Element:
    options["shape"] = options["shape"] or None
    return basix.ufl.element(
        "Lagrange", cell, degree, lagrange_variant=basix.LagrangeVariant[variant], **options
    )
