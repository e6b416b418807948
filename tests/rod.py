"""A rod with an unknown conductivity, −(k(u) z′)′ = 1 with z = x at its ends, as dense algebra."""

from functools import cached_property

import numpy as np
import ufl
from dense import box
from dolfinx import fem
from scipy.linalg import eigh
from scipy.optimize import minimize

import bayes_fem as bf

CONDUCTIVITIES = {
    "exp": lambda u, tools: tools.exp(u),
    "level set": lambda u, tools: 3 + 2.5 * tools.tanh(u / 0.2),
}


class Rod:
    """Linear elements with the midpoint rule, and the prior 0.3 + N(0, (1 − Δ / 40)^−α)."""

    def __init__(self, cells=40, kind="exp", alpha=2):
        self.k, self.x, self.h = CONDUCTIVITIES[kind], np.linspace(0, 1, cells + 1), 1 / cells
        self.space = space = bf.Space(box("interval", cells, warp=lambda x: x), 1)
        z, u, v = fem.Function(space.V), fem.Function(space.V), ufl.TestFunction(space.V)
        F = (self.k(u, ufl) * z.dx(0) * v.dx(0) - v) * ufl.dx(degree=1)
        ends = fem.locate_dofs_geometrical(space.V, lambda x: np.isclose(abs(x[0] - 0.5), 0.5))
        bcs = [fem.dirichletbc(space.interpolate(lambda x: x[0]), ends)]
        self.forward = bf.PDE(F, state=z, unknown=u, bcs=bcs)
        A0 = space.laplacian(walls=bf.Neumann(), reaction=40.0)
        self.prior = bf.Gaussian((A0 / 40) ** -alpha, 0.3)
        self._alpha = alpha

    @cached_property
    def mass(self):
        slopes = np.diff(np.eye(len(self.x)), axis=0)
        return self.h * (abs(slopes.T) @ abs(slopes) / 4 + slopes.T @ slopes / 12)

    @cached_property
    def root(self):
        """The matrix that takes standard normals to draws from the prior, less its mean."""
        slopes = np.diff(np.eye(len(self.x)), axis=0)
        values, vectors = eigh(slopes.T @ slopes / self.h / 40 + self.mass, self.mass)
        return vectors * values ** (-self._alpha / 2)

    def problem(self, **options):
        return bf.InverseProblem(forward=self.forward, prior=self.prior, **options)

    def state(self, u):
        """The flux k z′ falls by h from cell to cell, and its level makes z rise by 1."""
        resistances = self.h / self.k((u[..., 1:] + u[..., :-1]) / 2, np)
        rises = -self.x[1:] * resistances
        rises += (
            resistances * (1 - rises.sum(-1, keepdims=True)) / resistances.sum(-1, keepdims=True)
        )
        return np.concatenate([0 * u[..., :1], rises.cumsum(-1)], axis=-1)

    def hats(self, points):
        return np.maximum(1 - abs(np.reshape(points, (-1, 1)) - self.x) / self.h, 0)

    @cached_property
    def truth(self):
        return 0.3 + np.sin(7 * self.x) - 0.6 * np.cos(16 * self.x)

    def at_nodes(self, field):
        return bf.evaluate(field, self.x[:, None])


class Reference:
    """A point's distance in sd from SciPy's mode, and the Gauss–Newton covariance at the point.

    Args:
        rows: From the nodal state to the readings.
        misfit: Gives its value, its gradient and the matrix of weights at some predictions.
        near: The point, as nodal values and coefficients.
    """

    def __init__(self, rod, rows, misfit, near, covariates=None):
        X = np.zeros((len(rows), 0)) if covariates is None else covariates
        count = len(rod.x)
        penalised = np.append(np.ones(count), np.zeros(X.shape[1]))

        def parts(v):
            u = 0.3 + rod.root @ v[:count]
            self.of_state = rod.state(u + 1e-30j * rod.root.T).imag.T / 1e-30
            J = np.hstack([rows @ self.of_state, X])
            value, slopes, weights = misfit(rows @ rod.state(u) + X @ v[count:])
            hessian = J.T @ weights @ J + np.diag(penalised)
            return value + penalised @ v**2 / 2, J.T @ slopes + penalised * v, hessian

        start = np.append(np.linalg.solve(rod.root, near[0] - 0.3), near[1])
        scaling = np.linalg.inv(np.linalg.cholesky(parts(start)[2])).T

        def objective(w):
            value, gradient, _ = parts(start + scaling @ w)
            return value, gradient @ scaling

        found = minimize(objective, 0 * start, jac=True, options={"gtol": 1e-6})
        assert found.jac @ found.jac < 1e-8
        hessian = parts(start)[2]
        covariance = np.linalg.inv(hessian)
        self.distance = np.linalg.norm(found.x)
        self.log_determinant = np.linalg.slogdet(hessian).logabsdet
        self.sd, self.state_sd = (
            np.sqrt(np.diag(each @ covariance[:count, :count] @ each.T))
            for each in (rod.root, self.of_state)
        )


def gaussian(values, precision):
    def misfit(predicted):
        slopes = precision @ (predicted - values)
        return slopes @ (predicted - values) / 2, slopes, precision

    return misfit
