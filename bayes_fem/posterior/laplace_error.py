"""How far a Laplace approximation is from the exact posterior, and what that means for a user."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

GOOD = {"mean": 0.2, "std": 0.1, "worst_mean": 0.5, "worst_std": 0.3}
"""An approximation is good if its errors are within these, and rough within three times as much."""
_ROUGH = 3.0


@dataclass(frozen=True)
class LaplaceError:
    """The estimated errors of a Laplace approximation. `str` gives them in words, with advice.

    They concern the values of u at the nodes, the trend's coefficients, and the noiseless readings
    of data that are not Gaussian. They are infinite if the model fails at the approximation's
    draws. Another mode far away is not seen.

    Attributes:
        mean: The root mean square error of the means, in posterior standard deviations.
        std: That of the standard deviations, as a share of them.
        worst_mean, worst_std: The largest of those errors.
        is_exact: Whether the posterior is Gaussian, and so no approximation at all.
    """

    mean: float = 0.0
    std: float = 0.0
    worst_mean: float = 0.0
    worst_std: float = 0.0
    _: KW_ONLY
    is_exact: bool = False

    @property
    def excess(self) -> float:
        """The largest ratio of an error to what a good approximation may have."""
        return max(getattr(self, name) / limit for name, limit in GOOD.items())

    @property
    def verdict(self) -> Literal["exact", "good", "rough", "poor"]:
        """Whether the approximation is "exact", "good", "rough" or "poor".

        It is good if means are typically within 0.2 sd, and sds within 10%.
        """
        if self.is_exact:
            return "exact"
        return "good" if self.excess <= 1 else "rough" if self.excess <= _ROUGH else "poor"

    def __str__(self) -> str:
        if self.is_exact:
            return "the posterior is Gaussian, so it needs no approximation"
        if self.excess < 0.01:
            sizes = "its means and sds show no error"
        elif not math.isfinite(self.mean):
            sizes = "the model, the likelihood or a solve fails at values that it deems likely"
        elif self.mean > 2 or self.std > 1:
            sizes = "the posterior is so far from Gaussian that its errors cannot be told"
        else:
            sizes = (
                f"its means may be off by about {_digit(self.mean)} sd "
                f"({_digit(self.worst_mean)} at worst), and its sds by about "
                f"{_digit(100 * self.std)}% ({_digit(100 * self.worst_std)}% at worst)"
            )
        advice = {
            "good": "",
            "rough": ". Use MCMC if errors of that size matter",
            "poor": ". Trust only its mode, and use MCMC for the rest",
        }
        return f"this Laplace approximation is {self.verdict}: {sizes}{advice[self.verdict]}"


def _digit(number: float) -> str:
    """An estimate has one digit that means anything, or two if the first is 1."""
    rounded = float(f"{number:.2g}" if f"{number:e}"[0] == "1" else f"{number:.1g}")
    return f"{max(rounded, 0.01):g}"
