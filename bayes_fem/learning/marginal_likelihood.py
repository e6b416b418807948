"""The marginal likelihood, or evidence, of one problem as a function of λ and n.

In the notation of `posterior.evidence`, n enters only in closed form, so all the work is in the
terms Q(λ) and D(λ). The classes here are the methods of finding those for many λ.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from bayes_fem.errors import InputError
from bayes_fem.learning.sampled_spectrum import SampledSpectrum
from bayes_fem.learning.unit_problem import UnitProblem
from bayes_fem.learning.whitened_readings import FEW_SENSORS, WhitenedReadings, can_decompose
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.determinant import IntegratedDeterminant, log_determinant
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.evidence import (
    EvidenceTerms,
    LogDensity,
    NoiseShares,
    Numbers,
    evidence_solver,
    solved_terms,
    terms_and_shares,
)
from bayes_fem.posterior.gauss_newton import Start
from bayes_fem.posterior.stand_ins import require_posterior, stand_ins
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.solvers.block import BlockFactors
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.plan import plan
from bayes_fem.solvers.solver import Solver
from bayes_fem.solvers.structure import EllipticStructure

# This far in log λ beyond the scales of the problem, the evidence has reached its limit.
_MARGIN = 12.0
# This far below the first mode in log λ, solves lose their digits. Only a known noise leads there.
_SPAN = 36.0
_EVIDENCE_RTOL = 1e-6
# The error of a mode, in posterior sd, shows in D, whose differences give a fit's intervals.
_MODE_TOLERANCE = 1e-4
# Averaging q and r may move the maximum by so many standard errors.
_HARMLESS_SHIFT = 0.1


class AveragingMisleads(Exception):
    """Averaging q and r would move the maximum, so the search must start again without it."""


class MarginalLikelihood(ABC):
    """The evidence of a problem for any λ and n. Creating it and its methods are collective.

    Its values are the same on all ranks to the last bit, so that searches stay in step.

    Attributes:
        is_cheap: Whether a further λ needs no solve.
        scales: The log λ at which the data begin to determine the last mode, and the first.
    """

    is_cheap: bool
    scales: tuple[float, float]

    def __init__(self, problem: UnitProblem) -> None:
        self.problem = problem

    @abstractmethod
    def terms(self, log_lam: float) -> EvidenceTerms:
        """Q and D at one log λ."""

    @abstractmethod
    def tabulated(self, low: float, high: float) -> Callable[[Array], EvidenceTerms]:
        """`terms` for arrays of log λ within these limits, as a function that needs no solve."""

    @abstractmethod
    def for_other(self, problem: UnitProblem) -> "MarginalLikelihood":
        """The evidence of another problem by the same method, so that their errors are alike."""

    def estimate(self, log_lam: float, log_n: float) -> Estimate[float]:
        """The log evidence of sensors, or log Z of a field, with its standard error."""
        terms = self.terms(log_lam)
        return self.problem.log_density.estimate(terms, log_n, self._determinant_error(log_lam))

    def shares(self, log_lam: float) -> NoiseShares | None:
        """Those at a log λ, if they cost little more than its `terms`. Ask for them first."""
        return None

    def first_log_lam(self) -> float:
        """A guess at the best log λ, at which the data determine a small share of their modes."""
        count = self.problem.count
        return self.problem.log_lam_for(min(count / 10, 3 * math.sqrt(count)))

    def limits(
        self, tau: float | None, n: float | None, margin: float = _MARGIN
    ) -> tuple[float, float]:
        """The least and the largest log λ worth trying, given τ and n if they are known."""
        problem, (low, high) = self.problem, self.scales
        if n is not None:
            return low - margin - max(math.log(n * problem.total), 0), high + margin
        if tau is not None:
            all_noise = math.log(problem.total / problem.count / tau**2)
            low, high = min(low, all_noise), max(high, all_noise)
        return max(low - margin, self.scales[1] - _SPAN), high + margin

    def start(self, log_lam: float) -> Start | None:
        """Where the search for the mode at a log λ should begin, if there is such a search."""
        return None

    def _determinant_error(self, log_lam: float) -> float:
        return 0.0


class Spectrum(NamedTuple):
    """For each principal contrast of the readings, its prior variance and its squared value."""

    variances: Array
    squares: Array

    def terms(self, log_lam: Numbers) -> EvidenceTerms:
        """Q and D, at one log λ or at each of several."""
        ratios = np.multiply.outer(np.exp(-log_lam), self.variances)
        square = (self.squares / (1 + ratios)).sum(axis=-1)
        return EvidenceTerms(square, np.log1p(ratios).sum(axis=-1))


class LowRankEvidence(MarginalLikelihood):
    """From the singular values of the readings. After a solve for each, a value costs O(m).

    Args:
        for_posterior: Whether to make the solves accurate enough for a posterior, and keep them.
    """

    is_cheap = True

    def __init__(self, problem: UnitProblem, for_posterior: bool = True) -> None:
        super().__init__(problem)
        readings = WhitenedReadings(problem.linear)
        # The decomposition is made as accurate as its λ needs, and must serve the smallest.
        lam = math.exp(problem.log_lam_for(problem.count) - _MARGIN)
        if for_posterior:
            vectors, values = readings.contrasts(lam, None, problem.shared)
        else:
            # The evidence needs only few digits of the least singular value that matters.
            least_over_largest = math.sqrt(lam / math.exp(problem.log_lam_for(0)))
            rtol = min(least_over_largest, _EVIDENCE_RTOL)
            vectors, values = readings.contrasts(lam, rtol, problem.shared)
        squares = values**2, (readings.residuals @ vectors) ** 2
        self.spectrum = Spectrum(*problem.space.comm.bcast(squares))
        seen = self.spectrum.variances[self.spectrum.variances > 0]
        if len(seen) == 0 or math.log(seen.max()) < problem.log_lam_for(0) - 60:
            raise InputError("the sensors see nothing of u: they all lie where the state is given")
        self.scales = math.log(seen.min()), math.log(seen.max())

    def terms(self, log_lam: Numbers) -> EvidenceTerms:
        return self.spectrum.terms(log_lam)

    def tabulated(self, low: float, high: float) -> Callable[[Array], EvidenceTerms]:
        return self.terms

    def for_other(self, problem: UnitProblem) -> MarginalLikelihood:
        return LowRankEvidence(problem, for_posterior=False)


class SolvedEvidence(MarginalLikelihood):
    """Q comes from a posterior solve for each λ. The subclasses differ in how they find D."""

    is_cheap = False
    _seeks_exact_determinant = False
    # Q is interpolated in this form, and turned back by the second function.
    _forms: tuple[Callable[[Array], Array], Callable[[Array], Array]] = np.log, np.exp

    def __init__(self, problem: UnitProblem) -> None:
        super().__init__(problem)
        most = min(problem.count, problem.space.size)
        self.scales = problem.log_lam_for(most), problem.log_lam_for(0)
        self._linear = problem.linear
        self._known: dict[float, tuple[EvidenceTerms, float]] = {}

    def terms(self, log_lam: float) -> EvidenceTerms:
        if log_lam not in self._known:
            self._known[log_lam] = self.problem.space.comm.bcast(self._solved(log_lam))
        return self._known[log_lam][0]

    def tabulated(self, low: float, high: float) -> Callable[[Array], EvidenceTerms]:
        # Both log Q and D are analytic within π of the real axis.
        nodes = chebyshev.chebpts1(8 + math.ceil(1.2 * (high - low)))
        middle, half = (high + low) / 2, (high - low) / 2
        squares, determinants = np.array([self.terms(middle + half * x) for x in nodes]).T
        series = chebyshev.chebfit(
            nodes, np.column_stack([self._forms[0](squares), determinants]), len(nodes) - 1
        )

        def terms(log_lam: Array) -> EvidenceTerms:
            square, determinant = chebyshev.chebval((log_lam - middle) / half, series)
            return EvidenceTerms(self._forms[1](square), determinant)

        return terms

    def _solved(self, log_lam: float) -> tuple[EvidenceTerms, float]:
        """The `terms`, and the standard error of D."""
        solver = evidence_solver(self._linear, math.exp(log_lam), self._seeks_exact_determinant)
        square, of_trend = self._terms_by(solver, log_lam)
        determinant = self._determinant(log_lam, solver)
        return EvidenceTerms(square, determinant.value + of_trend), determinant.error

    def _terms_by(self, solver: Solver, log_lam: float) -> EvidenceTerms:
        """Q, and the trend's part of D."""
        return solved_terms(solver, self._linear.detrended)

    @abstractmethod
    def _determinant(self, log_lam: float, solver: Solver) -> Estimate[float]:
        """D without the trend's part. The solver has just been used for this λ."""

    def _determinant_error(self, log_lam: float) -> float:
        return self._known[log_lam][1]


class FactorisedEvidence(SolvedEvidence):
    """D is exact: from the sparse factors of whole powers, or from known eigenvalues."""

    _seeks_exact_determinant = True

    def __init__(self, problem: UnitProblem) -> None:
        super().__init__(problem)
        self._shares: dict[float, NoiseShares | None] = {}

    def for_other(self, problem: UnitProblem) -> MarginalLikelihood:
        return FactorisedEvidence(problem)

    def shares(self, log_lam: float) -> NoiseShares | None:
        self._shares.setdefault(log_lam, None)
        self.terms(log_lam)
        return self._shares[log_lam]

    def _terms_by(self, solver: Solver, log_lam: float) -> EvidenceTerms:
        has_factors = isinstance(solver, BlockFactors) and solver.equations.readings is not None
        if log_lam not in self._shares or not has_factors:
            return super()._terms_by(solver, log_lam)
        terms, shares = terms_and_shares(solver, self._linear.detrended, 0)
        self._shares[log_lam] = self.problem.space.comm.bcast(shares)
        return terms

    def _determinant(self, log_lam: float, solver: Solver) -> Estimate[float]:
        return log_determinant(solver.equations, self.problem.options, 1e-3, 0, solver)


class ProbedEvidence(SolvedEvidence):
    """D is estimated from posterior solves for the random probes of a seed. It suits any model."""

    def __init__(self, problem: UnitProblem, seed: int) -> None:
        super().__init__(problem)
        self._seed = seed
        self._integrated = IntegratedDeterminant(problem.equations, problem.options, seed)

    def for_other(self, problem: UnitProblem) -> MarginalLikelihood:
        return ProbedEvidence(problem, self._seed)

    def degrees_of_freedom(self, log_lam: float) -> float:
        """An estimate of the number of modes that the data determine, which is −dD / d log λ."""
        return self._integrated.degrees_of_freedom(log_lam, self._seed).value

    def _determinant(self, log_lam: float, solver: Solver) -> Estimate[float]:
        return self._integrated(log_lam)


class AveragedEvidence(SolvedEvidence):
    """For a field. With q and r replaced by their means, D is a sum over the eigenvalues of A0.

    What q and r add to that sum comes from the low modes. It is then the same for all priors and
    λ, and does not move the maximum. `estimate` checks this, and includes it. Both `estimate` and
    `for_other` raise `AveragingMisleads` where it does not hold.
    """

    def __init__(self, problem: UnitProblem, spectrum: SampledSpectrum) -> None:
        super().__init__(problem)
        structure, mu = _field_structure(problem), spectrum.eigenvalues
        assert structure is not None
        self._structure, self._spectrum = structure, spectrum
        with np.errstate(over="ignore"):
            self._variances = 1 / (structure.penalty_symbol(mu) * structure.C1.symbol(mu))

    def for_other(self, problem: UnitProblem) -> MarginalLikelihood:
        old, new, spectrum = self._structure, _field_structure(problem), self._spectrum
        if new is None or not (new.is_diagonal or (new.A == old.A and new.C0.variable is None)):
            raise AveragingMisleads
        if new.laplacian is not old.laplacian:
            spectrum = SampledSpectrum(new.laplacian, problem.options, spectrum.seed)
        return AveragedEvidence(problem, spectrum)

    def estimate(self, log_lam: float, log_n: float) -> Estimate[float]:
        if self._structure.is_diagonal:
            return super().estimate(log_lam, log_n)
        actual = ProbedEvidence(self.problem, self._spectrum.seed)
        # The degrees of freedom are the slope of D, and about its curvature.
        averaged = self._spectrum.trace(1 - 1 / (1 + self._variances / math.exp(log_lam))).value
        shift = abs(actual.degrees_of_freedom(log_lam) - averaged) / math.sqrt(averaged)
        if self.problem.space.comm.bcast(shift > _HARMLESS_SHIFT):
            raise AveragingMisleads
        return actual.estimate(log_lam, log_n)

    def _determinant(self, log_lam: float, solver: Solver) -> Estimate[float]:
        return self._spectrum.trace(np.log1p(self._variances / math.exp(log_lam)))


@dataclass
class _Best:
    """The mode with the highest evidence so far, and its space."""

    log_evidence: float = -math.inf
    space: object = None
    start: Start | None = None


class LaplaceEvidence(SolvedEvidence):
    """Laplace's approximation, for a posterior that is not Gaussian. It holds for n = 1 only.

    Each λ has a mode of its own, and a linear problem there, which gives D. Q takes up all the
    rest, and may be negative. The search for a mode starts from that of the nearest λ, or else from
    the best of any other problem.
    """

    _forms = np.asarray, np.asarray
    _seeks_exact_determinant = True

    def __init__(self, problem: UnitProblem, seed: int, best: _Best | None = None) -> None:
        super().__init__(problem)
        assert problem.exact is not None
        (self._exact, self._data), self._seed, self._best = problem.exact, seed, best or _Best()
        self._starts: dict[float, Start] = {}
        if best is None:
            require_posterior(self._data)

    def for_other(self, problem: UnitProblem) -> MarginalLikelihood:
        return LaplaceEvidence(problem, self._seed, self._best)

    def estimate(self, log_lam: float, log_n: float) -> Estimate[float]:
        return replace(super().estimate(log_lam, log_n), is_laplace=True)

    def first_log_lam(self) -> float:
        # A prior far wider than the user's would make the first search for a mode the hardest.
        return max(super().first_log_lam(), min(0.0, self.scales[1]))

    def start(self, log_lam: float) -> Start | None:
        if self._starts:
            return self._starts[min(self._starts, key=lambda known: abs(known - log_lam))]
        return self._best.start if self._best.space == self.problem.space.whole else None

    def _solved(self, log_lam: float) -> tuple[EvidenceTerms, float]:
        tau, start = math.exp(-log_lam / 2), self.start(log_lam)
        mode = self._exact.mode(self._data, tau, start, _MODE_TOLERANCE)
        self._linear, self._starts[log_lam] = mode.problem, mode.start
        terms, error = super()._solved(log_lam)
        value = LogDensity(mode.problem)(terms, 0.0) + sum(x.excess for x in stand_ins(mode.point))
        # The tangents and their factors are not kept.
        self._linear, value = self.problem.linear, self.problem.space.comm.bcast(float(value))
        if value > self._best.log_evidence:
            vars(self._best).update(vars(_Best(value, self.problem.space.whole, mode.start)))
        square = 2 * (self.problem.log_density(terms._replace(square=0.0), 0.0) - value)
        return terms._replace(square=square), error

    def _determinant(self, log_lam: float, solver: Solver) -> Estimate[float]:
        return log_determinant(solver.equations, self.problem.options, None, self._seed, solver)


def marginal_likelihood(
    problem: UnitProblem,
    seed: int,
    *,
    few_sensors: int = FEW_SENSORS,
    for_posterior: bool = True,
    powers_vary: bool = False,
    may_average: bool = False,
) -> MarginalLikelihood:
    """The evidence by the quickest method that is exact, or else by an estimate. Collective.

    Args:
        seed: For the probes of an estimate.
        few_sensors: Up to so many readings are decomposed, even if sparse factors would do.
        for_posterior: As for `LowRankEvidence`.
        powers_vary: Whether the method must also serve other exponents. Those have no sparse
            factors, even if this problem has.
        may_average: Whether the caller is prepared for `AveragingMisleads`.
    """
    if problem.exact is not None:
        return LaplaceEvidence(problem, seed)
    equations, options = problem.equations, problem.options
    is_decomposable = can_decompose(problem.linear)
    if is_decomposable and equations.misfit.noise_space.size <= few_sensors:
        return LowRankEvidence(problem, for_posterior)
    at_first_mode = equations.with_lam(math.exp(problem.log_lam_for(0)))
    solver = plan(at_first_mode, options.for_solves(0), "determinant").solver
    if solver not in (None, LowRankSolver) and not (powers_vary and solver is BlockFactors):
        return FactorisedEvidence(problem)
    if is_decomposable:
        return LowRankEvidence(problem, for_posterior)
    # A smaller space is probed with a whole basis, which leaves no random error.
    structure = _field_structure(problem)
    if may_average and structure is not None and problem.space.size > USUAL_PROBES:
        return AveragedEvidence(problem, SampledSpectrum(structure.laplacian, options, seed))
    return ProbedEvidence(problem, seed)


def _field_structure(problem: UnitProblem) -> EllipticStructure | None:
    """The operators of a problem whose data are a whole field, and None for any other."""
    return problem.equations.structure if problem.equations.readings is None else None
