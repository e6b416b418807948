"""Tables of points: their coordinates, values, standard deviations and covariates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import listed_names
from bayes_fem.io.sources import InputRecord, SkipReason
from bayes_fem.io.tabular.columns import Columns, term_spelling
from bayes_fem.io.tabular.delimited import Table, load_table
from bayes_fem.io.tabular.geographic import refuse_degrees
from bayes_fem.io.tabular.headings import unit_clashes
from bayes_fem.io.tabular.missing import KEEPING_CODES, Kind
from bayes_fem.io.tabular.roles import ROLES, assign_roles
from bayes_fem.parallel import on_root


@dataclass(frozen=True, eq=False)
class PointTable:
    """The complete rows of a table of points.

    Attributes:
        points: Coordinates, of shape (J, dim).
        values: One per point, or None if they were not asked for.
        sd: The standard deviation of each value, or None if the table has none.
        covariates: Of shape (J, p), or None if none were asked for.
        table: All the columns, for the rows that were kept.
        source: Which column was taken for what, and which rows were left out.
    """

    points: NDArray[np.float64]
    values: NDArray[np.float64] | None
    sd: NDArray[np.float64] | None
    covariates: NDArray[np.float64] | None
    table: Table
    source: InputRecord

    @property
    def rows(self) -> NDArray[np.int64]:
        """The line number in the file of each point."""
        return self.table.rows

    @property
    def roles(self) -> dict[str, str]:
        """The heading or the expression that each role was read from."""
        return dict(self.source.roles)

    @property
    def skipped(self) -> tuple[int, ...]:
        """The line numbers of the rows that were left out."""
        return tuple(sorted({line for lines in self.source.skipped.values() for line in lines}))

    def label(self, index: int) -> str:
        """Return the file and the line of point number `index`, for a message."""
        return f"{self.table.path}, line {self.rows[index]}"

    def without_text(self) -> Self:
        """Return a copy without the cells' text, which takes ten times the numbers' memory."""
        return replace(self, table=replace(self.table, names=(), _cells=()))

    def without_rows(self, reasons: Mapping[SkipReason, NDArray[np.bool_]]) -> Self:
        """Return a copy without the rows that each mask marks, and record each mask's reason."""
        lines = {
            why: tuple(self.rows[rows].tolist()) for why, rows in reasons.items() if rows.any()
        }
        if not lines:
            return self
        keep = ~np.any(list(reasons.values()), axis=0)
        values, sd, covariates = (
            None if each is None else each[keep] for each in (self.values, self.sd, self.covariates)
        )
        source = replace(
            self.source, count=int(keep.sum()), skipped={**self.source.skipped, **lines}
        )
        return type(self)(
            self.points[keep], values, sd, covariates, self.table.select(keep), source
        )

    def with_caveats(self, *sentences: str) -> Self:
        """Return a copy with further warnings recorded, which `source.warn` will issue."""
        return replace(self, source=replace(self.source, caveats=self.source.caveats + sentences))


def read_table(path: str | Path, comm: MPI.Comm = MPI.COMM_WORLD) -> Table:
    """Read a delimited text file on rank 0 and give it to every rank. Collective."""
    return on_root(comm, lambda: load_table(Path(path)))


def read_points(
    path: str | Path,
    comm: MPI.Comm,
    dim: int,
    columns: Mapping[str, str] | None = None,
    *,
    values: bool,
    missing: Sequence[float] | None = None,
    plane: bool = False,
) -> PointTable:
    """Read points, and their `values` if asked, the same on every rank. Collective.

    A row that lacks an entry, or has a code such as -9999 for it, is skipped with a `ModelWarning`.

    Args:
        columns: Maps the roles x, y, z, value and sd to headings, or to expressions of columns.
            Each defaults to its own name.
        missing: Codes for a missing value, besides the usual ones. With `[]` every number is real.
        plane: Take longitude and latitude as lengths; otherwise they are refused.
    """

    def read() -> PointTable:
        table = load_table(Path(path))
        return select_points(table, dim, columns, values=values, missing=missing, plane=plane)

    found = on_root(comm, read)
    found.source.warn()
    return found


def select_points(
    table: Table,
    dim: int,
    columns: Mapping[str, str] | None = None,
    *,
    values: bool,
    errors: bool = False,
    covariates: Sequence[str] = (),
    missing: Sequence[float] | None = None,
    plane: bool = False,
    is_field: bool = False,
    like: Columns | None = None,
) -> PointTable:
    """Take the points from a table, as `read_points` does, but without warning or communicating.

    Args:
        errors: Read a column sd even without values.
        covariates: Expressions of the columns and of the coordinates x, y and z.
        is_field: The values are those of a field, in which no later check looks for outliers.
        like: Another table's columns, which show what numbers are usual under the same headings.
    """
    axes, others = ROLES[:dim], ["value"] * values + ["sd"] * (values or errors)
    roles = assign_roles(table, dim, columns or {}, others, covariates)
    reader = Columns(table, missing, like)
    kinds: dict[str, Kind] = {"value": "field" if is_field else "reading", "sd": "error"}
    numbers = {
        role: reader.evaluate(roles[role], kind=kinds.get(role, "coordinate")) for role in roles
    }
    coordinates = {axis: numbers[axis] for axis in axes}
    if not plane:
        refuse_degrees(table, roles, coordinates)
    terms = tuple(term_spelling(table, term, axes) for term in covariates)
    extra = [reader.evaluate(term, coordinates, kind="covariate") for term in terms]

    is_incomplete = np.any(np.isnan([*numbers.values(), *extra]), axis=0)
    if is_incomplete.all():
        needed = listed_names([*roles.values(), *covariates])
        cause = "".join(
            f", as some have {why.what}; {KEEPING_CODES}" for why in [*reader.coded][:1]
        )
        raise InputError(f"{table.path}: no row has all of {needed}{cause}")
    if "sd" in numbers and (bad := np.flatnonzero(~is_incomplete & (numbers["sd"] <= 0))).size:
        raise InputError(
            f"{table.path}, line {table.rows[bad[0]]}, column {roles['sd']!r}: "
            f"a standard deviation must be positive, not {numbers['sd'][bad[0]]:g}"
        )
    unused = tuple(name for name in table.names if name and name not in reader.used)
    caveats = (*reader.caveats, *unit_clashes(table, roles))
    everything = PointTable(
        points=np.column_stack(list(coordinates.values())),
        values=numbers.get("value"),
        sd=numbers.get("sd"),
        covariates=np.transpose(extra) if extra else None,
        table=table,
        source=InputRecord(table.path, len(table), roles, terms, unused, {}, caveats),
    )
    is_empty = is_incomplete & ~np.any(list(reader.coded.values()), axis=0)
    return everything.without_rows({SkipReason("a missing value"): is_empty, **reader.coded})
