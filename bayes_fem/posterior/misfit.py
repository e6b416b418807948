"""The goodness of fit: how far the data are from the model, against how far it expects them.

The statistic is the minimum over u, and over the coefficients of any trend, of the weighted squared
residuals plus the prior's penalty. It equals yᵀΓ⁻¹y for the covariance Γ of the data under the
model, so it has a chi-squared distribution if the model is right.

For a nonlinear model that holds about as well as the Laplace approximation does. With errors that
are not Gaussian, the residuals are quantile residuals, which are normal even for rare events.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import chdtrc

from bayes_fem.errors import InputError
from bayes_fem.linalg.krylov import gmres
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.composite_observations import slices_of
from bayes_fem.model.misfit_terms import ReadingsTerm
from bayes_fem.posterior.penalty import penalties
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.predictive import normal_scores
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData
from bayes_fem.posterior.stand_ins import stand_ins
from bayes_fem.solvers.equations import RightHandSide, Solution
from bayes_fem.solvers.plan import solver_for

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
    problem: InverseProblem, data: GivenData, *, n: float | None = None, tau: float = 1.0
) -> Misfit:
    """Test whether a model can explain the data. Collective.

    If n or tau were fitted to these data, the fit has already brought the ratio near 1.

    Args:
        problem: The prior and the forward model.
        data: A field, sensors, a region with values, or a list of these.
        n: The precision of the noise of all data that have no sd of their own.
        tau: The scale of the prior.
    """
    return misfit_of(problem.condition(data, n=n, tau=tau, check=False))


def misfit_of(posterior: Posterior) -> Misfit:
    """Test whether the model of a posterior can explain its data. Collective.

    It costs no solve, unless the solver's error in the mean would show in the statistic.
    """
    found = _of_linear_problem(posterior)
    if posterior.mode is None:
        return found
    statistic = found.chi_squared
    for each in stand_ins(posterior.mode.point):
        tails = partial(each.likelihood.tails, predicted=each.predicted)
        scores = normal_scores(tails, each.values, each.likelihood.is_discrete)
        statistic += float(scores @ scores) - 2 * each.misfit
    return Misfit(max(float(statistic), 0.0), found.degrees_of_freedom)


def _of_linear_problem(posterior: Posterior) -> Misfit:
    equations, trend, n = posterior.equations, posterior.trend, posterior.n
    term, space, options = equations.misfit, equations.space, posterior.problem.options
    if not term.noise_space.size:
        raise InputError("the misfit test needs data")
    data, count = _resolved_data(posterior)
    if trend.chi_squared is not None and not posterior.problem.data.is_field:
        return Misfit(trend.chi_squared, count)

    # At the minimum the statistic is the product of the weighted data with the residuals.
    weigh, means = term.weighting(options.tighter(1e-2)), trend.means
    weighted, residuals = weigh(data), data - term.apply(means.state[0])
    square, value = (n * float(paired(space, weighted, x)) for x in (data, residuals))
    allowed = _ACCURACY * math.sqrt(max(count, 1))
    if options.rtol * square <= allowed:
        return Misfit(max(value, 0.0), count)

    def least(means: Solution, options: SolverOptions) -> float:
        rest, penalty = (
            data - term.apply(means.state[0]),
            penalties(equations, data[None], means, options),
        )
        return n * float(paired(space, weigh(rest), rest) + penalty[0, 0])

    # The sum of misfit and penalty has only the square of the mean's relative error.
    if options.rtol**2 * square <= allowed:
        found = least(means, options)
        # The bound on the penalty's error is far too high on a graded mesh, where a few cells are
        # tiny. There the two forms of the statistic, whose errors differ in kind, vouch for it.
        is_confirmed = means.penalty is not None or abs(found - value) <= allowed
        if is_confirmed or options.rtol**2 * _largest_penalty(posterior) <= allowed:
            return Misfit(found, count)
    options = options.tighter(1e-4)
    likely = None if equations.readings is not None else space.solve_mass(data)[None]
    rhs = RightHandSide(data=data[None], likely_state=likely)
    return Misfit(least(solver_for(equations, options).solve(rhs), options), count)


def _largest_penalty(posterior: Posterior) -> float:
    """A bound on the prior's penalty for any field as large as the mean; infinite if unknown."""
    if (covariance := posterior.equations.prior.operator) is None:
        return math.inf
    space, mean = posterior.space, posterior.trend.means.u[0]
    least_variance = covariance.symbol(np.array([covariance.laplacian.pencil.highest]))[0]
    return float(paired(space, space.apply_mass(mean), mean) / least_variance) / posterior.tau**2


def _resolved_data(posterior: Posterior) -> tuple[Array, int]:
    """This rank's data less the trend, with fields projected, and the degrees of freedom."""
    equations, trend = posterior.equations, posterior.trend
    if (term := equations.readings) is None:
        return trend.residuals, equations.misfit.noise_space.size
    parts, pieces, count = term.observation.parts, [], -len(trend.mean)
    for part, own in zip(parts, slices_of(parts), strict=True):
        values, size = trend.residuals[own], len(part)
        if part.volumes is not None and part.matrix is not None:
            vector, size = projection(ReadingsTerm(part, term.weights[own]), values)
            values = part.apply(vector)
        pieces.append(values)
        count += size
    return np.concatenate(pieces), count


def projection(region: ReadingsTerm, values: Array) -> tuple[Array, int]:
    """The L² projection of a region's data on the finite elements there, and their number.

    A region has more quadrature points than nodes. What the projection leaves out has no effect on
    the posterior, and its size under the model depends on how the data were sampled. Collective.
    """
    comm, mass = region.space.comm, region.sparse_hessian(1.0)
    is_inside = mass.diagonal > 0
    scales = is_inside / np.sqrt(np.where(is_inside, mass.diagonal, 1))
    dual = scales * region.apply_adjoint(region.weights * values)
    count = int(comm.allreduce(is_inside.sum()))
    if not (size := global_norm(comm, dual)):
        return np.zeros(len(dual)), count
    found, progress = gmres(
        lambda x: scales * (mass @ (scales * x)), dual, 1e-10 * size, comm, SolverOptions()
    )
    progress.require_convergence("the projection of the data")
    return scales * found, count
