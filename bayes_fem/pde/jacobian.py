"""Solves with the Jacobians of a nonlinear weak form, one after the other."""

import copy
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.fem.components import leaves, local_size
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.costs import factor_bytes
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix, as_rows, free_dropped_objects
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.refactoring import Factors, Refactoring, quietly
from bayes_fem.pde.pattern import Pattern
from bayes_fem.pde.state_solver import SingularEquation, SolvedNodes, StateSolver, Sums

# In 3D, the factors of n nodes cost as much as n divided by this many solves by multigrid,
# whose set-up costs as much as a few more.
_NODES_PER_SOLVE, _SOLVES_OF_SETUP = 8000, 4


class Jacobians:
    """What all matrices with one pattern and the same Dirichlet nodes share. All is collective.

    Args:
        free: The nodes without a Dirichlet condition.
        null_space: Fields that each of the matrices takes to zero.
    """

    def __init__(
        self,
        space: FiniteElements,
        pattern: Pattern,
        free: Embedding,
        null_space: Sequence[Any] = (),
    ) -> None:
        self.space, self.pattern, self.nodes = space, pattern, SolvedNodes(space, free, null_space)
        self._last: weakref.ref[Jacobian] | None = None

    def of(self, entries: Array, sums: Sums | None = None) -> "Jacobian":
        """The Jacobian with these entries: the last one, with its factors, if that had them too.

        `sums` lets a scalar equation of high contrast be solved without loss of digits.
        """
        last = None if self._last is None else self._last()
        is_same = last is not None and (
            last.entries is entries or np.array_equal(last.entries, entries)
        )
        state = 2 if not np.isfinite(entries.sum()) else int(not is_same)
        if (state := self.space.comm.allreduce(state, op=MPI.MAX)) == 2:
            raise ConvergenceError(
                "a coefficient of the equation is NaN or infinite somewhere, or the diffusivity "
                "is negative"
            )
        if state:
            last = Jacobian(self, entries, sums)
            self.nodes.require_null(lambda: last.matrix)
            self._last = weakref.ref(last)
        assert last is not None
        return last

    @cached_property
    def fields(self) -> NDArray[np.intp] | None:
        """The number of the field of each owned entry; None for a state of one field."""
        if not (V := self.space.V).num_sub_spaces:
            return None
        numbers = np.zeros(local_size(V), np.intp)
        for index, leaf in enumerate(leaves(V)):
            numbers[leaf.dofmap.list] = index
        return numbers[: self.nodes.free.owned]

    @cached_property
    def refactoring(self) -> Refactoring:
        """It keeps the analysis of the pattern."""
        return Refactoring(self.pattern.rows, self.nodes.solved, self.space.dimension)

    def prefers_factors(self, solves: float, options: SolverOptions) -> bool:
        """Whether to try factors that reuse the analysis, for about so many solves."""
        space, count = self.space, self.space.V.value_size
        if options.method == "iterative":
            return False
        size = factor_bytes(space.dofs // count, count, space.dimension)
        if size > options.budget(space.comm).necessary_factors:
            return False
        is_small = space.dofs <= (solves + _SOLVES_OF_SETUP) * _NODES_PER_SOLVE
        return space.dimension < 3 or is_small or options.method == "direct"


class Jacobian:
    """∂F/∂z at one point. Nothing is computed before the first solve. All is collective.

    It is factorised with the least overhead. Where multigrid is quicker, or rounding would spoil
    such plain factors, a `StateSolver` takes over.
    """

    def __init__(self, family: Jacobians, entries: Array, sums: Sums | None) -> None:
        self._family, self.entries, self._sums = family, entries, sums
        self._solves = 0

    @cached_property
    def matrix(self) -> Matrix:
        """On all nodes."""
        return self._family.pattern.matrix(self.entries)

    def times(self, vector: Array) -> Array:
        """Its product with one vector."""
        if self._family.space.comm.size > 1:
            return self.matrix @ vector
        rows = copy.copy(self._family.pattern.rows)
        rows.data = self.entries
        return rows @ vector

    def weights(self, sizes: Array) -> Array | float:
        """Factors that bring each field to about 1, for a state whose entries have these sizes.

        A field's scale includes what the others drive it with, so one that is zero but for rounding
        does not count. Nor does a multiplier such as a pressure, which follows the other fields.
        """
        if (fields := self._family.fields) is None:
            return 1.0
        terms = [self._magnitudes @ sizes, self._magnitudes.diagonal]
        sums = np.array(
            [np.bincount(fields, each, self._family.space.V.value_size) for each in terms]
        )
        driven, own = self._family.space.comm.allreduce(sums)
        return (own / np.where(driven > 0, driven, np.inf))[fields]

    @cached_property
    def _magnitudes(self) -> Matrix:
        return self._family.pattern.matrix(np.abs(self.entries))

    def solve(self, duals: Array, options: SolverOptions, transposed: bool = False) -> Array:
        """As `StateSolver.solve`.

        Raises:
            ConvergenceError: If the matrix is singular, or too ill-conditioned.
        """
        self._solves += len(as_rows(duals))
        family, solves = self._family, max(self._solves, options.solves)
        if "_factors" in vars(self) or family.prefers_factors(solves, options):
            factors = self._factors
            if factors is not None and factors.error <= max(options.rtol, options.rounding):
                return family.nodes.solve(lambda rows: factors.solve(rows, transposed), duals)
        try:
            with quietly():
                return self._careful.solve(duals, options, transposed)
        except SingularEquation as singular:
            raise ConvergenceError(str(singular)) from singular

    @cached_property
    def _factors(self) -> Factors | None:
        vars(self).pop("_careful", None)
        return self._family.refactoring.factors(self.entries)

    @cached_property
    def _careful(self) -> StateSolver:
        free_dropped_objects(self._family.space.comm)
        return StateSolver(self._family.nodes, self.matrix, self._sums)
