"""The data that are not Gaussian, and the Gaussian data that stand in for them at a point."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.model.joined_data import JoinedData
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.posterior.density import Point

# So many readings nearly always show that a trend is determined, if it is.
_FIRST_READINGS = 300


class StandIn(NamedTuple):
    """One data set that is not Gaussian, with all its readings on every rank.

    Attributes:
        place: Its index among the data sets.
    """

    place: int
    likelihood: Likelihood
    values: Array
    predicted: Array

    @property
    def misfit(self) -> float:
        """That of the Gaussian data with the same gradient and weights."""
        shifted, errors = self.likelihood.gaussian_at(self.values, self.predicted)
        return errors.misfit(shifted, self.predicted)

    @property
    def excess(self) -> float:
        """By how much the log likelihood exceeds that of those Gaussian data."""
        shifted, errors = self.likelihood.gaussian_at(self.values, self.predicted)
        exact = self.likelihood.log_densities(self.values, self.predicted)
        return float((exact - errors.log_densities(shifted, self.predicted)).sum())


def stand_ins(point: Point) -> list[StandIn]:
    """One for each data set that is not Gaussian. Collective."""
    return [
        StandIn(place, data.likelihood, np.asarray(data.values), data.observation.gathered(own))
        for place, (data, own) in enumerate(zip(point.density.data, point.predictions, strict=True))
        if not data.is_gaussian
    ]


def gaussian_data(point: Point, for_outliers: bool = False) -> list[Data]:
    """All the data sets, with Gaussian ones in place of the others. Collective."""
    sets = list(point.density.data)
    for place, likelihood, values, predicted in stand_ins(point):
        method = likelihood.gaussian_for_outliers if for_outliers else likelihood.gaussian_at
        shifted, errors = method(values, predicted)
        sets[place] = sets[place].with_likelihood(errors).with_values(shifted)
    return sets


def require_posterior(data: Sequence[Data]) -> None:
    """Refuse impossible values, and a trend that the data push to infinity.

    The flat prior of the coefficients gives no posterior if some combination of the covariates can
    grow for ever and explain the data ever better, as when a group has only zero counts.
    """
    for each in data:
        each.require_possible_values()
    sets = [each for each in data if each.covariates is not None]
    if not sets:
        return
    joined = JoinedData(sets)
    ends = np.concatenate([x.likelihood.open_ends(np.asarray(x.values)) for x in sets])
    covariates = np.asarray(joined.covariates)
    if not ends.any() or np.linalg.matrix_rank(_scaled(covariates)) < covariates.shape[1]:
        return
    basis = np.linalg.qr(_scaled(covariates)).Q * len(ends) ** 0.5
    some = np.random.default_rng(0).permutation(len(ends))[:_FIRST_READINGS]
    if (
        np.linalg.matrix_rank(basis[some]) == basis.shape[1]
        and not _escape(basis[some], ends[some]).any()
    ):
        return
    if (gains := _escape(basis, ends)).any():
        raise InputError(
            "the trend has no posterior: a combination of its covariates can grow without end, "
            f"and only fits the counts better, as at {joined.label(int(gains.argmax()))}. This "
            "happens if a group has only zeros or only successes: merge it with another, or "
            "leave it out"
        )


def _scaled(columns: Array) -> Array:
    return columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-300)


def _escape(basis: Array, ends: Array) -> Array:
    """How far a trend moves each reading towards its open end, if it moves none another way."""
    # Every command would pay for this import at the top.
    from scipy.optimize import linprog

    towards, held = ends[:, None] * basis, basis[ends == 0]
    found = linprog(-towards.sum(axis=0), -towards, 0 * ends, held, np.zeros(len(held)), (-1, 1))
    gains = towards @ found.x if found.success else 0 * ends
    return np.where(gains > 1e-4, gains, 0)
