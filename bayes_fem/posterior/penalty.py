"""The prior's penalty λ⟨m, C0⁻¹m⟩ at a posterior mean m."""

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.solvers.equations import NormalEquations, Solution


def penalties(
    equations: NormalEquations, data: Array, means: Solution, options: SolverOptions
) -> Array:
    """λ⟨m, C0⁻¹m′⟩ for all pairs of the means. Collective.

    Args:
        data: The row of data behind each mean.
        options: Those with which the means were solved for.
    """
    if means.penalty is not None:
        return equations.lam * means.penalty
    space, misfit, options = equations.space, equations.misfit, options.for_solves(len(data))
    whitened = equations.prior.precision_root(options)(means.u)
    direct = equations.lam * space.comm.allreduce(space.apply_mass(whitened) @ whitened.T)
    if (covariance := equations.prior.operator) is not None and covariance.order >= -2:
        return direct
    # A high power of A0 magnifies the error in the shortest waves, which can only add to that
    # result. The normal equations give the same penalty as the state times its weighted misfit.
    seen, weighted = misfit.apply(means.state), misfit.weighted_response(options)(means.state)
    paired = space.comm.allreduce(weighted @ (data - seen).T)
    errors = options.rtol * space.comm.allreduce(np.vecdot(weighted, seen))
    if (direct.diagonal() <= paired.diagonal() + 10 * errors).all():
        return direct
    if (errors > 1e3 * options.acceptable * paired.diagonal()).any():
        raise ConvergenceError(
            "the evidence is past double precision for so smooth a prior and so small a noise on "
            "this mesh: use a whole alpha, or a smaller one"
        )
    return (paired + paired.T) / 2
