"""A problem file's expressions as UFL, for those in which an unknown stands."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.fem import manifolds
from bayes_fem.fem.fields import interpolated
from bayes_fem.io.expressions import Expression
from bayes_fem.pde.level_set import level_set


def _truth(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *sides: ufl.conditional(test(*sides), 1.0, 0.0)


def _floor(a: Any) -> Any:
    """UFL has no floor, so the fraction is read off as an angle."""
    # The shift keeps rounding from putting a whole number on the lower step.
    shifted = a + 1e-12 * (1 + abs(a))
    angle = 2 * math.pi * shifted
    return shifted - 0.5 - ufl.atan2(-ufl.sin(angle), -ufl.cos(angle)) / (2 * math.pi)


_INVERSES: dict[str, Callable[..., Any]] = {
    **{name: getattr(ufl, "a" + name) for name in ("sin", "cos", "tan", "tan2")},
    "sinh": lambda a: ufl.sign(a) * ufl.ln(abs(a) + ufl.sqrt(a * a + 1)),
    "cosh": lambda a: ufl.ln(a + ufl.sqrt(a * a - 1)),
    "tanh": lambda a: ufl.ln((1 + a) / (1 - a)) / 2,
}
_SHARED = "sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "ln", "sqrt", "sign", "erf"
_COMPARISONS = {
    "Lt": ufl.lt,
    "LtE": ufl.le,
    "Gt": ufl.gt,
    "GtE": ufl.ge,
    "Eq": ufl.eq,
    "NotEq": ufl.ne,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ufl, name) for name in _SHARED},
    **{prefix + name: each for name, each in _INVERSES.items() for prefix in ("a", "arc")},
    **{name: _truth(test) for name, test in _COMPARISONS.items()},
    "UAdd": lambda a: a,
    "USub": operator.neg,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "Mod": lambda a, b: a - b * _floor(a / b),
    "And": _truth(lambda *sides: reduce(ufl.And, [ufl.ne(each, 0) for each in sides])),
    "Or": _truth(lambda *sides: reduce(ufl.Or, [ufl.ne(each, 0) for each in sides])),
    "Not": _truth(lambda a: ufl.eq(a, 0)),
    "abs": abs,
    "floor": _floor,
    "ceil": lambda a: -_floor(-a),
    "log": ufl.ln,
    "log2": lambda a: ufl.ln(a) / math.log(2),
    "log10": lambda a: ufl.ln(a) / math.log(10),
    "hypot": lambda *sides: ufl.sqrt(sum(each * each for each in sides)),
    "min": lambda *sides: reduce(ufl.min_value, sides),
    "max": lambda *sides: reduce(ufl.max_value, sides),
    "level_set": lambda u, low, high, width: level_set(u, low, high, width=width),
    "where": lambda test, a, b: ufl.conditional(ufl.ne(test, 0), a, b),
}


def as_ufl(expression: Expression, mesh: Mesh, symbols: Mapping[str, Any]) -> ufl.core.expr.Expr:
    """The UFL form of an expression on a mesh, with `symbols` for the names besides x, y and z."""
    known = dict(zip("xyz", manifolds.coordinates(mesh), strict=False)) | dict(symbols)

    def leaf(term: Any) -> Any:
        if isinstance(term, Expression):
            # A grid has no formula, so it enters by its values at the nodes.
            return interpolated(fem.functionspace(mesh, ("Lagrange", 1)), term, term.text)
        return known.get(term, term)

    return expression.translated(leaf, partial(_combined, mesh))


def _combined(mesh: Mesh, name: str, operands: list[Any]) -> Any:
    # Numbers become Constants, so that changing one compiles nothing anew.
    symbolic = [fem.Constant(mesh, each) if isinstance(each, float) else each for each in operands]
    if name not in ("Pow", "pow"):
        return _OPERATIONS[name](*symbolic)
    if not isinstance(exponent := operands[1], float):
        return symbolic[0] ** exponent
    return symbolic[0] ** (
        int(exponent) if exponent.is_integer() and abs(exponent) < 9 else exponent
    )
