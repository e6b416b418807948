"""The pressure on a steel bracket, from strain gauges on its underside. Units are m and MPa."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.io.meshes import read_mesh

mesh = read_mesh(Path(__file__).parent / "../meshes/bracket.msh").mesh
space = bf.Space(mesh, degree=2, shape=(3,))
shelf = bf.facet_space(space, lambda x: np.isclose(x[2], 0.2) & (x[0] > 0.199))

z, v, pressure = fem.Function(space.V), ufl.TestFunction(space.V), fem.Function(shelf.V)
shear, lame = 81e3, 121e3
stress = 2 * shear * ufl.sym(ufl.grad(z)) + lame * ufl.div(z) * ufl.Identity(3)
F = ufl.inner(stress, ufl.grad(v)) * ufl.dx
F += pressure * ufl.dot(ufl.FacetNormal(mesh), v) * shelf.measure
bolted = bf.Prescribed(0.0, lambda x: np.isclose(x[0], 0))
model = bf.PDE(F, state=z, unknown=pressure, bcs=[bolted])
problem = bf.InverseProblem(forward=model, prior=bf.matern(shelf, range=0.4, sd=3.0, smoothness=2))

# Each rosette has three gauges, 45° apart, and none is on the bore. A gauge along d reads d·(∇z)d.
grid = [(x, y, 0) for x in np.linspace(0.25, 0.95, 7) for y in np.linspace(0.05, 0.55, 5)]
points = np.repeat([p for p in grid if np.hypot(p[0] - 0.7, p[1] - 0.3) > 0.14], 3, axis=0)
axes = np.resize([(1, 0, 0), (0.5**0.5, 0.5**0.5, 0), (0, 1, 0)], points.shape)
gauges = bf.Sensors(space, points, sd=2e-7, expression=ufl.grad, directions=axes)

truth = shelf.interpolate(
    lambda x: (
        8 * np.exp(-((x[0] - 0.42) ** 2 + (x[1] - 0.17) ** 2) / 0.025)
        + 5 * np.exp(-((x[0] - 0.88) ** 2 + (x[1] - 0.5) ** 2) / 0.025)
    )
)
data = problem.simulate(truth, sensors=gauges, seed=0)  # Or give `Sensors` your own values.

posterior = problem.condition(data)
posterior.plot("elastic_load.png", truth=truth, name="pressure (MPa)")
force = posterior.functional(ufl.TestFunction(shelf.V) * ufl.dx)
if mesh.comm.rank == 0:
    print(f"The force on the shelf: {force.mean:.3f} ± {force.sd:.3f} MN")
