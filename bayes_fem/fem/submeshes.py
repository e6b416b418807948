"""Meshes made of some cells or facets of another mesh, which remember where they came from."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import basix
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.mesh import Mesh, create_submesh
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import number_cells
from bayes_fem.fem import manifolds
from bayes_fem.fem.components import global_numbers, local_size, owned_size
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import picking
from bayes_fem.linalg.matrix import Array, Matrix, lasting_communicator


@dataclass(frozen=True, eq=False)
class Origin:
    """The place of a submesh in its parent.

    Attributes:
        mesh: The parent.
        dimension: That of the entities: the parent's for cells, or one less for facets.
        entities: The parent's local cell or facet for each local cell of the submesh.
    """

    mesh: Mesh
    dimension: int
    entities: Entities

    @property
    def is_facets(self) -> bool:
        """Whether the submesh is made of facets, and not of cells."""
        return self.dimension < self.mesh.topology.dim

    @property
    def cells(self) -> Entities:
        """For each local cell of the submesh, a cell of the parent that holds it."""
        return sides_of(self.mesh, self.entities)[0] if self.is_facets else self.entities


_origins: WeakKeyDictionary[Mesh, Origin] = WeakKeyDictionary()


def origin_of(mesh: Mesh) -> Origin | None:
    """Where a mesh came from, if `submesh` made it."""
    return _origins.get(mesh)


def submesh_with(domain: ufl.AbstractDomain) -> Mesh | None:
    """The mesh that `submesh` made and that has this UFL domain, if there is one."""
    return next((mesh for mesh in list(_origins) if mesh.ufl_domain() is domain), None)


def submesh(parent: Mesh, dimension: int, entities: Entities) -> Mesh:
    """The mesh of the cells or facets that any rank names. Collective."""
    parent.topology.create_connectivity(dimension, parent.topology.dim)
    made, numbering, _, _ = create_submesh(parent, dimension, shared(parent, dimension, entities))
    manifolds.inherit(parent, made)
    cells = made.topology.index_map(dimension)
    local = np.arange(cells.size_local + cells.num_ghosts, dtype=np.int32)
    _origins[made] = Origin(parent, dimension, numbering.sub_topology_to_topology(local, False))
    number_cells(made, _cell_numbers(made, _origins[made]))
    # mpi4py deadlocks if a communicator is freed while an exception unwinds the stack, which a
    # temporary submesh's would be. With this cycle only the garbage collector frees it.
    made.itself = made  # type: ignore[attr-defined]
    return made


def _cell_numbers(made: Mesh, origin: Origin) -> NDArray[np.int64]:
    """The place of each local cell in the order of the parent's file, whatever the ranks."""
    original, parent = origin.mesh.topology.original_cell_index, origin.mesh
    if origin.is_facets:
        # An inner facet has two cells, perhaps on two ranks, and their sums of two powers name it.
        count, width = (
            parent.topology.index_map(parent.topology.dim).size_local,
            parent.ufl_cell().num_facets,
        )
        parent.topology.create_connectivity(parent.topology.dim, origin.dimension)
        facets = parent.topology.connectivity(parent.topology.dim, origin.dimension).array
        sums = la.vector(parent.topology.index_map(origin.dimension), 2, dtype=np.int64)
        (places,) = np.nonzero(np.isin(facets[: count * width], origin.entities))
        own = width * original[places // width] + places % width
        np.add.at(sums.array.reshape(-1, 2), facets[places], np.column_stack([own, own**2]))
        sums.scatter_reverse(la.InsertMode.add)
        sums.scatter_forward()
        marks = sums.array.reshape(-1, 2)[origin.entities]
    else:
        marks = original[origin.entities, None]
    numbers = la.vector(made.topology.index_map(origin.dimension), dtype=np.int64)
    owned, first = numbers.index_map.size_local, numbers.index_map.local_range[0]
    everyone = np.concatenate(made.comm.allgather(marks[:owned]))
    numbers.array[:owned] = np.argsort(np.lexsort(everyone.T[::-1]))[first : first + owned]
    numbers.scatter_forward()
    return numbers.array.copy()


def shared(mesh: Mesh, dimension: int, entities: Entities) -> Entities:
    """The local entities, ghosts included, that any rank names. Collective."""
    marks = la.vector(mesh.topology.index_map(dimension), dtype=np.int32)
    marks.array[entities] = 1
    marks.scatter_reverse(la.InsertMode.add)
    marks.scatter_forward()
    return np.flatnonzero(marks.array).astype(np.int32)


def sides_of(mesh: Mesh, facets: Entities) -> tuple[Entities, NDArray[np.intp]]:
    """A local cell of each facet, and the facet's index in that cell. Collective."""
    topology, dimension = mesh.topology, mesh.topology.dim
    topology.create_connectivity(dimension - 1, dimension)
    cells_of = topology.connectivity(dimension - 1, dimension)
    cells = cells_of.array[cells_of.offsets[facets]]
    facets_of = topology.connectivity(dimension, dimension - 1).array
    facets_of = facets_of.reshape(-1, mesh.ufl_cell().num_facets)
    return cells, (facets_of[cells] == facets[:, None]).argmax(axis=1)


def extension(V: fem.FunctionSpace, outer: fem.FunctionSpace) -> Matrix:
    """The matrix that copies a Lagrange function on a submesh to the same nodes of its parent.

    `outer` has the same degree and shape on the parent. Its other nodes get zero. Collective.
    """
    origin, width = _origins[V.mesh], V.dofmap.index_map_bs
    cells = origin.cells
    nodes = outer.dofmap.list[cells]
    if origin.is_facets:
        own, theirs = _places(V, np.arange(len(cells))), _places(outer, cells)
        gaps = np.linalg.norm(own[:, :, None] - theirs[:, None], axis=-1)
        nodes = np.take_along_axis(nodes, gaps.argmin(axis=2), axis=1)
    numbers = np.zeros((local_size(V) // width, width), np.int64)
    numbers[V.dofmap.list] = global_numbers(outer).reshape(-1, width)[nodes]
    comm = lasting_communicator(origin.mesh.comm)
    return picking(numbers.ravel()[: owned_size(V)], owned_size(outer), comm).transposed()


def _places(V: fem.FunctionSpace, cells: NDArray[np.integer]) -> Array:
    """Where the nodes of some cells would be if the cells were straight: (cells, nodes, 3)."""
    mesh = V.mesh
    straight = basix.create_element(basix.ElementFamily.P, mesh.basix_cell(), 1)
    weights = straight.tabulate(0, V.element.basix_element.points)[0, :, :, 0]
    return weights @ mesh.geometry.x[mesh.geometry.dofmaps[0][cells, : straight.dim]]
