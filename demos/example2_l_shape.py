"""Example 2 on a non-convex domain: A = A0 + q, the prior covariance A0^-2, and coloured noise.

./run mpirun -n 2 python demos/example2_l_shape.py
"""

from pathlib import Path

import ufl

import bayes_fem as bf
from bayes_fem.io.meshes import read_mesh
from bayes_fem.io.results import writing_results
from bayes_fem.plot import plot_fields

mesh = read_mesh(Path(__file__).parents[1] / "meshes" / "l_shape.msh").mesh
space = bf.Space(mesh, degree=1)
A0, x = space.laplacian(), ufl.SpatialCoordinate(mesh)

q, r = 10 + 8 * ufl.sin(3 * x[0]), 1 + x[0]
problem = bf.InverseProblem(
    A=A0 + q,
    prior=bf.Gaussian(covariance=A0**-2),
    noise=bf.Gaussian(covariance=(A0**0.25 + r) ** -2),
)

source = ufl.exp(-70 * ((x[0] - 0.25) ** 2 + (x[1] - 0.7) ** 2))
sink = ufl.exp(-70 * ((x[0] - 0.7) ** 2 + (x[1] - 0.25) ** 2))
truth = space.interpolate(source - sink)

y = problem.simulate(truth, n=1e9, seed=0)
posterior = problem.condition(y, n=1e9, tau=5.0)

fields = {"mean": posterior.mean, "truth": truth, "state": posterior.state, "data": y}
fields["error"] = space.interpolate(posterior.mean - truth)
fields["std"] = posterior.std(rtol=0.05).value
with writing_results("example2-results", fields, {"lambda": posterior.lam}) as folder:
    plot_fields(folder / "posterior.png", fields)
if mesh.comm.rank == 0:
    print("Results are in", Path("example2-results").resolve())
