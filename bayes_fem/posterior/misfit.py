"""The goodness of fit: how far the data are from the model, against how far it expects them.

The statistic is the minimum over u, and over the coefficients of any trend, of the weighted squared
residuals plus the prior's penalty. It equals yᵀΓ⁻¹y for the covariance Γ of the data under the
model, so it has a chi-squared distribution if the model is right.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc

from bayes_fem.linalg.krylov import gmres
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Readings
from bayes_fem.model.types import GivenField
from bayes_fem.posterior.penalty import penalties
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.solvers.equations import Forcing, NormalEquations, Solution

# With very many readings any model is rejected, so the excess must also be large enough to matter.
_SIGNIFICANCE, _LEAST_RATIO = 1e-4, math.sqrt(2)
# The solver may move the statistic by this share of its standard deviation.
_ACCURACY = 0.03


@dataclass(frozen=True)
class Misfit:
    """A chi-squared test of the model against the data.

    Attributes:
        chi_squared: The minimum of the weighted squared residuals plus the prior's penalty.
        degrees_of_freedom: Its mean if the model is right: the number of readings less that of
            covariates, or for a field the number of free nodes at which it is observed.
    """

    chi_squared: float
    degrees_of_freedom: int

    @property
    def ratio(self) -> float:
        """The scatter of the data over what the model expects; near 1 if the model is right."""
        return math.sqrt(self.chi_squared / max(self.degrees_of_freedom, 1))

    @property
    def p_value(self) -> float:
        """The probability, if the model is right, of a misfit at least this large."""
        return float(chdtrc(max(self.degrees_of_freedom, 1), self.chi_squared))

    @property
    def is_too_large(self) -> bool:
        """Whether the model cannot explain the data: p < 10⁻⁴, and χ² is over twice its mean."""
        return self.p_value < _SIGNIFICANCE and self.ratio > _LEAST_RATIO


def misfit(
    problem: InverseProblem,
    data: GivenField | Readings,
    *,
    n: float | None = None,
    tau: float = 1.0,
) -> Misfit:
    """Test whether the model can explain the data. Collective.

    The arguments are those of `problem.condition`. If n or tau were fitted to these data, the fit
    has already brought the ratio near 1.
    """
    return misfit_of(problem.condition(data, n=n, tau=tau), problem.options)


def misfit_of(posterior: Posterior, options: SolverOptions) -> Misfit:
    """The `misfit` behind a posterior whose mean was solved for with these options. Collective.

    It costs no solve, unless the error of the mean would show in the statistic.
    """
    equations, trend, n = posterior.equations, posterior.trend, posterior.n
    sensors, data = equations.sensors, trend.residuals
    if sensors is None:
        data, count = equations.space.pencil.unload(data), equations.space.pencil.size
    elif sensors.is_field:
        data, count = _projected(sensors, data)
    else:
        count = len(sensors) - len(trend.mean)
    if trend.chi_squared is not None:
        return Misfit(trend.chi_squared, count)

    # At the minimum the statistic is the product of the weighted data with the residuals.
    weighted = _weighted(equations, data, options)
    residuals = _residuals(equations, data, trend.means)
    square, value = (n * float(paired(equations.space, weighted, x)) for x in (data, residuals))
    allowed = _ACCURACY * math.sqrt(max(count, 1))
    if options.rtol * square <= allowed:
        return Misfit(max(value, 0.0), count)
    # The sum itself feels the error of the mean only squared, but most on the shortest waves.
    means, space = trend.means, equations.space
    steepest = n * equations.lam / equations.C0.symbol(np.array([space.pencil.highest]))[0]
    square += steepest * float(paired(space, space.pencil.load(means.u[0]), means.u[0]))
    forcing = Forcing(data=data[None])
    if sensors is None:
        forcing = Forcing(data=space.pencil.load(data)[None], likely_state=data[None])
    if options.rtol**2 * square > allowed:
        options = options.tighter(1e-4)
        means = space.solver(equations, options, 1).solve(forcing)
        residuals = _residuals(equations, data, means)
    assert forcing.data is not None
    penalty = penalties(equations, forcing.data, means, options)[0, 0]
    total = paired(space, _weighted(equations, residuals, options), residuals) + penalty
    return Misfit(n * float(total), count)


def _residuals(equations: NormalEquations, data: Array, means: Solution) -> Array:
    state, sensors = means.state[0], equations.sensors
    return data - (state if sensors is None else sensors.read(state))


def _weighted(equations: NormalEquations, data: Array, options: SolverOptions) -> Array:
    """The data times the precision of their noise over n; for a field, as a dual vector."""
    if equations.sensors is not None:
        return equations.weights * data
    return equations.space.pencil.load((equations.C1**-1).action(options.tighter(1e-2))(data))


def _projected(region: Readings, values: Array) -> tuple[Array, int]:
    """The L² projection of a region's data on the finite elements there, and their number.

    A region has more quadrature points than nodes. What the projection leaves out has no effect on
    the posterior, and its size under the model depends on how the data were sampled.
    """
    comm = region.space.comm
    mass: Any = region.gram(region.weights)
    is_inside = mass.diagonal > 0
    scales = is_inside / np.sqrt(np.where(is_inside, mass.diagonal, 1))
    load = scales * region.spread(region.weights * values)
    count = int(comm.allreduce(is_inside.sum()))
    if not (size := global_norm(comm, load)):
        return np.zeros(len(values)), count
    found, progress = gmres(
        lambda x: scales * (mass @ (scales * x)), load, 1e-10 * size, comm, SolverOptions()
    )
    progress.require_convergence("the projection of the data")
    return region.read(scales * found), count
