"""Running the chains until every quantity has its effective draws, or refusing to report them."""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from bayes_fem.errors import ConvergenceError, InputError, ModelWarning, positive
from bayes_fem.parallel import failing_together
from bayes_fem.progress import Task, progress_bar
from bayes_fem.sampling.chains import Chains
from bayes_fem.sampling.checkpoint import Checkpoint
from bayes_fem.sampling.draws import Draws, Weights
from bayes_fem.sampling.groups import Groups
from bayes_fem.sampling.table import Table
from bayes_fem.sampling.target import Target
from bayes_fem.sampling.warm_up import warm_up

# With fewer effective draws or a larger R̂, not even the Monte Carlo errors can be trusted.
_FEWEST_EFFECTIVE, _LARGEST_R_HAT = 100, 1.05
_FEWEST_DRAWS = 50
# From one check of the diagnostics to the next, the run grows by a factor between these.
_GROWTH = 1.08, 2.0
_SOLVES_PER_DRAW = 2500
_RARE, _MOST_REDUCTIONS = 0.02, 4
# Chains that have kept apart for so many transitions, or a multiple, are given up.
_PATIENCE = 160


@dataclass(frozen=True)
class Goal:
    """When to stop. `Posterior.mcmc` documents the attributes."""

    effective_draws: int
    max_solves: float | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        wanted = self.effective_draws
        if not isinstance(wanted, Integral) or wanted < _FEWEST_EFFECTIVE:
            raise InputError(
                f"effective_draws must be a whole number, at least {_FEWEST_EFFECTIVE}, since "
                f"fewer cannot show that the chains have mixed, not {wanted!r}"
            )
        for name in ("max_solves", "max_seconds"):
            if (limit := getattr(self, name)) is not None:
                positive(limit, name)

    @property
    def r_hat(self) -> float:
        """The largest R̂ allowed. Among many quantities, chance alone gives about 1 + 8 / draws."""
        return min(1 + max(0.01, 8 / self.effective_draws), _LARGEST_R_HAT)

    def shortfall(self, effective_draws: float, r_hat: float) -> float:
        """By about what factor a run with these diagnostics is too short; otherwise at most 1."""
        return max(self.effective_draws / effective_draws, (r_hat - 1) / (self.r_hat - 1))

    def limit_passed(self, solves: int, seconds: float) -> str | None:
        """The limit that a run has reached, if any."""
        if solves >= (most := self.max_solves or _SOLVES_PER_DRAW * self.effective_draws):
            return f"max_solves = {most:,.0f}"
        if self.max_seconds is not None and seconds >= self.max_seconds:
            return f"max_seconds = {self.max_seconds:g}"
        return None


@dataclass(frozen=True)
class Diagnostics:
    """How a run of MCMC went. As a string, it is a sentence.

    Attributes:
        effective_draws, r_hat: The worst bulk effective sample size and R̂ of all quantities.
        is_complete: False if a limit ended the run before it had the effective draws asked for.
        chains, draws: The number of chains, and that of the draws kept from all together.
        resumed: How many draws came from a checkpoint.
        solves: The forward and the adjoint solves of all chains, each counted once.
        warm_up_solves: Those of them that came before the first draw that was kept.
        acceptance: The mean probability of accepting a path.
        divergences: The paths that were rejected because their integration was unstable.
        failures: Those that were rejected because the model had no solution, or the data were
            impossible.
        restarts: How often the warm-up moved a chain out of a mode without probability.
        rank: The dimension of the subspace in which the sampler departs from the prior.
        step_size: In units in which the posterior's sd is about 1.
    """

    effective_draws: float
    r_hat: float
    is_complete: bool
    chains: int
    draws: int
    resumed: int
    solves: int
    warm_up_solves: int
    acceptance: float
    divergences: int
    failures: int
    restarts: int
    rank: int
    step_size: float

    def __str__(self) -> str:
        return (
            f"{self.chains} chains gave {self.draws:,} draws for {self.solves:,} solves, with "
            f"{self.divergences} divergence(s); every quantity has at least "
            f"{self.effective_draws:,.0f} effective draws, and an R̂ of at most {self.r_hat:.3f}"
        )


class Run:
    """Advances the chains, keeps their draws and judges them. It is collective on all groups.

    Args:
        table: The records of the draws so far, in which the chains take turns.
        quantities: Gives further draws that must mix, from the table and the weights.
    """

    def __init__(
        self,
        target: Target,
        groups: Groups,
        chains: Chains,
        table: Table,
        quantities: Callable[[Table, Weights], Iterable[Draws]],
        checkpoint: Checkpoint | None,
    ) -> None:
        self._target, self._groups, self._chains = target, groups, chains
        self._table, self._quantities, self._checkpoint = table, quantities, checkpoint
        self._resumed, self._earlier_solves = len(table), chains.solves if chains.time else 0

    def until(self, goal: Goal, started: float, memory: float) -> Diagnostics:
        """Run to the goal. The last call of `quantities` was for the final draws.

        Args:
            started: The `time.monotonic` from which the seconds count.
            memory: The bytes that a block of vectors may take on all ranks of a group.

        Raises:
            ConvergenceError: If the chains have not mixed, or divergences stay common.
        """
        with progress_bar("effective draws", goal.effective_draws) as task:
            return self._until(goal, started, memory, task)

    def _until(self, goal: Goal, started: float, memory: float, task: Task) -> Diagnostics:
        chains, everyone = self._chains, self._groups.everyone
        fewest = max(math.ceil(goal.effective_draws / len(chains)), _FEWEST_DRAWS)
        while True:
            now, is_due = time.monotonic(), bool(self._checkpoint and self._checkpoint.is_due)
            limit, is_due = everyone.bcast(
                (goal.limit_passed(chains.solves - self._earlier_solves, now - started), is_due)
            )
            if is_due or limit:
                self._save()
            if limit:
                return self._at_limit(goal, limit)
            stage = "warming up" if chains.window else f"{len(self._table):,} draws"
            task.advance(0, note=f"{stage}, {chains.solves:,} solves")
            if chains.time and chains.time % _PATIENCE == 0:
                self._require_together()
            if chains.window:
                warm_up(chains, self._target, self._groups, goal.effective_draws, memory)
                chains.warm_up_solves = chains.solves
            elif (count := len(self._table) // len(chains)) < max(chains.next_check, fewest):
                chains.outcomes += chains.advance(self._target, self._groups).sum(axis=0)
                self._table.append(chains.records)
            elif chains.outcomes[1] > _RARE * len(self._table):
                self._begin_again()
            elif (shortfall := goal.shortfall(*(found := self._worst(goal)))) > 1:
                task.update(int(min(found[0], goal.effective_draws)))
                # The worst of many noisy estimates overstates what is missing.
                chains.next_check = math.ceil(count * np.clip(shortfall**0.8, *_GROWTH))
            else:
                self._save()
                return self._diagnostics(*found, is_complete=True)

    def _worst(self, goal: Goal | None) -> tuple[float, float]:
        """The least effective draws and the largest R̂. Falling short of a goal ends the search."""
        table, count = self._table, len(self._chains)
        last = table.columns(range(table.width - 1, table.width))
        weights = Weights(last.reshape(-1, count).T)
        parts = table.column_ranges(range(table.width))
        recorded = (weights.of(table.columns(part)).least_mixed() for part in parts)
        worst = np.array([-np.inf, 1.0])
        for stage in (lambda: recorded, lambda: self._quantities(table, weights)):
            with failing_together(self._groups.everyone):
                for each in stage():
                    # A quantity with two equally common values has no R̂.
                    own = -np.min(each.effective_draws, initial=np.inf), np.fmax(each.r_hat, 1)
                    worst = np.maximum(worst, [own[0], np.max(own[1], initial=1)])
            worst = self._groups.everyone.allreduce(np.nan_to_num(worst, nan=-1), np.maximum)
            if goal is not None and goal.shortfall(-worst[0], worst[1]) > 1:
                break
        return float(-worst[0]), float(worst[1])

    def _begin_again(self) -> None:
        """Drop the draws, which miss the places where paths diverge, and take smaller steps."""
        chains = self._chains
        if chains.reductions == _MOST_REDUCTIONS:
            raise ConvergenceError(
                f"{chains.outcomes[1]:.0f} of {len(self._table)} paths of the sampler diverged, "
                "even with small steps, so its draws would be biased: check that the model and "
                "the likelihood are smooth in u, and that their derivatives are right"
            )
        chains.steps, chains.outcomes = chains.steps / 2, np.zeros(3)
        chains.reductions, chains.next_check = chains.reductions + 1, 0
        chains.warm_up_solves = chains.solves
        self._table, self._resumed = Table(self._table.width, self._table.memory), 0
        self._save()

    def _require_together(self) -> None:
        if self._chains.are_apart(self._groups.everyone):
            raise ConvergenceError(
                f"the chains have not mixed: in {self._chains.time} transitions, some have never "
                "come near the others. The posterior has separate modes, or a chain is stuck. A "
                "prior or further data that single out one mode would help"
            )

    def _at_limit(self, goal: Goal, limit: str) -> Diagnostics:
        advice = "raise the limit" + " and run again to go on" * (self._checkpoint is not None)
        if len(self._table) < _FEWEST_DRAWS * len(self._chains):
            raise ConvergenceError(
                f"the chains have not mixed: they had only {len(self._table)} draws after their "
                f"warm-up at {limit}; {advice}"
            )
        size, r_hat = self._worst(None)
        diverged = self._chains.outcomes[1] / len(self._table)
        if size < _FEWEST_EFFECTIVE or r_hat > _LARGEST_R_HAT or diverged > _RARE:
            raise ConvergenceError(
                f"the chains have not mixed at {limit}: the worst quantity has {size:.0f} "
                f"effective draws, R̂ reaches {r_hat:.3f}, and {diverged:.0%} of the paths "
                f"diverged; {advice}"
            )
        if not (is_complete := goal.shortfall(size, r_hat) <= 1):
            warnings.warn(
                f"MCMC stopped at {limit} with {size:.0f} of {goal.effective_draws} effective "
                f"draws and an R̂ of {r_hat:.3f}: the chains have mixed, but the errors are larger",
                ModelWarning,
                stacklevel=5,
            )
        return self._diagnostics(size, r_hat, is_complete)

    def _diagnostics(self, size: float, r_hat: float, is_complete: bool) -> Diagnostics:
        chains, draws = self._chains, len(self._table)
        accepted, diverged, failed = chains.outcomes
        if failed > _RARE * draws:
            warnings.warn(
                f"{failed / draws:.0%} of the sampler's paths reached a u at which the model has "
                "no solution or the data are impossible: the posterior leaves out all such u",
                ModelWarning,
                stacklevel=5,
            )
        return Diagnostics(
            size,
            r_hat,
            is_complete,
            len(chains),
            draws,
            self._resumed,
            chains.solves,
            chains.warm_up_solves,
            float(accepted / draws),
            int(diverged),
            int(failed),
            chains.restarts,
            len(chains.reference.scales),
            float(chains.steps[0]),
        )

    def _save(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.save(self._chains, self._table)
