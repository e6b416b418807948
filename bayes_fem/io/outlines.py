"""Outlines from GeoJSON, shapefiles and tables, as rings of vertices."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.io.crs import crs_named, transformed
from bayes_fem.io.features import load_features
from bayes_fem.io.files import reading
from bayes_fem.io.formats import FEATURES, refuse_other_formats
from bayes_fem.io.polygons import TOUCHING, Ring
from bayes_fem.io.tables import PointTable, select_points
from bayes_fem.io.tabular.delimited import Table, load_table, table_of
from bayes_fem.io.tabular.places import Places
from bayes_fem.parallel import on_root

_PART = re.compile(
    r"(part|ring|poly|polygon|piece|hole|island|shape|feature|group)[ _]?(id|no|index)?|"
    r"f?id|l[123]",
    re.IGNORECASE,
)


def read_outline(
    path: str | Path,
    comm: MPI.Comm = MPI.COMM_WORLD,
    columns: Mapping[str, str] | None = None,
    *,
    crs: str | None = None,
) -> list[Ring]:
    """Read the polygons in a GeoJSON file, a shapefile or a table of vertices. Collective.

    Args:
        columns: For a table, the headings or expressions of x and y.
        crs: The system, such as "EPSG:32633", to which a file that states its own is converted.

    Returns:
        The vertices of each part and each hole, of shape (count, 2), as `mesh_outline` takes them.
        Longitudes and latitudes stay degrees, as `outline_on_globe` takes them.
    """

    def read() -> list[Ring]:
        table = outline_table(Path(path), crs and crs_named(crs))
        return rings_in(select_vertices(table, columns or {}, plane=True))

    return on_root(comm, read)


def outline_table(path: Path, crs: str | None) -> Table:
    """Read an outline's file as a table of vertices, converted to the system `crs` if one is given.

    Polygons that share a border or overlap are merged. Not collective.
    """
    if path.suffix.lower() not in FEATURES:
        with reading(path, "an outline"):
            refuse_other_formats(path, "outline")
        return load_table(path)
    import shapely

    features = load_features(path)
    with reading(path, "an outline", shapely.errors.ShapelyError):
        rings = shapely.get_rings(shapely.get_parts(_region(path, features.shapes)))
    # Neighbours whose common border is drawn twice leave slivers between them.
    widths = shapely.area(shapely.polygons(rings)) / shapely.length(rings)
    is_sliver = widths < TOUCHING * np.ptp(shapely.get_coordinates(rings), axis=0).max()
    points, numbers = shapely.get_coordinates(
        rings[~is_sliver | is_sliver.all()], return_index=True
    )
    # Programs also write lengths to GeoJSON, so the tables decide if the problem has no system.
    own = features.likely_crs if crs else features.crs
    return table_of(
        path, Places(transformed(points, own, crs), own and (crs or own), {"ring": numbers})
    )


def select_vertices(table: Table, columns: Mapping[str, str], **options: Any) -> PointTable:
    """Take an outline's vertices from a table. The `options` are those of `select_points`.

    Raises:
        InputError: If a row lacks a coordinate, unless it stands between rings, as R writes them.
    """
    vertices = select_points(table, 2, columns, values=False, **options)
    starts = [0, *_starts(vertices), len(vertices.points)]
    for reason, lines in vertices.source.skipped.items():
        for line in lines:
            if reason.remedy or np.searchsorted(vertices.rows, line) not in starts:
                remedy = reason.remedy or "end each ring with its first vertex, if it parts two"
                raise InputError(
                    f"{table.path}, line {line}: a vertex is missing, as the row has "
                    f"{reason.what}; {remedy}"
                )
    return replace(vertices, source=replace(vertices.source, skipped={}))


def rings_in(vertices: PointTable) -> list[Ring]:
    """Split a table's vertices into rings, each of shape (count, 2)."""
    return np.split(vertices.points, _starts(vertices))


def _starts(vertices: PointTable) -> list[int]:
    """The rows at which further rings start: where a column of parts changes, or one has closed."""
    points, marked = vertices.points, set()
    for heading in filter(_PART.fullmatch, vertices.source.unused):
        parts = np.array(vertices.table.text(heading))
        changes = np.flatnonzero(parts[1:] != parts[:-1]) + 1
        if np.diff([0, *changes, len(parts)]).min() >= 3:
            marked.update(changes.tolist())
    starts, rows = [0], points.tolist()
    for index in range(1, len(rows) - 2):
        first = rows[starts[-1]]
        has_closed = index - starts[-1] > 3 and rows[index - 1] == first and rows[index] != first
        if index in marked or has_closed:
            starts.append(index)
    return starts[1:]


def _region(path: Path, shapes: Any) -> Any:
    """The area that a file's polygons cover; without any, that which its lines enclose."""
    import shapely

    parts = shapely.force_2d(shapely.get_parts(shapely.get_parts(shapes)))
    parts = parts[~shapely.is_empty(parts)]
    polygons, lines = (parts[shapely.get_dimensions(parts) == dim] for dim in (2, 1))
    for each in polygons[~shapely.is_valid(polygons)]:
        raise InputError(
            f"{path}: a polygon is not valid ({shapely.is_valid_reason(each)}); mend it, for "
            f"example by: ogr2ogr -makevalid valid{path.suffix} {path.name}"
        )
    region = shapely.union_all(polygons if len(polygons) else lines)
    region = region if len(polygons) else shapely.build_area(region)
    if region.is_empty:
        raise InputError(f"{path}: it holds no polygon, and no lines that enclose an area")
    return region
