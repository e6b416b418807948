"""Keeping ranks in step when only some of them can see a failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray


@contextmanager
def failing_together(comm: MPI.Comm) -> Iterator[None]:
    """Raise on every rank if the block raises on any. The block must not communicate."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    first = comm.allreduce(comm.size if failure is None else comm.rank, op=MPI.MIN)
    if first < comm.size:
        shared = comm.bcast(failure, root=first)
        raise failure if failure is not None and comm.rank == first else shared


def on_root[T](comm: MPI.Comm, work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give its result or its exception to every rank."""
    with failing_together(comm):
        result = work() if comm.rank == 0 else None
    shared: T = comm.bcast(result, root=0)
    return shared


def bounding_box(comm: MPI.Comm, points: NDArray) -> tuple[NDArray, NDArray]:
    """The lowest and highest coordinates of all ranks' points, of shape (..., axes). Collective."""
    leading = tuple(range(points.ndim - 1))
    low = comm.allreduce(points.min(axis=leading, initial=np.inf), op=np.minimum)
    return low, comm.allreduce(points.max(axis=leading, initial=-np.inf), op=np.maximum)
