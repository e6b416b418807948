"""The finished steps of a study, kept on disk until its results are, so that it can resume."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mpi4py import MPI
from pydantic import TypeAdapter, ValidationError

from bayes_fem.app.problem_file.fingerprint import fingerprint
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.io.results_folder.publishing import nearest_existing
from bayes_fem.parallel import on_root

_log = logging.getLogger(__name__)


class FileJournal:
    """A `studies.journal.Journal` that saves each finished step in a JSON file. Collective.

    Args:
        path: The file, which need not exist yet.
        fingerprint: Identifies the study's inputs. Steps saved under another one are ignored.
        comm: The ranks of the job. Rank 0 reads and writes the file.
    """

    def __init__(self, path: Path, fingerprint: str, comm: MPI.Comm) -> None:
        self._path, self._fingerprint, self._comm = path, fingerprint, comm
        self._draft = path.with_name(path.name + ".new")
        self._steps: dict[str, Any] = on_root(comm, self._read)
        self.resumed = 0
        """How many steps were taken from an earlier run."""

    def __call__[T](self, step: str, kind: type[T], work: Callable[[], T]) -> T:
        """Return the saved result of `step`, or compute it by `work` and save it. Collective.

        `kind` is the dataclass that `work` returns.
        """
        with suppress(KeyError, ValidationError):
            found = TypeAdapter(kind).validate_python(self._steps[step])
            _log.info("resuming: %s is known from an interrupted run", step)
            self.resumed += 1
            return found
        result: Any = work()
        self._steps[step] = asdict(result)
        on_root(self._comm, self._write)
        return result

    def discard(self) -> None:
        """Delete the file. Call it on one rank."""
        for path in (self._path, self._draft):
            path.unlink(missing_ok=True)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes())[self._fingerprint])
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _write(self) -> None:
        text = json.dumps({self._fingerprint: self._steps}, default=lambda number: number.item())
        self._draft.write_text(text, encoding="utf-8")
        self._draft.replace(self._path)


@contextmanager
def resumable(
    out: Path, file: ProblemFile, options: Mapping[str, Any], comm: MPI.Comm
) -> Iterator[FileJournal]:
    """Give the block a study's journal, which is deleted if the block succeeds. Collective.

    Args:
        out: The results folder. The journal is hidden in it, or in its nearest existing parent.
        file: The problem file. Changing it, or a file that it names, starts the study afresh.
        options: The command's options. Changing them also starts the study afresh.
        comm: The ranks of the job.
    """
    out = out.resolve()
    path = on_root(comm, lambda: nearest_existing(out) / f".{out.name}.bayes-fem-progress")
    journal = FileJournal(path, on_root(comm, lambda: fingerprint(file, options)), comm)
    yield journal
    on_root(comm, journal.discard)
