"""Observed orders of convergence, and what they say of the finest level's own error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

# An order has settled if it is within this share of the one before, or of the theory's.
_AGREEMENT = 0.12
# Steps that shrink more slowly than at this order say nothing of their sum.
_LEAST_ORDER = 0.05
# An order that is still rising is trusted not to fall again, up to this multiple of the slowest.
# That is the order at a re-entrant right angle.
_IF_RISING = 4 / 3


@dataclass(frozen=True)
class Rates:
    """What is known beforehand of an order of convergence.

    Attributes:
        expected: The order for smooth coefficients on a domain without re-entrant corners.
        slowest: The least order that corners or a rough prior may cause.
        fastest: The largest order that may be seen, even on coarse meshes.
    """

    expected: float
    slowest: float
    fastest: float = math.inf


@dataclass(frozen=True)
class Convergence:
    """How one quantity converges over the levels of a mesh hierarchy.

    Attributes:
        errors: The distance of each level from the reference; None for the reference itself.
        orders: The order between each level and the one before; None where none can be measured.
        remainder: The least and the largest error that the reference itself may have. Unless the
            orders have settled, these allow for the slowest and the fastest convergence.
        settled: The least and the largest order that will follow; None if they have not settled.
        noise: The standard error of each of the `errors`, if they come from random probes.
    """

    errors: list[float | None]
    orders: list[float | None]
    remainder: tuple[float, float]
    settled: tuple[float, float] | None
    noise: list[float] | None = None

    @classmethod
    def of(
        cls,
        sizes: Sequence[float],
        errors: Sequence[float],
        floors: Sequence[float],
        rates: Rates,
        steps: Sequence[float] | None = None,
    ) -> Self:
        """Find the orders from the errors.

        Args:
            sizes: The h of each level.
            errors: The distance of each level from the reference.
            floors: For each level, the accuracy of the computation. A smaller error gives no order.
            rates: What the theory says of the order.
            steps: If the reference is the finest level, the distance from each level to the next.
                The orders then come from these, since the errors fall too fast near the reference.
        """
        used = errors if steps is None else steps
        orders: list[float | None] = [None] * len(sizes)
        for level in range(1, len(used)):
            if used[level - 1] > floors[level - 1] and used[level] > floors[level]:
                orders[level] = observed_order(sizes[level - 1 :], used[level - 1 :])
        known = [order for order in orders if order is not None]
        settled = _settled(known, rates.expected)
        if steps is None:
            return cls(list(errors), orders, (0.0, 0.0), settled)

        def series(order: float) -> float:
            """The sum of the steps that further refinement would take at this order."""
            ratio = (sizes[-2] / sizes[-1]) ** order
            return steps[-1] / (ratio - 1) if order >= _LEAST_ORDER else math.inf

        # An order from earlier steps says nothing of the last ones, unless it had settled.
        slowest, fastest = settled or _possible(known if orders[-2] is not None else [], rates)
        return cls([*errors, None], orders, (series(fastest), series(slowest)), settled)

    @property
    def has_settled(self) -> bool:
        """Whether the last order agrees with the one before, or with the theory's."""
        return self.settled is not None

    @property
    def order(self) -> float | None:
        """The order on the finest levels that show one, or None."""
        return next((order for order in reversed(self.orders) if order is not None), None)

    def error_range(self, level: int) -> tuple[float, float]:
        """The least and the largest distance that a level may have from the exact value."""
        gap, (least, most) = self.errors[level] or 0.0, self.remainder
        noise = self.noise[level] if self.noise else 0.0
        return max(gap + least - noise, 0.0), gap + most + noise


def observed_order(sizes: Sequence[float], values: Sequence[float]) -> float:
    """The p in value ≈ c·h^p, from the first two levels."""
    return math.log(values[0] / values[1]) / math.log(sizes[0] / sizes[1])


def _settled(orders: Sequence[float], expected: float) -> tuple[float, float] | None:
    """The least and the largest order to extrapolate with; None if the orders have not settled."""
    if not orders or (last := orders[-1]) < _LEAST_ORDER:
        return None
    if abs(last - expected) <= _AGREEMENT * expected:
        return min(last, expected), expected
    if len(orders) < 2 or abs(last - orders[-2]) > _AGREEMENT * last:
        return None
    # An order that creeps upwards may go on to the theory's.
    return min(last, expected), max(last, expected) if last > orders[-2] else last


def _possible(orders: Sequence[float], rates: Rates) -> tuple[float, float]:
    """The least and the largest order that may follow some that have not settled."""
    if not orders:
        return rates.slowest, math.inf
    is_rising = len(orders) > 1 and orders[-1] > orders[-2]
    slowest = min(orders[-1], rates.slowest * (_IF_RISING if is_rising else 1))
    return slowest, max(orders[-1], rates.fastest)
