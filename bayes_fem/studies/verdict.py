"""Whether a mesh is fine enough, and which one would be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bayes_fem.studies.checks import ANSWERS, Check, Status, worst
from bayes_fem.studies.orders import Convergence, observed_order

# The size that just suffices counts as found once its bounds are within this factor.
_NARROW = 1.6
# Bounds within this factor are given as one number.
_CLOSE = 1.15
# An order is followed to this multiple of the coarsest h, but no further: coarse meshes have none.
_COARSEST_EXTRAPOLATION = 2.0


@dataclass(frozen=True)
class ErrorShare:
    """The L² error that a mesh causes in one field, as a share of the L² norm of the posterior sd.

    Attributes:
        least, most: Its bounds, which differ by what the finest level's own error may be.
        tolerance: The share that is allowed.
        limit: The least and the largest h at which the error may reach the tolerance.
    """

    least: float
    most: float
    tolerance: float
    limit: tuple[float, float]

    @classmethod
    def of(
        cls, level: int, sizes: Sequence[float], found: Convergence, sd: float, tolerance: float
    ) -> Self:
        """The error of one of the levels, whose h are `sizes`, for a posterior sd of this norm."""
        ranges = [found.error_range(index) for index in range(len(sizes))]
        least, most = ([error / sd for error in bound] for bound in zip(*ranges, strict=True))
        slowest, fastest = found.settled or (None, None)
        low, high = (
            _limit(sizes, most, tolerance, slowest),
            _limit(sizes, least, tolerance, fastest),
        )
        return cls(least[level], most[level], tolerance, (low[0], max(low[0], high[1])))

    @property
    def status(self) -> Status:
        """Whether the error is within the tolerance."""
        if self.most <= self.tolerance:
            return "holds"
        return "fails" if self.least > self.tolerance else "undecided"

    @property
    def share(self) -> float:
        """The error as one number: midway between its bounds, if it has an upper one."""
        return self.least if self.most == math.inf else (self.least + self.most) / 2

    def __str__(self) -> str:
        if self.most <= _CLOSE * self.least:
            return f"{self.share:.2g}"
        if self.least == 0 or self.most < self.tolerance / 2:
            return "unknown" if self.most == math.inf else f"at most {self.most:.2g}"
        if self.most == math.inf:
            return f"at least {self.least:.2g}"
        return f"between {self.least:.2g} and {self.most:.2g}"


@dataclass(frozen=True)
class Verdict:
    """The errors that one mesh causes, against the posterior's own uncertainty.

    Attributes:
        h: The size of the mesh.
        sd: The L² norm of the posterior sd, which is the root of the trace.
        mean: The error of the posterior mean.
        std: The error of the posterior sd at all points, as `Posterior.at` gives it.
    """

    h: float
    sd: float
    mean: ErrorShare
    std: ErrorShare

    @property
    def status(self) -> Status:
        """Whether both errors are within their tolerances."""
        return worst([self.mean.status, self.std.status])

    @property
    def is_fine_enough(self) -> bool:
        """Whether both errors are known to be within their tolerances."""
        return self.status == "holds"

    @property
    def mean_error(self) -> float:
        """The error of the posterior mean in L²."""
        return self.mean.share * self.sd

    @property
    def sd_error(self) -> float:
        """The error of the posterior sd in L²."""
        return self.std.share * self.sd

    @property
    def limit(self) -> tuple[float, float]:
        """The largest h that is known to be fine enough, and the least that is known not to be."""
        low, high = map(min, self.mean.limit, self.std.limit)
        return low, high

    @property
    def has_found_limit(self) -> bool:
        """Whether the two ends of the `limit` are close."""
        return self.limit[1] <= _NARROW * self.limit[0]

    @property
    def sufficient_h(self) -> float | None:
        """The h that just suffices, if that has been found; or else one that does, or None."""
        return math.sqrt(math.prod(self.limit)) if self.has_found_limit else self.limit[0] or None

    @property
    def answer(self) -> str:
        """Whether the mesh is fine enough, in a word and a sentence."""
        return (
            f"{ANSWERS[self.status]}. With h = {self.h:.3g}, the error that it causes is "
            f"{self.mean} in the posterior mean and {self.std} in the sd at points, as shares of "
            f"the posterior sd; {self.mean.tolerance:g} and {self.std.tolerance:g} are allowed."
        )

    @property
    def advice(self) -> str:
        """Which mesh would do, in a sentence."""
        low, high = self.limit
        if self.has_found_limit:
            bounds = f" (between {low:.2g} and {high:.2g})" * (high > _CLOSE * low)
            return f"The coarsest mesh that will do has about h = {self.sufficient_h:.2g}{bounds}."
        if low and high == math.inf:
            return f"A mesh with h = {low:.2g} will do, and a coarser one may."
        known = [f"h = {low:.2g} will do"] * (low > 0) + [f"h = {high:.2g} will not"] * (
            high < math.inf
        )
        sentence = "The coarsest mesh that will do is undecided, since the orders have not settled"
        return "; ".join([sentence, *known]) + "."

    @property
    def checks(self) -> list[Check]:
        """One check for the mean and one for the sd."""
        return [
            Check(name, error.status, f"Its error is {error} of the sd, {meanings[error.status]}.")
            for name, error, meanings in (
                ("The mesh resolves the posterior mean", self.mean, _MEANINGS_FOR_MEAN),
                (
                    "The mesh resolves the posterior sd, also between its nodes",
                    self.std,
                    _MEANINGS_FOR_STD,
                ),
            )
        ]

    def __str__(self) -> str:
        return f"Is the mesh fine enough? {self.answer} {self.advice}"


_MEANINGS_FOR_MEAN: dict[Status, str] = {
    "holds": "which is small beside the uncertainty",
    "fails": "so credible intervals are off centre",
    "undecided": "and only a finer level can narrow that",
}
_MEANINGS_FOR_STD: dict[Status, str] = _MEANINGS_FOR_MEAN | {
    "holds": "so credible intervals have the right width",
    "fails": "so credible intervals have the wrong width",
}


def _limit(
    sizes: Sequence[float], errors: Sequence[float], tolerance: float, order: float | None
) -> tuple[float, float]:
    """Bounds on the h at which the errors reach the tolerance. Only an `order` is extrapolated."""

    def reached(level: int, at_order: float) -> float:
        return sizes[level] * (tolerance / errors[level]) ** (1 / at_order)

    too_coarse = [level for level, error in enumerate(errors) if error > tolerance]
    if not too_coarse:
        if order is None or not min(errors[:2]) > 0:
            return sizes[0], math.inf
        h = reached(0, max(order, observed_order(sizes, errors)))
        largest = _COARSEST_EXTRAPOLATION * sizes[0]
        return (h, h) if h <= largest else (largest, math.inf)
    if (last := too_coarse[-1]) == len(sizes) - 1:
        return (0.0, sizes[last]) if order is None else (reached(last, order),) * 2
    if errors[last + 1] == 0:
        return sizes[last + 1], sizes[last]
    return (reached(last, observed_order(sizes[last:], errors[last:])),) * 2
