"""The process that runs the `bayes-fem` command."""

import gc
import os
import signal
import sys


def program() -> int:
    """Run the command line as this process's only task, and return the exit status. Collective.

    Unlike `app.cli.main`, this changes process-wide settings: garbage collection and SIGPIPE.
    """
    if os.getpid() == 1:
        _go_on_in_a_child()
    # Garbage collection while the libraries load, and at exit, would take a tenth of a small run.
    gc.disable()
    # Importing it starts MPI, after which a process must not fork.
    from bayes_fem.app import cli

    cli.build_parser(sys.argv[1:])
    gc.freeze()
    gc.enable()
    # PETSc's handler would report a crash when the output goes to `head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    status = cli.main()
    gc.freeze()
    return status


def _go_on_in_a_child() -> None:
    """Return in a child, while the container's first process waits for it or for a signal.

    The kernel never ends a first process by default on Ctrl-C or SIGTERM, and a Python handler
    cannot run during a solve. When the first process exits, the kernel ends the others.
    """
    if child := os.fork():
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, lambda number, frame: os._exit(128 + number))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    sys.exit(program())
