"""Telling the user when the mesh or a wall, and not the data or the prior, limits the result."""

import warnings

import numpy as np

from bayes_fem.errors import ModelWarning
from bayes_fem.model.data import Data
from bayes_fem.model.spaces import Discretisation
from bayes_fem.solvers.equations import NormalEquations

_NODES_PER_RANGE = 5

RULE_OF_THUMB = "the mesh is too coarse for the (noise level|range of the prior)"
"""A filter for the warning of `warn_if_too_coarse`, for code that estimates the error itself."""


def warn_if_too_coarse(equations: NormalEquations) -> None:
    """Warn if the mesh cannot hold the waves that the data or the prior call for. Collective."""
    space, readings, prior_range = equations.space, equations.readings, equations.prior.range
    spacing = None if readings is None else readings.observation.node_spacing
    spacing = spacing or (space.volume / space.size) ** (1 / space.dimension)
    needs = {}
    if (structure := equations.structure) is not None:
        # A wave with the wavenumber 1/h has 2π nodes.
        candidates = spacing * 2.0 ** -np.arange(0, 30, 0.25)
        with np.errstate(over="ignore"):
            densities = structure.density_needed(candidates**-2)
        if densities[0] < structure.density:
            needs["the noise level"] = candidates[np.argmax(densities >= structure.density) or -1]
    if prior_range is not None and spacing > prior_range / _NODES_PER_RANGE:
        needs["the range of the prior"] = prior_range / _NODES_PER_RANGE
    if needs:
        warnings.warn(
            f"the mesh is too coarse for {' and '.join(needs)}: its nodes are about {spacing:.2g} "
            f"apart, and {min(needs.values()):.2g} may do; posterior.mesh_error() tells more",
            ModelWarning,
            stacklevel=4,
        )


def warn_of_readings_on_boundary(data: Data, states: Discretisation) -> None:
    """Name the sensors that lie where the space of the state prescribes its value. Collective."""
    if not len(blind := data.on_dirichlet_boundary(states)):
        return
    if len(inside := data.off_boundary(blind)):
        warnings.warn(
            f"{data.listed(inside)}: the nodes around this place inside the domain all lie on "
            "Dirichlet walls, so on this mesh the model cannot follow a reading there, and learns "
            "nothing of u from it. Smaller cells there, or a higher degree, would let it count",
            ModelWarning,
            stacklevel=4,
        )
    if len(blind := np.setdiff1d(blind, inside)):
        warnings.warn(
            f"{data.listed(blind)}: on a Dirichlet wall the state is given, so the model cannot "
            "follow a reading there, and learns nothing of u from it. If the wall's value is not "
            "known, use other walls or a Matérn prior",
            ModelWarning,
            stacklevel=4,
        )
