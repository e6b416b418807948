"""The values of zones and scalars, as entries of the summary and as values.csv."""

import numpy as np

import bayes_fem as bf
from bayes_fem.app.outputs.subjects import Subject, unknowns_of
from bayes_fem.app.reporting.report import Distribution, Record, Report, summarise
from bayes_fem.app.solving.solved import SolvedProblem

_COLUMNS = "mean", "std", "lower", "upper", "exceedance", "truth"
_MOST_PRINTED = 20


def steady_values(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior of each value of the steady zones and scalars. Collective."""
    output, rows = solved.output, {}
    for subject in unknowns_of(solved):
        if subject.varies or not subject.labels:
            continue
        found, is_exact = distribution_of(solved, subject)
        columns = dict(summarise(found, output.level))
        if output.threshold is not None:
            columns["exceedance"] = found.exceedance(output.threshold)
        if solved.data.truth is not None:
            columns["truth"] = subject.space.values(subject.part_of(solved.data.truth))
        for index, name in enumerate(names_of(subject)):
            rows[name] = {key: float(column[index]) for key, column in columns.items()}
        if not is_exact:
            report.put_accuracy("values", "estimated")
    if rows:
        report.put_named("values", rows, output.level, most_printed=_MOST_PRINTED)


def distribution_of(solved: SolvedProblem, subject: Subject) -> tuple[Distribution, bool]:
    """That of each value of a steady unknown with few, and whether it is exact. Collective."""
    view, values = solved.view(subject.name), subject.space.values
    stds = [(x, x.std(of=view, **solved.std_options)) for x in solved.components[1]]
    normals = [bf.Normal(values(x.mean_of(view)), values(std.value)) for x, std in stds]
    posterior = solved.posterior
    found = normals[0] if isinstance(posterior, bf.Posterior) else posterior.mixture(normals)
    return found, all(std.exact for _, std in stds)


def put_in_time(subject: Subject, record: Record, report: Report) -> None:
    """Report the history of each value of an unknown with few, from the record of its series."""
    curves = {key: np.array(record.curves[key]) for key in _COLUMNS if key in record.curves}
    for index, name in enumerate(names_of(subject)):
        columns = {"t": record.times} | {key: each[:, index] for key, each in curves.items()}
        report.summary.setdefault("values", {})[name] = {k: x.tolist() for k, x in columns.items()}
        report.add_rows("values.csv", {"name": np.full(len(record.times), name)} | columns)


def names_of(subject: Subject) -> list[str]:
    """The name of each value in the results. Those of several unknowns start with its name."""
    return [x if x == subject.name else f"{subject.prefix}{x}" for x in map(str, subject.labels)]
