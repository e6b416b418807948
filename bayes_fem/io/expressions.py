"""Arithmetic written by users. It is parsed and interpreted, never handed to `eval`."""

import ast
import difflib
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError

if TYPE_CHECKING:
    from bayes_fem.io.grids import Grid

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


def _level_set(u: _Value, low: _Value, high: _Value, width: _Value) -> _Value:
    return low + (high - low) * (1 + np.tanh(u / width)) / 2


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
    "level_set": (_level_set, 4),
}


RESERVED_NAMES = frozenset({*_CONSTANTS, *_FUNCTIONS})
"""The names that cannot be variables."""

GRIDS: "ContextVar[Mapping[str, Grid] | None]" = ContextVar("grids", default=None)
"""The grids that expressions may name, as functions of the coordinates.

Reading a problem file sets them, since its formulas are parsed again wherever they are used.
"""


def grid_names() -> Collection[str]:
    """Return the names of the `GRIDS`."""
    return (GRIDS.get() or {}).keys()


def _on_grid(grids: "Mapping[str, Grid]", name: str, *coordinates: _Value) -> _Value:
    """The problem checks that a grid covers its domain; a padding takes the nearest values."""
    x = np.array(np.broadcast_arrays(*coordinates))
    return grids[name].extended(x.reshape(len(x), -1)).reshape(x.shape[1:])


@dataclass(frozen=True)
class _Operation:
    """Its name is that of a function, a grid, or an operator's class in `ast`, such as "Add"."""

    name: str
    function: _Function
    operands: tuple["_Term", ...]


type _Term = float | str | _Operation


def _value(term: _Term, variables: Mapping[str, _Value]) -> _Value:
    if isinstance(term, _Operation):
        return term.function(*[_value(operand, variables) for operand in term.operands])
    return variables[term] if isinstance(term, str) else term


def _degree(term: _Term, names: Collection[str]) -> float:
    """That of a term as a polynomial in some variables; infinite if it is none."""
    if not isinstance(term, _Operation):
        return float(term in names)
    first, *others = degrees = [_degree(operand, names) for operand in term.operands]
    match term.name:
        case "Add" | "Sub" | "UAdd" | "USub":
            return max(degrees)
        case "Mult":
            return sum(degrees)
        case "Div" if not others[0]:
            return first
        case "Pow" | "pow" if term.operands[1] == 1:
            return first
        case "where" if not first:
            return max(others)
    return math.inf if any(degrees) else 0.0


def _slope(term: _Term, name: str) -> float:
    """The constant by which a term multiplies a variable; NaN if it is not plainly constant."""
    if not isinstance(term, _Operation) or not _degree(term, [name]):
        return float(term == name)
    slopes = [_slope(operand, name) for operand in term.operands]
    if term.name in ("Add", "Sub", "UAdd", "USub"):
        return float(term.function(*slopes))
    numbers = [isinstance(operand, float) for operand in term.operands]
    if term.name in ("Mult", "Div") and (numbers[1] or (numbers[0] and term.name == "Mult")):
        sides = zip(term.operands, slopes, numbers, strict=True)
        return float(
            term.function(*(side if is_number else slope for side, slope, is_number in sides))
        )
    return math.nan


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
        if any(map(_is_duck_array, columns.values())):
            return _value(self._term, columns)  # type: ignore[arg-type, return-value]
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

    def is_affine_in(self, names: Collection[str]) -> bool:
        """Whether it is a sum of known terms, and of known multiples of these variables."""
        return _degree(self._term, set(names)) <= 1

    def slope(self, name: str) -> float:
        """The number c if the formula is c times this variable plus terms without it; else NaN."""
        with np.errstate(all="ignore"):
            return _slope(self._term, name)

    def at_zero(self, name: str) -> "Expression":
        """The formula with 0 in place of a variable."""
        tree = self._parse()
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id == name:
                node.id = "0"
        return Expression(ast.unparse(tree), self._variables)

    def translated[T](
        self,
        leaf: "Callable[[float | str | Expression], T]",
        operation: Callable[[str, list[T]], T],
    ) -> T:
        """Build the formula from other objects than numbers, such as those of UFL.

        Args:
            leaf: Gives the object for a number, for the name of a variable, or for the
                `Expression` of a grid.
            operation: Combines operands, given the name of a function, or that of an operator's
                class in `ast`, such as "Add".
        """

        def built(term: _Term) -> T:
            if isinstance(term, _Operation) and term.name in grid_names():
                return leaf(Expression(term.name))
            if isinstance(term, _Operation):
                return operation(term.name, list(map(built, term.operands)))
            return leaf(term)

        return built(self._term)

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

        def apply(name: str, function: _Function, *operands: ast.expr) -> _Term:
            return self._fold(name, function, [self._translate(o, depth + 1) for o in operands])

        def operate(op: ast.AST, *operands: ast.expr) -> _Term:
            return apply(type(op).__name__, _OPERATORS[type(op)], *operands)

        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                return self._fold("float", float, [float(number) if number < 1e308 else math.inf])
            case ast.Name(id=name):
                return self._look_up(name)
            case ast.BinOp(op=ast.BitXor()):
                raise self._error("write powers with **, not ^")
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                raise self._error("join conditions with 'and' and 'or', not & and |")
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return operate(op, left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return operate(op, operand)
            case ast.BoolOp(op, operands):
                return operate(op, *operands)
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                # So `a < b < c` holds where both `a < b` and `b < c` do.
                sides = [self._translate(side, depth + 1) for side in (left, *others)]
                links = [
                    self._fold(type(op).__name__, _OPERATORS[type(op)], sides[i : i + 2])
                    for i, op in enumerate(ops)
                ]
                return self._fold("And", _OPERATORS[ast.And], links) if links[1:] else links[0]
            case ast.IfExp(condition, if_true, if_false):
                return apply("where", _where, condition, if_true, if_false)
            case ast.Call(ast.Name(id=name), arguments, []):
                return apply(name, self._function(name, len(arguments)), *arguments)
        raise self._error(
            "only numbers, variables, arithmetic, comparisons and functions such as sin(x) "
            "are allowed"
        )

    def _fold(self, name: str, function: _Function, operands: list[_Term]) -> _Term:
        if not all(isinstance(operand, float) for operand in operands):
            return _Operation(name, function, tuple(operands))
        value = float(function(*operands))
        if not math.isfinite(value):
            raise self._error("a constant in it is too large or undefined")
        return value

    def _look_up(self, name: str) -> _Term:
        if name in self._variables:
            self.names |= {name}
            return name
        if name in (grids := GRIDS.get() or {}):
            axes = tuple("xyz"[: grids[name].dimension])
            if set(axes) - set(self._variables):
                raise self._error(f"the grid {name} needs the coordinates {', '.join(axes)}")
            self.names |= set(axes)
            return _Operation(name, functools.partial(_on_grid, grids, name), axes)
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _FUNCTIONS:
            raise self._error(f"{name} is a function; write {name}(...)")
        if name.lower() in ("nan", "inf", "infinity"):
            raise self._error(f"{name} is not a finite number")
        known = ", ".join([*self._variables, *grid_names(), *_CONSTANTS])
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


def _is_duck_array(value: object) -> bool:
    """Whether it answers NumPy's functions in its own way, as an interval of time does."""
    return hasattr(value, "__array_function__") and not isinstance(value, np.ndarray)


def _shortened(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
