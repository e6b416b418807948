"""Refining a mesh so that every new cell knows its parent, and its place in that parent.

Nothing is searched for by coordinates, so cracks stay cracks and curved cells keep their shape.
"""

import itertools
from functools import cached_property

import basix
import basix.ufl
import dolfinx
import numpy as np
from dolfinx import fem, la
from dolfinx.mesh import Mesh, MeshTags
from numpy.typing import NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import Indices, RowFetcher, partitioned_mesh
from bayes_fem.fem.manifolds import inherit
from bayes_fem.fem.submeshes import origin_of, sides_of, submesh
from bayes_fem.fem.tags import Entities, GroupTags, UnchosenTags, known_tags
from bayes_fem.linalg.matrix import Array


class Refinement:
    """A `coarse` mesh and a `fine` one that is nested in it.

    `subdivided` and `bisected` make one, with evenly shared cells. Creating it and calling its
    methods is collective. Arrays with a row for each cell cover the cells that this rank owns.

    Args:
        parents: The global index of the parent of each fine cell.
        corners: The reference coordinates of its vertices in the parent.
    """

    def __init__(self, coarse: Mesh, fine: Mesh, parents: Indices, corners: Array) -> None:
        self.coarse, self.fine = coarse, fine
        self._parents = RowFetcher(coarse.comm, cell_count(coarse), parents)
        # Children lie in their parents in few ways, which a generic sum of coordinates tells apart.
        mixing = np.random.default_rng(0).uniform(size=corners.shape[1:])
        marks = (corners * mixing).sum(axis=(1, 2))
        _, some, self._way = np.unique(marks, return_index=True, return_inverse=True)
        self._ways = corners[some]

    def from_parents[T: np.generic](self, rows: NDArray[T]) -> NDArray[T]:
        """The row of its parent for each fine cell, given a row for each coarse cell."""
        return self._parents(rows)

    def to_parents(self, values: Array) -> Array:
        """The sum over its children for each coarse cell, given a value for each fine cell."""
        return self._parents.summed(values)

    def places(self, points: Array) -> Array:
        """Where reference points of a child lie in the parent: (ways, points, dimension)."""
        straight = basix.create_element(basix.ElementFamily.P, self.fine.basix_cell(), 1)
        return straight.tabulate(0, points)[0, :, :, 0] @ self._ways

    def mapped(self, tables: Array, rows: Array) -> Array:
        """For each fine cell, the table of its way times the row of its parent.

        Args:
            tables: Of shape (ways, outputs, inputs), for the ways of `places`.
            rows: Of shape (coarse cells, inputs, components).
        """
        rows = self.from_parents(rows)
        result = np.empty((len(rows), tables.shape[1], rows.shape[2]))
        for table, cells in zip(tables, self._cells_by_way, strict=False):
            # One large product is far quicker than a small one for each cell.
            result[cells] = np.tensordot(rows[cells], table, (1, 1)).mT
        return result

    @cached_property
    def _cells_by_way(self) -> list[NDArray[np.intp]]:
        return np.split(np.argsort(self._way, kind="stable"), np.cumsum(np.bincount(self._way)))

    def cells(self, cells: Entities) -> Entities:
        """The fine cells whose parents are among these local cells."""
        is_chosen = np.isin(np.arange(cell_count(self.coarse)), cells)
        return np.flatnonzero(self.from_parents(is_chosen)).astype(np.int32)

    def facets(self, facets: Entities) -> Entities:
        """The local fine facets that lie in these local coarse facets."""
        is_chosen = self.from_parents(np.isin(facets_of_cells(self.coarse), facets))
        within = self._facets_within[self._way]
        found = np.take_along_axis(is_chosen, np.maximum(within, 0), axis=1) & (within >= 0)
        chosen = facets_of_cells(self.fine)[found]
        marks = la.vector(self.fine.topology.index_map(self.fine.topology.dim - 1), dtype=np.int32)
        marks.array[chosen] = 1
        marks.scatter_reverse(la.InsertMode.add)
        marks.scatter_forward()
        return np.flatnonzero(marks.array).astype(np.int32)

    def tags(self, tags: MeshTags) -> GroupTags:
        """The same groups of cells or facets on the fine mesh, with their overlaps and names."""
        if isinstance(tags, UnchosenTags):
            return UnchosenTags(self.fine, tags.dim, tags.message)
        if tags.dim < self.fine.topology.dim - 1:
            raise InputError("only the tags of cells and facets can be moved to a finer mesh")
        children = self.cells if tags.dim == self.fine.topology.dim else self.facets
        values = known_tags(tags, self.fine.comm)
        groups = [children(tags.find(value)) for value in values]
        return GroupTags(
            self.fine,
            tags.dim,
            np.concatenate([np.zeros(0, np.int32), *groups]),
            np.repeat(np.array(values, np.int32), list(map(len, groups))),
            tags.names if isinstance(tags, GroupTags) else {},
        )

    def of_submesh(self, coarse: Mesh) -> "Refinement":
        """The refinement of a `submesh` of the coarse mesh into one of the fine mesh."""
        origin = origin_of(coarse)
        assert origin is not None and origin.mesh is self.coarse
        dimension, children = origin.dimension, self.facets if origin.is_facets else self.cells
        fine = submesh(self.fine, dimension, children(origin.entities))
        made, entities = origin_of(fine), self.coarse.topology.index_map(dimension)
        assert made is not None
        own = np.arange(len(origin.entities), dtype=np.int32)
        local = np.full(entities.size_local + entities.num_ghosts, -1, np.int32)
        local[origin.entities] = own
        numbers = np.append(coarse.topology.index_map(dimension).local_to_global(own), -1)
        if not origin.is_facets:
            cells = made.entities[: cell_count(fine)]
            parents = self.from_parents(numbers[local[: cell_count(self.coarse)]])[cells]
            return Refinement(coarse, fine, parents, self._ways[self._way[cells]])

        on_sides, count = local[facets_of_cells(self.coarse)], coarse.ufl_cell().num_vertices
        vertices, chosen = np.zeros((*on_sides.shape, count), np.int8), np.nonzero(on_sides >= 0)
        vertices[chosen] = _vertices_in(coarse, on_sides[chosen], self.coarse, chosen[0])
        cells, sides = sides_of(self.fine, made.entities[: cell_count(fine)])
        within = cells, self._facets_within[self._way[cells], sides]
        # Both facets are described in the reference coordinates of the coarse cell.
        outer = np.asarray(basix.geometry(self.coarse.basix_cell()))[
            self.from_parents(vertices)[within]
        ]
        among = _vertices_in(fine, np.arange(len(cells)), self.fine, cells)
        inner = np.take_along_axis(self._ways[self._way[cells]], among[..., None], axis=1)
        axes = outer[:, 1 : dimension + 1] - outer[:, :1]
        corners = np.linalg.solve(axes @ axes.mT, axes @ (inner - outer[:, :1]).mT).mT
        return Refinement(
            coarse, fine, self.from_parents(numbers[on_sides])[within], corners.round(13)
        )

    @cached_property
    def _facets_within(self) -> NDArray[np.intp]:
        """For each way and each facet of the child, the parent's facet that holds it, or −1."""
        cell = self.fine.basix_cell()
        vertices, facets = basix.geometry(cell), np.array(basix.topology(cell)[-2])
        weights = basix.create_element(basix.ElementFamily.P, cell, 1)
        shares = weights.tabulate(0, self._ways.reshape(-1, vertices.shape[1]))[0, :, :, 0]
        is_on = shares[:, facets].sum(axis=2) > 1 - 1e-9
        is_within = is_on.reshape(-1, len(vertices), len(facets))[:, facets].all(axis=2)
        return np.where(is_within.any(axis=2), is_within.argmax(axis=2), -1)


def _shared_out(
    coarse: Mesh,
    cells: Indices,
    nodes: Array,
    places: Array,
    parents: NDArray[np.integer],
    corners: Array,
) -> Refinement:
    """The refinement whose fine cells are shared evenly among the ranks.

    Args:
        cells, nodes, places: The new cells that this rank has made, as for `partitioned_mesh`.
        parents: The local index of the parent of each of those.
        corners: The reference coordinates of their vertices in the parent.
    """
    comm, element = coarse.comm, coarse.ufl_domain().ufl_coordinate_element()
    fine = partitioned_mesh(comm, element, cells, nodes, places)
    inherit(coarse, fine)
    made = RowFetcher(comm, len(cells), fine.topology.original_cell_index)
    first = coarse.topology.index_map(coarse.topology.dim).local_range[0]
    return Refinement(coarse, fine, made(first + parents.astype(np.int64)), made(corners))


def _vertices_in(
    facets: Mesh, chosen: NDArray[np.integer], mesh: Mesh, cells: NDArray[np.integer]
) -> NDArray[np.intp]:
    """Which vertices of their cells in a mesh are those of some cells of a submesh of facets."""
    own, theirs = (
        each.geometry.x[each.geometry.dofmaps[0][rows, : each.ufl_cell().num_vertices]]
        for each, rows in ((facets, chosen), (mesh, cells))
    )
    return np.linalg.norm(own[:, :, None] - theirs[:, None], axis=-1).argmin(axis=2)


def cell_count(mesh: Mesh) -> int:
    """The number of cells that this rank owns."""
    return mesh.topology.index_map(mesh.topology.dim).size_local


def facets_of_cells(mesh: Mesh) -> Entities:
    """The local facets of each owned cell, of shape (cells, facets of a cell). Collective."""
    dimension = mesh.topology.dim
    mesh.topology.create_connectivity(dimension - 1, dimension)
    links = mesh.topology.connectivity(dimension, dimension - 1).array
    return links.reshape(-1, mesh.ufl_cell().num_facets)[: cell_count(mesh)]


def can_bisect(mesh: Mesh) -> bool:
    """Whether the mesh can be refined locally, which needs straight simplices."""
    return mesh.ufl_cell().is_simplex and mesh.geometry.cmaps[0].degree == 1


def subdivided(mesh: Mesh, parts: int = 2) -> Refinement:
    """Cut every edge into equal parts. Collective."""
    geometry = mesh.ufl_domain().ufl_coordinate_element().basix_element
    (patterns, of_cell), count = _patterns(mesh, parts), cell_count(mesh)
    straight = basix.create_element(basix.ElementFamily.P, geometry.cell_type, 1)
    points = straight.tabulate(0, geometry.points)[0, :, :, 0] @ patterns

    # The children's nodes are those of a higher degree, so such a space numbers them on all ranks.
    shape, spacing = mesh.topology.cell_name(), basix.LagrangeVariant.equispaced
    numbering = basix.ufl.element("P", shape, parts * geometry.degree, spacing)
    dofmap = fem.functionspace(mesh, numbering).dofmap
    places = numbering.basix_element.points
    among = KDTree(places).query(points)[1].reshape(len(patterns), -1)
    local = np.take_along_axis(dofmap.list, among[of_cell], axis=1)
    nodes = np.empty((dofmap.index_map.size_local + dofmap.index_map.num_ghosts, mesh.geometry.dim))
    old = mesh.geometry.x[mesh.geometry.dofmaps[0], : mesh.geometry.dim]
    nodes[dofmap.list] = geometry.tabulate(0, places)[0, :, :, 0] @ old
    local = local[:count].reshape(-1, geometry.dim)
    return _shared_out(
        mesh,
        dofmap.index_map.local_to_global(local.ravel()).reshape(local.shape),
        nodes[: dofmap.index_map.size_local],
        nodes[local].mean(axis=1),
        np.repeat(np.arange(count), patterns.shape[1]),
        patterns[of_cell[:count]].reshape(-1, *patterns.shape[2:]),
    )


def bisected(mesh: Mesh, halved: Entities, cut_once: Entities | None = None) -> Refinement:
    """Refine some straight simplices, and as many others as keep the mesh conforming. Collective.

    The longest edge of a cell is always cut first, so repeated refinement keeps the angles.

    Args:
        halved: The local cells of which every edge is cut.
        cut_once: Those of which only the longest must be.
    """
    topology, dimension = mesh.topology, mesh.topology.dim
    topology.create_entities(1)
    topology.create_connectivity(dimension, 1)
    pairs = np.array(basix.topology(mesh.basix_cell())[1])
    of_cells = topology.connectivity(dimension, 1).array.reshape(-1, len(pairs))
    cut_once = halved[:0] if cut_once is None else cut_once
    ends = mesh.geometry.x[mesh.geometry.dofmaps[0][cut_once][:, pairs]]
    longest = np.linalg.norm(ends[:, :, 1] - ends[:, :, 0], axis=2).argmax(axis=1)
    edges = np.union1d(of_cells[halved], of_cells[cut_once, longest]).astype(np.int32)
    made, parents, _ = dolfinx.mesh.refine(mesh, edges, partitioner=None)
    count, numbers = cell_count(made), made.geometry.index_map()
    # The parents are listed in the order in which the children were made.
    first = made.comm.scan(count) - count
    parents = parents[made.topology.original_cell_index[:count] - first]
    local = made.geometry.dofmaps[0][:count]
    old = mesh.geometry.x[mesh.geometry.dofmaps[0][parents], : mesh.geometry.dim]
    new = made.geometry.x[local, : mesh.geometry.dim]
    sides, offsets = (old[:, 1:] - old[:, :1]).mT, (new - old[:, :1]).mT
    if mesh.geometry.dim > dimension:
        tangents, sides = np.linalg.qr(sides)
        offsets = tangents.mT @ offsets
    corners = np.linalg.solve(sides, offsets).mT
    return _shared_out(
        mesh,
        numbers.local_to_global(local.ravel()).reshape(local.shape),
        made.geometry.x[: numbers.size_local, : mesh.geometry.dim],
        new.mean(axis=1),
        parents,
        np.round(2 * corners) / 2,
    )


def kuhn_simplices(dimension: int) -> Array:
    """The simplices that fill the unit cube along its diagonal: (simplices, vertices, axes)."""
    steps = np.eye(dimension)[list(itertools.permutations(range(dimension)))]
    return np.pad(steps.cumsum(axis=1), [(0, 0), (1, 0), (0, 0)])


def _patterns(mesh: Mesh, parts: int) -> tuple[Array, NDArray[np.intp]]:
    """The ways to cut a cell, each as for `_subdivision`, and the one for each local cell."""
    pattern, nodes = _subdivision(mesh, parts), mesh.geometry.dofmaps[0]
    if mesh.basix_cell() != basix.CellType.tetrahedron:
        return pattern[None], np.zeros(len(nodes), np.intp)
    # Every child repeats the three edges of a path through the vertices. The shortest path keeps
    # the shape of the cell, whereas another turns a flat cell into slivers, which gain no accuracy.
    paths = np.array([each for each in itertools.permutations(range(4)) if each[0] < each[-1]])
    vertices = mesh.geometry.x[nodes[:, :4]]
    squares = ((vertices[:, :, None] - vertices[:, None]) ** 2).sum(axis=-1)
    corners = np.asarray(basix.geometry(mesh.basix_cell()))[paths][:, None]
    patterns = corners[:, :, :1] + pattern @ (corners[:, :, 1:] - corners[:, :, :1])
    return patterns, squares[:, paths[:, :-1], paths[:, 1:]].sum(axis=-1).argmin(axis=1)


def _subdivision(mesh: Mesh, parts: int) -> Array:
    """The reference coordinates of the corners of a cell's children: (children, vertices, axes)."""
    dimension = mesh.topology.dim
    origins = np.array(list(np.ndindex(*[parts] * dimension)))[:, None]
    if not mesh.ufl_cell().is_simplex:
        return (origins + basix.geometry(mesh.basix_cell())) / parts
    # Freudenthal's children are the Kuhn simplices of a finer grid that lie in one of the cube's.
    children = (origins[:, None] + kuhn_simplices(dimension)).reshape(-1, dimension + 1, dimension)
    children = -np.diff(children, append=0, axis=2)
    return children[(children >= 0).all(axis=(1, 2))] / parts
