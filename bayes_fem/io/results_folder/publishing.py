"""Putting results into a folder so that a fault loses nothing and others' files stay untouched.

Files are written to a hidden staging folder, and one rename commits them. A new results folder
is that rename. An existing one may hold the user's files, or be a mount point, so it stays: the
rename marks the staging folder complete, and its files are then moved in. Whoever next opens the
folder finishes that move if it was cut short.
"""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.io.results_folder.locking import locked
from bayes_fem.parallel import on_root

SUMMARY = "summary.json"
FORMAT_VERSION = 2
_COMPLETE = ".bayes-fem-complete"


@contextmanager
def publishing(folder: Path, summary: Mapping[str, Any], comm: MPI.Comm) -> Iterator[Path]:
    """Yield an empty folder whose files replace the results in `folder` at the end. Collective.

    `summary` is written as summary.json when the block ends, with the list of files added. If the
    block fails, `folder` is left as it was.
    """
    with reserving(folder, comm):
        folder = folder.resolve()
        staging = on_root(comm, lambda: _new_staging(folder))
        try:
            yield staging
            comm.barrier()
            on_root(comm, lambda: _commit(staging, folder, summary))
        finally:
            if comm.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def reserving(folder: Path, comm: MPI.Comm) -> Iterator[None]:
    """Keep other jobs from writing results to `folder` while the block runs. Collective.

    It is cheap enough to enter before computing the results, and may be nested. It also completes
    an interrupted replacement.

    Raises:
        InputError: The folder cannot take results, or another job has reserved it.
    """

    def reserve() -> None:
        existing = nearest_existing(folder.resolve())
        if not existing.is_dir():
            raise InputError(f"cannot write results to {folder}: {existing} is not a folder")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"cannot write results to {folder}: {existing} is read-only")
        lock.enter_context(locked(folder.resolve()))
        _finish_moving_in(folder)
        _our_files(folder / SUMMARY)

    with ExitStack() as lock:
        on_root(comm, reserve)
        yield


def read_summary(folder: Path) -> dict[str, Any]:
    """Return a folder's summary.json, completing any interrupted replacement. For one rank."""
    _finish_moving_in(folder)
    return _parse_summary(folder / SUMMARY)


def _parse_summary(path: Path) -> dict[str, Any]:
    try:
        summary: dict[str, Any] = json.loads(path.read_bytes())
        version, _ = summary["format_version"], summary["versions"]["bayes_fem"]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} was not written by bayes-fem; use another folder") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format {version}; this bayes-fem knows those up to {FORMAT_VERSION}"
        )
    return summary


def _our_files(summary_path: Path) -> set[str]:
    """The files that the summary lists, if there is one."""
    if not summary_path.exists():
        return set()
    listed = _parse_summary(summary_path).get("files", [])
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise InputError(f"{summary_path} is damaged: its files are not a list of names")
    names = set(listed)
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise InputError(f"{summary_path} lists files outside its folder")
    return names


def nearest_existing(folder: Path) -> Path:
    """Return `folder` if it exists, and otherwise its nearest ancestor that does."""
    return next(path for path in (folder, *folder.parents) if path.exists())


def _files_below(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _new_staging(folder: Path) -> Path:
    home, prefix = nearest_existing(folder), f".{folder.name}.bayes-fem-partial-"
    for left_by_killed_run in home.glob(glob.escape(prefix) + "*"):
        shutil.rmtree(left_by_killed_run)
    staging = home / (prefix + uuid.uuid4().hex[:8])
    staging.mkdir()
    return staging


def _commit(staging: Path, folder: Path, summary: Mapping[str, Any]) -> None:
    files = _files_below(staging)
    complete_summary = {"format_version": FORMAT_VERSION, **summary, "files": files}
    try:
        text = json.dumps(complete_summary, indent=2, allow_nan=False, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"the summary cannot be saved as JSON: {error}") from error
    (staging / SUMMARY).write_text(text + "\n", encoding="utf-8")
    if not folder.exists():
        staging.rename(folder)
        return
    for name in sorted(set(files) - _our_files(folder / SUMMARY)):
        parent = (folder / name).parent
        for path in (folder / name, parent):
            if path.exists(follow_symlinks=False) and not (path == parent and path.is_dir()):
                raise InputError(f"{path} was not written by bayes-fem; use another folder")
    staging.rename(folder / _COMPLETE)
    _finish_moving_in(folder)


def _plain(value: object) -> object:
    """NumPy's arrays and numbers as Python's, which JSON takes."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"it holds an object of type {type(value).__name__}")
    return value.tolist()


def _finish_moving_in(folder: Path) -> None:
    """Move committed files into place. This can safely be interrupted and repeated.

    The folder has no summary while old and new files are mixed, so no reader takes it for complete.
    """
    complete = folder / _COMPLETE
    if (complete / SUMMARY).exists():
        earlier_summary = complete / "earlier-summary.json"
        if (folder / SUMMARY).exists():
            (folder / SUMMARY).replace(earlier_summary)
        files = _our_files(complete / SUMMARY)
        for name in _our_files(earlier_summary) - files:
            (folder / name).unlink(missing_ok=True)
        for name in [*files, SUMMARY]:
            if (complete / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (complete / name).replace(folder / name)
    if complete.exists():
        shutil.rmtree(complete)
