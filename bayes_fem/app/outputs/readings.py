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

# An expected count can underflow.
_LEAST_SD = 1e-100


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
        sizes = {key: getattr(given.data.likelihood, key, None) for key in ("exposure", "trials")}
        return (
            columns
            | {"value": given.data.values}
            | {k: x for k, x in sizes.items() if x is not None}
        )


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
    given, residuals, sds = solved.representative.conditioning, [], []
    assert given is not None
    joined = JoinedData([given.data[each.index] for each in sets])
    for each, mean, errors in zip(
        sets, means, joined.likelihoods(given.n, "the noise is unknown"), strict=True
    ):
        expected, variance = errors.moments(mean)
        sd = np.sqrt(variance).clip(_LEAST_SD) if errors.scale is None else errors.scale
        columns = each.columns | {"state_mean": mean}
        columns |= {"expected": expected} if errors.is_discrete else {}
        report.add_rows(f"{each.stem}.csv", columns | ({"sd": sd} if has_details(solved) else {}))
        residuals.append(each.given.data.values - expected)
        sds.append(sd)
    report.residuals, report.noise_sds = np.concatenate(residuals), np.concatenate(sds)


def has_details(solved: SolvedProblem) -> bool:
    """Whether the sets have a column sd and a picture; one map shows all of a plain problem."""
    return not (solved.is_plain and solved.file.problem.is_gaussian)


def mean_readings(solved: SolvedProblem, data: Sequence[Data]) -> list[NDArray]:
    """The posterior mean of what each set would read without noise. Collective."""
    posterior = solved.posterior
    if solved.is_plain:
        owned = [each.observation.apply_to_field(posterior.state) for each in data]
    elif solved.file.problem.is_gaussian:
        problem = solved.components[1][0].problem
        owned = problem.views.noiseless(data, posterior.mean, problem.options)
    elif solved.sampled:
        means = solved.sampled.predict(data).mean
        return [means[own] for own in JoinedData(data).slices]
    else:
        weights, parts = solved.components
        of_parts = [x.problem.views.noiseless(data, x.mean, x.problem.options) for x in parts]
        owned = [weights @ np.array(each) for each in zip(*of_parts, strict=True)]
    found = [each.observation.gathered(own) for each, own in zip(data, owned, strict=True)]
    return [
        values if x.covariates is None else values + x.covariates @ posterior.coefficients.mean
        for x, values in zip(data, found, strict=True)
    ]


def loo_stem(own: Measured, sets: Sequence[Measured]) -> str:
    """The name of the table and the picture of a set's leave-one-out errors."""
    is_alone = all(each.stem == own.stem for each in sets)
    return "loo" if is_alone else f"loo_{file_stem(own.given.name)}"
