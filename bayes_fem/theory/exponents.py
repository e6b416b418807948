"""The three exponents of a model on which the theorems depend."""

import math
from dataclasses import dataclass
from typing import Protocol, Self

from bayes_fem.errors import InputError

ROUNDING = 1e-12
"""Exponents this close are equal, so that rounding does not decide a borderline case."""


class OutsideTheory(InputError):
    """The theory does not cover a model, or a theorem was asked for a number outside its range."""


class _Space(Protocol):
    dimension: int


class _Operator(Protocol):
    @property
    def order(self) -> float: ...


class _Gaussian(Protocol):
    @property
    def operator(self) -> _Operator | None: ...


class _Problem(Protocol):
    """What the theory reads from an `InverseProblem`."""

    @property
    def space(self) -> _Space: ...

    @property
    def A(self) -> _Operator | None: ...

    @property
    def prior(self) -> _Gaussian: ...

    @property
    def noise(self) -> _Gaussian | None: ...


@dataclass(frozen=True)
class Exponents:
    """The exponents of a model, relative to its prior covariance C0.

    They refer to the scale of spaces X^t, with the norms ‖u‖_t = ‖C0^(−t/2) u‖.

    Attributes:
        s0: tr C0^s is finite for s > s0.
        ell: A⁻¹ behaves like C0^ℓ.
        beta: The covariance C1 of the noise behaves like C0^β.
    """

    s0: float
    ell: float
    beta: float

    def __post_init__(self) -> None:
        if not all(0 <= each < math.inf for each in (self.s0, self.ell, self.beta)):
            raise InputError(f"s0, ell and beta must be finite and not negative: {self}")

    @classmethod
    def of_powers(
        cls, dimension: int, alpha: float, forward_power: float = 1.0, noise_power: float = 0.0
    ) -> Self:
        """Exponents for C0 = A0^−alpha, A = A0^forward_power + q, C1 = (A0^noise_power + r)⁻²."""
        if not alpha > 0:
            raise InputError(f"alpha must be positive, not {alpha!r}")
        return cls(dimension / (2 * alpha), forward_power / alpha, abs(2 * noise_power) / alpha)

    @classmethod
    def of(cls, problem: _Problem) -> Self:
        """The exponents of an `InverseProblem`, from the orders of its operators.

        Raises:
            OutsideTheory: If it has a user's own forward model or prior, which has no order.
        """
        A, C0 = problem.A, problem.prior.operator
        C1 = None if problem.noise is None else problem.noise.operator
        if C0 is None or C1 is None:
            raise OutsideTheory("the theory needs a prior covariance built from a Laplacian A0")
        if A is None:
            raise OutsideTheory(
                "the theory needs a differential operator A, not another forward model"
            )
        return cls.of_powers(problem.space.dimension, -C0.order, A.order, -C1.order / 2)

    @property
    def delta(self) -> float:
        """Δ = 2ℓ − β + 1. In B, the prior's term behaves like λ C0^−Δ times that of the data."""
        return 2 * self.ell - self.beta + 1

    @property
    def weakest_index(self) -> float:
        """β − 2ℓ: the index of the norm that the data alone control."""
        return self.beta - 2 * self.ell

    @property
    def has_rate(self) -> bool:
        """Whether Assumptions 3.1 (1) and (2) hold: s0 < 1 and Δ > 2 s0."""
        return self.s0 < 1 and self.delta > 2 * self.s0 + ROUNDING

    def require_prior(self) -> None:
        """Raise `OutsideTheory` unless C0 has a finite trace."""
        if self.s0 >= 1:
            raise OutsideTheory(f"s0 = {self.s0:g} is not below 1, so C0 has no finite trace")

    def require_rate(self) -> None:
        """Raise `OutsideTheory`, with the reason, unless the theory gives a rate of contraction."""
        self.require_prior()
        if not self.has_rate:
            raise OutsideTheory(
                f"Δ = 2ℓ − β + 1 = {self.delta:g} is not above 2·s0 = {2 * self.s0:g}, so the "
                "theory predicts no rate of contraction for this model"
            )

    def theta(self, index: float) -> float:
        """The θ in [0, 1] with index = β − 2ℓ + θΔ. Raises `OutsideTheory` if there is none."""
        if self.delta <= 0:
            raise OutsideTheory(f"Δ = {self.delta:g} is not positive")
        if not self.weakest_index - ROUNDING <= index <= 1 + ROUNDING:
            raise OutsideTheory(
                f"the theory covers the norms of X^η for η from β − 2ℓ = {self.weakest_index:g} "
                f"to 1, not η = {index:g}"
            )
        return (index - self.weakest_index) / self.delta
