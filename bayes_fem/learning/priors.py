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
from bayes_fem.learning.data import are_sensors
from bayes_fem.learning.empirical import Fit, Fitted, Parameter, fit
from bayes_fem.model.data import Data
from bayes_fem.model.differential import DifferentialOperator
from bayes_fem.model.operators import LARGEST_ORDER
from bayes_fem.model.prior import OperatorPrior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData

_SMOOTHNESS = Parameter(1.0, 0.25, 4.0)


def fit_matern(
    space: Space,
    data: GivenData,
    *,
    A: DifferentialOperator | None = None,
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
    """Fit a Matérn prior and the noise level by maximising the evidence. Collective.

    The fitted problem has sd = 1, and the τ of the result is the sd.

    Args:
        data, n, level, seed: As for `fit`.
        A: The differential operator. Without it, the data observe u itself.
        range, smoothness: A known value, "fit", or a `Parameter` with other limits. "fit" seeks
            the range between two cells and ten times the extent of the sensors, and the
            smoothness between 1/4 and 4.
        sd: A known value, or "fit".
        boundary, anisotropy, mean: As for `matern`.
        options: Further arguments of `InverseProblem`.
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
    data: GivenData,
    *,
    tau: Fitted = "fit",
    n: Fitted | None = None,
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
            prior=replace(prior, covariance=prior.covariance.scale * unscaled ** (alpha / start)),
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


def _range_of(space: Space, data: GivenData, anisotropy: ArrayLike | None) -> Parameter:
    """The start and the limits of the search for a range, from the mesh and the sensors."""
    d = space.dimension
    spacing = data.observation.node_spacing if isinstance(data, Data) else None
    spacing = spacing or (space.volume / space.dofs) ** (1 / d)
    extent = np.linalg.norm(np.ptp(data.points, axis=0)) if are_sensors(data) else 0.0
    extent = max(extent or space.volume ** (1 / d), 2 * spacing)
    stretch = 1.0
    if anisotropy is not None:
        stretch = math.sqrt(np.linalg.det(positive_definite(anisotropy, d, "the anisotropy")))
    lengths = np.array([max(extent / 5, 3 * spacing), 2 * spacing, 10 * extent])
    return Parameter(*map(float, lengths / stretch ** (1 / d)))
