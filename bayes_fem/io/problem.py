"""The keys of a problem file and what each may hold. They are explained in docs/problem-file.md."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from bayes_fem.io.expressions import Expression
from bayes_fem.linalg.options import Method


def _formula(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"should be a number or an expression in quotes, not {value!r}")
    Expression(value)
    return value


def _not_fitted(value: Any) -> Any:
    if value == "fit":
        raise ValueError('"fit" is not available in this version; give a number')
    return value


def _squarable(value: float) -> float:
    if not 1e-150 <= value <= 1e150:
        raise ValueError(f"should be between 1e-150 and 1e150, not {value}")
    return value


def _listed(value: Any) -> Any:
    """A single entry needs no brackets."""
    return value if isinstance(value, list) else [value]


def _petsc_option(value: Any) -> Any:
    if not isinstance(value, str | int | float):
        raise ValueError(f"should be text, a number, true or false, not {value!r}")
    return value


def _cell_tag(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"should be the number or the name of a group of cells, not {value!r}")
    return value


def _not_left_out(value: Any) -> Any:
    if value == "loo":
        raise ValueError('"loo" is not available in this version')
    return value


def _printable_names[T](tables: dict[str, T]) -> dict[str, T]:
    for name in tables:
        if not name.strip() or not name.isprintable() or len(name) > 100:
            raise ValueError(f"a name has 1 to 100 printable characters, unlike {name!r:.60}")
    return tables


Formula = Annotated[float | str, BeforeValidator(_formula)]
Scale = Annotated[float, Field(gt=0), BeforeValidator(_not_fitted)]
Power = Annotated[float, Field(ge=0)]
Tolerance = Annotated[float, Field(ge=1e-6, lt=1)]
CellTag = Annotated[int | str, BeforeValidator(_cell_tag)]
Computable = Annotated[
    Literal["std", "state_std", "point_std", "trace", "spc", "evidence"],
    BeforeValidator(_not_left_out),
]
FileName = Annotated[str, Field(min_length=1)]
Point = Annotated[list[float], BeforeValidator(_listed)]
PointsOrFile = Annotated[
    Annotated[list[Point], Tag("")] | Annotated[FileName, Tag("(file)")],
    Discriminator(lambda value: "(file)" if isinstance(value, str) else ""),
]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)
    # Keys of the format that this version cannot act on, and what they ask for.
    unavailable: ClassVar[dict[str, str]] = {}

    def given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]


class MeshTable(Table):
    cells: Annotated[list[int], BeforeValidator(_listed)] | None = None
    extent: list[Point] | None = None
    cell_type: Literal["simplex", "tensor"] | None = None
    file: FileName | None = None
    outline: FileName | None = None
    size: Annotated[float, Field(gt=0)] | None = None
    holes: Annotated[list[FileName], BeforeValidator(_listed)] | None = None
    padding: Annotated[float, Field(ge=0)] | None = None
    degree: int = Field(default=1, ge=1, le=3)
    mass: Literal["consistent", "lumped"] = "consistent"

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = self.given("cells", "file", "outline")
        if len(sources) != 1:
            raise ValueError("give one of cells, file and outline")
        details = {"cells": ("extent", "cell_type"), "outline": ("size", "holes", "padding")}
        for source, keys in details.items():
            if source not in sources and (stray := self.given(*keys)):
                raise ValueError(f"{stray[0]} goes with {source}, not with {sources[0]}")
        if self.outline and self.size is None:
            raise ValueError("outline needs size, the length of the cells' edges")
        return self


class ForwardTable(Table):
    power: Power = 1
    q: Formula = 0.0
    outer_power: Power = 1


class PriorTable(Table):
    unavailable = dict.fromkeys(["smoothness", "range", "sd", "boundary"], "a Matérn prior") | {
        "trend": "a trend"
    }
    alpha: float = Field(default=2, gt=0)
    tau: Scale = 1


class NoiseTable(Table):
    n: Scale | None = None
    sd: Annotated[Scale, AfterValidator(_squarable)] | None = None
    power: Power = 0
    r: Formula = 0.0

    @model_validator(mode="after")
    def _one_level(self) -> Self:
        if len(self.given("n", "sd")) > 1:
            raise ValueError("give n or sd, not both")
        return self

    @property
    def precision(self) -> float | None:
        return self.n if self.sd is None else self.sd**-2

    @property
    def is_white(self) -> bool:
        return self.power == 0 and Expression(self.r).constant == 0


class ColumnsTable(Table):
    x: str | None = None
    y: str | None = None
    z: str | None = None
    value: str | None = None
    sd: str | None = None


class DataTable(Table):
    expression: Formula | None = None
    field: FileName | None = None
    field_name: str | None = None
    sensors: FileName | None = None
    columns: ColumnsTable = ColumnsTable()
    truth: Formula | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = self.given("expression", "field", "sensors", "truth")
        if len(sources) != 1 and sources != ["sensors", "truth"]:
            found = f", not {' and '.join(sources)}" if sources else ""
            raise ValueError(f"give one of expression, field, sensors and truth{found}")
        if self.columns != ColumnsTable() and not self.given("field", "sensors"):
            raise ValueError("columns goes with sensors or field")
        if self.field_name and not self.field:
            raise ValueError("field_name goes with field")
        return self


class FunctionalTable(Table):
    tag: Annotated[list[CellTag], BeforeValidator(_listed), Field(min_length=1)] | None = None
    weight: Formula = 1.0
    of: Literal["u", "state"] = "u"


class ToleranceTable(Table):
    std: Tolerance = 0.03
    trace: Tolerance = 0.005
    spc: Tolerance = 0.005
    evidence: Tolerance = 0.01


class OutputTable(Table):
    points: PointsOrFile = []
    compute: Annotated[list[Computable], BeforeValidator(_listed)] = ["std"]
    samples: int = Field(default=0, ge=0, le=10_000)
    level: float = Field(default=0.95, gt=0, le=0.999999999)
    threshold: float | None = None
    rtol: ToleranceTable = ToleranceTable()
    functionals: Annotated[dict[str, FunctionalTable], AfterValidator(_printable_names)] = {}
    plots: bool = True

    @model_validator(mode="after")
    def _threshold_has_std(self) -> Self:
        if self.threshold is not None and not self.has_point_std:
            raise ValueError('threshold needs "std" or "point_std" in compute')
        return self

    @property
    def has_point_std(self) -> bool:
        return "std" in self.compute or "point_std" in self.compute


class SolverTable(Table):
    rtol: float = 1e-6
    method: Method = "auto"
    petsc: dict[str, Annotated[str | bool | int | float, BeforeValidator(_petsc_option)]] = {}


class Problem(Table):
    needs_noise_level: ClassVar[bool] = True
    mesh: MeshTable
    forward: ForwardTable | None = None
    prior: PriorTable = PriorTable()
    noise: NoiseTable = NoiseTable()
    data: DataTable
    output: OutputTable = OutputTable()
    solver: SolverTable = SolverTable()

    @model_validator(mode="after")
    def _noise_fits_data(self) -> Self:
        if self.data.sensors and not self.noise.is_white:
            raise ValueError("noise: power and r colour a field; sensors have independent errors")
        if self.needs_noise_level and not self.data.sensors and self.noise.precision is None:
            raise ValueError("noise.n is missing")
        return self

    @model_validator(mode="after")
    def _spc_has_truth(self) -> Self:
        if "spc" in self.output.compute and self.data.truth is None:
            raise ValueError('output.compute: "spc" needs data.truth')
        return self


class ModelOnly(Problem):
    """For the commands that need neither data nor a noise level."""

    needs_noise_level = False
    data: DataTable = DataTable.model_construct()
