"""The variances of a posterior for known trend coefficients, each by the quickest route."""

import logging
from functools import cached_property

import numpy as np

from bayes_fem.inference import contraction
from bayes_fem.inference.blocks import unit_vectors
from bayes_fem.inference.covariance import Covariance
from bayes_fem.inference.equations import Diagonals, NormalEquations, Quantity
from bayes_fem.inference.estimate import Estimate, checked_rtol
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.traces import USUAL_PROBES
from bayes_fem.inference.variance import estimate_variance
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

logger = logging.getLogger("bayes_fem")

# Solves for so many points cost about as much as the exact variance everywhere.
_POINTS_PER_SELECTED_INVERSE = 100
# Between the nodes, the variance at a sensor stronger than this is a small difference of theirs.
_STRONGEST_INTERPOLATED = 1e4


class Spread:
    """It keeps results, but no solver: factors are large, and use up MPI's communicators."""

    def __init__(self, equations: NormalEquations, n: float, options: SolverOptions) -> None:
        self._equations, self._n, self._options = equations, n, options
        self._at_nodes: dict[tuple[Quantity, float, int], Estimate[Array]] = {}

    def covariance(self, solves: int, pointwise: bool = False) -> Covariance:
        # Solvers control the error in L², and one value of the solution may be far below its norm.
        options = self._options.tighter(1e-2) if pointwise else self._options
        return Covariance(self._equations, self._n, options, solves)

    def at_nodes(self, of: Quantity, rtol: float, seed: int) -> Estimate[Array]:
        if (of, checked_rtol(rtol), seed) not in self._at_nodes:
            logger.info("computing the standard deviation of %s", "u" if of == "u" else "the state")
            if self._diagonals is None:
                found = estimate_variance(self._equations, self._n, of, self._options, rtol, seed)
            else:
                exact = getattr(self._diagonals, of) / self._n
                found = Estimate(exact, np.zeros(len(exact)), True)
            self._at_nodes[of, rtol, seed] = found
        return self._at_nodes[of, rtol, seed]

    def at_points(self, probes: Readings, of: Quantity) -> Array:
        if (
            (len(probes) > _POINTS_PER_SELECTED_INVERSE or "_diagonals" in vars(self))
            and self._equations.sensor_strength < _STRONGEST_INTERPOLATED
            and self._diagonals
            and self._diagonals.at
        ):
            return np.maximum(probes.gathered(self._diagonals.at(probes, of)), 0) / self._n
        return self.covariance(len(probes), pointwise=True).variances(
            lambda block: probes.spread(unit_vectors(block, probes.owned)), len(probes), of
        )

    def trace(self, rtol: float, seed: int) -> Estimate[float]:
        # Where the exact variances are affordable, they cost less than the probes would.
        if not self._equations.space.exact_traces(self._equations) and self._diagonals:
            return Estimate(self._diagonals.trace / self._n, 0.0, True)
        return contraction.trace(self.covariance(USUAL_PROBES), rtol, seed)

    @cached_property
    def _diagonals(self) -> Diagonals | None:
        return self._equations.space.exact_variances(self._equations)
