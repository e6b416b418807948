"""Choosing facets, and the sides from which the cells see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dolfinx.mesh import Mesh, entities_to_geometry
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.coefficients import Tag
from bayes_fem.fem.refinement import facets_of_cells
from bayes_fem.fem.submeshes import shared
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together

type Facets = Tag | Sequence[Tag] | Callable[[Array], ArrayLike] | None
"""Facet tags; a function of x that is true at all vertices of boundary facets; None for all."""


@dataclass(frozen=True)
class Sides:
    """Some facets as this rank's own cells see them. A facet inside the mesh has two sides.

    Attributes:
        cells, indices: For each side, its cell and the index of the facet in that cell.
        shares: 1 for a side on the boundary, and 1/2 for the others.
    """

    cells: Entities
    indices: NDArray[np.intp]
    shares: Array


class SideFinder:
    """Gives the `Sides` of local facets, which must include ghosts. Creating it is collective."""

    def __init__(self, mesh: Mesh) -> None:
        self._facets = facets_of_cells(mesh)
        self._outer = shared(mesh, mesh.topology.dim - 1, boundary_facets(mesh))
        self._order = np.argsort(self._facets, axis=None, kind="stable")
        self._sorted = self._facets.ravel()[self._order]

    def __call__(self, facets: Entities) -> Sides:
        first, last = (np.searchsorted(self._sorted, facets, side) for side in ("left", "right"))  # type: ignore[call-overload]
        counts = last - first
        places = np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        cells, indices = np.divmod(np.sort(self._order[places]), self._facets.shape[1])
        is_outer = np.isin(self._facets[cells, indices], self._outer)
        return Sides(cells.astype(np.int32), indices, np.where(is_outer, 1.0, 0.5))


def chosen_facets(space: Any, facets: Facets | Entities) -> Entities:
    """The local facets, with ghosts, that a user means. An array lists local facets. Collective."""
    mesh, dimension = space.mesh, space.dimension - 1
    mesh.topology.create_connectivity(dimension, dimension + 1)
    if facets is None:
        found = boundary_facets(mesh)
    elif callable(facets):
        found = boundary_facets(mesh)
        corners = entities_to_geometry(mesh, dimension, found)
        with failing_together(space.comm):
            places = mesh.geometry.x[corners.ravel()].T
            is_true = space.coefficients.sampled(facets, places, "the choice of facets") != 0
        found = found[is_true.reshape(corners.shape).all(axis=1)]
    elif isinstance(facets, np.ndarray):
        found = facets
    else:
        tags = [facets] if isinstance(facets, int | np.integer | str) else facets
        groups = [space.coefficients.tagged("facet", tag) for tag in tags]
        found = np.concatenate([np.zeros(0, np.int32), *groups])
    if not space.comm.allreduce(len(found)):
        hint = ": a function chooses among those on the boundary, and inner ones need tags"
        raise InputError("no facet has been chosen" + hint * callable(facets))
    return shared(mesh, dimension, found)
