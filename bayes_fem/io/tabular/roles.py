"""Which columns of a table are the coordinates, the times, the values and their errors."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.io.files import listed_names
from bayes_fem.io.tabular.columns import Columns, headings_in, spelling, term_spelling
from bayes_fem.io.tabular.delimited import Table
from bayes_fem.io.tabular.geographic import geographic_axes
from bayes_fem.io.tabular.headings import doubt_about_values, is_label

ROLES = ("x", "y", "z", "t", "experiment", "value", "sd", "exposure", "trials")
RAY_ROLES = ("x1", "y1", "z1", "x2", "y2", "z2", *ROLES[3:])

# A capital T is more often a temperature, unless the whole header is in capitals.
_TIME = re.compile(r"(t|(?i:time|zeit|temps|tiempo))\s*([(\[].*)?")
_LACKS = {"t": "the model is steady", "experiment": "there is only one experiment"}


def assign_roles(
    table: Table,
    dim: int,
    columns: Mapping[str, str],
    others: Sequence[str],
    trend: Sequence[str] = (),
    *,
    rays: bool = False,
) -> dict[str, str]:
    """Decide which heading or expression gives each coordinate, the values and their sd.

    Args:
        table: The table.
        dim: The number of coordinates.
        columns: The headings or expressions that the user gives, by role.
        others: The roles wanted besides the coordinates: "t" and "value", which must be found, and
            "experiment", "sd", "exposure" and "trials", which may be absent.
        trend: Expressions of columns. None of their columns is guessed to hold the values.
        rays: The coordinates are those of two ends, x1 to z2.

    Returns:
        The heading or expression for each role that was found, in the order of `ROLES`.
    """
    known, axes = RAY_ROLES if rays else ROLES, coordinate_roles(dim, rays)
    if unknown := [role for role in columns if role not in known]:
        raise InputError(
            f"{table.path}: {unknown[0]!r} is not a role for a column; use {', '.join(known)}"
        )
    lacks = dict.fromkeys(coordinate_roles(3, rays), f"the mesh is {dim}D") | _LACKS
    for role in columns:
        if role in lacks and role not in (*axes, *others):
            raise InputError(f"{table.path}: a column is given for {role}, but {lacks[role]}")
    named = geographic_axes(table) | dict(columns)
    named |= _of_section(table, axes, named)
    headings = {axis: spelling(table, named.get(axis, axis)) for axis in axes}
    headings |= further_roles(
        table, columns, timed="t" in others, experiments="experiment" in others
    )
    readings = [role for role in others if role not in _LACKS]
    headings |= {role: spelling(table, columns[role]) for role in readings if role in columns}
    for role in readings:
        if role not in headings and role in table and table.heading(role) not in headings.values():
            headings[role] = table.heading(role)
    if "value" in others and "value" not in headings:
        headings["value"] = _only_other_column(table, dim, headings, trend)
    for heading in headings.values():
        if len(roles := [role for role in headings if headings[role] == heading]) > 1:
            raise InputError(
                f"{table.path}: column {heading!r} would be both {' and '.join(roles)}"
            )
    return {role: headings[role] for role in known if role in headings}


def _of_section(table: Table, axes: Sequence[str], named: Mapping[str, str]) -> dict[str, str]:
    """The headings x and z, or y and z, as the two coordinates of a vertical section."""
    present = [axis for axis in "xyz" if axis in table]
    if tuple(axes) != ("x", "y") or len(present) != 2 or {"x", "y"} & set(named):
        return {}
    # Any other column could be the missing coordinate, under a heading such as north.
    is_clear = "value" in named or "value" in table or len(table.numeric_names) == 2
    return dict(zip(axes, present, strict=True)) if is_clear else {}


def coordinate_roles(dim: int, rays: bool = False) -> tuple[str, ...]:
    """The roles of a point's coordinates, or those of a ray's start followed by its end."""
    return tuple(axis + end for end in ("12" if rays else [""]) for axis in ROLES[:dim])


def further_roles(
    table: Table, columns: Mapping[str, str], *, timed: bool, experiments: bool
) -> dict[str, str]:
    """Find the times if the model is `timed`, and any column that names the `experiments`."""
    found = {}
    if timed:
        found["t"] = spelling(table, columns["t"]) if "t" in columns else _time_heading(table)
    if experiments and ("experiment" in columns or "experiment" in table):
        found["experiment"] = table.heading(columns.get("experiment", "experiment"))
    return found


def has_times(table: Table, columns: Mapping[str, str]) -> bool:
    """Whether the user names a column of times, or a heading says that it is one."""
    return "t" in columns or bool(_time_headings(table))


def _time_headings(table: Table) -> list[str]:
    headings = [heading for heading in table.names if _TIME.fullmatch(heading)]
    if not headings and {"T", "VALUE"} <= set(table.names):
        headings = ["T"]
    return headings


def _time_heading(table: Table) -> str:
    headings = _time_headings(table)
    if len(headings) == 1:
        return headings[0]
    example = next(iter(headings), table.heading("t") if "t" in table else "hours")
    cause = f"could be any of {listed_names(headings)}" if headings else "need a column t or time"
    raise InputError(
        f'{table.path}: the times {cause}; name their column, as in columns = {{t = "{example}"}}'
    )


def ray_dimension(table: Table, columns: Mapping[str, str]) -> int:
    """Infer the number of coordinates of each end, in a table of rays."""
    return 1 + sum(role in columns or role in table for role in ("y1", "z1"))


def dimension_of(
    numbers: Columns,
    columns: Mapping[str, str],
    trend: Sequence[str],
    *,
    values: bool | None,
    besides: Iterable[str] = (),
) -> int:
    """Infer the number of coordinates in a table of sensors.

    The last of the headings x, y and z is taken to hold the values if no other column can.

    Args:
        numbers: The table's columns.
        columns: The roles that the user gives, which include neither y nor z.
        trend: The terms of the trend, whose columns do not hold the values.
        values: Whether the table must have values; None if it may have some that are not needed.
        besides: The headings or expressions of the `further_roles`.
    """
    table = numbers.table
    axes = {"x": "x", "y": "y"} | ({} if "x" in columns else geographic_axes(table)) | dict(columns)
    if axes["y"] not in table:
        return 1
    most = 3 if "z" in table else 2
    last = table.heading("z" if most == 3 else axes["y"])
    if (value := columns.get("value")) is not None:
        is_value = last in headings_in(table, value)
    elif "value" in table:
        is_value = False
    else:
        taken = [axes["x"], axes["y"], last, axes.get("sd", "sd"), *besides]
        spare = _spare_columns(table, taken, trend)
        is_alone = all(is_label(table, heading) for heading in spare)
        if is_alone and most == 3 and values is None:
            raise InputError('say what z is: columns = {z = "z"}, or columns = {value = "z"}')
        # A table of id, x and y, or of longitude and latitude, more likely lacks its values.
        is_profile = not spare and axes["y"] == "y"
        is_value = bool(values) and (is_alone if most == 3 else is_profile)
    if is_value or most == 2:
        return most - is_value
    # Programs that think in 3D pad the coordinates with a constant.
    heights = numbers.evaluate(last, kind="coordinate")
    return 2 if len(np.unique(heights[~np.isnan(heights)])) <= 1 else 3


def _spare_columns(table: Table, taken: Iterable[str], trend: Sequence[str]) -> list[str]:
    """The numeric columns that none of these headings and expressions needs."""
    terms = [term_spelling(table, term, ROLES[:3]) for term in trend if term != "1"]
    needed = {name for text in [*taken, *terms] for name in headings_in(table, text)}
    return [name for name in table.numeric_names if name not in needed]


def _only_other_column(
    table: Table, dim: int, roles: Mapping[str, str], trend: Sequence[str]
) -> str:
    spare = _spare_columns(table, roles.values(), trend)
    if len(spare) > 1:
        # Programs that think in 3D pad the coordinates with zeros.
        padding = [name for name in spare if name.lower() in ROLES[dim:3]]
        spare = [name for name in spare if name not in padding or table.column(name).any()]
    candidates = [name for name in spare if not is_label(table, name)] or spare
    if not candidates:
        besides = listed_names([*roles.values(), *(term for term in trend if term != "1")])
        raise InputError(f"{table.path}: no column of values besides {besides}")
    if len(candidates) > 1:
        likeliest = min(candidates, key=lambda name: bool(doubt_about_values(table, name)))
        raise InputError(
            f"{table.path}: the values could be any of {listed_names(candidates)}; "
            f'choose one, as in columns = {{value = "{likeliest}"}}'
        )
    (heading,) = candidates
    if doubt := doubt_about_values(table, heading):
        last = roles.get(ROLES[dim - 1]) if dim > 1 else None
        other = f', or columns = {{value = "{last}"}} for a problem in {dim - 1}D' if last else ""
        raise InputError(
            f"{table.path}: {heading!r} is the only column left for the values, but it looks like "
            f'{doubt}; if it holds the values, say columns = {{value = "{heading}"}}{other}'
        )
    return heading
