"""What `solve` reports at the output points, and of the trend."""

import copy
import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.outputs.readings import mean_readings
from bayes_fem.app.outputs.subjects import STATE, Subject, subjects_of, unknowns_of
from bayes_fem.app.reporting.report import Distribution, Report, summarise
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.io.results import coordinate_columns
from bayes_fem.posterior.trend import draw_coefficients

_log = logging.getLogger(__name__)


def point_means(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior means at the output points. Collective.

    If their table has measured values, the RMSE of the predictions is reported too.
    """
    targets = solved.point_inputs.targets
    if len(targets.points):
        report.tables["points.csv"] = coordinate_columns(targets.points)
    if targets.times is not None and len(targets.points):
        report.put_at_points("t", targets.times)
    predicted = _means(solved, STATE)
    if targets.covariates is not None:
        predicted = predicted + targets.covariates @ solved.posterior.coefficients.mean
    unknowns = {each.prefix: _means(solved, each.name) for each in unknowns_of(solved)}
    for prefix, u in unknowns.items():
        report.put_at_points(f"{prefix}mean", predicted if solved.predicts else u)
    report.put_at_points("state_mean", predicted)
    if solved.predicts:
        report.put_at_points("residual_mean", unknowns[""])
    if targets.measured is None:
        return
    is_measured = ~np.isnan(targets.measured)
    column = report.tables["points.csv"]["value"] = targets.measured.astype(object)
    column[~is_measured] = None
    rmse = float(np.sqrt(np.mean((predicted - targets.measured)[is_measured] ** 2)))
    report.put("points.rmse", rmse)
    report.lines.append(f"RMSE at the {is_measured.sum():,} measured output points: {rmse:.4g}")


def point_stds(solved: SolvedProblem, report: Report) -> None:
    """Report sds, intervals and exceedance probabilities at the output points. Collective."""
    output, targets = solved.output, solved.point_inputs.targets
    if not output.has_point_std:
        return
    if len(targets.points):
        _log.info("computing the sd at %d point(s)", len(targets.points))
    subjects = subjects_of(solved)
    state = _distribution(solved, subjects[-1])
    for each in subjects:
        # Without a forward operator, what the sensors see is also the unknown.
        is_seen = each.is_state or not solved.file.problem.forward
        rows, found = state if is_seen else _distribution(solved, each)
        columns = {key: x for key, x in summarise(found, output.level).items() if key != "mean"}
        if output.threshold is not None and (not each.is_state or targets.covariates is not None):
            columns["exceedance"] = found.exceedance(output.threshold)
        for key, values in columns.items():
            report.put_at_points(each.prefix + key, _at_all_points(solved, rows, values))
        report.put_accuracy(f"points.{each.prefix}std", "exact")


def trend(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior of each coefficient of the trend, if there is one. Collective."""
    problem, coefficients = solved.file.problem, solved.posterior.coefficients
    if not problem.prior.trend:
        return
    columns = summarise(coefficients, solved.output.level)
    rows = {
        term: {name: float(column[index]) for name, column in columns.items()}
        for index, term in enumerate(problem.prior.trend)
    }
    report.put_named("trend", rows, solved.output.level, "Coefficient of ")


def coefficients_with(solved: SolvedProblem, samples: bf.Samples, first: int = 0) -> NDArray:
    """Draw the trend's coefficients given each sample of u. Collective.

    The model must have no forward operator.

    Args:
        solved: The problem and its posterior.
        samples: Posterior samples of u, drawn with `solved.seed`.
        first: The index of the first of them among all the samples of that seed.

    Returns:
        An array of shape (samples, terms of the trend).
    """
    posterior, sensors = solved.posterior, solved.data.observed
    noise: float | NDArray
    if isinstance(posterior, bf.Posterior):
        # A fit scales the sensors' own sd.
        sensors, noise = solved.fit.data if solved.fit else sensors, posterior.n**-0.5
    else:
        drawn = posterior.draws(len(samples), solved.seed, chains=1)
        known = (solved.file.problem.noise.precision or 1.0) ** -0.5
        noise = drawn.get("noise_sd", drawn.get("noise_factor", known))
    return draw_coefficients(sensors, noise, samples, solved.seed, first)


def _means(solved: SolvedProblem, name: str) -> NDArray:
    """The mean of an unknown or of the state at the output points, without the trend."""
    if not solved.is_plain:
        probes = solved.probes_of.get(name)
        if probes is None:
            return _at_all_points(solved, [], np.empty(0))
        means = mean_readings(solved, [probes.data], with_trend=False)[0]
        return _at_all_points(solved, probes.rows, means)
    if solved.probes is None:
        return np.empty(0)
    observation, posterior = solved.probes.observation, solved.posterior
    field = posterior.state if name == STATE else posterior.mean
    return observation.gathered(observation.apply_to_field(field))


def _distribution(solved: SolvedProblem, subject: Subject) -> tuple[Any, Distribution]:
    """The output points that a subject has values at, and those. The state's include the trend."""
    targets = solved.point_inputs.targets
    if solved.is_plain and len(targets.points):
        covariates = targets.covariates if subject.is_state else None
        of = solved.view(subject.name)
        return slice(None), solved.posterior.at(targets.points, of=of, covariates=covariates)
    if (probes := solved.probes_of.get(subject.name)) is None:
        return [], bf.Normal(np.empty(0), np.empty(0))
    data = copy.copy(probes.data)
    if subject.is_state and targets.covariates is not None:
        data.covariates = targets.covariates[probes.rows]
    return probes.rows, solved.posterior.predict(data)


def _at_all_points(solved: SolvedProblem, rows: Any, values: NDArray) -> NDArray:
    """The values at some of the output points, and NaN at the others."""
    column = np.full(len(solved.point_inputs.targets.points), np.nan)
    column[rows] = values
    return column
