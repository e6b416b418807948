"""What a command says on stderr besides errors: progress and caveats."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpi4py import MPI

from bayes_fem.errors import ModelWarning
from bayes_fem.stopwatch import Stages

_QUIET_SECONDS = 5.0
_QUIET_DOFS = 200_000


class Reporter(logging.Handler):
    """Shows the library's log once a run proves long, and collects its `ModelWarning`s."""

    def __init__(self, comm: MPI.Comm, verbose: bool) -> None:
        super().__init__()
        self.stage = Stages()
        self._comm = comm
        self._verbose = verbose
        self._start = time.perf_counter()
        self._caveats: list[str] = []
        self._show_other_warning = warnings.showwarning

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def expect(self, dofs: int) -> None:
        """A large problem shows progress from the start, as one step of it can take long."""
        self._verbose |= dofs > _QUIET_DOFS

    def caveats(self) -> list[str]:
        """Those of all ranks so far, each once. Collective."""
        return list(dict.fromkeys(self._comm.allreduce(self._caveats)))

    def mark(self) -> int:
        return len(self._caveats)

    def forget_since(self, mark: int) -> None:
        """Drop the caveats of an attempt that is given up."""
        del self._caveats[mark:]

    def emit(self, record: logging.LogRecord) -> None:
        if self._verbose or self.seconds > _QUIET_SECONDS:
            self.say(f"[{self.seconds:6.1f} s] {record.getMessage()}")

    def say(self, line: str) -> None:
        if self._comm.rank == 0:
            print(line, file=sys.stderr, flush=True)

    def take_warning(self, message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, ModelWarning):
            self._caveats.append(str(message))
        else:
            self._show_other_warning(message, *details, **more)


@contextmanager
def reporting(comm: MPI.Comm, verbose: bool) -> Iterator[Reporter]:
    """Caveats are printed when the block succeeds, so that a failure is a single line."""
    reporter, logger = Reporter(comm, verbose), logging.getLogger("bayes_fem")
    logger.setLevel(logging.INFO)
    logger.addHandler(reporter)
    try:
        with warnings.catch_warnings(action="always", category=ModelWarning):
            warnings.showwarning = reporter.take_warning  # type: ignore[assignment]
            yield reporter
    finally:
        logger.removeHandler(reporter)
    for caveat in reporter.caveats():
        reporter.say(f"bayes-fem: warning: {caveat}")
