"""Gaussian measures."""

from dataclasses import dataclass, replace
from enum import IntEnum

from bayes_fem.errors import InputError
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import blocks
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.samples import Samples, check_count
from bayes_fem.model.types import GivenField
from bayes_fem.linalg import random
from bayes_fem.linalg.options import SolverOptions


class Stream(IntEnum):
    """What random numbers are for. One seed gives independent numbers for each purpose."""

    DRAW = 0
    DATA_NOISE = 1
    SAMPLE_PRIOR = 2
    SAMPLE_NOISE = 3
    PROBE = 4
    SAMPLE_TREND = 5


@dataclass(frozen=True)
class Gaussian:
    """N(mean, covariance), such as `Gaussian(covariance=A0**-2)`."""

    covariance: Operator
    mean: GivenField | None = None
    """A field, for a prior; None stands for zero."""
    range: float | None = None
    """The shortest distance over which it varies, if that is known: the mesh should resolve it."""

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, Operator):
            raise InputError("a covariance must be built from space.laplacian(), such as A0**-2")
        if self.covariance.order > 0:
            raise InputError(
                f"the covariance {self.covariance} is unbounded: give the covariance, which has "
                "a negative power, not the precision"
            )
        self.covariance.check("the covariance of the prior or the noise")
        (self.covariance**0.5).check("the square root of the covariance")

    def affine(self) -> Affine:
        """Its space, with a copy of the mean as that is now. Collective."""
        space = self.covariance.space
        return Affine(space, None if self.mean is None else space.combined([(1.0, self.mean)]))

    def current(self) -> "Gaussian":
        """For the values that the Constants and Functions in its covariance have now."""
        covariance = self.covariance.current()
        return self if covariance == self.covariance else replace(self, covariance=covariance)

    def sample(self, count: int, seed: int | None = None, *, first: int = 0) -> Samples:
        """Exact, independent samples: those of the seed's series from number `first` on.

        Without a seed, each call gives fresh ones.
        """
        check_count(count, "the number of samples")
        check_count(first, "first")
        now = self.current()
        space = now.covariance.space
        seed = random.chosen_seed(seed, space.comm)
        root = (now.covariance**0.5).action(SolverOptions(rtol=1e-8), count)
        draws = blocks(space, first, first + count, "samples")
        return Samples(
            now.affine(), count, (root(space.white_noise(seed, Stream.DRAW, d)) for d in draws)
        )
