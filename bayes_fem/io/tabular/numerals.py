"""Numbers as tables spell them: decimal commas, grouped digits and marks for missing values."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "missing", ".", "-", "–", "—"}
)

_NUMBER = re.compile(r"[-+−]?(\d+([.,'’]\d+|[^\S\t]\d{3})*\.?|[.,]\d+)([eE][-+−]?\d+)?")
_QUANTITY = re.compile(rf"[<>~]?\s*{_NUMBER.pattern}\D*")
_BELOW = re.compile(rf"\s*(?:<=?|≤)\s*({_NUMBER.pattern})\s*")
_NOT_DETECTED = re.compile(
    r"n\.?d\.?|b\.?d\.?l\.?|(<|b)?\s*(l?lo[dqr]|m?dl|rl)|"
    r"non-?detect|not detected|below detection.*",
    re.IGNORECASE,
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?([-/.])\d\d?\1(\d\d){1,2}\b|\d\d?:\d\d")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d")
_SPACED_GROUPS = re.compile(r"[-+]?\d{1,3}(['’\s]\d{3})+([.,]\d*)?")
_GROUPS = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
}
_OTHER_MARK = {".": ",", ",": "."}


class NumeralError(ValueError):
    """Entry `index` of a column cannot be read."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty or holds a mark for a missing value, such as NA."""
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    """Whether the cell looks like a number in any convention."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_quantity(cell: str) -> bool:
    """Whether the cell is a number, perhaps with a unit or a bound, as `12 m` and `<0.5` are."""
    return bool(_QUANTITY.fullmatch(cell.strip())) and not _DOTTED_DATE.match(cell.strip())


def limit_in(cell: str) -> str | None:
    """Return the detection limit in an entry such as `<0.5`, as text; None for any other entry."""
    found = _BELOW.fullmatch(cell)
    return found[1] if found else None


def is_not_detected(cell: str) -> bool:
    """Return whether a cell says, without giving the limit, that nothing was detected."""
    return _NOT_DETECTED.fullmatch(cell.strip()) is not None


def proven_marks(cells: Iterable[str]) -> frozenset[str]:
    """Return the decimal marks that these cells show beyond doubt: `0,5` does, `1,234` not."""
    numbers = (cell for cell in cells if is_number(cell))
    return frozenset(mark for cell in numbers if (mark := _proven_mark(cell)))


def parse_column(cells: Sequence[str], table_marks: frozenset[str]) -> NDArray[np.float64]:
    """Convert the cells of one column to numbers, with NaN for missing entries.

    Args:
        cells: The text of each cell.
        table_marks: The decimal marks in the rest of the table, which settle what `1,234` means.

    Raises:
        NumeralError: If a cell is not a finite number, or is ambiguous.
    """
    values = None if table_marks == {","} else _plain_numbers(cells)
    if values is None:
        values = _spelled_numbers(cells, table_marks)
    if (infinite := np.flatnonzero(np.isinf(values))).size:
        raise NumeralError(infinite[0], "is not finite")
    return values


def _plain_numbers(cells: Sequence[str]) -> NDArray[np.float64] | None:
    # Python would read 1_2 as twelve.
    if "_" in "".join(cells):
        return None
    try:
        return np.array(cells, dtype=float)
    except ValueError:
        return None


def _proven_mark(cell: str) -> str | None:
    cell = cell.strip().replace("−", "-")
    last = max(cell.rfind("."), cell.rfind(","))
    if last < 0 or not is_number(cell):
        return None
    mark = cell[last]
    if cell.count(mark) > 1:
        return _OTHER_MARK[mark] if _GROUPS[mark].fullmatch(cell) else None
    return None if _GROUPS[mark].fullmatch(cell) else mark


def _decimal_mark(cells: Sequence[str], table_marks: frozenset[str]) -> tuple[str, bool]:
    """The column's decimal mark, and whether the other mark may group its digits."""
    marked = [(i, cell) for i, cell in enumerate(cells) if "." in cell or "," in cell]
    if mark := next(filter(None, (_proven_mark(cell) for _, cell in marked)), None):
        other = _OTHER_MARK[mark]
        return mark, any(
            other in cell and cell.count(".") + cell.count(",") > 1 for _, cell in marked
        )
    doubtful = next(((i, cell) for i, cell in marked if is_number(cell)), None)
    if doubtful is None:
        return ".", False
    index, cell = doubtful
    mark = "," if "," in cell else "."
    if mark in table_marks or (mark == "." and not table_marks):
        return mark, False
    if table_marks == {"."}:
        return ".", True
    raise NumeralError(
        index, f"is ambiguous, as {mark!r} may mark decimals or thousands; save plain numbers"
    )


def _spelled_numbers(cells: Sequence[str], table_marks: frozenset[str]) -> NDArray[np.float64]:
    mark, grouped = _decimal_mark(cells, table_marks)
    other = _OTHER_MARK[mark]
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        text = cell.strip().replace("−", "-")
        if text.lower() in _MISSING:
            continue
        if other in text:
            if not (grouped and _GROUPS[other].fullmatch(text)):
                mixed = f"does not fit a column whose decimal mark is {mark!r}"
                raise NumeralError(index, mixed if is_number(text) else _fault_of(text))
            text = text.replace(other, "")
        if _SPACED_GROUPS.fullmatch(text):
            text = re.sub(r"['’\s]", "", text)
        try:
            values[index] = float(text.replace(",", ".").replace("_", "?"))
        except ValueError:
            raise NumeralError(index, _fault_of(text)) from None
    return values


def _fault_of(cell: str) -> str:
    """What a cell is in place of a number, and how to go on."""
    share = "data.below_limit = 0.5 to take half the limit (in Python, below_limit=0.5)"
    if limit_in(cell):
        return (
            f"is below a detection limit. Leaving such rows out would bias the result; set {share}"
        )
    if is_not_detected(cell):
        return f"is below a detection limit that it omits; write it as in <0.5, and set {share}"
    if cell.startswith((">", "≥")) and is_number(cell.lstrip(">≥=")):
        return "is above a limit of measurement; write the number that is to stand for it"
    if _DATE.match(cell):
        return "is a date or a time of day; give a column of numbers, such as days since the start"
    return "is not a number"
