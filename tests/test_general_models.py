"""Matrices as models, lists of data, two spaces, and the interface of the prior."""

import numpy as np
import pytest
import ufl
from dense import Dense, box, relative_error
from dolfinx import fem, mesh
from models import Model, data_field, q_field
from mpi4py import MPI
from petsc4py import PETSc
from scipy.sparse.linalg import LinearOperator

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
POINTS = np.array([[0.3, 0.4], [0.8, 0.55], [0.05, 0.9]])


@pytest.fixture(scope="module")
def square():
    return Dense("triangle", 12)


def own_nodes(space):
    return space.V.tabulate_dof_coordinates()[: space.V.dofmap.index_map.size_local, :2]


def blur(targets, nodes):
    """Weighted sums of nodal values. The weights are not symmetric."""
    gaps = targets[:, None] - nodes - [0.05, 0]
    return np.exp(-np.sum(gaps**2, axis=-1) / 0.02) / 10


def petsc_blur(space, own_targets):
    nodes = own_nodes(space)
    rows = blur(own_targets, np.vstack(space.comm.allgather(nodes)))
    matrix = PETSc.Mat().createDense(((len(rows), None), (len(nodes), None)), comm=space.comm)
    matrix.setUp()
    matrix.getDenseArray()[:] = rows
    matrix.assemble()
    return matrix.convert("aij")


def expected(dense, seen, values, sd):
    """The mean and the sd at `POINTS` for the prior A0⁻², if `seen` maps modes to readings."""
    root = 1 / dense.eigenvalues
    stacked = np.vstack([seen * root / np.reshape(sd, (-1, 1)), np.eye(len(root))])
    Q, R = np.linalg.qr(stacked)
    spread = dense.readings(POINTS) * root @ np.linalg.inv(R)
    return spread @ (Q[: len(values)].T @ (values / sd)), np.linalg.norm(spread, axis=1)


def check(posterior, mean, sd):
    found = posterior.at(POINTS)
    assert relative_error(found.mean, mean) < 2e-6
    assert found.sd == pytest.approx(sd, 1e-5)


@pytest.mark.parametrize("sd", [1e-2, 1e-6])
@pytest.mark.parametrize("count", [50, 5000])
@pytest.mark.parametrize("kind", [pytest.param("PETSc", marks=pytest.mark.parallel), "SciPy"])
def test_a_matrix_as_the_observation(square, kind, count, sd):
    rng, space = np.random.default_rng(0), square.space
    targets = rng.uniform(size=(count, 2))
    seen = blur(targets, square.nodes) @ square.modes
    values = seen @ (rng.normal(size=len(square.free)) / square.eigenvalues)
    values += sd * rng.normal(size=count)
    if kind == "PETSc":
        matrix = petsc_blur(space, np.array_split(targets, space.comm.size)[space.comm.rank])
    else:
        G = blur(targets, own_nodes(space))
        # Like a solver of DOLFINx, the adjoint returns the same array every time.
        out = np.empty(G.shape[1])
        matrix = LinearOperator(G.shape, lambda x: G @ x, lambda y: np.matmul(y, G, out=out))
    for solver in (None,) if count == 50 else (None, "general"):
        problem = bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2), solver=solver)
        posterior = problem.condition(bf.Observations(space, matrix, values, sd))
        assert posterior.solver == (solver or "low-rank")
        assert posterior.iterations <= 40
        check(posterior, *expected(square, seen, values, sd))


@pytest.mark.parallel
@pytest.mark.parametrize("field", [False, True])
def test_a_matrix_as_the_forward_model_onto_another_space(square, field):
    coarse, rng = Dense("triangle", 5, 2), np.random.default_rng(1)
    forward = petsc_blur(square.space, own_nodes(coarse.space))
    prior = bf.Gaussian(square.space.laplacian() ** -2)
    problem = bf.InverseProblem(forward=forward, state_space=coarse.space, prior=prior)
    nodes = coarse.all_nodes[:, :2]
    states = blur(nodes, square.nodes) @ square.modes
    if field:
        root = np.linalg.cholesky(coarse.whole_mass).T
        seen, values = root @ states, root @ data_field(coarse.all_nodes.T)
        posterior = problem.condition(data_field, n=1e6)
    else:
        seen, values = states[::3], rng.normal(size=len(nodes[::3])) / 100
        posterior = problem.condition(bf.Sensors(coarse.space, nodes[::3], values, 1e-3))
    check(posterior, *expected(square, seen, values, 1e-3))
    assert posterior.state.function_space == coarse.space.V


@pytest.mark.parallel
def test_a_pde_of_higher_degree_than_the_unknown():
    """For u = 1 the state x(1 − x)/2 is in the quadratic space, and u in the linear one."""
    interval = box("interval", 8)
    linear, quadratic = bf.Space(interval), bf.Space(interval, 2)
    prior = bf.matern(linear, range=0.5, smoothness=1.5)
    problem = bf.InverseProblem(A=quadratic.laplacian(), prior=prior)
    x = np.linspace(0.03, 0.97, 40)[:, None]
    state = (x * (1 - x) / 2).ravel()
    assert bf.evaluate(problem.forward(1.0), x) == pytest.approx(state, 1e-9)
    posterior = problem.condition(bf.Sensors(quadratic, x, state, 1e-9))
    assert bf.evaluate(posterior.mean, x) == pytest.approx(1, abs=1e-6)


@pytest.mark.parallel
def test_lists_and_conditioning_in_steps(square):
    space, model = square.space, Model(square, sensors=30)
    problem, sd = model.problem(), np.repeat([1e-3, 1e-4], [10, 20])
    first, second = (
        bf.Sensors(space, model.points[part], model.readings[part], sd[part])
        for part in (slice(10), slice(10, None))
    )
    seen = model.observe @ model.forward
    for posterior in (
        problem.condition([first, second]),
        problem.condition(first).condition(second),
        problem.condition([]).condition([second]).condition(first),
    ):
        check(posterior, *expected(square, seen, model.readings, sd))

    values = np.concatenate([model.readings, square.coefficients(data_field)])
    sd = np.concatenate([sd, np.full(len(square.free), 1e-4)])
    for posterior in (
        problem.condition([first, data_field, second], n=1e8),
        problem.condition(data_field, n=1e8).condition([first, second]),
    ):
        check(posterior, *expected(square, np.vstack([seen, model.forward]), values, sd))


@pytest.mark.parallel
def test_a_list_is_simulated_with_independent_errors(square):
    problem, sensors = Model(square).problem(), bf.Sensors(square.space, square.nodes, sd=2.0)
    first, second = problem.simulate(0.0, seed=0, sensors=[sensors, sensors])
    assert first.values == pytest.approx(problem.simulate(0.0, seed=0, sensors=sensors).values)
    assert second.values.std() == pytest.approx(2, 0.2)
    assert abs(np.corrcoef(first.values, second.values)[0, 1]) < 0.3


@pytest.mark.parallel
def test_two_fields_are_one_field_of_twice_the_precision(square):
    A0 = square.space.laplacian()
    noise = bf.Gaussian((A0**0.25 + q_field) ** -2)
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2), noise=noise)
    once = problem.condition(data_field, n=2e6).at(POINTS)
    check(problem.condition([data_field, data_field], n=1e6), once.mean, once.sd)


@pytest.mark.parallel
@pytest.mark.parametrize("lumped", [False, True])
def test_a_field_in_a_list_keeps_the_inner_product_of_its_space(lumped):
    model = Model(Dense("triangle", 6, lumped=lumped), lam=1e-7)
    useless = bf.Sensors(model.dense.space, POINTS, [0, 0, 0], sd=1e9)
    posterior = model.problem().condition([data_field, useless], n=1e7)
    rows = model.dense.readings(POINTS)
    check(posterior, rows @ model.mean, model.sd(rows))


@pytest.mark.parallel
def test_a_prior_has_the_interface_of_a_posterior():
    """N(0, A0⁻¹) on an interval is the Brownian bridge, which linear elements get at the nodes."""
    space = bf.Space(mesh.create_unit_interval(MPI.COMM_WORLD, 200))
    prior, x = bf.Gaussian(space.laplacian() ** -1, mean=3.0), np.array([0.1, 0.5, 0.75])
    at = prior.at(x[:, None])
    assert at.mean == pytest.approx(3)
    assert at.sd**2 == pytest.approx(x * (1 - x), 1e-6)
    assert bf.evaluate(prior.std().value, x[:, None]) == pytest.approx(at.sd, 1e-6)
    total = prior.functional(ufl.TestFunction(space.V) * ufl.dx)
    assert (total.mean, total.sd**2) == pytest.approx((3, 1 / 12), 1e-4)
    draws = prior.sample(1000, seed=0).at(x[:, None])
    assert draws.mean(axis=0) == pytest.approx(3, abs=0.06)
    assert draws.std(axis=0) == pytest.approx(at.sd, 0.1)


@pytest.mark.parallel
@pytest.mark.parametrize("lumped", [False, True])
def test_the_trace_without_data_is_exact(lumped):
    dense = Dense("triangle", 12, lumped=lumped)
    problem = bf.InverseProblem(prior=bf.Gaussian(dense.space.laplacian() ** -1.7))
    trace = problem.condition([], tau=3.0).trace()
    assert trace.exact
    assert trace.value == pytest.approx(9 * np.sum(dense.eigenvalues**-1.7), 1e-6)


REFUSED = {
    "a column for each": lambda s, p: bf.Observations(s, np.ones((3, 5)), [1, 2, 3], 1.0),
    "needs a transpose": lambda s, p: bf.Observations(
        s, LinearOperator((1, s.size), matvec=lambda x: x[:1]), [1], 1.0
    ),
    "must be real": lambda s, p: bf.Observations(s, np.ones((1, s.size)) * 1j, [1], 1.0),
    "NaN or infinity": lambda s, p: bf.InverseProblem(prior=p).condition(
        bf.Observations(s, np.full((1, s.size), np.nan), [1], 1.0)
    ),
    "a row for each": lambda s, p: bf.InverseProblem(prior=p, forward=np.ones((3, s.size))),
    "without lumped mass": lambda s, p: bf.InverseProblem(
        prior=p, A=bf.Space(s.mesh, 1, "lumped").laplacian()
    ),
    "not both": lambda s, p: bf.InverseProblem(prior=p, A=s.laplacian(), forward=np.eye(s.size)),
    "another space": lambda s, p: bf.InverseProblem(prior=p).condition(
        bf.Sensors(bf.Space(fem.functionspace(s.mesh, ("Lagrange", 2))), POINTS, [1, 2, 3], 1.0)
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_input_names_its_cause(square, cause):
    with pytest.raises(bf.InputError, match=cause):
        REFUSED[cause](square.space, bf.Gaussian(square.space.laplacian() ** -2))
