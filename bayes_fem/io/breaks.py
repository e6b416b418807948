"""Where a formula jumps, has a kink or changes steeply, read from its syntax."""

import ast
from collections.abc import Iterator
from itertools import combinations, pairwise

from bayes_fem.fem.cutting import Break, BreakKind
from bayes_fem.io.expressions import Expression, grid_names

_KINDS: dict[str, BreakKind] = {
    **dict.fromkeys(("abs", "sign", "atan2", "arctan2"), "zero"),
    **dict.fromkeys(("floor", "ceil"), "whole"),
    **dict.fromkeys(("exp", "tanh", "cosh", "erf"), "steep"),
}


def breaks_of(formula: Expression) -> list[Break]:
    """The breaks of a formula in x, y and z. Each comes after those of its own function."""
    found = dict.fromkeys((ast.unparse(node), kind) for node, kind in _breaks(formula.syntax))
    return [Break(Expression(text), kind) for text, kind in found]


def _breaks(node: ast.AST) -> Iterator[tuple[ast.expr, BreakKind]]:
    for child in ast.iter_child_nodes(node):
        yield from _breaks(child)
    own: list[tuple[ast.expr, BreakKind]] = []
    match node:
        case ast.Compare(left, _, others):
            own = [(ast.BinOp(a, ast.Sub(), b), "zero") for a, b in pairwise([left, *others])]
        case ast.Call(ast.Name(id="min" | "max"), arguments):
            own = [(ast.BinOp(a, ast.Sub(), b), "zero") for a, b in combinations(arguments, 2)]
        case ast.Call(ast.Name(id=name), arguments) if name in _KINDS:
            own = [(arguments[0], _KINDS[name])]
        case ast.BinOp(left, ast.Mod(), right):
            own = [(ast.BinOp(left, ast.Div(), right), "whole")]
        case ast.BinOp(base, ast.Pow(), power) | ast.Call(ast.Name(id="pow"), [base, power]):
            own = [] if _varies(base) else [(power, "steep")]
    yield from (each for each in own if _varies(each[0]))


def _varies(node: ast.expr) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return not names.isdisjoint([*"xyz", *grid_names()])
