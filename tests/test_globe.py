"""Longitude and latitude, against dense kriging with chords that know nothing of the package."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problem_files import SOLVE, WORLD, solved, write_csv, write_problem
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.errors import InputError
from bayes_fem.io.fields import read_field
from bayes_fem.io.geography import Globe, mesh_on_globe, onto_globe, outline_on_globe, sphere_mesh
from bayes_fem.io.results import load_results
from bayes_fem.parallel import on_root

pytestmark = pytest.mark.usefixtures("folder")

EARTH = 6371.0088
KRIGING = {"mesh": None, "forward": None, "noise": "sd = 0.1", "data": 'sensors = "sites.csv"'}
# The corners of a box of sensors, and a range in km.
REGIONS = {
    "Arctic": ([10, 77], [22, 80], 150),
    "date line": ([174, -20], [186, -12], 500),
    "south pole": ([-180, -90], [180, -86], 400),
    "a field": ([8.001, 47.001], [8.004, 47.003], 0.1),
    "everywhere": ([0, -80], [360, 80], 7000),
}


def in_space(places):
    east, north = np.radians(places).T
    ring = np.cos(north)
    return EARTH * np.column_stack([ring * np.cos(east), ring * np.sin(east), np.sin(north)])


def correlation(first, second, length, nu=1.0):
    scaled = np.sqrt(8 * nu) / length * cdist(first, second) + 1e-100
    return 2 ** (1 - nu) / gamma(nu) * scaled**nu * kv(nu, scaled)


def kriged(sites, values, targets, length, trend=None, noise=0.1, nu=1.0):
    """The mean and sd of universal kriging. `trend` has rows for the sites and then the targets."""
    trend = np.ones((len(sites) + len(targets), 1)) if trend is None else trend
    known, wanted = np.split(trend, [len(sites)])
    covariance = correlation(sites, sites, length, nu) + noise**2 * np.eye(len(sites))
    system = np.block([[covariance, known], [known.T, np.zeros(2 * trend.shape[1:])]])
    right = np.hstack([correlation(targets, sites, length, nu), wanted]).T
    weights = np.linalg.solve(system, right)
    return values @ weights[: len(sites)], np.sqrt(1 - np.vecdot(weights, right, axis=0))


def survey(folder, region, count=40):
    """Write sensors from −180° to 180°, as a GPS does. Return them unwrapped, with targets."""
    low, high, length = REGIONS[region]
    rng = np.random.default_rng(0)
    places = rng.uniform(low, high, (count + 4, 2))
    x = in_space(places)
    values = np.linalg.cholesky(correlation(x, x, length) + 0.01 * np.eye(len(x)))
    values = (values @ rng.normal(size=len(x)))[:count]
    east = (places[:count, 0] + 180) % 360 - 180
    write_csv(folder / "sites.csv", latitude=places[:count, 1], longitude=east, depth_m=values)
    return places[:count], values, places[count:], length


def assert_points(summary, mean, sd, mean_to, sd_to):
    assert np.abs((summary["points"]["mean"] - mean) / sd).max() < mean_to
    assert summary["points"]["std"] == pytest.approx(sd, rel=sd_to)


def refusal(folder, capsys, **tables):
    write_problem(folder, **KRIGING | tables)
    assert main(SOLVE) == 2
    return capsys.readouterr().err


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-360, 360), st.floats(-90, 90), st.floats(-5, 2.3), st.integers(0, 99))
def test_any_globe_keeps_distances_and_gives_places_back(east, north, size, seed):
    offsets = 10**size * np.random.default_rng(seed).uniform(-1, 1, (6, 2))
    places = np.clip(np.add(offsets, [east, north]), [-360, -90], [360, 90])
    globe, x = Globe.around(places), in_space(places)
    positions = globe.positions(places)
    assert cdist(positions, positions) == pytest.approx(cdist(x, x), abs=1e-9)
    assert in_space(globe.places(positions)) == pytest.approx(x, abs=1e-9)
    assert globe.lifted(globe.chart(positions)) == pytest.approx(positions, abs=1e-3)


@pytest.mark.parallel
@pytest.mark.parametrize("region", REGIONS)
def test_kriging_is_that_of_the_chord_in_km(folder, region):
    sites, values, targets, length = survey(folder, region)
    terms = ["1", "latitude", "longitude"][: 3 if region == "date line" else 2]
    summary = solved(
        folder,
        **KRIGING,
        prior=f"range = {length}\nsd = 1\ntrend = {terms}",
        output=f"points = {targets.tolist()}\nplots = {str(region == 'south pole').lower()}",
    )
    every = np.vstack([sites, targets])
    trend = np.column_stack([np.ones(len(every)), every[:, ::-1] - every[0, ::-1]])[:, : len(terms)]
    mean, sd = kriged(in_space(sites), values, in_space(targets), length, trend)
    assert_points(summary, mean, sd, 1e-4, 1e-4)
    assert summary["warnings"] == []
    table = np.genfromtxt(folder / "out" / "points.csv", delimiter=",", names=True)
    assert np.array_equal(np.column_stack([table["x"], table["y"]]), targets)
    assert np.abs(bf.evaluate(load_results("out").fields["mean"], targets) - mean).max() < 0.1


@pytest.mark.parametrize("region", ["date line", "south pole"])
def test_finite_elements_on_the_globe_agree(folder, region):
    sites, values, targets, length = survey(folder, region)
    prior = f'range = {length}\nsd = 1\nsmoothness = 2\ntrend = ["1"]\nboundary = "neumann"'
    output = f'points = {targets.tolist()}\ncompute = ["point_std"]\nplots = false'
    mesh = f"degree = 2\nsize = {length / 7}\nestimate_error = false"
    summary = solved(folder, **KRIGING | {"mesh": mesh}, prior=prior, output=output)
    mean, sd = kriged(in_space(sites), values, in_space(targets), length, nu=2.0)
    assert_points(summary, mean, sd, 0.05, 0.03)


def test_a_fit_near_the_pole_is_that_of_dense_kriging_and_says_its_unit(folder):
    on_root(WORLD, lambda: shutil.copy(Path(__file__).with_name("svalbard.csv"), "sites.csv"))
    data = KRIGING["data"] + '\ncolumns = {x = "longitude", y = "latitude"}'
    summary = solved(
        folder,
        **KRIGING | {"noise": 'sd = "fit"', "data": data},
        prior='range = "fit"\nsd = "fit"\ntrend = ["1"]',
        output='compute = ["std", "loo"]\npoints = [[13.0, 78.0], [19.0, 78.8]]\nplots = false',
    )
    fitted = [summary["fitted"][name] for name in ("range", "sd", "noise_sd")]
    assert [*fitted, summary["loo"]["rmse"]] == pytest.approx([123.5, 1.67, 0.283, 0.844], rel=0.01)
    assert_points(summary, np.array([-9.48, -11.968]), np.array([0.48, 0.909]), 0.02, 0.01)
    assert any("range is in km" in warning for warning in summary["warnings"])


@pytest.mark.parametrize(
    ("key", "tables"),
    [
        ("prior.range", {}),
        (
            "prior.tau",
            {"prior": "alpha = 2", "mesh": "cells = [9, 9]\nextent = [[9, 76], [23, 81]]"},
        ),
        ("mesh.size", {"prior": 'range = "fit"\nsd = 1', "mesh": "size = 0.3"}),
    ],
)
def test_a_length_that_may_be_in_degrees_never_becomes_km(folder, capsys, key, tables):
    sites, values, targets, _ = survey(folder, "Arctic")
    data = KRIGING["data"] + '\ncolumns = {x = "longitude", y = "latitude"}'
    tables = {"prior": 'range = 2\nsd = 1\ntrend = ["1"]'} | tables
    said = refusal(folder, capsys, data=data, **tables)
    assert all(words in said for words in (key, "data.globe = true", "data.plane = true"))
    if key == "prior.range":
        tables["output"] = f"points = {targets.tolist()}\nplots = false"
        for choice, place in (("plane", np.asarray), ("globe", in_space)):
            summary = solved(folder, **KRIGING | tables | {"data": f"{data}\n{choice} = true"})
            assert_points(summary, *kriged(place(sites), values, place(targets), 2), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"output": "points = [[78, 113]]"}, "not a longitude and a latitude"),
        ({"output": "points = [[15, 78, 3]]"}, "no column is named 'z'"),
        ({"data": 'sensors = "sites.csv"\ncolumns = {x = "latitude", y = "longitude"}'}, "x would"),
        ({"mesh": "cells = [4, 4]\nextent = [[0, 0], [900, 900]]"}, "only if it is in degrees"),
        ({"mesh": "cells = [4, 4]\nextent = [[0, 70], [30, 90]]"}, "cannot reach a pole"),
        ({"mesh": "cells = [4, 4]\nextent = [[0, 70], [30, 75]]"}, "outside the mesh by about"),
        ({"mesh": "cells = [4, 4]\nextent = [[170, 70], [-170, 75]]"}, "write 190 for -170"),
        ({"mesh": "padding = 9000", "forward": "q = 1"}, "wrap round the globe"),
    ],
)
def test_what_cannot_be_on_the_globe_is_refused(folder, capsys, tables, words):
    survey(folder, "Arctic")
    assert words in refusal(
        folder, capsys, **{"prior": "range = 99\nsd = 1", "output": ""} | tables
    )


@pytest.mark.parametrize("region", ["Arctic", "everywhere"])
def test_an_anisotropy_acts_east_and_north(folder, region):
    sites, values, targets, length = survey(folder, region)
    prior = f'range = {length}\nsd = 1\ntrend = ["1"]\nanisotropy = [[1, 0], [0, 0.25]]'
    output = f"points = {targets.tolist()}\nplots = false"
    summary = solved(folder, **KRIGING, prior=prior, output=output)
    middle = np.array(summary["space"]["globe"])
    assert middle == pytest.approx([16, 78.5] if region == "Arctic" else [0, 0], abs=1)
    north = np.diff(in_space(middle + np.array([[0, -1e-3], [0, 1e-3]])), axis=0)
    stretch = np.eye(3) + north.T @ north / (north @ north.T)
    x, at = in_space(sites) @ stretch, in_space(targets) @ stretch
    assert_points(summary, *kriged(x, values, at, length), 1e-4, 1e-4)


@pytest.mark.parallel
def test_a_pde_takes_its_coefficients_by_east_and_north():
    """z = cos(lat) sin(lon) has the Laplacian −2z/R², and slopes that are known."""
    space = bf.Space(mesh_on_globe(None, 6000).mesh, 2)

    def source(x):
        east, north = np.radians(x[:2])
        slopes = np.cos(east) / EARTH, -np.sin(north) * np.sin(east) / EARTH
        carried = np.cos(north) * (9000 * slopes[0] + 4000 * slopes[1])
        return carried + (1 + 2e6 / EARTH**2) * np.cos(north) * np.sin(east)

    velocity = [lambda x, speed=speed: speed * np.cos(np.radians(x[1])) for speed in (9000, 4000)]
    A = space.advection_diffusion(diffusivity=1e6, velocity=velocity, q=1.0, source=source)
    places = np.array([[30, 20], [-100, -50], [180, 5], [270, 75], [0, 90]])
    expected = in_space(places)[:, 1] / EARTH
    assert bf.evaluate(A.particular_solution, places) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("ring", "span", "south", "north"),
    [
        ([[170, 60], [-165, 60], [-165, 70], [170, 70]], 25, 60, 70),
        ([[0, 80], [120, 80], [240, 80]], 360, 80, 90),
    ],
)
def test_an_outline_follows_parallels_and_meridians(ring, span, south, north):
    area = EARTH**2 * np.radians(span) * np.diff(np.sin(np.radians([south, north])))[0]
    assert bf.Space(outline_on_globe(ring, 100).mesh).volume == pytest.approx(area, rel=3e-4)


def test_a_source_is_found_within_an_outline_and_sensors_are_placed_there(folder):
    survey(folder, "date line")
    write_csv(folder / "sea.csv", lon=[173, -173, -173, 173], lat=[-21, -21, -11, -11])
    summary = solved(
        folder,
        mesh='outline = "sea.csv"\nsize = 50\nestimate_error = false',
        forward='diffusivity = 1e4\nvelocity = [30, "y + 16"]\nq = 1\nwalls = "neumann"',
        prior="range = 900\nsd = 1\nmean = 1",
        noise="sd = 0.001",
        data='sensors = "sites.csv"\ntruth = "1 + (x - 180)/10"',
        output='points = [[-178, -15]]\nplots = false\nfunctionals.east = {weight = "x > 180"}',
    )
    assert summary["points"]["mean"] == pytest.approx([1.2], abs=0.03)
    area = EARTH**2 * np.radians(7) * np.diff(np.sin(np.radians([-21, -11])))[0]
    assert summary["functionals"]["east"]["mean"] == pytest.approx(1.35 * area, rel=0.03)
    assert main(["design", "p.toml", "--add", "2", "--out", "new"]) == 0
    chosen = np.genfromtxt(folder / "new" / "design.csv", delimiter=",", names=True)
    assert (np.abs(chosen["x"] % 360 - 180) < 7).all()
    assert (np.abs(chosen["y"] + 16) < 5).all()


@pytest.mark.parallel
def test_a_users_sphere_and_a_global_grid_go_on_the_globe(folder):
    unit = sphere_mesh(0.15)
    space = bf.Space(onto_globe(unit).mesh)
    east, north = np.mgrid[2.5:360:5, -90:91:5].reshape(2, -1)
    values = in_space(np.column_stack([east, north])) @ [1, 2, 3] / EARTH
    write_csv(folder / "grid.csv", lon=east, lat=north, value=values.round(12))
    on_nodes = read_field(folder / "grid.csv", space.V).x.array[space.V.dofmap.list]
    geometry = unit.mesh.geometry
    assert on_nodes == pytest.approx(geometry.x[geometry.dofmaps[0]] @ [1, 2, 3], abs=0.01)
    with pytest.raises(InputError, match="not a longitude"):
        bf.Sensors(space, [[10, 91]])


def test_the_jason3_winds_agree_with_dense_algebra_and_the_published_fit(shared_data):
    every = np.genfromtxt(shared_data / "data/jason3/jason3.csv.gz", delimiter=",", skip_header=1)
    rows = every[np.linspace(1, len(every), 1500).round().astype(int) - 1]
    speeds, places, targets = rows[:, 0], rows[:, 1:3], every[5::400, 1:3]
    level, variance, scale, nu, nugget = 7.093541, 5.5352901, 0.3188992, 0.6564517, 1.0788558
    length, x = np.sqrt(8 * nu) * scale * EARTH, in_space(places)
    space = bf.MeshFreeSpace(bf.Space(mesh_on_globe(places, 3e4).mesh), [*places, *targets])

    prior = bf.matern(space, range=length, sd=variance**0.5, smoothness=nu, mean=level)
    sensors = bf.Sensors(space, places, speeds, (variance * nugget) ** 0.5)
    posterior = bf.InverseProblem(prior=prior).condition(sensors)
    factor = cho_factor(correlation(x, x, length, nu) + nugget * np.eye(len(x)))
    across, found = correlation(x, in_space(targets), length, nu), posterior.at(targets)
    weights = cho_solve(factor, across)
    assert found.mean == pytest.approx(level + (speeds - level) @ weights, abs=1e-6)
    assert found.sd**2 == pytest.approx(variance * (1 - (weights * across).sum(axis=0)), rel=1e-6)
    assert posterior.log_evidence().value == pytest.approx(-3655.566, abs=0.002)

    published = {"range": length, "sd": variance**0.5, "noise_sd": (variance * nugget) ** 0.5}
    sensors = bf.Sensors(space, places, speeds)
    held = bf.fit_matern(space, sensors, smoothness=nu, mean=level)
    assert held.values == pytest.approx(published, rel=0.05)
    # The published fit is by Vecchia's approximation, and the evidence is nearly flat in ν.
    free = bf.fit_matern(space, sensors, smoothness="fit", mean=level)
    assert -3655.566 < held.log_evidence.value < free.log_evidence.value < -3655.3
    for name, value in (published | {"smoothness": nu}).items():
        assert free.intervals[name][0] < value < free.intervals[name][1]


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("east", "north"), [([5, 15, 10], [55, 56, 55.5]), ([0, 120, -120, -170], [0, 20, -30, 80])]
)
def test_a_plot_counts_in_full_wherever_the_sensors_are(folder, east, north):
    write_csv(folder / "s.csv", longitude=east, latitude=north, value=[1] * len(east))
    plots = [(8, 12, 54, 58), (-20, 20, 0, 10), (170, 190, 80, 90)]
    weights = (
        f'p{w + 20} = {{weight = "{w} < x < {e} and {s} < y < {n}"}}' for w, e, s, n in plots
    )
    summary = solved(
        folder,
        mesh=None,
        forward=None,
        prior="range = 3000\nsd = 1\nmean = 1",
        noise="sd = 0.1",
        data='sensors = "s.csv"',
        output="plots = false\npoints = [[2, 5]]\n[output.functionals]\n" + "\n".join(weights),
    )
    for w, e, s, n in plots:
        area = 6371.0088**2 * np.radians(e - w) * (np.sin(np.radians(n)) - np.sin(np.radians(s)))
        assert summary["functionals"][f"p{w + 20}"]["mean"] == pytest.approx(area, rel=1e-6)


def test_the_whole_globe_counts_longitudes_in_the_usual_way():
    assert Globe.around(np.array([[0, 0], [140, 20], [70, -30.0]])) == Globe(0, 0)
    assert Globe.around(np.array([[110, 0], [-110, 20], [180, -30.0]])) == Globe(180, 0)


def test_a_box_on_the_globe_has_sides_and_takes_plots_in_either_way_of_counting(folder, capsys):
    write_csv(folder / "s.csv", longitude=[175, -175], latitude=[55, 56], value=[1, 1])
    summary = solved(
        folder,
        mesh="cells = [20, 10]\nextent = [[170, 50], [190, 60]]\nestimate_error = false",
        forward=None,
        prior="range = 3000\nsd = 1\nmean = 1",
        noise="sd = 0.1",
        data='sensors = "s.csv"',
        output='plots = false\n[output.functionals]\nrim = {facets = "top"}\n'
        'west = {weight = "-178 < x < -173"}\neast = {weight = "182 < x < 187"}\n'
        'none = {weight = "y < 0"}',
    )
    found = {name: each["mean"] for name, each in summary["functionals"].items()}
    area = 6371.0088**2 * np.radians(5) * (np.sin(np.radians(60)) - np.sin(np.radians(50)))
    rim = 6371.0088 * np.radians(20) / 2
    assert found == pytest.approx({"rim": rim, "west": area, "east": area, "none": 0}, rel=1e-3)
    assert "'none' is zero whatever the data say" in capsys.readouterr().err
