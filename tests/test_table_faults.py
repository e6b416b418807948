"""Tables that could be misread in silence: odd headings, codes, copies, strays and degrees."""

import warnings

import meshio
import numpy as np
import pytest
from problem_files import SOLVE, WELLS, WORLD, solved, write, write_csv, write_problem
from scipy.spatial.distance import cdist
from scipy.special import kv

import bayes_fem as bf
from bayes_fem.app.building.outlines import read_outline
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.cli import main
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.app.reporting.inputs import put_inputs
from bayes_fem.app.reporting.report import Report
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.fields import read_field
from bayes_fem.io.meshes import box_mesh
from bayes_fem.parallel import on_root

pytestmark = pytest.mark.usefixtures("folder")

COUNT, UTM = 40, np.array([512_000, 5_403_000])
AT = np.array([[300, 300], [700, 600]])
PRIOR = 'range = 700\nsd = 3.4\ntrend = ["1"]'
KRIGING = {"mesh": None, "forward": None, "prior": PRIOR, "noise": "sd = 0.8", "data": WELLS}
QUIET = "compute = []\nplots = false"
SITE = np.array([[-50, -50], [1050, -50], [1100, 600], [1050, 1050], [-50, 1050]])


def matern(a, b):
    scaled = np.sqrt(8) / 700 * cdist(a, b) + 1e-12
    return 3.4**2 * scaled * kv(1, scaled)


RNG = np.random.default_rng(0)
PLACES = RNG.uniform(0, 1000, (COUNT, 2)).round()
X, Y = PLACES.T
DRAW = np.linalg.cholesky(matern(PLACES, PLACES) + 0.64 * np.eye(COUNT)) @ RNG.normal(size=COUNT)
HEADS = (20 + DRAW).round(2)
SHUFFLED = RNG.permutation(5000)[:COUNT]


def kriged(places, values):
    """Ordinary kriging at AT, without a mesh."""
    ones = np.ones((len(places), 1))
    system = np.block([[matern(places, places) + 0.64 * np.eye(len(places)), ones], [ones.T, 0]])
    weights = np.linalg.solve(system, np.append(values, 0))
    return matern(AT, places) @ weights[:-1] + weights[-1]


def changed(column, rows, value):
    column = np.array(column, dtype=float)
    column[rows] = value
    return column


@pytest.fixture
def read_inputs(folder):
    """Read a sensor file as a run does. Gives the points, their problem file and the warnings."""

    def read(columns, keys="", **tables):
        if isinstance(columns, str):
            write(folder / "wells.csv", columns)
        else:
            write_csv(folder / "wells.csv", **columns)
        write_problem(folder, **KRIGING | {"data": f"{WELLS}\n{keys}", "output": QUIET} | tables)
        file = read_problem_file(folder / "p.toml", WORLD)
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = PointInputs(file, WORLD)
            found.read()
        found.file, found.said = file, " | ".join(str(each.message) for each in caught)
        return found

    return read


@pytest.fixture
def run(folder):
    def solve(columns, keys="", at=AT, **tables):
        write_csv(folder / "wells.csv", **columns)
        output = f"points = {at.tolist()}\n{QUIET}"
        return solved(folder, **KRIGING | {"data": f"{WELLS}\n{keys}", "output": output} | tables)

    return solve


@pytest.fixture
def refusal(folder, capsys):
    def refuse(columns, keys="", **tables):
        write_csv(folder / "wells.csv", **columns)
        write_problem(folder, **KRIGING | {"data": f"{WELLS}\n{keys}", "output": QUIET} | tables)
        assert main(SOLVE) == 2
        return WORLD.bcast(capsys.readouterr().err)

    return refuse


@pytest.mark.parallel
def test_a_table_with_every_fault_gives_dense_kriging_of_its_sound_rows(run):
    rows = [*range(COUNT), 3, 4]
    places, values = (PLACES + UTM)[rows], changed(HEADS[rows], [7, 23], [-9999, 1e31])
    places[11], places[12, 0] = 0, -999.25
    columns = {"id": np.arange(len(rows)), "x": places[:, 0], "y": places[:, 1], "2019": values}
    summary = run(columns, at=AT + UTM)
    sound = np.setdiff1d(range(COUNT), [7, 11, 12, 23])
    expected = kriged(PLACES[sound], HEADS[sound])
    assert summary["points"]["state_mean"] == pytest.approx(expected, abs=0.06)
    said = " | ".join(summary["warnings"])
    for words in ("-9999 in '2019': line 9", "1e+31 in '2019': line 25", "-999.25 in 'x': line 14"):
        assert words in said
    assert "(0, 0), far from all the others: line 13" in said
    assert "another row: line 42, 43" in said


@pytest.mark.parallel
def test_a_run_says_which_column_it_took_for_what(read_inputs, folder):
    write_csv(folder / "at.csv", x=[1, 2, 3], y=[3, 4, 5], d=[1, 2, 2], h=[20, -9999, 21])
    columns = {"well": SHUFFLED, "x": X, "y": Y, "d": X % 7, "h": changed(HEADS, 0, np.nan)}
    found = read_inputs(columns, prior=PRIOR.replace('"1"', '"1", "d"'), output='points = "at.csv"')
    report = Report(lines=["a result"])
    put_inputs(found.file, report)
    assert report.summary["inputs"]["data.sensors"] == {
        "file": str(folder / "wells.csv"),
        "rows": COUNT - 1,
        "columns": {"x": "x", "y": "y", "value": "h"},
        "trend": ["1", "d"],
        "unused": ["well"],
        "skipped": [{"reason": "a missing value", "count": 1, "lines": [2]}],
    }
    assert report.summary["inputs"]["output.points"]["columns"]["value"] == "h"
    assert report.lines[0].endswith("y = 'y', value = 'h'; trend '1', 'd'; not used: 'well'")
    assert report.lines[1] == "  skipped 1 row(s) with a missing value: line 2"
    assert found.targets.measured == pytest.approx([20, np.nan, 21], nan_ok=True)
    assert "line 3: the missing-value code -9999 in 'h' is left out of the RMSE" in found.said


YEARS = {"x": X, "y": Y, "2019": HEADS, "2020": 3 * HEADS, "PM2.5": HEADS + 1, "1": Y, "2": X}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('"2019"', HEADS),
        ("2019", HEADS),
        ('"2020 - 2019"', 2 * HEADS),
        ('"log(2019)"', np.log(HEADS)),
        ('"2019**2"', HEADS**2),
        ('"log(PM2.5)"', np.log(HEADS + 1)),
        ('"PM2_5/2"', (HEADS + 1) / 2),
        ('"`2019` + x"', HEADS + X),
        ('"1"', Y),
    ],
)
def test_a_heading_that_is_a_number_is_a_column(read_inputs, value, expected):
    assert read_inputs(YEARS, f"columns.value = {value}").sensors.values == pytest.approx(expected)


@pytest.mark.parametrize("value", ["x/2019", "log(2)"])
def test_a_number_that_may_be_a_column_is_a_question(read_inputs, value):
    with pytest.raises(InputError, match="could be a number or the column of that name"):
        read_inputs(YEARS, f'columns.value = "{value}"')


@pytest.mark.parametrize("value", ["2020-2018", "`2020` - 2018", "(2021 + 2020)/2"])
def test_a_year_that_the_table_lacks_is_not_a_number(read_inputs, value):
    with pytest.raises(InputError, match=r"20(18|21) looks like a column"):
        read_inputs(YEARS, f'columns.value = "{value}"')
    found = read_inputs(YEARS, 'columns.value = "1000*2019 - 2018e0"')
    assert found.sensors.values == pytest.approx(1000 * HEADS - 2018)


@pytest.mark.parametrize(
    ("x", "unit"), [pytest.param("east", 1, marks=pytest.mark.parallel), ("(east - 5)/1000", 1000)]
)
def test_a_trend_of_the_coordinates_columns_is_known_everywhere(read_inputs, folder, x, unit):
    write(folder / "at.csv", "x,y\n2,3\n")
    found = read_inputs(
        {"east": X, "north (m)": Y, "value": HEADS},
        f'columns = {{x = "{x}", y = "north"}}',
        prior=PRIOR.replace('"1"', '"1", "east", "north**2"'),
        output='points = "at.csv"',
    )
    expected = [1, 2 if unit == 1 else 2005, 9]
    assert found.targets.covariates[0] == pytest.approx(expected)
    assert found.targets_at(np.array([[2.0, 3.0]]), str).covariates[0] == pytest.approx(expected)


def test_a_year_in_a_trend_is_a_column_in_every_table(read_inputs, folder):
    keys = {"keys": "columns.value = 2019", "prior": PRIOR.replace('"1"', '1, 2020, "x**2"')}
    expected = np.column_stack([np.ones(COUNT), 3 * HEADS, X**2])
    assert read_inputs(YEARS, **keys).sensors.covariates == pytest.approx(expected)
    write(folder / "at.csv", "x,y\n1,2\n")
    with pytest.raises(InputError, match=r"at\.csv: no column is named '2020'"):
        read_inputs(YEARS, **keys, output='points = "at.csv"')


def test_a_header_of_years_is_not_lost_between_a_title_and_units(read_inputs):
    text = "Rain,by,year\neast,north,2019,2020\nm,m,mm,mm\n1,2,3,4\n5,6,7,8\n"
    found = read_inputs(text, 'columns = {x = "east", y = "north", value = "2020"}')
    assert found.sensors.values.tolist() == [4, 8]


@pytest.mark.parametrize(
    ("heading", "labels"),
    [
        *((name, SHUFFLED) for name in ("id", "ID", "No.", "index", "FID", "OBJECTID", "station")),
        *((name, SHUFFLED) for name in ("Well no", "StationID", "Unnamed: 0", "#", "")),
        ("k", np.arange(COUNT)),
    ],
)
def test_labels_are_not_values(read_inputs, heading, labels):
    found = read_inputs({heading: labels, "x": X, "y": Y, "z": HEADS})
    assert (found.dimension, found.sensors.roles["value"]) == (2, "z")


@pytest.mark.parametrize(
    ("heading", "numbers", "doubt"),
    [
        ("Messstelle", SHUFFLED, "labels"),
        ("well", SHUFFLED / 10, "labels"),
        ("t", HEADS, "times"),
        ("Year", X % 3 + 2000, "times"),
        ("std_err (m)", HEADS / 50, "errors"),
    ],
)
def test_a_lone_column_that_looks_like_no_values_is_a_question(
    read_inputs, heading, numbers, doubt
):
    columns = {heading: numbers, "x": X, "y": Y, "z": HEADS}
    with pytest.raises(InputError, match=f'looks like {doubt}.*value = "z"'):
        read_inputs(columns)
    assert read_inputs(columns, f'columns.value = "{heading}"').dimension == 3


def test_numbered_places_without_values_are_not_a_profile(read_inputs):
    with pytest.raises(InputError, match=r'looks like labels.*value = "y"'):
        read_inputs({"id": SHUFFLED, "x": X, "y": Y})


@pytest.mark.parametrize("heading", ["T", "NO2", "count", "rain per day", "drought index"])
def test_measurements_with_such_names_are_values(read_inputs, heading):
    found = read_inputs({"id": SHUFFLED, "x": X, "y": Y, heading: HEADS.round()})
    assert found.sensors.roles["value"] == heading


@pytest.mark.parametrize("column", ["x", "h", "sd", "d"])
def test_codes_are_skipped_in_every_column_and_inside_expressions(read_inputs, column):
    codes = [-9999, -999, -999.25, -99999, 9999, 1e31, 1e30, -3.4028235e38, 9.96921e36, -32768]
    codes += [float(np.float32(-999.9)), 65535, 1e20, 1.70141e38]
    columns = {"x": X, "y": Y, "h": HEADS, "sd": HEADS / 20, "d": Y / 3}
    columns[column] = changed(columns[column], slice(len(codes)), codes)
    keys = 'columns = {x = "x/1000", value = "log(h)"}'
    found = read_inputs(columns, keys, prior=PRIOR.replace('"1"', '"sqrt(d)"'))
    assert found.sensors.skipped == tuple(range(2, 2 + len(codes)))
    assert found.sensors.values == pytest.approx(np.log(HEADS[len(codes) :]))
    assert found.sensors.label(0).endswith(f"line {2 + len(codes)}")


@pytest.mark.parametrize(
    ("values", "keys", "skipped", "words"),
    [
        (changed(-50 * HEADS, 0, -999), "", (), "line 2: -999 in 'value' is taken as a real"),
        (changed(-50 * HEADS, 0, -999), "missing = -999", (2,), "code -999"),
        (changed(-50 * HEADS, [0, 1, 2, 3], -999), "", (2, 3, 4, 5), "code -999"),
        (changed(500 * HEADS, 0, -999), "", (2,), "code -999"),
        (changed(HEADS, 0, -99.9), "", (2,), "code -99.9"),
        (changed(5 * HEADS, 0, 99), "", (), ""),
        (changed(HEADS, 0, -9999), "missing = []", (), ""),
        (changed(HEADS, [0, 1], [-1, -9999]), "missing = [-1]", (2, 3), "code -1"),
        (changed(HEADS, slice(35), 1e30), "", tuple(range(2, 37)), "code 1e+30"),
        (10**HEADS, "", (), ""),
    ],
)
def test_a_code_is_told_from_a_real_number(read_inputs, values, keys, skipped, words):
    found = read_inputs({"x": X, "y": Y, "value": values}, keys)
    assert found.sensors.skipped == skipped
    assert words in found.said if words else not found.said


@pytest.mark.parametrize("column", ["value", "d"])
@pytest.mark.parametrize(
    "codes",
    [
        [-9999, -9998, -9997],
        [997, 998, 999] * 4,
        [97, 98, 99],
        [-3276.8] * 13,
        [1e15] * 13,
        [-1000, -1000, 5000, 5000],
    ],
)
def test_neighbouring_and_unlisted_codes_are_skipped(read_inputs, column, codes):
    columns = {"x": X, "y": Y, "value": HEADS, "d": HEADS[::-1]}
    columns[column] = changed(columns[column], slice(len(codes)), codes)
    found = read_inputs(columns, prior=PRIOR.replace('"1"', '"d"'))
    assert found.sensors.skipped == tuple(range(2, 2 + len(codes)))


@pytest.mark.parametrize("number", [1e15, -3276.8, -1000, 71000])
def test_one_absurd_covariate_is_skipped(read_inputs, number):
    columns = {"x": X, "y": Y, "value": HEADS, "d": changed(450 + 0.6 * X, 7, number)}
    assert read_inputs(columns, prior=PRIOR.replace('"1"', '"d"')).sensors.skipped == (9,)


def test_a_covariate_with_a_heavy_tail_is_kept(read_inputs):
    columns = {"x": X, "y": Y, "value": HEADS, "d": changed(np.exp(X / 200), 7, 900)}
    assert read_inputs(columns, prior=PRIOR.replace('"1"', '"log(d)"')).said == ""


@pytest.mark.parametrize(
    "columns",
    [
        {"value": 997 + np.arange(COUNT) % 4},
        {"value": np.where(X < 500, HEADS, 200 + HEADS.round())},
        {"value": np.where(X < 500, 0, 5 * HEADS - 50)},
        {"value": np.exp(-((np.arange(COUNT) - 19.5) ** 2) / 3)},
        {"value": HEADS, "sd": np.where(X < 200, 50, HEADS / 100)},
    ],
)
def test_real_numbers_that_repeat_are_no_codes(read_inputs, columns):
    assert read_inputs({"x": X, "y": Y} | columns).said == ""


def test_a_number_far_outside_a_grid_is_named_or_refused(folder):
    x, y = (each.ravel() for each in np.meshgrid(*[np.linspace(0, 1, 6)] * 2))
    space = bf.Space(box_mesh([5, 5])).V
    write_csv(folder / "grid.csv", x=x, y=y, value=changed(5 + x + np.sin(y), 7, -3276.8))
    with pytest.raises(InputError, match=r"no value for the node.*-3276\.8 in 'value': line 9"):
        read_field(folder / "grid.csv", space)
    write_csv(folder / "grid.csv", x=x, y=y, value=changed(5 + x + np.sin(y), 7, 20))
    with pytest.warns(ModelWarning, match="line 9: 20 .* far outside all the others"):
        read_field(folder / "grid.csv", space)


def test_output_points_are_judged_beside_the_sensors(read_inputs, folder):
    write_csv(folder / "at.csv", x=[100, 110, 999, 120], y=[1, 2, 3, 4], d=[600, 700, 999, -9999])
    columns = {"x": X, "y": Y, "value": HEADS, "d": 500 + Y}
    found = read_inputs(columns, prior=PRIOR.replace('"1"', '"d"'), output='points = "at.csv"')
    assert found.targets.covariates.ravel().tolist() == [600, 700, 999]


def test_a_coordinate_that_equals_a_code_among_its_like_stays(read_inputs):
    columns = {"x": changed(10 * X, 0, 9999), "y": changed(Y, [1, 2, 3], 0), "value": HEADS}
    assert read_inputs(columns, "missing = [0]").said == ""


@pytest.mark.parallel
@pytest.mark.parametrize("suffix", [".csv", ".vtu", ".xdmf"])
def test_a_code_in_a_field_leaves_a_gap(folder, suffix):
    x, y = (each.ravel() for each in np.meshgrid([0, 0.5, 1], [0, 1]))
    path, values = folder / f"field{suffix}", changed(5 + x + y, 5, -9999)
    if suffix == ".csv":
        write_csv(path, x=x, y=y, value=values)
    else:
        cells = [("quad", [[0, 1, 4, 3], [1, 2, 5, 4]])]
        grid = meshio.Mesh(np.column_stack([x, y, 0 * x]), cells, {"u": values})
        on_root(WORLD, lambda: grid.write(path))
    whole = bf.Space(box_mesh([4, 3])).V
    with pytest.raises(InputError, match=r"no value for the node.*-9999"):
        read_field(path, whole)
    as_it_is = read_field(path, whole, missing=[]).x.array
    assert WORLD.allreduce(as_it_is.min(), op=min) == pytest.approx(-9999)
    part = bf.Space(box_mesh([3, 3], [[0, 0], [0.4, 1]])).V
    with pytest.warns(ModelWarning, match="-9999"):
        field = read_field(path, part)
    assert field.x.array == pytest.approx(5 + part.tabulate_dof_coordinates().sum(axis=1))


def test_copied_rows_do_not_change_a_fit(run):
    fitted = {"prior": PRIOR.replace("3.4", '"fit"'), "noise": 'sd = "fit"'}
    once, with_copies = (
        run({"name": np.arange(len(rows)), "x": X[rows], "y": Y[rows], "h": HEADS[rows]}, **fitted)
        for rows in ([*range(COUNT)], [*range(COUNT), *range(6)])
    )
    assert with_copies["fitted"]["noise_sd"] == pytest.approx(once["fitted"]["noise_sd"], rel=1e-6)


@pytest.mark.parallel
def test_replicates_stay_and_a_correlation_matrix_stays_in_step(read_inputs, folder):
    text = "x,y,value\n0,0,1.5\n0,0,1.5\n0,0,2.7\n1,0,-9999\n1,1,1.5\n"
    matrix = 0.5 ** np.abs(np.subtract.outer(range(5), range(5)))
    write(folder / "r.csv", "\n".join(",".join(map(str, row)) for row in matrix))
    found = read_inputs(text, noise='sd = 1\ncorrelation_matrix = "r.csv"')
    assert found.sensors.rows.tolist() == [2, 4, 6]
    assert found.correlation_of("sensors") == pytest.approx(matrix[::2, ::2])
    assert read_inputs(text, "replicates = true").sensors.rows.tolist() == [2, 3, 4, 6]


@pytest.mark.parametrize("count", [1, COUNT])
@pytest.mark.parametrize("columns", [[0, 1], [2], [0, 1, 2]])
@pytest.mark.parametrize("rounded", [np.float32, lambda numbers: numbers.round(1)])
def test_a_copy_that_differs_by_rounding_counts_once(read_inputs, count, columns, rounded):
    rows = np.column_stack([PLACES + UTM + 0.37, HEADS + 0.003])
    copies = rows[:count].copy()
    copies[:, columns] = rounded(copies[:, columns])
    table = dict(zip(("east", "y", "h"), np.vstack([rows, copies]).T, strict=True))
    found = read_inputs(table, 'columns = {x = "east - 512000", value = "log(h)"}')
    assert found.sensors.rows.tolist() == list(range(2, 2 + COUNT))
    assert "up to rounding: line 42" in found.said


@pytest.mark.parametrize(("noise", "decimals"), [(0.05, 12), (0.002, 12), (0.2, 5)])
def test_replicates_far_from_zero_are_no_copies(read_inputs, noise, decimals):
    rows = np.repeat(range(COUNT), 3)
    values = 1e6 + HEADS[rows] + noise * np.random.default_rng(1).normal(size=len(rows))
    found = read_inputs({"x": X[rows], "y": Y[rows], "value": values.round(decimals)})
    assert found.said == ""
    assert len(found.sensors.rows) == len(rows)


def test_equal_readings_down_a_borehole_are_no_copies(read_inputs):
    rows, z = np.repeat(range(COUNT), 10), np.tile(np.arange(10) / 10, COUNT)
    assert read_inputs({"x": X[rows], "y": Y[rows], "z": z, "value": HEADS[rows]}).said == ""


@pytest.mark.parametrize("visits", [2, 12])
def test_several_times_are_named_although_the_positions_scatter(read_inputs, visits):
    rng, rows = np.random.default_rng(2), np.tile(range(COUNT), visits)
    columns = {"month": np.repeat(range(visits), COUNT), "value": rng.normal(size=len(rows))}
    x, y = (PLACES[rows] + rng.normal(0, 1.5, (len(rows), 2))).round(1).T
    assert "read at several times" in read_inputs(columns | {"x": x, "y": y}).said
    x, y = rng.uniform(0, 1000, (2, len(rows)))
    assert read_inputs(columns | {"x": x, "y": y}).said == ""


def test_rounded_replicates_that_agree_by_chance_stay(read_inputs):
    rows = np.repeat(range(COUNT), 3)
    values = (HEADS[rows] + 0.8 * np.random.default_rng(1).normal(size=len(rows))).round()
    found = read_inputs({"x": X[rows], "y": Y[rows], "value": values})
    assert found.sensors.skipped == ()
    assert "are kept as a replicate" in found.said


@pytest.mark.parametrize(
    ("heading", "entries"),
    [
        ("t", [10, 20]),
        ("Time (s)", [0.5, 1]),
        ("sample_date", ["May", "June"]),
        ("when", ["2024-05-01", "2024-06-01"]),
        ("depth", [1, 2]),
    ],
)
def test_several_times_at_one_place_are_named(read_inputs, heading, entries):
    columns = {"x": np.tile(X, 2), "y": np.tile(Y, 2), "value": np.append(HEADS, HEADS + 1)}
    said = read_inputs(columns | {heading: np.repeat(entries, COUNT)}).said
    assert f"as column {heading!r} shows on lines 2 and 42" in said
    assert read_inputs(columns | {heading: np.tile(entries, COUNT)}).said == ""


@pytest.mark.parallel
@pytest.mark.parametrize("stray", [[5_403_500, 512_500], [512_500, 540_350], [51_250, 5_403_500]])
def test_a_stray_that_would_ruin_the_mesh_is_refused(refusal, stray):
    x, y = changed(PLACES + UTM, 7, stray).T
    assert f"wells.csv, line 9 at {tuple(stray)}: far" in refusal({"x": x, "y": y, "value": HEADS})


def test_a_stray_output_point_is_refused(refusal):
    columns = {"x": X + UTM[0], "y": Y + UTM[1], "value": HEADS}
    assert "output.points, entry 1 at (300, 300)" in refusal(
        columns, output="points = [[300, 300]]"
    )


def test_a_stray_that_the_mesh_can_hold_is_named_and_used(run):
    places = changed(PLACES, 7, [5120, 400])
    summary = run({"x": places[:, 0], "y": places[:, 1], "value": HEADS})
    assert summary["points"]["state_mean"] == pytest.approx(kriged(places, HEADS), abs=0.1)
    assert any("line 9 at (5120, 400): far" in line for line in summary["warnings"])


def test_stray_sensors_are_named_once(run):
    x, y = np.vstack([500 + PLACES[:37] / 50, [[805, 808], [515, 286], [54, 383]]]).T
    said = run({"x": x, "y": y, "value": HEADS})["warnings"]
    assert sum("far from the other points" in line for line in said) == 1


def test_a_dense_cluster_in_a_wide_network_is_no_stray(read_inputs):
    places = np.vstack([500 + PLACES[:25] / 100, PLACES[25:]])
    assert read_inputs({"x": places[:, 0], "y": places[:, 1], "value": HEADS}).said == ""


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("headings", "saved", "columns", "mesh", "unit"),
    [
        ("east,north", 1, 'x = "east", y = "north"', "", 1),
        ("x,y", 1, 'x = "east", y = "north"', "", 1),
        ("x,y", 1, 'x = "x/1000", y = "y/1000"', "", 1e-3),
        ("x,y", 1e-3, 'x = "x/1000", y = "y/1000"', "", 1e-3),
        ("a,b", 1, 'x = "x/1000", y = "y/1000"', 'columns = {x = "a/1e3", y = "b/1e3"}', 1e-3),
    ],
)
def test_the_outline_is_read_like_the_sensors(
    read_inputs, folder, headings, saved, columns, mesh, unit
):
    write_csv(folder / "site.csv", **dict(zip(headings.split(","), saved * SITE.T, strict=True)))
    table = {"x": X, "y": Y, "east": X, "north": Y, "value": HEADS}
    found = read_inputs(table, f"columns = {{{columns}}}", mesh=f'outline = "site.csv"\n{mesh}')
    with warnings.catch_warnings(action="error"):
        assert read_outline(found.file, WORLD).points == pytest.approx(unit * SITE)


def test_an_outline_without_sensors_is_named(run, folder):
    write_csv(folder / "site.csv", x=SITE[:, 0] + 1200, y=SITE[:, 1])
    summary = run({"x": X, "y": Y, "value": HEADS}, mesh='outline = "site.csv"')
    assert any("no sensor lies inside the outline" in line for line in summary["warnings"])


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("site", "words"),
    [
        ("x,y\n20,20\n980,20\n500,980\n", "set a mesh.padding"),
        ("x,y\n2000,0\n3000,0\n2500,980\n", "no sensor lies inside the outline"),
        ("x,y,part\n0,9,1\n0,0,1\n6,0,1\n5,0,2\n9,0,2\n9,9,2\n", "ring 2 of the outline crosses"),
        ("x,y\n0,0\n900,0\nNA,NA\n0,900\n", "line 4: a vertex is missing"),
        ("x,y\n0,0\n900,0\n-9999,500\n0,900\n", "line 4: a vertex is missing"),
        ("lon,lat\n0,0\n9,0\n9,9\n", "are not lengths"),
    ],
)
def test_an_outline_that_cannot_serve_is_refused(refusal, folder, site, words):
    write(folder / "site.csv", site)
    columns = {"x": X, "y": Y, "value": HEADS}
    assert words in refusal(columns, mesh='outline = "site.csv"\nsize = 200')


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ("longitude,latitude", 'columns = {x = "longitude", y = "latitude"}'),
        ("LON,LAT", ""),
        ("Lng,Lat", 'columns = {x = "lng - 360", y = "-lat"}'),
        ("long,lat", 'columns = {x = "23*long", y = "lat"}'),
        ("decimalLongitude,decimalLatitude", ""),
        ("Laengengrad,Breitengrad", 'columns = {x = "Laengengrad", y = "Breitengrad"}'),
        ("LÄNGE,BREITE", ""),
        ("L\N{REPLACEMENT CHARACTER}nge,Breite", ""),
        ("longitudine,latitudine", ""),
        ("długość geogr.,szerokość geogr.", ""),
        ("Долгота,Широта", ""),
        ("x (°E),y (°N)", ""),
        ("X [deg],Y [deg]", ""),
        ("x,y", ""),
    ],
)
def test_degrees_are_not_lengths_unless_the_user_says_so(read_inputs, header, keys):
    units = "degrees_east,degrees_north,K\n" * (header == "x,y")
    text = f"{header},h\n{units}13.1,78.7,1\n13.5,78.1,2\n19.7,79.2,3\n"
    if keys or header[0] in "xX":
        with pytest.raises(InputError, match=r"are not lengths.*data\.plane = true"):
            read_inputs(text, keys)
    else:
        found = read_inputs(text, keys)
        assert (found.globe.latitude, found.said) == (pytest.approx(78.7, abs=0.1), "")
    plane = read_inputs(text, f"{keys}\nplane = true")
    assert (plane.sensors.points.shape, plane.globe) == ((3, 2), None)


@pytest.mark.parametrize("scale", [1, 0.01])
def test_the_length_and_width_of_a_part_are_not_degrees(read_inputs, scale):
    columns = {"Länge": scale * X, "Breite": scale * Y, "value": HEADS}
    assert read_inputs(columns, 'columns = {x = "Länge", y = "Breite"}').said == ""


def test_columns_in_different_units_are_named(read_inputs):
    columns = {"x (km)": X, "y (km)": Y, "z [m]": X * Y, "h": HEADS, "sd (%)": HEADS}
    said = read_inputs(columns).said
    assert "y is in km, z is in m" in said
    assert "sd is in %" in said
    keys = 'columns = {z = "z/1000", value = "h", sd = "h*sd/100"}'
    assert read_inputs(columns, keys).said == ""


def test_degrees_that_are_converted_or_unused_do_no_harm(read_inputs):
    columns = {"x": X, "y": Y, "lon": 13 + X / 23e3, "lat": 78 + Y / 111e3, "value": HEADS}
    assert read_inputs(columns).sensors.points == pytest.approx(PLACES)
    converted = read_inputs(columns, 'columns = {x = "23e3*(lon - 13)", y = "111e3*(lat - 78)"}')
    assert converted.sensors.points == pytest.approx(PLACES)
    with pytest.raises(InputError, match="are not lengths"):
        read_inputs(columns | {"x": columns["lon"], "y": columns["lat"]})


@pytest.mark.parametrize("count", [2, 3])
def test_too_few_readings_for_a_fit_are_refused(refusal, count):
    columns = {"x": X[:count], "y": Y[:count], "value": HEADS[:count]}
    fitted = {"prior": 'range = "fit"\nsd = "fit"\ntrend = ["1"]', "noise": 'sd = "fit"'}
    assert f"{count} reading(s) are too few to fit" in refusal(columns, **fitted)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        *(("meuse/meuse.csv", f'value = "{name}"') for name in ("zinc", "lead", "copper", "elev")),
        ("sic2004/test_808.csv", 'value = "dayx"'),
        ("sic2004/test_808.csv", 'value = "joker"'),
        ("wolfcamp/wells.csv", 'value = "anomaly"'),
        ("pcod/pcod_2011.csv", 'value = "density"'),
        ("spdetoy/spdetoy_data.csv", 'x = "s1", y = "s2"'),
        ("aristoff_bangerth/measurements.csv", ""),
    ],
)
def test_public_data_raise_no_alarm(read_inputs, shared_data, name, columns):
    found = read_inputs((shared_data / "data" / name).read_text(), f"columns = {{{columns}}}")
    assert (found.said, found.dimension) == ("", 2)
