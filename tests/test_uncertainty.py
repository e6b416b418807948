"""Samples, variances, traces and evidence against dense formulas."""

import numpy as np
import pytest
import ufl
from dense import Dense, box, relative_error
from models import Model, data_field, q_field, r_field
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior import determinant
from bayes_fem.posterior.covariance import Covariance

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")

KINDS = {
    "example 1": {},
    "odd alpha": {"alpha": 3},
    "sensors": {"sensors": 25},
    "example 2": {"noise_power": 0.25, "r": r_field},
    "fractional sensors": {"power": 0.875, "alpha": 1.75, "sensors": 25},
}


@pytest.fixture(scope="module")
def small():
    return Dense("triangle", 9)


@pytest.fixture(scope="module")
def square():
    return Dense("triangle", 26)


def bump(x):
    return 16 * x[0] * (1 - x[0]) * x[1] * (1 - x[1]) * np.cos(4 * x[0])


@pytest.mark.parametrize("lam", [1e-6, 1e-14])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_quantities(small, kind, lam):
    model = Model(small, lam=lam, **KINDS[kind])
    posterior, n = model.posterior(), 1 / lam
    points = model.points[:4] if model.sensors else np.array([[0.3, 0.4], [0.01, 0.9]])
    for of in ("u", "state"):
        sd = posterior.std(of=of)
        assert sd.exact
        assert small.space.norm(sd.error) == 0
        assert bf.evaluate(sd.value, small.nodes) == pytest.approx(
            model.sd(small.modes, of), 1e-5, 0
        )
        expected = model.sd(small.readings(points), of)
        assert posterior.at(points, of=of).sd == pytest.approx(expected, 1e-6, 0)
    C = model.root @ model.root.T
    image = small.of(posterior.covariance(bump))
    assert relative_error(image, C @ small.coefficients(bump)) < 1e-6

    parts = posterior.spc(bump)
    bias = -C @ small.operator(model.alpha) @ small.coefficients(bump)
    noise = n * np.sum((model.observe @ model.forward @ model.root @ model.root.T) ** 2)
    assert parts.spread.exact
    found = parts.bias_squared, parts.noise_variance.value, parts.spread.value
    assert found == pytest.approx((bias @ bias, noise, np.trace(C)), 1e-5, 0)
    assert posterior.trace().value == pytest.approx(np.trace(C), 1e-6, 0)

    seen = model.observe @ model.forward @ small.coefficients(bump)
    assert posterior.potential(bump) == pytest.approx(n * seen @ (seen / 2 - model.y), 1e-8)
    log_z = n / 2 * model.mean @ model.B @ model.mean - model.log_determinant / 2
    assert posterior.log_normaliser().value == pytest.approx(log_z, 1e-8)
    if model.sensors:
        left, gains, _ = model.svd
        variances = gains**2 + lam
        evidence = -((left.T @ model.y) ** 2 / variances + np.log(2 * np.pi * variances)).sum() / 2
        assert posterior.log_evidence().value == pytest.approx(evidence, 1e-7)


@pytest.mark.parallel
@pytest.mark.parametrize("sensors", [0, 60])
@pytest.mark.parametrize("short_of_memory", [False, True])
def test_selected_inversion_over_many_fronts(square, sensors, short_of_memory):
    model = Model(square, lam=1e-14, sensors=sensors)
    posterior = model.posterior(memory=0.012 if short_of_memory else None)
    sd, trace = posterior.std(), posterior.trace()
    assert sd.exact
    assert trace.exact
    assert bf.evaluate(sd.value, square.nodes) == pytest.approx(model.sd(square.modes), 1e-8)
    assert trace.value == pytest.approx(np.sum(model.root**2), 1e-8, 0)


@pytest.mark.parallel
def test_a_determinant_from_distributed_factors():
    model = Model(Dense("triangle", 30), lam=1e-9)
    found = determinant.log_determinant(model.posterior().equations, SolverOptions(), 0.01, 0)
    assert found.exact
    assert found.value == pytest.approx(model.log_determinant, 1e-9)


def test_constant_coefficients_give_an_exact_fractional_sd(square):
    model = Model(square, lam=1e-8, power=0.8, q=5.0, alpha=1.6, noise_power=0.2, r=1.0)
    for of in ("u", "state"):
        sd = model.posterior().std(of=of)
        assert sd.exact
        assert bf.evaluate(sd.value, square.nodes) == pytest.approx(
            model.sd(square.modes, of), 1e-5, 0
        )


@pytest.mark.parametrize("kind", ["example 2", "fractional sensors"])
def test_the_error_of_an_estimated_sd_is_honest(square, kind):
    model = Model(square, lam=1e-13, **KINDS[kind])
    sd = model.posterior().std(rtol=0.05)
    values, errors = (bf.evaluate(field, square.nodes) for field in (sd.value, sd.error))
    assert not sd.exact
    assert (errors <= 0.05001 * values).all()
    scores = (values - model.sd(square.modes)) / errors
    assert np.sqrt(np.mean(scores**2)) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("lam", "rtol"), [(1e-8, 0.005), (1e-14, 0.01)])
def test_the_error_of_a_trace_is_honest_over_many_seeds(square, lam, rtol):
    model = Model(square, lam=lam)
    equations, options = model.posterior().equations, SolverOptions().for_solves(1000)
    covariance = Covariance(equations, 1 / lam, options)
    estimates = [covariance.estimated_trace(rtol, seed) for seed in range(40)]
    assert all(0 < each.error <= rtol * each.value for each in estimates)
    scores = np.array([(each.value - np.sum(model.root**2)) / each.error for each in estimates])
    assert abs(scores.mean()) < 0.5
    assert scores.std() == pytest.approx(1, abs=0.3)


@pytest.mark.parallel
@pytest.mark.parametrize("sensors", [0, 40])
def test_the_low_modes_leave_few_probes_for_a_trace(sensors, monkeypatch):
    space, probes, respond = bf.Space(box("triangle", 60)), [], Covariance.respond
    A0, points = space.laplacian(), np.random.default_rng(0).uniform(size=(sensors, 2))
    problem = bf.InverseProblem(A=A0 + q_field, prior=bf.Gaussian(A0**-2))
    data = bf.Sensors(space, points, points[:, 0]) if sensors else data_field
    posterior = problem.condition(data, n=1e6 if sensors else 1e8)
    exact = posterior.trace()
    assert exact.exact
    monkeypatch.setattr(
        Covariance, "respond", lambda self, duals: probes.extend(duals) or respond(self, duals)
    )
    options = SolverOptions(method="iterative")
    found = Covariance(posterior.equations, posterior.n, options).estimated_trace(0.01, 0)
    assert 0 < found.error <= 0.01 * found.value
    assert found.value == pytest.approx(exact.value, abs=3 * found.error)
    # Plain probes would be some hundreds.
    assert len(probes) < 30


@pytest.mark.parametrize("sensors", [0, 300])
def test_a_determinant_by_quadrature(square, sensors):
    model = Model(square, lam=1e-11, sensors=sensors)
    posterior = model.posterior()
    found = determinant.IntegratedDeterminant(posterior.equations, SolverOptions(), 0, 0.01)(
        np.log(1e-11)
    )
    assert found.error < 0.01 * found.value
    assert found.value == pytest.approx(model.log_determinant, abs=3 * found.error)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_have_the_posterior_distribution(kind):
    dense, count = Dense("triangle", 5), 2000
    model = Model(dense, lam=1e-8, **KINDS[kind])
    values = model.posterior().sample(count, seed=1).at(dense.nodes)
    white = np.linalg.solve(model.root, (values @ dense.mass @ dense.modes - model.mean).T)
    assert np.abs(white.mean(axis=1)).max() * np.sqrt(count) < 4
    scores = (white @ white.T / count - np.eye(len(white))) * np.sqrt(count)
    assert np.abs(scores).max() < 5
    assert scores.std() == pytest.approx(1, abs=0.2)


@pytest.mark.parallel
@pytest.mark.parametrize("power", [1, 0.8])
@pytest.mark.parametrize("with_sensors", [False, True])
def test_samples_depend_on_the_seed_alone(power, with_sensors):
    points = np.random.default_rng(0).uniform(size=(9, 2))

    def posterior(comm):
        space = bf.Space(box("triangle", 8, comm))
        A0 = space.laplacian()
        data = bf.Sensors(space, points, points[:, 0] / 50) if with_sensors else data_field
        problem = bf.InverseProblem(A=A0**power + q_field, prior=bf.Gaussian(A0**-2))
        return problem.condition(data, n=1e6)

    alone = posterior(MPI.COMM_SELF).sample(5, seed=2)
    together = posterior(MPI.COMM_WORLD).sample(2, seed=2, first=3)
    assert relative_error(together.at(points), alone[3:].at(points)) < 1e-5
    assert bf.evaluate(together[-1], points) == pytest.approx(together.at(points)[1])


def test_intervals_cover_truths_from_the_prior():
    space, count, point = bf.Space(box("interval", 40)), 400, [0.37]
    A0 = space.laplacian()
    problem = bf.InverseProblem(A=A0 + 5, prior=bf.Gaussian(A0**-2))
    covered = 0
    for seed, truth in enumerate(problem.sample_prior(count, tau=2.0)):
        data = problem.simulate(truth, n=1e6, seed=seed)
        lower, upper = problem.condition(data, n=1e6, tau=2.0).at(point).interval(0.95)
        covered += lower[0] < bf.evaluate(truth, point)[0] < upper[0]
    assert covered / count == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / count))


@pytest.mark.parallel
def test_functionals_bands_and_exceedance(small):
    model = Model(small, lam=1e-6)
    posterior, x = model.posterior(), ufl.SpatialCoordinate(small.space.mesh)
    weights = small.coefficients(lambda x: x[0])
    total = posterior.functional(x[0] * ufl.TestFunction(small.space.V) * ufl.dx)
    assert (total.mean, total.sd) == pytest.approx(
        (weights @ model.mean, model.sd(weights[None])[0])
    )
    assert total.exceedance(total.interval(0.9)[1]) == pytest.approx(0.05)

    mean, sd = small.modes @ model.mean, model.sd(small.modes)
    lower, upper = (bf.evaluate(end.value, small.nodes) for end in posterior.band(0.95))
    assert upper - mean == pytest.approx(1.959964 * sd)
    assert mean - lower == pytest.approx(1.959964 * sd)
    node = np.argmin(lower)
    above = posterior.exceedance(lower[node]).value
    assert bf.evaluate(above, [small.nodes[node], [0, 0]]) == pytest.approx([0.975, 1])


@pytest.mark.parametrize("kind", ["example 1", "example 2"])
def test_the_hellinger_distance(small, kind):
    model = Model(small, lam=1e-10, **KINDS[kind])
    problem = model.problem()
    first = problem.condition(data_field, n=1e10)
    second = problem.condition(lambda x: data_field(x) + 1e-5 * bump(x), n=1e10)
    load = (model.observe @ model.forward).T @ model.observe @ small.coefficients(bump) * 1e-5
    separation = 1e10 * load @ np.linalg.solve(model.B, load)
    assert first.hellinger(second) == pytest.approx(np.sqrt(1 - np.exp(-separation / 8)), 1e-6)
    assert first.hellinger(first) == 0
    with pytest.raises(bf.InputError, match="same n"):
        first.hellinger(problem.condition(data_field, n=1e9))
