"""Where the chains start: spread over all the modes that a search finds, and wider than each.

Chains that all start near one mode would agree with each other, and never show that there is
another. So descents begin at draws from the prior, in opposite pairs, and opposite the known mode.
"""

import math
from collections import deque

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.sampling.groups import Groups
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.target import Point, Purpose, Target, components, inner

# A mode with a density this far below the highest, in the logarithm, has next to no probability.
NEGLIGIBLE = 15.0
_DESCENTS, _REMEMBERED_STEPS = 7, 20
_EVALUATIONS, _EVALUATIONS_PER_DIRECTION = 40, 0.3
_OVERDISPERSION = 1.5


def starting_points(
    target: Target, reference: Reference, groups: Groups, chains: int, seed: int
) -> list[tuple[Point, Array]]:
    """A point for each chain, with its record. The reference's centre is a mode. Collective."""

    def descend(index: int) -> tuple[float, Array]:
        if index == _DESCENTS:
            return _energy(target, target.at(reference.centre)), reference.centre
        draw = (-1) ** index * target.white_noise(seed, Purpose.DESCENT, [index // 2])[0]
        draw = -reference.centre if index == _DESCENTS - 1 else draw
        point = _descended(target, reference, _possible(target, reference.centre, draw))
        return _energy(target, point), point.position

    ends = groups.shared_out(descend, _DESCENTS + 1)[::-1]
    # A descent that has not quite ended lies higher, and the more so in many dimensions.
    highest = min(energy for energy, _ in ends) + NEGLIGIBLE + len(reference.scales)
    modes = np.array([position for energy, position in ends if energy <= highest])
    modes = modes[groups.once(lambda: _farthest_first(target, reference, modes))]

    def start(chain: int) -> tuple[Point, Array]:
        mode, noise = modes[chain % len(modes)], target.white_noise(seed, Purpose.START, [chain])[0]
        along = components(target, noise, reference.basis)
        spread = noise + (along * (_OVERDISPERSION * reference.scales - 1)) @ reference.basis
        point = _possible(target, mode, mode + spread)
        return point._replace(solved=None), target.record(point)

    return groups.shared_out(start, chains)


def _energy(target: Target, point: Point | None) -> float:
    """The negative log density."""
    if point is None:
        return math.inf
    return point.potential + inner(target, point.position, point.position) / 2


def _possible(target: Target, safe: Array, wanted: Array) -> Point:
    """The point at the wanted position, or if the density is zero there, one nearer a safe one."""
    for share in [*0.5 ** np.arange(12), 0.0]:
        if (point := target.at(safe + share * (wanted - safe))) is not None:
            return point
    raise ConvergenceError("the density or its gradient cannot be evaluated at the mode")


def _descended(target: Target, reference: Reference, point: Point) -> Point:
    """Where limited-memory BFGS leads from a point.

    Far from the mode the data inform other directions than at it, so the preconditioner lies
    halfway between the prior's covariance and the reference's.
    """
    history: deque[tuple[Array, Array, float]] = deque(maxlen=_REMEMBERED_STEPS)
    energy, slope = _energy(target, point), point.gradient + point.position
    direction, share = -reference.stretched(target, slope), 1.0
    for _ in range(_EVALUATIONS + int(_EVALUATIONS_PER_DIRECTION * len(reference.scales))):
        gain, length = -inner(target, slope, direction), inner(target, direction, direction)
        if not 0.1 < gain < math.inf:
            break
        # No step is much longer than a draw from the prior.
        share = min(share, 2 * math.sqrt(target.size / length))
        trial = target.at(point.position + share * direction)
        fall = energy - _energy(target, trial)
        if trial is None or not fall > 1e-4 * share * gain:
            # The least of the parabola through both values, but not too near either.
            share *= max(share * gain / (2 * (share * gain - fall)), 0.05)
            continue
        move, turn = share * direction, trial.gradient + trial.position - slope
        if (curvature := inner(target, move, turn)) > 0:
            history.append((move, turn, curvature))
        point, energy, slope, share = trial, energy - fall, slope + turn, 1.0
        direction, amounts = -slope, []
        for move, turn, curvature in reversed(history):
            amounts.append(inner(target, move, direction) / curvature)
            direction = direction - amounts[-1] * turn
        direction = reference.stretched(target, direction)
        if history:
            _, turn, curvature = history[-1]
            direction *= curvature / inner(target, turn, reference.stretched(target, turn))
        for move, turn, curvature in history:
            direction += (amounts.pop() - inner(target, turn, direction) / curvature) * move
    return point


def _farthest_first(target: Target, reference: Reference, positions: Array) -> list[int]:
    """The order, from the first position on, in which each is the farthest from those before."""
    z = reference.whitened(target, positions)
    products = components(target, z, z)
    distances, order = products.diagonal()[:, None] + products.diagonal() - 2 * products, [0]
    while rest := [index for index in range(len(z)) if index not in order]:
        order.append(rest[distances[np.ix_(rest, order)].min(axis=1).argmax()])
    return order
