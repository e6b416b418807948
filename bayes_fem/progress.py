"""Reporting the progress of long work: by a bar on a terminal or in a notebook, or in the log."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mpi4py import MPI

logger = logging.getLogger("bayes_fem")

DETAIL = {"is_detail": True}
"""The `extra` of a log record that the commands show only with `--verbose`."""

_DELAY_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 3.0
_WITH_TOTAL = "{n:,} of {total:,} {desc} |{bar}| {elapsed}, about {remaining} left{postfix}"
_WITHOUT_TOTAL = "{desc}: {n:,} so far, in {elapsed}{postfix}"


def is_detail(record: logging.LogRecord) -> bool:
    """Whether a record was logged with `extra=DETAIL`."""
    return getattr(record, "is_detail", False)


@dataclass(eq=False)
class Task:
    """A piece of long work that is under way. Nothing here is collective.

    Attributes:
        what: What is counted, in the plural, such as "samples".
        total: How many there will be, if that is known. It may be changed on the way.
        done: How many are done.
        note: A few words on the present state.
    """

    what: str
    total: int | None = None
    done: int = 0
    note: str = ""
    _started: float = field(default_factory=time.monotonic)
    _logged: float = field(default_factory=time.monotonic)
    _bar: Any = None
    _last_error: object = field(default_factory=lambda: getattr(sys, "last_value", None))

    def __str__(self) -> str:
        count = f"{self.done:,}" if self.total is None else f"{self.done:,} of {self.total:,}"
        return f"{count} {self.what}" + (f": {self.note}" if self.note else "")

    def advance(self, count: int = 1, *, note: str | None = None) -> None:
        """Count some more as done, and replace the note if one is given."""
        self.update(self.done + count, note=note)

    def update(self, done: int, *, note: str | None = None) -> None:
        """Set how many are done, and replace the note if one is given."""
        self.done, self.note, now = int(done), self.note if note is None else note, time.monotonic()
        if not _running or now - _running[0]._started < _DELAY_SECONDS:
            return
        if _shows_bars():
            _running[0]._draw([x for x in _running[1:] if now - x._started >= _DELAY_SECONDS], now)
        elif now - self._logged > _SECONDS_BETWEEN_LINES:
            self._logged = now
            logger.info("%s", str(self))

    def _draw(self, parts: list["Task"], now: float) -> None:
        """Draw the bar. The parts of the work share its line, since a notebook redraws only one."""
        total = None if self.total is None else max(self.total, self.done)
        shown = {
            "bar_format": _WITH_TOTAL if total else _WITHOUT_TOTAL,
            "total": total,
            "postfix": ", ".join(filter(None, [self.note, *map(str, parts)])),
        }
        if self._bar is None:
            from tqdm import tqdm

            # With any delay, tqdm does not draw an empty bar first.
            style = {"leave": False, "dynamic_ncols": True, "miniters": 0, "smoothing": 0}
            self._bar = tqdm(desc=self.what, delay=1e-9, **style, **shown)
            self._bar.start_t -= now - self._started
            self._bar.last_print_t = 0
        vars(self._bar).update(shown)
        self._bar.update(self.done - self._bar.n)


_running: list[Task] = []


@contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Task]:
    """Report the progress of a block, which calls `advance` or `update` of the `Task`.

    After two seconds, rank 0 shows a bar if stderr is a terminal or a notebook, and removes it at
    the end. Otherwise a line goes to the logger "bayes_fem" every few seconds. Blocks may be
    nested. The variable BAYES_FEM_PROGRESS, set to 1 or 0, forces the bar on or off.

    Args:
        what: What is counted, in the plural, such as "samples".
        total: How many there will be, if that is known.
    """
    task = Task(what, total)
    # A notebook keeps the last traceback, and with it any generator that was interrupted.
    for abandoned in [each for each in _running if each._last_error is not task._last_error]:
        _finish(abandoned)
    _running.append(task)
    try:
        yield task
    finally:
        _finish(task)


def tracked[T](items: Iterable[T], what: str) -> Iterator[T]:
    """Yield the items, and report the progress through them as `progress_bar` does."""
    with progress_bar(what, len(items) if isinstance(items, Sized) else None) as task:
        for item in items:
            yield item
            task.advance()


def print_line(line: str) -> None:
    """Print a line on stderr, above any progress bar."""
    if _running and _running[0]._bar is not None:
        _running[0]._bar.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr, flush=True)


def _finish(task: Task) -> None:
    _running[:] = [each for each in _running if each is not task]
    if task._bar is not None:
        task._bar.close()


def _shows_bars() -> bool:
    is_watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    is_wanted = {"0": False, "1": True}.get(os.environ.get("BAYES_FEM_PROGRESS", ""), is_watched)
    return is_wanted and MPI.COMM_WORLD.rank == 0
