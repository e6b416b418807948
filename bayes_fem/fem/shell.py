"""Functions on the nodal values of a space as PETSc matrices."""

from collections.abc import Callable

from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.fem.assembly import FreeNodes
from bayes_fem.linalg.matrix import Array

type Map = Callable[[Array], Array]


def shell(
    comm: MPI.Intracomm, local_size: int, apply: Map, transposed: Map | None = None
) -> PETSc.Mat:
    """It is symmetric unless its transpose is given."""
    layout = (local_size, comm.allreduce(local_size))
    matrix = PETSc.Mat().createPython(
        (layout, layout), _Shell(apply, transposed or apply), comm=comm
    )
    matrix.setOption(PETSc.Mat.Option.SYMMETRIC, transposed is None)
    matrix.setUp()
    return matrix


def on_all_nodes(nodes: FreeNodes, action: Map, pinned_diagonal: float) -> Map:
    """Extend a map on the unknowns, by a multiple of the identity on the other nodes."""

    def apply(values: Array) -> Array:
        image = pinned_diagonal * values
        image[nodes.owned] = action(values[nodes.owned])
        return image

    return apply


class _Shell:
    def __init__(self, apply: Map, transposed: Map) -> None:
        self._apply, self._transposed = apply, transposed

    def mult(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        y.array_w[:] = self._apply(x.array_r)

    def multTranspose(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        y.array_w[:] = self._transposed(x.array_r)
