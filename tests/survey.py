"""Simulated sensors, and the formulas of Gaussian process regression for them in dense matrices."""

import numpy as np
from dense import Dense
from models import Model

import bayes_fem as bf


class Survey:
    """Readings of (A0 + q)⁻¹u with τ = 300, perhaps with a trend, own sd and correlated errors."""

    def __init__(
        self, count=40, noise=0.01, trend=True, own_sd=False, correlated=False, alpha=2, degree=1
    ):
        self.dense = Dense("triangle", 10 if degree == 1 else 6, degree)
        self.model = model = Model(self.dense, sensors=count, alpha=alpha)
        self.problem, self.points, rng = model.problem(), model.points, np.random.default_rng(1)
        self.to_state = model.forward @ model.prior_root
        self.seen = model.observe @ self.to_state
        self.X = self.covariates(self.points)[:, : 2 * trend]
        sizes = rng.uniform(0.5, 2, count) if own_sd else np.ones(count)
        gaps = np.linalg.norm(self.points[:, None] - self.points, axis=2)
        correlation = np.exp(-gaps / 0.1) if correlated else np.eye(count)
        self.errors = np.outer(sizes, sizes) * correlation
        self.y = 300 * self.seen @ rng.normal(size=len(self.to_state)) + self.X.sum(axis=1)
        self.y += noise * np.linalg.cholesky(self.errors) @ rng.normal(size=count)
        self.sensors = bf.Sensors(
            self.dense.space,
            self.points,
            self.y,
            sizes if own_sd else None,
            correlation=correlation if correlated else None,
            covariates=self.X if trend else None,
        )

    @staticmethod
    def covariates(points):
        return np.column_stack([np.ones(len(points)), 3 * points[:, 1]])

    def covariance(self, tau, noise):
        return tau**2 * self.seen @ self.seen.T + noise**2 * self.errors

    def log_evidence(self, tau, noise):
        total, (count, trends) = self.covariance(tau, noise), self.X.shape
        weighted = np.linalg.solve(total, self.X)
        rest = self.y - self.X @ np.linalg.solve(self.X.T @ weighted, weighted.T @ self.y)
        logs = np.linalg.slogdet(total)[1] + np.linalg.slogdet(self.X.T @ weighted)[1]
        square = rest @ np.linalg.solve(total, rest)
        return -(square + logs + (count - trends) * np.log(2 * np.pi)) / 2

    def posterior(self, tau, noise):
        """The mean and covariance of C0^(−1/2) u followed by the coefficients."""
        rows = np.hstack([self.seen, self.X])
        weighted = np.linalg.solve(noise**2 * self.errors, rows)
        prior = np.append(np.full(len(self.to_state), tau**-2.0), np.zeros(self.X.shape[1]))
        covariance = np.linalg.inv(rows.T @ weighted + np.diag(prior))
        return covariance @ weighted.T @ self.y, covariance

    def u_at(self, points=None):
        """The rows that give u from those unknowns: at points, or in an orthonormal basis."""
        rows = np.pad(self.model.prior_root, [(0, 0), (0, self.X.shape[1])])
        return rows if points is None else self.dense.readings(points) @ rows

    def readings_at(self, points):
        trend = self.covariates(points)[:, : self.X.shape[1]]
        return np.hstack([self.dense.readings(points) @ self.to_state, trend])
