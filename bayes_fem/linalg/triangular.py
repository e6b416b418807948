"""A block system of any elliptic operators, each with its own nodes and multigrid hierarchy.

On modes far above those that the data determine, the misfit block hardly matters. There the system
is block triangular, and one cycle for each field solves it. The coarse level must resolve all the
lower modes. If no level does, the system is factorised.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray
from petsc4py import PETSc

from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.two_level import TwoLevelSystem

# Ratios of a level's resolution to the shift: for a quick solve, a fair one, and one at all.
_GOOD_RESOLUTION, _FAIR_RESOLUTION, _LEAST_RESOLUTION = 10.0, 1.0, 0.3


@dataclass(frozen=True)
class FieldEquation:
    """One field's equation, as the preconditioner sees it: a cycle for K + reaction + shift M.

    Attributes:
        grid: The hierarchy of K and M; None if multigrid does not suit the equation.
        places: Those of the hierarchy's nodes among the system's. The field is zero on the others.
        embedding: The same map as a matrix; None if the nodes are the same.
        originals: Some of the system's matrices on the hierarchy's own nodes. The hierarchy keeps
            their projections for other systems.
    """

    grid: Multigrid | None
    shift: float
    reaction: Matrix | None = None
    places: NDArray[np.intp] | slice = field(default_factory=lambda: slice(None))
    embedding: Matrix | None = None
    originals: Mapping[Matrix, Matrix] = field(default_factory=dict)


class TriangularSystem(TwoLevelSystem):
    """A system that is block upper triangular, except for its misfit block. All is collective.

    `TwoLevelSystem` describes `options`, `mixing` and `misfit_block`. A `mixing` must reverse the
    order of the equations.

    Args:
        grid: The hierarchy by whose levels the size of the coarse solve is chosen.
        shift: The largest eigenvalue, on that hierarchy, for which the misfit block matters.
        terms: The Kronecker products whose sum is the system without the misfit block.
        equations: How each field's own equation is preconditioned.
        root_volumes: Weights that make a vector's Euclidean norm about its L² norm.
        factorise: Whether to factorise the whole system from the start, and not iterate.
        padding: Terms that only set the fields to zero outside their `places`, for the factors.
    """

    def __init__(
        self,
        grid: Multigrid,
        shift: float,
        terms: Sequence[Term],
        equations: Sequence[FieldEquation],
        root_volumes: Array,
        options: SolverOptions,
        factorise: bool,
        mixing: Array | None = None,
        misfit_block: Matrix | None = None,
        padding: Sequence[Term] = (),
    ) -> None:
        symmetry = Symmetry.NONE if mixing is None else Symmetry.INDEFINITE
        super().__init__(grid, len(equations), options, symmetry, mixing, misfit_block)
        self._terms, self._equations, self.root_volumes = terms, equations, root_volumes
        self._padding = padding
        factorise = factorise or not self._has_cycles()
        self._level = 0 if factorise else self._first_coarse_level(shift)

    def without_misfit(self, unknowns: Array) -> Array:
        duals = np.zeros(unknowns.shape)
        for row, column, weight, matrix in _blocks(self._terms):
            duals[row] += weight * matrix.times(unknowns[column], self.options.rounding)
        return duals

    def _terms_without_misfit(self, coarse: bool) -> list[Term]:
        return [*self._terms, *([] if coarse else self._padding)]

    def _sweep(self, duals: Array) -> Array:
        solution, blocks = np.zeros(duals.shape), _blocks(self._terms)
        for index, equation in reversed(list(enumerate(self._equations))):
            assert equation.grid is not None
            for row, column, weight, matrix in blocks:
                if index == row < column:
                    duals[row] -= weight * (matrix @ solution[column])
            cycle = equation.grid.cycle(equation.shift, equation.reaction)
            solution[index, equation.places] = cycle(duals[index, equation.places])
        return solution

    def _coarse_factors(self, level: int) -> Factorisation:
        comm, size = self._grid.comm, self._grid.sizes[level]
        by_grid = {equation.grid: equation for equation in self._equations}
        made = {grid: _prolongations(equation, size) for grid, equation in by_grid.items()}
        self._prolongations = [made[equation.grid] for equation in self._equations]
        nested: list[list[PETSc.Mat | None]] = [[None] * self._count for _ in self._equations]
        last, mixing = self._count - 1, self._mixing
        for row, column, weight, matrix in _blocks(self.terms(coarse=True)):
            if mixing is not None and row + column > last:
                continue
            block = self._projected(matrix, row, column)
            block.scale(weight)
            if (earlier := nested[row][column]) is not None:
                block.axpy(1.0, earlier)
            nested[row][column] = block
            # With its equations mixed the system is symmetric, which gives half of the blocks.
            if mixing is not None and row + column < last:
                nested[last - column][last - row] = mirror = block.copy().transpose()
                mirror.scale(mixing[last - row, row] / mixing[column, last - column])
        whole = Matrix(PETSc.Mat().createNest(nested, comm=comm).convert("aij"), comm)
        return Factorisation([(np.eye(1), whole)], self._grid.dimension, Symmetry.NONE)

    def _projected(self, matrix: Matrix, row: int, column: int) -> PETSc.Mat:
        """A new matrix: the Galerkin projection of one that joins two fields."""
        equation, steps = (
            self._equations[row],
            (self._prolongations[row], self._prolongations[column]),
        )
        if equation.grid and steps[0] is steps[1] and matrix in equation.originals:
            return equation.grid.projected(equation.originals[matrix], len(steps[0])).petsc.copy()
        # Level by level the products stay far sparser than with a whole prolongation.
        block = matrix.petsc
        for left, right in zip_longest(*steps):
            if left is right:
                block = block.ptap(left.petsc)
                continue
            block = block if right is None else block.matMult(right.petsc)
            block = block if left is None else left.transposed().petsc.matMult(block)
        return block

    def _coarse_solution(self, duals: Array, level: int) -> Array:
        factors, parts = self.factors, list(duals)
        for index, steps in enumerate(self._prolongations):
            for step in steps:
                parts[index] = step.transposed_times(parts[index])
        ends = np.cumsum([len(part) for part in parts])
        parts = np.split(factors.solve_one_field(np.concatenate(parts)), ends[:-1])
        for index, steps in enumerate(self._prolongations):
            for step in reversed(steps):
                parts[index] = step @ parts[index]
        return np.array(parts)

    def _may_move_to(self, level: int) -> bool:
        """A coarse system is not symmetric, so it is refused if it costs half of the whole."""
        if level == 0 or self.options.method == "iterative" or not self._fits(0):
            return True
        return 2 * self._factor_cost(level) + 1 < self._factor_cost(0)

    def _has_cycles(self) -> bool:
        try:
            return all(
                equation.grid
                and equation.grid.interpolations
                and equation.grid.cycle(equation.shift, equation.reaction)
                for equation in self._equations
            )
        except np.linalg.LinAlgError:
            return False

    def _first_coarse_level(self, shift: float) -> int:
        """The coarsest level that resolves the shift well, or fairly if the next one is costly."""
        grid = self._grid
        for level in reversed(range(1, len(grid.sizes))):
            resolution = grid.resolutions[level][0] / shift
            if level == 1:
                is_enough = resolution >= _LEAST_RESOLUTION
            elif self._is_cheap(level - 1):
                is_enough = resolution >= _GOOD_RESOLUTION
            else:
                is_enough = resolution >= _FAIR_RESOLUTION
            if is_enough or not self._fits(level - 1):
                return level if self._may_move_to(level) else 0
        return 0


def _blocks(terms: Sequence[Term]) -> list[tuple[int, int, float, Matrix]]:
    """The row, the column and the weight of each place at which a matrix stands."""
    return [
        (row, column, small[row, column], matrix)
        for small, matrix in terms
        for row, column in np.argwhere(small).tolist()
    ]


def _prolongations(equation: FieldEquation, size: int) -> list[Matrix]:
    """The steps to the system's nodes from the field's level closest to a size, finest first."""
    assert equation.grid is not None
    level = 1 + int(np.argmin([abs(math.log(each / size)) for each in equation.grid.sizes[1:]]))
    first, *others = equation.grid.interpolations[:level]
    return [first if equation.embedding is None else equation.embedding.composed(first), *others]
