"""Numbers that stand for a missing value, such as -9999, and how they differ from real ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bayes_fem.io.files import place
from bayes_fem.io.tabular.extremes import remoteness

type Numbers = NDArray[np.float64]
type Counts = NDArray[np.intp]
type Kind = Literal["coordinate", "reading", "error", "covariate", "field", "count"]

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
# The relatives of a code, as -9998 and -9997 are of -9999, lie within this distance of it and
# within this share of its size.
_FAMILY_REACH, _FAMILY_SHARE, _MOST_RELATIVES = 4, 0.03, 4
# A code may stand in a column in double and in single precision, and rounded from that.
_MOST_SPELLINGS = 3
# From this remoteness a number is absurd, and not just far from the others.
_ABSURD = 25


@dataclass(frozen=True)
class Codes:
    """The missing-value codes in one column.

    Attributes:
        missing: The numbers that stand for a missing value.
        doubtful: Those that are usual codes, but are taken as real since similar ones are there.
        remote: Those that are taken as real, although they lie far outside all the others.
    """

    missing: list[float]
    doubtful: list[float]
    remote: list[float]

    def doubts(self) -> dict[float, str]:
        """Return, for each suspect number that is kept, a phrase that says so and what to do."""
        reasons = dict.fromkeys(self.doubtful, "since similar ones are there")
        reasons |= dict.fromkeys(self.remote, "although it lies far outside all the others")
        return {
            code: f"is taken as a real number, {reason}; set data.missing = [{code:.7g}] if it "
            "marks a missing value, or [] if nothing does"
            for code, reason in reasons.items()
        }


def without_codes(
    path: Path,
    values: Numbers,
    listed: Sequence[float] | None,
    point: Callable[[int], Iterable[float]],
) -> tuple[Numbers, tuple[str, ...]]:
    """Return a field's values with NaN for missing-value codes, and a sentence on each code.

    `listed` is as for `find_codes`, and `point(i)` gives the coordinates of value i.
    """
    codes = find_codes(values, listed, "field")
    meanings = dict.fromkeys(codes.missing, f"is taken as a missing value; {KEEPING_CODES}")
    meanings |= codes.doubts()
    caveats = tuple(
        f"{path}: {code:.7g} at {np.sum(values == code):,} point(s), the first at "
        f"{place(point(int(np.argmax(values == code))))}, {meaning}"
        for code, meaning in meanings.items()
    )
    return np.where(np.isin(values, codes.missing), np.nan, values), caveats


def find_codes(
    column: Numbers, listed: Sequence[float] | None, kind: Kind, familiar: Numbers | None = None
) -> Codes:
    """Find the numbers in a column that stand for a missing value, such as -9999.

    Args:
        column: The numbers, which may include NaN.
        listed: The user's own codes, besides the usual ones. An empty list turns off all codes.
        kind: What the column holds. In a coordinate a code counts only if it lies far from the
            other numbers, so that listing 0 does not remove the edge of a grid. In readings,
            covariates and fields, a number can be a code just by lying far from the others.
            Counts have long tails and repeat by chance, so there it cannot.
        familiar: Real numbers of the same quantity from another table, which may include NaN.
    """
    if listed is not None and not len(listed):
        return Codes([], [], [])
    numbers, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    known = np.empty(0) if familiar is None else np.unique(familiar[np.isfinite(familiar)])
    added = np.setdiff1d(known, numbers, assume_unique=True) if len(known) else known
    at = np.searchsorted(numbers, added)
    numbers, counts = np.insert(numbers, at, added), np.insert(counts, at, 0)

    is_listed = np.zeros(len(numbers), dtype=bool)
    for code in listed or ():
        is_listed |= np.abs(numbers - code) <= _SINGLE_PRECISION * abs(code)
    with np.errstate(over="ignore"):
        single = numbers.astype(np.float32)
    # Many numbers that single precision cannot tell from 9999999.9 are readings of about 1e7.
    spellings = np.searchsorted(single, single, "right") - np.searchsorted(single, single)
    is_usual = np.isin(single, _USUAL_CODES) & (spellings <= _MOST_SPELLINGS)
    is_fill = np.abs(numbers) >= _least_fill(numbers)
    is_plain = ~(is_listed | is_usual | is_fill)
    others = _Others(numbers[is_plain], counts[is_plain], kind, known)

    missing, doubtful = numbers[is_fill].tolist(), []
    for index in np.flatnonzero(~is_plain & ~is_fill & (counts > 0)):
        code = float(numbers[index])
        if is_listed[index] and kind != "coordinate":
            missing.append(code)
        elif found := others.codes_with(code, counts[index]):
            missing += found
        elif kind != "coordinate" and abs(code) >= _SHORT:
            doubtful += [code] * (_gap(code, others.numbers) > _ADJACENT * abs(code))
    remote: list[float] = []
    if kind not in ("coordinate", "error", "count"):
        rest = ~np.isin(numbers, missing)
        absurd, remote = _far_numbers(numbers[rest], counts[rest], kind, is_alone=not len(known))
        missing += absurd
    doubtful = [code for code in doubtful if code not in missing]
    return Codes(list(dict.fromkeys(missing)), doubtful, remote)


@dataclass(frozen=True)
class _Others:
    """The distinct, sorted numbers of a column that are no usual codes, and how often each occurs.

    They include the `familiar` numbers of another table, with a count of 0.
    """

    numbers: Numbers
    counts: Counts
    kind: Kind
    familiar: Numbers

    def codes_with(self, code: float, count: int) -> list[float]:
        """Return a usual code and its relatives if they mark missing values, or else nothing."""
        reach = min(_FAMILY_REACH, _FAMILY_SHARE * abs(code))
        is_kin = (np.abs(self.numbers - code) <= reach) & (self.counts > 0)
        kin = self.numbers[is_kin].tolist()
        if 0 < len(kin) <= _MOST_RELATIVES and len(self.numbers) > 2 * len(kin):
            rest = _Others(self.numbers[~is_kin], self.counts[~is_kin], self.kind, self.familiar)
            rarest = int(self.counts[is_kin].min(initial=count))
            are_many = len(rest.numbers) >= 2 * _NEIGHBOURS
            if rest._excludes(code) or (are_many and rest._are_rarer(code, rarest)):
                return [code, *kin]
        return [code] if self._excludes(code) or self._are_rarer(code, count) else []

    def _excludes(self, code: float) -> bool:
        """Whether the code lies where these numbers do not."""
        if len(self.familiar) and self.familiar[0] <= code <= self.familiar[-1]:
            return False
        if self.kind == "count" and code < 0:
            return True
        if self.kind == "coordinate":
            return _is_off_the_map(code, self.numbers)
        return (_is_short_code if abs(code) < _SHORT else _stands_apart)(code, self.numbers)

    def _are_rarer(self, code: float, count: int) -> bool:
        """Whether the code, which occurs `count` times, is far more frequent than those near it."""
        numbers, counts = self.numbers[self.counts > 0], self.counts[self.counts > 0]
        if self.kind == "coordinate" or abs(code) < _SHORT or not len(numbers):
            return False
        middle = int(np.searchsorted(numbers, code))
        near = slice(max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS)
        # Numbers with decimals hardly ever repeat by chance.
        factor = 2 if (numbers[near] % 1).any() else 3
        return bool(count >= factor * counts[near].max())


def _far_numbers(
    numbers: Numbers, counts: Counts, kind: Kind, is_alone: bool
) -> tuple[list[float], list[float]]:
    """Among the numbers far outside the rest, those that are codes and those that are only suspect.

    `is_alone` says that the column is not judged beside that of another table.
    """
    distances = remoteness(numbers)
    far = np.flatnonzero((distances > 0) & (counts > 0))
    missing, suspect = [], []
    for index in far:
        number, distance = float(numbers[index]), distances[index]
        is_close = np.abs(distances[far] - distance) < _SIMILAR * distance
        is_close &= (numbers[far] > numbers[len(numbers) // 2]) == (2 * index > len(numbers))
        lone_ones = np.sum(counts[far][is_close] == 1)
        if counts[index] > 1 and not lone_ones:
            # Zero is often a real value that repeats, as on a wall or on a dry day.
            is_code = number != 0 or distance > _ABSURD
        elif kind == "reading":
            # The model judges a single reading better, since it knows the neighbours.
            continue
        elif is_close.sum() > 1:
            # Several different numbers that lie together may be a second population.
            is_code = False
        else:
            # One sensor with a wild covariate would decide the trend, and is small loss.
            is_code = distance > _ABSURD or (kind == "covariate" and is_alone)
        missing += [number] * bool(is_code)
        suspect += [number] * (not is_code)
    return missing, suspect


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
