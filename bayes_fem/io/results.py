"""What a results folder holds, and how to load it again. The format is in docs/results.md."""

import csv
from collections.abc import Iterator, Mapping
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


@dataclass(frozen=True)
class Results:
    summary: dict[str, Any]
    mesh: Mesh
    fields: dict[str, fem.Function]


@contextmanager
def writing_results(
    folder: str | PathLike[str], fields: Mapping[str, fem.Function], summary: dict[str, Any]
) -> Iterator[Path]:
    """Save `fields`, which share one space, and whatever the block adds to the folder it gets.

    `summary` is completed with the size of the run, and the block may add to it. Nothing appears
    in `folder` unless the block ends normally. Collective.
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
        yield staging


def write_table(path: Path, points: NDArray, columns: Mapping[str, NDArray]) -> None:
    """A CSV file with a row per point: its coordinates, then `columns`."""
    table = dict(zip("xyz", points.T, strict=False)) | dict(columns)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(table)
        writer.writerows(zip(*(column.tolist() for column in table.values()), strict=True))


def load_results(folder: str | PathLike[str], comm: MPI.Comm = MPI.COMM_WORLD) -> Results:
    """The summary, the mesh and the fields exactly as saved, on any number of ranks. Collective."""
    summary = on_root(comm, lambda: read_summary(Path(folder)))
    paths = [Path(folder, _piece(rank, "npz")) for rank in range(summary["ranks"])]
    try:
        mesh, fields = checkpoint.read_pieces(paths, summary["space"], summary["fields"], comm)
    except (OSError, EOFError, BadZipFile) as error:
        raise InputError(f"{folder}: the saved fields are missing or damaged: {error}") from error
    return Results(summary, mesh, fields)


def _piece(rank: int, extension: str) -> str:
    return f"pieces/{rank}.{extension}"
