"""The cost of the posterior mean in forward solves."""

from collections.abc import Sequence
from dataclasses import replace

import bayes_fem as bf
from benchmarks.cases import Case, Grid, distance, forward_solve_seconds, heading, report

LAMBDAS = (1e-4, 1e-6, 1e-10, 1e-14, 1e-18, 1e-22)
LARGE_LAMBDAS = (1e-4, 1e-14, 1e-18, 1e-22)
SMALL = (Grid(2, 66_000), Grid(2, 66_000, True), Grid(3, 59_000), Grid(3, 59_000, True))


def table(
    title: str, rows: list[tuple[str, Case]], check: bool, lambdas: Sequence[float] = LAMBDAS
) -> list[list[float]]:
    """Print the cost of each case at each λ, and return the costs.

    With `check`, each mean is compared with one solved for to a thousandth of the tolerance.
    """
    costs: list[list[float]] = []
    columns = (f"λ = {lam:g}" for lam in lambdas)
    heading(f"{title}: forward solves (iterations)", "Case", "Unit, s", *columns, "Worst error")
    for name, row in rows:
        cells, errors, unit = [], [], forward_solve_seconds(row.grid)
        costs.append([])
        for lam in lambdas:
            case = replace(row, lam=lam)
            data = case.data()
            posterior = case.best_posterior(data)
            costs[-1].append(posterior.seconds / unit)
            cells.append(f"{costs[-1][-1]:.1f} ({posterior.iterations})")
            if check:
                exact = case.posterior(data, rtol=1e-9).mean
                errors.append(distance(posterior.space, posterior.mean, exact))
            del posterior
        report(f"{row.grid}{name}", unit, *cells, f"{max(errors):.0e}" if errors else "")
    return costs


def example_1(large: bool) -> None:
    if large:
        grids = (Grid(2, 1_000_000), Grid(2, 1_000_000, True), Grid(3, 1_000_000))
        table("Example 1", [("", Case(grid, 0)) for grid in grids], False, LARGE_LAMBDAS)
        return
    rows = []
    for grid in SMALL:
        rows.append(("", Case(grid, 0)))
        if not grid.unstructured:
            rows.append((", q jumps", Case(grid, 0, jump=True)))
            rows.append((", 10,000 sensors", Case(grid, 0, sensors=10_000)))
    table("Example 1", rows, check=True)


def elements(large: bool) -> None:
    size = 600_000 if large else 60_000
    grids = [Grid(2, size, degree=degree, graded=True) for degree in (1, 2, 3)]
    grids += [Grid(3, size, degree=degree, graded=True) for degree in (1, 2)]
    for dimension in (2, 3):
        grids += [Grid(dimension, size, degree=degree, tensor_cells=True) for degree in (1, 2)]
        grids.append(Grid(dimension, size, tensor_cells=True, stretched=True))
    table(
        "Example 1 on other elements",
        [("", Case(grid, 0)) for grid in grids],
        not large,
        (1e-6, 1e-10, 1e-14, 1e-22),
    )


def fractional(large: bool) -> None:
    grids = (Grid(2, 1_000_000), Grid(3, 300_000)) if large else SMALL[:3]
    rows = [(f", Example {number}", Case(grid, 0, number)) for grid in grids for number in (2, 3)]
    table("Examples 2 and 3", rows, not large, (1e-4, 1e-14) if large else LAMBDAS)


def jumps(large: bool) -> None:
    """Example 3, whose A is fractional, with a smooth q and with one that jumps to 1,000."""
    grids = [Grid(2, 1_000_000)] if large else SMALL[:3]
    names = {False: "", True: ", q jumps"}
    rows = [(name, Case(grid, 0, 3, jump)) for grid in grids for jump, name in names.items()]
    table("Example 3 with a jump in q", rows, not large, (1e-4, 1e-10, 1e-14))


def own_pde(large: bool) -> None:
    """A flow with the prior's walls or with others, and a sensor for every ten unknowns."""
    grids = [Grid(2, 1_000_000)] if large else SMALL[:3]
    rows = [
        (f", {type(walls).__name__} walls", Case(grid, 0, sensors=grid.unknowns // 10, walls=walls))
        for grid in grids
        for walls in (bf.Dirichlet(), bf.Robin(1.0))
    ]
    table("A PDE of your own", rows, not large, (1e-6, 1e-10))
