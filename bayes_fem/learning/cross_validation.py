"""Leave-one-out residuals in closed form.

With P the precision of the readings after the trend is integrated out, reading i exceeds its
prediction from the others by (P y)ᵢ / Pᵢᵢ, which has the variance 1 / Pᵢᵢ.
"""

from dataclasses import dataclass

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import are_measurements, are_sensors
from bayes_fem.learning.whitened_readings import FEW_SENSORS, WhitenedReadings, can_decompose
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.data import Data
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData

# The slack of a reading is 1 minus its leverage. Below this, the subtraction leaves too few digits.
_LEAST_SLACK = 1e-5


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """The result of `leave_one_out`: arrays with an entry for each sensor, on all ranks.

    Attributes:
        predictions: Each reading as all the others predict it, with the trend fitted without it.
        residuals: The readings minus their predictions.
        sd: The standard deviation of each residual under the model, with the sensor's own noise.
    """

    predictions: Array
    residuals: Array
    sd: Array

    @property
    def standardised(self) -> Array:
        """The residuals over their sd, which are standard normal if the model is right."""
        return self.residuals / self.sd

    @property
    def rmse(self) -> float:
        """The root mean square of the residuals."""
        return float(np.sqrt(np.mean(self.residuals**2)))

    def __repr__(self) -> str:
        return f"LeaveOneOut({len(self.sd)} sensors, rmse={self.rmse:.6g})"


def leave_one_out(
    problem: InverseProblem, sensors: GivenData, *, n: float | None = None, tau: float = 1.0
) -> LeaveOneOut:
    """Predict each reading from all the others, without fitting n or τ again. Collective.

    The arguments are as for `InverseProblem.condition`, for one set of sensors.
    """
    if not are_measurements(sensors):
        raise InputError("leaving one out needs one set of sensors, not a field")
    linear = problem.linear_problem(sensors, n=n, tau=tau)
    readings, errors, values = WhitenedReadings(linear), sensors.errors, sensors.values
    roots = readings.root_weights
    assert values is not None
    _require_spare_sensors(sensors)
    # `products` and `diagonal` are P y and the diagonal of P, both divided by n.
    if errors.correlation_root is not None or (
        len(sensors) <= FEW_SENSORS and can_decompose(linear)
    ):
        root = readings.precision_root()
        amplitudes = readings.residuals @ root
        root = roots[:, None] * errors.decorrelated(root, transposed=True)
        products, diagonal = root @ amplitudes, np.vecdot(root, root)
    else:
        products, slack = np.zeros((2, len(sensors)))
        if are_sensors(sensors):
            posterior = problem.condition(sensors, n=n, tau=tau)
            fitted = posterior.at(sensors.points, of="state", covariates=sensors.covariates)
            products, slack = (
                roots**2 * (values - fitted.mean),
                1 - linear.n * (roots * fitted.sd) ** 2,
            )
        # Where the leverage does not give the slack accurately, or at all, a solve does.
        unknown = np.flatnonzero(slack < _LEAST_SLACK)
        for batch in batches(problem.space, 0, len(unknown), "precise sensors"):
            some = unknown[batch]
            among = readings.precision_products(unit_vectors(some, readings.owned))[0]
            products[some], slack[some] = roots[some] * among[-1, :-1], among.diagonal()[:-1]
        diagonal = roots**2 * slack
    residuals = products / diagonal
    return LeaveOneOut(values - residuals, residuals, (linear.n * diagonal) ** -0.5)


def _require_spare_sensors(sensors: Data) -> None:
    if sensors.covariates is not None:
        leverages = (np.linalg.qr(sensors.covariates).Q ** 2).sum(axis=1)
        if leverages.max() > 1 - 1e-10:
            raise InputError(
                f"sensor {leverages.argmax() + 1} alone determines a coefficient of the trend, "
                "so the others cannot predict it"
            )
