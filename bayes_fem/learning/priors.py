"""Fitting the usual families of priors, with starting values and limits in the user's units."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.fem.coefficients import isotropic_axes, positive_definite
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.manifolds import positions
from bayes_fem.fem.matern import Boundaries, matern
from bayes_fem.fem.matern_surfaces import anisotropy_in_space, anisotropy_size
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.fem.mesh_free_prior import MeshFreeMatern
from bayes_fem.fem.space import Space
from bayes_fem.learning.anisotropy import (
    FittedAnisotropy,
    anisotropy_of,
    first_anisotropy,
    stretch_parameters,
)
from bayes_fem.learning.data import are_sensors, sets_of
from bayes_fem.learning.empirical import Fit, Parameter, fit
from bayes_fem.learning.noise_levels import Fitted, Precisions
from bayes_fem.learning.pilot import sample_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.vecchia import MOST_EXACT
from bayes_fem.model.data import Data
from bayes_fem.model.differential import DifferentialOperator
from bayes_fem.model.operators import LARGEST_ORDER
from bayes_fem.model.prior import OperatorPrior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData

_SMOOTHNESS = Parameter(1.0, 0.25, 4.0)
_SAMPLE = 800


@dataclass(frozen=True, eq=False, repr=False)
class MaternFit(Fit):
    """The result of `fit_matern`.

    Attributes:
        shape: The range, the smoothness and the anisotropy, as arguments of `matern`.
    """

    shape: dict[str, Any]


def fit_matern(
    space: Space | MeshFreeSpace,
    data: GivenData,
    *,
    A: DifferentialOperator | None = None,
    range: Fitted | Parameter = "fit",
    sd: Fitted = "fit",
    smoothness: Fitted | Parameter = 1.0,
    n: Precisions = None,
    boundary: Boundaries = "robin",
    anisotropy: ArrayLike | FittedAnisotropy | None = None,
    mean: FieldLike | None = None,
    level: float = 0.95,
    seed: int = 0,
    **options: Any,
) -> MaternFit:
    """Fit a Matérn prior and the noise level by maximising the evidence. Collective.

    The fitted problem has sd = 1, and the τ of the result is the sd.

    Args:
        data, n, level, seed: As for `fit`.
        A: The differential operator. Without it, the data observe u itself.
        range, smoothness: A known value, "fit", or a `Parameter` with other limits. "fit" seeks
            the range between two cells and ten times the extent of the sensors, and the
            smoothness between 1/4 and 4.
        sd: A known value, or "fit".
        anisotropy: A known matrix; "fit" for an ellipse in the x-y plane and, in 3D, a vertical
            range; or "fit vertical" for a range of its own along the last axis only.
        boundary, mean: As for `matern`.
        options: Further arguments of `InverseProblem`, such as `forward`.

    Returns:
        A `MaternFit`, with the fitted values, their intervals and the posterior.
    """
    d, stretches = anisotropy_size(space.mesh), {}
    if isinstance(anisotropy, str):
        extents = (
            np.ptp(positions(space.mesh, data.points)[:, :d], axis=0)
            if are_sensors(data)
            else np.ones(d)
        )
        stretches, first = (
            stretch_parameters(anisotropy, extents),
            first_anisotropy(anisotropy, extents),
        )
    else:
        first = (
            np.eye(d) if anisotropy is None else positive_definite(anisotropy, d, "the anisotropy")
        )
    given = {
        "range": _range_of(space, data, first) if range == "fit" else range,
        "smoothness": _SMOOTHNESS if smoothness == "fit" else smoothness,
    }
    free = {name: value for name, value in given.items() if isinstance(value, Parameter)}
    fixed = {name: positive(given[name], f'{name}, if not "fit",') for name in given.keys() - free}

    def shape(values: Mapping[str, float]) -> dict[str, Any]:
        matrix = anisotropy_of(values, d) if stretches else anisotropy
        return fixed | {name: values[name] for name in free} | {"anisotropy": matrix}

    def model(neighbours: Array | None, **values: float) -> InverseProblem:
        prior = matern(space, boundary=boundary, mean=mean, **shape(values))
        if isinstance(prior, MeshFreeMatern) and neighbours is not None:
            prior = prior.with_neighbours_for(neighbours)
        return InverseProblem(A=A, prior=prior, **options)

    search = partial(fit, data=data, tau=sd, n=n, level=level, seed=seed, tau_name="sd")
    parameters = free | stretches
    if (
        stretches
        and isinstance(space, MeshFreeSpace)
        and are_sensors(data)
        and data.is_gaussian
        and len(data) > MOST_EXACT
    ):
        # The neighbours must suit the anisotropy, so a sample of the sensors gives that first.
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            rough = search(
                partial(model, None), data=sample_of(data, _SAMPLE), parameters=parameters
            ).values
        first = anisotropy_of(rough, d)
        parameters = {name: each.starting_at(rough[name]) for name, each in parameters.items()}
    found = search(partial(model, first), parameters=parameters)
    if stretches:
        found = replace(found, problem=model(None, **found.values).frozen())
    return MaternFit(**vars(found), shape=shape(found.values))


def fit_alpha(
    problem: InverseProblem,
    data: GivenData,
    *,
    tau: Fitted = "fit",
    n: Precisions = None,
    level: float = 0.95,
    seed: int = 0,
) -> Fit:
    """Fit the exponent α of a prior N(mean, τ²A0^−α) by maximising the evidence. Collective.

    The search starts from the exponent of the problem. The other arguments are as for `fit`.
    """
    problem = problem.frozen()
    prior, options = problem.prior, problem.options
    if not isinstance(prior, OperatorPrior):
        raise InputError("fitting α needs a prior whose covariance is a power of A0")
    start, least = -prior.covariance.order, problem.space.dimension / 2
    if prior.range is not None:
        raise InputError("for a Matérn prior, fit the smoothness with fit_matern")
    unscaled = replace(prior.covariance, scale=1.0)

    def model(alpha: float) -> InverseProblem:
        return InverseProblem(
            A=problem.A,
            forward=problem.forward_model if problem.A is None else None,
            prior=replace(
                prior, covariance=prior.covariance.scale * unscaled ** (alpha / start), stated=None
            ),
            noise=problem.noise,
            rtol=options.rtol,
            solver=options.solver,
            method=options.method,
            memory=options.memory,
            petsc_options=options.petsc,
            petsc_options_prefix=options.prefix,
        )

    upper = LARGEST_ORDER - 0.01
    alpha = Parameter(min(start, upper), min(least + 0.1, start), upper)
    return fit(model, data, tau=tau, n=n, parameters={"alpha": alpha}, level=level, seed=seed)


def _range_of(space: Space | MeshFreeSpace, data: GivenData, anisotropy: Array) -> Parameter:
    """The start and the limits of the search for a range, from the mesh and the sensors."""
    d = space.dimension
    # These lengths are in the coordinates in which the prior is isotropic.
    stretch = math.sqrt(np.linalg.det(anisotropy)) ** (1 / len(anisotropy))
    own = [x for x in sets_of(data) if isinstance(x, Data) and x.space.whole == space.whole]
    spacing = min(filter(None, (each.observation.node_spacing for each in own)), default=None)
    spacing, extent = (spacing or (space.volume / space.dofs) ** (1 / d)) / stretch, 0.0
    if own and all(map(are_sensors, own)):
        points = np.vstack([each.points for each in own if are_sensors(each)])
        axes = isotropic_axes(anisotropy_in_space(space.mesh, anisotropy))
        places = np.unique(positions(space.mesh, points)[:, : len(axes)], axis=0) @ axes
        extent = float(np.linalg.norm(np.ptp(places, axis=0)))
        if isinstance(space, MeshFreeSpace) and extent:
            # Far below the distance between sensors, the field cannot be told from noise.
            spacing = float(np.median(KDTree(places).query(places, [2])[0])) / 10
    extent = max(extent or space.volume ** (1 / d) / stretch, 2 * spacing)
    return Parameter(max(extent / 5, 3 * spacing), 2 * spacing, 10 * extent)
