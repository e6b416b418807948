"""A scalar A0 that acts on each component of a vector field, with one set of factors for all."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.fem.components import components
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.laplacian import FiniteElementLaplacian
from bayes_fem.linalg.embedding import selection
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol
from bayes_fem.model.laplacian import MatrixFunction, Multiplier, Pencil
from bayes_fem.model.live import Live
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.types import GivenField, Reaction

type Places = NDArray[np.intp]
"""For each component, the entries of a vector that hold its values at the scalar's free nodes."""


class ComponentwiseLaplacian:
    """It implements `Laplacian`, which documents its members. Creating it is collective.

    Args:
        whole: The vector-valued elements, with no fixed node.
        scalar: The A0 of one component.
    """

    def __init__(self, whole: FiniteElements, scalar: FiniteElementLaplacian) -> None:
        owned = np.array([each.owned for each in components(whole.V)])
        free = owned[:, scalar.space.embedding.free]
        fixed = np.setdiff1d(owned, free).astype(np.int32)
        self.space = FiniteElements(whole.coefficients, fixed, whole.is_lumped, whole)
        self.scalar, self.dispersion = scalar, scalar.dispersion
        self._places = np.searchsorted(self.space.embedding.free, free)

    @cached_property
    def pencil(self) -> "_ComponentwisePencil":
        return _ComponentwisePencil(self.scalar.pencil, self._places)

    def multiplier(self, field: GivenField) -> Multiplier:
        return _ComponentwiseMultiplier(self.scalar.multiplier(field), self._places)

    def kernel_diagonal(
        self, symbol: Symbol, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        if (kernel := self.scalar.pencil.kernel(symbol, options)) is None:
            return None
        if evaluation is None:
            values, errors = (_joined(each, self._places) for each in kernel.variances())
            return values, errors
        if (matrix := evaluation.matrix) is None:
            return None
        # The components are independent, so their shares of a reading's variance add up.
        parts = (
            matrix.composed(selection(each, self._places.size, matrix.comm).transposed())
            for each in self._places
        )
        values, errors = np.sum([kernel.variances(each) for each in parts], axis=0)
        return values, errors

    def carried(self, carrier: Any) -> "ComponentwiseLaplacian":
        """The same operator on a finer mesh."""
        return ComponentwiseLaplacian(carrier(self.space).whole, carrier(self.scalar))


def componentwise(default: ComponentwiseLaplacian, scalar: Operator) -> Operator:
    """A scalar A0 for each component, on the elements of a space's `default` one. Collective.

    It follows the Constants and Functions that the scalar one follows.
    """

    def build() -> Operator:
        own: Any = scalar.current().laplacian
        is_default = own is default.scalar
        return Operator(default if is_default else ComponentwiseLaplacian(whole, own), power=1.0)

    whole = default.space.whole
    if scalar.live is None:
        return build()
    return (first := build()).following(Live(first, scalar.current(), build, scalar.current))


@dataclass(frozen=True)
class _ComponentwisePencil:
    """It implements `Pencil`."""

    scalar: Pencil
    places: Places
    eigenvalues = None

    @property
    def lowest(self) -> float:
        return self.scalar.lowest

    @property
    def highest(self) -> float:
        return self.scalar.highest

    def with_reaction(self, reaction: Reaction) -> "_ComponentwisePencil":
        return replace(self, scalar=self.scalar.with_reaction(reaction))

    def smoothed_norm(self, duals: Array, cutoff: float) -> float:
        return self.scalar.smoothed_norm(duals[..., self.places], cutoff)

    def scalar_function(
        self,
        symbol: Symbol,
        order: float,
        shift: float,
        options: SolverOptions,
        of_duals: bool = False,
    ) -> Map:
        action = self.scalar.scalar_function(symbol, order, shift, self._more(options), of_duals)
        return lambda block: _joined(action(block[..., self.places]), self.places)

    def matrix_function(
        self, symbol: Symbol, crossover: float, options: SolverOptions
    ) -> MatrixFunction:
        scalar = self.scalar.matrix_function(symbol, crossover, self._more(options))
        return _ComponentwiseFunction(scalar, self.places)

    def _more(self, options: SolverOptions) -> SolverOptions:
        return options.for_solves(options.solves * len(self.places))


class _ComponentwiseFunction:
    """It implements `MatrixFunction`."""

    def __init__(self, scalar: MatrixFunction, places: Places) -> None:
        self._scalar, self._places, self.rounding_error = scalar, places, 0.0

    def __call__(self, duals: Array, atol: float) -> Array:
        (inputs, columns, _), (count, nodes) = duals.shape, self._places.shape
        found = self._scalar(duals[..., self._places].reshape(inputs, columns * count, nodes), atol)
        self.rounding_error = self._scalar.rounding_error
        return _joined(found.reshape(len(found), columns, count, nodes), self._places)


class _ComponentwiseMultiplier:
    """It implements `Multiplier`."""

    def __init__(self, scalar: Multiplier, places: Places) -> None:
        self._scalar, self._places = scalar, places
        self.minimum, self.mean, self.maximum = scalar.minimum, scalar.mean, scalar.maximum

    @property
    def excess(self) -> Reaction:
        return self._scalar.excess

    def deviation(self, vectors: Array) -> Array:
        return _joined(self._scalar.deviation(vectors[..., self._places]), self._places)

    def __add__(self, other: Any) -> "_ComponentwiseMultiplier":
        return _ComponentwiseMultiplier(self._scalar + other._scalar, self._places)


def _joined(values: Array, places: Places) -> Array:
    """From the shape (..., components, nodes) to vectors; values (nodes,) serve all components."""
    vectors = np.empty((*values.shape[:-2], places.size))
    vectors[..., places] = values
    return vectors
