"""The solver for any model and any number of readings, which needs only the four contracts.

It iterates on the equations of `whitened`. Their operator differs from λ only on the modes that the
data determine, so a randomised Nyström approximation of X X* on those modes preconditions it.
"""

import math
from collections.abc import Callable

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.krylov import gmres
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import further_basis, thin_svd
from bayes_fem.linalg.refinement import refine
from bayes_fem.model.batches import paired
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers import costs
from bayes_fem.solvers.decompositions import Decomposition
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.solver import Solver, Task
from bayes_fem.solvers.whitened import WhitenedMaps

type IsEnough = Callable[[int, float, float], bool]
"""Judges a decomposition by its rank, its `cutoff` and its `bound`."""

_FIRST_RANK, _USUAL_ITERATIONS = 16, 30
# Modes on which the data outweigh the prior by less than this are left to the iteration.
_LARGEST_LEFT_OUT = 10.0
# GMRES takes about so many iterations for each unit in the root of the condition number. It keeps
# that rate only up to a restart, so the rank grows at least until none is needed.
_ITERATIONS_PER_ROOT, _RESTART = 3, 400


class GeneralSolver(Solver):
    """GMRES with a low-rank preconditioner, whose rank grows with what the data determine."""

    name, tasks = "general", ("solve", "explained variances")

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        return WhitenedMaps.obstacle(equations.prior)

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        # A solver that uses the elliptic structure needs fewer solves, so there this comes last.
        if equations.structure is not None:
            return math.inf
        rank = equations.misfit.noise_space.size
        iterating = 2 * _USUAL_ITERATIONS * options.solves * costs.whitened_seconds(equations)
        return 2 * costs.decomposition_seconds(equations, rank) + iterating

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        self._space, misfit = equations.space, equations.misfit
        solves = _USUAL_ITERATIONS * (options.solves + 2)
        self._maps = WhitenedMaps(equations, options.for_solves(solves))
        self._weigh = misfit.weighting(self._maps.options)
        self._respond = misfit.weighted_response(self._maps.options)
        known = equations.decompositions.find(misfit, self._maps.options.rtol, math.inf)
        self._use(known, lambda rank, cutoff, _: self._is_enough(rank, cutoff))

    def resolve_variances(self, share: float) -> float:
        # With a part of norm ελ missing from X X*, each variance is too large by a share up to ε.
        lam = self.equations.lam
        self._use(self._known, lambda _, __, bound: bound**2 <= share * lam)
        return self._known.bound**2 / lam

    def explained_variances(self, evaluation: Observation | None, of: Quantity) -> Array:
        return self._maps.explained_variances(self._known.svd, evaluation, of)

    def solve(self, rhs: RightHandSide) -> Solution:
        space, maps, options, misfit = self._space, self._maps, self.options, self.equations.misfit
        given, data = maps.right_hand_side(rhs), rhs.noisy_data(misfit, maps.options)
        v = np.zeros(given.shape)
        counts: list[int] = []

        def correction(v: Array) -> Array:
            # Formed from the misfit, the residual has no large terms that cancel.
            errors = (0.0 if data is None else data) - misfit.apply(maps.fields(v)[1])
            residual = given + maps.from_weighted(self._weigh(errors)) - self.equations.lam * v
            step, count = self._iterate(residual, 1e-2 if counts else options.rtol / 10)
            counts.append(count)
            return step

        def relative_size(step: Array, v: Array) -> float:
            change, size = (self._norm(each) for each in maps.unknown(np.array([step, v])))
            return change / (size or 1e-300)

        if not refine(v, correction, relative_size, options.rtol) <= options.acceptable:
            raise ConvergenceError(
                "the data are too precise, next to the prior, for the accuracy of the model's own "
                "solves: use a larger noise level or a larger rtol"
            )
        (u, state), duals = maps.fields(v), space.apply_mass(v)
        forms = paired(space, self._respond(state), misfit.apply(state))
        forms += self.equations.lam * paired(space, duals, v)
        penalty = space.comm.allreduce(duals @ v.T) if rhs.is_data_alone else None
        return Solution(u, state, sum(counts), forms, penalty)

    def _iterate(self, residual: Array, rtol: float) -> tuple[Array, int]:
        """Solve (X X* + λ) step = residual, and count the iterations."""
        maps, lam, weights = self._maps, self.equations.lam, self._space.root_volumes

        # With half of the preconditioner on each side, errors in the maps are amplified by the
        # largest singular value, and not by its square. The weights make Euclid's norm about L².
        def operator(weighted: Array) -> Array:
            v = self._precondition(weighted / weights)
            image = v + maps.from_weighted(self._respond(maps.fields(v)[1])) / lam
            return weights * self._precondition(image)

        solution, progress = gmres(
            operator,
            weights * self._precondition(residual / lam),
            lambda weighted: rtol * global_norm(self._space.comm, weighted),
            self._space.comm,
            self.options,
            restart=_RESTART,
        )
        progress.require_convergence("the posterior solve")
        return self._precondition(solution / weights), progress.iterations

    def _precondition(self, v: Array) -> Array:
        """(I + X X* / λ)^(−1/2) v, with the low-rank approximation of X X*."""
        along = self._space.comm.allreduce(self._space.apply_mass(v) @ self._modes.T)
        return v + (along * (self._scales - 1)) @ self._modes

    def _is_enough(self, rank: int, left_out: float) -> bool:
        """Whether to keep a rank past which the singular values are below about `left_out`."""
        equations, root = self.equations, left_out / math.sqrt(self.equations.lam)
        if root**2 <= _LARGEST_LEFT_OUT or rank >= self._largest_rank:
            return True
        iterations = _ITERATIONS_PER_ROOT * root
        each = 2 * costs.whitened_seconds(equations) + costs.projection_seconds(equations, rank)
        # Twice the rank would save about half of the iterations.
        saved = max(self.options.solves, 1) * iterations * each / 2
        return iterations < _RESTART and saved < 2 * costs.decomposition_seconds(
            equations, 2 * rank
        )

    @property
    def _largest_rank(self) -> int:
        space, data_size = self._space, self.equations.misfit.noise_space.size
        room = self.options.budget(space.comm).dense_vectors / (8 * (space.size + data_size))
        return int(min(space.size, data_size, max(room, _FIRST_RANK)))

    def _use(self, known: Decomposition | None, is_enough: IsEnough) -> None:
        """Precondition with a known decomposition, or with a larger one if it is not enough."""
        if known is None or not is_enough(len(known.svd.values), known.cutoff, known.bound):
            larger = self._nystrom(known, is_enough)
            known = self.equations.decompositions.keep(self.equations.misfit, larger)
        self._known, (_, values, self._modes) = known, known.svd
        self._scales = (1 + values**2 / self.equations.lam) ** -0.5

    def _nystrom(self, known: Decomposition | None, is_enough: IsEnough) -> Decomposition:
        """Decompose X on a random subspace of the data, which is doubled until it is enough."""
        space, misfit, maps, comm = self._space, self.equations.misfit, self._maps, self._space.comm
        basis = np.zeros((0, len(misfit.noise_space.root_volumes)))
        rows, cutoff, bound = [np.zeros((0, len(space.root_volumes)))], 0.0, 0.0
        if known is not None and known.basis is not None:
            basis, rows = known.basis, [known.svd.left * known.svd.values @ known.svd.right]
            cutoff, bound = known.cutoff, known.bound
        drawn, whole = len(basis), min(space.size, misfit.noise_space.size)
        while (count := min(max(len(basis), _FIRST_RANK), self._largest_rank - len(basis))) > 0:
            noise = (
                space.white_noise(0, Stream.PROBE, batch)
                for batch in maps.batches(drawn, drawn + count, "probes")
            )
            samples = np.vstack([misfit.apply(maps.fields(each)[1]) for each in noise])
            added = further_basis(samples, basis, self._weigh, comm)
            basis, drawn = np.vstack([basis, added]), drawn + count
            rows.append(maps.from_many_weighted(self._weigh(added)))
            squares = np.linalg.eigvalsh(comm.allreduce(space.apply_mass(rows[-1]) @ rows[-1].T))
            cutoff = math.sqrt(abs(squares.sum()) / (len(added) or 1))
            # The last block has found about the largest of what was missing before it.
            bound = 0.0 if len(basis) == whole else math.sqrt(squares.max(initial=0))
            if is_enough(len(basis), cutoff, bound):
                break
        svd = thin_svd(np.vstack(rows), space.apply_mass, comm)
        # A cutoff of 0 would stand for the exact decomposition, which has other left vectors.
        return Decomposition(svd, maps.options.rtol, max(cutoff, 1e-100), bound, basis)

    def _norm(self, vectors: Array) -> float:
        return global_norm(self._space.comm, vectors * self._space.root_volumes)
