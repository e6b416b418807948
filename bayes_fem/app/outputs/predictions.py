"""What `solve` reports at the output points, and of the trend."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.likelihoods import error_keywords
from bayes_fem.app.outputs.formulas import Quantity, quantities_of
from bayes_fem.app.outputs.physical import statistics
from bayes_fem.app.outputs.readings import mean_readings
from bayes_fem.app.outputs.subjects import STATE, Subject, state_of, subjects_of
from bayes_fem.app.reporting.report import Report, summarise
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
    subjects = subjects_of(solved)
    means = {each.name: _means(solved, each) for each in subjects}
    for each in subjects:
        report.put_at_points(f"{each.prefix}mean", means[each.name])
    if solved.predicts:
        report.put_at_points("residual_mean", means[STATE] - _trend(solved))
    if not solved.file.problem.is_gaussian:
        modes = means if solved.gaussian else {x.name: _means(solved.at_mode, x) for x in subjects}
        for each in subjects:
            report.put_at_points(f"{each.prefix}map", modes[each.name])
        for quantity in quantities_of(solved):
            at_mode = quantity.at(targets.points, targets.times)(modes[quantity.subject.name])
            report.put_at_points(f"{quantity.name}_map", at_mode)
    if targets.measured is None:
        return
    predicted, errors = means[STATE], solved.file.problem.likelihood_of_new("sensors")
    if errors.size_key:
        predicted = error_keywords(errors, sizes=targets.sizes)["likelihood"].moments(predicted)[0]
    is_measured = ~np.isnan(targets.measured)
    column = report.tables["points.csv"]["value"] = targets.measured.astype(object)
    column[~is_measured] = None
    rmse = float(np.sqrt(np.mean((predicted - targets.measured)[is_measured] ** 2)))
    report.put("points.rmse", rmse)
    report.lines.append(f"RMSE at the {is_measured.sum():,} measured output points: {rmse:.4g}")


def point_stds(solved: SolvedProblem, report: Report) -> None:
    """Report sds, intervals and exceedance probabilities at the output points. Collective."""
    output, targets = solved.output, solved.point_inputs.targets
    if not (output.has_point_std or solved.sampled):
        return
    if len(targets.points):
        _log.info("computing the sd at %d point(s)", len(targets.points))
    subjects = subjects_of(solved)
    state, quantities = distribution(solved, subjects[-1]), quantities_of(solved)
    for each in subjects:
        # Without a forward operator, what the sensors see is also the unknown.
        is_seen = each.is_state or not solved.file.problem.forward
        rows, found = state if is_seen else distribution(solved, each)
        of_subject = [x for x in quantities if x.subject.name == each.name and np.size(found.mean)]
        times = None if targets.times is None else targets.times[rows]
        own, physical = point_statistics(solved, found, of_subject, targets.points[rows], times)
        # The means are reported by `point_means`, and the threshold is for u or the prediction.
        del own["mean"]
        if each.is_state and targets.covariates is None:
            own.pop("exceedance", None)
        for name, values in ({each.prefix + key: x for key, x in own.items()} | physical).items():
            report.put_at_points(name, at_all_points(solved, rows, values))
        report.put_accuracy(f"points.{each.prefix}std", report.usual_accuracy)


def point_statistics(
    solved: SolvedProblem,
    found: Any,
    quantities: Sequence[Quantity],
    points: NDArray,
    times: NDArray | None = None,
    mode: NDArray | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The statistics of a field at some points, and those of physical quantities that it gives.

    Args:
        found: The distribution of the field's values at the points.
        mode: Its values at the posterior's mode, if those are to be among the results.

    Returns:
        The field's by keys such as "std", and the quantities' by names such as "rate_std".
    """
    own = dict(summarise(found, solved.output.level))
    physical: dict[str, Any] = {}
    if solved.output.threshold is not None:
        own["exceedance"] = found.exceedance(solved.output.threshold)
    if mode is not None:
        own["map"] = mode
    for each in quantities:
        function = each.at(points, times)
        columns = statistics(solved, each.name, found, function)
        if mode is not None:
            columns["map"] = function(mode)
        physical |= {f"{each.name}_{key}": values for key, values in columns.items()}
    return own, physical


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


def coefficients_with(solved: SolvedProblem, samples: bf.Samples) -> NDArray:
    """Draw the trend's coefficients given each sample of a hierarchical posterior. Collective.

    The model must have no forward operator.

    Args:
        solved: The problem and its posterior.
        samples: Posterior samples of u, drawn with `solved.seed`.

    Returns:
        An array of shape (samples, terms of the trend).
    """
    drawn = solved.posterior.draws(len(samples), solved.seed, chains=1)
    known = (solved.file.problem.noise.precision or 1.0) ** -0.5
    noise = drawn.get("noise_sd", drawn.get("noise_factor", known))
    return draw_coefficients(solved.data.observed, noise, samples, solved.seed)


def _means(solved: SolvedProblem, subject: Subject) -> NDArray:
    """Its mean at the output points. That of the state, or of a prediction, has the trend."""
    subject = state_of(solved) if solved.predicts else subject
    if (probes := solved.probes_of.get(subject.name)) is None:
        return at_all_points(solved, [], np.empty(0))
    if solved.sampled:
        return at_all_points(solved, probes.rows, distribution(solved, subject)[1].mean)
    if solved.is_plain:
        observation, posterior = solved.probes.observation, solved.posterior
        field = posterior.state if subject.is_state else posterior.mean
        means = observation.gathered(observation.apply_to_field(field))
    else:
        means = at_all_points(solved, probes.rows, mean_readings(solved, [probes.data])[0])
    return means + _trend(solved) if subject.is_state else means


def _trend(solved: SolvedProblem) -> NDArray | float:
    covariates = solved.point_inputs.targets.covariates
    return 0.0 if covariates is None else covariates @ solved.posterior.coefficients.mean


def key_of(subject: Subject) -> str:
    """The name under which the chains keep the draws of a subject at the output points."""
    return f"{subject.name} at the points"


def distribution(solved: SolvedProblem, subject: Subject) -> tuple[Any, Any]:
    """The output points that a subject has values at, and those. The state's include the trend."""
    targets = solved.point_inputs.targets
    subject = subject if solved.file.problem.forward else state_of(solved)
    if (kept := solved.kept_draws(key_of(subject))) is not None:
        return solved.probes_of[subject.name].rows, kept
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


def at_all_points(solved: SolvedProblem, rows: Any, values: NDArray) -> NDArray:
    """The values at some of the output points, on the last axis, and NaN at the others."""
    column = np.full((*np.shape(values)[:-1], len(solved.point_inputs.targets.points)), np.nan)
    column[..., rows] = values
    return column
