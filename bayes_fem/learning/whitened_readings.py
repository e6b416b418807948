"""The covariance and the precision of finitely many readings, with the trend integrated out.

Readings are *whitened* when they are multiplied by the roots of their weights. P is the precision
matrix of the whitened readings y, divided by n.
"""

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.orthonormal import left_svd
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.trend import data_products, eliminate_trend
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.plan import plan, solver_for
from bayes_fem.solvers.solver import Contrasts

FEW_SENSORS = 400
"""Up to so many sensors, a solve for each costs less than sparse factors for many λ."""


def can_decompose(problem: LinearProblem) -> bool:
    """Whether a solver that gives contrasts applies, and is not ruled out by the user."""
    return plan(problem.equations, problem.options, "contrasts").solver is not None


class SharedSignal:
    """What problems share if they differ only in the noise levels of their data sets.

    Attributes:
        root: R for which RRᵀ is the prior covariance of the noiseless readings, once it is known.
    """

    root: Array | None = None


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

    def contrasts(
        self, lam: float, rtol: float | None = None, shared: SharedSignal | None = None
    ) -> Contrasts:
        """The contrasts that no trend affects, for a problem that `can_decompose`.

        They may take a solve for each reading. Without `rtol`, those are accurate enough for a
        posterior with this λ or any larger one, and the problem keeps them. With a `shared` signal,
        only the first call makes them.
        """
        equations, options = self._problem.equations.with_lam(lam), self._problem.options
        solver = plan(equations, options, "contrasts").solver
        assert solver is not None
        basis = self._trend_complement()
        if shared is None:
            return solver.contrasts(equations, options, basis, rtol)
        if shared.root is None:
            vectors, values = solver.contrasts(equations, options, np.eye(len(basis)), None)
            shared.root = (vectors * values)[:, values > 0] / self.root_weights[:, None]
        rows = basis.T @ (self.root_weights[:, None] * shared.root)
        rotation, values = left_svd(rows, np.asarray, MPI.COMM_SELF)
        if len(values) < len(rotation):
            rotation = np.linalg.qr(rotation, mode="complete").Q
        return Contrasts(basis @ rotation, np.pad(values, (0, len(rotation) - len(values))))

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
        left = eliminate_trend(data_products(solver, RightHandSide(data=given), means), trends)
        misfits = roots * (given - equations.misfit.apply(means.state))
        images = misfits[trends:] - left.amplitudes @ misfits[:trends]
        return np.outer(sizes, sizes) * left.products, sizes[:, None] * images

    def _trend_complement(self) -> Array:
        """Orthonormal columns that span all that is orthogonal to the whitened covariates."""
        basis = self.root_weights * self.gathered(self._problem.detrended.basis)
        return np.linalg.qr(basis.T, mode="complete").Q[:, len(basis) :]
