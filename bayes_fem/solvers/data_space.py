"""The solver for series of readings, which works with their covariance under the prior.

The readings of one place are first reduced to the few combinations that depend on u. Their
covariance then takes one product with the prior for each row of the observation's basis, in space
alone. So the work on the mesh follows neither the number of readings nor the times of u.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI
from scipy import linalg, sparse

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.factored import FactoredObservation, Separable, factorable
from bayes_fem.model.misfit_terms import MisfitTerm
from bayes_fem.model.observation import Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.solver import Contrasts, Solver, Task

# Every rank holds and decomposes a dense matrix with a row and a column for each combination.
_MOST_COMBINATIONS = 8000
# Eigenvalues below this share of the largest keep fewer than half their digits.
_SMALL = 1e-8
# The rounding error of an eigenvalue, as a share of the largest.
_ROUNDING = 1e-16
# The bound on the error of a reading, as a share of the sd of its noise. Errors stay far below it.
_SHARE_OF_NOISE = 5e-2
# For each misfit term, the mean of the weights times the prior variances of its readings.
_STRENGTHS: WeakKeyDictionary[MisfitTerm, float] = WeakKeyDictionary()


@dataclass
class _Spectrum:
    """The eigenvalues and vectors of the covariance of the readings, times roots of their weights.

    Attributes:
        roots: Those of the weights of all readings.
        combinations: Orthonormal columns, each of which combines readings of one place.
        rotation: The eigenvectors, as columns, in terms of the combinations.
        squares: The eigenvalues, falling.
        images: The covariance of u at one time with each row of the observation's basis.
        is_refined: Whether the small eigenvalues have been computed anew, among themselves.
    """

    prior: GaussianMeasure
    roots: Array
    combinations: sparse.csr_array
    rotation: Array
    squares: Array
    images: Array
    is_refined: bool = False


class DataSpaceSolver(Solver):
    """Dense algebra on the covariance of the readings of a `FactoredObservation` of u."""

    name, tasks = "data-space", ("solve", "determinant", "contrasts", "explained variances")

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if (observation := factored(equations, options, task != "contrasts")) is None:
            return "it needs series of readings in time, with independent errors"
        count = sum(min(len(each.weights), each.weights[0].size) for each in observation.series)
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
        rotation, values, _ = np.linalg.svd(solver._along(basis.T) * np.sqrt(solver._squares))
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
        solves = 2 * options.solves + len(observation.basis)
        self._tight = options.with_rtol(options.acceptable).tighter(1e-6).for_solves(solves)
        self._spectrum = spectrum = self._kept() or self._decomposed()
        observation.spectrum[:] = [spectrum]
        factor = (self._roots[0] / spectrum.roots[0]) ** 2
        strength = factor * spectrum.squares.max(initial=0) / equations.lam
        if will_solve and strength * _ROUNDING * _SMALL > max(options.acceptable, 1e-4):
            raise ConvergenceError(
                "the sensors are too precise, next to the prior, for double precision: use a "
                "larger noise level or a larger rtol"
            )
        if strength * _ROUNDING > options.acceptable and not spectrum.is_refined:
            self._refine(factor)
        self._squares = factor * spectrum.squares
        self._prior = prior

    def solve(self, rhs: RightHandSide) -> Solution:
        space, lam, observation = self._space, self.equations.lam, self._observation
        data, forms, penalty = np.zeros((rhs.columns, len(observation))), None, None
        u = np.zeros((rhs.columns, len(space.root_volumes)))
        if given := [each for each in (rhs.on_u, rhs.on_state) if each is not None]:
            # Applying the covariance to the error of the prediction leaves nothing to cancel.
            duals = np.sum(given, axis=0)
            weights = self._along(self._read(self._covariance(duals))) / (self._squares + lam)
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
        weights = self._along(data) / (self._squares + lam)
        u += self._covariance(self._spread(weights))
        if rhs.is_data_alone:
            penalty = weights * self._squares @ weights.T
        return Solution(u, u, 1, forms, penalty)

    def data_products(self, rows: Array) -> Array:
        values, lam = self._roots * self._term.observation.gathered(rows), self.equations.lam
        along = self._along(values)
        rest = values - self._from_modes(along)
        return rest @ rest.T + along * (lam / (self._squares + lam)) @ along.T

    def log_determinant(self) -> float:
        return float(np.log1p(self._squares / self.equations.lam).sum())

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
        observation, modes = self._observation, self._scaled_modes
        weights, space = self._roots * self._from_modes(modes), self._in_space.space
        totals = np.zeros((len(mixtures), len(space.root_volumes)))
        for total, mixture in zip(totals, mixtures @ self._in_time, strict=True):
            amounts = np.zeros((len(modes), len(observation.basis)))
            for each in observation.series:
                amounts[:, each.rows] += weights[:, each.readings] @ (mixture @ each.weights)
            for batch in batches(space, 0, len(modes), "modes"):
                total += (
                    space.nodal_values(amounts[batch.start : batch.stop] @ self._spectrum.images)
                    ** 2
                ).sum(axis=0)
        return totals

    @property
    def _scaled_modes(self) -> Array:
        """Rows whose images explain the variance, without those too faint to matter."""
        lam, squares = self.equations.lam, self._squares
        count = np.count_nonzero(np.cumsum(squares[::-1]) > self.options.acceptable * lam)
        return np.eye(count, len(squares)) / np.sqrt(lam * (squares + lam))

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

    def _images(self) -> Array:
        """The covariance of u at one time with each row of the basis."""
        basis, prior = self._observation.basis, self._in_space
        images = np.empty(basis.shape)
        covariance = (
            self._covariance
            if prior is self.equations.prior
            else prior.covariance_of_duals(self._tight)
        )
        for batch in batches(prior.space, 0, len(basis), "responses"):
            images[batch.start : batch.stop] = covariance(basis[batch.start : batch.stop])
        return images

    def _read(self, vectors: Array) -> Array:
        """All readings of a block, times the roots of their weights."""
        return self._roots * self._observation.gathered(self._observation.apply(vectors))

    def _spread(self, amplitudes: Array) -> Array:
        """The transpose of `_read`, for amplitudes of the eigenvectors."""
        weights = self._roots * self._from_modes(amplitudes)
        return self._observation.apply_adjoint(weights[:, self._observation.owned])

    def _along(self, readings: Array) -> Array:
        return readings @ self._spectrum.combinations @ self._spectrum.rotation

    def _from_modes(self, amplitudes: Array) -> Array:
        return amplitudes @ self._spectrum.rotation.T @ self._spectrum.combinations.T

    def _kept(self) -> _Spectrum | None:
        """The observation's last spectrum, if it is for this prior and proportional weights."""
        for kept in self._observation.spectrum:
            ratios = self._roots / kept.roots
            if kept.prior is self.equations.prior and np.ptp(ratios) <= 1e-13 * ratios[0]:
                return kept
        return None

    def _decomposed(self) -> _Spectrum:
        observation, comm = self._observation, self._space.comm
        basis, products = observation.basis, np.zeros((len(observation.basis),) * 2)
        images = self._images()
        for start in range(0, len(basis), 256):
            stop = start + 256
            products[start:stop, :stop] = images[start:stop] @ basis[:stop].T
        comm.Allreduce(MPI.IN_PLACE, products)
        products = np.tril(products) + np.tril(products, -1).T
        found = None
        if comm.rank == 0:
            combinations, covariance = _covariance_of_combinations(
                observation, self._roots, products, self._in_time
            )
            squares, rotation = linalg.eigh(covariance, driver="evd", overwrite_a=True)
            found = combinations, rotation[:, ::-1].copy(), np.maximum(squares[::-1], 0)
        combinations, rotation, squares = comm.bcast(found)
        return _Spectrum(self.equations.prior, self._roots, combinations, rotation, squares, images)

    def _refine(self, factor: float) -> None:
        """Decompose the covariance of the small modes, from dual vectors without large ones."""
        spectrum = self._spectrum
        first = int(np.count_nonzero(spectrum.squares > _SMALL * spectrum.squares[0]))
        small = np.eye(len(spectrum.squares))[first:]
        covariance = np.zeros((len(small),) * 2)
        for batch in batches(self._space, 0, len(small), "modes"):
            images = self._covariance(self._spread(small[batch]))
            covariance[batch] = self._along(self._read(images))[:, first:] / factor
        squares, turn = self._space.comm.bcast(np.linalg.eigh((covariance + covariance.T) / 2))
        spectrum.squares[first:], spectrum.is_refined = np.maximum(squares[::-1], 0), True
        spectrum.rotation[:, first:] = spectrum.rotation[:, first:] @ turn[:, ::-1]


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
    if (strength := _STRENGTHS.get(equations.misfit)) is None:
        noise = equations.space.white_noise(0, Stream.PROBE, range(2))
        draws = equations.prior.covariance_root(options.with_rtol(1e-2))(noise)
        total = equations.space.comm.allreduce((term.weights * source.roughly(draws) ** 2).sum())
        strength = _STRENGTHS[equations.misfit] = total / (len(draws) * len(term))
    share = _SHARE_OF_NOISE / math.sqrt(strength / equations.lam + 1)
    return source.factored(max(2.0 ** math.floor(math.log2(share)), 1e-12 if will_solve else 1e-8))


def _covariance_of_combinations(
    observation: FactoredObservation, roots: Array, products: Array, in_time: Array
) -> tuple[sparse.csr_array, Array]:
    """Orthonormal combinations of the weighted readings that hold all of u, and their covariance.

    Args:
        products: The covariance between the rows of the basis, at one time.
        in_time: The correlation between the times of u.
    """
    blocks, reduced = [], []
    for each in observation.series:
        count, times, rows = each.weights.shape
        weighted = roots[each.readings, None] * each.weights.reshape(count, times * rows)
        block, rest = np.linalg.qr(weighted) if count > times * rows else (np.eye(count), weighted)
        blocks.append(sparse.csr_array(block))
        reduced.append(rest.reshape(len(rest), times, rows))
    order = np.argsort(np.concatenate([each.readings for each in observation.series]))
    combinations = sparse.block_diag(blocks, format="csr")[order]
    places = np.split(np.arange(combinations.shape[1]), np.cumsum(list(map(len, reduced)))[:-1])
    width = max(each.shape[2] for each in reduced)
    weights = np.concatenate(
        [np.pad(each, [(0, 0), (0, 0), (0, width - each.shape[2])]) for each in reduced]
    )
    firsts = np.repeat([each.rows.start for each in observation.series], list(map(len, reduced)))
    rows, products = firsts[:, None] + np.arange(width), np.pad(products, (0, width))
    if width == 1:
        in_space = products[np.ix_(rows[:, 0], rows[:, 0])]
        return combinations, weights[..., 0] @ in_time @ weights[..., 0].T * in_space
    covariance = np.zeros((len(weights),) * 2)
    for place, own, each in zip(places, reduced, observation.series, strict=True):
        if own.size:
            later = slice(place[0], None)
            across = weights[later] @ products[:, each.rows][rows[later]]
            covariance[later, place] = np.tensordot(across, in_time @ own, ((1, 2), (1, 2)))
    return combinations, covariance
