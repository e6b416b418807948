"""Interval arithmetic, which shows where in time a formula may jump or hide a narrow pulse.

Samples can never show that nothing happens between them. So a NumPy function is called with an
`Enclosure` in place of t. It then bounds the function over whole intervals of time, and marks those
in which one of its operations is not smooth, or is steep.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray
from scipy.special import erf, erfc

from bayes_fem.linalg.matrix import Array

type Mask = NDArray[np.bool_]

# An exponential is steep if its exponent spans so much, unless it stays below the floor.
_STEEP_SPAN, _FLOOR = 20.0, -40.0
# A power above this one is as steep as an exponential.
HIGH_POWER = 8


@dataclass(frozen=True)
class Marks:
    """The intervals in which an operation may jump or have a kink, and those in which it is steep.

    Attributes:
        of_common: Whether to mark the operations on t alone, or those that vary in space too.
    """

    jumps: Mask
    steep: Mask
    of_common: bool


class Enclosure(NDArrayOperatorsMixin):
    """Bounds on an array whose last axis runs over intervals of time. Truth is 0 or 1.

    An operation that is not known here raises a TypeError.

    Attributes:
        is_common: Whether it depends on t alone. Any other operand with a last axis depends on x.
    """

    def __init__(self, low: Any, high: Any, marks: Marks, is_common: bool = True) -> None:
        self.low, self.high, self.marks, self.is_common = low, high, marks, is_common

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        # An operation in place gives a new object, to which Python then binds the name.
        is_in_place = all(isinstance(each, Enclosure) for each in keywords.pop("out", ()))
        if method != "__call__" or keywords or not is_in_place or ufunc.__name__ not in _RULES:
            return NotImplemented
        return self._applied(ufunc.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, given: Any, keywords: Any) -> Any:
        match function.__name__, given:
            case "where", (_, _, _):
                return self._applied("where", *given)
            case "clip", (value, low, high):
                return np.minimum(np.maximum(value, low), high)
            case "interp", (_, knots, values) if not keywords:
                return self._interpolated(np.asarray(knots), np.asarray(values))
            case "sum", _:
                return self.sum(*given[1:], **keywords)
            case "norm", (_,):
                return np.sqrt((self * self).sum(**keywords))
        return NotImplemented

    def __getitem__(self, row: int) -> "Enclosure":
        if np.ndim(self.low) < 2 or not isinstance(row, int):
            self._refuse()
        return self._bounded(self.low[row], self.high[row])

    def sum(self, axis: int) -> "Enclosure":
        """That over the components of a vector."""
        if np.ndim(self.low) < 2 or axis:
            self._refuse()
        return self._bounded(self.low.sum(axis=0), self.high.sum(axis=0))

    def astype(self, kind: Any) -> "Enclosure":
        """Only truth values are converted, and they are numbers already."""
        return self if np.dtype(kind).kind == "f" else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("an interval of time has no single value")

    __bool__ = __array__ = _refuse

    def _applied(self, name: str, *operands: Any) -> "Enclosure":
        is_common = all(
            each.is_common if isinstance(each, Enclosure) else np.shape(each)[-1:] in ((), (1,))
            for each in operands
        )
        if name == "multiply" and operands[0] is operands[1]:
            name, operands = "square", operands[:1]
        with np.errstate(all="ignore"):
            found = _RULES[name](
                *(
                    Enclosure(each.low, each.high, self.marks, is_common)
                    if isinstance(each, Enclosure)
                    else Enclosure(exact := np.asarray(each, float), exact, self.marks, is_common)
                    for each in operands
                )
            )
        return found._bounded(np.fmax(found.low, -np.inf), np.fmin(found.high, np.inf))

    def _bounded(self, low: Any, high: Any) -> "Enclosure":
        return Enclosure(low, high, self.marks, self.is_common)

    def _spanning(self, *values: Any) -> "Enclosure":
        return self._bounded(reduce(np.fmin, values), reduce(np.fmax, values))

    def _mark(self, marked: Mask, where: Any) -> None:
        if self.is_common == self.marks.of_common:
            marked |= np.any(where, axis=tuple(range(np.ndim(where) - 1)))

    def _switching(self, low: Any, high: Any) -> "Enclosure":
        """The bounds of a step function, which jumps wherever they differ."""
        self._mark(self.marks.jumps, low != high)
        return self._bounded(1.0 * low, 1.0 * high)

    def _interpolated(self, knots: Array, values: Array) -> "Enclosure":
        pieces = self._switching(*np.searchsorted(knots, [self.low, self.high]))
        ends = np.interp([self.low, self.high], knots, values)
        return self._spanning(
            *np.where(pieces.low == pieces.high, ends, [[values.min()], [values.max()]])
        )


type _Rule = Callable[..., Enclosure]


def _monotone(function: Any, least: float = -np.inf, most: float = np.inf) -> _Rule:
    return lambda a: a._spanning(*(function(np.clip(x, least, most)) for x in (a.low, a.high)))


def _magnitude(a: Enclosure) -> Enclosure:
    return a._bounded(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high))


def _less(a: Enclosure, b: Enclosure) -> Enclosure:
    return a._switching(a.high < b.low, a.low < b.high)


def _equal(a: Enclosure, b: Enclosure) -> Enclosure:
    return a._switching(
        (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
    )


def _truth(a: Enclosure) -> Enclosure:
    return a._bounded(1.0 * (_magnitude(a).low > 0), 1.0 * (_magnitude(a).high > 0))


def _sidewise(function: Any, has_kink: bool = False) -> _Rule:
    """For a function that rises with both its operands."""

    def rule(a: Enclosure, b: Enclosure) -> Enclosure:
        if has_kink:
            _less(a, b)
        return a._bounded(function(a.low, b.low), function(a.high, b.high))

    return rule


def _product(a: Enclosure, b: Enclosure) -> Enclosure:
    if a.low is a.high or b.low is b.high:
        return a._spanning(a.low * b.low, a.high * b.high)
    return a._spanning(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)


def _quotient(a: Enclosure, b: Enclosure) -> Enclosure:
    low, high = b.low + 0.0, np.where(b.high == 0, -0.0, b.high)
    found = a._spanning(a.low / low, a.low / high, a.high / low, a.high / high)
    has_pole = (low < 0) & (high > 0)
    return a._bounded(
        np.where(has_pole, -np.inf, found.low), np.where(has_pole, np.inf, found.high)
    )


def _absolute(a: Enclosure) -> Enclosure:
    a._switching(a.low >= 0, a.high >= 0)
    return _magnitude(a)


def _exponential(a: Enclosure) -> Enclosure:
    a._mark(a.marks.steep, (a.high - a.low > _STEEP_SPAN) & (a.high > _FLOOR))
    return _monotone(np.exp)(a)


def _saturating(rule: _Rule) -> _Rule:
    """For a function such as tanh, whose features are at 0 and a few units wide."""

    def marking(a: Enclosure) -> Enclosure:
        is_near = _magnitude(a).low < -_FLOOR / 2
        a._mark(a.marks.steep, is_near & (a.high - a.low > _STEEP_SPAN / 4))
        return rule(a)

    return marking


def _power(a: Enclosure, b: Enclosure) -> Enclosure:
    if np.ndim(b.low) or abs(b.low) > HIGH_POWER:
        size = np.exp(b * np.log(_magnitude(a)))
        if np.ndim(b.low):
            return size
    if b.low < 0:
        return 1 / a**-b.low
    if b.low % 2 == 1:
        return _monotone(lambda x: x**b.low)(a)
    return _monotone(lambda x: x**b.low, 0)(a if b.low % 2 else _magnitude(a))


def _wave(function: Any, crest: float) -> _Rule:
    def rule(a: Enclosure) -> Enclosure:
        ends = a._spanning(function(a.low), function(a.high))
        low, high = ((x - crest) / (2 * np.pi) for x in (a.low, a.high))
        return a._bounded(
            np.where(np.floor(low + 0.5) < np.floor(high + 0.5), -1, ends.low),
            np.where(np.floor(low) < np.floor(high), 1, ends.high),
        )

    return rule


def _remainder(a: Enclosure, b: Enclosure) -> Enclosure:
    found, whole = a - b * (turns := a // b), b._spanning(0, b.low, b.high)
    return _where(turns._bounded(*[1.0 * (turns.low == turns.high)] * 2), found, whole)


def _angle(y: Enclosure, x: Enclosure) -> Enclosure:
    is_cut = (y.low < 0) & (y.high >= 0) & (x.low <= 0)
    y._mark(y.marks.jumps, is_cut)
    found = y._spanning(*(np.arctan2(b, a) for b in (y.low, y.high) for a in (x.low, x.high)))
    return y._bounded(np.where(is_cut, -np.pi, found.low), np.where(is_cut, np.pi, found.high))


def _where(condition: Enclosure, a: Enclosure, b: Enclosure) -> Enclosure:
    truth = _truth(condition)
    first, second = (
        [np.where(holds, a.low, b.low), np.where(holds, a.high, b.high)]
        for holds in (truth.low, truth.high)
    )
    return a._spanning(*first, *second)


def _step(function: Any) -> _Rule:
    return lambda a: a._switching(function(a.low), function(a.high))


_RULES: dict[str, _Rule] = {
    **{
        name: _monotone(getattr(np, name))
        for name in ("negative", "positive", "sinh", "arcsinh", "arctan", "cbrt", "deg2rad")
    },
    **{name: _monotone(getattr(np, name), 0) for name in ("sqrt", "log", "log2", "log10")},
    **{name: _monotone(getattr(np, name), -1, 1) for name in ("arcsin", "arccos", "arctanh")},
    **{name: _step(getattr(np, name)) for name in ("floor", "ceil", "rint", "sign")},
    **dict.fromkeys(("absolute", "fabs"), _absolute),
    **dict.fromkeys(("logical_not", "invert"), lambda a: 1 - _truth(a)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _truth(a) * _truth(b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _truth(_truth(a) + _truth(b))),
    "arccosh": _monotone(np.arccosh, 1),
    "add": _sidewise(np.add),
    "subtract": lambda a, b: a._bounded(a.low - b.high, a.high - b.low),
    "multiply": _product,
    "divide": _quotient,
    "floor_divide": lambda a, b: np.floor(a / b),
    "remainder": _remainder,
    "square": lambda a: _monotone(np.square)(_magnitude(a)),
    "power": _power,
    "hypot": lambda a, b: _sidewise(np.hypot)(_magnitude(a), _magnitude(b)),
    "exp": _exponential,
    "tanh": _saturating(_monotone(np.tanh)),
    "erf": _saturating(_monotone(erf)),
    "erfc": _saturating(_monotone(erfc)),
    "cosh": _saturating(lambda a: _monotone(np.cosh)(_magnitude(a))),
    "sin": _wave(np.sin, np.pi / 2),
    "cos": _wave(np.cos, 0.0),
    "tan": lambda a: np.sin(a) / np.cos(a),
    "arctan2": _angle,
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "less_equal": lambda a, b: 1 - _less(b, a),
    "greater_equal": lambda a, b: 1 - _less(a, b),
    "equal": _equal,
    "not_equal": lambda a, b: 1 - _equal(a, b),
    "heaviside": lambda a, at_zero: (a > 0) + (a == 0) * at_zero,
    "minimum": _sidewise(np.minimum, has_kink=True),
    "maximum": _sidewise(np.maximum, has_kink=True),
    "where": _where,
    "isnan": lambda a: a._bounded(*[np.zeros(np.shape(a.low))] * 2),
}
