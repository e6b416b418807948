"""A steady flux on one face of a cube, from sensors inside it; and solves for a coefficient."""

from functools import partial

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.pde import Prescribed
from benchmarks.cases import Grid, forward_solve_seconds, heading, report, smooth_q, timed


def flux_problem(grid: Grid, **options: object) -> tuple[bf.Space, bf.InverseProblem]:
    """−Δz + q z = 0, with the flux u through the top and z = 0 at the bottom."""
    space = grid.space()
    top = bf.facet_space(space, lambda x: np.isclose(x[2], 1))
    z, u, v = fem.Function(space.V), fem.Function(top.V), ufl.TestFunction(space.V)
    inside = ufl.inner(ufl.grad(z), ufl.grad(v)) + smooth_q(space.mesh) * z * v
    F = inside * ufl.dx(degree=2 * grid.degree + 2) - u * v * top.measure
    bottom = Prescribed(0.0, lambda x: np.isclose(x[2], 0))
    model = bf.PDE(F, state=z, unknown=u, bcs=[bottom])
    prior = bf.Gaussian(500 * top.laplacian(walls=bf.Neumann(), reaction=50.0) ** -2)
    return space, bf.InverseProblem(forward=model, prior=prior, **options)  # type: ignore[arg-type]


def mean_and_sd(
    grid: Grid, count: int, noise: float, **options: object
) -> tuple[float, float, str]:
    """The seconds from the mesh to the mean, those more for the sd of u, and how that was found."""
    points = np.random.default_rng(0).uniform((0, 0, 0.7), (1, 1, 0.98), (count, 3))
    values = 0.1 * np.exp(8 * (points[:, 2] - 1)) * np.cos(5 * points[:, 0]) * points[:, 1]

    def condition() -> bf.Posterior:
        space, problem = flux_problem(grid, **options)
        return problem.condition(bf.Sensors(space, points, values, sd=noise))

    grid.space()
    mean, posterior = timed(condition)
    rest, sd = timed(posterior.std)
    return mean, rest, f"{posterior.solver}, {'exact' if sd.exact else 'estimated'}"


def weak_forms(large: bool) -> None:
    grids = [Grid(3, 59_000), Grid(3, 59_000, unstructured=True)]
    grids += [Grid(3, 300_000)] * large
    mean_and_sd(Grid(3, 1000), 10, 1e-3)
    heading(
        "A flux on a face of a cube, in forward solves",
        *("Mesh", "Unit, s", "Sensors", "Noise", "Options", "Mean", "Mean and sd", "Solver and sd"),
    )
    for grid in grids:
        unit = forward_solve_seconds(grid)
        rows: list[tuple[int, float, dict[str, object]]] = [(100, 1e-3, {})]
        if grid == grids[0]:
            rows += [(100, 1e-6, {}), (100, 1e-3, {"method": "iterative"})]
            rows += [(100, 1e-3, {"method": "iterative", "rtol": 1e-3})]
            rows += [(10_000, 1e-3, {}), (10_000, 1e-3, {"solver": "general"})]
        for count, noise, options in rows:
            mean, rest, how = mean_and_sd(grid, count, noise, **options)
            report(grid, unit, count, noise, options or "", mean / unit, (mean + rest) / unit, how)


def coefficient_seconds(grid: Grid, repeats: int) -> list[float]:
    """Those of a state for a new u, of its gradient, and of each of a block of adjoints."""
    space = grid.space()
    fields, options = bf.Space(space.mesh), SolverOptions().tighter(1e-4)
    z, u, v = fem.Function(space.V), fem.Function(fields.V), ufl.TestFunction(space.V)
    F = ufl.exp(u) * ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx - v * ufl.dx
    model = bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(0.0)]).frozen()
    duals, sizes = np.ones((32, len(model.range.root_volumes))), np.linspace(1, 2, repeats + 1)
    first, *others = (fields.interpolate(lambda x, a=a: a * np.sin(5 * x[0]) * x[1]) for a in sizes)
    warm = model.linearised(first, options).linearise(None, options)
    warm.apply(warm.apply_adjoint(duals[0]))
    del warm
    solve, tangents = timed(lambda: [model.linearised(each, options) for each in others])
    maps = [each.linearise(None, options) for each in tangents]
    gradient, _ = timed(lambda: [each.apply_adjoint(duals[0]) for each in maps])
    adjoint = tangents[-1].linearise(None, options.for_solves(300)).apply_adjoint
    start, block = (timed(partial(adjoint, duals))[0] for _ in range(2))
    return [solve / repeats, gradient / repeats, max(start - block, 0.0), block / len(duals)]


def coefficients(large: bool) -> None:
    grids = [Grid(2, 1089), Grid(2, 4225, degree=2), Grid(2, 66_049, degree=2), Grid(3, 24_389)]
    grids += [Grid(2, 1_000_000), Grid(3, 250_000)] * large
    heading(
        "−∇·(exp(u) ∇z) = 1 for a new u, in forward solves",
        *("Mesh", "Unit, ms", "State", "Gradient", "Set-up of a block", "Each adjoint in it"),
    )
    for grid in grids:
        unit, repeats = forward_solve_seconds(grid), 50 if grid.unknowns < 10_000 else 1
        report(grid, 1e3 * unit, *(each / unit for each in coefficient_seconds(grid, repeats)))
