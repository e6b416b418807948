"""The values of a user's Constants and Functions, kept so that a model can be frozen."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from bayes_fem.fem.fingerprints import changeable_arrays
from bayes_fem.linalg.matrix import Array


class Inputs:
    """A copy of the present values of all Constants and Functions in some forms or expressions.

    Args:
        without: Functions that are left out.
    """

    def __init__(self, *items: object, without: object = ()) -> None:
        others = list(changeable_arrays(without))
        self._values = [
            (array, array.copy())
            for array in changeable_arrays(items)
            if not any(np.shares_memory(array, each) for each in others)
        ]

    def are_current(self) -> bool:
        """Whether they all hold these values now, on this rank."""
        return all(np.array_equal(array, kept) for array, kept in self._values)

    def renewed(self) -> "Inputs":
        """A copy of the values that the same Constants and Functions hold now."""
        other = copy.copy(self)
        other._values = [(array, array.copy()) for array, _ in self._values]
        return other

    def restored(self) -> AbstractContextManager[None]:
        """Put the values back for a `with` block."""
        return holding(self._values)


@contextmanager
def holding(values: Iterable[tuple[Array, Array]]) -> Iterator[None]:
    """Fill the first array of each pair with the second, for a `with` block."""
    pairs = list(values)
    old = [(array, array.copy()) for array, _ in pairs]
    try:
        for array, new in pairs:
            array[...] = new
        yield
    finally:
        for array, new in old:
            array[...] = new
