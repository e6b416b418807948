"""MCMC on two published problems, and its calibration and cost on finer meshes.

A solve is one forward solve or one adjoint solve, so each gradient counts as two, although the
adjoint solve reuses the forward solve's factors. The counts include the warm-up, the search for
other modes and the Hessian at the mode, but not the search for the first mode.
"""

import math
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.stats import kstest

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.pde import Prescribed
from benchmarks.cases import WORLD, heading, report, timed

DATA = Path(__file__).resolve().parents[2] / "shared/data/aristoff_bangerth"
# The summed squared relative error of the means, times the solves, by the published uncertainties.
METROPOLIS_HASTINGS = 2e8


def aristoff_bangerth_problem(
    folder: Path, comm: MPI.Comm = MPI.COMM_SELF
) -> tuple[bf.InverseProblem, bf.Sensors]:
    """−∇·(θ∇z) = 10 with θ = exp(u) in each of 8 × 8 zones, and 169 readings of z."""
    square = box_mesh([32, 32], cell_type="tensor", comm=comm)
    cells = np.arange(square.topology.index_map(2).size_local, dtype=np.int32)
    columns, rows, _ = (8 * mesh.compute_midpoints(square, 2, cells).T).astype(np.int32)
    space = bf.Space(square, cell_tags=mesh.meshtags(square, 2, cells, 1 + columns + 8 * rows))
    zones = bf.zone_space(space)
    z, u, v = fem.Function(space.V), fem.Function(zones.V), ufl.TestFunction(space.V)
    F = (ufl.exp(u) * ufl.inner(ufl.grad(z), ufl.grad(v)) - 10 * v) * ufl.dx(degree=2)
    model = bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(0.0)])
    # The published prior is a density in θ, which for its logarithm has the mean 4.
    problem = bf.InverseProblem(forward=model, prior=bf.independent(zones, sd=2.0, mean=4.0))
    table = np.loadtxt(folder / "measurements.csv", delimiter=",", skiprows=1)
    return problem, bf.Sensors(space, table[:, 1:3], table[:, 3], sd=0.05)


def poisson_problem(
    seed: int, cells: int = 32, sensors: int = 300, noise: float = 0.005
) -> tuple[bf.InverseProblem, bf.Sensors, fem.Function]:
    """That of hIPPYlib-MUQ's tutorial, with its data and their true u drawn by a seed."""
    square = box_mesh([cells, cells], comm=MPI.COMM_SELF)
    space, quadratic = bf.Space(square), bf.Space(square, 2)
    z, u, v = fem.Function(quadratic.V), fem.Function(space.V), ufl.TestFunction(quadratic.V)
    F = ufl.exp(u) * ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx(degree=4)
    heads = Prescribed(lambda x: x[1], lambda x: np.isclose(np.abs(x[1] - 0.5), 0.5))
    A0 = space.laplacian(
        walls=bf.Robin(math.sqrt(0.1 * 0.5) / 1.42),
        diffusivity=0.1 * np.array([[1.25, 0.75], [0.75, 1.25]]),
        reaction=0.5,
    )
    model = bf.PDE(F, state=z, unknown=u, bcs=[heads])
    problem = bf.InverseProblem(forward=model, prior=bf.Gaussian(A0**-2))
    truth = problem.sample_prior(1, seed)[0]
    points = np.random.default_rng(seed).uniform(0.05, 0.95, (sensors, 2))
    sd = noise * np.abs(bf.evaluate(problem.forward(truth), points)).max()
    wells = problem.simulate(truth, sensors=bf.Sensors(quadratic, points, sd=sd), seed=seed)
    return problem, wells, truth


def log_flux(sampled: bf.SampledPosterior) -> bf.Draws:
    """The tutorial's quantity of interest: the logarithm of the flux through the bottom."""
    u, z = sampled.mean.copy(), sampled.state.copy()
    square = u.function_space.mesh
    bottom = mesh.locate_entities_boundary(square, 1, lambda x: np.isclose(x[1], 0))
    ds = ufl.Measure("ds", square, subdomain_data=mesh.meshtags(square, 1, np.sort(bottom), 1))
    flux = fem.form(ufl.exp(u) * z.dx(1) * ds(1))

    def of_draw(own_u: fem.Function, own_z: fem.Function) -> float:
        u.x.array[:], z.x.array[:] = own_u.x.array, own_z.x.array
        return math.log(fem.assemble_scalar(flux))

    return sampled.evaluate(of_draw)


def aristoff_bangerth(solves: int, seed: int = 0) -> None:
    heading(
        "Aristoff–Bangerth: the means of θ",
        *("Solves", "Seconds", "Effective draws", "Squared error", "As stated"),
        *("Times fewer solves", "Within 3 errors, of 64", "The others"),
    )
    problem, sensors = aristoff_bangerth_problem(DATA)
    *_, published, two_sigma = np.loadtxt(DATA / "posterior_means.csv", delimiter=",", skiprows=1).T
    posterior = problem.condition(sensors, check=False)
    seconds, sampled = timed(
        lambda: posterior.mcmc(10**5, seed=seed, transform=np.exp, max_solves=solves, comm=WORLD)
    )
    theta = sampled.evaluate(lambda u, _: np.exp(problem.space.values(u)))
    squared = float(np.sum((theta.mean / published - 1) ** 2))
    scores = (theta.mean - published) / np.hypot(theta.error, two_sigma / 2)
    run, others = sampled.diagnostics, np.flatnonzero(np.abs(scores) > 3)
    report(
        *(run.solves, seconds, round(run.effective_draws), squared),
        float(np.sum((theta.error / published) ** 2)),
        round(METROPOLIS_HASTINGS / (squared * run.solves)),
        64 - len(others),
        ", ".join(f"θ{k}: {theta.mean[k]:.3g} for {published[k]:.3g}" for k in others),
    )


def poisson(cases: list[tuple[int, int]], effective_draws: int) -> None:
    """Each case is a seed and a number of cells along a side. Every mesh gets the same data."""
    heading(
        "A Poisson coefficient from 300 sensors: solves for an effective draw",
        *("Seed", "Unknowns", "Solves", "In the warm-up", "Seconds", "Step size"),
        *("Flux", "Flux, with the warm-up", "Worst quantity, with the warm-up"),
    )
    for seed, cells in cases:
        (problem, here, _), (_, wells, _) = poisson_problem(seed, cells), poisson_problem(seed)
        posterior = problem.condition(wells.through(here.observation), check=False)
        seconds, sampled = timed(
            lambda of=posterior: of.mcmc(effective_draws, seed=0, comm=WORLD)  # type: ignore[misc]
        )
        run, size = sampled.diagnostics, float(log_flux(sampled).effective_draws)
        report(
            *(seed, problem.space.size, run.solves, run.warm_up_solves, seconds, run.step_size),
            *((run.solves - run.warm_up_solves) / size, run.solves / size),
            run.solves / run.effective_draws,
        )


def calibration(count: int) -> None:
    """The true u is a draw from the posterior, so its rank among the draws must be uniform."""
    heading(
        "Calibration over draws from the prior",
        *("Problems", "Quantity", "Share of 90% intervals that hold the truth", "Uniformity, p"),
    )
    ranks, points = [], [(0.5, 0.5), (0.0, 1.0)]
    for seed in range(count):
        problem, wells, truth = poisson_problem(seed, cells=4, sensors=8, noise=0.02)
        posterior = problem.condition(wells, check=False)
        sampled = posterior.mcmc(100, seed=seed, comm=WORLD)
        misfit = posterior.density.at(problem.space.vector(truth)).misfit
        at_points = sampled.at(points).exceedance(bf.evaluate(truth, points))
        ranks.append([*at_points, sampled.misfit.exceedance(misfit)])
    names = "u at the centre", "u in a corner", "The misfit"
    for name, own in zip(names, np.transpose(ranks), strict=True):
        inside = float(np.mean(np.abs(own - 0.5) < 0.45))
        report(count, name, inside, float(kstest(own, "uniform").pvalue))


def sampling(large: bool) -> None:
    poisson([(0, 32), (1, 32), (0, 16)] + [(0, 64)] * large, 400)
    calibration(200 if large else 40)
    if DATA.is_dir():
        aristoff_bangerth(2_000_000 if large else 400_000)
