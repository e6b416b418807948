"""A mesh and its fields as NumPy archives, written per rank and read on any number of ranks.

Each piece holds what its rank owns, in DOLFINx's global numbering, so that the pieces joined in
rank order are the global arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, graph, mesh
from dolfinx.common import IndexMap
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.parallel import failing_together

type Restore = Callable[[NDArray, str], fem.Function]
"""Makes a named Function of values in the saved numbering."""


def describe_space(V: fem.FunctionSpace) -> dict[str, Any]:
    """What `read_pieces` needs to know besides the arrays, fit for JSON."""
    element, cell_map = V.element.basix_element, V.mesh.geometry.cmaps[0]
    return {
        "cell": V.mesh.topology.cell_name(),
        "degree": element.degree,
        "variant": element.lagrange_variant.name,
        "geometry_degree": cell_map.degree,
        "geometry_variant": basix.LagrangeVariant(cell_map.variant).name,
    }


def write_piece(path: Path, V: fem.FunctionSpace, fields: Mapping[str, fem.Function]) -> None:
    geometry, topology = V.mesh.geometry, V.mesh.topology
    owned_cells = topology.index_map(topology.dim).size_local
    owned_nodes, owned_dofs = geometry.index_map().size_local, V.dofmap.index_map.size_local
    np.savez(
        path,
        nodes=geometry.x[:owned_nodes, : geometry.dim],
        cell_nodes=_global_indices(geometry.index_map(), geometry.dofmaps[0][:owned_cells]),
        cell_dofs=_global_indices(V.dofmap.index_map, V.dofmap.list[:owned_cells]),
        values=np.column_stack([field.x.array[:owned_dofs] for field in fields.values()]),
    )


def append_sample(path: Path, sample: fem.Function) -> None:
    owned = sample.x.array[: sample.function_space.dofmap.index_map.size_local]
    with path.open("ab") as file:
        file.write(owned.astype("<f8").tobytes())


class SavedSamples(Sequence[fem.Function]):
    """Samples that stay on the disk, and become Functions one at a time. Indexing is collective."""

    def __init__(self, restore: Restore, pieces: Sequence[NDArray], count: int) -> None:
        self._restore, self._pieces, self._numbers = restore, pieces, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in self._numbers[index]]
        number = self._numbers[index]
        values = np.concatenate([piece[number] for piece in self._pieces])
        return self._restore(values, f"sample_{number}")


def map_samples(path: Path, piece: Path, count: int) -> NDArray:
    """What `append_sample` wrote beside `piece`, a sample to a row."""
    with np.load(piece) as arrays:
        shape = count, len(arrays["values"])
    return np.memmap(path, "<f8", "r", shape=shape) if all(shape) else np.empty(shape)


def read_pieces(
    paths: Sequence[Path], space: Mapping[str, Any], names: Sequence[str], comm: MPI.Comm
) -> tuple[mesh.Mesh, dict[str, fem.Function], Restore]:
    """The mesh partitioned anew over `comm`, its fields, and a way to restore more. Collective."""
    with failing_together(comm):
        nodes, cell_nodes, cell_dofs, values = (
            _joined(paths, key) for key in ("nodes", "cell_nodes", "cell_dofs", "values")
        )
    cell_map = _lagrange(
        space["cell"], space["geometry_degree"], space["geometry_variant"], nodes.shape[1:]
    )
    restored = mesh.create_mesh(
        comm,
        np.array_split(cell_nodes, comm.size)[comm.rank],
        ufl.Mesh(cell_map),
        np.array_split(nodes, comm.size)[comm.rank],
        # ParMETIS, the default, hangs on a mesh with fewer cells than ranks.
        mesh.create_cell_partitioner(graph.partitioner_scotch(), mesh.GhostMode.none, 2),
    )
    V = fem.functionspace(restored, _lagrange(space["cell"], space["degree"], space["variant"]))
    # A cell keeps the order of its nodes, and with it the order of its degrees of freedom.
    stored_dofs = cell_dofs[restored.topology.original_cell_index]

    def restore(column: NDArray, name: str) -> fem.Function:
        field = fem.Function(V, name=name)
        field.x.array[V.dofmap.list] = column[stored_dofs]
        return field

    fields = {name: restore(column, name) for name, column in zip(names, values.T, strict=True)}
    return restored, fields, restore


def _global_indices(index_map: IndexMap, local: NDArray) -> NDArray:
    return np.concatenate([np.arange(*index_map.local_range), index_map.ghosts])[local]


def _joined(paths: Sequence[Path], key: str) -> NDArray:
    parts = []
    for path in paths:
        with np.load(path) as piece:
            parts.append(piece[key])
    return np.concatenate(parts)


def _lagrange(cell: str, degree: int, variant: str, shape: tuple[int, ...] = ()) -> Any:
    return basix.ufl.element(
        "Lagrange", cell, degree, lagrange_variant=basix.LagrangeVariant[variant], shape=shape
    )
