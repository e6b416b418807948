"""The exact posterior, as the draws of Markov chains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data, checked_covariates
from bayes_fem.model.forward import ForwardModel, Of
from bayes_fem.model.joined_data import JoinedData, data_list
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.field_summary import FieldSummary, Request, summarise
from bayes_fem.posterior.pointwise import Covariates
from bayes_fem.posterior.presentation import Presentable
from bayes_fem.posterior.sampled_field import SampledField, TrendDraws
from bayes_fem.posterior.samples import Samples, check_count
from bayes_fem.posterior.transform import GivenTransform, Transform
from bayes_fem.posterior.whitened_density import linear_states
from bayes_fem.sampling.draws import Draws, Weights, ends_of
from bayes_fem.sampling.run import Diagnostics
from bayes_fem.sampling.table import Table

# Any other field than u and the state takes a solve for each draw, so the last few are kept.
_KEPT_VIEWS = 6


class SampledPosterior(Presentable):
    """The result of `Posterior.mcmc`. Its methods are collective on the ranks of the mesh.

    Those that `Posterior` also has take the same arguments, but `rtol` and `seed` have no effect on
    an estimate. They give `Draws` in place of a `Normal`, and every error is a Monte Carlo standard
    error. `of` may name any model, linear or not.

    Attributes:
        mode: The field u at which the posterior density is highest, as the search found it.
        coefficients: The draws of the trend's coefficients.
        misfit: The draws of the negative log likelihood.
        quantities: The draws of the `quantities` that `mcmc` was given, by name.
        diagnostics: The effective draws, R̂, divergences and cost of the run.
    """

    diagnostics: Diagnostics

    def __init__(
        self, posterior: Any, table: Table, columns: Mapping[str, range], weights: Weights
    ) -> None:
        self.space, self.mode, self._density = posterior.space, posterior.mean, posterior.density
        self._problem, self._weights, self._memory = posterior.problem, weights, table.memory
        self._n, self._views = posterior.conditioning.n, self._density.views
        self._gaussian = posterior
        self._coefficients = table.columns(columns["coefficients"])
        self.coefficients = weights.of(self._coefficients)
        self.misfit = weights.of(table.columns(columns["misfit"])[:, 0])
        self.quantities: dict[str, Draws] = {}
        self._u = SampledField(self.space.whole, table, columns["u"], weights)
        self._state = self._u if self._views.model.is_identity else None
        if "state" in columns:
            space = self._views.model.range.whole
            self._state = SampledField(space, table, columns["state"], weights)
        self._others: list[tuple[ForwardModel, SampledField]] = []

    def __repr__(self) -> str:
        return f"SampledPosterior({len(self._coefficients):,} draws, {self._gaussian.in_brief()})"

    def summarised(self, request: Request) -> FieldSummary:
        return summarise(self, self._gaussian, "mcmc", request)

    @cached_property
    def mean(self) -> Field:
        """The posterior mean of u. `mean_error` gives its error."""
        return self.mean_of("u")

    @cached_property
    def state(self) -> Field:
        """The posterior mean of the state, which is not the state of the mean of u."""
        return self.mean_of("state")

    def mean_of(
        self, of: Of, *, transform: GivenTransform | None = None, covariates: Covariates = None
    ) -> Field:
        """The posterior mean of a field."""
        if transform is None and covariates is None:
            return self._field(of).mean()
        return self._nodal(of, transform, covariates, lambda x: {"mean": x.mean})[0]

    def mean_error(
        self,
        of: Of = "u",
        *,
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
    ) -> Field:
        """The Monte Carlo standard error of `mean_of`, as a field."""
        return self._nodal(of, transform, covariates, lambda x: {"mean_error": x.error})[0]

    def median_of(
        self, of: Of, *, transform: GivenTransform | None = None, covariates: Covariates = None
    ) -> Field:
        """The pointwise median of a field."""
        return self._nodal(of, transform, covariates, lambda x: {"median": x.median})[0]

    def std(
        self,
        *,
        of: Of = "u",
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float | None = None,
        seed: int | None = None,
    ) -> Estimate[Field]:
        """The standard deviation, as a field."""
        name = "std" if of == "u" else "state_std"
        value, error = self._nodal(
            of, transform, covariates, lambda x: {name: x.sd, f"{name}_error": x.sd_error}
        )
        return Estimate(value, error, exact=False)

    def band(
        self,
        level: float = 0.95,
        *,
        of: Of = "u",
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float | None = None,
        seed: int | None = None,
    ) -> tuple[Estimate[Field], Estimate[Field]]:
        """The lower and upper ends of the central pointwise credible intervals, as fields."""
        ends = dict(zip(("lower", "upper"), ends_of(level), strict=True))

        def statistics(draws: Draws) -> dict[str, Array]:
            errors = {f"{name}_error": draws.quantile_error(end) for name, end in ends.items()}
            return {name: draws.quantile(end) for name, end in ends.items()} | errors

        lower, upper, *errors = self._nodal(of, transform, covariates, statistics)
        return Estimate(lower, errors[0], exact=False), Estimate(upper, errors[1], exact=False)

    def exceedance(
        self,
        threshold: float,
        *,
        of: Of = "u",
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float | None = None,
        seed: int | None = None,
    ) -> Estimate[Field]:
        """The probability of a value above the threshold, as a field."""

        def statistics(draws: Draws) -> dict[str, Array]:
            above = draws.above(threshold)
            return {"exceedance": np.clip(above.mean, 0, 1), "exceedance_error": above.error}

        value, error = self._nodal(of, transform, covariates, statistics)
        return Estimate(value, error, exact=False)

    def at(
        self,
        points: ArrayLike,
        *,
        of: Of = "u",
        covariates: ArrayLike | None = None,
        transform: GivenTransform | None = None,
    ) -> Draws:
        """The draws of the value at each of the points, of shape (count, dimension).

        With the `covariates` at the points, of shape (count, p), the trend is added.
        """
        field = self._field(of)
        evaluation = field.space.evaluation(points)
        rows = field.readings(evaluation)
        if covariates is not None:
            given = checked_covariates(covariates, len(evaluation), lambda k: f"point {k + 1}")
            rows += self._trend_of(given.shape[1]) @ given.T
        if transform is not None:
            rows = Transform.of(transform).bound(
                lambda known: evaluation.gathered(evaluation.apply_to_field(known))
            )(rows)
        return self._weights.of(rows.reshape(len(rows), *evaluation.shape))

    def functional(self, form: Functional, *, of: Of = "u", covariates: Covariates = None) -> Draws:
        """The draws of a linear functional, such as `ufl.TestFunction(V) * dx(2)`."""
        return self._weights.of(self._field(of).functional(form, self._trend(covariates)))

    def predict(self, data: Data | Sequence[Data], *, noise: bool = False, seed: int = 0) -> Draws:
        """The draws of what each reading of some data would be. They need no values.

        The readings of a list follow one another. Data with covariates include the trend.

        Args:
            noise: Draw a new measurement from the data's own likelihood, by the `seed`.
        """
        joined = JoinedData(data_list(data, "`predict` takes"))
        rows = self._readings(joined.sets)
        if joined.covariates is not None:
            rows += self._trend_of(joined.covariates.shape[1]) @ joined.covariates.T
        if noise:
            check_count(seed, "seed")
            generator = np.random.default_rng(seed)
            likelihoods = joined.likelihoods(self._n, "`noise=True` needs measurements with an sd")
            for likelihood, own in zip(likelihoods, joined.slices, strict=True):
                rows[:, own] = likelihood.draw(rows[:, own], generator)
        shape = data.observation.shape if isinstance(data, Data) else (-1,)
        return self._weights.of(rows.reshape(len(rows), *shape))

    def evaluate(self, function: Callable[[Field, Field | None], ArrayLike]) -> Draws:
        """The draws of any number or array that `function(u, state)` gives, alike on all ranks.

        The state is None for a model that has no single one.
        """
        states = [None] * len(self._coefficients) if self._state is None else self._state
        return self._weights.of(np.array(list(map(function, self._u, states)), float))

    def sample(
        self,
        count: int,
        seed: int | None = None,
        *,
        of: Of = "u",
        first: int = 0,
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
    ) -> Samples:
        """Some of the draws, in the random order of a seed, from number `first` on.

        One seed gives the same draws for every `of`. Without one, each call picks afresh.
        """
        check_count(count, "the number of samples")
        check_count(first, "first")
        check_count(seed := random.chosen_seed(seed, self.space.comm), "seed")
        picks = self._weights.picks
        if first + count > picks.size:
            raise InputError(
                f"the chains have only {picks.size:,} draws: ask `mcmc` for more effective draws"
            )
        rows = (picks * len(picks) + np.arange(len(picks))[:, None]).ravel()
        chosen = np.random.default_rng(seed).permutation(rows)[first : first + count]
        return self._field(of).samples(chosen, self._trend(covariates)).transformed(transform)

    def draws(self, points: ArrayLike | None = None) -> dict[str, Array]:
        """The misfit, any coefficients, the `quantities`, and "u" at any points, for ArviZ.

        Each array has the shape (chains, draws, ...), and `write_draws` saves them.
        """
        found = {"misfit": self.misfit} | self.quantities
        if self._density.trend_size:
            found["coefficients"] = self.coefficients
        if points is not None:
            found["u"] = self.at(points)
        return {name: each.values for name, each in found.items()}

    def _nodal(
        self,
        of: Of,
        transform: GivenTransform | None,
        covariates: Covariates,
        statistics: Callable[[Draws], Mapping[str, Array]],
    ) -> list[Field]:
        return self._field(of).nodal(statistics, transform, self._trend(covariates))

    def _trend(self, covariates: Covariates) -> TrendDraws | None:
        return None if covariates is None else (self._trend_of(len(covariates)), covariates)

    def _trend_of(self, count: int) -> Array:
        """A row of coefficients for each draw, for so many covariates."""
        if count != (own := self._density.trend_size) or count == 0:
            raise InputError(f"the trend has {own} covariate(s), not {count}")
        return self._coefficients

    def _at_hand(self, model: ForwardModel) -> SampledField | None:
        if model is self._views.identity:
            return self._u
        if model is self._views.model:
            return self._state
        return next((field for known, field in self._others if known == model), None)

    def _field(self, of: Of) -> SampledField:
        model = self._views.model_of(of)
        if (field := self._at_hand(model)) is not None:
            return field
        self._problem.require_unchanged()
        space, density = model.range.whole, self._density
        table = Table(space.embedding.owned, self._memory / _KEPT_VIEWS)
        if model.is_linear:
            states, base = linear_states(model, density), density.fields.base
            known = 0.0 if base is None else self.space.vector(base, "the prior mean")
            for block in self._u.blocks(max(space, self.space, key=lambda each: each.size)):
                table.append(states(self.space.embedding.restrict(block) - known))
        else:
            for u in self._u:
                table.append(space.vector(model.state(u, density.options), "the state")[None])
        field = SampledField(space, table, range(table.width), self._weights)
        # A user's own model may change unseen, so nothing is kept for it.
        if model.is_verified:
            self._others = [(model, field), *self._others[: _KEPT_VIEWS - 1]]
        return field

    def _readings(self, sets: Sequence[Data]) -> Array:
        """A row for each draw. If any set needs solves, one for each draw serves them all."""
        fields = [self._at_hand(self._views.model_of(each.of)) for each in sets]
        if all(field is not None for field in fields):
            pairs = zip(filter(None, fields), sets, strict=True)
            return np.hstack([field.readings(x.observation.on(field.space)) for field, x in pairs])
        self._problem.require_unchanged()

        def of_each() -> Iterator[Array]:
            for u in self._u:
                own = zip(sets, self._views.noiseless(sets, u, self._problem.options), strict=True)
                yield np.concatenate([each.observation.gathered(x) for each, x in own])

        return np.array(list(of_each()))
