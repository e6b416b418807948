"""The posterior covariance C = (nB)⁻¹ for known trend coefficients. It does not see the data."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import estimate_traces
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.plan import solver_for
from bayes_fem.solvers.solver import Solver


class Covariance:
    """Applies C to about `options.solves` vectors. It holds a solver until it is dropped.

    Its methods are collective.
    """

    def __init__(self, equations: NormalEquations, n: float, options: SolverOptions) -> None:
        self.equations, self.n, self.options = equations, n, options.inner()

    @cached_property
    def solver(self) -> Solver:
        """The solver of the normal equations, which is set up on first use."""
        return solver_for(self.equations, self.options)

    def respond(self, duals: Array, of: Quantity = "u") -> Solution:
        """The covariances of u and the state with linear functionals of u or of the state.

        The `quadratic_forms` of the result are the variances of the functionals.
        """
        found = self.solver.respond(duals, of)
        assert found.quadratic_forms is not None
        variances = found.quadratic_forms / self.n
        return Solution(found.u / self.n, lambda: found.state / self.n, found.iterations, variances)

    def variances(self, duals: Callable[[range], Array], count: int, of: Quantity) -> Array:
        """The variances of `count` functionals, whose dual vectors are made a batch at a time."""
        parts = batches(self.equations.space, 0, count, "variances")
        forms = (self.solver.quadratic_forms(duals(part), of) for part in parts)
        return np.concatenate([[], *forms]) / self.n

    def estimated_trace(self, rtol: float, seed: int) -> Estimate[float]:
        """tr C from the random probes of a seed, with a standard error of at most a share rtol."""
        space = self.equations.space

        def form(probes: Array) -> tuple[Array, Array]:
            found = self.respond(space.apply_mass(probes))
            return np.reshape(np.asarray(found.quadratic_forms), (-1, 1)), found.u

        return estimate_traces(space, form, self.options, rtol, seed)[0]

    def fluctuations(self, seed: int, draws: range) -> Solution:
        """Samples of N(0, C): the means that noise and a prior mean drawn at random would give."""
        equations, tau = self.equations, (self.n * self.equations.lam) ** -0.5
        prior = tau * equations.space.white_noise(seed, Stream.SAMPLE_PRIOR, draws)
        noise = equations.misfit.noise_space.white_noise(seed, Stream.SAMPLE_NOISE, draws)
        return self.solver.solve(RightHandSide(noise=noise / math.sqrt(self.n), prior=prior))
