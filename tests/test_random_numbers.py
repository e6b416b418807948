"""Distinct nodes get independent random numbers, and a seed gives the same on any ranks."""

import numpy as np
import pytest
from dense import box
from dolfinx import mesh
from mapped_meshes import box_arrays, cracked, mesh_of
from mpi4py import MPI

import bayes_fem as bf

pytestmark = [pytest.mark.parallel, pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")]
WORLD = MPI.COMM_WORLD
NODES, CELLS = box_arrays("triangle", 6)
TURN = np.array([[0.6, 0.8], [-0.8, 0.6]])
MESHES = {
    "thin": (NODES * [1e4, 1], CELLS, np.diag([1e8, 1])),
    "thin and turned": (NODES * [1e3, 1] @ TURN, CELLS, TURN.T @ np.diag([1e6, 1]) @ TURN),
    "graded": (NODES**12, CELLS, np.eye(2)),
    "cracked": (*cracked(NODES, CELLS), np.eye(2)),
    "doubled": (np.vstack([NODES, NODES]), np.vstack([CELLS, CELLS + len(NODES)]), np.eye(2)),
}


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("name", MESHES)
def test_white_noise_is_white_and_the_same_on_any_ranks(name, degree):
    nodes, cells, anisotropy = MESHES[name]
    squares = []
    for comm in (MPI.COMM_SELF, WORLD):
        space = bf.Space(mesh_of("triangle", nodes, cells, comm), degree, cracks=True)
        A0 = bf.matern(space, range=0.3, anisotropy=anisotropy).covariance
        draws = (bf.Gaussian(A0**0).sample(400, seed=1)).vectors
        squares.append(comm.allreduce(A0.space.apply_mass(draws) @ draws.T))
    assert squares[1] == pytest.approx(squares[0], abs=1e-5)
    # Twin nodes with one random number would span fewer dimensions than there are nodes.
    assert np.linalg.matrix_rank(squares[0], tol=1e-3) == space.dofs
    assert squares[0].diagonal().mean() == pytest.approx(space.dofs, rel=0.05)


def test_samples_in_a_thin_layer_have_the_exact_sd():
    space = bf.Space(mesh_of("triangle", NODES * [1e4, 1], CELLS))
    prior = bf.matern(space, range=0.3, anisotropy=np.diag([1e8, 1]))
    posterior = bf.InverseProblem(prior=prior).condition(bf.Sensors(space, [[4e3, 0.4]], [0], 0.1))
    points = NODES * [1e4, 1]
    ratios = posterior.sample(1000, seed=0).at(points).std(axis=0) / posterior.at(points).sd
    assert ratios == pytest.approx(1, abs=0.09)


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_the_noise_on_a_region_of_a_refined_mesh_is_the_same_on_any_ranks(cell):
    norms = []
    for comm in (MPI.COMM_SELF, WORLD):
        coarse = box(cell, 3, comm, warp=lambda x: x)
        coarse.topology.create_entities(1)
        space = bf.Space(mesh.refine(coarse)[0])
        problem = bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2))
        data = problem.simulate(0.0, n=1e4, seed=1, sensors=space.region())
        norms.append(space.norm(problem.condition(data, n=1e4).mean))
    assert norms[1] == pytest.approx(norms[0], 1e-6)


def test_calls_without_a_seed_give_fresh_draws_that_all_ranks_share():
    space = bf.Space(box("interval", 20))
    problem, points = bf.InverseProblem(prior=bf.matern(space, range=0.5, smoothness=1.5)), [0.3]
    sensors = bf.Sensors(space, np.linspace(0.1, 0.9, 8), np.sin(np.arange(8)))
    posterior, mixed = problem.condition(sensors, n=1.0), bf.hierarchical(problem, sensors, n=1.0)
    for draw in (
        lambda **seed: bf.evaluate(problem.simulate(0.0, n=1, **seed), points),
        lambda **seed: problem.simulate(0.0, n=1, sensors=sensors, **seed).values,
        lambda **seed: problem.sample_prior(1, **seed).at(points),
        lambda **seed: problem.prior.sample(1, **seed).at(points),
        lambda **seed: posterior.sample(1, **seed).at(points),
        lambda **seed: mixed.sample(1, **seed).at(points),
        lambda **seed: mixed.draws(4, **seed)["tau"],
    ):
        first = draw()
        assert (first != draw()).all()
        assert np.array_equal(first, WORLD.bcast(first))
        assert np.array_equal(draw(seed=5), draw(seed=5))
