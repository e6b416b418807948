"""The choice among the solvers that work on any discretisation."""

from bayes_fem.inference.equations import NormalEquations, Solver
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.symbol_solver import SymbolSolver
from bayes_fem.linalg.options import SolverOptions


def general_solver(equations: NormalEquations, options: SolverOptions, solves: int) -> Solver:
    sensors = equations.sensors
    # An iteration takes some 20 steps a column for noisy sensors, and very many for precise ones.
    if (
        sensors is not None
        and LowRankSolver.fits(equations)
        and (equations.has_precise_sensors or len(sensors) < 5 * solves)
    ):
        return LowRankSolver(equations, options, solves)
    return SymbolSolver(equations, options, solves)
