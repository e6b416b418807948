"""Outlines from GIS files and tables: several parts, holes, and reference systems."""

import json

import numpy as np
import pyogrio.raw
import pytest
import shapely
from mpi4py import MPI
from problem_files import SOLVE, solved, write, write_csv, write_problem
from test_meshing import area, corners

from bayes_fem.app.cli import main
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.grids import read_grid
from bayes_fem.io.meshing import mesh_outline
from bayes_fem.io.outlines import read_outline
from bayes_fem.io.tables import read_points
from bayes_fem.parallel import on_root

WORLD, SELF = MPI.COMM_WORLD, MPI.COMM_SELF
# Two districts that share a border, a lake with an island in it, and an island off the coast.
SHAPES = [
    shapely.box(0, 0, 5, 5).difference(shapely.box(1, 1, 4, 4)),
    shapely.box(5, 0, 7, 5),
    shapely.MultiPolygon([shapely.box(2, 2, 3, 3), shapely.box(8, 0, 10, 1)]),
]
AREA = 16 + 10 + 1 + 2


def geojson(shapes, **members):
    geometries = [None, *map(shapely.geometry.mapping, shapes)]
    features = [{"type": "Feature", "properties": {}, "geometry": each} for each in geometries]
    return json.dumps({"type": "FeatureCollection", "features": features, **members})


def write_shapefile(path, shapes, crs):
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="Polygon", crs=crs)


@pytest.mark.parallel
@pytest.mark.parametrize("name", ["a.geojson", "a.shp", "alone.shp", "a.csv"])
def test_parts_holes_and_islands(shared_tmp_path, name):
    def save():
        (shared_tmp_path / "a.geojson").write_text(geojson(shapely.force_3d(SHAPES)))
        write_shapefile(shared_tmp_path / "a.shp", SHAPES, "EPSG:28992")
        (shared_tmp_path / "alone.shp").write_bytes((shared_tmp_path / "a.shp").read_bytes())
        rings = shapely.get_rings(shapely.get_parts(shapely.union_all(SHAPES)))
        rows = ("".join(f"{x},{y}\n" for x, y in ring.coords) for ring in rings)
        (shared_tmp_path / "a.csv").write_text("x,y\n" + "NA,NA\n".join(rows))

    on_root(WORLD, save)
    tagged = mesh_outline(read_outline(shared_tmp_path / name), 1, padding=1)
    assert area(corners(tagged, "domain")) == pytest.approx(AREA)
    assert area(corners(tagged, "padding")) == pytest.approx(12 * 7 - 35 - 2)
    assert not (shared_tmp_path / "alone.shx").exists()


def test_points_with_attributes_are_a_table(tmp_path):
    wells = shapely.points([[181_072.25, 333_611], [181_025, 333_558]])
    columns, names = [np.array([0.0, 0]), np.array([7.5, 9])], ["X", "zinc"]
    options = {"geometry_type": "Point", "crs": "EPSG:28992"}
    pyogrio.raw.write(tmp_path / "a.shp", shapely.to_wkb(wells), columns, names, **options)
    table = read_points(tmp_path / "a.shp", SELF, 2, values=True)
    assert table.points.tolist() == shapely.get_coordinates(wells).tolist()
    assert table.values.tolist() == [7.5, 9]

    (path := tmp_path / "a.geojson").write_text(geojson([shapely.Point(5.7, 51)]))
    with pytest.raises(InputError, match="are not lengths"):
        read_points(path, SELF, 2, values=False)
    with pytest.warns(ModelWarning, match="skipped 1 row"):
        assert read_points(path, SELF, 2, values=False, plane=True).points.tolist() == [[5.7, 51]]


def test_a_closed_line_is_an_outline(tmp_path):
    (path := tmp_path / "a.json").write_text(geojson([shapely.box(0, 0, 2, 3).boundary]))
    assert area(corners(mesh_outline(read_outline(path, SELF), 1, SELF), 1)) == pytest.approx(6)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.geojson", geojson([shapely.Point(0, 0)]), "holds no polygon"),
        ("a.geojson", geojson([shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)])]), r"\[1 1\]"),
        ("a.geojson", "{", "cannot be read as GeoJSON"),
        ("a.gpkg", "SQLite", "GeoPackage; convert it: ogr2ogr -f GeoJSON a.geojson a.gpkg"),
        ("a.shp", "<OGRVRTDataSource></OGRVRTDataSource>", "not a shapefile"),
    ],
    ids=range(5),
)
def test_refusals(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_outline(tmp_path / name, SELF)


@pytest.mark.parallel
@pytest.mark.parametrize(("scale", "crs"), [(1, "EPSG:3857"), (1000, None)])
def test_a_map_in_other_units_than_its_outline_claims_no_system(folder, scale, crs):
    on_root(WORLD, lambda: write_shapefile("a.shp", [shapely.box(0, 0, 900, 900)], "EPSG:3857"))
    write_csv(folder / "wells.csv", x=[300, 700], y=[200, 600], value=[3, 4])
    columns = f'columns = {{x = "x/{scale}", y = "y/{scale}"}}' * (scale > 1)
    summary = solved(
        folder,
        mesh=f'outline = "a.shp"\nsize = {300 / scale}',
        forward=None,
        prior=f"range = {500 / scale}\nsd = 3",
        noise="sd = 1",
        data=f'sensors = "wells.csv"\n{columns}',
        output=f'compute = []\nplots = false\ngrid = "tif"\ngrid_size = {100 / scale}',
    )
    assert read_grid("out/mean.tif").crs == crs
    assert any("without a reference system" in each for each in summary["warnings"]) == (not crs)


@pytest.mark.parallel
def test_an_outline_is_converted_to_the_sensors_system(shared_tmp_path, monkeypatch, capfd):
    """In EPSG:3857 a degree of longitude has the length πR/180, for R = 6,378,137 m."""
    monkeypatch.chdir(shared_tmp_path)
    width = 6_378_137 * np.radians(0.01)
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}
    write(shared_tmp_path / "a.geojson", geojson([shapely.box(10, 0, 10.01, 0.01)], crs=crs))
    write_csv(shared_tmp_path / "wells.csv", x=[1000.5 * width], y=[width / 2], value=[3])
    tables = {
        "mesh": 'outline = "a.geojson"\nsize = 1000',
        "forward": None,
        "prior": "range = 500\nsd = 1e-9\nmean = 1",
        "noise": "sd = 1",
        "output": "compute = []\nplots = false\nfunctionals.area = {}",
    }
    write_problem(shared_tmp_path, **tables, data='sensors = "wells.csv"')
    assert main(SOLVE) == 2
    assert "name their system" in "".join(WORLD.allgather(capfd.readouterr().err))
    summary = solved(shared_tmp_path, **tables, data='sensors = "wells.csv"\ncrs = "EPSG:3857"')
    assert summary["functionals"]["area"]["mean"] == pytest.approx(width**2, rel=1e-6)

    # The other way round, a projected outline goes on the globe with its sensors.
    box = shapely.box(1000 * width, 0, 1001 * width, width)
    on_root(WORLD, lambda: write_shapefile("a.shp", [box], "EPSG:3857"))
    write_csv(shared_tmp_path / "wells.csv", lon=[10.005], lat=[0.005], value=[3])
    tables |= {"mesh": 'outline = "a.shp"\nsize = 1', "prior": "range = 1\nsd = 1e-9\nmean = 1"}
    summary = solved(shared_tmp_path, **tables, data='sensors = "wells.csv"')
    assert summary["functionals"]["area"]["mean"] == pytest.approx(1.11195**2, rel=1e-4)
