"""The parameters of the paper's companion poster, which gives the same letters other meanings."""

from dataclasses import dataclass
from typing import Self

from bayes_fem.errors import InputError
from bayes_fem.theory.exponents import Exponents
from bayes_fem.theory.rates import DiagonalRate


@dataclass(frozen=True)
class Poster:
    """C0, A⁻¹ and C1 have the eigenvalues k^(−1−2α′), k^(−2ℓ′) and k^(−2β′).

    A truth has regularity γ′ if Σ k^(2γ′) u_k² is finite.
    """

    alpha: float
    ell: float
    beta: float

    def __post_init__(self) -> None:
        if not self.alpha > 0:
            raise InputError(f"the poster's α′ must be positive, not {self.alpha:g}")

    @classmethod
    def of(cls, exponents: Exponents) -> Self:
        """The poster's parameters for the paper's exponents."""
        exponents.require_prior()
        unit = 2 * exponents.s0
        return cls(1 / unit - 0.5, exponents.ell / unit, exponents.beta / unit)

    @property
    def exponents(self) -> Exponents:
        """The paper's exponents for these parameters."""
        s0 = 1 / (1 + 2 * self.alpha)
        return Exponents(s0, 2 * s0 * self.ell, 2 * s0 * self.beta)

    @property
    def delta(self) -> float:
        """Δ′ = ¼ + α′/2 + ℓ′ − β′/2."""
        return self.exponents.delta / (4 * self.exponents.s0)

    def paper_gamma(self, gamma: float) -> float:
        """The paper's γ for the poster's γ′."""
        return 2 * self.exponents.s0 * gamma

    def rate(self, gamma: float) -> DiagonalRate:
        """The rate for a truth of regularity γ′. The poster quotes its `mean_error_exponent(0)`."""
        return DiagonalRate(self.exponents, self.paper_gamma(gamma))
