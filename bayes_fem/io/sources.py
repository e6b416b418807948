"""The record of how an input file was used: which column was taken for what, and which rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bayes_fem.errors import ModelWarning
from bayes_fem.io.files import listed_lines


@dataclass(frozen=True)
class Reason:
    """Why rows were left out: what they have, and how the user can keep them, if at all."""

    what: str
    remedy: str = ""


@dataclass(frozen=True)
class Source:
    """How a table, a matrix or a field file was read.

    Attributes:
        count: The number of rows that were used, or of points in a field file.
        roles: The heading or the expression that each role was read from.
        trend: The terms of the trend, with odd headings in backquotes.
        unused: The headings of the other columns.
        skipped: The line numbers of the rows that were left out, for each reason.
        caveats: Sentences on whatever else deserves a second look.
    """

    path: Path
    count: int
    roles: Mapping[str, str] = field(default_factory=dict)
    trend: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    skipped: Mapping[Reason, tuple[int, ...]] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()

    def omissions(self) -> list[str]:
        """A phrase for each reason for which rows were skipped, with their lines."""
        return [
            f"skipped {len(lines)} row(s) with {reason.what}: {listed_lines(lines)}"
            for reason, lines in self.skipped.items()
        ]

    def warnings(self) -> list[str]:
        """The omissions and the caveats, as sentences that name the file."""
        omitted = [
            "; ".join(filter(None, [f"{self.path}: {omission}", reason.remedy]))
            for omission, reason in zip(self.omissions(), self.skipped, strict=True)
        ]
        return [*omitted, *self.caveats]

    def warn(self) -> None:
        """Issue each of the `warnings` as a `ModelWarning`."""
        for sentence in self.warnings():
            warnings.warn(sentence, ModelWarning, stacklevel=3)
