"""The solver for a prior with a covariance function, whose readings are values of u.

It works with the covariance of the readings, and so needs no precision of the prior. With the
kriging weights A, every solution is some u₀ plus A times what the readings of u₀ leave of the data.
"""

from functools import cached_property, partial

import numpy as np

from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.vecchia import least_noise
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.factored import kept_factor
from bayes_fem.solvers.kriging_weights import MOST_EXACT, KrigingWeights, is_exact_for
from bayes_fem.solvers.point_readings import PointReadings
from bayes_fem.solvers.solver import Contrasts, SelectedInverse, Solver, Task

# So many right-hand sides come in several batches, which pays for keeping the weights.
_MANY_SOLVES = 32
_CHECKED_TILES = 8
# Added noise moves the mean by about the root of its share of a reading's variance, in sds.
_MATERIAL_SHARE = 1e-3


class KrigingSolver(Solver):
    """Dense algebra on the readings: on all at once, or for many of them a tile at a time."""

    name = "kriging"
    tasks = "solve", "selected inverse", "determinant", "contrasts"

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        readings = equations.readings
        if equations.prior.covariance_function is None:
            return "it needs the mesh-free Matérn prior"
        if readings is None or not equations.forward.is_identity:
            return "it needs readings of u itself"
        observation = readings.observation
        is_plain = observation.reads_points and observation.matrix is not None
        if len(readings) > MOST_EXACT and (task == "contrasts" or not is_plain):
            return (
                f"it takes over {MOST_EXACT:,} readings only from sensors with independent errors"
            )
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        return 2e-8 * equations.space.size * min(equations.misfit.noise_space.size, MOST_EXACT)

    @classmethod
    def contrasts(
        cls, equations: NormalEquations, options: SolverOptions, basis: Array, rtol: float | None
    ) -> Contrasts:
        readings = cls(equations.with_lam(1.0), options).readings
        weighted = basis / np.sqrt(readings.noise)[:, None]
        squares, rotation = np.linalg.eigh(weighted.T @ readings.covariance() @ weighted)
        # Smaller eigenvalues are rounding errors, as those of readings at one place.
        squares[squares < 1e-15 * squares[-1]] = 0
        return Contrasts(basis @ rotation, np.sqrt(squares))

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        function, term = equations.prior.covariance_function, equations.readings
        assert function is not None and term is not None
        self._function, self._term, self._space = function, term, function.space
        self.readings = PointReadings.of(function, term, equations.lam)
        self._log_determinant: float | None = None

    def solve(self, rhs: RightHandSide) -> Solution:
        space, readings, lam = self._space, self.readings, self.equations.lam
        start, data = np.zeros((space.size, rhs.columns)), np.zeros((len(readings), rhs.columns))
        forms = None
        if duals := [each for each in (rhs.on_u, rhs.on_state) if each is not None]:
            # Applying the covariance to the error of the prediction leaves nothing to cancel.
            functionals = space.gathered(np.sum(duals, axis=0))
            weights = self._weights.transposed(functionals)
            errors = functionals - readings.spread(weights)
            start, data = (
                self._function.times(errors) / lam,
                readings.noise[:, None] * weights / lam,
            )
            forms = np.vecdot(errors.T, start.T) + np.vecdot(weights.T, data.T)
        if rhs.prior is not None:
            start += space.gathered(self.equations.prior.covariance_root(self.options)(rhs.prior))
        if (given := rhs.noisy_data(self._term, self.options)) is not None:
            data += self._term.observation.gathered(given).T
        u = (start + self._weights.apply(data - readings.read(start)))[space.owned].T.copy()
        return Solution(u, u, 1, forms)

    def quadratic_forms(self, duals: Array, of: Quantity) -> Array:
        functionals = self._space.gathered(duals)
        weights = self._weights.transposed(functionals)
        of_field = self._function.quadratic_forms(functionals - self.readings.spread(weights))
        return (of_field + self.readings.noise @ weights**2) / self.equations.lam

    def data_products(self, rows: Array) -> Array:
        values = self._term.observation.gathered(rows).T
        whitened, total, self.determinant_error = self.readings.whitened(values)
        self._log_determinant = total - float(np.log(self.readings.noise).sum())
        return self.equations.lam * whitened.T @ whitened

    def log_determinant(self) -> float | None:
        if self._log_determinant is None:
            self.data_products(np.zeros((0, len(self._term.weights))))
        return self._log_determinant

    def selected_inverse(self) -> SelectedInverse:
        space = self._space
        variances = self._weights.variances()[space.owned] / self.equations.lam
        kernel = Kernel.with_relative_error(Matrix.from_diagonal(variances, space.comm), 0.0)
        trace = space.comm.allreduce(space.apply_mass(variances).sum())
        return SelectedInverse({"u": kernel, "state": kernel}, float(trace), 0.0)

    @property
    def is_tiled(self) -> bool:
        """Whether the readings are too many for every point to be kriged from all of them."""
        return not is_exact_for(self.readings)

    def raised_noise(self) -> float | None:
        """The variance to which rounding errors raised the noise, if that changes the results."""
        readings = self.readings
        if readings.mixing is None:
            prior = self._function.variance
            if readings.noise.min(initial=np.inf) >= least_noise(len(readings)) * prior:
                return None
        share, noise = self._weights.added_noise()
        return noise if share > _MATERIAL_SHARE else None

    def approximation_errors(self, data: Array, tau: float) -> tuple[float, float]:
        """The rms errors of the mean and of the sd, over the rms sd; 0 if kriging is exact.

        A few tiles are kriged again from twice as many clusters, which err about a quarter as much.

        Args:
            data: This rank's readings, less any trend.
            tau: The scale of the prior.
        """
        if not self.is_tiled:
            return 0.0, 0.0
        values, weights = self._term.observation.gathered(data)[:, None], self._weights
        variances = tau**2 * weights.variances()
        # Tiles are drawn in proportion to their variance, since the errors go with that.
        totals = np.cumsum([variances[tile].sum() for tile in weights.tiles])
        drawn = np.searchsorted(
            totals, totals[-1] * (np.arange(_CHECKED_TILES) + 0.5) / _CHECKED_TILES
        )
        tiles, better = np.unique(drawn).tolist(), KrigingWeights(self.readings, np.inf, effort=2)
        of_mean = (weights.apply(values, tiles) - better.apply(values, tiles))[:, 0]
        of_sd = np.sqrt(variances) - tau * np.sqrt(better.variances(tiles))
        shares = [
            [np.square(each[tile]).sum() / variances[tile].sum() for each in (of_mean, of_sd)]
            for tile in (weights.tiles[number] for number in drawn)
        ]
        mean_error, sd_error = 4 / 3 * np.sqrt(np.mean(shares, axis=0))
        return float(mean_error), float(sd_error)

    @cached_property
    def _weights(self) -> KrigingWeights:
        if self.equations.only_where_read:
            return KrigingWeights(self.readings, only_where_read=True)
        budget = self.options.budget(self._space.comm)
        if self.is_tiled:
            # The mean, the sd and the checks of the data then share one pass over the tiles.
            make = partial(KrigingWeights, self.readings, budget.optional_factors / budget.ranks)
            return kept_factor(self.equations, self.name, make)
        room = budget.dense_vectors / budget.ranks if self.options.solves > _MANY_SOLVES else 0
        return KrigingWeights(self.readings, room)
