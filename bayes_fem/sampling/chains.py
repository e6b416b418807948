"""The chains, which advance together, and the warm-up that tunes them.

The warm-up has windows of doubling length. Each chain tunes its own step size all the time, and
after each window the reference Gaussian is fitted to the draws of all chains. Nothing that is
tuned changes while draws are kept.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.sampling.draws import Weights
from bayes_fem.sampling.groups import Groups
from bayes_fem.sampling.hamiltonian import Transition, transition
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.starts import NEGLIGIBLE, starting_points
from bayes_fem.sampling.target import Point, Purpose, Target, components

_ACCEPTANCE, _FAILURES = 0.83, 0.3
# A quarter of a rotation gives an independent draw from a Gaussian. Paths that bend take longer.
_QUARTER_TURN, _BENT_TURN = math.pi / 2, 2.1
_MOST_STEPS = 200
# One path in so many has much smaller steps, with which a chain leaves any stiff place.
_CAREFUL_EVERY, _CAREFUL_STEP = 12, 0.3
_BURN_IN, _FIRST_WINDOW, _LONGEST_WINDOW, _LAST_WINDOW = 12, 16, 128, 20
_MOST_FITTED_DRAWS = 2000


@dataclass
class Chains:
    """All that changes as the chains run. Every group holds all of it, so one can save it.

    Its methods are collective on all groups.

    Attributes:
        positions, potentials, gradients, records: Those of each chain's present point.
        steps: The step size of each chain.
        length: The mean time along a path.
        time: The number of transitions that each chain has made.
        window, age: The length of the present window, which is 0 after the warm-up, and the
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
    length: float = _QUARTER_TURN
    time: int = 0
    window: int = _BURN_IN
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
        """Make a transition of each chain, and give its acceptance, divergence and failure."""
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
        if self.time > _BURN_IN:
            self.lows = np.minimum(self.lows, self.records)
            self.highs = np.maximum(self.highs, self.records)
        return np.array([made[1:] for made, _, _ in moves], float)

    def warm_up(self, target: Target, groups: Groups, effective_draws: int, memory: float) -> None:
        """Make one transition of the warm-up, and tune by it.

        Args:
            effective_draws: Those that the run is for. A longer run pays for more tuning.
            memory: The bytes that a block of vectors may take on all ranks of a group.
        """
        acceptance, diverged, failed = self.advance(target, groups).T
        is_burn_in, self.age = self.time <= _BURN_IN, self.age + 1
        gain = 1.5 if is_burn_in else 2 / (self.age + 3) ** 0.8
        # A divergence counts as worse than a rejection, so that divergences become rare.
        change = np.maximum(gain * (acceptance - diverged - _ACCEPTANCE), -1.0)
        change = change.mean() if self.is_last else change
        self.steps = np.minimum(self.steps * np.exp(change), 1.5 * self.length)
        # Shorter paths, unlike smaller steps, less often reach the edge of the possible positions.
        self.length *= math.exp(-gain * max(failed.mean() - _FAILURES, 0) / 3)
        if self.age > self.window // 4:
            self.log_steps += np.log(self.steps).mean() / (self.window - self.window // 4)
        along = components(target, self.positions, self.reference.basis)
        self.energies.append(self.potentials + np.vecdot(along, along) / 2)
        most = np.clip(memory / (32 * target.size), 4 * len(self), _MOST_FITTED_DRAWS)
        if self.age % math.ceil(self.window * len(self) / most) == 0 and not self.is_last:
            self.visited.append(self.positions.copy())
            self.slopes.append(self.gradients.copy())
        if not is_burn_in and not self.is_last:
            for position, log_weight in zip(self.positions, self.records[:, -1], strict=True):
                if (sizes := target.sizes(position)) is not None:
                    self.sizes = self.sizes + math.exp(log_weight) * sizes
                    self.weight += math.exp(log_weight)
        if self.age < self.window:
            return
        self._restart_strays()
        window = 0 if self.is_last else _FIRST_WINDOW
        if not is_burn_in and not self.is_last:
            self.reference, width, rate = groups.once(lambda: self._fitted(target, memory))
            if self.weight:
                self._tilt(target, groups)
            is_cheap, window = self.steps.min() > width, 2 * self.window
            self.length = max(width * _QUARTER_TURN, 0 if is_cheap else _BENT_TURN)
            is_long = window > _LONGEST_WINDOW or window * len(self) > effective_draws / rate / 8
            self.is_last = bool(is_cheap or is_long)
            if self.is_last:
                window = _LAST_WINDOW
        if window == 0 or self.is_last:
            self.steps = np.full(len(self), math.exp(self.log_steps))
        self.window, self.age, self.log_steps = window, 0, 0.0
        self.visited, self.slopes, self.energies = [], [], []

    def are_apart(self, comm: MPI.Comm) -> bool:
        """Whether some number has a range of values that parts the chains, and none has entered."""
        order = np.argsort(self.lows, axis=0)
        lows, highs = (np.take_along_axis(x, order, axis=0) for x in (self.lows, self.highs))
        return bool(comm.allreduce((np.maximum.accumulate(highs)[:-1] < lows[1:]).any(), MPI.LOR))

    def _fitted(self, target: Target, memory: float) -> tuple[Reference, float, float]:
        """The new reference, the target's width in it, and about the effective share of draws."""
        visited, slopes = np.array(self.visited), np.array(self.slopes)
        reference, width = self.reference.fitted(target, visited, slopes, memory)
        along = components(
            target, np.concatenate(visited), reference.basis[:: 1 + len(reference.basis) // 50]
        )
        sizes = Weights(np.zeros(visited.shape[1::-1])).of(along).effective_draws
        rate = np.quantile(np.minimum(np.append(sizes, np.inf) / (self.window * len(self)), 1), 0.1)
        return reference, width, float(np.nan_to_num(rate, nan=0.01))

    def _tilt(self, target: Target, groups: Groups) -> None:
        """Tilt the target by the sizes so far, which changes the potential at each point."""
        self.usual_sizes = target.usual_sizes = self.sizes / self.weight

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

    def _restart_strays(self) -> None:
        """Move each chain whose density has been negligible next to another's to that one."""
        energies = np.array(self.energies[len(self.energies) // 2 :])
        best = energies.mean(axis=0).argmin()
        usual = max(energies[:, best].std(), math.sqrt(len(self.reference.scales) / 2))
        strays = energies.min(axis=0) > energies[:, best].mean() + NEGLIGIBLE + 5 * usual
        self.restarts += int(strays.sum())
        arrays = [self.positions, self.potentials, self.gradients, self.records, self.steps]
        arrays += [self.lows, self.highs] * (self.time > _BURN_IN)
        for each in (*arrays, *self.visited, *self.slopes):
            each[strays] = each[best]
