"""The solver for a moderate number of readings, however precise, and any model.

It finds the singular value decomposition of the X of `whitened`. The singular values span half as
many decades as the eigenvalues of the readings' covariance matrix, which is never formed.
"""

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import left_svd, thin_svd
from bayes_fem.model.batches import batches, paired, unit_vectors
from bayes_fem.model.observation import Observation
from bayes_fem.solvers.costs import decomposition_seconds
from bayes_fem.solvers.decompositions import Decomposition
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.solver import Contrasts, Solver, Task
from bayes_fem.solvers.whitened import WhitenedMaps

# Every rank holds and decomposes a dense matrix with a row and a column for each reading.
_MOST_READINGS = 3000


class LowRankSolver(Solver):
    """Solves with X* = U · diag(σ) · V, which takes a solve for each reading and serves every λ.

    The readings have the covariance W^(−1/2) (I + U · diag(σ² / λ) · Uᵀ) W^(−1/2) / n.

    Attributes:
        left_vectors: U, of shape (readings, rank), on all ranks.
        singular_values: σ, falling.
    """

    name, tasks = "low-rank", ("solve", "determinant", "contrasts")

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if (readings := equations.readings) is None:
            return "the data are a field"
        if lacking := WhitenedMaps.obstacle(equations):
            return lacking
        if len(readings) > _MOST_READINGS:
            return f"there are over {_MOST_READINGS:,} readings"
        space = equations.space
        if 8 * len(readings) * space.size > options.budget(space.comm).dense_vectors:
            return "a vector for each reading is past the memory budget"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        return decomposition_seconds(equations, equations.misfit.noise_space.size)

    @classmethod
    def contrasts(
        cls, equations: NormalEquations, options: SolverOptions, basis: Array, rtol: float | None
    ) -> Contrasts:
        readings, space = equations.readings, equations.space
        assert readings is not None
        if rtol is None:
            solver = cls(equations, options.for_solves(0))
            rotation, values, _ = np.linalg.svd(
                basis.T @ solver.left_vectors * solver.singular_values
            )
        else:
            maps = WhitenedMaps(equations, options.for_solves(len(basis)), rtol)
            weighted = np.sqrt(readings.weights) * basis[readings.observation.owned].T
            rotation, values = left_svd(
                maps.from_many_weighted(weighted), space.apply_mass, space.comm
            )
            if len(values) < len(rotation):
                rotation = np.linalg.qr(rotation, mode="complete").Q
        return Contrasts(basis @ rotation, np.pad(values, (0, len(rotation) - len(values))))

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        readings, space, cache = equations.readings, equations.space, equations.decompositions
        assert readings is not None
        self._space, self._readings, self._roots = space, readings, np.sqrt(readings.weights)
        self._maps = WhitenedMaps(equations, options.for_solves(2 * options.solves + len(readings)))
        if (known := cache.find(readings, self._maps.options.rtol)) is None:
            units = self._roots * unit_vectors(range(len(readings)), readings.observation.owned)
            svd = thin_svd(self._maps.from_many_weighted(units), space.apply_mass, space.comm)
            known = cache.keep(readings, Decomposition(svd, self._maps.options.rtol))
        self.left_vectors, self.singular_values, self._modes = known.svd

    def log_determinant(self) -> float:
        return float(np.log1p(self.singular_values**2 / self.equations.lam).sum())

    def solve(self, rhs: RightHandSide) -> Solution:
        lam, values, space = self.equations.lam, self.singular_values, self._space
        span = values.max(initial=0) / np.hypot(values, lam**0.5).min(initial=np.inf)
        if span * 1e-15 > self.options.acceptable:
            raise ConvergenceError(
                "the sensors are too precise and too close, next to the prior, for double "
                "precision: use a larger noise level or a larger rtol"
            )
        seen, unseen = self._split(self._maps.right_hand_side(rhs))
        # Rounding errors along the modes would be divided by λ, so they are split off once more.
        unseen = self._split(unseen)[1]
        amplitudes = seen / (values**2 + lam)
        forms = np.vecdot(seen, amplitudes) + paired(space, space.apply_mass(unseen), unseen) / lam
        if (data := rhs.noisy_data(self._readings, self.options)) is not None:
            whitened = self._readings.observation.gathered(self._roots * data)
            amplitudes += whitened @ self.left_vectors * (values / (values**2 + lam))
        u, state = self._maps.fields(amplitudes @ self._modes + unseen / lam)
        penalty = amplitudes @ amplitudes.T if rhs.is_data_alone else None
        return Solution(u, state, iterations=1, quadratic_forms=forms, penalty=penalty)

    def explained_variances(self, evaluation: Observation, of: Quantity) -> Array:
        """n times what the data take from the prior variance at each of this rank's points."""
        squares, lam = self.singular_values**2, self.equations.lam
        shares, total = squares / (squares + lam) / lam, np.zeros(len(evaluation.owned))
        for batch in batches(self._space, 0, len(shares), "modes"):
            u, state = self._maps.fields(self._modes[batch])
            total += shares[batch] @ evaluation.apply(u if of == "u" else state) ** 2
        return total

    def _split(self, rows: Array) -> tuple[Array, Array]:
        """The components of vectors along the right singular vectors, and the rest."""
        along = self._space.comm.allreduce(self._space.apply_mass(rows) @ self._modes.T)
        return along, rows - along @ self._modes
