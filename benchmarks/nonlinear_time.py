"""Hydraulic tomography, and a conductivity that follows the temperature."""

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.transient import time_error
from benchmarks.cases import Grid, forward_solve_seconds, heading, report, timed

_WELLS = np.array([(x, y) for x in np.linspace(0.2, 0.8, 4) for y in np.linspace(0.2, 0.8, 4)])
_PUMPS = [(0.3, 0.3), (0.7, 0.7), (0.3, 0.7), (0.7, 0.3)]


def tomography(grid: Grid, tests: int) -> tuple[bf.InverseProblem, list[bf.TimeSensors]]:
    """A field of log conductivity, from pumping tests that 16 wells each read at 20 times."""
    space = grid.space()
    u, data = fem.Function(space.V), []
    for x, y in _PUMPS[:tests]:
        pump = space.interpolate(
            lambda p, x=x, y=y: -800 * np.exp(-((p[0] - x) ** 2 + (p[1] - y) ** 2) / 0.02**2)
        )
        model = bf.Transient(space, unknown=u, diffusivity=ufl.exp(u), source=pump)
        data.append(
            bf.TimeSensors.grid(space, _WELLS, np.geomspace(0.003, 0.3, 20), sd=1e-3, of=model)
        )
    return bf.InverseProblem(forward=model, prior=bf.matern(space, range=0.4)), data


def heating(grid: Grid, tests: int) -> tuple[bf.InverseProblem, list[bf.TimeSensors]]:
    """Three numbers: a conductivity, its slope with the temperature, and an emissivity."""
    space = grid.space()
    numbers = bf.scalar_space(space, 3)
    u, z = fem.Function(numbers.V), fem.Function(space.V)
    walls = bf.Neumann(ufl.exp(u[2]) * (1 - z**4))
    model = bf.Transient(
        space, unknown=u, state=z, diffusivity=ufl.exp(u[0] + u[1] * z), walls=walls
    )
    sensors = bf.TimeSensors.grid(space, _WELLS, np.linspace(0.02, 0.4, 20), sd=1e-3)
    return bf.InverseProblem(forward=model, prior=bf.independent(numbers, 0.5)), [sensors]


def _blob(x: np.ndarray) -> np.ndarray:
    return np.sin(6 * x[0]) * np.cos(4 * x[1])


def nonlinear_time(large: bool) -> None:
    heading(
        "Nonlinear problems in time, in forward solves",
        *("Problem", "Mesh", "Unit, s", "Readings", "Steps", "Mode and sd", "Error over noise"),
    )
    small, big = Grid(2, 2500), Grid(2, 10_000)
    rows = [(tomography, big, 1), (tomography, small, 4), (heating, small, 1)]
    rows += [(tomography, Grid(2, 40_000), 1), (heating, big, 1)] * large
    for build, grid, tests in rows:
        # The first problem of a kind compiles its forms.
        for each, count in ((Grid(2, 100), 1), (grid, tests)):
            problem, sensors = build(each, count)
            truth = _blob if build is tomography else [0.3, -0.5, 0.4]
            data = [problem.simulate(truth, sensors=x, seed=i) for i, x in enumerate(sensors)]
            mode, posterior = timed(lambda: problem.condition(data, check=False))  # noqa: B023
        total, unit = mode + timed(posterior.std)[0], forward_solve_seconds(grid)
        error, count = time_error(posterior).solution, sum(map(len, data))
        report(build.__name__, grid, unit, count, posterior.mode.steps, total / unit, error)
