"""How the norms of B⁻¹ grow as λ → 0, against Propositions 6.1 and 6.2."""

import logging
from dataclasses import dataclass

import numpy as np

from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.traces import FIRST_PROBES
from bayes_fem.posterior.variances import Variances
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.operator_norms import Norm, Product, product_norms
from bayes_fem.studies.resolution import Resolution
from bayes_fem.studies.scale import Scale
from bayes_fem.studies.scope import field_equations, paper_model
from bayes_fem.studies.slopes import Slope, decay
from bayes_fem.studies.weak_form import inverse_of_B
from bayes_fem.theory import Exponents, inverse_growth, trace_growth

logger = logging.getLogger("bayes_fem")

# A slope needs each norm to a few percent only.
_STEPS, _RTOL, _TRACE_RTOL = 4, 1e-4, 0.05
# Beyond this multiple of the lowest wavenumber, the vectors that are solved for together differ too
# much in size for one tolerance.
_LARGEST_CROSSOVER = 16.0


@dataclass(frozen=True)
class Growth:
    """How one norm of B⁻¹ grows, like λ^−a, as λ falls.

    Attributes:
        norms: Its value at each λ.
        bound: The a of the upper bound that is proved.
        fitted: The a that is measured; None if there are too few values.
    """

    norms: list[Norm]
    bound: float
    fitted: Slope | None


@dataclass(frozen=True)
class GrowthStudy:
    """The result of `growth_study`.

    Attributes:
        lams: The values of λ, from the largest down.
        cases: Each norm, named by the spaces that B⁻¹ maps from and to, and the "trace".
    """

    lams: list[float]
    cases: dict[str, Growth]


def growth_study(problem: InverseProblem, count: int = 4) -> GrowthStudy:
    """Measure how the norms and the trace of B⁻¹ grow as λ → 0, for an observed field. Collective.

    Args:
        problem: The paper's model, on a `Space` or a `SineSpace`.
        count: How many values of λ to try. Those that the space does not resolve are left out.

    Raises:
        OutsideTheory: If the theory does not cover the model, or gives no rate for it.
    """
    problem = problem.frozen()
    paper_model(problem, "a study of the growth of B⁻¹")
    exponents, resolution = Exponents.of(problem), Resolution(problem)
    exponents.require_rate()
    weakest, options = exponents.weakest_index, problem.options.with_rtol(_RTOL)
    s = (max(exponents.s0, weakest) + 1) / 2
    pairs = [(weakest, weakest), (1, weakest), *[(0, 0), (1, 0)] * (weakest < 0), (s, s), (1, 1)]
    scale = Scale(problem, _RTOL, solves=200)
    products = [Product([scale.weight(target)], [scale.weight(source)]) for source, target in pairs]
    crossovers = resolution.crossover_range(count, _LARGEST_CROSSOVER * resolution.lowest)
    lams = resolution.lam(
        np.array([crossover for crossover in crossovers if resolution.resolves(crossover)])
    )
    rows = []
    for lam in lams:
        logger.info("the norms of the inverse at lambda = %.3g", lam)
        equations = field_equations(problem, 1 / lam, 1.0)
        norms = product_norms(problem.space, products, inverse_of_B(equations, options), _STEPS)
        variances = Variances(equations, 1.0, options)
        if isinstance(problem.space, SineSpace):
            total = variances.trace(_TRACE_RTOL, seed=0)
        else:
            # At this tolerance, the first probes are quicker than a selected inverse.
            total = variances.covariance(FIRST_PROBES).estimated_trace(_TRACE_RTOL, seed=0)
        rows.append([*norms, Norm(total.value, total.error)])
    bounds = {
        f"X^{0 - source:.3g} to X^{target:.3g}": inverse_growth(exponents, source, target)
        for source, target in pairs
    } | {"trace": trace_growth(exponents)}
    cases = {}
    for index, (name, bound) in enumerate(bounds.items()):
        norms = [row[index] for row in rows]
        values, errors = np.reshape([(each.value, each.error) for each in norms], (-1, 2)).T
        cases[name] = Growth(norms, bound, decay(lams, values, errors))
    return GrowthStudy(lams.tolist(), cases)
