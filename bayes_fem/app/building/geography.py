"""Whether a problem file is on the globe, and that its lengths are then meant in km."""

from collections.abc import Mapping

import numpy as np

from bayes_fem.app.problem_file.keys import ProblemSpec, StudySpec
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError
from bayes_fem.fem.globe import Globe
from bayes_fem.io.fields import is_table
from bayes_fem.io.formats import is_grid
from bayes_fem.io.grids import load_grid
from bayes_fem.io.outlines import outline_table
from bayes_fem.io.tables import select_points
from bayes_fem.io.tabular.columns import Columns, headings_in
from bayes_fem.io.tabular.delimited import Table, table_of
from bayes_fem.io.tabular.geographic import are_geographic
from bayes_fem.io.tabular.places import Places

_CELLS_SEEN = 5000


def globe_for(file: ProblemFile) -> Globe | None:
    """The globe for the first table of a file that has longitude and latitude; else None.

    Not collective: call it on rank 0.

    Raises:
        InputError: If lengths in the file could be meant in degrees as well as in km.
    """
    problem, data = file.problem, file.problem.data
    if isinstance(problem, StudySpec) and data.globe:
        with file.blaming("data.globe"):
            raise InputError("the globe is for solve and design, and this command has none")
    if data.plane or isinstance(problem, StudySpec) or (first := _first_table(file)) is None:
        return None
    key, table, columns = first
    with file.blaming(key):
        is_flat = "z" not in data.columns.named
        if not (data.globe or (is_flat and are_geographic(Columns(table, data.missing), columns))):
            return None
        found = select_points(table, 2, columns, values=False, missing=data.missing, globe=Globe())
    if data.crs:
        with file.blaming("data.crs"):
            raise InputError(
                f"{table.path} has longitude and latitude, so the problem is on the globe and "
                "other files are converted to degrees; leave this key out"
            )
    if is_in_doubt(file) and (keys := _keys_with_lengths(problem)):
        with file.blaming(keys[0]):
            raise InputError(
                f"its unit is in doubt, since x and y in {table.path} are degrees, which are not "
                "lengths. Set data.globe = true to solve on the globe, with all lengths in km; or "
                "data.plane = true to take the degrees as plane coordinates, and lengths in degrees"
            )
    # Programs write (0, 0) where they have no position.
    has_position = found.points.any(axis=1)
    places = found.points[has_position | (not np.any(has_position))]
    return Globe.around(places, reach=90) if problem.mesh.outline else Globe.around(places)


def is_in_doubt(file: ProblemFile) -> bool:
    """Whether a file on the globe gives its degrees as x and y, and so could mean a plane.

    Not collective: call it on rank 0.
    """
    if file.problem.data.globe or (first := _first_table(file)) is None:
        return False
    _, table, columns = first
    return all(axis in columns or axis in table for axis in "xy")


def _first_table(file: ProblemFile) -> tuple[str, Table, Mapping[str, str]] | None:
    """The key, the contents and the user's columns for x and y of the table that sets the place."""
    data, mesh = file.problem.data, file.problem.mesh
    tables = [
        (data.key_of(name), each.file_name, each.columns.named)
        for name, each in data.sets.items()
        if each.kind in ("sensors", "gradients")
        or (each.field and is_table(file.locate(each.field)))
        or (each.field and is_grid(file.locate(each.field)) and not mesh.outline)
    ]
    for key, name, named in [*tables, ("mesh", mesh.outline, data.columns.named)]:
        if not name:
            continue
        with file.blaming(key):
            table = _places_in(file, key, name)
        columns = {axis: text for axis, text in named.items() if axis in ("x", "y")}
        if key == "mesh":
            columns = {axis: text for axis, text in columns.items() if headings_in(table, text)}
            columns |= mesh.columns.named if mesh.columns else {}
        return key, table, columns
    return None


def _places_in(file: ProblemFile, key: str, name: str) -> Table:
    """The table of an outline or of data; for a field on a grid, that of some of its cells."""
    data, path = file.problem.data, file.locate(name)
    if key == "mesh":
        return outline_table(path, data.crs)
    for each in data.sets.values():
        if each.field == name and is_grid(path):
            grid = load_grid(path, data.crs, each.missing, each.field_name or each.columns.value)
            return table_of(path, Places(grid.cells(_CELLS_SEEN)[0], grid.source.crs, {}))
    return file.table(name)


def _keys_with_lengths(problem: ProblemSpec) -> list[str]:
    """The keys whose meaning depends on the unit of length, or on a degree east being one north."""
    prior, output = problem.prior, problem.output
    depends = {
        "prior.range": prior.range not in (None, FIT),
        "prior.anisotropy": isinstance(prior.anisotropy, list),
        "prior.tau": not prior.is_matern,
        "forward": problem.forward,
        "data": any(each.correlation_length for each in problem.data.named.values()),
        "mesh.size": problem.mesh.size,
        "mesh.padding": problem.mesh.padding,
        "noise.correlation_length": problem.noise.correlation_length,
        "noise.n": any(each.kind != "sensors" for each in problem.data.sets.values()),
        "output.functionals": output.functionals,
        "output.compute": {"trace", "spc"} & set(output.compute),
    }
    return [key for key, is_given in depends.items() if is_given]
