"""The evidence of one problem as a function of λ. For m readings beyond those that a trend takes,

    log p(y | n, λ) = constant + (m log n − n Q(λ) − D(λ)) / 2,

where Q is the least sum of misfit and penalty, and D a log determinant. So n costs nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.polynomial import chebyshev

from bayes_fem.errors import InputError
from bayes_fem.learning.observed import Observed
from bayes_fem.learning.probed_determinant import ProbedDeterminant
from bayes_fem.learning.sampled_spectrum import SampledSpectrum
from bayes_fem.learning.spectrum import FEW_SENSORS, contrasts, rough_contrasts
from bayes_fem.linalg.costs import FACTOR_BYTES_PER_RANK, factor_bytes
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.determinant import log_determinant
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.solvers.equations import Solver
from bayes_fem.solvers.low_rank import LowRankSolver

type Numbers = float | Array
type Terms = tuple[Numbers, Numbers]
"""Q and D."""

# This far in log λ beyond the scales of the problem, the evidence has reached its limit.
_MARGIN = 12.0
# This far below the first mode in log λ, solves lose their digits. Only a known noise leads there.
_SPAN = 36.0
_EVIDENCE_RTOL = 1e-6
# By so many standard errors may averaging q and r move the maximum.
_HARMLESS_SHIFT = 0.1


class AveragingMisleads(Exception):
    """The search must start again, with the determinant of the model as it is."""


class Curve(ABC):
    """Its values are the same on all ranks to the last bit, so that searches stay in step."""

    is_cheap: bool
    scales: tuple[float, float]
    """The log λ at which the data begin to determine the last mode, and the first."""

    def __init__(self, observed: Observed) -> None:
        self.observed = observed

    @abstractmethod
    def terms(self, log_lam: float) -> Terms: ...

    @abstractmethod
    def tabulated(self, low: float, high: float) -> Callable[[Array], Terms]:
        """`terms` for arrays within these limits, at no further cost."""

    @abstractmethod
    def for_other(self, observed: Observed) -> "Curve":
        """By the same method, so that the two can be compared."""

    def log_density(self, terms: Terms, log_n: Numbers) -> Numbers:
        square, determinant = terms
        seen = self.observed
        return seen.constant + (seen.count * log_n - np.exp(log_n) * square - determinant) / 2

    def estimate(self, log_lam: float, log_n: float) -> Estimate[float]:
        """The log evidence of sensors, or log Z of a field."""
        value, seen = self.log_density(self.terms(log_lam), log_n), self.observed
        if seen.is_field:
            value -= self.log_density((seen.total, 0.0), log_n)
        error = self._determinant_error(log_lam)
        return Estimate(float(value), error / 2, error == 0)

    def limits(
        self, tau: float | None, n: float | None, margin: float = _MARGIN
    ) -> tuple[float, float]:
        """The log λ worth trying. A known τ or n ties λ to the size of the data."""
        seen, (low, high) = self.observed, self.scales
        if n is not None:
            return low - margin - max(math.log(n * seen.total), 0), high + margin
        if tau is not None:
            all_noise = math.log(seen.total / seen.count / tau**2)
            low, high = min(low, all_noise), max(high, all_noise)
        return max(low - margin, self.scales[1] - _SPAN), high + margin

    def _determinant_error(self, log_lam: float) -> float:
        return 0.0


class SpectralCurve(Curve):
    """After solves for each sensor, a value costs O(m)."""

    is_cheap = True

    def __init__(self, observed: Observed, for_posterior: bool = True) -> None:
        super().__init__(observed)
        # The decomposition is made as accurate as its λ needs, and must serve the smallest.
        equations = observed.at(observed.log_lam_for(observed.count) - _MARGIN)
        if for_posterior:
            columns, gains = contrasts(equations, observed.readings, observed.options)
        else:
            # The evidence needs few digits of the least gain. This is its share of the largest.
            least_gain = math.sqrt(equations.lam / math.exp(observed.log_lam_for(0)))
            rtol = min(least_gain, _EVIDENCE_RTOL)
            columns, gains = rough_contrasts(equations, observed.readings, observed.options, rtol)
        squares = gains**2, (observed.readings.rest @ columns) ** 2
        self._variances, self._squares = observed.space.comm.bcast(squares)
        seen = self._variances[self._variances > 0]
        if len(seen) == 0 or math.log(seen.max()) < observed.log_lam_for(0) - 60:
            raise InputError("the sensors see nothing of u: they all lie where the state is given")
        self.scales = math.log(seen.min()), math.log(seen.max())

    def terms(self, log_lam: Numbers) -> Terms:
        ratios = np.multiply.outer(np.exp(-log_lam), self._variances)
        return (self._squares / (1 + ratios)).sum(axis=-1), np.log1p(ratios).sum(axis=-1)

    def tabulated(self, low: float, high: float) -> Callable[[Array], Terms]:
        return self.terms

    def for_other(self, observed: Observed) -> Curve:
        return SpectralCurve(observed, for_posterior=False)


class SolvedCurve(Curve):
    """Each λ costs a solve. The kinds differ in where D comes from."""

    is_cheap = False

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        most = min(observed.count, observed.space.pencil.size)
        self.scales = observed.log_lam_for(most), observed.log_lam_for(0)
        self._options = observed.options
        self._known: dict[float, Terms] = {}

    def terms(self, log_lam: float) -> Terms:
        if log_lam not in self._known:
            solver = self.observed.solver(log_lam, self._options)
            square, of_trend = self.observed.solved_terms(log_lam, solver)
            found = square, self._determinant(log_lam, solver) + of_trend
            self._known[log_lam] = self.observed.space.comm.bcast(found)
        return self._known[log_lam]

    def tabulated(self, low: float, high: float) -> Callable[[Array], Terms]:
        # Both log Q and D are analytic within π of the real axis.
        nodes = chebyshev.chebpts1(8 + math.ceil(1.2 * (high - low)))
        middle, half = (high + low) / 2, (high - low) / 2
        squares, determinants = np.transpose([self.terms(middle + half * x) for x in nodes])
        series = chebyshev.chebfit(
            nodes, np.column_stack([np.log(squares), determinants]), len(nodes) - 1
        )

        def terms(log_lam: Array) -> Terms:
            log_square, determinant = chebyshev.chebval((log_lam - middle) / half, series)
            return np.exp(log_square), determinant

        return terms

    @abstractmethod
    def _determinant(self, log_lam: float, solver: Solver) -> float:
        """Without the trend's share. The solver has just been used for this λ."""


class FactorisedCurve(SolvedCurve):
    """For whole powers, whose sparse factors give D exactly."""

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        space, fields = observed.space, len(observed.equations.penalty)
        room = FACTOR_BYTES_PER_RANK * space.comm.size / 2
        fits = factor_bytes(space.pencil.size, fields, space.dimension) < room
        if fits and self._options.method == "auto":
            # The factors are needed anyway.
            self._options = replace(self._options, method="direct")

    def for_other(self, observed: Observed) -> Curve:
        return FactorisedCurve(observed)

    def _determinant(self, log_lam: float, solver: Solver) -> float:
        seen = self.observed
        return log_determinant(seen.at(log_lam), seen.options, 1e-3, 0, solver).value


class ProbedCurve(SolvedCurve):
    """For any model, by posterior solves for random probes."""

    def __init__(self, observed: Observed, seed: int) -> None:
        super().__init__(observed)
        self._seed = seed
        self.probed = ProbedDeterminant(observed.equations, observed.options, self.scales[1], seed)

    def for_other(self, observed: Observed) -> Curve:
        return ProbedCurve(observed, self._seed)

    def _determinant(self, log_lam: float, solver: Solver) -> float:
        return self.probed(log_lam).value

    def _determinant_error(self, log_lam: float) -> float:
        return self.probed(log_lam).error


class AveragedCurve(SolvedCurve):
    """For a field. With q and r replaced by their means, D is a sum over the eigenvalues of A0.

    What q and r add to that sum comes from the long waves. It is then the same for all priors and
    λ, and does not move the maximum. `estimate` checks this, and includes it.
    """

    def __init__(self, observed: Observed, spectrum: SampledSpectrum) -> None:
        super().__init__(observed)
        self._spectrum = spectrum
        with np.errstate(over="ignore"):
            equations, mu = observed.equations, spectrum.eigenvalues
            self._variances = 1 / (equations.penalty_symbol(mu) * equations.C1.symbol(mu))

    def for_other(self, observed: Observed) -> Curve:
        old, new = self.observed.equations, observed.equations
        if not new.is_diagonal and (new.A != old.A or new.C0.variable is not None):
            raise AveragingMisleads
        spectrum = self._spectrum
        if observed.space is not self.observed.space:
            spectrum = SampledSpectrum(observed.space, observed.options, spectrum.seed)
        return AveragedCurve(observed, spectrum)

    def estimate(self, log_lam: float, log_n: float) -> Estimate[float]:
        if self.observed.equations.is_diagonal:
            return super().estimate(log_lam, log_n)
        actual = ProbedCurve(self.observed, self._spectrum.seed)
        # The degrees of freedom are the slope of D, and about its curvature.
        averaged = self._spectrum.trace(1 - 1 / (1 + self._variances / math.exp(log_lam))).value
        shift = abs(actual.probed.freedom(log_lam).value - averaged) / math.sqrt(averaged)
        if self.observed.space.comm.bcast(shift > _HARMLESS_SHIFT):
            raise AveragingMisleads
        return actual.estimate(log_lam, log_n)

    def _determinant(self, log_lam: float, solver: Solver) -> float:
        return self._sampled(log_lam).value

    def _determinant_error(self, log_lam: float) -> float:
        return self._sampled(log_lam).error

    def _sampled(self, log_lam: float) -> Estimate[float]:
        return self._spectrum.trace(np.log1p(self._variances / math.exp(log_lam)))


def curve_of(
    observed: Observed, seed: int, few: int = FEW_SENSORS, may_average: bool = False
) -> Curve:
    """By the quickest method that is exact, if there is one.

    `few` sensors get a spectrum. Who says `may_average` must expect `AveragingMisleads`.
    """
    equations = observed.equations
    has_spectrum = LowRankSolver.fits(equations)
    if has_spectrum and len(equations.sensors or ()) <= few:
        return SpectralCurve(observed)
    if observed.space.exact_log_determinant(observed.at(observed.log_lam_for(0))) is not None:
        return FactorisedCurve(observed)
    if has_spectrum:
        return SpectralCurve(observed)
    # A smaller space is probed with a whole basis, which leaves no random error.
    if may_average and equations.sensors is None and observed.space.pencil.size > USUAL_PROBES:
        return AveragedCurve(observed, SampledSpectrum(observed.space, observed.options, seed))
    return ProbedCurve(observed, seed)
