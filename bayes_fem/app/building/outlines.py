"""The outline and holes that a problem file names, and the mesh that fills them. Collective."""

from collections.abc import Mapping

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.app.building import georeference
from bayes_fem.app.building.geography import globe_for
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.globe import Globe
from bayes_fem.io.crs import require_lengths
from bayes_fem.io.files import place
from bayes_fem.io.geography import outline_on_globe, ring_on_chart
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.meshing import mesh_outline
from bayes_fem.io.outlines import outline_table, rings_in, select_vertices
from bayes_fem.io.polygons import Ring, holds_any
from bayes_fem.io.tables import PointTable
from bayes_fem.io.tabular.columns import headings_in
from bayes_fem.io.tabular.delimited import Table
from bayes_fem.parallel import on_root

# One choice of columns is clearly right if its outline overlaps the sensors this many times better.
_CLEARLY_BETTER = 100
# Sensors that span less than this share of the outline are probably in other units.
_LEAST_SPAN = 0.005


def filled_outline(
    file: ProblemFile,
    comm: MPI.Comm,
    size: float,
    padding: float,
    anisotropy: NDArray | None = None,
) -> TaggedMesh:
    """Mesh the file's outline, less its holes, with triangles. Collective.

    `size` is the length of their edges, and `padding` the width of a layer of cells around the
    outline. An `anisotropy` stretches both.
    """
    table = file.problem.mesh
    outline = read_outline(file, comm)
    holes = []
    for number, name in enumerate(table.holes or [], 1):
        with file.blaming("mesh"):
            text = _table(file, name, comm, outline.globe)
            hole = _polygon(file, text, _usable(text, outline.roles), outline.globe)
        georeference.record(file, f"mesh.holes.{number}", hole.source, bool(outline.globe))
        holes += rings_in(hole)
    with file.blaming(f"mesh: {', '.join([table.outline or '', *(table.holes or [])])}"):
        arguments = rings_in(outline), size, comm, holes, padding, anisotropy
        if outline.globe:
            return outline_on_globe(*arguments, outline.globe)
        return mesh_outline(*arguments)


def ring_of(outline: PointTable) -> Ring:
    """All the vertices of an outline as lengths: on the globe, those of its rings on the chart."""
    return np.vstack(_charted(outline))


def _charted(outline: PointTable) -> list[Ring]:
    return [ring_on_chart(outline.globe, x) if outline.globe else x for x in rings_in(outline)]


def _table(file: ProblemFile, name: str, comm: MPI.Comm, globe: Globe | None) -> Table:
    crs = georeference.target_crs(file, bool(globe))
    table = on_root(comm, lambda: outline_table(file.locate(name), crs))
    if not (globe or file.problem.data.plane):
        require_lengths(table.path, table.crs)
    return table


def read_outline(file: ProblemFile, comm: MPI.Comm) -> PointTable:
    """Read the vertices of `mesh.outline`. Collective.

    The columns are those of `mesh.columns`, or else those of `data.columns` if the table has them.
    A table that has x and y as well may have been converted already, so that a formula such as x =
    "x/1000" should not apply. Then both interpretations are tried, and the one that overlaps the
    sensors better is taken.
    """
    mesh, data = file.problem.mesh, file.problem.data
    globe = on_root(comm, lambda: globe_for(file))
    with file.blaming("mesh"):
        table = _table(file, mesh.outline or "", comm, globe)
        inherited = _usable(table, data.columns.named)
        if mesh.columns or not (inherited and "x" in table and "y" in table):
            choices = [inherited | (mesh.columns.named if mesh.columns else {})]
        else:
            choices = [{}, inherited] if data.sensors else [{}]
        polygons = _polygons(file, table, choices, globe)
    outline = polygons[0]
    if not np.array_equal(outline.points, polygons[-1].points):
        outline = _over_sensors(polygons, PointInputs(file, comm, 2).sensors.points)
    outline.source.warn()
    georeference.record(file, "mesh.outline", outline.source, bool(globe))
    return outline


def mismatch(outline: PointTable, sensors: NDArray[np.float64]) -> str | None:
    """Return a message if the outline holds none of the sensors or dwarfs them, and else None.

    `sensors` has the shape (count, 2).
    """
    ring, path, globe = ring_of(outline), outline.table.path, outline.globe
    charted = globe.chart(globe.positions(sensors)) if globe else sensors
    if not holds_any(_charted(outline), charted):
        cause = f"no sensor lies inside the outline {path}"
    elif 0 < np.ptp(charted, axis=0).max() < _LEAST_SPAN * np.ptp(ring, axis=0).max():
        cause = f"the sensors cover only a speck of the outline {path}"
    else:
        return None
    spans = [
        f"{place(each.min(axis=0))} to {place(each.max(axis=0))}"
        for each in (outline.points, sensors)
    ]
    return (
        f"{cause}: it reaches from {spans[0]}, and the sensors from {spans[1]}. "
        "If x and y are swapped or the units differ, mend that with mesh.columns; if the outline "
        "is in another reference system than the sensors, name theirs in data.crs"
    )


def _usable(table: Table, roles: Mapping[str, str]) -> dict[str, str]:
    """Those of the roles x and y for which the table has the columns."""
    return {axis: roles[axis] for axis in "xy" if axis in roles and headings_in(table, roles[axis])}


def _polygons(
    file: ProblemFile, table: Table, choices: list[dict[str, str]], globe: Globe | None
) -> list[PointTable]:
    """The polygon for each choice of columns that gives one; the first failure if none does."""
    polygons, failures = [], []
    for columns in choices:
        try:
            polygons.append(_polygon(file, table, columns, globe))
        except InputError as failure:
            failures.append(failure)
    if not polygons:
        raise failures[0]
    return polygons


def _polygon(
    file: ProblemFile, table: Table, columns: Mapping[str, str], globe: Globe | None
) -> PointTable:
    data = file.problem.data
    return select_vertices(table, columns, missing=data.missing, plane=data.plane, globe=globe)


def _over_sensors(polygons: list[PointTable], sensors: NDArray[np.float64]) -> PointTable:
    """Return the polygon that overlaps the sensors better, with a warning if both could do."""
    best, other = sorted(polygons, key=lambda each: -_overlap(each.points, sensors))
    is_clear = _overlap(best.points, sensors) > _CLEARLY_BETTER * _overlap(other.points, sensors)
    if is_clear or not holds_any(rings_in(other), sensors):
        return best
    taken, rival = (
        "{" + ", ".join(f'{axis} = "{text}"' for axis, text in each.roles.items()) + "}"
        for each in (best, other)
    )
    return best.with_caveats(
        f"{best.table.path}: the outline is read as {taken}, which fits the sensors best, "
        f"though {rival} would hold some too; say which is meant in mesh.columns"
    )


def _overlap(ring: Ring, sensors: NDArray[np.float64]) -> float:
    """The area that their bounding boxes share, as a part of the area that they cover."""
    # The margin gives an area to sensors on a line, or at one place.
    margin = np.ptp(sensors, axis=0).max() / 20 or np.ptp(ring, axis=0).max() / 20
    lows = np.array([ring.min(axis=0), sensors.min(axis=0) - margin])
    highs = np.array([ring.max(axis=0), sensors.max(axis=0) + margin])
    shared = np.maximum(highs.min(axis=0) - lows.max(axis=0), 0).prod()
    return float(shared and shared / ((highs - lows).prod(axis=1).sum() - shared))
