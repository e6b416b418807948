"""Functions of A0 in its own orthonormal eigenbasis, where loads are vectors."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, gmres

from bayes_fem.errors import ConvergenceError
from bayes_fem.model.spaces import Symbol
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import split_power
from bayes_fem.spectral.multiplier import SineMultiplier


class DiagonalPencil:
    def __init__(self, eigenvalues: Array) -> None:
        self.eigenvalues, self.size = eigenvalues, len(eigenvalues)
        self.lowest = float(eigenvalues.min())
        self.highest = max(float(eigenvalues.max()), 4 * self.lowest)

    @cached_property
    def root_volumes(self) -> Array:
        return np.ones(self.size)

    def with_reaction(self, reaction: SineMultiplier) -> "ReactionPencil":
        return ReactionPencil(self.eigenvalues, reaction)

    def load(self, vectors: Array) -> Array:
        return vectors.copy()

    unload = whiten = load

    def smoothed_norm(self, loads: Array, knee: float) -> float:
        return float(np.linalg.norm(loads * (knee / (knee + self.eigenvalues))))

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        solves: float,
        of_loads: bool = False,
    ) -> Callable[[Array], Array]:
        values = symbol(self.eigenvalues)
        return lambda vectors: values * vectors

    def matrix_function(
        self, symbol: Symbol, knee: float, options: SolverOptions, solves: float
    ) -> Callable[[Array, float], Array]:
        values = symbol(self.eigenvalues)
        return lambda loads, _: np.einsum("oik,ick->ock", values, loads)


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
        solves: float,
        of_loads: bool = False,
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

    def _solve(self, shift: complex, loads: Array, rtol: float) -> NDArray:
        diagonal = self._diagonal + (shift if shift.imag else shift.real)

        def scaled(flat: NDArray) -> NDArray:
            x = flat.reshape(loads.shape)
            product = self._deviation(x.real)
            product = product + 1j * self._deviation(x.imag) if shift.imag else product
            return (x + product / diagonal).ravel()

        operator = LinearOperator((loads.size, loads.size), scaled, dtype=diagonal.dtype)
        solution, failed = gmres(
            operator, (loads / diagonal).ravel(), rtol=rtol, restart=50, maxiter=40
        )
        if failed:
            raise ConvergenceError("the solve with A0 + q in the sine basis did not converge")
        return solution.reshape(loads.shape)
