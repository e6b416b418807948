"""The sd field from probes, as large 3D meshes get it, against exact ones."""

import numpy as np
import pytest
import ufl
from dense import Dense, box
from models import Model, q_field
from mpi4py import MPI
from scipy import linalg

import bayes_fem as bf
from bayes_fem.linalg.column_solves import ColumnLevels, ColumnSolves
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior import controlled_variance, variances
from bayes_fem.posterior.probed_kernel import probed_kernel

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


@pytest.fixture(scope="module")
def graded():
    return Dense("triangle", 30, warp=lambda x: x**2)


@pytest.fixture
def probing(monkeypatch):
    for module in (controlled_variance, variances):
        monkeypatch.setattr(module, "probing_is_quicker", lambda *given: True)


def jump(x):
    return 300.0 * (x[0] > 0.5)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("q", "of", "lam"), [(5.0, "u", 1e-13), (q_field, "u", 1e-13), (jump, "state", 1e-12)]
)
def test_the_error_of_a_probed_sd_is_honest(graded, probing, q, of, lam):
    model = Model(graded, lam=lam, q=q, alpha=1.7)
    sd = model.posterior().std(of=of, rtol=0.05)
    values, errors = (bf.evaluate(field, graded.nodes) for field in (sd.value, sd.error))
    assert not sd.exact
    assert (errors <= 0.05001 * values).all()
    scores = (values - model.sd(graded.modes, of)) / errors
    assert np.sqrt(np.mean(scores**2)) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("contrast", "slope"), [(1.0, 0), (1e6, 0), (1e6, 1)])
def test_a_kernel_in_3d_with_quadratic_elements(contrast, slope):
    space = bf.Space(box("hexahedron", 5, MPI.COMM_SELF, warp=lambda x: x), degree=2)
    x = ufl.SpatialCoordinate(space.mesh)
    A0 = space.laplacian(diffusivity=ufl.conditional(x[0] + slope * x[1] > 0.6, contrast, 1.0))

    def symbol(mu):
        return mu**2 / (1 + 1e-11 * mu**4)

    grid = A0.laplacian.pencil.grid
    mu, modes = linalg.eigh(grid.stiffness.rows().toarray(), grid.mass.rows().toarray())
    exact = modes**2 @ symbol(mu)
    found = probed_kernel(A0.laplacian, symbol, 0.03, 0)
    scores = (found.value - exact) / found.error
    assert np.abs(scores).max() < 5
    assert np.sqrt(np.mean(scores**2)) == pytest.approx(1, abs=0.25)


@pytest.mark.parallel
def test_probes_hardly_depend_on_the_ranks(probing):
    def sd(comm):
        space = bf.Space(box("triangle", 40, comm))
        # At this tolerance the fewest probes are enough, so both stop at the same number.
        found = bf.InverseProblem(prior=bf.matern(space, range=0.2)).condition([]).std(rtol=0.12)
        assert not found.exact
        return bf.evaluate(found.value, [[0.3, 0.4], [0.9, 0.1]])

    assert sd(MPI.COMM_WORLD) == pytest.approx(sd(MPI.COMM_SELF), 0.02)


@pytest.mark.parallel
@pytest.mark.parametrize(("kind", "rtol"), [(np.float32, 1e-3), (np.float64, 1e-8)])
def test_solves_for_columns(kind, rtol):
    A0 = bf.Space(box("tetrahedron", 12)).laplacian()
    pencil, space = A0.laplacian.pencil, A0.space
    vectors = space.white_noise(0, 0, range(16))
    exact = 50 * ((A0 + 50) ** -1).action(SolverOptions(1e-10))(vectors)
    levels = ColumnLevels(pencil.grid, kind)
    duals = levels.mass @ np.ascontiguousarray(vectors.T, kind)
    found = ColumnSolves(levels, 50.0, 50.0)(duals, rtol).T
    error, size = (space.comm.allreduce(np.sum(each**2)) for each in (found - exact, exact))
    assert found.dtype == kind
    assert error < (2 * rtol) ** 2 * size
