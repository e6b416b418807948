"""Tuning the chains. Nothing that is tuned here changes while draws are kept.

After a burn-in come windows of doubling length. Each chain tunes its own step size all the time,
and after each window the reference Gaussian is fitted to the draws of all chains. A last window
finds one step size for the final reference. All functions are collective on all groups.
"""

import math

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.sampling.chains import BURN_IN, QUARTER_TURN, Chains
from bayes_fem.sampling.draws import Weights
from bayes_fem.sampling.groups import Groups
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.starts import NEGLIGIBLE
from bayes_fem.sampling.target import Target, components

# The step size aims at this acceptance, and paths are shortened if more than this share fail.
_ACCEPTANCE, _FAILURES = 0.83, 0.3
# Paths that bend take this long to give an independent draw.
_BENT_TURN = 2.1
_FIRST_WINDOW, _LONGEST_WINDOW, _LAST_WINDOW = 16, 128, 20
# No window takes more than this share of the draws that the run seems to need.
_LARGEST_SHARE = 1 / 8
_MOST_FITTED_DRAWS, _DIRECTIONS_JUDGED = 2000, 50


def warm_up(
    chains: Chains, target: Target, groups: Groups, effective_draws: int, memory: float
) -> None:
    """Make one transition of each chain, and tune by it.

    Args:
        effective_draws: Those that the run is for. A longer run pays for more tuning.
        memory: The bytes that a block of vectors may take on all ranks of a group.
    """
    outcomes = chains.advance(target, groups)
    chains.age += 1
    _tune_paths(chains, *outcomes.T)
    along = components(target, chains.positions, chains.reference.basis)
    chains.energies.append(chains.potentials + np.vecdot(along, along) / 2)
    if is_fitted := chains.time > BURN_IN and not chains.is_last:
        _collect(chains, target, memory)
    if chains.age < chains.window:
        return
    _restart_strays(chains)
    window = 0 if chains.is_last else _FIRST_WINDOW
    if is_fitted:
        chains.reference, width, rate = groups.once(lambda: _fitted(chains, target, memory))
        if chains.weight:
            chains.tilt(target, groups, chains.sizes / chains.weight)
        is_cheap = chains.steps.min() > width
        longest = min(_LARGEST_SHARE * effective_draws / rate / len(chains), _LONGEST_WINDOW)
        chains.length = max(width * QUARTER_TURN, 0 if is_cheap else _BENT_TURN)
        chains.is_last = bool(is_cheap or 2 * chains.window > longest)
        window = _LAST_WINDOW if chains.is_last else 2 * chains.window
    if chains.is_last:
        chains.steps = np.full(len(chains), math.exp(chains.log_steps))
    chains.window, chains.age, chains.log_steps = window, 0, 0.0
    chains.visited, chains.slopes, chains.energies = [], [], []


def _tune_paths(chains: Chains, acceptance: Array, diverged: Array, failed: Array) -> None:
    """One step of stochastic approximation for the step sizes and the length of a path."""
    gain = 1.5 if chains.time <= BURN_IN else 2 / (chains.age + 3) ** 0.8
    # A divergence counts as worse than a rejection, so that divergences become rare.
    change = np.maximum(gain * (acceptance - diverged - _ACCEPTANCE), -1.0)
    change = change.mean() if chains.is_last else change
    chains.steps = np.minimum(chains.steps * np.exp(change), 1.5 * chains.length)
    # Shorter paths, unlike smaller steps, less often reach the edge of the possible positions.
    chains.length *= math.exp(-gain * max(failed.mean() - _FAILURES, 0) / 3)
    if chains.age > (skipped := chains.window // 4):
        chains.log_steps += np.log(chains.steps).mean() / (chains.window - skipped)


def _collect(chains: Chains, target: Target, memory: float) -> None:
    """Keep what the fit at the end of the window needs of the present points."""
    # The fit holds some ten copies of these vectors.
    most = np.clip(memory / (32 * target.size), 4 * len(chains), _MOST_FITTED_DRAWS)
    if chains.age % math.ceil(chains.window * len(chains) / most) == 0:
        chains.visited.append(chains.positions.copy())
        chains.slopes.append(chains.gradients.copy())
    for position, log_weight in zip(chains.positions, chains.records[:, -1], strict=True):
        if (sizes := target.sizes(position)) is not None:
            chains.sizes = chains.sizes + math.exp(log_weight) * sizes
            chains.weight += math.exp(log_weight)


def _fitted(chains: Chains, target: Target, memory: float) -> tuple[Reference, float, float]:
    """The new reference, the target's width in it, and about the effective share of the draws."""
    visited, slopes = np.array(chains.visited), np.array(chains.slopes)
    reference, width = chains.reference.fitted(target, visited, slopes, memory)
    some = reference.basis[:: 1 + len(reference.basis) // _DIRECTIONS_JUDGED]
    along = components(target, np.concatenate(visited), some)
    sizes = Weights(np.zeros((len(chains), len(visited)))).of(along).effective_draws
    shares = np.minimum(np.append(sizes, np.inf) / (chains.window * len(chains)), 1)
    return reference, width, float(np.nan_to_num(np.quantile(shares, 0.1), nan=0.01))


def _restart_strays(chains: Chains) -> None:
    """Move each chain whose density has been negligible next to another's to that one."""
    energies = np.array(chains.energies[len(chains.energies) // 2 :])
    best = energies.mean(axis=0).argmin()
    usual = max(energies[:, best].std(), math.sqrt(len(chains.reference.scales) / 2))
    strays = energies.min(axis=0) > energies[:, best].mean() + NEGLIGIBLE + 5 * usual
    chains.restarts += int(strays.sum())
    arrays = [chains.positions, chains.potentials, chains.gradients, chains.records, chains.steps]
    arrays += [chains.lows, chains.highs] * (chains.time > BURN_IN)
    for each in (*arrays, *chains.visited, *chains.slopes):
        each[strays] = each[best]
