"""What a command prints on stderr besides errors: progress and warnings."""

import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mpi4py import MPI

from bayes_fem.errors import ModelWarning
from bayes_fem.progress import is_detail, print_line
from bayes_fem.stopwatch import Stages

_QUIET_SECONDS = 5.0
_QUIET_DOFS = 200_000


class Console(logging.Handler):
    """A log handler that shows progress once a run proves long, and collects `ModelWarning`s.

    Args:
        comm: The ranks that share the mesh. Only rank 0 prints.
        verbose: Show progress from the start, and the details of the methods too.
        is_silent: Print nothing, since other ranks that solve the same problem do.

    Attributes:
        stage: `with console.stage(name)` adds the time of a block to the stage of that name.
    """

    def __init__(self, comm: MPI.Comm, verbose: bool, is_silent: bool = False) -> None:
        super().__init__()
        self.stage = Stages()
        self._comm, self._prints = comm, comm.rank == 0 and not is_silent
        self._verbose = self._shows_at_once = verbose
        self._last_shown = ""
        self._start = time.perf_counter()
        self._caveats: list[tuple[str | None, str]] = []
        self._show_other_warning = warnings.showwarning

    @property
    def seconds(self) -> float:
        """The time since the console was opened."""
        return time.perf_counter() - self._start

    def expect(self, dofs: int) -> None:
        """Announce the number of unknowns, so that a large problem shows progress at once."""
        self._shows_at_once |= dofs > _QUIET_DOFS

    def caveats(self) -> list[str]:
        """Return the warnings collected so far on all ranks, without repeats. Collective."""
        return list(dict.fromkeys(self._comm.allreduce([text for _, text in self._caveats])))

    def mark(self) -> int:
        """Return the current position in this rank's list of warnings, for `forget_since`."""
        return len(self._caveats)

    def forget_since(self, mark: int) -> None:
        """Drop the warnings collected after `mark`, because that attempt was abandoned."""
        del self._caveats[mark:]

    def forget_before(self, mark: int, stages: Sequence[str]) -> None:
        """Drop the warnings that some stages gave before `mark`, because those have run again."""
        self._caveats[:mark] = [each for each in self._caveats[:mark] if each[0] not in stages]

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log record with the elapsed time, if progress is being shown and it is news."""
        if is_detail(record) and not self._verbose:
            return
        is_due = self._shows_at_once or self.seconds > _QUIET_SECONDS
        if is_due and (message := record.getMessage()) != self._last_shown:
            self._last_shown = message
            self.say(f"[{self.seconds:6.1f} s] {message}")

    def say(self, line: str) -> None:
        """Print a line on stderr, on rank 0 only."""
        if self._prints:
            print_line(line)

    def collect_warning(self, message: Warning | str, *details: Any, **more: Any) -> None:
        """Keep a `ModelWarning` for later, and show any other. Replaces `warnings.showwarning`."""
        if isinstance(message, ModelWarning):
            self._caveats.append((self.stage.current, str(message)))
        else:
            self._show_other_warning(message, *details, **more)


@contextmanager
def open_console(comm: MPI.Comm, verbose: bool, is_silent: bool = False) -> Iterator[Console]:
    """Send the library's log and warnings to a new `Console` while the block runs. Collective.

    The warnings are printed only if the block succeeds, so that a failure prints a single line.
    """
    console, logger = Console(comm, verbose, is_silent), logging.getLogger("bayes_fem")
    logger.setLevel(logging.INFO)
    logger.addHandler(console)
    try:
        with warnings.catch_warnings(action="always", category=ModelWarning):
            warnings.showwarning = console.collect_warning  # type: ignore[assignment]
            yield console
    finally:
        logger.removeHandler(console)
    for caveat in console.caveats():
        console.say(f"bayes-fem: warning: {caveat}")
