"""The pictures that `solve` draws. Matplotlib is imported only for them, and only on rank 0."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.app.outputs import readings, values
from bayes_fem.app.outputs.formulas import formulas_of, quantities_of
from bayes_fem.app.outputs.subjects import STATE, Subject, state_of, subjects_of, unknowns_of
from bayes_fem.app.reporting.report import Record, Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.fem.manifolds import globe_of
from bayes_fem.io.files import place
from bayes_fem.io.results_folder.writer import file_stem
from bayes_fem.model.likelihoods import Poisson
from bayes_fem.parallel import on_root
from bayes_fem.plot import plot_fields
from bayes_fem.plot.annotations import Annotations, literal
from bayes_fem.plot.fields import checked_sensors, draw_views, write_picture
from bayes_fem.plot.snapshots import MOST_CURVES, views_in_time

_PREDICTION_TITLES = {"mean": "prediction, with the trend", "std": "sd of the prediction"}
# Where the trend cannot be mapped, it is taken off the readings instead.
_DETRENDED_TITLES = {
    "state": "mean, without the trend",
    "state_std": "sd, without the trend",
    "readings": "readings less the trend",
}
_RESIDUAL_TITLES = _DETRENDED_TITLES | {"sample": "residual, sample"}
_OF_UNKNOWN = "mean", "truth", "error", "std", "lower", "upper", "exceedance"
_OF_STATE = "state", "prediction", "data"


def draw(folder: Path, solved: SolvedProblem, report: Report, samples: Sequence[Any]) -> None:
    """Draw a picture for each unknown, for the state and for the checks. Collective.

    The series must have been written, and `samples` are the first few.
    """
    unknowns, state, fields = unknowns_of(solved), state_of(solved), report.fields
    first = unknowns[0]
    quantities: dict[str, Any] = dict.fromkeys(each.name for each in formulas_of(solved))
    quantities |= {each.name: each.zones for each in quantities_of(solved)}
    apart = ("map", *(f"{name}_" for name in quantities))
    if solved.is_one_field and not solved.is_timed and first.space.V == state.space.V:
        own = {name: x for name, x in fields.items() if not name.startswith(apart)}
        _draw_steady(folder / "posterior.png", solved, first, own, samples, STATE)
    else:
        for each in unknowns:
            suffix = "" if each is first else f"_{file_stem(each.name)}"
            _draw_unknown(folder, suffix, solved, each, report, samples)
        if STATE in report.records:
            _draw_snapshots(folder / "state.png", solved, state, report)
        elif solved.file.problem.forward and not solved.is_timed:
            own = {name: x for name, x in fields.items() if _is_of_state(name, unknowns)}
            _draw_steady(folder / "state.png", solved, state, own, (), STATE)
    for name, zones in quantities.items():
        _draw_quantity(folder / f"{name}.png", solved, name, zones, report)
    sets = readings.measured_sets(solved)
    on_root(
        solved.space.comm,
        partial(_draw_checks, folder, solved, sets, report, _labels(solved, first)),
    )


def _draw_quantity(
    path: Path, solved: SolvedProblem, name: str, zones: Mapping[int, str] | None, report: Report
) -> None:
    level, known = solved.output.level, report.summary.get("values", {})
    if (record := report.records.get(name)) is not None:
        _draw_quantity_in_time(path, solved, name, zones, record)
        return
    if zones:
        rows = {x: known[x] for x in zones.values() if "median" in known.get(x, ())}
        if rows:
            _draw_intervals(path, solved, rows, "median", _quantity_notes(solved, name, "median"))
        return
    centre = "median" if f"{name}_median" in report.fields else "map"
    saved = {"mean": centre, "truth": "truth", "lower": "lower", "upper": "upper"}
    named = {key: f"{name}_{each}" for key, each in saved.items()}
    if not (fields := {k: report.fields[x] for k, x in named.items() if x in report.fields}):
        return
    notes = _quantity_notes(solved, name, centre)
    subject = next(x for x in subjects_of(solved) if fields["mean"].function_space == x.space.V)
    points = _marks(solved, subject, subject.name)[0]
    plot_fields(
        path,
        fields,
        points,
        level=level,
        cells=subject.cells,
        labels=notes.labels,
        titles=notes.titles,
        maps_band=True,
        may_be_log=notes.may_be_log,
    )


def _draw_quantity_in_time(
    path: Path, solved: SolvedProblem, name: str, zones: Mapping[int, str] | None, record: Record
) -> None:
    centre = "median" if "median" in record.curves else "map"
    notes = _quantity_notes(solved, name, centre)
    if zones:
        curves = {key: np.array(each)[:, list(zones)] for key, each in record.curves.items()}
        curves["mean"] = curves[centre]
        _draw_histories(path, solved, record.times, curves, list(zones.values()), notes)
        return
    saved = {"mean": centre, "truth": "truth", "std": "std"}
    frames = {
        time: {key: fields[each] for key, each in saved.items() if each in fields}
        for time, fields in record.snapshots.items()
    }
    _draw_frames(path, frames, unknowns_of(solved)[0].cells, notes)


def _quantity_notes(solved: SolvedProblem, name: str, centre: str) -> Annotations:
    """Those for a physical quantity, whose "median" or "map" stands in the place of the mean."""
    label = solved.output.labels.get(name, name.replace("_", " "))
    return Annotations(
        labels=_labels(solved, state_of(solved)) | {"u": label},
        titles={"mean": "posterior median" if centre == "median" else "at the mode"},
        level=solved.output.level,
        may_be_log=not name.endswith("probability"),
    )


def _is_of_state(name: str, unknowns: Sequence[Subject]) -> bool:
    is_of_unknown = any(name in (each.prefix + own for own in _OF_UNKNOWN) for each in unknowns)
    return name.startswith(_OF_STATE) and not is_of_unknown


def _draw_unknown(
    folder: Path,
    suffix: str,
    solved: SolvedProblem,
    unknown: Subject,
    report: Report,
    samples: Sequence[Any],
) -> None:
    path, labels = folder / f"posterior{suffix}.png", _labels(solved, unknown)
    notes = Annotations(labels=labels, titles=_titles(solved), level=solved.output.level)
    if unknown.varies:
        record, names = report.records[unknown.name], values.names_of(unknown)
        if not unknown.labels:
            _draw_snapshots(path, solved, unknown, report)
            path = folder / f"history{suffix}.png"
            names = [f"at {place(record.place)}, where its mean gets largest"]
        curves = {name: np.array(each) for name, each in record.curves.items()}
        _draw_histories(path, solved, record.times, curves, names, notes)
    elif unknown.labels:
        rows = {name: report.summary["values"][name] for name in values.names_of(unknown)}
        _draw_intervals(path, solved, rows, "mean", notes)
    else:
        named = ((name, unknown.prefix + name) for name in _OF_UNKNOWN)
        own = {name: report.fields[saved] for name, saved in named if saved in report.fields}
        _draw_steady(path, solved, unknown, own, list(map(unknown.part_of, samples)), unknown.name)


def _draw_histories(path: Path, solved: SolvedProblem, *arguments: Any) -> None:
    def draw(sheet: Any) -> None:
        from bayes_fem.plot.values import draw_histories

        draw_histories(*arguments, sheet=sheet)  # type: ignore[misc]

    write_picture(path, solved.space.comm, draw)


def _draw_intervals(
    path: Path, solved: SolvedProblem, rows: Mapping[str, Any], centre: str, notes: Annotations
) -> None:
    def draw(sheet: Any) -> None:
        from bayes_fem.plot.values import draw_intervals

        keys = next(iter(rows.values()))
        columns = {key: np.array([row[key] for row in rows.values()]) for key in keys}
        draw_intervals(columns | {"mean": columns[centre]}, list(rows), notes, sheet)

    write_picture(path, solved.space.comm, draw)


def _draw_snapshots(path: Path, solved: SolvedProblem, subject: Subject, report: Report) -> None:
    snapshots, shown = (
        report.records[subject.name].snapshots,
        ["mean", "truth", "std", "exceedance"],
    )
    if subject.space.dimension == 1 and len(snapshots) <= MOST_CURVES:
        shown += ["lower", "upper"]
    frames = {
        time: {name: fields[name] for name in shown if name in fields}
        for time, fields in snapshots.items()
    }
    labels, titles = _labels(solved, subject), _titles(solved)
    if subject.is_state:
        labels, titles = labels | {"u": labels["state"]}, {}
    elif solved.maps_residual_only:
        titles = {"mean": "residual, without the trend", "std": "sd of the residual"}
    points = checked_sensors(subject.space.mesh, _marks(solved, subject, subject.name)[0])[0]
    notes = Annotations(points, None, labels, titles, solved.output.level, solved.output.threshold)
    _draw_frames(path, frames, subject.cells, notes)


def _draw_frames(
    path: Path, frames: Mapping[float, Mapping[str, Any]], cells: NDArray | None, notes: Annotations
) -> None:
    comm = next(iter(frames.values()))["mean"].function_space.mesh.comm
    write_picture(
        path, comm, partial(draw_views, views_in_time(frames, cells, notes.sensors), notes)
    )


def _marks(
    solved: SolvedProblem, subject: Subject, observed: str
) -> tuple[NDArray | None, Any | None]:
    """The sensors to mark on a subject, and their data if those are steady values of `observed`."""
    on_mesh = subject.space.mesh is solved.space.mesh
    sets = [
        each
        for each in solved.data.sets
        if each.kind in ("sensors", "gradients") and (on_mesh or each.reads == subject.name)
    ]
    if not sets:
        return None, None
    first = sets[0]
    are_values = first.kind == "sensors" and first.reads == observed and not first.experiment
    if len(sets) == 1 and are_values and not solved.is_timed:
        return first.data.points, first.data
    return np.unique(np.vstack([each.rows.points for each in sets if each.rows]), axis=0), None


def _titles(solved: SolvedProblem) -> dict[str, str]:
    """The titles that differ from those of a posterior mean and its sd."""
    if not solved.gaussian or solved.gaussian.is_gaussian:
        return {}
    at_mode = {"mean": "posterior mode", "state": "at the mode", "error": "mode − truth"}
    return at_mode | dict.fromkeys(("std", "state_std"), "sd (Laplace)")


def _labels(solved: SolvedProblem, subject: Subject) -> dict[str, str]:
    """What to call a subject, the state and the axes: by `output.labels`, or by the headings."""
    found: dict[str, str] = {}
    for each in reversed(solved.data.sets):
        if each.kind != "sensors" or each.rows is None:
            continue
        roles = each.rows.source.roles
        found |= {axis: roles[axis] for axis in "xyzt" if axis in roles}
        if (heading := roles.get("value", "value")).lower() != "value":
            if (likelihood := each.data.likelihood).is_discrete:
                heading = (
                    f"log {'rate' if isinstance(likelihood, Poisson) else 'odds'} of {heading}"
                )
            found[each.reads] = heading
    found |= solved.output.labels
    if not solved.file.problem.forward:
        own = solved.output.labels.get("u") or found.get(STATE) or found.get("u", "u")
        return found | {"u": own, STATE: own}
    unknown = "source" if solved.is_plain else subject.name
    return {STATE: STATE} | found | {"u": found.get(subject.name, unknown)}


def _draw_steady(
    path: Path,
    solved: SolvedProblem,
    subject: Subject,
    fields: Mapping[str, fem.Function],
    samples: Sequence[fem.Function],
    observed: str,
) -> None:
    """Draw fields on the space of `subject`, with the readings of the field `observed`."""
    problem, titles = solved.file.problem, _titles(solved)
    points, sensors = _marks(solved, subject, observed)
    measured = None if sensors is None else sensors.values
    if sensors is not None and sensors.likelihood.is_discrete:
        measured = sensors.likelihood.first_guess(measured)
        titles["readings"] = "transformed counts"
    # Without a forward operator, the state and the prediction would only repeat the mean.
    hidden: tuple[str, ...] = () if problem.forward or subject.is_state else ("state", "prediction")
    if solved.prediction:
        hidden += ("state", "residual")
        titles |= _PREDICTION_TITLES if solved.predicts else {}
    elif sensors is not None and sensors.covariates is not None:
        measured = measured - sensors.covariates @ solved.posterior.coefficients.mean
        hidden += ("truth",) * solved.predicts
        titles |= _RESIDUAL_TITLES if solved.predicts else _DETRENDED_TITLES
    if solved.predicts and "std" not in fields and "state_std" in fields:
        fields = {name.removeprefix("state_"): field for name, field in fields.items()}
    names = sorted(fields, key=lambda name: not name.startswith("prediction"))
    plot_fields(
        path,
        {n: fields[n] for n in names if not n.startswith(hidden) and not n.endswith("_error")},
        points,
        measured,
        samples=samples,
        level=solved.output.level,
        threshold=solved.output.threshold,
        cells=subject.cells,
        labels=_labels(solved, subject),
        titles=titles,
    )


def _draw_checks(
    folder: Path,
    solved: SolvedProblem,
    sets: Sequence[readings.Measured],
    report: Report,
    labels: Mapping[str, str],
) -> None:
    from bayes_fem.plot import figures, sensors
    from bayes_fem.plot import readings as drawing

    globe = globe_of(solved.space.mesh)
    for stem, each in {each.stem: each for each in sets}.items():
        own = {axis: labels[axis] for axis in "xyt" if axis in labels}
        if each.given.kind == "sensors" and not each.given.data.likelihood.is_discrete:
            variable = labels.get(each.given.reads, STATE)
            own |= {} if variable in (STATE, "u") else {"reading": f"reading of {variable}"}
        if readings.has_details(solved):
            figure = drawing.residuals(report.tables[f"{stem}.csv"], each.given.name, globe)
            figures.save_png(_relabelled(figure, own), folder / f"{stem}.png")
        name = readings.loo_stem(each, sets)
        if columns := report.tables.get(f"{name}.csv"):
            points, label = drawing.places(columns)
            figure = sensors.leave_one_out(points, columns, None if label else globe)
            if label:
                figure.axes[2].set_xlabel(label)
            figures.save_png(_relabelled(figure, own), folder / f"{name}.png")
    if report.densities:
        figures.save_png(sensors.densities(report.densities), folder / "hyperparameters.png")


def _relabelled(figure: Any, labels: Mapping[str, str]) -> Any:
    """The figure, with the user's names in place of some labels of its axes."""
    for label in (axis.label for panel in figure.axes for axis in (panel.xaxis, panel.yaxis)):
        if label.get_text() in labels:
            label.set_text(literal(labels[label.get_text()]))
    return figure
