"""The likelihood of a set of data, and the checks of a table of counts. Nothing communicates."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.problem_file.noise import ErrorsTable
from bayes_fem.errors import InputError
from bayes_fem.io.sources import SkipReason
from bayes_fem.io.tables import PointTable
from bayes_fem.io.tabular.headings import words_of

type Numbers = NDArray[np.float64]

_LIKE_SIZES = {
    "exposure": re.compile(r"pop(ulation)?|effort|area|duration|expected|offset|livetime"),
    "trials": re.compile(r"n|total|tested|examined|trial|size|attempts"),
}
# A count that is computed, as a share times the trials, is whole to this share of its size.
_ROUNDING = 1e-9


def error_keywords(keys: ErrorsTable, sd: Any = None, sizes: Any = None) -> dict[str, Any]:
    """The keywords that give the library's data their errors, from `ProblemSpec.likelihood_of`.

    Args:
        sd: The noise level of each reading, if they have their own.
        sizes: The exposure or the trials of each count, in place of those in the `keys`.
    """
    if keys.likelihood == "student":
        return {"likelihood": bf.Student(sd, **({"dof": keys.dof} if keys.dof else {}))}
    if keys.size_key is None:
        return {"sd": sd}
    kind = bf.Poisson if keys.likelihood == "poisson" else bf.Binomial
    return {"likelihood": kind(sizes_of(keys, sizes))}


def sizes_of(keys: ErrorsTable, column: Any) -> Any:
    """The exposure or the trials: those of a column, or else of the keys, or else 1."""
    return (keys.exposure or keys.trials or 1.0) if column is None else column


def like_readings(keys: ErrorsTable, values: Numbers, sizes: Numbers | None) -> Numbers:
    """Values that are roughly the field plus Gaussian noise, for a guess of its range."""
    if keys.size_key:
        return error_keywords(keys, sizes=sizes)["likelihood"].first_guess(values)
    return (
        values.clip(*np.quantile(values, [0.05, 0.95])) if keys.likelihood == "student" else values
    )


def screen_counts(table: PointTable, keys: ErrorsTable) -> PointTable:
    """Return the table without rows that had no chance of a count, and refuse impossible ones."""
    role = keys.size_key
    assert role is not None
    if table.sizes is not None and getattr(keys, role):
        raise InputError(f"{table.table.path} has a column {role}, so leave out the key {role}")
    if table.sizes is None and not getattr(keys, role):
        table = table.with_caveats(*_unused_sizes(table, role))
    if table.sizes is not None:
        is_empty = (table.sizes == 0) & (table.values is None or table.values == 0)
        if is_empty.all():
            raise InputError(f"{table.table.path}: every row has 0 for its {role}")
        table = table.without_rows({SkipReason(f"0 for the {role}"): is_empty})
    sizes = np.broadcast_to(sizes_of(keys, table.sizes), len(table.points))
    _refuse(table, sizes <= 0, role, sizes, f"the {role} must be positive")
    if role == "trials":
        _refuse(table, sizes % 1 != 0, role, sizes, "the trials must be a whole number")
    if (values := table.values) is None:
        return table
    requirement = "a count cannot be negative"
    _refuse(
        table, values < 0, "value", values, requirement, "list it in data.missing if it is a code"
    )
    counts, name = np.rint(values), table.roles["value"]
    remedy = f'for a rate or a share, write columns = {{value = "{name}*{role}"}} or the like'
    is_broken = np.abs(values - counts) > _ROUNDING * counts
    _refuse(table, is_broken, "value", values, "a count must be a whole number", remedy)
    if role == "trials":
        remedy = "give the table a column trials, or set noise.trials" * (table.sizes is None)
        requirement = (
            f"the successes can be at most the {sizes[np.argmax(counts > sizes)]:g} trial(s)"
        )
        _refuse(table, counts > sizes, "value", counts, requirement, remedy)
    return replace(table, values=counts)


def _unused_sizes(table: PointTable, role: str) -> list[str]:
    return [
        f"{table.table.path}: column {heading!r} is not used, and each count has 1 for its {role}; "
        f'say columns = {{{role} = "{heading}"}} if it holds that, or else set {role} = 1'
        for heading in table.source.unused
        if any(map(_LIKE_SIZES[role].fullmatch, words_of(heading)))
    ][:1]


def _refuse(
    table: PointTable,
    is_wrong: NDArray[np.bool_],
    role: str,
    numbers: Numbers,
    requirement: str,
    remedy: str = "",
) -> None:
    if len(wrong := np.flatnonzero(is_wrong)):
        others = f" (and so in {len(wrong) - 1:,} more row(s))" * (len(wrong) > 1)
        raise InputError(
            f"{table.label(int(wrong[0]))}, column {table.roles[role]!r}: {requirement}, not "
            f"{numbers[wrong[0]]:.10g}{others}{remedy and '; '}{remedy}"
        )
