"""Write a commented problem file that runs as it is, or a copy of an example of the gallery."""

import argparse
import re
import shlex
from pathlib import Path

from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.parallel import on_root

# Each name is that of a file in demos/, and of a page in docs/gallery/.
EXAMPLES = {
    "heated_plate": "a heat source, from thermocouples",
    "kriging": "a map, from a table of samples",
    "globe": "a map, from stations with longitude and latitude",
    "wall_flux": "the heat flux through a wall",
    "quench": "the history of a heat flux",
    "aquifer": "a coefficient of the PDE, from heads in boreholes",
    "disease_counts": "a rate, from counts, by MCMC",
    "example1_interval": "the model of the contraction theory",
    "plume": "an initial state, from later readings (Python)",
    "steel_block": "a heat flux in space and time, in 3D (Python)",
    "ray_tomography": "a slowness, from travel times (Python)",
    "elastic_load": "the load on a body, from strain gauges (Python)",
    "heated_shell": "a source on a curved surface (Python)",
}
# An example names each of its input files in double quotes, by a path from its own folder.
_INPUT_FILE = re.compile(r'"([\w./]+\.(?:csv|msh))"')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem init`."""
    parser.add_argument(
        "name",
        metavar="NAME",
        nargs="?",
        help="the file to write; .toml or .py is added if absent. By default, the example's name",
    )
    parser.add_argument(
        "--example",
        choices=EXAMPLES,
        metavar="EXAMPLE",
        help="copy this example, with its input files beside it",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "examples, and what they recover:\n" + "\n".join(
        f"  {name:19}{subject}" for name, subject in EXAMPLES.items()
    )


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Write the files on rank 0. If that would overwrite any, none is written. Collective."""
    name, example = arguments.name or arguments.example, arguments.example
    if not name:
        raise InputError("give a NAME or an --example (see bayes-fem init --help)")
    source = example_file(example) if example else Path(__file__).with_name("template.toml")
    path = Path(name.removesuffix(source.suffix) + source.suffix)
    try:
        written = on_root(comm, lambda: _copy(source, path, with_inputs=bool(example)))
    except OSError as error:
        raise InputError(f"cannot write {error.filename or path}: {error.strerror}") from error
    quoted = shlex.quote(str(path))
    command = (
        f"python {quoted}" if path.suffix == ".py" else f"bayes-fem solve {quoted} --out results"
    )
    print(f"Wrote {', '.join(map(str, written))}. Solve it with: {command}")
    if not example and name in EXAMPLES:
        print(f"That is the general template. For the example of this name, add --example {name}.")


def example_file(name: str) -> Path:
    """The problem file or the script of an example."""
    # A wheel has demos/ inside the package, and a checkout has it beside the package.
    package = Path(__file__).parents[2]
    demos = package / "demos" if (package / "demos").is_dir() else package.parent / "demos"
    script = demos / f"{name}.py"
    return script if script.exists() else script.with_suffix(".toml")


def example_text(source: Path) -> str:
    """The text of an example for a folder that also holds all its input files."""
    return _INPUT_FILE.sub(lambda found: f'"{Path(found[1]).name}"', source.read_text("utf-8"))


def _copy(source: Path, path: Path, with_inputs: bool) -> list[Path]:
    """Copy `source` to `path`, and its input files beside that. Return the files that are new."""
    contents = {path: example_text(source).encode()}
    for name in _INPUT_FILE.findall(source.read_text("utf-8")) if with_inputs else []:
        copy, content = path.with_name(Path(name).name), (source.parent / name).read_bytes()
        if not (copy.is_file() and copy.read_bytes() == content):
            contents[copy] = content
    for file in contents:
        if file.exists() or file.is_symlink():
            raise InputError(f"cannot write {file}: File exists")
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, content in contents.items():
        with file.open("xb") as stream:
            stream.write(content)
    return list(contents)
