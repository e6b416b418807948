"""The posterior precision, applied term by term."""

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.solvers.equations import NormalEquations


def precision_action(equations: NormalEquations, options: SolverOptions) -> Map:
    """B = Fᵀ Gᵀ W G F + λC0⁻¹, as a map from vectors to dual vectors. Collective."""
    forward, misfit, prior = equations.forward_map(options), equations.misfit, equations.prior
    respond, precision = misfit.weighted_response(options), prior.precision_to_duals(options)

    def apply(u: Array) -> Array:
        of_data = forward.apply_adjoint(misfit.apply_adjoint(respond(forward.apply(u))))
        return of_data + equations.lam * precision(u)

    return apply
