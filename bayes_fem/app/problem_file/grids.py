"""The table `[grids]` of a problem file: rasters that expressions can use by name."""

import keyword
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator

from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import FileName, listed
from bayes_fem.io.expressions import RESERVED_NAMES


class GridTable(TomlTable):
    """An entry of `[grids]`: a file's name, or a table with that as `file`."""

    file: FileName
    interpolation: Literal["linear", "nearest"] = "linear"
    extend: bool = False
    missing: Annotated[list[float], BeforeValidator(listed)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"file": given} if isinstance(given, str) else given


def _usable_names(tables: dict[str, GridTable]) -> dict[str, GridTable]:
    for name in tables:
        is_name = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        if not is_name or name in RESERVED_NAMES | {*"xyztu", "state"}:
            raise ValueError(f"{name!r:.60} cannot name a grid in an expression")
    return tables


class WithGrids(TomlTable):
    """The part of a problem file that must be known before its expressions can be parsed."""

    grids: Annotated[dict[str, GridTable], AfterValidator(_usable_names)] = {}
