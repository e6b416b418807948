"""The fields that `solve` reports. Each step adds to the report if the problem file asks for it."""

import math
import warnings

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.app.reporting.report import PREFIXES, Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.evaluation import Quadrature
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.solvers.equations import Quantity


def means(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior means of u and the state, and any prediction or residual. Collective."""
    posterior, prediction = solved.posterior, solved.prediction
    if solved.maps_residual_only:
        _explain_residual(solved, report)
    else:
        mean = solved.mapped.mean
        report.fields |= {"mean": mean, "state": mean if solved.predicts else posterior.state}
    report.summary[solved.key("mean_l2_norm")] = solved.space.norm(solved.mapped.mean)
    if prediction:
        report.fields["prediction"] = prediction.mean
    if solved.predicts:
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
    norm = report.summary["truth_l2_norm"] = _norm(solved, true)
    report.fields["truth"] = true
    if solved.maps_residual_only:
        return
    error = report.fields["error"] = solved.space.combined([(1, solved.mapped.mean), (-1, true)])
    distance = report.summary["mean_l2_error"] = _norm(solved, error)
    report.lines.append(
        f"L2 distance of the mean from the truth: {distance:.3g} (the truth's norm: {norm:.3g})"
    )


def data(solved: SolvedProblem, report: Report) -> None:
    """Report the data among the fields, if they are a field on the whole mesh."""
    if isinstance(solved.data.observed, fem.Function):
        report.fields["data"] = solved.data.observed


def stds(solved: SolvedProblem, report: Report) -> None:
    """Report the sd fields, with their credible bands and exceedance probabilities. Collective."""
    output, options = solved.output, solved.std_options
    asked = [of for of, prefix in PREFIXES.items() if f"{prefix}std" in output.compute]
    if not solved.maps_residual_only:
        for of in asked:
            _put_std(solved, report, of, PREFIXES[of])
        if solved.gaussian and "u" in asked and output.threshold is not None:
            report.put_field("exceedance", solved.mapped.exceedance(output.threshold, **options))
    elif asked:
        _put_std(solved, report, "u", "residual_")
    if solved.prediction and ("state" in asked or (asked and solved.predicts)):
        report.put_field("prediction_std", solved.prediction.std(**options))
        if solved.gaussian and output.threshold is not None:
            above = solved.prediction.exceedance(output.threshold, **options)
            report.put_field("prediction_exceedance", above)
        if solved.predicts:
            report.put_field("residual_std", solved.posterior.std(of="state", **options))


def _put_std(solved: SolvedProblem, report: Report, of: Quantity, prefix: str) -> None:
    name, mapped = f"{prefix}std", solved.mapped
    std = mapped.std(of=of, **solved.std_options)
    report.put_field(name, std)
    largest, error = _largest(solved, std.value), _largest(solved, std.error, std.value)
    report.summary |= {f"{name}_max": largest, f"{name}_relative_error": error}
    what = "u" if of == "u" else "the state"
    if solved.predicts:
        what = "the residual" if solved.maps_residual_only else "the prediction"
    elif of == "state" and solved.file.problem.prior.trend:
        what += " without the trend"
    accuracy = report.exactly if std.exact else f"standard error of sampling at most {error:.1%}"
    line = f"Standard deviation of {what}: up to {largest:.3g} ({accuracy})"
    if line not in report.lines:
        report.lines.append(line)
    if solved.gaussian:
        lower, upper = mapped.band(solved.output.level, of=of, **solved.std_options)
        report.put_field(f"{prefix}lower", lower)
        report.put_field(f"{prefix}upper", upper)


def _largest(
    solved: SolvedProblem, field: fem.Function, relative_to: fem.Function | None = None
) -> float:
    """Return the maximum of a field, or of its ratio to another, outside any padding."""
    values = field.x.array
    if relative_to is not None:
        values = values / np.where(relative_to.x.array > 0, relative_to.x.array, np.inf)
    if (cells := solved.cells_of_interest) is not None:
        values = values[solved.space.V.dofmap.list[cells]]
    return float(solved.space.comm.allreduce(values.max(initial=0), op=MPI.MAX))


def _norm(solved: SolvedProblem, field: fem.Function) -> float:
    """The L² norm, without any padding: its width is arbitrary, and no data lie in it."""
    if (cells := solved.cells_of_interest) is None:
        return solved.space.norm(field)
    space = solved.space
    inside = Quadrature(space.elements if isinstance(space, MeshFreeSpace) else space, cells)
    assert inside.volumes is not None
    squares = inside.apply_to_field(field) ** 2
    return math.sqrt(solved.space.comm.allreduce(inside.volumes @ squares))
