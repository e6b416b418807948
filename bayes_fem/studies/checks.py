"""The outcome of a check, in words."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

type Status = Literal["holds", "fails", "undecided"]

ANSWERS: dict[Status, str] = {"holds": "Yes", "fails": "No", "undecided": "Undecided"}
"""The answer to a question whose check has this status."""


@dataclass(frozen=True)
class Check:
    """One property that a study has looked at.

    Attributes:
        name: The property, as a statement.
        status: Whether it holds.
        meaning: What was found, and what follows for the user, in whole sentences.
    """

    name: str
    status: Status
    meaning: str


def worst(statuses: Iterable[Status]) -> Status:
    """The status of several properties together."""
    found = set(statuses)
    return "fails" if "fails" in found else "undecided" if "undecided" in found else "holds"
