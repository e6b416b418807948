"""Posteriors that are not Gaussian, by quadrature and importance sampling on dense matrices."""

import numpy as np
from scipy import optimize, special, stats

import bayes_fem as bf


def log_likelihood(likelihood, values, predicted):
    """That of each reading, from SciPy."""
    if isinstance(likelihood, bf.Poisson):
        return stats.poisson.logpmf(values, likelihood.exposure * np.exp(predicted))
    if isinstance(likelihood, bf.Binomial):
        chances = special.expit(predicted + likelihood.offset)
        return stats.binom.logpmf(values, likelihood.trials, chances)
    if isinstance(likelihood, bf.Student):
        return stats.t.logpdf(values, likelihood.dof, predicted, likelihood.scale)
    return stats.norm.logpdf(values, predicted, likelihood.sd)


def prior_covariance(problem, points):
    """The covariance matrix of u at some points."""
    space, rows = problem.space, problem.space.evaluation(points)
    duals = rows.apply_adjoint(np.eye(len(points))[:, rows.owned])
    images = problem.prior.covariance_of_duals(problem.options.with_rtol(1e-12))(duals)
    return space.comm.allreduce(duals @ images.T)


def dense_laplace(covariance, data, trend=None):
    """The mode and sd of the readings, and the log evidence, for counts of a normal vector."""
    root, values, likelihood = np.linalg.cholesky(covariance), data.values, data.likelihood
    columns = root if trend is None else np.column_stack([root, trend])
    prior = np.diag(np.arange(columns.shape[1]) < len(root)).astype(float)

    def moments(x):
        at = columns @ x
        if isinstance(likelihood, bf.Poisson):
            return [likelihood.exposure * np.exp(at)] * 2
        return stats.binom.stats(likelihood.trials, special.expit(at + likelihood.offset))

    def hessian(x):
        return prior + columns.T * moments(x)[1] @ columns

    def slope(x):
        return prior @ x + columns.T @ (moments(x)[0] - values)

    x = np.zeros(len(prior))
    while np.abs(step := np.linalg.solve(hessian(x), slope(x))).max() > 1e-10:
        x -= step / max(np.abs(columns @ step).max(), 1)
    flat = (len(prior) - len(root)) * np.log(2 * np.pi)
    evidence = log_likelihood(likelihood, values, columns @ x).sum()
    evidence += (flat - x @ prior @ x - np.linalg.slogdet(hessian(x))[1]) / 2
    return columns @ x, np.diag(columns @ np.linalg.solve(hessian(x), columns.T)) ** 0.5, evidence


def on_grid(log_density, centre, sd, reach=12, count=161):
    """The mean, the sd and the log of the integral of a density of few numbers."""
    axes = [c + s * np.linspace(-reach, reach, count) for c, s in zip(centre, sd, strict=True)]
    nodes = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    logs = log_density(nodes)
    weights, cell = special.softmax(logs), np.prod([axis[1] - axis[0] for axis in axes])
    mean = weights @ nodes
    return mean, (weights @ (nodes - mean) ** 2) ** 0.5, special.logsumexp(logs) + np.log(cell)


def maximum(function, start):
    """Of a function of logarithms."""
    found = optimize.minimize(lambda x: -function(*np.exp(x)), np.log(start), method="Nelder-Mead")
    return np.exp(found.x), -found.fun
