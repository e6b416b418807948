"""The state of the chains, which advance together."""

import math
from dataclasses import dataclass, field

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.sampling.groups import Groups
from bayes_fem.sampling.hamiltonian import Transition, transition
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.starts import starting_points
from bayes_fem.sampling.target import Point, Purpose, Target

# A quarter of a rotation gives an independent draw from a Gaussian.
QUARTER_TURN = math.pi / 2
BURN_IN, _MOST_STEPS = 12, 200
# One path in so many has much smaller steps, with which a chain leaves any stiff place.
_CAREFUL_EVERY, _CAREFUL_STEP = 12, 0.3


@dataclass
class Chains:
    """All that changes as the chains run. Every group holds all of it, so one can save it.

    Its methods are collective on all groups.

    Attributes:
        positions, potentials, gradients, records: Those of each chain's present point.
        steps: The step size of each chain.
        length: The mean time along a path.
        time: The number of transitions that each chain has made.
        window, age: The length of the warm-up's present window, which is 0 at its end, and the
            transitions made in it.
        is_last: Whether that window only tunes the step size for the final reference.
        log_steps: The sum of the logarithms of the `steps` over the later part of the window.
        visited, slopes: The positions and gradients of the window, thinned if memory is short.
        energies: The negative log density in the subspace, for each transition of the window.
        lows, highs: The extremes of each chain's records since the burn-in.
        outcomes: Since the warm-up, the sums of the acceptances, divergences and failures.
        sizes, weight: The weighted sum of the target's `sizes` in the warm-up, and of the weights.
        usual_sizes: Those by which the target is tilted.
        restarts: How often a chain was moved out of a mode without probability.
        reductions: How often divergences have led to smaller steps after the warm-up.
        next_check: The number of draws of each chain at which they are next judged.
        solves, warm_up_solves: Those of all groups, and those before the first draw that is kept.
    """

    reference: Reference
    seed: int
    positions: Array
    potentials: Array
    gradients: Array
    records: Array
    steps: Array
    solves: int
    length: float = QUARTER_TURN
    time: int = 0
    window: int = BURN_IN
    age: int = 0
    is_last: bool = False
    log_steps: float = 0.0
    visited: list[Array] = field(default_factory=list)
    slopes: list[Array] = field(default_factory=list)
    energies: list[Array] = field(default_factory=list)
    lows: Array = field(default_factory=lambda: np.array(np.inf))
    highs: Array = field(default_factory=lambda: np.array(-np.inf))
    outcomes: Array = field(default_factory=lambda: np.zeros(3))
    sizes: Array = field(default_factory=lambda: np.array(0.0))
    weight: float = 0.0
    usual_sizes: Array | None = None
    restarts: int = 0
    reductions: int = 0
    next_check: int = 0
    warm_up_solves: int = 0

    @classmethod
    def started(
        cls, target: Target, reference: Reference, groups: Groups, count: int, seed: int
    ) -> "Chains":
        """So many chains at their starting points. The centre of the reference is a mode."""
        points, records = zip(*starting_points(target, reference, groups, count, seed), strict=True)
        positions, potentials, gradients, _ = map(np.array, zip(*points, strict=True))
        steps, solves = np.full(count, 0.5), groups.across.allreduce(target.solves)
        return cls(
            reference, seed, positions, potentials, gradients, np.array(records), steps, solves
        )

    def __len__(self) -> int:
        return len(self.positions)

    def advance(self, target: Target, groups: Groups) -> Array:
        """Make a transition of each chain, and give a row with its outcomes."""
        target.usual_sizes = self.usual_sizes
        generator = np.random.default_rng([self.seed, self.time])
        # All chains have paths of one length, so that no group waits for another.
        length, uniforms = self.length * generator.uniform(0.5, 1.5), generator.random(len(self))
        care = 1 if (self.time + 1) % _CAREFUL_EVERY else _CAREFUL_STEP

        def move(chain: int) -> tuple[Transition, Array | None, int]:
            start = Point(self.positions[chain], self.potentials[chain], self.gradients[chain])
            momentum = target.white_noise(
                self.seed, Purpose.MOMENTUM, [self.time * len(self) + chain]
            )[0]
            step, before = min(self.steps[chain], length), target.solves
            count, step = min(round(length / step), _MOST_STEPS), care * step
            made = transition(target, self.reference, start, momentum, step, count, uniforms[chain])
            if (point := made.point) is None:
                return made, None, target.solves - before
            record = target.record(point)
            return made._replace(point=point._replace(solved=None)), record, target.solves - before

        moves = groups.shared_out(move, len(self))
        for chain, (made, record, solves) in enumerate(moves):
            self._put(chain, made.point, record, solves)
        self.time += 1
        if self.time > BURN_IN:
            self.lows = np.minimum(self.lows, self.records)
            self.highs = np.maximum(self.highs, self.records)
        return np.array([made[1:] for made, _, _ in moves], float)

    def are_apart(self, comm: MPI.Comm) -> bool:
        """Whether some number has a range of values that parts the chains, and none has entered."""
        order = np.argsort(self.lows, axis=0)
        lows, highs = (np.take_along_axis(x, order, axis=0) for x in (self.lows, self.highs))
        return bool(comm.allreduce((np.maximum.accumulate(highs)[:-1] < lows[1:]).any(), MPI.LOR))

    def tilt(self, target: Target, groups: Groups, usual_sizes: Array) -> None:
        """Tilt the target anew, which changes the potential at each point."""
        self.usual_sizes = target.usual_sizes = usual_sizes

        def again(chain: int) -> tuple[Point, Array, int]:
            before, point = target.solves, target.at(self.positions[chain].copy())
            if point is None:
                raise ConvergenceError("the model has failed at a u at which it was solved before")
            record = target.record(point)
            return point._replace(solved=None), record, target.solves - before

        for chain, found in enumerate(groups.shared_out(again, len(self))):
            self._put(chain, *found)

    def _put(self, chain: int, point: Point | None, record: Array | None, solves: int) -> None:
        self.solves += solves
        if point is not None:
            self.positions[chain], self.potentials[chain], self.gradients[chain], _ = point
            self.records[chain] = record
