"""Compute the posterior of a problem file."""

import argparse
import itertools
import logging
import warnings
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.outputs import pictures
from bayes_fem.app.outputs.grids import write_grids
from bayes_fem.app.outputs.inference import reported_draws, transform_to_favour
from bayes_fem.app.outputs.quantities import compute_outputs
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.app.reporting.console import Console, open_console
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.adaptation import refine_to_tolerance
from bayes_fem.app.solving.chains import ChainRun
from bayes_fem.app.solving.solved import SolvedProblem, solve_problem
from bayes_fem.errors import ModelWarning
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.io.results import write_columns, writing_results
from bayes_fem.parallel import on_root
from bayes_fem.posterior.resolution import RULE_OF_THUMB

_log = logging.getLogger(__name__)

_SAMPLES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem solve`."""
    shared.add_problem(parser)
    shared.add_output(parser)


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Solve the problem, save the results in `arguments.out` and print a summary. Collective."""
    file = read_problem_file(arguments.problem, comm)
    chains = ChainRun.of(file, arguments.out, comm) if file.problem.is_sampled else None
    # Each group of ranks that runs chains has a copy of the problem, and the first one reports.
    group = chains.group if chains else comm
    reports = comm.rank < group.size
    with (
        open_console(group, arguments.verbose, not reports) as console,
        exclusive_form_cache(group),
    ):
        if file.problem.mesh.estimate_error:
            warnings.filterwarnings("ignore", RULE_OF_THUMB, ModelWarning)
        # The report has a steadier verdict than a fit's or a hierarchical posterior's.
        warnings.filterwarnings("ignore", "this Laplace approximation is", ModelWarning)
        solved = refine_to_tolerance(solve_problem(file, group, console), console)
        if chains:
            with console.stage("mcmc"):
                solved = chains.sampled(solved, reported_draws, transform_to_favour(solved))
        with chains.finishing(solved) if chains else nullcontext():
            if reports:
                report = compute_outputs(solved, console.stage)
                _write(solved, report, arguments.out, console, comm.size)
    if not reports:
        return
    size = f"{solved.space.dofs:,} unknowns"
    if not solved.is_one_field:
        size = f"{solved.posterior.space.size:,} unknown(s), with {solved.space.dofs:,} nodes,"
    print(
        f"Solved for {size} on {comm.size} rank(s) in {report.summary['seconds']['total']:.1f} s.",
        f"Solver: {report.summary['solver']}",
        *report.lines,
        f"Results are in {arguments.out.resolve()}",
        sep="\n",
    )


def _write(solved: SolvedProblem, report: Report, out: Path, console: Console, ranks: int) -> None:
    later = iter(report.samples)
    shown = list(itertools.islice(later, _SAMPLES_SHOWN))
    _log.info("writing the results")
    samples = itertools.chain(shown, later)
    with ExitStack() as publish:
        with console.stage("writing"):
            results = writing_results(
                out, report.fields, report.summary, samples, series=report.series
            )
            staging = publish.enter_context(results)
            # The first field may lie on a wall only.
            report.put("dofs", solved.space.dofs)
            report.summary |= {"ranks": ranks, "pieces": solved.space.comm.size}
            for name, columns in report.tables.items():
                on_root(solved.space.comm, partial(write_columns, staging / name, columns))
            write_grids(staging, solved, report)
            if report.draws:
                bf.write_draws(staging / "draws.nc", report.draws, solved.space.comm)
        if solved.output.plots:
            with console.stage("plots"):
                pictures.draw(staging, solved, report, shown)
        report.put("warnings", console.caveats())
        report.put("seconds.stages", console.stage.seconds)
        report.put("seconds.total", console.seconds)
