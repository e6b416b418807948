"""The posterior covariance among the low modes of A0, which is a control variate for its trace.

A random probe of a trace errs mostly by what the low modes contribute. The eigenvectors of a coarse
multigrid level give that part cheaply, and its trace exactly, so only the difference is probed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_fem.linalg.low_modes import LowModes
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.solvers.structure import EllipticStructure

# Every rank holds a few dense matrices of this size.
_MOST_NODES = 3200


@dataclass(frozen=True)
class LowModeCovariance:
    """About B⁻¹, with the coefficients averaged, on some modes. All is collective.

    Attributes:
        matrix: Its entries between the modes.
    """

    modes: LowModes
    matrix: Array

    @staticmethod
    def levels(structure: EllipticStructure | None) -> dict[int, float]:
        """The levels that can serve a model, from the coarsest on, with the seconds each takes."""
        if structure is None or not isinstance(pencil := structure.laplacian.pencil, SparsePencil):
            return {}
        coarse = reversed(list(enumerate(pencil.grid.sizes))[1:])
        return {level: 2e-10 * nodes**3 for level, nodes in coarse if nodes <= _MOST_NODES}

    @classmethod
    def on_level(cls, structure: EllipticStructure, level: int) -> Self:
        """That of a model, on one of its `levels`."""
        pencil, space, readings = structure.laplacian.pencil, structure.space, structure.readings
        assert isinstance(pencil, SparsePencil)
        modes = pencil.low_modes(level)
        mu, (offset, slope) = (
            np.maximum(modes.eigenvalues, pencil.lowest),
            structure.laplacian.dispersion,
        )
        squares = (mu - offset) / slope
        if structure.shared_A is None:
            # The prior's longest wave may be a constant, which a PDE's boundary does not allow.
            squares = np.maximum(squares, 10 * space.volume ** (-2 / space.dimension))
        # In units of the prior, the data add the square of these gains to a precision of 1.
        roots, gains = (
            (structure.C0.symbol(mu) / structure.lam) ** 0.5,
            structure.density_needed(squares) ** -0.5,
        )
        if readings is None:
            return cls(modes, np.diag(roots**2 / (1 + gains**2)))
        seen = np.empty((len(mu), len(readings.weights)))
        for batch in batches(space, 0, len(mu), "modes"):
            whole = space.embedding.extend(modes.vectors(unit_vectors(batch, np.arange(len(mu)))))
            seen[batch] = readings.apply(readings.space.embedding.restrict(whole))
        seen *= gains[:, None] * np.sqrt(readings.weights)
        values, axes = space.comm.bcast(np.linalg.eigh(space.comm.allreduce(seen @ seen.T)))
        root = roots[:, None] * axes / np.sqrt(1 + np.maximum(values, 0))
        return cls(modes, root @ root.T)

    def __call__(self, duals: Array) -> Array:
        """From a block of dual vectors to vectors."""
        return self.modes.vectors(self.modes.amplitudes(duals) @ self.matrix)

    @property
    def trace(self) -> float:
        """That of the map."""
        return float(self.matrix.trace())
