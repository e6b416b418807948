"""Fitting the usual families of priors, with starting values and limits in the user's units."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError, positive
from bayes_fem.fem.coefficients import positive_definite
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.matern import Boundaries, matern
from bayes_fem.fem.space import Space
from bayes_fem.learning.data import Data, are_sensors
from bayes_fem.learning.empirical import Fit, Fitted, Parameter, fit
from bayes_fem.model.forward import Differential
from bayes_fem.model.operators import LARGEST_ORDER
from bayes_fem.posterior.problem import InverseProblem

_SMOOTHNESS = Parameter(1.0, 0.25, 4.0)


def fit_matern(
    space: Space,
    data: Data,
    *,
    A: Differential | None = None,
    range: Fitted | Parameter = "fit",
    sd: Fitted = "fit",
    smoothness: Fitted | Parameter = 1.0,
    n: Fitted | None = None,
    boundary: Boundaries = "robin",
    anisotropy: ArrayLike | None = None,
    mean: FieldLike | None = None,
    level: float = 0.95,
    seed: int = 0,
    **options: Any,
) -> Fit:
    """`fit` for the prior of `matern`. The fitted problem has sd = 1, and its τ is the sd.

    "fit" seeks the range between two cells and ten times the extent of the sensors, and the
    smoothness between 1/4 and 4; a `Parameter` sets other limits. `options` go to `InverseProblem`.
    """
    given = {
        "range": _range_of(space, data, anisotropy) if range == "fit" else range,
        "smoothness": _SMOOTHNESS if smoothness == "fit" else smoothness,
    }
    free = {name: value for name, value in given.items() if isinstance(value, Parameter)}
    fixed = {name: positive(given[name], f'{name}, if not "fit",') for name in given.keys() - free}

    def model(**values: float) -> InverseProblem:
        prior = matern(
            space, boundary=boundary, anisotropy=anisotropy, mean=mean, **fixed, **values
        )
        return InverseProblem(A=A, prior=prior, **options)

    return fit(model, data, tau=sd, n=n, parameters=free, level=level, seed=seed, tau_name="sd")


def fit_alpha(
    problem: InverseProblem,
    data: Data,
    *,
    tau: Fitted = "fit",
    n: Fitted | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> Fit:
    """`fit` for the exponent of a prior N(mean, τ²A0^−α), starting from that of the problem."""
    problem = problem.frozen()
    prior, options = problem.prior, problem.options
    start, least = -prior.covariance.order, problem.space.dimension / 2
    if prior.range is not None:
        raise InputError("for a Matérn prior, fit the smoothness with fit_matern")
    unscaled = replace(prior.covariance, scale=1.0)

    def model(alpha: float) -> InverseProblem:
        return InverseProblem(
            A=problem.A,
            prior=replace(prior, covariance=prior.covariance.scale * unscaled ** (alpha / start)),
            noise=problem.noise,
            rtol=options.rtol,
            method=options.method,
            petsc_options=options.petsc,
            petsc_options_prefix=options.prefix,
        )

    upper = LARGEST_ORDER - 0.01
    alpha = Parameter(min(start, upper), min(least + 0.1, start), upper)
    return fit(model, data, tau=tau, n=n, parameters={"alpha": alpha}, level=level, seed=seed)


def _range_of(space: Space, data: Data, anisotropy: ArrayLike | None) -> Parameter:
    d = space.dimension
    spacing = getattr(data, "node_spacing", None) or (space.volume / space.dofs) ** (1 / d)
    extent = np.linalg.norm(np.ptp(data.points, axis=0)) if are_sensors(data) else 0.0
    extent = max(extent or space.volume ** (1 / d), 2 * spacing)
    stretch = 1.0
    if anisotropy is not None:
        stretch = math.sqrt(np.linalg.det(positive_definite(anisotropy, d, "the anisotropy")))
    lengths = np.array([max(extent / 5, 3 * spacing), 2 * spacing, 10 * extent])
    return Parameter(*map(float, lengths / stretch ** (1 / d)))
