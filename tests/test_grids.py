"""Grids as data, covariates, coefficients and results. Planes are interpolated exactly."""

import http.server
import json
import threading
from contextlib import suppress

import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import xarray
from dolfinx import fem
from mpi4py import MPI
from problem_files import SOLVE, solved, write, write_csv, write_problem

from bayes_fem.app.cli import main
from bayes_fem.errors import InputError
from bayes_fem.io.fields import read_field
from bayes_fem.io.grid_output import write_grid
from bayes_fem.io.grids import read_grid
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.outlines import read_outline
from bayes_fem.io.tables import read_points
from bayes_fem.parallel import on_root

WORLD, SELF = MPI.COMM_WORLD, MPI.COMM_SELF
# The centres of 5 by 4 cells of size 10, from the corner (100, 200). Rows run from the north.
X, Y = 105.0 + 10 * np.arange(5), 235.0 - 10 * np.arange(4)
CLASSES = '\ntrend = ["1", "use"]'
INSIDE = np.array([[107.0, 131, 144], [232, 206, 219]])


def plane(x):
    return x[0] + 3 * x[1]


ROWS = plane(np.meshgrid(X, Y))


def write_tif(path, bands, crs=None, corner=(10, 0, 100, 0, -10, 240), nodata=None, **members):
    def save():
        count, height, width = np.shape(bands)
        layout = width, height, count, crs, rasterio.Affine(*corner), np.array(bands).dtype, nodata
        with rasterio.open(path, "w", "GTiff", *layout) as file:
            file.write(np.array(bands))
            for name, value in members.items():
                setattr(file, name, value)

    on_root(WORLD, save)
    return path


def test_a_mask_beside_a_geotiff_marks_cells_without_a_value(tmp_path):
    path = write_tif(tmp_path / "a.tif", [ROWS * (X < 130)])
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
        file.write_mask(file.read(1) > 0)
    assert (tmp_path / "a.tif.msk").exists()
    expected = [plane(INSIDE)[0], np.nan]
    assert read_grid(path, SELF)(INSIDE[:, ::2]) == pytest.approx(expected, nan_ok=True)


def test_a_projection_that_netcdf_states_by_its_parameters(tmp_path):
    mapping = {"grid_mapping_name": "lambert_azimuthal_equal_area"}
    mapping |= {"longitude_of_projection_origin": 10.0, "latitude_of_projection_origin": 52.0}
    mapping |= {"false_easting": 131.0, "false_northing": 206.0}
    variables = {"k": (("y", "x"), ROWS, {"grid_mapping": "laea"}), "laea": ((), 0, mapping)}
    xarray.Dataset(variables, {"x": X, "y": Y}).to_netcdf(tmp_path / "a.nc")
    grid = read_grid(tmp_path / "a.nc", SELF, crs="EPSG:4326")
    assert grid([[10.0], [52.0]]) == pytest.approx([plane([131, 206])])
    # No datum is named, and the Dutch one is about 100 m from WGS 84.
    dutch = pyproj.Transformer.from_crs(4326, 28992, always_xy=True).transform([6.0], [52.0])
    mapping |= {"longitude_of_projection_origin": 6.0, "earth_radius": 6_371_000.0}
    xarray.Dataset(variables, {"x": X, "y": Y}).to_netcdf(tmp_path / "b.nc")
    grid = read_grid(tmp_path / "b.nc", SELF, crs="EPSG:28992")
    assert grid(dutch) == pytest.approx([plane([131, 206])], abs=0.1)


def test_geotiff_with_scale_offset_nodata_and_bands(tmp_path):
    packed = (2 * (ROWS - 700)).astype(np.int16)
    packed[:2, 3:] = -7
    options = {"scales": [1, 0.5], "offsets": [0, 700], "descriptions": ["red", "height"]}
    path = write_tif(tmp_path / "a.tif", [0 * packed, packed], nodata=-7, **options)
    with pytest.raises(InputError, match=r"several bands; choose one of 'red', 'height'"):
        read_grid(path, SELF)
    for choice in "2", "height":
        grid = read_grid(f"{path}#{choice}", SELF)
        assert grid(INSIDE[:, :2]) == pytest.approx(plane(INSIDE[:, :2]))
    # The outer half of a cell has its value. Beyond that, and among cells without one, is nothing.
    found = grid([[100, 99.9, 140], [215, 215, 230]])
    np.testing.assert_equal(found, [plane([105, 215]), np.nan, np.nan])
    assert grid.extended([[0], [215]]) == plane([105, 215])
    classes = read_grid(f"{path}#2", SELF, interpolation="nearest")
    assert classes([[109.9, 110.1], [201, 201]]).tolist() == [plane([105, 205]), plane([115, 205])]
    cells = read_points(f"{path}#2", SELF, 2, values=True)
    assert (len(cells.values), cells.values.tolist()) == (16, plane(cells.points.T).tolist())


@pytest.mark.parametrize("origin", ["xllcorner 100\nyllcorner 200", "XLLCENTER 105\nYLLCENTER 205"])
def test_esri_ascii_by_corner_or_centre(tmp_path, origin):
    rows = "\n".join(" ".join(map(str, row)) for row in (ROWS + 1e-9).tolist())
    text = f"ncols 5\nnrows 4\n{origin}\ncellsize 10\nNODATA_value -9999\n{rows}\n"
    (path := tmp_path / "a.asc").write_text(text)
    assert read_grid(path, SELF)(INSIDE) - plane(INSIDE) == pytest.approx([1e-9] * 3, rel=1e-3)
    path.write_text(text[:-40])
    with pytest.raises(InputError, match="cannot be read"):
        read_grid(path, SELF)


def test_netcdf_as_weather_services_write_it(tmp_path):
    """Packed, from north to south, with longitudes from 0 to 360, times and a single level."""
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        lon, lat = np.arange(0, 360, 30), np.array([60, 30, 0])
        for name, line in {"time": [0, 24], "level": [850], "lat": lat, "lon": lon}.items():
            file.createDimension(name, len(line))
            file.createVariable(name, "f4", [name])[:] = line
        file["time"].units = "hours since 2020-07-01"
        for name in "t", "q":
            variable = file.createVariable(name, "i2", list(file.dimensions), fill_value=-32767)
            variable.setncatts({"scale_factor": 0.5, "add_offset": 300.0})
            variable.valid_range = np.int16([-600, 1300])
            variable[:] = np.reshape([0, 100], (2, 1, 1, 1)) + plane(np.meshgrid(lon, lat))
            variable[1, 0, 0, 3] = 2000
    for choice, message in ("", "several variables"), ("#t", "#t,time=2020-07-01T00:00:00"):
        with pytest.raises(InputError, match=message):
            read_grid(f"{path}{choice}", SELF)
    grid = read_grid(f"{path}#t,time=2020-07-02", SELF)
    found = grid([[40, -50, -15, 90], [10, 50, 0, 60]]) - 100
    np.testing.assert_allclose(found, [70, 310 + 150, (330 + 0) / 2, np.nan])


@pytest.mark.parametrize("kind", ["i2", "f4"])
def test_netcdf_cells_that_were_never_written_have_no_value(tmp_path, kind):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, line in {"y": Y, "x": X}.items():
            file.createDimension(name, len(line))
            file.createVariable(name, "f8", [name])[:] = line
        file.createVariable("h", kind, ["y", "x"]).scale_factor = 0.5
        file["h"][:3] = ROWS[:3]
    assert read_grid(tmp_path / "a.nc", SELF, missing=[]).source.count == 15


def test_netcdf_axes_go_by_their_names(tmp_path):
    xarray.DataArray(ROWS.T, {"x": X, "y": Y}, name="h").to_netcdf(tmp_path / "a.nc")
    assert read_grid(tmp_path / "a.nc", SELF)(INSIDE) == pytest.approx(plane(INSIDE))
    xarray.DataArray(ROWS, {"v": Y, "w": X}, name="h").to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match="no x and y"):
        read_grid(tmp_path / "b.nc", SELF)
    assert read_grid(f"{tmp_path}/b.nc#x=w,y=v", SELF)(INSIDE) == pytest.approx(plane(INSIDE))


@pytest.mark.parallel
@pytest.mark.parametrize("name", ["a.tif", "a.asc", "a.nc"])
def test_a_written_map_is_north_up_and_reads_back(shared_tmp_path, name):
    def space(extent):
        return fem.functionspace(box_mesh([3, 3], extent), ("Lagrange", 2))

    field = fem.Function(space([[100, 200], [150, 233]]))
    field.interpolate(plane)
    write_grid(path := shared_tmp_path / name, field, 10, crs="EPSG:32633")
    if name == "a.nc":
        with xarray.open_dataset(path) as file:
            rows = file["value"].sel(x=X, y=Y).to_numpy()
    else:
        with rasterio.open(path) as file:
            rows = file.read(1, masked=True).filled(np.nan)
            assert file.bounds == (100, 200, 150, 240)
    np.testing.assert_allclose(rows, np.where(Y[:, None] < 233, ROWS, np.nan))
    assert read_grid(path).crs == "EPSG:32633"
    back = read_field(path, V := space([[105, 205], [145, 225]]))
    assert back.x.array == pytest.approx(plane(V.tabulate_dof_coordinates().T))
    with pytest.raises(InputError, match=r"no value for the node .* reaches from \(100, 200\)"):
        read_field(path, space([[90, 205], [145, 225]]))


@pytest.fixture
def folder(shared_tmp_path, monkeypatch):
    monkeypatch.chdir(shared_tmp_path)
    return shared_tmp_path


@pytest.mark.parallel
@pytest.mark.parametrize(
    "tables",
    [
        {"noise": "sd = 0.5", "prior": "range = 20\nsd = 9", "mesh": 'outline = "site.csv"'},
        {"noise": 'likelihood = "poisson"'},
        {"noise": "sd = 0.5", "prior": f'range = 20\nsd = "fit"{CLASSES}', "hyperprior": ""},
    ],
    ids=["mesh-free", "counts", "hierarchical"],
)
def test_grids_finer_than_the_mesh_agree_with_the_output_points(folder, tables):
    write_tif(folder / "use.tif", [np.random.default_rng(0).integers(2, size=ROWS.shape) * 1.0])
    x, y = (each.ravel() for each in np.meshgrid(X, Y))
    use = read_grid(folder / "use.tif", interpolation="nearest")([x, y])
    counts = np.random.default_rng(1).poisson(3 + 20 * use)
    write_csv(folder / "wells.csv", x=x[::2], y=y[::2], value=counts[::2])
    write_csv(folder / "site.csv", x=[100, 150, 150, 100], y=[200, 200, 240, 240])
    prior = tables.get("prior", f"range = 20\nsd = 0.3{CLASSES}")
    common = {
        "grids": 'use = {file = "use.tif", interpolation = "nearest"}',
        "mesh": 'outline = "site.csv"\nsize = 30\nestimate_error = false',
        "forward": None,
        "data": 'sensors = "wells.csv"',
        "output": f'points = {np.column_stack([x, y]).tolist()}\nplots = false\ngrid = "tif"\n'
        'grid_size = "use"\nthreshold = 2',
    }
    at_points = solved(folder, **common | tables | {"prior": prior})["points"]
    names = {path.stem for path in folder.glob("out/*.tif")} & at_points.keys()
    assert names >= {"mean", "std", "lower", "exceedance"}
    for name in sorted(names):
        on_grid = read_grid(folder / f"out/{name}.tif")([x, y])
        np.testing.assert_allclose(on_grid, at_points[name], rtol=1e-5, atol=1e-9, err_msg=name)


@pytest.mark.parallel
def test_a_covariate_is_mapped_and_written_on_its_own_cells(folder, capfd):
    """The readings are exactly 2 + 5 h, so that is the prediction everywhere."""
    height = np.random.default_rng(0).random(ROWS.shape)
    write_tif(folder / "h.tif", [height], "EPSG:28992")
    x, y = (each.ravel()[::3] for each in np.meshgrid(X, Y))
    write_csv(folder / "wells.csv", x=x, y=y, h=0 * x, value=2 + 5 * height.ravel()[::3])
    write_csv(folder / "site.csv", x=[100, 150, 150, 100], y=[200, 200, 240, 240])
    tables = {
        "grids": 'h = "h.tif"',
        "mesh": 'outline = "site.csv"\nsize = 10\nestimate_error = false',
        "forward": None,
        "prior": 'range = 20\nsd = 1\ntrend = ["1", "h"]',
        "noise": "sd = 0.1",
        "data": 'sensors = "wells.csv"',
        "output": 'points = [[115, 235]]\nplots = false\ngrid = "tif"\n'
        'grid_size = "h"\nthreshold = 4',
    }
    summary = solved(folder, **tables)
    assert summary["points"]["mean"] == pytest.approx([2 + 5 * height[0, 1]])
    with rasterio.open(folder / "out/mean.tif") as file:
        assert file.crs == "EPSG:28992"
        np.testing.assert_allclose(file.read(1), 2 + 5 * height, atol=1e-6)
    is_likely = read_grid(folder / "out/exceedance.tif").values.T[::-1] > 0.5
    assert (is_likely == (2 + 5 * height > 4)).all()

    write_tif(folder / "g.tif", [height], "EPSG:3857")
    for changes, message in (
        ({"output": "points = [[90, 235]]"}, "entry 1: h.tif has no value at (90, 235)"),
        (
            {"grids": 'h = "h.tif"\ng = "g.tif"'},
            "g.tif is in EPSG:3857, but h.tif is in EPSG:28992",
        ),
        ({"grids": 'exp = "h.tif"'}, "'exp' cannot name a grid"),
    ):
        write_problem(folder, **tables | changes)
        assert main(SOLVE) == 2
        assert message in "".join(WORLD.allgather(capfd.readouterr().err))


@pytest.mark.parallel
@pytest.mark.parametrize("diffusivity", ["k", "k*exp(u)"])
def test_a_coefficient_in_another_system(folder, capfd, diffusivity):
    """With k = 1 + x between z = 0 and z = 1, the state is log(1 + x)/log(2)."""
    degree = np.degrees(1 / 6_378_137)
    corner = (degree, 0, -1.5 * degree, 0, -degree, 2 * degree)
    write_tif(folder / "k.tif", [np.tile(np.arange(4.0), (4, 1))], "EPSG:4326", corner)
    write_csv(folder / "wells.csv", x=[0.5], y=[0.5], value=[0.6])
    walls = "{left = {dirichlet = 0}, right = {dirichlet = 1}}"
    tables = {
        "grids": 'k = "k.tif"',
        "mesh": "cells = [12, 12]\nestimate_error = false",
        "forward": f'diffusivity = "{diffusivity}"\nwalls = {walls}',
        "prior": "range = 1\nsd = 1e-6",
        "noise": "sd = 1",
        "data": 'sensors = "wells.csv"\ncrs = "EPSG:3857"',
    }
    state = solved(folder, **tables)["points"]["state_mean"][0]
    assert state == pytest.approx(np.log2(1.5), rel=1e-3)
    write_problem(folder, **tables | {"mesh": "cells = [4, 4]\nextent = [[0, 0], [1, 4]]"})
    assert main(SOLVE) == 2
    assert "16 of the mesh's 32 cells lack one" in "".join(WORLD.allgather(capfd.readouterr().err))


def test_no_address_in_a_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    asked = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            asked.append(self.raw_requestline)
            return super().parse_request()

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a.tif"
        virtual = f"""<VRTDataset rasterXSize="5" rasterYSize="4">
        <Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>
        <VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceFilename>/vsicurl/{address}
        </SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"""
        for name in "v.tif", "v.asc", "v.vrt", "a.tif.msk", "a.tif.ovr", "a.aux":
            (tmp_path / name).write_text(virtual)
        for name in "v.tif", "v.asc", "v.vrt":
            with pytest.raises(InputError):
                read_grid(tmp_path / name, SELF)
        path = write_tif(tmp_path / "a.tif", [ROWS])
        with pytest.raises(InputError):
            read_grid(path, SELF)
        (tmp_path / "a.tif.msk").unlink()
        assert read_grid(path, SELF)(INSIDE) == pytest.approx(plane(INSIDE))
        link = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{address}</MDI></Metadata>'
        write(tmp_path / "a.tif.aux.xml", f"<PAMDataset><SRS>{address}</SRS>{link}</PAMDataset>")
        with suppress(InputError):
            read_grid(path, SELF)
        for crs in {"href": address}, {"name": address}:
            shape = {"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [0, 1]]]}
            text = json.dumps(shape | {"crs": {"type": "link", "properties": crs}})
            (tmp_path / "a.geojson").write_text(text)
            with suppress(InputError):
                read_outline(tmp_path / "a.geojson", SELF)
        server.shutdown()
    assert not asked
