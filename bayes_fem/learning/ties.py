"""Readings that agree exactly, and so would pass for proof that there is no noise."""

import warnings

import numpy as np

from bayes_fem.errors import ModelWarning
from bayes_fem.fem.sensors import Sensors
from bayes_fem.learning.data import Data
from bayes_fem.posterior.problem import InverseProblem


def without_ties(problem: InverseProblem, data: Data) -> Data:
    """The data from which to learn a noise level. Collective.

    A *tie* is a reading that equals another at the same place, or the value of the Dirichlet wall
    that it lies on. If no such comparison shows a difference, the evidence grows without bound as
    the noise vanishes, so the ties are left out. A `ModelWarning` names them.
    """
    if not isinstance(data, Sensors) or data.values is None:
        return data
    places = np.column_stack([data.points, *([] if data.covariates is None else [data.covariates])])
    is_repeat, is_tie = _are_repeats(places), _are_repeats(np.column_stack([places, data.values]))
    if data.covariates is None:
        problem.refresh()
        on_walls = data.on(problem.A.space).on_walls()
        rest = data.gathered(problem.less_known_state(data).owned_values)[on_walls]
        is_repeat[on_walls] = True
        is_tie[on_walls] |= np.abs(rest) <= 1e-12 * np.abs(data.values[on_walls])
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


def _are_repeats(rows: np.ndarray) -> np.ndarray:
    """Whether each row equals an earlier one."""
    is_repeat = np.ones(len(rows), dtype=bool)
    is_repeat[np.unique(rows, axis=0, return_index=True)[1]] = False
    return is_repeat
