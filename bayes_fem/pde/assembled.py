"""A linear weak form for fixed values of its coefficients, as a forward model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.recipes import require_unchanged
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import DifferentialOperator, LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.types import Field
from bayes_fem.pde.equations import Equations
from bayes_fem.pde.statement import Statement
from bayes_fem.pde.volume_source import as_operator


class AssembledPDE(ForwardModel):
    """What `PDE.frozen` gives. Creating it and calling its methods is collective.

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
        return self.range.whole.function(self._solved(duals, walls, options), "state")

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        known = np.array([self.equations.source, self.equations.wall_values])
        return super().state_at_zero(options) if global_norm(self.range.comm, known) else None

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        equations, kept, wall_load = self.equations, self.range.embedding, self.equations.wall_load

        def apply(vectors: Array) -> Array:
            walls = None if wall_load is None else wall_load @ vectors
            return kept.restrict(self._solved(equations.load @ vectors, walls, options))

        def apply_adjoint(duals: Array) -> Array:
            duals = kept.extend(duals)
            adjoint = self.solver.solve(duals, options, transposed=True)
            result = equations.load.transposed_times(adjoint)
            if wall_load is not None:
                reactions = duals - equations.matrix.transposed_times(adjoint)
                result += wall_load.transposed_times(reactions)
            return result

        return LinearMap(apply, apply_adjoint)

    @cached_property
    def operator(self) -> DifferentialOperator | None:
        # It is assembled from the forms, which must still be those of these matrices.
        is_current = self.statement.fingerprint() == self._seen
        return as_operator(self.statement, self.equations, self.range) if is_current else None

    def carried(self, carrier: Any) -> "AssembledPDE":
        """The same model on a finer mesh."""
        require_unchanged(self.statement.fingerprint(), self._seen)
        return AssembledPDE(carrier(self.statement))

    def _solved(self, duals: Array, walls: Array | None, options: SolverOptions) -> Array:
        if walls is None:
            return self.solver.solve(duals, options)
        return walls + self.solver.solve(duals - self.equations.matrix @ walls, options)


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
