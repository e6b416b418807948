"""Rates of contraction, and the choice of τ that attains them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from bayes_fem.theory.exponents import ROUNDING, Exponents, OutsideTheory


class Rate(ABC):
    """A choice of τ for each precision n of the noise, and the resulting rate of contraction."""

    @property
    @abstractmethod
    def lam_exponent(self) -> float:
        """The a in λ = 1 / (nτ²) = n^−a."""

    @property
    @abstractmethod
    def exponent(self) -> float:
        """The e in the rate of contraction ε_n = n^−e."""

    @abstractmethod
    def mean_error_exponent(self, eta: float) -> float:
        """The h in E‖m − u†‖²_η ≲ n^−h."""

    @property
    def tau_exponent(self) -> float:
        """The p in τ = n^−p."""
        return (1 - self.lam_exponent) / 2

    def tau(self, n: float) -> float:
        """The scale τ of the prior at this n."""
        return n**-self.tau_exponent

    def lam(self, n: float) -> float:
        """λ = 1 / (nτ²) at this n."""
        return n**-self.lam_exponent

    def radius(self, n: float) -> float:
        """The rate of contraction ε_n at this n, up to a constant factor."""
        return n**-self.exponent


@dataclass(frozen=True)
class GeneralRate(Rate):
    """The upper bounds of Theorems 7.1 and 7.2, for operators that need not commute.

    The noise lies in X^(β − θ₁Δ) and the truth in X^(1 + (1 − θ₂)Δ).
    """

    exponents: Exponents
    theta1: float
    theta2: float

    def __post_init__(self) -> None:
        self.exponents.require_rate()
        least = self.exponents.s0 / self.exponents.delta
        if not least - ROUNDING <= self.theta1 <= 1:
            raise OutsideTheory(f"θ₁ must lie between s0/Δ = {least:g} and 1, not {self.theta1:g}")
        if not 0 <= self.theta2 <= 1:
            raise OutsideTheory(f"θ₂ must lie between 0 and 1, not {self.theta2:g}")

    @classmethod
    def for_truth(cls, exponents: Exponents, gamma: float, epsilon: float = 0.0) -> Self:
        """The best rate for a truth in X^γ: Theorems 2.2 and 2.3, and 8.2 and 8.4 for the examples.

        They hold for every ε > 0; the default is their limit.
        """
        exponents.require_rate()
        if not gamma >= 1:
            raise OutsideTheory(f"Theorems 2.2 and 2.3 need γ ≥ 1, not γ = {gamma:g}")
        delta = exponents.delta
        return cls(exponents, (exponents.s0 + epsilon) / delta, max(1 - (gamma - 1) / delta, 0.0))

    @property
    def saturation(self) -> float:
        """The γ beyond which the rate improves no more."""
        return self.exponents.delta + 1

    @property
    def lam_exponent(self) -> float:
        return 1 / (self.theta1 - self.theta2 + 2)

    @property
    def exponent(self) -> float:
        return self.mean_error_exponent(max(self.exponents.weakest_index, 0)) / 2

    def mean_error_exponent(self, eta: float) -> float:
        """The h in E‖m − u†‖²_η ≲ n^−h. For γ = η = 1 it is 0: the error only stays bounded."""
        return (2 - self.exponents.theta(eta) - self.theta2) * self.lam_exponent


@dataclass(frozen=True)
class DiagonalRate(Rate):
    """The sharp rates of Knapik, van der Vaart and van Zanten (2011), for operators that commute.

    They are those of the worst truth in a ball of X^γ, with the best τ(n) or with τ fixed.
    """

    exponents: Exponents
    gamma: float
    fixed_tau: bool = False

    def __post_init__(self) -> None:
        self.exponents.require_prior()
        if not self.gamma > 0:
            raise OutsideTheory(f"the diagonal rates need γ > 0, not γ = {self.gamma:g}")
        if self.exponents.delta <= 0:
            raise OutsideTheory(f"the diagonal rates need Δ > 0, not Δ = {self.exponents.delta:g}")

    @property
    def saturation(self) -> float:
        """The γ beyond which the rate improves no more."""
        if self.fixed_tau:
            return min(1 - self.exponents.s0, self.exponents.delta)
        return 2 * self.exponents.delta if self._growth(0) > ROUNDING else 0.0

    @property
    def has_log_factor(self) -> bool:
        """Whether Δ = 1 − s0. The variance is then log(n)/n, slightly above its power law."""
        return math.isclose(self._growth(0), 0, abs_tol=ROUNDING)

    @property
    def lam_exponent(self) -> float:
        delta = self.exponents.delta
        if self.fixed_tau:
            return 1.0
        return delta / (min(self.gamma, 2 * delta) + max(self._growth(0), 0))

    @property
    def exponent(self) -> float:
        return self.mean_error_exponent(0) / 2

    def mean_error_exponent(self, eta: float) -> float:
        delta, s0 = self.exponents.delta, self.exponents.s0
        if eta > self.gamma or eta >= delta + 1 - s0:
            raise OutsideTheory(f"the truth or the mean is not in X^η for η = {eta:g}")
        bias = self.lam_exponent * min((self.gamma - eta) / delta, 2)
        variance = 1 - self.lam_exponent * max(self._growth(eta), 0) / delta
        return min(bias, variance)

    def _growth(self, eta: float) -> float:
        """Where this is positive, the variance in X^η is like λ^(−growth/Δ)/n."""
        return self.exponents.delta - 1 + self.exponents.s0 + eta
