"""Sparse LU factors on one rank that solve for many right-hand sides at once.

The fronts of a 2D mesh are small, and MUMPS spends most of a block solve on moving them about.
Here the rows of the factors are sorted into levels that do not depend on each other, so that a
level is one product of a sparse matrix with the whole block. The last rows, which would each be a
level, are one dense inverse.
"""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array

# The dense part has this many times the root of the number of rows.
_DENSE = 5
# The diagonal is the pivot unless it is below this share of its column.
_PIVOT = 0.01


class Sweeps:
    """The maps A⁻¹ and A⁻¹E, on blocks whose rows are vectors. They keep the precision `kind`.

    Args:
        matrix, other: A and E.
        rtol: The relative error allowed in a solution. Single precision is used if it is enough.

    Raises:
        ConvergenceError: If A is singular, or even double precision misses the tolerance.
    """

    def __init__(self, matrix: sparse.csr_array, other: sparse.csr_array, rtol: float) -> None:
        try:
            lu = splu(matrix.tocsc(), "MMD_AT_PLUS_A", _PIVOT, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise ConvergenceError("the matrix is singular to working precision") from error
        lower, upper = sparse.csr_array(lu.L), sparse.csr_array(lu.U)
        order, ends = _levels(sparse.tril(abs(lower) + abs(upper).T, -1, "csc"))
        lower, upper = (each[order][:, order] for each in (lower, upper))
        self._sources = np.argsort(lu.perm_r)[order]
        self._targets = np.argsort(order)[lu.perm_c]
        self._parts = [slice(*each) for each in pairwise([0, *ends, len(order)])]
        top, pivots = self._parts[-1], upper.diagonal()
        inverse = linalg.solve_triangular(
            upper[top, top].toarray(),
            linalg.lapack.dtrtri(lower[top, top].toarray(), lower=True)[0],
            check_finite=False,
        )
        # The dense inverse stands for all that couples the last rows with each other.
        kept = np.arange(len(order)) < top.start
        lower = sparse.tril(lower, -1, "csr").multiply(kept).tocsr()
        lower.eliminate_zeros()
        upper = sparse.triu(upper, 1, "csr")
        # A smooth solution suffers most from rounding, and a rough one from small pivots.
        probes = np.array([np.ones(len(order)), np.cos(np.arange(len(order)) ** 2.0)])
        exact = lu.solve(other @ probes.T).T
        for kind in (np.float32, np.float64):
            self.kind: DTypeLike = kind
            with np.errstate(all="ignore"):
                self._other, self._inverse = other[self._sources].astype(kind), inverse.astype(kind)
                self._lower = [lower[part].astype(kind) for part in self._parts[1:]]
                self._upper = [upper[part].astype(kind) for part in self._parts[:-1]]
                self._scales = (1 / pivots[:, None]).astype(kind)
                errors = np.linalg.norm(self.solve_product(probes) - exact, axis=1)
            if (errors <= rtol * np.linalg.norm(exact, axis=1)).all():
                return
        raise ConvergenceError("the matrix is too close to singular for an explicit inverse")

    def solve(self, rows: Array) -> Array:
        """A⁻¹ times each row, of any size."""
        sizes = np.abs(rows).max(axis=1, keepdims=True) + 1e-300
        return sizes * self._swept((rows / sizes).astype(self.kind).T[self._sources].copy())

    def solve_product(self, rows: Array) -> Array:
        """A⁻¹E times each row, whose size should be near 1."""
        return self._swept(self._other @ np.ascontiguousarray(rows.T, self.kind))

    def _swept(self, columns: Array) -> Array:
        for part, rows in zip(self._parts[1:], self._lower, strict=True):
            columns[part] -= rows @ columns
        columns[self._parts[-1]] = self._inverse @ columns[self._parts[-1]]
        for part, rows in zip(self._parts[-2::-1], self._upper[::-1], strict=True):
            own = columns[part]
            own -= rows @ columns
            own *= self._scales[part]
        return np.ascontiguousarray(columns[self._targets].T)


def _levels(needs: sparse.csc_array) -> tuple[NDArray[np.intp], list[int]]:
    """An order of the rows, and the end of each level in it, given which rows each one needs."""
    size = needs.shape[0]
    waiting, levels, ends = np.bincount(needs.indices, minlength=size), [], [0]
    while size - ends[-1] > _DENSE * math.sqrt(size):
        levels.append(ready := np.flatnonzero(waiting == 0))
        ends.append(ends[-1] + len(ready))
        waiting -= np.bincount(needs[:, ready].indices, minlength=size)
        waiting[ready] = -1
    return np.concatenate([*levels, np.flatnonzero(waiting >= 0)]), ends[1:]
