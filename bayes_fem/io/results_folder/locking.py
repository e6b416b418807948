"""The lock that keeps two jobs from writing to one results folder.

The lock is a hidden file inside the folder, whose parent may be read-only. If the folder does not
exist yet, the file lies beside it. The system releases the lock of a job that is killed.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bayes_fem.errors import InputError

# mpirun may return from an abort while the rank that holds the lock is still exiting.
_SECONDS_TO_WAIT = 5.0
_held_by_this_process: set[Path] = set()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of a results folder, given by its resolved path, while the block runs.

    Call it on one rank. It may be nested, and it makes the folder's parents.

    Raises:
        InputError: Another process holds the lock for more than a few seconds.
    """
    if folder in _held_by_this_process:
        yield
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside, inside = folder.parent / f".{folder.name}.bayes-fem-lock", folder / ".bayes-fem-lock"
    with ExitStack() as undo:
        # A job that has just made the folder still holds the lock beside it.
        if not folder.exists() or beside.exists():
            undo.enter_context(_locked_file(beside, folder))
        if folder.exists():
            undo.enter_context(_locked_file(inside, folder))
        _held_by_this_process.add(folder)
        undo.callback(_held_by_this_process.remove, folder)
        yield


@contextmanager
def _locked_file(path: Path, folder: Path) -> Iterator[None]:
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() < deadline:
                    time.sleep(0.05)
                    continue
                raise InputError(
                    f"another job is writing its results to {folder}; "
                    "wait for it, or use another folder"
                ) from None
            # The last holder may have deleted this file after it was opened here.
            if _is_still_at(path, os.fstat(file.fileno())):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _is_still_at(path: Path, opened: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), opened)
    return False
