"""The mode of a posterior that is not Gaussian, by a sequence of linear Gaussian problems.

Each step linearises the forward model, and replaces each likelihood by the Gaussian one with the
same gradient and weights. The last of these posteriors is the Laplace approximation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayes_fem.errors import BayesFemError, ConvergenceError, InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Data
from bayes_fem.model.forward import ForwardModel, Linearisation, copied_state
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.types import Field
from bayes_fem.model.views import Views
from bayes_fem.posterior.posterior import Posterior

_MOST_STEPS, _MOST_HALVINGS = 200, 30
# The last step may move the mode by this many posterior standard deviations.
_TOLERANCE = 1e-4
# Shorter steps than this, in the same unit, change the objective by about its rounding error.
_SURE_STEP = 1e-2


@dataclass(frozen=True)
class _Point:
    """An iterate: u less the prior mean, the trend's coefficients, and what they lead to."""

    vector: Array
    coefficients: Array
    field: Field
    state: Field
    predictions: list[Array]
    objective: float


class GaussNewton:
    """Minimises misfit plus penalty, from the prior mean on. Its methods are collective.

    Args:
        views: The forward model, and any other that the data read.
        data: Each with its own sd or likelihood.
        condition: Gives the posterior for a linear forward model and data with Gaussian errors.
    """

    def __init__(
        self,
        views: Views,
        prior: GaussianMeasure,
        tau: float,
        data: Sequence[Data],
        options: SolverOptions,
        condition: Callable[[ForwardModel, list[Data]], Posterior],
    ) -> None:
        self._views, self._data, self._condition = views, data, condition
        self._model, self._fields = views.model, views.fields
        self._space, self._tau, self._options = views.fields.space, tau, options.tighter(1e-4)
        self._whiten = prior.precision_root(self._options)

    def posterior(self) -> Posterior:
        """The Laplace approximation at the mode. Raises `ConvergenceError` if none is found."""
        counts = [each.covariates.shape[1] for each in self._data if each.covariates is not None]
        point = self._point(
            np.zeros(len(self._space.root_volumes)), np.zeros(max(counts, default=0))
        )
        if not math.isfinite(point.objective):
            raise InputError("the data are impossible at the prior mean, where the search starts")
        for _ in range(_MOST_STEPS):
            model = self._model
            linear = model if model.is_linear else Linearisation(model, point.field, point.state)
            data = list(map(_gaussian_at, self._data, point.predictions))
            found = self._condition(linear, data)
            step = found.trend.means.u[0] - point.vector, found.trend.mean - point.coefficients
            state = found.state if model.has_state else None
            predictions = self._predictions(
                found.problem.views, found.mean, state, found.trend.mean
            )
            changes = list(map(np.subtract, predictions, point.predictions))
            length = self._length(data, changes, step[0])
            size = self._length(data, predictions, found.trend.means.u[0])
            if length <= _TOLERANCE + self._options.acceptable * size:
                return found
            point = self._line_search(point, step, length)
        raise ConvergenceError(f"the mode was not found in {_MOST_STEPS} Gauss–Newton steps")

    def _line_search(self, point: _Point, step: tuple[Array, Array], length: float) -> _Point:
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            try:
                trial = self._point(
                    point.vector + share * step[0], point.coefficients + share * step[1]
                )
            except BayesFemError:
                # The forward model may have no solution so far away.
                continue
            gain = point.objective - trial.objective
            if gain >= 1e-4 * share * length**2 or (length < _SURE_STEP and math.isfinite(gain)):
                return trial
        raise ConvergenceError(
            "no Gauss–Newton step lowers the misfit plus penalty: check the derivatives of the "
            "forward model and the likelihood"
        )

    def _point(self, vector: Array, coefficients: Array) -> _Point:
        field = self._fields.field(vector, "u")
        state = copied_state(self._model, field, self._options) if self._model.has_state else None
        predictions = self._predictions(self._views, field, state, coefficients)
        with np.errstate(all="ignore"):
            misfit = sum(map(self._misfit, self._data, predictions))
        objective = self._space.comm.bcast(misfit + self._squared_norm(vector) / 2)
        return _Point(vector, coefficients, field, state, predictions, objective)

    def _predictions(
        self, views: Views, u: Field, state: Field | None, coefficients: Array
    ) -> list[Array]:
        """This rank's noiseless readings of each data set."""
        found = views.noiseless(self._data, u, self._options, state)
        return [
            own if x.covariates is None else own + x.covariates[x.observation.owned] @ coefficients
            for x, own in zip(self._data, found, strict=True)
        ]

    def _misfit(self, data: Data, predicted: Array) -> float:
        if data.is_field:
            errors = predicted - data.owned_values
            return float(paired(self._space, data.weights(1.0) * errors, errors)) / 2
        values, predicted = data.observation.gathered(np.array([data.owned_values, predicted]))
        return data.likelihood.misfit(values, predicted)

    def _length(self, data: Sequence[Data], readings: Sequence[Array], vector: Array) -> float:
        """The size, in posterior standard deviations, of a vector with these readings."""
        pairs = zip(data, readings, strict=True)
        of_data = sum(paired(self._space, each.weights(1.0) * x, x) for each, x in pairs)
        return self._space.comm.bcast(math.sqrt(of_data + self._squared_norm(vector)))

    def _squared_norm(self, vector: Array) -> float:
        """In the norm of the prior."""
        whitened = self._whiten(vector) / self._tau
        return float(paired(self._space, self._space.apply_mass(whitened), whitened))


def _gaussian_at(data: Data, predicted: Array) -> Data:
    """Data with Gaussian errors that stand for these data near this rank's predicted readings."""
    if data.is_field:
        return data
    values, predicted = data.observation.gathered(np.array([data.owned_values, predicted]))
    with np.errstate(all="ignore"):
        values, errors = data.likelihood.gaussian_at(values, predicted)
    if errors.sd is None or not (np.isfinite([values, errors.sd]).all() and errors.sd.all()):
        raise InputError("a likelihood must give a finite gradient and finite, positive weights")
    return data.with_values(values).with_likelihood(errors)
