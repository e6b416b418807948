"""A column of a table by its heading, or computed from several by an expression."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.expressions import Expression, grid_names
from bayes_fem.io.files import listed_lines, listed_names
from bayes_fem.io.sources import SkipReason
from bayes_fem.io.tabular.delimited import Table
from bayes_fem.io.tabular.missing import KEEPING_CODES, Kind, find_codes
from bayes_fem.io.tabular.numerals import is_number

type Column = NDArray[np.float64]

_NAME = re.compile(r"[^\W\d]\w*")
_ARITHMETIC = re.compile(r"[-+*/(<>`]")
_QUOTED = re.compile(r"`([^`]+)`")
# In an expression a number this short is a number, as in x**2, even if it is a heading too.
_LONGEST_PLAIN_NUMBER = 2
_WHOLE_NUMBER = re.compile(r"(?<![\w.])\d{3,}(?![\w.])")
# A number within this share of a heading that is a number may be meant as a heading too.
_LIKE_A_HEADING = 0.25


class Columns:
    """Reads a table's columns as numbers, with NaN for missing entries and missing-value codes.

    Args:
        missing: The user's own codes, besides the usual ones. An empty list says there are none.
        like: Another table's columns, which show what numbers are usual under the same headings.

    Attributes:
        coded: For each code that was met in a column, the rows that have it.
        caveats: A sentence for each suspect number that was taken as a real number.
    """

    def __init__(
        self, table: Table, missing: Sequence[float] | None = None, like: "Columns | None" = None
    ) -> None:
        self.table, self._missing, self._like = table, missing, like
        self.coded: dict[SkipReason, NDArray[np.bool_]] = {}
        self.caveats: list[str] = []
        self._numbers: dict[str, Column] = {}

    @property
    def used(self) -> list[str]:
        """The headings of the columns that have been read."""
        return list(self._numbers)

    def evaluate(
        self, text: str, known: Mapping[str, Column] | None = None, *, kind: Kind
    ) -> Column:
        """Return a column, or an expression of columns, with NaN where an entry is missing.

        Args:
            text: A heading or an expression, as `spelling` or `term_spelling` gives it.
            known: For a term of a trend, the coordinates. They hide columns of the same name.
            kind: What the columns hold, which decides how missing-value codes are told.
        """
        table, known = self.table, known or {}
        is_level = text == "1" and bool(known)
        if text in known:
            return known[text]
        if text in table and not is_level and not (known and text in grid_names()):
            return self._read(text, kind)
        expression, headings = _parse(table, text, known)
        used = {
            name: known[name] if name in known else self._read(headings[name], kind)
            for name in sorted(expression.names)
        }
        values = np.broadcast_to(expression.evaluate(used), len(table))
        is_missing = np.isnan([np.zeros(len(table)), *used.values()]).any(axis=0)
        if (bad := np.flatnonzero(~np.isfinite(values) & ~is_missing)).size:
            entries = ", ".join(
                f"{name if name in known else headings[name]} = {column[bad[0]]:g}"
                for name, column in used.items()
            )
            raise InputError(
                f"{table.path}, line {table.rows[bad[0]]}: "
                f"{text!r} is {values[bad[0]]} for {entries}"
            )
        return np.where(is_missing, np.nan, values)

    def _read(self, name: str, kind: Kind) -> Column:
        table, heading = self.table, self.table.heading(name)
        if heading not in self._numbers:
            answers = table.answers(heading) if kind == "count" else None
            numbers = table.column(heading) if answers is None else answers
            if (limits := table.limits(heading)).any():
                self.caveats.append(
                    f"{table.path}, {listed_lines(table.rows[limits])}: {limits.sum()} of "
                    f"{len(table)} entries in {heading!r} are below a detection limit, and are "
                    f"taken as {table.below_limit:g} times that limit. The sd does not allow for "
                    "this; try another below_limit to see how much it matters"
                )
            measured = np.where(limits, np.nan, numbers)
            codes = find_codes(measured, self._missing, kind, self._familiar(name, kind))
            for code in codes.missing:
                what = f"the missing-value code {code:.7g} in {heading!r}"
                is_own = code in (self._missing or ())
                self.coded[SkipReason(what, "" if is_own else KEEPING_CODES)] = numbers == code
            self.caveats += [
                f"{table.path}, {listed_lines(table.rows[numbers == code])}: {code:.7g} in "
                f"{heading!r} {doubt}"
                for code, doubt in codes.doubts().items()
            ]
            self._numbers[heading] = np.where(np.isin(numbers, codes.missing), np.nan, numbers)
        return self._numbers[heading]

    def _familiar(self, name: str, kind: Kind) -> Column | None:
        """The other table's numbers under this name, if it has such a column."""
        try:
            return self._like._read(name, kind) if self._like else None
        except InputError:
            return None


def spelling(table: Table, text: str) -> str:
    """Return the exact heading that `text` names, or `text` as an unambiguous expression.

    In an expression, headings that are not valid names, such as PM2.5, are put in backquotes.
    """
    if text in table or not _ARITHMETIC.search(text):
        return table.heading(text)
    return _with_quotes(table, text, ())


def term_spelling(table: Table, text: str, axes: Sequence[str]) -> str:
    """Return a term of a trend, written so that it means the same columns in any other table.

    `axes` are the names of the coordinates. The term "1" is the constant, even if a column has that
    heading.
    """
    if text == "1" or text in axes:
        return text
    if text in table and is_number(text):
        return f"`{text}`"
    return text if text in table and not text.isidentifier() else _with_quotes(table, text, axes)


def headings_in(table: Table, text: str) -> set[str]:
    """Return the headings that a heading or expression uses; none if the table lacks one."""
    try:
        if text in table:
            return {table.heading(text)}
        expression, headings = _parse(table, text, ())
        return {table.heading(headings[name]) for name in expression.names}
    except InputError:
        return set()


def in_coordinates(table: Table, term: str, axes: Mapping[str, str]) -> str:
    """Return a term of a trend, with x, y and z in place of the columns that they are read from.

    Args:
        term: The term, as `term_spelling` gives it.
        axes: The heading or expression of each coordinate. An expression is undone only if it
            scales and shifts one column, as east/1000 does.
    """

    def parsed(text: str, known: Iterable[str]) -> tuple[Expression, dict[str, str]]:
        is_heading = text in table and text not in (*known, "1", *(grid_names() if known else ()))
        return _parse(table, f"`{text}`" if is_heading else text, known)

    inverses = {}
    for axis, text in axes.items():
        expression, headings = parsed(text, ())
        if inverse := _inverse(expression, axis):
            inverses[table.heading(headings[min(expression.names)])] = inverse
    expression, headings = parsed(term, axes)
    changes = {
        name: inverses.get(table.heading(headings[name]), name)
        for name in expression.names.difference(axes)
    }
    return _NAME.sub(lambda word: changes.get(word[0], word[0]), expression.text).strip()


def _inverse(expression: Expression, result: str) -> str | None:
    """The variable of an expression in terms of its `result`, if it only scales and shifts one."""
    if len(expression.names) != 1:
        return None
    probes = np.array([0, 1, -3, 2.0**20])
    at = np.asarray(expression.evaluate({min(expression.names): probes}))
    if not np.isfinite(at).all() or not (slope := (at[-1] - at[0]) / probes[-1]):
        return None
    if not np.allclose(at, at[0] + slope * probes, rtol=1e-12, atol=1e-12 * abs(slope)):
        return None
    return result if slope == 1 and at[0] == 0 else f"(({result} - {at[0]})/{slope})"


def _with_quotes(table: Table, text: str, known: Iterable[str]) -> str:
    """Put backquotes around headings such as PM2.5, 2019 and e, which read as something else."""
    text = _quote(text, [name for name in ("e", "pi") if name in table])
    numbers = [heading for heading in table.names if is_number(heading)]
    short = [heading for heading in numbers if len(heading) <= _LONGEST_PLAIN_NUMBER]
    if _names_a_column(table, text, known):
        unclear = [heading for heading in numbers if heading not in short]
    else:
        odd = [name for name in table.names if name and not name.isidentifier()]
        text = _quote(text, [name for name in odd if name not in short])
        unclear = [] if _names_a_column(table, text, known) else short
    for number in unclear:
        if _quote(text, [number]) != text:
            raise InputError(
                f"{table.path}: in {text!r}, {number} could be a number or the column of that "
                f"name; write `{number}` for the column, or {number}e0 for the number"
            )
    _refuse_absent_headings(table, text)
    return text


def _refuse_absent_headings(table: Table, text: str) -> None:
    """Refuse a number that stands beside a heading like it, as 2019 does in `2020` - 2019."""
    used = [name for name in _QUOTED.findall(text) if _WHOLE_NUMBER.fullmatch(name)]
    for number in _WHOLE_NUMBER.findall(_QUOTED.sub(" ", text)):
        is_like = any(abs(int(number) - int(name)) <= _LIKE_A_HEADING * int(name) for name in used)
        # Powers of ten convert units.
        if is_like and number.rstrip("0") != "1":
            raise InputError(
                f"{table.path}: in {text!r}, {number} looks like a column, but the header has "
                f"only {listed_names(filter(None, table.names))}; write {number}e0 for the number"
            )


def _names_a_column(table: Table, text: str, known: Iterable[str]) -> bool:
    try:
        return bool(_parse(table, text, known)[0].names)
    except InputError:
        return False


def _quote(text: str, headings: Iterable[str]) -> str:
    """With backquotes around each of the `headings`, where it stands as a word of its own."""
    choices = "|".join(map(re.escape, sorted(headings, key=len, reverse=True)))
    if not choices:
        return text
    pattern = rf"`[^`]*`|(?<![\w.])({choices})(?![\w.])"
    return re.sub(pattern, lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def _parse(table: Table, text: str, known: Iterable[str]) -> tuple[Expression, dict[str, str]]:
    """Parse an expression, and map each of its variables to a heading, as dist_m to "dist.m"."""
    names = {_as_name(heading): heading for heading in table.names}
    headings = {name: heading for name, heading in names.items() if name.isidentifier()}
    headings |= {word: word for word in _NAME.findall(text) if word in table}
    # In a trend a grid hides a column of its name, or the sensors and the map would disagree.
    headings = {k: x for k, x in headings.items() if not (known and k in grid_names())}

    def new_name(quoted: re.Match[str]) -> str:
        name = f"_{_as_name(quoted[1])}"
        while name in headings or not name.isidentifier():
            name = f"_{len(headings)}{'_' * len(name)}"
        headings[name] = table.heading(quoted[1])
        return f" {name} "

    plain = _QUOTED.sub(new_name, text)
    try:
        return Expression(plain, dict.fromkeys([*known, *headings])), headings
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from None


def _as_name(heading: str) -> str:
    return re.sub(r"\W+", "_", heading).strip("_")
