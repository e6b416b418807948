"""What a column seems to hold, judged by its heading and entries: labels, times or errors."""

import re

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.delimited import Table

# These name a label wherever they stand in a heading, as in "well_id" and "ID number".
_IDENTIFIER = re.compile(r"[fogu]?id|(object|station|site|well|point|sample|row|node)id|unnamed")
# These name a label if they are the whole heading, perhaps with a counter, as in "well no".
_LABELLED = re.compile(
    r"station|stn|site|well|bore(hole)?|hole|sensor|probe|gauge|sample|point|pt|node|vertex|"
    r"record|rec|row|name|label|key|plot|location|loc|serial"
)
# These name a label only above whole numbers, since there is a drought index too.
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
_BRACKETS = re.compile(r"\(.*?\)|\[.*?\]")
_DATE_OR_CLOCK = re.compile(r"\d{4}-\d\d\b|\d{1,4}([-/.])\w{1,3}\1\d{1,4}|\d\d?:\d\d")
# Fewer rows than this can count upward by chance.
_FEWEST_TO_COUNT = 5


def words_of(heading: str) -> list[str]:
    """Its words in lower case: "decimalLatitude (°)" has decimal, latitude and °."""
    return [word.lower() for word in _WORD.findall(heading)]


def is_label(table: Table, heading: str) -> bool:
    """Whether the column names or numbers the rows, beyond reasonable doubt."""
    words = words_of(heading)
    if heading.lower() in _SYMBOLS:
        return False
    if heading == "#" or any(map(_IDENTIFIER.fullmatch, words)):
        return True
    rest = [word for word in words if not _COUNTER.fullmatch(word)]
    if len(rest) == 1 and _LABELLED.fullmatch(rest[0]):
        return True
    if (numbers := _whole_numbers(table, heading)) is None:
        return False
    if words and not rest and not _NITROGEN_OXIDE.match(heading):
        return True
    return len(numbers) >= _FEWEST_TO_COUNT and numbers[0] in (0, 1) and _counts_up(numbers)


def is_time(table: Table, heading: str) -> bool:
    """Whether the heading names a time, or the column starts with a date or a time of day."""
    is_named = any(map(_TIME.fullmatch, words_of(_BRACKETS.sub("", heading))))
    return is_named or _DATE_OR_CLOCK.match(table.text(heading)[0].strip()) is not None


def doubt_about_values(table: Table, heading: str) -> str | None:
    """What a numeric column looks like, if that is not measured values."""
    if heading.lower() in _SYMBOLS:
        return None
    words = words_of(_BRACKETS.sub("", heading))
    if is_label(table, heading) or _may_be_label(table, heading):
        return "labels"
    # A capital T is a temperature, and "rain per day" or "travel time" is measured too.
    if words and all(map(_TIME.fullmatch, words)) and not re.match(r"T\b", heading):
        return "times"
    return "errors" if any(map(_ERROR.fullmatch, words)) else None


def _may_be_label(table: Table, heading: str) -> bool:
    """Whole numbers that mostly differ, and that rise, come first or are called numbers."""
    numbers = _whole_numbers(table, heading)
    if numbers is None or len(numbers) < _FEWEST_TO_COUNT:
        return False
    is_first = not any(table.names[: table.names.index(heading)])
    is_called_so = any(map(_COUNTER.fullmatch, words_of(heading)))
    rises = len(numbers) >= 2 * _FEWEST_TO_COUNT and bool((np.diff(numbers) > 0).all())
    are_distinct = 2 * len(np.unique(numbers)) > len(numbers)
    return _counts_up(numbers) or rises or (are_distinct and (is_first or is_called_so))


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
