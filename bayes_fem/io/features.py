"""The features of a GeoJSON file or a shapefile. Nothing here is collective."""

import json
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.crs import WGS84, crs_named
from bayes_fem.io.files import reading
from bayes_fem.io.formats import GEOJSON

_SHAPEFILE_START = b"\0\0\x27\x0a"


@dataclass(frozen=True)
class Features:
    """The geometries of a file, and what it says about each.

    Attributes:
        shapes: A Shapely geometry or None for each feature.
        attributes: For each name, an entry for each feature.
        crs: The coordinate reference system, if the file states one.
        is_geojson: Whether it is GeoJSON.
    """

    shapes: NDArray[np.object_]
    attributes: dict[str, NDArray]
    crs: str | None
    is_geojson: bool

    @property
    def likely_crs(self) -> str | None:
        """The stated system; or degrees, as GeoJSON should have, if its numbers can be those."""
        import shapely

        could_be_degrees = (np.abs(shapely.get_coordinates(self.shapes)) <= [180, 90]).all()
        return self.crs or (WGS84 if self.is_geojson and could_be_degrees else None)


def load_features(path: Path) -> Features:
    """Read a GeoJSON file or a shapefile, as its suffix says."""
    is_geojson = path.suffix.lower() in GEOJSON
    # The libraries have an exception of their own for each kind of fault.
    with reading(path, "GeoJSON" if is_geojson else "a shapefile", Exception):
        shapes, attributes, crs = _geojson(path) if is_geojson else _shapefile(path)
        return Features(np.array(shapes, object), attributes, crs and crs_named(crs), is_geojson)


def _geojson(path: Path) -> tuple[Any, dict[str, NDArray], str | None]:
    """GDAL's driver is not used, since it would fetch a system that is given as a link."""
    from shapely.geometry import shape

    document = json.loads(path.read_bytes())
    if not isinstance(document, dict) or "type" not in document:
        raise InputError(f"{path}: this is JSON, but not GeoJSON; save a table as CSV")
    features = document.get("features", [document])
    geometries = (each.get("geometry", each) for each in features)
    rows = [each.get("properties") or {} for each in features]
    names = dict.fromkeys(name for row in rows for name in row)
    attributes = {name: np.fromiter((row.get(name) for row in rows), object) for name in names}
    named = (document.get("crs") or {}).get("properties", {})
    return [shape(each) if each else None for each in geometries], attributes, named.get("name")


def _shapefile(path: Path) -> tuple[Any, dict[str, NDArray], str | None]:
    """The index is made anew in a copy, since it is often lost."""
    import pyogrio
    import shapely

    with path.open("rb") as file:
        # GDAL chooses its driver by the content, and some drivers follow links.
        if file.read(4) != _SHAPEFILE_START:
            raise InputError(f"{path}: not a shapefile")
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for suffix in ".dbf", ".prj", ".cpg":
            for part in filter(Path.is_file, map(path.with_suffix, [suffix, suffix.upper()])):
                shutil.copyfile(part, Path(folder, f"features{suffix}"))
        shutil.copyfile(path, copy := Path(folder, "features.shp"))
        before = {"SHAPE_RESTORE_SHX": pyogrio.get_gdal_config_option("SHAPE_RESTORE_SHX")}
        pyogrio.set_gdal_config_options({"SHAPE_RESTORE_SHX": True})
        try:
            meta, _, geometries, columns = pyogrio.raw.read(copy)
        finally:
            pyogrio.set_gdal_config_options(before)
    attributes = dict(zip(meta["fields"], columns, strict=True))
    return shapely.from_wkb(geometries), attributes, meta["crs"]
