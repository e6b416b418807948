"""The Gaussian posterior."""

import logging
import math
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.inference import contraction
from bayes_fem.inference.blocks import blocks, paired, unit_vectors
from bayes_fem.inference.covariance import Covariance
from bayes_fem.inference.equations import Diagonals, Forcing, NormalEquations, Quantity
from bayes_fem.inference.estimate import Estimate, Normal, checked_rtol, quantile_of
from bayes_fem.inference.likelihood import Likelihood
from bayes_fem.inference.precision import precision_action
from bayes_fem.inference.samples import Samples, check_count
from bayes_fem.inference.traces import USUAL_PROBES
from bayes_fem.inference.variance import estimate_variance
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

logger = logging.getLogger("bayes_fem")


class Posterior:
    """N(m, C) with C = (nB)⁻¹, from `InverseProblem.condition`. All its methods are collective.

    `of` chooses between u and the state A⁻¹u. `rtol` is the standard error allowed in an estimate,
    as a share of its value; where an exact result is affordable, that is returned instead.

    Attributes:
        mean: The posterior mean m of u.
        state: A⁻¹m.
        lam: λ = 1 / (nτ²).
        iterations: Of the outer solver, for the mean.
        seconds: For the mean: its solve, and all assembly and set-up on the space so far.
    """

    def __init__(
        self, equations: NormalEquations, forcing: Forcing, n: float, options: SolverOptions
    ) -> None:
        assert forcing.data is not None
        self.space, self.n, self.lam = equations.space, n, equations.lam
        self.tau = (n * self.lam) ** -0.5
        self.equations, self._options = equations, options
        self._likelihood = Likelihood(equations, n, forcing.data[0], options)
        self._deviations: dict[tuple[Quantity, float, int], Estimate[Array]] = {}
        start, earlier_setup = time.perf_counter(), self.space.setup_time.seconds
        logger.info("solving for the posterior mean")
        self._means = self.space.solver(equations, options, solves=1).solve(forcing)
        self.mean = self.space.function(self._means.u[0], "mean")
        self.state = self.space.function(self._means.state[0], "state")
        self.iterations = self._means.iterations
        self.seconds = time.perf_counter() - start + earlier_setup

    def __repr__(self) -> str:
        return f"Posterior(n={self.n:g}, tau={self.tau:g}, on {self.space})"

    def sample(self, count: int, seed: int = 0, *, of: Quantity = "u", first: int = 0) -> Samples:
        """Exact, independent samples: numbers `first` to `first + count − 1` of the seed's series."""
        check_count(count, "the number of samples")
        check_count(first, "first")
        mean = self._mean_of(of)

        def drawn() -> Iterator[Array]:
            covariance = self._covariance(count)
            for block in blocks(self.space, first, first + count, "samples"):
                yield mean + covariance.fluctuations(seed, block).of(of)

        return Samples(self.space, count, drawn() if count else [])

    def covariance(self, field: Any) -> Any:
        """The field C f."""
        found = self._covariance(1).respond(self.space.load(field, "the field")[None])
        return self.space.function(found.u[0], "covariance")

    def at(self, points: Any, *, of: Quantity = "u") -> Normal:
        """The exact distribution of the value at each of the points, of shape (count, dimension)."""
        probes = self.space.probes(points)
        means = probes.gathered(probes.read(self._mean_of(of)))
        variances = self._covariance(len(probes), pointwise=True).variances(
            lambda block: probes.spread(unit_vectors(block, probes.owned)), len(probes), of
        )
        return Normal(means, np.sqrt(variances))

    def functional(self, form: Any, *, of: Quantity = "u") -> Normal:
        """The exact distribution of a linear functional, such as `ufl.TestFunction(V) * dx(2)`."""
        load = self.space.functional(form)
        mean = float(paired(self.space, load, self._mean_of(of)))
        variance = self._covariance(1, pointwise=True).variances(lambda _: load[None], 1, of)
        return Normal(mean, math.sqrt(variance[0]))

    def std(self, *, of: Quantity = "u", rtol: float = 0.03, seed: int = 0) -> Estimate[Any]:
        """The standard deviation, as a field."""
        sd = self._deviation(of, rtol, seed)
        return self._field(sd.value, sd.error, sd.exact, "std" if of == "u" else "state_std")

    def band(
        self, level: float = 0.95, *, of: Quantity = "u", rtol: float = 0.03, seed: int = 0
    ) -> tuple[Estimate[Any], Estimate[Any]]:
        """The lower and upper ends of the pointwise credible intervals, as fields."""
        quantile, sd = quantile_of(level), self._deviation(of, rtol, seed)
        lower, upper = Normal(self.space.nodal_values(self._mean_of(of)), sd.value).interval(level)
        return (
            self._field(lower, quantile * sd.error, sd.exact, "lower"),
            self._field(upper, quantile * sd.error, sd.exact, "upper"),
        )

    def exceedance(
        self, threshold: float, *, of: Quantity = "u", rtol: float = 0.03, seed: int = 0
    ) -> Estimate[Any]:
        """The probability of a value above the threshold, as a field."""
        on_wall = float(Normal(0.0, 0.0).exceedance(threshold))
        sd = self._deviation(of, rtol, seed)
        nodes = Normal(self.space.nodal_values(self._mean_of(of)), sd.value)
        score = np.clip(nodes.score(threshold), -40, 40)
        slope = np.abs(score) * np.exp(-(score**2) / 2) / math.sqrt(math.tau)
        error = slope * sd.error / np.where(sd.value > 0, sd.value, 1)
        return self._field(nodes.exceedance(threshold), error, sd.exact, "exceedance", on_wall)

    def trace(self, *, rtol: float = 0.005, seed: int = 0) -> Estimate[float]:
        """tr C: the integral of the variance of u."""
        # It comes with the exact sd field, but on its own an estimate is quicker.
        if self.__dict__.get("_diagonals"):
            return Estimate(self.__dict__["_diagonals"].trace / self.n, 0.0, True)
        return contraction.trace(self._covariance(USUAL_PROBES), rtol, seed)

    def spc(self, truth: Any, *, rtol: float = 0.005, seed: int = 0) -> contraction.Contraction:
        """The squared posterior contraction if the data came from this truth, and its parts."""
        return contraction.contraction(self._covariance(USUAL_PROBES), truth, rtol, seed)

    def potential(self, u: Any) -> float:
        """Φ(u, y): relative to the prior, the posterior has the density exp(−Φ) / Z."""
        return self._likelihood.potential(self.space.pencil.unload(self.space.load(u, "u")))

    def log_normaliser(self, *, rtol: float = 0.01, seed: int = 0) -> Estimate[float]:
        """log Z. `rtol` applies to the log determinant in it."""
        return self._likelihood.log_normaliser(checked_rtol(rtol), seed)

    def log_evidence(self, *, rtol: float = 0.01, seed: int = 0) -> Estimate[float]:
        """The log marginal likelihood of the sensors' readings. `rtol` is as for log Z."""
        if self.equations.sensors is None:
            raise InputError(
                "a field has no marginal likelihood, only one relative to pure noise: "
                "use log_normaliser"
            )
        return self._likelihood.log_evidence(checked_rtol(rtol), seed)

    def hellinger(self, other: "Posterior") -> float:
        """The exact Hellinger distance to the posterior of the same model for other data."""
        if not self.equations.has_operator_of(other.equations) or self.n != other.n:
            raise InputError(
                "the Hellinger distance needs two posteriors of one problem, with the same n, tau "
                "and sensors (see Sensors.with_values)"
            )
        return self._likelihood.hellinger(other._likelihood.data)

    @cached_property
    def B(self) -> Any:
        """B = A⁻¹C1⁻¹A⁻¹ + λC0⁻¹ as a symmetric PETSc matrix: the matrix of the form ⟨Bu, v⟩."""
        return self.space.petsc_matrix(precision_action(self.equations, self._options, solves=100))

    def _mean_of(self, of: Quantity) -> Array:
        if of not in ("u", "state"):
            raise InputError(f"`of` must be 'u' or 'state', not {of!r}")
        return self._means.of(of)[0]

    def _covariance(self, solves: int, pointwise: bool = False) -> Covariance:
        # Solvers control the error in L², and one value of the solution may be far below its norm.
        options = self._options.tighter(1e-2) if pointwise else self._options
        return Covariance(self.equations, self.n, options, solves)

    @cached_property
    def _diagonals(self) -> Diagonals | None:
        return self.space.exact_variances(self.equations)

    def _deviation(self, of: Quantity, rtol: float, seed: int) -> Estimate[Array]:
        self._mean_of(of)
        if (of, checked_rtol(rtol), seed) not in self._deviations:
            logger.info("computing the standard deviation of %s", "u" if of == "u" else "the state")
            if self._diagonals is None:
                variance = estimate_variance(self.equations, self.n, of, self._options, rtol, seed)
            else:
                exact = getattr(self._diagonals, of) / self.n
                variance = Estimate(exact, np.zeros(len(exact)), True)
            sd = np.sqrt(np.maximum(variance.value, 0))
            error = variance.error / np.where(sd > 0, 2 * sd, 1)
            self._deviations[of, rtol, seed] = Estimate(sd, error, variance.exact)
        return self._deviations[of, rtol, seed]

    def _field(
        self, values: Array, errors: Array, exact: bool, name: str, on_wall: float = 0.0
    ) -> Estimate[Any]:
        field = self.space.nodal_function
        return Estimate(field(values, name, on_wall), field(errors, f"{name}_error", 0.0), exact)
