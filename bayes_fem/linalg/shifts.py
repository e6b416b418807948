"""Solves with K + shift M for real and complex shifts, in real arithmetic."""

import numpy as np
from numpy.typing import NDArray

from bayes_fem.linalg.coupled import CoupledSystem, Field
from bayes_fem.linalg.matrix import Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions


class ShiftedSolves:
    """Keeps whatever a shift has set up, for the next time it is used."""

    def __init__(
        self, grid: Multigrid, reaction: Matrix | None, options: SolverOptions, factorises: bool
    ) -> None:
        self._grid, self._reaction, self._options = grid, reaction, options
        self.factorises = factorises
        self._systems: dict[complex, CoupledSystem] = {}

    def solve(
        self, shift: complex, loads: NDArray, atol: float = 0.0, rtol: float = 0.0
    ) -> NDArray:
        """Solve for loads of shape (columns, nodes). They may be complex if the shift is."""
        if shift not in self._systems:
            self._systems[shift] = self._system(shift)
        system = self._systems[shift]
        if not shift.imag:
            return system.solve(loads[None], atol, rtol)[0]
        real, imaginary = system.solve(np.array([loads.real, loads.imag]), atol, rtol)
        return real + 1j * imaginary

    def _system(self, shift: complex) -> CoupledSystem:
        coupling = np.array([[shift.real, -shift.imag], [shift.imag, shift.real]])
        count = 2 if shift.imag else 1
        return CoupledSystem(
            self._grid,
            coupling[:count, :count],
            [Field(abs(shift), self._reaction)] * count,
            self._options,
            factorise=self.factorises,
            mixing=np.diag([1.0, -1.0][:count]),
            # With a negative real part the equation has waves, which a coarse solve removes.
            finest_shift=abs(shift) if shift.real < 0 else 0,
        )
