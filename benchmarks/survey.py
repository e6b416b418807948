"""Readings of a Matérn field, simulated and fitted from its covariance function, without a mesh."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from scipy import fft, special
from scipy.optimize import minimize
from scipy.spatial import KDTree

import bayes_fem as bf
from bayes_fem.linalg.matrix import Array

RANGE, NOISE, TEST_POINTS = 0.2, 0.3, 2000
_GRID_STEPS = {2: 1024, 3: 64}
_NEIGHBOURS = 25


def correlation(distances: Array, length: float, smoothness: float = 1.0) -> Array:
    scaled = np.maximum(np.sqrt(8 * smoothness) / length * distances, 1e-12)
    return (
        2 * (scaled / 2) ** smoothness * special.kv(smoothness, scaled) / special.gamma(smoothness)
    )


@dataclass(frozen=True)
class Survey:
    points: Array
    values: Array
    new_points: Array
    new_values: Array

    @classmethod
    def simulated(cls, count: int, dimension: int = 2, seed: int = 0) -> Self:
        """An exact draw with sd 1 and ν = 2 − d/2 on a grid in the unit box, read at some nodes.

        On a periodic grid of twice the size, the Fourier transform diagonalises the covariance.
        """
        rng, steps = np.random.default_rng(seed), _GRID_STEPS[dimension]
        squares = np.linspace(0, 1, steps + 1) ** 2
        corner = correlation(
            reduce(np.add.outer, [squares] * dimension) ** 0.5, RANGE, 2 - dimension / 2
        )
        whole = np.pad(corner, (0, steps - 1), mode="reflect")
        field = fft.irfftn(
            fft.rfftn(whole).real.clip(0) ** 0.5 * fft.rfftn(rng.normal(size=whole.shape))
        )
        chosen = rng.choice(corner.size, count + TEST_POINTS, replace=False)
        nodes = np.unravel_index(chosen, corner.shape)
        points, values = np.transpose(nodes) / steps, rng.normal(5 + field[nodes], NOISE)
        return cls(points[:count], values[:count], points[count:], values[count:])

    def sensors(self, space: bf.Space) -> bf.Sensors:
        return bf.Sensors(space, self.points, self.values, covariates=np.ones(len(self.values)))

    def error(self, predicted: Array) -> float:
        return float(np.sqrt(np.mean((predicted - self.new_values) ** 2)))

    def predicted_by(self, posterior: bf.Posterior) -> Array:
        """The mean; the sd comes with it."""
        return posterior.at(self.new_points, of="state", covariates=np.ones(TEST_POINTS)).mean

    def fit_without_mesh(self) -> str:
        """In 2D, by Vecchia's likelihood: each reading given the nearest of the earlier ones."""
        groups, steps = _with_earlier_neighbours(self.points), _GRID_STEPS[2]
        x, y = np.rint(steps * self.points.T).astype(np.int32)[:, groups]
        lags, places = np.unique(
            (x[:, None] - x[..., None]) ** 2 + (y[:, None] - y[..., None]) ** 2, return_inverse=True
        )
        columns = np.stack([np.ones(groups.shape), self.values[groups]], axis=-1)
        identity, count = np.eye(_NEIGHBOURS + 1), len(groups) - 1

        def sd_and_deviance(length: float, noise_over_sd: float) -> tuple[float, float]:
            covariances = (
                correlation(lags**0.5 / steps, length)[places] + noise_over_sd**2 * identity
            )
            weights = np.linalg.solve(covariances, identity[-1])
            innovations = np.einsum("ij,ijk->ik", weights, columns) / weights[:, -1:] ** 0.5
            of_mean, of_rest = np.abs(np.linalg.qr(innovations, mode="r").diagonal())
            logs = count * np.log(of_rest) + np.log(of_mean) - np.log(weights[:, -1]).sum() / 2
            return of_rest / count**0.5, 2 * logs

        found = minimize(
            lambda logs: sd_and_deviance(*np.exp(logs))[1],
            np.log([RANGE, NOISE]),
            method="COBYQA",
            options={"initial_tr_radius": 0.2, "final_tr_radius": 3e-3},
        )
        length, ratio = np.exp(found.x)
        sd = sd_and_deviance(length, ratio)[0]
        return f"range = {length:.4g}, sd = {sd:.4g}, noise_sd = {sd * ratio:.4g}"


def _with_earlier_neighbours(points: Array) -> np.ndarray:
    """For each point but the first few: the nearest points before it, and itself."""
    rows, start = [], _NEIGHBOURS
    while start < len(points):
        later = np.arange(start, min(2 * start, len(points)))
        tree = KDTree(points[: later[-1] + 1])
        near = tree.query(points[later], min(tree.n, 6 * _NEIGHBOURS))[1]
        earlier = np.argsort(near >= later[:, None], axis=1, kind="stable")[:, :_NEIGHBOURS]
        rows.append(np.column_stack([np.take_along_axis(near, earlier, axis=1), later]))
        start *= 2
    return np.vstack(rows)
