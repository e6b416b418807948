"""The normal equations of the paper's model, in the form that the fast solvers use.

For the state z = A⁻¹u they have no inverse of A:

    λ A C0⁻¹ A z = C1⁻¹ (y − z),      or  Gᵀ W (y − G z)  for readings.

Each side is a product of factors that are applied in turn, to z on the *penalty* side and to y − z
on the *data* side. A *stage* (side, k) is the field after k factors. A *source* is a dual vector
that is added at a stage; samples and covariances differ from the mean only in their sources.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.differential import DifferentialOperator, SparseFactor
from bayes_fem.model.laplacian import Laplacian, eigenvalue_at
from bayes_fem.model.misfit_terms import ReadingsTerm
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation

type Side = Literal["penalty", "data"]
type Stage = tuple[Side, int]

STATE: Stage = ("penalty", 0)
DATA: Stage = ("data", 0)


@dataclass(frozen=True, eq=False)
class EllipticStructure:
    """The operators of the model, and estimates from their symbols of what the data determine.

    Attributes:
        C1: The covariance of a field's noise; the identity for readings.
        readings: The data, if they are values at points and not a field.
    """

    A: DifferentialOperator
    C0: Operator
    C1: Operator
    lam: float
    readings: ReadingsTerm | None

    @property
    def space(self) -> Discretisation:
        """The space of u."""
        return self.C0.space

    @property
    def laplacian(self) -> Laplacian:
        """The prior's A0, whose eigenvalues are meant throughout."""
        return self.C0.laplacian

    @property
    def shared_A(self) -> Operator | None:
        """A, if it is built from the prior's A0."""
        is_shared = isinstance(self.A, Operator) and self.A.laplacian is self.laplacian
        return self.A if isinstance(self.A, Operator) and is_shared else None

    @property
    def is_diagonal(self) -> bool:
        """Whether B is a function of A0."""
        A = self.shared_A
        if A is None or self.readings is not None:
            return False
        return all(each.variable is None for each in (A, self.C0, self.C1))

    @cached_property
    def prior_factors(self) -> tuple[Operator, ...]:
        """The factors of C0⁻¹."""
        return (self.C0**-1).factors()

    @cached_property
    def noise_factors(self) -> tuple[Operator, ...]:
        """The factors of C1⁻¹; none for white noise and for readings."""
        return (self.C1**-1).factors()

    @cached_property
    def forward_count(self) -> int:
        """The number of factors of A."""
        return len(self.A.factors() if isinstance(self.A, Operator) else [self.A])

    @cached_property
    def factors(self) -> dict[Side, tuple[Operator, ...]]:
        """The factors of both sides, for a `shared_A`."""
        assert self.shared_A is not None
        forward = self.shared_A.factors()
        return {"penalty": forward + self.prior_factors + forward, "data": self.noise_factors}

    @cached_property
    def sparse_factors(self) -> tuple[SparseFactor, ...] | None:
        """The factors of the penalty side, if they and the data side are all sparse matrices."""
        readings = self.readings
        if self.noise_factors or (readings is not None and readings.observation.matrix is None):
            return None
        forward, prior = self.A.sparse_factors(), (self.C0**-1).sparse_factors()
        return None if forward is None or prior is None else (*forward, *prior, *forward)

    @property
    def u_stage(self) -> Stage:
        """The stage whose field is u."""
        return "penalty", self.forward_count

    @property
    def u_source(self) -> Stage:
        """Where a dual vector on u enters, divided by −λ."""
        return "penalty", self.forward_count + len(self.prior_factors)

    @property
    def state_source(self) -> Stage:
        """Where a dual vector on the state enters."""
        return "data", len(self.noise_factors)

    def penalty_symbol(self, eigenvalues: Array) -> Array:
        """The size of λ A C0⁻¹ A on waves with these eigenvalues."""
        return self.lam * self.A.symbol(eigenvalues) ** 2 / self.C0.symbol(eigenvalues)

    def inverse_symbol(self, eigenvalues: Array, of_state: bool) -> Array:
        """The symbol of B⁻¹, or of A⁻¹B⁻¹A⁻¹, for an observed field with q and r averaged."""
        state = 1 / (self.penalty_symbol(eigenvalues) + 1 / self.C1.symbol(eigenvalues))
        return state if of_state else state * self.A.symbol(eigenvalues) ** 2

    def eigenvalues_of_parts(self) -> tuple[Array, Array] | None:
        """The eigenvalues of the two terms of B, the data's first, if the basis diagonalises it."""
        if not self.is_diagonal or (mu := self.laplacian.pencil.eigenvalues) is None:
            return None
        return 1 / (self.C1.symbol(mu) * self.A.symbol(mu) ** 2), self.lam / self.C0.symbol(mu)

    def density_needed(self, squared_wavenumbers: Array) -> Array:
        """The density of data with which they weigh as much as the prior, on these waves."""
        own, states = (
            eigenvalue_at(each, squared_wavenumbers) for each in (self.laplacian, self.A.laplacian)
        )
        return self.lam * self.A.symbol(states) ** 2 * self.C1.symbol(own) / self.C0.symbol(own)

    def modes_below(self, eigenvalues: Array) -> Array:
        """Weyl's estimate of the number of eigenvalues of A0 below each of these."""
        offset, slope = self.laplacian.dispersion
        squares = np.maximum(eigenvalues - offset, 0) / slope
        return self._weyl * squares ** (self.space.dimension / 2)

    def density_for_modes(self, number: float) -> float:
        """The density of data that would determine so many modes, and at least the first."""
        offset, slope = self.laplacian.dispersion
        square = max(
            (number / self._weyl) ** (2 / self.space.dimension),
            (self.laplacian.pencil.lowest - offset) / slope,
        )
        return float(self.density_needed(np.array([square]))[0])

    @cached_property
    def mean_density(self) -> float:
        """The weight of the data per unit volume; 1 for a field."""
        return 1.0 if self.readings is None else self.readings.total_weight / self.space.volume

    @cached_property
    def density(self) -> float:
        """The weight of field data that would act like the readings, for preconditioning.

        However precise they are, sensors say nothing of waves shorter than their spacing.
        """
        if self.readings is None:
            return 1.0
        return min(self.mean_density, self.density_for_modes(len(self.readings) / 2))

    @property
    def sensor_strength(self) -> float:
        """By how much the sensors outweigh the prior, on the scale of their spacing; at least 1."""
        return self.mean_density / self.density

    @cached_property
    def has_precise_sensors(self) -> bool:
        """Whether the posterior nearly interpolates the readings, so they act unlike a field."""
        if self.readings is None:
            return False
        return self.mean_density > self.density_for_modes(len(self.readings) / 8)

    @property
    def _weyl(self) -> float:
        d = self.space.dimension
        return self.space.volume / (4 * math.pi) ** (d / 2) / math.gamma(d / 2 + 1)
