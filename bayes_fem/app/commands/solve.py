"""Compute the posterior of a problem file."""

import argparse
import itertools
import logging
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.outputs.quantities import compute_outputs
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.app.reporting.console import Console, open_console
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.adaptation import refine_to_tolerance
from bayes_fem.app.solving.solved import SolvedProblem, solve_problem
from bayes_fem.errors import ModelWarning
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.io.results import write_columns, writing_results
from bayes_fem.io.results_folder.publishing import check_destination
from bayes_fem.parallel import on_root
from bayes_fem.plot import plot_fields
from bayes_fem.posterior.resolution import RULE_OF_THUMB

_log = logging.getLogger(__name__)

_SAMPLES_SHOWN = 5
_PREDICTION_TITLES = {"mean": "prediction, with the trend", "std": "sd of the prediction"}
# Where the trend cannot be mapped, it is taken off the readings instead.
_DETRENDED_TITLES = {
    "state": "state, without the trend",
    "state_std": "sd of the state, without the trend",
    "readings": "readings less the trend",
}
_RESIDUAL_TITLES = _DETRENDED_TITLES | {"sample_0": "sample of the residual"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem solve`."""
    shared.add_problem(parser)
    shared.add_output(parser)


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Solve the problem, save the results in `arguments.out` and print a summary. Collective."""
    file = read_problem_file(arguments.problem, comm)
    on_root(comm, lambda: check_destination(arguments.out))
    with open_console(comm, arguments.verbose) as console, exclusive_form_cache(comm):
        if file.problem.mesh.estimate_error:
            warnings.filterwarnings("ignore", RULE_OF_THUMB, ModelWarning)
        solved = refine_to_tolerance(solve_problem(file, comm, console), console)
        report = compute_outputs(solved, console.stage)
        _write(solved, report, arguments.out, console)
    print(
        f"Solved for {solved.space.dofs:,} unknowns on {comm.size} rank(s) "
        f"in {report.summary['seconds']['total']:.1f} s.",
        f"Solver: {report.summary['solver']}",
        *report.lines,
        f"Results are in {arguments.out.resolve()}",
        sep="\n",
    )


def _write(solved: SolvedProblem, report: Report, out: Path, console: Console) -> None:
    later = iter(report.samples)
    shown = list(itertools.islice(later, _SAMPLES_SHOWN))
    _log.info("writing the results")
    samples = itertools.chain(shown, later)
    with ExitStack() as publish:
        with console.stage("writing"):
            results = writing_results(out, report.fields, report.summary, samples)
            staging = publish.enter_context(results)
            for name, columns in report.tables.items():
                on_root(solved.space.comm, partial(write_columns, staging / name, columns))
            if report.draws:
                bf.write_draws(staging / "draws.nc", report.draws, solved.space.comm)
        if solved.output.plots:
            with console.stage("plots"):
                _plot(staging / "posterior.png", solved, report.fields, shown)
                on_root(solved.space.comm, partial(_plot_checks, staging, solved, report))
        report.put("warnings", console.caveats())
        report.put("seconds.stages", console.stage.seconds)
        report.put("seconds.total", console.seconds)


def _plot_checks(folder: Path, solved: SolvedProblem, report: Report) -> None:
    from bayes_fem.plot import figures, sensors

    if solved.sensors is not None and "loo.csv" in report.tables:
        figure = sensors.leave_one_out(solved.sensors.points, report.tables["loo.csv"])
        figures.save_png(figure, folder / "loo.png")
    if report.densities:
        figures.save_png(sensors.densities(report.densities), folder / "hyperparameters.png")


def _plot(
    path: Path, solved: SolvedProblem, fields: dict[str, fem.Function], samples: list[fem.Function]
) -> None:
    problem, sensors = solved.file.problem, solved.sensors
    readings, titles = None if sensors is None else sensors.values, {}
    # Without a forward operator, the state and the prediction would only repeat the mean.
    hidden: tuple[str, ...] = () if problem.forward else ("state", "prediction")
    if solved.prediction:
        hidden += ("state", "residual")
        titles = _PREDICTION_TITLES if solved.predicts else {}
    elif sensors is not None and sensors.covariates is not None:
        readings = readings - sensors.covariates @ solved.posterior.coefficients.mean
        hidden += ("truth",) * solved.predicts
        titles = _RESIDUAL_TITLES if solved.predicts else _DETRENDED_TITLES
    if solved.predicts and solved.output.threshold is not None:
        titles = titles | {"exceedance": f"probability of a value > {solved.output.threshold:g}"}
    if solved.predicts and "std" not in fields and "state_std" in fields:
        fields = {name.removeprefix("state_"): field for name, field in fields.items()}
    names = sorted(fields, key=lambda name: not name.startswith("prediction"))
    shown = {n: fields[n] for n in names if not n.startswith(hidden) and not n.endswith("_error")}
    plot_fields(
        path,
        shown,
        None if sensors is None else sensors.points,
        readings,
        samples=samples,
        level=solved.output.level,
        threshold=solved.output.threshold,
        cells=solved.cells_of_interest,
        titles=titles,
    )
