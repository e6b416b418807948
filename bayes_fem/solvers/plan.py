"""The one place that chooses a solver: the cheapest that can do the task within the budget."""

import logging
import math
from dataclasses import dataclass

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import free_dropped_objects
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.progress import DETAIL
from bayes_fem.solvers.block import BlockFactors, BlockMultigrid
from bayes_fem.solvers.data_space import DataSpaceSolver
from bayes_fem.solvers.dense import DenseSolver
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.general import GeneralSolver
from bayes_fem.solvers.kriging import KrigingSolver
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.optimality import OptimalitySolver
from bayes_fem.solvers.rational import RationalSolver
from bayes_fem.solvers.sensor_space import SensorSpaceSolver
from bayes_fem.solvers.solver import Solver, Task

logger = logging.getLogger("bayes_fem")

# Of two that cost the same, the earlier is taken.
SOLVERS: tuple[type[Solver], ...] = (
    BlockFactors,
    BlockMultigrid,
    DataSpaceSolver,
    LowRankSolver,
    OptimalitySolver,
    DenseSolver,
    RationalSolver,
    SensorSpaceSolver,
    KrigingSolver,
    GeneralSolver,
)


@dataclass(frozen=True)
class Plan:
    """The solver for a task.

    Attributes:
        solver: Its class; None if no solver can do the task.
        reason: In words, with the cost or the obstacle of each candidate.
        cost: That of the solver.
        runner_up: The second choice, and its cost over that.
    """

    solver: type[Solver] | None
    reason: str
    cost: float = math.inf
    runner_up: tuple[type[Solver], float] | None = None


def plan(equations: NormalEquations, options: SolverOptions, task: Task = "solve") -> Plan:
    """Compare the solvers, or check the one that `options.solver` asks for. Collective."""
    costs, notes = {}, []
    for solver in candidates(options.solver):
        if task not in solver.tasks:
            continue
        if obstacle := solver.obstacle(equations, options, task):
            notes.append(f"{solver.name}: {obstacle}")
        else:
            costs[solver] = solver.cost(equations, options, task)
    # Ranks may round differently, and must not part ways over a tie.
    costs = dict(zip(costs, equations.space.comm.bcast(list(costs.values())), strict=True))
    ranking = sorted(costs, key=costs.__getitem__)
    if ranking and options.solver is not None:
        return Plan(ranking[0], "it was asked for", costs[ranking[0]])
    reason = "; ".join([*(f"{each.name}: cost {costs[each]:.2g}" for each in ranking), *notes])
    if not ranking:
        return Plan(None, reason)
    least = costs[ranking[0]]
    others = ((each, costs[each] / least if 0 < least < math.inf else 1.0) for each in ranking[1:])
    return Plan(ranking[0], reason, least, next(others, None))


def planned(equations: NormalEquations, options: SolverOptions) -> Plan:
    """The plan for solving; `InputError` if no solver can. Collective."""
    chosen = plan(equations, options)
    if chosen.solver is None:
        which = (
            "no solver can" if options.solver is None else "the solver that was asked for cannot"
        )
        raise InputError(f"{which} solve this model; {chosen.reason}")
    return chosen


def solver_for(equations: NormalEquations, options: SolverOptions, log: bool = False) -> Solver:
    """The planned solver, set up for `options.solves` right-hand sides. Collective.

    The plan is logged at the level DEBUG, or with `log` at INFO.
    """
    chosen = planned(equations, options)
    assert chosen.solver is not None
    level = logging.INFO if log else logging.DEBUG
    logger.log(level, "solving by %s (%s)", chosen.solver.name, chosen.reason, extra=DETAIL)
    free_dropped_objects(equations.space.comm)
    solver = chosen.solver(equations, options)
    solver.runner_up = chosen.runner_up
    return solver


def exact_solver_for(
    equations: NormalEquations, options: SolverOptions, task: Task
) -> Solver | None:
    """The planned solver of an exact task; None if the result has to be estimated. Collective."""
    options = options.inner().for_solves(0)
    chosen = plan(equations, options, task)
    name = "an estimate" if chosen.solver is None else chosen.solver.name
    logger.debug("the %s is left to %s (%s)", task, name, chosen.reason)
    return None if chosen.solver is None else chosen.solver(equations, options)


def candidates(wanted: str | type | None) -> tuple[type[Solver], ...]:
    """The solvers to choose from: all, or the one that a user has given by its name or class."""
    if wanted is None:
        return SOLVERS
    if isinstance(wanted, type) and issubclass(wanted, Solver):
        return (wanted,)
    named = tuple(solver for solver in SOLVERS if solver.name == wanted)
    if not named:
        names = ", ".join(solver.name for solver in SOLVERS)
        raise InputError(f"the solver must be one of {names}, not {wanted!r}")
    return named
