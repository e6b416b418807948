"""The matrix of a chain: on one set of nodes for multigrid, or padded to all nodes for factors."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.fem.balance import Balance, crossover
from bayes_fem.inference.equations import NormalEquations
from bayes_fem.inference.operators import Operator
from bayes_fem.linalg.coupled import CoupledSystem, Field, prefers_factors
from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.matrix import Array, Matrix, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil


def coupled_system(
    pencil: SparsePencil,
    equations: NormalEquations,
    balance: Balance,
    options: SolverOptions,
    solves: int,
) -> CoupledSystem:
    """For factors that are all built from one A0."""
    factors, sensors = equations.penalty, equations.sensors
    coupling = np.diag([each.minimum for each in factors]) - np.diag(balance.gains[:-1], 1)
    corner, finest_shift = None, balance.shift
    if sensors is None:
        coupling[-1, 0] += balance.closing
    else:
        corner = sensors.gram(balance.closing * equations.weights)
        # Sensors cluster, and each makes a kink: resolve more than their mean density needs.
        finest_shift = 4 * crossover(equations, equations.mean_density)[0]
        # No coarse level resolves precise sensors this dense, so iterating takes far longer.
        if equations.sensor_strength > 1 and 20 * len(sensors) > pencil.size:
            solves *= 10
    return CoupledSystem(
        pencil.grid,
        coupling,
        [_field(factor, balance.shift, pencil.lowest) for factor in factors],
        options,
        factorise=prefers_factors(pencil.grid, len(factors), solves, options),
        mixing=balance.mixing,
        corner=corner,
        finest_shift=finest_shift,
    )


def _field(factor: Operator, shift: float, lowest: float) -> Field:
    # Fields that are preconditioned alike share one set of multigrid matrices.
    # A small q is felt by few modes, if any, and the coarse solve takes care of those.
    if factor.maximum < max(shift / 10, 10 * lowest):
        return Field(shift, factor.excess, True, factor.maximum < shift / 100)
    return Field(shift + factor.minimum, factor.excess)


class PaddedSystem:
    """For an A that is a PDE of its own, or has other walls than the prior.

    The fields then live on different nodes. Each is padded with zeros to all the nodes, which
    makes the system a sum of Kronecker products again. It is solved by factorisation.
    """

    is_factorised = True

    def __init__(self, equations: NormalEquations, balance: Balance) -> None:
        assert equations.sensors is not None
        factors, count = equations.penalty, len(equations.penalty)
        spaces = [factor.space for factor in factors]

        def unit(row: int, column: int, value: float) -> Array:
            small = np.zeros((count, count))
            small[row, column] = value
            return small

        self._terms: list[Term] = []
        for index, (factor, space) in enumerate(zip(factors, spaces, strict=True)):
            for weight, matrix in _parts(factor, transposed=index == count - 1):
                self._terms.append((unit(index, index, weight), space.nodes.padded(matrix)))
            self._terms.append((unit(index, index, 1.0), space.identity_on_pinned))
            if index + 1 < count:
                coupling = space.mass_from(spaces[index + 1])
                self._terms.append((unit(index, index + 1, -balance.gains[index]), coupling))
        gram = equations.sensors.gram(balance.closing * equations.weights)
        self._corner = unit(count - 1, 0, 1.0), spaces[0].nodes.padded(gram)
        self._space, self._mixing = equations.space, balance.mixing
        self.root_volumes = spaces[0].unpinned.pencil.root_volumes

    def terms(self) -> list[Term]:
        return [*self._terms, self._corner]

    def without_corner(self, unknowns: Array) -> Array:
        loads = np.zeros(unknowns.shape)
        for small, matrix in self._terms:
            for row, column in np.argwhere(small):
                loads[row] += small[row, column] * (matrix @ unknowns[column])
        return loads

    def norm(self, unknowns: Array) -> float:
        return global_norm(self._space.comm, unknowns * self.root_volumes)

    @cached_property
    def factors(self) -> Factorisation:
        return Factorisation(self.terms(), self._space.dimension, Symmetry.INDEFINITE, self._mixing)


def _parts(factor: Any, transposed: bool) -> Sequence[tuple[float, Matrix]]:
    """The weighted matrices whose sum is a factor divided by its scale."""
    if not isinstance(factor, Operator):
        return [(1 / factor.scale, factor.transposed if transposed else factor.matrix)]
    pencil: Any = factor.space.pencil
    return pencil.parts(factor.minimum, factor.excess)
