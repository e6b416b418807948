"""The posterior distribution of one field: u, the state, or another view."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import batches, paired, unit_vectors
from bayes_fem.model.data import checked_covariates
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import copied_state
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Stream
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.estimate import Estimate, Normal, checked_rtol
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.pointwise import Covariates, Nodal
from bayes_fem.posterior.samples import Samples, check_count
from bayes_fem.posterior.trend import Trend
from bayes_fem.posterior.variances import Variances
from bayes_fem.posterior.view import View
from bayes_fem.posterior.view_variance import view_variance


class Marginal:
    """The field is its mean, plus a fluctuation, plus the effects of the trend's coefficients.

    Its methods are collective, and take the arguments of those of `Posterior`.

    Attributes:
        space: That of the field.
        affine: Its possible values.
    """

    def __init__(
        self, view: View, problem: LinearProblem, trend: Trend, variances: Variances
    ) -> None:
        self.view, self.space, self._problem = view, view.space(problem.equations), problem
        self._trend, self._variances = trend, variances
        self.affine, self._mean = problem.affine(view.block), trend.means.of(view.block)[0]
        if view.model is not None:
            u, tight = self.affine.field(self._mean, "u"), problem.options.tighter(1e-4)
            self.affine = Affine(self.space, copied_state(view.model, u, tight))
            self._mean = np.zeros(len(self.space.root_volumes))
        self._nodal: dict[tuple[float, int], Estimate[Array]] = {}

    @cached_property
    def effects(self) -> Array:
        """What each of the trend's standard normals adds to the field, as a block of vectors."""
        effects = self._trend.effects.of(self.view.block)
        if not len(effects):
            return np.zeros((0, len(self.space.root_volumes)))
        return self.map(len(effects)).apply(effects)

    def map(self, solves: int) -> LinearMap:
        """From the view's block of the solutions to the field, for about so many vectors."""
        return self.view.map(self._problem.equations, self._problem.options.for_solves(solves))

    def mean_field(self, name: str = "", covariates: Covariates = None) -> Field:
        """The posterior mean as a new field, plus the trend if there are covariates."""
        field = self.affine.field(self._mean, name)
        if covariates is None:
            return field
        self._require_trend_of(len(covariates))
        terms = zip(self._trend.mean, covariates, strict=True)
        return self.space.combined([(1.0, field), *terms], name)

    def sample(self, count: int, seed: int, first: int, covariates: Covariates = None) -> Samples:
        """The samples `first` to `first + count` of the seed's series, perhaps with the trend."""
        check_count(count, "the number of samples")
        check_count(first, "first")
        covariance, push = self._variances.covariance(count), self.map(count).apply
        keys = random.keys_of(np.arange(len(self.effects)))
        affine, whole = self.affine, self.space.whole
        if covariates is not None:
            affine = Affine(whole, self.mean_field("", covariates))
            trends = self._trend.root @ [whole.vector(x, "a covariate") for x in covariates]

        def drawn() -> Iterator[Array]:
            for batch in batches(self.space, first, first + count, "samples"):
                normals = random.normals(keys, seed, Stream.SAMPLE_TREND, batch)
                block = push(covariance.fluctuations(seed, batch).of(self.view.block))
                block = block + normals @ self.effects
                if covariates is None:
                    yield self._mean + block
                else:
                    yield self.space.embedding.extend(block) + normals @ trends

        return Samples(affine, count, drawn())

    def at(self, points: ArrayLike, covariates: ArrayLike | None) -> Normal:
        """The distribution at each point; with covariates there, that of the field plus trend."""
        evaluation, values = self.space.evaluation(points), None
        if covariates is not None:
            values = checked_covariates(
                covariates, len(evaluation), lambda index: f"point {index + 1}"
            )
            self._require_trend_of(values.shape[1])
        block, observation = self.view.block, evaluation
        if self.view.model is not None:
            reading = self._problem.views.reading(self.view.model, evaluation)
            block, observation = self._problem.joined([reading])
        marginal = Marginal(View(block), self._problem, self._trend, self._variances)
        found = marginal.readings(observation, values, are_points=observation is evaluation)
        return Normal(found.mean.reshape(evaluation.shape), found.sd.reshape(evaluation.shape))

    def readings(
        self, observation: Observation, covariates: Array | None, are_points: bool = False
    ) -> Normal:
        """The distribution of each reading of a block of the solutions, plus any trend.

        Args:
            are_points: Whether the observation is the space's own `evaluation`.
        """
        block, count = self.view.block, len(observation)
        means = self.affine.readings(observation, self._mean)
        effects = np.zeros((0, count))
        if len(self.effects):
            effects = observation.gathered(observation.apply(self.effects))
        if covariates is not None:
            means = means + covariates @ self._trend.mean
            effects = effects + self._trend.root @ covariates.T
        if are_points or observation.matrix is not None:
            variances = self._variances.at_points(observation, block)
        else:
            variances = self._variances.covariance(count, pointwise=True).variances(
                lambda batch: observation.apply_adjoint(unit_vectors(batch, observation.owned)),
                count,
                block,
            )
        return Normal(means, np.sqrt(variances + (effects**2).sum(axis=0)))

    def functional(self, form: Functional) -> Normal:
        """The distribution of a linear functional of the field."""
        dual = self.space.functional(form)
        pulled = self.map(1).apply_adjoint(dual[None])
        covariance = self._variances.covariance(1, pointwise=True)
        variance = covariance.variances(lambda _: pulled, 1, self.view.block)[0]
        effects = paired(self.space, dual, self.effects)
        mean = self.space.functional_of(form, self.mean_field())
        return Normal(mean, math.sqrt(variance + effects @ effects))

    @property
    def std_name(self) -> str:
        """The name of the sd field."""
        return "std" if self.view == View("u") else "state_std"

    def std(self, rtol: float, seed: int, covariates: Covariates) -> Estimate[Field]:
        """The sd field; with a field for each covariate, that of the field plus the trend."""
        (sd, on_boundary), field = self._sd(rtol, seed, covariates), self.space.nodal_function
        error = field(sd.error, f"{self.std_name}_error", 0.0)
        return Estimate(field(sd.value, self.std_name, on_boundary), error, sd.exact)

    def nodal(self, covariates: Covariates, rtol: float, seed: int) -> Nodal:
        """The distribution at each node; with covariates, that of the field plus the trend."""
        space, mean = self.space, self.mean_field("", covariates)
        sd, on_boundary = self._sd(rtol, seed, covariates)
        inside, fixed = space.nodal_values(space.vector(mean, "")), space.boundary_values(mean)
        wider = None if sd.exact else Normal(inside, sd.value + sd.error)
        return Nodal(space, Normal(inside, sd.value), Normal(fixed, on_boundary + 0 * fixed), wider)

    def _require_trend_of(self, count: int) -> None:
        is_unread = self.view == View("u") and self._problem.reads_own_state
        if is_unread or count != len(self.effects) or count == 0:
            raise InputError(
                f"the trend adds to the state, and has {len(self.effects)} covariate(s)"
            )

    def _variance(self, rtol: float, seed: int) -> Estimate[Array]:
        """At this rank's free nodes, for known coefficients of the trend."""
        if self.view.model is None:
            return self._variances.at_nodes(self.view.block, rtol, seed)
        space = self._problem.equations.space
        if (entries := self.view.model.entries_of_u) is not None:
            of_u = self._variances.at_nodes("u", rtol, seed)
            value, error = space.embedding.extend(np.array([of_u.value, of_u.error]))[:, entries]
            return Estimate(value, error, of_u.exact)
        if (rtol, seed) not in self._nodal:
            found = self._variances.of_image(self.map(space.size).apply, self.space, rtol)
            self._nodal[rtol, seed] = found or view_variance(self._problem, self.view, rtol, seed)
        return self._nodal[rtol, seed]

    def _sd(self, rtol: float, seed: int, covariates: Covariates) -> tuple[Estimate[Array], Any]:
        """That at the free nodes, and that of the `boundary_values`."""
        space, effects, on_boundary = self.space, self.effects, 0.0
        if covariates is not None:
            self._require_trend_of(len(covariates))
            trends = [
                space.combined(list(zip(row, covariates, strict=True))) for row in self._trend.root
            ]
            effects = effects + [space.vector(each, "a covariate") for each in trends]
            on_boundary = np.sqrt(sum(space.boundary_values(each) ** 2 for each in trends))
        variance = self._variance(checked_rtol(rtol), seed)
        added = sum(space.nodal_values(effect) ** 2 for effect in effects)
        sd = np.sqrt(np.maximum(variance.value, 0) + added)
        # A variance below its own error leaves the sd open up to the root of that error.
        error = variance.error / np.maximum(2 * sd, np.sqrt(variance.error) + 1e-300)
        return Estimate(sd, error, variance.exact), on_boundary
