"""The results of a run, collected for the results folder and the terminal."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike, NDArray

from bayes_fem.io.results_folder.writer import Frames
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.sampling.draws import Draws

type Row = Mapping[str, Any]


class Distribution(Protocol):
    """That of one number or of each of several: normal, a mixture, a transform, or draws."""

    @property
    def mean(self) -> ArrayLike:
        """The mean of each number."""

    @property
    def sd(self) -> ArrayLike:
        """The standard deviation of each number."""

    def transformed(self, function: Callable[[NDArray], NDArray]) -> Any:
        """Return the distribution of a function of the numbers."""

    def interval(self, level: float) -> tuple[ArrayLike, ArrayLike]:
        """Return the ends of the central interval that has the probability `level`."""

    def exceedance(self, threshold: float) -> NDArray:
        """Return the probability that each number is above `threshold`."""


def summarise(distribution: Distribution, level: float) -> Row:
    """Return "mean", "std", and the "lower" and "upper" ends of the interval at `level`.

    The draws of Markov chains also give their Monte Carlo errors and their diagnostics.
    """
    lower, upper = distribution.interval(level)
    row = {"mean": distribution.mean, "std": distribution.sd, "lower": lower, "upper": upper}
    if isinstance(distribution, Draws):
        # A number that never changes has infinitely many effective draws, which JSON lacks.
        effective, count = distribution.effective_draws, math.prod(distribution.values.shape[:2])
        row |= {"mean_error": distribution.error, "std_error": distribution.sd_error}
        row["effective_draws"] = np.where(np.isfinite(effective), effective, count)
        row["r_hat"] = np.nan_to_num(distribution.r_hat, nan=1.0)
    return row


def resolving(value: float, spread: float, digits: int = 6) -> str:
    """Format a value with at least so many digits, and enough to show two of its `spread`."""
    if 0 < spread < abs(value) < math.inf:
        places = math.floor(math.log10(abs(value))) - math.floor(math.log10(spread))
        digits = min(max(digits, places + 2), 16)
    return f"{value:.{digits}g}"


@dataclass
class Record:
    """What is kept of a series, for tables and pictures, while its frames are written.

    Attributes:
        times: Those of all the frames.
        snapshots: The fields of a few frames, by their time and their name.
        curves: For each field of an unknown, an array from each frame: all its values if it has
            few, and otherwise the one at `place`.
    """

    times: NDArray
    snapshots: dict[float, dict[str, fem.Function]] = field(default_factory=dict)
    curves: dict[str, list[NDArray]] = field(default_factory=dict)
    place: NDArray = field(default_factory=lambda: np.empty(0))


@dataclass
class Report:
    """Everything that a command will save or print. Each rank fills in its own copy alike.

    No method communicates.

    Attributes:
        summary: The contents of summary.json.
        fields: The fields to save, by name.
        tables: The columns of each CSV file, by file name and heading.
        samples: Posterior samples. They are drawn as they are written, so iterate only once.
        series: Time series by name, which are likewise computed as they are written.
        records: What is kept of each series, by the name of its unknown or quantity, or "state".
        residuals: The measurements less their posterior means, one set after the other.
        noise_sds: The size of the error of each measurement, in the same order.
        densities: For each hyperparameter of a hierarchical posterior, a grid of values and the
            marginal density on it.
        draws: Hierarchical or sampled draws by name, of shape (chains, draws, ...).
        lines: The text for the terminal.
        exactly: What the text calls a result that has no error of sampling.
        is_approximated: Whether such a result is still not that of the model as it was given.
        usual_accuracy: That of values at points, functionals and coefficients.
    """

    summary: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, fem.Function] = field(default_factory=dict)
    tables: dict[str, dict[str, NDArray]] = field(default_factory=lambda: defaultdict(dict))
    samples: Iterable[Any] = ()
    series: dict[str, Frames] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    residuals: NDArray = field(default_factory=lambda: np.empty(0))
    noise_sds: NDArray = field(default_factory=lambda: np.empty(0))
    densities: dict[str, tuple[NDArray, NDArray]] = field(default_factory=dict)
    draws: dict[str, NDArray] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    exactly: str = "exact"
    is_approximated: bool = False
    usual_accuracy: str = "exact"

    def put(self, key: str, value: object) -> None:
        """Set an entry of the summary. A key with dots, such as "spc.total", names a nested one."""
        *parents, last = key.split(".")
        table = self.summary
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = value

    def put_accuracy(self, key: str, accuracy: str) -> None:
        """Record in the summary whether the result `key` is "exact" or "estimated".

        If the report `is_approximated`, "approximated" stands for "exact". The entry
        `accuracy_means` says that none covers the error that the mesh causes.
        """
        self.summary["accuracy_means"] = (
            '"exact" is free of sampling error, to the solver\'s tolerance, for the discrete '
            "posterior on this mesh; mesh_error is its distance from the continuum posterior"
        )
        if self.is_approximated:
            self.summary["accuracy_means"] += f'; "approximated" is {self.exactly}'
            accuracy = "approximated" if accuracy == "exact" else accuracy
        self.summary.setdefault("accuracy", {})[key] = accuracy

    def put_number(self, key: str, estimate: Estimate[float], title: str = "") -> None:
        """Put an estimate in the summary as `key`, and its standard error as `key`_error.

        With a `title` it is also printed.
        """
        self.put(key, float(estimate.value))
        self.put(f"{key}_error", float(estimate.error))
        self.put_accuracy(key, _accuracy(estimate))
        if title:
            text = f"{estimate.value:.8g} ({self.exactly})" if estimate.exact else repr(estimate)
            self.lines.append(f"{title}: {text}")

    def put_field(self, name: str, estimate: Estimate[fem.Function]) -> None:
        """Add a field to be saved and, unless it is exact, its standard error as `name`_error."""
        self.fields |= estimated_fields(name, estimate)
        self.put_accuracy(name, _accuracy(estimate))

    def put_named(
        self,
        key: str,
        rows: Mapping[str, Row],
        level: float,
        title: str = "",
        most_printed: int | None = None,
    ) -> None:
        """Add named scalar results to the summary, to the table `key`.csv and to the text.

        Args:
            key: Their entry in the summary.
            rows: For each name, the result of `summarise`.
            level: The probability of the intervals.
            title: Printed before each name.
            most_printed: The text has only so many of them.
        """
        printed = list(rows.items())[:most_printed]
        for name, row in printed:
            mean, lower, upper = (resolving(row[k], row["std"]) for k in ("mean", "lower", "upper"))
            if "mean_error" in row:
                mean = f"{resolving(row['mean'], row['mean_error'], 2)} ± {row['mean_error']:.2g}"
            if "median" in row:
                mean = f"median {resolving(row['median'], row['std'])}, mean {mean}"
            self.lines.append(
                f"{title}{name}: {mean}, sd {row['std']:.3g}, "
                f"{100 * level:g}% interval {lower} to {upper}"
            )
        if len(printed) < len(rows):
            self.lines.append(f"{key}.csv has {len(rows) - len(printed):,} more.")
        self.summary.setdefault(key, {}).update(rows)
        self.put_accuracy(key, self.summary.get("accuracy", {}).get(key, self.usual_accuracy))
        headings = dict.fromkeys(heading for row in rows.values() for heading in row)
        columns = {each: np.array([row.get(each) for row in rows.values()]) for each in headings}
        self.add_rows(f"{key}.csv", {"name": np.array(list(rows))} | columns)

    def add_rows(self, name: str, columns: Mapping[str, NDArray]) -> None:
        """Append rows to the table `name`. A column that only some rows have is empty in others."""
        if not (earlier := self.tables[name]):
            earlier |= columns
            return
        blanks = [np.full(len(next(iter(x.values()))), None) for x in (earlier, columns)]
        for key in earlier | dict(columns):
            earlier[key] = np.concatenate(
                [earlier.get(key, blanks[0]), columns.get(key, blanks[1])]
            )

    def put_at_points(self, name: str, values: NDArray) -> None:
        """Add one value for each output point, to the summary and as a column of points.csv.

        NaN, for a point that has no value, becomes null and an empty cell.
        """
        if np.isnan(values).any():
            values = np.where(np.isnan(values), None, values)  # type: ignore[call-overload]
        self.put(f"points.{name}", values.tolist())
        if len(values):
            self.tables["points.csv"][name] = values


def estimated_fields(name: str, found: Any) -> dict[str, fem.Function]:
    """A Function under its name; or the value of an Estimate, and any error as `name`_error."""
    if not isinstance(found, Estimate):
        return {name: found}
    return {name: found.value} | ({} if found.exact else {f"{name}_error": found.error})


def _accuracy(estimate: Estimate[Any]) -> str:
    return "exact" if estimate.exact else "estimated"
