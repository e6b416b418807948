"""Every feature of the Python interface at two sizes, on meshes of every kind."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import ufl

import bayes_fem as bf
from benchmarks.cases import Case, Grid, forward_solve_seconds, heading, report, timed, truth

GRIDS = (
    Grid(2, 8000, graded=True),
    Grid(2, 8000, degree=2, graded=True),
    Grid(2, 8000, degree=3, tensor_cells=True),
    Grid(3, 4000, graded=True),
    Grid(3, 4000, degree=2, tensor_cells=True),
)
LAMBDA = 1e-10


def _features(grid: Grid) -> Iterator[tuple[str, Callable[[], object]]]:
    """Those that end in a mean start from a new Space, so they include all set-up."""
    case, d = Case(grid, LAMBDA), grid.dimension
    flow = replace(case, walls=bf.Robin(1.0))
    y, count = case.data(), grid.unknowns // 10
    points = np.random.default_rng(1).uniform(size=(count, d))
    space = grid.space()
    problem, sensors = case.problem(space), bf.Sensors(space, points)
    values = problem.simulate(truth, n=case.n / count, seed=0, sensors=sensors).values
    posterior = problem.condition(y, n=case.n)

    def with_sensors(model: Callable[[bf.Space], bf.InverseProblem], n: float) -> bf.Posterior:
        new = grid.space()
        return model(new).condition(bf.Sensors(new, points, values), n=n)

    def kriging(new: bf.Space) -> bf.InverseProblem:
        return bf.InverseProblem(prior=bf.matern(new, range=0.3, smoothness=2 - d / 2))

    def on_a_region() -> bf.Posterior:
        new = grid.space()
        return case.problem(new).condition(new.region(lambda x: x[0] > 0.5).observing(y), n=case.n)

    yield "Making the Space", grid.space
    yield "Locating sensors, one for 10 unknowns", lambda: bf.Sensors(space, points)
    yield "Evaluating at as many points", lambda: bf.evaluate(posterior.mean, points)
    yield "Simulating a field", lambda: problem.simulate(truth, n=case.n)
    yield "Mean: a field", lambda: case.posterior(y)
    yield "Mean: Example 2", lambda: replace(case, example=2).posterior(y)
    yield "Mean: sensors", lambda: with_sensors(case.problem, case.n / count)
    yield "Mean: a region", on_a_region
    yield "Mean: kriging", lambda: with_sensors(kriging, 100.0)
    yield "Mean: a flow with Robin walls", lambda: with_sensors(flow.problem, case.n / count)
    yield "8 prior samples", lambda: problem.sample_prior(8)
    yield "8 samples", lambda: posterior.sample(8)
    yield "sd at 8 points", lambda: posterior.at(points[:8])
    yield "A functional", lambda: posterior.functional(ufl.TestFunction(space.V) * ufl.dx)
    yield "sd field", lambda: problem.condition(y, n=case.n).std()


def features(large: bool) -> None:
    """With `large`, both sizes are five times as large."""
    table: dict[str, list[str]] = {}
    for grid in GRIDS:
        small = replace(grid, unknowns=grid.unknowns * (5 if large else 1))
        # Forms are compiled on a tiny mesh first.
        for _, work in _features(replace(grid, unknowns=500)):
            work()
        costs: dict[str, list[float]] = {}
        for sized in (small, replace(small, unknowns=10 * small.unknowns)):
            for name, work in _features(sized):
                costs.setdefault(name, []).append(timed(work)[0] / forward_solve_seconds(sized))
        for name, pair in costs.items():
            table.setdefault(name, []).append("{:.2g} → {:.2g}".format(*pair).replace("e+0", "e"))
    heading("Forward solves, at a size and at ten times that", "Feature", *GRIDS)
    for name, cells in table.items():
        report(name, *cells)
