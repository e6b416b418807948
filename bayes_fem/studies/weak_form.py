"""The weak form b(u, v) = ⟨Bu, v⟩ = ⟨f, v⟩ of the equation for the posterior mean."""

from functools import cached_property

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import Method, SolverOptions
from bayes_fem.model.operators import Action
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.precision import precision_action
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.studies.levels import Level
from bayes_fem.studies.operator_norms import Norm, Product, product_norms
from bayes_fem.studies.scale import Scale
from bayes_fem.studies.scope import require_in_theory

# The norm of X¹ amplifies the errors that solvers leave on short waves.
_RTOL = 1e-8
_SOLVES = 200


def inverse_of_B(equations: NormalEquations, method: Method) -> Action:
    """From vectors to vectors, for blocks."""
    covariance = Covariance(equations, 1.0, SolverOptions(_RTOL, method), _SOLVES)
    return lambda vectors: covariance.respond(equations.space.pencil.load(vectors)).u


class WeakForm:
    """That of one discretisation. With finite elements it is not the continuous form on a subspace.

    Each of A⁻¹, C1⁻¹ and C0⁻¹ is discretised by itself, which makes B a mixed discretisation:
    for α = 2, continuous elements do not even lie in X¹.
    """

    def __init__(self, level: Level) -> None:
        require_in_theory(level.problem, "a study of the weak form")
        self._level, self._equations = level, level.posterior.equations
        self.space, self._method = level.problem.space, level.problem.options.method
        self.scale = Scale(level.problem, _RTOL, _SOLVES)
        self.loads = precision_action(self._equations, SolverOptions(_RTOL, self._method), _SOLVES)
        """B, from vectors to loads."""

    @cached_property
    def rhs(self) -> Array:
        """The vector f = A⁻¹C1⁻¹y, from the data."""
        equations, space, sensors = self._equations, self.space, self._equations.sensors
        if sensors is None:
            load = space.load(self._level.data, "the observed field")
        else:
            load = sensors.spread(equations.weights * sensors.owned_values)
        weighted = self.scale.action(equations.C1**-1)(space.pencil.unload(load))
        return self.scale.action(equations.A**-1)(weighted)

    @cached_property
    def inverse(self) -> Action:
        return inverse_of_B(self._equations, self._method)

    @cached_property
    def continuity(self) -> Norm:
        """The least M with b(u, v) ≤ M ‖u‖₁ ‖v‖₁."""
        root, unload = self.scale.weight(-1), self.space.pencil.unload
        whole = Product([root, lambda vectors: unload(self.loads(vectors)), root])
        return product_norms(self.space, [whole])[0]
