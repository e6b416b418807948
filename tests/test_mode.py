"""The search for the mode, against SciPy's optimiser on a dense model."""

import numpy as np
import pytest
import ufl
from dense import box
from dolfinx import fem
from rod import Reference, Rod, gaussian
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import brentq
from scipy.stats import t
from test_extending import (
    CELLS,
    COUNTS,
    VARIANCES,
    Counts,
    EveryNode,
    Exponential,
    IndependentNodes,
    X,
    scale,
)

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

POINTS = np.random.default_rng(0).uniform(0.02, 0.98, (12, 1))
NORMALS = np.random.default_rng(1).standard_normal(12)


@pytest.fixture(scope="module")
def rod():
    return Rod()


def readings(rod, sd):
    return np.interp(POINTS[:, 0], rod.x, rod.state(rod.truth)) + sd * NORMALS


def check(rod, posterior, rows, misfit, covariates=None):
    near = rod.at_nodes(posterior.mean), posterior.coefficients.mean
    expected = Reference(rod, rows, misfit, near, covariates)
    assert expected.distance < 1e-3 and posterior.mode.error < 1e-3
    assert rod.at_nodes(posterior.std().value) == pytest.approx(expected.sd, 1e-3)
    return expected


def by_sensors(rod, sd, **options):
    data = bf.Sensors(rod.space, POINTS, readings(rod, sd), sd)
    return rod.problem(**options).condition(data, check=False)


@pytest.mark.parametrize("sd", [1e-1, 1e-3, 1e-6])
def test_steps_grow_little_as_the_noise_falls(rod, sd):
    posterior = by_sensors(rod, sd)
    check(rod, posterior, rod.hats(POINTS), gaussian(readings(rod, sd), np.eye(12) / sd**2))
    assert posterior.mode.steps <= 10


def test_steps_do_not_grow_with_the_mesh():
    coarse, fine = (by_sensors(Rod(cells), 1e-3).mode.steps for cells in (5000, 40_000))
    assert fine <= coarse + 1


@pytest.mark.parametrize("solver", [pytest.param(None, marks=pytest.mark.parallel), "general"])
def test_a_trend_and_correlated_errors(rod, solver):
    covariates = np.hstack([POINTS**0, POINTS**2])
    correlation = np.exp(-abs(POINTS - POINTS.T) / 0.05)
    values = readings(rod, 1e-3) + covariates @ [30.0, -2.0]
    data = bf.Sensors(
        rod.space, POINTS, values, 1e-3, covariates=covariates, correlation=correlation
    )
    posterior = rod.problem(solver=solver).condition(data, check=False)
    misfit = gaussian(values, np.linalg.inv(correlation) * 1e6)
    check(rod, posterior, rod.hats(POINTS), misfit, covariates)


@pytest.mark.parametrize("sd", [1e-2, 1e-5])
def test_a_level_set(sd):
    rod = Rod(kind="level set")
    posterior = by_sensors(rod, sd)
    check(rod, posterior, rod.hats(POINTS), gaussian(readings(rod, sd), np.eye(12) / sd**2))
    assert posterior.mode.steps <= 40


@pytest.mark.parametrize("dof", [1.0, 4.0])
def test_student_errors_with_outliers(rod, dof):
    points = np.linspace(0.02, 0.98, 60)[:, None]
    rows, student = rod.hats(points), bf.Student(1e-3, dof)
    values = rows @ rod.state(rod.truth) + 1e-3 * np.random.default_rng(2).standard_t(dof, 60)
    values[::7] += 0.5
    data = bf.Sensors(rod.space, points, values, likelihood=student)
    posterior = rod.problem().condition(data, check=False)

    def misfit(predicted):
        squares = dof * 1e-6 + (predicted - values) ** 2
        slopes = (dof + 1) * (predicted - values) / squares
        return (
            (dof + 1) * np.log(squares).sum() / 2,
            slopes,
            np.diag(student.weights(values, predicted)),
        )

    check(rod, posterior, rows, misfit)
    assert abs(rod.at_nodes(posterior.state) - rod.state(rod.truth)).max() < 5e-3
    assert posterior.mode.steps <= 40


@pytest.mark.parametrize(
    "dropout", [pytest.param(0.0, marks=pytest.mark.parallel), -9999.0, 9.97e36]
)
def test_student_errors_discount_a_dropout_and_not_the_readings_far_from_the_prior(rod, dropout):
    problem = bf.InverseProblem(prior=bf.matern(rod.space, range=0.5, smoothness=1.5))
    groups = np.hstack([POINTS < 0.7, POINTS >= 0.7]).astype(float)
    good = groups @ [3.0, 1e4] + np.sin(3 * POINTS[:, 0]) + 0.1 * NORMALS
    is_lost = POINTS[:, 0] == POINTS.max()
    found, expected = (
        problem.condition(
            bf.Sensors(
                rod.space, POINTS[x], y[x], likelihood=bf.Student(0.1), covariates=groups[x]
            ),
            check=False,
        )
        for x, y in ((slice(None), np.where(is_lost, dropout, good)), (~is_lost, good))
    )
    assert found.coefficients.mean == pytest.approx(expected.coefficients.mean, abs=0.01)
    assert found.coefficients.mean == pytest.approx([3, 1e4], abs=2)


@pytest.mark.parametrize("values, scale", [([6.0], 1e-3), ([9.0], 0.1), ([-1.0, 1.0], 0.05)])
def test_student_errors_lead_to_the_highest_mode_of_one_number(rod, values, scale):
    space = bf.scalar_space(rod.space)
    data = bf.Sensors(space, [[0.5]] * len(values), values, likelihood=bf.Student(scale))
    posterior = bf.InverseProblem(prior=bf.independent(space, 1.0)).condition(data, check=False)
    grid = np.linspace(0, 10, 100_001)
    log_density = t.logpdf(np.c_[values], 4, grid, scale).sum(axis=0) - grid**2 / 2
    assert abs(space.values(posterior.mean)) == pytest.approx(grid[log_density.argmax()], abs=2e-3)


@pytest.mark.parallel
def test_a_model_on_which_u_has_no_effect_is_refused(rod):
    z, u, v = fem.Function(rod.space.V), fem.Function(rod.space.V), ufl.TestFunction(rod.space.V)
    level = bf.Prescribed(350.0)
    still = bf.PDE(ufl.exp(u) * z.dx(0) * v.dx(0) * ufl.dx, state=z, unknown=u, bcs=[level])
    data = bf.Sensors(rod.space, POINTS, 350 + NORMALS, 1.0)
    with pytest.raises(bf.InputError, match="no effect on the readings"):
        bf.InverseProblem(forward=still, prior=rod.prior).condition(data)
    # Data that say next to nothing, or a prior that allows next to nothing, are no fault.
    for sd, tau in ((1e8, 1.0), (1.0, 1e-14)):
        data = bf.Sensors(rod.space, POINTS, NORMALS, sd)
        assert rod.problem().condition(data, tau=tau, check=False).mode.steps == 0


def test_a_start_near_the_mode_saves_steps(rod):
    data, problem = bf.Sensors(rod.space, POINTS, readings(rod, 1e-4), 1e-4), rod.problem()
    earlier, cold = (problem.condition(data, tau=tau, check=False) for tau in (1.05, 1.0))
    warm = problem.condition(data, start=earlier, check=False)
    assert warm.mode.steps <= cold.mode.steps - 3
    assert rod.at_nodes(warm.mean) == pytest.approx(rod.at_nodes(cold.mean), abs=1e-3)
    # The equation has no solution at this start, so the search begins at the prior mean.
    assert problem.condition(data, start=1e4, check=False).mode.steps == cold.mode.steps


@pytest.fixture(scope="module")
def nodes():
    return bf.Space(box("interval", CELLS, warp=lambda x: x), 1, "lumped")


class Bounded(Exponential):
    """It has no solution where u exceeds a limit."""

    def __init__(self, space, limit):
        super().__init__(space)
        self.limit, self.failures = limit, 0

    def state(self, u, options):
        if self.domain.comm.allreduce(int((u.x.array > self.limit).any())):
            self.failures += 1
            raise bf.ConvergenceError("past the limit")
        return super().state(u, options)


@pytest.mark.parallel
def test_the_search_survives_failed_solves(nodes):
    data = bf.Observations(nodes, EveryNode(nodes), 20 + 10 * X, sd=0.5)
    prior, forward = IndependentNodes(nodes, scale), Bounded(nodes, 4.0)
    posterior = bf.InverseProblem(forward=forward, prior=prior).condition(data, check=False)
    modes = [
        brentq(lambda u, y, v: 4 * (np.exp(u) - y) * np.exp(u) + u / v, 0, 5, args=each)
        for each in zip(data.values, VARIANCES, strict=True)
    ]
    assert forward.failures and posterior.at(X[:, None]).mean == pytest.approx(modes, 1e-5)


def test_the_search_raises_if_the_mode_lies_where_the_model_has_no_solution(nodes):
    data = bf.Observations(nodes, EveryNode(nodes), 20 + 10 * X, sd=0.5)
    prior = IndependentNodes(nodes, scale)
    with pytest.raises(bf.ConvergenceError, match="mode"):
        bf.InverseProblem(forward=Bounded(nodes, 2.0), prior=prior).condition(data)


def test_a_search_that_stalls_says_so(nodes):
    class Rounded(Exponential):
        is_verified = True

        def state(self, u, options):
            found = super().state(u, options)
            found.x.array[:] = found.x.array.astype(np.float32)
            return found

    problem = bf.InverseProblem(forward=Rounded(nodes), prior=IndependentNodes(nodes, scale))
    with pytest.warns(bf.ModelWarning, match="stalled about 0.0"):
        problem.condition(bf.Observations(nodes, EveryNode(nodes), np.e + X, sd=1e-5), check=False)
    with pytest.raises(bf.ConvergenceError, match="mode"):
        problem.condition(bf.Observations(nodes, EveryNode(nodes), np.e + X, sd=1e-8), check=False)


def test_the_search_leaves_a_prior_mean_at_which_the_model_is_flat(nodes):
    class Square(Exponential):
        is_verified = True

        def state(self, u, options):
            self.result.x.array[:] = u.x.array**2
            return self.result

        def linearise(self, u, options):
            slopes = 2 * self.domain.vector(u, "u")
            return bf.LinearMap(lambda vectors: slopes * vectors, lambda duals: slopes * duals)

    problem = bf.InverseProblem(forward=Square(nodes), prior=IndependentNodes(nodes, scale))
    data = bf.Observations(nodes, EveryNode(nodes), 2 + X, sd=0.1)
    modes = problem.condition(data, check=False).at(X[:, None]).mean
    assert modes**2 == pytest.approx(2 + X - 0.005 / VARIANCES, 1e-4)


def test_a_start_serves_where_the_data_are_impossible_at_the_prior_mean(nodes):
    problem = bf.InverseProblem(prior=IndependentNodes(nodes, scale))
    data = bf.Observations(nodes, EveryNode(nodes), COUNTS, likelihood=Counts())
    with pytest.raises(bf.InputError, match="give a `start`"):
        problem.condition(data)
    modes = problem.condition(data, start=50.0, check=False).at(X[:, None]).mean
    assert modes == pytest.approx(
        np.sqrt(VARIANCES**2 / 4 + VARIANCES * COUNTS) - VARIANCES / 2, 1e-3
    )


@pytest.mark.parametrize("exposure", [1e-3, 1.0, 1e9])
def test_counts_with_a_mesh_free_prior_and_a_trend(exposure):
    generator = np.random.default_rng(3)
    points = generator.uniform(size=(40, 1))
    space = bf.MeshFreeSpace(bf.Space(box("interval", 8), 1), points)
    rates = np.exp(8 + np.sin(6 * points[:, 0]))
    counts = generator.poisson(exposure * rates / max(exposure**0.5, 1)).astype(float)
    data = bf.Sensors(
        space, points, counts, likelihood=bf.Poisson(exposure), covariates=np.ones((40, 1))
    )
    prior = bf.matern(space, range=0.4, smoothness=0.5)
    posterior = bf.InverseProblem(prior=prior).condition(data, check=False)
    u, covariance = posterior.at(points).mean, np.exp(-abs(points - points.T) * 2 / 0.4)
    expected = exposure * np.exp(u + posterior.coefficients.mean[0])
    gradient = np.append(expected - counts + np.linalg.solve(covariance, u), sum(expected - counts))
    J = np.hstack([np.eye(40), np.ones((40, 1))])
    hessian = J.T * expected @ J + np.pad(np.linalg.inv(covariance), (0, 1))
    assert gradient @ np.linalg.solve(hessian, gradient) < 1e-6
    assert posterior.mode.steps <= 6


@pytest.mark.parametrize("count", [60, 3100])
def test_steps_that_krige_only_the_counted_points_lead_to_the_mode_everywhere(count):
    generator = np.random.default_rng(4)
    points, others = generator.uniform(size=(count, 1)), generator.uniform(size=(30, 1))
    space = bf.MeshFreeSpace(bf.Space(box("interval", 8), 1), np.vstack([points, others]))
    counts = generator.poisson(np.exp(np.sin(6 * points[:, 0])))
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.4, smoothness=0.5))
    data = bf.Sensors(space, points, counts, likelihood=bf.Poisson())
    found = problem.condition(data, check=False).at(np.vstack([points, others]))
    # At the mode, a further Newton step by dense matrices moves nothing.
    covariance = np.exp(-abs(np.vstack([points, others]) - points.T) * 2 / 0.4)
    rates = np.exp(found.mean[:count])
    stand_ins = found.mean[:count] + counts / rates - 1
    factor = cho_factor(covariance[:count] + np.diag(1 / rates))
    step = covariance @ cho_solve(factor, stand_ins) - found.mean
    assert np.abs(step / found.sd).max() < 0.02


def test_an_outlier_among_mesh_free_readings_with_student_errors_is_found():
    generator = np.random.default_rng(4)
    points = generator.uniform(size=(600, 1))
    space = bf.MeshFreeSpace(bf.Space(box("interval", 8), 1), points)
    truth = np.sin(6 * points[:, 0])
    values = truth + generator.normal(0, 0.05, 600) + 3 * (np.arange(600) == 7)
    data = bf.Sensors(space, points, values, likelihood=bf.Student(scale=0.05))
    found = bf.outliers(bf.InverseProblem(prior=bf.matern(space, range=1.0, smoothness=2)), data)
    assert list(found.indices) == [7]
    assert found.predictions == pytest.approx(truth[7], abs=0.05)
