"""What the commands that run a study share: its surroundings, and how it is saved."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dolfinx import fem
from mpi4py import MPI

from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.reporting import tables
from bayes_fem.app.reporting.console import Reporter, reporting
from bayes_fem.app.reporting.inputs import put_inputs
from bayes_fem.app.reporting.report import Findings
from bayes_fem.app.study.journal import Progress, resumable
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.io.results import writing_results
from bayes_fem.io.results_folder.publishing import check_destination
from bayes_fem.parallel import on_root

_NOT_PART_OF_THE_STUDY = ("run", "verbose", "out", "problem")


@dataclass(frozen=True)
class StudyRun:
    file: ProblemFile
    out: Path
    comm: MPI.Comm
    reporter: Reporter
    progress: Progress

    def publish(
        self,
        entries: Mapping[str, Any],
        rows: Mapping[str, Sequence[tables.Row]],
        fields: Mapping[str, fem.Function],
        plot: Callable[[Path], None],
    ) -> None:
        """Write the summary, a CSV file for each table, the fields and the plots."""
        read = Findings()
        put_inputs(self.file, read)
        for line in read.lines:
            print(line)
        summary = self.file.description() | read.summary
        summary |= {name: tables.for_json(table) for name, table in rows.items()}
        with writing_results(self.out, fields, summary) as staging:
            on_root(self.comm, lambda: tables.save(staging, rows))
            if self.file.problem.output.plots:
                on_root(self.comm, lambda: plot(staging))
            summary.update(
                entries,
                resumed_steps=self.progress.resumed,
                warnings=self.reporter.caveats(),
                seconds={"total": self.reporter.seconds},
            )


@contextmanager
def studying(
    file: ProblemFile, arguments: argparse.Namespace, comm: MPI.Comm
) -> Iterator[StudyRun]:
    on_root(comm, lambda: check_destination(arguments.out))
    options = {k: v for k, v in vars(arguments).items() if k not in _NOT_PART_OF_THE_STUDY}
    with (
        reporting(comm, arguments.verbose) as reporter,
        exclusive_form_cache(comm),
        resumable(arguments.out, file, options, comm) as progress,
    ):
        yield StudyRun(file, arguments.out, comm, reporter, progress)
