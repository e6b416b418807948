"""The steady fields that `solve` reports. Each step adds what the problem file asks for."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.app.outputs.subjects import STATE, Subject, state_of, subjects_of, unknowns_of
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.evaluation import Quadrature
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.posterior.estimate import Estimate


def means(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior means of u and the state, and any prediction or residual. Collective."""
    posterior, prediction = solved.posterior, solved.prediction
    if solved.maps_residual_only:
        _explain_residual(solved, report)
    else:
        for each in _steady(unknowns_of(solved)):
            report.fields[each.mean_name] = each.part_of(solved.mapped.mean)
        if not solved.is_timed:
            report.fields[STATE] = solved.mapped.mean if solved.predicts else solved.state
        for each in _steady(subjects_of(solved)) if solved.sampled else ():
            if each.is_state and not solved.file.problem.forward:
                error = report.fields["mean_error"]
            else:
                error = solved.mapped.mean_error(of=solved.view(each.name))
            report.put_field(each.mean_name, Estimate(report.fields[each.mean_name], error, False))
        for each in () if solved.file.problem.is_gaussian else _steady(unknowns_of(solved)):
            report.fields[f"{each.prefix}map"] = each.part_of(solved.at_mode.mapped.mean).copy()
    for each in unknowns_of(solved):
        norm = _norm(solved, replace(each, cells=None), solved.mapped.mean)
        report.summary[solved.key(f"{each.prefix}mean_l2_norm")] = norm
    if prediction and not solved.is_timed:
        report.fields["prediction"] = prediction.mean
    if solved.predicts and not solved.is_timed:
        report.fields["residual"] = posterior.mean


def _explain_residual(solved: SolvedProblem, report: Report) -> None:
    """Say what is missing where the trend cannot be mapped, and warn if it was asked for."""
    output = solved.output
    cause = "the trend is not known everywhere, so the maps show only the residual about it"
    remedy = "output.points, as a table with the trend's columns, get the full prediction"
    report.lines.append(f"{cause.capitalize()}; {remedy}.")
    effects = {
        "the probability of exceeding the threshold is not mapped": output.threshold is not None,
        "the functionals are those of the residual": output.functionals,
        "the samples are those of the residual": output.samples,
        "the trace is that of the residual": "trace" in output.compute,
        "the mean is not compared with the truth": solved.data.truth is not None,
    }
    if applying := [effect for effect, applies in effects.items() if applies]:
        warnings.warn(f"{cause}, and {', and '.join(applying)}; {remedy}", ModelWarning, 1)


def truth(solved: SolvedProblem, report: Report) -> None:
    """Report the true field of simulated data, and the mean's L² error. Collective."""
    if (true := solved.data.truth) is None:
        return
    error = solved.posterior.space.combined([(1, solved.mapped.mean), (-1, true)])
    for each in unknowns_of(solved):
        norm = report.summary[f"{each.prefix}truth_l2_norm"] = _norm(solved, each, true)
        if not each.varies:
            report.fields[f"{each.prefix}truth"] = each.part_of(true)
        if solved.maps_residual_only:
            continue
        if not each.varies:
            report.fields[f"{each.prefix}error"] = each.part_of(error)
        distance = report.summary[f"{each.prefix}mean_l2_error"] = _norm(solved, each, error)
        report.lines.append(
            f"L2 distance of the mean{f' of {each.name}' * solved.is_joint} from the truth: "
            f"{distance:.3g} (the truth's norm: {norm:.3g})"
        )


def data(solved: SolvedProblem, report: Report) -> None:
    """Report the data among the fields, if they are a field on the whole mesh."""
    if isinstance(solved.data.observed, fem.Function):
        report.fields["data"] = solved.data.observed


def stds(solved: SolvedProblem, report: Report) -> None:
    """Report the sd fields, with their credible bands and exceedance probabilities. Collective."""
    output, options = solved.output, solved.std_options
    if solved.is_timed and solved.predicts:
        return
    asked = [each for each in _steady(subjects_of(solved)) if each.std_key in output.compute]
    if not solved.maps_residual_only:
        for each in asked:
            _put_std(solved, report, each, each.prefix)
        for each in asked if output.threshold is not None else ():
            if not each.is_state:
                of = solved.view(each.name)
                above = solved.mapped.exceedance(output.threshold, of=of, **options)
                report.put_field(f"{each.prefix}exceedance", above)
    elif asked:
        _put_std(solved, report, unknowns_of(solved)[0], "residual_")
    if solved.prediction and (
        state_of(solved).std_key in output.compute or (asked and solved.predicts)
    ):
        report.put_field("prediction_std", solved.prediction.std(**options))
        if output.threshold is not None:
            above = solved.prediction.exceedance(output.threshold, **options)
            report.put_field("prediction_exceedance", above)
        if solved.predicts:
            report.put_field("residual_std", solved.posterior.std(of="state", **options))


def largest_std(subject: Subject, std: Estimate[fem.Function]) -> tuple[float, float]:
    """The largest sd, and its largest relative error, outside any padding. Collective."""
    sd, V = std.value.x.array, std.value.function_space
    nodes = slice(None) if subject.cells is None else V.dofmap.list[subject.cells]
    shares = std.error.x.array / np.where(sd > 0, sd, np.inf)
    largest, error = (V.mesh.comm.allreduce(x[nodes].max(initial=0), MPI.MAX) for x in (sd, shares))
    return float(largest), float(error)


def put_largest_std(
    solved: SolvedProblem,
    report: Report,
    subject: Subject,
    name: str,
    sizes: Sequence[float],
    is_exact: bool,
) -> None:
    """Report the results of `largest_std` for the field `name`."""
    largest, error = sizes
    report.summary |= {f"{name}_max": largest, f"{name}_relative_error": error}
    what = subject.title
    if solved.predicts:
        what = "the residual" if solved.maps_residual_only else "the prediction"
    elif subject.is_state and solved.file.problem.prior.trend:
        what += " without the trend"
    accuracy = report.exactly if is_exact else f"standard error of sampling at most {error:.1%}"
    line = f"Standard deviation of {what}: up to {largest:.3g} ({accuracy})"
    if line not in report.lines:
        report.lines.append(line)


def _steady(subjects: list[Subject]) -> list[Subject]:
    return [each for each in subjects if not each.varies]


def _put_std(solved: SolvedProblem, report: Report, subject: Subject, prefix: str) -> None:
    name, mapped, of = f"{prefix}std", solved.mapped, solved.view(subject.name)
    if not (solved.file.problem.forward or solved.is_plain):
        # The state is u, whose sd has quicker routes than that of a view.
        of = "u"
    std = mapped.std(of=of, **solved.std_options)
    report.put_field(name, std)
    put_largest_std(solved, report, subject, name, largest_std(subject, std), std.exact)
    lower, upper = mapped.band(solved.output.level, of=of, **solved.std_options)
    report.put_field(f"{prefix}lower", lower)
    report.put_field(f"{prefix}upper", upper)


def _norm(solved: SolvedProblem, unknown: Subject, field: Any) -> float:
    """The L² norm of an unknown's part of a field, also over time if it varies.

    Any padding is left out: its width is arbitrary, and no data lie in it.
    """
    space, inside = unknown.space, None
    if unknown.cells is not None:
        elements = space.elements if isinstance(space, MeshFreeSpace) else space
        inside = Quadrature(elements, unknown.cells)

    def square(time: float | None) -> float:
        part = unknown.part_of(field, time)
        if inside is None:
            return space.norm(part) ** 2
        assert inside.volumes is not None
        return space.comm.allreduce(inside.volumes @ inside.apply_to_field(part) ** 2)

    if not unknown.varies:
        return math.sqrt(square(None))
    knots = solved.knots
    return math.sqrt(np.trapezoid(list(map(square, knots)), knots))
