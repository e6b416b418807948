"""The second contract: a forward model, from the unknown u to the state."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NoReturn

import numpy as np

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import in_batches
from bayes_fem.model.composite_observations import stacked
from bayes_fem.model.differential import DifferentialOperator, LinearMap, load_of
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.state_equation import StateEquation
from bayes_fem.model.types import Field, GivenField


class ForwardModel(ABC):
    """A map from the unknown u to the state. Its methods are collective.

    A subclass sets the attributes and implements `state` and `linearise`. Any model also
    serves as a *view*: results and data take it as their `of`, and then concern its state.

    Attributes:
        domain: The `Space` of u. Its vectors hold the values at the nodes that a rank owns.
        range: The `Space` of the state, which may be another one.
        is_linear: Whether the state is linear in u, but for a constant. If not, the posterior is
            a Laplace approximation, found by Gauss–Newton steps.
        has_state: False for a `StatelessModel`.
        is_verified: Whether it is one of the package's own. Any other has its adjoint and its
            derivative checked, and is watched for changes.
    """

    domain: Discretisation
    range: Discretisation
    is_linear: bool = False
    has_state: bool = True
    is_verified: bool = False

    @abstractmethod
    def state(self, u: Field, options: SolverOptions) -> Field:
        """The state that a field u causes, accurate to `options.rtol`."""

    @abstractmethod
    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        """The derivative at u, from vectors of the domain to vectors of the range.

        A linear model gets None for u. The map is to be accurate to `options.rtol`, and will be
        applied to about `options.solves` vectors in all.
        """

    def linearised(self, u: Field, options: SolverOptions) -> "ForwardModel":
        """The *tangent* at u: the frozen linear model with the same state and derivative there.

        The model is solved once, here, and the tangent gives its state at u without another solve.
        The field u must not be changed afterwards. A linear model is its own tangent.

        Raises:
            ConvergenceError: If the model has no solution at u.
        """
        if self.is_linear:
            return self
        state = self.state(u, options)
        try:
            # This makes a copy, since a model may reuse its result.
            return Linearisation(self, u, self.range.interpolate(state, "the state"))
        except InputError as error:
            raise ConvergenceError(f"the forward model has no solution: {error}") from error

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        """The state for u = 0. A model that knows it to be zero may return None."""
        return self.state(self.domain.interpolate(0.0, "u"), options)

    def frozen(self) -> "ForwardModel":
        """The model for the values that its inputs have now, which no longer follows them.

        For as long as those stay the same, the results must compare equal.
        """
        return self

    def pull_back(self, observations: Sequence[Observation], options: SolverOptions) -> Observation:
        """The readings of some observations of the state, in turn, as an observation of u.

        Its `apply` and `apply_adjoint` are the linear part, accurate to `options.rtol` and for
        about `options.solves` vectors. Its `apply_to_field` and `at_zero` include known sources.
        A model overrides this if it can find the readings for less than its whole state.
        """
        return PullBack(self, observations, options)

    def lift(self, observation: Observation) -> tuple["ForwardModel", Observation]:
        """The frozen model that this one is a part of, and the same readings as that one's.

        All data of one model then share a `pull_back`. By default a model is a part of no other.
        """
        return self, observation

    @property
    def operator(self) -> DifferentialOperator | None:
        """A capability: the A for which the state is A⁻¹u, which the fast solvers need."""
        return None

    @property
    def state_equation(self) -> StateEquation | None:
        """A capability of a linear model: the sparse equation that its state solves."""
        return None

    @property
    def is_identity(self) -> bool:
        """A capability: the state is u itself."""
        return False

    @property
    def entries_of_u(self) -> slice | None:
        """A capability: the state's vector is these entries of a vector of the whole domain."""
        return None


class StatelessModel(ForwardModel):
    """A model whose state is too large for a vector, such as a whole history.

    A subclass sets `domain` and implements `pull_back`; or, if it is not linear, `linearised`, to
    give a model of this kind that is. Results come from views of it.

    Attributes:
        advice: What a user who asks for the state should do instead.
    """

    is_linear, has_state = True, False
    advice = "give a view of it as `of`"

    def pull_back(self, observations: Sequence[Observation], options: SolverOptions) -> Observation:
        raise NotImplementedError

    @property
    def range(self) -> Discretisation:  # type: ignore[override]
        """There is none, so this raises `InputError`."""
        self._refuse()

    def state(self, u: Field, options: SolverOptions) -> Field:
        self._refuse()

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise InputError(f"the state of this forward model is not one field: {self.advice}")


class PullBack(Observation):
    """The readings G F u: some observations of a model's state, as an observation of u."""

    def __init__(
        self, model: ForwardModel, observations: Sequence[Observation], options: SolverOptions
    ) -> None:
        self._model, self._options, self.space = model, options, model.domain
        self._of_state = stacked(model.range, observations)
        self.owned = self._of_state.owned

    def __len__(self) -> int:
        return len(self._of_state)

    def apply(self, vectors: Array) -> Array:
        of_state, forward = self._of_state, self._forward
        return in_batches(of_state.space, lambda x: of_state.apply(forward.apply(x)), vectors)

    def apply_adjoint(self, readings: Array) -> Array:
        of_state, adjoint = self._of_state, self._forward.apply_adjoint
        return in_batches(of_state.space, lambda x: adjoint(of_state.apply_adjoint(x)), readings)

    def apply_to_field(self, field: GivenField) -> Array:
        u, once = self.space.interpolate(field, "u"), self._options.for_solves(1)
        return self._of_state.apply_to_field(self._model.state(u, once))

    def at_zero(self) -> Array | float:
        state = self._model.state_at_zero(self._options.for_solves(1))
        return 0.0 if state is None else self._of_state.apply_to_field(state)

    @cached_property
    def _forward(self) -> LinearMap:
        return self._model.linearise(None, self._options)


class InverseOperator(ForwardModel):
    """The paper's forward model: the state is A⁻¹u, plus the response to known sources.

    Args:
        A: The differential operator. It may have other boundary conditions than u, or another
            space on the same mesh. None stands for the identity.
        fields: The possible fields u.
    """

    is_linear = is_verified = True

    def __init__(self, A: DifferentialOperator | None, fields: Affine) -> None:
        self._A, self._fields, self.domain = A, fields, fields.space
        self.range = self.domain if A is None else A.space
        is_identity = isinstance(A, Operator) and A.space == self.domain and not A.factors()
        self._inverted = None if is_identity else A

    def __repr__(self) -> str:
        return repr(self._A or "I")

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, InverseOperator) and other._fields is self._fields
        return is_alike and other._A == self._A  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return id(self._fields)

    @property
    def operator(self) -> DifferentialOperator | None:
        return self._A

    @property
    def is_identity(self) -> bool:
        return self._inverted is None

    def state(self, u: Field, options: SolverOptions) -> Field:
        if (A := self._inverted) is None:
            # Where the boundary values of u are given, they stay those of the prior mean.
            dual = self.domain.dual(self._fields.less(u), "u")
            return self._fields.field(self.domain.solve_mass(dual), "state")
        response = A.inverse(options).apply(load_of(A).dual(u))
        return Affine(self.range, A.particular_solution).field(response, "state")

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        return None if self._A is None else self._A.particular_solution

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        if (A := self._inverted) is None:
            return LinearMap(_same, _same)
        inverse, load = A.inverse(options), load_of(A).on_vectors(self.domain)
        return LinearMap(
            lambda vectors: inverse.apply(load.apply(vectors)),
            lambda duals: load.apply_adjoint(inverse.apply_adjoint(duals)),
        )


class Linearisation(ForwardModel):
    """The linear model that has the same state and derivative as another model at one field."""

    is_linear = True

    def __init__(self, model: ForwardModel, at: Field, state: Field) -> None:
        self._model, self._at, self._state = model, at, state
        self.domain, self.range, self.is_verified = model.domain, model.range, model.is_verified

    def state(self, u: Field, options: SolverOptions) -> Field:
        if u is self._at:
            return self._state
        step = self.domain.vector(u, "u") - self.domain.vector(self._at, "u")
        if not self.domain.comm.allreduce(np.count_nonzero(step)):
            return self._state
        change = self.linearise(None, options).apply(step)
        return Affine(self.range, self._state).field(change, "state")

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self._model.linearise(self._at, options)


type Of = Literal["u", "state"] | ForwardModel | DifferentialOperator
"""Names a field: u, the problem's state, that of another model, or A⁻¹u for an operator A."""


def checked_view(of: object) -> Of:
    """A user's `of`, refused unless it names a field."""
    if isinstance(of, ForwardModel | DifferentialOperator):
        return of
    if isinstance(of, str) and of in ("u", "state"):
        return "u" if of == "u" else "state"
    raise InputError(
        f"`of` must be 'u' or 'state', a ForwardModel or a differential operator, not {of!r}"
    )


def copied_state(model: ForwardModel, u: Field | None, options: SolverOptions) -> Field | None:
    """A copy of the state of u, or of zero, since a model may reuse its result. Collective."""
    state = model.state_at_zero(options) if u is None else model.state(u, options)
    return None if state is None else model.range.interpolate(state, "state")


def linear_part(
    model: ForwardModel, space: Discretisation, options: SolverOptions, at: Field | None = None
) -> LinearMap:
    """A model's derivative `at` a field, on vectors of a subspace of its domain. Collective."""
    whole = model.linearise(at, options)
    if space == model.domain:
        return whole
    own, domain = space.embedding, model.domain.embedding
    return LinearMap(
        lambda vectors: whole.apply(domain.restrict(own.extend(vectors))),
        lambda duals: own.restrict(domain.extend(whole.apply_adjoint(duals))),
    )


def _same(block: Array) -> Array:
    return block
