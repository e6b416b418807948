"""One model, both as the library takes it and as dense matrices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from dense import Dense, relative_error

import bayes_fem as bf


def q_field(x):
    return 10 * (1 + np.sin(3 * x[0]) * np.cos(2 * x[1]))


def r_field(x):
    return 1 + 0.8 * np.cos(4 * x[0] + x[1])


def data_field(x):
    """Not zero on the boundary, and with some short waves."""
    return 0.1 * x[0] * (1 - x[0]) * np.cos(3 * x[1] + x[2]) + 0.002 * np.sin(30 * x[0] ** 2 + x[1])


@dataclass
class Model:
    """With τ = 1. The posterior comes from singular values, which keep their digits at any λ."""

    dense: Dense
    lam: float = 1e-10
    power: float = 1
    q: object = q_field
    outer: float = 1
    alpha: float = 2
    noise_power: float | None = None
    r: object = 0.0
    sensors: int = 0
    data: object = data_field

    def problem(self, **options):
        A0, noise = self.dense.space.laplacian(), None
        if self.noise_power is not None:
            noise = bf.Gaussian((A0**self.noise_power + self.r) ** -2)
        A = (A0**self.power + self.q) ** self.outer
        return bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-self.alpha), noise=noise, **options)

    def posterior(self, **options):
        data = self.data
        if self.sensors:
            data = bf.Sensors(self.dense.space, self.points, self.readings)
        return self.problem(**options).condition(data, n=1 / self.lam)

    def check_mean(self, **options):
        mean = self.dense.of(self.posterior(**options).mean)
        assert relative_error(mean, self.mean) < 1e-6

    @cached_property
    def points(self):
        unit = np.random.default_rng(0).uniform(0.02, 0.98, (self.sensors, self.dense.dimension))
        return unit * self.dense.all_nodes.max()

    @cached_property
    def readings(self):
        return self.data(np.pad(self.points, [(0, 0), (0, 3 - self.dense.dimension)]).T)

    @cached_property
    def forward(self):
        return self.dense.operator(self.power, self.q, -self.outer)

    @cached_property
    def observe(self):
        """From the state to data with white noise."""
        if self.sensors:
            return self.dense.readings(self.points)
        return self.dense.operator(self.noise_power or 0, self.r)

    @cached_property
    def y(self):
        return self.readings if self.sensors else self.observe @ self.dense.coefficients(self.data)

    @cached_property
    def prior_root(self):
        return self.dense.operator(-self.alpha / 2)

    @cached_property
    def svd(self):
        left, gains, right = np.linalg.svd(self.observe @ self.forward @ self.prior_root)
        # More sensors than nodes in a cell leave singular values that are only rounding error.
        return left, gains * (gains > 1e-15 * gains[0] * bool(self.sensors)), right

    @cached_property
    def mean(self):
        left, gains, right = self.svd
        count = len(gains)
        amplitudes = gains / (gains**2 + self.lam) * (left.T @ self.y)[:count]
        return self.prior_root @ right[:count].T @ amplitudes

    @cached_property
    def root(self):
        """C = root @ root.T."""
        _, gains, right = self.svd
        gains = np.pad(gains, (0, len(right) - len(gains)))
        return self.prior_root @ right.T / np.sqrt(gains**2 / self.lam + 1)

    @cached_property
    def H(self):
        return (self.observe @ self.forward).T @ (self.observe @ self.forward)

    @cached_property
    def B(self):
        return self.H + self.lam * self.dense.operator(self.alpha)

    @cached_property
    def log_determinant(self):
        return np.log1p(self.svd[1] ** 2 / self.lam).sum()

    def sd(self, values, of="u"):
        """Of the functionals that are the rows of `values`."""
        return np.linalg.norm(
            values @ (self.root if of == "u" else self.forward @ self.root), axis=1
        )
