"""The paper's model as small dense matrices, in the span of the first eigenfunctions of A0.

Well-posedness belongs to the model and not to a mesh. So it is studied on ever more of the modes
that one mesh resolves, where any power, inverse or norm takes milliseconds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.laplacian import Multiplier
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.low_modes import ritz_pairs
from bayes_fem.studies.scale import gram
from bayes_fem.studies.scope import PaperModel, paper_model
from bayes_fem.theory import Exponents

_USUAL_MODES = {1: 128, 2: 256, 3: 400}
# A mesh resolves only the lowest of its modes: one for so many unknowns.
_UNKNOWNS_PER_MODE = 3
# On a large mesh there are fewer modes, so that they hold at most so many numbers in all.
_MOST_NUMBERS, _FEWEST_MODES = 1e7, 64


@dataclass(frozen=True, eq=False)
class ModalModel:
    """The Galerkin approximation of a problem's operators in some modes. Matrices are on all ranks.

    Attributes:
        operators: A, C0 and C1.
        exponents: Their exponents in the theory.
        space: The discretisation that the modes belong to.
        eigenvalues: Those of A0, rising.
        modes: The orthonormal eigenfunctions, as a block of vectors of `space`.
        fields: The matrix of each field q or r that varies.
    """

    operators: PaperModel
    exponents: Exponents
    space: Discretisation
    eigenvalues: Array
    modes: Array
    fields: dict[int, Array] = field(repr=False)

    @classmethod
    def of(cls, problem: InverseProblem, count: int | None = None) -> Self:
        """The model in `count` modes; by default in as many as are resolved and quick. Collective.

        Raises:
            OutsideTheory: If the theory does not cover the model.
        """
        operators, space = paper_model(problem, "a study of well-posedness"), problem.space
        # The norms of the study weigh the modes by powers of A0 up to about this one.
        steepest = operators.A.order - operators.C0.order / 2
        eigenvalues, modes = ritz_pairs(
            operators.C0.laplacian, count or _usual_count(space), max(math.ceil(steepest), 3)
        )
        identity = np.eye(len(modes))
        fields = {
            id(q): gram(space, modes, q.deviation(modes)) + q.mean * identity
            for each in operators
            if (q := each.variable) is not None
        }
        return cls(operators, Exponents.of(problem), space, eigenvalues, modes, fields)

    def __len__(self) -> int:
        return len(self.eigenvalues)

    def first(self, count: int) -> Self:
        """The model in the first `count` of these modes."""
        fields = {key: matrix[:count, :count] for key, matrix in self.fields.items()}
        values, modes = self.eigenvalues[:count], self.modes[:count]
        return replace(self, eigenvalues=values, modes=modes, fields=fields)

    def matrix(self, operator: Operator) -> Array:
        """The matrix of a power of A, C0 or C1; only its diagonal, if it has no varying field."""
        q: Multiplier | None = operator.variable
        if q is None:
            return operator.symbol(self.eigenvalues)
        inner = np.diag(self.eigenvalues**operator.power + operator.constant) + self.fields[id(q)]
        if operator.outer == round(operator.outer):
            # Unlike eigenvectors, elimination keeps the digits of the small entries.
            return operator.scale * np.linalg.matrix_power(inner, round(operator.outer))
        values, vectors = linalg.eigh(inner)
        return operator.scale * (vectors * values**operator.outer) @ vectors.T

    def weight(self, index: float) -> Array:
        """The `matrix` of C0^(−index/2), the isometry from X^index to L²."""
        return self.matrix(self.operators.C0 ** (-index / 2))

    @cached_property
    def whitened_forward(self) -> Array:
        """The `matrix` of C1^(−1/2) A⁻¹."""
        A, _, C1 = self.operators
        return product(self.matrix(C1**-0.5), self.matrix(A**-1))

    def inverse_of_B(self, lam: float) -> Array:
        """B⁻¹ for an observed field. It comes from the roots of B's terms, to keep more digits."""
        roots = self.whitened_forward, math.sqrt(lam) * self.weight(1)
        if all(each.ndim == 1 for each in roots):
            return 1 / (roots[0] ** 2 + roots[1] ** 2)
        triangle = np.linalg.qr(np.vstack([in_full(each) for each in roots]), mode="r")
        root = linalg.solve_triangular(triangle, np.eye(len(self)))
        return root @ root.T


def level_for_modes(levels: Sequence[Level]) -> Level:
    """The coarsest of the levels that resolves the usual number of modes, or else the finest."""
    enough = _UNKNOWNS_PER_MODE * _USUAL_MODES[levels[0].problem.space.dimension]
    return next((level for level in levels if level.problem.space.size >= enough), levels[-1])


def product(*factors: Array) -> Array:
    """The product of matrices, each of which may be given by its diagonal alone."""
    result = factors[0]
    for factor in factors[1:]:
        if factor.ndim == 1:
            result = result * factor
        else:
            result = result[:, None] * factor if result.ndim == 1 else result @ factor
    return result


def in_full(matrix: Array) -> Array:
    """A matrix that may have been given by its diagonal alone."""
    return np.diag(matrix) if matrix.ndim == 1 else matrix


def norm(*factors: Array) -> float:
    """The spectral norm of the `product` of some matrices."""
    matrix = product(*factors)
    largest = float(np.abs(matrix).max())
    if matrix.ndim == 1:
        return largest
    scaled, last = matrix / largest, len(matrix) - 1
    return largest * math.sqrt(linalg.eigvalsh(scaled.T @ scaled, subset_by_index=(last, last))[0])


def _usual_count(space: Discretisation) -> int:
    resolved = space.size if isinstance(space, SineSpace) else space.size // _UNKNOWNS_PER_MODE
    affordable = max(int(_MOST_NUMBERS / space.size), _FEWEST_MODES)
    return max(min(_USUAL_MODES[space.dimension], resolved, affordable), 1)
