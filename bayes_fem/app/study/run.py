"""Setting up and saving a study, for the commands `refine` and `contraction`."""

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
from bayes_fem.app.reporting.console import Console, open_console
from bayes_fem.app.reporting.inputs import put_inputs
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.study.journal import FileJournal, resumable
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.io.results import writing_results
from bayes_fem.parallel import on_root

_NOT_PART_OF_THE_STUDY = ("run", "verbose", "out", "problem")


@dataclass(frozen=True)
class StudyRun:
    """A study in progress.

    Attributes:
        file: The problem file.
        out: The results folder.
        comm: The ranks of the job.
        console: Shows progress and collects warnings.
        journal: Saves each finished step, so that an interrupted study can resume.
    """

    file: ProblemFile
    out: Path
    comm: MPI.Comm
    console: Console
    journal: FileJournal

    def publish(
        self,
        entries: Mapping[str, Any],
        rows: Mapping[str, Sequence[tables.Row]],
        fields: Mapping[str, fem.Function],
        plot: Callable[[Path], None],
        opening: str | None = None,
    ) -> None:
        """Write the results folder. Collective.

        Args:
            entries: Further entries for summary.json.
            rows: The tables by name. Each goes into the summary and into NAME.csv.
            fields: The fields to save.
            plot: Saves the pictures in the folder that it is given. Only rank 0 calls it.
            opening: What to print first, before the description of the input files.
        """
        inputs = Report()
        put_inputs(self.file, inputs)
        for line in [opening] * bool(opening) + inputs.lines:
            print(line)
        summary = self.file.description() | inputs.summary
        summary |= {name: tables.for_json(table) for name, table in rows.items()}
        with writing_results(self.out, fields, summary) as staging:
            on_root(self.comm, lambda: tables.save(staging, rows))
            if self.file.problem.output.plots:
                on_root(self.comm, lambda: plot(staging))
            summary.update(
                entries,
                resumed_steps=self.journal.resumed,
                warnings=self.console.caveats(),
                seconds={"total": self.console.seconds},
            )


@contextmanager
def running_study(
    file: ProblemFile, arguments: argparse.Namespace, comm: MPI.Comm
) -> Iterator[StudyRun]:
    """Open a console and a journal for the block. Collective."""
    options = {k: v for k, v in vars(arguments).items() if k not in _NOT_PART_OF_THE_STUDY}
    with (
        open_console(comm, arguments.verbose) as console,
        exclusive_form_cache(comm),
        resumable(arguments.out, file, options, comm) as journal,
    ):
        yield StudyRun(file, arguments.out, comm, console, journal)
