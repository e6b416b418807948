"""Noticing sensors in boreholes, whose field is rarely as smooth in depth as it is across."""

import warnings

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from bayes_fem.app.problem_file.prior import PriorTable
from bayes_fem.errors import ModelWarning

_LEAST_RATIO, _FEWEST_SENSORS, _SENSORS_EXAMINED, _MOST_IN_A_HOLE = 10, 10, 100, 1000


def warn_of_two_scales(prior: PriorTable, points: NDArray[np.float64]) -> None:
    """Warn if an isotropic Matérn prior meets sensors that are far closer in depth than across."""
    if not prior.is_matern or prior.anisotropy is not None or points.shape[1] < 3:
        return
    places = np.unique(points, axis=0)
    if len(places) < _FEWEST_SENSORS:
        return
    some = places[:: 1 + len(places) // _SENSORS_EXAMINED]
    nearest = KDTree(places).query(some, range(2, min(len(places), _MOST_IN_A_HOLE) + 1))[1]
    offsets = places[nearest] - some[:, None]
    across, down = np.linalg.norm(offsets[..., :2], axis=2), np.abs(offsets[..., 2])
    vertical = float(np.median(np.where(down > across, down, np.inf).min(axis=1)))
    horizontal = float(np.median(np.where(down > across, np.inf, across).min(axis=1)))
    if _LEAST_RATIO * vertical < horizontal < np.inf:
        warnings.warn(
            f"the sensors have two scales, as in boreholes: they are about {vertical:.2g} apart in "
            f"depth and {horizontal:.2g} across, but the prior has one range for all directions. "
            'If the field is layered, set prior.anisotropy = "fit vertical"',
            ModelWarning,
            stacklevel=2,
        )
