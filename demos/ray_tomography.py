"""Travel-time tomography: the slowness of the rock between two boreholes and the surface.

Straight rays give its integrals, and a log of one borehole gives it directly."""

import itertools
from pathlib import Path

import numpy as np
from dolfinx import mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.io.results import writing_results
from bayes_fem.plot import plot_fields

# Lengths are in m, times in ms, and the unknown is the slowness less that of the host rock.
WIDTH, DEPTH = 120.0, 80.0
domain = mesh.create_rectangle(MPI.COMM_WORLD, [[0, -DEPTH], [WIDTH, 0]], [60, 40])
space = bf.Space(domain)
problem = bf.InverseProblem(prior=bf.matern(space, range=40.0, sd=0.03))


def anomaly(x):
    cavity = np.exp(-(((x[0] - 38) / 11) ** 2) - ((x[1] + 26) / 8) ** 2)
    dyke = np.exp(-(((x[0] - 84 - 0.7 * (x[1] + 38)) / 10) ** 2) - ((x[1] + 38) / 20) ** 2)
    return 0.09 * cavity - 0.07 * dyke


depths = np.linspace(-DEPTH + 2, -2, 32)
left, right = ([(x, y) for y in depths] for x in (0.0, WIDTH))
surface = [(x, 0.0) for x in np.linspace(4, WIDTH - 4, 29)]
pairs = [*itertools.product(left, right), *itertools.product(left + right, surface)]
starts, ends = np.transpose(pairs, (1, 0, 2))

truth = space.interpolate(anomaly)
survey = [bf.Rays(space, starts, ends, sd=0.05), bf.Sensors(space, right, sd=0.005)]
data = problem.simulate(truth, sensors=survey, seed=0)
posterior = problem.condition(data)

fields = {"mean": posterior.mean, "truth": truth, "std": posterior.std().value}
fields["error"] = space.interpolate(posterior.mean - truth)
summary = {"rays": len(starts), "solver": posterior.solver}
with writing_results("tomography-results", fields, summary) as folder:
    plot_fields(folder / "posterior.png", fields, left + right + surface)
if domain.comm.rank == 0:
    print("Results are in", Path("tomography-results").resolve())
