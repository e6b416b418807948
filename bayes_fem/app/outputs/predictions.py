"""What `solve` reports at the sensors and the output points, and of the trend."""

import logging

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.reporting.report import PREFIXES, Distribution, Report, summarise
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
    u = _values(solved.posterior.mean, solved.probes)
    predicted = _readings(solved, solved.probes, targets.covariates)
    report.put_at_points("mean", predicted if solved.predicts else u)
    report.put_at_points("state_mean", predicted)
    if solved.predicts:
        report.put_at_points("residual_mean", u)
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
    nothing = bf.Normal(np.empty(0), np.empty(0))
    found: dict[str, Distribution] = dict.fromkeys(PREFIXES, nothing)
    if len(points := targets.points):
        _log.info("computing the sd at %d point(s)", len(points))
        state = solved.posterior.at(points, of="state", covariates=targets.covariates)
        # Without a forward operator, what the sensors see is also the unknown.
        found = {"u": solved.posterior.at(points) if solved.file.problem.forward else state}
        found["state"] = state
    for of, prefix in PREFIXES.items():
        row = summarise(found[of], output.level)
        for column in ("std", "lower", "upper"):
            report.put_at_points(prefix + column, row[column])
        report.put_accuracy(f"points.{prefix}std", "exact")
        if output.threshold is not None and (of == "u" or targets.covariates is not None):
            report.put_at_points(f"{prefix}exceedance", found[of].exceedance(output.threshold))


def at_sensors(solved: SolvedProblem, report: Report) -> None:
    """Report each sensor's reading beside its posterior mean, as sensors.csv. Collective."""
    if (sensors := solved.sensors) is not None:
        assert sensors.values is not None
        report.tables["sensors.csv"] = coordinate_columns(sensors.points) | {
            "value": sensors.values,
            "state_mean": _readings(solved, sensors, sensors.covariates),
        }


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
    posterior, sensors = solved.posterior, solved.sensors
    assert sensors is not None
    noise: float | NDArray
    if isinstance(posterior, bf.Posterior):
        # A fit scales the sensors' own sd.
        fitted = solved.fit.data if solved.fit else sensors
        assert isinstance(fitted, bf.Sensors)
        sensors, noise = fitted, posterior.n**-0.5
    else:
        drawn = posterior.draws(len(samples), solved.seed, chains=1)
        known = (solved.file.problem.noise.precision or 1.0) ** -0.5
        noise = drawn.get("noise_sd", drawn.get("noise_factor", known))
    return draw_coefficients(sensors, noise, samples, solved.seed, first)


def _values(field: fem.Function, sensors: bf.Sensors | None) -> NDArray:
    if sensors is None:
        return np.empty(0)
    return sensors.observation.gathered(sensors.observation.apply_to_field(field))


def _readings(
    solved: SolvedProblem, sensors: bf.Sensors | None, covariates: NDArray | None
) -> NDArray:
    """The mean of what noiseless sensors would read."""
    state = _values(solved.posterior.state, sensors)
    return state if covariates is None else state + covariates @ solved.posterior.coefficients.mean
