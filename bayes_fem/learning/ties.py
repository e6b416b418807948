"""Readings that agree exactly, and so would pass for proof that there is no noise."""

import warnings

import numpy as np

from bayes_fem.errors import ModelWarning
from bayes_fem.fem.sensors import Sensors
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData


def without_ties(problem: InverseProblem, data: GivenData) -> GivenData:
    """The data from which to learn a noise level. Collective.

    A *tie* is a reading that equals another at the same place, or the value of the Dirichlet
    boundary that it lies on. If no such comparison shows a difference, the evidence grows without
    bound as the noise vanishes, so the ties are left out. A `ModelWarning` names them.
    """
    if not isinstance(data, Sensors) or data.values is None or not _are_values(data):
        return data
    places = np.column_stack([data.points, *([] if data.covariates is None else [data.covariates])])
    is_repeat, is_tie = _are_repeats(places), _are_repeats(np.column_stack([places, data.values]))
    if data.covariates is None:
        problem.refresh()
        model, base = problem.views.model_of(data.of), problem.fields.base
        on_boundary = data.on_dirichlet_boundary(model.range)
        u = problem.space.interpolate(0.0 if base is None else base, "u")
        known = problem.views.noiseless([data], u, problem.options)[0] if len(on_boundary) else 0
        rest = data.observation.gathered(data.owned_values - known)[on_boundary]
        is_repeat[on_boundary] = True
        is_tie[on_boundary] |= np.abs(rest) <= 1e-12 * np.abs(data.values[on_boundary])
    ties, differences = np.flatnonzero(is_tie), np.count_nonzero(is_repeat & ~is_tie)
    if len(ties) <= differences or is_tie.all():
        return data
    outcome = (
        "this lowers the fitted noise, so remove any that is a copy"
        if differences
        else "that would drive the fitted noise to zero, so it is left out"
    )
    warnings.warn(
        f"{data.listed(ties)}: a reading equals another at its place, or the value of its wall; "
        f"{outcome}",
        ModelWarning,
        stacklevel=3,
    )
    return data if differences else data.subset(np.flatnonzero(~is_tie))


def _are_values(data: Sensors) -> bool:
    """Whether each sensor reads the one value of the field at its point."""
    return data.observation.reads_points and len(data.points) == len(data)


def _are_repeats(rows: np.ndarray) -> np.ndarray:
    """Whether each row equals an earlier one."""
    is_repeat = np.ones(len(rows), dtype=bool)
    is_repeat[np.unique(rows, axis=0, return_index=True)[1]] = False
    return is_repeat
