"""The plots of docs/benchmarks.md, drawn from a new measurement whose tables are printed too."""

from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

import bayes_fem as bf
from benchmarks.cases import Case, Grid, forward_solve_seconds, heading, report
from benchmarks.mean import LAMBDAS, table

FOLDER = Path(__file__).parents[1] / "docs" / "figures"
# Past this, a sensor for every ten unknowns all but fixes the state.
_LEAST_LAMBDA_OF_SENSORS = 1e-14


def figures(large: bool) -> None:
    """On one rank. With `large` the sizes go up to a million unknowns."""
    _against_noise().savefig(FOLDER / "benchmark_noise.png", dpi=110)
    _against_size(large).savefig(FOLDER / "benchmark_size.png", dpi=110)


def _against_noise() -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    grids = Grid(2, 66_000), Grid(3, 59_000)
    for axes, grid in zip(figure.subplots(1, 2, sharey=True), grids, strict=True):
        plain = Case(grid, 0)
        cases = {
            "Example 1": plain,
            "Example 2": replace(plain, example=2),
            "Example 3": replace(plain, example=3),
            "Example 3, q jumps": replace(plain, example=3, jump=True),
            "Your own PDE": replace(plain, sensors=grid.unknowns // 10, walls=bf.Robin(1.0)),
        }
        for name, case in cases.items():
            lambdas = [lam for lam in LAMBDAS if not case.sensors or lam > _LEAST_LAMBDA_OF_SENSORS]
            (costs,) = table(name, [("", case)], check=False, lambdas=lambdas)
            axes.loglog(lambdas, costs, "o-", label=name)
        axes.set(title=f"{grid.dimension}D, {grid.unknowns:,} unknowns", xlim=(1e-3, 1e-23))
        axes.set(xlabel="λ (less noise to the right)", yticks=[1, 2, 5, 10, 20, 50])
        axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Time of the mean, in forward solves")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _against_size(large: bool) -> Figure:
    sizes = [10_000, 30_000, 100_000, 300_000] + [1_000_000] * large
    figure = Figure((10, 3.8), layout="constrained")
    names = "Example 1", "Example 3", "One forward solve"
    heading("Seconds for the mean at λ = 1e-10", "Case", *names)
    for axes, dimension in zip(figure.subplots(1, 2, sharey=True), (2, 3), strict=True):
        rows = []
        for grid in (Grid(dimension, size) for size in sizes):
            cases = (Case(grid, 1e-10, example) for example in (1, 3))
            means = [case.best_posterior(case.data()).seconds for case in cases]
            rows.append([*means, forward_solve_seconds(grid)])
            report(grid, *rows[-1])
        styles = "C0o-", "C2o-", "k--"
        for name, seconds, style in zip(names, zip(*rows, strict=True), styles, strict=True):
            axes.loglog(sizes, seconds, style, label=name)
        axes.set(title=f"{dimension}D", xlabel="Unknowns")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Seconds on one core")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
