"""The chain when A is a PDE of its own, or has other walls than the prior.

The fields then live on different nodes. Each is padded with zeros to all the nodes, which makes the
system a sum of Kronecker products again, and it is solved by factorisation.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.fem.chain import ChainSolver
from bayes_fem.inference.equations import NormalEquations
from bayes_fem.inference.operators import Operator
from bayes_fem.linalg.direct import Factorisation, Term, log_determinant
from bayes_fem.linalg.matrix import Array, Matrix, global_norm


class MixedChainSolver(ChainSolver):
    def _system(self, equations: NormalEquations, solves: int) -> "_FactorisedSystem":
        assert equations.sensors is not None
        factors, count = equations.penalty, len(equations.penalty)
        self._spaces: list[Any] = [factor.space for factor in factors]
        whole = self._spaces[0].unpinned

        def unit(row: int, column: int, value: float) -> Array:
            small = np.zeros((count, count))
            small[row, column] = value
            return small

        terms: list[Term] = []
        for index, (factor, space) in enumerate(zip(factors, self._spaces, strict=True)):
            for weight, matrix in _parts(factor, transposed=index == count - 1):
                terms.append((unit(index, index, weight), space.padded_matrix(matrix)))
            terms.append((unit(index, index, 1.0), space.identity_on_pinned))
            if index + 1 < count:
                coupling = space.mass_from(self._spaces[index + 1])
                terms.append((unit(index, index + 1, -self._gains[index]), coupling))
        gram = equations.sensors.gram(self._closing * equations.weights)
        corner = unit(count - 1, 0, 1.0), self._spaces[0].padded_matrix(gram)
        return _FactorisedSystem(terms, corner, whole.pencil.root_volumes)

    def _padded(self, field: int, values: Array) -> Array:
        return self._spaces[field].padded(values)

    def _unpadded(self, field: int, values: NDArray) -> NDArray:
        return values[..., self._spaces[field].nodes.owned]

    def _mass_of(self, field: int) -> Matrix:
        return self._spaces[field].mass_from(self._spaces[field])

    def _log_determinant_of(self, factor: Any) -> float:
        if isinstance(factor, Operator):
            return super()._log_determinant_of(factor)
        return log_determinant([(np.eye(1) / factor.scale, factor.matrix)], definite=False)


def _parts(factor: Any, transposed: bool) -> list[tuple[float, Matrix]]:
    """The weighted matrices whose sum is a factor divided by its scale."""
    if not isinstance(factor, Operator):
        return [(1 / factor.scale, factor.transposed if transposed else factor.matrix)]
    pencil: Any = factor.space.pencil
    return pencil.parts(factor.minimum, None if factor.variable is None else factor.variable.excess)


class _FactorisedSystem:
    """What `ChainSolver` uses of a `CoupledSystem`, for any terms."""

    is_factorised = True

    def __init__(self, terms: Sequence[Term], corner: Term, root_volumes: Array) -> None:
        self._terms, self._corner, self.root_volumes = terms, corner, root_volumes

    def terms(self) -> list[Term]:
        return [*self._terms, self._corner]

    def without_corner(self, unknowns: Array) -> Array:
        loads = np.zeros(unknowns.shape)
        for small, matrix in self._terms:
            for row, column in np.argwhere(small):
                loads[row] += small[row, column] * (matrix @ unknowns[column])
        return loads

    def solve(self, loads: Array) -> Array:
        return self._factors.solve(loads)

    def norm(self, unknowns: Array) -> float:
        return global_norm(self._corner[1].comm, unknowns * self.root_volumes)

    @cached_property
    def _factors(self) -> Factorisation:
        return Factorisation(self.terms(), definite=False)
