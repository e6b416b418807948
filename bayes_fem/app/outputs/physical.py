"""What `solve` reports of a physical quantity that is a known function of one field.

Its intervals are those of that field, transformed, so they keep its sign and its bounds.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.outputs.formulas import Quantity, formulas_of, quantities_of
from bayes_fem.app.outputs.subjects import Subject
from bayes_fem.app.problem_file.forward import STATE
from bayes_fem.app.problem_file.nonlinear_rules import physical_names
from bayes_fem.app.reporting.report import Report, summarise
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.parallel import failing_together


def require_known_names(solved: SolvedProblem) -> None:
    """Refuse a threshold or an integral of a quantity that the model lacks. Collective."""
    if not (asked := physical_names(solved.file.problem)):
        return
    known = sorted({x.name for x in quantities_of(solved)} | {x.name for x in formulas_of(solved)})
    for key, name in asked.items():
        if name not in known:
            with solved.file.blaming(key):
                raise InputError(f"{name!r} is none of the physical quantities {', '.join(known)}")


def steady_fields(solved: SolvedProblem, report: Report) -> None:
    """Report the fields of each quantity that is the same at all times. Collective."""
    for each in quantities_of(solved):
        if not each.subject.varies and "t" not in each.variables:
            for name, field in fields_of(solved, each):
                if isinstance(field, bf.Estimate):
                    report.put_field(name, field)
                else:
                    report.fields[name] = field


def fields_of(
    solved: SolvedProblem, quantity: Quantity, time: float | None = None
) -> Iterator[tuple[str, Any]]:
    """Its Functions and Estimates at one time, by name; none if it cannot be mapped. Collective."""
    subject, name, posterior = quantity.subject, quantity.name, solved.posterior
    covariates = solved.covariates_at(time) if quantity.has_trend else None
    is_placed = bool(subject.labels) and set(quantity.variables) - {"t"}
    if is_placed or (quantity.has_trend and not covariates):
        return
    transform, of = (
        quantity.transform(time),
        solved.view(STATE if covariates else subject.name, time),
    )
    yield (
        f"{name}_map",
        _applied(transform, solved.representative.mean_of(of, covariates=covariates), subject),
    )
    if solved.data.truth is not None and not (subject.is_state or solved.maps_residual_only):
        yield (
            f"{name}_truth",
            _applied(transform, subject.part_of(solved.data.truth, time), subject),
        )
    if subject.std_key not in solved.output.compute and not (subject.labels and subject.varies):
        return
    given: dict[str, Any] = {"of": of, "covariates": covariates, "transform": transform}
    options = {} if solved.sampled else solved.std_options
    try:
        yield f"{name}_median", posterior.median_of(**given, **options)
        band = posterior.band(solved.output.level, **given, **options)
        yield from zip((f"{name}_lower", f"{name}_upper"), band, strict=True)
        if (threshold := solved.output.thresholds.get(name)) is not None:
            yield f"{name}_exceedance", posterior.exceedance(threshold, **given, **options)
        mean = posterior.mean_of(**given, **options)
        std = posterior.std(**given, **options)
    except InputError as cause:
        warn_of_gap(name, cause)
        return
    error = solved.sampled and solved.sampled.mean_error(**given)
    yield f"{name}_mean", bf.Estimate(mean, error, False) if error is not None else mean
    yield f"{name}_std", std


def warn_of_gap(name: str, cause: InputError) -> None:
    """Say that some results of a quantity are missing, since the library has refused them."""
    warnings.warn(f"some results for {name} are left out, since {cause}", ModelWarning, 1)


def _applied(transform: bf.Transform, field: fem.Function, subject: Subject) -> fem.Function:
    found = fem.Function(field.function_space)
    function = transform.bound(lambda known: subject.space.interpolate(known).x.array)
    with failing_together(subject.space.comm):
        found.x.array[:] = function(field.x.array)
    return found


def statistics(
    solved: SolvedProblem, name: str, found: Any, function: Callable[[NDArray], NDArray]
) -> dict[str, Any]:
    """The `summarise` of a function of some numbers, with its "median". Nothing communicates."""
    row: dict[str, Any] = {}
    try:
        transformed = found.transformed(function)
        row["median"] = transformed.median
        row["lower"], row["upper"] = transformed.interval(solved.output.level)
        if name in solved.output.thresholds:
            row["exceedance"] = transformed.exceedance(solved.output.thresholds[name])
        return {"median": row["median"], **summarise(transformed, solved.output.level), **row}
    except InputError as cause:
        warn_of_gap(name, cause)
        return row
