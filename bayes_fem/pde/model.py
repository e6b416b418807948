"""Any weak form as a forward model."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import ufl
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem.boundary_conditions import Dirichlet, Walls
from bayes_fem.fem.coefficients import Scalar, Tensor
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.space import Space
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.live import Live
from bayes_fem.model.types import Field
from bayes_fem.pde.assembled import AssembledPDE
from bayes_fem.pde.equations import Equations, LinearResidual
from bayes_fem.pde.nonlinear import NonlinearPDE
from bayes_fem.pde.prescribed import Condition
from bayes_fem.pde.statement import Statement
from bayes_fem.pde.unknowns import GivenUnknowns, Unknowns, elements_on
from bayes_fem.pde.views import ExpressionView


class PDE(ForwardModel):
    """The forward model whose state z solves F(z, u; v) = 0 for all test functions v.

    If a Constant or Function in it is changed, the next solve uses the new values. Those of
    `state` and `unknown` are neither read nor changed. Creating and using it is collective.

    Args:
        F: The residual, a UFL form that may be nonlinear in the state, the unknown or both. The
            unknown counts as zero outside the facets or cells on which it lives.
        state: The Function that stands for z, in any DOLFINx space: scalar, vector or mixed.
        unknown: The Function that stands for u, on the `V` of the prior's space. For a `Joint`
            prior, a list or a mapping of Functions, like that of its priors.
        bcs: DOLFINx Dirichlet conditions, and `Prescribed` ones, whose values may hold u. Where
            they overlap, the later one holds.
        null_space: The fields that the equation leaves free, such as (0, 0, 1) for the pressure of
            an enclosed flow in 2D. The state is made orthogonal to them in L², and the part of the
            load that no state can balance is left out.
        guess: For an equation that is not linear in the state, the field from which Newton's
            method starts when it has no earlier solution. F needs a regular derivative there.

    Attributes:
        is_linear: Whether F and the bcs are linear in the state and the unknown together.

    Raises:
        InputError: If the equation has no unknown in it. The first solve raises it if a linear
            equation is singular. A nonlinear one raises `ConvergenceError` wherever it fails.
    """

    is_verified = True

    def __init__(
        self,
        F: ufl.Form,
        *,
        state: fem.Function,
        unknown: GivenUnknowns,
        bcs: Sequence[Condition] = (),
        null_space: Sequence[Any] = (),
        guess: Any = 0.0,
    ) -> None:
        if not isinstance(state, fem.Function):
            raise InputError(f"the state must be a DOLFINx Function, not {type(state).__name__}")
        if not isinstance(null_space, list | tuple):
            raise InputError("null_space must be a list of fields")
        V, terms = state.function_space, {"F": F, "bcs": copy.copy(bcs)}
        unknowns = Unknowns(unknown, V)
        statement = Statement(elements_on(V), state, unknowns, terms, tuple(null_space), guess)
        self._follow(statement, statement.check(needs_every_part=True))

    @classmethod
    def advection_diffusion(
        cls,
        space: Space,
        *,
        unknown: GivenUnknowns,
        diffusivity: Tensor = 1.0,
        velocity: Tensor | None = None,
        q: Scalar = 0.0,
        walls: Walls | None = None,
        source: Scalar | None = None,
        state: fem.Function | None = None,
        guess: Any = 0.0,
    ) -> Self:
        """The equation −∇·(diffusivity ∇z) + velocity·∇z + q z = source, with u where you write it.

        The arguments are those of `Space.advection_diffusion`, and `unknown` and `guess` are as for
        the class. Each coefficient, the source and the terms of each wall may be UFL expressions of
        the unknown, such as `ufl.exp(u)` or a `level_set`. If `state` is a Function on `space.V`,
        they may hold that too, and so may a `view`.
        """
        if not isinstance(space, FiniteElements) or space.shape:
            raise InputError("the built-in equation needs a scalar Space")
        terms = {"diffusivity": diffusivity, "velocity": velocity, "q": q, "source": source}
        terms["walls"] = Dirichlet() if walls is None else walls  # type: ignore[assignment]
        state = fem.Function(space.V, name="state") if state is None else state
        if not isinstance(state, fem.Function) or state.function_space != space.V:
            raise InputError("the state must be a DOLFINx Function on space.V")
        statement = Statement(space.whole, state, Unknowns(unknown, space.V), terms, guess=guess)
        return cls._of(statement, statement.check(needs_every_part=True))

    def __repr__(self) -> str:
        kind = "linear" if self.is_linear else "nonlinear"
        return f"PDE({kind}, u on {self.domain.whole}, state on {self.statement.space})"

    def __str__(self) -> str:
        return "a PDE" if self.is_linear else "a nonlinear PDE"

    def experiment(
        self, F: ufl.Form | None = None, *, values: Mapping[Any, Any] | None = None, **changes: Any
    ) -> Self:
        """Another experiment with the same unknown, as a view for the `of` of data and results.

        Experiments whose matrices and Dirichlet nodes are the same share one factorisation.

        Args:
            F: Its residual, in the same state and unknown. By default this one's.
            values: What some Constants and Functions hold in it, such as {load: (0, -1)}.
            changes: Its `bcs`, or for the built-in equation any argument such as `source`.
        """
        changes |= {} if F is None else {"F": F}
        other = self.statement.changed(changes, values or {})
        return self._of(other, other.check(needs_every_part=False) if changes else self.is_linear)

    def view(self, expression: ufl.core.expr.Expr, space: Space | None = None) -> ForwardModel:
        """An expression of the state and the unknown, such as a stress or a flux, as a view.

        It is interpolated into `space`, by default Lagrange elements of the state's degree. Where
        it jumps between cells, a node takes the mean of the values around it.
        """
        return ExpressionView(self, self.statement, expression, space)

    def residual(self) -> LinearResidual:
        """A linear equation's forms, from which each matrix can be assembled alone and again."""
        return self.statement.residual()

    def equations(self) -> Equations:
        """A linear equation's matrices for the present values, with nothing solved."""
        return self.statement.equations()[0]

    @property
    def range(self) -> FiniteElements:  # type: ignore[override]
        return self.frozen().range

    def frozen(self) -> AssembledPDE | NonlinearPDE:
        return self._live.current()

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.frozen().state(u, options)

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        return self.frozen().state_at_zero(options)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self.frozen().linearise(u, options)

    def linearised(self, u: Field, options: SolverOptions) -> ForwardModel:
        return self.frozen().linearised(u, options)

    def carried(self, carrier: Any) -> AssembledPDE | NonlinearPDE:
        """The model for the present values, on a finer mesh."""
        return carrier(self.frozen())

    @classmethod
    def _of(cls, statement: Statement, is_linear: bool) -> Self:
        model = cls.__new__(cls)
        model._follow(statement, is_linear)
        return model

    def _follow(self, statement: Statement, is_linear: bool) -> None:
        self.statement, self.domain = statement, statement.unknowns.space
        self.is_linear, kind = is_linear, AssembledPDE if is_linear else NonlinearPDE
        self._live: Live[Any] = Live.lazy(partial(kind, statement), statement.fingerprint)
