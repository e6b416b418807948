"""Distributed sparse matrices that multiply NumPy arrays.

A vector is the array of the entries that this rank owns, and a block is a stack of vectors along
leading axes. Arrays, unlike PETSc objects, are freed when dropped and use up no communicators.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from petsc4py import PETSc
from scipy import sparse

type Array = NDArray[np.float64]

_lasting_communicators: list[MPI.Intracomm] = []


def lasting_communicator(comm: MPI.Intracomm) -> MPI.Intracomm:
    """A communicator with the ranks of `comm` that outlives it.

    In parallel, PETSc frees dropped objects only when asked through their communicator. That of
    a mesh is gone with the mesh, and whatever was built on it would stay for ever.
    """
    for known in _lasting_communicators:
        if MPI.Comm.Compare(comm, known) in (MPI.IDENT, MPI.CONGRUENT):
            return known
    _lasting_communicators.append(comm.Dup())
    return _lasting_communicators[-1]


def global_norm(comm: MPI.Comm, values: Array) -> float:
    """The Euclidean norm of all entries on all ranks."""
    return math.sqrt(comm.allreduce(float(np.vdot(values, values))))


def global_norms(comm: MPI.Comm, block: Array) -> Array:
    """The Euclidean norm of each vector of a block."""
    return np.sqrt(comm.allreduce(np.vecdot(block, block)))


def as_rows(block: Array) -> Array:
    """View a block with one vector in each row. A rank that owns no entries keeps the count."""
    return block.reshape(math.prod(block.shape[:-1]), block.shape[-1])


class Matrix:
    """A PETSc matrix, with `matrix @ block` for the product with every vector of a block."""

    def __init__(self, petsc: PETSc.Mat, comm: MPI.Intracomm) -> None:
        self.petsc = petsc
        self.comm = comm
        self._source, self._image = petsc.createVecs()

    @classmethod
    def from_rows(cls, rows: sparse.csr_array, owned_columns: int, comm: MPI.Intracomm) -> "Matrix":
        """Build from each rank's own rows, whose columns are numbered globally."""
        rows.sort_indices()
        sizes = (rows.shape[0], PETSc.DECIDE), (owned_columns, rows.shape[1])
        starts, columns = (
            np.asarray(index, PETSc.IntType) for index in (rows.indptr, rows.indices)
        )
        # In serial the matrix can keep the arrays; in parallel it must sort them into two parts.
        create = PETSc.Mat().createAIJWithArrays if comm.size == 1 else PETSc.Mat().createAIJ
        return cls(create(sizes, csr=(starts, columns, rows.data), comm=comm), comm)

    @property
    def size(self) -> int:
        """The number of rows on all ranks together."""
        return self.petsc.size[0]

    @cached_property
    def diagonal(self) -> Array:
        self.petsc.getDiagonal(self._image)
        return self._image.array_r.copy()

    def rows(self) -> sparse.csr_array:
        """This rank's rows, with columns numbered globally."""
        starts, columns, values = self.petsc.getValuesCSR()
        return sparse.csr_array((values, columns, starts), (len(starts) - 1, self.petsc.size[1]))

    def __matmul__(self, block: Array) -> Array:
        return _each_vector(self.petsc.mult, block, self._source, self._image)

    def transposed_times(self, block: Array) -> Array:
        return _each_vector(self.petsc.multTranspose, block, self._image, self._source)


def _each_vector(
    multiply: Callable[[PETSc.Vec, PETSc.Vec], None],
    block: Array,
    source: PETSc.Vec,
    image: PETSc.Vec,
) -> Array:
    block = np.require(block, np.float64, ["C", "W"])
    products = np.empty((*block.shape[:-1], image.local_size))
    for vector, product in zip(as_rows(block), as_rows(products), strict=True):
        source.placeArray(vector)
        image.placeArray(product)
        multiply(source, image)
        source.resetArray()
        image.resetArray()
    return products
