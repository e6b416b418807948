"""The list of the steps that compute the outputs of `solve`, and those for scalars and samples."""

import logging
import warnings
from collections.abc import Iterator
from typing import Any

import bayes_fem as bf
from bayes_fem.app.outputs import (
    checks,
    inference,
    integrals,
    maps,
    physical,
    predictions,
    readings,
    values,
)
from bayes_fem.app.outputs.combined import combined_quantities
from bayes_fem.app.outputs.domain import chosen_domain
from bayes_fem.app.outputs.mesh_error import mesh_error
from bayes_fem.app.outputs.physical_integrals import physical_integrals
from bayes_fem.app.reporting.inputs import put_inputs
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.stopwatch import Stages

_log = logging.getLogger(__name__)


def compute_outputs(solved: SolvedProblem, stage: Stages) -> Report:
    """Compute everything that the problem file asks for. Collective.

    Args:
        solved: The problem and its posterior.
        stage: Times each step.

    Returns:
        The report. Its samples and series are computed only as they are iterated over, which is
        collective too, and adds to the rest of it.
    """
    report = Report()
    if isinstance(solved.space, bf.Space):
        report.exactly = "exact on this mesh"
    for name, step in (
        ("posterior", _solver_statistics),
        ("posterior", chosen_domain),
        ("posterior", _kriging_approximations),
        ("posterior", inference.label),
        ("posterior", maps.means),
        ("uncertainty", _fitted),
        ("points", predictions.point_means),
        ("posterior", maps.truth),
        ("posterior", maps.data),
        ("points", readings.tables),
        ("uncertainty", integrals.functionals),
        ("uncertainty", physical_integrals),
        # Computing an exact sd field also gives the trace and the sd at points, so it comes first.
        ("uncertainty", maps.stds),
        ("uncertainty", physical.steady_fields),
        ("uncertainty", values.steady_values),
        ("mesh_error", mesh_error),
        ("time_error", _time_error),
        ("misfit", checks.check_data),
        ("uncertainty", predictions.trend),
        ("uncertainty", predictions.point_stds),
        ("uncertainty", combined_quantities),
        ("uncertainty", _left_out),
        ("uncertainty", _trace),
        ("uncertainty", _spc),
        ("uncertainty", _evidence),
        ("inference", inference.quality),
    ):
        if name == "time_error" and not solved.is_timed:
            continue
        # These judge the model and its discretisation, for which the approximation is enough.
        is_check = step in (
            _solver_statistics,
            _fitted,
            mesh_error,
            _time_error,
            checks.check_data,
            _left_out,
            _evidence,
        )
        with stage(name):
            step((is_check and solved.laplace) or solved, report)
    put_inputs(solved.file, report)
    if solved.maps_residual_only:
        report.put("samples_of", "residual")
    if solved.is_timed:
        from bayes_fem.app.outputs import series

        series.add_series(solved, report, stage)
    report.samples = _samples(solved, stage)
    return report


def _solver_statistics(solved: SolvedProblem, report: Report) -> None:
    report.summary |= solved.file.description()
    if gaussian := solved.gaussian:
        report.summary |= {"lambda": gaussian.lam, "iterations": gaussian.iterations}
        report.put("seconds.mean", gaussian.seconds)
    report.put("solver", solved.solver)
    if not solved.is_one_field:
        report.put("unknown_values", solved.posterior.space.size)


def _kriging_approximations(solved: SolvedProblem, report: Report) -> None:
    if not isinstance(space := solved.posterior.space, bf.MeshFreeSpace):
        return
    is_tiled, noise = space.approximations(solved.representative)
    if is_tiled:
        report.exactly = "approximated by tiles"
    if noise is not None:
        report.exactly = "approximated with a larger noise"
        report.put("raised_noise_sd", noise)
        warnings.warn(
            f"the readings are too precise and too close together for double precision, so their "
            f"noise was raised to an sd of {noise:.2g}. That changes the results: they are those "
            "for the larger noise, with wider intervals and another mean",
            ModelWarning,
            stacklevel=1,
        )
    report.is_approximated = is_tiled or noise is not None


def _fitted(solved: SolvedProblem, report: Report) -> None:
    if solved.file.problem.fitted:
        from bayes_fem.app.outputs import fitted

        fitted.hyperparameters(solved, report)


def _left_out(solved: SolvedProblem, report: Report) -> None:
    if "loo" in solved.output.compute:
        from bayes_fem.app.outputs import fitted

        fitted.leave_one_out_errors(solved, report)


def _time_error(solved: SolvedProblem, report: Report) -> None:
    from bayes_fem.app.outputs import series

    series.time_error(solved, report)


def _trace(solved: SolvedProblem, report: Report) -> None:
    if "trace" in solved.output.compute:
        _log.info("computing the trace")
        trace = solved.mapped.trace(rtol=solved.output.rtol.trace, seed=solved.seed)
        title = "Trace of the covariance" + " of the residual" * solved.maps_residual_only
        report.put_number(
            solved.key("trace"), trace, title + ", padding included" * solved.has_padding
        )


def _spc(solved: SolvedProblem, report: Report) -> None:
    if "spc" not in solved.output.compute or solved.gaussian is None:
        return
    _log.info("computing the squared posterior contraction")
    spc = solved.gaussian.spc(solved.data.truth, rtol=solved.output.rtol.spc, seed=solved.seed)
    report.put_number("spc.bias_squared", bf.Estimate(spc.bias_squared, 0.0, True))
    report.put_number("spc.noise_variance", spc.noise_variance)
    report.put_number("spc.spread", spc.spread)
    report.put_number("spc.total", spc.total, "Squared posterior contraction")


def _evidence(solved: SolvedProblem, report: Report) -> None:
    if "evidence" not in solved.output.compute or solved.gaussian is None:
        return
    _log.info("computing the evidence")
    rtol, posterior = solved.output.rtol.evidence, solved.gaussian
    if posterior.problem.data.is_field:
        log_z = posterior.log_normaliser(rtol=rtol, seed=solved.seed)
        report.put_number("log_normaliser", log_z, "log Z")
    else:
        evidence = posterior.log_evidence(rtol=rtol, seed=solved.seed)
        report.put_number("log_evidence", evidence, "Log evidence")


def _samples(solved: SolvedProblem, stage: Stages) -> Iterator[Any]:
    covariates = solved.covariates_at(None) if solved.predicts else None
    given = {"of": "state", "covariates": covariates} if covariates else {}
    drawn = solved.samples(solved.output.samples, **given)
    for _ in range(solved.output.samples):
        with stage("samples"):
            sample = next(drawn)
        yield sample
