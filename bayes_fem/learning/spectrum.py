"""The covariance of a modest number of readings, diagonalised once for every τ and noise level."""

import numpy as np

from bayes_fem.inference.equations import NormalEquations
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.trend import orthonormal_covariates
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

# Up to so many sensors, solves for each of them cost less than sparse factors for many λ.
FEW_SENSORS = 400


class Detrended:
    """The readings times the roots of their weights, less the least-squares trend.

    Attributes:
        basis: Orthonormal columns that span the weighted covariates.
        log_volume: Of the weighted covariates, which is 0 without any.
    """

    def __init__(self, sensors: Readings) -> None:
        assert sensors.values is not None
        self.roots = np.sqrt(sensors.gathered(sensors.weights))
        self.basis, self.log_volume = np.zeros((len(sensors), 0)), 0.0
        if sensors.covariates is not None:
            self.basis, triangle = orthonormal_covariates(self.roots[:, None] * sensors.covariates)
            self.log_volume = float(np.log(np.abs(triangle.diagonal())).sum())
        self.weighted = self.roots * sensors.values
        self.rest = self.weighted - self.basis @ (self.basis.T @ self.weighted)


def contrasts(
    equations: NormalEquations,
    readings: Detrended,
    options: SolverOptions,
    map_rtol: float | None = None,
) -> tuple[Array, Array]:
    """Orthonormal columns that no trend affects, and a gain for each.

    Their products with the weighted readings are independent, with variances (1 + gain² / λ) / n.
    """
    solver = LowRankSolver(equations, options, solves=0, map_rtol=map_rtol)
    trends = readings.basis.shape[1]
    free = np.linalg.qr(readings.basis, mode="complete").Q[:, trends:]
    rotation, gains, _ = np.linalg.svd(free.T @ solver.patterns * solver.gains)
    return free @ rotation, np.pad(gains, (0, len(rotation) - len(gains)))
