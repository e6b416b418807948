"""A torch passes over a steel block. Buried thermocouples recover its flux in space and time."""

from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.io.results import writing_results
from bayes_fem.plot import plot_fields
from bayes_fem.transient import series, time_error

# The block is 100 × 60 × 20 mm, with thinner cells toward its top, at z = 0. Units are SI.
block = mesh.create_box(MPI.COMM_WORLD, [(0, 0, -1), (0.1, 0.06, 0)], (20, 12, 6))
block.geometry.x[:, 2] = -0.02 * block.geometry.x[:, 2] ** 2
top = np.sort(mesh.locate_entities_boundary(block, 2, lambda x: x[2] > -1e-9))
space = bf.Space(block, facet_tags=mesh.meshtags(block, 2, top, 1))

face = bf.facet_space(space, 1)
flux = fem.Function(face.V)
prior = bf.space_time_matern(face, range=0.05, time_range=15.0, duration=30.0, sd=1.5e5)
model = bf.Transient(
    space,
    unknown=flux,
    times=prior.times,
    capacity=7850 * 490.0,
    diffusivity=45.0,
    walls={1: bf.Neumann(flux), "others": bf.Robin(10.0, 10.0 * 20)},
    initial=20.0,
)
problem = bf.InverseProblem(forward=model, prior=prior)


def torch(x, t):
    return 5e5 * np.exp(-((x[0] - 0.01 - 0.0027 * t) ** 2 + (x[1] - 0.03) ** 2) / 0.015**2)


# There are 28 thermocouples, 3 mm below the top. Each is read every second, to 0.1 K.
x, y = np.meshgrid(np.linspace(0.008, 0.092, 7), np.linspace(0.0075, 0.0525, 4))
points = np.column_stack([x.ravel(), y.ravel(), np.full(x.size, -0.003)])
sensors = bf.TimeSensors.grid(space, points, np.arange(1, 31), sd=0.1)
posterior = problem.condition(problem.simulate(torch, sensors=sensors, seed=0))

early, late = series(posterior, [8, 20], of="u")
hottest = posterior.at([[0.06, 0.03, 0.0]], of=model.at(20))
errors = time_error(posterior)
fields = {
    "mean": late.mean,
    "truth": face.interpolate(lambda x: torch(x, 20)),
    "std": late.std.value,
}
with writing_results("steel-block-results", fields, {}) as folder:
    plot_fields(folder / "posterior.png", {**fields, "mean at 8 s": early.mean}, points * [1, 1, 0])
if space.comm.rank == 0:
    print(f"The surface under the torch at 20 s: {hottest.mean[0]:.1f} ± {hottest.sd[0]:.1f} °C")
    print(f"Errors over the noise: {errors.solution:.1g} in time, {errors.knots:.1g} from knots")
    print("Results are in", Path("steel-block-results").resolve())
