"""How the norms of B⁻¹ grow as λ → 0, against Propositions 6.1 and 6.2."""

import logging
from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior.contraction import trace
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.traces import FIRST_PROBES
from bayes_fem.studies.operator_norms import Norm, Product, product_norms
from bayes_fem.studies.resolution import Resolution
from bayes_fem.studies.scale import Scale
from bayes_fem.studies.scope import require_in_theory
from bayes_fem.studies.slopes import Slope, decay
from bayes_fem.studies.weak_form import inverse_of_B
from bayes_fem.theory import Exponents, inverse_growth, trace_growth

logger = logging.getLogger("bayes_fem")

# A slope needs each norm to a few percent only.
_STEPS, _TRACE_RTOL = 4, 0.05
# Further up, the rows of a block differ too much in size for one tolerance.
_LARGEST_KNEE = 16.0


@dataclass(frozen=True)
class Growth:
    """A norm of B⁻¹ at each λ, and the a in λ^−a: as proved to bound it, and as measured."""

    norms: list[Norm]
    bound: float
    fitted: Slope | None


@dataclass(frozen=True)
class GrowthStudy:
    lams: list[float]
    cases: dict[str, Growth]
    """Named by the spaces that B⁻¹ maps from and to, or "trace"."""


def growth_study(problem: InverseProblem, count: int = 4) -> GrowthStudy:
    """For field data, at `count` values of λ that the space resolves. Collective."""
    problem = problem.frozen()
    require_in_theory(problem, "a study of the growth of B⁻¹")
    exponents, resolution = Exponents.of(problem), Resolution(problem)
    exponents.require_rate()
    weakest, method = exponents.weakest_index, problem.options.method
    s = (max(exponents.s0, weakest) + 1) / 2
    pairs = [(weakest, weakest), (1, weakest), *[(0, 0), (1, 0)] * (weakest < 0), (s, s), (1, 1)]
    scale = Scale(problem, rtol=1e-4, solves=200)
    products = [Product([scale.weight(target)], [scale.weight(source)]) for source, target in pairs]
    knees = resolution.knee_range(count, _LARGEST_KNEE * resolution.longest)
    lams = resolution.lam(np.array([knee for knee in knees if resolution.resolves(knee)]))
    rows = []
    for lam in lams:
        logger.info("the norms of the inverse at lambda = %.3g", lam)
        equations, _ = problem.equations(1 / lam, 1.0)
        norms = product_norms(problem.space, products, inverse_of_B(equations, method), _STEPS)
        loose = Covariance(equations, 1.0, SolverOptions(1e-4, method), FIRST_PROBES)
        total = trace(loose, _TRACE_RTOL, seed=0)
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
