"""The distribution that the chains sample, in coordinates in which the prior is white noise."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array


class Purpose(IntEnum):
    """What random numbers are for. One seed gives independent numbers for each purpose."""

    DESCENT, START, MOMENTUM, PROBE = range(4)

    def seed(self, seed: int) -> int:
        """The seed of its numbers, which are unrelated to those of other methods with `seed`."""
        return int(np.random.SeedSequence([seed, self, len(Purpose)]).generate_state(1, "u8")[0])


class Point(NamedTuple):
    """A position x, with the potential Φ and its gradient there, as a vector.

    Attributes:
        solved: What the target needs to make its `record` of the point. It stays on its ranks.
    """

    position: Array
    potential: float
    gradient: Array
    solved: Any = None


class Target(Protocol):
    """The density exp(−Φ(x) − ‖x‖² / 2) of distributed vectors. All its methods are collective.

    Attributes:
        comm: The ranks that share each vector.
        size: The number of entries of a vector on all of them together.
        solves: The forward and adjoint solves that it has taken so far.
        usual_sizes: The mean of its `sizes`, once the warm-up has found that. It may then tilt
            its density toward larger ones, and undo that by the weights of the draws.
    """

    comm: MPI.Intracomm
    size: int
    solves: int
    usual_sizes: Array | None

    def apply_mass(self, vectors: Array) -> Array:
        """A block of vectors times the matrix of the inner product."""

    def white_noise(self, seed: int, purpose: Purpose, draws: Iterable[int]) -> Array:
        """A vector of white noise for each of the numbered draws, the same on any ranks."""

    def at(self, position: Array) -> Point | None:
        """The point at a position; None if the density is zero there, or cannot be evaluated."""

    def sizes(self, position: Array) -> Array | None:
        """This rank's part of any positive numbers whose tails matter; otherwise None."""

    def record(self, point: Point) -> Array:
        """This rank's part of the numbers that are kept of a draw, which must all mix.

        The last is the logarithm of the weight that the draw has in the results.
        """


def inner(target: Target, first: Array, second: Array) -> float:
    """The sum of the inner products of the rows of two blocks of vectors. Collective."""
    return float(target.comm.allreduce(np.vdot(target.apply_mass(first), second)))


def components(target: Target, vectors: Array, basis: Array) -> Array:
    """The inner products of each of a block of vectors with each row of a basis. Collective."""
    found: Array = target.comm.allreduce(target.apply_mass(vectors) @ basis.T)
    return found
