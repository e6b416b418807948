"""The covariance of a modest number of readings, diagonalised once for every τ and noise level."""

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.data import Readings
from bayes_fem.posterior.trend import orthonormal_covariates
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.low_rank import LowRankSolver, left_svd
from bayes_fem.solvers.whitened import Whitened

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

    @property
    def free(self) -> Array:
        """Orthonormal columns that complete the `basis`: no trend affects them."""
        return np.linalg.qr(self.basis, mode="complete").Q[:, self.basis.shape[1] :]


def contrasts(
    equations: NormalEquations, readings: Detrended, options: SolverOptions
) -> tuple[Array, Array]:
    """Orthonormal columns that no trend affects, and a gain for each.

    Their products with the weighted readings are independent, with variances (1 + gain² / λ) / n.
    The solves behind them are kept with the sensors, for their posterior.
    """
    solver, free = LowRankSolver(equations, options, solves=0), readings.free
    rotation, gains, _ = np.linalg.svd(free.T @ solver.patterns * solver.gains)
    return free @ rotation, np.pad(gains, (0, len(rotation) - len(gains)))


def rough_contrasts(
    equations: NormalEquations, readings: Detrended, options: SolverOptions, rtol: float
) -> tuple[Array, Array]:
    """The same for far less, when no posterior will follow and `rtol` will do for the operators."""
    assert equations.sensors is not None
    maps, free = Whitened(equations, options, len(equations.sensors), rtol), readings.free
    rows = maps.from_many_readings(free[equations.sensors.owned].T)
    rotation, gains = left_svd(equations.space, rows)
    if unseen := len(rotation) - len(gains):
        rotation = np.linalg.qr(rotation, mode="complete").Q
    return free @ rotation, np.pad(gains, (0, unseen))
