"""Functions of A0 in its own orthonormal eigenbasis, where duals are vectors."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, gmres

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol, split_power
from bayes_fem.spectral.multiplier import SineMultiplier


class DiagonalPencil:
    """The `Pencil` of a Laplacian in its own orthonormal eigenbasis, from its eigenvalues."""

    def __init__(self, eigenvalues: Array) -> None:
        self.eigenvalues, self.size = eigenvalues, len(eigenvalues)
        self.lowest = float(eigenvalues.min())
        self.highest = max(float(eigenvalues.max()), 4 * self.lowest)

    def with_reaction(self, reaction: SineMultiplier) -> "ReactionPencil":
        return ReactionPencil(self.eigenvalues, reaction)

    def smoothed_norm(self, duals: Array, cutoff: float) -> float:
        return float(np.linalg.norm(duals * (cutoff / (cutoff + self.eigenvalues))))

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        of_duals: bool = False,
    ) -> Callable[[Array], Array]:
        values = symbol(self.eigenvalues)
        return lambda vectors: values * vectors

    def matrix_function(
        self, symbol: Symbol, crossover: float, options: SolverOptions
    ) -> "DiagonalMatrixFunction":
        return DiagonalMatrixFunction(symbol(self.eigenvalues))


class DiagonalMatrixFunction:
    """A `MatrixFunction` with these values, of shape (outputs, inputs, modes). It is exact."""

    rounding_error = 0.0

    def __init__(self, values: Array) -> None:
        self._values = values

    def __call__(self, duals: Array, atol: float) -> Array:
        return np.einsum("oik,ick->ock", self._values, duals)


class ReactionPencil(DiagonalPencil):
    """A0 plus a field's excess over its minimum. Only scalar functions are taken of it."""

    def __init__(self, eigenvalues: Array, field: SineMultiplier) -> None:
        super().__init__(eigenvalues)
        self.highest += field.maximum - field.minimum
        self._diagonal, self._deviation = eigenvalues + field.mean - field.minimum, field.deviation

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        of_duals: bool = False,
    ) -> Callable[[Array], Array]:
        whole, fractions = split_power(
            symbol, order, shift, lambda: (self.lowest, self.highest), options.rtol
        )
        rtol = max(options.rtol * 1e-3, 1e-13)

        def apply(vectors: Array) -> Array:
            for _ in range(whole):
                vectors = (self._diagonal + shift) * vectors + self._deviation(vectors)
            for _ in range(-whole):
                vectors = self._solve(shift, vectors, rtol)
            terms = zip(fractions.shifts, fractions.residues[:, 0], strict=True)
            return sum(
                ((residue * self._solve(pole, vectors, rtol)).real for pole, residue in terms),
                start=fractions.constant * vectors,
            )

        return apply

    def _solve(self, shift: complex, duals: Array, rtol: float) -> NDArray:
        diagonal = self._diagonal + (shift if shift.imag else shift.real)

        def scaled(flat: NDArray) -> NDArray:
            x = flat.reshape(duals.shape)
            product = self._deviation(x.real)
            product = product + 1j * self._deviation(x.imag) if shift.imag else product
            return (x + product / diagonal).ravel()

        operator = LinearOperator((duals.size, duals.size), scaled, dtype=diagonal.dtype)
        solution, failed = gmres(
            operator, (duals / diagonal).ravel(), rtol=rtol, restart=50, maxiter=40
        )
        if failed:
            raise ConvergenceError("the solve with A0 + q in the sine basis did not converge")
        return solution.reshape(duals.shape)
