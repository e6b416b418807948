"""Leave-one-out residuals in closed form.

With P the precision of the readings after the trend is integrated out, reading i exceeds its
prediction from the others by (P y)ᵢ / Pᵢᵢ, which has the variance 1 / Pᵢᵢ.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from bayes_fem.errors import InputError
from bayes_fem.learning.data import Data, PointSensors, are_sensors
from bayes_fem.learning.spectrum import FEW_SENSORS, Detrended, contrasts
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import blocks, unit_vectors
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.trend import fit_readings
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.low_rank import LowRankSolver

# Closer to 1 than this, a leverage has too few digits left in its distance from 1.
_LEAST_SLACK = 1e-5


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """For each sensor, in their order and on all ranks.

    Attributes:
        predictions: Of each reading from all the others, with the trend fitted without it.
        residuals: The readings minus these.
        sd: Of each residual under the model, the sensor's own noise included.
    """

    predictions: Array
    residuals: Array
    sd: Array

    @property
    def standardised(self) -> Array:
        """Standard normal, if the model is right."""
        return self.residuals / self.sd

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean(self.residuals**2)))

    def __repr__(self) -> str:
        return f"LeaveOneOut({len(self.sd)} sensors, rmse={self.rmse:.6g})"


def leave_one_out(
    problem: InverseProblem, sensors: Data, *, n: float | None = None, tau: float = 1.0
) -> LeaveOneOut:
    """How well the other sensors predict each one. The arguments are as for `condition`."""
    if not are_sensors(sensors):
        raise InputError("leaving one out needs sensors, not a field")
    problem.refresh()
    equations, precision = problem.equations(n, tau, problem.less_known_state(sensors))
    assert equations.sensors is not None
    assert sensors.values is not None
    readings = Detrended(equations.sensors)
    _require_spare_sensors(sensors)
    is_correlated = sensors.correlation_root is not None
    if is_correlated or (len(sensors) <= FEW_SENSORS and LowRankSolver.fits(equations)):
        products, diagonal = _from_spectrum(equations, readings, sensors, problem.options)
    else:
        fitted = problem.condition(sensors, n=n, tau=tau).at(
            sensors.points, of="state", covariates=sensors.covariates
        )
        weights = readings.roots**2
        slack = 1 - precision * weights * fitted.sd**2
        products, diagonal = weights * (sensors.values - fitted.mean), weights * slack
        precise = np.flatnonzero(slack < _LEAST_SLACK)
        for block in blocks(problem.space, 0, len(precise), "precise sensors"):
            some = precise[block]
            products[some], diagonal[some] = _from_solves(
                equations, readings, some, problem.options
            )
    residuals = products / diagonal
    return LeaveOneOut(sensors.values - residuals, residuals, (precision * diagonal) ** -0.5)


def _require_spare_sensors(sensors: PointSensors) -> None:
    if sensors.covariates is not None:
        leverages = (np.linalg.qr(sensors.covariates).Q ** 2).sum(axis=1)
        if leverages.max() > 1 - 1e-10:
            raise InputError(
                f"sensor {leverages.argmax() + 1} alone determines a coefficient of the trend, "
                "so the others cannot predict it"
            )


def _from_spectrum(
    equations: NormalEquations, readings: Detrended, sensors: PointSensors, options: SolverOptions
) -> tuple[Array, Array]:
    """P y and the diagonal of P, both over n."""
    columns, gains = contrasts(equations, readings, options)
    root = columns / np.sqrt(1 + gains**2 / equations.lam)
    amplitudes = readings.rest @ root
    if sensors.correlation_root is not None:
        root = solve_triangular(sensors.correlation_root, root, trans="T", lower=True)
    root *= readings.roots[:, None]
    return root @ amplitudes, np.vecdot(root, root)


def _from_solves(
    equations: NormalEquations, readings: Detrended, some: NDArray[np.intp], options: SolverOptions
) -> tuple[Array, Array]:
    """The same for some sensors, as sums of misfit and penalty, in which nothing cancels."""
    assert equations.sensors is not None
    owned, trends = equations.sensors.owned, readings.basis.shape[1]
    size = np.linalg.norm(readings.rest) or 1.0
    given = np.vstack([readings.basis.T, readings.rest / size])[:, owned]
    columns = np.vstack([given, unit_vectors(some, owned)]) / readings.roots[owned]
    products = fit_readings(equations, columns, options)[1]
    across = products[:trends, trends:]
    left = products[trends:, trends:] - across.T @ np.linalg.solve(
        products[:trends, :trends], across
    )
    roots = readings.roots[some]
    return size * roots * left[0, 1:], roots**2 * left.diagonal()[1:]
