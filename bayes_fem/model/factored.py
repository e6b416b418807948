"""Observations whose many readings are combinations of a few dual vectors, and priors in time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bayes_fem.linalg.matrix import Array, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.composite_observations import Stack
from bayes_fem.model.observation import Indices, Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.views import PulledStack


@runtime_checkable
class Separable(Protocol):
    """A capability of a prior whose vectors are a field at each of some times, one after the other.

    Attributes:
        in_space: The prior of the field at one time.
        in_time: The correlation matrix of the times.
    """

    in_space: GaussianMeasure
    in_time: Array

    def variances_in_space(self, options: SolverOptions) -> tuple[Array, Array] | None:
        """The `variances` of `in_space` at its nodes. Collective."""


@runtime_checkable
class AtOneTime(Protocol):
    """A capability of a view of a `Separable` u: it is the sum of u at its times, by `hats`."""

    hats: Array


@dataclass(frozen=True)
class Series:
    """The readings at one place, as combinations of some rows of a basis.

    Attributes:
        readings: Their indices.
        weights: Of shape (readings, times of the unknown, rows). A steady unknown has one time.
        rows: Those of the basis.
    """

    readings: Indices
    weights: Array
    rows: slice


@runtime_checkable
class Factorable(Protocol):
    """A capability of an observation of u: it can be put in factors, to a chosen accuracy."""

    @property
    def has_factors(self) -> bool:
        """Whether the two methods may be called."""

    def factored(self, rtol: float) -> "FactoredObservation":
        """Its linear part, with each reading accurate to a share rtol."""

    def roughly(self, vectors: Array) -> Array:
        """`apply` to a few percent, and for little."""


@runtime_checkable
class Checkable(Protocol):
    """A capability of a `Factorable` whose tolerance is a guide, and no bound on its error."""

    def check(self, rtol: float, draws: Callable[[], Array], weights: Array) -> None:
        """Refine new factors until their errors in some draws, times weights, have norms of 1."""


class FactoredObservation(Observation):
    """Readings of u that see it only through a basis of dual vectors of its space at one time.

    It takes the memory of that basis, however many the readings and the times of u are.

    Args:
        basis: Of shape (rows, this rank's entries at one time).
        series: They hold every reading once, and are the same on all ranks.
        owned: The indices of this rank's readings.

    Attributes:
        covariance: Where the data-space solver keeps that of the readings under its last prior.
    """

    is_verified = True

    def __init__(
        self, space: Discretisation, basis: Array, series: Sequence[Series], owned: Indices
    ) -> None:
        self.space, self.basis, self.series, self.owned = space, basis, series, owned
        self._count = sum(len(each.readings) for each in series)
        self.covariance: list[Any] = []
        self._on_subspace: FactoredObservation | None = None

    def __len__(self) -> int:
        return self._count

    @property
    def times(self) -> int:
        """The number of times at which u has a field."""
        return self.series[0].weights.shape[1]

    def apply(self, vectors: Array) -> Array:
        count, width = len(as_rows(vectors)), self.basis.shape[1]
        seen = self.space.comm.allreduce(vectors.reshape(count * self.times, width) @ self.basis.T)
        seen, readings = (
            seen.reshape(count, self.times, len(self.basis)),
            np.zeros((count, len(self))),
        )
        for each in self.series:
            readings[:, each.readings] = np.tensordot(
                seen[..., each.rows], each.weights, ((1, 2), (1, 2))
            )
        return readings[:, self.owned].reshape(*vectors.shape[:-1], len(self.owned))

    def apply_adjoint(self, readings: Array) -> Array:
        whole = as_rows(self.gathered(readings))
        amounts = np.zeros((len(whole), self.times, len(self.basis)))
        for each in self.series:
            amounts[..., each.rows] += np.tensordot(whole[:, each.readings], each.weights, 1)
        duals = as_rows(amounts) @ self.basis
        return duals.reshape(*readings.shape[:-1], self.times * self.basis.shape[1])

    def within(self, space: Discretisation) -> "FactoredObservation":
        """The same readings of the functions in a subspace of its own, which must be whole."""
        if space == self.space:
            return self
        if self._on_subspace is None or self._on_subspace.space != space:
            free = space.embedding.free
            basis = np.take(self.basis, free[: len(free) // self.times], axis=1)
            self._on_subspace = FactoredObservation(space, basis, self.series, self.owned)
        return self._on_subspace


def factorable(observation: Observation) -> Factorable | None:
    """What gives all the readings of some data sets in factors, if anything does."""
    if isinstance(observation, PulledStack):
        return factorable(observation.groups[0]) if len(observation.groups) == 1 else None
    if isinstance(observation, Stack) and observation.parts:
        parts = [part for part in observation.parts if isinstance(part, Factorable)]
        parts = [part for part in parts if part.has_factors]
        return (
            _FactorableStack(observation, parts) if len(parts) == len(observation.parts) else None
        )
    return observation if isinstance(observation, Factorable) and observation.has_factors else None


@dataclass(frozen=True)
class _FactorableStack:
    whole: Observation
    parts: Sequence[Factorable]
    has_factors = True

    def roughly(self, vectors: Array) -> Array:
        return np.hstack([part.roughly(vectors) for part in self.parts])

    def factored(self, rtol: float) -> FactoredObservation:
        series, bases, readings, rows = [], [], 0, 0
        for part in (each.factored(rtol) for each in self.parts):
            for each in part.series:
                moved = slice(rows + each.rows.start, rows + each.rows.stop)
                series.append(replace(each, readings=readings + each.readings, rows=moved))
            bases.append(part.basis)
            readings, rows = readings + len(part), rows + len(part.basis)
        return FactoredObservation(self.whole.space, np.vstack(bases), series, self.whole.owned)
