"""The cost of samples, the sd field and the trace, in posterior means."""

import resource
from functools import partial
from itertools import product

import numpy as np

import bayes_fem as bf
from bayes_fem.posterior.sampled_variance import sampled_variance
from benchmarks.cases import (
    WORLD,
    Case,
    Grid,
    forward_solve_seconds,
    heading,
    report,
    smooth_q,
    timed,
    truth,
)

# A draw's square has a relative sd of √2, and the worst of 65,000 nodes is 4.3 sd out.
PLAIN_DRAWS_FOR_2_PERCENT = round(2 * (4.3 / 0.04) ** 2)
# The size of the readings, and their noise as a share of that.
SENSOR_MODELS = {"Matérn": (1.0, 0.1), "Matérn and a PDE": (0.01, 0.01), "Example 1": (1e-3, 1e-6)}


def _row(case: Case) -> None:
    samples = 64 if case.grid.unknowns < 200_000 else 8
    data = case.data()
    posterior = case.best_posterior(data)
    mean, sample = posterior.seconds, timed(partial(posterior.sample, samples))[0] / samples
    sd_seconds, sd = timed(posterior.std)
    trace_seconds, trace = timed(posterior.trace)
    # An exact trace comes with the sd field, and on its own would cost as much.
    trace_seconds += sd_seconds * trace.exact
    worst = np.divide(sd.error.x.array, sd.value.x.array + 1e-300).max()
    notes = f", {case.sensors:,} sensors" if case.sensors else f", Example {case.example}"
    report(
        f"{case.grid}{notes}",
        f"{case.lam:g}",
        mean,
        sample / mean,
        sd_seconds / mean,
        sd_seconds / forward_solve_seconds(case.grid),
        "exact" if sd.exact else f"{worst:.1%}",
        trace_seconds / mean,
        "exact" if trace.exact else f"{trace.error / trace.value:.2%}",
    )


def uncertainty(large: bool) -> None:
    heading(
        "Uncertainty: time in posterior means",
        *(
            "Case",
            "λ",
            "Mean, s",
            "One of 64 samples (8 at 1M)",
            "sd field",
            "The same in forward solves",
        ),
        *("Its worst standard error", "Trace", "Its standard error"),
    )
    grid = Grid(2, 66_000)
    cases = [Case(grid, lam) for lam in (1e-6, 1e-10, 1e-14, 1e-18)]
    cases += [Case(grid, 1e-10, sensors=count) for count in (100, 1000)]
    if large:
        cases = [
            Case(Grid(3, 59_000), 1e-10),
            Case(grid, 1e-10, 2),
            Case(Grid(2, 1_000_000), 1e-14),
        ]
    for case in cases:
        _row(case)


def sd_fields(large: bool) -> None:
    """The sd field in 3D, with the mean that it needs, and the trace."""
    heading(
        "The sd field to 3% in 3D",
        *("Case", "Unit, s", "Forward solves", "Worst standard error", "Trace, in means"),
    )
    grids = [Grid(3, 59_000), Grid(3, 50_000, graded=True), Grid(3, 50_000, False, 2, True)]
    for grid in [Grid(3, 300_000)] if large else grids:
        case, unit = Case(grid, 1e-10), forward_solve_seconds(grid)
        posterior = case.posterior(case.data())
        seconds, sd = timed(posterior.std)
        worst = np.divide(sd.error.x.array, sd.value.x.array + 1e-300).max()
        trace = timed(posterior.trace)[0] / posterior.seconds
        report(grid, unit, (seconds + posterior.seconds) / unit, f"{worst:.1%}", trace)
    _sd_with_sensors(large)


def _with_sensors(grid: Grid, count: int, model: str) -> bf.Posterior:
    """On a new Space, so that `seconds` holds all assembly and set-up."""
    space, random = grid.space(), np.random.default_rng(1)
    points = random.uniform(size=(count, grid.dimension))
    size, noise = SENSOR_MODELS[model]
    values = truth(np.pad(points, [(0, 0), (0, 3 - grid.dimension)]).T)
    data = bf.Sensors(
        space, points, size * (values + noise * random.normal(size=count)), size * noise
    )
    prior = bf.matern(space, range=0.3, smoothness=(grid.dimension - 1) / 2)
    if model == "Example 1":
        prior = bf.Gaussian(space.laplacian() ** -2)
    A = None if model == "Matérn" else space.laplacian() + smooth_q(space.mesh)
    return bf.InverseProblem(A=A, prior=prior).condition(data)


def sensors(large: bool) -> None:
    """The mean for a fractional Matérn prior, and for nearly noiseless sensors."""
    counts = (100, 1000, 10_000)
    heading(
        "The mean with sensors: forward solves (iterations)",
        *("Case", "Unit, s", *(f"{count:,} sensors" for count in counts)),
    )
    for grid in (
        (Grid(2, 600_000), Grid(3, 300_000)) if large else (Grid(2, 66_000), Grid(3, 59_000))
    ):
        unit = forward_solve_seconds(grid)
        for model in list(SENSOR_MODELS)[: grid.dimension]:
            found = (_with_sensors(grid, count, model) for count in counts)
            cells = (f"{each.seconds / unit:.1f} ({each.iterations})" for each in found)
            report(f"{grid}, {model}", unit, *cells)


def _sd_with_sensors(large: bool) -> None:
    """The sd field and the trace for sensors in 3D, each without the mean."""
    heading(
        "The sd field to 3% with sensors in 3D",
        *("Case", "Unit, s", "Forward solves", "Worst standard error", "Trace, in means"),
    )
    grid = Grid(3, 300_000 if large else 59_000)
    unit = forward_solve_seconds(grid)
    for model, count in [*product(SENSOR_MODELS, (100, 1000)), ("Matérn", 10_000)]:
        posterior = _with_sensors(grid, count, model)
        seconds, sd = timed(posterior.std)
        worst = np.divide(sd.error.x.array, sd.value.x.array + 1e-300).max()
        trace = timed(posterior.trace)[0] / posterior.seconds
        report(f"{grid}, {model}, {count:,} sensors", unit, seconds / unit, f"{worst:.1%}", trace)


def variance_designs(large: bool) -> None:
    """The three routes to the sd field, each forced on a case where all of them apply."""

    heading(
        "Routes to an sd field within 2% at every node",
        "λ",
        "Route",
        "Time in means",
        "Worst error",
    )
    for lam in (1e-6, 1e-14):
        case = Case(Grid(2, 66_000), lam)
        posterior = case.best_posterior(case.data())
        mean, space = posterior.seconds, posterior.space
        seconds, sd = timed(posterior.std)
        exact = space.vector(sd.value, "")
        report(f"{lam:g}", "selected inversion", seconds / mean, "exact")
        arguments = posterior.equations, posterior.n, "u", posterior.problem.options, 0.005, 0
        seconds, variance = timed(partial(sampled_variance, *arguments))
        error = np.abs(np.sqrt(variance.value) / exact - 1).max()
        report(f"{lam:g}", "samples with a control variate", seconds / mean, f"{error:.1%}")
        few, many = (timed(partial(posterior.sample, count))[0] for count in (64, 192))
        projected = (many - few) / 128 * PLAIN_DRAWS_FOR_2_PERCENT
        report(f"{lam:g}", "plain sampling, projected from 128 draws", projected / mean, "2%")


def leaks(large: bool) -> None:
    """Meant for `mpirun -n 2`, where PETSc does not free what is merely dropped."""
    heading(f"Posteriors built and dropped on {WORLD.size} rank(s)", "Count", "Peak memory, MB")
    space = Grid(2, 1000).space()
    for count in range(1, 3001):
        A0 = space.laplacian()
        method = "direct" if count % 2 else "iterative"
        problem = bf.InverseProblem(
            A=A0 + (lambda x: x[0]), prior=bf.Gaussian(A0**-2), method=method
        )
        problem.condition(0.01, n=1e8)
        if count in (100, 1000, 3000):
            report(count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000)
