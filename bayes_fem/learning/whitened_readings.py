"""The covariance and the precision of finitely many readings, with the trend integrated out.

Readings are *whitened* when they are multiplied by the roots of their weights. P is the precision
matrix of the whitened readings y, divided by n.
"""

from typing import NamedTuple

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.orthonormal import left_svd
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.trend import data_products, eliminate_trend
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.plan import candidates, solver_for
from bayes_fem.solvers.whitened import WhitenedMaps

FEW_SENSORS = 400
"""Up to so many sensors, a solve for each costs less than sparse factors for many λ."""


def can_decompose(problem: LinearProblem) -> bool:
    """Whether the low-rank solver applies, fits in memory, and is not ruled out by the user."""
    is_allowed = LowRankSolver in candidates(problem.options.solver)
    return is_allowed and not LowRankSolver.obstacle(problem.equations, problem.options, "solve")


class Contrasts(NamedTuple):
    """Combinations of the whitened readings that are independent, and that no trend affects.

    Attributes:
        vectors: Orthonormal columns, of shape (readings, readings − covariates).
        singular_values: σ for each column. Its contrast has the variance (1 + σ² / λ) / n.
    """

    vectors: Array
    singular_values: Array


class WhitenedReadings:
    """The whitened readings of a problem, on every rank. It and its methods are collective.

    Attributes:
        root_weights: Of shape (readings,).
        residuals: y less its least-squares trend, of the same shape.
        owned: The indices of this rank's readings.
    """

    def __init__(self, problem: LinearProblem) -> None:
        term = problem.equations.readings
        assert term is not None
        self._problem, self.owned = problem, term.observation.owned
        self.gathered = term.observation.gathered
        self.root_weights = np.sqrt(self.gathered(term.weights))
        self.residuals = self.root_weights * self.gathered(problem.detrended.rest)

    def contrasts(self, lam: float) -> Contrasts:
        """The contrasts, accurate enough for a posterior with this λ or any larger one.

        They take a solve for each reading, which the problem keeps for its posterior.
        """
        equations, options = self._problem.equations.with_lam(lam), self._problem.options
        solver, free = LowRankSolver(equations, options.for_solves(0)), self._trend_complement()
        rotation, values, _ = np.linalg.svd(free.T @ solver.left_vectors * solver.singular_values)
        return Contrasts(free @ rotation, np.pad(values, (0, len(rotation) - len(values))))

    def approximate_contrasts(self, lam: float, rtol: float) -> Contrasts:
        """The contrasts from solves to `rtol`. They cost less, and serve no posterior."""
        equations, free = self._problem.equations.with_lam(lam), self._trend_complement()
        maps = WhitenedMaps(equations, self._problem.options.for_solves(len(free)), rtol)
        rows = maps.from_many_weighted(self.root_weights[self.owned] * free[self.owned].T)
        rotation, values = left_svd(rows, equations.space.apply_mass, equations.space.comm)
        if unseen := len(rotation) - len(values):
            rotation = np.linalg.qr(rotation, mode="complete").Q
        return Contrasts(free @ rotation, np.pad(values, (0, unseen)))

    def precision_root(self) -> Array:
        """R with P = RRᵀ, of shape (readings, readings − covariates), from the `contrasts`."""
        lam = self._problem.equations.lam
        vectors, values = self.contrasts(lam)
        return vectors / np.sqrt(1 + values**2 / lam)

    def precision_products(self, rows: Array) -> tuple[Array, Array]:
        """X P Xᵀ and this rank's columns of X P, where X holds some rows and then y.

        It takes a solve for each row. The entries of X P Xᵀ are sums of misfit and penalty, in
        which nothing cancels, so they are the more accurate.

        Args:
            rows: This rank's entries of whitened readings, of shape (count, len(owned)).
        """
        equations, data = self._problem.equations, self._problem.detrended
        roots, trends = self.root_weights[self.owned], len(data.basis)
        # One tolerance holds for all the solves, so y is scaled to the size of the other rows.
        sizes = np.append(np.ones(len(rows)), np.linalg.norm(self.residuals) or 1.0)
        given = np.vstack([data.basis, rows / roots, data.rest / sizes[-1]])
        solver = solver_for(equations, self._problem.options.tighter(1e-4).for_solves(len(given)))
        means = solver.solve(RightHandSide(data=given))
        left = eliminate_trend(data_products(solver, given, means), trends)
        misfits = roots * (given - equations.misfit.apply(means.state))
        images = misfits[trends:] - left.amplitudes @ misfits[:trends]
        return np.outer(sizes, sizes) * left.products, sizes[:, None] * images

    def _trend_complement(self) -> Array:
        """Orthonormal columns that span all that is orthogonal to the whitened covariates."""
        basis = self.root_weights * self.gathered(self._problem.detrended.basis)
        return np.linalg.qr(basis.T, mode="complete").Q[:, len(basis) :]
