"""The table of each set of measurements, with their places, times and posterior means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.app.building.data import DataSet
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.io.results import coordinate_columns
from bayes_fem.io.results_folder.writer import file_stem
from bayes_fem.model.data import Data
from bayes_fem.model.joined_data import JoinedData


@dataclass(frozen=True)
class Measured:
    """A set of data that is not a field.

    Attributes:
        index: Its place among all the sets.
        rows: The place of its readings among those of all such sets.
    """

    given: DataSet
    index: int
    rows: slice

    @property
    def stem(self) -> str:
        """The name of its table and its picture. A user's name cannot take that of another file."""
        name = self.given.name
        return name if name == self.given.kind else f"data_{file_stem(name)}"

    @property
    def columns(self) -> dict[str, NDArray]:
        """The columns that tell its readings apart, and their values."""
        given = self.given
        table: Any = given.rows
        columns: dict[str, Any] = {}
        if given.groups:
            columns["group"] = np.array(given.groups)
        elif given.kind == "rays":
            for number, ends in enumerate((table.starts, table.ends), 1):
                columns |= {f"{axis}{number}": x for axis, x in coordinate_columns(ends).items()}
        else:
            columns |= coordinate_columns(table.points)
        if (times := getattr(given.data.observation, "times", None)) is not None:
            columns["t"] = times
        if given.experiment:
            columns["experiment"] = np.full(len(given.data), given.experiment)
        return columns | {"value": given.data.values}


def measured_sets(solved: SolvedProblem) -> list[Measured]:
    """The sets of data that are not fields, in order."""
    found, start = [], 0
    for index, each in enumerate(solved.data.sets):
        if each.kind != "field":
            found.append(Measured(each, index, slice(start, start := start + len(each.data))))
    return found


def by_name(sets: Sequence[Measured]) -> dict[str, NDArray[np.intp]]:
    """The indices of the readings of each name, which the sets of several experiments may share."""
    found: dict[str, list[int]] = {}
    for each in sets:
        found.setdefault(each.given.name, []).extend(range(each.rows.start, each.rows.stop))
    return {name: np.array(rows) for name, rows in found.items()}


def tables(solved: SolvedProblem, report: Report) -> None:
    """Report each reading beside its posterior mean, in a table for each set. Collective."""
    if not (sets := measured_sets(solved)):
        return
    means = mean_readings(solved, [each.given.data for each in sets])
    sds = np.empty(0) if solved.is_plain else noise_sds(solved, sets)
    for each, mean in zip(sets, means, strict=True):
        columns = each.columns | {"state_mean": mean}
        report.add_rows(f"{each.stem}.csv", columns | ({"sd": sds[each.rows]} if len(sds) else {}))
    report.residuals = np.concatenate([x.given.data.values for x in sets]) - np.concatenate(means)


def mean_readings(
    solved: SolvedProblem, data: Sequence[Data], with_trend: bool = True
) -> list[NDArray]:
    """The posterior mean of what each set would read without noise. Collective."""
    posterior = solved.posterior
    if solved.is_plain:
        owned = [each.observation.apply_to_field(posterior.state) for each in data]
    else:
        problem = solved.components[1][0].problem
        owned = problem.views.noiseless(data, posterior.mean, problem.options)
    found = [each.observation.gathered(own) for each, own in zip(data, owned, strict=True)]
    if not with_trend:
        return found
    return [
        values if x.covariates is None else values + x.covariates @ posterior.coefficients.mean
        for x, values in zip(data, found, strict=True)
    ]


def noise_sds(solved: SolvedProblem, sets: Sequence[Measured]) -> NDArray:
    """The sd of the error of each reading, as given or fitted. Collective."""
    given = solved.representative.conditioning
    assert given is not None
    return JoinedData([given.data[each.index] for each in sets]).sd(given.n, "the noise is unknown")


def loo_stem(own: Measured, sets: Sequence[Measured]) -> str:
    """The name of the table and the picture of a set's leave-one-out errors."""
    is_alone = all(each.stem == own.stem for each in sets)
    return "loo" if is_alone else f"loo_{file_stem(own.given.name)}"
