"""The interface through which a study saves its long steps, so that it can be resumed."""

from collections.abc import Callable
from typing import Protocol


class Journal(Protocol):
    """Runs the steps of a study, and may keep their results for a later run."""

    def __call__[T](self, step: str, kind: type[T], work: Callable[[], T]) -> T:
        """The result of `work`, a dataclass of the type `kind`: new, or as kept under `step`."""


def no_journal[T](step: str, kind: type[T], work: Callable[[], T]) -> T:
    """The `Journal` that keeps nothing."""
    return work()
