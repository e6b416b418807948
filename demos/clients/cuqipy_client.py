"""CUQIpy samples a posterior with our operators, and agrees with our own.

CUQIpy is optional, and needs an older NumPy, so give it an environment on top of ours:

    ./run python -m venv --system-site-packages cuqipy-env
    cuqipy-env/bin/pip install cuqipy
    ./run cuqipy-env/bin/python demos/clients/cuqipy_client.py
"""

import cuqi
import numpy as np
from dolfinx import mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem import backend

DRAWS, NOISE_SD = 400, 2e-3

space = bf.Space(mesh.create_unit_interval(MPI.COMM_SELF, 60))
problem = bf.InverseProblem(
    A=space.advection_diffusion(velocity=[4.0]), prior=bf.matern(space, range=0.4, smoothness=1.5)
)
places = space.V.tabulate_dof_coordinates()[:, 0]
observed = np.argsort(places)[3:-1:4]
sensors = problem.simulate(
    lambda x: np.sin(7 * x[0]), sensors=bf.Sensors(space, places[observed], sd=NOISE_SD), seed=0
)
posterior = problem.condition(sensors)

# CUQIpy sees only products with our forward matrix and its transpose, and our prior's precision.
F = backend.as_linear_operator(backend.forward_matrix(problem))
nodes = np.eye(space.dofs)
precision = backend.as_linear_operator(backend.precision_matrix(problem.prior)) @ nodes
model = cuqi.model.LinearModel(
    lambda u: (F @ u)[observed],
    lambda y: F.T @ (y @ nodes[observed]),
    range_geometry=len(observed),
    domain_geometry=space.dofs,
)
u = cuqi.distribution.Gaussian(
    np.zeros(space.dofs), sqrtprec=np.linalg.cholesky(precision).T, name="u"
)
y = cuqi.distribution.Gaussian(model @ u, NOISE_SD**2, name="y")
target = cuqi.distribution.JointDistribution(u, y)(y=sensors.values)
np.random.seed(0)  # noqa: NPY002, as CUQIpy draws from NumPy's global generator
draws = cuqi.sampler.LinearRTO(target, maxit=2000, tol=1e-8).sample(DRAWS).get_samples()

sd = posterior.std().value.x.array
mean_gap = np.abs((draws.mean() - posterior.mean.x.array) / sd).max() * np.sqrt(DRAWS)
sd_gap = np.abs(draws.std() / sd - 1).max() * np.sqrt(2 * DRAWS)
print(f"Largest gaps, in standard errors of {DRAWS} draws: mean {mean_gap:.1f}, sd {sd_gap:.1f}")
if max(mean_gap, sd_gap) > 4.5:
    raise SystemExit("CUQIpy and bayes_fem disagree")
