"""An initial state from time series, in a cavity flow; and a source that varies in time."""

import tracemalloc

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.transient import series, time_error
from benchmarks.cases import Grid, forward_solve_seconds, heading, report, timed

_ALONG = np.linspace(-1, 1, 21)[:-1]
_SQUARE = np.array([point for s in _ALONG for point in ((s, -1), (1, s), (-s, 1), (-1, -s))])
# As in hIPPYlib's example, the 80 sensors are on walls. In the stream they see far more.
_PLACES = {"walls": 0.5 + _SQUARE / 2, "stream": 0.5 + _SQUARE / 4}


def cavity(grid: Grid, varies: bool = False) -> bf.InverseProblem:
    """A tracer in a vortex with the top speed 0.5, at a diffusivity of 0.001, between still walls.

    The unknown is its initial state, or a source that `varies` in time.
    """
    space = grid.space()
    u, (x, y) = fem.Function(space.V), np.pi * ufl.SpatialCoordinate(space.mesh)
    stream = (ufl.sin(x) * ufl.sin(y)) ** 2 / (2 * np.pi)
    wind = ufl.as_vector([stream.dx(1), -stream.dx(0)])
    flow = {"diffusivity": 1e-3, "velocity": wind, "walls": bf.Neumann()}
    prior = bf.Gaussian(space.laplacian(walls=bf.Robin(2.0), reaction=8.0) ** -2, mean=0.25)
    if not varies:
        model = bf.Transient(space, unknown=u, initial=u, **flow)
        return bf.InverseProblem(forward=model, prior=prior)
    history = bf.space_time_matern(prior, time_range=2.0, duration=4.0, mean=0.0)
    return bf.InverseProblem(
        forward=bf.Transient(space, times=history.times, **flow), prior=history
    )


def _sensors(problem: bf.InverseProblem, count: int, noise: float, where: str) -> bf.TimeSensors:
    times, space = np.linspace(1, 4, count), problem.forward_model.space  # type: ignore[attr-defined]
    return bf.TimeSensors.grid(space, _PLACES[where], times, sd=noise)


def _blob(x: np.ndarray) -> np.ndarray:
    return np.minimum(0.5, np.exp(-100 * ((x[0] - 0.35) ** 2 + (x[1] - 0.7) ** 2)))


def conditioned(
    grid: Grid, count: int, noise: float, where: str = "walls", varies: bool = False
) -> tuple[float, bf.Posterior]:
    """The seconds from the mesh to the mean, and the posterior."""
    made = cavity(grid, varies)
    values = made.simulate(_blob, sensors=_sensors(made, count, noise, where), seed=0).values

    def condition() -> bf.Posterior:
        problem = cavity(grid, varies)
        return problem.condition(_sensors(problem, count, noise, where).with_values(values))

    return timed(condition)


def transient(large: bool) -> None:
    small, big = Grid(2, 10_000, degree=2), Grid(2, 40_000, degree=2)
    # The first problems of a process may compile their forms again.
    for _ in range(3):
        conditioned(Grid(2, 500, degree=2), 4, 1e-2)[1].std()
    units = {grid: forward_solve_seconds(grid) for grid in (small, big)}
    heading(
        "An initial state from 80 sensors, in forward solves",
        *("Mesh", "Unit, s", "Sensors", "Readings", "Noise", "Mean and sd", "Error over noise"),
    )
    rows = [(big, "walls", 16, 1e-3), (small, "walls", 16, 1e-3), (small, "walls", 160, 1e-3)]
    rows += [(small, "walls", 16, 1e-5), (small, "stream", 16, 1e-3)]
    for grid, where, count, noise in rows:
        mean, posterior = conditioned(grid, count, noise, where)
        total, error = mean + timed(posterior.std)[0], time_error(posterior).solution
        report(grid, units[grid], where, 80 * count, noise, total / units[grid], error)
    if large:
        _frames(Grid(2, 1700, degree=2))
        _source_in_time(small, units[small])


def _frames(grid: Grid) -> None:
    unit, (_, posterior) = forward_solve_seconds(grid), conditioned(grid, 16, 1e-3)
    heading(f"The state on {grid}, in forward solves", "Frames", "Mean", "Mean and sd")
    for count in (10, 100):
        times = np.linspace(0, 4, count)
        costs = [
            timed(lambda: all(series(posterior, times, with_std=with_std)))[0]  # noqa: B023
            for with_std in (False, True)
        ]
        report(count, *(each / unit for each in costs))


def _source_in_time(grid: Grid, unit: float) -> None:
    heading(f"A source in space and time on {grid}", "Readings", "Knots", "Mean", "NumPy's MB")
    for count in (16, 160):
        tracemalloc.start()
        mean, posterior = conditioned(grid, count, 1e-3, varies=True)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        report(80 * count, len(posterior.mean.times), mean / unit, peak)
