"""The check of a Laplace approximation: its accuracy against MCMC, and its cost. Also fits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.pde import level_set
from benchmarks.cases import heading, report, timed

type Case = tuple[bf.InverseProblem, bf.Sensors]


def direct(cells: int, count: int, sd: float = 1.0, **errors: Any) -> Case:
    """Readings of a Matérn field itself."""
    space = bf.Space(box_mesh([cells, cells]))
    return _measured(bf.InverseProblem(prior=bf.matern(space, range=0.5, sd=sd)), count, **errors)


def heads(cells: int, count: int, noise: float, conductivity: Callable = ufl.exp) -> Case:
    """Quadratic heads under a conductivity, between two given heads."""
    domain = box_mesh([cells, cells])
    space, states = bf.Space(domain), bf.Space(domain, 2)
    z, u, v = fem.Function(states.V), fem.Function(space.V), ufl.TestFunction(states.V)
    walls = bf.Prescribed(lambda x: x[1], lambda x: np.isclose(x[1] * (1 - x[1]), 0))
    F = conductivity(u) * ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx
    model = bf.PDE(F, state=z, unknown=u, bcs=[walls])
    problem = bf.InverseProblem(forward=model, prior=bf.matern(space, range=0.8))
    return _measured(problem, count, states, sd=noise)


def _measured(problem: bf.InverseProblem, count: int, space: Any = None, **errors: Any) -> Case:
    points = np.random.default_rng(0).uniform(0.05, 0.95, (count, 2))
    sensors = bf.Sensors(space or problem.space.whole, points, **errors)
    return problem, problem.simulate(problem.sample_prior(1, seed=1)[0], sensors=sensors, seed=0)


SMALL: dict[str, Callable[[], Case]] = {
    "60 counts of about 100": partial(direct, 10, 60, likelihood=bf.Poisson(100)),
    "60 counts of about 1": partial(direct, 10, 60, likelihood=bf.Poisson()),
    "5,000 presences": partial(direct, 10, 5000, likelihood=bf.Binomial()),
    "60 presences, prior sd 10": partial(direct, 10, 60, 10.0, likelihood=bf.Binomial()),
    "60 readings with Student's scale 0.5": partial(direct, 10, 60, likelihood=bf.Student(0.5)),
    "The same with 0.05": partial(direct, 10, 60, likelihood=bf.Student(0.05)),
    "5 heads under exp(u), sd 0.02": partial(heads, 7, 5, 2e-2),
    "50 heads, sd 0.005": partial(heads, 7, 50, 5e-3),
    "20 heads under a level set, sd 0.02": partial(
        heads, 7, 20, 2e-2, lambda u: level_set(u, 1.0, 10.0, width=0.5)
    ),
}


def accuracy(large: bool) -> None:
    columns = "Data", "Verdict", "Means: estimated", "By MCMC", "Sds: estimated", "By MCMC"
    heading("The typical errors of a Laplace approximation", *columns)
    for name, make in SMALL.items():
        problem, data = make()
        posterior = problem.condition(data)
        sampled = posterior.mcmc(effective_draws=4000 if large else 500, seed=0)
        nodes = posterior.space.whole.V.tabulate_dof_coordinates()[:, :2]
        nodes = np.vstack(posterior.space.comm.allgather(nodes))
        pairs = [(posterior.at(nodes), sampled.at(nodes))]
        pairs += [] if data.is_gaussian else [(posterior.predict(data), sampled.predict(data))]
        mean, std = np.max([_errors(*pair) for pair in pairs], axis=0)
        error = posterior.laplace_error()
        report(name, error.verdict, *(f"{x:.2f}" for x in (error.mean, mean, error.std, std)))


def _errors(normal: Any, draws: Any) -> tuple[float, float]:
    """The rms errors of the means and of the sds, less what the Monte Carlo errors explain."""
    noise = np.mean((draws.error / normal.sd) ** 2)
    of_means = np.mean(((draws.mean - normal.mean) / normal.sd) ** 2) - noise
    of_sds = np.mean((draws.sd / normal.sd - 1) ** 2) - noise / 2
    return max(of_means, 0) ** 0.5, max(of_sds, 0) ** 0.5


def cost(large: bool) -> None:
    cells = 128 if large else 64
    cases = {
        "50 heads, sd 0.005": partial(heads, cells, 50, 5e-3),
        "300 heads, sd 0.0005": partial(heads, cells, 300, 5e-4),
        "1,000 counts": partial(direct, cells, 1000, likelihood=bf.Poisson(3)),
        "20,000 presences": partial(direct, cells, 20000, likelihood=bf.Binomial()),
        "1,000 readings with Student's errors": partial(
            direct, cells, 1000, likelihood=bf.Student(0.2)
        ),
    }
    columns = "Data", "Mode, seconds", "Check, in modes", "Fit of τ, in modes", "Its evaluations"
    heading(f"Laplace approximations on {cells} × {cells} squares", *columns)
    problem, data = heads(4, 5, 0.1)
    problem.condition(data)
    for name, make in cases.items():
        problem, data = make()
        seconds, posterior = timed(partial(problem.condition, data, check=False))
        check = timed(posterior.laplace_error)[0]
        fitting, fit = timed(partial(bf.fit, problem, data))
        report(name, seconds, check / seconds, fitting / seconds, fit.evaluations)
