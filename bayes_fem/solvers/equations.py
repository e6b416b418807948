"""The normal equations for the state z = A⁻¹u, in a form that keeps their structure.

    λ A C0⁻¹ A z = C1⁻¹ (y − z),      or  Gᵀ W (y − G z)  for sensors.

Each side is a *branch*: a product of factors applied in turn, to z in the penalty branch and to
y − z in the data branch. A *node* (branch, k) is the value after k factors. A *source* is a load
added at a node; samples and covariances differ from the mean only in their sources.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.data import Readings
from bayes_fem.model.operators import Operator
from bayes_fem.linalg.matrix import Array

type Branch = Literal["penalty", "data"]
type Node = tuple[Branch, int]
type Quantity = Literal["u", "state"]

STATE: Node = ("penalty", 0)
DATA: Node = ("data", 0)


@dataclass(frozen=True)
class Forcing:
    """The right-hand side of

        B u = A⁻¹C1⁻¹ data + A⁻¹C1^(−1/2) noise + λ C0^(−1/2) prior + on_u + A⁻¹ on_state.

    Each part is a block with the same number of rows. `data` holds loads, or this rank's readings;
    `noise` and `prior` hold vectors; `on_u` and `on_state` hold loads.
    """

    data: Array | None = None
    noise: Array | None = None
    prior: Array | None = None
    on_u: Array | None = None
    on_state: Array | None = None
    likely_state: Array | None = None
    """Vectors that the state will be close to if λ is small."""

    @property
    def is_data_alone(self) -> bool:
        """Whether the solution is a posterior mean."""
        return all(part is None for part in (self.noise, self.prior, self.on_u, self.on_state))

    @property
    def columns(self) -> int:
        return next(len(part) for part in vars(self).values() if part is not None)


@dataclass(frozen=True)
class Solution:
    """Blocks of vectors, with one row for each of the forcing's."""

    u: Array
    state: Array
    iterations: int
    work: Any = None
    """The inner product of u with `on_u + A⁻¹ on_state`, from a solver that knows it better."""
    penalty: Array | None = None
    """⟨u, C0⁻¹u′⟩ for all pairs of posterior means, from a solver that finds it on its way."""

    def of(self, quantity: Quantity) -> Array:
        return self.u if quantity == "u" else self.state


class Solver(Protocol):
    def solve(self, forcing: Forcing) -> Solution: ...


@dataclass(frozen=True)
class Diagonals:
    """Of the kernels of B⁻¹ and A⁻¹B⁻¹A⁻¹ at the nodes, and the trace of B⁻¹."""

    u: Array
    state: Array
    trace: float
    at: Callable[[Any, Quantity], tuple[Array, Array]] | None = None
    """The same at this rank's points of some probes, and a bound on its error there."""
    error: float = 0.0
    """The largest relative error at the nodes, from rounding."""


@dataclass(frozen=True, eq=False)
class NormalEquations:
    A: Any
    """An `Operator`, or another `Differential`."""
    C0: Operator
    C1: Operator
    lam: float
    sensors: Readings | None = None

    @property
    def space(self) -> Discretisation:
        """That of u."""
        return self.C0.space

    def space_of(self, quantity: Quantity) -> Discretisation:
        return self.space if quantity == "u" else self.A.space

    @property
    def is_mixed(self) -> bool:
        """Whether A is not built from the A0 of the prior. Then the data are readings."""
        return self.A.space is not self.space

    @cached_property
    def forward(self) -> tuple[Any, ...]:
        """The factors of A."""
        return self.A.factors()

    @cached_property
    def prior(self) -> tuple[Operator, ...]:
        """The factors of C0⁻¹."""
        return (self.C0**-1).factors()

    @cached_property
    def noise(self) -> tuple[Operator, ...]:
        """The factors of C1⁻¹; none for white noise and for sensors."""
        return (self.C1**-1).factors()

    @property
    def penalty(self) -> tuple[Any, ...]:
        return self.forward + self.prior + self.forward

    @property
    def branches(self) -> dict[Branch, tuple[Operator, ...]]:
        return {"penalty": self.penalty, "data": self.noise}

    @property
    def u_node(self) -> Node:
        return "penalty", len(self.forward)

    @property
    def u_source(self) -> Node:
        """Where a load on u enters, divided by −λ."""
        return "penalty", len(self.forward) + len(self.prior)

    @property
    def state_source(self) -> Node:
        """Where a load on the state enters."""
        return "data", len(self.noise)

    @property
    def is_diagonal(self) -> bool:
        """Whether B is a function of A0."""
        operators = self.A, self.C0, self.C1
        return self.sensors is None and all(each.variable is None for each in operators)

    def has_operator_of(self, other: "NormalEquations") -> bool:
        """Whether both stand for the same B."""
        if (self.A, self.C0, self.C1, self.lam) != (other.A, other.C0, other.C1, other.lam):
            return False
        if self.sensors is None or other.sensors is None:
            return self.sensors is other.sensors
        return self.sensors.differs_only_in_values(other.sensors)

    def averaged(self) -> "NormalEquations":
        """With each field replaced by its mean."""
        return replace(self, A=self.A.averaged(), C0=self.C0.averaged(), C1=self.C1.averaged())

    @cached_property
    def weights(self) -> Array:
        """W: the precision of each of this rank's sensors, as a multiple of n."""
        assert self.sensors is not None
        return self.sensors.weights

    def penalty_symbol(self, eigenvalues: Array) -> Array:
        return self.lam * self.A.symbol(eigenvalues) ** 2 / self.C0.symbol(eigenvalues)

    def weight_needed(self, squared_wavenumbers: Array) -> Array:
        """The density of data with which they weigh as much as the prior, on these waves."""
        own, states = (
            each.eigenvalue_at(squared_wavenumbers) for each in (self.space, self.A.space)
        )
        return self.lam * self.A.symbol(states) ** 2 * self.C1.symbol(own) / self.C0.symbol(own)

    def modes_below(self, eigenvalues: Array) -> Array:
        """Weyl's estimate of the number of eigenvalues of A0 below each of these."""
        offset, slope = self.space.dispersion
        return self._weyl * (np.maximum(eigenvalues - offset, 0) / slope) ** (
            self.space.dimension / 2
        )

    def weight_for_modes(self, number: float) -> float:
        """The density of data that would determine so many modes, and at least the first."""
        offset, slope = self.space.dispersion
        square = max(
            (number / self._weyl) ** (2 / self.space.dimension),
            (self.space.pencil.lowest - offset) / slope,
        )
        return float(self.weight_needed(np.array([square]))[0])

    @property
    def _weyl(self) -> float:
        d = self.space.dimension
        return self.space.volume / (4 * math.pi) ** (d / 2) / math.gamma(d / 2 + 1)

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
        return min(self.mean_density, self.weight_for_modes(len(self.sensors) / 2))

    @property
    def sensor_strength(self) -> float:
        """By how much the sensors outweigh the prior, on the scale of their spacing; at least 1."""
        return self.mean_density / self.density

    @property
    def has_precise_sensors(self) -> bool:
        """Whether the posterior nearly interpolates them, so that they act unlike a field."""
        count = 0 if self.sensors is None else len(self.sensors)
        return count > 0 and self.mean_density > self.weight_for_modes(count / 8)
