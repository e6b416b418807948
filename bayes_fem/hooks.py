"""The two places where a posterior hands its fields to a layer above it.

Pictures and files need the finite elements, which in turn build on the posterior. So the package's
`__init__`, which lies above them all, fills these slots, and no import has to point upwards.
"""

from collections.abc import Callable
from typing import Any, ClassVar


class Hooks:
    """The slots. Each takes a list of `FieldSummary` objects, and a path.

    Attributes:
        plot: Draws them into a figure, and saves that if there is a path.
        save: Writes them as a results folder.
    """

    plot: ClassVar[Callable[..., Any]]
    save: ClassVar[Callable[..., None]]
