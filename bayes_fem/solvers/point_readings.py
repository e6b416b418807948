"""Readings of a field with a covariance function, as every rank needs them for kriging."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_fem.linalg.cluster_tree import Indices
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.vecchia import VecchiaFactor, lower_covariances, lower_factor
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.covariance_function import CovarianceFunction
from bayes_fem.model.misfit_terms import ReadingsTerm
from bayes_fem.parallel import failing_together
from bayes_fem.progress import tracked

# The error of an approximate determinant is judged from one tile in so many. An odd number
# spreads those over the ranks, and over the places that a tile can have among its neighbours.
_TILES_PER_CHECK, _FEWEST_CHECKS = 15, 16


@dataclass(frozen=True, eq=False)
class PointReadings:
    """Readings with independent errors. Blocks have a row for each, and are alike on all ranks.

    Attributes:
        indices: The points that they read.
        noise: The variance of each error, for a prior with τ = 1.
        mixing: None if each reads its own point; else their weights, (readings, len(indices)).
    """

    function: CovarianceFunction
    indices: Indices
    noise: Array
    mixing: Array | None = None

    @classmethod
    def of(cls, function: CovarianceFunction, term: ReadingsTerm, lam: float) -> Self:
        """Those of a misfit term, at one λ. Collective."""
        space, observation = function.space, term.observation
        noise = lam / observation.gathered(term.weights)
        if not len(term) or (observation.reads_points and observation.matrix is not None):
            numbers = observation.gathered(observation.apply(space.owned.astype(float)))
            return cls(function, numbers.astype(np.intp), noise)

        def rows(weights: Array) -> Array:
            return space.gathered(observation.apply_adjoint(weights)).T

        # Irregular weights cancel at no point that is read.
        indices = np.flatnonzero(rows(np.cos(observation.owned[None] + 1.0)))
        parts = batches(space, 0, len(term), "readings")
        mixing = [rows(unit_vectors(part, observation.owned))[:, indices] for part in parts]
        return cls(function, indices, noise, np.vstack(mixing))

    def __len__(self) -> int:
        return len(self.noise)

    @property
    def places(self) -> Array:
        """The points that are read, in the coordinates of the covariance function."""
        return self.function.places[self.indices]

    def read(self, values: Array) -> Array:
        """From a block with a row for every point of the space to its readings."""
        return self.mixed(values[self.indices])

    def mixed(self, values: Array) -> Array:
        """From a block with a row for each point that is read to its readings."""
        return values if self.mixing is None else self.mixing @ values

    def spread(self, weights: Array) -> Array:
        """The transpose of `read`."""
        duals = np.zeros((self.function.space.size, weights.shape[1]))
        np.add.at(duals, self.indices, weights if self.mixing is None else self.mixing.T @ weights)
        return duals

    def covariance(self) -> Array:
        """The covariance matrix of the readings without their errors."""
        return self.mixed(self.mixed(self.function(self.places, self.places)).T)

    def factor(self) -> tuple[Array, Array]:
        """`lower_factor` for their covariance matrix with the errors."""
        if self.mixing is None:
            return lower_factor(lower_covariances(self.places, self.function), self.noise)
        return lower_factor(self.covariance(), self.noise)

    def whitened(self, values: Array) -> tuple[Array, float, float]:
        """L⁻¹ times a block, log det Γ and the error of the deviance, for the covariance Γ = L Lᵀ.

        It is collective, as the ranks share the work.
        """
        function, comm = self.function, self.function.space.comm
        if self.mixing is not None or not len(self):
            factor = self.factor()[0]
            return np.linalg.solve(factor, values), 2 * float(np.log(factor.diagonal()).sum()), 0.0
        tiling = function.space.tiling(self.indices, function.metric)
        vecchia = VecchiaFactor(tiling, self.places, self.noise, function)
        numbers = np.arange(comm.rank, len(tiling.tiles), comm.size)
        step = min(_TILES_PER_CHECK, len(tiling.tiles) // _FEWEST_CHECKS | 1)
        is_checked = (numbers % step == step // 2) & (numbers > 0)
        tiles, checked = (
            [tiling.tiles[i] for i in each] for each in (numbers, numbers[is_checked])
        )
        with failing_together(comm):
            result, parts = vecchia.whitened(values, tracked(tiles, "tiles"))
            # Half as many clusters err about four times as much.
            coarse = vecchia.whitened(values[:, :0], checked, 0.5)[1]
        sums = parts.sum(), np.abs(coarse - parts[is_checked]).sum()
        total, change = comm.allreduce(np.array(sums))
        # An excess e in the log determinant goes with a random error of 2√e in the sum of squares.
        excess = step * float(change) / 3
        return comm.allreduce(result), float(total), math.sqrt(excess**2 + 4 * excess)
