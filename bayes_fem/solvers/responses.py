"""The transfer functions between the stages of the model with q and r averaged."""

import math

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.rational import sample_points
from bayes_fem.solvers.structure import DATA, STATE, EllipticStructure, Side, Stage


class Responses:
    """How the field at each stage responds to a source at any other, eigenvalue by eigenvalue.

    Attributes:
        crossover: The eigenvalue at which the data and the prior weigh most nearly the same.
        forward_at_lowest: The size of A on the longest wave.
    """

    def __init__(self, structure: EllipticStructure) -> None:
        self._structure, pencil = structure, structure.laplacian.pencil
        self._mu = sample_points(pencil.lowest, pencil.highest)
        penalty, data = self._totals(self._mu).values()
        self.crossover = float(self._mu[np.argmin(np.abs(np.log(penalty / data)))])
        self.forward_at_lowest = float(structure.A.symbol(self._mu)[0])

    def __call__(self, stage: Stage, source: Stage, mu: Array) -> Array:
        """The response at a stage to a unit source, for each of the eigenvalues `mu`."""
        # It is written without differences, which would cancel where one side dominates.
        (side, position), (source_side, source_position) = stage, source
        totals = self._totals(mu)
        whole = totals["penalty"] + totals["data"]
        if side == source_side and position >= source_position:
            other = totals["data" if side == "penalty" else "penalty"]
            return self._product(side, source_position, position, mu) * (other / whole)
        tail = self._product(source_side, source_position, None, mu)
        if source_side == "penalty":
            tail = self._structure.lam * tail
        sign = -1 if side == source_side else 1
        return sign * self._product(side, 0, position, mu) * (tail / whole)

    def peak(self, stage: Stage, source: Stage) -> float:
        """The largest size of a response over the spectrum."""
        return float(np.abs(self(stage, source, self._mu)).max())

    def sensor_scaling(self, u: Stage) -> tuple[float, Array]:
        """The size of u that unit sources at the sensors cause, and each residual's precision."""
        structure, force = self._structure, DATA
        assert structure.readings is not None
        modes = np.clip(structure.modes_below(self._mu), 1, structure.space.size)
        per_volume = np.diff(modes, prepend=0) / structure.space.volume
        variance = per_volume @ self(STATE, force, self._mu)
        together = self.peak(u, force) ** 2 * len(structure.readings) / structure.space.volume
        apart = per_volume @ self(u, force, self._mu) ** 2
        return math.sqrt(together + apart), 1 / (1 / structure.readings.weights + variance)

    def _product(self, side: Side, start: int, stop: int | None, mu: Array) -> Array:
        symbols = (factor.symbol(mu) for factor in self._structure.factors[side][start:stop])
        return math.prod(symbols, start=np.ones(len(mu)))

    def _totals(self, mu: Array) -> dict[str, Array]:
        return {
            "penalty": self._structure.penalty_symbol(mu),
            "data": self._structure.density * self._product("data", 0, None, mu),
        }
