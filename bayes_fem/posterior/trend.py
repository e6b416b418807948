"""Products with the inverse of the sensors' covariance Γ, and the trend that they determine."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from bayes_fem.errors import InputError
from bayes_fem.solvers.equations import Forcing, NormalEquations, Solution
from bayes_fem.posterior.gaussian import Stream
from bayes_fem.model.data import Readings
from bayes_fem.posterior.penalty import penalties
from bayes_fem.posterior.samples import Samples
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

# Every rank holds all the readings of so many samples.
_SAMPLES_AT_ONCE = 50


def fit_readings(
    equations: NormalEquations, readings: Array, options: SolverOptions
) -> tuple[Solution, Array]:
    """The mean for each row of this rank's readings, and their `reading_products`."""
    solver = equations.space.solver(equations, options.tighter(1e-4), len(readings))
    found = solver.solve(Forcing(data=readings))
    return found, reading_products(equations, readings, found, options)


def reading_products(
    equations: NormalEquations, readings: Array, means: Solution, options: SolverOptions
) -> Array:
    """yᵀΓ⁻¹y′ over n, for all pairs of rows.

    A product is a sum of misfit and penalty. That is smallest at the mean, so the solver's error
    enters it only squared.
    """
    sensors = equations.sensors
    assert sensors is not None
    misfits = readings - sensors.read(means.state)
    products = equations.space.comm.allreduce(misfits * sensors.weights @ misfits.T)
    return products + penalties(equations, readings, means, options.tighter(1e-4))


def orthonormal_covariates(covariates: Array) -> tuple[Array, Array]:
    """Q and R with covariates = Q R. Raw ones, such as map coordinates, are nearly dependent."""
    basis, triangle = np.linalg.qr(covariates)
    count, columns = covariates.shape
    independent = np.abs(triangle.diagonal()) > 1e-10 * np.linalg.norm(covariates, axis=0)[:count]
    if count <= columns or not independent.all():
        raise InputError(
            f"the {count} sensors cannot tell the {columns} covariates apart: "
            "one is a combination of the others there, or the sensors are too few"
        )
    return basis, triangle


@dataclass(frozen=True)
class Trend:
    """The coefficients β = mean + η @ root, for standard normals η, and their effect."""

    mean: Array
    root: Array
    means: Solution
    """Of u and the state."""
    effects: Solution
    """What each η adds to u and the state, beyond their covariance for known coefficients."""
    residuals: Array
    """This rank's readings less the mean trend."""
    log_volume: float
    """What integrating over β adds to the log density of the residuals."""
    chi_squared: float | None = None
    """The least sum of misfit and penalty, which fitting a trend yields on the way."""

    @classmethod
    def absent(cls, means: Solution, data: Array) -> "Trend":
        no_effects = Solution(means.u[:0], means.state[:0], 0)
        return cls(np.zeros(0), np.zeros((0, 0)), means, no_effects, data, 0.0)

    @classmethod
    def fit(cls, equations: NormalEquations, n: float, options: SolverOptions) -> "Trend":
        sensors = equations.sensors
        assert sensors is not None
        assert sensors.covariates is not None
        assert sensors.values is not None
        basis, triangle = orthonormal_covariates(sensors.covariates)
        # Taking out the least-squares trend first keeps a large offset from costing digits.
        first = basis.T @ sensors.values
        rest = sensors.values - basis @ first
        size = np.linalg.norm(rest) or 1.0
        columns = np.vstack([basis.T, rest / size])[:, sensors.owned]
        found, products = fit_readings(equations, columns, options)
        precision = np.linalg.cholesky(n * products[:-1, :-1])
        root = solve_triangular(precision, np.eye(len(first)), lower=True)
        step = size * root.T @ root @ (n * products[:-1, -1])

        def combined(weights: Array) -> Solution:
            return Solution(weights @ found.u, weights @ found.state, found.iterations)

        weights = np.append(-step, size)
        logs = np.log(np.abs(precision.diagonal() * triangle.diagonal()) / math.sqrt(math.tau))
        return cls(
            mean=solve_triangular(triangle, first + step),
            root=solve_triangular(triangle, root.T).T,
            means=combined(weights[None]),
            effects=combined(np.pad(-root, [(0, 0), (0, 1)])),
            residuals=weights @ columns,
            log_volume=-float(logs.sum()),
            chi_squared=max(float(n * weights @ products @ weights), 0.0),
        )


def draw_coefficients(
    sensors: Readings, noise: ArrayLike, states: Samples, seed: int, first: int = 0
) -> Array:
    """A row of the trend's coefficients for each sample, so that the pair is a posterior sample.

    Given the state, the coefficients are those of a linear regression on the rest of the readings.

    Args:
        sensors: With values and covariates.
        noise: The sd of their errors, or a factor on their own sd: one, or one for each sample.
        states: Samples of the state, from number `first` of the seed's series on.
    """
    assert sensors.covariates is not None
    assert sensors.values is not None
    roots = np.sqrt(sensors.gathered(sensors.weights))

    def whitened(columns: Array) -> Array:
        if sensors.correlation_root is None:
            return roots[:, None] * columns
        return solve_triangular(sensors.correlation_root, roots[:, None] * columns, lower=True)

    basis, triangle = orthonormal_covariates(whitened(sensors.covariates))
    # The keys below these gave the samples their share of the trend's uncertainty.
    keys = random.keys_of(len(triangle) + np.arange(len(triangle)))
    normals = random.normals(keys, seed, Stream.SAMPLE_TREND, range(first, first + len(states)))
    amplitudes = np.reshape(noise, (-1, 1)) * normals
    for start in range(0, len(states), _SAMPLES_AT_ONCE):
        some = slice(start, start + _SAMPLES_AT_ONCE)
        amplitudes[some] += whitened((sensors.values - states[some].read_by(sensors)).T).T @ basis
    return solve_triangular(triangle, amplitudes.T).T
