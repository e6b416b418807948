"""What `solve` reports at the sensors and the output points, and of the trend between them."""

import logging
import warnings

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.commands.case import Case
from bayes_fem.commands.findings import PREFIXES, Distribution, Findings, described
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.inference.equations import Quantity
from bayes_fem.io.results import coordinate_columns

_log = logging.getLogger(__name__)

# Beyond so many points their sd is read from the field, if that is exact, and if it is estimated.
_MOST_POINTS_TO_SOLVE_FOR = {True: 100, False: 500}


def point_means(case: Case, findings: Findings) -> None:
    targets = case.survey.targets
    if len(targets.points):
        findings.tables["points.csv"] = coordinate_columns(targets.points)
    findings.put_at_points("mean", _values(case.posterior.mean, case.probes))
    predicted = _readings(case, case.probes, targets.covariates)
    findings.put_at_points("state_mean", predicted)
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
    points = targets.points
    found: Distribution = bf.Normal(np.empty(0), np.empty(0))
    for of, prefix in PREFIXES.items():
        name, covariates = f"{prefix}std", targets.covariates if of == "state" else None
        is_u_again = of == "state" and covariates is None and case.file.problem.forward is None
        accuracy = "exact"
        if field := _field_to_read(case, findings, of, covariates is not None):
            # Elements of higher degree can undershoot next to a wall.
            std = np.maximum(_values(field.value, case.probes), 0)
            accuracy = "interpolated" if field.exact else "estimated"
            found = bf.Normal(np.array(findings.summary["points"][f"{prefix}mean"]), std)
        elif len(points) and not is_u_again:
            _log.info("computing %s at %d point(s)", name, len(points))
            found = case.posterior.at(points, of=of, covariates=covariates)
        row = described(found, output.level)
        for column in ("std", "lower", "upper"):
            findings.put_at_points(prefix + column, row[column])
        findings.put_accuracy(f"points.{name}", accuracy)
        if field and not field.exact:
            findings.put_at_points(f"{name}_error", np.abs(_values(field.error, case.probes)))
        if output.threshold is not None and (of == "u" or covariates is not None):
            findings.put_at_points(f"{prefix}exceedance", found.exceedance(output.threshold))


def _field_to_read(
    case: Case, findings: Findings, of: Quantity, has_trend: bool
) -> bf.Estimate[fem.Function] | None:
    """The sd field, if solving for the sd at each output point would cost more than it is worth."""
    if "point_std" in case.output.compute or case.gaussian is None:
        return None
    if len(case.survey.targets.points) <= _MOST_POINTS_TO_SOLVE_FOR[case.std_field("u").exact]:
        return None
    if not has_trend:
        return case.std_field(of)
    # An exact field brings the values at points with it.
    if (error := findings.fields.get("prediction_std_error")) is not None:
        return bf.Estimate(findings.fields["prediction_std"], error, False)
    return None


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
    if (expressions := case.survey.trend_fields) is None:
        return
    try:
        covariates = [case.space.interpolate(each, repr(each.text)) for each in expressions]
    except InputError as cause:
        warnings.warn(f"the prediction is not mapped, since {cause}", ModelWarning, stacklevel=1)
        return
    terms = [(1.0, case.posterior.state), *zip(coefficients.mean, covariates, strict=True)]
    findings.fields["prediction"] = case.space.combined(terms, "prediction")
    compute = case.output.compute
    if "state_std" in compute or ("std" in compute and not problem.forward):
        std = case.posterior.std(
            of="state", covariates=covariates, rtol=case.output.rtol.std, seed=case.seed
        )
        findings.put_field("prediction_std", std)
        if case.gaussian and case.output.threshold is not None:
            chance = findings.fields["prediction_exceedance"] = std.value.copy()
            nodal = bf.Normal(findings.fields["prediction"].x.array, std.value.x.array)
            chance.x.array[:] = nodal.exceedance(case.output.threshold)


def _values(field: fem.Function, sensors: bf.Sensors | None) -> NDArray:
    return np.empty(0) if sensors is None else sensors.gathered(sensors.read_field(field))


def _readings(case: Case, sensors: bf.Sensors | None, covariates: NDArray | None) -> NDArray:
    """The mean of what noiseless sensors would read."""
    state = _values(case.posterior.state, sensors)
    return state if covariates is None else state + covariates @ case.posterior.coefficients.mean
