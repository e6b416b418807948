"""The Gaussian posterior."""

import logging
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bayes_fem.inference.equations import NormalEquations
from bayes_fem.linalg.matrix import Array

if TYPE_CHECKING:
    from bayes_fem.inference.problem import InverseProblem

logger = logging.getLogger("bayes_fem")


class Posterior:
    """N(mean, (nB)⁻¹), from `InverseProblem.condition`. All its methods are collective.

    Attributes:
        mean: The posterior mean m of u.
        state: A⁻¹m.
        lam: λ = 1 / (nτ²).
        iterations: Of the outer solver, for the mean.
        seconds: For the mean: its solve, and all assembly and set-up on the space so far.
    """

    def __init__(
        self,
        problem: "InverseProblem",
        equations: NormalEquations,
        data: Array,
        n: float,
        tau: float,
    ) -> None:
        self.problem, self.n, self.tau, self.lam = problem, n, tau, equations.lam
        self._equations, self._data, space = equations, data, problem.space
        start, earlier_setup = time.perf_counter(), space.setup_time.seconds
        logger.info("solving for the posterior mean")
        solution = space.solver(equations, problem.options, solves=1).solve(data[None], {})
        self.mean = space.function(solution.u[0], "mean")
        self.state = space.function(solution.state[0], "state")
        self.iterations = solution.iterations
        self.seconds = time.perf_counter() - start + earlier_setup

    def __repr__(self) -> str:
        return f"Posterior(n={self.n:g}, tau={self.tau:g}, of {self.problem})"

    @cached_property
    def B(self) -> Any:
        """B = A⁻¹C1⁻¹A⁻¹ + λC0⁻¹ as a symmetric PETSc matrix: the matrix of the form ⟨Bu, v⟩."""
        problem, equations, options = self.problem, self._equations, self.problem.options
        pencil, sensors, lam = problem.space.pencil, equations.sensors, self.lam
        forward, prior, noise = (
            (operator**-1).action(options, solves=100)
            for operator in (problem.A, problem.prior.covariance, problem.noise.covariance)
        )

        def action(u: Array) -> Array:
            state = forward(u)
            if sensors is None:
                misfit = noise(state)
            else:
                misfit = pencil.unload(sensors.spread(equations.weights * sensors.read(state)))
            return pencil.load(forward(misfit) + lam * prior(u))

        return problem.space.petsc_matrix(action)
