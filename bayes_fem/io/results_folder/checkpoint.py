"""A mesh and its fields as NumPy archives, written per rank and read on any number of ranks.

Each piece holds what its rank owns, in DOLFINx's global numbering, so that the pieces joined in
rank order are the global arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import basix
import basix.ufl
import numpy as np
from dolfinx import fem, mesh
from dolfinx.common import IndexMap
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import Element
from bayes_fem.fem.distribution import RowFetcher, partitioned_mesh, share_of
from bayes_fem.parallel import failing_together

type Restore = Callable[[NDArray, str], fem.Function]
"""Makes a named Function of the values in each rank's pieces. Collective."""

_ARRAYS = "nodes", "cell_nodes", "cell_dofs", "values"


def describe_space(V: fem.FunctionSpace) -> dict[str, Any]:
    """Describe the elements of `V` and of its mesh for JSON, as `read_pieces` needs them."""
    element, cell_map = V.element.basix_element, V.mesh.geometry.cmaps[0]
    return {
        "cell": V.mesh.topology.cell_name(),
        "degree": element.degree,
        "variant": element.lagrange_variant.name,
        "geometry_degree": cell_map.degree,
        "geometry_variant": basix.LagrangeVariant(cell_map.variant).name,
    }


def write_piece(path: Path, V: fem.FunctionSpace, fields: Mapping[str, fem.Function]) -> None:
    """Save this rank's part of the mesh and of `fields`, all in `V`, as .npz. Not collective."""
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
    """Append this rank's owned values to a file of little-endian doubles. Not collective."""
    owned = sample.x.array[: sample.function_space.dofmap.index_map.size_local]
    with path.open("ab") as file:
        file.write(owned.astype("<f8").tobytes())


class SavedSamples(Sequence[fem.Function]):
    """Samples that stay on disk and become Functions one at a time. Indexing is collective.

    Args:
        restore: Makes a named Function from the saved values that each rank has read.
        pieces: The memory-mapped files that this rank reads, each of shape (count, saved dofs).
        count: The number of samples.
    """

    def __init__(self, restore: Restore, pieces: Sequence[NDArray], count: int) -> None:
        self._restore, self._pieces, self._numbers = restore, pieces, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> fem.Function: ...
    @overload
    def __getitem__(self, index: slice) -> list[fem.Function]: ...
    def __getitem__(self, index: int | slice) -> fem.Function | list[fem.Function]:
        if isinstance(index, slice):
            return [self[number] for number in self._numbers[index]]
        number = self._numbers[index]
        values = np.concatenate([np.empty(0), *(piece[number] for piece in self._pieces)])
        return self._restore(values, f"sample_{number}")


def read_pieces(
    paths: Sequence[tuple[Path, Path]],
    space: Mapping[str, Any],
    names: Sequence[str],
    sample_count: int,
    comm: MPI.Comm,
) -> tuple[mesh.Mesh, dict[str, fem.Function], SavedSamples]:
    """Load saved pieces and partition their mesh anew. Collective.

    Args:
        paths: For each rank that wrote, its archive and its file of samples. One rank reads each.
        space: The result of `describe_space`.
        names: The names of the fields, in the order in which they were saved.
        sample_count: The number of saved samples.
        comm: The ranks that are to share the mesh.

    Returns:
        The mesh, the fields by name, and the samples.
    """
    pieces, samples = [], []
    with failing_together(comm):
        for number in share_of(len(paths), comm):
            archive, sample_file = paths[number]
            with np.load(archive) as arrays:
                pieces.append([arrays[key] for key in _ARRAYS])
            shape = sample_count, len(pieces[-1][-1])
            has_values = all(shape)
            samples.append(
                np.memmap(sample_file, "<f8", "r", shape=shape) if has_values else np.empty(shape)
            )
    # The last rank always has a piece, and tells those without one the shapes of the arrays.
    empty = comm.bcast([array[:0] for array in pieces[0]] if pieces else None, comm.size - 1)
    nodes, cell_nodes, cell_dofs, values = map(np.concatenate, zip(empty, *pieces, strict=True))

    cell_map = _lagrange(
        space["cell"], space["geometry_degree"], space["geometry_variant"], nodes.shape[1:]
    )
    places = RowFetcher(comm, len(nodes), cell_nodes[:, 0])(nodes)
    restored = partitioned_mesh(comm, cell_map, cell_nodes, nodes, places)
    V = fem.functionspace(restored, _lagrange(space["cell"], space["degree"], space["variant"]))
    # A cell keeps the order of its nodes, and with it the order of its degrees of freedom.
    of_own_cells = RowFetcher(comm, len(cell_dofs), restored.topology.original_cell_index)
    saved_dofs = np.empty(V.dofmap.index_map.size_local + V.dofmap.index_map.num_ghosts, np.int64)
    saved_dofs[V.dofmap.list] = of_own_cells(cell_dofs)
    at_own_dofs = RowFetcher(comm, len(values), saved_dofs)

    def restore(column: NDArray, name: str) -> fem.Function:
        field = fem.Function(V, name=name)
        field.x.array[:] = at_own_dofs(column)
        return field

    fields = {name: restore(column, name) for name, column in zip(names, values.T, strict=True)}
    return restored, fields, SavedSamples(restore, samples, sample_count)


def _global_indices(index_map: IndexMap, local: NDArray) -> NDArray:
    return index_map.local_to_global(local.ravel()).reshape(local.shape)


def _lagrange(cell: str, degree: int, variant: str, shape: tuple[int, ...] = ()) -> Element:
    return basix.ufl.element(
        "Lagrange", cell, degree, lagrange_variant=basix.LagrangeVariant[variant], shape=shape
    )
