"""The quantities that `solve` reports. Each step adds to the findings if the file asks for it."""

import logging
from collections.abc import Iterator

import numpy as np
from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.commands import checks, predictions
from bayes_fem.commands.case import Case
from bayes_fem.commands.findings import PREFIXES, Findings, described
from bayes_fem.stopwatch import Stages

_log = logging.getLogger(__name__)

# Each part sets up a solver of its own, so parts are as large as memory comfortably allows.
_SAMPLE_BYTES_PER_RANK = 2e8


def find_all(case: Case, stage: Stages) -> Findings:
    """Collective."""
    findings = Findings()
    for name, step in (
        ("posterior", _mean),
        ("uncertainty", _fitted),
        ("points", predictions.point_means),
        ("posterior", _truth),
        ("posterior", _data),
        ("points", predictions.at_sensors),
        ("misfit", checks.check_data),
        ("uncertainty", _functionals),
        # An exact sd field brings the trace and the sd at points with it, so it comes before them.
        ("uncertainty", _std),
        ("uncertainty", predictions.trend),
        ("uncertainty", predictions.point_stds),
        ("uncertainty", _left_out),
        ("uncertainty", _trace),
        ("uncertainty", _spc),
        ("uncertainty", _evidence),
    ):
        with stage(name):
            step(case, findings)
    findings.samples = _samples(case, stage)
    return findings


def _mean(case: Case, findings: Findings) -> None:
    posterior = case.posterior
    findings.fields |= {"mean": posterior.mean, "state": posterior.state}
    findings.summary |= case.file.description()
    findings.summary["mean_l2_norm"] = case.space.norm(posterior.mean)
    if gaussian := case.gaussian:
        findings.summary |= {"lambda": gaussian.lam, "iterations": gaussian.iterations}
        findings.put("seconds.mean", gaussian.seconds)


def _fitted(case: Case, findings: Findings) -> None:
    if case.file.problem.fitted:
        from bayes_fem.commands import learned

        learned.hyperparameters(case, findings)


def _left_out(case: Case, findings: Findings) -> None:
    if "loo" in case.output.compute:
        from bayes_fem.commands import learned

        learned.left_out(case, findings)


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
    if isinstance(case.data.observed, fem.Function):
        findings.fields["data"] = case.data.observed


def _functionals(case: Case, findings: Findings) -> None:
    rows, level = {}, case.output.level
    for functional in case.functionals:
        _log.info("computing the functional %s", functional.name)
        with case.file.blaming(functional.key):
            found = case.posterior.functional(functional.form(case.space.V), of=functional.of)
        rows[functional.name] = {key: float(x) for key, x in described(found, level).items()}
    if rows:
        findings.put_named("functionals", rows, level)


def _std(case: Case, findings: Findings) -> None:
    output, posterior = case.output, case.gaussian
    for of, prefix in PREFIXES.items():
        if (name := f"{prefix}std") not in output.compute:
            continue
        std = case.std_field(of)
        findings.put_field(name, std)
        largest, error = _largest(case, std.value), _largest(case, std.error, std.value)
        findings.summary |= {f"{name}_max": largest, f"{name}_relative_error": error}
        accuracy = "exact" if std.exact else f"standard error at most {error:.1%}"
        findings.lines.append(
            f"Standard deviation of {'u' if of == 'u' else 'the state'}: "
            f"up to {largest:.3g} ({accuracy})"
        )
        if posterior is None:
            continue
        lower, upper = posterior.band(output.level, of=of, rtol=output.rtol.std, seed=case.seed)
        findings.put_field(f"{prefix}lower", lower)
        findings.put_field(f"{prefix}upper", upper)
    if posterior and "std" in output.compute and output.threshold is not None:
        chance = posterior.exceedance(output.threshold, rtol=output.rtol.std, seed=case.seed)
        findings.put_field("exceedance", chance)


def _largest(case: Case, field: fem.Function, relative_to: fem.Function | None = None) -> float:
    values = field.x.array
    if relative_to is not None:
        values = values / np.where(relative_to.x.array > 0, relative_to.x.array, np.inf)
    if (cells := case.cells_of_interest) is not None:
        values = values[case.space.V.dofmap.list[cells]]
    return float(case.space.comm.allreduce(values.max(initial=0), op=MPI.MAX))


def _trace(case: Case, findings: Findings) -> None:
    if "trace" in case.output.compute:
        _log.info("computing the trace")
        trace = case.posterior.trace(rtol=case.output.rtol.trace, seed=case.seed)
        findings.put_number("trace", trace, "Trace of the covariance")


def _spc(case: Case, findings: Findings) -> None:
    if "spc" not in case.output.compute or case.gaussian is None:
        return
    _log.info("computing the squared posterior contraction")
    spc = case.gaussian.spc(case.data.truth, rtol=case.output.rtol.spc, seed=case.seed)
    findings.put_number("spc.bias_squared", bf.Estimate(spc.bias_squared, 0.0, True))
    findings.put_number("spc.noise_variance", spc.noise_variance)
    findings.put_number("spc.spread", spc.spread)
    findings.put_number("spc.total", spc.total, "Squared posterior contraction")


def _evidence(case: Case, findings: Findings) -> None:
    if "evidence" not in case.output.compute or case.gaussian is None:
        return
    _log.info("computing the evidence")
    rtol, posterior = case.output.rtol.evidence, case.gaussian
    if case.sensors is None:
        log_z = posterior.log_normaliser(rtol=rtol, seed=case.seed)
        findings.put_number("log_normaliser", log_z, "log Z")
    else:
        evidence = posterior.log_evidence(rtol=rtol, seed=case.seed)
        findings.put_number("log_evidence", evidence, "Log evidence")


def _samples(case: Case, stage: Stages) -> Iterator[fem.Function]:
    count, space, posterior = case.output.samples, case.space, case.gaussian
    at_once = max(1, int(_SAMPLE_BYTES_PER_RANK * space.comm.size / (8 * space.dofs)))
    if count and posterior is None:
        with stage("samples"):
            drawn = case.posterior.sample(count, case.seed)
        yield from drawn
    elif posterior is not None:
        for first in range(0, count, at_once):
            part = min(at_once, count - first)
            _log.info("drawing samples %d to %d of %d", first + 1, first + part, count)
            with stage("samples"):
                drawn = posterior.sample(part, case.seed, first=first)
            yield from drawn
