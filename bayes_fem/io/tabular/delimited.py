"""Finding the table in a text file: its delimiter, its header and the rows below."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import listed_lines, reading
from bayes_fem.io.formats import FEATURES, WORKBOOKS, is_grid, suffix_of
from bayes_fem.io.tabular import numerals
from bayes_fem.io.tabular.lines import lines_of
from bayes_fem.io.tabular.missing import find_codes
from bayes_fem.io.tabular.places import Places, cells_in, points_in

# In order of preference: where two split a line equally well, the comma marks decimals.
_DELIMITERS = ("\t", ";", "|", ",", " ")
_AXES = ("x", "y", "z")
_SAMPLE_ROWS = 200
# Fills the cells that a short row lacks. No text file holds it.
_ABSENT = "\0"
_STATISTIC = re.compile(
    r"((grand )?totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|range|count|variance"
    r"|s\.?d|st(an)?d(ard)?\.? ?(dev(iation)?|err(or)?)?|stdev)\.?:?",
    re.IGNORECASE,
)
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_UNIT = re.compile(r"\s*(\(.*\)|\[.*\])$")
_ANSWERS = {
    **dict.fromkeys(["true", "yes", "present", "wahr", "ja", "vrai", "oui"], "1"),
    **dict.fromkeys(["false", "no", "absent", "falsch", "nein", "faux", "non"], "0"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Named columns of text, turned into numbers on request.

    Attributes:
        names: The header, as the file spells it.
        rows: The line number in the file of each row.
        has_header: Whether the file names its columns. Otherwise they are column1, column2 and so
            on, and x, y and z stand for the first three if the table can hardly mean anything else.
        below_limit: The share of the limit at which an entry such as <0.5 is read; with None such
            entries are refused.
        crs: The coordinate reference system of its places, if the file states one.
        caveats: Sentences on what deserves a second look in the file.
    """

    path: Path
    names: tuple[str, ...]
    rows: NDArray[np.int64]
    _cells: tuple[Sequence[str], ...]
    _decimal_marks: frozenset[str]
    _units: dict[str, str]
    has_header: bool = True
    below_limit: float | None = None
    crs: str | None = None
    caveats: tuple[str, ...] = ()
    _parsed: dict[str, NDArray[np.float64]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def heading(self, name: str) -> str:
        """Return the header's spelling of `name`, which may differ in case or have a unit.

        Raises:
            InputError: If no column matches, or several do.
        """
        matches = self._matches(name)
        if not matches and not self.has_header:
            raise InputError(
                f"{self.path}, line {self.rows[0]}: the numbers have no header, so no column is "
                f'named {name!r}; add a line such as x,y,value, or say columns = {{x = "column1", '
                'y = "column2", value = "column3"}'
            )
        if not matches:
            known = ", ".join(repr(heading) for heading in self.names if heading)
            hint = f'. Say which it is, as in columns = {{{name} = "HEADING"}}' * (name in _AXES)
            raise InputError(
                f"{self.path}: no column is named {name!r}; the header has {known}{hint}"
            )
        if len(matches) > 1:
            raise InputError(f"{self.path}: {len(matches)} columns are named {name!r}")
        return matches[0]

    def unit(self, heading: str) -> str:
        """Return a column's unit, from its heading or from a row of units; "" if it has none."""
        in_heading = _UNIT.search(heading)
        return (in_heading[1] if in_heading else self._units.get(heading, "")).strip("()[] ")

    def text(self, heading: str) -> Sequence[str]:
        """Return the cells of the column with exactly this heading, as the file has them."""
        return self._cells[self.names.index(heading)]

    def column(self, name: str) -> NDArray[np.float64]:
        """Return a column as a new array of numbers, with NaN where an entry is missing."""
        heading = self.heading(name)
        if heading not in self._parsed:
            self._parsed[heading] = self._parse(heading)
        return self._parsed[heading].copy()

    def answers(self, heading: str) -> NDArray[np.float64] | None:
        """Return a column of words such as TRUE and FALSE as 1 and 0; None for any other column."""
        words, rows = np.unique(self.text(heading), return_inverse=True)
        digits = [_ANSWERS.get(word.strip().lower(), word) for word in words.tolist()]
        if digits == words.tolist():
            return None
        cells = list(self._cells)
        cells[self.names.index(heading)] = [digits[row] for row in rows]
        return replace(self, _cells=tuple(cells)).column(heading)

    def _parse(self, heading: str) -> NDArray[np.float64]:
        cells = self.text(heading)
        if _ABSENT in cells:
            line = self.rows[cells.index(_ABSENT)]
            raise InputError(f"{self.path}, line {line}: the row ends before column {heading!r}")
        limits, plain = self.limits(heading), cells
        if limits.any():
            plain = [numerals.limit_in(cell) or cell for cell in cells]
        try:
            numbers = numerals.parse_column(plain, self._decimal_marks)
        except numerals.NumeralError as error:
            raise InputError(
                f"{self.path}, line {self.rows[error.index]}, column {heading!r}: "
                f"{cells[error.index].strip()[:40]!r} {error}"
            ) from None
        return np.where(limits, (self.below_limit or 0) * numbers, numbers)

    def limits(self, heading: str) -> NDArray[np.bool_]:
        """Return which entries of a column are read as `below_limit` times a detection limit."""
        if self.below_limit is None:
            return np.zeros(len(self), dtype=bool)
        return np.array([numerals.limit_in(cell) is not None for cell in self.text(heading)])

    @property
    def numeric_names(self) -> tuple[str, ...]:
        """The headings of the columns that hold mostly numbers, so that a typo is tolerated."""
        pairs = zip(self.names, self._cells, strict=True)
        return tuple(name for name, cells in pairs if name and _mostly_numbers(cells))

    def select(self, keep: NDArray[np.bool_]) -> "Table":
        """Return the table of the rows where the mask `keep` is true."""
        if keep.all():
            return self
        is_kept = keep.tolist()
        cells = tuple(list(itertools.compress(column, is_kept)) for column in self._cells)
        return replace(self, rows=self.rows[keep], _cells=cells)

    def _matches(self, name: str) -> list[str]:
        folded = name.strip().casefold()
        is_xyz = len(self.names) <= 3 + (suffix_of(self.path) == ".xyz")
        if not self.has_header and is_xyz and folded in _AXES:
            return list(self.names["xyz".index(folded) :][:1])
        return (
            [heading for heading in self.names if heading == name]
            or [heading for heading in self.names if heading.casefold() == folded]
            or [heading for heading in self.names if _UNIT.sub("", heading).casefold() == folded]
        )


def table_of(path: Path, places: Places) -> Table:
    """Return the table of some places in a file. Its "lines" count them from 1."""
    columns, rows = places.columns, 1 + np.arange(len(places.points))
    cells = tuple(list(map(str, each.tolist())) for each in columns.values())
    return Table(
        path,
        tuple(columns),
        rows,
        cells,
        frozenset("."),
        {},
        crs=places.crs,
        caveats=places.caveats,
    )


def load_table(path: Path, below_limit: float | None = None, crs: str | None = None) -> Table:
    """Read a text table or a sheet, finding its delimiter, header and decimal mark. Not collective.

    An entry such as <0.5 is read as `below_limit` times that limit, or refused if it is None.
    A grid or a GIS file gives a row for each cell or point, converted to the system `crs`.
    """
    if below_limit is not None and not 0 <= below_limit <= 1:
        raise InputError(f"below_limit is a share of the limit, from 0 to 1, not {below_limit!r}")
    if is_grid(path) or suffix_of(path) in FEATURES:
        places = (cells_in if is_grid(path) else points_in)(path, crs)
        return replace(table_of(path, places), below_limit=below_limit)
    lines, is_sheet = lines_of(path), suffix_of(path) in WORKBOOKS
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    sample = dict(itertools.islice(numbered, _SAMPLE_ROWS))
    with reading(path, "a table", csv.Error):
        delimiter = "\t" if is_sheet else _delimiter_of(sample)
        header_line, names = _find_header(path, sample, delimiter)

    numbers, rows, units = _read_rows(path, lines, header_line, names, delimiter)
    caveats = _drop_footer(path, numbers, rows)
    if not rows:
        raise InputError(f"{path}: no rows of numbers follow the header on line {header_line}")
    if not (has_header := bool(names)):
        width = len(np.trim_zeros([len(cell.strip()) for cell in rows[0]], "b"))
        width = max(width, Counter(len(row) - (not row[-1]) for row in rows).most_common(1)[0][0])
        names = [f"column{number + 1}" for number in range(width)]
    # R's write.table puts a quoted name before each row, and no heading above those.
    if all(
        len(row) == len(names) + 1 and row[-1] and lines[number - 1].startswith('"')
        for number, row in zip(numbers, rows, strict=True)
    ) and lines[header_line - 1].startswith('"'):
        names = ["", *names]
    _even_out(path, numbers, rows, len(names))

    marks = numerals.proven_marks(itertools.chain.from_iterable(rows[:_SAMPLE_ROWS]))
    if not marks and delimiter == ";":
        marks = frozenset(".,")
    marks |= {"."} if is_sheet else set()
    cells = tuple([row[i] for row in rows] for i in range(len(names)))
    unit_of = dict(zip(names, units, strict=False))
    table = Table(path, tuple(names), np.array(numbers), cells, marks, unit_of)
    return replace(table, has_header=has_header, below_limit=below_limit, caveats=caveats)


def load_matrix(path: Path, size: int) -> NDArray[np.float64]:
    """Read a matrix of shape (size, size) from a text file. Not collective.

    It may have a header and row labels, as R and pandas write them.
    """
    numbered = enumerate(lines_of(path), 1)
    lines = {n: line for n, line in numbered if line.strip(" \t;,|") and not _is_comment(line)}
    sample = dict(list(lines.items())[-2:])
    with reading(path, "a table", csv.Error):
        delimiter = _delimiter_of(sample)
        rows = {n: _split(line.rstrip(delimiter), delimiter) for n, line in lines.items()}
    rows = {n: row for n, row in rows.items() if any(map(numerals.is_number, row))}
    body = dict(list(rows.items())[-size:])
    widths = {len(row) for row in body.values()}
    # A header and labels that are all numbers could be the edge of a matrix that is too large.
    has_edge = len(rows) > size and all(map(numerals.is_number, next(iter(rows.values()))))
    if len(rows) - size not in (0, 1) or widths not in ({size}, {size + (not has_edge)}):
        raise InputError(
            f"{path}: expected {size} rows of {size} numbers, "
            f"not {len(rows)} of {' or '.join(map(str, sorted(widths))) or 0}"
        )
    cells = [cell for row in body.values() for cell in row[-size:]]
    try:
        numbers = numerals.parse_column(cells, numerals.proven_marks(cells[: 2 * size]))
    except numerals.NumeralError as error:
        line = list(body)[error.index // size]
        raise InputError(f"{path}, line {line}: {cells[error.index][:40]!r} {error}") from None
    if (gaps := np.flatnonzero(np.isnan(numbers))).size:
        raise InputError(f"{path}, line {list(body)[gaps[0] // size]}: an entry is missing")
    if codes := find_codes(numbers, None, "error").missing:
        line = list(body)[int(np.argmax(numbers == codes[0])) // size]
        raise InputError(f"{path}, line {line}: {codes[0]:.7g} marks an entry that is missing")
    return numbers.reshape(size, size)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    filled = (cell for cell in cells if cell != _ABSENT and not numerals.is_missing(cell))
    sample = list(itertools.islice(filled, _SAMPLE_ROWS))
    sample = [cell for cell in sample if not numerals.is_not_detected(cell)]
    return bool(sample) and 2 * sum(map(numerals.is_quantity, sample)) >= len(sample)


def _split(line: str, delimiter: str) -> list[str]:
    return next(
        csv.reader([_trimmed(line, delimiter)], delimiter=delimiter, skipinitialspace=True), []
    )


def _trimmed(line: str, delimiter: str) -> str:
    """Columns that are set apart by spaces may have tabs among those."""
    return (line.replace("\t", " ") if delimiter == " " else line).strip(" ")


def _is_comment(line: str) -> bool:
    """Return whether a line is a comment, rather than a row that starts with #N/A or #12."""
    return line.startswith("#") and not re.match(r"#[^\s#].*[,;\t]", line)


def _delimiter_of(sample: dict[int, str]) -> str:
    """Return the delimiter that splits the sample lines into the most numbers."""
    lines = [line for line in sample.values() if not _is_comment(line)]

    def count_numbers(delimiter: str) -> int:
        return sum(numerals.is_number(cell) for line in lines for cell in _split(line, delimiter))

    return max(_DELIMITERS, key=count_numbers)


def _find_header(path: Path, sample: dict[int, str], delimiter: str) -> tuple[int, list[str]]:
    """Return the header's line number and headings. It is the fullest line above the numbers.

    If there is none, return the number of the line above the first row, and no headings.
    """
    # NumPy's savetxt writes the header as a comment.
    rows = {n: _split(line.removeprefix("#"), delimiter) for n, line in sample.items()}
    patterns = {
        n: tuple(i for i, cell in enumerate(row) if numerals.is_number(cell))
        for n, row in rows.items()
        if not _is_comment(sample[n])
    }
    counts = Counter(pattern for pattern in patterns.values() if pattern)
    if not counts:
        raise InputError(f"{path}: no rows of numbers were found")
    usual = max(counts, key=lambda pattern: (counts[pattern], len(pattern)))
    first_data = min(n for n, pattern in patterns.items() if set(pattern) >= set(usual))

    def likeness(number: int) -> tuple[bool, bool, int]:
        cells = [cell.strip() for cell in rows[number]]
        words = [c for c in cells if not (numerals.is_missing(c) or numerals.is_number(c))]
        words = [c for c in words if not (numerals.limit_in(c) or numerals.is_not_detected(c))]
        fits = len(cells) == len(rows[first_data]) or not _is_comment(sample[number])
        years = list(filter(_YEAR.fullmatch, cells))
        return fits and bool(words), "x" in map(str.lower, words), len(words) + len(years)

    header = max((n for n in rows if n < first_data), key=likeness, default=None)
    names = rows[header] if header is not None and likeness(header)[0] else []
    above = [n for n in rows if n < first_data and not patterns.get(n)]
    width = len(rows[first_data])
    # The header may have another delimiter than the rows, as when NumPy is given "x, y, value".
    if len(names) < min(width, 2) or (delimiter == " " and re.search("[,;|]", "".join(names))):
        for number, other in itertools.product(above[::-1], _DELIMITERS):
            cells = _split(sample[number].removeprefix("#"), other)
            if other != delimiter and len(cells) == width and all(map(str.strip, cells)):
                header, names = number, cells
                break
    if header is None or not names:
        return min(n for n, pattern in patterns.items() if pattern) - 1, []
    return header, [" ".join(cell.split()) for cell in names]


def _records(
    path: Path, lines: list[str], header_line: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the line on which it starts."""
    body = ("" if _is_comment(line) else _trimmed(line, delimiter) for line in lines[header_line:])
    # Strict, or one stray quote would swallow the rest of the file.
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header_line + 1
    try:
        for row in reader:
            yield number, row
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is out of place ({error})") from None


def _read_rows(
    path: Path, lines: list[str], header_line: int, names: list[str], delimiter: str
) -> tuple[list[int], list[tuple[str, ...]], tuple[str, ...]]:
    """The line numbers and cells of the data, and the row of units if there is one.

    Empty rows and repeated headers are left out.
    """
    numbers, rows = [], []
    for number, row in _records(path, lines, header_line, delimiter):
        if row != names and "".join(row).strip():
            numbers.append(number)
            # The garbage collector stops visiting tuples of strings, but not lists.
            rows.append(tuple(row))

    units: tuple[str, ...] = ()
    if rows and _is_units(rows[0]):
        units = rows[0]
        del numbers[0], rows[0]
    return numbers, rows, units


def _drop_footer(path: Path, numbers: list[int], rows: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Take closing notes and statistics off the rows. Return a caveat if some may be readings."""
    doubtful = []
    while rows and _is_footer(rows[-1]):
        number, row = numbers.pop(), rows.pop()
        if sum(map(numerals.is_number, row)) > 1 and "total" not in "".join(row).lower():
            doubtful.append(number)
    if not doubtful:
        return ()
    return (
        f"{path}, {listed_lines(doubtful[::-1])}: left out as statistics of the rows above; "
        "if they are readings, give them other labels",
    )


def _is_units(row: Sequence[str]) -> bool:
    filled = [cell for cell in row if cell.strip(" -")]
    return not any(numerals.is_quantity(cell) or numerals.is_missing(cell) for cell in filled)


def _is_footer(row: Sequence[str]) -> bool:
    """A note alone on its line, or a spreadsheet's row of totals or other statistics."""
    first, *rest = (cell.strip() for cell in row if cell.strip())
    is_reading = numerals.is_quantity(first) and len(re.findall(r"[^\W\d]{2,}", first)) < 3
    is_note = not (rest or is_reading or numerals.is_missing(first))
    return is_note or _STATISTIC.fullmatch(first) is not None


def _even_out(path: Path, numbers: list[int], rows: list[tuple[str, ...]], width: int) -> None:
    """Pad short rows in place to `width` cells, and refuse rows with more."""
    for index, row in enumerate(rows):
        if len(row) < width:
            rows[index] = row + (_ABSENT,) * (width - len(row))
        elif len(row) > width and "".join(row[width:]).strip():
            raise InputError(
                f"{path}, line {numbers[index]}: {len(row)} cells under a header of {width}; "
                "is a heading missing, or a decimal comma used between commas?"
            )
