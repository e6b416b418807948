"""A torch passes over a steel block. Buried thermocouples recover its flux in space and time."""

import numpy as np
from dolfinx import fem, mesh

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh

# The block is 100 × 60 × 20 mm, with thinner cells toward its top, at z = 0. Units are SI.
block = box_mesh([20, 12, 6], extent=[[0, 0, -1], [0.1, 0.06, 0]])
block.geometry.x[:, 2] = -0.02 * block.geometry.x[:, 2] ** 2
top = np.sort(mesh.locate_entities_boundary(block, 2, lambda x: x[2] > -1e-9))
space = bf.Space(block, facet_tags=mesh.meshtags(block, 2, top, 1))

face = bf.facet_space(space, 1)
flux = fem.Function(face.V)
prior = bf.space_time_matern(face, range=0.05, time_range=15.0, duration=30.0, sd=1.5e5)
walls = {1: bf.Neumann(flux), "others": bf.Robin(10.0, 10.0 * 20)}
steel = {"capacity": 7850 * 490.0, "diffusivity": 45.0}
model = bf.Transient(space, unknown=flux, times=prior.times, walls=walls, initial=20.0, **steel)
problem = bf.InverseProblem(forward=model, prior=prior)


def torch(x, t):
    return 5e5 * np.exp(-((x[0] - 0.01 - 0.0027 * t) ** 2 + (x[1] - 0.03) ** 2) / 0.015**2)


points = [(x, y, -0.003) for x in np.linspace(0.008, 0.092, 7) for y in 0.015 * np.arange(0.5, 4)]
thermocouples = bf.TimeSensors.grid(space, points, times=np.arange(1, 31), sd=0.1)
data = problem.simulate(torch, sensors=thermocouples, seed=0)  # Or give `grid` your own values.

posterior = problem.condition(data)
posterior.plot("steel_block.png", truth=torch, sensors=points, name="heat flux (W/m²)")
hottest = posterior.at([[0.06, 0.03, 0.0]], of=model.at(20))
if space.comm.rank == 0:
    print(f"The surface under the torch at 20 s: {hottest.mean[0]:.1f} ± {hottest.sd[0]:.1f} °C")
