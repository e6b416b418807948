"""The files of grids: GeoTIFF and ESRI ASCII through rasterio, and NetCDF through xarray.

Nothing here is collective.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.io.crs import WGS84, crs_named, crs_of_grid_mapping, is_geographic, wkt_of
from bayes_fem.io.files import listed_names, reading
from bayes_fem.io.formats import NETCDF, RASTERS
from bayes_fem.linalg.matrix import Array

MAX_CELLS = 50_000_000

_LONGITUDE = re.compile(r"lon|long|longitude|degrees?_?e(ast)?")
# The names, standard names and units by which NetCDF files mark each axis.
_AXES = {
    "x": re.compile(rf"xc?|east(ing)?|projection_x_coordinate|{_LONGITUDE.pattern}"),
    "y": re.compile(r"yc?|lat(itude)?|north(ing)?|projection_y_coordinate|degrees?_?n(orth)?"),
    "z": re.compile(r"z"),
}
_CHOICES_SHOWN = 4
_NO_VALUE = -9999.0


@dataclass(frozen=True)
class GridFile:
    """One band or variable of a file.

    Attributes:
        name: What the file calls it.
        lines: The coordinates of the cells' centres along x, y and z, as far as it has those.
        values: With an axis for each of `lines`; scaled, and with NaN where there is no value.
        crs: The coordinate reference system, if the file states one.
        declares_missing: Whether the file says how it marks a cell without a value.
    """

    name: str
    lines: list[Array]
    values: Array
    crs: str | None
    declares_missing: bool


def load_raster(path: Path, choices: Sequence[str]) -> GridFile:
    """Read a band of a GeoTIFF or ESRI ASCII file. `choices` may hold its number or its name."""
    import rasterio

    driver = RASTERS[path.suffix.lower()]
    with (
        reading(path, f"a {'GeoTIFF' if driver == 'GTiff' else 'grid in ESRI ASCII'}", Exception),
        TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        rasterio.Env(AAIGRID_DATATYPE="Float64"),
        rasterio.open(_linked(path, Path(folder)), driver=driver) as file,
    ):
        if file.tags(ns="OVERVIEWS"):
            raise InputError(f"{path}: it links to another file; copy it with gdal_translate")
        cell, band = file.transform, _band(path, file, choices)
        if cell.is_identity:
            raise InputError(f"{path}: it is a picture without coordinates; georeference it")
        if cell.b or cell.d:
            raise InputError(f"{path}: the grid is rotated; turn it: gdalwarp {path.name} new.tif")
        _check_size(path, file.shape, f"gdal_translate -projwin W N E S {path.name} part.tif")
        masked = file.read(band + 1, masked=True)
        if (mask := path.with_name(f"{path.name}.msk")).is_file():
            with rasterio.open(_linked(mask, Path(folder)), driver="GTiff") as marks:
                masked[marks.read(min(band + 1, marks.count)) == 0] = np.ma.masked
        values = masked.astype(np.result_type(masked.dtype, np.float32), casting="safe")
        if (scale := file.scales[band], offset := file.offsets[band]) != (1, 0):
            values = scale * values.astype(float) + offset
        # GDAL gives the corner of the first cell, also for a file that states its centre.
        x, y = np.arange(file.width) + 0.5, np.arange(file.height) + 0.5
        return GridFile(
            file.descriptions[band] or f"band {band + 1}",
            [cell.c + cell.a * x, cell.f + cell.e * y],
            values.filled(np.nan).T,
            crs_named(file.crs.to_wkt()) if file.crs else None,
            file.nodatavals[band] is not None,
        )


def _linked(path: Path, folder: Path) -> Path:
    """A link to a raster beside its plain companions. GDAL opens any others with any driver."""
    link = folder / f"grid{path.suffix.lower()}"
    link.symlink_to(path.resolve())
    for suffix in ".prj", ".tfw", f"{path.suffix}.aux.xml":
        for part in filter(Path.is_file, map(path.with_suffix, [suffix, suffix.upper()])):
            link.with_suffix(suffix.lower()).write_bytes(part.read_bytes())
    return link


def _band(path: Path, file: Any, choices: Sequence[str]) -> int:
    """The index of the chosen band, or of the only one that is not a mask."""
    names = [name or str(number) for number, name in enumerate(file.descriptions, 1)]
    bands = [index for index, kind in enumerate(file.colorinterp) if kind.name != "alpha"]
    if choices:
        bands = [i for i, name in enumerate(names) if set(choices) <= {name, str(i + 1)}]
    if len(bands) != 1:
        cause = f"no band is {choices[0]!r}" if choices else "it has several bands"
        raise InputError(
            f'{path}: {cause}; choose one of {listed_names(names)}, as in "{path.name}#{names[0]}"'
        )
    return bands[0]


def _check_size(path: Path, shape: Sequence[int], command: str) -> None:
    if (count := math.prod(shape)) > MAX_CELLS:
        raise InputError(
            f"{path}: {count:,} cells exceed the limit of {MAX_CELLS:,}; cut out a part: {command}"
        )


def load_netcdf(path: Path, choices: Sequence[str]) -> GridFile:
    """Read a variable of a NetCDF file.

    Args:
        choices: Its name; entries such as "time=2020-07-01" for its other axes; and entries such
            as "x=easting" for axes that cannot be told by their names.
    """
    import netCDF4
    import xarray

    pairs = (each.partition("=") for each in choices)
    chosen = {(key.strip() if mark else ""): (text or key).strip() for key, mark, text in pairs}
    with (
        reading(path, "NetCDF", Exception),
        warnings.catch_warnings(action="ignore"),
        xarray.open_dataset(
            path.resolve(), engine="netcdf4", decode_coords="all", decode_timedelta=False
        ) as file,
    ):
        variable = _variable(path, file, chosen.pop("", None))
        axes = _axes(path, file, variable, chosen)
        for dimension in variable.dims:
            if dimension not in (each.dims[0] for each in axes):
                variable = _slice(path, variable, dimension, chosen.pop(dimension, None))
        if chosen:
            raise InputError(f"{path}: {variable.name!r} has no axis {min(chosen)!r} to choose on")
        _check_size(path, variable.shape, f"ncks -d NAME,LOW,HIGH {path.name} part.nc")
        values = variable.transpose(*(each.dims[0] for each in axes)).to_numpy()
        values = values.astype(np.result_type(values, np.float32), casting="safe")
        stored, limits = variable.encoding, variable.attrs
        # xarray leaves the cells that were never written, and those outside the valid range.
        low, high = limits.get("valid_range", [limits.get(f"valid_{x}") for x in ("min", "max")])
        packed = (values - stored.get("add_offset", 0)) / stored.get("scale_factor", 1)
        is_packed = stored["dtype"].kind in "iu" and np.asarray(low or high).dtype.kind in "iu"
        checked = packed.round() if is_packed else values
        values[checked < (-np.inf if low is None else low)] = np.nan
        values[checked > (np.inf if high is None else high)] = np.nan
        if "_FillValue" not in stored and stored["dtype"].itemsize > 1:
            unwritten = netCDF4.default_fillvals[stored["dtype"].str[1:]]
            values[packed.round() == np.array(unwritten, stored["dtype"])] = np.nan
        crs = _crs_of(file, variable, axes[0])
        lines = [_coordinates(each, crs) for each in axes]
        declares = any(
            np.isfinite(stored.get(x, np.nan)).any() for x in ("_FillValue", "missing_value")
        )
        return GridFile(str(variable.name), lines, values, crs, declares)


def _variable(path: Path, file: Any, name: str | None) -> Any:
    numeric = {key: x for key, x in file.data_vars.items() if x.dtype.kind in "fiub" and x.ndim}
    names = [key for key, each in numeric.items() if each.ndim > 1] or list(numeric)
    if name in numeric or (name is None and len(names) == 1):
        return file[name or names[0]]
    if not names:
        raise InputError(f"{path}: the file holds no grid")
    cause = "it has several variables" if name is None else f"no variable is {name!r}"
    raise InputError(
        f'{path}: {cause}; choose one of {listed_names(names)}, as in "{path.name}#{names[0]}"'
    )


def _marks(coordinate: Any) -> list[str]:
    given = [coordinate.attrs.get(key, "") for key in ("axis", "standard_name", "units")]
    return [str(each).lower() for each in (coordinate.name, *given)]


def _axes(path: Path, file: Any, variable: Any, chosen: dict[str, str]) -> list[Any]:
    """The coordinates along x, y and z. Entries of `chosen` that name one are taken out of it."""
    along = {
        k: file[k] for k, x in file.variables.items() if x.ndim == 1 and x.dims[0] in variable.dims
    }
    along.pop(variable.name, None)
    axes = {}
    for axis, pattern in _AXES.items():
        if chosen.get(axis) in along:
            axes[axis] = along[chosen.pop(axis)]
            continue
        # A pressure level is marked as the axis Z too, so only the name tells a third coordinate.
        marks = {k: _marks(x)[: 1 if axis == "z" else None] for k, x in along.items() if x.size > 1}
        found = [along[key] for key in marks if any(map(pattern.fullmatch, marks[key]))]
        if found and axis not in chosen:
            axes[axis] = found[0]
    is_rotated = any("grid_l" in mark for each in axes.values() for mark in _marks(each))
    count, free = len({each.dims for each in axes.values()}), variable.ndim - len(chosen)
    if is_rotated or list(axes) != list("xyz"[:count]) or count < (2 if free > 1 else 1):
        raise InputError(
            f"{path}: {variable.name!r} has the axes {listed_names(variable.dims)}, among which no "
            f'x and y with coordinates were found. Name them, as in "{path.name}#x=east,y=north"; '
            f"or, if the grid is curved, resample it: cdo remapbil,global_0.1 {path.name} new.nc"
        )
    return list(axes.values())


def _slice(path: Path, variable: Any, dimension: str, label: str | None) -> Any:
    """The variable at one place on an axis, given by its coordinate, or by its index if none."""
    labels = variable[dimension].to_numpy()
    texts = np.datetime_as_string(labels, "s") if labels.dtype.kind == "M" else labels.astype(str)
    if label is None:
        matches = np.arange(len(labels))
    elif labels.dtype.kind in "fiu":
        # NumPy compares with a Python number in the precision of the labels.
        matches = np.flatnonzero(labels == float(label))
    else:
        starts = np.char.startswith(np.char.replace(texts, " ", "T"), label.replace(" ", "T"))
        matches = np.flatnonzero(texts == label if label in texts else starts)
    if len(matches) != 1:
        known = texts[matches] if len(matches) else texts
        shown = [*known[:_CHOICES_SHOWN], *["...", known[-1]] * (len(known) > _CHOICES_SHOWN)]
        cause = f"has {len(matches)} grids along" if len(matches) else f"has none at {label} along"
        raise InputError(
            f"{path}: {variable.name!r} {cause} {dimension!r} ({', '.join(shown)}); choose one, "
            f'as in "{path.name}#{variable.name},{dimension}={known[0]}"'
        )
    return variable.isel({dimension: matches[0]})


def _crs_of(file: Any, variable: Any, x: Any) -> str | None:
    is_in_degrees = any(map(_LONGITUDE.fullmatch, _marks(x)))
    mapping = file.variables.get(variable.encoding.get("grid_mapping", "crs"))
    stated = {} if mapping is None else mapping.attrs
    for key in filter(stated.get, ("crs_wkt", "spatial_ref", "epsg_code")):
        crs = crs_named(f"EPSG:{stated[key]}" if str(stated[key]).isdigit() else stated[key])
        if is_geographic(crs) or not is_in_degrees:
            return crs
    if is_in_degrees:
        return WGS84
    return crs_of_grid_mapping(stated) if "grid_mapping_name" in stated else None


def _coordinates(axis: Any, crs: str | None) -> Array:
    """Weather models give kilometres along the axes of a projection that is in metres."""
    is_in_km = str(axis.attrs.get("units", "")).lower() in ("km", "kilometer", "kilometers")
    return np.asarray(axis, dtype=float) * (1000 if crs and is_in_km else 1)


def save_grids(
    path: Path, lines: Sequence[Array], values: Mapping[str, Array], crs: str | None
) -> None:
    """Write evenly spaced grids as the bands or the variables of a file.

    Args:
        lines: The rising coordinates of the cells' centres along each axis.
        values: For each name, an array with an axis for each of `lines`, and NaN for no value.
    """
    if path.suffix.lower() in NETCDF:
        return _save_netcdf(path, lines, values, crs)
    import rasterio

    (x, y), driver = lines, RASTERS[path.suffix.lower()]
    width, height = (np.ptp(each) / (len(each) - 1) for each in lines)
    corner = rasterio.Affine(width, 0, x[0] - width / 2, 0, -height, y[-1] + height / 2)
    is_text = driver == "AAIGrid"
    options = {"significant_digits": 10} if is_text else {"compress": "deflate"}
    nodata = _NO_VALUE if is_text else np.nan
    layout = len(x), len(y), len(values), crs and wkt_of(crs), corner, "float64", nodata
    with (
        rasterio.Env(GDAL_PAM_ENABLED=False),
        rasterio.open(path.resolve(), "w", driver, *layout, **options) as file,
    ):
        for band, (name, each) in enumerate(values.items(), 1):
            file.write(np.where(np.isnan(each), nodata, each).T[::-1], band)
            file.set_band_description(band, name)


def _save_netcdf(
    path: Path, lines: Sequence[Array], values: Mapping[str, Array], crs: str | None
) -> None:
    import xarray

    axes = {name: {"axis": name.upper()} for name in "xyz"[: len(lines)]}
    if is_geographic(crs):
        axes = {"lon": {"units": "degrees_east"}, "lat": {"units": "degrees_north"}}
    elif crs:
        for name in "xy":
            axes[name]["standard_name"] = f"projection_{name}_coordinate"
    marks = {"grid_mapping": "crs"} if crs else {}
    variables: dict[str, Any] = {k: (list(axes)[::-1], x.T, marks) for k, x in values.items()}
    if crs:
        variables["crs"] = (), 0, {"crs_wkt": wkt_of(crs)}
    coordinates = {k: (k, line, x) for (k, x), line in zip(axes.items(), lines, strict=True)}
    dataset = xarray.Dataset(variables, coordinates, {"Conventions": "CF-1.8"})
    encoding = {name: {"_FillValue": None} for name in axes}
    dataset.to_netcdf(path.resolve(), engine="netcdf4", encoding=encoding)
