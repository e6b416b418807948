"""What a column seems to hold, judged by its heading and entries: labels, times, errors, units."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.tabular.delimited import Table

# These words mark an ID column wherever they stand in a heading, as in "well_id".
_IDENTIFIER = re.compile(r"[fogu]?id|(object|station|site|well|point|sample|row|node)id|unnamed")
# These words can also head readings, so they mark an ID only in a leading column of whole numbers.
_LABELLED = re.compile(
    r"station|stn|site|well|bore(hole)?|hole|sensor|probe|gauge|sample|point|pt|node|vertex|"
    r"record|rec|row|name|label|key|plot|location|loc|serial"
)
_COUNTER = re.compile(r"no|nr|num|number|index|idx|code")
_TIME = re.compile(
    r"t|time|times|date|datetime|timestamp|epoch|elapsed|year|yr|month|week|day|doy|hour|minute|"
    r"(year|day|hour|minute|second)s|season|campaign|survey|period|step|timestep|"
    r"zeit|datum|jahr|fecha|tiempo|temps"
)
_ERROR = re.compile(
    r"sd|se|sem|std|stdev|stddev|stderr|sigma|σ|err|errors?|unc|uncertainty|var|variance|deviation"
)
# The symbols of the model name a field, whatever its numbers are.
_SYMBOLS = ("u", "y", "z")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\WA-Z\d_]*|°")
_NITROGEN_OXIDE = re.compile(r"NO\b|[Nn][Oo]_?[23]")
_LENGTH = re.compile(r"(m|met(?:er|re)s)|(km)|(cm)|(mm)|(ft|feet)|(mi|miles)")
_BRACKETS = re.compile(r"\(.*?\)|\[.*?\]")
_DATE_OR_CLOCK = re.compile(r"\d{4}-\d\d\b|\d{1,4}([-/.])\w{1,3}\1\d{1,4}|\d\d?:\d\d")
# Fewer rows than this can count upward by chance.
_FEWEST_TO_COUNT = 5


def words_of(heading: str) -> list[str]:
    """Split a heading into lower-case words: "decimalLatitude (°)" gives decimal, latitude, °."""
    return [word.lower() for word in _WORD.findall(heading)]


def is_label(table: Table, heading: str) -> bool:
    """Return whether the column clearly names or numbers the rows, as an ID does."""
    if _is_identifier(heading):
        return True
    if heading.lower() in _SYMBOLS or (numbers := _whole_numbers(table, heading)) is None:
        return False
    counts_rows = len(numbers) >= _FEWEST_TO_COUNT and numbers[0] <= 1 and _counts_up(numbers)
    return counts_rows or (_sounds_like_label(heading) and _leads(table, heading))


def is_time(table: Table, heading: str) -> bool:
    """Return whether the heading names a time, or the column starts with a date or a time."""
    is_named = any(map(_TIME.fullmatch, words_of(_BRACKETS.sub("", heading))))
    return is_named or _DATE_OR_CLOCK.match(table.text(heading)[0].strip()) is not None


def doubt_about_values(table: Table, heading: str) -> str | None:
    """Return "labels", "times" or "errors" if a column looks like those, and otherwise None."""
    if heading.lower() in _SYMBOLS:
        return None
    words = words_of(_BRACKETS.sub("", heading))
    if is_label(table, heading) or _sounds_like_label(heading) or _may_be_label(table, heading):
        return "labels"
    # A capital T is a temperature, and "rain per day" or "travel time" is measured too.
    if words and all(map(_TIME.fullmatch, words)) and not re.match(r"T\b", heading):
        return "times"
    return "errors" if any(map(_ERROR.fullmatch, words)) else None


def unit_clashes(table: Table, roles: Mapping[str, str]) -> list[str]:
    """Return warnings if the coordinates differ in unit, or only the sd is a percentage.

    `roles` maps x, y, z, value and sd to headings. A role that is an expression has no known unit.
    """
    units = {role: table.unit(text).lower() for role, text in roles.items() if text in table.names}
    lengths = {axis: _LENGTH.fullmatch(units[axis]) for axis in units if axis[0] in "xyz"}
    known = {axis: match.lastindex for axis, match in lengths.items() if match}
    clashes = []
    if len(set(known.values())) > 1:
        clashes.append(", ".join(f"{axis} is in {units[axis]}" for axis in known))
    if units.get("sd") == "%" and units.get("value", "%") != "%":
        clashes.append("sd is in % but the values are not")
    return [
        f"{table.path}: {clash}, and units are not converted; do that with expressions in columns"
        for clash in clashes
    ]


def _is_identifier(heading: str) -> bool:
    return heading == "#" or any(map(_IDENTIFIER.fullmatch, words_of(heading)))


def _sounds_like_label(heading: str) -> bool:
    """Whether the heading is one such as "station", "No." or "well number"."""
    words = words_of(heading)
    is_made_of_such = all(_LABELLED.fullmatch(word) or _COUNTER.fullmatch(word) for word in words)
    return bool(words) and is_made_of_such and not _NITROGEN_OXIDE.match(heading)


def _leads(table: Table, heading: str) -> bool:
    """Whether no numeric column but identifiers comes before this one."""
    before = table.names[: table.names.index(heading)]
    return all(_is_identifier(name) for name in table.numeric_names if name in before)


def _may_be_label(table: Table, heading: str) -> bool:
    """Whether it has whole numbers that rise, or that mostly differ and stand where labels do."""
    numbers = _whole_numbers(table, heading)
    if numbers is None or len(numbers) < _FEWEST_TO_COUNT:
        return False
    is_called_so = any(map(_COUNTER.fullmatch, words_of(heading)))
    rises = len(numbers) >= 2 * _FEWEST_TO_COUNT and bool((np.diff(numbers) > 0).all())
    are_distinct = 2 * len(np.unique(numbers)) > len(numbers)
    return rises or (are_distinct and (is_called_so or _leads(table, heading)))


def _counts_up(numbers: NDArray[np.float64]) -> bool:
    return bool((np.diff(numbers) == 1).all())


def _whole_numbers(table: Table, heading: str) -> NDArray[np.float64] | None:
    """The column without its missing entries, or None unless all are whole and not negative."""
    try:
        numbers = table.column(heading)
    except InputError:
        return None
    numbers = numbers[~np.isnan(numbers)]
    return numbers if (numbers == np.abs(numbers.round())).all() else None
