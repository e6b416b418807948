"""Other units, a stretch, a turn or another numbering of the mesh change no answer.

Set BAYES_FEM_SWEEP to the number of models for a longer sweep.
"""

import os

import numpy as np
import pytest
from dense import relative_error
from dolfinx import fem
from mapped_meshes import box_arrays, cracked, mesh_of, renumbered

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


class MappedModel:
    """A random model on the unit box, and the same model in the coordinates x @ map + shift."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.cell = rng.choice(["interval", "triangle", "triangle", "quadrilateral", "tetrahedron"])
        self.dimension = d = {"interval": 1, "tetrahedron": 3}.get(self.cell, 2)
        self.degree, self.is_large = int(rng.choice([1, 1, 2])), seed % 3 == 0
        count = 2 * ({1: 400, 2: 22, 3: 6}[d] // self.degree // (1 if self.is_large else 2))
        self.arrays = box_arrays(self.cell, count)
        if rng.uniform() < 0.3:
            self.arrays = cracked(*self.arrays)
        self.kind = rng.choice(["shared", "flow", "kriging"])
        self.contrast, self.strength = 10.0 ** rng.choice([0, 0, 4, 8]), 10 ** rng.uniform(1, 8)
        self.points = rng.uniform(0.05, 0.95, (rng.choice([0, 20, 300]), d))
        self.targets = rng.uniform(0.05, 0.95, (3, d))
        self.method = rng.choice(["auto", "iterative"]) if len(self.points) < 300 else "auto"

    def random_map(self):
        rng, d = self.rng, self.dimension
        stretch, turn = np.diag(10 ** rng.uniform(0, 4, d)), np.eye(d)
        if rng.uniform() < 0.3:
            # After a turn the tensor's entries hold its short axis only to their rounding error.
            stretch, turn = stretch**0.5, np.linalg.qr(rng.normal(size=(d, d))).Q
        return 10.0 ** rng.choice([-6, 0, 3]) * stretch @ turn

    def results(self, linear, shift, arrays):
        d, volume, tensor = self.dimension, abs(np.linalg.det(linear)), linear.T @ linear
        domain = mesh_of(self.cell, arrays[0] @ linear + shift, arrays[1])
        space = bf.Space(domain, self.degree, cracks=True)

        def unit(x):
            return np.linalg.solve(linear.T, x[:d] - shift[:, None])

        k = fem.Function(fem.functionspace(domain, ("DG", 0)))
        k.interpolate(lambda x: self.contrast ** (np.sin(11 * unit(x) + 1).prod(axis=0) > 0.3))
        diffusivity = k * fem.Constant(domain, tensor)
        prior = bf.matern(space, range=0.4, smoothness=2 - d / 2, anisotropy=tensor)
        A, size = None, 1.0
        if self.kind == "shared":
            A, size = space.laplacian(diffusivity=diffusivity), 1e-3
            prior = bf.Gaussian(volume * A**-2)
        elif self.kind == "flow":
            A, size = space.advection_diffusion(diffusivity=diffusivity, velocity=linear[0]), 0.03

        def field(x):
            return size * np.sin(np.pi * unit(x)).prod(axis=0)

        data, n = field, self.strength / size**2 / (len(self.points) or volume)
        if len(self.points):
            places = self.points @ linear + shift
            data = bf.Sensors(space, places, field(places.T))
        posterior = bf.InverseProblem(A=A, prior=prior, method=self.method).condition(data, n=n)
        targets = self.targets @ linear + shift
        nodes = (0.013 + 0.98 * self.arrays[0]) @ linear + shift
        sd_at, sd = posterior.at(targets).sd, posterior.std()
        evidence = posterior.log_evidence() if len(self.points) else posterior.log_normaliser()
        assert sd.exact
        return bf.evaluate(posterior.mean, nodes), sd_at, bf.evaluate(sd.value, nodes), evidence


SEEDS = range(int(os.environ.get("BAYES_FEM_SWEEP", 18)))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.parallel] * (seed in (1, 2))) for seed in SEEDS]
)
def test_a_random_model_in_other_coordinates(seed):
    model = MappedModel(seed)
    d, linear = model.dimension, model.random_map()
    mean, sd_at, sd, evidence = model.results(np.eye(d), np.zeros(d), model.arrays)
    found = model.results(linear, 100 * linear.sum(axis=0), renumbered(*model.arrays, model.rng))
    assert relative_error(found[0], mean) < 3e-6
    assert found[1] == pytest.approx(sd_at, 1e-5, 0)
    assert found[2] == pytest.approx(sd, 1e-5, 1e-10 * sd.max())
    assert found[3].value == pytest.approx(evidence.value, 1e-8, 1e-3)
