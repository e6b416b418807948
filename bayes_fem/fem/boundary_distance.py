"""The distance of points from the boundary of a mesh."""

import numpy as np
from dolfinx import geometry
from dolfinx.mesh import Mesh, exterior_facet_indices

from bayes_fem.linalg.matrix import Array


def distances_to_boundary(mesh: Mesh, points: Array) -> Array:
    """The distance from each point to the nearest boundary facet, or infinity. Collective.

    All ranks pass the same points, of shape (count, dimension), and get all the distances.
    """
    dim = mesh.topology.dim - 1
    mesh.topology.create_connectivity(dim, dim + 1)
    facets = exterior_facet_indices(mesh.topology)
    places = np.pad(points, [(0, 0), (0, 3 - points.shape[1])])
    boxes = geometry.bb_tree(mesh, dim, entities=facets)
    midpoints = geometry.create_midpoint_tree(mesh, dim, facets)
    squares = np.full(len(points), np.inf)
    if len(facets):
        nearest = geometry.compute_closest_entity(boxes, midpoints, mesh, places)
        squares = geometry.squared_distance(mesh, dim, nearest, places)
    return np.sqrt(mesh.comm.allreduce(squares, op=np.minimum))
