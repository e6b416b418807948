"""Tables of points or rays: their coordinates, times, values, errors and covariates."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.globe import Globe
from bayes_fem.io.files import listed_names
from bayes_fem.io.formats import suffix_of
from bayes_fem.io.sources import InputRecord, SkipReason
from bayes_fem.io.tabular.columns import Columns, term_spelling
from bayes_fem.io.tabular.delimited import Table, load_table
from bayes_fem.io.tabular.geographic import on_globe, refuse_degrees, require_places
from bayes_fem.io.tabular.headings import unit_clashes
from bayes_fem.io.tabular.missing import KEEPING_CODES, Kind
from bayes_fem.io.tabular.roles import assign_roles, coordinate_roles, ray_dimension
from bayes_fem.parallel import on_root

_ARRAYS = "points", "values", "sd", "covariates", "times", "experiments", "sizes"
_KINDS: dict[str, Kind] = {"sd": "error", "exposure": "error", "trials": "error"}
_NO_NAME = "", "na", "n/a", "#n/a", "nan", "null", "-"
_WHOLE = re.compile(r"^(\d+)[.,]0+$")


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
        times: The time of each row, or None if times were not asked for.
        experiments: The name of each row's experiment, or None if the table has no such column.
        globe: The globe, if the points are longitudes and latitudes on it.
        sizes: The exposure or the trials of each count, or None if the table has no such column.
    """

    points: NDArray[np.float64]
    values: NDArray[np.float64] | None
    sd: NDArray[np.float64] | None
    covariates: NDArray[np.float64] | None
    table: Table
    source: InputRecord
    times: NDArray[np.float64] | None = None
    experiments: NDArray[np.str_] | None = None
    globe: Globe | None = None
    sizes: NDArray[np.float64] | None = None

    @property
    def chart(self) -> NDArray[np.float64]:
        """The points as lengths in as many coordinates: on the globe, those of its chart."""
        return self.globe.chart(self.positions) if self.globe else self.points

    @property
    def positions(self) -> NDArray[np.float64]:
        """The points in coordinates that are lengths: on the globe three, in km."""
        return self.globe.positions(self.points) if self.globe else self.points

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
        kept = {name: each[keep] for name in _ARRAYS if (each := getattr(self, name)) is not None}
        source = replace(
            self.source, count=int(keep.sum()), skipped={**self.source.skipped, **lines}
        )
        return replace(self, table=self.table.select(keep), source=source, **kept)

    def with_caveats(self, *sentences: str) -> Self:
        """Return a copy with further warnings recorded, which `source.warn` will issue."""
        return replace(self, source=replace(self.source, caveats=self.source.caveats + sentences))


class RayTable(PointTable):
    """The complete rows of a table of rays. A row of `points` holds a ray's start and its end."""

    @property
    def starts(self) -> NDArray[np.float64]:
        """The first end of each ray, of shape (J, dim)."""
        return np.hsplit(self.points, 2)[0]

    @property
    def ends(self) -> NDArray[np.float64]:
        """The second end of each ray, of shape (J, dim)."""
        return np.hsplit(self.points, 2)[1]


def read_table(path: str | Path, comm: MPI.Comm = MPI.COMM_WORLD) -> Table:
    """Read a text table or a workbook's sheet on rank 0 and give it to every rank. Collective."""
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
    globe: Globe | None = None,
    timed: bool = False,
    experiments: bool = False,
    below_limit: float | None = None,
) -> PointTable:
    """Read points, and their `values` if asked, the same on every rank. Collective.

    A row that lacks an entry, or has a code such as -9999 for it, is skipped with a `ModelWarning`.

    Args:
        path: A text table or a workbook. "wells.xlsx#2019" chooses a sheet.
        columns: Maps the roles x, y, z, t, experiment, value and sd to headings, or to expressions
            of columns. Each defaults to its own name.
        missing: Codes for a missing value, besides the usual ones. With `[]` every number is real.
        plane: Take longitude and latitude as lengths.
        globe: Take x and y as longitude and latitude, for a mesh on this globe. With neither this
            nor `plane`, columns of degrees are refused.
        timed: Read the times too, from the column t or time.
        experiments: Read the column experiment too, if there is one.
        below_limit: Read an entry such as <0.5 as this share of its detection limit.
    """

    def read() -> PointTable:
        return select_points(
            load_table(Path(path), below_limit),
            dim,
            columns,
            values=values,
            missing=missing,
            plane=plane,
            globe=globe,
            timed=timed,
            experiments=experiments,
        )

    found = on_root(comm, read)
    found.source.warn()
    return found


def read_rays(
    path: str | Path,
    comm: MPI.Comm,
    dim: int | None = None,
    columns: Mapping[str, str] | None = None,
    *,
    values: bool,
    **options: Any,
) -> RayTable:
    """Read rays from (x1, y1, z1) to (x2, y2, z2), as `read_points` reads points. Collective.

    Without `dim`, the headings decide it. The `options` are those of `select_points`.
    """
    found = on_root(
        comm, lambda: select_rays(load_table(Path(path)), dim, columns, values=values, **options)
    )
    found.source.warn()
    return found


def select_rays(
    table: Table, dim: int | None, columns: Mapping[str, str] | None = None, **options: Any
) -> RayTable:
    """Take the rays from a table, as `read_rays` does, but without warning or communicating."""
    dim = dim or ray_dimension(table, columns or {})
    return RayTable(**vars(select_points(table, dim, columns, rays=True, **options)))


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
    globe: Globe | None = None,
    timed: bool = False,
    experiments: bool = False,
    rays: bool = False,
    is_field: bool = False,
    like: Columns | None = None,
    sizes: str | None = None,
) -> PointTable:
    """Take the points from a table, as `read_points` does, but without warning or communicating.

    Args:
        errors: Read a column sd even without values.
        covariates: Expressions of the columns, of the coordinates x, y and z, and of any time t.
        rays: Read two ends in place of one point, as `select_rays` does.
        is_field: The values are those of a field, in which no later check looks for outliers.
        like: Another table's columns, which show what numbers are usual under the same headings.
        sizes: For counts, "exposure" or "trials": read that column, if there is one, and no sd.
    """
    if globe and (rays or dim != 2):
        raise InputError(f"{table.path}: the globe takes only points, by longitude and latitude")
    wanted = {"t": timed, "experiment": experiments, "value": values}
    wanted |= {sizes: True} if sizes else {"sd": values or errors}
    axes, others = coordinate_roles(dim, rays), [role for role in wanted if wanted[role]]
    columns = on_globe(table, columns or {}) if globe else columns or {}
    roles = assign_roles(table, dim, columns, others, covariates, rays=rays)
    reader = Columns(table, missing, like)
    kinds: dict[str, Kind] = _KINDS | {
        "value": "count" if sizes else "field" if is_field else "reading"
    }
    numbers = {
        role: reader.evaluate(text, kind=kinds.get(role, "coordinate"))
        for role, text in roles.items()
        if role != "experiment"
    }
    known = {axis: numbers[axis] for axis in axes}
    points = np.column_stack([np.zeros((len(table), 0)), *known.values()])
    if globe:
        require_places(table, roles, points)
        # A trend in longitude must not jump within the region.
        known |= dict.fromkeys(["x", roles["x"]], globe.wrapped(points)[:, 0])
    elif not plane:
        refuse_degrees(table, roles, known)
    known |= {"t": numbers["t"]} if timed else {}
    terms = tuple(term_spelling(table, term, [*axes, *["t"] * timed]) for term in covariates)
    extra = [reader.evaluate(term, known, kind="covariate") for term in terms]
    names = names_in(table, roles["experiment"]) if "experiment" in roles else None

    is_incomplete = np.any(np.isnan([*numbers.values(), *extra]), axis=0) | (names == "")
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
    used = {"", *reader.used, roles.get("experiment")}
    unused = tuple(name for name in table.names if name not in used)
    caveats = (*table.caveats, *reader.caveats, *unit_clashes(table, roles))
    is_plain_xyz = suffix_of(table.path) == ".xyz" and len(table.names) <= 3
    if not (table.has_header or is_plain_xyz or "x" in columns) and values:
        taken = ", ".join(f"{text} as {role}" for role, text in roles.items())
        caveats += (f"{table.path} has no header; taking {taken}. Add a header to say so",)
    everything = PointTable(
        points=points,
        values=numbers.get("value"),
        sd=numbers.get("sd"),
        covariates=np.transpose(extra) if extra else None,
        table=table,
        source=InputRecord(
            table.path, len(table), roles, terms, unused, {}, caveats, bool(globe), table.crs
        ),
        times=numbers.get("t"),
        experiments=names,
        globe=globe,
        sizes=numbers.get(sizes or ""),
    )
    is_empty = is_incomplete & ~np.any(list(reader.coded.values()), axis=0)
    return everything.without_rows({SkipReason("a missing value"): is_empty, **reader.coded})


def names_in(table: Table, heading: str) -> NDArray[np.str_]:
    """A column as names, with "" for a missing one. Programs write the whole number 2 as 2.0."""
    cells, rows = np.unique(table.text(heading), return_inverse=True)
    trimmed = (unicodedata.normalize("NFC", cell).strip(" \t\0\xa0") for cell in cells)
    names = ["" if name.lower() in _NO_NAME else _WHOLE.sub(r"\1", name) for name in trimmed]
    spellings: dict[str, str] = {}
    for index, name in enumerate(names):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{table.path}, line {table.rows[rows == index][0]}, column {heading!r}: {name!r} "
                f"differs from {other!r} only in its capitals; spell each name in one way"
            )
    return np.array(names)[rows]
