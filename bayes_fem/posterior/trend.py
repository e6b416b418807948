"""Integrating out the coefficients β of a trend, under a flat prior.

Let Γ be the covariance of the data for β = 0. Everything follows from the products xᵀΓ⁻¹x′ among
the covariates and the data: β has the generalised least-squares posterior, and the Schur complement
of the covariates' block holds the products once β is integrated out.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Data
from bayes_fem.model.misfit_terms import WeightedData
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.penalty import penalties
from bayes_fem.posterior.samples import Samples
from bayes_fem.solvers.equations import RightHandSide, Solution
from bayes_fem.solvers.solver import Solver

# Covariates that are dependent to within this share cannot be told apart.
_DEPENDENT = 1e-10
_LITTLE_VARIATION = 0.05
_SAMPLES_AT_ONCE = 50


class DetrendedData:
    """The data y = (least-squares trend) + `rest`, in the inner product of the weights W.

    Raw covariates, such as map coordinates, are nearly dependent, and a large offset in the data
    would cost digits, so all solves use `basis` and `rest`. Creating it is collective.

    Attributes:
        basis: Orthonormal rows, of this rank's entries, that span the covariates.
        to_coefficients: The matrix from amplitudes of the basis, as a row, to the coefficients.
        least_squares: The amplitudes of the basis in the data.
        log_volume: Half the log determinant of the covariates' Gram matrix; 0 without any.
        count: The number of data less that of covariates.
    """

    def __init__(self, data: WeightedData, options: SolverOptions) -> None:
        self._data, self._weigh = data, data.term.weighting(options.tighter(1e-4))
        space, size, columns = data.term.space, data.term.noise_space.size, len(data.covariates)
        self.count, self.basis, self.rest = size - columns, data.covariates, data.values
        self.to_coefficients, self.least_squares, self.log_volume = np.eye(0), np.zeros(0), 0.0
        if not columns:
            return
        norms = np.sqrt(paired(space, self._weigh(data.covariates), data.covariates))
        units = data.covariates / np.where(norms > 0, norms, 1)[:, None]
        left, values, self.basis = thin_svd(units, self._weigh, space.comm, _DEPENDENT)
        if self.count <= 0 or len(values) < columns:
            cause = "one is a combination of the others there, or the sensors are too few"
            if self.count > 0 and _is_far_from_zero(data.covariates, space.comm):
                cause = (
                    "some vary little next to their size, as powers of map coordinates do. Centre "
                    "the coordinates on the site, as in (x - 500000)**2; if that does not help, "
                    "one is a combination of the others there"
                )
            raise InputError(
                f"the {size} sensors cannot tell the {columns} covariates apart: {cause}"
            )
        self.to_coefficients = (left / values).T / norms
        self.log_volume = float(np.log(values * norms).sum())
        self.least_squares = self.amplitudes(data.values)
        self.rest = data.values - self.least_squares @ self.basis

    def amplitudes(self, values: Array) -> Array:
        """The components along the basis of data, or of each row of them. Collective."""
        return self._data.term.space.comm.allreduce(self._weigh(values) @ self.basis.T)

    @cached_property
    def total(self) -> float:
        """The weighted sum of the squares of the `rest`. Collective."""
        return float(paired(self._data.term.space, self._weigh(self.rest), self.rest))

    @property
    def scale(self) -> float:
        """What the rest is divided by in `rows`, so that all rows are of one size. Collective."""
        return (math.sqrt(self.total) or 1.0) if len(self.basis) else 1.0

    @property
    def rows(self) -> RightHandSide:
        """The data to solve for: the basis, and then the rest divided by `scale`. Collective."""
        likely = None if self._data.likely_state is None else self._data.likely_state[None]
        rows = np.vstack([self.basis, self.rest / self.scale])
        return RightHandSide(data=rows, likely_state=likely)


def _is_far_from_zero(covariates: Array, comm: MPI.Comm) -> bool:
    """Whether one of the rows varies, but only by a small share of its size. Collective."""
    low = comm.allreduce(covariates.min(axis=1, initial=np.inf), op=np.minimum)
    high = comm.allreduce(covariates.max(axis=1, initial=-np.inf), op=np.maximum)
    return bool(((low < high) & (high - low < _LITTLE_VARIATION * np.abs(high))).any())


def data_products(solver: Solver, rhs: RightHandSide, means: Solution | None = None) -> Array:
    """yᵀΓ⁻¹y′ / n for all pairs of rows of the data in `rhs`. Collective.

    Unless the solver has them otherwise, each is a sum of misfit and penalty at the `means`, which
    are solved for if not given. That sum is smallest there, so the solver's error enters squared.
    """
    equations, options, rows = solver.equations, solver.options, rhs.data
    assert rows is not None
    if (known := solver.data_products(rows)) is not None:
        return known
    means = means or solver.solve(rhs)
    residuals = rows - equations.misfit.apply(means.state)
    misfits = equations.space.comm.allreduce(
        equations.misfit.weighting(options)(residuals) @ residuals.T
    )
    return misfits + penalties(equations, rows, means, options)


class Elimination(NamedTuple):
    """Products of rows of data, after the first rows, the trend's basis, are integrated out.

    Attributes:
        products: Those among the other rows.
        amplitudes: For each other row, its generalised least-squares components along the basis.
        root: R for which RᵀR is the inverse of the products among the basis.
        log_determinant: That of the products among the basis.
    """

    products: Array
    amplitudes: Array
    root: Array
    log_determinant: float


def eliminate_trend(products: Array, count: int) -> Elimination:
    """Integrate out the coefficients of the first `count` rows of some `data_products`."""
    lower = np.linalg.cholesky(products[:count, :count])
    root = solve_triangular(lower, np.eye(count), lower=True) if count else lower
    across = root @ products[:count, count:]
    rest = products[count:, count:] - across.T @ across
    return Elimination(rest, across.T @ root, root, 2 * float(np.log(lower.diagonal()).sum()))


@dataclass(frozen=True)
class Trend:
    """The posterior β = mean + η @ root of the coefficients, for standard normals η.

    Attributes:
        means: The posterior means of u and the state, in one row.
        effects: A row for each η, with what it adds to u and the state. For known coefficients
            their covariance is (nB)⁻¹.
        residuals: This rank's data less the mean trend.
        chi_squared: The least sum of misfit and penalty, if the solver or the trend has yielded it.
    """

    mean: Array
    root: Array
    means: Solution
    effects: Solution
    residuals: Array
    chi_squared: float | None = None

    @classmethod
    def fit(cls, solver: Solver, data: DetrendedData, n: float) -> "Trend":
        """Solve for the posterior means and the coefficients, if there are any. Collective."""
        rhs, count, scale = data.rows, len(data.basis), data.scale
        found = solver.solve(rhs)
        assert rhs.data is not None
        if not count:
            no_effects, known = (
                Solution(found.u[:0], found.state[:0], 0),
                solver.data_products(rhs.data),
            )
            chi_squared = None if known is None else n * float(known[0, 0])
            return cls(np.zeros(0), np.eye(0), found, no_effects, data.rest, chi_squared)
        left = eliminate_trend(n * data_products(solver, rhs, found), count)
        step = scale * left.amplitudes[0]

        def combined(weights: Array) -> Solution:
            return Solution(weights @ found.u, weights @ found.state, found.iterations)

        weights = np.append(-step, scale)
        return cls(
            mean=(data.least_squares + step) @ data.to_coefficients,
            root=left.root @ data.to_coefficients,
            means=combined(weights[None]),
            effects=combined(np.pad(-left.root, [(0, 0), (0, 1)])),
            residuals=weights @ rhs.data,
            chi_squared=max(scale**2 * float(left.products[0, 0]), 0.0),
        )


def draw_coefficients(data: Data, noise: ArrayLike, states: Samples, seed: int) -> Array:
    """A row of the trend's coefficients for each sample, so that the pair is a posterior sample.

    Given the state, the coefficients are those of a linear regression on the rest of the readings.
    Collective.

    Args:
        data: With values and covariates.
        noise: The sd of their errors, or a factor on their own sd: one, or one for each sample.
        states: The first samples of the state in the seed's series.
    """
    weighted = WeightedData.of_readings([data], states.affine, 1.0)
    detrended, count = DetrendedData(weighted, SolverOptions()), len(weighted.covariates)
    # The keys below these gave the samples their share of the trend's uncertainty.
    keys = random.keys_of(count + np.arange(count))
    normals = random.normals(keys, seed, Stream.SAMPLE_TREND, range(len(states)))
    amplitudes = np.reshape(noise, (-1, 1)) * normals
    for start in range(0, len(states), _SAMPLES_AT_ONCE):
        some = slice(start, start + _SAMPLES_AT_ONCE)
        rest = weighted.values - weighted.term.apply(states.vectors[some])
        amplitudes[some] += detrended.amplitudes(rest)
    return amplitudes @ detrended.to_coefficients
