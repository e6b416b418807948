"""The second contract: a forward model, from the unknown u to the state."""

from abc import ABC, abstractmethod

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.differential import DifferentialOperator, LinearMap, load_of
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field


class ForwardModel(ABC):
    """A map from the unknown u to the state. Its methods are collective.

    A subclass sets the attributes and implements `state` and `linearise`.

    Attributes:
        domain: The `Space` of u. Its vectors hold the values at the nodes that a rank owns.
        range: The `Space` of the state, which may be another one.
        is_linear: Whether the state is linear in u, but for a constant. If not, the posterior is
            a Laplace approximation, found by Gauss–Newton steps.
    """

    domain: Discretisation
    range: Discretisation
    is_linear: bool = False

    @abstractmethod
    def state(self, u: Field, options: SolverOptions) -> Field:
        """The state that a field u causes, accurate to `options.rtol`."""

    @abstractmethod
    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        """The derivative at u, from vectors of the domain to vectors of the range.

        A linear model gets None for u. The map is to be accurate to `options.rtol`, and will be
        applied to about `options.solves` vectors in all.
        """

    def state_at_zero(self, options: SolverOptions) -> Field | None:
        """The state for u = 0. A model that knows it to be zero may return None."""
        return self.state(self.domain.interpolate(0.0, "u"), options)

    @property
    def operator(self) -> DifferentialOperator | None:
        """A capability: the A for which the state is A⁻¹u, which the fast solvers need."""
        return None

    @property
    def is_identity(self) -> bool:
        """A capability: the state is u itself."""
        return False


class InverseOperator(ForwardModel):
    """The paper's forward model: the state is A⁻¹u, plus the response to known sources.

    Args:
        A: The differential operator. It may have other boundary conditions than u, or another
            space on the same mesh. None stands for the identity.
        fields: The possible fields u.
    """

    is_linear = True

    def __init__(self, A: DifferentialOperator | None, fields: Affine) -> None:
        self._A, self._fields, self.domain = A, fields, fields.space
        self.range = self.domain if A is None else A.space
        is_identity = isinstance(A, Operator) and A.space == self.domain and not A.factors()
        self._inverted = None if is_identity else A

    def __repr__(self) -> str:
        return repr(self._A or "I")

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
        self.domain, self.range = model.domain, model.range

    def state(self, u: Field, options: SolverOptions) -> Field:
        step = self.domain.vector(self.domain.combined([(1.0, u), (-1.0, self._at)]), "u")
        change = self.linearise(None, options).apply(step)
        return Affine(self.range, self._state).field(change, "state")

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self._model.linearise(self._at, options)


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
