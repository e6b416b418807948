"""The solver for some thousands of readings of u on a large mesh, such as rays.

It factorises the dense covariance matrix of the readings. That takes a solve for each, but then a
sample costs a few solves where an iteration would take hundreds, and the evidence is exact.
"""

import math
from collections.abc import Iterator

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.dense_factor import SECONDS_PER_OPERATION, DenseFactor
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.refinement import refine
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.solvers.costs import whitened_seconds
from bayes_fem.solvers.equations import NormalEquations, RightHandSide, Solution
from bayes_fem.solvers.factored import TOO_PRECISE, has_factor, kept_factor
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.solver import Solver, Task
from bayes_fem.solvers.whitened import WhitenedMaps

# For fewer right-hand sides than this, iterating is quicker than a solve for each reading.
_FEWEST_SOLVES = 16


class DenseReadingsSolver(Solver):
    """A Cholesky factor of λ + X*X, for the X of `whitened`, which the first rank holds."""

    name, tasks = "dense-readings", ("solve", "determinant")

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        readings, space = equations.readings, equations.space
        if readings is None or not len(readings):
            return "it needs readings"
        if lacking := WhitenedMaps.obstacle(equations.prior):
            return lacking
        if 8 * len(readings) ** 2 > options.budget(space.comm).optional_factors:
            return "a dense matrix is past the memory budget"
        if options.solver is not None or has_factor(equations, cls.name):
            return None
        if equations.structure is not None or not LowRankSolver.obstacle(equations, options, task):
            return "the readings are at points, or few enough to be decomposed"
        if len(readings) > space.size or readings.observation.sparse_matrix is None:
            return "the readings are more than the unknowns, or no sparse matrix"
        if not equations.forward.is_identity:
            return "the state has few modes that the data determine"
        # No right-hand side stands for the variances, which need every mode of the data.
        is_few = task == "solve" and 0 < options.solves < _FEWEST_SOLVES
        return "few solves are quicker by iterating" if is_few else None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        count, each = equations.misfit.noise_space.size, 2 * whitened_seconds(equations)
        factor = count * each + SECONDS_PER_OPERATION * count**3 / 3
        solving = options.solves * (2 * each + SECONDS_PER_OPERATION * 4 * count**2)
        return solving + (not has_factor(equations, cls.name)) * factor

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        assert equations.readings is not None
        self._readings, self._space = equations.readings, equations.space
        self._roots = np.sqrt(self._readings.weights)
        # The factor is kept for later solves, so it gets all the digits that there are.
        tight = options.with_rtol(options.acceptable).tighter(1e-12).for_solves(len(self._readings))
        self._forward = equations.forward_map(tight)
        self._covariance = equations.prior.covariance_of_duals(tight)
        self._tight = tight
        self._factor = kept_factor(equations, self.name, self._factorised)

    def solve(self, rhs: RightHandSide) -> Solution:
        equations, options, comm = self.equations, self.options, self._space.comm
        u = np.zeros((rhs.columns, len(self._space.root_volumes)))
        if rhs.prior is not None:
            u += equations.prior.covariance_root(self._tight)(rhs.prior)
        if rhs.on_u is not None:
            u += self._covariance(rhs.on_u) / equations.lam
        if rhs.on_state is not None:
            u += self._covariance(self._forward.apply_adjoint(rhs.on_state)) / equations.lam
        data = rhs.noisy_data(self._readings, options)
        whitened = 0.0 if data is None else self._roots * data
        # u is what it would be without readings, plus the response to a force at each of them.
        forces = np.zeros((rhs.columns, len(self._roots)))

        def correction(found: Array) -> Array:
            step = self._factor.solve(whitened - self._read(found) - equations.lam * forces)
            forces[:] += step
            return self._response(step)

        def relative_size(step: Array, found: Array) -> float:
            change, size = (global_norm(comm, x * self._space.root_volumes) for x in (step, found))
            return change / (size or 1e-300)

        if not refine(u, correction, relative_size, options.rtol) <= options.acceptable:
            raise ConvergenceError(TOO_PRECISE)
        return Solution(u, self._forward.apply(u), 1)

    def log_determinant(self) -> float:
        return self._factor.log_determinant - len(self._readings) * math.log(self.equations.lam)

    def _factorised(self) -> DenseFactor:
        comm, count = self._space.comm, len(self._roots)
        owned = comm.scan(count) - count + np.arange(count)

        def rows() -> Iterator[Array]:
            for batch in batches(self._space, 0, len(self._readings), "readings"):
                units = unit_vectors(batch, owned)
                yield self.equations.lam * units + self._read(self._response(units))

        return DenseFactor(comm, count, rows(), TOO_PRECISE)

    def _read(self, u: Array) -> Array:
        return self._roots * self._readings.apply(self._forward.apply(u))

    def _response(self, forces: Array) -> Array:
        duals = self._readings.apply_adjoint(self._roots * forces)
        return self._covariance(self._forward.apply_adjoint(duals))
