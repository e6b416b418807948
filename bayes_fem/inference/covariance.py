"""The posterior covariance C = (nB)⁻¹, which does not depend on the data."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayes_fem.inference.blocks import blocks, paired
from bayes_fem.inference.equations import Forcing, NormalEquations, Quantity, Solution, Solver
from bayes_fem.inference.gaussian import Stream
from bayes_fem.inference.symbol_solver import SymbolSolver
from bayes_fem.linalg.matrix import Array, global_norms
from bayes_fem.linalg.options import SolverOptions


class Covariance:
    """Holds a solver that is set up for about `solves` columns, until it is dropped."""

    def __init__(
        self, equations: NormalEquations, n: float, options: SolverOptions, solves: int
    ) -> None:
        self.equations, self.n, self._space = equations, n, equations.space
        self.options, self.solves = options.inner(), solves

    @cached_property
    def solver(self) -> Solver:
        return self._space.solver(self.equations, self.options, self.solves)

    def respond(self, loads: Array, of: Quantity = "u") -> Solution:
        """The covariances of u and the state with each of these functionals of `of`."""
        # Solvers hold a whole block to one tolerance, so its rows must be of one size.
        sizes = global_norms(
            self._space.comm, loads / self.equations.space_of(of).pencil.root_volumes
        )
        units = loads / np.where(sizes > 0, sizes, 1)[:, None]
        found = self.solver.solve(Forcing(on_u=units) if of == "u" else Forcing(on_state=units))
        work = paired(self._space, units, found.of(of)) if found.work is None else found.work
        scales = sizes[:, None] / self.n
        variances = np.maximum(work, 0) * sizes**2 / self.n
        return Solution(scales * found.u, scales * found.state, found.iterations, variances)

    def variances(self, loads: Callable[[range], Array], count: int, of: Quantity) -> Array:
        """Of `count` functionals, whose loads are made a block at a time."""
        parts = blocks(self._space, 0, count, "variances")
        return np.concatenate([[], *(self._variances(loads(part), of) for part in parts)])

    def _variances(self, loads: Array, of: Quantity) -> Array:
        if self.equations.is_diagonal and isinstance(self.solver, SymbolSolver):
            return self.solver.variances(loads, of) / self.n
        return self.respond(loads, of).work

    def fluctuations(self, seed: int, draws: range) -> Solution:
        """Samples of N(0, C): the means that noise and a prior mean drawn at random would give."""
        equations, space, sensors = self.equations, self._space, self.equations.sensors
        tau = (self.n * equations.lam) ** -0.5
        prior = tau * space.white_noise(seed, Stream.SAMPLE_PRIOR, draws)
        if sensors is None:
            noise = space.white_noise(seed, Stream.SAMPLE_NOISE, draws) / math.sqrt(self.n)
            return self.solver.solve(Forcing(noise=noise, prior=prior))
        errors = sensors.normals(seed, Stream.SAMPLE_NOISE, draws)
        return self.solver.solve(
            Forcing(data=errors / np.sqrt(self.n * equations.weights), prior=prior)
        )
