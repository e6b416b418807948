"""The values of zones and scalars, as entries of the summary and as values.csv."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import bayes_fem as bf
from bayes_fem.app.outputs.formulas import quantities_of
from bayes_fem.app.outputs.physical import statistics
from bayes_fem.app.outputs.subjects import Subject, unknowns_of
from bayes_fem.app.reporting.report import Record, Report, Row, summarise
from bayes_fem.app.solving.solved import SolvedProblem

_COLUMNS = "mean", "std", "lower", "upper", "exceedance", "truth", "median", "map"
_MOST_PRINTED = 20


def steady_values(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior of each value of the steady zones and scalars. Collective."""
    output, quantities = solved.output, quantities_of(solved)
    rows: dict[str, Row] = {}
    for subject in unknowns_of(solved):
        if subject.varies or not subject.labels:
            continue
        found, is_exact = distribution_of(solved, subject)
        columns = dict(summarise(found, output.level))
        if output.threshold is not None:
            columns["exceedance"] = found.exceedance(output.threshold)
        if solved.data.truth is not None:
            columns["truth"] = subject.space.values(subject.part_of(solved.data.truth))
        if not solved.file.problem.is_gaussian:
            columns["map"] = subject.space.values(subject.part_of(solved.representative.mean))
        rows |= rows_of(dict(enumerate(names_of(subject))), columns)
        for each in quantities:
            if each.zones and each.subject.name == subject.name and not each.variables:
                own = statistics(solved, each.name, found, function := each.in_zones())
                own |= {key: function(columns[key]) for key in ("map", "truth") if key in columns}
                rows |= rows_of(each.zones, own) if "mean" in own else {}
        if not is_exact:
            report.put_accuracy("values", "estimated")
    if rows:
        report.put_named("values", rows, output.level, most_printed=_MOST_PRINTED)


def rows_of(names: Mapping[int, str], columns: Row) -> dict[str, Row]:
    """The named rows of some columns, given the name for each of their indices."""
    return {name: {k: float(x[index]) for k, x in columns.items()} for index, name in names.items()}


def distribution_of(solved: SolvedProblem, subject: Subject) -> tuple[Any, bool]:
    """That of each value of a steady unknown with few, and whether it is exact. Collective."""
    view, values = solved.view(subject.name), subject.space.values
    if solved.sampled:
        return solved.sampled.evaluate(lambda u, _: values(subject.part_of(u))), False
    stds = [(x, x.std(of=view, **solved.std_options)) for x in solved.components[1]]
    normals = [bf.Normal(values(x.mean_of(view)), values(std.value)) for x, std in stds]
    posterior = solved.posterior
    found = normals[0] if isinstance(posterior, bf.Posterior) else posterior.mixture(normals)
    return found, all(std.exact for _, std in stds)


def put_in_time(names: Mapping[int, str], record: Record, report: Report) -> None:
    """Report the histories of some values, by their names and indices, from a series' record."""
    curves = {key: np.array(record.curves[key]) for key in _COLUMNS if key in record.curves}
    for index, name in names.items():
        columns = {"t": record.times} | {key: each[:, index] for key, each in curves.items()}
        report.summary.setdefault("values", {})[name] = {k: x.tolist() for k, x in columns.items()}
        report.add_rows("values.csv", {"name": np.full(len(record.times), name)} | columns)


def names_of(subject: Subject) -> list[str]:
    """The name of each value in the results. Those of several unknowns start with its name."""
    return [x if x == subject.name else f"{subject.prefix}{x}" for x in map(str, subject.labels)]
