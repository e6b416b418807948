"""The dense solve among the low modes, which keeps iterations few however much q varies."""

import numpy as np
import pytest
from dense import Dense, relative_error
from dolfinx import mesh
from models import Model
from mpi4py import MPI

import bayes_fem as bf

pytestmark = [pytest.mark.parallel, pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")]


def jump(x):
    return 1000.0 * (x[0] + 0.3 * x[1] > 0.6)


def test_the_modes_of_a_coarse_level_are_those_of_the_square():
    square = mesh.create_unit_square(MPI.COMM_WORLD, 50, 50, diagonal=mesh.DiagonalType.crossed)
    pencil = bf.Space(square).laplacian().laplacian.pencil
    level = next(level for level, nodes in enumerate(pencil.grid.sizes) if nodes < 700)
    assert level > 0
    exact = np.pi**2 * np.array([2, 5, 5, 8, 10, 10])
    assert pencil.low_modes(level).eigenvalues[:6] == pytest.approx(exact, rel=0.08)


@pytest.mark.parametrize(("power", "outer"), [(0.875, 1), (1, 0.7)])
def test_a_jump_in_q_takes_few_iterations(power, outer):
    model = Model(Dense("triangle", 24), 1e-5, power, jump, outer, alpha=1.75)
    posterior = model.posterior()
    assert relative_error(model.dense.of(posterior.mean), model.mean) < 1e-6
    assert posterior.solver == "rational"
    assert posterior.iterations <= 20


def test_a_small_mesh_takes_a_q_that_swamps_the_fractional_power():
    def walled(x):
        return 1e6 * (np.abs(x[:2] - 0.5).max(axis=0) > 0.1)

    Model(Dense("triangle", 24), 1e-6, 0.75, walled).check_mean()
