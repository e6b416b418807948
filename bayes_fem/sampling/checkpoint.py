"""The state of the chains and their draws in a folder, so that a killed run can go on.

Each rank of the first group writes its part of the state under one of two names in turn, and adds
its new draws to a file. Only then does `progress.json` name that state, so a kill at any moment
leaves a whole checkpoint.
"""

import json
import os
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together
from bayes_fem.sampling.chains import Chains
from bayes_fem.sampling.groups import Groups
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.table import Table

_SECONDS_BETWEEN_SAVES, _SHARE_OF_TIME = 10.0, 0.03
_LISTS = ("visited", "slopes", "energies")


class Checkpoint:
    """A folder for one run. Creating it and calling its methods is collective on all groups.

    Args:
        rank: This rank's number within its group.
        fingerprint: Numbers that differ, beyond rounding, for another problem or other ranks.
    """

    def __init__(
        self, folder: str | PathLike[str], groups: Groups, rank: int, fingerprint: Array
    ) -> None:
        self._folder, self._groups, self._rank = Path(folder), groups, rank
        self._fingerprint, self._saves, self._rows = fingerprint, 0, 0
        self._due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        with self._using():
            self._folder.mkdir(parents=True, exist_ok=True)

    @property
    def is_due(self) -> bool:
        """Whether it is time to save. This differs between ranks, and does not communicate."""
        return time.monotonic() > self._due

    def load(self, memory: float) -> tuple[Chains, Table] | None:
        """What an earlier run has saved, if anything. `memory` is that of the table of draws."""
        with self._using():
            if not (self._folder / "progress.json").exists():
                return None
            progress = json.loads((self._folder / "progress.json").read_text())
            if not is_same_problem(np.array(progress["fingerprint"]), self._fingerprint):
                raise InputError(
                    f"the checkpoint {self._folder} is of another problem, or of a mesh on another "
                    "number of ranks: delete it, or name another folder"
                )
            self._saves, self._rows = progress["saves"], progress["rows"]
            with np.load(self._state_file()) as saved:
                state: Any = {name: x if x.ndim else x.item() for name, x in saved.items()}
            reference = Reference(*(state.pop(each.name) for each in fields(Reference)))
            chains = Chains(reference, **state | {name: list(state[name]) for name in _LISTS})
            table = Table(chains.records.shape[1], memory)
            with self._draws_file().open("rb") as file:
                for _ in range(self._rows):
                    table.append(np.frombuffer(file.read(8 * table.width)).reshape(1, table.width))
            return chains, table

    def save(self, chains: Chains, table: Table) -> None:
        """Save the state, and the rows that the table has gained since the last time."""
        start, is_writer = time.monotonic(), self._groups.across.rank == 0
        self._saves += 1
        parts = vars(chains) | vars(chains.reference) | {"reference": None}
        state: Any = {name: part for name, part in parts.items() if part is not None}
        with self._using():
            if is_writer:
                with _flushed(self._state_file(), "wb") as file:
                    np.savez(file, **state)
                with _flushed(self._draws_file(), "ab") as file:
                    file.truncate(8 * table.width * self._rows)
                    file.writelines(block.tobytes() for block in table.row_blocks(self._rows))
        self._rows = len(table)
        progress = {"saves": self._saves, "rows": self._rows, "fingerprint": [*self._fingerprint]}
        with self._using():
            if self._groups.everyone.rank == 0:
                with _flushed(draft := self._folder / "progress.new", "w") as file:
                    json.dump(progress, file)
                draft.replace(self._folder / "progress.json")
        now = time.monotonic()
        self._due = now + max(_SECONDS_BETWEEN_SAVES, (now - start) / _SHARE_OF_TIME)

    def _state_file(self) -> Path:
        return self._folder / f"state-{self._saves % 2}-{self._rank}.npz"

    def _draws_file(self) -> Path:
        return self._folder / f"draws-{self._rank}.bin"

    @contextmanager
    def _using(self) -> Iterator[None]:
        with failing_together(self._groups.everyone):
            try:
                yield
            except InputError:
                raise
            except (
                OSError,
                EOFError,
                ValueError,
                KeyError,
                TypeError,
                zipfile.BadZipFile,
            ) as error:
                raise InputError(f"cannot use the checkpoint {self._folder}: {error}") from error


def is_same_problem(first: Array, second: Array) -> bool:
    """Whether two fingerprints agree, but for rounding and the tolerances of solvers."""
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-7, atol=0)


@contextmanager
def _flushed(path: Path, mode: str) -> Iterator[Any]:
    """An open file whose content is on the disk when the block ends."""
    with path.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
