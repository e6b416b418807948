"""A cache of compiled forms that a killed job cannot spoil for the next.

FFCx claims a form by creating its C file, and later jobs wait in vain for a claim that a killed
job left. In a shared folder such a claim looks the same as a live one. So each job locks one of
several folders for itself, where every unfinished claim must be a dead job's.
"""

import fcntl
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mpi4py import MPI

from bayes_fem.dolfinx_private import jit_cache_folder, using_jit_cache_folder
from bayes_fem.parallel import on_root

_SUBFOLDER = "bayes-fem"


@contextmanager
def exclusive_form_cache(comm: MPI.Comm) -> Iterator[None]:
    """Forms compiled in the block use a folder of their own. Collective, and may be nested."""
    shared = jit_cache_folder()
    if shared.parent.name == _SUBFOLDER:
        yield
        return
    with ExitStack() as locks:
        folder = on_root(comm, lambda: _claim_folder(shared / _SUBFOLDER, locks))
        with using_jit_cache_folder(folder):
            yield


def _claim_folder(parent: Path, locks: ExitStack) -> Path:
    folder = next(
        candidate
        for candidate in (parent / str(number) for number in itertools.count())
        if _try_lock(candidate, locks)
    )
    # Only a killed or failed job leaves this behind, so the others need not search the folder.
    in_use = folder / "in-use"
    if in_use.exists():
        for claim in folder.glob("*.c"):
            if not claim.with_suffix(".c.cached").exists():
                claim.unlink()
    in_use.touch()
    locks.push(lambda failure, *_: None if failure else in_use.unlink())
    return folder


def _try_lock(folder: Path, locks: ExitStack) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(locks.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
