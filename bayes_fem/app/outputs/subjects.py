"""The fields that `solve` reports on: each unknown, and the state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from bayes_fem.app.problem_file.forward import STATE
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.plot.functions import Varying


@dataclass(frozen=True)
class Subject:
    """An unknown or the state.

    Attributes:
        name: That by which `SolvedProblem.view` knows it.
        prefix: Starts the names of its results, as in "state_std".
        space: Its space at one time.
        varies: Whether it varies in time.
        labels: For zones and scalars, the name of each value.
        cells: This rank's cells outside any padding; None for all.
    """

    name: str
    prefix: str
    space: Any
    varies: bool
    labels: Sequence[str]
    cells: NDArray | None

    @property
    def is_state(self) -> bool:
        """Whether it is the state, and not an unknown."""
        return self.name == STATE

    @property
    def mean_name(self) -> str:
        """The name of the field that holds its mean."""
        return STATE if self.is_state else f"{self.prefix}mean"

    @property
    def std_key(self) -> str:
        """The entry of `output.compute` that asks for its sd field."""
        return "state_std" if self.is_state else "std"

    @property
    def title(self) -> str:
        """Its name in a sentence."""
        return "the state" if self.is_state else self.name

    def part_of(self, field: Any, time: float | None = None) -> Any:
        """Its Function in a field of all the unknowns, at a time if it varies. Collective."""
        while isinstance(field, dict | Varying):
            if isinstance(field, dict):
                field = field[self.name]
            else:
                field = field.at(field.times[0] if time is None else time)
        return field


def unknowns_of(solved: SolvedProblem) -> list[Subject]:
    """The unknowns, in the order of the problem file. Collective."""
    cells = solved.cells_of_interest
    return [
        Subject(
            name,
            f"{name}_" * solved.is_joint,
            each.space,
            each.varies,
            each.labels,
            cells if each.kind == "field" else None,
        )
        for name, each in solved.unknowns.items()
    ]


def state_of(solved: SolvedProblem) -> Subject:
    """The state that is reported. Without a forward model it is u. Collective."""
    if not solved.file.problem.forward:
        return replace(unknowns_of(solved)[0], name=STATE, prefix="state_")
    return Subject(STATE, "state_", solved.space, solved.is_timed, (), solved.cells_of_interest)


def subjects_of(solved: SolvedProblem) -> list[Subject]:
    """The unknowns, and then the state. Collective."""
    return [*unknowns_of(solved), state_of(solved)]
