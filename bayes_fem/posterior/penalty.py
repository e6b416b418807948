"""The prior's penalty λ⟨m, C0⁻¹m⟩ at a posterior mean m."""

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.solvers.equations import NormalEquations, Solution
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


def penalties(
    equations: NormalEquations, data: Array, means: Solution, options: SolverOptions
) -> Array:
    """λ⟨m, C0⁻¹m′⟩ for all pairs of the means. Collective.

    Args:
        data: A row for each mean: the load of a field, or this rank's readings.
        options: Those with which the means were solved for.
    """
    if means.penalty is not None:
        return equations.lam * means.penalty
    space, sensors = equations.space, equations.sensors
    whitened = (equations.C0**-0.5).action(options, len(data))(means.u)
    direct = equations.lam * space.comm.allreduce(space.pencil.load(whitened) @ whitened.T)
    if equations.C0.order >= -2:
        return direct
    # A high power of A0 magnifies the error in the shortest waves, which can only add to that
    # result. The normal equations give the same penalty as the state times its weighted misfit.
    if sensors is None:
        seen = space.pencil.load(means.state)
        weighted = (equations.C1**-1).action(options, len(data))(means.state)
    else:
        seen = sensors.read(means.state)
        weighted = equations.weights * seen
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
