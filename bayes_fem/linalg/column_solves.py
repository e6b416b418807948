"""Multigrid solves for blocks of columns.

A solve is a polynomial in the V-cycle. With a fixed degree, and unlike CG, that is a linear and
symmetric map. So a model of rough solves is a slightly different Gaussian model, not a noisy one.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.coarsening import COARSEST_SIZE
from bayes_fem.linalg.column_matrix import COLUMNS, ColumnMatrix, SmoothingMatrix
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.multigrid import Multigrid

_MOST_ITERATIONS = 100
# The least Ritz value lies a little above the least eigenvalue.
_MARGIN = 0.92


class ColumnLevels:
    """The matrices of a multigrid hierarchy, for solves in one precision. Collective.

    Attributes:
        unit: The factor that brings the entries of the mass matrix near 1, whatever the size of
            the domain. Dual vectors are scaled by it.
        mass: M, in that unit.
        steps: The restriction from each level but the last, and the interpolation to it.
    """

    def __init__(self, grid: Multigrid, kind: type[np.floating]) -> None:
        self.grid, self.kind = grid, kind
        self.unit = grid.mass.size / grid.comm.allreduce(grid.mass.diagonal.sum())
        self.mass = ColumnMatrix.of(grid.mass, kind, self.unit)
        self.steps = [
            (ColumnMatrix.of(step.transposed(), kind), ColumnMatrix.of(step, kind))
            for step in grid.interpolations
        ]


class ColumnSolves:
    """The map scale · (K + reaction + shift M)⁻¹ on dual vectors in columns. All is collective.

    Args:
        scale: About the least eigenvalue of the system, so that the images keep their size.

    Attributes:
        bytes: About the memory that it takes on all ranks together.

    Raises:
        ConvergenceError: If multigrid is a poor solver for this system.
    """

    def __init__(
        self, levels: ColumnLevels, shift: float, scale: float, reaction: Matrix | None = None
    ) -> None:
        grid, comm = levels.grid, levels.grid.comm
        self._comm, self._steps, self._matrices, self._dense = comm, levels.steps, [], None
        self._unit, self._volumes = levels.unit / scale, grid.mass.diagonal
        for level, nodes in enumerate(grid.sizes):
            total = Matrix(grid.projected(grid.stiffness, level).petsc.copy(), comm)
            for weight, matrix in ((shift, grid.mass), (1.0, reaction)):
                if matrix is not None:
                    total.add(weight, grid.projected(matrix, level))
            rows = total.rows() * self._unit
            self._matrices.append(SmoothingMatrix(rows, comm, levels.kind))
            if nodes <= 4 * COARSEST_SIZE:
                first = comm.scan(rows.shape[0]) - rows.shape[0]
                inverse = linalg.inv(np.vstack(comm.allgather(rows.toarray())))
                self._dense = inverse[first : first + rows.shape[0]].astype(levels.kind)
            # Where the mass term dominates, smoothing alone is a good solver.
            if self._dense is not None or shift > grid.resolutions[level][1]:
                break
        self._least = self._least_eigenvalue(grid.sizes[0])
        self.bytes: int = comm.allreduce(sum(20 * each.own.nnz for each in self._matrices))

    def __call__(self, duals: NDArray, rtol: float) -> NDArray:
        """The images of a block, to a share rtol in the energy norm, by a fixed polynomial."""
        return next(solution for solution, _, error in self._iterates(duals) if error <= rtol)

    def solve(self, duals: Array, atol: float, rtol: float) -> Array:
        """The solutions of the plain system for any number of dual vectors, as rows.

        The error of each in the L² norm is about `atol`, plus `rtol` times its size.

        Raises:
            ConvergenceError: If that accuracy is out of reach.
        """
        solutions, volumes = np.empty(duals.shape), self._volumes

        def norms(block: NDArray) -> Array:
            return np.sqrt(self._comm.allreduce(volumes @ np.square(block)))

        for first in range(0, len(duals), COLUMNS):
            rows, block = duals[first : first + COLUMNS], np.zeros((len(volumes), COLUMNS))
            block[:, : len(rows)] = rows.T
            block *= self._unit
            before, due = 1.0, 1.0
            for solution, step, error in islice(self._iterates(block), 4 * _MOST_ITERATIONS):
                # The last step stands for the error before it, and the bound tells the gain since.
                gain, before = error / before, error
                if error <= due:
                    allowed = atol + rtol * norms(solution) + 1e-300
                    if (excess := (2 * gain * norms(step) / allowed).max()) <= 1:
                        break
                    due = 3 * error / excess
            else:
                raise ConvergenceError("the elliptic solves did not converge")
            solutions[first : first + COLUMNS] = solution.T[: len(rows)]
        return solutions

    def _iterates(self, duals: NDArray) -> Iterator[tuple[NDArray, NDArray, float]]:
        """Chebyshev's iterates, each with its last step and a bound on its relative error."""
        centre, radius, matrix = (1 + self._least) / 2, (1 - self._least) / 2, self._matrices[0]
        step = self._cycle(residual := duals)
        step /= centre
        solution, error = step.copy(), (ratio := radius / centre)
        while True:
            yield solution, step, error
            before, ratio = ratio, 1 / (2 * centre / radius - ratio)
            guess = self._cycle(residual := matrix.times(step, -1.0, residual))
            matrix.loops.advance(solution, ratio * before, step, 2 * ratio / radius, guess)
            error *= ratio

    def _least_eigenvalue(self, nodes: int) -> float:
        """That of the cycle times the matrix, from the coefficients of CG. None is above 1."""
        matrix, random = self._matrices[0], np.random.default_rng(self._comm.rank)
        roots = np.sqrt(matrix.own.diagonal())[:, None]
        residual = (2 * random.integers(0, 2, (len(roots), COLUMNS), np.int8) - 1) * roots
        direction = self._cycle(residual)
        first = energy = self._product(direction, residual)
        diagonal: list[float] = []
        beside: list[float] = []
        carried = 0.0
        while energy > 0 and len(diagonal) < _MOST_ITERATIONS:
            image = matrix @ direction
            length = energy / self._product(direction, image)
            residual -= length * image
            guess, before = self._cycle(residual), energy
            energy = self._product(guess, residual)
            diagonal.append(1 / length + carried)
            # A single slow mode would have kept more of the residual than this.
            if abs(energy) < 1e-3 * first / nodes:
                return _MARGIN * float(linalg.eigvalsh_tridiagonal(diagonal, beside)[0])
            beside.append(math.sqrt(abs(energy) / before) / length)
            carried, direction = energy / before / length, guess + energy / before * direction
        raise ConvergenceError("multigrid did not converge on a block of columns")

    def _product(self, left: NDArray, right: NDArray) -> float:
        return self._comm.allreduce(float(np.vdot(left, right)))

    def _cycle(self, rhs: NDArray, level: int = 0) -> NDArray:
        matrix, is_last = self._matrices[level], level + 1 == len(self._matrices)
        if is_last and self._dense is not None:
            return self._dense @ np.vstack(self._comm.allgather(rhs))
        x = matrix.down(rhs)
        if not is_last:
            restrict, prolong = self._steps[level]
            x = prolong.times(self._cycle(restrict @ matrix.residual(x), level + 1), base=x)
        return matrix.up(rhs, x)
