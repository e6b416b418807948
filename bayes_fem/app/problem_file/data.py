"""The table `[data]` of a problem file, and the sets of data in it."""

import difflib
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bayes_fem.app.problem_file.noise import ErrorsTable
from bayes_fem.app.problem_file.table import ColumnsTable, TomlTable
from bayes_fem.app.problem_file.values import (
    NAMED_SETS,
    CellTags,
    ColumnFormula,
    Direction,
    FileName,
    Formula,
    GroupValues,
    Length,
    Truth,
    listed,
    squarable,
)
from bayes_fem.io.crs import crs_named, is_geographic

type Kind = Literal["sensors", "gradients", "rays", "averages", "fluxes", "field"]

_MEASUREMENTS: tuple[Kind, ...] = ("sensors", "gradients", "rays", "averages", "fluxes")
_FIELDS = ("expression", "field")
_FIELD_KEYS = (*_FIELDS, "field_name", "region", "facets")
_ENDS = ("x1", "y1", "z1", "x2", "y2", "z2")
# A set inherits these from `[data]`.
_INHERITED = ("missing", "plane", "replicates")


class DataColumnsTable(ColumnsTable):
    """`data.columns`, which may also name a ray's ends, an experiment or a group."""

    x1: ColumnFormula | None = None
    y1: ColumnFormula | None = None
    z1: ColumnFormula | None = None
    x2: ColumnFormula | None = None
    y2: ColumnFormula | None = None
    z2: ColumnFormula | None = None
    experiment: str | None = None
    group: str | None = None


class _Measured(TomlTable):
    """The keys that say what was measured."""

    expression: Formula | None = None
    field: FileName | None = None
    field_name: str | None = None
    sensors: FileName | None = None
    gradients: FileName | None = None
    direction: Direction | None = None
    rays: FileName | None = None
    averages: GroupValues | None = None
    fluxes: GroupValues | None = None
    columns: DataColumnsTable = DataColumnsTable()
    missing: Annotated[list[float], BeforeValidator(listed)] | None = None
    plane: bool = False
    replicates: bool = False
    noise_sd: Annotated[Length, AfterValidator(squarable)] | None = None
    region: CellTags | None = None
    facets: CellTags | None = None
    of: str | None = None
    experiment: str | None = None
    time: float | None = None

    def _check_companions(self) -> None:
        """Refuse keys that belong to a kind of data which the table lacks."""
        has_table = any(isinstance(getattr(self, key), str) for key in (*_MEASUREMENTS, "field"))
        if self.columns.named and not has_table:
            raise ValueError("columns goes with sensors or field, or with another table of data")
        if self.field_name and not self.field:
            raise ValueError("field_name goes with field")
        if self.direction and not self.gradients:
            raise ValueError("direction goes with gradients")
        if self.region and self.facets:
            raise ValueError("give region or facets, not both")
        limits, readings = self.given("region", "facets"), self.given(*_MEASUREMENTS)
        if limits and readings:
            raise ValueError(
                f"{limits[0]} limits an observed field; it does not go with {readings[0]}"
            )


class SetTable(_Measured, ErrorsTable):
    """`[data.NAME]`: one kind of data, with errors of its own or else those of `[noise]`."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(kinds := self.given(*_FIELDS, *_MEASUREMENTS)) > 1:
            raise ValueError(f"a set has one kind of data, not {' and '.join(kinds)}")
        self._check_companions()
        return self

    @property
    def kind(self) -> Kind:
        """What was measured. A set that names nothing is a simulated field."""
        return next((kind for kind in _MEASUREMENTS if getattr(self, kind)), "field")

    @property
    def file_name(self) -> str | None:
        """The name of its table or field file, if it has one."""
        return name if isinstance(name := getattr(self, self.kind), str) else None


def _projected(given: object) -> str:
    crs = crs_named(f"EPSG:{given}" if isinstance(given, int) else str(given))
    if crs is None or is_geographic(crs):
        raise ValueError("should be a projected system; for degrees, set globe = true")
    return crs


class DataTable(_Measured):
    """`[data]`: where the observations come from, or the truth to simulate them from.

    Attributes:
        named: The tables `[data.NAME]`.
    """

    globe: Literal[True] | None = None
    crs: Annotated[str, BeforeValidator(_projected)] | None = None
    below_limit: Annotated[float, Field(ge=0, le=1)] | None = None
    truth: Truth | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    named: dict[str, SetTable] = Field(default={}, alias=NAMED_SETS)

    @model_validator(mode="before")
    @classmethod
    def _gather_named(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        named = {key: value for key, value in given.items() if _is_set(key, value)}
        rest = {key: value for key, value in given.items() if key not in named}
        return rest | {NAMED_SETS: named} if named else rest

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        sources = self.given(*_FIELDS, *_MEASUREMENTS, "truth")
        if not (sources or self.named) or (self.given(*_FIELDS) and len(sources) > 1):
            found = (
                f", not {' and '.join(sources)}" if sources else ", or rays, or a set [data.NAME]"
            )
            raise ValueError(f"give one of expression, field, sensors and truth{found}")
        self._check_companions()
        if self.globe and (self.plane or self.crs):
            raise ValueError(f"give {'plane' if self.plane else 'crs'} or globe, not both")
        if self.noise_sd and self.truth is None:
            raise ValueError("noise_sd is the noise of simulated data, and goes with truth")
        if not self._own_kinds and (keys := self.given("of", "experiment", "time")):
            raise ValueError(f"{keys[0]} belongs in the set of data that it concerns")
        for name in self.named:
            is_taken = [each.lower() for each in (*self._own_kinds, *self.named)].count(
                name.lower()
            ) > 1
            if is_taken or not re.fullmatch(r"\w[\w -]{0,59}", name):
                raise ValueError(
                    f"{name!r:.60} cannot name a set, which also names a file of results"
                )
        return self

    @property
    def is_given(self) -> bool:
        """Whether the file has this table. Some commands need no data."""
        return bool(self.model_fields_set)

    @cached_property
    def sets(self) -> dict[str, SetTable]:
        """All the sets. One that stands in `[data]` itself has the name of its kind."""
        inherited = {key: getattr(self, key) for key in self.given(*_INHERITED, "noise_sd")}
        named = {
            name: each.model_copy(update={k: v for k, v in inherited.items() if not each.given(k)})
            for name, each in self.named.items()
        }
        return {kind: self._own_set(kind) for kind in self._own_kinds} | named

    def truth_of(self, name: str) -> Any:
        """The true value of an unknown, as the file gives it; None if the data are real."""
        return self.truth[name] if isinstance(self.truth, dict) else self.truth

    def key_of(self, name: str, key: str = "") -> str:
        """The full key of something in a set; by default that of the readings themselves."""
        table = self.sets[name]
        key = key or next(iter(table.given(*_FIELDS, *_MEASUREMENTS)), "")
        return ".".join(filter(None, ["data", name if name in self.named else "", key]))

    @property
    def _own_kinds(self) -> list[str]:
        if kinds := self.given(*_MEASUREMENTS):
            return kinds
        is_simulated = self.truth is not None and not self.named
        return ["field"] if is_simulated or self.given(*_FIELD_KEYS) else []

    def _own_set(self, kind: str) -> SetTable:
        others = {*_MEASUREMENTS} - {kind} | ({"direction"} if kind != "gradients" else set())
        keys = {
            key: getattr(self, key)
            for key in self.given(*_Measured.model_fields)
            if key not in others
        }
        if len(self._own_kinds) > 1:
            coordinates = {"x", "y", "z"} if kind in ("sensors", "gradients") else set()
            own = {*_ENDS} if kind == "rays" else coordinates or {"group"}
            foreign = {"x", "y", "z", *_ENDS, "group"} - own
            keys["columns"] = self.columns.model_copy(update=dict.fromkeys(foreign))
        return SetTable.model_construct(**keys)


def _is_set(key: str, value: object) -> bool:
    """Whether an entry of `[data]` is a table `[data.NAME]`, and not a key or a misspelt one."""
    if not isinstance(value, dict) or key in ("columns", "truth"):
        return False
    if any(each in value for each in (*_FIELD_KEYS, *_MEASUREMENTS)):
        return True
    return not difflib.get_close_matches(
        key, ["columns", "truth", "averages", "fluxes"], cutoff=0.8
    )
