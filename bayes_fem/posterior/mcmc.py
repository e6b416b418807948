"""From a Laplace approximation to the sampled posterior: what `Posterior.mcmc` does."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.posterior.sampled import SampledPosterior
from bayes_fem.posterior.samples import check_count
from bayes_fem.posterior.tilt import Tilt
from bayes_fem.posterior.transform import GivenTransform
from bayes_fem.posterior.whitened_density import WhitenedDensity
from bayes_fem.sampling.chains import Chains
from bayes_fem.sampling.checkpoint import Checkpoint, is_same_problem
from bayes_fem.sampling.draws import Draws, Weights
from bayes_fem.sampling.groups import Groups, groups_of
from bayes_fem.sampling.run import Goal, Run
from bayes_fem.sampling.table import Table

_log = logging.getLogger("bayes_fem")

type Quantities = Callable[[SampledPosterior], Mapping[str, Draws]]
"""Gives the draws of further quantities by name, from the draws so far."""

_USUAL_CHAINS = 4
_QUANTITIES = (
    "quantities must be a function from the sampled posterior to its results by name, such as "
    'lambda sampled: {"wells": sampled.at(points)}'
)


def sample_exactly(
    posterior: Any,
    goal: Goal,
    seed: int | None,
    chains: int | None,
    comm: MPI.Intracomm | None,
    quantities: Quantities | None,
    transform: GivenTransform | None,
    folder: str | PathLike[str] | None,
) -> SampledPosterior:
    """`Posterior.mcmc`, for a `Posterior`. Collective on `comm`."""
    started, space = time.monotonic(), posterior.space
    if seed is not None:
        check_count(seed, "seed")
    if chains is not None and (not isinstance(chains, Integral) or chains < 2):
        raise InputError(f"chains must be a whole number, at least 2, not {chains!r}")
    if quantities is not None and not callable(quantities):
        raise InputError(_QUANTITIES)
    with groups_of(space.comm, comm) as groups:
        everyone = groups.everyone
        if len(set(everyone.allgather((goal, seed, chains, folder is None)))) > 1:
            raise InputError("all ranks must pass the same arguments to mcmc")
        tilt = None if transform is None else Tilt(transform, posterior.density.fields)
        target = WhitenedDensity(posterior.density, posterior.problem, posterior.trend, tilt)
        per_rank = posterior.problem.options.budget(everyone).dense_vectors / everyone.size
        memory = per_rank * space.comm.size
        if groups.across.size > 1:
            _require_one_problem(target, groups)
        checkpoint = saved = None
        if folder is not None:
            checkpoint = Checkpoint(folder, groups, space.comm.rank, target.fingerprint())
            saved = checkpoint.load(per_rank)
        if saved is None:
            count = chains or max(_USUAL_CHAINS, groups.across.size)
            laplace = groups.once(lambda: target.laplace(memory))
            own_seed = random.chosen_seed(seed, everyone)
            state = Chains.started(target, laplace, groups, int(count), int(own_seed))
            saved = state, Table(state.records.shape[1], per_rank)
            del laplace
        elif seed not in (None, saved[0].seed) or chains not in (None, len(saved[0])):
            raise InputError(
                f"the checkpoint {folder} has {len(saved[0])} chains with the seed "
                f"{saved[0].seed}: delete it, or name another folder"
            )
        else:
            _log.info("MCMC: resuming from %s, with %d draws", folder, len(saved[1]))
        results: list[SampledPosterior] = []

        def of_quantities(table: Table, weights: Weights) -> Iterable[Draws]:
            results[:] = [sampled := SampledPosterior(posterior, table, target.columns, weights)]
            sampled.quantities = _checked(quantities(sampled)) if quantities else {}
            return sampled.quantities.values()

        run = Run(target, groups, *saved, of_quantities, checkpoint)
        diagnostics = run.until(goal, started, memory)
    _log.info("MCMC: %s", diagnostics)
    results[0].diagnostics = diagnostics
    return results[0]


def _checked(found: object) -> dict[str, Draws]:
    if not isinstance(found, Mapping) or not all(isinstance(x, Draws) for x in found.values()):
        raise InputError(_QUANTITIES)
    for name, each in found.items():
        if not np.isfinite(each.mean).all():
            raise InputError(f"the quantity {name!r} is not finite in every draw")
    return dict(found)


def _require_one_problem(target: WhitenedDensity, groups: Groups) -> None:
    first, *others = groups.across.allgather(target.fingerprint())
    if not all(is_same_problem(first, each) for each in others):
        raise InputError(
            "for chains side by side, all groups must state the same problem with the same data; "
            "anything random in it needs a seed"
        )
