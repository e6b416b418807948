"""Leave-one-out residuals in closed form.

With P the precision of the readings after the trend is integrated out, reading i exceeds its
prediction from the others by (P y)ᵢ / Pᵢᵢ, which has the variance 1 / Pᵢᵢ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import are_measurements, sets_of
from bayes_fem.learning.whitened_readings import FEW_SENSORS, WhitenedReadings, can_decompose
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.joined_data import JoinedData
from bayes_fem.model.types import GivenField
from bayes_fem.posterior.estimate import Normal
from bayes_fem.posterior.gauss_newton import Start
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.predictive import Predictive
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData
from bayes_fem.posterior.stand_ins import gaussian_data, stand_ins

# The slack of a reading is 1 minus its leverage. Below this, the subtraction leaves too few digits.
_LEAST_SLACK = 1e-5


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """The result of `leave_one_out`: arrays with an entry for each sensor, on all ranks.

    Attributes:
        predictions: Each reading as all the others predict it, with the trend fitted without it.
        residuals: The readings minus their predictions.
        sd: The standard deviation of each residual under the model, with the sensor's own noise.
        standardised: The residuals over their sd, which are standard normal if the model is right.
            For errors that are not Gaussian they are quantile residuals, of which that holds too.
        slices: For a list of data, the place of each set's readings. A field has none.
    """

    predictions: Array
    residuals: Array
    sd: Array
    standardised: Array
    slices: Sequence[slice] = (slice(None),)

    def of_set(self, index: int) -> "LeaveOneOut":
        """The results for one data set of a list, by its index there."""
        own = self.slices[index]
        return LeaveOneOut(
            self.predictions[own], self.residuals[own], self.sd[own], self.standardised[own]
        )

    @property
    def rmse(self) -> float:
        """The root mean square of the residuals."""
        return float(np.sqrt(np.mean(self.residuals**2)))

    def __repr__(self) -> str:
        return f"LeaveOneOut({len(self.sd)} sensors, rmse={self.rmse:.6g})"


def leave_one_out(
    problem: InverseProblem,
    sensors: GivenData,
    *,
    n: float | None = None,
    tau: float = 1.0,
    start: GivenField | Posterior | Start | None = None,
) -> LeaveOneOut:
    """Predict each reading from all the others, without fitting n or τ again. Collective.

    The arguments are as for `InverseProblem.condition`. The readings of a list follow one another;
    a field in it helps to predict them, and is not left out. A Laplace approximation is not made
    again without each reading: the model and the other readings stay linearised at its mode.
    """
    given = sets_of(sensors)
    measured = [each for each in given if are_measurements(each)]
    if not measured:
        raise InputError("leaving one out needs one set of sensors or more, not a field")
    # With the fields last, the measurements keep their indices among all readings.
    data = [*measured, *(each for each in given if not are_measurements(each))]
    posterior = cache(partial(problem.condition, data, n=n, tau=tau, start=start, check=False))
    mode = None if problem.is_gaussian(data) else posterior().mode
    if mode is None:
        linear, joined = problem.linear_problem(data, n=n, tau=tau), JoinedData(measured)  # type: ignore[arg-type]
    else:
        linear, joined = mode.problem, JoinedData(gaussian_data(mode.point)[: len(measured)])
    predict = cache(lambda: posterior().predict(joined.sets))
    readings, values, count = WhitenedReadings(linear), joined.values, len(joined)
    roots = readings.root_weights[:count]
    _require_spare_sensors(joined)
    # `products` and `diagonal` are P y and the diagonal of P, both divided by n.
    is_few = len(readings.residuals) <= FEW_SENSORS
    if (joined.is_correlated or is_few) and can_decompose(linear):
        root = readings.precision_root()
        amplitudes = readings.residuals @ root
        root = roots[:, None] * joined.decorrelated(root, transposed=True)[:count]
        products, diagonal = root @ amplitudes, np.vecdot(root, root)
    else:
        fitted = predict()
        products, slack = roots**2 * (values - fitted.mean), 1 - linear.n * (roots * fitted.sd) ** 2
        for each, own in zip(joined.sets, joined.slices, strict=True):
            slack[own] *= each.errors.correlation_root is None
        # Where the leverage does not give the slack accurately, or at all, a solve does.
        unknown, everyone = np.flatnonzero(slack < _LEAST_SLACK), np.arange(len(readings.residuals))
        unknown = problem.space.comm.bcast(unknown)
        for batch in batches(problem.space, 0, len(unknown), "precise sensors"):
            some = unknown[batch]
            units = joined.decorrelated(unit_vectors(some, everyone).T).T
            among = readings.precision_products(units[:, readings.owned])[0]
            products[some], slack[some] = roots[some] * among[-1, :-1], among.diagonal()[:-1]
        diagonal = roots**2 * slack
    residuals, sd, places = products / diagonal, (linear.n * diagonal) ** -0.5, iter(joined.slices)
    predictions, scores = values - residuals, residuals / sd
    for place, likelihood, measurements, _ in stand_ins(mode.point) if mode else []:
        # These are the noiseless readings given the others, in a form in which nothing cancels.
        own, fitted = joined.slices[place], predict()
        spread = fitted.sd[own] * roots[own] * sd[own]
        centre = fitted.mean[own] - (values - fitted.mean)[own] * (roots[own] * spread) ** 2
        new = Predictive(Normal(centre, spread), [likelihood], [slice(None)])
        predictions[own], sd[own], scores[own] = new.mean, new.sd, new.scores(measurements)
        residuals[own] = measurements - new.mean
    slices = [next(places) if are_measurements(each) else slice(0) for each in given]
    return LeaveOneOut(predictions, residuals, sd, scores, slices)


def _require_spare_sensors(data: JoinedData) -> None:
    if data.covariates is not None:
        leverages = (np.linalg.qr(data.covariates).Q ** 2).sum(axis=1)
        if leverages.max() > 1 - 1e-10:
            raise InputError(
                f"{data.label(int(leverages.argmax()))} alone determines a coefficient of the "
                "trend, so the others cannot predict it"
            )
