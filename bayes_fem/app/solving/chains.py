"""Sampling the posterior of a problem file by Markov chains, which resume after a kill."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.problem_file.fingerprint import fingerprint
from bayes_fem.app.problem_file.inference import LIMITS
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import BayesFemError, ConvergenceError
from bayes_fem.io.results_folder.publishing import nearest_existing
from bayes_fem.parallel import failing_together, on_root

_log = logging.getLogger(__name__)

# A run may change these keys, and still go on with the draws of an earlier one.
_OF_NO_EFFECT = {
    "inference": set(LIMITS),
    "output": {"plots", "samples", "level", "threshold", "thresholds"},
}


@dataclass(frozen=True)
class ChainRun:
    """The ranks and the folder of the chains.

    Attributes:
        world: All the ranks of the job.
        group: Those that share this rank's copy of the mesh.
        folder: A hidden one beside the results, with a checkpoint for each version of the problem.
    """

    world: MPI.Intracomm
    group: MPI.Intracomm
    folder: Path

    @classmethod
    def of(cls, file: ProblemFile, out: Path, world: Any) -> "ChainRun":
        """Those for a problem file whose results go to `out`. Collective."""
        with file.blaming("inference.ranks_per_chain"):
            group = bf.chain_ranks(world, file.problem.inference.ranks_per_chain)
        return cls(world, group, on_root(world, lambda: _folder_for(out.resolve())))

    def sampled(
        self,
        solved: SolvedProblem,
        reported: Callable[[SolvedProblem], Mapping[str, Any]],
        transform: Any,
    ) -> SolvedProblem:
        """The problem with its sampled posterior, from its Laplace approximation. Collective.

        Args:
            reported: Gives the draws of the quantities that must have the effective draws too.
            transform: That of `Posterior.mcmc`.
        """
        file, keys = solved.file, solved.file.problem.inference
        name = on_root(self.world, lambda: fingerprint(file, None, _OF_NO_EFFECT))

        def with_draws(draws: Any) -> SolvedProblem:
            return replace(solved, posterior=draws, laplace=solved)

        _log.info("sampling by MCMC on %d rank(s)", self.world.size)
        try:
            with file.blaming("inference"):
                found = solved.representative.mcmc(
                    max(keys.effective_draws, solved.output.samples),
                    seed=solved.seed,
                    quantities=lambda draws: reported(with_draws(draws)),
                    transform=transform,
                    chains=keys.chains,
                    comm=self.world,
                    max_solves=keys.max_solves,
                    max_seconds=keys.max_seconds,
                    checkpoint=self.folder / name[:16],
                )
        except ConvergenceError as error:
            raise ConvergenceError(f"{file.path}: inference: {error}") from error
        return with_draws(found)

    @contextmanager
    def finishing(self, solved: SolvedProblem) -> Iterator[None]:
        """A block in which the first group saves the results, while the others wait. Collective.

        The checkpoints are then deleted, unless a limit has stopped chains that could go on.
        """
        failure = None
        try:
            yield
        except (BayesFemError, OSError) as error:
            # These come on all the ranks of a group, so the other groups can be told.
            failure = error
        arrival = self.world.Ibarrier()
        while not arrival.Test():
            # A rank that waits in MPI would keep a core busy.
            time.sleep(0.02)
        with failing_together(self.world):
            if failure:
                raise failure
        if self.world.rank == 0 and solved.posterior.diagnostics.is_complete:
            shutil.rmtree(self.folder, ignore_errors=True)


def _folder_for(out: Path) -> Path:
    """In the results folder; beside it if that does not exist, or did not at an earlier run."""
    name = f".{out.name}.bayes-fem-chains"
    if (earlier := out.parent / name).is_dir():
        return earlier
    return nearest_existing(out) / name
