"""Readings of a Matérn field, simulated and fitted from its covariance function, without a mesh."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from scipy import fft, linalg, special
from scipy.optimize import minimize
from scipy.spatial.distance import pdist, squareform

import bayes_fem as bf
from bayes_fem.linalg.matrix import Array

RANGE, NOISE, TEST_POINTS = 0.2, 0.3, 2000
_GRID_STEPS = {2: 1024, 3: 64}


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

    def sensors(self, space: bf.Space | bf.MeshFreeSpace) -> bf.Sensors:
        return bf.Sensors(space, self.points, self.values, covariates=np.ones(len(self.values)))

    def error(self, predicted: Array) -> float:
        return float(np.sqrt(np.mean((predicted - self.new_values) ** 2)))

    def predicted_by(self, posterior: bf.Posterior) -> Array:
        """The mean; the sd comes with it."""
        return posterior.at(self.new_points, of="state", covariates=np.ones(TEST_POINTS)).mean

    def exact_fit(self) -> tuple[float, float, float]:
        """The range, sd and noise with the largest restricted likelihood, by dense matrices; 2D."""
        distances, places = np.unique(pdist(self.points).round(12), return_inverse=True)
        count = len(self.values)

        def sd_and_deviance(length: float, noise_over_sd: float) -> tuple[float, float]:
            covariance = squareform(correlation(distances, length)[places])
            np.fill_diagonal(covariance, 1 + noise_over_sd**2)
            root = linalg.cholesky(covariance, lower=True)
            whitened = linalg.solve_triangular(root, np.c_[np.ones(count), self.values], lower=True)
            of_mean, of_rest = np.abs(np.linalg.qr(whitened, mode="r").diagonal())
            logs = (count - 1) * np.log(of_rest) + np.log(of_mean) + np.log(root.diagonal()).sum()
            return of_rest / (count - 1) ** 0.5, 2 * logs

        found = minimize(
            lambda logs: sd_and_deviance(*np.exp(logs))[1],
            np.log([RANGE, NOISE]),
            method="COBYQA",
            options={"initial_tr_radius": 0.2, "final_tr_radius": 2e-3},
        )
        length, ratio = np.exp(found.x)
        sd = sd_and_deviance(length, ratio)[0]
        return length, sd, sd * ratio
