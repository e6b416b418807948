"""The solver for any model and any number of readings, which needs only the four contracts.

It iterates on the equations of `whitened`. Their operator differs from λ only on the modes that the
data determine, so a randomised Nyström approximation of X X* on those modes preconditions it.
"""

import math

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.krylov import gmres
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import further_basis, thin_svd
from bayes_fem.linalg.refinement import refine
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers import costs
from bayes_fem.solvers.decompositions import Decomposition
from bayes_fem.solvers.equations import NormalEquations, RightHandSide, Solution
from bayes_fem.solvers.solver import Solver, Task
from bayes_fem.solvers.whitened import WhitenedMaps

_FIRST_RANK, _USUAL_ITERATIONS = 16, 30
# Modes on which the data outweigh the prior by less than this are left to the iteration.
_LARGEST_LEFT_OUT = 10.0


class GeneralSolver(Solver):
    """GMRES with a low-rank preconditioner, whose rank grows with what the data determine."""

    name = "general"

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
        self._space, misfit, cache = equations.space, equations.misfit, equations.decompositions
        solves = _USUAL_ITERATIONS * (options.solves + 2)
        self._maps = WhitenedMaps(equations, options.for_solves(solves))
        self._weigh = misfit.weighting(self._maps.options)
        self._respond = misfit.weighted_response(self._maps.options)
        cutoff = math.sqrt(_LARGEST_LEFT_OUT * equations.lam)
        known = cache.find(misfit, self._maps.options.rtol, cutoff)
        _, values, self._modes = (known or cache.keep(misfit, self._nystrom(cutoff))).svd
        self._scales = (1 + values**2 / equations.lam) ** -0.5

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
            restart=100,
        )
        progress.require_convergence("the posterior solve")
        return self._precondition(solution / weights), progress.iterations

    def _precondition(self, v: Array) -> Array:
        """(I + X X* / λ)^(−1/2) v, with the low-rank approximation of X X*."""
        along = self._space.comm.allreduce(self._space.apply_mass(v) @ self._modes.T)
        return v + (along * (self._scales - 1)) @ self._modes

    def _nystrom(self, cutoff: float) -> Decomposition:
        """Decompose X on a random subspace of the data, doubled until it adds only small values."""
        space, misfit, maps, comm = self._space, self.equations.misfit, self._maps, self._space.comm
        data_size = misfit.noise_space.size
        room = self.options.budget(comm).dense_vectors / (8 * (space.size + data_size))
        most = int(min(space.size, data_size, max(room, _FIRST_RANK)))
        basis = np.zeros((0, len(misfit.noise_space.root_volumes)))
        rows, drawn = [np.zeros((0, len(space.root_volumes)))], 0
        while count := min(max(len(basis), _FIRST_RANK), most - len(basis)):
            noise = (
                space.white_noise(0, Stream.PROBE, batch)
                for batch in batches(space, drawn, drawn + count, "probes")
            )
            samples = np.vstack([misfit.apply(maps.fields(each)[1]) for each in noise])
            added = further_basis(samples, basis, self._weigh, comm)
            basis, drawn = np.vstack([basis, added]), drawn + count
            rows.append(maps.from_many_weighted(self._weigh(added)))
            if self._norm(rows[-1]) <= cutoff * math.sqrt(len(added)):
                break
        svd = thin_svd(np.vstack(rows), space.apply_mass, comm)
        return Decomposition(svd, maps.options.rtol, cutoff)

    def _norm(self, vectors: Array) -> float:
        return global_norm(self._space.comm, vectors * self._space.root_volumes)
