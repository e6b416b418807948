"""The posterior of τ and the noise level, on a fine grid in log λ and log n."""

import math
from typing import Protocol, runtime_checkable

import numpy as np
from scipy.special import logsumexp, softmax

from bayes_fem.errors import InputError, positive
from bayes_fem.learning.marginal_likelihood import MarginalLikelihood
from bayes_fem.learning.quadrature import DEPTH, fine_rule, panel_rule
from bayes_fem.learning.search import scan_lam
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.evidence import EvidenceTerms

_LAM_CELLS, _N_CELLS = 500, 128
# The grid in log n reaches at most this far from where the data alone put it.
_REACH_OF_N = 60.0
# Conditional moments are analytic within π of the real log λ axis.
_PANEL_LENGTH, _NODES_PER_PANEL, _RULE_TOLERANCE = 5.0, (4, 6, 9, 13, 20), 3e-4


@runtime_checkable
class Distribution(Protocol):
    """A frozen distribution of `scipy.stats`."""

    def logpdf(self, x: Array) -> Array:
        """The log density at each value."""

    def support(self) -> tuple[float, float]:
        """The least and the largest possible value."""

    def median(self) -> float:
        """The value with half the probability below it."""

    def interval(self, confidence: float) -> tuple[float, float]:
        """The central interval that holds this much probability."""


class Hyperprior:
    """A known number, or a frozen SciPy distribution, as the law of the number's logarithm.

    Attributes:
        low, middle, high: The logarithms of the ends of its support, and of its median.
    """

    def __init__(self, given: Distribution | float | str, name: str) -> None:
        self.distribution = given if isinstance(given, Distribution) else None
        if self.distribution is None:
            wanted = f'{name}, if not "default" or a frozen scipy.stats distribution,'
            self.low = self.high = self.middle = math.log(positive(given, wanted))
            return
        try:
            (low, high), middle = self.distribution.support(), self.distribution.median()
        except TypeError as error:
            raise InputError(
                f"the hyperprior of {name} must be frozen, such as scipy.stats.lognorm(1, scale=2)"
            ) from error
        if np.ndim(low) or not 0 <= low < high:
            raise InputError(
                f"the hyperprior of {name} must be one distribution on the positive numbers, "
                f"not on {low} to {high}"
            )
        self.low, self.high = math.log(max(low, 1e-150)), math.log(min(high, 1e150))
        self.middle = math.log(middle)

    @property
    def is_known(self) -> bool:
        """Whether it is a number."""
        return self.distribution is None

    def log_density(self, logs: Array) -> Array:
        """The log density of the logarithm, at these logarithms; 0 for a known number."""
        if self.distribution is None:
            return np.zeros(np.shape(logs))
        with np.errstate(all="ignore"):
            found = self.distribution.logpdf(np.exp(logs)) + logs
        # A finite floor keeps differences of log densities defined.
        return np.fmax(found, -1e200)


class Hyperposterior:
    """The joint posterior of τ and the noise level, on a grid. Creating it is collective.

    The evidence is evaluated at few λ and interpolated, however fine the grid.

    Attributes:
        log_lam: The midpoints of the cells in log λ, of shape (cells,).
        log_n, masses: For each of those, the midpoints of the cells in log n and their
            probabilities, of shape (cells, cells of n). The masses sum to 1.
        is_cut_off: Whether it has mass beyond the λ that can be solved for.
        start: That of the evidence.
    """

    def __init__(self, evidence: MarginalLikelihood, tau: Hyperprior, noise: Hyperprior) -> None:
        self._evidence, self._tau, self._noise = evidence, tau, noise
        self.start = evidence.start
        allowed = np.array([2 * (noise.low - tau.high), 2 * (noise.high - tau.low)])
        known_n = math.exp(-2 * noise.middle) if noise.is_known else None
        # Beyond the scales of the problem the evidence is constant, and the hyperpriors decide.
        low, high = evidence.limits(math.exp(tau.middle), known_n, margin=2 * DEPTH)
        high = max(high, 2 * (noise.middle - tau.middle + DEPTH))
        limits = max(low, allowed[0]), min(high, allowed[1])
        if limits[0] >= limits[1]:
            raise InputError("the hyperpriors allow only noise too small, next to τ, to solve for")
        places, log_densities = scan_lam(
            evidence,
            lambda place: float(self._log_marginal(evidence.terms(place), np.array(place))),
            evidence.first_log_lam(),
            limits,
        )
        inside = np.flatnonzero(log_densities > log_densities.max() - DEPTH)
        ends = places[max(inside[0] - 1, 0)], places[min(inside[-1] + 1, len(places) - 1)]
        self._terms = evidence.tabulated(*ends)
        self.log_lam = fine_rule(
            lambda places: self._log_marginal(self._terms(places), places),
            np.array(ends[0]),
            np.array(ends[1]),
            _LAM_CELLS,
        )[0]
        self.log_n, logs = self._given(self._terms(self.log_lam), self.log_lam)
        self.masses = softmax(logs)
        self.is_cut_off = bool(
            low > allowed[0] and places[0] == low and log_densities[0] > log_densities.max() - 5
        )

    def given(self, log_lam: Array) -> tuple[Array, Array]:
        """Cells of log n for each log λ, and their conditional probabilities."""
        log_n, logs = self._given(self._terms(log_lam), log_lam)
        return log_n, softmax(logs, axis=-1)

    def rule(self) -> tuple[Array, Array, float]:
        """Few nodes in log λ, their weights, and their relative error in E τ² and E 1/n.

        Conditional variances lie between multiples of those two.
        """

        def moments(log_lam: Array, log_n: Array, masses: Array) -> Array:
            variances = np.vecdot(masses, np.exp(-log_n))
            return np.array([variances * np.exp(-log_lam), variances])

        parts, marginal = moments(self.log_lam, self.log_n, self.masses), self.masses.sum(axis=1)
        exact = parts.sum(axis=1)
        shares = marginal + (1 / exact) @ parts
        # The marginal has a kink where a line of constant λ meets a corner of the support.
        kinks = 2 * (self._noise.low - self._tau.low), 2 * (self._noise.high - self._tau.high)
        for count in _NODES_PER_PANEL:
            nodes, weights = panel_rule(self.log_lam, marginal, shares, _PANEL_LENGTH, count, kinks)
            log_n, masses = self.given(nodes)
            error = np.abs(
                moments(nodes, log_n, weights[:, None] * masses).sum(axis=1) / exact - 1
            ).max()
            if error < _RULE_TOLERANCE:
                break
        return nodes, weights, float(error)

    def _log_marginal(self, terms: EvidenceTerms, log_lam: Array) -> Array:
        return logsumexp(self._given(terms, log_lam)[1], axis=-1)

    def _given(self, terms: EvidenceTerms, log_lam: Array) -> tuple[Array, Array]:
        tau, noise = self._tau, self._noise
        square, determinant = (np.expand_dims(each, -1) for each in terms)
        column = np.expand_dims(log_lam, -1)

        def log_density(log_n: Array) -> Array:
            priors = tau.log_density(-(column + log_n) / 2) + noise.log_density(-log_n / 2)
            return (
                self._evidence.problem.log_density(EvidenceTerms(square, determinant), log_n)
                + priors
            )

        if noise.is_known or tau.is_known:
            log_n = 0 * column - 2 * noise.middle if noise.is_known else -column - 2 * tau.middle
            return log_n, log_density(log_n)
        least = np.maximum(-2 * noise.high, -log_lam - 2 * tau.high)
        most = np.maximum(np.minimum(-2 * noise.low, -log_lam - 2 * tau.low), least + 1e-12)
        likely = np.clip(np.log(self._evidence.problem.count / square[..., 0]), least, most)
        low, high = np.maximum(least, likely - _REACH_OF_N), np.minimum(most, likely + _REACH_OF_N)
        return fine_rule(log_density, np.asarray(low), np.asarray(high), _N_CELLS)


def default_scales(evidence: MarginalLikelihood) -> tuple[float, float]:
    """The τ with which the prior alone would explain the size of the data, and that noise level."""
    problem, weak = evidence.problem, evidence.scales[1] + 4
    # For large λ, λ D is the sum of the variances that the prior gives the readings.
    signal = math.exp(weak) * evidence.terms(weak).determinant
    return math.sqrt(problem.total / signal), math.sqrt(problem.total / problem.count)
