"""Fields of the sine basis as Functions on a regular mesh, which pictures and files need."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

from bayes_fem.model.types import Field

# By dimension: the fewest cells along an axis that look smooth, and the most that a picture shows.
_FEWEST, _MOST_DRAWN = {1: 1000, 2: 120, 3: 20}, {1: 4000, 2: 400, 3: 48}


class SineGrid:
    """Turns the fields of a `SineSpace` into Functions. Nothing here communicates.

    Args:
        is_complete: Have all the nodes of the sine basis, so that no coefficient is lost.
    """

    def __init__(self, space: Any, is_complete: bool) -> None:
        dim, cells = space.dimension, np.add(space.modes, 1)
        cells *= -(-_FEWEST[dim] // cells)
        cells = cells if is_complete else np.minimum(cells, _MOST_DRAWN[dim])
        ends = np.array([space.box.corner, np.add(space.box.corner, space.box.sides)])
        if dim == 1:
            grid = mesh.create_interval(MPI.COMM_SELF, int(cells[0]), ends[:, 0])
        elif dim == 2:
            grid = mesh.create_rectangle(MPI.COMM_SELF, ends, cells, mesh.CellType.quadrilateral)
        else:
            grid = mesh.create_box(MPI.COMM_SELF, ends, cells, mesh.CellType.hexahedron)
        self._V, self._ends = fem.functionspace(grid, ("Lagrange", 1)), ends

    def __call__(self, field: Field) -> fem.Function:
        """The Function with the values of a field at the nodes."""
        function, nodes = fem.Function(self._V), self._V.tabulate_dof_coordinates()
        nodes[:, : self._ends.shape[1]] = nodes[:, : self._ends.shape[1]].clip(*self._ends)
        function.x.array[:] = field(nodes.T)
        return function


def description_of(space: Any) -> Mapping[str, Any] | None:
    """The modes and the box of a `SineSpace`, for JSON; None for any other space."""
    if not hasattr(space, "modes"):
        return None
    corner, sides = (list(map(float, each)) for each in (space.box.corner, space.box.sides))
    return {"modes": list(space.modes), "corner": corner, "sides": sides}
