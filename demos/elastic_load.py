"""The pressure on a steel bracket, from strain gauges on its underside."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.io.meshes import read_mesh
from bayes_fem.io.results import writing_results
from bayes_fem.pde import Prescribed
from bayes_fem.plot import plot_fields

# Lengths are in metres, and stresses in MPa.
mesh = read_mesh(Path(__file__).parent / "../meshes/bracket.msh").mesh
space = bf.Space(mesh, degree=2, shape=(3,))
shelf = bf.facet_space(space, lambda x: np.isclose(x[2], 0.2) & (x[0] > 0.199))
shear, lame = 81e3, 121e3


def strain(displacement):
    return ufl.sym(ufl.grad(displacement))


z, v, pressure = fem.Function(space.V), ufl.TestFunction(space.V), fem.Function(shelf.V)
stress = 2 * shear * strain(z) + lame * ufl.div(z) * ufl.Identity(3)
F = ufl.inner(stress, strain(v)) * ufl.dx
F += pressure * ufl.dot(ufl.FacetNormal(mesh), v) * shelf.measure
bolted = Prescribed(0.0, lambda x: np.isclose(x[0], 0))
model = bf.PDE(F, state=z, unknown=pressure, bcs=[bolted])
problem = bf.InverseProblem(forward=model, prior=bf.matern(shelf, range=0.4, sd=3.0, smoothness=2))

# Each rosette has three gauges, 45° apart, that are good to 0.2 microstrain. None is on the bore.
places = [(x, y, 0) for x in np.linspace(0.25, 0.95, 7) for y in np.linspace(0.05, 0.55, 5)]
places = [place for place in places if np.hypot(place[0] - 0.7, place[1] - 0.3) > 0.14]
directions = [(np.cos(angle), np.sin(angle), 0) for angle in np.radians([0, 45, 90])]
gauges = bf.Sensors(
    space,
    np.repeat(places, 3, axis=0),
    sd=2e-7,
    expression=strain,
    directions=np.tile(directions, (len(places), 1)),
)


def true_pressure(x):
    first = 8 * np.exp(-((x[0] - 0.42) ** 2 + (x[1] - 0.17) ** 2) / 0.025)
    return first + 5 * np.exp(-((x[0] - 0.88) ** 2 + (x[1] - 0.5) ** 2) / 0.025)


truth = shelf.interpolate(true_pressure)
posterior = problem.condition(problem.simulate(truth, sensors=gauges, seed=0))
weight = ufl.TestFunction(shelf.V) * ufl.dx
force, true_force = posterior.functional(weight), shelf.functional_of(weight, truth)

fields = {"mean": posterior.mean, "truth": truth, "std": posterior.std().value}
with writing_results("elastic-load-results", fields, {"force": float(force.mean)}) as folder:
    plot_fields(folder / "posterior.png", fields)
if mesh.comm.rank == 0:
    print(f"{len(gauges)} gauges give a force of {force.mean:.4f} ± {force.sd:.4f} MN")
    print(f"The true force is {true_force:.4f} MN")
    print("Results are in", Path("elastic-load-results").resolve())
