"""Rough multigrid solves for many right-hand sides at once, as sampling needs them.

Here a block has the shape (nodes, columns). A sparse product then reads each entry of the matrix
once for all columns, and in single precision costs a fraction of PETSc's for each.
"""

import math

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray
from scipy import linalg, sparse

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.coarsening import COARSEST_SIZE
from bayes_fem.linalg.matrix import Matrix
from bayes_fem.linalg.multigrid import Multigrid

# Gauss–Seidel treats every so-manyth row at once, as few of those are neighbours.
_STRIDE = 11
_MOST_ITERATIONS = 200


class ColumnMatrix:
    """A distributed sparse matrix that multiplies blocks of columns. All is collective.

    Args:
        rows: This rank's rows, with columns numbered globally.
        owned: The number of rows that this rank owns of a block to be multiplied.

    Attributes:
        own: The part of this rank's rows that acts on those.
    """

    def __init__(
        self, rows: sparse.csr_array, owned: int, comm: MPI.Intracomm, kind: DTypeLike
    ) -> None:
        edges, rows = np.cumsum([0, *comm.allgather(owned)]), rows.astype(kind)
        first, self._comm, self.own = edges[comm.rank], comm, rows
        if comm.size > 1:
            seen = np.unique(rows.indices)
            ghosts = seen[(seen < first) | (seen >= first + owned)]
            self.own, self._outer = rows[:, first : first + owned], rows[:, ghosts]
            wanted = np.split(ghosts, np.searchsorted(ghosts, edges[1:-1]))
            sent = comm.alltoall(wanted)
            self._sent = np.concatenate(sent) - first
            self._counts = np.array([[len(each) for each in side] for side in (sent, wanted)])

    @classmethod
    def of(cls, matrix: Matrix, kind: DTypeLike, factor: float = 1.0) -> "ColumnMatrix":
        """A multiple of a `Matrix`."""
        return cls(factor * matrix.rows(), matrix.petsc.local_size[1], matrix.comm, kind)

    def __matmul__(self, block: NDArray) -> NDArray:
        product = self.own @ block
        if self._comm.size > 1:
            product += self.from_others(block)
        return product

    def from_others(self, block: NDArray) -> NDArray:
        """What the other ranks' rows of a block add to the product."""
        ghosts = np.empty((self._outer.shape[1], block.shape[1]), block.dtype)
        sent, received = self._counts * block.shape[1]
        self._comm.Alltoallv([block[self._sent], sent], [ghosts, received])
        return self._outer @ ghosts


class _Level:
    """A matrix, and Gauss–Seidel sweeps over each rank's own rows of it."""

    def __init__(self, rows: sparse.csr_array, comm: MPI.Intracomm, kind: DTypeLike) -> None:
        self.matrix, self._comm = ColumnMatrix(rows, rows.shape[0], comm, kind), comm
        own, self._parts = self.matrix.own, [slice(i, None, _STRIDE) for i in range(_STRIDE)]
        self._scales = 1 / own.diagonal()[:, None]
        entries = own.tocoo()
        row, column = entries.coords
        values = -entries.data * self._scales[row, 0]

        def split(is_kept: NDArray) -> list[sparse.csr_array]:
            kept = sparse.csr_array((values[is_kept], (row[is_kept], column[is_kept])), own.shape)
            return [kept[part] for part in self._parts]

        # From zero, a sweep needs only the rows that it has passed.
        self._all, self._earlier = split(row != column), split(column % _STRIDE < row % _STRIDE)

    def down(self, rhs: NDArray) -> tuple[NDArray, NDArray]:
        """A sweep from zero, and the residual that it leaves."""
        x = rhs * self._scales
        for part, rows in zip(self._parts[1:], self._earlier[1:], strict=True):
            x[part] += rows @ x
        residual = self.matrix @ x
        return x, np.subtract(rhs, residual, out=residual)

    def sweep(self, rhs: NDArray, x: NDArray, step: int) -> None:
        """A sweep in place, forward for the step 1 and backward for −1."""
        scaled = (rhs - self.matrix.from_others(x) if self._comm.size > 1 else rhs) * self._scales
        for part, rows in zip(self._parts[::step], self._all[::step], strict=True):
            np.add(scaled[part], rows @ x, out=x[part])


class ColumnSolves:
    """The map σ (K + σM)⁻¹ M on blocks of columns, by CG with V-cycles. All is collective.

    Args:
        shift: σ.
        kind: The precision of the blocks.
    """

    def __init__(self, grid: Multigrid, shift: float, kind: DTypeLike) -> None:
        self._comm, self._levels, self._dense = grid.comm, [], None
        # In this unit the entries of the mass matrix are near 1, whatever the size of the domain.
        unit = grid.mass.size / grid.comm.allreduce(grid.mass.diagonal.sum())
        self._mass, self._steps = ColumnMatrix.of(grid.mass, kind, unit), []
        for level, nodes in enumerate(grid.sizes):
            stiffness, mass = (grid.projected(x, level).rows() for x in (grid.stiffness, grid.mass))
            rows = unit * (stiffness / shift + mass)
            self._levels.append(_Level(rows, grid.comm, kind))
            if nodes <= 4 * COARSEST_SIZE:
                first = grid.comm.scan(rows.shape[0]) - rows.shape[0]
                inverse = linalg.inv(np.vstack(grid.comm.allgather(rows.toarray())))
                self._dense = inverse[first : first + rows.shape[0]].astype(kind)
            # Where the mass term dominates, smoothing alone is a good solver.
            is_last = level + 1 == len(grid.sizes) or shift > grid.resolutions[level][1]
            if is_last or self._dense is not None:
                break
            step = grid.interpolations[level]
            self._steps.append([ColumnMatrix.of(x, kind) for x in (step.transposed(), step)])

    def __call__(self, vectors: NDArray, rtol: float) -> NDArray:
        """The images of a block, whose columns are alike, to a share rtol in the energy norm.

        Raises:
            ConvergenceError: If that accuracy is out of reach.
        """
        residual, matrix = self._mass @ vectors, self._levels[0].matrix
        direction = self._cycle(residual, 0)
        energy = first = self._product(direction, residual)
        solution, rate = np.zeros_like(vectors), 1.0
        for _ in range(_MOST_ITERATIONS):
            image = matrix @ direction
            length = energy / self._product(direction, image)
            solution += length * direction
            # The rate so far predicts the error, which saves the cycle that would confirm it.
            if rate * math.sqrt(abs(energy) / first) <= rtol:
                return solution
            image *= length
            residual -= image
            guess, before = self._cycle(residual, 0), energy
            energy = self._product(guess, residual)
            rate = math.sqrt(abs(energy / before))
            direction *= energy / before
            direction += guess
        raise ConvergenceError("the solves for the variance did not converge")

    def _product(self, left: NDArray, right: NDArray) -> float:
        return self._comm.allreduce(float(np.vdot(left, right)))

    def _cycle(self, rhs: NDArray, index: int) -> NDArray:
        level = self._levels[index]
        if index == len(self._steps) and self._dense is not None:
            return self._dense @ np.vstack(self._comm.allgather(rhs))
        x, residual = level.down(rhs)
        if index < len(self._steps):
            restrict, prolong = self._steps[index]
            x += prolong @ self._cycle(restrict @ residual, index + 1)
        level.sweep(rhs, x, -1)
        return x
