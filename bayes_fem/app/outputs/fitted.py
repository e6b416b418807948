"""What is reported of fitted values, of hyperparameters' posteriors, and of leaving one out."""

import logging
import math
import warnings

import numpy as np

import bayes_fem as bf
from bayes_fem import learning
from bayes_fem.app.outputs.predictions import coefficients_with
from bayes_fem.app.reporting.report import Findings
from bayes_fem.app.solving.solved import Case
from bayes_fem.errors import ModelWarning
from bayes_fem.io.results import check_sample_count

_log = logging.getLogger(__name__)

# Standardised residuals whose root mean square is off by this factor are no accident.
_MISCALIBRATION, _SENSORS_TO_JUDGE = 1.5, 30


def put_fit(fit: learning.Fit | None, findings: Findings, skipped: tuple[str, ...] = ()) -> None:
    if fit is None:
        return
    for name, value in fit.values.items():
        if name not in skipped:
            _put_value(findings, name, value, fit.intervals[name], fit.level)
            findings.put(f"fitted.methods.{name}", fit.interval_methods[name])
    findings.summary["fitted"] = findings.summary.get("fitted", {}) | {
        "log_evidence": float(fit.log_evidence.value),
        "at_boundary": list(fit.at_boundary),
        "flat": list(fit.flat),
        "other_maxima": [
            each.values | {"log_evidence": each.log_evidence} for each in fit.other_maxima
        ],
    }


def hyperparameters(case: Case, findings: Findings) -> None:
    posterior, table = case.posterior, case.file.problem.hyperprior
    if isinstance(posterior, bf.Posterior):
        put_fit(case.fit, findings)
        return
    assert table is not None
    names = {"tau": case.file.problem.prior.scale_key}
    marginals = {names.get(name, name): each for name, each in posterior.marginals.items()}
    put_fit(case.fit, findings, skipped=tuple(marginals))
    for name, marginal in marginals.items():
        level = case.output.level
        _put_value(findings, name, marginal.median, marginal.interval(level), level)
        findings.put(f"fitted.methods.{name}", "posterior")
        findings.densities[name] = marginal.density()
    for name, hyperprior in posterior.hyperpriors.items():
        assert hyperprior is not None
        ends = hyperprior.interval(case.output.level)
        findings.put(f"hyperprior.{names.get(name, name)}", list(map(float, ends)))
    points, covariates = case.survey.targets.points, case.survey.targets.covariates
    with case.file.blaming("hyperprior.draws"):
        check_sample_count(table.draws if len(points) else 0, case.space.dofs)
    _log.info("drawing from the hierarchical posterior")
    draws = posterior.draws(table.draws, case.seed)
    if case.probes is not None:
        samples = posterior.sample(table.draws, case.seed)
        at_points = {"u": samples.read_by(case.probes)}
        if case.predicts and covariates is not None:
            trend = coefficients_with(case, samples) @ covariates.T
            at_points = {"u": at_points["u"] + trend, "residual": at_points["u"]}
        by_chain = (*next(iter(draws.values())).shape, len(points))
        draws |= {name: values.reshape(by_chain) for name, values in at_points.items()}
    findings.draws = {names.get(name, name): each for name, each in draws.items()}


def left_out(case: Case, findings: Findings) -> None:
    if "loo" not in case.output.compute:
        return
    _log.info("leaving each sensor out in turn")
    settled = case.settled
    assert settled.data is not None
    with case.file.blaming('output.compute: "loo"'):
        loo = learning.leave_one_out(settled.problem, settled.data, n=settled.n, tau=settled.tau)
    lower, upper = bf.Normal(0.0, 1.0).interval(case.output.level)
    spread = float(np.sqrt(np.mean(loo.standardised**2)))
    coverage = float(np.mean((lower <= loo.standardised) & (loo.standardised <= upper)))
    findings.put("loo", {"rmse": loo.rmse, "standardised_rms": spread, "coverage": coverage})
    sensors = findings.tables["sensors.csv"]
    findings.tables["loo.csv"] = {n: c for n, c in sensors.items() if n != "state_mean"} | {
        "prediction": loo.predictions,
        "residual": loo.residuals,
        "std": loo.sd,
        "standardised": loo.standardised,
    }
    findings.lines.append(
        f"Leave-one-out RMSE: {loo.rmse:.4g}; {coverage:.0%} of the readings lie in their "
        f"{100 * case.output.level:g}% intervals"
    )
    if len(loo.sd) >= _SENSORS_TO_JUDGE and not 1 / _MISCALIBRATION < spread < _MISCALIBRATION:
        warnings.warn(
            f"the leave-one-out errors are {spread:.2g} times what the model expects, so its "
            f"standard deviations are too {'small' if spread > 1 else 'large'}",
            ModelWarning,
            stacklevel=1,
        )


def _put_value(
    findings: Findings, name: str, value: float, interval: tuple[float, float], level: float
) -> None:
    low, high = map(float, interval)
    findings.put(f"fitted.{name}", float(value))
    findings.put(f"fitted.intervals.{name}", [low, high if math.isfinite(high) else None])
    findings.lines.append(
        f"Fitted {name}: {value:.4g}, {100 * level:g}% interval {low:.3g} to {high:.3g}"
    )
