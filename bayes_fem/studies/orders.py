"""Observed orders of convergence, and what they say about a mesh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

NEGLIGIBLE = 0.1
"""An error of this share of the posterior sd adds half a percent to the total uncertainty."""
_SETTLED = 0.3


@dataclass(frozen=True)
class Convergence:
    """How one quantity converges over the levels of a mesh hierarchy.

    Attributes:
        errors: The distance of each level from the reference; None for the reference itself.
        orders: The order between each level and the one before; None where none can be measured.
        remainder: The estimated error of the reference itself.
    """

    errors: list[float | None]
    orders: list[float | None]
    remainder: float

    @classmethod
    def of(
        cls,
        sizes: Sequence[float],
        errors: Sequence[float],
        floors: Sequence[float],
        steps: Sequence[float] | None = None,
    ) -> Self:
        """Find the orders from the errors.

        Args:
            sizes: The h of each level.
            errors: The distance of each level from the reference.
            floors: For each level, the accuracy of the computation. A smaller error gives no order.
            steps: If the reference is the finest level, the distance from each level to the next.
                The orders then come from these, since the errors fall too fast near the reference.
        """
        used = errors if steps is None else steps
        orders: list[float | None] = [None] * len(sizes)
        for level in range(1, len(used)):
            if used[level - 1] > floors[level - 1] and used[level] > floors[level]:
                orders[level] = observed_order(sizes[level - 1 :], used[level - 1 :])
        if steps is None:
            return cls(list(errors), orders, 0.0)
        # The steps that further refinement would take are a geometric series.
        ratio = (sizes[-2] / sizes[-1]) ** _cautious(_last(orders))
        return cls([*errors, None], orders, steps[-1] / (ratio - 1))

    @property
    def order(self) -> float | None:
        """The order on the finest levels that show one, or None."""
        return _last(self.orders)

    @property
    def has_settled(self) -> bool:
        """Whether the last two orders agree, if there are two."""
        known = [order for order in self.orders if order is not None]
        return len(known) < 2 or abs(known[-1] - known[-2]) <= _SETTLED

    def estimated_error(self, level: int) -> float:
        """The distance of a level from the exact value."""
        return (self.errors[level] or 0.0) + self.remainder


@dataclass(frozen=True)
class Verdict:
    """The discretisation error of one mesh against the posterior's own uncertainty, both in L².

    Attributes:
        h: The size of the mesh.
        mean_error: The estimated error of the posterior mean.
        sd: The L² norm of the posterior sd, which is the root of the trace.
        sd_error: The estimated error of that.
        sufficient_h: The h at which both errors are negligible, but at most the largest studied.
    """

    h: float
    mean_error: float
    sd: float
    sd_error: float
    sufficient_h: float

    @classmethod
    def of(
        cls, level: int, sizes: Sequence[float], mean: Convergence, trace: Convergence, sd: float
    ) -> Self:
        """Judge a level by the convergence of the mean and the trace, and the reference's sd."""
        errors = mean.estimated_error(level), trace.estimated_error(level) / (2 * sd)
        limits = [
            sizes[level] * (NEGLIGIBLE * sd / error) ** (1 / _cautious(each.order))
            for error, each in zip(errors, (mean, trace), strict=True)
            if error > 0
        ]
        return cls(sizes[level], errors[0], sd, errors[1], min([sizes[0], *limits]))

    @property
    def is_fine_enough(self) -> bool:
        """Whether both errors are at most `NEGLIGIBLE` times the sd."""
        return max(self.mean_error, self.sd_error) <= NEGLIGIBLE * self.sd

    def __str__(self) -> str:
        answer = "fine enough" if self.is_fine_enough else "too coarse"
        return (
            f"The mesh with h = {self.h:.3g} is {answer}. The posterior sd is {self.sd:.3g} in L2. "
            f"The error of the mean is {self.mean_error / self.sd:.2g} times the sd, and the error "
            f"of the sd is {self.sd_error / self.sd:.2g} times the sd. A mesh with "
            f"h = {self.sufficient_h:.2g} would keep both ratios below {NEGLIGIBLE:g}."
        )


def observed_order(sizes: Sequence[float], values: Sequence[float]) -> float:
    """The p in value ≈ c·h^p, from the first two levels."""
    return math.log(values[0] / values[1]) / math.log(sizes[0] / sizes[1])


def _last(orders: Sequence[float | None]) -> float | None:
    return next((order for order in reversed(orders) if order is not None), None)


def _cautious(order: float | None) -> float:
    """An order to extrapolate with. Before convergence sets in, an observed one can be anything."""
    return 1.0 if order is None else min(max(order, 0.5), 4.0)
