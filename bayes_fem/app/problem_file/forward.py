"""The tables `[forward]` and `[experiments]` of a problem file."""

from collections.abc import Iterator
from itertools import cycle
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import (
    BoundaryConditions,
    ByTag,
    Formula,
    FormulaOrMatrix,
    OpenFormula,
    Power,
    Vector,
)

PDE_KEYS = ("diffusivity", "velocity", "source", "walls", "capacity", "initial", "guess")
POSITIVE_KEYS = ("diffusivity", "capacity")
"""The equation has no meaning unless these are above zero."""
STATE = "state"
"""The name of the state: in expressions, since z is a coordinate, and wherever a field is named."""


class Term(NamedTuple):
    """One expression of an equation, and where it stands.

    Attributes:
        key: Such as "source".
        group: The group of cells or facets, or "others"; None if the key is not given by tag.
        role: For a wall, "dirichlet", "neumann", "robin" or "value"; for a velocity, the axis.
    """

    formula: float | str
    key: str
    group: str | None = None
    role: str | None = None

    @property
    def place(self) -> str:
        """Its key within the table, for messages."""
        return ".".join(filter(None, [self.key, self.group, self.role]))

    @property
    def title(self) -> str:
        """What starts the name of the physical quantity that it is."""
        if self.key == "velocity":
            return f"velocity_{self.role}"
        return "robin_value" if self.role == "value" else self.role or self.key

    @property
    def groups(self) -> Literal["cells", "facets"]:
        """What its group is made of."""
        return "facets" if self.key == "walls" else "cells"

    @property
    def is_coefficient(self) -> bool:
        """Whether it multiplies the state, or a derivative of the state."""
        return self.key not in ("source", "walls", "initial") or self.role == "robin"


class EquationTable(TomlTable):
    """The keys of the equation. An entry of `[experiments]` has those that differ in it."""

    q: ByTag[OpenFormula] = 0.0
    diffusivity: ByTag[FormulaOrMatrix] | None = None
    velocity: ByTag[Vector] | None = None
    source: ByTag[OpenFormula] | None = None
    walls: BoundaryConditions | None = None
    capacity: ByTag[OpenFormula] | None = None
    initial: OpenFormula | None = None

    def terms(self) -> Iterator[Term]:
        """Every expression in the table."""
        for key in self.given(*EquationTable.model_fields):
            value = getattr(self, key)
            for group, entry in value.items() if isinstance(value, dict) else [(None, value)]:
                if isinstance(entry, dict):
                    yield from (Term(each, key, group, role) for role, each in entry.items())
                elif key == "velocity":
                    yield from (Term(x, key, group, axis) for x, axis in zip(entry, cycle("xyz")))
                elif not isinstance(entry, list):
                    yield Term(entry, key, group)


class ForwardTable(EquationTable):
    """`[forward]`: the operator (A0^power + q)^outer_power, or advection-diffusion."""

    power: Power = 1
    outer_power: Power = 1
    guess: Formula | None = None
    time_tolerance: Annotated[float, Field(ge=1e-12, lt=1)] | None = None

    @model_validator(mode="after")
    def _pde_has_no_powers(self) -> Self:
        if self.is_pde and self.has_powers:
            raise ValueError(f"with {self.given(*PDE_KEYS)[0]}, power and outer_power must be 1")
        if self.initial is not None and self.capacity is None:
            raise ValueError("initial is the state at t = 0, so it needs capacity")
        if self.time_tolerance and self.capacity is None:
            raise ValueError("time_tolerance goes with capacity")
        return self

    @property
    def is_pde(self) -> bool:
        """Whether A is an advection-diffusion operator, rather than a power of A0 plus q."""
        return bool(self.given(*PDE_KEYS))

    @property
    def has_powers(self) -> bool:
        """Whether A is of another order than the second."""
        return (self.power, self.outer_power) != (1, 1)

    def changed_by(self, experiment: EquationTable) -> Self:
        """The equation of an experiment, whose tables by tag change only the groups in them."""
        changes = {}
        for key in experiment.model_fields_set:
            old, new = getattr(self, key), getattr(experiment, key)
            if isinstance(new, dict):
                old = {"others": {"dirichlet": 0.0}} if old is None and key == "walls" else old
                new = (
                    old if isinstance(old, dict) else {} if old is None else {"others": old}
                ) | new
            changes[key] = new
        return self.model_copy(update=changes)
