"""The fields that `solve` reports. Each step adds to the findings if the file asks for it."""

import math
import warnings

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.app.reporting.report import PREFIXES, Findings
from bayes_fem.app.solving.solved import Case
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.region import Region
from bayes_fem.inference.equations import Quantity


def means(case: Case, findings: Findings) -> None:
    posterior, prediction = case.posterior, case.prediction
    if case.maps_residual_only:
        _explain_residual(case, findings)
    else:
        mean = case.mapped.mean
        findings.fields |= {"mean": mean, "state": mean if case.predicts else posterior.state}
    findings.summary[case.key("mean_l2_norm")] = case.space.norm(case.mapped.mean)
    if prediction:
        findings.fields["prediction"] = prediction.mean
    if case.predicts:
        findings.fields["residual"] = posterior.mean


def _explain_residual(case: Case, findings: Findings) -> None:
    """Say what is missing where the trend cannot be mapped, and warn if it was asked for."""
    output = case.output
    cause = "the trend is not known everywhere, so the maps show only the residual about it"
    remedy = "output.points, as a table with the trend's columns, get the full prediction"
    findings.lines.append(f"{cause.capitalize()}; {remedy}.")
    effects = {
        "the probability of exceeding the threshold is not mapped": output.threshold is not None,
        "the functionals are those of the residual": output.functionals,
        "the samples are those of the residual": output.samples,
        "the trace is that of the residual": "trace" in output.compute,
        "the mean is not compared with the truth": case.data.truth is not None,
    }
    if applying := [effect for effect, applies in effects.items() if applies]:
        warnings.warn(f"{cause}, and {', and '.join(applying)}; {remedy}", ModelWarning, 1)


def truth(case: Case, findings: Findings) -> None:
    if (true := case.data.truth) is None:
        return
    norm = findings.summary["truth_l2_norm"] = _norm(case, true)
    findings.fields["truth"] = true
    if case.maps_residual_only:
        return
    error = findings.fields["error"] = case.space.combined([(1, case.mapped.mean), (-1, true)])
    distance = findings.summary["mean_l2_error"] = _norm(case, error)
    findings.lines.append(
        f"L2 distance of the mean from the truth: {distance:.3g} (the truth's norm: {norm:.3g})"
    )


def data(case: Case, findings: Findings) -> None:
    if isinstance(case.data.observed, fem.Function):
        findings.fields["data"] = case.data.observed


def stds(case: Case, findings: Findings) -> None:
    """The sd fields, with the bands and the probabilities of exceedance that follow from them."""
    output, options = case.output, case.std_options
    asked = [of for of, prefix in PREFIXES.items() if f"{prefix}std" in output.compute]
    if not case.maps_residual_only:
        for of in asked:
            _put_std(case, findings, of, PREFIXES[of])
        if case.gaussian and "u" in asked and output.threshold is not None:
            findings.put_field("exceedance", case.mapped.exceedance(output.threshold, **options))
    elif asked:
        _put_std(case, findings, "u", "residual_")
    if case.prediction and ("state" in asked or (asked and case.predicts)):
        findings.put_field("prediction_std", case.prediction.std(**options))
        if case.gaussian and output.threshold is not None:
            above = case.prediction.exceedance(output.threshold, **options)
            findings.put_field("prediction_exceedance", above)
        if case.predicts:
            findings.put_field("residual_std", case.posterior.std(of="state", **options))


def _put_std(case: Case, findings: Findings, of: Quantity, prefix: str) -> None:
    name, mapped = f"{prefix}std", case.mapped
    std = mapped.std(of=of, **case.std_options)
    findings.put_field(name, std)
    largest, error = _largest(case, std.value), _largest(case, std.error, std.value)
    findings.summary |= {f"{name}_max": largest, f"{name}_relative_error": error}
    what = "u" if of == "u" else "the state"
    if case.predicts:
        what = "the residual" if case.maps_residual_only else "the prediction"
    elif of == "state" and case.file.problem.prior.trend:
        what += " without the trend"
    accuracy = "exact" if std.exact else f"standard error at most {error:.1%}"
    line = f"Standard deviation of {what}: up to {largest:.3g} ({accuracy})"
    if line not in findings.lines:
        findings.lines.append(line)
    if case.gaussian:
        lower, upper = mapped.band(case.output.level, of=of, **case.std_options)
        findings.put_field(f"{prefix}lower", lower)
        findings.put_field(f"{prefix}upper", upper)


def _largest(case: Case, field: fem.Function, relative_to: fem.Function | None = None) -> float:
    values = field.x.array
    if relative_to is not None:
        values = values / np.where(relative_to.x.array > 0, relative_to.x.array, np.inf)
    if (cells := case.cells_of_interest) is not None:
        values = values[case.space.V.dofmap.list[cells]]
    return float(case.space.comm.allreduce(values.max(initial=0), op=MPI.MAX))


def _norm(case: Case, field: fem.Function) -> float:
    """The L² norm, without any padding: its width is arbitrary, and no data lie in it."""
    if (cells := case.cells_of_interest) is None:
        return case.space.norm(field)
    inside = Region(case.space, cells)
    return math.sqrt(case.space.comm.allreduce(inside.weights @ inside.read_field(field) ** 2))
