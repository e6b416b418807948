"""What a results folder holds, and how to load it again. The format is in docs/results.md."""

import csv
import itertools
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
from bayes_fem.io.results_folder.parts import Splitter
from bayes_fem.io.results_folder.publishing import publishing, read_summary
from bayes_fem.io.results_folder.reader import Reader, Series
from bayes_fem.io.results_folder.writer import Frames, Writer, frames_of
from bayes_fem.io.versions import versions
from bayes_fem.parallel import on_root
from bayes_fem.plot.functions import Varying
from bayes_fem.plot.sine_grid import description_of

MAX_SAMPLE_VALUES = 1_000_000_000
# Where a spreadsheet would see a formula start; some split cells at semicolons.
_FORMULA_START = re.compile(r"(^|[;\t])(?=\s*[=+\-@])")


@dataclass(frozen=True)
class Results:
    """The contents of a results folder, as `load_results` returns them.

    Attributes:
        summary: The contents of summary.json.
        mesh: That of the first field, partitioned over the ranks that loaded it.
        fields: The saved fields by name. Those that shared a mesh still do.
        samples: The saved samples. Indexing reads one from disk, and is collective. Each is a
            Function, a `Series` of them if it varies in time, or a dict of its parts.
        series: The saved time series by name. Each frame is a dict of Functions.
    """

    summary: dict[str, Any]
    mesh: Mesh
    fields: dict[str, fem.Function]
    samples: Sequence[Any]
    series: dict[str, Series]

    def __repr__(self) -> str:
        series = {name: f"{len(each)} times" for name, each in self.series.items()}
        return f"Results(fields={[*self.fields]}, {len(self.samples):,} samples, series={series})"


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
    fields: Mapping[str, Any],
    summary: dict[str, Any],
    samples: Iterable[Any] = (),
    *,
    series: Mapping[str, Frames] | None = None,
) -> Iterator[Path]:
    """Write a results folder, together with any files that the block adds. Collective.

    Nothing appears in `folder` unless the block ends normally.

    Args:
        folder: The results folder. Earlier results in it are replaced, and other files are kept.
        fields: Functions or Estimates by name, of Lagrange elements of any degree and shape, on
            any meshes of one communicator. Joint and mixed fields are saved part by part, and
            those that vary in time as the series "u". It may be empty if there are `series`.
        summary: The contents of summary.json. The size of the run and the versions are added to
            this dictionary, and the block may add more.
        samples: Fields of any of those kinds, all alike. Only one is held in memory at a time.
        series: For each name, pairs of a time and the fields at that time, by name. Only one pair
            is held in memory at a time.

    Yields:
        A temporary folder, the same on every rank, for the block's own files.
    """
    splitter, series = Splitter(), dict(series or {})
    named = {} if series and fields == {} else splitter.named(fields)
    functions = {name: each for name, each in named.items() if not isinstance(each, Varying)}
    if varying := {name: each for name, each in named.items() if name not in functions}:
        if "u" in series:
            raise InputError('fields that vary in time make the series "u": rename the other one')
        series = {"u": frames_of(varying)} | series
    if not isinstance(summary, dict):
        raise InputError(f"the summary must be a dict, not {type(summary).__name__}")
    first = functions
    if not first:
        # Only a field can tell which ranks share the folder.
        name, frames = next(iter(series)), iter(next(iter(series.values())))
        if (frame := next(frames, None)) is None:
            raise InputError(f"the series {name!r} has no frame")
        first, series[name] = splitter.named(frame[1]), itertools.chain([frame], frames)
    name, field = next(iter(first.items()))
    comm = splitter.function(field, name).function_space.mesh.comm
    summary.update(ranks=comm.size, versions=versions())
    with publishing(Path(folder), summary, comm) as staging:
        writer = Writer(staging, summary, splitter)
        writer.write_fields(functions)
        for name, each in series.items():
            writer.write_series(name, each)
        writer.write_samples(samples, _sample_prefix(summary))
        yield staging


def _sample_prefix(summary: Mapping[str, Any]) -> str:
    """Return the prefix of the samples' names: "residual_" if they omit the trend, else ""."""
    return f"{summary['samples_of']}_" if "samples_of" in summary else ""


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


def load_results(
    folder: str | PathLike[str], comm: MPI.Comm | None = None, *, space: Any = None
) -> Results:
    """Load the fields of a results folder, however many ranks wrote it. Collective.

    The names and values are those saved. A `ModelWarning` says if names in a folder of format 1
    meant something else than they do now.

    Args:
        folder: The results folder.
        comm: The ranks that are to share the fields; by default those of the `space`, or all.
        space: The `Space` or DOLFINx space that wrote the fields, or a list of several. The fields
            then belong to it, and not to a copy of the saved mesh. Its mesh must have the saved
            cells, but may be numbered and partitioned otherwise.

    Raises:
        InputError: If the folder is missing or damaged, or its fields do not belong to the space.
    """
    spaces, sines = [], description_of(space)
    if space is not None:
        from bayes_fem.io.restoring import function_spaces

        spaces = list(function_spaces(space))
        comm = space.comm if sines else spaces[0].mesh.comm if spaces else comm
    comm = MPI.COMM_WORLD if comm is None else comm
    summary = on_root(comm, lambda: read_summary(Path(folder)))
    if "fields" not in summary:
        raise InputError(f"{folder}: these results have no fields")
    if sines and sines != summary.get("posterior", {}).get("sine_basis"):
        raise InputError(f"{folder}: these results do not belong to {space} on its box")
    try:
        reader = Reader(Path(folder), summary, comm, spaces)
        samples, series = reader.samples(_sample_prefix(summary)), reader.series()
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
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
    return Results(summary, reader.mesh, reader.fields, samples, series)
