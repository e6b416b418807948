"""Telling whether an interrupted run had the same inputs as this one."""

import glob
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.io.formats import split_choice
from bayes_fem.io.versions import versions


def fingerprint(file: ProblemFile, options: object, ignored: Any = None) -> str:
    """A hash of the keys, the files that they name, some options and the versions. For one rank.

    Args:
        ignored: Keys that do not count, as pydantic's `exclude` takes them.
    """
    problem = file.problem.model_dump(exclude=ignored)
    inputs = list(map(_digest, _files_named_in(problem, file)))
    text = json.dumps([problem, inputs, options, versions()], default=str, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _files_named_in(value: object, file: ProblemFile) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _files_named_in(each, file)
    elif isinstance(value, str):
        # A long formula is no valid file name.
        with suppress(OSError, ValueError):
            if (path := split_choice(file.locate(value))[0].resolve()).is_file():
                # An XDMF file keeps its numbers in another of the same stem.
                yield from [path, *path.parent.glob(glob.escape(path.stem) + ".h5")]
