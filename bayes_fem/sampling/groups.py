"""Chains side by side: groups of ranks that each hold the whole problem, and share the work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral

from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.linalg.memory import share_machines
from bayes_fem.parallel import failing_together


def chain_ranks(comm: MPI.Intracomm = MPI.COMM_WORLD, ranks_per_chain: int = 1) -> MPI.Intracomm:
    """Split the ranks into groups that run chains side by side, and give this rank's. Collective.

    Build the mesh and the problem on the result, and pass `comm` itself to `Posterior.mcmc`. By
    default, each group's memory budget is then its share of the machine.

    Args:
        comm: All the ranks.
        ranks_per_chain: The size of a group, which holds one distributed copy of the mesh.
    """
    _require_communicator(comm)
    is_count = isinstance(ranks_per_chain, Integral) and ranks_per_chain > 0
    if not is_count or comm.size % ranks_per_chain:
        raise InputError(
            f"{comm.size} rank(s) cannot be split into groups of {ranks_per_chain!r} for the chains"
        )
    group = comm if ranks_per_chain == comm.size else MPI.COMM_SELF
    if 1 < ranks_per_chain < comm.size:
        group = comm.Split(comm.rank // ranks_per_chain, comm.rank)  # type: ignore[assignment]
    share_machines(group, comm)
    return group


def _require_communicator(comm: object) -> None:
    if not isinstance(comm, MPI.Intracomm):
        raise InputError(f"comm must be an MPI communicator, not {type(comm).__name__}")


class Groups:
    """The groups among which the chains are shared out. Its methods are collective on `everyone`.

    Attributes:
        everyone: The ranks of all groups.
        across: Those that hold the same part of each vector as this one: one from each group.
    """

    def __init__(self, everyone: MPI.Intracomm, across: MPI.Comm) -> None:
        self.everyone, self.across = everyone, across

    def shared_out[T](self, work: Callable[[int], T], count: int) -> list[T]:
        """The results of so many numbered tasks, each of which one group does."""
        rank, size = self.across.rank, self.across.size
        if size == 1:
            return [work(index) for index in range(count)]
        with failing_together(self.everyone):
            own = [work(index) for index in range(rank, count, size)]
        found = self.across.allgather(own)
        return [found[index % size][index // size] for index in range(count)]

    def once[T](self, work: Callable[[], T]) -> T:
        """The result of a task that the first group does for all."""
        return self.shared_out(lambda _: work(), 1)[0]


@contextmanager
def groups_of(own: MPI.Intracomm, everyone: MPI.Intracomm | None) -> Iterator[Groups]:
    """The groups that `everyone` is made of, given this rank's `own`. None stands for that."""
    everyone = own if everyone is None else everyone
    _require_communicator(everyone)
    members = own.group.Translate_ranks(range(own.size), everyone.group)
    if len(set(everyone.allgather(own.size))) > 1 or any(
        everyone.allgather(MPI.UNDEFINED in members)
    ):
        raise InputError(
            "for chains side by side, `comm` must be made of equally large groups of ranks, and "
            "each group must have its own copy of the mesh: see chain_ranks"
        )
    share_machines(own, everyone)
    across = everyone.Split(own.rank, members[0])
    try:
        yield Groups(everyone, across)
    finally:
        across.Free()
