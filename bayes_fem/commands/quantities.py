"""The quantities that `solve` reports. Each step adds to the findings if the file asks for it."""

import logging
from collections.abc import Iterator

import numpy as np
from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.commands.case import Case
from bayes_fem.commands.findings import Findings
from bayes_fem.inference.equations import Quantity
from bayes_fem.io.results import coordinate_columns

_log = logging.getLogger(__name__)

_PREFIXES: dict[Quantity, str] = {"u": "", "state": "state_"}
_MOST_POINTS_TO_SOLVE_FOR = 100
# Each part sets up a solver of its own, so parts are as large as memory comfortably allows.
_SAMPLE_BYTES_PER_RANK = 2e8


def find_all(case: Case) -> Findings:
    """Collective."""
    findings = Findings()
    # An exact sd field brings the trace with it, so it comes first.
    steps = _mean, _truth, _data, _functionals, _std, _point_std, _trace, _spc, _evidence, _samples
    for step in steps:
        step(case, findings)
    return findings


def _mean(case: Case, findings: Findings) -> None:
    posterior = case.posterior
    findings.fields |= {"mean": posterior.mean, "state": posterior.state}
    findings.summary |= {
        **case.file.description(),
        "lambda": posterior.lam,
        "iterations": posterior.iterations,
        "seconds": {"mean": posterior.seconds},
        "mean_l2_norm": case.space.norm(posterior.mean),
    }
    if len(case.points):
        findings.tables["points.csv"] = coordinate_columns(case.points)
    findings.put_at_points("mean", bf.evaluate(posterior.mean, case.points))
    findings.put_at_points("state_mean", bf.evaluate(posterior.state, case.points))


def _truth(case: Case, findings: Findings) -> None:
    if (truth := case.data.truth) is None:
        return
    error = case.posterior.mean.copy()
    error.x.array[:] -= truth.x.array
    norm, distance = case.space.norm(truth), case.space.norm(error)
    findings.fields |= {"truth": truth, "error": error}
    findings.summary |= {"truth_l2_norm": norm, "mean_l2_error": distance}
    findings.lines.append(
        f"L2 distance of the mean from the truth: {distance:.3g} (the truth's norm: {norm:.3g})"
    )


def _data(case: Case, findings: Findings) -> None:
    observed = case.data.observed
    if not isinstance(observed, bf.Sensors):
        findings.fields["data"] = observed
        return
    assert observed.values is not None
    findings.tables["sensors.csv"] = coordinate_columns(observed.points) | {
        "value": observed.values,
        "state_mean": bf.evaluate(case.posterior.state, observed.points),
    }


def _functionals(case: Case, findings: Findings) -> None:
    rows, level = {}, case.output.level
    for functional in case.functionals:
        _log.info("computing the functional %s", functional.name)
        with case.file.blaming(functional.key):
            normal = case.posterior.functional(functional.form(case.space.V), of=functional.of)
        lower, upper = normal.interval(level)
        rows[functional.name] = {
            "mean": normal.mean,
            "std": normal.sd,
            "lower": lower,
            "upper": upper,
        }
        findings.lines.append(
            f"{functional.name}: {normal.mean:.6g}, sd {normal.sd:.3g}, "
            f"{100 * level:g}% interval {lower:.6g} to {upper:.6g}"
        )
    if rows:
        findings.put("functionals", rows)
        findings.put_accuracy("functionals", "exact")
        table = findings.tables["functionals.csv"]
        table["name"] = np.array(list(rows))
        for column in next(iter(rows.values())):
            table[column] = np.array([row[column] for row in rows.values()])


def _std(case: Case, findings: Findings) -> None:
    output, posterior = case.output, case.posterior
    for of, prefix in _PREFIXES.items():
        if (name := f"{prefix}std") not in output.compute:
            continue
        std = _std_field(case, of)
        findings.put_field(name, std)
        largest, error = _largest(std.value), _largest(std.error, relative_to=std.value)
        findings.summary |= {f"{name}_max": largest, f"{name}_relative_error": error}
        accuracy = "exact" if std.exact else f"standard error at most {error:.1%}"
        findings.lines.append(
            f"Standard deviation of {'u' if of == 'u' else 'the state'}: "
            f"up to {largest:.3g} ({accuracy})"
        )
        lower, upper = posterior.band(output.level, of=of, rtol=output.rtol.std, seed=case.seed)
        findings.put_field(f"{prefix}lower", lower)
        findings.put_field(f"{prefix}upper", upper)
    if "std" in output.compute and output.threshold is not None:
        chance = posterior.exceedance(output.threshold, rtol=output.rtol.std, seed=case.seed)
        findings.put_field("exceedance", chance)


def _std_field(case: Case, of: Quantity) -> bf.Estimate[fem.Function]:
    return case.posterior.std(of=of, rtol=case.output.rtol.std, seed=case.seed)


def _largest(field: fem.Function, relative_to: fem.Function | None = None) -> float:
    values = field.x.array
    if relative_to is not None:
        values = values / np.where(relative_to.x.array > 0, relative_to.x.array, np.inf)
    return float(field.function_space.mesh.comm.allreduce(values.max(initial=0), op=MPI.MAX))


def _point_std(case: Case, findings: Findings) -> None:
    output, points = case.output, case.points
    if not output.has_point_std:
        return
    may_interpolate = (
        len(points) > _MOST_POINTS_TO_SOLVE_FOR
        and "point_std" not in output.compute
        and _std_field(case, "u").exact
    )
    for of, prefix in _PREFIXES.items():
        name, accuracy = f"{prefix}std", "exact"
        if not len(points):
            std = np.empty(0)
        elif may_interpolate and (field := _std_field(case, of)).exact:
            # Elements of higher degree can undershoot next to a wall.
            std, accuracy = np.maximum(bf.evaluate(field.value, points), 0), "interpolated"
        elif of == "state" and case.file.problem.forward is None:
            std = np.array(findings.summary["points"]["std"])
        else:
            _log.info("computing %s at %d point(s)", name, len(points))
            std = case.posterior.at(points, of=of).sd
        findings.put_at_points(name, std)
        findings.put_accuracy(f"points.{name}", accuracy)
        normal = bf.Normal(np.array(findings.summary["points"][f"{prefix}mean"]), std)
        for end, values in zip(("lower", "upper"), normal.interval(output.level), strict=True):
            findings.put_at_points(prefix + end, values)
        if of == "u" and output.threshold is not None:
            findings.put_at_points("exceedance", normal.exceedance(output.threshold))


def _trace(case: Case, findings: Findings) -> None:
    if "trace" in case.output.compute:
        _log.info("computing the trace")
        trace = case.posterior.trace(rtol=case.output.rtol.trace, seed=case.seed)
        findings.put_number("trace", trace, "Trace of the covariance")


def _spc(case: Case, findings: Findings) -> None:
    if "spc" not in case.output.compute:
        return
    _log.info("computing the squared posterior contraction")
    spc = case.posterior.spc(case.data.truth, rtol=case.output.rtol.spc, seed=case.seed)
    findings.put_number("spc.bias_squared", bf.Estimate(spc.bias_squared, 0.0, True))
    findings.put_number("spc.noise_variance", spc.noise_variance)
    findings.put_number("spc.spread", spc.spread)
    findings.put_number("spc.total", spc.total, "Squared posterior contraction")


def _evidence(case: Case, findings: Findings) -> None:
    if "evidence" not in case.output.compute:
        return
    _log.info("computing the evidence")
    rtol, posterior = case.output.rtol.evidence, case.posterior
    if case.sensors is None:
        log_z = posterior.log_normaliser(rtol=rtol, seed=case.seed)
        findings.put_number("log_normaliser", log_z, "log Z")
    else:
        evidence = posterior.log_evidence(rtol=rtol, seed=case.seed)
        findings.put_number("log_evidence", evidence, "Log evidence")


def _samples(case: Case, findings: Findings) -> None:
    count, space = case.output.samples, case.space
    at_once = max(1, int(_SAMPLE_BYTES_PER_RANK * space.comm.size / (8 * space.dofs)))

    def drawn() -> Iterator[fem.Function]:
        for first in range(0, count, at_once):
            part = min(at_once, count - first)
            _log.info("drawing samples %d to %d of %d", first + 1, first + part, count)
            yield from case.posterior.sample(part, case.seed, first=first)

    findings.samples = drawn()
