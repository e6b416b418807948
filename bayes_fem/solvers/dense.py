"""The solver for very many sparse readings of u on a mesh of moderate size, as in tomography.

Rays couple all the nodes that they pass, and determine about as many modes as there are nodes. So
B is neither sparse nor near the prior's precision, and its dense Cholesky factor is the quickest
way to the mean, and above all to the exact variances.
"""

import math
from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from bayes_fem.linalg.dense_factor import SECONDS_PER_OPERATION, DenseFactor
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.solvers.costs import whitened_seconds
from bayes_fem.solvers.decompositions import Decompositions
from bayes_fem.solvers.equations import NormalEquations, Quantity
from bayes_fem.solvers.factored import TOO_PRECISE, FactoredSolver, has_factor, kept_factor
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.solver import SelectedInverse, Task

# A prior whose variances span more than this leaves the factor too few digits.
_WIDEST_SPAN = 1e11
# The log determinant of a prior is kept for as long as the problem keeps its decompositions.
_of_priors: WeakKeyDictionary[Decompositions, float] = WeakKeyDictionary()


class DenseSolver(FactoredSolver):
    """A dense Cholesky factor of B, which the first rank holds."""

    name, tasks = "dense", ("solve", "selected inverse", "determinant")
    _factor: DenseFactor

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        readings, C0, space = equations.readings, equations.prior.operator, equations.space
        if (
            readings is None
            or C0 is None
            or space.mass is None
            or not equations.forward.is_identity
        ):
            return "it needs readings of u itself, and a prior that is an operator"
        if equations.structure is not None and options.solver is None:
            return "the readings are at points"
        if 8 * space.size**2 > options.budget(space.comm).optional_factors:
            return "a dense matrix is past the memory budget"
        if readings.observation.sparse_matrix is None:
            return "it needs an observation that is a sparse matrix, with independent errors"
        ends = np.array([C0.laplacian.pencil.lowest, C0.laplacian.pencil.highest])
        if np.divide(*C0.symbol(ends)) > _WIDEST_SPAN:
            return "the prior is too smooth for its factor"
        if task == "selected inverse" and options.solver is None:
            is_rival = not LowRankSolver.obstacle(equations, options, "solve")
            # The prior's variances less a low-rank part are exact too.
            if is_rival and LowRankSolver.cost(equations, options, task) < cls.cost(
                equations, options, task
            ):
                return "few readings are decomposed more quickly"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        size, C0 = equations.space.size, equations.prior.operator
        assert C0 is not None
        setting_up = 0.05 + size * whitened_seconds(equations) / (1 if C0.order % 1 else 8)
        factors = (not has_factor(equations, cls.name)) * (
            setting_up + SECONDS_PER_OPERATION * size**3 / 3
        )
        rest = 2 * size**2 * options.solves if task == "solve" else size**3 / 3
        return factors + SECONDS_PER_OPERATION * rest

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        self._space = equations.space
        self._factor = kept_factor(
            equations, self.name, partial(_factor_of, equations, options, True)
        )

    def quadratic_forms(self, duals: Array, of: Quantity) -> Array:
        if self._error > self.options.acceptable:
            return super().quadratic_forms(duals, of)
        return self._factor.quadratic_forms(duals)

    def selected_inverse(self) -> SelectedInverse:
        space = self._space
        assert space.mass is not None
        error, pattern = self._error, space.mass.rows()
        rows = self._factor.inverse_on(pattern)
        kernel = Kernel.with_relative_error(
            Matrix.from_rows(rows, rows.shape[0], space.comm), error
        )
        trace = float(space.comm.allreduce((rows * pattern).sum()))
        return SelectedInverse({"u": kernel, "state": kernel}, trace, error)

    def log_determinant(self) -> float:
        equations, key = self.equations, self.equations.decompositions
        if key not in _of_priors:
            _of_priors[key] = _factor_of(
                equations.with_lam(1.0), self.options, False
            ).log_determinant
        of_prior = _of_priors[key] + self._space.size * math.log(equations.lam)
        return self._factor.log_determinant - of_prior


def _factor_of(equations: NormalEquations, options: SolverOptions, with_data: bool) -> DenseFactor:
    """That of B, or of λ times the prior's precision. Collective."""
    space, readings = equations.space, equations.readings
    matrix = readings and readings.observation.sparse_matrix
    assert readings is not None and isinstance(matrix, Matrix)
    comm, count = space.comm, len(space.root_volumes)
    first, precision = comm.scan(count) - count, _precision_for_all(equations, options)
    G = sparse.vstack(
        comm.allgather(sparse.diags_array(np.sqrt(readings.weights)) @ matrix.rows()), format="csr"
    )
    transposed, own = G.T.tocsr(), G[:, first : first + count]

    def rows() -> Iterator[Array]:
        for batch in batches(space, 0, space.size, "columns"):
            block = equations.lam * precision(unit_vectors(batch, first + np.arange(count)))
            yield (
                block + (transposed[batch.start : batch.stop] @ own).toarray()
                if with_data
                else block
            )

    return DenseFactor(comm, count, rows(), TOO_PRECISE)


def _precision_for_all(equations: NormalEquations, options: SolverOptions) -> Map:
    """The prior's precision, set up for a whole basis."""
    space, C0 = equations.space, equations.prior.operator
    assert C0 is not None and space.mass is not None
    factors = (C0**-1).sparse_factors()
    if not factors:
        return equations.prior.precision_to_duals(options.with_rtol(1e-12).for_solves(space.size))
    mass = Factorisation([(np.eye(1), space.mass)], space.dimension, Symmetry.DEFINITE)

    def apply(block: Array) -> Array:
        for index, factor in enumerate(factors):
            vectors = mass.solve_one_field(block) if index else block
            terms = (
                factor.scale * w * (matrix @ vectors) for w, matrix in factor.matrices(False) if w
            )
            block = sum(terms, np.zeros(block.shape))
        return block

    return apply
