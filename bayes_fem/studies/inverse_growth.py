"""How the norms of B⁻¹ grow as λ → 0, against Propositions 6.1 and 6.2.

The propositions bound each norm by c · λ^−a. Their c follows from the constant c₃ of the lower
bound in Assumption 3.1 (3), by which B ≥ c₃⁻² C0^(Δ−1) + λC0⁻¹. The norms are held against that
whole bound. A slope alone could not refute it: while q and r still matter at the crossover, a norm
may rise towards its bound with a slope above a.
"""

import math
from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.studies.constants import best_constant
from bayes_fem.studies.modal import ModalModel, in_full, norm
from bayes_fem.studies.slopes import Slope, decay
from bayes_fem.theory import inequalities, inverse_growth, trace_growth

# The crossover's wavenumber stays below that of the last mode by this factor.
_MARGIN = 2.5
# These bound the ratio of the last crossover's wavenumber to the first's.
_SHORTEST_SPAN, _LONGEST_SPAN = 1.4, 4.0


@dataclass(frozen=True)
class Growth:
    """How one norm of B⁻¹ grows as λ falls.

    Attributes:
        norms: Its value at each λ.
        proved: Its proved upper bound at each λ, with the constant factor.
        bound: The a for which that bound is at most a multiple of λ^−a.
        fitted: The slope of the norms over this range of λ; None if there are too few values.
    """

    norms: list[float]
    proved: list[float]
    bound: float
    fitted: Slope | None

    @property
    def share_of_bound(self) -> float:
        """The largest ratio of the norm to its proved bound. The theory says it is at most 1."""
        return max(np.divide(self.norms, self.proved).tolist(), default=math.nan)


@dataclass(frozen=True)
class GrowthStudy:
    """The result of `growth_study`.

    Attributes:
        lams: The values of λ, from the largest down; none if the space has too few modes.
        cases: Each norm, named by the spaces that B⁻¹ maps from and to, and the "trace".
    """

    lams: list[float]
    cases: dict[str, Growth]


def growth_study(problem: InverseProblem, count: int = 4) -> GrowthStudy:
    """Measure how the norms and the trace of B⁻¹ grow as λ → 0, for an observed field. Collective.

    Args:
        problem: The paper's model, on a `Space` or a `SineSpace`.
        count: How many values of λ to try.

    Raises:
        OutsideTheory: If the theory does not cover the model, or gives no rate for it.
    """
    return growth_on_modes(ModalModel.of(problem.frozen()), count)


def growth_on_modes(modal: ModalModel, count: int = 4) -> GrowthStudy:
    """`growth_study` for modes that are at hand."""
    exponents = modal.exponents
    exponents.require_rate()
    weakest, lams = exponents.weakest_index, _lams(modal, count)
    s = (max(exponents.s0, weakest) + 1) / 2
    pairs = [(weakest, weakest), (1, weakest), *[(0, 0), (1, 0)] * (weakest < 0), (s, s), (1, 1)]
    inverses = [modal.inverse_of_B(lam) for lam in lams]
    c3 = best_constant(modal, next(x for x in inequalities(exponents) if x.name == "(3) lower"))

    def growth(norms: list[float], proved: Array, bound: float) -> Growth:
        return Growth(norms, proved.tolist(), bound, decay(lams, np.array(norms)))

    def half_bound(index: float) -> Array:
        """A bound on B^(−1/2) as a map into X^index, by Young's inequality."""
        theta = min(max(exponents.theta(index), 0), 1)
        return np.sqrt((c3**2 * (1 - theta)) ** (1 - theta) * (theta / lams) ** theta)

    cases = {
        f"X^{0 - source:.3g} to X^{target:.3g}": growth(
            [norm(modal.weight(target), each, modal.weight(source)) for each in inverses],
            half_bound(source) * half_bound(target),
            inverse_growth(exponents, source, target),
        )
        for source, target in pairs
    }
    prior = np.linalg.eigvalsh(in_full(modal.weight(2))) ** -1
    cases["trace"] = growth(
        [float(in_full(each).trace()) for each in inverses],
        (1 / (prior**-weakest / c3**2 + lams[:, None] / prior)).sum(axis=1),
        trace_growth(exponents),
    )
    return GrowthStudy(lams.tolist(), cases)


def _lams(modal: ModalModel, count: int) -> Array:
    """Values of λ whose crossovers are as high as the modes allow, and above the first few."""
    (A, C0, C1), eigenvalues = modal.operators, modal.eigenvalues
    # On a cube, this is the eigenvalue of a wave with two half-waves across it.
    least, top = 4 * eigenvalues[0] / modal.space.dimension, eigenvalues[-1] / _MARGIN**2
    if top < _SHORTEST_SPAN**2 * least:
        return np.zeros(0)
    crossovers = np.geomspace(max(least, top / _LONGEST_SPAN**2), top, count)
    return C0.symbol(crossovers) / (A.symbol(crossovers) ** 2 * C1.symbol(crossovers))
