"""The record of how an input file was used: which column was taken for what, and which rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bayes_fem.errors import ModelWarning
from bayes_fem.io.files import listed_lines


@dataclass(frozen=True)
class SkipReason:
    """Why rows of a table were left out.

    Attributes:
        what: What the rows have, such as "a missing value".
        remedy: How the user can keep them, or "" if there is no way.
    """

    what: str
    remedy: str = ""


@dataclass(frozen=True)
class InputRecord:
    """How a table, a matrix or a field file was read.

    Attributes:
        count: The number of rows that were used, or of points in a field file.
        roles: The heading or the expression that each role was read from.
        trend: The terms of the trend, with odd headings in backquotes.
        unused: The headings of the other columns.
        skipped: The line numbers of the rows that were left out, for each reason.
        caveats: Sentences on whatever else deserves a second look.
        on_globe: Whether x and y were taken as longitude and latitude.
        crs: The coordinate reference system that its points were taken in, if it states one.
    """

    path: Path
    count: int
    roles: Mapping[str, str] = field(default_factory=dict)
    trend: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    skipped: Mapping[SkipReason, tuple[int, ...]] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    on_globe: bool = False
    crs: str | None = None

    def omissions(self) -> list[str]:
        """Return a phrase for each reason for which rows were skipped, with their line numbers."""
        return [
            f"skipped {len(lines)} row(s) with {reason.what}: {listed_lines(lines)}"
            for reason, lines in self.skipped.items()
        ]

    def warnings(self) -> list[str]:
        """Return the messages about skipped rows, followed by the `caveats`."""
        omitted = [
            "; ".join(filter(None, [f"{self.path}: {omission}", reason.remedy]))
            for omission, reason in zip(self.omissions(), self.skipped, strict=True)
        ]
        return [*omitted, *self.caveats]

    def warn(self) -> None:
        """Issue each of the `warnings` as a `ModelWarning`."""
        for sentence in self.warnings():
            warnings.warn(sentence, ModelWarning, stacklevel=3)
