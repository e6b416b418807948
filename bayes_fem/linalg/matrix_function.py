"""A small matrix of functions of A0, applied by shifted solves at poles that they share."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.linalg.matrix import Array, gram
from bayes_fem.linalg.rational import PartialFractions, Symbol, fit, sample_points
from bayes_fem.linalg.shifts import ShiftedSolves

# Scaled by the mass matrix's diagonal alone, a rough load may seem this much smaller than it is.
_LUMPING_ERROR = 2.0
# Partial fractions cancel, so they cannot match a function to less than this share of its peak.
_ROUNDING = 3e-13


class Spectrum(Protocol):
    """What a `MatrixFunction` needs of a `SparsePencil`, which documents these members."""

    comm: MPI.Intracomm
    root_volumes: Array

    @property
    def lowest(self) -> float: ...

    @property
    def highest(self) -> float: ...

    def smoothed_gram(self, loads: Array, knee: float) -> Array: ...

    def solve_mass(self, loads: Array, rtol: float) -> Array: ...


class MatrixFunction:
    """From loads of shape (inputs, columns, nodes) to vectors of shape (outputs, columns, nodes).

    `symbol` maps eigenvalues to values of shape (outputs, inputs, eigenvalues). The functions
    change their behaviour near the eigenvalue `knee`, and mostly decay beyond it. `make_bank` gives
    shifted solves whose rounding errors stay below a given share.

    Attributes:
        rounding_error: What rounding may have added to the error of the last result.
    """

    def __init__(
        self,
        pencil: Spectrum,
        symbol: Symbol,
        knee: float,
        make_bank: Callable[[float], ShiftedSolves],
    ) -> None:
        self._pencil, self._knee, self._make_bank = pencil, knee, make_bank
        self._mu = sample_points(pencil.lowest, pencil.highest)
        self._values = symbol(self._mu)
        self._smoothing = knee / (knee + self._mu)
        # Short waves may be far larger in the input than its smoothed norm says, so the error must
        # fall beyond the knee, unless the function itself does not.
        sizes = np.abs(self._values)
        below_knee = sizes[..., self._mu <= max(knee, self._mu[0])].max(axis=-1, keepdims=True)
        self._envelope = np.maximum(self._smoothing, sizes / (below_knee + 1e-300))
        self.rounding_error = 0.0
        self._fits: dict[int, tuple[PartialFractions, ShiftedSolves]] = {}

    def __call__(self, loads: Array, atol: float) -> Array:
        """Apply it with an error of about `atol` in the L² norm of the whole result."""
        pencil, (outputs, inputs, _) = self._pencil, self._values.shape
        result = np.zeros((outputs, *loads.shape[1:]))
        smoothed = pencil.smoothed_gram(loads, self._knee)
        self.rounding_error = _ROUNDING * np.abs(self._values).max() * np.trace(smoothed) ** 0.5
        if not smoothed.any():
            return result
        whole = _LUMPING_ERROR**2 * gram(pencil.comm, loads / pencil.root_volumes)
        fractions, bank = self._fit(atol / math.sqrt(np.trace(smoothed)))
        # Most solves end well within their share, and errors at distant poles are orthogonal.
        share = 2 * atol / math.sqrt(len(fractions.shifts) * min(outputs, inputs) + 4)
        for shift, residue in zip(
            [math.inf, *fractions.shifts], [fractions.constant, *fractions.residues], strict=True
        ):
            matrix = (residue if shift.imag else residue.real).reshape(outputs, inputs)
            for weights, size in self._directions(shift, matrix, smoothed, whole):
                if size < share / 2:
                    continue
                load = np.tensordot(weights.conj() @ matrix, loads, 1)
                solution = (
                    pencil.solve_mass(load, max(share / size / 4, 1e-14))
                    if shift == math.inf
                    else bank.solve(shift, load, atol=share)
                )
                for output, weight in zip(result, weights, strict=True):
                    output += (weight * solution).real
        return result

    def _directions(
        self, shift: complex, residue: NDArray, smoothed: Array, whole: Array
    ) -> Iterator[tuple[NDArray, float]]:
        """Orthogonal mixtures of the outputs, each of which takes one solve, and bounds on them.

        They are the principal axes of this pole's term for these loads, so that few are large.
        """
        gains = np.ones(len(self._mu)) if shift == math.inf else np.abs(1 / (self._mu + shift))
        bounds = (gains / self._smoothing).max() ** 2 * smoothed, gains.max() ** 2 * whole
        squares, axes = np.linalg.eigh(min(bounds, key=np.trace))
        # From the Gram matrix itself, sizes below 1e-8 of the largest would be rounding error.
        root = axes * np.sqrt(np.maximum(squares, 1e-15 * squares.max()))
        mixtures, sizes, _ = np.linalg.svd(residue @ root, full_matrices=False)
        return zip(mixtures.T, sizes, strict=True)

    def _fit(self, tolerance: float) -> tuple[PartialFractions, ShiftedSolves]:
        digits = math.ceil(-math.log10(tolerance))
        for known, (fractions, bank) in self._fits.items():
            # Fewer poles pay for a new fit, but not for new factorisations.
            if known >= digits and (bank.keeps_factors or known <= digits + 1):
                return fractions, bank
        values = self._values.reshape(-1, len(self._mu))
        rounding = _ROUNDING * np.abs(values).max(axis=1, keepdims=True)
        allowed = np.maximum(10.0**-digits * self._envelope.reshape(values.shape), rounding)
        fractions = fit(self._mu, values, allowed)
        self._fits[digits] = fractions, self._make_bank(10.0**-digits)
        return self._fits[digits]
