"""Adding up the time that a kind of work takes, wherever it happens to be triggered."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up the wall-clock `seconds` that this process spends in its `running` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the time of the block. Blocks may be nested, and then count once."""
        before, start = self.seconds, time.perf_counter()
        try:
            yield
        finally:
            self.seconds = before + time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count nothing that the block does."""
        before = self.seconds
        try:
            yield
        finally:
            self.seconds = before


class Stages:
    """The seconds of each stage of a run. A stage inside another is not part of the outer one.

    Attributes:
        current: The name of the innermost stage that is running, if any.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.current: str | None = None

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        outer, self.current = self.current, name
        try:
            yield
        finally:
            self.current = outer
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start - inner
