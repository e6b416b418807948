"""A steady flux on one face of a cube, from sensors inside it."""

import numpy as np
import ufl
from dolfinx import fem

import bayes_fem as bf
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
