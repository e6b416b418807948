"""One transition of Hamiltonian Monte Carlo, split about a Gaussian.

The motion under the reference Gaussian is a rotation, and is exact. Only the target's difference
from that Gaussian is integrated numerically. A finer mesh adds directions in which there is no
such difference, so it changes neither the step size nor the rate of acceptance.
"""

import math
from typing import NamedTuple

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.target import Point, Target, inner

# A path whose energy grows by this much has left the true one for good.
_DIVERGENT = 1000.0


class Transition(NamedTuple):
    """The outcome of one path.

    Attributes:
        point: The end of the path if that was accepted, and None otherwise.
        acceptance: The probability of accepting the last point that could be evaluated.
        diverged: Whether the integration became unstable.
        failed: Whether the path reached a position at which the density is zero or unknown.
    """

    point: Point | None
    acceptance: float
    diverged: bool = False
    failed: bool = False


def transition(
    target: Target,
    reference: Reference,
    start: Point,
    momentum: Array,
    step: float,
    steps: int,
    uniform: float,
) -> Transition:
    """Follow a path from a point, and accept or reject its end by a uniform number. Collective."""

    def force(point: Point, z: Array) -> Array:
        return z - reference.stretched(target, point.gradient + point.position)

    def energy(point: Point, momentum: Array) -> float:
        both = np.array([point.position, momentum])
        return point.potential + inner(target, both, both) / 2

    z, cos, sin = reference.whitened(target, start.position), math.cos(step), math.sin(step)
    first, kick, error = energy(start, momentum), step / 2 * force(start, z), 0.0
    for _ in range(steps):
        momentum = momentum + kick
        z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
        if (point := target.at(reference.centre + reference.stretched(target, z))) is None:
            return Transition(None, math.exp(-max(error, 0)), failed=True)
        with np.errstate(all="ignore"):
            kick = step / 2 * force(point, z)
            momentum = momentum + kick
            error = energy(point, momentum) - first
        if not error < _DIVERGENT:
            return Transition(None, 0.0, diverged=True)
    acceptance = math.exp(-max(error, 0))
    return Transition(point if uniform < acceptance else None, acceptance)
