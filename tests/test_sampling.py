"""MCMC against quadrature, closed forms and Gaussian posteriors, through the public interface."""

import numpy as np
import pytest
import ufl
from dense import box
from dolfinx import fem
from manual import run_page
from mpi4py import MPI
from scipy.stats import kstest, norm

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.pde import Prescribed
from bayes_fem.sampling import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*Laplace:bayes_fem.ModelWarning")
POINTS = np.array([[0.15], [0.5], [0.8]])


class Formula(bf.ForwardModel):
    """A function of each of a few numbers. It has no solution where that function is NaN."""

    def __init__(self, space, function, slope):
        self.domain = self.range = space
        self.function, self.slope, self.calls = function, slope, 0

    def state(self, u, options):
        self.calls += 1
        if np.isnan(values := self.function(self.domain.values(u))).any():
            raise bf.ConvergenceError("no solution")
        return self.domain.interpolate(values)

    def linearise(self, u, options):
        slopes = self.slope(self.domain.vector(u))
        return bf.LinearMap(lambda vectors: slopes * vectors, lambda duals: slopes * duals)


def numbers(count, comm=MPI.COMM_SELF):
    return bf.scalar_space(bf.Space(box("interval", 4, comm)), count)


def each_read(space, values, **errors):
    return bf.Observations(space, space.evaluation([[0.5]]), values, **errors)


def values_of(sampled, **options):
    return sampled.at([[0.5]], **options).transformed(lambda x: x[:, :, 0])


def by_quadrature(grid, log_density, function=lambda x: x):
    """The mean and the sd of a function, for densities along the last axis."""
    weights = np.exp(log_density - log_density.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    mean = weights @ function(grid)
    return mean, np.sqrt(weights @ function(grid) ** 2 - mean**2)


def assert_agrees(draws, mean, sd):
    assert np.abs((draws.mean - mean) / draws.error).max() < 4
    assert np.abs((draws.sd - sd) / draws.sd_error).max() < 4.5


def test_counts_agree_with_quadrature_and_are_calibrated_over_draws_from_the_prior():
    """The numbers are independent, so one run solves 60 problems."""
    space, generator = numbers(60), np.random.default_rng(0)
    truth = generator.normal(0, 1.5, 60)
    counts = generator.poisson(np.exp(truth))
    problem = bf.InverseProblem(prior=bf.independent(space, 1.5))
    posterior = problem.condition(each_read(space, counts, likelihood=bf.Poisson()))
    sampled = posterior.mcmc(400, seed=0)
    grid, draws = np.linspace(-9, 7, 4001), values_of(sampled)
    mean, sd = by_quadrature(grid, np.outer(counts, grid) - np.exp(grid) - (grid / 1.5) ** 2 / 2)
    assert_agrees(draws, mean, sd)
    # The stated errors are neither too small nor too large, and the mode is far outside them.
    assert 0.7 < ((draws.mean - mean) / draws.error).std() < 1.3
    assert np.abs((space.values(sampled.mode) - mean) / draws.error).max() > 6
    assert kstest(draws.exceedance(truth), "uniform").pvalue > 0.05
    run = sampled.diagnostics
    assert run.is_complete and draws.effective_draws.min() >= run.effective_draws >= 400
    assert draws.r_hat.max() <= run.r_hat <= 1.02


@pytest.mark.filterwarnings("ignore:.*on a Dirichlet wall")
def test_a_coefficient_and_a_trend_agree_with_quadrature():
    """For −(exp(u) z′)′ = 2, the nodes have z = exp(−u) x (1 − x). The offset has a flat prior."""
    space = bf.Space(box("interval", 4, MPI.COMM_SELF, warp=lambda x: x))
    level = bf.scalar_space(space)
    z, u, v = fem.Function(space.V), fem.Function(level.V), ufl.TestFunction(space.V)
    F = (ufl.exp(u) * z.dx(0) * v.dx(0) - 2 * v) * ufl.dx
    model = bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(0.0)])
    x, values = np.array([0.25, 0.5, 0.0]), 1e4 + np.array([0.3, 0.33, 0.05])
    sensors = bf.Sensors(space, x[:, None], values, sd=0.1, covariates=np.full((3, 1), 1e3))
    problem = bf.InverseProblem(forward=model, prior=bf.independent(level, 1.0))
    sampled = problem.condition(sensors).mcmc(100, seed=0)
    grid = np.linspace(-5, 6, 2001)
    rest = values - np.outer(np.exp(-grid), x * (1 - x))
    log_density = -3 * rest.var(axis=1) / 0.1**2 / 2 - grid**2 / 2
    assert_agrees(sampled.at([[0.5]]), *by_quadrature(grid, log_density))
    mean, sd = by_quadrature(grid, log_density, lambda u: np.exp(-u) / 4)
    assert_agrees(sampled.at([[0.5]], of="state"), mean, sd)
    assert_agrees(sampled.evaluate(lambda _, z: z.x.array.max()), mean, sd)
    assert sampled.state.x.array.max() == pytest.approx(sampled.at([[0.5]], of="state").mean)
    mean, sd = by_quadrature(grid, log_density, lambda _: rest.mean(axis=1) - 1e4)
    assert_agrees(sampled.coefficients, 10 + mean / 1e3, np.sqrt(sd**2 + 0.1**2 / 3) / 1e3)
    # Another nonlinear field takes a solve for each draw.
    view, squares = model.view(z**2), sampled.at([[0.5]], of="state").values ** 2
    assert sampled.at([[0.5]], of=view).values == pytest.approx(squares)


def linear_posterior(comm=MPI.COMM_WORLD, sd=1e-5, shift=0.0, **options):
    space = bf.Space(box("interval", 12, comm))
    A0 = space.laplacian()
    prior = bf.Gaussian(4 * A0**-2, mean=lambda x: 1 + x[0])
    x = np.linspace(0.1, 0.9, 6)[:, None]
    values = shift + 0.2 * np.sin(3 * x[:, 0])
    sensors = bf.Sensors(space, x, values, sd=sd, covariates=np.hstack([x**0, 1e6 + x]))
    return space, bf.InverseProblem(A=A0, prior=prior, **options).condition(sensors, tau=2.0)


@pytest.mark.parallel
def test_a_linear_gaussian_posterior_is_found_again_with_one_step_for_a_draw():
    space, exact = linear_posterior()
    sampled = exact.mcmc(200, seed=0, quantities=lambda s: {"points": s.at(POINTS)})
    run = sampled.diagnostics
    assert run.acceptance > 0.99 and run.solves - run.warm_up_solves < 3.5 * run.draws
    new = bf.Sensors(space, POINTS, sd=0.01, covariates=np.hstack([POINTS**0, 1e6 + POINTS]))
    total, other = ufl.TestFunction(space.V) * ufl.dx, space.laplacian() + 3
    for ask in (
        lambda p: p.coefficients,
        lambda p: p.at(POINTS),
        lambda p: p.at(POINTS, of="state", covariates=new.covariates),
        lambda p: p.functional(total, of=other),
        lambda p: p.predict(new, noise=True),
    ):
        assert_agrees(ask(sampled), ask(exact).mean, ask(exact).sd)

    def assert_within(found, error, expected):
        assert (np.abs(found.x.array - expected.x.array) <= 5 * error.x.array + 1e-12).all()

    assert_within(sampled.mean, sampled.mean_error(), exact.mean)
    trend = {"of": "state", "covariates": [1.0, lambda x: 1e6 + x[0]]}
    for ask in (lambda p: p.std(), lambda p: p.std(**trend), lambda p: p.band(0.6)[1]):
        assert_within((found := ask(sampled)).value, found.error, ask(exact).value)
    chance = sampled.exceedance(2.0).value.x.array
    assert chance == pytest.approx(exact.exceedance(2.0).value.x.array, abs=0.13)
    # Samples are draws, and one seed picks the same ones of every field.
    u, state = (sampled.sample(3, seed=1, of=of) for of in ("u", "state"))
    assert np.isin(u.at(POINTS).round(9), sampled.draws()["points"].round(9)).all()
    problem = exact.conditioning.problem
    assert problem.forward(u[2]).x.array == pytest.approx(state[2].x.array, abs=1e-8)


def test_the_cost_does_not_grow_with_the_mesh():
    runs = []
    for cells in (20, 1280):
        space = bf.Space(box("interval", cells, MPI.COMM_SELF))
        prior = bf.Gaussian(30 * space.laplacian(walls=bf.Neumann(), reaction=4.0) ** -2)
        x = np.linspace(0.05, 0.95, 10)[:, None]
        counts = bf.Sensors(space, x, [0, 0, 1, 0, 3, 9, 2, 0, 0, 1], likelihood=bf.Poisson())
        runs.append(bf.InverseProblem(prior=prior).condition(counts).mcmc(100, seed=0))
    coarse, fine = (each.diagnostics for each in runs)
    assert fine.step_size > 0.7 * coarse.step_size and fine.acceptance > 0.7
    assert fine.solves < 2 * coarse.solves
    coarse, fine = (each.at(POINTS) for each in runs)
    assert (np.abs(coarse.mean - fine.mean) < 4 * np.hypot(coarse.error, fine.error)).all()


@pytest.mark.parallel
def test_the_root_of_the_mesh_free_prior_has_its_transpose():
    """A wrong one would only make the gradients useless, which no result would show."""
    space = bf.MeshFreeSpace(bf.Space(box("interval", 6)), POINTS)
    prior, options = bf.matern(space, range=0.4), SolverOptions()
    v, dual = space.white_noise(0, 0, range(2))
    forward = paired(space, dual, prior.covariance_root(options)(v))
    backward = paired(space, space.apply_mass(v), prior.covariance_root_of_duals(options)(dual))
    assert forward == pytest.approx(backward, 1e-9)


def squared(sd, mean=0.1):
    space = numbers(1)
    model = Formula(space, np.square, lambda u: 2 * u)
    problem = bf.InverseProblem(forward=model, prior=bf.independent(space, 1.0, mean))
    return problem.condition(each_read(space, [1.0], sd=sd))


def test_two_modes_with_a_low_pass_between_them_are_sampled():
    grid = np.linspace(-4, 4, 2001)
    log_density = -(((grid**2 - 1) / 0.6) ** 2) / 2 - (grid - 0.1) ** 2 / 2
    assert_agrees(values_of(squared(0.6).mcmc(100, seed=0)), *by_quadrature(grid, log_density))


def test_two_separate_modes_are_refused():
    with pytest.raises(bf.ConvergenceError, match="separate modes"):
        squared(0.02).mcmc(100, seed=0)


def test_the_mean_of_a_heavy_tailed_transform_is_found():
    """With an sd of 3, so few plain draws would miss most of the mean of exp(u)."""
    space = numbers(1)
    problem = bf.InverseProblem(prior=bf.independent(space, 5.0))
    sampled = problem.condition(each_read(space, [0.0], sd=3.75)).mcmc(
        500, seed=0, transform=np.exp
    )
    draws = values_of(sampled, transform=np.exp)
    assert abs(draws.mean - np.exp(4.5)) < 3 * draws.error < 0.7 * np.exp(4.5)
    assert space.values(sampled.mean_of("u", transform=np.exp)) == pytest.approx(draws.mean)
    assert_agrees(values_of(sampled), 0.0, 3.0)
    assert np.log(draws.interval(0.8))[:, 0] == pytest.approx(norm(0, 3).interval(0.8), abs=0.7)


def test_where_the_model_fails_the_posterior_is_cut_off():
    space = numbers(1)
    model = Formula(space, lambda u: np.where(u > -0.3, u, np.nan), np.ones_like)
    problem = bf.InverseProblem(forward=model, prior=bf.independent(space, 1.0))
    with pytest.warns(bf.ModelWarning, match="no solution"):
        sampled = problem.condition(each_read(space, [0.5], sd=2.0)).mcmc(100, seed=0)
    grid = np.linspace(-0.3, 6, 2001)
    assert_agrees(values_of(sampled), *by_quadrature(grid, -((grid - 0.5) ** 2) / 8 - grid**2 / 2))


class Killed(Exception):
    pass


def test_a_killed_run_resumes_to_the_same_draws_and_no_other_problem_does(tmp_path, monkeypatch):
    def posterior(count=4):
        space = numbers(1)
        problem = bf.InverseProblem(prior=bf.independent(space, 1.0))
        return problem.condition(each_read(space, [count], likelihood=bf.Poisson()))

    def kill(*_):
        raise Killed

    own, options = posterior(), {"seed": 3, "transform": np.exp}
    whole = own.mcmc(100, **options)
    for limit in np.array([0.6, 0.5]) * whole.diagnostics.warm_up_solves:
        with pytest.raises(bf.ConvergenceError, match=r"not mixed.*run again to go on"):
            own.mcmc(100, checkpoint=tmp_path, max_solves=limit, **options)
    # The kill comes after the state and the draws are written, and before they are named.
    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(checkpoint.json, "dump", kill)
        own.mcmc(100, checkpoint=tmp_path, max_solves=40, **options)
    resumed = posterior().mcmc(100, checkpoint=tmp_path, transform=np.exp)
    assert np.array_equal(values_of(resumed).values, values_of(whole).values)
    assert 0 < resumed.diagnostics.resumed < resumed.diagnostics.draws
    with pytest.raises(bf.InputError, match="another problem"):
        posterior(5).mcmc(100, checkpoint=tmp_path, **options)
    with pytest.raises(bf.InputError, match="with the seed 3"):
        own.mcmc(100, checkpoint=tmp_path, seed=4, transform=np.exp)
    for state in tmp_path.glob("*.npz"):
        state.write_bytes(state.read_bytes()[:100])
    with pytest.raises(bf.InputError, match="cannot use the checkpoint"):
        own.mcmc(100, checkpoint=tmp_path, **options)


@pytest.mark.parallel
def test_chains_side_by_side_and_draws_on_disk_change_nothing(shared_tmp_path):
    alone = linear_posterior(MPI.COMM_SELF)[1].mcmc(100, seed=0)
    own = linear_posterior(bf.chain_ranks())[1]
    shared = own.mcmc(100, seed=0, comm=MPI.COMM_WORLD, checkpoint=shared_tmp_path)
    assert shared.at(POINTS).values == pytest.approx(alone.at(POINTS).values, abs=1e-8)
    # This budget holds a tenth of the draws.
    short = linear_posterior(MPI.COMM_SELF, memory=1e-4)[1]
    resumed = short.mcmc(100, comm=MPI.COMM_WORLD, checkpoint=shared_tmp_path)
    assert resumed.std().value.x.array == pytest.approx(shared.std().value.x.array)
    if MPI.COMM_WORLD.size > 1:
        with pytest.raises(bf.InputError, match="the same problem"):
            linear_posterior(MPI.COMM_SELF, shift=1e-3 * MPI.COMM_WORLD.rank)[1].mcmc(
                comm=MPI.COMM_WORLD
            )


@pytest.mark.parallel
def test_chains_side_by_side_share_the_memory():
    everyone = MPI.COMM_WORLD
    own = SolverOptions().budget(bf.chain_ranks()).total
    assert everyone.allreduce(own) == pytest.approx(SolverOptions().budget(everyone).total)
    with pytest.raises(bf.InputError, match="MPI communicator"):
        bf.chain_ranks(2)


def test_at_a_limit_chains_that_have_mixed_are_returned_with_a_warning():
    space = numbers(2)
    posterior = bf.InverseProblem(prior=bf.independent(space, 1.0)).condition([])
    with pytest.warns(bf.ModelWarning, match="stopped at max_solves"):
        first, second = (posterior.mcmc(10_000, max_solves=1800) for _ in range(2))
    assert not first.diagnostics.is_complete and first.diagnostics.solves < 1850
    assert (values_of(first).mean != values_of(second).mean).all()
    with pytest.raises(bf.InputError, match=r"only .* draws"):
        first.sample(10_000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"effective_draws": 10}, "at least 100"),
        ({"effective_draws": 400.5}, "whole number"),
        ({"chains": 1}, "at least 2"),
        ({"seed": -1}, "seed must be"),
        ({"max_seconds": 0}, "max_seconds must be"),
        ({"quantities": ["u"]}, "must be a function"),
        ({"transform": "exp"}, "function of arrays"),
        ({"comm": 2}, "MPI communicator"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    posterior = bf.InverseProblem(prior=bf.independent(numbers(1), 1.0)).condition([])
    with pytest.raises(bf.InputError, match=message):
        posterior.mcmc(**arguments)


def test_the_example_of_the_manual_gives_draws_that_arviz_opens(folder):
    import arviz_base as arviz

    sampled = run_page("sampling.md", folder)["sampled"]
    found = arviz.from_dict({"posterior": sampled.draws(POINTS)}).posterior
    assert found["u"].shape == (4, sampled.diagnostics.draws // 4, 3)
    assert found["middle"].mean().item() == pytest.approx(sampled.at([[0.5]]).mean[0])


def test_the_published_outputs_of_aristoff_and_bangerth(shared_data):
    from benchmarks.sampling import aristoff_bangerth_problem

    folder = shared_data / "data/aristoff_bangerth"
    problem, sensors = aristoff_bangerth_problem(folder)
    # There are several modes of about the same height, and this start leads to the published one.
    posterior = problem.condition(sensors, start=0.0, check=False)
    assert posterior.mode.point.value == pytest.approx(128.8629008, abs=1e-4)
    for case in range(10):
        u = np.log(np.loadtxt(folder / f"testing/input.{case}.txt")).ravel()
        z, log_likelihood, log_prior = (
            np.loadtxt(folder / f"testing/output.{case}.{name}.txt")
            for name in ("z", "loglikelihood", "logprior")
        )
        point = posterior.density.at(u - 4)
        assert sensors.observation.gathered(point.predictions[0]) == pytest.approx(z.ravel(), 1e-8)
        assert -point.misfit == pytest.approx(log_likelihood, 1e-8)
        # Their prior is a density in θ, and has another constant.
        assert 128 - point.penalty - u.sum() == pytest.approx(log_prior, abs=1e-8)
