"""A user's own DOLFINx program, with bayes_fem inside it."""

import numpy as np
import pytest
import ufl
from dense import Dense, box, relative_error
from dolfinx import fem, mesh
from models import Model
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem import backend
from bayes_fem.linalg import direct

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


def own_problem(comm):
    V = fem.functionspace(mesh.create_unit_square(comm, 6, 6), ("Lagrange", 2))
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    a = (ufl.inner(ufl.grad(u), ufl.grad(v)) + 3 * u.dx(0) * v) * ufl.dx
    inlet = fem.dirichletbc(1.0, fem.locate_dofs_geometrical(V, lambda x: x[0] < 1e-9), V)
    space = bf.Space(V)
    return bf.InverseProblem(A=space.operator(a, [inlet]), prior=bf.matern(space, range=0.8))


@pytest.mark.parallel
def test_groups_of_ranks_solve_problems_of_their_own():
    group = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)
    points, n = [[0.3, 0.3], [0.8, 0.6]], 1e4 * (1 + MPI.COMM_WORLD.rank % 2)
    found = []
    for comm in (group, MPI.COMM_SELF):
        problem = own_problem(comm)
        posterior = problem.condition(bf.Sensors(problem.space, points, [1.1, 0.9]), n=n)
        assert posterior.mean.function_space is problem.space.V
        found.append([*bf.evaluate(posterior.mean, points), posterior.trace().value])
    assert found[0] == pytest.approx(found[1], 1e-8)


@pytest.mark.parallel
def test_the_forward_matrix_and_its_adjoint():
    problem = own_problem(MPI.COMM_WORLD)
    space, F, adjoint = (
        problem.space,
        backend.forward_matrix(problem),
        backend.adjoint_matrix(problem),
    )
    u, w = (
        space.interpolate(lambda x: np.cos(3 * x[0])),
        space.interpolate(lambda x: x[0] + x[1] ** 2),
    )

    def times(multiply, function):
        image = space.interpolate(0.0)
        multiply(function.x.petsc_vec, image.x.petsc_vec)
        image.x.scatter_forward()
        return image

    def inner(first, second):
        return space.comm.allreduce(fem.assemble_scalar(fem.form(first * second * ufl.dx)))

    assert space.norm(times(F.mult, u) + problem.forward(0.0) - problem.forward(u)) < 1e-12
    assert inner(times(F.mult, u), w) == pytest.approx(inner(u, times(adjoint.mult, w)), 1e-10)
    for matrix in (F, adjoint):
        image, back = times(matrix.mult, u), times(matrix.multTranspose, w)
        assert image.x.petsc_vec.dot(w.x.petsc_vec) == pytest.approx(
            back.x.petsc_vec.dot(u.x.petsc_vec)
        )


def test_covariances_and_precisions_as_scipy_operators():
    dense = Dense("triangle", 6)
    model = Model(dense, lam=1e-6, alpha=1.7)
    nodes, free = np.eye(dense.space.dofs), np.ix_(dense.free, dense.free)
    for measure, root in (
        (model.problem().prior, model.prior_root),
        (model.posterior(), model.root),
    ):
        covariance, precision = (
            backend.as_linear_operator(matrix(measure)) @ nodes
            for matrix in (backend.covariance_matrix, backend.precision_matrix)
        )
        expected = dense.modes @ root @ root.T @ dense.modes.T
        assert relative_error(covariance[free], expected) < 1e-6
        assert relative_error(precision[free], np.linalg.inv(expected)) < 1e-8


@pytest.mark.parallel
def test_dropped_posteriors_give_back_their_communicators(monkeypatch):
    """MUMPS fails at about its 400th live factorisation."""
    monkeypatch.setattr(direct, "_REDUNDANT_LIMIT", 0)
    space = bf.Space(box("interval", 12))
    A0, means = space.laplacian(), set()
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2), method="direct")
    for _ in range(450 if MPI.COMM_WORLD.size == 2 else 3):
        means.add(round(space.norm(problem.condition(0.1, n=1e4).mean), 10))
    assert len(means) == 1


def test_importing_is_silent_and_light(start_python):
    script = (
        "import sys, bayes_fem as bf; assert 'dolfinx' not in sys.modules;"
        "[getattr(bf, name) for name in bf.__all__];"
        "assert not {'matplotlib', 'gmsh', 'vtk'} & set(sys.modules);"
        "assert sys.excepthook is sys.__excepthook__"
    )
    job = start_python(1, "-c", script)
    assert job.communicate(timeout=60) == ("", "")


def test_without_dolfinx_the_error_says_how_to_get_it(start_python):
    job = start_python(
        1, "-c", "import sys, bayes_fem; sys.modules['dolfinx'] = None; bayes_fem.Space"
    )
    assert "conda-forge" in job.communicate(timeout=60)[1]
