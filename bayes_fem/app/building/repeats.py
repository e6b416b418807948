"""Several rows of a sensor file at one place: copies, replicates, or readings at several times."""

import numpy as np
from numpy.typing import NDArray

from bayes_fem.app.building.places import (
    agree_in_single_precision,
    agree_when_rounded,
    exact_places,
    groups_of,
    revisits,
    rounded_places,
)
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
_ROUNDED = SkipReason("the place and value of another row, up to rounding", _COPIED.remedy)
# Rounding changes a value by less than this share of the sd of all the values.
_ROUNDING_PER_SPREAD = 0.2
# Single precision changes a copy by less than this share of the usual gap between replicates.
_ROUNDING_PER_NOISE = 1e-3
# A value that more than this share of the rows have, such as a zero, says nothing of copying.
_COMMON_SHARE, _FEWEST_COMMON = 0.1, 5
# Equal counts are suspect if the chance of them is below exp(−this), or all rows come in pairs.
_LEAST_SURPRISE, _FEWEST_PASTED = 7.0, 10
_VERTICAL = {"z", "depth"}


def screen_repeats(sensors: PointTable, *, are_replicates: bool) -> PointTable:
    """Return the table without copied rows, and with a warning if a place has a time series.

    A copy has the place, the value and the covariates of another row, exactly or up to rounding.
    Such rows all stay if the user says that they `are_replicates`, or if the other replicates show
    that rounded readings often agree by chance.
    """
    if sensors.values is None:
        return sensors
    places = _on_one_occasion(sensors, exact_places(sensors.points))
    sensors = sensors.with_caveats(*_changes_at_one_place(sensors, places))
    if are_replicates:
        return sensors
    if places.max() + 1 < len(places):
        conditions = groups_of(places, sensors.covariates)
        is_copy = _later_copies(sensors, groups_of(conditions, sensors.values))
        if is_copy.any() and _agree_by_chance(conditions, _as_written(sensors)):
            return sensors.with_caveats(
                f"{sensors.table.path}, {listed_lines(sensors.rows[is_copy])}: the place and value "
                "of another row are kept as a replicate, since the other replicates show that "
                "rounded readings often agree; delete any that is a copy, or set "
                "data.replicates = true"
            )
        sensors = sensors.without_rows({_COPIED: is_copy})
    return sensors.without_rows({_ROUNDED: _rounded_copies(sensors)})


def screen_repeated_counts(
    counts: PointTable, variances: Numbers, *, are_replicates: bool
) -> PointTable:
    """As `screen_repeats`. Counts often agree by chance, so all stay, and copies get a warning.

    `variances` are about those of the counts.
    """
    places = _on_one_occasion(counts, exact_places(counts.points))
    counts = counts.with_caveats(*_changes_at_one_place(counts, places))
    conditions = groups_of(groups_of(places, counts.covariates), counts.sizes)
    is_copy = _later_copies(counts, readings := groups_of(conditions, counts.values))
    # Two counts with the variance v agree with a chance of about 1/√(1 + 4πv).
    surprise = np.log1p(4 * np.pi * variances[is_copy]).sum() / 2
    differing = readings.max() - conditions.max()
    is_pasted_twice = not (np.bincount(readings) % 2).any() and is_copy.sum() >= _FEWEST_PASTED
    is_unlikely = surprise > _LEAST_SURPRISE and is_copy.sum() > _MOST_TIES_PER_NEAR_TIE * differing
    if are_replicates or not (is_pasted_twice or is_unlikely):
        return counts
    return counts.with_caveats(
        f"{counts.table.path}, {listed_lines(counts.rows[is_copy])}: the place and count of "
        "another row are kept as a separate count, although chance hardly explains that they "
        "agree; delete any that is a copy, or set data.replicates = true"
    )


def _on_one_occasion(sensors: PointTable, places: Groups) -> Groups:
    """Split the groups of rows at one place by their time and their experiment."""
    for each in (sensors.times, sensors.experiments):
        if each is not None:
            places = groups_of(places, np.unique(each, return_inverse=True)[1])
    return places


def _later_copies(sensors: PointTable, readings: Groups) -> NDArray[np.bool_]:
    """Mark all rows of each group of `readings` but the most precise, and of those the first."""
    order = np.argsort(np.zeros(len(readings)) if sensors.sd is None else sensors.sd, kind="stable")
    is_copy = np.ones(len(readings), dtype=bool)
    is_copy[order[np.unique(readings[order], return_index=True)[1]]] = False
    return is_copy


def _rounded_copies(sensors: PointTable) -> NDArray[np.bool_]:
    """Mark the rows that repeat another up to rounding, in a table without exact copies."""
    values, roles = sensors.values, sensors.roles
    assert values is not None
    axes = [roles[axis] for axis in roles if axis[0] in "xyz"]
    places = _on_one_occasion(sensors, rounded_places(sensors.points, _columns_in(sensors, axes)))
    rows = np.flatnonzero(np.bincount(places)[places] > 1)
    is_copy = np.zeros(len(values), dtype=bool)
    if not len(rows):
        return is_copy
    rows = rows[np.lexsort([values[rows], places[rows]])]
    first, second = rows[:-1], rows[1:]
    written = _columns_in(sensors, [*axes, roles["value"], *sensors.source.trend])
    is_pair = places[first] == places[second]
    is_same = is_pair & agree_in_single_precision(written[first], written[second]).all(axis=1)
    is_rounded = is_pair & agree_when_rounded(written[first], written[second]).all(axis=1)
    is_rounded &= values[second] - values[first] <= _ROUNDING_PER_SPREAD * values.std()
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_rounded &= counts[kinds[first]] <= max(_COMMON_SHARE * len(values), _FEWEST_COMMON)
    # Far from zero, single precision is as coarse as the noise, and replicates agree in it too.
    gaps = values[second] - values[first]
    if (is_distinct := is_pair & ~is_same).any():
        is_same &= gaps <= _ROUNDING_PER_NOISE * np.median(gaps[is_distinct])
    # Among many real replicates, a few look like rounded copies by chance.
    if 2 * is_rounded.sum() >= is_pair.sum():
        is_same |= is_rounded
    readings = len(values) + np.arange(len(values))
    readings[rows] = np.append(0, np.cumsum(~is_same))
    return _later_copies(sensors, readings) if is_same.any() else is_copy


def _columns_in(sensors: PointTable, texts: list[str]) -> Numbers:
    """The columns that these headings and expressions were read from, side by side."""
    table = sensors.table
    headings = {name for text in texts for name in headings_in(table, text)}
    used = sorted(headings.difference(sensors.source.unused))
    return np.column_stack([table.column(name) for name in used] or [sensors.points])


def _as_written(sensors: PointTable) -> Numbers:
    """The values before any expression such as log(zinc), so that their rounding shows."""
    assert sensors.values is not None
    headings = headings_in(sensors.table, sensors.roles["value"])
    return sensors.table.column(min(headings)) if len(headings) == 1 else sensors.values


def _agree_by_chance(conditions: Groups, values: Numbers) -> bool:
    """Return whether rounding explains the equal replicates, judged by the nearly equal ones."""
    _, first, counts = np.unique(
        groups_of(conditions, values), return_index=True, return_counts=True
    )
    last_digit = np.diff(np.unique(values)).min(initial=np.inf)
    is_near = (np.diff(conditions[first]) == 0) & (np.diff(values[first]) < 1.5 * last_digit)
    ties, near_ties = counts @ (counts - 1) / 2, (counts[1:] * counts[:-1])[is_near].sum()
    is_pasted_twice = not (counts % 2).any()
    return not is_pasted_twice and bool(
        near_ties >= max(_FEWEST_NEAR_TIES, ties / _MOST_TIES_PER_NEAR_TIE)
    )


def _changes_at_one_place(sensors: PointTable, places: Groups) -> list[str]:
    """A caveat if a time or a depth, which the model lacks, differs between rows at one place.

    `places` has a number for each row, which rows with equal coordinates share.
    """
    table = sensors.table
    in_trend = {name for term in sensors.source.trend for name in headings_in(table, term)}
    has_time = sensors.times is not None or any(is_time(table, heading) for heading in in_trend)
    for heading in sensors.source.unused:
        is_vertical = bool(_VERTICAL.intersection(words_of(heading)[:1]))
        if not (is_vertical or (is_time(table, heading) and not has_time)):
            continue
        if found := _differing_rows(sensors, places, heading):
            where, first, second = found
            kind, lack = ("depths", "has no depth") if is_vertical else ("times", "is steady")
            return [
                f"{table.path}: {where} were read at several {kind}, as column {heading!r} shows "
                f"on lines {table.rows[first]} and {table.rows[second]}. The model {lack}, so it "
                f"takes their differences for noise; if the field changes with {heading!r}, keep "
                "the rows of one value of it"
                + ", or model it with forward.capacity or prior.time_range"
                * (not is_vertical)
            ]
    return []


def _differing_rows(
    sensors: PointTable, places: Groups, heading: str
) -> tuple[str, int, int] | None:
    """Words for the places at which a column differs between rows, and two such rows; or None."""
    cells = sensors.table.text(heading)

    def differing(first: Groups, second: Groups) -> tuple[Groups, Groups]:
        pairs = zip(first.tolist(), second.tolist(), strict=True)
        differ = np.array([cells[i].strip() != cells[j].strip() for i, j in pairs], dtype=bool)
        return first[differ], second[differ]

    distinct = np.unique(places, return_index=True)[1]
    later = np.flatnonzero(distinct[places] != np.arange(len(places)))
    first, second = differing(distinct[places[later]], later)
    if len(first):
        return f"{len(np.unique(places[first]))} place(s)", first[0], second[0]
    first, second = differing(*(distinct[each] for each in revisits(sensors.points[distinct])))
    if len(first):
        scatter = np.median(np.linalg.norm(sensors.points[first] - sensors.points[second], axis=1))
        return f"places whose positions differ by only about {scatter:.2g}", first[0], second[0]
    return None
