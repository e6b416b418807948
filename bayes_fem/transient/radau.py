"""One step of the Radau IIA method for a linear equation, and its transpose.

The method has three stages and the order 5, and damps what a rough start excites. The Dirichlet
conditions stay among the equations, so that their values need no derivative. A step has four
*values*, the state at its start and at its stages, and within it the state is the cubic through
those. The last stage is the end of the step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_fem.linalg.costs import factor_bytes
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.spaces import Discretisation
from bayes_fem.transient.events import resolution
from bayes_fem.transient.semidiscrete import Matrices

STAGES = np.array([(4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1.0])
_POWERS = np.arange(4)
_TO_POWERS = np.linalg.inv(np.append(0, STAGES)[:, None] ** _POWERS)
# Each large factorisation takes several of MPI's communicators.
_MOST_KEPT, _MOST_KEPT_IF_SMALL, _SMALL = 120, 4000, 1000


def cubic(shares: ArrayLike) -> Array:
    """From the four values of a step to the states at some shares of its length."""
    return np.power.outer(shares, _POWERS) @ _TO_POWERS


def slopes(shares: ArrayLike) -> Array:
    """From the four values of a step of length 1 to the rates at some shares of it."""
    return (_POWERS[1:] * np.power.outer(shares, _POWERS[:-1])) @ _TO_POWERS[1:]


SLOPES = slopes(STAGES)


def stage_times(start: float, length: float) -> Array:
    """The last is just inside the step, so that an input may jump at its end."""
    inset = min(max(2 * resolution(start + length), 1e-12 * length), length / 4)
    return start + np.minimum(length * STAGES, length - inset)


def most_kept(space: Discretisation) -> int:
    """The number of steps whose factors may be kept. Collective."""
    room = SolverOptions().budget(space.comm).optional_factors
    fitting = max(int(room / (2 * factor_bytes(space.size, 3, space.dimension))), 2)
    return min(fitting, _MOST_KEPT_IF_SMALL if space.size <= _SMALL else _MOST_KEPT)


class StageFactors:
    """The factors of the equations for all stages of a step. All is collective."""

    def __init__(self, step: "LinearStep", dimension: int) -> None:
        mask, comm = step.is_free.astype(float), step.matrices[0].capacity.comm
        terms = [(np.eye(3), Matrix.from_diagonal(1 - mask, comm))]
        for unit, parts in zip(np.eye(3), step.matrices, strict=True):
            terms.append((unit[:, None] * SLOPES[:, 1:] / step.length, parts.capacity.scaled(mask)))
            terms.append((np.diag(unit), parts.operator.scaled(mask)))
        self._factors = Factorisation(terms, dimension, Symmetry.NONE)

    def solve(self, rhs: Array, transposed: bool = False) -> Array:
        """For right-hand sides of shape (stages, columns, entries)."""
        stages, columns, entries = rhs.shape
        by_node = rhs.transpose(1, 2, 0).reshape(columns, entries * stages)
        found = self._factors.solve_one_field(by_node, transposed)
        return np.ascontiguousarray(found.reshape(columns, entries, stages).transpose(2, 0, 1))


@dataclass(frozen=True)
class LinearStep:
    """The linear map from u and the state at the start of a step to its stages.

    Its methods are collective.

    Attributes:
        matrices: Those at each stage.
        hats: The weight of each knot of u at each stage.
        is_free: Which of this rank's nodes have no Dirichlet condition.
    """

    length: float
    matrices: Sequence[Matrices]
    hats: Array
    is_free: NDArray[np.bool_]

    def forward(
        self, factors: StageFactors, states: Array, fields: Array, known: Array | float = 0.0
    ) -> Array:
        """The stages, for a block of states and of u by knot, and `known` right-hand sides."""
        rhs = []
        for parts, weight, hats in zip(self.matrices, self._weights, self.hats, strict=True):
            u = np.tensordot(fields[:, hats > 0], hats[hats > 0], (1, 0))
            loads = weight * (parts.capacity @ states) + (parts.load @ u if parts.load else 0)
            rhs.append(np.where(self.is_free, loads, parts.wall @ u if parts.wall else 0))
        return factors.solve(np.array(rhs) + known)

    def backward(self, factors: StageFactors, duals: Array, totals: Array) -> Array:
        """The transpose: it adds to the `totals` by knot, and returns the duals at the start."""
        is_free, earlier = self.is_free, np.zeros(duals.shape[1:])
        for stage, parts, weight, hats in zip(
            factors.solve(duals, transposed=True),
            self.matrices,
            self._weights,
            self.hats,
            strict=True,
        ):
            earlier += weight * parts.capacity.transposed_times(is_free * stage)
            for matrix, rows in ((parts.load, is_free), (parts.wall, ~is_free)):
                if matrix is not None:
                    totals[:, hats > 0] += (
                        hats[hats > 0, None] * matrix.transposed_times(rows * stage)[:, None]
                    )
        return earlier

    @property
    def _weights(self) -> Array:
        return -SLOPES[:, 0] / self.length
