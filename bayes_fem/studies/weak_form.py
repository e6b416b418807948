"""The weak form b(u, v) = ⟨Bu, v⟩ = ⟨f, v⟩ of the equation for the posterior mean."""

from functools import cached_property

from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.precision import precision_action
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.scale import Scale
from bayes_fem.studies.scope import paper_model

# The norm of X¹ amplifies the errors that solvers leave in high modes.
_RTOL = 1e-8
_SOLVES = 40


class WeakForm:
    """The form b and the right-hand side f of one level. All its members are collective.

    With finite elements, b is not the continuous form on a subspace. Each of A⁻¹, C1⁻¹ and C0⁻¹ is
    discretised by itself, which makes B a mixed discretisation: for α = 2, continuous elements do
    not even lie in X¹.

    Attributes:
        level: The problem, its data and its posterior.
        scale: The norms of the spaces X^t.
        apply: B, as a map from vectors to dual vectors.
    """

    def __init__(self, level: Level) -> None:
        self._model = paper_model(level.problem, "a study of the weak form")
        self.level, self._equations = level, level.posterior.equations
        self._options = level.problem.options.with_rtol(_RTOL).for_solves(_SOLVES)
        self.space, self.scale = level.problem.space, Scale(level.problem, _RTOL, _SOLVES)
        self.apply = precision_action(self._equations, self._options)

    @cached_property
    def rhs(self) -> Array:
        """The vector f = A⁻¹C1⁻¹y, or A⁻¹GᵀWy for readings."""
        misfit, options = self._equations.misfit, self._options.for_solves(1)
        if self._equations.readings is None:
            values = self.space.dual(self.level.data, "the observed field")
        else:
            values = self.level.posterior.problem.data.values
        on_state = misfit.apply_adjoint(misfit.weighting(options)(values))
        return self._model.A.inverse(options).apply_adjoint(on_state)

    @property
    def stability(self) -> float:
        """λ ‖m‖₁ / ‖f‖₋₁ for the posterior mean m. By Lax–Milgram it is at most 1."""
        of_mean, of_rhs = self.scale.norms(self.level.mean, 1), self.scale.norms(self.rhs, -1)
        return float(self.level.posterior.lam * of_mean / of_rhs) if of_rhs else 0.0
