"""Write a commented problem file that runs as it is."""

import argparse
import shlex
from importlib import resources
from pathlib import Path

from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.parallel import on_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem init`."""
    parser.add_argument("name", metavar="NAME", help="the file to write; .toml is added if absent")


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Write the template on rank 0, refusing to overwrite an existing file. Collective."""
    path = Path(arguments.name.removesuffix(".toml") + ".toml")
    try:
        on_root(comm, lambda: _write_template(path))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}. Solve it with: bayes-fem solve {shlex.quote(str(path))} --out results")


def _write_template(path: Path) -> None:
    template = resources.files("bayes_fem.app.commands").joinpath("template.toml").read_bytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(template)
