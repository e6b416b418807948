"""How the trace of the posterior covariance converges as the mesh is refined."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior.contraction import trace
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.studies.journal import Journal
from bayes_fem.studies.levels import Level
from bayes_fem.studies.orders import Convergence

logger = logging.getLogger("bayes_fem")

# The unknowns up to which an exact trace is worth its cost: from factors, and from a whole basis.
_LARGEST_BY_FACTORS = {1: 1_000_000, 2: 250_000, 3: 6_000}
_LARGEST_BY_BASIS = 300
# A gap gives an order only if it is above this many standard errors, and the solver's error.
_STANDARD_ERRORS, _SOLVER_ERROR = 4.0, 1e-5


@dataclass(frozen=True)
class TraceStudy:
    values: list[Estimate[float]]
    reference: Estimate[float]
    convergence: Convergence


def trace_study(
    levels: Sequence[Level],
    sizes: Sequence[float],
    limit: Estimate[float] | None,
    rtol: float,
    seed: int,
    journal: Journal,
) -> TraceStudy:
    """Against the continuum's trace `limit` or, without it, against the finest level."""
    values = [
        journal(f"the trace of level {index}", Estimate[float], partial(_trace, level, rtol, seed))
        for index, level in enumerate(levels)
    ]
    pairs = [(each, limit) for each in values] if limit else list(pairwise(values))
    gaps = [abs(first.value - second.value) for first, second in pairs]
    floors = [
        _STANDARD_ERRORS * math.hypot(first.error, second.error) + _SOLVER_ERROR * second.value
        for first, second in pairs
    ]
    if limit:
        return TraceStudy(values, limit, Convergence.of(sizes, gaps, floors))
    errors = [abs(each.value - values[-1].value) for each in values[:-1]]
    return TraceStudy(values, values[-1], Convergence.of(sizes, errors, floors, gaps))


def _trace(level: Level, rtol: float, seed: int) -> Estimate[float]:
    """Exact where that is affordable, since sampling errors would hide those of the mesh."""
    posterior, space = level.posterior, level.problem.space
    logger.info("the trace on %s unknowns", f"{space.pencil.size:,}")
    if space.pencil.size <= _LARGEST_BY_FACTORS[space.dimension] and (
        exact := space.exact_variances(posterior.equations)
    ):
        return Estimate(float(exact.trace / posterior.n), 0.0, True)
    if space.pencil.size <= _LARGEST_BY_BASIS:
        # No number of probes short of a whole basis reaches this.
        rtol = _SOLVER_ERROR
    options = SolverOptions(rtol / 30, level.problem.options.method)
    return trace(Covariance(posterior.equations, posterior.n, options, USUAL_PROBES), rtol, seed)
