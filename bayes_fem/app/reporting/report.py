"""What `solve` has found, gathered for the results folder and the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike, NDArray

from bayes_fem.inference.equations import Quantity
from bayes_fem.inference.estimate import Estimate

PREFIXES: dict[Quantity, str] = {"u": "", "state": "state_"}

type Row = Mapping[str, Any]


class Distribution(Protocol):
    """A `Normal` or a mixture of them, of one number or of each of several."""

    @property
    def mean(self) -> ArrayLike: ...
    @property
    def sd(self) -> ArrayLike: ...
    def interval(self, level: float) -> tuple[ArrayLike, ArrayLike]: ...
    def exceedance(self, threshold: float) -> NDArray: ...


def described(distribution: Distribution, level: float) -> Row:
    lower, upper = distribution.interval(level)
    return {"mean": distribution.mean, "std": distribution.sd, "lower": lower, "upper": upper}


@dataclass
class Findings:
    """The same on every rank.

    Attributes:
        tables: The columns of each CSV file.
        samples: Drawn only as they are written, so they can be gone through once.
        densities, draws: Of a hierarchical posterior.
        lines: For the terminal.
    """

    summary: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, fem.Function] = field(default_factory=dict)
    tables: dict[str, dict[str, NDArray]] = field(default_factory=lambda: defaultdict(dict))
    samples: Iterable[fem.Function] = ()
    densities: dict[str, tuple[NDArray, NDArray]] = field(default_factory=dict)
    draws: dict[str, NDArray] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)

    def put(self, key: str, value: object) -> None:
        """Set a key of the summary, such as "spc.spread"."""
        *parents, last = key.split(".")
        table = self.summary
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = value

    def put_accuracy(self, key: str, accuracy: str) -> None:
        self.summary.setdefault("accuracy", {})[key] = accuracy

    def put_number(self, key: str, estimate: Estimate[float], title: str = "") -> None:
        """With its standard error beside it; with a `title` it is also printed."""
        self.put(key, float(estimate.value))
        self.put(f"{key}_error", float(estimate.error))
        self.put_accuracy(key, _accuracy(estimate))
        if title:
            self.lines.append(f"{title}: {estimate!r}")

    def put_field(self, name: str, estimate: Estimate[fem.Function]) -> None:
        self.fields[name] = estimate.value
        self.put_accuracy(name, _accuracy(estimate))
        if not estimate.exact:
            self.fields[f"{name}_error"] = estimate.error

    def put_named(self, key: str, rows: Mapping[str, Row], level: float, title: str = "") -> None:
        """Numbers with exact intervals: in the summary, as a table, and printed."""
        for name, row in rows.items():
            self.lines.append(
                f"{title}{name}: {row['mean']:.6g}, sd {row['std']:.3g}, "
                f"{100 * level:g}% interval {row['lower']:.6g} to {row['upper']:.6g}"
            )
        self.put(key, rows)
        self.put_accuracy(key, "exact")
        table = self.tables[f"{key}.csv"]
        table["name"] = np.array(list(rows))
        for column in ("mean", "std", "lower", "upper"):
            table[column] = np.array([row[column] for row in rows.values()])

    def put_at_points(self, name: str, values: NDArray) -> None:
        self.put(f"points.{name}", values.tolist())
        if len(values):
            self.tables["points.csv"][name] = values


def _accuracy(estimate: Estimate[Any]) -> str:
    return "exact" if estimate.exact else "estimated"
