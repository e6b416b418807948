"""Diagnostics of whether the model explains the data: misfit, outliers and skewness."""

import logging
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtr

import bayes_fem as bf
from bayes_fem.app.outputs.readings import Measured, by_name, has_details, measured_sets
from bayes_fem.app.reporting.report import Report, resolving
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ConvergenceError, ModelWarning
from bayes_fem.io.tabular.numerals import is_number
from bayes_fem.posterior.misfit import Misfit, misfit_of
from bayes_fem.posterior.screening import Screen

# The learning package is slow to import, and most runs do not need it.
if TYPE_CHECKING:
    from bayes_fem.learning.gross_errors import Outliers

_log = logging.getLogger(__name__)

_OUTLIERS_SHOWN = 10
# A misfit this unlikely may come from one outlier, so it is worth the exact search.
_SUSPICIOUS_P_VALUE = 0.01
# A fit to so few readings has solved for each of them, which makes the exact search free.
_FEW_FITTED = 100
_LEAST_SKEWNESS, _READINGS_TO_JUDGE_SKEW = 2.0, 20
# Readings count as skewed only if (90% quantile - median) / (median - 10% quantile) is above this.
_LEAST_LOPSIDEDNESS = 2.5
# Whole numbers of which so many are zero look like small counts, even if they are not skewed.
_LEAST_SHARE_OF_ZEROS = 0.1


def check_data(solved: SolvedProblem, report: Report) -> None:
    """Report the misfit, and warn if it is too large or readings are outlying or skewed.

    The report must already hold the results of `readings.tables`. Collective.
    """
    _log.info("comparing the data with the model")
    try:
        _check(solved, report)
    except ConvergenceError as cause:
        # The check needs more digits than the posterior, which is right without them.
        _warn(f"the data could not be fully checked against the model: {cause}")


def _check(solved: SolvedProblem, report: Report) -> None:
    sets = measured_sets(solved)
    has_field = len(sets) < len(solved.data.sets)
    if solved.refined and has_field:
        # A field has only as many degrees of freedom as the mesh that it was given on.
        solved = solved.refined.first
    posterior, sensors = solved.representative, solved.sensors
    misfit = misfit_of(posterior)
    worst, line = "", len(report.lines)
    _put_misfit(solved, misfit, report)
    # Simulated readings have no outliers that a user could correct in a file.
    if not has_field and solved.data.truth is None:
        data = [each.given.data for each in sets]
        screen = Screen(posterior, data)
        is_skewed = solved.is_plain and sensors is not None and _suggest_model(solved, sensors)
        report.put("misfit.outliers", [])
        if _is_suspicious(solved, screen, misfit):
            from bayes_fem.learning.gross_errors import outliers_of

            _log.info("looking for outliers")
            found = outliers_of(posterior, data, screen, _is_fitted(solved))
            if (rest := _without_discounted(misfit, sets, found, report)) != misfit:
                del report.lines[line:]
                _put_misfit(solved, misfit := rest, report)
            _put_outliers(solved, sets, found, is_skewed, report)
        worst = _worst_reading(sets, report)
    if misfit.is_too_large:
        _warn(
            f"the model cannot explain the data: they scatter {misfit.ratio:.3g} times as much as "
            f"it expects{worst}. The results and their intervals cannot be trusted; "
            + _remedy(solved, report)
        )


def _without_discounted(
    misfit: Misfit, sets: list[Measured], found: "Outliers", report: Report
) -> Misfit:
    """The test without the gross outliers that Student's likelihood has already dealt with."""
    scores = []
    for index in found.indices:
        if isinstance(errors := _locate(sets, index)[0].data.likelihood, bf.Student):
            ratio = abs(report.residuals[index]) / report.noise_sds[index]
            scores.append(ndtri(max(stdtr(errors.dof, -ratio), 1e-300)))
    rest = max(misfit.chi_squared - float(np.sum(np.square(scores))), 0.0)
    return Misfit(rest, misfit.degrees_of_freedom - len(scores)) if scores else misfit


def _mesh_as_suspect(solved: SolvedProblem) -> str:
    """Return advice that blames the mesh if its estimate calls it too coarse, and otherwise ""."""
    error = solved.mesh_error
    if error is None or error.size_for() is None:
        return ""
    return (
        f"the first suspect is the mesh, whose error is about {error.mean:.2g} sd in the mean and "
        f"{error.std:.0%} in the sd: keep the data as they are, solve on a finer mesh, and see "
        "whether this warning remains"
    )


def _is_mesh_untested(solved: SolvedProblem) -> bool:
    """Return whether the posterior depends on a mesh whose error is not known."""
    has_mesh = not isinstance(solved.space, bf.MeshFreeSpace)
    return has_mesh and (solved.mesh_error is None or solved.fit_may_hide_error)


def _is_fitted(solved: SolvedProblem) -> bool:
    return bool(solved.file.problem.fitted)


def _is_suspicious(solved: SolvedProblem, screen: Screen, misfit: Misfit) -> bool:
    """Return whether to run the exact search for outliers. Rank 0 decides for all."""
    is_free = _is_fitted(solved) and len(screen.weighted) <= _FEW_FITTED
    is_unlikely = misfit.p_value < _SUSPICIOUS_P_VALUE
    return solved.space.comm.bcast(
        is_free or is_unlikely or len(screen.suspects(screen.weighted)) > 0
    )


def _put_misfit(solved: SolvedProblem, misfit: Misfit, report: Report) -> None:
    report.summary["misfit"] = {
        "chi_squared": misfit.chi_squared,
        "degrees_of_freedom": misfit.degrees_of_freedom,
        "ratio": misfit.ratio,
        "p_value": misfit.p_value,
        "too_large": misfit.is_too_large,
    }
    report.lines.append(
        f"Misfit: {misfit.ratio:.3g} times what the {'fitted ' * _is_fitted(solved)}model expects "
        f"(chi-squared {misfit.chi_squared:.6g} on {misfit.degrees_of_freedom:,} "
        "degrees of freedom)"
    )
    if not has_details(solved) or not (sets := measured_sets(solved)):
        return
    scores = report.residuals / report.noise_sds
    by_set = {
        name: {"readings": len(rows), "residual_rms": float(np.sqrt(np.mean(scores[rows] ** 2)))}
        for name, rows in by_name(sets).items()
    }
    report.put("misfit.sets", by_set)
    if len(by_set) > 1:
        parts = (f"{name} {each['residual_rms']:.2g}" for name, each in by_set.items())
        report.lines.append(f"Residuals over the sd of the noise, as an rms: {', '.join(parts)}")


def _locate(sets: list[Measured], index: int) -> tuple[Any, int]:
    """The set that holds one of all the readings, and the reading's index in it."""
    own = next(each for each in sets if index < each.rows.stop)
    return own.given, int(index) - own.rows.start


def _put_outliers(
    solved: SolvedProblem, sets: list[Measured], found: "Outliers", is_skewed: bool, report: Report
) -> None:
    if not len(found):
        return
    places = [_locate(sets, index) for index in found.indices]
    rows: list[dict[str, Any]] = [
        {
            **({} if solved.is_plain else {"set": given.name}),
            "line": None if given.rows is None else int(given.rows.rows[index]),
            "value": float(given.data.values[index]),
            "prediction": None if np.isnan(prediction) else float(prediction),
            "score": float(score),
        }
        for (given, index), prediction, score in zip(
            places, found.predictions, found.scores, strict=True
        )
    ]
    report.put("misfit.outliers", rows)
    named = [
        f"{given.data.label(index)} reads "
        + _against_prediction(row["value"], row["prediction"], found.scores[place])
        for place, ((given, index), row) in enumerate(
            zip(places, rows[:_OUTLIERS_SHOWN], strict=False)
        )
    ]
    if len(rows) > len(named):
        named.append("misfit.outliers in summary.json has the rest")
    count = "a gross outlier" if len(rows) == 1 else f"{len(rows)} gross outliers"
    if all(isinstance(given.data.likelihood, bf.Student) for given, _ in places):
        report.lines.append(f"Student's likelihood discounts {count}: {'; '.join(named)}.")
        return
    if blame := _mesh_as_suspect(solved):
        count = f"{len(rows)} reading(s) that the model cannot follow on this mesh"
        advice = f"Correct readings can do this, so {blame}"
    elif is_skewed:
        advice = "Skewed readings do this, so transform them before you remove any"
    else:
        advice = (
            f"The results{' and the fitted values' * _is_fitted(solved)} include "
            f"{'it' if len(rows) == 1 else 'them'}: check the value and the coordinates, "
            "and correct or remove what is wrong"
        )
        if all(given.data.is_gaussian for given, _ in places):
            advice += ', or discount such readings by noise.likelihood = "student"'
        if _is_mesh_untested(solved):
            advice += ". A coarse mesh does this to correct readings too, so try a finer one first"
    _warn(f"{count}{'' if found.is_complete else ', or more'}: {'; '.join(named)}. {advice}")


def _against_prediction(value: float, prediction: float | None, score: float) -> str:
    """Return words for a reading and its prediction, with enough digits to tell them apart."""
    gap = 0.0 if prediction is None else abs(value - prediction)
    words = f"{resolving(value, gap, 7)}, {abs(score):,.0f} sd from what the others predict"
    return words if prediction is None else f"{words} ({resolving(prediction, gap)})"


def _worst_reading(sets: list[Measured], report: Report) -> str:
    """Return a clause that names the worst-fitted reading, or "" if all are within 4 sd."""
    distances = np.abs(report.residuals) / report.noise_sds
    index = int(distances.argmax())
    if distances[index] < 4:
        return ""
    given, own = _locate(sets, index)
    label = given.data.label(own)
    return f", and the mean misses {label} by {distances[index]:.0f} times the sd of its error"


def _remedy(solved: SolvedProblem, report: Report) -> str:
    problem = solved.file.problem
    if blame := _mesh_as_suspect(solved):
        return blame
    if report.summary["misfit"].get("outliers"):
        return "see to the outliers first"
    scale = f"prior.{problem.prior.scale_key}"
    causes = ["the noise level and the prior may be too small"]
    if counts := [x.given for x in measured_sets(solved) if x.given.data.likelihood.is_discrete]:
        role = problem.likelihood_of(counts[0].name).size_key
        causes[0] = f'the prior may be too small or too smooth ({scale} can be "fit")'
        causes.append(f"the {role} may be wrong, or the events may come in clusters")
        if not (problem.prior.trend or problem.forward):
            causes.append('the counts may have a level of their own (prior.trend = ["1"])')
    elif measured_sets(solved):
        causes[0] += f' (noise.sd and {scale} can be "fit")'
        if solved.is_plain and not problem.prior.trend:
            causes.append('the readings may have a level of their own (prior.trend = ["1"])')
    else:
        causes[0] += f' ({scale} can be "fit")'
    if problem.forward:
        causes.insert(0, "the equation or its boundary conditions may not hold")
    elif not problem.prior.is_matern:
        causes.append("the prior may be wrong to fix u on the boundary")
    if _is_mesh_untested(solved):
        causes.append("the mesh may be too coarse for the data")
    return ", or ".join(causes)


def _suggest_model(solved: SolvedProblem, sensors: bf.Sensors) -> bool:
    """Suggest another model for counts and skewed readings; return whether they look like those.

    With a forward operator nothing is suggested, since transformed readings would no longer be
    linear in u.
    """
    values = sensors.values
    assert values is not None
    if solved.file.problem.forward or sensors.likelihood.is_discrete:
        return False
    if len(values) < _READINGS_TO_JUDGE_SKEW or values.min() < 0:
        return False
    are_whole = not (values % 1).any()
    if are_whole and values.max() == 1 and values.min() == 0:
        _warn(
            "the readings are all 0 or 1, and a Gaussian model predicts values outside that range. "
            'If they say whether something was present, set noise.likelihood = "binomial" in '
            "place of noise.sd"
        )
        return True
    if are_whole and values.any() and np.mean(values == 0) >= _LEAST_SHARE_OF_ZEROS:
        _warn(
            f"the readings are whole numbers and {np.mean(values == 0):.0%} of them are 0, so a "
            "Gaussian model predicts negative ones. If they are counts, set noise.likelihood = "
            '"poisson" in place of noise.sd, or "binomial" for counts out of a number of trials'
        )
        return True
    skewness = _skewness(values)
    if sensors.covariates is not None:
        # A skewed covariate can account for it.
        basis = np.linalg.qr(sensors.covariates).Q
        skewness = min(skewness, _skewness(values - basis @ (basis.T @ values)))
    # A few outliers raise the skewness too, but leave the quantiles as they are.
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    if skewness < _LEAST_SKEWNESS or high - middle <= _LEAST_LOPSIDEDNESS * (middle - low):
        return False
    function, sign = ("log", "all positive") if values.min() > 0 else ("sqrt", "never negative")
    column = solved.point_inputs.sensors.roles["value"]
    # In an expression, a heading such as 2019 would be read as a number.
    column = f"`{column}`" if is_number(column) else column
    _warn(
        f"the readings are {sign} and strongly skewed (skewness {_skewness(values):.2g}), which a "
        "Gaussian model does not describe: its intervals are too wide among low readings and too "
        f"narrow among high ones. Transform them in [data], as in columns = "
        f'{{value = "{function}({column})"}}'
        + '; or, if they are counts, set noise.likelihood = "poisson"'
        * are_whole
    )
    return True


def _skewness(values: NDArray) -> float:
    centred = values - values.mean()
    centred = centred / (np.abs(centred).max() or 1.0)
    return float(np.mean(centred**3) / (np.mean(centred**2) ** 1.5 or 1.0))


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=1)
