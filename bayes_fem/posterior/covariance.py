"""The posterior covariance C = (nB)⁻¹ for known trend coefficients. It does not see the data."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.posterior.low_mode_covariance import LowModeCovariance
from bayes_fem.posterior.traces import FEWEST_PROBES, estimate_traces
from bayes_fem.solvers.costs import elliptic_seconds
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.plan import solver_for
from bayes_fem.solvers.solver import Solver

# On a space up to this size, probing may well end in the exact sum over a basis.
_LARGEST_SUMMED = 2000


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
        # The solver's error need only be small next to that of probing.
        allowed = checked_rtol(rtol) / 20 * (space.size > _LARGEST_SUMMED)
        loose = self.options.with_rtol(max(self.options.rtol, allowed))
        covariance = Covariance(self.equations, self.n, loose)
        control, weight = covariance._control_variate(rtol, seed)

        def form(probes: Array) -> tuple[Array, Array]:
            found = covariance.respond(duals := space.apply_mass(probes))
            forms, images = np.asarray(found.quadratic_forms), found.u
            if control is not None:
                known = weight * control(duals)
                forms, images = forms - paired(space, duals, known), images - known
            return forms[:, None], images

        offset = 0.0 if control is None else weight * control.trace
        (found,) = estimate_traces(space, form, loose, rtol, seed, 0.0, FEWEST_PROBES, offset)
        if found.exact and loose.rtol > self.options.rtol:
            return Estimate(found.value, loose.rtol * found.value, False)
        return found

    def _control_variate(self, rtol: float, seed: int) -> tuple[LowModeCovariance | None, float]:
        """The one for a trace whose modes save more probes than they cost, and its weight."""
        space, structure = self.equations.space, self.equations.structure
        if structure is None or not (levels := LowModeCovariance.levels(structure)):
            return None, 0.0
        # A probe of its own makes these choices, so that the others stay unbiased.
        pilot = space.apply_mass(space.white_noise(seed, Stream.DRAW, [0]))
        true, control, weight = self.respond(pilot).u[0], None, 0.0
        trace, rest = paired(space, pilot[0], true), true
        for level, seconds in levels.items():
            probes = 2 * paired(space, space.apply_mass(rest), rest) / (rtol * trace) ** 2
            # A probe takes about six scalar solves, and a finer level saves most of the probes.
            saved = (probes - FEWEST_PROBES) * 4 * elliptic_seconds(self.equations)
            if space.comm.bcast(seconds > saved):
                break
            control = LowModeCovariance.on_level(structure, level)
            known = control(pilot)[0]
            products = paired(space, space.apply_mass(known), np.array([true, known]))
            weight = float(products[0] / (products[1] or 1.0))
            rest = true - weight * known
        return control, weight

    def fluctuations(self, seed: int, draws: range) -> Solution:
        """Samples of N(0, C): the means that noise and a prior mean drawn at random would give."""
        equations, tau = self.equations, (self.n * self.equations.lam) ** -0.5
        prior = tau * equations.space.white_noise(seed, Stream.SAMPLE_PRIOR, draws)
        noise = equations.misfit.noise_space.white_noise(seed, Stream.SAMPLE_NOISE, draws)
        return self.solver.solve(RightHandSide(noise=noise / math.sqrt(self.n), prior=prior))
