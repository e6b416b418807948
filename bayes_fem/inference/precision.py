"""The posterior precision over n, applied as it is written."""

from bayes_fem.inference.equations import NormalEquations
from bayes_fem.inference.operators import Action
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


def precision_action(equations: NormalEquations, options: SolverOptions, solves: int) -> Action:
    """B = A⁻¹C1⁻¹A⁻¹ + λC0⁻¹, from vectors to loads."""
    pencil, sensors = equations.space.pencil, equations.sensors
    forward, prior, noise = (
        (operator**-1).action(options, solves)
        for operator in (equations.A, equations.C0, equations.C1)
    )

    def apply(u: Array) -> Array:
        state = forward(u)
        if sensors is None:
            misfit = noise(state)
        else:
            misfit = pencil.unload(sensors.spread(equations.weights * sensors.read(state)))
        return pencil.load(forward(misfit) + equations.lam * prior(u))

    return apply
