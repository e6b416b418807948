"""The posterior distribution of one field: u, or the state."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.data import checked_covariates
from bayes_fem.model.spaces import Stream
from bayes_fem.model.types import Field, Functional, GivenField
from bayes_fem.posterior.estimate import Estimate, Normal, quantile_of
from bayes_fem.posterior.samples import Samples, check_count
from bayes_fem.posterior.trend import Trend
from bayes_fem.posterior.variances import Variances
from bayes_fem.solvers.equations import Quantity


class Marginal:
    """The field is its mean, plus a fluctuation, plus the effects of the trend's coefficients.

    Its methods are collective, and take the arguments of those of `Posterior`.
    """

    def __init__(self, of: Quantity, affine: Affine, trend: Trend, variances: Variances) -> None:
        self.affine, self._of, self._space = affine, of, affine.space
        self._mean, self._effects = trend.means.of(of)[0], trend.effects.of(of)
        self._trend, self._variances = trend, variances

    def mean_field(self, name: str = "") -> Field:
        """The posterior mean, as a new field."""
        return self.affine.field(self._mean, name)

    def sample(self, count: int, seed: int, first: int) -> Samples:
        """The samples `first` to `first + count` of the seed's series."""
        check_count(count, "the number of samples")
        check_count(first, "first")
        covariance = self._variances.covariance(count)
        keys = random.keys_of(np.arange(len(self._effects)))

        def drawn() -> Iterator[Array]:
            for batch in batches(self._space, first, first + count, "samples"):
                trend = random.normals(keys, seed, Stream.SAMPLE_TREND, batch) @ self._effects
                yield self._mean + trend + covariance.fluctuations(seed, batch).of(self._of)

        return Samples(self.affine, count, drawn())

    def at(self, points: ArrayLike, covariates: ArrayLike | None) -> Normal:
        """The distribution at each point; with covariates there, that of the field plus trend."""
        evaluation = self._space.evaluation(points)
        means = self.affine.readings(evaluation, self._mean)
        effects = evaluation.gathered(evaluation.apply(self._effects))
        if covariates is not None:
            values = checked_covariates(
                covariates, len(evaluation), lambda index: f"point {index + 1}"
            )
            self._require_trend_of(values.shape[1])
            means, effects = (
                means + values @ self._trend.mean,
                effects + self._trend.root @ values.T,
            )
        variances = self._variances.at_points(evaluation, self._of) + (effects**2).sum(axis=0)
        return Normal(means, np.sqrt(variances))

    def functional(self, form: Functional) -> Normal:
        """The distribution of a linear functional of the field."""
        dual, covariance = (
            self._space.functional(form),
            self._variances.covariance(1, pointwise=True),
        )
        variance = covariance.variances(lambda _: dual[None], 1, self._of)[0]
        effects = paired(self._space, dual, self._effects)
        mean = self._space.functional_of(form, self.mean_field())
        return Normal(mean, math.sqrt(variance + effects @ effects))

    def std(
        self, rtol: float, seed: int, covariates: Sequence[GivenField] | None
    ) -> Estimate[Field]:
        """The sd field; with a field for each covariate, that of the field plus the trend."""
        space, name = self._space, "std" if self._of == "u" else "state_std"
        if covariates is None:
            return self._field(self._sd(rtol, seed, self._effects), name, 0.0)
        self._require_trend_of(len(covariates))
        trends = [
            space.combined(list(zip(row, covariates, strict=True))) for row in self._trend.root
        ]
        effects = self._effects + [space.vector(each, "a covariate") for each in trends]
        on_boundary = np.sqrt(sum(space.boundary_values(each) ** 2 for each in trends))
        return self._field(self._sd(rtol, seed, effects), name, on_boundary)

    def band(self, level: float, rtol: float, seed: int) -> tuple[Estimate[Field], Estimate[Field]]:
        """The lower and upper ends of the pointwise intervals that have the probability `level`."""
        quantile, sd = quantile_of(level), self._sd(rtol, seed, self._effects)
        nodes, boundary = self._at_nodes(sd)
        lower, upper = (
            Estimate(end, quantile * sd.error, sd.exact) for end in nodes.interval(level)
        )
        return self._field(lower, "lower", boundary.mean), self._field(
            upper, "upper", boundary.mean
        )

    def exceedance(self, threshold: float, rtol: float, seed: int) -> Estimate[Field]:
        """The probability of a value above the threshold, as a field."""
        sd = self._sd(rtol, seed, self._effects)
        nodes, boundary = self._at_nodes(sd)
        score = np.clip(nodes.score(threshold), -40, 40)
        slope = np.abs(score) * np.exp(-(score**2) / 2) / math.sqrt(math.tau)
        error = slope * sd.error / np.where(sd.value > 0, sd.value, 1)
        inside = Estimate(nodes.exceedance(threshold), error, sd.exact)
        return self._field(inside, "exceedance", boundary.exceedance(threshold))

    def _require_trend_of(self, count: int) -> None:
        if self._of != "state" or count != len(self._effects) or count == 0:
            raise InputError(
                f"the trend adds to the state, and has {len(self._effects)} covariate(s)"
            )

    def _sd(self, rtol: float, seed: int, effects: Array) -> Estimate[Array]:
        variance = self._variances.at_nodes(self._of, rtol, seed)
        added = sum(self._space.nodal_values(effect) ** 2 for effect in effects)
        sd = np.sqrt(np.maximum(variance.value, 0) + added)
        # A variance below its own error leaves the sd open up to the root of that error.
        error = variance.error / np.maximum(2 * sd, np.sqrt(variance.error) + 1e-300)
        return Estimate(sd, error, variance.exact)

    def _at_nodes(self, sd: Estimate[Array]) -> tuple[Normal, Normal]:
        """The distributions at the free nodes, and on the boundary where the values are given."""
        space, mean = self._space, self.mean_field()
        inside = space.nodal_values(space.vector(mean, "the mean"))
        return Normal(inside, sd.value), Normal(space.boundary_values(mean), 0.0)

    def _field(
        self, nodal: Estimate[Array], name: str, on_boundary: Array | float
    ) -> Estimate[Field]:
        field = self._space.nodal_function
        value, error = (
            field(nodal.value, name, on_boundary),
            field(nodal.error, f"{name}_error", 0.0),
        )
        return Estimate(value, error, nodal.exact)
