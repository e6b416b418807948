"""Telling the kind of a file by its name, and what to do with one that is not read where it is."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Literal

from bayes_fem.errors import InputError

type Use = Literal["mesh", "table", "outline", "grid"]

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
GEOJSON = (".geojson", ".json")
FEATURES = (*GEOJSON, ".shp")
NETCDF = (".nc", ".nc4", ".cdf", ".netcdf")
# GDAL's driver for each kind of raster. Others, such as VRT, can fetch from the network.
RASTERS = {".tif": "GTiff", ".tiff": "GTiff", ".asc": "AAIGrid"}
GRIDS = (*RASTERS, *NETCDF)

_PYTHON = 'python -c "import pandas; pandas.read_{}({{name!r}}).to_csv({{stem!r}} + {!r})"'
_MESH_IT = "mesh it first: gmsh -3 {file} -o {out}.msh (or -2 for a plane or a surface)"
_FROM_GIS: dict[Use | None, str] = {
    None: "convert it: ogr2ogr -f GeoJSON {out}.geojson {file}",
    "mesh": "convert it, and give that as mesh.outline: ogr2ogr -f GeoJSON {out}.geojson {file}",
}
_FROM_OUTLINE: dict[Use | None, str] = {"mesh": "give it as mesh.outline"}
_TO_GEOTIFF: dict[Use | None, str] = {None: "convert it: gdal_translate {file} {out}.tif"}
# The suffixes of each format, its name, and the remedy for each use; that for None serves any.
_OTHERS: list[tuple[str, str, dict[Use | None, str]]] = [
    (".geo .geo_unrolled", "a gmsh script, which is never run here", {None: _MESH_IT}),
    (".step .stp", "a STEP geometry, not a mesh", {None: _MESH_IT}),
    (".iges .igs", "an IGES geometry, not a mesh", {None: _MESH_IT}),
    (".brep", "an OpenCASCADE geometry, not a mesh", {None: _MESH_IT}),
    (".unv", "an I-DEAS mesh", {None: "convert it: gmsh -0 {file} -o {out}.msh"}),
    (".cdb", "an ANSYS archive", {None: "export the mesh as Abaqus .inp or Nastran .bdf"}),
    (".mph .mphtxt .mphbin", "a COMSOL file", {None: "export the mesh as Nastran .nas"}),
    (".cae .odb", "an Abaqus database", {None: "write its input file, .inp, and give that"}),
    (".h5 .hdf5", "an HDF5 file", {"mesh": "give the .xdmf file that describes it", **_TO_GEOTIFF}),
    (".shp", "a shapefile", _FROM_OUTLINE),
    (".shx .dbf .prj", "a part of a shapefile", {None: "give {out}.shp"}),
    (".geojson .json", "GeoJSON", _FROM_OUTLINE),
    (".gpkg", "a GeoPackage", _FROM_GIS | {"grid": _TO_GEOTIFF[None]}),
    (".kml .kmz", "a KML file", _FROM_GIS),
    (".gml .fgb .gpx .mif", "a GIS file", _FROM_GIS),
    (".dxf", "a DXF drawing", _FROM_GIS),
    (".vrt", "a virtual raster, whose links are never followed here", _TO_GEOTIFF),
    (".img .adf .bil .flt .grd .hgt .jp2 .sdat .rst", "a raster of another format", _TO_GEOTIFF),
    (".grib .grb .grib2", "a GRIB file", {None: "convert it: cdo -f nc copy {file} {out}.nc"}),
    (".parquet", "a Parquet table", {None: "convert it: " + _PYTHON.format("parquet", ".csv")}),
    (".dta", "a Stata table", {None: "convert it: " + _PYTHON.format("stata", ".csv")}),
    (".rds .rda .rdata", "an R data file", {None: "save the table from R with write.csv"}),
    (".mat", "a MATLAB file", {None: "save the table from MATLAB with writetable"}),
    (".npy .npz", "a NumPy array", {None: 'save it with numpy.savetxt(..., header="x y value")'}),
    (".zip", "a ZIP archive", {None: "unpack it: unzip {file}"}),
    (".gz", "compressed", {None: "unpack it: gunzip -k {file}"}),
]  # fmt: skip


def split_choice(path: Path) -> tuple[Path, str | None]:
    """Split a name such as wells.xlsx#2019 into the file and the part of it that is chosen."""
    name, mark, choice = path.name.partition("#")
    while mark and Path(name).suffix.lower() not in (*WORKBOOKS, *GRIDS):
        more, mark, choice = choice.partition("#")
        name += f"#{more}"
    return (path.with_name(name), choice) if mark and not path.exists() else (path, None)


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case, such as ".xlsx" for Wells.XLSX#2019."""
    return split_choice(path)[0].suffix.lower()


def is_grid(path: Path) -> bool:
    """Return whether a file is a raster or NetCDF. A table may end in .asc too."""
    if (suffix := suffix_of(path)) != ".asc":
        return suffix in GRIDS
    with suppress(OSError), split_choice(path)[0].open("rb") as file:
        return b"ncols" in file.read(500).lower()
    return False


def refuse_other_formats(path: Path, use: Use) -> None:
    """Raise an `InputError` with the way to convert a file, if its format is known but not read."""
    names = {"name": path.name, "stem": path.stem}
    for suffixes, kind, remedies in _OTHERS:
        if path.suffix.lower() in suffixes.split():
            remedy = remedies.get(use) or remedies.get(None) or f"it is not read as a {use}"
            filled = remedy.format(file=shlex.quote(path.name), out=shlex.quote(path.stem), **names)
            raise InputError(f"{path}: this is {kind}; {filled}")
