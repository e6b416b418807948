"""How a study hands the results of its long steps to whoever may want to resume it."""

from collections.abc import Callable
from typing import Protocol


class Journal(Protocol):
    def __call__[T](self, step: str, kind: type[T], work: Callable[[], T]) -> T:
        """The result of `work`, a dataclass of plain numbers: new, or from an earlier run."""


def no_journal[T](step: str, kind: type[T], work: Callable[[], T]) -> T:
    return work()
