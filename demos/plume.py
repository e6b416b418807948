"""A plume in a meandering wind is traced back to its release, from samplers downwind."""

from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.io.results import writing_results
from bayes_fem.plot import plot_fields
from bayes_fem.transient import series, time_error

space = bf.Space(mesh.create_rectangle(MPI.COMM_WORLD, [(0, 0), (2, 1)], (64, 32)))
release = fem.Function(space.V)
model = bf.Transient(
    space,
    unknown=release,
    initial=release,
    diffusivity=2e-3,
    velocity=[1.0, lambda x: 0.3 * np.cos(4 * x[0])],
    walls=bf.Robin(lambda x: 1.0 * (x[0] < 1e-9)),
)
problem = bf.InverseProblem(forward=model, prior=bf.matern(space, range=0.4, sd=0.3))

truth = space.interpolate(lambda x: np.exp(-((x[0] - 0.45) ** 2 + (x[1] - 0.55) ** 2) / 0.15**2))

# Two rows of samplers stand across the wind, and each is read 40 times.
points = [
    (x, y) for x, shift in ((1.2, 0), (1.9, 0.05)) for y in np.linspace(0.05, 0.85, 9) + shift
]
sensors = bf.TimeSensors.grid(space, points, np.linspace(0.04, 1.6, 40), sd=0.01)
posterior = problem.condition(problem.simulate(truth, sensors=sensors, seed=0))

(later,) = series(posterior, [1.0], with_std=False)
error = time_error(posterior).solution
fields = {"mean": posterior.mean, "truth": truth, "std": posterior.std().value}
with writing_results("plume-results", fields, {}) as folder:
    plot_fields(folder / "posterior.png", {**fields, "plume at t = 1": later.mean}, points)
if space.comm.rank == 0:
    print(f"The error in time is {error:.1g} times the noise.")
    print("Results are in", Path("plume-results").resolve())
