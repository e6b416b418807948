"""The normal equations of a linear Gaussian problem, and their right-hand sides and solutions.

With the forward map F, the observation G, the weights W and the prior covariance C0, they are

    B u = f,      B = Fᵀ Gᵀ W G F + λ C0⁻¹.

The posterior mean, a sample and a column of the covariance C = (nB)⁻¹ differ only in f.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel, InverseOperator, linear_part
from bayes_fem.model.misfit_terms import FieldTerm, MisfitTerm, ReadingsTerm
from bayes_fem.model.operators import Operator
from bayes_fem.model.prior import GaussianMeasure, OperatorPrior
from bayes_fem.model.spaces import Discretisation
from bayes_fem.solvers.decompositions import Decompositions
from bayes_fem.solvers.structure import EllipticStructure

type Quantity = Literal["u", "state"]


@dataclass(frozen=True)
class RightHandSide:
    """f = Fᵀ Gᵀ (W data + W^(1/2) noise) + λ C0^(−1/2) prior + on_u + Fᵀ on_state.

    Each part that is given is a block with one row for each solution.

    Attributes:
        data: Values as `MisfitTerm.apply` gives them.
        noise: Vectors of the misfit's noise space.
        prior: Vectors of the space of u.
        on_u, on_state: Dual vectors of the spaces of u and of the state.
        likely_state: Vectors that the state will be close to if λ is small.
    """

    data: Array | None = None
    noise: Array | None = None
    prior: Array | None = None
    on_u: Array | None = None
    on_state: Array | None = None
    likely_state: Array | None = None

    @property
    def is_data_alone(self) -> bool:
        """Whether the solutions are posterior means."""
        return all(part is None for part in (self.noise, self.prior, self.on_u, self.on_state))

    @property
    def columns(self) -> int:
        """The number of solutions."""
        return next(len(part) for part in vars(self).values() if part is not None)

    def noisy_data(self, misfit: MisfitTerm, options: SolverOptions) -> Array | None:
        """The data plus the errors that the noise stands for; None without either. Collective."""
        if self.noise is None:
            return self.data
        errors = misfit.colouring(options)(self.noise)
        return errors if self.data is None else self.data + errors

    def assembled(self, equations: "NormalEquations", options: SolverOptions) -> Array:
        """f itself, as dual vectors of the space of u. Collective.

        It is all that a simple solver needs. Precise data make its terms cancel in the residual,
        so the package's own solvers take the parts.
        """
        space, misfit = equations.space, equations.misfit
        on_state = np.zeros((self.columns, len(misfit.space.root_volumes)))
        if self.on_state is not None:
            on_state += self.on_state
        if (data := self.noisy_data(misfit, options)) is not None:
            on_state += misfit.apply_adjoint(misfit.weighting(options)(data))
        duals = equations.forward_map(options).apply_adjoint(on_state)
        if self.prior is not None:
            root = equations.prior.precision_root(options)
            duals = duals + equations.lam * space.apply_mass(root(self.prior))
        return duals if self.on_u is None else duals + self.on_u


class Solution:
    """The solutions u of the normal equations and their states F u, as blocks of vectors.

    Args:
        state: The block, or a function that computes it if it is ever asked for.

    Attributes:
        iterations: The most that the outer solver took for any of them.
        quadratic_forms: ⟨f, u⟩ for each, from a solver that knows it without cancellation.
        penalty: ⟨u, C0⁻¹u′⟩ for all pairs of posterior means, from a solver that finds it anyway.
    """

    def __init__(
        self,
        u: Array,
        state: Array | Callable[[], Array],
        iterations: int,
        quadratic_forms: Array | None = None,
        penalty: Array | None = None,
    ) -> None:
        self.u, self._state, self.iterations = u, state, iterations
        self.quadratic_forms, self.penalty = quadratic_forms, penalty

    @property
    def state(self) -> Array:
        """The states. Asking for them is collective."""
        if callable(self._state):
            self._state = self._state()
        return self._state

    def of(self, quantity: Quantity) -> Array:
        """The block of u, or that of the states."""
        return self.u if quantity == "u" else self.state


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """The operator B, as its parts.

    Attributes:
        forward: A linear model.
        misfit: G and W.
        lam: λ = 1 / (nτ²).
        decompositions: Where solvers keep what serves every λ with this forward model and prior.
        only_where_read: Whether the solutions for data are needed only at the entries of u on which
            the readings depend. A solver may then leave the other entries zero.
    """

    forward: ForwardModel
    prior: GaussianMeasure
    misfit: MisfitTerm
    lam: float
    decompositions: Decompositions = field(default_factory=Decompositions)
    only_where_read: bool = False

    @property
    def space(self) -> Discretisation:
        """The space of u."""
        return self.prior.space

    def space_of(self, quantity: Quantity) -> Discretisation:
        """The space of u, or that of the state."""
        return self.space if quantity == "u" else self.forward.range

    def forward_map(self, options: SolverOptions) -> LinearMap:
        """F, from vectors of u to those of the state. Collective."""
        return linear_part(self.forward, self.space, options)

    @property
    def readings(self) -> ReadingsTerm | None:
        """The misfit, if the data are finitely many readings."""
        return self.misfit if isinstance(self.misfit, ReadingsTerm) else None

    @cached_property
    def structure(self) -> EllipticStructure | None:
        """The elliptic operators behind B, if all parts offer them on the same nodes."""
        A, C0, readings = self.forward.operator, self.prior.operator, self.readings
        if A is None or C0 is None or A.space.whole != C0.space.whole:
            return None
        if isinstance(self.misfit, FieldTerm):
            return EllipticStructure(A, C0, self.misfit.noise, self.lam, None)
        if readings is None or not readings.observation.reads_points:
            return None
        return EllipticStructure(A, C0, C0**0, self.lam, readings)

    @property
    def is_diagonal(self) -> bool:
        """Whether B is a function of one Laplacian."""
        return self.structure is not None and self.structure.is_diagonal

    def with_lam(self, lam: float) -> "NormalEquations":
        """The same equations for another λ."""
        return replace(self, lam=lam)

    def averaged(self) -> "NormalEquations | None":
        """The equations of an observed field with q and r replaced by their means, or None."""
        A, C0, misfit = self.forward.operator, self.prior.operator, self.misfit
        if not (isinstance(A, Operator) and C0 and isinstance(misfit, FieldTerm)):
            return None
        forward = InverseOperator(A.averaged(), Affine(self.space))
        noise = FieldTerm(misfit.noise.averaged())
        return NormalEquations(forward, OperatorPrior(C0.averaged()), noise, self.lam)
