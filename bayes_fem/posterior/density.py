"""The exact negative log posterior of any model and likelihood, with its gradient.

It is the *misfit*, which is the negative log likelihood, plus the prior's *penalty*. Both leave
out constants that depend neither on u nor on the coefficients of the trend.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayes_fem.errors import BayesFemError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.composite_observations import slices_of, stacked
from bayes_fem.model.data import Data
from bayes_fem.model.forward import ForwardModel, linear_part
from bayes_fem.model.joined_data import shared_count
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.types import Field
from bayes_fem.model.views import Reading, Views, pulled_back

# The prior and the linear models serve every evaluation, which pays for their factors.
_MANY_SOLVES = 200


class Gradient(NamedTuple):
    """The derivatives with respect to u, as a dual vector, and to the trend's coefficients."""

    u: Array
    coefficients: Array


class Density:
    """Evaluates misfit and penalty at any u and coefficients. All its methods are collective.

    Args:
        views: The forward model, and any other that the data read.
        data: Each with its own sd or likelihood.

    Attributes:
        space, fields: Those of u, which is the prior mean plus a vector.
        options: Those of each solve, which get more digits than the posterior mean.
        trend_size: The number of the trend's coefficients.
    """

    def __init__(
        self,
        views: Views,
        prior: GaussianMeasure,
        tau: float,
        data: Sequence[Data],
        options: SolverOptions,
    ) -> None:
        self.views, self.prior, self.tau, self.data = views, prior, tau, data
        self.space, self.fields = views.fields.space, views.fields
        self.options = replace(options.tighter(1e-4).for_solves(2), noise=_relative_noise(data))
        self.trend_size = shared_count(
            {each.covariates.shape[1] for each in data if each.covariates is not None}
        )
        base, self._for_many = self.fields.base, self.options.for_solves(_MANY_SOLVES)
        self._base = 0.0 if base is None else self.space.whole.vector(base, "the prior mean")
        self.terms = [_Term(each, self.trend_size) for each in data]
        readings, self.groups = views.readings(data), []
        for index, (model, _) in enumerate(readings):
            indices = [k for k, each in enumerate(readings) if each.model == model]
            if indices[0] == index:
                self.groups.append(_Group(views, readings, indices, self._for_many))

    def at(self, vector: Array, coefficients: Array | None = None) -> "Point":
        """The density at the prior mean plus a vector, for one solve of each model.

        Raises:
            ConvergenceError: If a model has no solution there.
        """
        coefficients = np.zeros(self.trend_size) if coefficients is None else coefficients
        return Point(self, vector, coefficients)

    def trial(self, vector: Array, coefficients: Array | None = None) -> "Point | None":
        """As `at`, but None if a model has no solution there, or the data are impossible."""
        try:
            with np.errstate(all="ignore"):
                point = self.at(vector, coefficients)
        except BayesFemError:
            return None
        return point if math.isfinite(point.misfit) else None

    def with_likelihoods(self, likelihoods: Sequence[Likelihood]) -> "Density":
        """The density of the same readings with other errors: a likelihood for each data set."""
        other = copy.copy(self)
        other.data = [
            data if new is data.likelihood else data.with_likelihood(new)
            for data, new in zip(self.data, likelihoods, strict=True)
        ]
        other.terms = [_Term(each, self.trend_size) for each in other.data]
        return other

    def field(self, vector: Array) -> Field:
        """The prior mean plus a vector, as a new field."""
        return self.space.whole.function(self._base + self.space.embedding.extend(vector), "u")

    @cached_property
    def precision(self) -> Map:
        """(τ²C0)⁻¹, from vectors to dual vectors."""
        apply = self.prior.precision_to_duals(self._for_many)
        return lambda vectors: apply(vectors) / self.tau**2

    @cached_property
    def covariance(self) -> Map:
        """τ²C0, from dual vectors to vectors."""
        apply = self.prior.covariance_of_duals(self._for_many)
        return lambda duals: apply(duals) * self.tau**2

    @cached_property
    def whitening(self) -> Map:
        """(τ²C0)^(−1/2), which turns draws from the prior into white noise."""
        apply = self.prior.precision_root(self._for_many)
        return lambda vectors: apply(vectors) / self.tau


class Point:
    """The density at one u. All but the misfit is computed on first use, which is collective.

    Attributes:
        vector: u less the prior mean.
        coefficients: Those of the trend.
        predictions: For each data set, this rank's noiseless readings plus the trend.
        misfit: The same on all ranks. It is infinite if the data are impossible.
    """

    def __init__(self, density: Density, vector: Array, coefficients: Array) -> None:
        self.density, self.vector, self.coefficients = density, vector, coefficients
        own: dict[int, Array] = {}
        self._adjoints: list[Map] = []
        for group in density.groups:
            readings, adjoint = group.read(self)
            own |= {k: readings[x] for k, x in zip(group.indices, group.slices, strict=True)}
            self._adjoints.append(adjoint)
        self.predictions = [
            own[index] + term.covariates @ coefficients for index, term in enumerate(density.terms)
        ]
        with np.errstate(all="ignore"):
            misfit = float(sum(map(_Term.misfit, density.terms, self.predictions)))
        self.misfit: float = density.space.comm.bcast(math.inf if math.isnan(misfit) else misfit)

    @cached_property
    def field(self) -> Field:
        """u itself, which must not be changed."""
        return self.density.field(self.vector)

    @cached_property
    def views(self) -> Views:
        """The fields that depend on u, linearised here."""
        return self.density.views.linearised(self.field, self.density.options)

    @cached_property
    def penalty(self) -> float:
        """Half the squared norm of the whitened vector."""
        space, whitened = self.density.space, self.density.whitening(self.vector)
        return float(paired(space, space.apply_mass(whitened), whitened)) / 2

    @property
    def value(self) -> float:
        """The negative log posterior: misfit plus penalty."""
        return self.misfit + self.penalty

    @cached_property
    def slopes(self) -> list[Array]:
        """The derivative of the misfit with respect to each of the `predictions`."""
        return list(map(_Term.slopes, self.density.terms, self.predictions))

    @cached_property
    def misfit_gradient(self) -> Gradient:
        """That of the misfit, for one adjoint solve of each model."""
        density, slopes, on_trend = self.density, self.slopes, np.zeros(0)
        if density.trend_size:
            own = sum(x @ term.covariates for x, term in zip(slopes, density.terms, strict=True))
            on_trend = density.space.comm.allreduce(own)
        return Gradient(self.pull_back(slopes), on_trend)

    def pull_back(self, slopes: Sequence[Array]) -> Array:
        """The gradient by u of the sum of the `predictions` times these numbers."""
        on_u = np.zeros(len(self.vector))
        for group, adjoint in zip(self.density.groups, self._adjoints, strict=True):
            on_u += adjoint(np.concatenate([slopes[index] for index in group.indices]))
        return on_u

    @cached_property
    def gradient(self) -> Gradient:
        """That of the `value`."""
        on_u, on_trend = self.misfit_gradient
        return Gradient(on_u + self.density.precision(self.vector), on_trend)


class _Term:
    """The misfit of one data set, as a function of this rank's predictions."""

    def __init__(self, data: Data, trend_size: int) -> None:
        self._data, self._observation = data, data.observation
        self._owned, self._own_values = data.observation.owned, data.owned_values
        self._field_weights = data.weights(1.0) if data.is_field else None
        self.covariates = np.zeros((len(self._owned), trend_size))
        if data.covariates is not None:
            self.covariates = data.covariates[self._owned]

    def misfit(self, predicted: Array) -> float:
        if self._field_weights is not None:
            errors = predicted - self._own_values
            return float(paired(self._data.space, self._field_weights * errors, errors)) / 2
        return self._data.likelihood.misfit(self._values, self._observation.gathered(predicted))

    def slopes(self, predicted: Array) -> Array:
        if self._field_weights is not None:
            return self._field_weights * (predicted - self._own_values)
        everyones = self._observation.gathered(predicted)
        return self._data.likelihood.gradient(self._values, everyones)[self._owned]

    @cached_property
    def _values(self) -> Array:
        return self._observation.gathered(self._own_values)


class _Group:
    """The data sets with these `indices`, which read one model and so share its solves."""

    def __init__(
        self, views: Views, readings: Sequence[Reading], indices: list[int], options: SolverOptions
    ) -> None:
        self.model: ForwardModel = readings[indices[0]].model
        self.indices, self._observations = indices, [readings[k].observation for k in indices]
        self.slices, self._space = slices_of(self._observations), views.fields.space
        self._of_state: Observation | None = None
        if self.model.is_linear:
            self._of_u = pulled_back(self.model, self._observations, self._space, options)
            self._known = views.fields.known_readings(self._of_u)

    def read(self, point: Point) -> tuple[Array, Map]:
        """This rank's readings at a point, and the transpose of their derivative there."""
        if self.model.is_linear:
            return self._known + self._of_u.apply(point.vector), self._of_u.apply_adjoint
        tangent, options = point.views.tangent(self.model), point.density.options
        if not tangent.has_state:
            of_u = pulled_back(tangent, self._observations, self._space, options)
            return of_u.apply_to_field(point.field), of_u.apply_adjoint
        if self._of_state is None or self._of_state.space != tangent.range:
            self._of_state = stacked(tangent.range, self._observations)
        of_state, space = self._of_state, self._space

        def adjoint(slopes: Array) -> Array:
            forward = linear_part(tangent, space, options)
            return forward.apply_adjoint(of_state.apply_adjoint(slopes))

        return of_state.apply_to_field(tangent.state(point.field, options)), adjoint


def _relative_noise(data: Sequence[Data]) -> float | None:
    """The `noise` of `SolverOptions`; None unless all data are readings with a scale."""
    shares = []
    for each in data:
        if each.is_field or (sd := each.likelihood.scale) is None:
            return None
        size = np.abs(each.observation.gathered(each.owned_values)).max()
        shares.append(sd.min() / max(size, sd.min()))
    return min(shares, default=None)
