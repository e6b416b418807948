"""The solver for a moderate number of readings or of unknowns, however precise, and any model.

It finds the singular value decomposition of the X of `whitened`. The singular values span half as
many decades as the eigenvalues of the readings' covariance matrix, which is never formed.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import SVD, left_svd, thin_svd
from bayes_fem.model.batches import orthonormal_basis, paired, unit_vectors
from bayes_fem.model.observation import Observation
from bayes_fem.solvers.costs import decomposition_seconds
from bayes_fem.solvers.decompositions import Decomposition
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.solver import Contrasts, Solver, Task
from bayes_fem.solvers.whitened import WhitenedMaps

# Every rank holds and decomposes a dense matrix with a row and a column for each mode.
_MOST_MODES = 3000
# The solves for a preconditioner need only this accuracy.
_ROUGH = 1e-6
# From this tolerance on, solutions are the many samples behind an estimate.
_LOOSE = 1e-4


class LowRankSolver(Solver):
    """Solves with X* = U · diag(σ) · V, which serves every λ.

    That takes a solve for each reading, or for each entry of u if those are fewer.
    The readings have the covariance W^(−1/2) (I + U · diag(σ² / λ) · Uᵀ) W^(−1/2) / n.

    Attributes:
        left_vectors: U, of shape (readings, rank), on all ranks.
        singular_values: σ, falling.
    """

    name, tasks = "low-rank", ("solve", "determinant", "contrasts", "explained variances")
    precision_products = 0.0

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if (readings := equations.readings) is None:
            return "the data are a field"
        if lacking := WhitenedMaps.obstacle(equations.prior):
            return lacking
        space, count = equations.space, len(readings)
        if count > _MOST_MODES and (task == "contrasts" or space.size > _MOST_MODES):
            return f"there are over {_MOST_MODES:,} readings"
        # Every rank holds all the left singular vectors.
        length = space.size if count <= space.size else max(space.size, count * space.comm.size)
        if 8 * min(count, space.size) * length > options.budget(space.comm).dense_vectors:
            return "a vector for each reading is past the memory budget"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        rank = min(equations.misfit.noise_space.size, equations.space.size)
        return decomposition_seconds(equations, rank)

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

    @classmethod
    def data_precision(cls, equations: NormalEquations, options: SolverOptions) -> Map:
        readings = equations.readings
        assert readings is not None
        observation, roots, lam = readings.observation, np.sqrt(readings.weights), equations.lam
        if len(readings) > equations.space.size:
            solver = cls(equations, options.for_solves(0))
            left, values = solver.left_vectors, solver.singular_values
        else:
            space, maps = (
                equations.space,
                WhitenedMaps(equations, options.for_solves(len(readings)), _ROUGH),
            )
            rows = maps.from_many_weighted(
                roots * unit_vectors(range(len(readings)), observation.owned)
            )
            left, values = left_svd(rows, space.apply_mass, space.comm, floor=lam / 100)

        def apply(data: Array) -> Array:
            rest = observation.gathered(roots * data)
            kept = (along := rest @ left) * (lam / (values**2 + lam))
            # Rounding leaves a little of the modes in the rest, which would outweigh what is kept.
            rest -= along @ left.T
            return roots * (rest + (kept - rest @ left) @ left.T)[..., observation.owned]

        return apply

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        readings, space, cache = equations.readings, equations.space, equations.decompositions
        assert readings is not None
        self._space, self._readings, self._roots = space, readings, np.sqrt(readings.weights)
        rank = min(len(readings), space.size)
        solves = 2 * options.solves + rank * (not cache.holds(readings))
        self._maps = WhitenedMaps(equations, options.for_solves(solves))
        if (known := cache.find(readings, self._maps.options.rtol)) is None:
            svd = self._by_readings() if rank == len(readings) else self._by_unknowns()
            known = cache.keep(readings, Decomposition(svd, self._maps.options.rtol))
        self._svd = known.svd
        self.left_vectors, self.singular_values, self._modes = known.svd

    def log_determinant(self) -> float:
        return float(np.log1p(self.singular_values**2 / self.equations.lam).sum())

    def solve(self, rhs: RightHandSide) -> Solution:
        v, forms, amplitudes = self._whitened(rhs)
        u = self._unknown(v)
        # The forward model would magnify the long waves in the error of a rough u.
        is_rough = self._unknown != self._maps.unknown and not self.equations.forward.is_identity
        state = (lambda: self._maps.fields(v)[1]) if is_rough else partial(self._maps.states, u)
        penalty = amplitudes @ amplitudes.T if rhs.is_data_alone else None
        return Solution(u, state, iterations=1, quadratic_forms=forms, penalty=penalty)

    def quadratic_forms(self, duals: Array, of: Quantity) -> Array:
        rhs = RightHandSide(on_u=duals) if of == "u" else RightHandSide(on_state=duals)
        return self._whitened(rhs)[1]

    def explained_variances(self, evaluation: Observation | None, of: Quantity) -> Array:
        return self._maps.explained_variances(self._svd, evaluation, of)

    def covariance_root(self, indices: range) -> Array:
        """Some of the vectors of u, one for each entry, whose outer products sum to B⁻¹."""
        lam, (seen, unseen) = (
            self.equations.lam,
            self._split(orthonormal_basis(self._space, indices)),
        )
        shrunk = seen / np.hypot(self.singular_values, lam**0.5) @ self._modes
        return self._maps.unknown(shrunk + self._split(unseen)[1] / lam**0.5)

    @cached_property
    def _unknown(self) -> Map:
        """From v to u. For many rough samples it saves the decomposition's spare digits."""
        equations, structure = self.equations, self.equations.structure
        if structure is None or not structure.C0.order % 1 or self.options.rtol < _LOOSE:
            return self._maps.unknown
        # Beside a precise sensor, u is smaller than elsewhere by about the root of its strength.
        options = self.options.tighter(min(0.3, 3 / structure.sensor_strength**0.5))
        share = 0.1 if structure.C0.order > -4 else options.inner_share
        return equations.prior.covariance_root(replace(options, inner_share=share))

    def _by_readings(self) -> SVD:
        units = unit_vectors(range(len(self._readings)), self._readings.observation.owned)
        rows = self._maps.from_many_weighted(self._roots * units)
        return thin_svd(rows, self._space.apply_mass, self._space.comm)

    def _by_unknowns(self) -> SVD:
        space, maps, observation = self._space, self._maps, self._readings.observation
        basis = orthonormal_basis(space, range(space.size))
        rows = np.empty((space.size, len(observation.owned)))
        for batch in maps.batches(0, space.size, "unknowns"):
            rows[batch] = self._roots * observation.apply(maps.fields(basis[batch])[1])
        mixing, values, patterns = thin_svd(rows, lambda block: block, space.comm)
        return SVD(observation.gathered(patterns).T, values, mixing.T @ basis)

    def _whitened(self, rhs: RightHandSide) -> tuple[Array, Array, Array]:
        """The solutions v, their quadratic forms, and their amplitudes along the modes."""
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
        return amplitudes @ self._modes + unseen / lam, forms, amplitudes

    def _split(self, rows: Array) -> tuple[Array, Array]:
        """The components of vectors along the right singular vectors, and the rest."""
        along = self._space.comm.allreduce(self._space.apply_mass(rows) @ self._modes.T)
        return along, rows - along @ self._modes
