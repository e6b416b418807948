"""Universal kriging by dense algebra and SciPy's Bessel function, with no code of the package."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv


def matern(first, second, range, sd=1.0, smoothness=1.0, anisotropy=None):
    nu, inverse = (
        smoothness,
        np.linalg.inv(np.eye(first.shape[1]) if anisotropy is None else anisotropy),
    )
    s = np.sqrt(8 * nu) / range * cdist(first, second, "mahalanobis", VI=inverse)
    if nu in (0.5, 1.5):
        return sd**2 * (1 + (nu - 0.5) * s) * np.exp(-s)
    s = np.maximum(s, 1e-30)
    return sd**2 * 2 ** (1 - nu) / gamma(nu) * s**nu * kv(nu, s)


class Kriging:
    """`noise` is the covariance matrix of the errors, and `trend` gives covariates at points."""

    def __init__(self, points, noise, trend=None, **prior):
        self.points, self.prior = points, prior
        self.trend = trend or (lambda x: np.zeros((len(x), 0)))
        self.factor = cho_factor(matern(points, points, **prior) + noise, lower=True)
        self.solved_trend = cho_solve(self.factor, self.trend(points))
        self.information = self.trend(points).T @ self.solved_trend

    def draw(self, rng):
        return np.tril(self.factor[0]) @ rng.normal(size=len(self.points))

    def predict(self, values, targets):
        """The mean and the covariance of the field plus the trend."""
        across = matern(self.points, targets, **self.prior)
        weights = cho_solve(self.factor, across)
        rest = self.trend(targets) - across.T @ self.solved_trend
        gain = np.linalg.solve(self.information, rest.T).T
        covariance = matern(targets, targets, **self.prior) - across.T @ weights + gain @ rest.T
        return (weights.T + gain @ self.solved_trend.T) @ values, covariance

    def log_evidence(self, values):
        along = self.solved_trend.T @ values
        square = values @ cho_solve(self.factor, values)
        square -= along @ np.linalg.solve(self.information, along)
        determinant = 2 * np.log(self.factor[0].diagonal()).sum()
        determinant += np.linalg.slogdet(self.information).logabsdet
        return -(square + determinant + (len(values) - len(along)) * np.log(2 * np.pi)) / 2


def level(points):
    return np.ones((len(points), 1))


def maximum_likelihood(model, values, start):
    """The positive arguments of `model`, which gives a `Kriging`, with the largest evidence."""
    found = minimize(lambda logs: -model(*np.exp(logs)).log_evidence(values), np.log(start))
    return np.exp(found.x)


def clustered(rng, count, dimension):
    """Points in the unit box, half of them in five tight clusters."""
    centres = rng.uniform(0.1, 0.9, (5, dimension))[np.arange(count // 2) % 5]
    near = centres + 0.01 * rng.normal(size=centres.shape)
    return np.vstack([near, rng.uniform(size=(count - len(near), dimension))])
