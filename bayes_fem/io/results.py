"""What a results folder holds, and how to load it again. The format is in docs/results.md."""

import csv
import re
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

from bayes_fem.errors import InputError
from bayes_fem.io import checkpoint, paraview
from bayes_fem.io.folder import publishing, read_summary
from bayes_fem.io.versions import versions
from bayes_fem.parallel import failing_together, on_root

MAX_SAMPLE_VALUES = 1_000_000_000
# Where a spreadsheet would see a formula start; some split cells at semicolons.
_FORMULA_START = re.compile(r"(^|[;\t])(?=\s*[=+\-@])")


@dataclass(frozen=True)
class Results:
    summary: dict[str, Any]
    mesh: Mesh
    fields: dict[str, fem.Function]
    samples: Sequence[fem.Function]


def check_sample_count(count: int, dofs: int) -> None:
    if count * dofs > MAX_SAMPLE_VALUES:
        raise InputError(
            f"{count:,} samples of {dofs:,} unknowns are past the limit of "
            f"{MAX_SAMPLE_VALUES:,} values; this mesh allows {MAX_SAMPLE_VALUES // dofs:,}"
        )


@contextmanager
def writing_results(
    folder: str | PathLike[str],
    fields: Mapping[str, fem.Function],
    summary: dict[str, Any],
    samples: Iterable[fem.Function] = (),
) -> Iterator[Path]:
    """Save `fields`, which share one space, and whatever the block adds to the folder it gets.

    `summary` is completed with the size of the run, and the block may add to it. `samples` are
    held one at a time. Nothing appears in `folder` unless the block ends normally. Collective.
    """
    V = next(iter(fields.values())).function_space
    if any(field.function_space != V for field in fields.values()):
        raise InputError("the fields of one results folder must share one function space")
    comm = V.mesh.comm
    summary.update(
        dofs=V.dofmap.index_map.size_global,
        ranks=comm.size,
        versions=versions(),
        space=checkpoint.describe_space(V),
        fields=list(fields),
    )
    for field in fields.values():
        field.x.scatter_forward()
    with publishing(Path(folder), summary, comm) as staging:
        with failing_together(comm):
            piece = staging / _piece(comm.rank, "vtu")
            piece.parent.mkdir(exist_ok=True)
            paraview.write_piece(piece, V, fields)
            checkpoint.write_piece(staging / _piece(comm.rank, "npz"), V, fields)
            if comm.rank == 0:
                pieces = (_piece(rank, "vtu") for rank in range(comm.size))
                paraview.write_index(staging / "fields.pvtu", pieces, list(fields))
        summary["samples"] = _write_samples(staging, V, samples)
        yield staging


def _write_samples(folder: Path, V: fem.FunctionSpace, samples: Iterable[fem.Function]) -> int:
    comm = V.mesh.comm
    names: list[str] = []
    piece = folder / _piece(comm.rank, "samples.vtu")
    for sample in samples:
        if sample.function_space != V:
            raise InputError("the samples must be in the function space of the fields")
        name = f"sample_{len(names)}"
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
    return dict(zip("xyz", points.T, strict=False))


def write_columns(path: Path, columns: Mapping[str, NDArray]) -> None:
    """A CSV file. Text that a spreadsheet would take for a formula gets an apostrophe before it."""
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
    """The summary, mesh, fields and samples as saved, on any number of ranks. Collective."""
    summary = on_root(comm, lambda: read_summary(Path(folder)))
    if "fields" not in summary:
        raise InputError(f"{folder}: these results have no fields")
    paths = [
        (Path(folder, _piece(rank, "npz")), Path(folder, _piece(rank, "samples.bin")))
        for rank in range(summary["ranks"])
    ]
    try:
        found = checkpoint.read_pieces(
            paths, summary["space"], summary["fields"], summary.get("samples", 0), comm
        )
    except (OSError, EOFError, KeyError, ValueError, BadZipFile) as error:
        raise InputError(f"{folder}: the saved fields are missing or damaged: {error}") from error
    return Results(summary, *found)


def _piece(rank: int, extension: str) -> str:
    return f"pieces/{rank}.{extension}"
