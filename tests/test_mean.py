"""The posterior mean against dense formulas."""

import numpy as np
import pytest
import ufl
from dense import Dense, box, covariance_form_mean, relative_error
from dolfinx import fem, mesh
from models import Model, data_field, q_field, r_field
from mpi4py import MPI
from petsc4py import PETSc

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

ELEMENTS = [
    ("interval", 200, 1, False),
    ("interval", 60, 3, False),
    ("triangle", 20, 1, True),
    ("triangle", 9, 2, False),
    ("triangle", 6, 3, False),
    ("quadrilateral", 18, 1, True),
    ("quadrilateral", 6, 3, False),
    ("tetrahedron", 8, 1, False),
    ("tetrahedron", 3, 3, False),
    ("hexahedron", 4, 2, False),
]


@pytest.fixture(scope="module")
def square():
    return Dense("triangle", 22)


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
def test_every_element_agrees_with_the_covariance_form(element):
    dense = Dense(*element)
    forward, prior = dense.operator(1, q_field, -1), dense.operator(-2)
    y, A0 = dense.coefficients(data_field), dense.space.laplacian()
    for method in ("direct", "iterative"):
        problem = bf.InverseProblem(A=A0 + q_field, prior=bf.Gaussian(A0**-2), method=method)
        posterior = problem.condition(data_field, n=1e10, tau=2.0)
        mean = covariance_form_mean(forward, prior, np.eye(len(y)), 1 / 4e10, y)
        assert relative_error(dense.of(posterior.mean), mean) < 1e-6
        assert relative_error(dense.of(posterior.state), forward @ mean) < 1e-6


@pytest.mark.parallel
@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize("lam", [1e2, 1e-10, 1e-26])
def test_any_noise_level(square, lam, method):
    Model(square, lam=lam).check_mean(method=method)


@pytest.mark.parallel
@pytest.mark.parametrize(("method", "sensors"), [("auto", 0), ("iterative", 0), ("auto", 30)])
def test_a_fractional_model(square, method, sensors):
    noise = {} if sensors else {"noise_power": 0.175, "r": r_field}
    model = Model(square, power=0.875, alpha=1.75, lam=1e-7, sensors=sensors, **noise)
    model.check_mean(method=method)


@pytest.mark.parametrize(
    "changes",
    [
        {"alpha": 3},
        {"power": 2, "q": 0.0},
        {"power": 2},
        {"power": 0, "q": 0.0},
        {"power": 0, "noise_power": 0.3, "r": r_field, "alpha": 2.2},
        {"noise_power": 0, "r": r_field},
        {"noise_power": 1.2, "r": r_field, "power": 1.4, "alpha": 2.5},
        {"outer": 0.6},
        {"outer": 1.5, "alpha": 1.4},
        {"outer": 2},
        {"q": 1e6},
        {"q": lambda x: 1000.0 * (x[0] + 0.3 * x[1] > 0.6)},
        {"q": lambda x: 1000.0 * (x[0] > 0.6), "power": 0.7, "alpha": 1.6},
        {"sensors": 40, "lam": 1e-18},
        {"sensors": 600},
        {"sensors": 8, "power": 0.875, "lam": 1e-7},
        {"sensors": 600, "power": 0.8, "lam": 1e-5},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_models_of_each_kind(square, changes):
    Model(square, **changes).check_mean(method="iterative")


def test_results_vary_continuously_through_a_whole_exponent(square):
    means = [
        square.of(Model(square, alpha=alpha).posterior(rtol=1e-9).mean)
        for alpha in (1.999, 2, 2.001)
    ]
    step = relative_error(means[2], means[1])
    assert 0 < step < 1e-2
    assert relative_error((means[0] + means[2]) / 2, means[1]) < step / 50


@pytest.mark.parallel
@pytest.mark.parametrize("width", [1e-6, 1e6])
@pytest.mark.parametrize("changes", [{}, {"sensors": 20}, {"power": 0.8, "alpha": 1.7}], ids=str)
def test_units_do_not_matter(width, changes):
    means, power, alpha = [], changes.get("power", 1), changes.get("alpha", 2)
    points = np.random.default_rng(0).uniform(size=(20, 2))
    method = "iterative" if power == 1 else "auto"
    for size in (1.0, width):
        space = bf.Space(box("triangle", 16, width=size))
        A0 = space.laplacian()
        A = A0**power + (lambda x, size=size: q_field(x / size) / size ** (2 * power))
        problem = bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-alpha), method=method)
        # With these n and τ, the noise and the draws of u look the same on both boxes.
        n, tau = 1e8 / size ** (4 * power + 2), size ** (1 - alpha)
        sensors = None
        if "sensors" in changes:
            sensors, n = bf.Sensors(space, size * points), 1e6 / size ** (4 * power)
        data = problem.simulate(
            lambda x, size=size: np.sin(3 * x[0] / size), n=n, seed=0, sensors=sensors
        )
        means.append(bf.evaluate(problem.condition(data, n=n, tau=tau).mean, size * points))
    assert relative_error(*means) < 1e-5


def test_q_may_take_any_form(square):
    space, A0 = square.space, square.space.laplacian()
    x = ufl.SpatialCoordinate(space.mesh)

    def mean(A):
        problem = bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-2))
        return square.of(problem.condition(data_field, n=1e8).mean)

    expected = mean(A0 + (lambda x: 3 + 5 * x[0]))
    linear = space.interpolate(3 + 5 * x[0])
    for A in (A0 + (3 + 5 * x[0]), linear + A0, A0 + 3 + 5 * x[0], A0 + 2 * x[0] + (3 + 3 * x[0])):
        assert relative_error(mean(A), expected) < 1e-10
    assert relative_error(mean(A0 + fem.Constant(space.mesh, 4.0)), mean(A0 + 4)) < 1e-10


def test_constant_factors_move_into_tau(square):
    A0 = square.space.laplacian()
    plain = bf.InverseProblem(A=A0 + 1, prior=bf.Gaussian(A0**-2)).condition(
        data_field, n=1e8, tau=2
    )
    scaled = bf.InverseProblem(A=3 * (A0 + 1), prior=bf.Gaussian(36 * A0**-2))
    mean = scaled.condition(data_field, n=1e8).mean
    assert relative_error(square.of(mean), 3 * square.of(plain.mean)) < 1e-9


@pytest.mark.parallel
@pytest.mark.parametrize("sensors", [0, 12])
def test_B_is_the_matrix_of_the_form(square, sensors):
    model = Model(square, lam=1e-6, sensors=sensors)
    B, u = model.posterior().B, square.space.interpolate(lambda x: np.sin(np.pi * x[:2]).prod(0))
    image = square.space.interpolate(0.0)
    B.mult(u.x.petsc_vec, image.x.petsc_vec)
    image.x.scatter_forward()
    expected = square.mass @ square.modes @ model.B @ square.of(u)
    assert relative_error(bf.evaluate(image, square.nodes), expected) < 1e-7


@pytest.mark.parallel
@pytest.mark.parametrize("power", [1, 0.8])
def test_zero_data_give_a_zero_mean(square, power):
    problem = Model(square, power=power).problem(method="iterative")
    assert square.space.norm(problem.condition(0.0, n=1e8).mean) == 0


@pytest.mark.parallel
def test_an_interval_without_ghost_cells_has_only_two_walls():
    domain = mesh.create_unit_interval(MPI.COMM_WORLD, 30, ghost_mode=mesh.GhostMode.none)
    A0 = bf.Space(domain, 2).laplacian()
    state = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-1)).forward(2.0)
    points = np.linspace(0, 1, 7)
    assert bf.evaluate(state, points) == pytest.approx(points * (1 - points), abs=1e-10)


@pytest.mark.parallel
def test_ranks_may_own_no_unknown():
    Model(Dense("interval", 3), sensors=2).check_mean()
    Model(Dense("triangle", 2), power=0.7).check_mean(method="iterative")


@pytest.mark.parallel
@pytest.mark.parametrize("power", [1, 0.8])
def test_an_unconverged_solve_raises(square, power):
    model = Model(square, power=power, lam=1e-8)
    with pytest.raises(bf.ConvergenceError, match="did not converge in 1 iterations"):
        model.posterior(method="iterative", petsc_options={"ksp_max_it": 1})


def test_petsc_options_reach_the_solver_and_leave_no_trace(square):
    model = Model(square)
    model.check_mean(method="iterative", petsc_options={"ksp_type": "lgmres"})
    assert "bayes_fem_ksp_type" not in PETSc.Options()
    for options in ({"ksp_typo": 1}, {"ksp_rtol": 0.1}, {"ksp_type": "none such"}):
        with pytest.raises(bf.InputError, match=next(iter(options))):
            model.posterior(petsc_options=options)
