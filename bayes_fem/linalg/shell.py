"""Python functions as PETSc matrices."""

from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Map


def shell(
    comm: MPI.Intracomm, rows: int, columns: int, apply: Map, transposed: Map | None = None
) -> PETSc.Mat:
    """The matrix with so many rows and columns on this rank that `apply` multiplies by. Collective.

    It is symmetric unless the product with its transpose is given too.
    """
    sizes = [(count, comm.allreduce(count)) for count in (rows, columns)]
    matrix = PETSc.Mat().createPython(sizes, _Shell(apply, transposed or apply), comm=comm)
    matrix.setOption(PETSc.Mat.Option.SYMMETRIC, transposed is None)
    matrix.setUp()
    return matrix


def shell_on_subset(embedding: Embedding, action: Map, fixed_diagonal: float) -> PETSc.Mat:
    """A symmetric PETSc matrix on all degrees of freedom, from a map on the free ones. Collective.

    On the Dirichlet degrees of freedom it is `fixed_diagonal` times the identity.
    """

    def apply(values: Array) -> Array:
        image = fixed_diagonal * values
        image[embedding.free] = action(embedding.restrict(values))
        return image

    return shell(embedding.comm, embedding.owned, embedding.owned, apply)


class _Shell:
    def __init__(self, apply: Map, transposed: Map) -> None:
        self._apply, self._transposed = apply, transposed

    def mult(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        y.array_w[:] = self._apply(x.array_r)

    def multTranspose(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        y.array_w[:] = self._transposed(x.array_r)
