"""Data with Gaussian errors as the solvers see them: the misfit (n/2) (y − Gz)ᵀ W (y − Gz).

z is the state less its known part. W is the precision of the errors divided by n.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.composite_observations import Decorrelated, stacked
from bayes_fem.model.data import Data
from bayes_fem.model.joined_data import shared_count
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation, InnerProductSpace
from bayes_fem.model.types import Field


class MisfitTerm(ABC):
    """G and W, without the values y. Arrays hold this rank's entries; all methods are collective.

    Attributes:
        space: That of the state.
        noise_space: Where whitened errors live, as white noise. Its size is the number of data.
    """

    space: Discretisation
    noise_space: InnerProductSpace

    @abstractmethod
    def apply(self, states: Array) -> Array:
        """G: from a block of states to noiseless data."""

    @abstractmethod
    def apply_adjoint(self, weighted: Array) -> Array:
        """Gᵀ: from weighted data to dual vectors."""

    @abstractmethod
    def weighting(self, options: SolverOptions) -> Map:
        """W: from data to weighted data."""

    @abstractmethod
    def whitening(self, options: SolverOptions) -> Map:
        """W^(1/2) G: from states to vectors of the `noise_space`."""

    @abstractmethod
    def colouring(self, options: SolverOptions) -> Map:
        """W^(−1/2): from white noise in the `noise_space` to errors in the data."""

    def weighted_response(self, options: SolverOptions) -> Map:
        """W G: from states to weighted data."""
        weigh = self.weighting(options)
        return lambda states: weigh(self.apply(states))

    @abstractmethod
    def ratio_to(self, other: "MisfitTerm") -> float | None:
        """The factor by which W exceeds that of a term with the same G; None if there is none."""

    @property
    @abstractmethod
    def log_precision(self) -> float:
        """log det W, in the units of the user's values."""


class ReadingsTerm(MisfitTerm):
    """Finitely many readings with independent errors, so that W is diagonal.

    Args:
        weights: The diagonal of W, for this rank's readings.
        log_jacobian: What the log density of the user's values exceeds that of these by.
    """

    def __init__(self, observation: Observation, weights: Array, log_jacobian: float = 0.0) -> None:
        self.observation, self.weights, self.space = observation, weights, observation.space
        self.noise_space, self._log_jacobian = _Readings(observation), log_jacobian

    def __len__(self) -> int:
        return len(self.observation)

    def apply(self, states: Array) -> Array:
        return self.observation.apply(states)

    def apply_adjoint(self, weighted: Array) -> Array:
        return self.observation.apply_adjoint(weighted)

    def weighting(self, options: SolverOptions) -> Map:
        return lambda readings: self.weights * readings

    def whitening(self, options: SolverOptions) -> Map:
        return lambda states: np.sqrt(self.weights) * self.apply(states)

    def colouring(self, options: SolverOptions) -> Map:
        return lambda noise: noise / np.sqrt(self.weights)

    def ratio_to(self, other: MisfitTerm) -> float | None:
        comm = self.space.comm
        if not isinstance(other, ReadingsTerm) or not comm.allreduce(
            self.observation.is_same_as(other.observation), op=MPI.LAND
        ):
            return None
        ratio = self.total_weight / other.total_weight if len(self) else 1.0
        is_multiple = np.allclose(self.weights, ratio * other.weights, 1e-13, 0)
        return ratio if comm.allreduce(is_multiple, op=MPI.LAND) else None

    @cached_property
    def total_weight(self) -> float:
        """The sum of the weights of all readings."""
        return self.space.comm.allreduce(float(self.weights.sum()))

    @property
    def log_precision(self) -> float:
        return self.space.comm.allreduce(float(np.log(self.weights).sum())) + 2 * self._log_jacobian

    def sparse_hessian(self, factor: float) -> Matrix:
        """factor · Gᵀ W G, for an observation that has a sparse matrix."""
        matrix = self.observation.matrix
        assert matrix is not None
        weighted = matrix.scaled(factor * self.weights).petsc
        return Matrix(matrix.petsc.transposeMatMult(weighted), self.space.comm)


class FieldTerm(MisfitTerm):
    """A whole field with the noise N(0, C1 / n).

    Its data are dual vectors, so that a field which does not vanish on the boundary needs no
    projection. Then G is the mass matrix M, and W is C1⁻¹M⁻¹.
    """

    def __init__(self, noise: Operator) -> None:
        self.noise, self.space, self.noise_space = noise, noise.space, noise.space

    def apply(self, states: Array) -> Array:
        return self.space.apply_mass(states)

    def apply_adjoint(self, weighted: Array) -> Array:
        return self.space.apply_mass(weighted)

    def weighting(self, options: SolverOptions) -> Map:
        return (self.noise**-1).action(options, of_duals=True)

    def whitening(self, options: SolverOptions) -> Map:
        return (self.noise**-0.5).action(options)

    def colouring(self, options: SolverOptions) -> Map:
        root = (self.noise**0.5).action(options)
        return lambda noise: self.space.apply_mass(root(noise))

    def weighted_response(self, options: SolverOptions) -> Map:
        return (self.noise**-1).action(options)

    def ratio_to(self, other: MisfitTerm) -> float | None:
        return 1.0 if isinstance(other, FieldTerm) and other.noise == self.noise else None

    @property
    def log_precision(self) -> float:
        """Zero, since a field has a density only relative to that of its noise."""
        return 0.0


@dataclass(frozen=True, eq=False)
class WeightedData:
    """All the data of a linear Gaussian problem, less the known part of the state.

    Attributes:
        values: y, as far as this rank owns it.
        covariates: A row like `values` for each coefficient of the trend; perhaps none.
        is_field: Whether any of the data are a field, so that they have no marginal likelihood.
        likely_state: A vector that the state will be close to if the noise is small.
    """

    term: MisfitTerm
    values: Array
    covariates: Array
    is_field: bool
    likely_state: Array | None = None

    @classmethod
    def of_field(cls, field: Field, states: Affine, noise: Operator) -> "WeightedData":
        """From a field observed everywhere, with the noise N(0, `noise` / n). Collective."""
        rest = states.less(field)
        dual, vector = states.space.dual(rest, ""), states.space.vector(rest, "")
        return cls(FieldTerm(noise), dual, np.zeros((0, len(dual))), True, vector)

    @classmethod
    def of_readings(
        cls, data: Sequence[Data], states: Affine, n: float, whole: Observation | None = None
    ) -> "WeightedData":
        """From any number of data sets. Those with covariates share one trend. Collective.

        Args:
            whole: All their readings, as an observation of the `states`. It is needed if any of
                them reads another field.
        """
        if whole is None:
            whole = stacked(states.space, [each.observation for each in data])
        return cls.of_differences(data, n, whole, states.known_readings(whole))

    @classmethod
    def of_differences(
        cls, data: Sequence[Data], n: float, whole: Observation, known: Array | float = 0.0
    ) -> "WeightedData":
        """As `of_readings`, for the values less this rank's `known` readings. Collective."""
        counts = {each.covariates.shape[1] for each in data if each.covariates is not None}
        rows = [np.zeros((1 + shared_count(counts), 0))]
        for each in data:
            own = np.zeros((len(rows[0]), len(each.observation.owned)))
            own[0] = each.owned_values
            if each.covariates is not None:
                own[1:] = each.covariates[each.observation.owned].T
            rows.append(own)
        table, weights = np.hstack(rows), np.concatenate([[], *(each.weights(n) for each in data)])
        table[0] -= known
        roots = [each.errors.correlation_root for each in data]
        if logs := [np.log(root.diagonal()).sum() for root in roots if root is not None]:
            whole = Decorrelated(whole, roots, weights)
            table = whole.combined(table)
        term = ReadingsTerm(whole, weights, -float(sum(logs)))
        return cls(term, table[0], table[1:], any(each.is_field for each in data))


class _Readings:
    """The readings of an observation, with the Euclidean inner product."""

    def __init__(self, observation: Observation) -> None:
        self._observation, self.comm, self.size = (
            observation,
            observation.space.comm,
            len(observation),
        )

    @property
    def root_volumes(self) -> Array:
        return np.ones(len(self._observation.owned))

    def apply_mass(self, vectors: Array) -> Array:
        return vectors

    def from_orthonormal(self, coordinates: Array) -> Array:
        return coordinates

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return self._observation.normals(seed, stream, draws)
