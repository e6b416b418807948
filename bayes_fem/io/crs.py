"""Coordinate reference systems, as text such as "EPSG:28992". Nothing here is collective."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array

WGS84 = "EPSG:4326"

_CODE = re.compile(r"(EPSG|ESRI)\W+(?:[\d.]+\W)?(\d+)", re.IGNORECASE)


@lru_cache
def crs_named(text: str) -> str | None:
    """Return the short name of a system given by a code, WKT or PROJ; None if it is not on Earth.

    Raises:
        InputError: If the text describes no system.
    """
    crs = _parsed(text)
    if not (crs.is_geographic or crs.is_projected):
        return None
    return ":".join(code) if (code := crs.to_authority()) else wkt_of(text)


def crs_of_grid_mapping(attributes: Mapping[str, Any]) -> str | None:
    """Return the system that a NetCDF file describes by its parameters, as `crs_named` does."""
    from pyproj import CRS

    return crs_named(CRS.from_cf(dict(attributes)).to_wkt())


def is_geographic(crs: str | None) -> bool:
    """Return whether a system's coordinates are longitude and latitude."""
    return crs is not None and bool(_parsed(crs).is_geographic)


def require_lengths(path: Path, crs: str | None) -> None:
    """Refuse a file whose system is in degrees, for a problem that is not on the globe."""
    if is_geographic(crs):
        raise InputError(
            f"{path} is in degrees of longitude and latitude, which are not lengths. If your other "
            'coordinates are projected, name their system, as in data.crs = "EPSG:32633", and the '
            "file is converted to it. If they are degrees too, set data.globe = true"
        )


def are_alike(first: str, second: str) -> bool:
    """Return whether two names are those of one system."""
    return first == second or bool(_parsed(first).equals(_parsed(second), ignore_axis_order=True))


def described(crs: str) -> str:
    """Return a system's code, or else the name in its WKT, for a message."""
    return found[1] if (found := re.search(r'\["(.*?)"', crs)) else crs


def transformed(points: Array, source: str | None, target: str | None) -> Array:
    """Convert points of shape (count, 2) between systems; they stay as they are if one is None.

    Raises:
        InputError: If the target has no coordinates for a point.
    """
    if source is None or target is None or not len(points) or are_alike(source, target):
        return points
    if WGS84 not in (source, target) and (_lacks_datum(source) or _lacks_datum(target)):
        # PROJ would leave out the shift of the other system's datum too.
        return transformed(transformed(points, source, WGS84), WGS84, target)
    import pyproj

    # conda sets PROJ_NETWORK=ON, under which PROJ downloads the grids that a system names.
    was_enabled = pyproj.network.is_network_enabled()
    pyproj.network.set_network_enabled(False)
    try:
        return np.transpose(_transformer(source, target).transform(*points.T, errcheck=True))
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"coordinates cannot be converted from {described(source)} to {described(target)}: "
            f"{error}"
        ) from None
    finally:
        pyproj.network.set_network_enabled(was_enabled)


def _lacks_datum(crs: str) -> bool:
    return bool(re.match("unknown|undefined|not specified", _parsed(crs).datum.name, re.IGNORECASE))


@lru_cache
def _transformer(source: str, target: str) -> Any:
    from pyproj import Transformer

    return Transformer.from_crs(_parsed(source), _parsed(target), always_xy=True)


def wkt_of(crs: str) -> str:
    """Return a system in WKT."""
    return str(_parsed(crs).to_wkt())


@lru_cache
def _parsed(text: str) -> Any:
    """PROJ's own guess would take any word for the name of some system."""
    from pyproj import CRS
    from pyproj.exceptions import ProjError

    text = text.strip()
    with suppress(ProjError):
        if text.upper().endswith("CRS84"):
            return CRS.from_epsg(4326)
        if text.endswith("]"):
            return CRS.from_wkt(text)
        if text.startswith("+proj"):
            return CRS.from_proj4(text)
        if found := _CODE.search(text):
            return CRS.from_authority(found[1].upper(), found[2])
    raise InputError(f'{text!r:.60} is no coordinate reference system, such as "EPSG:32633"')
