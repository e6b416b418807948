"""The time series that `solve` reports, and the error of the discretisation in time.

A frame is computed only when it is written, and only a few are kept for the pictures.
"""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem import transient
from bayes_fem.app.building.coefficients import coefficient
from bayes_fem.app.outputs import maps, physical, values
from bayes_fem.app.outputs.formulas import quantities_of
from bayes_fem.app.outputs.subjects import Subject, subjects_of
from bayes_fem.app.reporting.report import Record, Report, estimated_fields
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ConvergenceError, ModelWarning
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.io.results_folder.writer import Frames
from bayes_fem.learning.distributions import Mixture
from bayes_fem.posterior.sampled_variance import draws_for
from bayes_fem.stopwatch import Stages
from bayes_fem.transient.model import StateAt

_log = logging.getLogger(__name__)


class Moments(NamedTuple):
    """The mean of a field at one time, its sd if that is asked for, and those with the trend."""

    mean: fem.Function
    std: bf.Estimate[fem.Function] | None
    prediction: "Moments | None" = None


# By dimension, how many frames are kept for a picture. Those of a curve make a map in x and t.
_SNAPSHOTS = {1: 200, 2: 4, 3: 4}
# Past these shares of the noise sd, the two errors in time are worth a warning.
_COARSE_SOLUTION, _COARSE_KNOTS = 0.2, 0.5
# A looser tolerance would take too few random draws to estimate their own error.
_LOOSEST_RTOL = 0.2


def add_series(solved: SolvedProblem, report: Report, stage: Stages) -> None:
    """Add a series for each unknown that varies in time, and one for the state. Collective."""
    for subject in subjects_of(solved):
        # Without a forward model the state would repeat u.
        if subject.varies and (solved.file.problem.forward or not subject.is_state):
            name = subject.name if subject.prefix else "u"
            report.series[name] = _timed(_frames(solved, subject, report), stage)


def time_error(solved: SolvedProblem, report: Report) -> None:
    """Report the errors that the discretisation in time causes in the readings. Collective."""
    if not solved.file.problem.mesh.estimate_error:
        return
    _log.info("estimating the error in time")
    try:
        error = transient.time_error(solved.representative, seed=solved.seed)
    except ConvergenceError as cause:
        warnings.warn(f"the error in time is unknown, since {cause}", ModelWarning, 1)
        return
    report.put("time_error", {"solution": error.solution, "knots": error.knots})
    report.put_accuracy("time_error", "estimated")
    parts = []
    if solved.file.problem.forward:
        parts.append(f"{error.solution:.2g} from solving the equation")
    if any(each.varies for each in solved.unknowns.values()):
        parts.append(f"{error.knots:.2g} from the knots of the prior")
    report.lines.append(f"Error in time, over the sd of the noise: {', and '.join(parts)}.")
    if error.solution > _COARSE_SOLUTION:
        warnings.warn(
            f"solving the equation in time errs by {error.solution:.2g} sd of the noise, so the "
            "intervals may be too narrow; lower forward.time_tolerance",
            ModelWarning,
            stacklevel=1,
        )
    if error.knots > _COARSE_KNOTS:
        warnings.warn(
            f"the unknown is linear in time between knots, which misses {error.knots:.2g} sd of "
            "the noise in the readings, so the intervals may be too narrow; raise prior.time_steps",
            ModelWarning,
            stacklevel=1,
        )


def _timed(frames: Frames, stage: Stages) -> Frames:
    """The frames, whose computation counts as a stage of its own and not as writing."""
    remaining = iter(frames)
    while True:
        with stage("series"):
            frame = next(remaining, None)
        if frame is None:
            return
        yield frame


def _frames(solved: SolvedProblem, subject: Subject, report: Report) -> Frames:
    """The frames of a subject. Its entries of the report are complete once they have run out."""
    knots = np.empty(0) if subject.is_state else solved.knots
    times = knots if len(knots) and solved.output.times is None else solved.times
    has_knots = bool(np.isin(times, knots).all())
    _log.info("computing %s at %d time(s)", subject.title, len(times))
    record = report.records[subject.name] = Record(np.asarray(times, float))
    # A first frame at t = 0 often shows only what was given.
    kept = _SNAPSHOTS[subject.space.dimension] * (solved.output.plots and not subject.labels)
    first = (
        0 if len(times) <= kept or subject.space.dimension == 1 else len(times) // (2 * kept or 1)
    )
    shown = set(np.linspace(first, len(times) - 1, kept).round().astype(int).tolist())
    node = None if subject.is_state or subject.labels else _peak(solved, subject, times, record)
    prefix = "residual_" if solved.maps_residual_only else subject.prefix
    largest, std = np.zeros(2), None
    quantities = [
        x for x in quantities_of(solved) if x.subject.name == subject.name and not subject.is_state
    ]
    for index, (mean, std, prediction) in enumerate(_moments(solved, subject, times, has_knots)):
        time = float(times[index])
        fields = _fields(solved, subject, time, mean, std)
        if std is not None:
            largest = np.maximum(largest, maps.largest_std(subject, std))
        if index in shown:
            record.snapshots[time] = fields
        if not subject.is_state:
            _extend_curves(record, subject, fields, node)
        named = {subject.mean_name if n == "mean" else prefix + n: x for n, x in fields.items()}
        if prediction is not None:
            named["prediction"] = prediction.mean
            named |= estimated_fields("prediction_std", prediction.std) if prediction.std else {}
        for quantity in quantities:
            own: dict[str, fem.Function] = {}
            for name, found in physical.fields_of(solved, quantity, time):
                named |= estimated_fields(name, found)
                own[name.removeprefix(f"{quantity.name}_")] = named[name]
            if own:
                kept_of = report.records.setdefault(quantity.name, Record(record.times))
                kept_of.snapshots |= {time: own} if index in shown else {}
                _extend_curves(kept_of, subject, own, node)
        if solved.maps_residual_only:
            del named["mean"]
        if solved.predicts:
            named["residual"] = subject.part_of(solved.posterior.mean, time)
        yield time, named
    if std is not None:
        maps.put_largest_std(solved, report, subject, f"{prefix}std", largest.tolist(), std.exact)
        report.put_accuracy(f"{prefix}std", "exact" if std.exact else "estimated")
    if subject.labels:
        values.put_in_time(dict(enumerate(values.names_of(subject))), record, report)
    for quantity in quantities:
        if quantity.zones and quantity.name in report.records:
            values.put_in_time(quantity.zones, report.records[quantity.name], report)


def _extend_curves(
    record: Record,
    subject: Subject,
    fields: Mapping[str, fem.Function],
    node: tuple[int, int] | None,
) -> None:
    for name, field in fields.items():
        found = subject.space.values(field) if node is None else _at_node(field, *node)
        record.curves.setdefault(name, []).append(found)


def _fields(
    solved: SolvedProblem,
    subject: Subject,
    time: float,
    mean: fem.Function,
    std: bf.Estimate[fem.Function] | None,
) -> dict[str, fem.Function]:
    """The fields of one frame, by their names without a prefix."""
    fields, output, arrays = {"mean": mean}, solved.output, {}
    is_unknown = not (subject.is_state or solved.maps_residual_only)
    if is_unknown and solved.data.truth is not None:
        fields["truth"] = subject.part_of(solved.data.truth, time)
        arrays["error"] = mean.x.array - fields["truth"].x.array
    if std is not None:
        fields |= {"std": std.value} | ({} if std.exact else {"std_error": std.error})
    if solved.sampled and not subject.is_state:
        then, view = solved.mapped_at(time), solved.view(subject.name, time)
        fields["mean_error"] = then.mean_error(of=view)
        if std is not None:
            fields["lower"], fields["upper"] = (x.value for x in then.band(output.level, of=view))
        if std is not None and is_unknown and output.threshold is not None:
            fields["exceedance"] = then.exceedance(output.threshold, of=view).value
    if std is not None and solved.gaussian:
        normal = bf.Normal(mean.x.array, std.value.x.array)
        arrays["lower"], arrays["upper"] = normal.interval(output.level)
        if is_unknown and output.threshold is not None:
            arrays["exceedance"] = normal.exceedance(output.threshold)
    return fields | {name: _like(mean, array) for name, array in arrays.items()}


def _moments(
    solved: SolvedProblem, subject: Subject, times: NDArray, has_knots: bool
) -> Iterator[Moments]:
    posterior, options = solved.mapped, solved.std_options
    with_std = subject.std_key in solved.output.compute or bool(subject.labels)
    if has_knots:
        std = posterior.std(**options) if with_std else None
        for time in times:
            then = partial(subject.part_of, time=time)
            yield Moments(
                then(posterior.mean),
                std and replace(std, value=then(std.value), error=then(std.error)),
            )
    elif isinstance(view := solved.view(subject.name, float(times[0])), StateAt):
        yield from (_sampled_states if solved.sampled else _states)(
            solved, view.model, times, with_std
        )
    else:
        for time in times:
            then, view = solved.mapped_at(float(time)), solved.view(subject.name, float(time))
            std = then.std(of=view, **options) if with_std else None
            yield Moments(subject.part_of(posterior.mean, time), std)


def _states(solved: SolvedProblem, model: Any, times: NDArray, with_std: bool) -> Iterator[Moments]:
    """Those of an equation in time, which is solved once for all the frames."""
    rtol, streams = solved.output.rtol.std, []
    weights, components = solved.components
    terms = solved.point_inputs.trend_terms
    covariates = [coefficient(x.text, solved.space, timed=True) for x in terms or ()]
    is_sampled = solved.posterior.space.size > draws_for(rtol)
    for index, (weight, part) in enumerate(zip(weights, components, strict=True)):
        # Independent errors average out, so a light component needs few draws.
        own = min(rtol / math.sqrt(weight), max(rtol, _LOOSEST_RTOL)) if is_sampled else rtol
        seed = solved.seed * len(weights) + index
        streams.append(
            transient.series(
                part, times, of=model, with_std=with_std, rtol=own, seed=seed, covariates=covariates
            )
        )
    for frames in zip(*streams, strict=True):
        predictions = [each.prediction for each in frames if each.prediction]
        yield _mixed(weights, frames)._replace(
            prediction=_mixed(weights, predictions) if predictions else None
        )


def _sampled_states(
    solved: SolvedProblem, model: Any, times: NDArray, with_std: bool
) -> Iterator[Moments]:
    """The same from some draws of the chains, for each of which the equation is solved once."""
    space, options = model.space.whole, solved.representative.problem.options
    count = min(draws_for(solved.output.rtol.std), solved.file.problem.inference.effective_draws)
    count = min(count, int(solved.posterior.diagnostics.effective_draws))
    mean, squares = np.zeros((2, len(times), len(space.root_volumes)))
    for index, u in enumerate(solved.posterior.sample(count, solved.seed), 1):
        tangent = model.linearised(u, options)
        states = np.array(
            [space.vector(tangent.at(t).state(u, options), "the state") for t in times]
        )
        squares += (states - mean) ** 2 * (index - 1) / index
        mean += (states - mean) / index
    for own, sd in zip(mean, np.sqrt(squares / (count - 1)), strict=True):
        error = space.function(sd / math.sqrt(2 * count), "")
        yield Moments(
            space.function(own, ""),
            bf.Estimate(space.function(sd, ""), error, False) if with_std else None,
        )


def _mixed(weights: NDArray, frames: Sequence[transient.Frame]) -> Moments:
    if len(frames) == 1:
        return Moments(frames[0].mean, frames[0].std)
    means = np.column_stack([frame.mean.x.array for frame in frames])
    mean, stds = _like(frames[0].mean, means @ weights), [x.std for x in frames if x.std]
    if not stds:
        return Moments(mean, None)
    sds = np.column_stack([std.value.x.array for std in stds])
    errors = np.column_stack([std.error.x.array for std in stds])
    sd = Mixture(weights, bf.Normal(means, sds)).sd
    error = np.linalg.norm(sds * errors * weights, axis=1) / np.where(sd > 0, sd, 1)
    return Moments(
        mean, bf.Estimate(_like(mean, sd), _like(mean, error), all(x.exact for x in stds))
    )


def _peak(
    solved: SolvedProblem, subject: Subject, times: NDArray, record: Record
) -> tuple[int, int]:
    """The rank and the index of the node where the mean gets largest. `record` gets its place."""
    V, comm = subject.space.V, subject.space.comm
    nodes = np.unique(V.dofmap.list[slice(None) if subject.cells is None else subject.cells])
    sizes = np.zeros(len(nodes))
    for time in times:
        sizes = np.maximum(sizes, np.abs(subject.part_of(solved.mapped.mean, time).x.array[nodes]))
    best = (float(sizes.max()), comm.rank, int(nodes[sizes.argmax()])) if len(nodes) else (-1, 0, 0)
    _, rank, node = comm.allreduce(best, op=MPI.MAX)
    places = user_coordinates(V.mesh, V.tabulate_dof_coordinates().T).T
    width = solved.point_inputs.dimension
    record.place = comm.bcast(places[node, :width] if comm.rank == rank else None, rank)
    return rank, node


def _at_node(field: fem.Function, rank: int, node: int) -> NDArray:
    return field.function_space.mesh.comm.bcast(field.x.array[node : node + 1].copy(), rank)


def _like(field: fem.Function, array: NDArray) -> fem.Function:
    made = fem.Function(field.function_space)
    made.x.array[:] = array
    return made
