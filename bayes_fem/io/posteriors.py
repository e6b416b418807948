"""Writing a prior or a posterior as a results folder, for its method `save`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from bayes_fem.errors import InputError
from bayes_fem.io.results import coordinate_columns, write_columns, writing_results
from bayes_fem.io.results_folder.parts import Splitter
from bayes_fem.io.results_folder.writer import frames_of
from bayes_fem.model.types import Field
from bayes_fem.parallel import on_root
from bayes_fem.plot.functions import Varying
from bayes_fem.plot.sine_grid import SineGrid, description_of
from bayes_fem.posterior.field_summary import FieldSummary, Request

NORMAL_KINDS = "prior", "exact", "laplace"
"""The kinds of distribution whose mean and sd fix all else, unless they are transformed."""


def saved_name(of: str, statistic: str) -> str:
    """The name in a results folder of a statistic of "u" or of the "state"."""
    return statistic if of == "u" else of if statistic == "mean" else f"{of}_{statistic}"


def save_summaries(summaries: Sequence[FieldSummary], folder: str | PathLike[str]) -> None:
    """Write the fields, the samples of the first, the sensors and a picture. Collective."""
    # It loads Matplotlib, which opening a saved posterior does not need.
    from bayes_fem.plot.posteriors import plot_summaries

    if not isinstance(folder, str | PathLike):
        raise InputError(f"the folder must be a path, not {type(folder).__name__}")
    named = {"u" if each.is_unknown else "state": each for each in summaries}
    if len(named) < len(summaries):
        raise InputError("a folder holds u and one other field: save further ones in their own")
    first = summaries[0]
    grid = SineGrid(first.space, True) if description_of(first.space) else None
    as_function: Callable[[Field], Field] = grid or (lambda field: field)
    fields: dict[str, Field] = {}
    series, accuracy = {}, {}
    for of, summary in named.items():
        own, sd = _fields_of(of, summary), saved_name(of, "std")
        exact = "approximated" if summary.kind == "laplace" else "exact"
        accuracy[sd] = "estimated" if f"{sd}_error" in own else exact
        if of == "state" and isinstance(own[of], Varying):
            series[of] = frames_of(own)
        else:
            fields |= own
    if "state" not in named and (state := _steady_state(first)) is not None:
        fields["state"] = state
    fields = {name: as_function(each) for name, each in fields.items()}
    read = next((each for each in summaries if each.readings is not None), first)
    record: dict[str, Any] = {
        "posterior": {
            "kind": first.kind,
            "description": first.description,
            "level": first.level,
            "parts": _parts(fields),
            "saved": {of: _entry(each) for of, each in named.items()},
            **({"sine_basis": sines} if (sines := description_of(first.space)) else {}),
        },
        "accuracy": accuracy,
        **({} if first.is_unknown else {"samples_of": "state"}),
    }
    samples = map(as_function, first.samples(first.request.samples or 0))
    with writing_results(folder, fields, record, samples, series=series) as staging:
        for each in summaries:
            each.request = replace(each.request, samples=None)
        plot_summaries(summaries, staging / "posterior.png")
        if read.sensors is not None:
            columns = coordinate_columns(read.sensors)
            columns |= {} if read.readings is None else {"value": read.readings}
            on_root(first.comm, partial(write_columns, staging / "sensors.csv", columns))


def _fields_of(of: str, summary: FieldSummary) -> dict[str, Field]:
    statistics = ["mean", "std", "lower", "upper"]
    statistics += ["median"] * (summary.is_transformed or summary.kind not in NORMAL_KINDS)
    statistics += ["exceedance"] * (summary.request.threshold is not None)
    found = {}
    for statistic in filter(summary.has, statistics):
        found[name := saved_name(of, statistic)] = summary.field(statistic)
        if (error := summary.error(statistic)) is not None:
            found[f"{name}_error"] = error
    return found


def _steady_state(summary: FieldSummary) -> Field | None:
    """The mean of the problem's state, if it is one field and not u itself."""
    if not summary.has_own_state:
        return None
    return summary.distribution.summarised(Request("state")).field("mean")


def _parts(fields: Mapping[str, Field]) -> list[str]:
    """The prefixes under which the parts of joint and mixed fields are saved."""
    splitter = Splitter()
    parts = (splitter.parts(fields[name], name) for name in ("mean", "state") if name in fields)
    return list(dict.fromkeys(key[:-1] for key, _ in itertools.chain(*parts) if key))


def _entry(summary: FieldSummary) -> dict[str, Any]:
    name = summary.request.name
    return {
        "name": {str(key): x for key, x in name.items()} if isinstance(name, Mapping) else name,
        "transform": summary.transform_name,
        "threshold": None if (given := summary.request.threshold) is None else float(given),
        "is_read": summary.readings is not None,
        "lacks_trend": summary.lacks_trend,
    }
