"""The boundary of a mesh as flat, oriented panels: points, segments or triangles."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import basix
import numpy as np
from dolfinx.mesh import Mesh

from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.linalg.matrix import Array

_SHAPES = "interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"
_DIVISIONS_OF_CURVES = 8


@dataclass(frozen=True)
class Boundary:
    """A mesh's boundary facets, each cut into the same number of panels.

    Attributes:
        corners: Of shape (facets, corners of a facet, dimension).
        panels: Of shape (facets, panels of a facet, dimension vertices, dimension).
        outward: For each facet, 1 if `normals_of` its panels point out of its cell, or else −1.
        depths: For each facet, how thick its cell is at right angles to it.
    """

    corners: Array
    panels: Array
    outward: Array
    depths: Array

    @classmethod
    def of(cls, mesh: Mesh, origin: Array, divisions: int) -> Self:
        """This rank's part, measured from `origin`, with edges cut in `divisions`. Collective."""
        topology, dim = mesh.topology, mesh.topology.dim
        facets = boundary_facets(mesh)
        cells_of = topology.connectivity(dim - 1, dim)
        cells = cells_of.array[cells_of.offsets[facets]]
        element = mesh.ufl_domain().ufl_coordinate_element().basix_element
        loops, vertices = facet_loops(element.cell_type), basix.geometry(element.cell_type)
        facets_of = topology.connectivity(dim, dim - 1).array.reshape(-1, len(loops))
        sides = (facets_of[cells] == facets[:, None]).argmax(axis=1)
        gradients = element.tabulate(1, vertices.mean(axis=0)[None])[1:, 0, :, 0]

        def on_side(side: int) -> "Boundary":
            (loop, is_outward), chosen = loops[side], sides == side
            nodes = mesh.geometry.x[mesh.geometry.dofmaps[0][cells[chosen]], :dim] - origin
            reference = _reference_panels(vertices[loop], divisions)
            weights = basis_at(element, reference.reshape(-1, dim))
            panels = (weights @ nodes).reshape(len(nodes), *reference.shape)
            jacobians = gradients @ nodes
            volumes = np.linalg.det(jacobians)
            areas = np.linalg.norm(normals_of(panels).sum(axis=1), axis=1)
            areas /= np.linalg.norm(normals_of(reference).sum(axis=0))
            depths = np.abs(volumes) / np.maximum(areas, np.finfo(float).tiny)
            outward = np.sign(volumes) * (1 if is_outward else -1)
            return cls(nodes[:, loop], panels, outward, depths)

        return cls.joined([on_side(side) for side in range(len(loops))])

    @classmethod
    def joined(cls, parts: "list[Boundary]") -> Self:
        """All the facets of some parts, sorted by place, and so alike on any number of ranks."""
        arrays = [np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)]
        corners, _, outward, _ = arrays
        order = np.lexsort([outward, *corners[:, 0].T, *corners.mean(axis=1).T])
        return cls(*(array[order] for array in arrays))

    @cached_property
    def normals(self) -> Array:
        """The outward unit normals, of shape (facets, panels of a facet, dimension)."""
        normals = normals_of(self.panels) * self.outward[:, None, None]
        lengths = np.linalg.norm(normals, axis=-1, keepdims=True)
        return normals / np.maximum(lengths, np.finfo(float).tiny)


def has_panels(mesh: Mesh) -> bool:
    """Whether `Boundary` can describe the mesh: it fills its space, with facets of one shape."""
    return mesh.geometry.dim == mesh.topology.dim and mesh.topology.cell_name() in _SHAPES


def distance_to_boundary(mesh: Mesh, point: Array) -> tuple[float, float]:
    """A point's distance from the boundary, and the depth of the nearest cell. Collective."""
    divisions = 1 if mesh.geometry.cmaps[0].degree == 1 else _DIVISIONS_OF_CURVES
    boundary, dim = Boundary.of(mesh, point, divisions), mesh.geometry.dim
    starts = boundary.panels
    edges = np.roll(starts, -1, axis=2) - starts
    squares = np.maximum(np.vecdot(edges, edges), np.finfo(float).tiny)
    shares = np.clip(-np.vecdot(starts, edges) / squares, 0, 1)
    distances = np.linalg.norm(starts + shares[..., None] * edges, axis=-1).min(axis=2)
    if dim == 3:
        turns = np.vecdot(np.cross(starts, edges), boundary.normals[:, :, None])
        is_over = (turns > 0).all(axis=2) | (turns < 0).all(axis=2)
        heights = np.abs(np.vecdot(starts[:, :, 0], boundary.normals))
        distances = np.where(is_over, heights, distances)
    nearest = zip(distances.min(axis=1).tolist(), boundary.depths.tolist(), strict=True)
    return min(mesh.comm.allgather(min(nearest, default=(np.inf, 0.0))))


def basis_at(element: basix.finite_element.FiniteElement, points: Array) -> Array:
    """The basis functions at reference points, a row for each point.

    Zeros and ones are exact, so that neighbouring cells agree on a node that they share.
    """
    values = element.tabulate(0, points)[0, :, :, 0]
    return np.where(np.abs(values - values.round()) < 1e-13, values.round(), values)


def normals_of(panels: Array) -> Array:
    """A normal of each panel, of a length in proportion to its area; vertices are on axis −2."""
    edges = panels[..., 1:, :] - panels[..., :1, :]
    if panels.shape[-1] == 1:
        return np.ones_like(panels[..., 0, :])
    if panels.shape[-1] == 2:
        return edges[..., 0, ::-1] * [1, -1]
    return np.cross(edges[..., 0, :], edges[..., 1, :])


def facet_loops(cell_type: basix.CellType) -> list[tuple[list[int], bool]]:
    """Each reference facet's vertices in order around it, and whether its normal points out."""
    vertices = np.asarray(basix.geometry(cell_type))
    dim, loops = vertices.shape[1], []
    for facet in basix.topology(cell_type)[dim - 1]:
        loop = [facet[i] for i in (0, 1, 3, 2)] if len(facet) == 4 else list(facet)
        from_centre = vertices[loop[0]] - vertices.mean(axis=0)
        loops.append((loop, bool(normals_of(vertices[loop[:dim]]) @ from_centre > 0)))
    return loops


def _reference_panels(loop: Array, divisions: int) -> Array:
    """Panels that tile the facet with the corners `loop`, and turn the same way."""
    if len(loop) == 1:
        return loop[None]
    if len(loop) == 2:
        steps = [[[i], [i + 1]] for i in range(divisions)]
        return loop[0] + np.array(steps) @ (loop[1:] - loop[0]) / divisions
    squares = np.array(list(np.ndindex(divisions, divisions)))[:, None]
    if len(loop) == 3:
        below = squares[squares.sum(axis=(1, 2)) < divisions] + [[0, 0], [1, 0], [0, 1]]
        above = squares[squares.sum(axis=(1, 2)) < divisions - 1] + [[1, 0], [1, 1], [0, 1]]
        lattice = np.concatenate([below, above])
    elif divisions == 1:
        lattice = np.array([[[0, 0], [1, 0], [1, 1]], [[0, 0], [1, 1], [0, 1]]])
    else:
        # Cut through their centres, warped faces that lie close together stay parallel.
        around = [[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]
        quarters = [squares + np.array([around[i], around[i + 1], [0.5, 0.5]]) for i in range(4)]
        lattice = np.concatenate(quarters)
    return loop[0] + lattice @ (loop[[1, -1]] - loop[0]) / divisions
