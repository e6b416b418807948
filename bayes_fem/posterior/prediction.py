"""The posterior of the state plus the trend, where the covariates are known everywhere."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import paired
from bayes_fem.model.forward import Of
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.estimate import Estimate, Normal
from bayes_fem.posterior.posterior import Posterior


class Prediction:
    """What a noiseless sensor would read at each place, on finite elements.

    Its methods are collective, and take the arguments of those of `Posterior`. They ignore `of`:
    without a forward operator, the prediction takes the place of both u and the state. `trace`
    holds only for such a model.

    Args:
        posterior: A `Posterior` or a `HierarchicalPosterior`, for sensors with covariates.
        covariates: A Function for each of those.
        of: The state, or the view of it that the trend is added to, such as that at one time.
    """

    def __init__(self, posterior: Any, covariates: Sequence[Field], of: Of = "state") -> None:
        self._posterior, self._covariates, self._of = posterior, covariates, of
        self._is_gaussian = isinstance(posterior, Posterior)
        self._components: list[Posterior] = (
            [posterior] if self._is_gaussian else posterior.components
        )
        self._space = self._components[0].marginal(of).space

    @cached_property
    def mean(self) -> Field:
        """The mean of the state plus that of the trend, as a field."""
        return self._plus_trend(
            self._posterior.mean_of(self._of), self._posterior.coefficients.mean
        )

    def std(self, *, of: Of = "u", rtol: float, seed: int) -> Estimate[Field]:
        """The standard deviation, as a field."""
        return self._posterior.std(of=self._of, covariates=self._covariates, rtol=rtol, seed=seed)

    def band(
        self, level: float, *, of: Of = "u", rtol: float, seed: int
    ) -> tuple[Estimate[Field], Estimate[Field]]:
        """The lower and upper ends of the pointwise credible intervals, as fields."""
        given = self._covariates
        return self._posterior.band(level, of=self._of, covariates=given, rtol=rtol, seed=seed)

    def exceedance(
        self, threshold: float, *, of: Of = "u", rtol: float, seed: int
    ) -> Estimate[Field]:
        """The probability of a value above the threshold, as a field."""
        return self._posterior.exceedance(
            threshold, of=self._of, covariates=self._covariates, rtol=rtol, seed=seed
        )

    def functional(self, form: Functional, *, of: Of = "u") -> Any:
        """The exact distribution of a linear functional of the prediction."""
        space = self._space
        dual = space.functional(form)
        integrals = np.array([space.functional_of(form, each) for each in self._covariates])
        normals = []
        for part in self._components:
            alone, trend = part.functional(form, of=self._of), part.trend
            effects = paired(space, dual, part.marginal(self._of).effects)
            known = max(alone.sd**2 - effects @ effects, 0)
            together = effects + trend.root @ integrals
            mean = alone.mean + integrals @ trend.mean
            normals.append(Normal(mean, math.sqrt(known + together @ together)))
        return normals[0] if self._is_gaussian else self._posterior.mixture(normals)

    def trace(self, *, rtol: float, seed: int) -> Estimate[float]:
        """The integral of the variance."""
        space, posterior, changes = self._space, self._posterior, []
        for part in self._components:
            # The variance of u has a term for each coefficient, and one for the component's mean.
            effects = [space.function(effect, "") for effect in part.trend.effects.u]
            effects.append(space.combined([(1.0, part.mean), (-1.0, posterior.mean)]))
            slopes = [*part.trend.root, part.trend.mean - posterior.coefficients.mean]
            changes.append(
                sum(
                    space.norm(self._plus_trend(effect, slope)) ** 2 - space.norm(effect) ** 2
                    for effect, slope in zip(effects, slopes, strict=True)
                )
            )
        change = changes[0] if self._is_gaussian else float(posterior.weights @ changes)
        found = posterior.trace(rtol=rtol, seed=seed)
        return replace(found, value=found.value + change)

    def _plus_trend(self, field: Field, coefficients: Array) -> Field:
        terms = [(1.0, field), *zip(coefficients, self._covariates, strict=True)]
        return self._space.combined(terms, "prediction")
