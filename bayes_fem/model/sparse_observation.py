"""An observation that is a sparse matrix."""

import copy
import itertools
from functools import cached_property
from typing import Self

import numpy as np
from petsc4py import PETSc
from scipy import sparse

from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField


class SparseObservation(Observation):
    """The readings G z for a sparse matrix G. Creating it is collective.

    Args:
        terms: This rank's term of a sum that is G. It has a row for every reading, and a column
            for every entry of the vectors of the whole space, in the order of the ranks.
        reads_one_cell: Whether each row has only the nodes of one cell.
    """

    is_verified = True

    def __init__(
        self, space: Discretisation, terms: sparse.csr_array, reads_one_cell: bool = False
    ) -> None:
        self.space, comm, self._count = space.whole, space.comm, terms.shape[0]
        ends = np.linspace(0, self._count, comm.size + 1).astype(int)
        if comm.size > 1:
            first, *others = comm.alltoall([terms[a:b] for a, b in itertools.pairwise(ends)])
            terms = sum(others, first)
        terms.sum_duplicates()
        self.owned, self._reads_one_cell = np.arange(*ends[comm.rank :][:2]), reads_one_cell
        self._whole = Matrix.from_rows(terms, self.space.embedding.owned, comm)
        self._on_last_subspace: Self | None = None

    def __len__(self) -> int:
        return self._count

    @cached_property
    def sparse_matrix(self) -> Matrix:
        space = self.space
        if space == space.whole:
            return self._whole
        # On several ranks a product with the embedding takes the square of a row's length.
        whole, comm = self._whole.petsc, space.comm
        free = whole.getOwnershipRangeColumn()[0] + space.embedding.free
        rows, columns = (
            PETSc.IS().createGeneral(each.astype(PETSc.IntType), comm)
            for each in (self.owned, free)
        )
        return Matrix(whole.createSubMatrix(rows, columns), comm)

    @property
    def matrix(self) -> Matrix | None:
        return self.sparse_matrix if self._reads_one_cell else None

    def apply(self, vectors: Array) -> Array:
        return self.sparse_matrix @ vectors

    def apply_adjoint(self, readings: Array) -> Array:
        return self._transpose @ readings

    def apply_to_field(self, field: GivenField) -> Array:
        return self._whole @ self.space.whole.vector(field, "the field")

    def on(self, space: Discretisation) -> Self:
        self.require_space(space)
        if space == self.space:
            return self
        # A search for hyperparameters asks again and again for the same subspace.
        if self._on_last_subspace is None or self._on_last_subspace.space != space:
            moved = copy.copy(self)
            moved.space, moved._on_last_subspace = space, None
            for name in ("sparse_matrix", "_transpose"):
                vars(moved).pop(name, None)
            self._on_last_subspace = moved
        return self._on_last_subspace

    def is_same_as(self, other: Observation) -> bool:
        is_alike = isinstance(other, SparseObservation) and other._whole is self._whole
        return is_alike and other.space == self.space

    @cached_property
    def _transpose(self) -> Matrix:
        """PETSc multiplies a block by a matrix twice as fast as by its transpose."""
        return self.sparse_matrix.transposed()
