"""How the trace of the posterior covariance converges as the mesh is refined."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.posterior.variances import Variances
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.journal import Journal
from bayes_fem.studies.orders import Convergence

logger = logging.getLogger("bayes_fem")

# Past so many unknowns, probes to a study's loose tolerance are quicker than a selected inverse.
_LARGEST_BY_FACTORS = {1: 1_000_000, 2: 250_000, 3: 6_000}
# Up to this many unknowns, an exact trace is worth one solve for each.
_LARGEST_BY_BASIS = 300
# A difference of traces gives an order only above so many standard errors plus the solver's error.
_STANDARD_ERRORS, _SOLVER_ERROR = 4.0, 1e-5


@dataclass(frozen=True)
class TraceStudy:
    """The result of `trace_study`.

    Attributes:
        values: tr C on each level.
        reference: The continuum's trace, or else that of the finest level.
        convergence: Of the values towards the reference.
    """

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
    """Compute tr C on each level, and its orders of convergence. Collective.

    Args:
        levels, sizes: The levels from coarse to fine, and the h of each.
        limit: The continuum's trace. Without it, the finest level is the reference.
        rtol: The standard error allowed in a trace that has to be estimated, as a share of it.
        seed: For the probes of such an estimate.
        journal: Keeps each level's trace, for a run that is resumed.
    """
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
    """tr C: exact where that is affordable, since sampling errors would hide those of the mesh."""
    posterior, space = level.posterior, level.problem.space
    logger.info("the trace on %s unknowns", f"{space.size:,}")
    if space.size <= _LARGEST_BY_BASIS:
        # Probes cannot reach this accuracy, so the trace is summed over a whole basis.
        rtol = _SOLVER_ERROR
    options = level.problem.options.with_rtol(rtol / 30)
    variances = Variances(posterior.equations, posterior.n, options)
    if space.size > _LARGEST_BY_FACTORS[space.dimension]:
        return variances.covariance(USUAL_PROBES).estimated_trace(rtol, seed)
    return variances.trace(rtol, seed)
