"""Telling the user when the mesh or a wall, and not the data or the prior, limits the result."""

import warnings

import numpy as np

from bayes_fem.errors import ModelWarning
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.model.data import Readings

_NODES_PER_RANGE = 5


def warn_if_too_coarse(equations: NormalEquations, prior_range: float | None) -> None:
    space, sensors = equations.space, equations.sensors
    spacing = None if sensors is None else sensors.node_spacing
    spacing = spacing or (space.volume / space.pencil.size) ** (1 / space.dimension)
    # A wave with the wavenumber 1/h has 2π nodes.
    candidates = spacing * 2.0 ** -np.arange(0, 30, 0.25)
    with np.errstate(over="ignore"):
        weights = equations.weight_needed(candidates**-2)
    needs = {}
    if weights[0] < equations.density:
        needs["the noise level"] = candidates[np.argmax(weights >= equations.density) or -1]
    if prior_range is not None and spacing > prior_range / _NODES_PER_RANGE:
        needs["the range of the prior"] = prior_range / _NODES_PER_RANGE
    if needs:
        warnings.warn(
            f"the mesh is too coarse for {' and '.join(needs)}: its nodes are about {spacing:.2g} "
            f"apart, and {min(needs.values()):.2g} would do",
            ModelWarning,
            stacklevel=4,
        )


def warn_of_readings_on_walls(sensors: Readings) -> None:
    """Name the sensors that lie where the state is prescribed. Collective."""
    if len(blind := sensors.on_walls()):
        warnings.warn(
            f"{sensors.listed(blind)}: on a Dirichlet wall the state is given, so the model cannot "
            "follow a reading there, and learns nothing of u from it. If the wall's value is not "
            "known, use other walls or a Matérn prior",
            ModelWarning,
            stacklevel=3,
        )
