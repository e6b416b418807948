"""A column of a table by its heading, or computed from several by an expression."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.delimited import Table
from bayes_fem.io.expressions import Expression

type Column = NDArray[np.float64]

_NAME = re.compile(r"[^\W\d]\w*")
_ARITHMETIC = re.compile(r"[-+*/(<>]")


def spelling(table: Table, text: str) -> str:
    """The heading that `text` names, or `text` itself if it is an expression."""
    return text if text not in table and _ARITHMETIC.search(text) else table.heading(text)


def column_of(table: Table, text: str, known: Mapping[str, Column] | None = None) -> Column:
    """A value for each row, NaN where an entry that it needs is missing.

    `known` are further variables, which hide columns of the same name.
    """
    known = known or {}
    if text not in known and text in table and not text.isdecimal():
        return table.column(text)
    headings = _variables(table, text)
    try:
        expression = Expression(text, dict.fromkeys([*known, *headings]))
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from None
    used = {
        name: known[name] if name in known else table.column(headings[name])
        for name in sorted(expression.names)
    }
    values = np.broadcast_to(expression.evaluate(used), len(table))
    is_missing = np.isnan([np.zeros(len(table)), *used.values()]).any(axis=0)
    if (bad := np.flatnonzero(~np.isfinite(values) & ~is_missing)).size:
        entries = ", ".join(f"{name} = {column[bad[0]]:g}" for name, column in used.items())
        raise InputError(
            f"{table.path}, line {table.rows[bad[0]]}: {text!r} is {values[bad[0]]} for {entries}"
        )
    return np.where(is_missing, np.nan, values)


def headings_in(table: Table, text: str) -> set[str]:
    """Those of the columns that `text` needs; none if the table lacks one of them."""
    try:
        if text in table:
            return {table.heading(text)}
        variables = _variables(table, text)
        return {table.heading(variables[name]) for name in Expression(text, variables).names}
    except InputError:
        return set()


def _variables(table: Table, text: str) -> dict[str, str]:
    """The heading behind each name. One such as "dist.m" is written dist_m."""
    names = {re.sub(r"\W+", "_", heading).strip("_"): heading for heading in table.names}
    return {name: heading for name, heading in names.items() if name.isidentifier()} | {
        word: word for word in _NAME.findall(text) if word in table
    }
