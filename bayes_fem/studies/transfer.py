"""Moving vectors between the spaces on a mesh and on a refinement of it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from dolfinx import fem

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.points import evaluate
from bayes_fem.fem.sensors import Sensors
from bayes_fem.linalg.matrix import Array


class Transfer:
    """Both meshes must cover the same domain; they need not be spread over the ranks alike."""

    def __init__(self, coarse: FiniteElements, fine: FiniteElements) -> None:
        self._fine = fine
        points, self._own = _all_points(fine, fine.nodes.owned)
        self._reader = Sensors(coarse, points)

    def prolong(self, vectors: Array) -> Array:
        """Interpolation, which is exact if the spaces are nested."""
        return self._reader.gathered(self._reader.read(vectors))[..., self._own]

    def restrict(self, loads: Array) -> Array:
        """The transpose of `prolong`."""
        whole = np.concatenate(self._fine.comm.allgather(loads), axis=-1)
        return self._reader.spread(whole[..., self._reader.owned])


def projections(spaces: Sequence[FiniteElements], load: Array) -> list[Array]:
    """The L² projections on ever finer spaces, of the function that has this load on the last.

    They turn white noise on the finest into white noise on each.
    """
    loads = [load]
    for coarse, fine in reversed(list(pairwise(spaces))):
        loads.insert(0, Transfer(coarse, fine).restrict(loads[0]))
    return [space.pencil.unload(each) for space, each in zip(spaces, loads, strict=True)]


def interpolated(function: fem.Function, space: FiniteElements) -> fem.Function:
    """A Function from another mesh of the same domain, with its values on the boundary."""
    result = fem.Function(space.V)
    points, own = _all_points(space, np.arange(len(result.x.array)))
    result.x.array[:] = evaluate(function, points)[own]
    return result


def _all_points(space: FiniteElements, nodes: np.ndarray) -> tuple[Array, slice]:
    """The places of each rank's given nodes, one rank after another, and this rank's part."""
    parts = space.comm.allgather(space.V.tabulate_dof_coordinates()[nodes])
    start = sum(map(len, parts[: space.comm.rank]))
    return np.concatenate(parts), slice(start, start + len(nodes))
