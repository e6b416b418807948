"""The evidence of one problem as a function of λ. For m readings beyond those that a trend takes,

    log p(y | n, λ) = constant + (m log n − n Q(λ) − D(λ)) / 2,

where Q is the least sum of misfit and penalty, and D a log determinant. So n costs nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from bayes_fem.errors import InputError
from bayes_fem.inference.blocks import paired
from bayes_fem.inference.determinant import log_determinant
from bayes_fem.inference.equations import Forcing, NormalEquations
from bayes_fem.inference.estimate import Estimate
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.problem import InverseProblem
from bayes_fem.inference.trend import fit_readings
from bayes_fem.learning.probed_determinant import ProbedDeterminant
from bayes_fem.learning.spectrum import FEW_SENSORS, Detrended, contrasts
from bayes_fem.linalg.factor_costs import FACTOR_BYTES_PER_RANK, factor_bytes
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

type Terms = tuple[Any, Any]
"""Q and D."""

# This far in log λ beyond the scales of the problem, the evidence has reached its limit.
_MARGIN = 12.0
# This far below the first mode in log λ, solves lose their digits. Only a known noise leads there.
_SPAN = 36.0


def are_sensors(data: Any) -> bool:
    return isinstance(data, Readings) and not data.is_field


def has_own_sd(data: Any) -> bool:
    return isinstance(data, Readings) and data.sd is not None


class Observed:
    """A problem with its data, for n = τ = 1.

    Attributes:
        count: m.
        total: Q for λ → ∞.
    """

    def __init__(self, problem: InverseProblem, data: Any) -> None:
        if not isinstance(problem, InverseProblem):
            raise InputError(f"the model must give an InverseProblem, not {type(problem).__name__}")
        self.options, self.is_field = problem.options, not are_sensors(data)
        space = self.space = problem.space
        if not isinstance(data, Readings) and problem.A.space is not space:
            data = space.everywhere().observing(data)
        known = problem.less_known_state(data) if isinstance(data, Readings) else None
        self.equations = problem.equations(None if has_own_sd(data) else 1.0, 1.0, known)[0]
        sensors = self.equations.sensors
        if sensors is None:
            field = problem.states.less(space.interpolate(data, "the observed field"))
            self._load, self.count, self.constant = space.load(field, ""), space.pencil.size, 0.0
            self._projection = space.pencil.unload(self._load)
            self.total = whole = self._square(self.equations.C1, self._projection)
        else:
            readings = self.readings = Detrended(sensors)
            self.count = len(sensors) - readings.basis.shape[1]
            self.total, whole = (float(each @ each) for each in (readings.rest, readings.weighted))
            self.constant = (
                float(np.log(readings.roots).sum())
                + sensors.log_jacobian
                - readings.log_volume
                - self.count * math.log(math.tau) / 2
            )
        if self.total <= 1e-26 * whole:
            raise InputError(
                "the trend and the prior mean explain the data exactly: nothing can be learned"
            )

    def at(self, log_lam: float) -> NormalEquations:
        return replace(self.equations, lam=math.exp(log_lam))

    def log_lam_for(self, modes: float) -> float:
        """Roughly where the data determine so many modes, and at least the first."""
        # The symbol of a PDE knows nothing of its walls, and vanishes on the longest waves.
        modes = max(modes, 0.25 * self.equations.is_mixed)
        return math.log(self.equations.mean_density / self.equations.weight_for_modes(modes))

    def solved_terms(self, log_lam: float, options: SolverOptions) -> tuple[float, float]:
        """Q, and what the trend adds to D."""
        equations = self.at(log_lam)
        if equations.sensors is None:
            # Unlike the terms of log Z, misfit and penalty stay small when n is huge.
            forcing = Forcing(data=self._load[None], likely_state=self._projection[None])
            found = self.space.solver(equations, options.tighter(1e-4), 1).solve(forcing)
            misfit = self._square(equations.C1, self._projection - found.state[0])
            return misfit + equations.lam * self._square(equations.C0, found.u[0]), 0.0
        readings = self.readings
        columns = np.vstack([readings.basis.T, readings.rest / math.sqrt(self.total)])
        columns = (columns / readings.roots)[:, equations.sensors.owned]
        pivots = np.linalg.cholesky(fit_readings(equations, columns, options)[1]).diagonal()
        return self.total * pivots[-1] ** 2, 2 * float(np.log(pivots[:-1]).sum())

    def _square(self, covariance: Any, vector: Array) -> float:
        whitened = (covariance**-0.5).action(self.options.tighter(1e-4))(vector)
        return float(paired(self.space, self.space.pencil.load(whitened), whitened))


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

    def log_density(self, terms: Terms, log_n: Any) -> Any:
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

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        # The decomposition is made as accurate as its λ needs, and must serve the smallest.
        equations = observed.at(observed.log_lam_for(observed.count) - _MARGIN)
        columns, gains = contrasts(equations, observed.readings, observed.options)
        squares = gains**2, (observed.readings.rest @ columns) ** 2
        self._variances, self._squares = observed.space.comm.bcast(squares)
        seen = self._variances[self._variances > 0]
        if len(seen) == 0 or math.log(seen.max()) < observed.log_lam_for(0) - 60:
            raise InputError("the sensors see nothing of u: they all lie where the state is given")
        self.scales = math.log(seen.min()), math.log(seen.max())

    def terms(self, log_lam: Any) -> Terms:
        ratios = np.multiply.outer(np.exp(-log_lam), self._variances)
        return (self._squares / (1 + ratios)).sum(axis=-1), np.log1p(ratios).sum(axis=-1)

    def tabulated(self, low: float, high: float) -> Callable[[Array], Terms]:
        return self.terms

    def for_other(self, observed: Observed) -> Curve:
        return SpectralCurve(observed)


class SolvedCurve(Curve):
    """Each λ costs a solve, and a sparse factorisation or, given a seed, random probes."""

    is_cheap = False

    def __init__(self, observed: Observed, seed: int | None) -> None:
        super().__init__(observed)
        most = min(observed.count, observed.space.pencil.size)
        self.scales = observed.log_lam_for(most), observed.log_lam_for(0)
        self._seed, self._options = seed, observed.options
        equations, space = observed.equations, observed.space
        room = FACTOR_BYTES_PER_RANK * space.comm.size / 2
        if (
            seed is None
            and not observed.is_field
            and self._options.method == "auto"
            and factor_bytes(space.pencil.size, len(equations.penalty), space.dimension) < room
        ):
            # The solves then cost no more than the determinant, while an iteration may.
            self._options = replace(self._options, method="direct")
        self._known: dict[float, Terms] = {}

    def terms(self, log_lam: float) -> Terms:
        if log_lam not in self._known:
            square, of_trend = self.observed.solved_terms(log_lam, self._options)
            found = square, self._determinant(log_lam).value + of_trend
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

    def for_other(self, observed: Observed) -> Curve:
        return SolvedCurve(observed, self._seed)

    def _determinant(self, log_lam: float) -> Estimate[float]:
        if self._seed is None:
            return log_determinant(self.observed.at(log_lam), self.observed.options, 1e-3, 0)
        return self._probed(log_lam)

    def _determinant_error(self, log_lam: float) -> float:
        return 0.0 if self._seed is None else self._probed(log_lam).error

    @cached_property
    def _probed(self) -> ProbedDeterminant:
        assert self._seed is not None
        seen = self.observed
        return ProbedDeterminant(seen.equations, seen.options, self.scales[1], self._seed)


def curve_of(observed: Observed, seed: int, few: int = FEW_SENSORS) -> Curve:
    """By the quickest method that is exact, if there is one. `few` sensors get a spectrum."""
    equations = observed.equations
    has_spectrum = LowRankSolver.fits(equations)
    if has_spectrum and len(equations.sensors or ()) <= few:
        return SpectralCurve(observed)
    if observed.space.exact_log_determinant(observed.at(observed.log_lam_for(0))) is not None:
        return SolvedCurve(observed, None)
    return SpectralCurve(observed) if has_spectrum else SolvedCurve(observed, seed)
