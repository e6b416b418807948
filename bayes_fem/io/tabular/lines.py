"""A table's file as lines of text: plain text, GSLIB, or a sheet of a workbook.

Line n is always line or row n of the file, so that messages can name it.
"""

import json
from pathlib import Path
from typing import Any

from bayes_fem.errors import InputError
from bayes_fem.io.files import listed_names, reading
from bayes_fem.io.formats import WORKBOOKS, refuse_other_formats, split_choice, suffix_of
from bayes_fem.io.tabular.numerals import is_number


def lines_of(path: Path) -> list[str]:
    """Return the lines of a text file, or the rows of a sheet with tabs between their cells."""
    if suffix_of(path) in WORKBOOKS:
        return _sheet_lines(*split_choice(path))
    with reading(path, "a table"), path.open("rb") as file:
        refuse_other_formats(path, "table")
        # JSON has the encodings that spreadsheets write: UTF-8 and UTF-16, with or without a mark.
        # Numbers are ASCII, so a label in another encoding does no harm.
        text = path.read_text(json.detect_encoding(file.read(4)), errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: not a text table or a workbook (.xlsx); save it as CSV UTF-8")
    return _without_gslib_preamble(text.split("\n"))


def _without_gslib_preamble(lines: list[str]) -> list[str]:
    """GSLIB has a title, the count of columns and a line for each heading. Make those a header."""
    words = lines[1].split() if len(lines) > 1 else []
    count = int(words[0]) if words and words[0].isdecimal() else 0
    names, rows = lines[2 : 2 + count], lines[2 + count :]
    first = next(filter(str.strip, rows), "").split()
    are_names = all(name.split() and not is_number(name.split()[0]) for name in names)
    if not (count and are_names and len(first) == count and all(map(is_number, first))):
        return lines
    return [""] * (count + 1) + [_joined(names)] + ["\t".join(row.split()) for row in rows]


def _sheet_lines(path: Path, name: str | None) -> list[str]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with reading(path, "a workbook", CalamineError), path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
        sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if name is None:
            names = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        elif not (names := [x.name for x in sheets if x.name.casefold() == name.casefold()]):
            known = listed_names(each.name for each in sheets)
            raise InputError(f"{path}: no sheet is named {name!r}; it has {known}")
        found = {each: _rows_of(book.get_sheet_by_name(each)) for each in names}
    tables = [each for each, rows in found.items() if any(map(_has_numbers, rows))] or names
    if len(tables) != 1:
        raise InputError(
            f"{path}: the table could be on any of the sheets {listed_names(tables)}; "
            f'choose one, as in "{path.name}#{next(iter(tables), "NAME")}"'
        )
    return list(map(_joined, found[tables[0]]))


def _rows_of(sheet: Any) -> list[list[str]]:
    """The cells as text. One that is merged down a column stands in each of its rows."""
    rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left == right < len(row):
                row[left] = rows[top][left]
    return rows


def _text(cell: object) -> str:
    """A number with all its digits, or a date as in ISO 8601, whatever the cell's format shows."""
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _has_numbers(row: list[str]) -> bool:
    """A sheet of notes has a number here and there, but a table has them side by side."""
    return sum(map(is_number, row)) > 1


def _joined(cells: list[str]) -> str:
    return "\t".join(" ".join(cell.replace('"', "'").split()) for cell in cells)
