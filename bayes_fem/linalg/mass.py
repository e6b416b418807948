"""Powers of a mass matrix, by Chebyshev polynomials.

Scaled by its diagonal, a mass matrix has a condition number that does not depend on the mesh. A
polynomial needs no reductions, works on whole blocks, and is the same on any number of ranks.
"""

from functools import cached_property

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.typing import NDArray
from petsc4py import PETSc

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array, Matrix, as_rows

_BYTES_IN_CACHE = 2**21


class MassPowers:
    """The inverse and the square roots of a mass matrix M. All methods are collective.

    They take a block of shape (..., nodes), and return one of that shape to the relative error
    rtol.

    Args:
        is_diagonal: Whether M is lumped, so that no polynomial is needed.
    """

    def __init__(self, mass: Matrix, is_diagonal: bool) -> None:
        self._mass, self._is_diagonal = mass, is_diagonal
        self._scaling = mass.diagonal**-0.5

    def solve(self, duals: Array, rtol: float) -> Array:
        """M⁻¹ times a block of dual vectors."""
        return self._scaling * self._power(-1, self._scaling * duals, rtol)

    def whiten(self, normals: Array, rtol: float) -> Array:
        """Turn independent standard normals into vectors with the covariance M⁻¹."""
        return self._scaling * self._power(-0.5, normals, rtol)

    def unwhiten(self, vectors: Array, rtol: float) -> Array:
        """Turn vectors with the covariance M⁻¹ into standard normals: the inverse of `whiten`."""
        return self._power(0.5, vectors / self._scaling, rtol)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """A lower and an upper bound on the eigenvalues of M scaled by its diagonal."""
        if self._is_diagonal:
            return 1.0, 1.0
        ksp = PETSc.KSP().create(self._mass.comm)
        ksp.setOperators(self._mass.petsc)
        ksp.setType("cg")
        ksp.pc.setType("jacobi")
        ksp.setNormType(PETSc.KSP.NormType.NATURAL)
        ksp.setComputeSingularValues(True)
        # CG cannot converge this far on a random vector and miss an end of the spectrum.
        ksp.setTolerances(rtol=1e-9, atol=0)
        solution, rhs = self._mass.petsc.createVecs()
        generator = np.random.default_rng(self._mass.comm.rank)
        rhs.array_w[:] = generator.standard_normal(len(self._scaling)) / self._scaling
        ksp.solve(rhs, solution)
        converged, (largest, least) = ksp.is_converged, ksp.computeExtremeSingularValues()
        ksp.destroy()
        if not converged:
            raise ConvergenceError("the mass matrix is singular: the mesh has degenerate cells")
        return 0.9 * least, 1.03 * largest

    @cached_property
    def _doubled(self) -> Matrix:
        """Twice the scaled matrix with its spectrum mapped into [−1, 1]."""
        least, largest = self.bounds
        scaling = self._scaling * np.sqrt(4 / (largest - least))
        matrix = self._mass.scaled(scaling, scaling)
        matrix.petsc.shift(-2 * (largest + least) / (largest - least))
        return matrix

    def _power(self, exponent: float, block: Array, rtol: float) -> Array:
        if self._is_diagonal:
            return block
        root = np.sqrt(self.bounds[1] / self.bounds[0])
        degree = int(np.log(min(rtol, 1) / root) / np.log((root - 1) / (root + 1))) + 1
        series = Chebyshev.interpolate(lambda x: x**exponent, degree, self.bounds).coef
        result = np.empty(block.shape)
        # One vector at a time stays in the processor's cache; many small ones share the overhead.
        rows, results = as_rows(block), as_rows(result)
        step = max(1, _BYTES_IN_CACHE * self._mass.comm.size // (32 * self._mass.size))
        for start in range(0, len(rows), step):
            results[start : start + step] = self._clenshaw(series, rows[start : start + step])
        return result

    def _clenshaw(self, series: NDArray, block: Array) -> Array:
        current, previous = series[-1] * block, np.zeros(block.shape)
        for coefficient in series[-2:0:-1]:
            following = self._doubled @ current
            following -= previous
            following += coefficient * block
            current, previous = following, current
        return self._doubled @ current / 2 - previous + series[0] * block
