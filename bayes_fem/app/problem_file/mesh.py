"""The table `[mesh]` of a problem file."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bayes_fem.app.problem_file.table import AxesTable, TomlTable
from bayes_fem.app.problem_file.values import (
    FileName,
    Length,
    Point,
    listed,
)


class MeshTable(TomlTable):
    """`[mesh]`: a box, a mesh file, an outline to fill, or else a mesh around the sensors."""

    cells: Annotated[list[int], BeforeValidator(listed)] | None = None
    extent: list[Point] | None = None
    cell_type: Literal["simplex", "tensor"] | None = None
    file: FileName | None = None
    cracks: bool | None = None
    cell_tags: str | None = None
    facet_tags: str | None = None
    outline: FileName | None = None
    size: Length | None = None
    holes: Annotated[list[FileName], BeforeValidator(listed)] | None = None
    columns: AxesTable | None = None
    padding: Annotated[float, Field(ge=0)] | None = None
    degree: int = Field(default=1, ge=1, le=3)
    mass: Literal["consistent", "lumped"] = "consistent"
    estimate_error: bool = True
    tolerance: Annotated[float, Field(gt=0)] | None = None
    max_unknowns: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = self.given("cells", "file", "outline")
        if len(sources) > 1:
            raise ValueError("give one of cells, file and outline")
        homes = dict.fromkeys(["extent", "cell_type"], "cells")
        homes |= dict.fromkeys(["holes", "columns"], "outline")
        homes |= dict.fromkeys(["cracks", "cell_tags", "facet_tags"], "file")
        if self.cells is not None or self.file:
            homes |= dict.fromkeys(["size", "padding"], "outline")
        for key in self.given(*homes):
            if homes[key] not in sources:
                other = f", not with {sources[0]}" if sources else ""
                raise ValueError(f"{key} goes with {homes[key]}{other}")
        return self

    @model_validator(mode="after")
    def _tolerance_has_estimate(self) -> Self:
        if not self.estimate_error and (keys := self.given("tolerance", "max_unknowns")):
            raise ValueError(f"{keys[0]} needs the estimate, so leave out estimate_error = false")
        if self.max_unknowns and self.tolerance is None and not self.is_left_to_program:
            raise ValueError("max_unknowns is the limit of refinement, and goes with tolerance")
        return self

    @property
    def is_left_to_program(self) -> bool:
        """Whether the program chooses the size of the cells, and so answers for their error."""
        return self.follows_range and self.size is None

    @property
    def is_around_points(self) -> bool:
        """Whether no domain is given, so that a mesh is generated around the sensors."""
        return not self.given("cells", "file", "outline")

    @property
    def follows_range(self) -> bool:
        """Whether the prior's range sets the size of the cells or the padding."""
        return self.is_around_points or (self.outline is not None and self.size is None)
