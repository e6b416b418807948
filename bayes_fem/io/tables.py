"""Tables of points: which columns are coordinates, values and standard deviations."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.columns import Column, column_of, spelling
from bayes_fem.io.delimited import Table, load_table
from bayes_fem.parallel import on_root

ROLES = ("x", "y", "z", "value", "sd")
_SKIPPED_LINES_SHOWN = 10


@dataclass(frozen=True, eq=False)
class PointTable:
    """The complete rows of a table of points.

    Attributes:
        points: Coordinates, of shape (J, dim).
        values: One per point, or None if they were not asked for.
        sd: The standard deviation of each value, or None if the table has none.
        skipped: Line numbers of the rows that were left out because an entry is missing.
        table: All the columns, for the rows that were kept.
        roles: The heading or the expression that each role was read from.
        covariates: Of shape (J, p), or None if none were asked for.
    """

    points: NDArray[np.float64]
    values: NDArray[np.float64] | None
    sd: NDArray[np.float64] | None
    skipped: tuple[int, ...]
    table: Table
    roles: dict[str, str]
    covariates: NDArray[np.float64] | None

    @property
    def rows(self) -> NDArray[np.int64]:
        """The line number in the file of each point."""
        return self.table.rows

    def label(self, index: int) -> str:
        return f"{self.table.path}, line {self.rows[index]}"

    def without_text(self) -> Self:
        """Without the columns of `table`, which take ten times the memory of the numbers."""
        return replace(self, table=replace(self.table, names=(), _cells=()))

    def warn_of_skipped_rows(self) -> None:
        if self.skipped:
            lines = ", ".join(map(str, self.skipped[:_SKIPPED_LINES_SHOWN]))
            more = ", ..." if len(self.skipped) > _SKIPPED_LINES_SHOWN else ""
            warnings.warn(
                f"{self.table.path}: skipped {len(self.skipped)} row(s) with a missing value: "
                f"line {lines}{more}",
                ModelWarning,
                stacklevel=2,
            )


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
) -> PointTable:
    """Read points, and their `values` if asked, the same on every rank. Collective.

    `columns` maps the roles x, y, z, value and sd to headings, or to expressions of columns;
    each defaults to its own name.
    """
    return on_root(comm, lambda: select_points(load_table(Path(path)), dim, columns, values=values))


def select_points(
    table: Table,
    dim: int,
    columns: Mapping[str, str] | None = None,
    *,
    values: bool,
    errors: bool = False,
    covariates: Sequence[str] = (),
) -> PointTable:
    """`read_points` for a table that is already read. Does not communicate.

    With `errors`, a column sd is read even without values.
    `covariates` are expressions of the columns and of the coordinates x, y and z.
    """
    headings = _assign_roles(table, dim, columns or {}, values, errors)
    numbers = {role: column_of(table, heading) for role, heading in headings.items()}
    coordinates = {axis: numbers[axis] for axis in ROLES[:dim]}
    extra: list[Column] = [column_of(table, each, coordinates) for each in covariates]
    complete = ~np.any(np.isnan([*numbers.values(), *extra]), axis=0)
    if not complete.any():
        needed = [*headings.values(), *covariates]
        raise InputError(f"{table.path}: no row has all of {_listed(needed)}")
    if "sd" in numbers and (bad := np.flatnonzero(complete & (numbers["sd"] <= 0))).size:
        raise InputError(
            f"{table.path}, line {table.rows[bad[0]]}, column {headings['sd']!r}: "
            f"a standard deviation must be positive, not {numbers['sd'][bad[0]]:g}"
        )
    kept = {role: column[complete] for role, column in numbers.items()}
    return PointTable(
        points=np.column_stack([kept[axis] for axis in ROLES[:dim]]),
        values=kept.get("value"),
        sd=kept.get("sd"),
        skipped=tuple(table.rows[~complete].tolist()),
        table=table.select(complete),
        roles=headings,
        covariates=np.transpose(extra)[complete] if extra else None,
    )


def _assign_roles(
    table: Table, dim: int, columns: Mapping[str, str], values: bool, errors: bool
) -> dict[str, str]:
    if unknown := [role for role in columns if role not in ROLES]:
        raise InputError(
            f"{table.path}: {unknown[0]!r} is not a role for a column; use {', '.join(ROLES)}"
        )
    if surplus := [axis for axis in ROLES[dim:3] if axis in columns]:
        raise InputError(
            f"{table.path}: a column is given for {surplus[0]}, but the mesh is {dim}D"
        )
    headings = {axis: spelling(table, columns.get(axis, axis)) for axis in ROLES[:dim]}
    others = ["value"] * values + ["sd"] * (values or errors)
    headings |= {role: spelling(table, columns[role]) for role in others if role in columns}
    for role in others:
        if role not in headings and role in table and table.heading(role) not in headings.values():
            headings[role] = table.heading(role)
    if values and "value" not in headings:
        headings["value"] = _only_other_column(table, dim, list(headings.values()))
    for heading in headings.values():
        if len(roles := [role for role in headings if headings[role] == heading]) > 1:
            raise InputError(
                f"{table.path}: column {heading!r} would be both {' and '.join(roles)}"
            )
    return headings


def _only_other_column(table: Table, dim: int, taken: list[str]) -> str:
    candidates = [name for name in table.numeric_names if name not in taken]
    if len(candidates) > 1:
        # Programs that think in 3D pad the coordinates with zeros.
        padding = [name for name in candidates if name.lower() in ROLES[dim:3]]
        candidates = [n for n in candidates if n not in padding or table.column(n).any()]
    if not candidates:
        raise InputError(f"{table.path}: no column of values besides {_listed(taken)}")
    if len(candidates) > 1:
        raise InputError(
            f"{table.path}: the values could be any of {_listed(candidates)}; "
            f'choose one, as in columns = {{value = "{candidates[0]}"}}'
        )
    return candidates[0]


def _listed(headings: list[str]) -> str:
    return ", ".join(map(repr, headings))
