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

# A norm from the mass matrix's diagonal alone may underestimate a rough function by this factor.
_LUMPING_ERROR = 2.0
# Partial fractions cancel, so they cannot match a function to less than this share of its peak.
_ROUNDING = 3e-13


class Spectrum(Protocol):
    """What a `MatrixFunction` needs of the pencil (K, M) of A0. A `SparsePencil` offers it."""

    comm: MPI.Intracomm
    root_volumes: Array

    @property
    def lowest(self) -> float:
        """A lower bound of the eigenvalues of A0."""

    @property
    def highest(self) -> float:
        """An upper bound of the eigenvalues of A0."""

    def smoothed_gram(self, duals: Array, crossover: float) -> Array:
        """The Gram matrix of some inputs' modes below an eigenvalue. Collective."""

    def solve_mass(self, duals: Array, rtol: float) -> Array:
        """M⁻¹ times a block of dual vectors, to the relative error rtol. Collective."""


class MatrixFunction:
    """A small matrix of functions of A0, applied through a rational approximation.

    Args:
        symbol: From eigenvalues to the functions' values, of shape (outputs, inputs, eigenvalues).
        crossover: The eigenvalue near which the functions bend, and beyond which most decay.
        make_solves: Gives shifted solves whose rounding errors stay below a given share.

    Attributes:
        rounding_error: What rounding may have added to the error of the last result.
    """

    def __init__(
        self,
        pencil: Spectrum,
        symbol: Symbol,
        crossover: float,
        make_solves: Callable[[float], ShiftedSolves],
    ) -> None:
        self._pencil, self._crossover, self._make_solves = pencil, crossover, make_solves
        self._mu = sample_points(pencil.lowest, pencil.highest)
        self._values = symbol(self._mu)
        self._smoothing = crossover / (crossover + self._mu)
        # High modes may be far larger in the input than its smoothed norm says, so the error must
        # fall beyond the crossover, unless the function itself does not.
        sizes = np.abs(self._values)
        low_peak = sizes[..., self._mu <= max(crossover, self._mu[0])].max(axis=-1, keepdims=True)
        self._envelope = np.maximum(self._smoothing, sizes / (low_peak + 1e-300))
        self.rounding_error = 0.0
        self._fits: dict[int, tuple[PartialFractions, ShiftedSolves]] = {}

    def __call__(self, duals: Array, atol: float) -> Array:
        """From dual vectors (inputs, columns, nodes) to vectors (outputs, columns, nodes).

        The error is about `atol` in the L² norm of the whole result. Collective.
        """
        pencil, (outputs, inputs, _) = self._pencil, self._values.shape
        result = np.zeros((outputs, *duals.shape[1:]))
        smoothed = pencil.smoothed_gram(duals, self._crossover)
        self.rounding_error = _ROUNDING * np.abs(self._values).max() * np.trace(smoothed) ** 0.5
        if not smoothed.any():
            return result
        whole = _LUMPING_ERROR**2 * gram(pencil.comm, duals / pencil.root_volumes)
        fractions, solves = self._fit(atol / math.sqrt(np.trace(smoothed)))
        # Most solves end well within their share, and errors at distant poles are orthogonal.
        share = 2 * atol / math.sqrt(len(fractions.shifts) * min(outputs, inputs) + 4)
        for shift, residue in zip(
            [math.inf, *fractions.shifts], [fractions.constant, *fractions.residues], strict=True
        ):
            matrix = (residue if shift.imag else residue.real).reshape(outputs, inputs)
            for weights, size in self._directions(shift, matrix, smoothed, whole):
                if size < share / 2:
                    continue
                dual = np.tensordot(weights.conj() @ matrix, duals, 1)
                solution = (
                    pencil.solve_mass(dual, max(share / size / 4, 1e-14))
                    if shift == math.inf
                    else solves.solve(shift, dual, atol=share)
                )
                for output, weight in zip(result, weights, strict=True):
                    output += (weight * solution).real
        return result

    def _directions(
        self, shift: complex, residue: NDArray, smoothed: Array, whole: Array
    ) -> Iterator[tuple[NDArray, float]]:
        """Orthogonal combinations of the outputs, each of which takes one solve, and their sizes.

        They are the principal axes of this pole's term for the given inputs, so few are large.
        `smoothed` and `whole` are the Gram matrices of the inputs' low modes and of all their
        modes.
        """
        sizes_by_mode = (
            np.ones(len(self._mu)) if shift == math.inf else np.abs(1 / (self._mu + shift))
        )
        bounds = (
            (sizes_by_mode / self._smoothing).max() ** 2 * smoothed,
            sizes_by_mode.max() ** 2 * whole,
        )
        squares, axes = np.linalg.eigh(min(bounds, key=np.trace))
        # From the Gram matrix itself, sizes below 1e-8 of the largest would be rounding error.
        root = axes * np.sqrt(np.maximum(squares, 1e-15 * squares.max()))
        mixtures, sizes, _ = np.linalg.svd(residue @ root, full_matrices=False)
        return zip(mixtures.T, sizes, strict=True)

    def _fit(self, tolerance: float) -> tuple[PartialFractions, ShiftedSolves]:
        """Partial fractions to a tolerance, and the solves for their poles. Both are kept."""
        digits = math.ceil(-math.log10(tolerance))
        for known, (fractions, solves) in self._fits.items():
            # A coarser fit saves poles, which is worth a new fit but not new factorisations.
            if known >= digits and (solves.keeps_factors or known <= digits + 1):
                return fractions, solves
        values = self._values.reshape(-1, len(self._mu))
        rounding = _ROUNDING * np.abs(values).max(axis=1, keepdims=True)
        allowed = np.maximum(10.0**-digits * self._envelope.reshape(values.shape), rounding)
        fractions = fit(self._mu, values, allowed)
        self._fits[digits] = fractions, self._make_solves(10.0**-digits)
        return self._fits[digits]
