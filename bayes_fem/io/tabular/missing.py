"""Numbers that stand for a missing value, such as -9999, and how they differ from real ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type Numbers = NDArray[np.float64]

KEEPING_CODES = "if such numbers are real, set data.missing = []"

_NINES = [10**digits - 10.0**-decimals for digits in range(1, 11) for decimals in range(5)]
_OF_LOGGERS = [999.25, 9999.25, 6999, 7999, 9998, 99998, 9.99e8]
_OF_INTEGERS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**32 - 1]
_EITHER_SIGN = [*_NINES, *_OF_LOGGERS, *_OF_INTEGERS]
_NEGATIVE = [777, 888, 998, 5555, 6666, 7777, 8888, 88888, 32766]
# Codes pass through single precision, where -999.9 becomes -999.900024.
_USUAL_CODES = np.unique(
    np.array(
        [code for code in _EITHER_SIGN if code > 10] + [-code for code in _EITHER_SIGN + _NEGATIVE],
        dtype=np.float32,
    )
)
_SINGLE_PRECISION = float(np.finfo(np.float32).eps)
# Codes below this size, such as -99, are often real numbers too.
_SHORT = 100
# Fill values such as 1e30 and 9.96921e36 are told by their size, and by how far the rest are below.
_LEAST_FILL, _FILL_FACTOR, _MOST_FILLS = 1e20, 1e4, 10
# Distances as fractions of a code. A number is similar to the code within _SIMILAR, or within
# _SIMILAR_BEYOND if the code is outside the range of the data. Within _ADJACENT, the code is taken
# as real without a warning.
_SIMILAR, _SIMILAR_BEYOND, _ADJACENT = 0.25, 0.05, 0.002
_FEW_NUMBERS, _NEIGHBOURS = 5, 5


@dataclass(frozen=True)
class Codes:
    """The missing-value codes in one column.

    Attributes:
        missing: The numbers that stand for a missing value.
        doubtful: Those that are usual codes, but are taken as real since similar ones are there.
    """

    missing: list[float]
    doubtful: list[float]


def find_codes(column: Numbers, listed: Sequence[float] | None, *, is_coordinate: bool) -> Codes:
    """Find the numbers in a column that stand for a missing value, such as -9999.

    Args:
        column: The numbers, which may include NaN.
        listed: The user's own codes, besides the usual ones. An empty list turns off all codes.
        is_coordinate: Count a code only if it lies far from the other numbers, so that listing 0
            does not remove the edge of a grid.
    """
    if listed is not None and not len(listed):
        return Codes([], [])
    numbers, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    is_listed = np.zeros(len(numbers), dtype=bool)
    for code in listed or ():
        is_listed |= np.abs(numbers - code) <= _SINGLE_PRECISION * abs(code)
    with np.errstate(over="ignore"):
        is_usual = np.isin(numbers.astype(np.float32), _USUAL_CODES)
    is_fill = np.abs(numbers) >= _least_fill(numbers)
    is_plain = ~(is_listed | is_usual | is_fill)
    others, their_counts = numbers[is_plain], counts[is_plain]

    missing, doubtful = numbers[is_fill].tolist(), []
    for index in np.flatnonzero(~is_plain & ~is_fill):
        code = float(numbers[index])
        if is_coordinate:
            is_missing = _is_off_the_map(code, others)
        elif is_listed[index]:
            is_missing = True
        elif abs(code) < _SHORT:
            is_missing = _is_short_code(code, others)
        else:
            is_frequent = _is_too_frequent(code, counts[index], others, their_counts)
            is_missing = _stands_apart(code, others) or is_frequent
            is_surprising = _gap(code, others) > _ADJACENT * abs(code)
            doubtful += [code] * (is_surprising and not is_missing)
        missing += [code] * bool(is_missing)
    return Codes(missing, doubtful)


def _least_fill(numbers: Numbers) -> float:
    """The least size of a fill value among the distinct, sorted `numbers`, or else infinity."""
    extremes = np.concatenate([[0], numbers[: _MOST_FILLS + 1], numbers[-_MOST_FILLS - 1 :]])
    sizes = np.unique(np.abs(extremes))[-_MOST_FILLS - 1 :]
    is_jump = (sizes[1:] >= _LEAST_FILL * (1 - 1e-6)) & (sizes[1:] / _FILL_FACTOR > sizes[:-1])
    return float(sizes[1:][is_jump].min(initial=np.inf))


def _gap(code: float, others: Numbers) -> float:
    return float(np.abs(others - code).min(initial=np.inf))


def _stands_apart(code: float, others: Numbers) -> bool:
    """Return whether no sorted `others` are near the code; outside their span, a small gap does."""
    gap = _gap(code, others)
    if gap > _SIMILAR * abs(code):
        return True
    is_beyond = not others[0] < code < others[-1]
    return is_beyond and gap > max(_SIMILAR_BEYOND * abs(code), float(np.ptp(others)) / 10)


def _is_too_frequent(code: float, count: int, others: Numbers, counts: NDArray[np.intp]) -> bool:
    """Whether it occurs far more often than the sorted `others` next to it, with their `counts`."""
    middle = int(np.searchsorted(others, code))
    near = slice(max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS)
    # Numbers with decimals hardly ever repeat by chance.
    factor = 2 if (others[near] % 1).any() else 3
    return bool(count >= factor * counts[near].max(initial=0))


def _is_off_the_map(code: float, others: Numbers) -> bool:
    """Whether a coordinate is much farther from the sorted `others` than they are apart."""
    if len(others) < 2:
        return False
    if abs(code) < _SHORT:
        return _gap(code, others) > _FEW_NUMBERS * float(np.ptp(others))
    # The widest steps are left out, since they may lead to stray points.
    wide_step = np.quantile(np.diff(others), 0.9, method="higher")
    return _gap(code, others) > max(_SIMILAR * abs(code), 3 * wide_step)


def _is_short_code(code: float, others: Numbers) -> bool:
    """Whether it is the only negative number, or far outside the sorted `others`."""
    if len(others) < _FEW_NUMBERS:
        return False
    gap = _gap(code, others)
    return bool(code < 0 <= others[0]) or gap > max(_SIMILAR * abs(code), float(np.ptp(others)))
