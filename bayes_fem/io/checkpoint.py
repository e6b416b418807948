"""A mesh and its fields as NumPy archives, written per rank and read on any number of ranks.

Each piece holds what its rank owns, in DOLFINx's global numbering, so that the pieces joined in
rank order are the global arrays.
"""

from collections.abc import Mapping, Sequence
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


def read_pieces(
    paths: Sequence[Path], space: Mapping[str, Any], names: Sequence[str], comm: MPI.Comm
) -> tuple[mesh.Mesh, dict[str, fem.Function]]:
    """Partition the mesh anew over `comm`, and restore the fields on it. Collective."""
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
    fields = {name: fem.Function(V, name=name) for name in names}
    for field, column in zip(fields.values(), values.T, strict=True):
        field.x.array[V.dofmap.list] = column[stored_dofs]
    return restored, fields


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
