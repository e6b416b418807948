"""Factors, on one rank, of many matrices with one sparsity pattern, which is analysed once."""

import copy
import warnings
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sksparse import cholmod, umfpack

from bayes_fem.linalg.matrix import Array, as_rows

_SYMMETRIC, _STABLE = 1e-13, 1e-11
# The relative error of a solution for each unit of the condition number, with room to spare.
_ERROR_PER_CONDITION = 1e-16


class Analysis:
    """What the matrices on a symmetric pattern share, when only some nodes are solved for."""

    def __init__(self, pattern: sparse.csr_array, nodes: NDArray[np.intp]) -> None:
        places = np.arange(pattern.nnz, dtype=np.int32)
        numbered = sparse.csr_array((places, pattern.indices, pattern.indptr), pattern.shape)
        self._columns = numbered[nodes][:, nodes].tocsc()
        self._places, self._mirrored = self._columns.data, self._columns.tocsr().data
        self._diagonal, self._lengths = self._columns.diagonal(), np.diff(self._columns.indptr)
        self._columns.data = np.broadcast_to(1.0, len(self._places))
        self._probe = np.random.default_rng(0).uniform(0.5, 1.5, len(nodes))
        self._cholesky: Any = None

    def factors(self, entries: Array) -> "Factors | None":
        """Those of the matrix with these entries on the whole pattern; None if they fail."""
        diagonal = entries[self._diagonal]
        scales = self._scales(entries, np.abs(diagonal))
        weights = scales[self._columns.indices] * scales.repeat(self._lengths)
        matrix = copy.copy(self._columns)
        matrix.data = entries[self._places] * weights
        gap = np.abs(matrix.data - entries[self._mirrored] * weights).max()
        # The solvers warn of a nearly singular matrix, which is judged here by what they give.
        with warnings.catch_warnings(action="ignore"):
            try:
                factors = self._factorised(matrix, gap < _SYMMETRIC and diagonal.min() > 0)
                solution = factors.solve(self._probe)
            except (cholmod.CholmodError, umfpack.UMFPACKError):
                return None
        growth = np.abs(solution).max()
        if not np.abs(matrix @ solution - self._probe).max() <= _STABLE * growth:
            return None
        return Factors(factors, scales, _ERROR_PER_CONDITION * growth)

    def _scales(self, entries: Array, diagonal: Array) -> Array:
        """Factors for the rows and the columns that bring the entries to about 1."""
        if diagonal.all():
            return diagonal**-0.5
        # A constraint, such as that on a divergence, takes its scale from what it constrains.
        sizes = copy.copy(self._columns)
        sizes.data = np.abs(entries[self._places])
        scales = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
        coupled = sizes @ scales
        return np.where(diagonal > 0, scales, 1 / np.where(coupled > 0, coupled, 1.0))

    def _factorised(self, matrix: sparse.csc_array, may_be_definite: bool) -> Any:
        if may_be_definite:
            if self._cholesky is None:
                self._cholesky = cholmod.CholeskyFactor(matrix, order="default")
            try:
                factors = self._cholesky.copy()
                factors.factorize(matrix, ldl=False)
                return factors
            except cholmod.CholmodNotPositiveDefiniteError:
                pass
        factors = umfpack.UMFFactor(matrix, control=self._control)
        factors.factorize(matrix)
        return factors

    @cached_property
    def _control(self) -> Any:
        return umfpack.UMFControl(ir_steps=0)


class Factors:
    """Cholesky or LU factors of a scaled matrix.

    Attributes:
        error: About the relative error that rounding may leave in a solution.
    """

    def __init__(self, factors: Any, scales: Array, error: float) -> None:
        self._factors, self._scales, self.error = factors, scales, error

    def solve(self, duals: Array, transposed: bool) -> Array:
        """The solutions for a block of right-hand sides."""
        columns = (as_rows(duals) * self._scales).T
        if isinstance(self._factors, umfpack.UMFFactor):
            found = self._factors.solve(columns, trans="T" if transposed else "N")
        else:
            found = self._factors.solve(columns)
        return (found.T * self._scales).reshape(duals.shape)
