"""The memory budget, and the share of it that each kind of work may take."""

import os
from dataclasses import dataclass
from pathlib import Path

from mpi4py import MPI

from bayes_fem.linalg.matrix import lasting_communicator

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_machine_bytes: dict[int, float] = {}


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that all ranks together may use, and the shares into which they are divided.

    The shares are compared with rough estimates, and several kinds of work may be alive at once, so
    each is well below the whole.

    Attributes:
        total: The bytes for all ranks together.
        ranks: The number of ranks.
    """

    total: float
    ranks: int

    @classmethod
    def of(cls, gigabytes_per_rank: float | None, comm: MPI.Intracomm) -> "MemoryBudget":
        """The given budget, or without one the memory of the ranks' machines. Collective."""
        if gigabytes_per_rank is not None:
            return cls(1e9 * gigabytes_per_rank * comm.size, comm.size)
        lasting = lasting_communicator(comm)
        if id(lasting) not in _machine_bytes:
            _machine_bytes[id(lasting)] = lasting.allreduce(_share_of_machine(lasting), op=MPI.MIN)
        return cls(_machine_bytes[id(lasting)] * comm.size, comm.size)

    @property
    def optional_factors(self) -> float:
        """The bytes for sparse factors that only save time."""
        return self.total / 10

    @property
    def necessary_factors(self) -> float:
        """The bytes for sparse factors without which an iteration would be very slow."""
        return 3 * self.optional_factors

    @property
    def largest_factors(self) -> float:
        """The bytes for factors that are dropped as they are made, or that nothing can replace."""
        return 6 * self.optional_factors

    @property
    def dense_vectors(self) -> float:
        """The bytes for a basis of vectors: singular vectors, or those of a Krylov method."""
        return self.total / 24


def share_machines(group: MPI.Intracomm, everyone: MPI.Intracomm) -> None:
    """Limit the default budget of a group of ranks to its share among all that work beside it.

    It holds for the rest of the process. Collective on `everyone`, which includes the group.
    """
    per_rank = MemoryBudget.of(None, everyone).total / everyone.size
    _machine_bytes[id(lasting_communicator(group))] = per_rank


def _share_of_machine(comm: MPI.Intracomm) -> float:
    """The bytes of this rank's machine or container, divided among the ranks on it."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED)
    share = memory / neighbours.size
    neighbours.Free()
    return share
