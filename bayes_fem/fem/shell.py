"""Operators on the unknowns as PETSc matrices on all the nodes of a space."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from petsc4py import PETSc

from bayes_fem.fem.assembly import FreeNodes
from bayes_fem.linalg.matrix import Array


def symmetric_shell(
    nodes: FreeNodes, local_size: int, action: Callable[[Array], Array]
) -> PETSc.Mat:
    """As in DOLFINx's own matrices, the rows and columns of boundary nodes are the identity's."""
    layout = (local_size, nodes.comm.allreduce(local_size))
    matrix = PETSc.Mat().createPython(
        (layout, layout), _Shell(nodes.owned, action), comm=nodes.comm
    )
    matrix.setOption(PETSc.Mat.Option.SYMMETRIC, True)
    matrix.setUp()
    return matrix


class _Shell:
    def __init__(self, free: NDArray[np.intp], action: Callable[[Array], Array]) -> None:
        self._free, self._action = free, action

    def mult(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        values = x.array_r.copy()
        values[self._free] = self._action(values[self._free])
        y.array_w[:] = values

    multTranspose = mult
