"""A plume in a meandering wind is traced back to its release, from samplers downwind."""

import numpy as np
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh

space = bf.Space(box_mesh([64, 32], extent=[[0, 0], [2, 1]]))
release = fem.Function(space.V)
model = bf.Transient(
    space,
    unknown=release,
    initial=release,
    diffusivity=2e-3,
    velocity=[1.0, lambda x: 0.3 * np.cos(4 * x[0])],
    walls=bf.Robin(lambda x: 1.0 * (x[0] < 1e-9)),  # Clean air enters on the left.
)
problem = bf.InverseProblem(forward=model, prior=bf.matern(space, range=0.4, sd=0.3))

rows = np.linspace(0.05, 0.85, 9)
points = [(1.2, y) for y in rows] + [(1.9, y + 0.05) for y in rows]
samplers = bf.TimeSensors.grid(space, points, np.linspace(0.04, 1.6, 40), sd=0.01)
truth = space.interpolate(lambda x: np.exp(-((x[0] - 0.45) ** 2 + (x[1] - 0.55) ** 2) / 0.15**2))
data = problem.simulate(truth, sensors=samplers, seed=0)  # Or give `grid` your own values.

posterior = problem.condition(data)
posterior.plot("plume.png", truth=truth, name="initial concentration")
