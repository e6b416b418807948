"""The table `[output]` of a problem file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bayes_fem.app.problem_file.table import ColumnsTable, TomlTable
from bayes_fem.app.problem_file.values import (
    CellTags,
    Formula,
    LengthOrName,
    PointsOrFile,
    TimeOrPeriod,
    Tolerance,
    listed,
    printable_names,
)

Computable = Literal["std", "state_std", "point_std", "trace", "spc", "evidence", "loo"]


class FunctionalTable(TomlTable):
    """An entry of `output.functionals`: a weighted integral over some cells or facets."""

    tag: CellTags | None = None
    facets: CellTags | None = None
    weight: Formula = 1.0
    of: str = "u"
    time: TimeOrPeriod | None = None
    experiment: str | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.tag and self.facets:
            raise ValueError("give tag or facets, not both")
        return self

    @property
    def times(self) -> list[float]:
        """Its time, the two ends of its period, or nothing."""
        return self.time if isinstance(self.time, list) else [self.time] * (self.time is not None)  # type: ignore[list-item]


class ToleranceTable(TomlTable):
    """`output.rtol`: the relative standard error allowed in each randomised estimate."""

    std: Tolerance = 0.03
    trace: Tolerance = 0.005
    spc: Tolerance = 0.005
    evidence: Tolerance = 0.01


class OutputTable(TomlTable):
    """`[output]`: what to compute and save besides the posterior mean."""

    points: PointsOrFile = []
    times: (
        Annotated[list[float], BeforeValidator(listed), Field(min_length=1, max_length=10_000)]
        | None
    ) = None
    experiment: str | None = None
    columns: ColumnsTable = ColumnsTable()
    compute: Annotated[list[Computable], BeforeValidator(listed)] = ["std"]
    samples: int = Field(default=0, ge=0, le=10_000)
    level: float = Field(default=0.95, gt=0, le=0.999999999)
    threshold: float | None = None
    thresholds: dict[str, float] = {}
    rtol: ToleranceTable = ToleranceTable()
    functionals: Annotated[dict[str, FunctionalTable], AfterValidator(printable_names)] = {}
    plots: bool = True
    grid: Literal["tif", "nc", "asc"] | None = None
    grid_size: LengthOrName | None = None
    labels: Annotated[dict[str, str], AfterValidator(printable_names)] = {}

    @model_validator(mode="after")
    def _threshold_has_std(self) -> Self:
        if self.threshold is not None and not self.has_point_std:
            raise ValueError('threshold needs "std" or "point_std" in compute')
        return self

    @property
    def has_point_std(self) -> bool:
        """Whether the standard deviation at the output points is asked for."""
        return "std" in self.compute or "point_std" in self.compute
