"""What the tables of a problem file have in common."""

from pydantic import BaseModel, ConfigDict

from bayes_fem.app.problem_file.values import (
    FIT,
    FIT_VERTICAL,
    ColumnFormula,
)


class TomlTable(BaseModel):
    """The base of every table of a problem file: immutable, and with no unknown keys."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, frozen=True, defer_build=True
    )

    def given(self, *keys: str) -> list[str]:
        """Return those of `keys` that the file sets itself, rather than leaving to a default."""
        return [key for key in keys if key in self.model_fields_set]

    @property
    def fitted(self) -> list[str]:
        """The keys of this table that are to be fitted."""
        return [key for key, value in self if value in (FIT, FIT_VERTICAL)]


class AxesTable(TomlTable):
    """`mesh.columns`: the heading or expression that gives each coordinate of an outline."""

    x: ColumnFormula | None = None
    y: ColumnFormula | None = None

    @property
    def named(self) -> dict[str, str]:
        """The heading or expression for each role that the file sets."""
        return self.model_dump(exclude_none=True)


class ColumnsTable(AxesTable):
    """`data.columns` or `output.columns`: the heading or expression for each role of a column."""

    z: ColumnFormula | None = None
    t: ColumnFormula | None = None
    value: ColumnFormula | None = None
    sd: ColumnFormula | None = None
    exposure: ColumnFormula | None = None
    trials: ColumnFormula | None = None
