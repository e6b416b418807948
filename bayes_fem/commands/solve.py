"""Compute the posterior of a problem file."""

import argparse
import itertools
import logging
from functools import partial
from pathlib import Path

from dolfinx import fem
from mpi4py import MPI

from bayes_fem.commands import arguments as shared
from bayes_fem.commands.case import Case, solve_case
from bayes_fem.commands.findings import Findings
from bayes_fem.commands.quantities import find_all
from bayes_fem.commands.reporting import Reporter, reporting
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.io.folder import check_destination
from bayes_fem.io.problem_file import read_problem_file
from bayes_fem.io.results import write_columns, writing_results
from bayes_fem.parallel import on_root
from bayes_fem.plot import plot_fields

_log = logging.getLogger(__name__)

_SAMPLES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_problem(parser)
    shared.add_output(parser)


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    file = read_problem_file(arguments.problem, comm)
    on_root(comm, lambda: check_destination(arguments.out))
    with reporting(comm, arguments.verbose) as reporter, exclusive_form_cache(comm):
        case = solve_case(file, comm, reporter)
        findings = find_all(case)
        _write(case, findings, arguments.out, reporter)
    print(
        f"Solved for {case.space.dofs:,} unknowns on {comm.size} rank(s) "
        f"in {findings.summary['seconds']['total']:.1f} s.",
        *findings.lines,
        f"Results are in {arguments.out.resolve()}",
        sep="\n",
    )


def _write(case: Case, findings: Findings, out: Path, reporter: Reporter) -> None:
    later = iter(findings.samples)
    shown = list(itertools.islice(later, _SAMPLES_SHOWN))
    _log.info("writing the results")
    samples = itertools.chain(shown, later)
    with writing_results(out, findings.fields, findings.summary, samples) as staging:
        for name, columns in findings.tables.items():
            on_root(case.space.comm, partial(write_columns, staging / name, columns))
        if case.output.plots:
            _plot(staging / "posterior.png", case, findings.fields, shown)
        findings.put("warnings", reporter.caveats())
        findings.put("seconds.total", reporter.seconds)


def _plot(
    path: Path, case: Case, fields: dict[str, fem.Function], samples: list[fem.Function]
) -> None:
    # Without a forward operator the state is u over again.
    hidden = () if case.file.problem.forward else ("state",)
    shown = {
        name: field
        for name, field in fields.items()
        if not name.startswith(hidden) and not name.endswith("_error")
    }
    plot_fields(
        path,
        shown,
        *([] if case.sensors is None else [case.sensors.points, case.sensors.values]),
        samples=samples,
        level=case.output.level,
        threshold=case.output.threshold,
    )
