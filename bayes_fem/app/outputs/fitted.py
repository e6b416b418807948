"""Reporting fitted hyperparameters, their posteriors, and leave-one-out cross-validation."""

import logging
import math
import warnings
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem import learning
from bayes_fem.app.outputs import readings
from bayes_fem.app.outputs.predictions import coefficients_with
from bayes_fem.app.reporting.report import Report, resolving
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.io.files import place
from bayes_fem.io.results import check_sample_count
from bayes_fem.learning.priors import MaternFit

_log = logging.getLogger(__name__)

# Warn if the root mean square of the standardised residuals is off by this factor, given at least
# this many sensors.
_MISCALIBRATION, _SENSORS_TO_JUDGE = 1.5, 30


def put_fit(
    fit: learning.Fit | None,
    report: Report,
    skipped: tuple[str, ...] = (),
    names: Mapping[str, str] | None = None,
) -> None:
    """Report the fitted values, except those named in `skipped`, with their intervals.

    Nothing is added if `fit` is None. `names` replaces those of the fit, as by those of data sets.
    """
    if fit is None:
        return
    shown = {name: (names or {}).get(name, name) for name in fit.values}
    for name, value in fit.values.items():
        if name not in skipped:
            _put_value(report, shown[name], value, fit.intervals[name], fit.level)
            report.put(f"fitted.methods.{shown[name]}", fit.interval_methods[name])
    if isinstance(fit, MaternFit) and any(name.endswith("stretch") for name in fit.values):
        _put_anisotropy(report, fit.shape["range"], fit.shape["anisotropy"])
    report.summary["fitted"] = report.summary.get("fitted", {}) | {
        "log_evidence": float(fit.log_evidence.value),
        "at_boundary": [shown.get(name, name) for name in fit.at_boundary],
        "flat": [shown.get(name, name) for name in fit.flat],
        "other_maxima": [
            {shown.get(name, name): value for name, value in each.values.items()}
            | {"log_evidence": each.log_evidence}
            for each in fit.other_maxima
        ],
    }


def hyperparameters(solved: SolvedProblem, report: Report) -> None:
    """Report the fitted values and any hierarchical posterior's marginals and draws. Collective."""
    posterior, table = solved.posterior, solved.file.problem.hyperprior
    if isinstance(posterior, bf.Posterior):
        put_fit(solved.fit, report, names=solved.data.noise_names)
        return
    assert table is not None
    names = {"tau": solved.file.problem.prior.scale_key}
    marginals = {names.get(name, name): each for name, each in posterior.marginals.items()}
    put_fit(solved.fit, report, (*marginals, *posterior.noise_levels), solved.data.noise_names)
    for name, value in posterior.noise_levels.items():
        name = solved.data.noise_names.get(name, name)
        report.put(f"fitted.{name}", float(value))
        report.put(f"fitted.methods.{name}", "maximum")
        report.lines.append(f"Fitted {name}: {value:.4g}")
    for name, marginal in marginals.items():
        level = solved.output.level
        _put_value(report, name, marginal.median, marginal.interval(level), level)
        report.put(f"fitted.methods.{name}", "posterior")
        report.densities[name] = marginal.density()
    for name, hyperprior in posterior.hyperpriors.items():
        assert hyperprior is not None
        ends = hyperprior.interval(solved.output.level)
        report.put(f"hyperprior.{names.get(name, name)}", list(map(float, ends)))
    points, covariates = solved.point_inputs.targets.points, solved.point_inputs.targets.covariates
    with solved.file.blaming("hyperprior.draws"):
        check_sample_count(
            table.draws if len(points) else 0, max(solved.space.dofs, posterior.space.size)
        )
    _log.info("drawing from the hierarchical posterior")
    draws = posterior.draws(table.draws, solved.seed)
    if len(points):
        samples = posterior.sample(table.draws, solved.seed)
        at_points = {"u": samples.at(points)} if solved.is_plain else _at_points(solved, samples)
        if solved.predicts and covariates is not None:
            at_points = {"residual": at_points["u"]}
            if solved.file.problem.is_gaussian:
                trend = coefficients_with(solved, samples) @ covariates.T
                at_points = {"u": at_points["residual"] + trend} | at_points
            elif fields := solved.covariates_at(None):
                samples = posterior.sample(table.draws, solved.seed, of="state", covariates=fields)
                at_points = _at_points(solved, samples) | at_points
        by_chain = (*next(iter(draws.values())).shape, len(points))
        draws |= {name: values.reshape(by_chain) for name, values in at_points.items()}
    report.draws = {names.get(name, name): each for name, each in draws.items()}


def _at_points(solved: SolvedProblem, samples: bf.Samples) -> dict[str, NDArray]:
    """Each unknown's samples at the output points, with NaN at those that it has no value at."""
    problem, found = solved.components[1][0].problem, {}
    for name in solved.unknowns:
        if (probes := solved.probes_of.get(name)) is not None:
            views = problem.views
            observation = views.joined(views.readings([probes.data]), problem.options, False)[1]
            found[name] = np.full((len(samples), len(solved.point_inputs.targets.points)), np.nan)
            found[name][:, probes.rows] = samples.affine.readings(observation, samples.vectors)
    return found


def leave_one_out_errors(solved: SolvedProblem, report: Report) -> None:
    """Report leave-one-out errors if asked, and warn if the sds are miscalibrated. Collective."""
    if "loo" not in solved.output.compute:
        return
    _log.info("leaving each sensor out in turn")
    conditioning = solved.conditioning
    assert conditioning.data is not None
    with solved.file.blaming('output.compute: "loo"'):
        loo = learning.leave_one_out(
            conditioning.problem,
            conditioning.data,
            n=conditioning.n,
            tau=conditioning.tau,
            start=solved.representative,
        )
    sets, level = readings.measured_sets(solved), solved.output.level
    for each in sets:
        own = loo.of_set(each.index) if len(solved.data.sets) > 1 else loo
        columns = {
            "prediction": own.predictions,
            "residual": own.residuals,
            "std": own.sd,
            "standardised": own.standardised,
        }
        report.add_rows(f"{readings.loo_stem(each, sets)}.csv", each.columns | columns)
    named = readings.by_name(sets)
    robust = {x.given.name for x in sets if isinstance(x.given.data.likelihood, bf.Student)}
    if len(named) == 1:
        report.put("loo", _judged(loo, level, "", bool(robust), report))
        return
    parts = {
        name: learning.LeaveOneOut(
            loo.predictions[rows], loo.residuals[rows], loo.sd[rows], loo.standardised[rows]
        )
        for name, rows in named.items()
    }
    # The sets have units of their own, so there is no RMSE of all.
    together = {key: x for key, x in _scores(loo, level).items() if key != "rmse"}
    by_set = {
        name: _judged(each, level, f" of {name}", name in robust, report)
        for name, each in parts.items()
    }
    report.put("loo", together | {"sets": by_set})


def _scores(loo: learning.LeaveOneOut, level: float) -> dict[str, float]:
    lower, upper = bf.Normal(0.0, 1.0).interval(level)
    return {
        "rmse": loo.rmse,
        "standardised_rms": float(np.sqrt(np.mean(loo.standardised**2))),
        "coverage": float(np.mean((lower <= loo.standardised) & (loo.standardised <= upper))),
    }


def _judged(
    loo: learning.LeaveOneOut, level: float, of: str, has_outliers: bool, report: Report
) -> dict[str, float]:
    """The scores, which are also printed, with a warning if the sds are miscalibrated."""
    scores = _scores(loo, level)
    rms = scores["standardised_rms"]
    if has_outliers:
        rms = float(np.median(np.abs(loo.standardised))) / bf.Normal(0.0, 1.0).interval(0.5)[1]
    report.lines.append(
        f"Leave-one-out RMSE{of}: {loo.rmse:.4g}; {scores['coverage']:.0%} of the readings lie in "
        f"their {100 * level:g}% intervals"
    )
    if len(loo.sd) >= _SENSORS_TO_JUDGE and not 1 / _MISCALIBRATION < rms < _MISCALIBRATION:
        warnings.warn(
            f"the leave-one-out errors{of} are {rms:.2g} times what the model expects, so its "
            f"standard deviations are too {'small' if rms > 1 else 'large'}",
            ModelWarning,
            stacklevel=1,
        )
    return scores


def _put_anisotropy(report: Report, length: float, matrix: NDArray) -> None:
    """Report a fitted anisotropy as the key takes it, and as the range along each of its axes."""
    squares, axes = np.linalg.eigh(matrix)
    ranges, axes = length * np.sqrt(squares[::-1]), axes.T[::-1]
    axes = axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    report.put("fitted.anisotropy", matrix.tolist())
    report.put("fitted.principal_ranges", ranges.tolist())
    report.put("fitted.principal_axes", axes.tolist())
    parts = (
        f"{r:.4g} along {place(axis.round(2) + 0.0)}" for r, axis in zip(ranges, axes, strict=True)
    )
    report.lines.append(f"Fitted ranges: {', '.join(parts)}")


def _put_value(
    report: Report, name: str, value: float, interval: tuple[float, float], level: float
) -> None:
    low, high = map(float, interval)
    report.put(f"fitted.{name}", float(value))
    report.put(f"fitted.intervals.{name}", [low, high if math.isfinite(high) else None])
    ends = " to ".join(resolving(end, high - low, 3) for end in (low, high))
    report.lines.append(
        f"Fitted {name}: {resolving(value, high - low, 4)}, {100 * level:g}% interval {ends}"
    )
