"""Arithmetic written by users. It is parsed and interpreted, never handed to `eval`."""

import ast
import difflib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError

MAX_LENGTH = 10_000
MAX_DEPTH = 200

# Temporaries of this many points stay in the processor's cache.
_BLOCK = 16_384

type _Value = float | NDArray[np.float64]
type _Function = Callable[..., _Value]


def _truth_valued(test: _Function) -> _Function:
    """Give 0 or 1, but keep NaN, so that a comparison cannot hide an undefined operand."""
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, test(a, b))


def _where(condition: _Value, if_true: _Value, if_false: _Value) -> _Value:
    return np.where(np.isnan(condition), np.nan, np.where(condition != 0, if_true, if_false))


def _erf(x: _Value) -> _Value:
    from scipy.special import erf

    return erf(x)


def _folded(pairwise: _Function) -> _Function:
    return lambda *operands: functools.reduce(pairwise, operands)


_CONSTANTS = {"pi": math.pi, "e": math.e}
_OPERATORS: dict[type, _Function] = {
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.Lt: _truth_valued(np.less),
    ast.LtE: _truth_valued(np.less_equal),
    ast.Gt: _truth_valued(np.greater),
    ast.GtE: _truth_valued(np.greater_equal),
    ast.Eq: _truth_valued(np.equal),
    ast.NotEq: _truth_valued(np.not_equal),
    ast.And: _folded(_truth_valued(np.logical_and)),
    ast.Or: _folded(_truth_valued(np.logical_or)),
    ast.Not: lambda a: _where(a, 0.0, 1.0),
}
_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_ELEMENTARY = ("exp", "log", "log2", "log10", "sqrt", "abs", "sign", "floor", "ceil")
# The number of arguments is None where two or more will do.
_FUNCTIONS: dict[str, tuple[_Function, int | None]] = {
    **{name: (getattr(np, name), 1) for name in _TRIGONOMETRIC + _ELEMENTARY},
    **{
        prefix + name: (getattr(np, "arc" + name), 1)
        for name in _TRIGONOMETRIC
        for prefix in ("a", "arc")
    },
    "ln": (np.log, 1),
    "erf": (_erf, 1),
    "atan2": (np.arctan2, 2),
    "arctan2": (np.arctan2, 2),
    "pow": (np.power, 2),
    "hypot": (_folded(np.hypot), None),
    "min": (_folded(np.minimum), None),
    "max": (_folded(np.maximum), None),
    "where": (_where, 3),
}


@dataclass(frozen=True)
class _Operation:
    function: _Function
    operands: tuple["_Term", ...]


type _Term = float | str | _Operation


def _value(term: _Term, variables: Mapping[str, _Value]) -> _Value:
    if isinstance(term, _Operation):
        return term.function(*[_value(operand, variables) for operand in term.operands])
    return variables[term] if isinstance(term, str) else term


class Expression:
    """A formula such as `"10 + 8*sin(3*x)"`, or a plain number.

    Attributes:
        text: The formula as given.
        names: The variables that it uses.
        constant: Its value if it uses none, else None.

    Results may hold NaN or infinity, without a warning: only the caller knows which ranks must
    agree on the failure. A part that names no variable and is not finite is refused at once.

    Args:
        text: The formula, or a number.
        variables: The names that it may use.

    Raises:
        InputError: If the text is not a valid formula in those variables.
    """

    def __init__(self, text: str | float, variables: Iterable[str] = ("x", "y", "z")) -> None:
        self.text = str(text)
        self._variables = tuple(variables)
        self.names: frozenset[str] = frozenset()
        with np.errstate(all="ignore"):
            self._term = self._translate(self._parse(), depth=0)
        self.constant = self._term if isinstance(self._term, float) else None

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def __reduce__(self) -> tuple[type, tuple[str, tuple[str, ...]]]:
        return Expression, (self.text, self._variables)

    @property
    def syntax(self) -> ast.expr:
        """The formula as a syntax tree."""
        return self._parse()

    def __call__(self, x: ArrayLike) -> NDArray[np.float64]:
        """Return the N values at coordinates of shape (d, N), whose rows are x, y and z."""
        coordinates = np.asarray(x, dtype=float)
        if coordinates.ndim != 2 or not 1 <= len(coordinates) <= 3:
            raise self._error(f"coordinates must have shape (d, N), not {coordinates.shape}")
        return self.evaluate(dict(zip("xyz", coordinates, strict=False)))

    def evaluate(self, columns: Mapping[str, ArrayLike]) -> NDArray[np.float64]:
        """Evaluate the formula for an array of each variable, broadcast to a common shape."""
        if absent := self.names - columns.keys():
            raise self._error(f"there is no {min(absent)} here, only {', '.join(columns)}")
        shape = np.broadcast_shapes(*(np.shape(column) for column in columns.values()))
        used = {
            name: np.broadcast_to(np.asarray(columns[name], dtype=float), shape).reshape(-1)
            for name in self.names
        }
        result = np.empty(math.prod(shape))
        with np.errstate(all="ignore"):
            for start in range(0, len(result), _BLOCK):
                block = slice(start, start + _BLOCK)
                result[block] = _value(self._term, {name: used[name][block] for name in used})
        return result.reshape(shape)

    def _error(self, cause: str) -> InputError:
        return InputError(f"expression {_shortened(self.text)}: {cause}")

    def _parse(self) -> ast.expr:
        if len(self.text) > MAX_LENGTH:
            raise self._error(f"longer than the limit of {MAX_LENGTH:,} characters")
        # Joining the lines lets a formula span several; a comment would then swallow the rest.
        source = " ".join(self.text.replace("−", "-").split())
        if "#" in source:
            raise self._error("a formula cannot hold a comment")
        if not source:
            raise self._error("it is empty")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(source, mode="eval").body
        except SyntaxError as error:
            place = f" at character {error.offset}" if error.offset else ""
            raise self._error(f"not a formula{place} ({error.msg})") from None
        except ValueError:
            raise self._error("it holds characters that are not text") from None
        except (RecursionError, MemoryError):
            raise self._error(f"more than {MAX_DEPTH} operations deep") from None

    def _translate(self, node: ast.expr, depth: int) -> _Term:
        if depth > MAX_DEPTH:
            raise self._error(f"more than {MAX_DEPTH} operations deep")

        def apply(function: _Function, *operands: ast.expr) -> _Term:
            return self._fold(function, [self._translate(o, depth + 1) for o in operands])

        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                return self._fold(float, [float(number) if number < 1e308 else math.inf])
            case ast.Name(id=name):
                return self._look_up(name)
            case ast.BinOp(op=ast.BitXor()):
                raise self._error("write powers with **, not ^")
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                raise self._error("join conditions with 'and' and 'or', not & and |")
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], operand)
            case ast.BoolOp(op, operands):
                return apply(_OPERATORS[type(op)], *operands)
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                return apply(_chain([_OPERATORS[type(op)] for op in ops]), left, *others)
            case ast.IfExp(condition, if_true, if_false):
                return apply(_where, condition, if_true, if_false)
            case ast.Call(ast.Name(id=name), arguments, []):
                return apply(self._function(name, len(arguments)), *arguments)
        raise self._error(
            "only numbers, variables, arithmetic, comparisons and functions such as sin(x) "
            "are allowed"
        )

    def _fold(self, function: _Function, operands: list[_Term]) -> _Term:
        if not all(isinstance(operand, float) for operand in operands):
            return _Operation(function, tuple(operands))
        value = float(function(*operands))
        if not math.isfinite(value):
            raise self._error("a constant in it is too large or undefined")
        return value

    def _look_up(self, name: str) -> _Term:
        if name in self._variables:
            self.names |= {name}
            return name
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _FUNCTIONS:
            raise self._error(f"{name} is a function; write {name}(...)")
        if name.lower() in ("nan", "inf", "infinity"):
            raise self._error(f"{name} is not a finite number")
        known = ", ".join([*self._variables, *_CONSTANTS])
        raise self._error(f"unknown name {_shortened(name)}; the names are {known}")

    def _function(self, name: str, count: int) -> _Function:
        if name not in _FUNCTIONS:
            nearest = difflib.get_close_matches(name.lower(), _FUNCTIONS, n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise self._error(f"unknown function {_shortened(name)}{hint}")
        function, expected = _FUNCTIONS[name]
        if count != (expected or max(count, 2)):
            raise self._error(f"{name} takes {expected or '2 or more'} argument(s), not {count}")
        return function


def _chain(comparisons: list[_Function]) -> _Function:
    """Join comparisons into one, so that `a < b < c` holds where both `a < b` and `b < c` do."""
    return lambda *sides: math.prod(
        compare(a, b) for compare, a, b in zip(comparisons, sides, sides[1:], strict=False)
    )


def _shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
