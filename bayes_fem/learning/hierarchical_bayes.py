"""Hierarchical Bayes: the posterior with τ and the noise level integrated out.

The conditional mean depends on them only through λ, and at one λ the covariance is proportional
to 1/n. So a few Gaussian posteriors, at the nodes of a Gauss rule in log λ, give all the rest.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.learning.data import (
    frozen_data,
    known_precision,
    like,
    noise_name,
    sets_of,
    with_precision,
)
from bayes_fem.learning.distributions import Mixture, Tabulated, quantiles
from bayes_fem.learning.empirical import fit
from bayes_fem.learning.hyperposterior import (
    Distribution,
    Hyperposterior,
    Hyperprior,
    default_scales,
)
from bayes_fem.learning.marginal_likelihood import marginal_likelihood
from bayes_fem.learning.noise_levels import NoiseLevels, Precisions, single_if_one
from bayes_fem.learning.quadrature import gauss_rule
from bayes_fem.learning.ties import without_ties
from bayes_fem.learning.unit_problem import UnitProblem, checked_problem
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.data import Data
from bayes_fem.model.forward import Of
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.estimate import Estimate, Normal, checked_rtol
from bayes_fem.posterior.field_summary import FieldSummary, Request, summarise
from bayes_fem.posterior.laplace_error import LaplaceError
from bayes_fem.posterior.pointwise import Covariates, Nodal, PointwiseResults, at_points
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.presentation import Presentable
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.samples import Samples, check_count
from bayes_fem.posterior.snapshot import GivenData
from bayes_fem.posterior.transform import GivenTransform
from bayes_fem.progress import tracked

_NODES_IN_N = 6
# A looser tolerance would take too few random draws to estimate their own error.
_LOOSEST_RTOL = 0.2


def hierarchical(
    problem: InverseProblem,
    data: GivenData,
    *,
    tau: Distribution | float | Literal["default"] = "default",
    noise_sd: Distribution | Literal["default"] | None = None,
    n: Precisions = None,
    seed: int = 0,
) -> "HierarchicalPosterior":
    """The posterior under independent hyperpriors on τ and the noise level. Collective.

    A hyperprior is a frozen `scipy.stats` distribution, or "default": half-Cauchy, with the scale
    at which the prior alone, or the noise alone, would account for the size of the data.

    In a list of data, unknown noise levels are first fitted as by `fit`. A common factor on all the
    levels is then integrated out, if none of them was known or `noise_sd` is given.

    For a nonlinear model, or errors that are not Gaussian, the result is a mixture of Laplace
    approximations. Unknown noise levels are then fitted, and only τ is integrated out.

    Args:
        data: One data set or a list, as for `InverseProblem.condition`.
        tau: A hyperprior, or a known value.
        noise_sd: A hyperprior; for sensors with their own sd, that of a common factor on those.
            Without it, the default is taken unless n or the sensors' own sd give the noise.
        n: The known precision of the noise, which a field needs; for a list, as for `fit`.
        seed: For the probes of a determinant that no factorisation gives.
    """
    data, n = single_if_one(data, n)
    levels: dict[str, float] = {}
    if not (is_gaussian := checked_problem(problem).is_gaussian(data)) and noise_sd is not None:
        raise InputError(
            "for a nonlinear model, or errors that are not Gaussian, only τ is integrated out: "
            'leave out noise_sd, and give the noise level or let it be fitted with n="fit"'
        )
    if isinstance(data, list | tuple) or not is_gaussian:
        count = len(sets_of(data))
        data, levels = _with_fitted_levels(problem.frozen(), data, n, tau, seed)
        n, noise_sd = (
            None,
            noise_sd or ("default" if is_gaussian and len(levels) == count else None),
        )
    is_learned = noise_sd is not None or n == "fit"
    known_n = known_precision(data, None if n == "fit" else n, is_learned)  # type: ignore[arg-type]
    if known_n is None:
        data = without_ties(checked_problem(problem), data)
    given = [tau, known_n**-0.5 if known_n else "default" if noise_sd is None else noise_sd]
    evidence, names = (
        marginal_likelihood(UnitProblem(problem, data), seed),
        ["tau", noise_name(data)],
    )
    if "default" in given:
        # scipy.stats takes most of a second to import.
        from scipy.stats import halfcauchy

        linear = (
            evidence if is_gaussian else marginal_likelihood(evidence.problem.linearised(), seed)
        )
        pairs = zip(given, default_scales(linear), strict=True)
        given = [halfcauchy(scale=scale) if each == "default" else each for each, scale in pairs]
    priors = {name: Hyperprior(each, name) for name, each in zip(names, given, strict=True)}
    if all(prior.is_known for prior in priors.values()):
        raise InputError("τ and the noise level are both known: use problem.condition")
    if evidence.problem.count < 3:
        raise InputError("a hierarchical posterior needs three readings more than covariates")
    grid = Hyperposterior(evidence, *priors.values())
    if grid.is_cut_off:
        warnings.warn(
            "the posterior reaches noise levels too small to solve for, and is cut off there: "
            "give the noise a hyperprior that keeps away from zero"
            if is_gaussian
            else "the posterior reaches values of τ too large to solve for, and is cut off there: "
            "the data do not bound τ, so give it a hyperprior with a lighter tail",
            ModelWarning,
            stacklevel=2,
        )
    return HierarchicalPosterior(problem.frozen(), frozen_data(data, problem), grid, priors, levels)


def _with_fitted_levels(
    problem: InverseProblem, data: GivenData, n: Precisions, tau: object, seed: int
) -> tuple[GivenData, dict[str, float]]:
    """The data sets, each with its own sd, and the noise levels that had to be fitted for that."""
    with warnings.catch_warnings(action="ignore", category=ModelWarning):
        levels = NoiseLevels(problem, sets_of(data), n)
    if not levels.ranges:
        return like(data, levels.data({})), {}
    found = fit(problem, data, tau=float(tau) if isinstance(tau, Real) else "fit", n=n, seed=seed)
    return found.data, {name: found.values[name] for name in levels.ranges}


class HierarchicalPosterior(PointwiseResults, Presentable):
    """The result of `hierarchical`: a mixture of Gaussian posteriors. Its methods are collective.

    Those that `Posterior` also has take the same arguments.

    Attributes:
        marginals: The posterior of each hyperparameter, by name.
        hyperpriors: The distribution that each was given.
        noise_levels: The levels that were fitted and not integrated out, by name.
        weights: The probability of each of the `components`.
        quadrature_error: The relative error of those in the means of τ² and the noise variance.
    """

    def __init__(
        self,
        problem: InverseProblem,
        data: GivenData,
        grid: Hyperposterior,
        priors: dict[str, Hyperprior],
        noise_levels: dict[str, float],
    ) -> None:
        self.space, self._problem, self._data, self._grid = problem.space, problem, data, grid
        self._names, self.noise_levels = list(priors), noise_levels
        self.hyperpriors = {name: p.distribution for name, p in priors.items() if not p.is_known}
        self.marginals = {
            name: Tabulated(logs, grid.masses)
            for name, logs in self._logs(grid.log_lam[:, None], grid.log_n).items()
        }
        self._log_lam, self.weights, self.quadrature_error = self.space.comm.bcast(grid.rule())
        self._log_n, self._masses = self.space.comm.bcast(grid.given(self._log_lam))
        # With this n, a component has the conditional covariance averaged over n.
        self._n = 1 / np.vecdot(self._masses, np.exp(-self._log_n))

    def __repr__(self) -> str:
        parts = (f"{name} = {marginal}" for name, marginal in self.marginals.items())
        return f"HierarchicalPosterior({', '.join(parts)})"

    @property
    def data(self) -> GivenData:
        """What it is conditioned on. In a list, each set has its known or fitted sd."""
        return self._data

    @cached_property
    def components(self) -> list[Posterior]:
        """Gaussian posteriors whose mixture has the mean and the covariance of this one."""
        found = []
        nodes = list(zip(self._log_lam, self._n, strict=True))
        for index, (log_lam, n) in enumerate(tracked(nodes, "components")):
            data, precision = with_precision(self._data, float(n))
            with warnings.catch_warnings():
                if index != self.weights.argmax():
                    warnings.simplefilter("ignore", ModelWarning)
                tau = math.exp(-log_lam / 2) / math.sqrt(n)
                start, check = self._grid.start(log_lam), index == self.weights.argmax()
                found.append(
                    self._problem.condition(data, n=precision, tau=tau, start=start, check=check)
                )
        return found

    @cached_property
    def mean(self) -> Field:
        """The posterior mean of u."""
        terms = zip(self.weights, (part.mean for part in self.components), strict=True)
        return self.space.combined(list(terms), "mean")

    @cached_property
    def state(self) -> Field:
        """The posterior mean of the state."""
        return self.mean_of("state", "state")

    def mean_of(
        self,
        of: Of,
        name: str = "mean",
        *,
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> Field:
        """The posterior mean of a field, under this name."""
        if transform is not None:
            nodal = self.nodal(of, covariates, rtol, seed)
            return nodal.field(name, lambda x: x.mean, transform).value
        parts = [part.marginal(of) for part in self.components]
        terms = zip(self.weights, (part.mean_field("", covariates) for part in parts), strict=True)
        return parts[0].space.combined(list(terms), name)

    def laplace_error(self, *, effort: int = 1, seed: int = 0) -> LaplaceError:
        """The `LaplaceError` of the most probable of the `components`."""
        return self.components[self.weights.argmax()].laplace_error(effort=effort, seed=seed)

    def predict(self, data: Data | Sequence[Data]) -> Mixture:
        """The distribution of what each reading of some data would be without its error."""
        return self.mixture([part.predict(data) for part in self.components])

    @cached_property
    def coefficients(self) -> Mixture:
        """The distribution of the coefficients of the sensors' covariates."""
        return self.mixture([part.coefficients for part in self.components])

    def at(
        self,
        points: ArrayLike,
        *,
        of: Of = "u",
        covariates: ArrayLike | None = None,
        transform: GivenTransform | None = None,
    ) -> Any:
        """The distribution of the value at each of the points, of shape (count, dimension)."""
        found = self.mixture([p.at(points, of=of, covariates=covariates) for p in self.components])
        return at_points(found, transform, self.components[0].marginal(of).space, points)

    def functional(self, form: Functional, *, of: Of = "u") -> Mixture:
        """The distribution of a linear functional."""
        return self.mixture([part.functional(form, of=of) for part in self.components])

    def std(
        self,
        *,
        of: Of = "u",
        rtol: float = 0.03,
        seed: int = 0,
        covariates: Covariates = None,
        transform: GivenTransform | None = None,
    ) -> Estimate[Field]:
        """The standard deviation, as a field."""
        if transform is not None:
            return self.nodal(of, covariates, rtol, seed).field("std", lambda x: x.sd, transform)
        parts, fields, means = self.components, covariates or (), []
        stds = [
            part.std(of=of, rtol=own_rtol, seed=own_seed, covariates=covariates)
            for part, own_rtol, own_seed in self._sharing_out(rtol, seed)
        ]
        space, name = (first := parts[0].marginal(of)).space, first.std_name
        for part in parts:
            trend = zip(part.coefficients.mean, fields, strict=False)
            means.append(space.combined([(1.0, part.mean_of(of)), *trend]))

        def mixed(values: Callable[[Field], Array]) -> tuple[Array, Array]:
            centres, sds, errors = (
                np.stack([values(field) for field in each], axis=-1)
                for each in (means, [s.value for s in stds], [s.error for s in stds])
            )
            sd = Mixture(self.weights, Normal(centres, sds)).sd
            error = np.linalg.norm(sds * errors * self.weights, axis=-1)
            return sd, error / np.where(sd > 0, sd, 1)

        sd, error = mixed(lambda field: space.nodal_values(space.vector(field, "")))
        on_boundary = mixed(space.boundary_values)[0] if fields else 0.0
        return Estimate(
            space.nodal_function(sd, name, on_boundary),
            space.nodal_function(error, f"{name}_error", 0.0),
            all(std.exact for std in stds),
        )

    def nodal(self, of: Of, covariates: Covariates, rtol: float, seed: int) -> Nodal:
        parts = [x.nodal(of, covariates, *own) for x, *own in self._sharing_out(rtol, seed)]  # type: ignore[arg-type]
        is_exact = all(part.wider is None for part in parts)
        return Nodal(
            parts[0].space,
            self.mixture([part.free for part in parts]),
            self.mixture([part.fixed for part in parts]),
            None if is_exact else self.mixture([part.wider or part.free for part in parts]),
        )

    def trace(self, *, rtol: float = 0.005, seed: int = 0) -> Estimate[float]:
        """The integral of the variance of u."""
        space = self.space
        traces = [
            part.trace(rtol=own_rtol, seed=own_seed)
            for part, own_rtol, own_seed in self._sharing_out(rtol, seed)
        ]
        apart = [
            space.norm(space.combined([(1, p.mean), (-1, self.mean)])) for p in self.components
        ]
        value = self.weights @ np.add([trace.value for trace in traces], np.square(apart))
        error = np.linalg.norm(self.weights * [trace.error for trace in traces])
        return Estimate(float(value), float(error), all(trace.exact for trace in traces))

    def sample(
        self,
        count: int,
        seed: int | None = None,
        *,
        of: Of = "u",
        covariates: Covariates = None,
        transform: GivenTransform | None = None,
    ) -> Samples:
        """Independent samples. They go with the `draws` of the same count and seed."""
        seed = random.chosen_seed(seed, self.space.comm)
        along_lam, along_n = _uniforms(count, seed)
        chosen = np.searchsorted(np.cumsum(self.weights)[:-1], along_lam)
        affine = self.components[0].marginal(of).affine
        affine = affine if covariates is None else Affine(affine.space.whole)
        samples, first = Samples(affine, count, []), 0
        for index in np.unique(chosen):
            part, rows = self.components[index], np.flatnonzero(chosen == index)
            own = part.sample(len(rows), seed, of=of, first=first, covariates=covariates)
            mean, centre = (
                affine.space.vector(each.less(part.mean_of(of, covariates=covariates)), "")
                for each in (affine, own.affine)
            )
            log_n = quantiles(self._log_n[index], self._masses[index], along_n[rows])
            scales = np.sqrt(self._n[index] * np.exp(-log_n))
            samples.vectors[rows] = mean + scales[:, None] * (own.vectors - centre)
            first += len(rows)
        return samples.transformed(transform)

    def draws(
        self,
        count: int = 1000,
        seed: int | None = None,
        *,
        points: ArrayLike | None = None,
        chains: int = 4,
    ) -> dict[str, Array]:
        """Independent draws of the hyperparameters, and of "u" at any points, as ArviZ takes them.

        Each array has the shape (chains, count / chains, ...).
        """
        seed = random.chosen_seed(seed, self.space.comm)
        along_lam, along_n = _uniforms(count, seed)
        check_count(chains, "chains")
        if chains == 0 or count == 0 or count % chains:
            raise InputError(f"{count} draws cannot be split evenly into {chains} chains")
        log_lam = quantiles(self._grid.log_lam, self._grid.masses.sum(axis=1), along_lam)
        cells = zip(*self._grid.given(log_lam), along_n, strict=True)
        log_n = np.array([quantiles(*cell) for cell in cells])
        found = {name: np.exp(logs) for name, logs in self._logs(log_lam, log_n).items()}
        if points is not None:
            found["u"] = self.sample(count, seed).at(points)
        return {name: x.reshape(chains, -1, *x.shape[1:]) for name, x in found.items()}

    def summarised(self, request: Request) -> FieldSummary:
        """The fields that `plot` and `save` show. Collective."""
        return summarise(self, self.components[self.weights.argmax()], "hierarchical", request)

    def _sharing_out(self, rtol: float, seed: int) -> Iterator[tuple[Posterior, float, int]]:
        """A tolerance and a seed for each component's estimate of a variance.

        Independent errors average out, so all components together need little more than the random
        draws of one. Their variances lie between multiples of 1/n and of τ².
        """
        check_count(seed, "seed")
        variances = self.weights / self._n * np.exp([0 * self._log_lam, -self._log_lam])
        shares = (variances / variances.sum(axis=1, keepdims=True)).max(axis=0)
        loosest = max(checked_rtol(rtol), _LOOSEST_RTOL)
        for index, part in enumerate(tracked(self.components, "components")):
            yield part, min(rtol / math.sqrt(shares[index]), loosest), seed * len(shares) + index

    def _logs(self, log_lam: Array, log_n: Array) -> dict[str, Array]:
        both = zip(self._names, (-(log_lam + log_n) / 2, -log_n / 2), strict=True)
        return {name: logs for name, logs in both if name in self.hyperpriors}

    def mixture(self, normals: Sequence[Normal]) -> Mixture:
        """The distribution of a quantity, from its distribution under each of the `components`.

        Each component is split by the noise level, which makes its tails heavier.
        """
        weights, means, sds = [], [], []
        for index, normal in enumerate(normals):
            log_n, shares = gauss_rule(self._log_n[index], self._masses[index], _NODES_IN_N)
            variances = np.exp(-log_n) / (shares @ np.exp(-log_n))
            weights.append(self.weights[index] * shares)
            means.append(np.multiply.outer(normal.mean, np.ones(len(shares))))
            sds.append(np.multiply.outer(normal.sd, np.sqrt(variances)))
        parts = Normal(np.concatenate(means, axis=-1), np.concatenate(sds, axis=-1))
        return Mixture(np.concatenate(weights), parts)


def _uniforms(count: int, seed: int) -> Array:
    """The quantiles of λ, and of n given λ, for each draw."""
    check_count(count, "the number of draws")
    check_count(seed, "seed")
    return np.random.default_rng(seed).uniform(size=(count, 2)).T
