"""The solver for series of readings, which works with their covariance under the prior."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.factored import Checkable, FactoredObservation, Separable, factorable
from bayes_fem.model.misfit_terms import MisfitTerm
from bayes_fem.model.observation import Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.reading_covariance import Cholesky, Modes, ReadingCovariance
from bayes_fem.solvers.solver import Contrasts, Solver, Task

# Every rank holds and decomposes a dense matrix with a row and a column for each combination.
_MOST_COMBINATIONS = 8000
# The prior may show that up to so many come down to that.
_MOST_UNREDUCED = 100_000
# Eigenvalues below this share of the largest keep fewer than half their digits.
_SMALL = 1e-8
# The rounding error of an eigenvalue, as a share of the largest.
_ROUNDING = 1e-16
# The bound on the error of a reading, as a share of the sd of its noise. Errors stay far below it.
_SHARE_OF_NOISE = 5e-2
# For each misfit term, the mean of the weights times the prior variances of its readings.
_STRENGTHS: WeakKeyDictionary[MisfitTerm, float] = WeakKeyDictionary()


class DataSpaceSolver(Solver):
    """Dense algebra on the covariance of the readings of a `FactoredObservation` of u."""

    name, tasks = "data-space", ("solve", "determinant", "contrasts", "explained variances")

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if (observation := factored(equations, options, task != "contrasts")) is None:
            return "it needs series of readings in time, with independent errors"
        count = sum(min(len(each.weights), each.weights[0].size) for each in observation.series)
        if _MOST_COMBINATIONS < count <= _MOST_UNREDUCED and observation.times > 1:
            rtol = _tolerance(equations, options, task != "contrasts")
            count = _covariance_of(observation, equations, options, rtol).combinations.shape[1]
        if count > _MOST_COMBINATIONS:
            return f"over {_MOST_COMBINATIONS:,} combinations of the readings depend on u"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        # Wherever it applies, any other solver would do the same products and more.
        return 0.0

    @classmethod
    def contrasts(
        cls, equations: NormalEquations, options: SolverOptions, basis: Array, rtol: float | None
    ) -> Contrasts:
        # Their λ is only the least that a search could reach, and nothing is solved for with it.
        solver = cls(equations, options.for_solves(0), will_solve=False)
        modes = solver._inverse
        assert isinstance(modes, Modes)
        rotation, values, _ = np.linalg.svd(solver._along(basis.T) * np.sqrt(modes.squares))
        return Contrasts(basis @ rotation, np.pad(values, (0, len(rotation) - len(values))))

    def __init__(
        self, equations: NormalEquations, options: SolverOptions, will_solve: bool = True
    ) -> None:
        super().__init__(equations, options)
        observation = factored(equations, options, will_solve)
        term, prior = equations.readings, equations.prior
        assert observation is not None and term is not None
        self._observation, self._term, self._space = observation, term, equations.space
        self._roots = np.sqrt(term.observation.gathered(term.weights))
        self._prior, self._tight = prior, _tight(observation, options)
        rtol, lam = _tolerance(equations, options, will_solve), equations.lam
        self._kept = kept = _covariance_of(
            observation, equations, options, rtol, lambda: self._covariance
        )
        self._factor = factor = (self._roots[0] / kept.roots[0]) ** 2
        cholesky = will_solve and kept.cholesky(factor, lam, options.acceptable / _ROUNDING)
        self._inverse: Modes | Cholesky = cholesky or self._modes(will_solve)

    def solve(self, rhs: RightHandSide) -> Solution:
        space, lam, observation = self._space, self.equations.lam, self._observation
        data, forms, penalty = np.zeros((rhs.columns, len(observation))), None, None
        u = np.zeros((rhs.columns, len(space.root_volumes)))
        if given := [each for each in (rhs.on_u, rhs.on_state) if each is not None]:
            # Applying the covariance to the error of the prediction leaves nothing to cancel.
            duals = np.sum(given, axis=0)
            weights = self._inverse.solve(self._along(self._read(self._covariance(duals))))
            errors = duals - self._spread(weights)
            u = self._covariance(errors) / lam
            forms = paired(space, errors, u) + np.vecdot(weights, weights)
            # What rounding has left of the errors along the data is taken out below.
            data += self._from_modes(weights) - self._read(u)
        if rhs.prior is not None:
            drawn = self._prior.covariance_root(self._tight)(rhs.prior)
            u, data = u + drawn, data - self._read(drawn)
        if (values := rhs.noisy_data(self._term, self.options)) is not None:
            data += self._roots * self._term.observation.gathered(values)
        weights = self._inverse.solve(self._along(data))
        u += self._covariance(self._spread(weights))
        if rhs.is_data_alone:
            penalty = self._inverse.covariances(weights)
        return Solution(u, u, 1, forms, penalty)

    def data_products(self, rows: Array) -> Array:
        values, lam = self._roots * self._term.observation.gathered(rows), self.equations.lam
        along = self._along(values)
        rest = values - self._from_modes(along)
        return rest @ rest.T + lam * self._inverse.solve(along) @ along.T

    def log_determinant(self) -> float:
        return self._inverse.log_determinant()

    def explained_variances(self, evaluation: Observation | None, of: Quantity) -> Array:
        """n times what the data take from the prior variance at this rank's points, or nodes."""
        if evaluation is None:
            return self.explained_at_times(np.eye(self._observation.times)).ravel()
        total, modes = np.zeros(len(evaluation.owned)), self._scaled_modes
        for batch in batches(self._space, 0, len(modes), "modes"):
            total += (evaluation.apply(self._covariance(self._spread(modes[batch]))) ** 2).sum(0)
        return total

    def explained_at_times(self, mixtures: Array) -> Array:
        """`explained_variances` at the nodes, for each row of weights on the times of u."""
        modes, space = self._scaled_modes, self._in_space.space
        totals = np.zeros((len(mixtures), len(space.root_volumes)))
        for total, amounts in zip(totals, self._amounts(modes, mixtures), strict=True):
            # The triangular factor has the same sums of squares, in fewer rows.
            is_tall = min(len(amounts), space.size) > 2 * amounts.shape[1]
            rows = np.linalg.qr(amounts, mode="r") if is_tall else amounts
            for batch in batches(space, 0, len(rows), "modes"):
                images = rows[batch.start : batch.stop] @ self._kept.images
                total += (space.nodal_values(images) ** 2).sum(axis=0)
        return totals

    def _amounts(self, modes: Array, mixtures: Array) -> Iterator[Array]:
        """For each mixture of the times of u, how much each mode has of each of the kept images."""
        if (sketch := self._kept.sketch) is not None:
            amounts = self._inverse.combinations(modes) @ sketch.T * self._factor**0.5
            yield from (weight * amounts for (weight,) in mixtures)
            return
        observation, weights = self._observation, self._roots * self._from_modes(modes)
        for mixture in mixtures @ self._in_time:
            amounts = np.zeros((len(modes), len(observation.basis)))
            for each in observation.series:
                amounts[:, each.rows] += weights[:, each.readings] @ (mixture @ each.weights)
            yield amounts

    @property
    def _scaled_modes(self) -> Array:
        """Rows whose images explain the variance, without those too faint to matter."""
        return self._inverse.inverse_root(self.options.acceptable) / math.sqrt(self.equations.lam)

    @property
    def _in_space(self) -> GaussianMeasure:
        prior = self.equations.prior
        return prior.in_space if isinstance(prior, Separable) else prior

    @property
    def _in_time(self) -> Array:
        prior = self.equations.prior
        return prior.in_time if isinstance(prior, Separable) else np.eye(1)

    @cached_property
    def _covariance(self) -> Map:
        return self.equations.prior.covariance_of_duals(self._tight)

    def _read(self, vectors: Array) -> Array:
        """All readings of a block, times the roots of their weights."""
        return self._roots * self._observation.gathered(self._observation.apply(vectors))

    def _spread(self, amplitudes: Array) -> Array:
        """The transpose of `_read`, for amplitudes of the eigenvectors."""
        weights = self._roots * self._from_modes(amplitudes)
        return self._observation.apply_adjoint(weights[:, self._observation.owned])

    def _along(self, readings: Array) -> Array:
        return self._inverse.amplitudes(readings @ self._kept.combinations)

    def _from_modes(self, amplitudes: Array) -> Array:
        return self._inverse.combinations(amplitudes) @ self._kept.combinations.T

    def _modes(self, will_solve: bool) -> Modes:
        (rotation, squares), lam = self._kept.spectrum, self.equations.lam
        error = _ROUNDING * self._factor * squares.max(initial=0) / lam
        if will_solve and error * _SMALL > max(self.options.acceptable, 1e-4):
            raise ConvergenceError(
                "the sensors are too precise, next to the prior, for double precision: use a "
                "larger noise level or a larger rtol"
            )
        if error > self.options.acceptable and not self._kept.is_refined:
            self._inverse = Modes(rotation, squares, lam)
            self._refine(rotation, squares)
        return Modes(rotation, self._factor * squares, lam)

    def _refine(self, rotation: Array, squares: Array) -> None:
        """Decompose the covariance of the small modes, from dual vectors without large ones."""
        first = int(np.count_nonzero(squares > _SMALL * squares[0]))
        small = np.eye(len(squares))[first:]
        covariance = np.zeros((len(small),) * 2)
        for batch in batches(self._space, 0, len(small), "modes"):
            images = self._covariance(self._spread(small[batch]))
            covariance[batch] = self._along(self._read(images))[:, first:] / self._factor
        found, turn = self._space.comm.bcast(np.linalg.eigh((covariance + covariance.T) / 2))
        squares[first:], self._kept.is_refined = np.maximum(found[::-1], 0), True
        rotation[:, first:] = rotation[:, first:] @ turn[:, ::-1]


def factored(
    equations: NormalEquations, options: SolverOptions, will_solve: bool = True
) -> FactoredObservation | None:
    """The observation of u in factors, whose errors are far below the noise; or None. Collective.

    Draws from the prior show how large the readings can be, next to their noise. Unless a solver
    `will_solve` with this λ, it may be the least that a search could reach, and eight digits do.
    """
    term = equations.readings
    if term is None or not equations.forward.is_identity:
        return None
    if (source := factorable(term.observation)) is None:
        return None
    rtol = _tolerance(equations, options, will_solve)
    if isinstance(source, Checkable):
        scale = math.sqrt((_STRENGTHS[equations.misfit] + equations.lam) * len(term))
        allowed = scale * max(rtol, _SHARE_OF_NOISE * math.sqrt(equations.lam * len(term)) / scale)
        source.check(rtol, lambda: _draws(equations, options), np.sqrt(term.weights) / allowed)
    return source.factored(rtol)


def _tolerance(equations: NormalEquations, options: SolverOptions, will_solve: bool) -> float:
    """The error allowed in the readings, as a share of their size under the prior."""
    term = equations.readings
    assert term is not None
    if (strength := _STRENGTHS.get(equations.misfit)) is None:
        source = factorable(term.observation)
        assert source is not None
        seen = source.roughly(_draws(equations, options))
        total = equations.space.comm.allreduce((term.weights * seen**2).sum())
        strength = _STRENGTHS[equations.misfit] = total / (len(seen) * len(term))
    share = _SHARE_OF_NOISE / math.sqrt(strength / equations.lam + 1)
    # A user who asks for more digits in the mean gets them here too.
    share = min(2.0 ** math.floor(math.log2(share)), 1e3 * options.acceptable)
    return max(share, 1e-12 if will_solve else 1e-8)


def _draws(equations: NormalEquations, options: SolverOptions) -> Array:
    noise = equations.space.white_noise(0, Stream.PROBE, range(2))
    return equations.prior.covariance_root(options.with_rtol(1e-2))(noise)


def _tight(observation: FactoredObservation, options: SolverOptions) -> SolverOptions:
    solves = 2 * options.solves + len(observation.basis)
    return options.with_rtol(options.acceptable).tighter(1e-6).for_solves(solves)


def _covariance_of(
    observation: FactoredObservation,
    equations: NormalEquations,
    options: SolverOptions,
    rtol: float,
    of_prior: Callable[[], Map] | None = None,
) -> ReadingCovariance:
    """The observation's last one, if it is for this prior and proportional weights; or a new one.

    Args:
        of_prior: Gives the prior's `covariance_of_duals`, if the caller has it anyway.
    """
    term, prior = equations.readings, equations.prior
    assert term is not None
    roots = np.sqrt(term.observation.gathered(term.weights))
    for kept in observation.covariance:
        ratios = roots / kept.roots
        if kept.prior is prior and np.ptp(ratios) <= 1e-13 * ratios[0] and kept.serves(rtol):
            return kept
    observation.covariance.clear()
    steady = prior.in_space if isinstance(prior, Separable) else prior
    if of_prior is None or steady is not prior:
        in_space = steady.covariance_of_duals(_tight(observation, options))
    else:
        in_space = of_prior()
    observation.covariance.append(ReadingCovariance(observation, prior, roots, rtol, in_space))
    return observation.covariance[0]
