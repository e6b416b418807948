"""Where is a thin spherical shell heated? It conducts along itself, and loses heat to the air."""

import numpy as np

import bayes_fem as bf
from bayes_fem.io.geography import sphere_mesh

space = bf.Space(sphere_mesh(size=0.06).mesh)
problem = bf.InverseProblem(
    A=space.advection_diffusion(diffusivity=0.02, q=1.0),
    prior=bf.matern(space, range=1.0, sd=0.3),
)

points = np.random.default_rng(0).normal(size=(200, 3))
points /= np.linalg.norm(points, axis=1, keepdims=True)
thermocouples = bf.Sensors(space, points, sd=0.01)
heaters = np.array([[0.6, -0.48, 0.64], [-0.8, 0.6, 0.0]])
truth = space.interpolate(lambda x: np.exp(12 * (heaters @ x - 1)).sum(axis=0))
data = problem.simulate(truth, sensors=thermocouples, seed=0)  # Or give `Sensors` your own values.

posterior = problem.condition(data)
posterior.plot("heated_shell.png", truth=truth, name="heat source")
