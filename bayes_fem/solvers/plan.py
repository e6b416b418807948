"""The choice among the solvers that work on any discretisation."""

from bayes_fem.solvers.equations import NormalEquations, Solver
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.rational import SymbolSolver
from bayes_fem.solvers.whitened import PriorPreconditionedSolver
from bayes_fem.linalg.options import SolverOptions


def general_solver(equations: NormalEquations, options: SolverOptions, solves: int) -> Solver:
    sensors = equations.sensors
    if sensors is None:
        return SymbolSolver(equations, options, solves)
    has_symbol = sensors.is_local and not equations.is_mixed
    # An iteration takes some 20 steps a column for noisy sensors, and very many for precise ones.
    iterates_well = has_symbol and not equations.has_precise_sensors and len(sensors) > 5 * solves
    if LowRankSolver.fits(equations) and not iterates_well:
        return LowRankSolver(equations, options, solves)
    return (SymbolSolver if has_symbol else PriorPreconditionedSolver)(equations, options, solves)
