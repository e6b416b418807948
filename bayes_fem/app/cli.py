"""The `bayes-fem` command: its arguments, and how a job ends."""

import argparse
import contextlib
import io
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.app.commands import COMMANDS
from bayes_fem.app.interruption import ending_on_interrupt
from bayes_fem.app.launch import check_launch
from bayes_fem.errors import BayesFemError, InputError
from bayes_fem.io.results_folder.publishing import reserving
from bayes_fem.io.versions import __version__

_DONE, _FAILED, _BAD_INPUT = 0, 1, 2
_SECONDS_FOR_ALL_RANKS_TO_FAIL = 3.0
_SECONDS_TO_PASS_ON_OUTPUT = 1.0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand on all ranks of `MPI.COMM_WORLD`. Collective.

    Args:
        argv: The command line without the program's name; by default `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 2 for bad input, 1 for any other failure. If only some ranks
        fail, the job is aborted instead.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    world = MPI.COMM_WORLD
    # Other ranks may be inside any collective call on `world` when this one fails.
    failures = world.Dup()
    try:
        output = sys.stdout if world.rank == 0 else io.StringIO()
        with ending_on_interrupt(world), contextlib.redirect_stdout(output):
            words = sys.argv[1:] if argv is None else argv
            arguments = build_parser(words).parse_args(words)
            with contextlib.ExitStack() as job:
                if "out" in arguments:
                    check_launch(world)
                    job.enter_context(reserving(arguments.out, world))
                arguments.run(arguments, world)
        return _DONE
    except Exception as error:
        status = _BAD_INPUT if isinstance(error, InputError) else _FAILED
        alone = not _all_ranks_arrive(failures)
        if alone or world.rank == 0:
            print(_error_message(error), file=sys.stderr, flush=True)
        if alone:
            # On an abort, mpirun drops the output that it has not yet collected.
            time.sleep(_SECONDS_TO_PASS_ON_OUTPUT)
            world.Abort(status)
        return status
    finally:
        failures.Free()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise an `InputError`, where argparse would exit."""
        raise InputError(f"{message} (see {self.prog} --help)")


def build_parser(words: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser. Commands are slow to import, so a named one is the only one loaded."""
    parser = _Parser(
        prog="bayes-fem", description="Bayesian inverse problems on finite-element meshes."
    )
    parser.add_argument("--version", action="version", version=f"bayes-fem {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        command = import_module(f"bayes_fem.app.commands.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _all_ranks_arrive(comm: MPI.Comm) -> bool:
    """Return whether every rank calls this within a few seconds, that is, whether all failed."""
    arrival, deadline = comm.Ibarrier(), time.monotonic() + _SECONDS_FOR_ALL_RANKS_TO_FAIL
    while not arrival.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _error_message(error: Exception) -> str:
    """One line for a fault of the input or the machine; a traceback for a fault of this program."""
    if not isinstance(error, BayesFemError | OSError | MemoryError | PETSc.Error):
        return "".join(traceback.format_exception(error)).rstrip()
    cause = "out of memory" if isinstance(error, MemoryError) else " ".join(str(error).split())
    return f"bayes-fem: error: {cause}"
