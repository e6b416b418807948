"""Choose where to put the next sensors."""

import argparse
import logging
import warnings
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem import learning
from bayes_fem.app.building.candidates import evenly_spaced_points
from bayes_fem.app.building.likelihoods import error_keywords
from bayes_fem.app.building.point_inputs import PointInputs, TargetPoints
from bayes_fem.app.building.probes import sensors_at
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.outputs.fitted import put_fit
from bayes_fem.app.outputs.inference import LAPLACE
from bayes_fem.app.problem_file.keys import DesignSpec
from bayes_fem.app.problem_file.nonlinear_rules import linear_functionals
from bayes_fem.app.problem_file.reader import ProblemFile, read_problem_file
from bayes_fem.app.reporting import tables
from bayes_fem.app.reporting.console import open_console
from bayes_fem.app.reporting.inputs import put_inputs
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.hyperparameters import ConditioningInputs
from bayes_fem.app.solving.preparation import prepare
from bayes_fem.app.solving.prepared import PreparedProblem
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.results import coordinate_columns, write_columns
from bayes_fem.io.results_folder.publishing import publishing
from bayes_fem.io.versions import versions
from bayes_fem.parallel import on_root
from bayes_fem.plot.fields import silhouette

_log = logging.getLogger(__name__)

_MOST_SENSORS = 1000
# So small a share of the variance is the rounding error of a solve.
_NO_GAIN = 1e-14
_USUAL_CANDIDATES, _CANDIDATES_PER_SENSOR = 800, 5
# In an equation in time each place is a candidate at many times, and costs a solution in time.
_USUAL_PLACES_IN_TIME = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem design`."""
    shared.add_problem(parser)
    parser.add_argument("--add", type=int, required=True, metavar="K", help="how many sensors")
    parser.add_argument(
        "--candidates",
        type=Path,
        metavar="FILE",
        help="a table of the possible places; by default they are spread over the mesh",
    )
    parser.add_argument(
        "--goal",
        metavar="NAME",
        help="reduce the variance of this entry of output.functionals, not the total variance of u",
    )
    shared.add_output(parser)


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Choose the new sensors, save them in `arguments.out` and print them. Collective."""
    file = read_problem_file(arguments.problem, comm, DesignSpec)
    _check(file, arguments)

    @cache
    def listed(point_inputs: PointInputs) -> list[TargetPoints]:
        path = arguments.candidates
        return [point_inputs.candidates(path)] if path else []

    def further_points(point_inputs: PointInputs, tagged: TaggedMesh | None) -> list[NDArray]:
        points = [
            each.points if each.ends is None else np.vstack(np.hsplit(each.ends, 2))
            for each in listed(point_inputs)
        ]
        if tagged is None or not file.problem.is_mesh_free:
            return points
        counts = {_USUAL_CANDIDATES, _candidate_count(arguments.add)}
        return points + [evenly_spaced_points(tagged.mesh, None, count) for count in sorted(counts)]

    with open_console(comm, arguments.verbose) as console, exclusive_form_cache(comm):
        if file.problem.hyperprior:
            caveat = "design takes the values with the highest evidence, without [hyperprior]"
            warnings.warn(caveat, ModelWarning, stacklevel=1)
            file = replace(file, problem=file.problem.model_copy(update={"hyperprior": None}))
        prepared, fit = prepare(file, comm, console, further_points)
        (places,) = listed(prepared.point_inputs) or [_default_candidates(prepared, arguments.add)]
        title, goal = _goal(prepared, places, arguments.goal)
        with prepared.explaining_failure():
            design = _design(
                prepared, ConditioningInputs.of(prepared, fit), places, arguments.add, goal
            )
        if file.problem.nonlinear_terms and design.gains.sum() <= _NO_GAIN * design.variance.value:
            raise InputError(
                f"{prepared.file.path}: forward: the readings do not change with "
                f"{' or '.join(prepared.unknowns)} at the prior mean, so they can say nothing of "
                "it: give a source, an initial state or walls that make the state vary"
            )
        report = _build_report(prepared, fit, places, design, title)
        with publishing(arguments.out, report.summary, comm) as staging:
            for name, columns in report.tables.items():
                on_root(comm, partial(write_columns, staging / name, columns))
            if prepared.output.plots:
                _plot(staging / "design.png", prepared, places, design, title)
            report.summary.update(warnings=console.caveats(), seconds={"total": console.seconds})
    print(*report.lines, f"Results are in {arguments.out.resolve()}", sep="\n")


def _check(file: ProblemFile, arguments: argparse.Namespace) -> None:
    if not 1 <= arguments.add <= _MOST_SENSORS:
        raise InputError(f"--add must be from 1 to {_MOST_SENSORS:,}, not {arguments.add}")
    names, asked = list(linear_functionals(file.problem)), file.problem.output.functionals
    if arguments.goal is not None and arguments.goal not in names:
        raise InputError(
            f"--goal {arguments.goal!r} is not in the [output.functionals] of {file.path}"
            + " as an integral of an unknown or the state" * (names != list(asked))
            + (f", which has {', '.join(map(repr, names))}" if names else "")
        )


def _candidate_count(added: int) -> int:
    return max(_USUAL_CANDIDATES, _CANDIDATES_PER_SENSOR * added)


def _default_candidates(prepared: PreparedProblem, added: int) -> TargetPoints:
    is_transient = prepared.file.problem.is_transient
    count = max(_USUAL_PLACES_IN_TIME, added) if is_transient else _candidate_count(added)
    points = evenly_spaced_points(prepared.space.mesh, prepared.cells_of_interest, count)
    with prepared.file.blaming("--candidates"):
        return prepared.point_inputs.targets_at(points, lambda i: f"candidate {i + 1}")


def _goal(
    prepared: PreparedProblem, places: TargetPoints, name: str | None
) -> tuple[str, dict[str, Any]]:
    """Return the variance to be reduced: its title, and the arguments for `learning.design`."""
    for functional in prepared.functionals:
        if functional.name == name:
            with prepared.file.blaming(functional.key):
                form = functional.form(functional.V)
            goal = {"functional": form, "of": functional.of}
            if not prepared.predicts:
                return f"variance of {name}", goal
            if (fields := prepared.covariate_fields) is None:
                return f"variance of {name} without the trend", goal
            return f"variance of {name}", goal | {"of": "state", "covariates": fields}
    predicts, name = prepared.predicts, " and ".join(prepared.unknowns)
    is_field = [each.kind for each in prepared.unknowns.values()] == ["field"]
    if not (predicts or (prepared.has_padding and is_field) or prepared.file.problem.is_mesh_free):
        if prepared.is_joint:
            caveat = f"the variances of {name} are added, whatever their units; give a --goal"
            warnings.warn(caveat, ModelWarning, stacklevel=1)
        return f"total variance of {name}", {}
    if not predicts or prepared.point_inputs.trend_fields is not None:
        points = evenly_spaced_points(
            prepared.space.mesh, prepared.cells_of_interest, _USUAL_CANDIDATES
        )
        places = TargetPoints(points, str)
        if predicts or prepared.file.problem.varies(name):
            places = prepared.point_inputs.targets_at(points, str)
    quantity, covariates = ("state", places.covariates) if predicts else (name, None)
    over = _sensors(prepared, quantity, places, covariates=covariates)
    title = "mean variance of the prediction" if predicts else f"mean variance of {name}"
    return title, {"over": over, "of": over.of}


def _sensors(prepared: PreparedProblem, name: str, places: TargetPoints, **keywords: Any) -> Any:
    rows = np.arange(len(places.points))
    return sensors_at(prepared.model, prepared.problem.prior, name, places, rows, **keywords)


def _design(
    prepared: PreparedProblem,
    conditioning: ConditioningInputs,
    places: TargetPoints,
    count: int,
    goal: dict[str, Any],
) -> learning.Design:
    errors = _errors(prepared, conditioning, places)
    _log.info("choosing %d of %s candidates", count, f"{len(places.points):,}")
    if places.ends is None:
        candidates = _sensors(prepared, "state", places, covariates=places.covariates, **errors)
    else:
        candidates = _rays(prepared, places, errors)
    design = learning.design(
        conditioning.problem,
        candidates,
        count,
        data=conditioning.data,
        n=conditioning.n,
        tau=conditioning.tau,
        **goal,
    )
    return (
        design
        if isinstance(candidates, bf.Sensors)
        else replace(design, points=places.points[design.indices])
    )


def _rays(prepared: PreparedProblem, places: TargetPoints, errors: dict[str, Any]) -> Any:
    assert places.ends is not None
    space = prepared.model.space_of("state")
    given: dict[str, Any] = errors | {"labels": places.label, "of": prepared.view("state")}
    starts, ends = np.hsplit(places.ends, 2)
    if places.times is None:
        return bf.Rays(space, starts, ends, **given)
    _, firsts, sites = np.unique(places.ends, True, True, axis=0)
    steady = bf.Rays(
        space, starts[firsts], ends[firsts], labels=lambda i: places.label(int(firsts[i]))
    )
    return bf.TimeSensors.repeating(steady, places.times, sites=sites.ravel(), **given)


def _errors(
    prepared: PreparedProblem, conditioning: ConditioningInputs, places: TargetPoints
) -> dict[str, Any]:
    """Those of the candidates, as keywords: their own, or the median of data that are like them."""
    kind, sets = "sensors" if places.ends is None else "rays", prepared.data.sets
    keys = prepared.file.problem.likelihood_of_new(kind)
    if not sets or places.sd is not None or places.sizes is not None:
        return error_keywords(keys, places.sd, places.sizes)
    found: Any = conditioning.data if len(sets) > 1 else [conditioning.data]
    alike = [
        data
        for each, data in zip(sets, found, strict=True)
        if (each.kind, each.reads) == (kind, "state")
    ]
    if not (alike or keys.size_key):
        cause = "are a field" if sets[0].kind == "field" else f"have no {kind} of the state"
        raise InputError(f"the data {cause}, so --candidates must give the new {kind} a column sd")
    # Without a noise level of their own, they have that of the precision n.
    known: list[Any] = [getattr(each.likelihood, keys.size_key or "scale", None) for each in alike]
    known = [each for each in known if each is not None]
    usual = (
        float(
            np.quantile(np.concatenate(known), 0.5, method="lower" if keys.size_key else "linear")
        )
        if known
        else None
    )
    return error_keywords(keys, usual, usual)


def _columns(places: TargetPoints, points: NDArray, rows: NDArray | slice) -> dict[str, Any]:
    """The columns that say which candidates these are, given their `points`."""
    columns: dict[str, Any] = dict(coordinate_columns(points))
    if places.ends is not None:
        ends = enumerate(np.hsplit(places.ends[rows], 2), 1)
        columns = {
            f"{axis}{i}": x for i, end in ends for axis, x in coordinate_columns(end).items()
        }
    return columns | ({} if places.times is None else {"t": places.times[rows]})


def _build_report(
    prepared: PreparedProblem,
    fit: learning.Fit | None,
    places: TargetPoints,
    design: learning.Design,
    goal: str,
) -> Report:
    report, space, before = Report(), prepared.space, float(design.variance.value)
    report.summary |= prepared.file.description()
    report.summary.update(dofs=space.dofs, ranks=space.comm.size, versions=versions())
    put_inputs(prepared.file, report)
    put_fit(fit, report, names=prepared.data.noise_names)
    problem = prepared.file.problem
    kind = "sensors" if places.ends is None else "rays"
    if not problem.is_gaussian or problem.likelihood_of_new(kind).likelihood != "gaussian":
        where = "the mode" if prepared.data.sets else "the prior mean"
        report.exactly, report.is_approximated = f"by {LAPLACE} at {where}", True
        report.put("inference", {"method": "laplace", "description": f"variances {report.exactly}"})
        report.lines.append(
            f"The posterior is not Gaussian, so its variances are {report.exactly}."
        )
    report.summary["design"] = {
        "goal": goal,
        "candidates": len(places.points),
        "points": design.points.tolist(),
        "gains": design.gains.tolist(),
        "remaining": design.remaining.tolist(),
    }
    if places.times is not None:
        report.summary["design"]["times"] = places.times[design.indices].tolist()
    columns = _columns(places, design.points, design.indices)
    report.put_number("design.variance", design.variance)
    chosen = report.tables["design.csv"] = {
        "order": np.arange(1, len(design.points) + 1),
        **columns,
        "gain": design.gains,
        "remaining": design.remaining,
    }
    report.tables["candidates.csv"] = _columns(places, places.points, slice(None)) | {
        "first_gain": design.first_gains,
        "last_gain": design.last_gains,
    }
    # Map coordinates need more digits than the other columns.
    shown = chosen | {a: [f"{x:.7g}" for x in v] for a, v in columns.items()}
    rows = [dict(zip(shown, row, strict=True)) for row in zip(*shown.values(), strict=True)]
    report.lines += [
        tables.text(rows),
        f"These lower the {goal} from {before:.4g} to {design.remaining[-1]:.4g}, "
        f"by {design.gains.sum() / before:.1%}.",
    ]
    return report


def _plot(
    path: Path, prepared: PreparedProblem, places: TargetPoints, design: learning.Design, goal: str
) -> None:
    domain = silhouette(prepared.space.V, prepared.cells_of_interest)
    sites = prepared.point_inputs.sites
    existing = None if sites is None else sites.points

    def draw() -> None:
        from bayes_fem.plot import figures, sensors

        figure = sensors.design_map(design, places.points, existing, domain, goal)
        figures.save_png(figure, path)

    on_root(prepared.space.comm, draw)
