"""Reporting fitted hyperparameters, their posteriors, and leave-one-out cross-validation."""

import logging
import math
import warnings

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem import learning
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


def put_fit(fit: learning.Fit | None, report: Report, skipped: tuple[str, ...] = ()) -> None:
    """Report the fitted values, except those named in `skipped`, with their intervals.

    Nothing is added if `fit` is None.
    """
    if fit is None:
        return
    for name, value in fit.values.items():
        if name not in skipped:
            _put_value(report, name, value, fit.intervals[name], fit.level)
            report.put(f"fitted.methods.{name}", fit.interval_methods[name])
    if isinstance(fit, MaternFit) and any(name.endswith("stretch") for name in fit.values):
        _put_anisotropy(report, fit.shape["range"], fit.shape["anisotropy"])
    report.summary["fitted"] = report.summary.get("fitted", {}) | {
        "log_evidence": float(fit.log_evidence.value),
        "at_boundary": list(fit.at_boundary),
        "flat": list(fit.flat),
        "other_maxima": [
            each.values | {"log_evidence": each.log_evidence} for each in fit.other_maxima
        ],
    }


def hyperparameters(solved: SolvedProblem, report: Report) -> None:
    """Report the fitted values and any hierarchical posterior's marginals and draws. Collective."""
    posterior, table = solved.posterior, solved.file.problem.hyperprior
    if isinstance(posterior, bf.Posterior):
        put_fit(solved.fit, report)
        return
    assert table is not None
    names = {"tau": solved.file.problem.prior.scale_key}
    marginals = {names.get(name, name): each for name, each in posterior.marginals.items()}
    put_fit(solved.fit, report, skipped=tuple(marginals))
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
        check_sample_count(table.draws if len(points) else 0, solved.space.dofs)
    _log.info("drawing from the hierarchical posterior")
    draws = posterior.draws(table.draws, solved.seed)
    if solved.probes is not None:
        samples = posterior.sample(table.draws, solved.seed)
        at_points = {"u": samples.at(points)}
        if solved.predicts and covariates is not None:
            trend = coefficients_with(solved, samples) @ covariates.T
            at_points = {"u": at_points["u"] + trend, "residual": at_points["u"]}
        by_chain = (*next(iter(draws.values())).shape, len(points))
        draws |= {name: values.reshape(by_chain) for name, values in at_points.items()}
    report.draws = {names.get(name, name): each for name, each in draws.items()}


def leave_one_out_errors(solved: SolvedProblem, report: Report) -> None:
    """Report leave-one-out errors if asked, and warn if the sds are miscalibrated. Collective."""
    if "loo" not in solved.output.compute:
        return
    _log.info("leaving each sensor out in turn")
    conditioning = solved.conditioning
    assert conditioning.data is not None
    with solved.file.blaming('output.compute: "loo"'):
        loo = learning.leave_one_out(
            conditioning.problem, conditioning.data, n=conditioning.n, tau=conditioning.tau
        )
    lower, upper = bf.Normal(0.0, 1.0).interval(solved.output.level)
    rms = float(np.sqrt(np.mean(loo.standardised**2)))
    coverage = float(np.mean((lower <= loo.standardised) & (loo.standardised <= upper)))
    report.put("loo", {"rmse": loo.rmse, "standardised_rms": rms, "coverage": coverage})
    sensors = report.tables["sensors.csv"]
    report.tables["loo.csv"] = {n: c for n, c in sensors.items() if n != "state_mean"} | {
        "prediction": loo.predictions,
        "residual": loo.residuals,
        "std": loo.sd,
        "standardised": loo.standardised,
    }
    report.lines.append(
        f"Leave-one-out RMSE: {loo.rmse:.4g}; {coverage:.0%} of the readings lie in their "
        f"{100 * solved.output.level:g}% intervals"
    )
    if len(loo.sd) >= _SENSORS_TO_JUDGE and not 1 / _MISCALIBRATION < rms < _MISCALIBRATION:
        warnings.warn(
            f"the leave-one-out errors are {rms:.2g} times what the model expects, so its "
            f"standard deviations are too {'small' if rms > 1 else 'large'}",
            ModelWarning,
            stacklevel=1,
        )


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
