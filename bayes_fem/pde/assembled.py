"""A linear weak form for fixed values of its coefficients, as a forward model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.recipes import require_unchanged
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import DifferentialOperator, LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.types import Field
from bayes_fem.pde.equations import Equations
from bayes_fem.pde.jacobian import Jacobian
from bayes_fem.pde.state_solver import StateSolver
from bayes_fem.pde.statement import Statement
from bayes_fem.pde.volume_source import as_operator


class AssembledPDE(ForwardModel):
    """What `PDE.frozen` gives for a linear equation. Creating and using it is collective.

    Attributes:
        solver: It holds the factors, which other experiments may share.
    """

    is_linear = is_verified = True
    range: FiniteElements

    def __init__(self, statement: Statement) -> None:
        self.domain, self.statement = statement.unknowns.space, statement
        self._seen, (equations, bilinear) = statement.fingerprint(), statement.equations()
        self.solver = statement.solver(equations, bilinear)
        self.equations = replace(equations, matrix=self.solver.matrix)
        self.range = _varying(statement.space, equations)

    def __repr__(self) -> str:
        return "a PDE"

    def state(self, u: Field, options: SolverOptions) -> Field:
        equations, vector = self.equations, self.domain.vector(u, "u")
        walls = equations.wall_values
        if equations.wall_load is not None:
            walls = walls + equations.wall_load @ vector
        duals = equations.source + equations.load @ vector
        return self.range.whole.function(_solved(self.solver, duals, walls, options), "state")

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        known = np.array([self.equations.source, self.equations.wall_values])
        return super().state_at_zero(options) if global_norm(self.range.comm, known) else None

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        load = LinearMap(self.equations.load.__matmul__, self.equations.load.transposed_times)
        return state_map(self.range.embedding, self.solver, load, self.equations.wall_load, options)

    @cached_property
    def operator(self) -> DifferentialOperator | None:
        # It is assembled from the forms, which must still be those of these matrices.
        is_current = self.statement.fingerprint() == self._seen
        return as_operator(self.statement, self.equations, self.range) if is_current else None

    @cached_property
    def state_equation(self) -> "FreeEquation | None":
        if self.equations.wall_load is not None or self.statement.null_space:
            return None
        return FreeEquation(self.range.embedding, self.equations.matrix, self.equations.load)

    def carried(self, carrier: Any) -> "AssembledPDE":
        """The same model on a finer mesh."""
        require_unchanged(self.statement.fingerprint(), self._seen)
        return AssembledPDE(carrier(self.statement))


class FreeEquation:
    """The `StateEquation` on the `free` nodes, from the matrices on the whole space. Collective."""

    def __init__(self, free: Embedding, matrix: Matrix, load: Matrix) -> None:
        self._free, self._matrix, self._load = free, matrix, load

    @cached_property
    def matrix(self) -> Matrix:
        return self._free.restrict_matrix(self._matrix)

    @cached_property
    def load(self) -> Matrix:
        columns = self._load.petsc.getLocalSize()[1]
        return Matrix.from_rows(self._load.rows()[self._free.free], columns, self._load.comm)


def state_map(
    kept: Embedding,
    solver: StateSolver | Jacobian,
    load: LinearMap,
    wall_load: Matrix | None,
    options: SolverOptions,
) -> LinearMap:
    """The linear part of some `Equations`, from u to the `kept` entries of the state."""

    def apply(vectors: Array) -> Array:
        walls = None if wall_load is None else wall_load @ vectors
        return kept.restrict(_solved(solver, load.apply(vectors), walls, options))

    def apply_adjoint(duals: Array) -> Array:
        duals = kept.extend(duals)
        adjoint = solver.solve(duals, options, transposed=True)
        result = load.apply_adjoint(adjoint)
        if wall_load is not None:
            result += wall_load.transposed_times(duals - solver.matrix.transposed_times(adjoint))
        return result

    return LinearMap(apply, apply_adjoint)


def _solved(
    solver: StateSolver | Jacobian, duals: Array, walls: Array | None, options: SolverOptions
) -> Array:
    if walls is None:
        return solver.solve(duals, options)
    return walls + solver.solve(duals - solver.matrix @ walls, options)


def _varying(states: FiniteElements, equations: Equations) -> FiniteElements:
    """The subspace without the nodes whose values are known whatever u is."""
    varies = equations.free.extend(np.ones(len(equations.free.free)))
    reached = varies * abs(equations.load).row_sums()
    if equations.wall_load is not None:
        on_walls = abs(equations.wall_load).row_sums()
        varies, reached = varies + on_walls, reached + on_walls
    if not states.comm.allreduce(np.count_nonzero(reached)):
        raise InputError(
            "the unknown has no effect on the state: its weight is zero, its measure misses the "
            "facets or cells that it lives on, or a Dirichlet condition overrules it there"
        )
    fixed = np.flatnonzero(varies == 0).astype(np.int32)
    return FiniteElements(states.coefficients, fixed, states.is_lumped, states)
