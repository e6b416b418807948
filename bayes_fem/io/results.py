"""What a results folder holds, and how to load it again. The format is in docs/results.md."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.results_folder import checkpoint, paraview
from bayes_fem.io.results_folder.publishing import publishing, read_summary
from bayes_fem.io.versions import versions
from bayes_fem.parallel import failing_together, on_root
from bayes_fem.plot.functions import Fields, named_functions

MAX_SAMPLE_VALUES = 1_000_000_000
# Where a spreadsheet would see a formula start; some split cells at semicolons.
_FORMULA_START = re.compile(r"(^|[;\t])(?=\s*[=+\-@])")


@dataclass(frozen=True)
class Results:
    """The contents of a results folder, as `load_results` returns them.

    Attributes:
        summary: The contents of summary.json.
        mesh: The mesh, partitioned over the ranks that loaded it.
        fields: The saved fields by name.
        samples: The saved samples. Indexing reads one from disk, and is collective.
    """

    summary: dict[str, Any]
    mesh: Mesh
    fields: dict[str, fem.Function]
    samples: Sequence[fem.Function]


def check_sample_count(count: int, dofs: int) -> None:
    """Raise an `InputError` if `count` samples of `dofs` values each are too many to save."""
    if count * dofs > MAX_SAMPLE_VALUES:
        raise InputError(
            f"{count:,} samples of {dofs:,} unknowns are past the limit of "
            f"{MAX_SAMPLE_VALUES:,} values; this mesh allows {MAX_SAMPLE_VALUES // dofs:,}"
        )


@contextmanager
def writing_results(
    folder: str | PathLike[str],
    fields: Fields,
    summary: dict[str, Any],
    samples: Iterable[fem.Function] = (),
) -> Iterator[Path]:
    """Write a results folder, together with any files that the block adds. Collective.

    Nothing appears in `folder` unless the block ends normally.

    Args:
        folder: The results folder. Earlier results in it are replaced, and other files are kept.
        fields: Functions or Estimates by name, all in one continuous Lagrange space.
        summary: The contents of summary.json. The size of the run and the versions are added to
            this dictionary, and the block may add more.
        samples: Functions in the same space. Only one is held in memory at a time.

    Yields:
        A temporary folder, the same on every rank, for the block's own files.
    """
    functions = named_functions(fields)
    V = next(iter(functions.values())).function_space
    if V.ufl_element().discontinuous:
        raise InputError("a results folder holds continuous fields: interpolate these first")
    if not isinstance(summary, dict):
        raise InputError(f"the summary must be a dict, not {type(summary).__name__}")
    comm = V.mesh.comm
    summary.update(
        dofs=V.dofmap.index_map.size_global,
        ranks=comm.size,
        versions=versions(),
        space=checkpoint.describe_space(V),
        fields=list(fields),
    )
    for field in functions.values():
        field.x.scatter_forward()
    with publishing(Path(folder), summary, comm) as staging:
        with failing_together(comm):
            piece = staging / _piece(comm.rank, "vtu")
            piece.parent.mkdir(exist_ok=True)
            paraview.write_piece(piece, V, functions)
            checkpoint.write_piece(staging / _piece(comm.rank, "npz"), V, functions)
            if comm.rank == 0:
                pieces = (_piece(rank, "vtu") for rank in range(comm.size))
                paraview.write_index(staging / "fields.pvtu", pieces, list(fields))
        summary["samples"] = _write_samples(staging, V, samples, _sample_prefix(summary))
        yield staging


def _sample_prefix(summary: Mapping[str, Any]) -> str:
    """Return the prefix of the samples' names: "residual_" if they omit the trend, else ""."""
    return f"{summary['samples_of']}_" if "samples_of" in summary else ""


def _write_samples(
    folder: Path, V: fem.FunctionSpace, samples: Iterable[fem.Function], prefix: str
) -> int:
    comm = V.mesh.comm
    names: list[str] = []
    piece = folder / _piece(comm.rank, "samples.vtu")
    for sample in samples:
        if not isinstance(sample, fem.Function) or sample.function_space != V:
            raise InputError("the samples must be Functions in the function space of the fields")
        name = f"{prefix}sample_{len(names)}"
        sample.x.scatter_forward()
        with failing_together(comm):
            if names:
                paraview.append_field(piece, name, sample)
            else:
                paraview.write_piece(piece, V, {name: sample})
            checkpoint.append_sample(folder / _piece(comm.rank, "samples.bin"), sample)
        names.append(name)
    if names:
        pieces = (_piece(rank, "samples.vtu") for rank in range(comm.size))
        on_root(comm, lambda: paraview.write_index(folder / "samples.pvtu", pieces, names))
    return len(names)


def coordinate_columns(points: NDArray) -> dict[str, NDArray]:
    """Split points of shape (count, dimension) into columns named x, y and z."""
    return dict(zip("xyz", points.T, strict=False))


def write_columns(path: Path, columns: Mapping[str, NDArray]) -> None:
    """Write columns of equal length as a CSV file. Call it on one rank.

    Text that a spreadsheet would take for a formula gets an apostrophe before it.
    """
    cells = (
        column.tolist() if column.dtype.kind == "f" else map(_inert, column.tolist())
        for column in columns.values()
    )
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, columns))
        writer.writerows(zip(*cells, strict=True))


def _inert(cell: object) -> object:
    return _FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell


def load_results(folder: str | PathLike[str], comm: MPI.Comm = MPI.COMM_WORLD) -> Results:
    """Load a results folder onto the ranks of `comm`, however many wrote it. Collective.

    The names and values are those saved. A `ModelWarning` says if names in a folder of format 1
    meant something else than they do now.
    """
    summary = on_root(comm, lambda: read_summary(Path(folder)))
    if "fields" not in summary:
        raise InputError(f"{folder}: these results have no fields")
    try:
        paths = [
            (Path(folder, _piece(rank, "npz")), Path(folder, _piece(rank, "samples.bin")))
            for rank in range(summary["ranks"])
        ]
        mesh, fields, samples = checkpoint.read_pieces(
            paths, summary["space"], summary["fields"], summary.get("samples", 0), comm
        )
    except (OSError, EOFError, KeyError, TypeError, ValueError, BadZipFile) as error:
        raise InputError(f"{folder}: the saved fields are missing or damaged: {error}") from error
    problem = summary.get("problem") if summary["format_version"] == 1 else None
    if (
        isinstance(problem, dict)
        and problem.get("prior", {}).get("trend")
        and "forward" not in problem
    ):
        warnings.warn(
            f"{folder}: in format 1, mean, std, exceedance, the functionals and the samples leave "
            "out the trend. Read prediction and points.state_mean, or solve again",
            ModelWarning,
            stacklevel=2,
        )
    return Results(summary, mesh, fields, _Prefixed(samples, _sample_prefix(summary)))


@dataclass(frozen=True)
class _Prefixed(Sequence[fem.Function]):
    """Saved samples, with a prefix to each one's name."""

    samples: checkpoint.SavedSamples
    prefix: str

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        found = self.samples[index]
        for sample in found if isinstance(index, slice) else [found]:
            sample.name = self.prefix + sample.name
        return found


def _piece(rank: int, extension: str) -> str:
    return f"pieces/{rank}.{extension}"
