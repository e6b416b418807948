"""A cache of compiled forms that a killed job cannot spoil for the next.

FFCx claims a form by creating its C file, and later jobs wait in vain for a claim that a killed
job left. In a shared folder such a claim looks the same as a live one. So each job locks one of
several folders for itself, where every unfinished claim must be a dead job's.
"""

import atexit
import fcntl
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from dolfinx import jit
from mpi4py import MPI

from bayes_fem.dolfinx_private import using_jit_cache_folder
from bayes_fem.parallel import on_root

_log = logging.getLogger(__name__)

_SUBFOLDER = "bayes-fem"


@contextmanager
def exclusive_form_cache(comm: MPI.Comm) -> Iterator[None]:
    """Forms compiled in the block use a folder of their own. Collective, and may be nested.

    The folder lies in DOLFINx's `cache_dir`. If that is read-only, it lasts only for this process.
    """
    shared = jit.get_options()["cache_dir"].absolute()
    if shared.parent.name == _SUBFOLDER:
        yield
        return

    def claim() -> Path:
        try:
            return _claim_folder(shared / _SUBFOLDER, locks)
        except OSError:
            return _claim_folder(_stand_in_for(shared) / _SUBFOLDER, locks)

    with ExitStack() as locks, using_jit_cache_folder(on_root(comm, claim)):
        yield


@cache
def _stand_in_for(unusable: Path) -> Path:
    """A private folder that is deleted at exit. Others could plant code in one of a fixed name."""
    _log.warning(
        "cannot keep compiled forms in %s, so every run compiles them anew; "
        "set XDG_CACHE_HOME to a folder that you can write to",
        unusable,
    )
    folder = tempfile.mkdtemp(prefix="bayes-fem-forms-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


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
