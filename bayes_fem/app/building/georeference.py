"""That the files of a problem agree on their coordinates, and that its grids cover it."""

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bayes_fem.app.building.groups import owned_cells
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem import manifolds
from bayes_fem.io.crs import WGS84, are_alike, described, require_lengths
from bayes_fem.io.files import place
from bayes_fem.io.grid_output import GridLayout
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.sources import InputRecord
from bayes_fem.parallel import failing_together

# These keys hold the names of files, columns or groups; or the trend, which is judged apart.
_NOT_COEFFICIENTS = [
    "field",
    "field_name",
    "sensors",
    "gradients",
    "rays",
    "columns",
    "tag",
    "facets",
    "zones",
    "trend",
]


def target_crs(file: ProblemFile, on_globe: bool) -> str | None:
    """The system to which files that state theirs are converted; None if the problem has none."""
    return WGS84 if on_globe else file.problem.data.crs


def _common_crs(file: ProblemFile) -> str | None:
    """The system of the problem's coordinates, if it or any of the files read so far states one."""
    stating = [each for each in file.sources.values() if each.crs]
    if file.problem.data.crs or not stating:
        return file.problem.data.crs
    for each in stating:
        x, y = (each.roles.get(axis, axis) for axis in "xy")
        if not (x.isidentifier() and y.isidentifier()) or x == "y":
            warnings.warn(
                f"the grids are written without a reference system, since the coordinates of "
                f'{each.path} were changed by x = "{x}" and y = "{y}"; state theirs in data.crs',
                ModelWarning,
                stacklevel=1,
            )
            return None
    return stating[0].crs


def record(file: ProblemFile, key: str, source: InputRecord, on_globe: bool) -> None:
    """Keep how a file was read, unless its coordinates are not those of the problem.

    Raises:
        InputError: If it is in degrees and the problem in lengths, or another file states another
            system.
    """
    if source.crs and not on_globe:
        with file.blaming(key):
            if not file.problem.data.plane:
                require_lengths(source.path, source.crs)
            for other in file.sources.values():
                if other.crs and not are_alike(other.crs, source.crs):
                    raise InputError(
                        f"{source.path} is in {described(source.crs)}, but {other.path} is in "
                        f"{described(other.crs)}; set data.crs to the system of your tables and "
                        "your mesh, and both are converted to it"
                    )
    file.sources[key] = source


def adopt_grids(file: ProblemFile, on_globe: bool) -> None:
    """Record the file's `[grids]`, which are from now on asked in the problem's coordinates."""
    for name, grid in file.grids.items():
        if (key := f"grids.{name}") not in file.sources:
            source = replace(grid.source, crs=grid.crs and (target_crs(file, on_globe) or grid.crs))
            file.grids[name] = replace(grid, source=source)
            record(file, key, source, on_globe)
            source.warn()


def require_cover(
    file: ProblemFile, points: NDArray[np.float64], label: Callable[[int], str]
) -> None:
    """Refuse points of shape (count, dimension) at which a grid of the trend has no value."""
    for name in _limited(file, file.problem.prior.trend):
        if len(gaps := np.flatnonzero(np.isnan(file.grids[name](points.T)))):
            others = f", nor at {len(gaps) - 1:,} more" * (len(gaps) > 1)
            raise InputError(
                f"{label(int(gaps[0]))}: {_no_value(file, name, points[gaps[0]], others)}"
            )


def check_cover(file: ProblemFile, tagged: TaggedMesh) -> None:
    """Refuse a mesh that a coefficient's grid does not cover; warn for a trend's. Collective."""
    mesh, problem = tagged.mesh, file.problem
    cells = _domain(file, tagged)
    # The nodes of a boundary that a raster was clipped to can lie just outside it.
    centres = mesh.geometry.x[mesh.geometry.dofmaps[0][cells]].mean(axis=1)
    places = manifolds.user_coordinates(mesh, centres.T)
    keys = problem.model_dump(
        include={"forward", "experiments", "prior", "unknowns", "noise", "data"}
    )
    needed = _limited(file, [keys, problem.output.model_dump(include={"functionals"})])
    for name in sorted({*needed, *_limited(file, problem.prior.trend)}):
        with file.blaming(f"grids.{name}"), failing_together(mesh.comm):
            gaps = places.T[np.isnan(file.grids[name](places)), : file.grids[name].dimension]
        count, total = (mesh.comm.allreduce(len(each)) for each in (gaps, centres))
        if count and name in needed:
            first = min(mesh.comm.allreduce(sorted(gaps.tolist())[:1]))
            others = f" ({count:,} of the mesh's {total:,} cells lack one)"
            with file.blaming(f"grids.{name}"):
                raise InputError(_no_value(file, name, first, others))
        if count:
            warnings.warn(
                f"grids.{name} has no value in {count / total:.1%} of the mesh's cells. There the "
                "pictures and integrals take its nearest value; mesh.outline can leave them out",
                ModelWarning,
                stacklevel=1,
            )


def is_mapped(file: ProblemFile, points: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For points of shape (count, dimension), whether all the grids of the trend cover them."""
    values = [file.grids[name](points.T) for name in _limited(file, file.problem.prior.trend)]
    return ~np.isnan([np.zeros(len(points)), *values]).any(axis=0)


def grid_layout(file: ProblemFile, tagged: TaggedMesh) -> GridLayout | None:
    """The cells of any grids that `output.grid` asks for, without any padding. Collective.

    Their reference system is that of the files that have been read so far.
    """
    if not (output := file.problem.output).grid:
        return None
    size = file.grids[output.grid_size] if isinstance(output.grid_size, str) else output.grid_size
    with file.blaming("output.grid"):
        return GridLayout(
            tagged.mesh, f".{output.grid}", size, _common_crs(file), _domain(file, tagged)
        )


def is_finer_than_mesh(file: ProblemFile) -> bool:
    """Whether `output.grid` maps a steady field that the mesh cannot hold.

    Such are the mesh-free process, and a trend that is made of grids.
    """
    problem = file.problem
    is_finer = problem.is_mesh_free or file.grids.keys() & _words(problem.prior.trend)
    return bool(problem.output.grid and is_finer and not problem.varies("u"))


def _domain(file: ProblemFile, tagged: TaggedMesh) -> NDArray[np.int32]:
    """This rank's cells, without any padding. Collective."""
    is_made = file.problem.mesh.outline or file.problem.mesh.is_around_points
    return tagged.cells_in("domain") if is_made else owned_cells(tagged.mesh)


def _limited(file: ProblemFile, keys: object) -> list[str]:
    """The grids that some keys' expressions use, and that may not be extended."""
    tables = file.problem.grids
    return [name for name in tables if name in _words(keys) and not tables[name].extend]


def _words(keys: object) -> set[str]:
    """The words in those of some nested values that are text, but not the names of files."""
    if isinstance(keys, dict):
        keys = [value for key, value in keys.items() if key not in _NOT_COEFFICIENTS]
    if isinstance(keys, list):
        return set().union(*map(_words, keys))
    return set(re.findall(r"\w+", keys)) if isinstance(keys, str) else set()


def _no_value(file: ProblemFile, name: str, point: Iterable[float], others: str) -> str:
    grid = file.grids[name]
    return (
        f"{grid.source.path} has no value at {place(point)}{others}; it reaches {grid.extent}. "
        "Check the coordinates, data.crs and mesh.outline; or, to take its nearest value, write "
        f'{name} = {{file = "{file.problem.grids[name].file}", extend = true}} in [grids]'
    )
