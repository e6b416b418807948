"""Empirical Bayes and leave-one-out, against dense formulas and public data."""

import json

import basix.ufl
import numpy as np
import pytest
import ufl
from dense import Dense, box
from dolfinx import mesh
from models import Model, data_field, q_field
from mpi4py import MPI
from scipy import sparse, special, stats
from scipy.optimize import minimize, minimize_scalar
from survey import Survey

import bayes_fem as bf
from bayes_fem.learning import marginal_likelihood as methods
from bayes_fem.learning.data import with_precision
from bayes_fem.learning.marginal_likelihood import (
    AveragingMisleads,
    LowRankEvidence,
    marginal_likelihood,
)
from bayes_fem.learning.sampled_spectrum import SampledSpectrum
from bayes_fem.learning.unit_problem import UnitProblem
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.model.batches import orthonormal_basis
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.traces import FIRST_PROBES
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.truth import truth_of_regularity

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
WORLD = MPI.COMM_WORLD


@pytest.fixture(params=[None, "block-factors"], ids=["low rank", "factors"])
def solver(request):
    """Left to itself, a fit to few sensors takes the low-rank solver."""
    return request.param


def maximum(log_density, *start):
    options = {"xatol": 1e-5, "fatol": 1e-9}
    found = minimize(
        lambda x: -log_density(*np.exp(x)), np.log(start), method="Nelder-Mead", options=options
    )
    return np.exp(found.x), -found.fun


def table(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


@pytest.mark.parallel
def test_tau_and_noise_maximise_the_dense_evidence_and_have_its_curvature(solver):
    survey = Survey(own_sd=True, noise=0.003)
    fit = bf.fit(survey.problem.with_options(solver=solver), survey.sensors, n="fit")
    best, largest = maximum(survey.log_evidence, 300, 0.003)
    assert list(fit.values) == ["tau", "noise_factor"]
    assert list(fit.values.values()) == pytest.approx(best, 1e-3)
    assert fit.log_evidence.value == pytest.approx(largest, abs=1e-5)
    assert fit.posterior.log_evidence().value == pytest.approx(largest, abs=1e-5)
    steps = 1e-3 * np.eye(2)
    hessian = [
        [
            sum(
                i * j * survey.log_evidence(*best * np.exp(i * a + j * b))
                for i in (1, -1)
                for j in (1, -1)
            )
            for a in steps
        ]
        for b in steps
    ]
    widths = 1.96 * np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / 4e-6)))
    assert [np.log(high / low) / 2 for low, high in fit.intervals.values()] == pytest.approx(
        widths, 0.01
    )
    assert not fit.notes


def test_either_of_tau_and_noise_can_be_known(solver):
    survey = Survey()
    problem = survey.problem.with_options(solver=solver)
    tau = bf.fit(problem, survey.sensors, n=2e4).values
    noise = bf.fit(problem, survey.sensors, tau=100.0).values
    expected = maximum(lambda x: survey.log_evidence(x, 2e4**-0.5), 300)[0][0]
    assert tau == pytest.approx({"tau": expected}, 1e-3)
    expected = maximum(lambda x: survey.log_evidence(100, x), 0.01)[0][0]
    assert noise == pytest.approx({"noise_sd": expected}, 1e-3)


def test_tau_is_found_from_very_precise_sensors_behind_a_pde():
    space = bf.Space(box("triangle", 12))
    A = space.advection_diffusion(diffusivity=0.1, velocity=[1, 0], walls=bf.Dirichlet(1.0))
    problem = bf.InverseProblem(A=A, prior=bf.matern(space, range=0.5, mean=2.0))
    sensors = bf.Sensors(space, np.random.default_rng(0).uniform(0.1, 0.9, (40, 2)), sd=1e-9)
    data = problem.simulate(problem.sample_prior(1, 0, tau=3.0)[0], seed=0, sensors=sensors)
    fit = bf.fit(problem, data)
    low, high = fit.intervals["tau"]
    assert low < 3 < high
    # Without noise, τ² is estimated as a variance is from 40 independent numbers.
    assert np.log(high / low) == pytest.approx(2 * 1.96 / np.sqrt(2 * 40), 0.01)


def test_other_values_of_tau_and_noise_need_no_solves(monkeypatch):
    survey = Survey(own_sd=True, correlated=True, alpha=1.7)
    evidence = bf.Evidence(survey.problem, survey.sensors)
    monkeypatch.delattr(LowRankSolver, "__init__")
    monkeypatch.delattr(bf.Operator, "action")
    for tau, noise in [(300, 0.01), (1, 1), (1e4, 1e-3)]:
        expected = survey.log_evidence(tau, noise)
        assert evidence(tau=tau, n=noise**-2).value == pytest.approx(expected, 1e-7)


@pytest.mark.parallel
@pytest.mark.parametrize("count", [12, 100], ids=["few", "more than nodes"])
def test_the_later_models_of_a_search_have_the_dense_evidence_too(count):
    survey = Survey(count, own_sd=True, correlated=True, alpha=1.7)
    evidence = LowRankEvidence(UnitProblem(survey.problem, survey.sensors), for_posterior=False)
    for tau, noise in [(300, 0.01), (1e4, 1e-3)]:
        found = evidence.estimate(2 * np.log(noise / tau), -2 * np.log(noise))
        assert found.value == pytest.approx(survey.log_evidence(tau, noise), abs=1e-4)


def test_a_parameter_of_the_pde_is_fitted_with_the_scales(solver):
    survey = Survey(noise=0.001)
    dense, A0 = survey.dense, survey.dense.space.laplacian()
    observe = survey.model.observe

    def model(q):
        return bf.InverseProblem(A=A0 + q, prior=bf.Gaussian(A0**-2), solver=solver)

    def log_evidence(q, tau, noise):
        survey.seen = observe / ((dense.eigenvalues + q) * dense.eigenvalues)
        return survey.log_evidence(tau, noise)

    fit = bf.fit(model, survey.sensors, parameters={"q": bf.Parameter(3000, 1e-2, 1e5)})
    assert fit.log_evidence.value == pytest.approx(log_evidence(*fit.values.values()), abs=1e-6)
    assert fit.log_evidence.value > maximum(log_evidence, 10, 300, 0.001)[1] - 0.01


def test_a_matrix_as_the_forward_model_or_the_observation_gives_the_same_fit():
    space = bf.Space(mesh.create_unit_interval(MPI.COMM_SELF, 60))
    prior, nodes = bf.matern(space, range=0.3, smoothness=1.5), np.arange(2, 60, 2)
    points, identity = space.V.tabulate_dof_coordinates()[nodes, 0], sparse.eye_array(61).tocsr()
    values = np.sin(7 * points) + np.random.default_rng(0).normal(0, 0.1, len(nodes))
    problem, sensors = bf.InverseProblem(prior=prior), bf.Sensors(space, points, values)
    expected, rows = bf.fit(problem, sensors), bf.Observations(space, identity[nodes], values)
    for fit in (
        bf.fit(bf.InverseProblem(prior=prior, forward=identity), sensors),
        bf.fit(problem, rows),
    ):
        assert fit.values == pytest.approx(expected.values, 1e-4)
    general = problem.with_options(solver="general")
    found = bf.leave_one_out(general, rows, n=expected.n, tau=expected.tau)
    assert found.residuals == pytest.approx(expected.leave_one_out().residuals, abs=1e-6)


def test_a_limit_and_a_flat_direction_are_reported():
    survey = Survey()

    def model(unused, q):
        A0 = survey.dense.space.laplacian()
        return bf.InverseProblem(A=A0 + q, prior=bf.Gaussian(A0**-2))

    parameters = {"unused": bf.Parameter(1, 0.2, 5), "q": bf.Parameter(3000, 1000, 9000)}
    with pytest.warns(bf.ModelWarning, match="flat in unused"):
        fit = bf.fit(model, survey.sensors, parameters=parameters)
    assert (fit.at_boundary, fit.flat) == (("q",), ("unused",))
    assert fit.values["q"] == pytest.approx(1000, 1e-3)
    assert "lower limit" in fit.notes[0]


def test_exact_readings_put_the_noise_at_zero_and_are_interpolated(solver):
    space = bf.Space(box("interval", 200))
    points = np.linspace(0.05, 0.95, 25)
    sensors = bf.Sensors(space, points, np.sin(5 * points))
    with pytest.warns(bf.ModelWarning, match="noise_sd → 0"):
        fit = bf.fit_matern(space, sensors, range=0.5, smoothness=1.5, solver=solver)
    assert fit.intervals["noise_sd"][0] == 0
    assert fit.values["noise_sd"] < fit.intervals["noise_sd"][1] < 0.05
    assert fit.posterior.at(points).mean == pytest.approx(sensors.values, abs=1e-5)


def matern_readings(length=1.0, size=1.0):
    space = bf.Space(box("interval", 80, width=length, warp=lambda x: 2 * x - 0.5), 3)
    points, rng = np.linspace(0, 1, 60), np.random.default_rng(0)
    root = np.linalg.cholesky(matern_covariance(points, 0.2, 1.5) + 0.05**2 * np.eye(60))
    return bf.Sensors(space, length * points, size * root @ rng.normal(size=60), 0.05 * size)


def matern_covariance(points, distance, nu):
    scaled = np.sqrt(8 * nu) / distance * np.abs(points[:, None] - points) + 1e-12
    return 2 ** (1 - nu) / special.gamma(nu) * scaled**nu * special.kv(nu, scaled)


def test_range_smoothness_and_sd_are_those_of_the_matern_covariance_function():
    sensors = matern_readings()
    fit = bf.fit_matern(sensors.space, sensors, smoothness="fit")

    def log_density(distance, nu, sd):
        signal = sd**2 * matern_covariance(sensors.points[:, 0], distance, nu)
        return stats.multivariate_normal(cov=signal + np.diag(sensors.sd**2)).logpdf(sensors.values)

    best, largest = maximum(log_density, 0.2, 1.5, 1)
    assert list(fit.values.values()) == pytest.approx(best, 0.02)
    assert fit.log_evidence.value == pytest.approx(largest, abs=0.05)


def test_a_search_over_powers_does_not_rely_on_the_factors_of_a_whole_start():
    space = bf.Space(box("interval", 80))
    points, rng = np.linspace(0.02, 0.98, 150), np.random.default_rng(0)
    sensors = bf.Sensors(space, points, np.sin(9 * points) + rng.normal(0, 0.1, 150))
    whole, fractional = (
        bf.fit_matern(space, sensors, range=0.5, smoothness=bf.Parameter(start, 1, 3))
        for start in (1.5, 1.6)
    )
    assert whole.values == pytest.approx(fractional.values, 0.02)
    assert whole.evaluations < 1.5 * fractional.evaluations


def test_the_matern_fit_does_not_depend_on_the_units():
    found = []
    for length, size in [(1, 1), (4e5, 1e-6)]:
        sensors = matern_readings(length, size)
        fit = bf.fit_matern(sensors.space, sensors, smoothness=1.5, n="fit")
        found.append(np.divide(list(fit.values.values()), [length, size, 1]))
    assert found[1] == pytest.approx(found[0], 1e-3)


@pytest.mark.parallel
def test_a_region_that_is_the_whole_domain_gives_the_tau_of_the_field(solver):
    model = Model(Dense("interval", 40))
    space = model.dense.space
    field = space.function(space.vector(data_field, ""), "")
    whole, part = (
        bf.fit(model.problem().with_options(solver=solver), data, n=1e7)
        for data in (field, space.region().observing(field))
    )
    assert part.values == pytest.approx(whole.values, 1e-2)
    assert part.log_evidence.value == pytest.approx(whole.log_evidence.value, abs=2e-3)


@pytest.mark.parametrize(("noise_power", "r"), [(None, 0.0), (0.25, 1.0)])
def test_tau_for_a_field_maximises_the_dense_normaliser(noise_power, r):
    model = Model(Dense("interval", 120), lam=1.0, noise_power=noise_power, r=r)
    left, singular, _ = model.svd
    n, squares = 1e7, (left.T @ model.y) ** 2

    def log_normaliser(tau):
        ratios = n * tau**2 * singular**2
        return (n * squares * ratios / (1 + ratios) - np.log1p(ratios)).sum() / 2

    fit = bf.fit(model.problem(), data_field, n=n)
    top = minimize_scalar(lambda x: -log_normaliser(np.exp(x)), bounds=(-5, 15))
    low, high = fit.intervals["tau"]
    assert fit.log_evidence.exact == (noise_power is None)
    if fit.log_evidence.exact:
        assert fit.values["tau"] == pytest.approx(np.exp(top.x), 1e-3)
    assert abs(np.log(fit.values["tau"]) - top.x) < np.log(high / low) / 10
    assert abs(fit.log_evidence.value + top.fun) < 1e-5 + 3 * fit.log_evidence.error


@pytest.mark.parallel
@pytest.mark.parametrize(("cell", "count"), [("interval", 300), ("interval", 4), ("triangle", 14)])
def test_the_sampled_spectrum_gives_the_quadratic_forms_of_its_probes(cell, count):
    dense = Dense(cell, count)
    A0 = dense.space.laplacian()
    space, sampled = A0.space, SampledSpectrum(A0.laplacian, SolverOptions(), seed=0)
    probes = space.white_noise(0, Stream.PROBE, range(FIRST_PROBES))
    squares = np.mean([dense.of(space.function(probe, "")) ** 2 for probe in probes], axis=0)
    for crossover, power in [(30, 2), (500, 4), (3000, 8)]:
        found = sampled.trace(np.log1p((crossover / sampled.eigenvalues) ** power))
        values = np.log1p((crossover / dense.eigenvalues) ** power)
        assert abs(found.value - squares @ values) < found.error / 30
        assert abs(found.value - values.sum()) < 3 * found.error


@pytest.mark.parametrize(
    ("q", "is_averaged"), [(q_field, True), (lambda x: 3e3 * (x[0] > 0.5), False)]
)
def test_a_varying_q_is_averaged_in_the_search_only_where_that_is_harmless(q, is_averaged):
    model = Model(Dense("interval", 140), lam=1e-11, q=q, alpha=1.6)
    evidence = marginal_likelihood(
        UnitProblem(model.problem(), data_field), seed=0, may_average=True
    )
    if not is_averaged:
        with pytest.raises(AveragingMisleads):
            evidence.estimate(np.log(model.lam), 0.0)
        return
    left, singular, _ = model.svd
    explained = (left.T @ model.y) ** 2 @ (singular**2 / (singular**2 + model.lam))
    found = evidence.estimate(np.log(model.lam), 0.0)
    assert abs(found.value - (explained - model.log_determinant) / 2) < 3 * found.error
    other = Model(model.dense, q=lambda x: 2 * q(x), alpha=1.6)
    with pytest.raises(AveragingMisleads):
        evidence.for_other(UnitProblem(other.problem(), data_field))


def test_a_search_that_starts_again_without_averaging_finds_the_same_alpha(monkeypatch):
    A0 = SineSpace(140).laplacian()
    problem = bf.InverseProblem(A=A0 + q_field, prior=bf.Gaussian(A0**-1.6))
    data = problem.simulate(problem.sample_prior(1, 0)[0], seed=0, n=1e13)
    averaged = bf.fit_alpha(problem, data, n=1e13).values
    monkeypatch.setattr(methods, "_HARMLESS_SHIFT", 0.0)
    again = bf.fit_alpha(problem, data, n=1e13).values
    assert again != averaged
    assert again == pytest.approx(averaged, 0.02)


def test_a_mesh_that_shifts_the_fit_beyond_its_intervals_is_reported():
    points, rng = np.linspace(0, 1, 300), np.random.default_rng(0)
    signal = matern_covariance(points, 0.2, 0.5)
    values = np.linalg.cholesky(signal + 0.1**2 * np.eye(300)) @ rng.normal(size=300)

    def log_density(sd, noise):
        root = np.linalg.cholesky(sd**2 * signal + noise**2 * np.eye(300))
        return -np.log(root.diagonal()).sum() - (np.linalg.solve(root, values) ** 2).sum() / 2

    exact = maximum(log_density, 1, 0.1)[0][1]
    for cells, is_coarse in [(100, True), (4000, False)]:
        space = bf.Space(box("interval", cells, warp=lambda x: x))
        fit = bf.fit_matern(space, bf.Sensors(space, points, values), range=0.2, smoothness=0.5)
        low, high = fit.intervals["noise_sd"]
        assert (low < exact < high) != is_coarse
        assert any("too short for the mesh" in note for note in fit.notes) == is_coarse


def test_alpha_for_a_field_is_that_of_the_sine_series():
    space = bf.Space(box("interval", 60, warp=lambda x: x), 2)
    A0, k = space.laplacian(), np.pi * np.arange(1, 41)
    rng, n = np.random.default_rng(0), 1e9
    y = rng.normal(size=40) * np.sqrt(k ** (-4 - 2 * 1.3) + 1 / n)
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    fit = bf.fit_alpha(problem, lambda x: y @ np.sin(np.outer(k, x[0])) * 2**0.5, n=n)
    k, y = np.pi * np.arange(1, 120), np.pad(y, (0, 79))

    def log_density(alpha, tau):
        variances = tau**2 * k ** (-4 - 2 * alpha) + 1 / n
        return -(y**2 / variances + np.log(variances)).sum() / 2

    low, high = fit.intervals["alpha"]
    assert low < 1.3 < high
    assert fit.values["alpha"] == pytest.approx(
        maximum(log_density, 2, 1)[0][0], abs=(high - low) / 10
    )
    assert fit.problem.prior.covariance.order == pytest.approx(-fit.values["alpha"])


@pytest.mark.parametrize(
    ("learn", "gamma", "reached"),
    [(bf.fit, 0.5, 0.5), (bf.fit, 1, 1), (bf.fit, 2, 1), (bf.fit_alpha, 2, 2)],
)
def test_the_fitted_prior_contracts_at_close_to_the_best_rate(learn, gamma, reached):
    """All truths in X¹ look alike to the evidence for τ: to gain from more, α must be fitted."""
    A0 = SineSpace(400).laplacian()
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    truth, exponent = truth_of_regularity(problem, gamma), reached / (2 * (reached + 1.25))
    # The best τ resolves 8 and 40 modes at these noise levels.
    levels, errors = (np.pi * np.array([8, 40])) ** (4 * (gamma + 1.25)), []
    for n in levels:
        fit = learn(problem, problem.simulate(truth, n=n, seed=0), n=n)
        errors.append(fit.posterior.spc(truth).total.value)
    slope = -np.polyfit(np.log(levels), np.log(errors), 1)[0] / 2
    assert slope == pytest.approx(exponent, abs=0.02)
    assert not fit.flat


def test_the_wolfcamp_evidence_has_two_maxima_and_the_higher_is_at_zero(shared_data):
    reference = json.loads((shared_data / "reference/wolfcamp.json").read_text())
    top, wells = (
        reference["values"]["maximum_evidence"],
        table(shared_data / "data/wolfcamp/wells.csv"),
    )
    space = bf.Space(mesh.create_rectangle(WORLD, reference["extent"], [20, 16]), 2)
    A0 = space.laplacian()
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    with pytest.warns(bf.ModelWarning, match="tau → 0: noise alone"):
        fit = bf.fit(problem, bf.Sensors(space, wells[:, :2], wells[:, 3]))
    assert fit.at_boundary == ("tau",)
    assert fit.values["noise_sd"] == pytest.approx(top["noise_sd"], 1e-5)
    assert fit.posterior.log_evidence().value == pytest.approx(top["log_evidence"], abs=1e-4)
    edge = bf.fit(problem, fit.data, tau=fit.intervals["tau"][1]).log_evidence.value
    assert top["log_evidence"] - edge == pytest.approx(1.92, abs=0.01)
    (other,) = fit.other_maxima
    # The reference gives a point near that maximum.
    near = bf.Evidence(problem, fit.data)(tau=reference["tau"], n=reference["noise_sd"] ** -2)
    assert near.value < other.log_evidence
    assert other.values["tau"] == pytest.approx(reference["tau"], 0.5)
    assert other.log_evidence == pytest.approx(reference["values"]["log_evidence"], abs=0.1)


def test_spdetoy_agrees_with_r_inla(shared_data):
    names = "nodes", "triangles", "spdetoy_data", "rinla_field_summary"
    nodes, cells, data, inla = (table(shared_data / f"data/spdetoy/{name}.csv") for name in names)
    element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
    domain = mesh.create_mesh(
        MPI.COMM_SELF, cells[:, 1:].astype(np.int64) - 1, element, nodes[:, 1:]
    )
    space = bf.Space(domain, mass="lumped")
    sensors = bf.Sensors(space, data[:, :2], data[:, 2], covariates=np.ones(len(data)))
    prior = bf.matern(space, range=0.4038, sd=1.9237, boundary="neumann")
    inside = ((nodes[:, 1:] >= 0) & (nodes[:, 1:] <= 1)).all(axis=1)
    field = bf.InverseProblem(prior=prior).condition(sensors, n=0.5235**-2).at(nodes[inside, 1:])
    mean, sd = inla[inside, 1:].T
    assert (np.abs(field.mean - mean) / sd).max() < 0.1
    assert 0.92 < (field.sd / sd).min() < (field.sd / sd).max() < 1
    fit = bf.fit_matern(space, sensors, boundary="neumann")
    assert fit.values == pytest.approx({"range": 0.4038, "sd": 1.9237, "noise_sd": 0.5235}, 0.15)


@pytest.mark.parametrize(
    ("kind", "noise", "few"),
    [
        ({"own_sd": True, "correlated": True}, 0.01, True),
        ({"trend": False}, 1e-9, True),
        ({"own_sd": True}, 0.01, False),
        ({}, 1e-7, False),
    ],
)
def test_leaving_one_out_agrees_with_predicting_from_the_others(kind, noise, few):
    survey = Survey(count=25, noise=noise, degree=2, **kind)
    sensors, n = with_precision(survey.sensors, noise**-2)
    problem = survey.problem.with_options(solver=None if few else "block-factors")
    found = bf.leave_one_out(problem, sensors, n=n, tau=300)
    total, X, expected = survey.covariance(300, noise), survey.X, []
    for left_out, others in enumerate(~np.eye(25, dtype=bool)):
        corner = np.zeros((X.shape[1],) * 2)
        kriging = np.block([[total[others][:, others], X[others]], [X[others].T, corner]])
        wanted = np.append(total[left_out, others], X[left_out])
        weights = np.linalg.solve(kriging, wanted)
        residual = survey.y[left_out] - weights[:24] @ survey.y[others]
        expected.append([residual, np.sqrt(total[left_out, left_out] - weights @ wanted)])
    residuals, sd = np.transpose(expected)
    assert found.sd == pytest.approx(sd, 1e-6)
    assert found.standardised == pytest.approx(residuals / sd, abs=1e-6)
    assert found.rmse == pytest.approx(np.sqrt(np.mean(residuals**2)), 1e-6)


@pytest.mark.parallel
@pytest.mark.parametrize("count", [15, 60])
def test_the_singular_values_of_fields_keep_their_digits_over_twelve_decades(count):
    dense, rng = Dense("interval", 31), np.random.default_rng(0)
    space, expected = dense.space.laplacian().space, np.geomspace(1, 1e-12, 10)
    left = np.linalg.qr(rng.normal(size=(count, 10))).Q
    rows = left * expected @ np.linalg.qr(rng.normal(size=(30, 10))).Q.T
    rows = rows @ orthonormal_basis(space, range(30))
    vectors, values, modes = thin_svd(rows.copy(), space.apply_mass, WORLD)
    assert values == pytest.approx(expected, rel=1e-9, abs=1e-14)
    assert WORLD.allreduce(space.apply_mass(modes) @ modes.T) == pytest.approx(
        np.eye(10), abs=1e-13
    )
    assert vectors * values @ modes == pytest.approx(rows, abs=1e-13)


REFUSED = {
    "nothing to fit": lambda p, s: bf.fit(p, s, tau=1, n=1),
    "field data need a number for n": lambda p, s: bf.fit(p, 1.0, n="fit"),
    'tau, if not "fit", must be': lambda p, s: bf.fit(p, s, tau="auto"),
    'range, if not "fit", must be': lambda p, s: bf.fit_matern(s.space, s, range=-1),
    "explain the data exactly": lambda p, s: bf.fit(p, s.with_values(np.ones(len(s)))),
    "must be a function": lambda p, s: bf.fit(p, s, parameters={"q": bf.Parameter(2, 1, 3)}),
    "must give an InverseProblem": lambda p, s: bf.fit(lambda: None, s),
    "lower ≤ start": lambda p, s: bf.Parameter(5, 1, 3),
    "cannot be fitted to 1": lambda p, s: bf.fit(p, bf.Sensors(s.space, [[0.5, 0.5]], [1])),
    "see nothing": lambda p, s: bf.fit(p, bf.Sensors(s.space, [[0, 0], [0, 1], [1, 1]], [1, 2, 3])),
    "list of data is empty": lambda p, s: bf.fit(p, []),
    "not a field": lambda p, s: bf.leave_one_out(p, 1.0, n=1),
    "sensor 1 alone": lambda p, s: bf.leave_one_out(
        p, bf.Sensors(s.space, s.points, s.values, 1, covariates=np.eye(len(s))[0])
    ),
}


def test_bad_input_names_its_cause():
    survey = Survey(count=8)
    for cause, attempt in REFUSED.items():
        with pytest.raises(bf.InputError, match=cause):
            attempt(survey.problem, survey.sensors)
