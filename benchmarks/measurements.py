"""Rays, integrals and views: the cost of stating them, and of the posteriors that they give."""

from functools import partial

import numpy as np
import ufl
from dolfinx import mesh

import bayes_fem as bf
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import WORLD, Grid, forward_solve_seconds, heading, report, timed


def measurements(large: bool) -> None:
    stating()
    tomography((64, 100, 140) if large else (64, 100))
    views()


def crossing_rays(count: int, dimension: int) -> tuple[Array, Array]:
    """From wall to opposite wall of the unit box, along each axis in turn."""
    starts, ends = np.random.default_rng(0).uniform(size=(2, count, dimension))
    along = np.arange(count), np.arange(count) % dimension
    starts[along], ends[along] = 0, 1
    return starts, ends


def stating() -> None:
    heading("Stating the data", "Data", "Mesh", "Seconds", "Forward solves")
    flat, solid = Grid(2, 10_000), Grid(3, 30_000)
    space, centres = flat.space(), np.random.default_rng(0).uniform(0.1, 0.9, (2000, 2))
    x, v = ufl.SpatialCoordinate(space.mesh), ufl.TestFunction(space.V)
    forms = [ufl.exp(-((x[0] - a) ** 2 + (x[1] - b) ** 2) / 0.01) * v * ufl.dx for a, b in centres]
    discs = [lambda x, a=a, b=b: np.hypot(x[0] - a, x[1] - b) < 0.05 for a, b in centres]
    # The first of a kind compiles its form.
    bf.Integrals(space, forms[:20]), bf.Integrals.averages(space, cells=discs[:1])
    for name, grid, work in (
        ("100,000 rays", flat, partial(bf.Rays, space, *crossing_rays(100_000, 2))),
        ("100,000 rays", solid, partial(bf.Rays, solid.space(), *crossing_rays(100_000, 3))),
        ("2,000 averages", flat, partial(bf.Integrals.averages, space, cells=discs)),
        ("2,000 forms", flat, partial(bf.Integrals, space, forms)),
    ):
        seconds, size = timed(work)[0], f"{grid.unknowns:,} nodes, {grid.dimension}D"
        report(name, size, seconds, seconds / forward_solve_seconds(grid))


def tomography(sizes: tuple[int, ...]) -> None:
    heading(
        "10,000 rays, a Matérn prior of range 0.2, and noise of 0.005",
        *("Nodes", "Solver", "Mean, seconds", "Sd field, seconds", "Exact"),
    )
    for cells in sizes:
        space = bf.Space(mesh.create_unit_square(WORLD, cells, cells))
        problem = bf.InverseProblem(prior=bf.matern(space, range=0.2))
        rays = bf.Rays(space, *crossing_rays(10_000, 2), sd=0.005)
        rays = problem.simulate(problem.sample_prior(1, 0)[0], sensors=rays, seed=0)
        for_mean, posterior = timed(partial(problem.condition, rays))
        for_sd, sd = timed(posterior.std)
        report(f"{space.dofs:,}", posterior.solver, for_mean, for_sd, sd.exact)


def views() -> None:
    heading(
        "The sd field of another experiment, for 100 sensors on 10,000 nodes",
        *("Noise over signal", "Seconds", "Plain samples, seconds", "Largest error"),
    )
    space, points = Grid(2, 10_000).space(), np.random.default_rng(0).uniform(size=(100, 2))
    problem = bf.InverseProblem(A=space.laplacian(), prior=bf.matern(space, range=0.3))
    other = space.advection_diffusion(velocity=[5.0, 0.0])
    for noise in (1e-1, 1e-4):
        posterior = problem.condition(bf.Sensors(space, points, np.zeros(100), 0.02 * noise))
        seconds, sd = timed(partial(posterior.std, of=other))
        shares = sd.error.x.array / np.maximum(sd.value.x.array, 1e-300)
        plain = timed(partial(posterior.sample, 556, 0, of=other))[0]
        report(noise, seconds, plain, f"{WORLD.allreduce(shares.max(), max):.1%}")
