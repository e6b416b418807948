"""Travel-time tomography between two boreholes and the surface. Units are m and ms."""

from itertools import product

import numpy as np

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh

space = bf.Space(box_mesh([60, 40], extent=[[0, -80], [120, 0]]))
problem = bf.InverseProblem(prior=bf.matern(space, range=40.0, sd=0.03))

left, right = ([(x, y) for y in np.linspace(-78, -2, 32)] for x in (0, 120))
surface = [(x, 0) for x in np.linspace(4, 116, 29)]
starts, ends = zip(*product(left, right), *product(left + right, surface), strict=True)
survey = [bf.Rays(space, starts, ends, sd=0.05), bf.Sensors(space, right, sd=0.005)]

truth = space.interpolate(
    lambda x: (
        0.09 * np.exp(-(((x[0] - 38) / 11) ** 2) - ((x[1] + 26) / 8) ** 2)
        - 0.07 * np.exp(-(((x[0] - 111 - 0.7 * x[1]) / 10) ** 2) - ((x[1] + 38) / 20) ** 2)
    )
)
data = problem.simulate(truth, sensors=survey, seed=0)  # Or give each its own values.

posterior = problem.condition(data)
stations = left + right + surface
posterior.plot("ray_tomography.png", truth=truth, sensors=stations, name="slowness anomaly (ms/m)")
