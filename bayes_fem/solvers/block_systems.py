"""The matrix of the block system: for factors that share one A0, or for any of second order."""

import math
from functools import cache

import numpy as np

from bayes_fem.linalg.coupled import CoupledSystem, Field
from bayes_fem.linalg.direct import Term
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.triangular import FieldEquation, TriangularSystem
from bayes_fem.linalg.two_level import TwoLevelSystem
from bayes_fem.model.differential import load_of
from bayes_fem.model.laplacian import eigenvalue_at
from bayes_fem.model.operators import Operator
from bayes_fem.solvers.balance import Balance, crossover
from bayes_fem.solvers.structure import EllipticStructure


def block_system(
    structure: EllipticStructure, balance: Balance, options: SolverOptions, factorise: bool
) -> TwoLevelSystem:
    """The balanced system, factorised or with a coarse level that suits the data. Collective."""
    readings, misfit_block, finest_shift = structure.readings, None, balance.crossover
    if readings is not None:
        misfit_block = readings.sparse_hessian(balance.misfit_weight)
        finest_shift = crossover(structure, structure.mean_density)[0]
    build = _on_one_space if structure.shared_A else _on_whole_space
    system = build(structure, balance, misfit_block, finest_shift, options, factorise)
    if readings is not None and structure.has_precise_sensors:
        # Each sensor pins the state. Without a few coarse nodes for each, iterating takes long.
        space, strength = structure.space, structure.sensor_strength
        nodes_per_volume = min(1.3 + math.log10(strength), 5) * len(readings) / space.volume
        # On a coarse level with nodes h apart, K_ii / M_ii is about 1.5 (d / h)².
        square = 1.5 * (space.dimension * nodes_per_volume ** (1 / space.dimension)) ** 2
        resolution = eigenvalue_at(structure.laplacian, square)
        system.resolve(resolution, effort=4.5 * strength**0.3 * max(options.solves, 1))
    elif readings is not None:
        system.resolve(finest_shift, effort=1.0)
    return system


def _on_one_space(
    structure: EllipticStructure,
    balance: Balance,
    misfit_block: Matrix | None,
    finest_shift: float,
    options: SolverOptions,
    factorise: bool,
) -> CoupledSystem:
    """For factors that are all built from the prior's A0, and so share its multigrid hierarchy."""
    factors, lowest = structure.factors["penalty"], structure.laplacian.pencil.lowest
    coupling = np.diag([each.minimum for each in factors]) - np.diag(balance.couplings[:-1], 1)
    if misfit_block is None:
        coupling[-1, 0] += balance.misfit_weight
    return CoupledSystem(
        structure.C0.hierarchy,
        coupling,
        [_field(factor, balance.crossover, lowest) for factor in factors],
        options,
        factorise=factorise,
        mixing=balance.mixing,
        misfit_block=misfit_block,
        # Sensors cluster, and each makes a kink, so resolve more than their mean density needs.
        finest_shift=finest_shift if misfit_block is None else 4 * finest_shift,
    )


def _field(factor: Operator, shift: float, lowest: float) -> Field:
    # Fields that are preconditioned alike share one set of multigrid matrices.
    # A small q is felt by few modes, if any, and the coarse solve takes care of those.
    if factor.maximum < max(shift / 10, 10 * lowest):
        return Field(shift, factor.excess, True, factor.maximum < shift / 100)
    return Field(shift + factor.minimum, factor.excess)


def _on_whole_space(
    structure: EllipticStructure,
    balance: Balance,
    misfit_block: Matrix | None,
    finest_shift: float,
    options: SolverOptions,
    factorise: bool,
) -> TriangularSystem:
    """For an A that is a PDE of its own, or has other boundary conditions than the prior.

    The fields then have different free nodes. Each is extended by zeros to all the nodes, which
    makes the system a sum of Kronecker products again.
    """
    factors, whole = structure.sparse_factors, structure.space.whole
    assert misfit_block is not None and factors is not None and whole.mass is not None
    embeddings, count = [each.laplacian.space.embedding for each in factors], len(factors)
    is_free = [each.extend(np.ones(len(each.free))) for each in embeddings]

    def unit(row: int, column: int, value: float) -> Array:
        small = np.zeros((count, count))
        small[row, column] = value
        return small

    # Each field is the source of the one before it. The load, and its transpose, join A to u.
    links, load = [whole.mass] * (count - 1), load_of(structure.A).matrix(whole)
    if load is not whole.mass:
        links[structure.forward_count - 1] = load
        links[-structure.forward_count] = load.transposed()

    terms: list[Term] = []
    padding: list[Term] = []
    equations, extended = [], cache(Embedding.extend_matrix)
    for index, (factor, embedding) in enumerate(zip(factors, embeddings, strict=True)):
        coupling = balance.couplings[index]
        shift, hierarchy = (coupling + factor.minimum) / 2, None if factorise else factor.hierarchy
        originals = {}
        for weight, matrix in factor.matrices(transposed=index >= structure.forward_count):
            if weight:
                terms.append((unit(index, index, weight), extended(embedding, matrix)))
                originals[terms[-1][1]] = matrix
        # Once the equations are reversed this is on the diagonal, so no variance is zero by design.
        fixed = Matrix.from_diagonal(1 - is_free[index], whole.comm)
        padding.append((unit(count - 1 - index, index, 1.0), fixed))
        if index + 1 < count:
            link = links[index].scaled(*is_free[index : index + 2])
            terms.append((unit(index, index + 1, -coupling), link))
            if hierarchy and links[index] is whole.mass:
                originals[link] = hierarchy.mass
        places = embedding.free, embedding.matrix
        equations.append(FieldEquation(hierarchy, shift, factor.excess, *places, originals))
    return TriangularSystem(
        structure.C0.hierarchy,
        finest_shift,
        terms,
        equations,
        whole.root_volumes,
        options,
        factorise,
        balance.mixing,
        embeddings[0].extend_matrix(misfit_block),
        padding,
    )
