"""The variances of a posterior for known trend coefficients, each by the quickest route."""

import logging
from functools import cached_property

import numpy as np

from bayes_fem.posterior import contraction
from bayes_fem.model.batches import unit_vectors
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.solvers.equations import Diagonals, NormalEquations, Quantity
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.model.data import Readings
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.posterior.sampled_variance import (
    EXACT_RTOL,
    estimate_variance,
    from_factors,
    from_prior_kernel,
)
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

logger = logging.getLogger("bayes_fem")

# Solves for so many points cost about as much as the exact variance everywhere.
_POINTS_PER_SELECTED_INVERSE = 100


class Spread:
    """It keeps results, but no solver: factors are large, and use up MPI's communicators."""

    def __init__(self, equations: NormalEquations, n: float, options: SolverOptions) -> None:
        self._equations, self._n, self._options = equations, n, options
        self._comm = equations.space.comm
        self._at_nodes: dict[tuple[Quantity, float, int], Estimate[Array]] = {}

    def covariance(self, solves: int, pointwise: bool = False) -> Covariance:
        # Solvers control the error in L², and one value of the solution may be far below its norm.
        options = self._options.tighter(1e-2) if pointwise else self._options
        return Covariance(self._equations, self._n, options, solves)

    def at_nodes(self, of: Quantity, rtol: float, seed: int) -> Estimate[Array]:
        if (of, checked_rtol(rtol), seed) not in self._at_nodes:
            logger.info("computing the standard deviation of %s", "u" if of == "u" else "the state")
            found = None
            if (diagonals := self._diagonals) is not None:
                values = getattr(diagonals, of) / self._n
                found = from_factors(values, diagonals.error * np.abs(values), rtol, self._comm)
            self._at_nodes[of, rtol, seed] = found or estimate_variance(
                self._equations, self._n, of, self._options, rtol, seed
            )
        return self._at_nodes[of, rtol, seed]

    def at_points(self, probes: Readings, of: Quantity) -> Array:
        """Each to the solver's tolerance, whichever route gives it."""
        variances, unknown = np.zeros(len(probes)), np.arange(len(probes))
        if (found := self._at_all_points(probes, of)) is not None:
            variances, errors = (each / self._n for each in found)
            # Next to a precise sensor the variance is a small difference of large terms.
            unknown = np.flatnonzero(~(errors <= 2 * self._options.rtol * variances))
        variances[unknown] = self.covariance(len(unknown), pointwise=True).variances(
            lambda block: probes.spread(unit_vectors(unknown[block], probes.owned)),
            len(unknown),
            of,
        )
        return variances

    def trace(self, rtol: float, seed: int) -> Estimate[float]:
        # Where the exact variances are affordable, they cost less than the probes would.
        if (
            not self._equations.space.exact_traces(self._equations)
            and self._diagonals
            and self._diagonals.error <= EXACT_RTOL
        ):
            return Estimate(self._diagonals.trace / self._n, 0.0, True)
        return contraction.trace(self.covariance(USUAL_PROBES), rtol, seed)

    def _at_all_points(self, probes: Readings, of: Quantity) -> tuple[Array, Array] | None:
        """n times the variances, and bounds on their errors, if that is quicker than solving."""
        are_many = len(probes) > _POINTS_PER_SELECTED_INVERSE
        if (are_many or "_diagonals" in vars(self)) and self._diagonals and self._diagonals.at:
            values, errors = self._diagonals.at(probes, of)
            return probes.gathered(values), probes.gathered(errors)
        return from_prior_kernel(self._equations, probes, of, self._options) if are_many else None

    @cached_property
    def _diagonals(self) -> Diagonals | None:
        return self._equations.space.exact_variances(self._equations)
