"""The matrix of a chain: for factors that share one A0, or for any that are of second order."""

import math

import numpy as np

from bayes_fem.solvers.balance import Balance, crossover
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.model.operators import Operator
from bayes_fem.linalg.coupled import CoupledSystem, Field
from bayes_fem.linalg.direct import Term
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.triangular import Link, TriangularSystem
from bayes_fem.linalg.two_level import TwoLevelSystem, prefers_factors


def chain_system(
    pencil: SparsePencil,
    equations: NormalEquations,
    balance: Balance,
    options: SolverOptions,
    solves: int,
) -> TwoLevelSystem:
    sensors, corner, finest_shift = equations.sensors, None, balance.shift
    if sensors is not None:
        corner = sensors.gram(balance.closing * equations.weights)
        finest_shift = crossover(equations, equations.mean_density)[0]
    build = _padded if equations.is_mixed else _coupled
    system = build(pencil, equations, balance, corner, finest_shift, options, solves)
    if sensors is not None and equations.has_precise_sensors:
        # Each pins the state. Without a few coarse nodes for each, iterating takes far longer.
        space, strength = equations.space, equations.sensor_strength
        nodes_per_volume = min(1.3 + math.log10(strength), 5) * len(sensors) / space.volume
        # On a coarse level with nodes h apart, K_ii / M_ii is about 1.5 (d / h)².
        square = 1.5 * (space.dimension * nodes_per_volume ** (1 / space.dimension)) ** 2
        resolution = space.eigenvalue_at(square)
        system.resolve(resolution, effort=4.5 * strength**0.3 * max(solves, 1))
    elif sensors is not None:
        system.resolve(finest_shift, effort=1.0)
    return system


def _coupled(
    pencil: SparsePencil,
    equations: NormalEquations,
    balance: Balance,
    corner: Matrix | None,
    finest_shift: float,
    options: SolverOptions,
    solves: int,
) -> CoupledSystem:
    factors = equations.penalty
    coupling = np.diag([each.minimum for each in factors]) - np.diag(balance.gains[:-1], 1)
    if corner is None:
        coupling[-1, 0] += balance.closing
    return CoupledSystem(
        pencil.grid,
        coupling,
        [_field(factor, balance.shift, pencil.lowest) for factor in factors],
        options,
        factorise=prefers_factors(pencil.grid, len(factors), solves, options),
        mixing=balance.mixing,
        corner=corner,
        # Sensors cluster, and each makes a kink: resolve more than their mean density needs.
        finest_shift=finest_shift if corner is None else 4 * finest_shift,
    )


def _field(factor: Operator, shift: float, lowest: float) -> Field:
    # Fields that are preconditioned alike share one set of multigrid matrices.
    # A small q is felt by few modes, if any, and the coarse solve takes care of those.
    if factor.maximum < max(shift / 10, 10 * lowest):
        return Field(shift, factor.excess, True, factor.maximum < shift / 100)
    return Field(shift + factor.minimum, factor.excess)


def _padded(
    pencil: SparsePencil,
    equations: NormalEquations,
    balance: Balance,
    corner: Matrix | None,
    finest_shift: float,
    options: SolverOptions,
    solves: int,
) -> TriangularSystem:
    """For an A that is a PDE of its own, or has other walls than the prior.

    The fields then live on different nodes. Each is padded with zeros to all the nodes, which
    makes the system a sum of Kronecker products again.
    """
    assert corner is not None
    factors, count = equations.penalty, len(equations.penalty)
    spaces = [factor.space for factor in factors]
    whole = max(spaces, key=lambda space: space.nodes.count).unpinned.pencil
    is_free = [space.nodes.padded(np.ones(len(space.nodes.owned))) for space in spaces]

    def unit(row: int, column: int, value: float) -> Array:
        small = np.zeros((count, count))
        small[row, column] = value
        return small

    terms: list[Term] = []
    links = []
    for index, (factor, space) in enumerate(zip(factors, spaces, strict=True)):
        gain, nodes = balance.gains[index], space.nodes
        if isinstance(factor, Operator):
            grid, excess = space.pencil.grid, factor.excess
            parts = space.pencil.parts(factor.minimum, excess)
        else:
            grid, excess = factor.grid, None
            parts = [(1 / factor.scale, factor.transposed if index else factor.matrix)]
        terms += [
            (unit(index, index, weight), nodes.padded_matrix(part))
            for weight, part in parts
            if weight
        ]
        # Once the equations are reversed this is on the diagonal, so no variance is zero by design.
        padding = Matrix.from_diagonal(1 - is_free[index], space.comm)
        terms.append((unit(count - 1 - index, index, 1.0), padding))
        if index + 1 < count:
            terms.append(
                (unit(index, index + 1, -gain), whole.grid.mass.scaled(*is_free[index : index + 2]))
            )
        links.append(Link(grid, (gain + factor.minimum) / 2, excess, nodes.owned, nodes.embedding))
    return TriangularSystem(
        pencil.grid,
        finest_shift,
        terms,
        links,
        whole.root_volumes,
        options,
        solves,
        balance.mixing,
        spaces[0].nodes.padded_matrix(corner),
    )
