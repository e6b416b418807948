"""A falling function of A0 on blocks of columns, to two or three digits."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.column_solves import ColumnLevels, ColumnSolves
from bayes_fem.linalg.matrix import Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.rational import Symbol, sample_points, split_power


@dataclass(frozen=True)
class FallingFunction:
    """A positive symbol of M⁻¹(K + reaction) that behaves like (μ + shift)^order, for order < 0.

    Attributes:
        spectrum: Bounds on the eigenvalues μ.
    """

    symbol: Symbol
    order: float
    shift: float
    grid: Multigrid
    reaction: Matrix | None
    spectrum: tuple[float, float]

    @property
    def factors(self) -> int:
        """The number of approximations whose errors add up in a `ColumnFunction`."""
        return math.ceil(-self.order) + (self.order % 1 > 0)

    def rounding(self, kind: type[np.floating]) -> float:
        """About the relative error that rounding its matrices causes in the long waves."""
        lowest, highest = self.spectrum
        return float(np.finfo(kind).eps) * highest / (lowest + self.shift)


class ColumnFunction:
    """A `FallingFunction` over its `size`, from dual vectors to vectors. All is collective.

    It is a product of maps that are each symmetric, but do not quite commute. So it has a
    `transposed` map, which is its exact transpose.

    Args:
        rtol: The error allowed in the fit.

    Attributes:
        size: About its largest value.
        rtol: The error allowed in the solves of each factor. It starts as that of the fit.

    Raises:
        ConvergenceError: If it takes complex shifts, or multigrid solves poorly.
    """

    def __init__(self, function: FallingFunction, levels: ColumnLevels, rtol: float) -> None:
        (lowest, highest), shift, reaction = function.spectrum, function.shift, function.reaction
        whole, rest = split_power(
            function.symbol, function.order, shift, lambda: function.spectrum, 2 * rtol
        )
        if rest.shifts.imag.any() or (rest.shifts.real + lowest <= 0).any():
            raise ConvergenceError("the function has poles that are not real")
        self._mass, self.rtol, self._count = levels.mass, rtol, -whole
        self._whole = ColumnSolves(levels, shift, shift + lowest, reaction) if whole else None
        mu = sample_points(lowest, highest)
        total = rest(mu)[0]
        self.size = float(total[0] * (shift + lowest) ** whole)
        self._constant = float(rest.constant[0] / total[0])
        terms = list(zip(rest.shifts.real, rest.residues[:, 0].real, strict=True))
        if not whole:
            # Of a dual vector the constant needs a mass solve, for which a far pole stands.
            terms.append((highest / rtol, rest.constant[0] * highest / rtol))
        self._poles = [
            (
                float(residue / (pole + lowest) / total[0]),
                ColumnSolves(levels, pole, pole + lowest, reaction),
                np.abs(residue / (mu + pole) / total).max(),
            )
            for pole, residue in terms
        ]

    def __call__(self, duals: NDArray) -> NDArray:
        if not self._count:
            return self._fractions(duals)
        vectors = self._whole_power(duals)
        return self._fractions(self._mass @ vectors, vectors) if self._poles else vectors

    def transposed(self, duals: NDArray) -> NDArray:
        """The same function with its factors in the other order."""
        if not self._count:
            return self._fractions(duals)
        if self._poles:
            duals = self._mass.times(self._fractions(duals), 1.0, duals, self._constant)
        return self._whole_power(duals)

    def _whole_power(self, duals: NDArray) -> NDArray:
        assert self._whole is not None
        vectors = self._whole(duals, self.rtol)
        for _ in range(self._count - 1):
            vectors = self._whole(self._mass @ vectors, self.rtol)
        return vectors

    def _fractions(self, duals: NDArray, vectors: NDArray | None = None) -> NDArray:
        """The sum over the poles, plus the constant term if the vectors are given too."""
        total = np.zeros_like(duals) if vectors is None else self._constant * vectors
        for weight, solve, share in self._poles:
            total += weight * solve(duals, self.rtol / share)
        return total
