"""Ctrl-C that ends a job at once, with a status that cannot be taken for bad input."""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mpi4py import MPI


@contextmanager
def ending_on_interrupt(world: MPI.Comm) -> Iterator[None]:
    """Make Ctrl-C end the process at once while the block runs. Call it on every rank.

    The signal is left to the kernel, since no Python handler runs during an MPI call or a solve.
    """
    with ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        # PETSc's handler would report a crash.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if world.size > 1 or "PMI_RANK" in os.environ:
            _turn_into_sigterm(undo)
        yield


def _turn_into_sigterm(undo: ExitStack) -> None:
    """mpirun exits with the number of the fatal signal, and that of SIGINT is 2.

    Python notes each signal in its wake-up pipe without delay, and Linux can be asked to answer a
    write to a pipe with a signal of our choice. Elsewhere the job ends as soon as any rank is back
    in Python.
    """
    signal.signal(signal.SIGINT, lambda number, frame: signal.raise_signal(signal.SIGTERM))
    if not hasattr(fcntl, "F_SETSIG"):
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    # The reading end is closed first, or closing the other would send the signal too.
    undo.callback(os.close, writing)
    undo.callback(os.close, reading)
    fcntl.fcntl(reading, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
    undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
