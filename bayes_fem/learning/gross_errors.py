"""Gross outliers among the readings of sensors, by exact deletion diagnostics.

Suspects are left out one after another, the worst first, so that none can mask the next. Each is
then compared with its prediction from the readings that are left, and those that agree return.
The scale of the comparison also comes from those readings. So an outlier shows even if it has
inflated a fitted noise level, and a rough part of the field is not taken for a set of outliers.

As in `posterior.screening`, P is the precision matrix of the readings y with the trend integrated
out, and each reading is in units of the sd of its own error.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from bayes_fem.errors import InputError
from bayes_fem.learning.data import are_measurements, sets_of
from bayes_fem.learning.whitened_readings import FEW_SENSORS, WhitenedReadings, can_decompose
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import unit_vectors
from bayes_fem.model.data import Data
from bayes_fem.model.joined_data import JoinedData
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.screening import Indices, Screen, least_outlier_score, robust_sd
from bayes_fem.posterior.snapshot import GivenData

# Few readings give a rough scale, so Student's t sets the limit, for this chance of a false alarm.
_FALSE_ALARMS = 1e-4
# However quiet the other readings are, the sd is at least this share of what a given model says.
_LEAST_GIVEN_SCALE = 0.5
# Readings times unknowns may be this large to solve for all readings, or for a round of suspects.
_ENTRIES_FOR_ALL, _ENTRIES_FOR_SUSPECTS = 3e6, 4e6
# The root mean square of clean residuals is at most this many times their robust sd.
_HEAVIEST_TAILS = 3.0
_ROUNDING = 1e-12
_FIRST_SUSPECTS, _MOST_ROUNDS = 12, 4
# These are rough scores over that of an outlier. Once one is high, mild ones are solved for too.
_MILDLY_SUSPICIOUS, _CERTAINLY_SUSPICIOUS = 0.5, 2.0


@dataclass(frozen=True, eq=False)
class Outliers:
    """The readings that the others contradict, the worst first, on all ranks.

    Attributes:
        indices: Their places among the sensors; for a list, among all its readings in turn.
        predictions: From the readings that are not outliers; NaN where rounding hides one.
        scores: Each reading less its prediction, in standard deviations of that difference.
        is_complete: False if there may be more, which will show once these are gone.
    """

    indices: Indices
    predictions: Array
    scores: Array
    is_complete: bool = True

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class _Precision:
    """What deleting any of some candidate readings depends on.

    Attributes:
        products: P among the candidates, bordered by their entries of P y and by yᵀP y.
        rows: The candidates' rows of P, and then P y, which need be less accurate.
        sizes: √Pᵢᵢ for all readings, or an estimate of it up to a factor.
    """

    candidates: Indices
    products: Array
    rows: Array
    sizes: Array


@dataclass(frozen=True)
class _Deletion:
    """Outliers, their excess over their predictions, their scores, and P y without them."""

    indices: Indices
    excess: Array
    scores: Array
    weighted: Array

    @classmethod
    def of_nothing(cls, weighted: Array) -> "_Deletion":
        return cls(np.zeros(0, np.intp), np.zeros(0), np.zeros(0), weighted)


def outliers(
    problem: InverseProblem,
    sensors: GivenData,
    *,
    n: float | None = None,
    tau: float = 1.0,
    fitted: bool = False,
) -> Outliers:
    """The readings that are at least 6 sd from their prediction by the others. Collective.

    A nonlinear model is linearised at the mode. Counts are judged by their deviance, and Student's
    errors as if they were Gaussian, so that the readings which it discounts are found.

    Args:
        problem, sensors, n, tau: As for `problem.condition`.
        fitted: Whether n or tau were fitted to these readings, outliers included. The sd is then
            taken from the other readings alone.
    """
    if not are_measurements(sensors):
        raise InputError("outliers are sought among measurements, such as Sensors, not in a field")
    posterior = problem.condition(sensors, n=n, tau=tau, check=False)
    return outliers_of(posterior, sensors, Screen(posterior, sensors), fitted)


def outliers_of(
    posterior: Posterior,
    sensors: Data | Sequence[Data],
    screen: Screen,
    fitted: bool,
) -> Outliers:
    """`outliers` for a posterior at hand, with its sensors and their screen. Collective."""
    likelihoods = [each.likelihood for each in sets_of(sensors)]
    least_scale = 0.0 if fitted else _LEAST_GIVEN_SCALE
    if all(each.has_scale for each in likelihoods):
        return _among_gaussian(screen.posterior, screen, least_scale)
    # The scatter of counts is no free parameter, and rare events would make it seem small.
    found, predictions = _among_gaussian(screen.posterior, screen, 1.0), np.zeros(len(screen.data))
    predictions[found.indices] = found.predictions
    for likelihood, own in zip(likelihoods, screen.data.slices, strict=True):
        predictions[own] = likelihood.moments(predictions[own])[0]
    return replace(found, predictions=predictions[found.indices])


def _among_gaussian(posterior: Posterior, screen: Screen, least_scale: float) -> Outliers:
    """The outliers of Gaussian data, whose sd is at least a share of what the model says."""
    comm, unknowns = posterior.space.comm, posterior.space.size
    freedom = len(screen.data) - len(posterior.trend.mean)

    def examine(precision: _Precision) -> _Deletion:
        # Rounding could send ranks different ways, and the next solve is collective.
        return comm.bcast(_examine(precision, screen, freedom, least_scale))

    is_few = len(screen.data) <= FEW_SENSORS and len(screen.data) * unknowns <= _ENTRIES_FOR_ALL
    if is_few and can_decompose(posterior.problem):
        found = examine(_of_all(posterior, screen.data))
        is_complete = len(found.indices) < max(_most_outliers(freedom), 2)
    else:
        found, is_complete = _in_rounds(posterior, screen.data, screen, examine)
    order = np.argsort(-np.abs(found.scores), kind="stable")
    indices = found.indices[order]
    predictions = (
        screen.data.values[indices] - found.excess[order] / screen.root_precisions[indices]
    )
    # Next to so large a reading, rounding hides smaller outliers, and then its own prediction.
    is_complete &= bool(np.abs(found.scores).max(initial=0) < _ROUNDING**-0.5)
    is_lost = np.abs(predictions) < _ROUNDING * np.abs(screen.data.values[indices])
    predictions[is_lost & (np.abs(found.scores[order]) >= _ROUNDING**-0.5)] = np.nan
    return Outliers(indices, predictions, found.scores[order], is_complete)


def _in_rounds(
    posterior: Posterior,
    errors: JoinedData,
    screen: Screen,
    examine: Callable[[_Precision], _Deletion],
) -> tuple[_Deletion, bool]:
    """The outliers, and whether they are all. More suspects are solved for while any turn up."""
    comm, unknowns = posterior.space.comm, posterior.space.size
    most = int(np.clip(_ENTRIES_FOR_SUSPECTS / unknowns, _FIRST_SUSPECTS, FEW_SENSORS))
    found = _Deletion.of_nothing(screen.weighted)
    # Many outliers would hide each other if only a few of them were left out.
    glaring = len(screen.suspects(screen.weighted, _CERTAINLY_SUSPICIOUS))
    tried, allowed = found.indices, min(_FIRST_SUSPECTS + 4 * glaring, most)
    for _ in range(_MOST_ROUNDS):
        if not (new := comm.bcast(len(np.setdiff1d(screen.suspects(found.weighted), tried)))):
            return found, True
        suspects = screen.suspects(found.weighted, _MILDLY_SUSPICIOUS)
        suspects = suspects[~np.isin(suspects, found.indices)][: min(2 * new + 2, allowed)]
        some, earlier = comm.bcast(np.append(found.indices, suspects)), found
        found = examine(_of_some(posterior, errors, some, screen.typical_sizes(found.weighted)))
        if len(found.indices) <= len(earlier.indices):
            return found, True
        tried, allowed = np.union1d(tried, some), most
    return found, False


def _of_all(posterior: Posterior, errors: JoinedData) -> _Precision:
    """P among all readings, from their decomposition, which a fit has often made already."""
    readings = WhitenedReadings(posterior.problem)
    root = readings.precision_root()
    amplitudes = math.sqrt(posterior.n) * readings.residuals @ root
    bordered = np.vstack([errors.decorrelated(root, transposed=True), amplitudes])
    products = bordered @ bordered.T
    sizes = np.sqrt(np.maximum(products.diagonal()[:-1], 1e-300))
    return _Precision(np.arange(len(root)), products, products[:, :-1], sizes)


def _of_some(posterior: Posterior, errors: JoinedData, some: Indices, sizes: Array) -> _Precision:
    """P among some readings, from a solve for each. `sizes` are those of `_Precision`."""
    readings = WhitenedReadings(posterior.problem)
    units = errors.decorrelated(unit_vectors(some, np.arange(len(sizes))).T).T
    products, images = readings.precision_products(units[:, readings.owned])
    scales = np.append(np.ones(len(some)), math.sqrt(posterior.n))
    rows = errors.decorrelated(scales * readings.gathered(images).T, transposed=True).T
    return _Precision(some, np.outer(scales, scales) * products, rows, sizes)


def _most_outliers(freedom: int) -> int:
    """The most that may be outliers: beyond a quarter of the readings, the model is at fault."""
    return (freedom + 1) // 4


def _worst_in_turn(products: Array, count: int) -> list[int]:
    """Up to `count` candidates, each with the largest residual once those before it are gone."""
    left = products.copy()
    chosen: list[int] = []
    for _ in range(count):
        diagonal = left.diagonal()[:-1]
        # A reading that alone determines a coefficient of the trend cannot be predicted.
        can_go = diagonal > np.maximum(1e-9 * products.diagonal()[:-1], 1e-24)
        if not can_go.any():
            break
        squares = left[-1, :-1] ** 2 / np.where(can_go, diagonal, 1)
        chosen.append(worst := int(np.argmax(np.where(can_go, squares, -1))))
        left -= np.outer(left[worst], left[worst] / left[worst, worst])
    return chosen


def _examine(precision: _Precision, screen: Screen, freedom: int, least_scale: float) -> _Deletion:
    """Leave out the worst candidates, then take back the mildest until all others are outliers."""
    products, rows = precision.products, precision.rows
    out = np.array(_worst_in_turn(products, _most_outliers(freedom)), np.intp)
    neighbours, count = screen.neighbours(precision.candidates), len(precision.sizes)
    while len(out):
        indices, kept = precision.candidates[out], freedom - len(out)
        covariance = np.linalg.inv(products[np.ix_(out, out)])
        excess = covariance @ products[-1, out]
        weighted = rows[-1] - excess @ rows[out]
        weighted[indices] = 0
        # The floor is the rounding error of this difference.
        rest = max(
            products[-1, -1] - excess @ products[-1, out], _ROUNDING * products[-1, -1], 1e-300
        )
        roughness = _roughness(weighted / precision.sizes, indices, neighbours[out])
        scales = np.maximum(math.sqrt(rest / kept) * roughness, least_scale)
        scores = excess / np.sqrt(covariance.diagonal()) / scales
        limit = max(least_outlier_score(count), -stdtrit(kept, _FALSE_ALARMS / 2 / count))
        if np.abs(scores).min() > limit:
            return _Deletion(indices, excess, scores, weighted)
        out = np.delete(out, np.abs(scores).argmin())
    return _Deletion.of_nothing(rows[-1])


def _roughness(scores: Array, left_out: Indices, neighbours: Indices) -> Array:
    """For each row of neighbours, the size of the scores to expect there, over that of all."""
    is_kept = np.ones(len(scores), bool)
    is_kept[left_out] = False
    local = (scores[neighbours] ** 2).sum(axis=1) / np.maximum(is_kept[neighbours].sum(axis=1), 1)
    if not (overall := np.mean(scores[is_kept] ** 2)):
        return np.ones(len(neighbours))
    # Outliers that were not among the candidates would inflate the mean square.
    usual = min(overall, (_HEAVIEST_TAILS * robust_sd(scores[is_kept])) ** 2 or overall)
    return np.sqrt(np.maximum(local, usual) / overall)
