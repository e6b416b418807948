"""Centred Gaussian measures."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from bayes_fem.errors import InputError
from bayes_fem.inference.operators import Operator
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


class Stream(IntEnum):
    """What random numbers are for. One seed gives independent numbers for each purpose."""

    DRAW = 0
    DATA_NOISE = 1
    SAMPLE_PRIOR = 2
    SAMPLE_NOISE = 3


@dataclass(frozen=True)
class Gaussian:
    """N(0, covariance), such as `Gaussian(covariance=A0**-2)`."""

    covariance: Operator

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, Operator):
            raise InputError("a covariance must be built from space.laplacian(), such as A0**-2")
        if self.covariance.order > 0:
            raise InputError(
                f"the covariance {self.covariance} is unbounded: give the covariance, which has "
                "a negative power, not the precision"
            )
        self.covariance.check("the covariance")
        (self.covariance**0.5).check("the square root of the covariance")

    def draw(
        self, seed: int, stream: Stream, draws: Iterable[int], options: SolverOptions
    ) -> Array:
        """A block of vectors."""
        noise = self.covariance.space.white_noise(seed, stream, draws)
        return (self.covariance**0.5).action(options, len(noise))(noise)
