"""Create the conda environment for `./run`, with nothing but the system's Python and pip.

Usage: python3 create_environment.py PREFIX RECIPE...
"""

import asyncio
import fcntl
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The environment serves every checkout; `./run` says which one through PYTHONPATH.
COMMAND_SCRIPT = '#!/bin/sh\nexec python -P -m bayes_fem "$@"\n'


def install_micromamba(scratch: Path) -> Path:
    """Get micromamba from conda-forge with py-rattler, the conda client that pip can install."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--quiet"]
    subprocess.run([*pip, "--target", scratch / "python", "py-rattler<1"], check=True)
    sys.path.insert(0, str(scratch / "python"))
    import rattler

    async def install() -> None:
        system = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=system)
        await rattler.install(packages, scratch / "conda", show_progress=False)

    asyncio.run(install())
    return scratch / "conda" / "bin" / "micromamba"


def create_environment(prefix: Path, recipes: list[str]) -> None:
    """Install the packages of all `recipes` in `prefix`, unless another call has done so."""
    home = prefix.parent
    home.mkdir(parents=True, exist_ok=True)
    print(f"Setting up {prefix}; this is needed once and takes a minute or more.", flush=True)
    with (home / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=home) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / ".complete").exists():
            return
        if prefix.exists():
            shutil.rmtree(prefix)
        micromamba = shutil.which("micromamba") or install_micromamba(Path(scratch))
        places = ["--root-prefix", str(home), "--prefix", str(prefix)]
        files = [f"--file={recipe}" for recipe in recipes]
        # micromamba inherits the lock, in case it outlives this process.
        subprocess.run(
            [micromamba, "create", "--yes", "--quiet", *places, *files],
            check=True,
            pass_fds=[lock.fileno()],
        )
        command = prefix / "bin" / "bayes-fem"
        command.write_text(COMMAND_SCRIPT)
        command.chmod(0o755)
        (prefix / ".complete").touch()


if __name__ == "__main__":
    try:
        create_environment(Path(sys.argv[1]), sys.argv[2:])
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(f"Set-up did not finish; the next call starts it again. {error}")
