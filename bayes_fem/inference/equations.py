"""The normal equations for the state z = A⁻¹u, in a form that keeps their structure.

    λ A C0⁻¹ A z = C1⁻¹ (y − z),      or  Gᵀ W (y − G z)  for sensors.

Each side is a *branch*: a product of factors applied in turn, to z in the penalty branch and to
y − z in the data branch. A *node* (branch, k) is the value after k factors. A *source* is a load
added at a node; samples and covariances differ from the mean only in their sources.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np

from bayes_fem.inference.discretisation import Discretisation
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.operators import Operator
from bayes_fem.linalg.matrix import Array

type Node = tuple[Literal["penalty", "data"], int]


@dataclass(frozen=True)
class Solution:
    """Blocks of vectors, with one row for each column of the right-hand side."""

    u: Array
    state: Array
    iterations: int


class Solver(Protocol):
    def solve(self, data: Array | None, sources: Mapping[Node, Array]) -> Solution:
        """`data` is a block of loads of y, or of this rank's readings; None stands for zero."""


@dataclass(frozen=True, eq=False)
class NormalEquations:
    space: Discretisation
    forward: tuple[Operator, ...]
    """The factors of A."""
    prior: tuple[Operator, ...]
    """The factors of C0⁻¹."""
    noise: tuple[Operator, ...]
    """The factors of C1⁻¹; none for white noise and for sensors."""
    lam: float
    sensors: Readings | None = None

    @property
    def penalty(self) -> tuple[Operator, ...]:
        return self.forward + self.prior + self.forward

    @cached_property
    def weights(self) -> Array:
        """W: the precision of each of this rank's sensors, as a multiple of n."""
        assert self.sensors is not None
        sd = self.sensors.sd
        return np.ones(len(self.sensors.owned)) if sd is None else sd[self.sensors.owned] ** -2

    def penalty_symbol(self, eigenvalues: Array) -> Array:
        return math.prod((factor.symbol(eigenvalues) for factor in self.penalty), start=self.lam)

    def modes_below(self, eigenvalues: Array) -> Array:
        """Weyl's estimate of the number of eigenvalues of A0 below each of these."""
        d = self.space.dimension
        ball = math.pi ** (d / 2) / math.gamma(d / 2 + 1)
        return ball * self.space.volume * (eigenvalues / (4 * math.pi**2)) ** (d / 2)

    @cached_property
    def mean_density(self) -> float:
        """The weight of the data per unit volume."""
        if self.sensors is None:
            return 1.0
        return self.space.comm.allreduce(float(self.weights.sum())) / self.space.volume

    @cached_property
    def density(self) -> float:
        """The weight of field data that would act like the sensors, for preconditioning.

        However precise they are, sensors say nothing of waves shorter than their spacing.
        """
        if self.sensors is None:
            return 1.0
        share = len(self.sensors) / 2 / self.modes_below(np.ones(1))
        spacing = np.maximum(share ** (2 / self.space.dimension), self.space.pencil.lowest)
        return min(self.mean_density, float(self.penalty_symbol(spacing)[0]))
