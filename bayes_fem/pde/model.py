"""Any linear weak form as a forward model."""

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
from bayes_fem.pde.prescribed import Condition
from bayes_fem.pde.statement import Statement
from bayes_fem.pde.unknowns import GivenUnknowns, Unknowns, elements_on
from bayes_fem.pde.views import ExpressionView


class PDE(ForwardModel):
    """The forward model whose state z solves F(z, u; v) = 0 for all test functions v.

    If a Constant or Function in it is changed, the next solve uses the new values. Those of
    `state` and `unknown` are neither read nor changed. Creating and using it is collective.

    Args:
        F: The residual, a UFL form that is linear in the state and the unknown together. The
            unknown counts as zero outside the facets or cells on which it lives.
        state: The Function that stands for z, in any DOLFINx space: scalar, vector or mixed.
        unknown: The Function that stands for u, on the `V` of the prior's space. For a `Joint`
            prior, a list or a mapping of Functions, like that of its priors.
        bcs: DOLFINx Dirichlet conditions, and `Prescribed` ones, whose values may hold u. Where
            they overlap, the later one holds.
        null_space: The fields that the equation leaves free, such as (0, 0, 1) for the pressure of
            an enclosed flow in 2D. The state is made orthogonal to them in L², and the part of the
            load that no state can balance is left out.

    Raises:
        InputError: If the equation is not linear, or has no unknown in it. The first solve raises
            it if the equation is singular.
    """

    is_linear = is_verified = True

    def __init__(
        self,
        F: ufl.Form,
        *,
        state: fem.Function,
        unknown: GivenUnknowns,
        bcs: Sequence[Condition] = (),
        null_space: Sequence[Any] = (),
    ) -> None:
        if not isinstance(state, fem.Function):
            raise InputError(f"the state must be a DOLFINx Function, not {type(state).__name__}")
        if not isinstance(null_space, list | tuple):
            raise InputError("null_space must be a list of fields")
        V, terms = state.function_space, {"F": F, "bcs": copy.copy(bcs)}
        unknowns = Unknowns(unknown, V)
        if any(each.function is state for each in unknowns.parts):
            raise InputError("the state and the unknown must be different Functions")
        self._follow(Statement(elements_on(V), state, unknowns, terms, tuple(null_space)))
        self.statement.check(needs_every_part=True)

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
    ) -> Self:
        """The equation −∇·(diffusivity ∇z) + velocity·∇z + q z = source, with u where you write it.

        The arguments are those of `Space.advection_diffusion`, and `unknown` is as for the class.
        The source and the value of any wall may be UFL expressions that are linear in the unknown.
        """
        if not isinstance(space, FiniteElements) or space.shape:
            raise InputError("the built-in equation needs a scalar Space")
        terms = {"diffusivity": diffusivity, "velocity": velocity, "q": q, "source": source}
        terms["walls"] = Dirichlet() if walls is None else walls  # type: ignore[assignment]
        state, unknowns = fem.Function(space.V, name="state"), Unknowns(unknown, space.V)
        model = cls._of(Statement(space.whole, state, unknowns, terms))
        model.statement.check(needs_every_part=True)
        return model

    def __repr__(self) -> str:
        return "a PDE"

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
        other = self._of(self.statement.changed(changes, values or {}))
        other.statement.check(needs_every_part=False)
        return other

    def view(self, expression: ufl.core.expr.Expr, space: Space | None = None) -> ForwardModel:
        """A linear expression of the state, such as a stress or one component, as a view.

        It is interpolated into `space`, by default Lagrange elements of the state's degree. Where
        it jumps between cells, a node takes the mean of the values around it.
        """
        return ExpressionView(self.frozen, self.statement, expression, space)

    def residual(self) -> LinearResidual:
        """Its forms, from which each matrix can be assembled alone and again."""
        return self.statement.residual()

    def equations(self) -> Equations:
        """Its matrices for the present values, with nothing solved or factorised."""
        return self.statement.equations()[0]

    @property
    def range(self) -> FiniteElements:  # type: ignore[override]
        return self.frozen().range

    def frozen(self) -> AssembledPDE:
        return self._live.current()

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.frozen().state(u, options)

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        return self.frozen().state_at_zero(options)

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self.frozen().linearise(u, options)

    def carried(self, carrier: Any) -> AssembledPDE:
        """The model for the present values, on a finer mesh."""
        return carrier(self.frozen())

    @classmethod
    def _of(cls, statement: Statement) -> Self:
        model = cls.__new__(cls)
        model._follow(statement)
        return model

    def _follow(self, statement: Statement) -> None:
        self.statement, self.domain = statement, statement.unknowns.space
        self._live = Live.lazy(partial(AssembledPDE, statement), statement.fingerprint)
