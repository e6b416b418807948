"""The hyperparameters that a problem file marks "fit": maximising or integrating over them."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

from scipy.special import ndtri

import bayes_fem as bf
from bayes_fem import learning
from bayes_fem.app.problem_file.values import FIT, fixed
from bayes_fem.app.solving.prepared import PreparedProblem
from bayes_fem.app.solving.search_limits import search_limits
from bayes_fem.errors import ModelWarning
from bayes_fem.learning.data import with_precision
from bayes_fem.learning.hyperposterior import Distribution
from bayes_fem.posterior.problem import GivenData

_log = logging.getLogger(__name__)

# The probability that a hyperprior gives to the interval that states it.
_STATED_PROBABILITY = 0.95
# A second search goes no lower than its start over this factor.
_NEARBY = 10


@dataclass(frozen=True)
class ConditioningInputs:
    """The arguments of `InverseProblem.condition`, with a number for each value marked "fit".

    Attributes:
        problem: The inverse problem.
        data: The observations; None when the first sensors are being placed.
        n: The precision of the noise; None if the sensors have their own standard deviations.
        tau: The scale of the prior.
    """

    problem: bf.InverseProblem
    data: GivenData | None
    n: float | None
    tau: float

    @classmethod
    def of(cls, prepared: PreparedProblem, fit: learning.Fit | None) -> Self:
        """Take the fitted values or, if `fit` is None, the numbers in the problem file."""
        if fit:
            return cls(fit.problem, fit.data, fit.n, fit.tau)
        return cls(prepared.problem, prepared.data.observed, prepared.precision, prepared.scale)

    @classmethod
    def at_medians(
        cls,
        prepared: PreparedProblem,
        problem: bf.InverseProblem,
        posterior: learning.HierarchicalPosterior,
    ) -> Self:
        """Take the posterior medians of the prior's scale and of the noise level."""
        has_levels = len(prepared.data.sets) > 1 or not prepared.file.problem.is_gaussian
        data = posterior.data if has_levels else _observed(prepared)
        medians = {name: marginal.median for name, marginal in posterior.marginals.items()}
        tau, n = (
            medians.pop("tau", prepared.file.problem.scale),
            None if has_levels else prepared.precision,
        )
        for noise in medians.values():
            data, n = with_precision(data, noise**-2)
        return cls(problem, data, n, fixed(tau))


@dataclass(frozen=True, eq=False, repr=False)
class ShapeFit(learning.Fit):
    """A fit whose `shape` holds the fitted arguments of `ModelBuilder.problem`."""

    shape: dict[str, Any]


def maximise_evidence(prepared: PreparedProblem) -> learning.Fit | None:
    """Fit the values marked "fit" by maximising the marginal likelihood. Collective.

    Returns:
        The fit, or None if nothing is marked or `[hyperprior]` covers all that is.
    """
    problem, model = prepared.file.problem, prepared.model
    unknown = next(iter(prepared.unknowns.values()))
    prior, is_single = unknown.table, not prepared.is_joint
    shapes_fitted = set(model.first_guesses()) - {prior.scale_key}
    if not (shapes_fitted if problem.hyperprior else problem.fitted):
        return None
    _log.info("fitting %s", ", ".join(problem.fitted))
    data = _observed(prepared)
    common: dict[str, Any] = {
        "n": prepared.data.precisions,
        "level": prepared.output.level,
        "seed": prepared.seed,
    }
    with prepared.file.blaming():
        if is_single and prior.range is not None and not prior.varies:
            return learning.fit_matern(
                unknown.space,
                data,
                A=model.A,
                forward=model.forward,
                range=prior.range,
                sd=prior.scale,
                smoothness=prior.smoothness,
                **model.matern_options(unknown),
                **model.solver_options,
                **common,
            )
        if is_single and not (prior.varies or prior.has_few_values):
            method = learning.fit_alpha if prior.alpha == FIT else learning.fit
            return method(prepared.problem, data, tau=prior.tau, **common)
        limits = search_limits(prepared)
        search: Callable[..., learning.Fit] = partial(
            learning.fit, tau=problem.scale, tau_name=prior.scale_key, **common
        )
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            found = search(model.problem if limits else prepared.problem, data, parameters=limits)
            if prepared.is_joint and problem.fits_noise and limits.keys() & found.at_boundary:
                found = _searched_again(prepared, search, limits, found)
    for note in found.notes:
        warnings.warn(note, ModelWarning, stacklevel=1)
    return ShapeFit(**vars(found), shape={name: found.values[name] for name in limits})


def _searched_again(
    prepared: PreparedProblem,
    search: Callable[..., learning.Fit],
    limits: dict[str, learning.Parameter],
    first: learning.Fit,
) -> learning.Fit:
    """The better of a fit at a limit and one that is kept away from there. Collective.

    While the noise is still taken to be large, it can absorb a weak unknown for good. So the noise
    is fitted with all the unknowns held at their starts, and then they are fitted for that noise.
    """
    data, build = _observed(prepared), prepared.model.problem
    quiet = search(build(**{name: each.start for name, each in limits.items()}), data)
    rough = search(build, quiet.data, parameters=limits, n=quiet.n)
    if limits.keys() & first.at_boundary <= set(rough.at_boundary):
        return first
    near = {
        name: learning.Parameter(
            rough.values[name], max(each.lower, rough.values[name] / _NEARBY), each.upper
        )
        for name, each in limits.items()
    }
    second = search(build, data, parameters=near)
    return max(first, second, key=lambda each: float(each.log_evidence.value))


def integrate(
    prepared: PreparedProblem, problem: bf.InverseProblem
) -> learning.HierarchicalPosterior:
    """Return the hierarchical posterior for the file's `[hyperprior]`. Collective.

    It integrates over the prior's scale and the noise level, where those are marked "fit".
    `problem` has the final values of the prior's other parameters.
    """
    given = prepared.file.problem
    table, n = given.hyperprior, prepared.data.precisions
    assert table is not None
    # A Laplace approximation has its noise level fitted.
    integrates_noise = n == FIT and given.is_gaussian
    _log.info("integrating over the hyperparameters")
    with prepared.file.blaming("hyperprior"):
        return learning.hierarchical(
            problem,
            _observed(prepared),
            tau=_hyperprior(table.tau or table.sd) if given.scale == FIT else given.scale,
            noise_sd=_hyperprior(table.noise_sd) if integrates_noise else None,
            n=None if integrates_noise else n,
            seed=prepared.seed,
        )


def _observed(prepared: PreparedProblem) -> GivenData:
    """Return the observations, which every file with a value to fit has."""
    assert prepared.data.observed is not None
    return prepared.data.observed


def _hyperprior(interval: list[float] | None) -> Distribution | Literal["default"]:
    """Return a log-normal with 95% in `interval`, or an exponential if that starts at zero."""
    if interval is None:
        return "default"
    # Importing it takes half a second, which other runs are spared.
    from scipy import stats

    low, high = interval
    if low == 0:
        return stats.expon(scale=-high / math.log1p(-_STATED_PROBABILITY))
    log_sd = math.log(high / low) / 2 / ndtri((1 + _STATED_PROBABILITY) / 2)
    return stats.lognorm(log_sd, scale=math.sqrt(low * high))
