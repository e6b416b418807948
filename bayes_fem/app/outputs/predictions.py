"""What `solve` reports at the sensors and the output points, and of the trend."""

import logging

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.reporting.report import PREFIXES, Distribution, Findings, described
from bayes_fem.app.solving.solved import Case
from bayes_fem.inference.trend import draw_coefficients
from bayes_fem.io.results import coordinate_columns

_log = logging.getLogger(__name__)


def point_means(case: Case, findings: Findings) -> None:
    targets = case.survey.targets
    if len(targets.points):
        findings.tables["points.csv"] = coordinate_columns(targets.points)
    u = _values(case.posterior.mean, case.probes)
    predicted = _readings(case, case.probes, targets.covariates)
    findings.put_at_points("mean", predicted if case.predicts else u)
    findings.put_at_points("state_mean", predicted)
    if case.predicts:
        findings.put_at_points("residual_mean", u)
    if targets.measured is None:
        return
    is_measured = ~np.isnan(targets.measured)
    column = findings.tables["points.csv"]["value"] = targets.measured.astype(object)
    column[~is_measured] = None
    rmse = float(np.sqrt(np.mean((predicted - targets.measured)[is_measured] ** 2)))
    findings.put("points.rmse", rmse)
    findings.lines.append(f"RMSE at the {is_measured.sum():,} measured output points: {rmse:.4g}")


def point_stds(case: Case, findings: Findings) -> None:
    output, targets = case.output, case.survey.targets
    if not output.has_point_std:
        return
    nothing = bf.Normal(np.empty(0), np.empty(0))
    found: dict[str, Distribution] = dict.fromkeys(PREFIXES, nothing)
    if len(points := targets.points):
        _log.info("computing the sd at %d point(s)", len(points))
        state = case.posterior.at(points, of="state", covariates=targets.covariates)
        # Without a forward operator, what the sensors see is also the unknown.
        found = {"u": case.posterior.at(points) if case.file.problem.forward else state}
        found["state"] = state
    for of, prefix in PREFIXES.items():
        row = described(found[of], output.level)
        for column in ("std", "lower", "upper"):
            findings.put_at_points(prefix + column, row[column])
        findings.put_accuracy(f"points.{prefix}std", "exact")
        if output.threshold is not None and (of == "u" or targets.covariates is not None):
            findings.put_at_points(f"{prefix}exceedance", found[of].exceedance(output.threshold))


def at_sensors(case: Case, findings: Findings) -> None:
    if (sensors := case.sensors) is not None:
        assert sensors.values is not None
        findings.tables["sensors.csv"] = coordinate_columns(sensors.points) | {
            "value": sensors.values,
            "state_mean": _readings(case, sensors, sensors.covariates),
        }


def trend(case: Case, findings: Findings) -> None:
    problem, coefficients = case.file.problem, case.posterior.coefficients
    if not problem.prior.trend:
        return
    columns = described(coefficients, case.output.level)
    rows = {
        term: {name: float(column[index]) for name, column in columns.items()}
        for index, term in enumerate(problem.prior.trend)
    }
    findings.put_named("trend", rows, case.output.level, "Coefficient of ")


def coefficients_with(case: Case, samples: bf.Samples, first: int = 0) -> NDArray:
    """The trend's coefficients that go with samples of u, in a model without a forward operator.

    The samples are those of the case's seed, from number `first` on.
    """
    posterior, sensors = case.posterior, case.sensors
    assert sensors is not None
    noise: float | NDArray
    if isinstance(posterior, bf.Posterior):
        # A fit scales the sensors' own sd.
        fitted = case.fit.data if case.fit else sensors
        assert isinstance(fitted, bf.Sensors)
        sensors, noise = fitted, posterior.n**-0.5
    else:
        drawn = posterior.draws(len(samples), case.seed, chains=1)
        known = (case.file.problem.noise.precision or 1.0) ** -0.5
        noise = drawn.get("noise_sd", drawn.get("noise_factor", known))
    return draw_coefficients(sensors, noise, samples, case.seed, first)


def _values(field: fem.Function, sensors: bf.Sensors | None) -> NDArray:
    return np.empty(0) if sensors is None else sensors.gathered(sensors.read_field(field))


def _readings(case: Case, sensors: bf.Sensors | None, covariates: NDArray | None) -> NDArray:
    """The mean of what noiseless sensors would read."""
    state = _values(case.posterior.state, sensors)
    return state if covariates is None else state + covariates @ case.posterior.coefficients.mean
