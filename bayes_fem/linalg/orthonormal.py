"""Orthonormalising distributed vectors in an inner product, such as that of a mass matrix.

The inner product is given by `to_duals`, which multiplies a block of vectors by its matrix.
Diagonalising the Gram matrix of the vectors, again and again, is as accurate as a QR
factorisation. It needs no root of that matrix, and the ranks share only the small Gram matrix.
"""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array, Map

# Each pass resolves seven decades of singular values, and one more mends the last.
_MOST_PASSES = 6
_COLUMNS_AT_ONCE, _ROWS_AT_ONCE = 4096, 256


class SVD(NamedTuple):
    """rows = left · diag(values) · right, with falling values. Only `right` is distributed."""

    left: Array
    values: Array
    right: Array


def thin_svd(rows: Array, to_duals: Map, comm: MPI.Comm, rank_tolerance: float = 1e-13) -> SVD:
    """The singular value decomposition of vectors of shape (count, entries). Collective.

    The right singular vectors are orthonormal in the inner product, and overwrite `rows`. Singular
    values below `rank_tolerance` times the largest are taken for rounding errors, and dropped.
    """
    mixing, largest = np.eye(len(rows)), 0.0
    for _ in range(_MOST_PASSES):
        squares, rotation = np.linalg.eigh(_lower_gram(rows, to_duals, comm))
        if not squares.max(initial=0) > 0:
            return SVD(mixing[:, :0], np.zeros(0), rows[:0])
        sizes = np.sqrt(np.maximum(squares, 1e-15 * squares[-1]))
        mixing, largest = mixing @ (rotation * sizes), largest or sizes[-1]
        kept = np.linalg.norm(mixing, axis=0) > rank_tolerance * largest / 10
        mixing, step = mixing[:, kept], (rotation[:, kept] / sizes[kept]).T
        if (sizes[kept] > sizes[-1] / 10).all():
            left, values, turn = np.linalg.svd(mixing, full_matrices=False)
            kept = values > rank_tolerance * largest
            return SVD(left[:, kept], values[kept], _mixed_in_place(turn[kept] @ step, rows))
        rows = _mixed_in_place(step, rows)
    raise ConvergenceError("a set of vectors could not be made orthogonal")


def left_svd(rows: Array, to_duals: Map, comm: MPI.Comm, floor: float = 0.0) -> tuple[Array, Array]:
    """The left singular vectors, and the singular values to five digits or more. Collective.

    It is quicker than `thin_svd`, and may also overwrite `rows`. Errors in the squares of the
    values that are below a `floor` do not count.
    """
    squares, left = np.linalg.eigh(_lower_gram(rows, to_duals, comm))
    if squares[0] > 1e-10 * squares[-1] or floor > 1e-15 * squares[-1]:
        return left, np.sqrt(np.maximum(squares, 0))
    return thin_svd(rows, to_duals, comm)[:2]


def without_components(rows: Array, basis: Array, to_duals: Map, comm: MPI.Comm) -> Array:
    """The vectors less their components along an orthonormal basis. Collective."""
    return rows - comm.allreduce(to_duals(rows) @ basis.T) @ basis


def further_basis(rows: Array, basis: Array, to_duals: Map, comm: MPI.Comm) -> Array:
    """Orthonormal vectors that span what `rows` add to an orthonormal basis. Collective."""
    # Normalising a small remainder magnifies what is left in it of the basis, hence two passes.
    for _ in range(2):
        rest = without_components(rows, basis, to_duals, comm)
        rows = thin_svd(rest, to_duals, comm, rank_tolerance=1e-6).right
    return rows


def _lower_gram(rows: Array, to_duals: Map, comm: MPI.Comm) -> Array:
    """The lower triangle of the Gram matrix, which is all that `eigh` reads."""
    lower = np.zeros((len(rows), len(rows)))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        lower[start:stop, :stop] = to_duals(rows[start:stop]) @ rows[:stop].T
    return comm.allreduce(lower)


def _mixed_in_place(weights: Array, rows: Array) -> Array:
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        some = rows[:, start : start + _COLUMNS_AT_ONCE]
        some[: len(weights)] = weights @ some
    return rows[: len(weights)]
