"""What a solver of the normal equations offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array, Map, as_rows, global_norms
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.observation import Observation
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution

type Task = Literal["solve", "selected inverse", "determinant", "contrasts", "explained variances"]
"""Solving for right-hand sides, or one of the exact results that only some solvers give."""


@dataclass(frozen=True)
class SelectedInverse:
    """The entries of B⁻¹ and of F B⁻¹ Fᵀ between neighbouring nodes.

    Attributes:
        kernels: The former under "u", and the latter under "state".
        trace: tr B⁻¹.
        error: The largest relative error of a diagonal entry, from rounding.
    """

    kernels: Mapping[Quantity, Kernel]
    trace: float
    error: float


class Contrasts(NamedTuple):
    """Combinations of the readings, times the roots of their weights, that are independent.

    Attributes:
        vectors: Orthonormal columns, with a row for each reading.
        singular_values: σ for each column. Its contrast has the variance (1 + σ² / λ) / n.
    """

    vectors: Array
    singular_values: Array


class Solver(ABC):
    """Solves the normal equations for about `options.solves` right-hand sides. All is collective.

    A subclass sets `name`, and implements `solve`. To compete in the plan it also needs `cost`.

    Attributes:
        name: As the manual and the results give it.
        tasks: What it can do. Any but "solve" needs the method of that name.
        determinant_error: That of the last `log_determinant`, if it was approximated.
        precision_products: One use of `data_precision` costs about so many products with the
            forward map and its adjoint.
        runner_up: The plan's second choice, and how many times as long that would take.
    """

    name: str
    tasks: tuple[Task, ...] = ("solve",)
    determinant_error = 0.0
    precision_products = 2.0
    runner_up: "tuple[type[Solver], float] | None" = None

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        self.equations, self.options = equations, options

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        """Why it cannot do one of its tasks for these equations, in a few words; None if it can."""
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        """The seconds that the task would take, roughly, if there is no obstacle."""
        return np.inf

    @abstractmethod
    def solve(self, rhs: RightHandSide) -> Solution:
        """The solutions, to `options.rtol` in the L² norm of the whole block of u.

        Raises:
            ConvergenceError: If that accuracy is out of reach.
        """

    def respond(self, duals: Array, of: Quantity) -> Solution:
        """The solutions for linear functionals of u or of the state, each to its own tolerance.

        Their `quadratic_forms` are n times the posterior variances of the functionals.
        """
        space = self.equations.space_of(of)
        # One tolerance holds for a whole block, so its rows must be of one size.
        sizes = global_norms(space.comm, duals / space.root_volumes)[:, None]
        units = duals / np.where(sizes > 0, sizes, 1)
        found = self.solve(
            RightHandSide(on_u=units) if of == "u" else RightHandSide(on_state=units)
        )
        forms = found.quadratic_forms
        forms = paired(space, units, found.of(of)) if forms is None else forms
        forms = np.maximum(forms, 0) * sizes[:, 0] ** 2
        return Solution(sizes * found.u, lambda: sizes * found.state, found.iterations, forms)

    def quadratic_forms(self, duals: Array, of: Quantity) -> Array:
        """The `quadratic_forms` of `respond` alone, which some solvers find more accurately."""
        forms = self.respond(duals, of).quadratic_forms
        assert forms is not None
        return forms

    def data_products(self, rows: Array) -> Array | None:
        """yᵀΓ⁻¹y′ / n for all pairs of rows of data, whose covariance is Γ.

        It is None unless the solver finds these without the posterior means.
        """
        return None

    @classmethod
    def data_precision(cls, equations: NormalEquations, options: SolverOptions) -> Map:
        """About Γ⁻¹ / n, as a map from data to weighted data, for preconditioning."""
        solver, misfit = cls(equations, options), equations.misfit
        weigh = misfit.weighting(options)

        def apply(data: Array) -> Array:
            states = solver.solve(RightHandSide(data=as_rows(data))).state
            return weigh(data - misfit.apply(states).reshape(data.shape))

        return apply

    def selected_inverse(self) -> SelectedInverse | None:
        """The task "selected inverse", or None if it turns out to be past the memory budget."""
        raise NotImplementedError

    def explained_variances(self, evaluation: Observation | None, of: Quantity) -> Array:
        """The task "explained variances": n times what the data take from the prior's variances.

        They are those at this rank's points of an `evaluation`, or else at its free nodes.
        """
        raise NotImplementedError

    def unexplained_variances(self, prior: Array, share: float) -> tuple[Array, float]:
        """The `prior` variances of u at the nodes, less the explained ones, right to a share.

        With them comes the share by which they may be too large: 0 if they are exact.
        """
        return prior - self.explained_variances(None, "u"), 0.0

    def log_determinant(self) -> float | None:
        """The task "determinant": log det(C0 B / λ), or None if rounding errors spoil it."""
        raise NotImplementedError

    @classmethod
    def contrasts(
        cls, equations: NormalEquations, options: SolverOptions, basis: Array, rtol: float | None
    ) -> Contrasts:
        """The task "contrasts": those in the span of the orthonormal columns of `basis`.

        They may rest on solves to `rtol`. With None they serve a posterior with this λ or a larger.
        """
        raise NotImplementedError
