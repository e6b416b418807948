"""The posterior precision over n, applied as it is written."""

from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.model.forward import ForwardMap
from bayes_fem.model.operators import Action
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


def precision_action(equations: NormalEquations, options: SolverOptions, solves: int) -> Action:
    """B = A⁻¹C1⁻¹A⁻¹ + λC0⁻¹, from vectors to loads."""
    pencil, sensors = equations.space.pencil, equations.sensors
    forward = ForwardMap(equations.A, equations.space, options, solves)
    prior, noise = ((each**-1).action(options, solves) for each in (equations.C0, equations.C1))

    def apply(u: Array) -> Array:
        state = forward(u)
        if sensors is None:
            misfit = pencil.load(noise(state))
        else:
            misfit = sensors.spread(equations.weights * sensors.read(state))
        return forward.pull_back(misfit) + equations.lam * pencil.load(prior(u))

    return apply
