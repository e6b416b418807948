"""Several rows of a sensor file at one place: copies, replicates, or readings at several times."""

import numpy as np
from numpy.typing import NDArray

from bayes_fem.io.files import listed_lines
from bayes_fem.io.sources import SkipReason
from bayes_fem.io.tables import PointTable
from bayes_fem.io.tabular.columns import headings_in
from bayes_fem.io.tabular.headings import is_time, words_of

type Numbers = NDArray[np.float64]
type Groups = NDArray[np.intp]

# Rounded replicates agree about half as often as they differ by one unit of their last digit,
# and twice as often if their noise is only a third of that unit.
_MOST_TIES_PER_NEAR_TIE, _FEWEST_NEAR_TIES = 3, 3
_COPIED = SkipReason(
    "the place and value of another row",
    "a copied row counts once, so if these are separate readings, set data.replicates = true",
)
_VERTICAL = {"z", "depth"}


def screen_repeats(sensors: PointTable, *, are_replicates: bool) -> PointTable:
    """Return the table without copied rows, and with a warning if a place has a time series.

    A copy has the place, the value and the covariates of another row. Such rows all stay if
    the user says that they `are_replicates`, or if the other replicates show that rounded
    readings often agree by chance.
    """
    # Most tables repeat no place, which one quick sort shows.
    mixed = sensors.points @ np.array([1, np.e, np.pi])[: sensors.points.shape[1]]
    if sensors.values is None or len(np.unique(mixed)) == len(mixed):
        return sensors
    sensors = sensors.with_caveats(*_changes_at_one_place(sensors))
    if are_replicates:
        return sensors
    conditions = _groups(sensors.points, sensors.covariates)
    readings = _groups(conditions, sensors.values)
    # Of equal rows the most precise stays, and of those the first.
    order = np.argsort(np.zeros(len(mixed)) if sensors.sd is None else sensors.sd, kind="stable")
    is_copy = np.ones(len(mixed), dtype=bool)
    is_copy[order[np.unique(readings[order], return_index=True)[1]]] = False
    if not is_copy.any():
        return sensors
    path = sensors.table.path
    if _agree_by_chance(conditions, _as_written(sensors)):
        return sensors.with_caveats(
            f"{path}, {listed_lines(sensors.rows[is_copy])}: the place and value of another row "
            "are kept as a replicate, since the other replicates show that rounded readings "
            "often agree; delete any that is a copy, or set data.replicates = true"
        )
    return sensors.without_rows({_COPIED: is_copy})


def _groups(*columns: NDArray | None) -> Groups:
    """A number for each row, which rows share if they agree in all these columns."""
    rows = np.column_stack([each for each in columns if each is not None])
    order = np.lexsort(rows.T[::-1])
    groups = np.empty(len(rows), dtype=np.intp)
    groups[order] = np.append(0, np.cumsum(np.diff(rows[order], axis=0).any(axis=1)))
    return groups


def _as_written(sensors: PointTable) -> Numbers:
    """The values before any expression such as log(zinc), so that their rounding shows."""
    assert sensors.values is not None
    headings = headings_in(sensors.table, sensors.roles["value"])
    return sensors.table.column(min(headings)) if len(headings) == 1 else sensors.values


def _agree_by_chance(conditions: Groups, values: Numbers) -> bool:
    """Return whether rounding explains the equal replicates, judged by the nearly equal ones."""
    _, first, counts = np.unique(_groups(conditions, values), return_index=True, return_counts=True)
    last_digit = np.diff(np.unique(values)).min(initial=np.inf)
    is_near = (np.diff(conditions[first]) == 0) & (np.diff(values[first]) < 1.5 * last_digit)
    ties, near_ties = counts @ (counts - 1) / 2, (counts[1:] * counts[:-1])[is_near].sum()
    is_pasted_twice = not (counts % 2).any()
    return not is_pasted_twice and bool(
        near_ties >= max(_FEWEST_NEAR_TIES, ties / _MOST_TIES_PER_NEAR_TIE)
    )


def _changes_at_one_place(sensors: PointTable) -> list[str]:
    """A caveat if a time or a depth, which the model lacks, differs between rows at one place."""
    table, places = sensors.table, _groups(sensors.points)
    in_trend = {name for term in sensors.source.trend for name in headings_in(table, term)}
    has_time = any(is_time(table, heading) for heading in in_trend)
    first = np.unique(places, return_index=True)[1][places]
    for heading in sensors.source.unused:
        is_vertical = bool(_VERTICAL.intersection(words_of(heading)[:1]))
        if not (is_vertical or (is_time(table, heading) and not has_time)):
            continue
        cells = np.char.strip(np.array(table.text(heading)))
        if (later := np.flatnonzero(cells != cells[first])).size:
            kind, lack = ("depths", "has no depth") if is_vertical else ("times", "is steady")
            return [
                f"{table.path}: {len(np.unique(places[later]))} place(s) were read at several "
                f"{kind}, as column {heading!r} shows on lines {table.rows[first[later[0]]]} and "
                f"{table.rows[later[0]]}. The model {lack}, so it takes their differences for "
                f"noise; if the field changes with {heading!r}, keep the rows of one value of it"
            ]
    return []
