"""Samples of a field."""

from collections.abc import Iterable, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.model.affine import Affine
from bayes_fem.model.data import Readings
from bayes_fem.model.types import Field
from bayes_fem.linalg.matrix import Array

_MOST_BYTES_PER_RANK = 8e9


class Samples(Sequence[Field]):
    """A sequence of fields. They are kept in one array, and each becomes a Function when asked for.

    Indexing is collective.
    """

    def __init__(self, affine: Affine, count: int, blocks: Iterable[Array]) -> None:
        space = affine.space
        if 8 * count * space.pencil.size > _MOST_BYTES_PER_RANK * space.comm.size:
            raise InputError(
                f"{count:,} samples of {space.pencil.size:,} unknowns are past the limit of "
                f"{_MOST_BYTES_PER_RANK / 1e9:g} GB a rank: draw them in parts, with `first`"
            )
        self._affine = affine
        self.vectors = np.empty((count, len(space.pencil.root_volumes)))
        filled = 0
        for block in blocks:
            self.vectors[filled : filled + len(block)] = block
            filled += len(block)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, index: int | slice) -> Field:
        if isinstance(index, slice):
            return Samples(self._affine, len(self.vectors[index]), [self.vectors[index]])
        return self._affine.field(self.vectors[index], f"sample_{index % max(len(self), 1)}")

    def __repr__(self) -> str:
        return f"Samples({len(self)} on {self._affine.space})"

    def at(self, points: ArrayLike) -> Array:
        """The values of all samples at points, of shape (samples, points), on every rank."""
        return self.read_by(self._affine.space.probes(points))

    def read_by(self, sensors: Readings) -> Array:
        """The sensors' noiseless readings, of shape (samples, sensors), on every rank."""
        return self._affine.readings(sensors.on(self._affine.space), self.vectors)


def check_count(count: object, name: str) -> None:
    if not isinstance(count, Integral) or int(count) < 0:
        raise InputError(f"{name} must be a whole number, at least 0, not {count!r}")
