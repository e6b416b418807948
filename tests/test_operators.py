"""Powers of operators, random fields, and what is refused."""

import numpy as np
import pytest
import ufl
from dense import Dense, box, relative_error
from dolfinx import fem
from models import q_field
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.linalg import rational
from bayes_fem.linalg.options import SolverOptions


@pytest.fixture(scope="module")
def graded():
    dense = Dense("interval", 200, warp=lambda x: x**2.6)
    assert dense.eigenvalues[-1] / dense.eigenvalues[0] > 1e10
    return dense


@pytest.fixture(scope="module")
def square():
    return Dense("triangle", 7, 2)


def applied(dense, operator, field, options):
    vector = operator.space.vector(field, "f")
    image = operator.action(options)(vector)
    return (bf.evaluate(operator.space.function(x, "f"), dense.nodes) for x in (vector, image))


def rough(x):
    return np.sin(200 * x[0] ** 0.3) + 1


@pytest.mark.parametrize("rtol", [1e-3, 1e-8])
@pytest.mark.parametrize("power", [-2.001, -2, -1.999, -0.9, -0.5, -0.01, 0.25, 0.9, 1.3])
@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_powers_on_a_spectrum_of_ten_decades(graded, power, rtol, method):
    A0 = graded.space.laplacian()
    white = bf.Gaussian(graded.space.identity()).sample(1, seed=0)[0]
    given, image = applied(graded, A0**power, white, SolverOptions(rtol, method))
    given, image = (graded.modes.T @ graded.mass @ nodal for nodal in (given, image))
    expected = graded.eigenvalues**power * given
    assert relative_error(image, expected) < rtol


@pytest.mark.parallel
@pytest.mark.parametrize(("power", "outer"), [(1, -0.6), (1, 1.5), (0.25, -2), (0.7, 1), (1.6, -1)])
def test_operators_with_a_field(square, power, outer):
    operator = (square.space.laplacian() ** power + q_field) ** outer
    given, image = applied(square, operator, rough, SolverOptions(1e-8))
    given, image = (square.modes.T @ square.mass @ nodal for nodal in (given, image))
    assert relative_error(image, square.operator(power, q_field, outer) @ given) < 1e-8


@pytest.mark.parametrize(
    "shape", [("interval", 50, 3), ("quadrilateral", 9, 1, True), ("tetrahedron", 3, 2)]
)
def test_the_bounds_enclose_the_spectrum_closely(shape):
    dense = Dense(*shape)
    pencil, eigenvalues = dense.space.laplacian().laplacian.pencil, dense.eigenvalues
    assert eigenvalues[0] / 5 < pencil.lowest < eigenvalues[0]
    assert eigenvalues[-1] < pencil.highest < 20 * eigenvalues[-1]


@pytest.mark.parametrize(
    ("power", "q", "outer"), [(0, 0.0, 1), (-1.3, 0.0, 1), (0.25, q_field, -2)]
)
def test_draws_have_the_right_covariance(power, q, outer):
    dense, count = Dense("triangle", 3, 2), 4000
    covariance = dense.space.laplacian() ** power
    covariance = (covariance + q) ** outer if q else covariance
    values = bf.Gaussian(covariance).sample(count, seed=3).at(dense.nodes)
    white = (
        values
        @ dense.mass
        @ dense.modes
        @ np.linalg.inv(np.linalg.cholesky(dense.operator(power, q, outer))).T
    )
    scores = (white.T @ white / count - np.eye(len(dense.free))) * np.sqrt(count)
    assert np.abs(scores).max() < 5
    assert scores.std() == pytest.approx(1, abs=0.15)


@pytest.mark.parallel
@pytest.mark.parametrize(("cell", "degree"), [("interval", 1), ("triangle", 3), ("hexahedron", 2)])
def test_one_seed_gives_one_field_on_any_number_of_ranks(cell, degree):
    def drawn(comm, seed):
        space = bf.Space(box(cell, 4, comm, warp=lambda x: x), degree)
        points = np.random.default_rng(0).uniform(size=(30, space.dimension))
        A0 = space.laplacian()
        problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-1.7))
        noise = bf.evaluate(problem.simulate(0.0, n=1, seed=seed), points)
        return np.array([noise, *problem.sample_prior(2, seed).at(points)])

    together = drawn(MPI.COMM_WORLD, 5)
    for mine, alone in zip(together, drawn(MPI.COMM_SELF, 5), strict=True):
        assert relative_error(mine, alone) < 1e-7
    assert relative_error(together, drawn(MPI.COMM_SELF, 6)) > 0.3


def model(space, **changes):
    A0 = space.laplacian()
    return bf.InverseProblem(**{"A": A0, "prior": bf.Gaussian(A0**-2), **changes})


def other_function():
    return fem.Function(fem.functionspace(box("triangle", 3), ("Lagrange", 1)))


REFUSED = {
    "no prior on L²": lambda s: model(s, prior=bf.Gaussian(s.laplacian() ** -1)),
    "not the precision": lambda s: bf.Gaussian(s.laplacian() ** 2),
    "negative power": lambda s: model(s, A=s.laplacian() ** -1),
    "is negative": lambda s: model(s, A=s.laplacian() + (lambda x: 1 - 1.1 * x[0] * x[1])),
    "falls to": lambda s: model(s, A=s.laplacian() + (ufl.SpatialCoordinate(s.mesh)[0] - 0.5)),
    "is nan at": lambda s: s.laplacian() + (lambda x: np.where(x[0] + x[1] > 1.9, np.nan, 1)),
    "one real number": lambda s: s.laplacian() + (lambda x: x),
    "finite number": lambda s: s.laplacian() + np.inf,
    "past the limit": lambda s: model(s, A=s.laplacian() ** 1e9),
    "another mesh": lambda s: model(s).condition(other_function(), n=1),
    "not ndarray": lambda s: model(s).condition(np.ones(4), n=1),
    "scalar field": lambda s: model(s).condition(ufl.SpatialCoordinate(s.mesh), n=1),
    "n must be": lambda s: model(s).condition(1.0, n=-1),
    "tau must be": lambda s: model(s).condition(1.0, n=1, tau=np.nan),
    "is missing": lambda s: model(s).condition(1.0),
    "seed must be": lambda s: model(s).simulate(1.0, n=1, seed=-1),
    "rtol must be": lambda s: model(s, rtol=0),
    "no interior node": lambda s: bf.Space(box("interval", 1, MPI.COMM_SELF)).laplacian(),
    "degree must be": lambda s: bf.Space(s.mesh, 4),
    "lumped mass needs": lambda s: bf.Space(s.mesh, 2, "lumped"),
    "continuous Lagrange": lambda s: bf.Space(fem.functionspace(s.mesh, ("DG", 1))),
    "8 GB a rank": lambda s: model(s).sample_prior(10**9),
}


@pytest.mark.parallel
@pytest.mark.parametrize("cause", REFUSED)
def test_bad_input_names_its_cause_on_every_rank(square, cause):
    with pytest.raises(bf.InputError, match=cause):
        REFUSED[cause](square.space)


def test_a_model_outside_the_theory_is_solved_and_told_so(square):
    with pytest.warns(bf.ModelWarning, match="no rate"):
        posterior = model(square.space, A=None).condition(1.0, n=1e6)
    assert bf.evaluate(posterior.mean, [[0.5, 0.5]]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("degree", [1, 2])
def test_partial_fractions_match_a_polynomial_whose_poles_are_at_infinity(degree):
    x = rational.sample_points(10.0, 700.0)
    fractions = rational.fit(x, (x[None] + 3) ** degree, np.full((1, len(x)), 1e-9 * 700**degree))
    between = np.linspace(10, 700, 1000)
    assert fractions(between)[0] == pytest.approx((between + 3) ** degree, abs=2e-9 * 700**degree)
