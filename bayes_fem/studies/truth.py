"""A truth of known regularity, on any discretisation."""

import numpy as np
from dolfinx import fem

from bayes_fem.errors import positive
from bayes_fem.posterior.gaussian import Stream
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.spectral import SineSeries, SineSpace
from bayes_fem.studies.long_waves import long_waves
from bayes_fem.studies.scale import Scale, gram
from bayes_fem.theory import Exponents

# Beyond this many, an octave holds so many modes that random sizes average out.
_EVENED_MODES = {1: 96, 2: 24, 3: 24}


def truth_of_regularity(
    problem: InverseProblem, gamma: float, seed: int = 0
) -> fem.Function | SineSeries:
    """A field on the edge of X^γ: it lies in X^t for every t < γ, and for no other t.

    It is C0^((γ + s0)/2) w. In the sine basis all coefficients of w are 1. On a mesh w is white
    noise, but with coefficients of size 1 on the longest waves, whose chance sizes would
    otherwise bend a fitted slope.
    """
    positive(gamma, "gamma")
    problem = problem.frozen()
    space = problem.space
    if isinstance(space, SineSpace):
        flat = np.ones(space.dofs)
    else:
        count = max(min(_EVENED_MODES[space.dimension], space.pencil.size // 2), 1)
        waves = long_waves(space, count, seed)
        noise = space.white_noise(seed, Stream.DRAW, [0])
        flat = noise[0] + (1 - gram(space, waves, space.pencil.load(noise))[:, 0]) @ waves
    smooth = Scale(problem, rtol=1e-8, solves=1).weight(-gamma - Exponents.of(problem).s0)
    return space.function(smooth(flat), "truth")
