"""Where is a thin spherical shell heated? It conducts along itself, and loses heat to the air."""

from pathlib import Path

import numpy as np

import bayes_fem as bf
from bayes_fem.io.geography import sphere_mesh
from bayes_fem.io.results import writing_results
from bayes_fem.plot import plot_fields

space = bf.Space(sphere_mesh(size=0.06).mesh)
problem = bf.InverseProblem(
    A=space.advection_diffusion(diffusivity=0.02, q=1.0),
    prior=bf.matern(space, range=1.0, sd=0.3),
)

spots = np.array([[0.6, -0.48, 0.64], [-0.8, 0.6, 0.0]])
truth = space.interpolate(lambda x: np.exp(12 * (spots @ x - 1)).sum(axis=0))

# The thermocouples are on the true sphere, a little outside the flat cells.
points = np.random.default_rng(0).normal(size=(200, 3))
points /= np.linalg.norm(points, axis=1, keepdims=True)
readings = problem.simulate(truth, sensors=bf.Sensors(space, points, sd=0.01), seed=0)
posterior = problem.condition(readings)

fields = {"mean": posterior.mean, "truth": truth, "std": posterior.std().value}
with writing_results("heated-shell-results", fields, {}) as folder:
    plot_fields(folder / "posterior.png", fields, points)
if space.comm.rank == 0:
    print("Results are in", Path("heated-shell-results").resolve())
