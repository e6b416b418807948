"""The tables of a study: printed, saved as CSV files, and given in the summary."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayes_fem.app.reporting.report import Row
from bayes_fem.io.results import write_columns
from bayes_fem.studies.slopes import Slope


def text(rows: Sequence[Row]) -> str:
    """Format rows as aligned columns under their keys, with words left and numbers right."""
    columns = []
    for name in rows[0]:
        cells = [name, *(_cell(row[name]) for row in rows)]
        align = str.ljust if isinstance(rows[0][name], str) else str.rjust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join(("  " + "  ".join(line)).rstrip() for line in zip(*columns, strict=True))


def for_json(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return the rows fit for JSON: a `Slope` becomes two entries, and NaN becomes None."""
    found: list[dict[str, Any]] = [{} for _ in rows]
    for name in rows[0] if rows else ():
        has_slopes = any(isinstance(row[name], Slope) for row in rows)
        for plain, row in zip(found, rows, strict=True):
            if has_slopes:
                plain |= slope_entries(name, row[name])
            else:
                plain[name] = row[name] if _is_known(row[name]) else None
    return found


def slope_entries(name: str, slope: Slope | None) -> dict[str, float | None]:
    """Return a slope's value as `name` and its error as `name`_error; both None without one."""
    return {name: slope.value if slope else None, f"{name}_error": slope.error if slope else None}


def save(folder: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Write each of the `tables` to `folder` as NAME.csv. Call it on one rank."""
    for name, rows in tables.items():
        plain = for_json(rows)
        columns = {key: np.array([row[key] for row in plain], dtype=object) for key in plain[0]}
        write_columns(folder / f"{name}.csv", columns)


def _is_known(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _cell(value: object) -> str:
    if not _is_known(value):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
