"""Values that follow the Constants and Functions which they were built from."""

from collections.abc import Callable
from typing import cast


class Live[T]:
    """A value that is built again, on request, if its inputs have changed since.

    Args:
        value: What `build` gave for the inputs `seen`.
        build: Makes the value from the inputs as they are now.
        look: Describes the inputs as they are now, alike on all ranks and comparable with `==`.
    """

    def __init__(
        self, value: T, seen: object, build: Callable[[], T], look: Callable[[], object]
    ) -> None:
        self._value, self._seen, self._build, self._look = value, seen, build, look

    @classmethod
    def lazy(cls, build: Callable[[], T], look: Callable[[], object]) -> "Live[T]":
        """One that is first built when it is first asked for."""
        return cls(cast(T, None), object(), build, look)

    def current(self) -> T:
        """Collective."""
        if (now := self._look()) != self._seen:
            self._value, self._seen = self._build(), now
        return self._value
