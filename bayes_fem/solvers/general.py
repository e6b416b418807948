"""The solver for any model and any number of readings, which needs only the four contracts.

It iterates on the equations of `whitened`. Their operator differs from λ only on the modes that the
data determine, so a randomised Nyström approximation of X X* on those modes preconditions it.
"""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.krylov import gmres
from bayes_fem.linalg.matrix import Array, Map, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import SVD, thin_svd, without_components
from bayes_fem.linalg.refinement import refine
from bayes_fem.model.batches import paired
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers import costs
from bayes_fem.solvers.decompositions import Decomposition
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.solver import Solver, Task
from bayes_fem.solvers.whitened import WhitenedMaps

_FIRST_RANK, _USUAL_ITERATIONS = 16, 30
# Modes on which the data outweigh the prior by less than this are left to the iteration.
_LARGEST_LEFT_OUT = 10.0
# GMRES takes about so many iterations for each unit in the root of the condition number. It keeps
# that rate only up to a restart, so the rank grows at least until none is needed.
_ITERATIONS_PER_ROOT, _RESTART = 3, 400
# What is less than this many times the error of the solves is not taken for a mode.
_MARGIN = 100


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

    @classmethod
    def data_precision(cls, equations: NormalEquations, options: SolverOptions) -> Map:
        solver, misfit = cls(equations, options), equations.misfit
        maps, (_, values, modes), space = solver._maps, solver._known.svd, equations.space
        # The modes' own data are a little larger than their singular values say.
        shares = 1 / (values**2 + equations.lam + solver._known.cutoff**2)

        def apply(data: Array) -> Array:
            duals = space.apply_mass(maps.from_weighted(solver._weigh(data)))
            v = space.comm.allreduce(duals @ modes.T) * shares @ modes
            return solver._weigh(data - misfit.apply(maps.fields(v)[1]))

        return apply

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        self._space, misfit = equations.space, equations.misfit
        solves = _USUAL_ITERATIONS * (options.solves + 2)
        self._maps = WhitenedMaps(equations, options.for_solves(solves))
        self._weigh = misfit.weighting(self._maps.options)
        self._respond = misfit.weighted_response(self._maps.options)
        empty = SVD(np.eye(0), np.zeros(0), np.zeros((0, len(self._space.root_volumes))))
        known = equations.decompositions.find(misfit, self._maps.options.rtol, math.inf)
        self._known = known or Decomposition(empty, self._maps.options.rtol, math.inf, math.inf)
        while not self._is_enough() and self._grow():
            pass

    def unexplained_variances(self, prior: Array, share: float) -> tuple[Array, float]:
        left, error = prior - self.explained_variances(None, "u"), math.inf
        # With a part of norm ελ missing from X X*, each variance is too large by a share up to ε.
        while (error := min(error, self._known.bound**2 / self.equations.lam)) > share:
            if not self._grow():
                break
            before, left = left, prior - self.explained_variances(None, "u")
            # Most of a variance lies on few modes, so the change shows the error far more sharply.
            changes = np.abs(before - left) / np.maximum(left, 1e-300)
            error = self._known.shortfall * self._space.comm.allreduce(
                changes.max(initial=0), op=MPI.MAX
            )
        return left, min(error, self._known.bound**2 / self.equations.lam)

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
        _, values, modes = self._known.svd
        along = self._space.comm.allreduce(self._space.apply_mass(v) @ modes.T)
        return v + (along * ((1 + values**2 / self.equations.lam) ** -0.5 - 1)) @ modes

    def _is_enough(self) -> bool:
        """Whether the decomposition preconditions well enough to be left at its rank."""
        equations, rank = self.equations, len(self._known.svd.values)
        if (root := self._known.cutoff / math.sqrt(equations.lam)) ** 2 <= _LARGEST_LEFT_OUT:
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
        room = self.options.budget(space.comm).dense_vectors / (8 * space.size)
        return int(min(space.size, data_size, max(room, _FIRST_RANK)))

    def _grow(self) -> bool:
        """Double the rank of the Nyström approximation, and tell whether that was possible."""
        space, maps, comm, known = self._space, self._maps, self._space.comm, self._known
        _, values, modes = known.svd
        count = min(max(len(values), _FIRST_RANK), self._largest_rank - len(values))
        if count <= 0 or not known.bound:
            return False
        # Probes without the modes found so far give data that are orthogonal to those of the
        # earlier ones, so no vector of data has to be kept.
        probes = space.white_noise(0, Stream.PROBE, range(known.probes, known.probes + count))
        probes, rows = (
            without_components(probes, modes, space.apply_mass, comm),
            np.empty(probes.shape),
        )
        for batch in maps.batches(0, count, "probes"):
            rows[batch] = maps.from_weighted(self._respond(maps.fields(probes[batch])[1]))
        gram = comm.allreduce(space.apply_mass(probes) @ rows.T)
        squares, turn = np.linalg.eigh((gram + gram.T) / 2)
        noise = _MARGIN * maps.options.rtol
        kept = squares > max((noise * values.max(initial=0)) ** 2, noise * squares[-1], 0.0)
        rows = (turn[:, kept] / np.sqrt(squares[kept])).T @ rows
        # These rows hold about the largest of what was missing, next to what was known.
        fresh = self._precondition(rows)
        found = np.abs(np.linalg.eigvalsh(comm.allreduce(space.apply_mass(fresh) @ fresh.T)))
        svd = thin_svd(np.vstack([values[:, None] * modes, rows]), space.apply_mass, comm)
        whole = min(space.size, self.equations.misfit.noise_space.size)
        is_whole = len(svd.values) in (whole, len(values))
        larger = Decomposition(
            svd,
            maps.options.rtol,
            # A cutoff of 0 would stand for the exact decomposition, which has other left vectors.
            cutoff=max(math.sqrt(found.sum() / (len(found) or 1)) * (not is_whole), 1e-100),
            bound=0.0 if is_whole else math.sqrt(found.max()),
            shortfall=max(squares.mean() / (found.sum() or math.inf), 1.0),
            probes=known.probes + count,
        )
        self._known = self.equations.decompositions.keep(self.equations.misfit, larger)
        return True

    def _norm(self, vectors: Array) -> float:
        return global_norm(self._space.comm, vectors * self._space.root_volumes)
