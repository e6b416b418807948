"""The weak form b(u, v) = ⟨Bu, v⟩ = ⟨f, v⟩ of the equation for the posterior mean."""

from functools import cached_property

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.precision import precision_action
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.operator_norms import Norm, Product, product_norms
from bayes_fem.studies.scale import Scale
from bayes_fem.studies.scope import paper_model

# The norm of X¹ amplifies the errors that solvers leave in high modes.
_RTOL = 1e-8
_SOLVES = 200


def inverse_of_B(equations: NormalEquations, options: SolverOptions) -> Map:
    """B⁻¹ as a map between blocks of vectors, accurate enough for norms in X¹. Collective."""
    covariance = Covariance(equations, 1.0, options.with_rtol(_RTOL).for_solves(_SOLVES))
    return lambda vectors: covariance.respond(equations.space.apply_mass(vectors)).u


class WeakForm:
    """The form b and the right-hand side f of one level. All its members are collective.

    With finite elements, b is not the continuous form on a subspace. Each of A⁻¹, C1⁻¹ and C0⁻¹ is
    discretised by itself, which makes B a mixed discretisation: for α = 2, continuous elements do
    not even lie in X¹.

    Attributes:
        model: The operators A, C0 and C1.
        scale: The norms of the spaces X^t.
        apply: B, as a map from vectors to dual vectors.
    """

    def __init__(self, level: Level) -> None:
        self.model = paper_model(level.problem, "a study of the weak form")
        self._level, self._equations = level, level.posterior.equations
        self._options = level.problem.options.with_rtol(_RTOL).for_solves(_SOLVES)
        self.space, self.scale = level.problem.space, Scale(level.problem, _RTOL, _SOLVES)
        self.apply = precision_action(self._equations, self._options)

    @cached_property
    def rhs(self) -> Array:
        """The vector f = A⁻¹C1⁻¹y, or A⁻¹GᵀWy for readings."""
        misfit = self._equations.misfit
        if self._equations.readings is None:
            values = self.space.dual(self._level.data, "the observed field")
        else:
            values = self._level.posterior.problem.data.values
        on_state = misfit.apply_adjoint(misfit.weighting(self._options)(values))
        return self.model.A.inverse(self._options).apply_adjoint(on_state)

    @cached_property
    def inverse(self) -> Map:
        """B⁻¹, as a map between blocks of vectors."""
        return inverse_of_B(self._equations, self._options)

    @cached_property
    def continuity(self) -> Norm:
        """The least M with b(u, v) ≤ M ‖u‖₁ ‖v‖₁."""
        root, solve_mass = self.scale.weight(-1), self.space.solve_mass
        whole = Product([root, lambda vectors: solve_mass(self.apply(vectors)), root])
        return product_norms(self.space, [whole])[0]
