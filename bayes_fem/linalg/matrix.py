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

from bayes_fem.errors import InputError

type Array = NDArray[np.float64]
type Map = Callable[[Array], Array]
"""A function from a block of vectors to a block with the same leading axes."""

# PETSc multiplies this many vectors in one pass over a matrix, at half the cost for each.
_BUNDLE = 4
# Past this many rows a rank, copying the vectors into a bundle costs as much as it saves.
_LARGEST_BUNDLED = 300_000

_lasting_communicators: list[tuple[MPI.Intracomm, PETSc.Vec]] = []


def require_real_double_petsc() -> None:
    """Raise `InputError` unless PETSc was built for real numbers in double precision."""
    if np.dtype(PETSc.ScalarType) != np.float64:
        raise InputError(
            f"bayes_fem needs PETSc with real numbers in double precision, but this build has "
            f"{np.dtype(PETSc.ScalarType)}: use ./run, or install petsc=*=real* from conda-forge"
        )


def lasting_communicator(comm: MPI.Intracomm) -> MPI.Intracomm:
    """A duplicate of `comm` that is never freed: one for each group of ranks. Collective.

    In parallel, PETSc frees dropped objects only when asked through their communicator. A mesh's
    communicator is freed with the mesh, so objects that were built on it would stay for ever.
    """
    for known, _ in _lasting_communicators:
        if MPI.Comm.Compare(comm, known) in (MPI.IDENT, MPI.CONGRUENT):
            return known
    lasting = comm.Dup()
    # PETSc frees its own copy of a communicator with the last object on it. Ranks collect their
    # garbage at different times, so without this vector one could wait alone for a new copy.
    _lasting_communicators.append((lasting, PETSc.Vec().create(lasting)))
    return lasting


def free_dropped_objects(comm: MPI.Intracomm) -> None:
    """Free the PETSc objects that Python has dropped, which in parallel stay. Collective."""
    PETSc.garbage_cleanup(comm)


def global_norm(comm: MPI.Comm, values: Array) -> float:
    """The Euclidean norm of all entries on all ranks. Collective."""
    return math.sqrt(comm.allreduce(float(np.vdot(values, values))))


def global_norms(comm: MPI.Comm, block: Array) -> Array:
    """The Euclidean norm of each vector of a block, of shape (..., nodes). Collective."""
    return np.sqrt(comm.allreduce(np.vecdot(block, block)))


def gram(comm: MPI.Comm, blocks: Array) -> Array:
    """The matrix of Euclidean inner products between blocks[i] and blocks[j]. Collective."""
    rows = blocks.reshape(len(blocks), math.prod(blocks.shape[1:]))
    return comm.allreduce(rows @ rows.T)


def as_rows(block: Array) -> Array:
    """Reshape a block from (..., nodes) to (vectors, nodes), even if this rank owns no nodes."""
    return block.reshape(math.prod(block.shape[:-1]), block.shape[-1])


def borrowing_vector(sizes: tuple[int, int], comm: MPI.Intracomm) -> PETSc.Vec:
    """A PETSc vector for use with `placeArray`, of the given (local, global) sizes. Collective.

    Its own array takes no memory until it is written to.
    """
    return PETSc.Vec().createWithArray(np.empty(sizes[0]), sizes, comm=comm)


class Matrix:
    """A distributed PETSc matrix that multiplies blocks of NumPy vectors.

    `matrix @ block` takes the shape (..., this rank's columns) to (..., this rank's rows).
    Everything but `size` and `rows` is collective.

    Attributes:
        petsc: The PETSc matrix, which is shared and not copied.
    """

    rounding = 0.0
    """About the relative error that the rounding of its entries causes in a solution."""

    def __init__(self, petsc: PETSc.Mat, comm: MPI.Intracomm) -> None:
        self.petsc = petsc
        self.comm = comm
        self._image, self._source = (borrowing_vector(sizes, comm) for sizes in petsc.sizes)
        self._bundles: dict[int, tuple[PETSc.Mat, PETSc.Mat]] = {}

    @classmethod
    def from_rows(cls, rows: sparse.csr_array, owned_columns: int, comm: MPI.Intracomm) -> "Matrix":
        """The matrix of which each rank gives its own rows, with columns numbered globally.

        `owned_columns` is the number of entries that this rank owns of a vector to be multiplied.
        """
        rows.sort_indices()
        sizes = (rows.shape[0], PETSc.DECIDE), (owned_columns, rows.shape[1])
        starts, columns = (
            np.asarray(index, PETSc.IntType) for index in (rows.indptr, rows.indices)
        )
        # In serial the matrix can keep the arrays; in parallel it must sort them into two parts.
        create = PETSc.Mat().createAIJWithArrays if comm.size == 1 else PETSc.Mat().createAIJ
        return cls(create(sizes, csr=(starts, columns, rows.data), comm=comm), comm)

    @classmethod
    def from_diagonal(cls, values: Array, comm: MPI.Intracomm) -> "Matrix":
        """The diagonal matrix of which each rank gives its own values."""
        count, first = len(values), comm.scan(len(values)) - len(values)
        entries = values, first + np.arange(count), np.arange(count + 1)
        return cls.from_rows(sparse.csr_array(entries, (count, comm.allreduce(count))), count, comm)

    def scaled(self, rows: Array, columns: Array | None = None) -> "Matrix":
        """A new matrix: diag(rows) times this one, times diag(columns) if those are given."""
        result = self.petsc.copy()
        right, left = result.createVecs()
        left.array_w[:], right.array_w[:] = rows, 1.0 if columns is None else columns
        result.diagonalScale(left, right)
        return Matrix(result, self.comm)

    def __abs__(self) -> "Matrix":
        return Matrix.from_rows(abs(self.rows()), self._source.local_size, self.comm)

    def transposed(self) -> "Matrix":
        """The transpose, as a new matrix."""
        return Matrix(self.petsc.copy().transpose(), self.comm)

    def composed(self, right: "Matrix") -> "Matrix":
        """The product of this matrix and another, as a new matrix."""
        return Matrix(self.petsc.matMult(right.petsc).copy(), self.comm)

    def __add__(self, other: "Matrix") -> "Matrix":
        return Matrix.from_rows(self.rows() + other.rows(), self._source.local_size, self.comm)

    def add(self, weight: float, other: "Matrix") -> None:
        """Add a multiple of a matrix with the same pattern, in place."""
        self.petsc.axpy(weight, other.petsc, PETSc.Mat.Structure.SAME_NONZERO_PATTERN)
        self.__dict__.pop("diagonal", None)

    @property
    def size(self) -> int:
        """The number of rows on all ranks together."""
        return self.petsc.size[0]

    @cached_property
    def diagonal(self) -> Array:
        """This rank's part of the diagonal."""
        return self.petsc.getDiagonal().array_r.copy()

    def rows(self) -> sparse.csr_array:
        """This rank's rows, with columns numbered globally."""
        starts, columns, values = self.petsc.getValuesCSR()
        return sparse.csr_array((values, columns, starts), (len(starts) - 1, self.petsc.size[1]))

    def row_sums(self) -> Array:
        """The sum of each of this rank's rows."""
        return self @ np.ones(self._source.local_size)

    def times(self, block: Array, rtol: float) -> Array:
        """`self @ block`, formed so that rounding changes a solution by a share of at most rtol."""
        return self @ block

    def __matmul__(self, block: Array) -> Array:
        rows = as_rows(block)
        if len(rows) < 2 or not self._suits_bundles:
            return self.times_each(block)
        products = np.empty((len(rows), self._image.local_size))
        for start in range(0, len(rows), _BUNDLE):
            products[start : start + _BUNDLE] = self._times_bundle(rows[start : start + _BUNDLE])
        return products.reshape(*block.shape[:-1], products.shape[1])

    def times_each(self, block: Array) -> Array:
        """`self @ block`, one vector at a time, which every type of PETSc matrix supports."""
        return _each_vector(self.petsc.mult, block, self._source, self._image)

    @cached_property
    def _suits_bundles(self) -> bool:
        # PETSc's product with a dense matrix crashes if a rank owns none of its rows.
        is_spread = np.diff(self.petsc.getOwnershipRangesColumn()).all()
        return bool(is_spread) and self.size <= _LARGEST_BUNDLED * self.comm.size

    def _times_bundle(self, rows: Array) -> Array:
        if len(rows) not in self._bundles:
            sizes = self._source.sizes, (PETSc.DECIDE, len(rows))
            source = PETSc.Mat().createDense(sizes, comm=self.comm)
            source.setUp()
            source.assemble()
            self._bundles[len(rows)] = source, self.petsc.matMult(source)
        source, image = self._bundles[len(rows)]
        source.getDenseArray().T[:] = rows
        return self.petsc.matMult(source, image).getDenseArray(readonly=True).T

    def transposed_times(self, block: Array) -> Array:
        """The product of the transpose with every vector of a block."""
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
