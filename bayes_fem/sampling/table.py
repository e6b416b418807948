"""The draws of many numbers, in memory while they are few and in a temporary file beyond that."""

import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from bayes_fem.linalg.matrix import Array

_BLOCK_BYTES = 8e6


class Table:
    """Rows of equal length, to which more can be added. Each rank has its own.

    Args:
        width: The length of a row.
        memory: The bytes beyond which the rows move to a temporary file.
    """

    def __init__(self, width: int, memory: float) -> None:
        self.width, self.memory, self._count = width, memory, 0
        self._file = tempfile.SpooledTemporaryFile(max(int(memory), 1))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._count

    def append(self, rows: Array) -> None:
        """Add a block of rows at the end."""
        self._file.seek(8 * self.width * self._count)
        self._file.write(np.asarray(rows, np.float64).tobytes())
        self._count += len(rows)

    def rows(self, which: range, columns: range | None = None) -> Array:
        """Some consecutive rows, with all their columns or some consecutive ones."""
        columns = range(self.width) if columns is None else columns
        block = np.empty((len(which), len(columns)))
        parts = [block.reshape(-1)] if len(columns) == self.width else block
        for index, part in enumerate(parts, which.start):
            self._file.seek(8 * (self.width * index + columns.start))
            self._file.readinto(part.view(np.uint8))
        return block

    def columns(self, which: range) -> Array:
        """Some consecutive columns, of shape (rows, columns)."""
        return self.rows(range(len(self)), which)

    def row_blocks(self, first: int = 0) -> Iterator[Array]:
        """The rows from the `first` on, in blocks whose number depends on the rank."""
        step = int(_BLOCK_BYTES / (8 * self.width + 1)) + 1
        for start in range(first, len(self), step):
            yield self.rows(range(start, min(start + step, len(self))))

    def column_ranges(self, which: range) -> list[range]:
        """Some columns, split into blocks of bounded size."""
        step = int(_BLOCK_BYTES / (8 * len(self) + 1)) + 1
        return [which[start : start + step] for start in range(0, len(which), step)]
