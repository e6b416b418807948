"""Coordinate reference systems, as text such as "EPSG:28992". Nothing here is collective."""

import ctypes
import re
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
    return str(crs.to_string()) if crs.is_geographic or crs.is_projected else None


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
    return first == second or bool(_parsed(first) == _parsed(second))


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
    import rasterio.warp

    # conda sets PROJ_NETWORK=ON, under which PROJ downloads the grids that a system names.
    gdal = ctypes.CDLL(rasterio._base.__file__)
    was_enabled = gdal.OSRGetPROJEnableNetwork()
    gdal.OSRSetPROJEnableNetwork(0)
    try:
        return np.transpose(rasterio.warp.transform(_parsed(source), _parsed(target), *points.T))
    # rasterio does not export the classes of GDAL's errors.
    except Exception as error:
        raise InputError(
            f"coordinates cannot be converted from {described(source)} to {described(target)}: "
            f"{error}"
        ) from None
    finally:
        gdal.OSRSetPROJEnableNetwork(was_enabled)


def wkt_of(crs: str) -> str:
    """Return a system in WKT."""
    return str(_parsed(crs).to_wkt())


@lru_cache
def _parsed(text: str) -> Any:
    """rasterio's own `from_user_input` would also open a file or an address that the text names."""
    import rasterio
    from rasterio.crs import CRS

    text = text.strip()
    try:
        with rasterio.Env():
            if text.upper().endswith("CRS84"):
                return CRS.from_epsg(4326)
            if text.endswith("]"):
                return CRS.from_wkt(text)
            if text.startswith("+proj"):
                return CRS.from_proj4(text)
            if found := _CODE.search(text):
                return CRS.from_authority(found[1].upper(), found[2])
    except ValueError:
        pass
    raise InputError(f'{text!r:.60} is no coordinate reference system, such as "EPSG:32633"')
