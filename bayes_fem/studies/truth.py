"""A truth of known regularity, on any discretisation."""

import numpy as np
from dolfinx import fem

from bayes_fem.errors import positive
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.spectral import SineSeries, SineSpace
from bayes_fem.studies.low_modes import low_modes
from bayes_fem.studies.scale import Scale, gram
from bayes_fem.studies.scope import prior_covariance
from bayes_fem.theory import Exponents

# So many modes get the coefficient 1. Beyond them, an octave holds enough modes to average out.
_EVENED_MODES = {1: 96, 2: 24, 3: 24}


def truth_of_regularity(
    problem: InverseProblem, gamma: float, seed: int = 0
) -> fem.Function | SineSeries:
    """A field on the edge of X^γ: it lies in X^t for every t < γ, and for no other t. Collective.

    It is C0^((γ + s0)/2) w. In the sine basis all coefficients of w are 1. On a mesh w is white
    noise, except that the low modes have the coefficient 1, since their random sizes would bend
    a fitted slope.

    Args:
        problem: Its prior covariance C0 must be built from a Laplacian.
        gamma: The regularity γ, which is positive.
        seed: For the white noise. One seed gives the same field on any number of ranks.
    """
    positive(gamma, "gamma")
    problem = problem.frozen()
    space, C0 = problem.space, prior_covariance(problem, "a truth of known regularity")
    if isinstance(space, SineSpace):
        flat = np.ones(space.dofs)
    else:
        count = max(min(_EVENED_MODES[space.dimension], space.size // 2), 1)
        modes = low_modes(C0.laplacian, count, seed)
        noise = space.white_noise(seed, Stream.DRAW, [0])
        flat = noise[0] + (1 - gram(space, modes, space.apply_mass(noise))[:, 0]) @ modes
    s0 = Exponents.of_powers(space.dimension, -C0.order).s0
    smooth = Scale(problem, rtol=1e-8, solves=1).weight(-gamma - s0)
    return space.function(smooth(flat), "truth")
