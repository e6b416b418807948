"""The Gaussian posterior."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from petsc4py import PETSc

from bayes_fem.errors import InputError
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import paired
from bayes_fem.posterior.contraction import Contraction, contraction
from bayes_fem.solvers.equations import Forcing, NormalEquations, Quantity
from bayes_fem.posterior.estimate import Estimate, Normal, checked_rtol
from bayes_fem.posterior.likelihood import Likelihood
from bayes_fem.posterior.marginal import Marginal
from bayes_fem.model.operators import Action
from bayes_fem.posterior.precision import precision_action
from bayes_fem.posterior.samples import Samples
from bayes_fem.posterior.variances import Spread
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.posterior.trend import Trend
from bayes_fem.model.types import Field, Functional, GivenField
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

logger = logging.getLogger("bayes_fem")


class Posterior:
    """N(m, C) with C = (nB)⁻¹, from `InverseProblem.condition`. All its methods are collective.

    `of` chooses between u and the state A⁻¹u. `rtol` is the standard error allowed in an estimate,
    as a share of its value; where an exact result is affordable, that is returned instead.
    It stays the posterior of the data and coefficients as they were when it was made.

    Attributes:
        mean: The posterior mean m of u.
        state: A⁻¹m.
        coefficients: The distribution of the coefficients of the sensors' covariates.
        trend: Those coefficients with their effect on the fields, for `bayes_fem.learning`.
        lam: λ = 1 / (nτ²).
        iterations: Of the outer solver, for the mean.
        seconds: For the mean: its solve, and all assembly and set-up on the space so far.
    """

    def __init__(
        self,
        equations: NormalEquations,
        forcing: Forcing,
        n: float,
        options: SolverOptions,
        affines: Mapping[Quantity, Affine],
    ) -> None:
        assert forcing.data is not None
        self.space, self.n, self.lam = equations.space, n, equations.lam
        self.tau = (n * self.lam) ** -0.5
        self.equations, self._options = equations, options
        start, earlier_setup = time.perf_counter(), self.space.setup_time.seconds
        logger.info("solving for the posterior mean")
        if equations.sensors is None or equations.sensors.covariates is None:
            means = self.space.solver(equations, options, solves=1).solve(forcing)
            trend = Trend.absent(means, forcing.data[0])
        else:
            trend = Trend.fit(equations, n, options)
        self.trend, self._spread = trend, Spread(equations, n, options)
        self._likelihood = Likelihood(equations, n, trend.residuals, options)
        self._marginals = {
            of: Marginal(of, affine, trend, self._spread) for of, affine in affines.items()
        }
        self.coefficients = Normal(trend.mean, np.linalg.norm(trend.root, axis=0))
        self.mean = self._marginals["u"].mean_field("mean")
        self.state = self._marginals["state"].mean_field("state")
        self.iterations = trend.means.iterations
        self.seconds = time.perf_counter() - start + earlier_setup

    def __repr__(self) -> str:
        return f"Posterior(n={self.n:g}, tau={self.tau:g}, on {self.space})"

    def sample(
        self, count: int, seed: int | None = None, *, of: Quantity = "u", first: int = 0
    ) -> Samples:
        """Exact, independent samples: those of the seed's series from number `first` on.

        Without a seed, each call gives fresh ones.
        """
        return self._of(of).sample(count, random.chosen_seed(seed, self.space.comm), first)

    def covariance(self, field: GivenField) -> Field:
        """The field C f."""
        image = self.covariance_action(solves=1)(self.space.load(field, "the field"))
        return self.space.function(image, "covariance")

    def at(
        self, points: ArrayLike, *, of: Quantity = "u", covariates: ArrayLike | None = None
    ) -> Normal:
        """The exact distribution of the value at each of the points, of shape (count, dimension).

        With the `covariates` at the points, the trend is added to the state.
        """
        return self._of(of).at(points, covariates)

    def functional(self, form: Functional, *, of: Quantity = "u") -> Normal:
        """The exact distribution of a linear functional, such as `ufl.TestFunction(V) * dx(2)`."""
        return self._of(of).functional(form)

    def std(
        self,
        *,
        of: Quantity = "u",
        rtol: float = 0.03,
        seed: int = 0,
        covariates: Sequence[GivenField] | None = None,
    ) -> Estimate[Field]:
        """The standard deviation, as a field.

        With the `covariates`, one field for each, it is that of the state plus the trend.
        """
        return self._of(of).std(rtol, seed, covariates)

    def band(
        self, level: float = 0.95, *, of: Quantity = "u", rtol: float = 0.03, seed: int = 0
    ) -> tuple[Estimate[Field], Estimate[Field]]:
        """The lower and upper ends of the pointwise credible intervals, as fields."""
        return self._of(of).band(level, rtol, seed)

    def exceedance(
        self, threshold: float, *, of: Quantity = "u", rtol: float = 0.03, seed: int = 0
    ) -> Estimate[Field]:
        """The probability of a value above the threshold, as a field."""
        return self._of(of).exceedance(threshold, rtol, seed)

    def trace(self, *, rtol: float = 0.005, seed: int = 0) -> Estimate[float]:
        """tr C: the integral of the variance of u."""
        found, effects = self._spread.trace(rtol, seed), self.trend.effects.u
        added = paired(self.space, self.space.pencil.load(effects), effects).sum()
        return replace(found, value=found.value + float(added))

    def spc(self, truth: GivenField, *, rtol: float = 0.005, seed: int = 0) -> Contraction:
        """The squared posterior contraction if the data came from this truth, and its parts."""
        covariance, mean = self._spread.covariance(USUAL_PROBES), self._of("u").affine.base
        return contraction(covariance, truth, rtol, seed, mean)

    def potential(self, u: GivenField) -> float:
        """Φ(u, y): relative to the prior, the posterior has the density exp(−Φ) / Z."""
        load = self.space.load(self._of("u").affine.less(u), "u")
        return self._without_trend("Φ").potential(self.space.pencil.unload(load))

    def log_normaliser(self, *, rtol: float = 0.01, seed: int = 0) -> Estimate[float]:
        """log Z. `rtol` applies to the log determinant in it."""
        return self._without_trend("log Z").log_normaliser(checked_rtol(rtol), seed)

    def log_evidence(self, *, rtol: float = 0.01, seed: int = 0) -> Estimate[float]:
        """The log marginal likelihood of the sensors' readings. `rtol` is as for log Z.

        A trend's coefficients are integrated out with the prior density 1.
        """
        if self.equations.sensors is None or self.equations.sensors.is_field:
            raise InputError(
                "a field has no marginal likelihood, only one relative to pure noise: "
                "use log_normaliser"
            )
        return self._likelihood.log_evidence(checked_rtol(rtol), seed, self.trend.log_volume)

    def hellinger(self, other: "Posterior") -> float:
        """The exact Hellinger distance to the posterior of the same model for other data."""
        if not (
            isinstance(other, Posterior)
            and self.n == other.n
            and self.equations.has_operator_of(other.equations)
            and self._of("u").affine.has_base_of(other._of("u").affine)
        ):
            raise InputError(
                "the Hellinger distance needs two posteriors of one problem, with the same n, "
                "tau, prior mean, sensors and errors: only the data may differ"
            )
        return self._without_trend("the Hellinger distance").hellinger(other._likelihood.data)

    @cached_property
    def B(self) -> PETSc.Mat:
        """B = A⁻¹C1⁻¹A⁻¹ + λC0⁻¹ as a symmetric PETSc matrix: the matrix of the form ⟨Bu, v⟩."""
        return self.space.petsc_matrix(precision_action(self.equations, self._options, solves=100))

    def covariance_action(self, solves: int) -> Action:
        """C, from a load to a vector, for `bayes_fem.backend`."""
        covariance, effects = self._spread.covariance(solves), self.trend.effects.u

        def apply(load: Array) -> Array:
            return covariance.respond(load[None]).u[0] + paired(self.space, load, effects) @ effects

        return apply

    def precision_action(self, solves: int) -> Action:
        """nB, from a vector to a load, for `bayes_fem.backend`."""
        self._without_trend("the precision")
        action = precision_action(self.equations, self._options.tighter(1e-4), solves)
        return lambda vector: self.n * action(vector)

    def _of(self, of: Quantity) -> Marginal:
        if of not in self._marginals:
            raise InputError(f"`of` must be 'u' or 'state', not {of!r}")
        return self._marginals[of]

    def _without_trend(self, what: str) -> Likelihood:
        if len(self.trend.mean):
            raise InputError(f"{what} is not defined for sensors with a trend")
        return self._likelihood
