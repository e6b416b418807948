"""Tables as spreadsheets, GSLIB and NumPy write them, and entries below a detection limit."""

import re
import zipfile

import numpy as np
import pytest
from mpi4py import MPI
from problem_files import solved, write_csv

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.tables import read_points

SELF = MPI.COMM_SELF
ROWS = [[512.25, 950, 1.234], [144, 949.5, 25.125], [312, 423, 1e-7]]


def text(separator):
    return "\n".join(separator.join(map(str, row)) for row in ROWS)


def numbers(path, **options):
    table = read_points(path, SELF, 2, values=True, **options)
    return np.column_stack([table.points, table.values]).tolist()


def test_unicode_text_with_decimal_commas(tmp_path):
    (tmp_path / "a.txt").write_text("x\ty\tvalue\n5094,6\t512,5\t3,25\n860,7\t192,9\t1,5", "utf-16")
    assert numbers(tmp_path / "a.txt") == [[5094.6, 512.5, 3.25], [860.7, 192.9, 1.5]]


def test_closing_rows_of_statistics_are_no_readings(tmp_path):
    labels = ["A", "B", "C", "Min", "Max", "Std. dev."]
    rows = [",".join([label, *map(str, row)]) for label, row in zip(labels, ROWS * 2, strict=True)]
    (tmp_path / "a.csv").write_text(
        "\n".join(["id,x,y,value", *rows, "<0.5: below the detection limit"])
    )
    with pytest.warns(ModelWarning, match="left out as statistics"):
        assert numbers(tmp_path / "a.csv") == ROWS


def write_workbook(path, sheets, merged=(), hidden=()):
    """A sheet is a list of rows. A tuple is a date, by its number of days."""
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def cell(place, entry):
        if isinstance(entry, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{entry}</t></is></c>'
        style, number = (1, entry[0]) if isinstance(entry, tuple) else (0, entry)
        return "" if entry is None else f'<c r="{place}" s="{style}"><v>{number}</v></c>'

    with zipfile.ZipFile(path, "w") as file:
        listed = related = ""
        for n, (name, rows) in enumerate(sheets.items()):
            state = "hidden" if name in hidden else "visible"
            listed += f'<sheet name="{name}" sheetId="{n + 1}" state="{state}" r:id="r{n}"/>'
            related += (
                f'<Relationship Id="r{n}" Type="{links}/worksheet" Target="worksheets/{n}.xml"/>'
            )
            cells = [
                "".join(cell(f"{chr(65 + j)}{i}", x) for j, x in enumerate(row))
                for i, row in enumerate(rows, 1)
            ]
            body = "".join(f'<row r="{i}">{row}</row>' for i, row in enumerate(cells, 1))
            spans = "".join(f'<mergeCell ref="{each}"/>' for each in merged)
            body = f"<sheetData>{body}</sheetData><mergeCells>{spans}</mergeCells>"
            file.writestr(f"xl/worksheets/{n}.xml", f"<worksheet {space}>{body}</worksheet>")
        book = f'<workbook {space} xmlns:r="{links}"><sheets>{listed}</sheets></workbook>'
        file.writestr("xl/workbook.xml", book)
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{related}</Relationships>")
        top = f'<Relationship Id="r" Type="{links}/officeDocument" Target="xl/workbook.xml"/>'
        file.writestr("_rels/.rels", f"<Relationships>{top}</Relationships>")
        styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs>'
        file.writestr("xl/styles.xml", f"<styleSheet {space}>{styles}</styleSheet>")
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", ("x\ty\tµ\n" + text("\t")).replace("\n", "\r\n").encode("utf-16")),
        ("a.dat", "Survey 7 of 2019\n3\nX\nY\nZinc in ppm\n" + text("  \t ")),
        ("a.xyz", "# from the survey of May\n" + text(" ")),
        ("a.xyz", text(",")),
        ("a.txt", "# x, y, value\n" + text(" ")),
        ("a.txt", "# x,y,value\n" + text("\t")),
        ("a.txt", "My own survey\n# x y value\n" + text(",")),
        ("a.txt", "x;y;top soil\n" + text(" ")),
        ("a.txt", "x y value\n" + text(" \t")),
    ],
    ids=range(9),
)
def test_text_in_other_layouts(tmp_path, name, content, recwarn):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert numbers(tmp_path / name) == ROWS
    assert not recwarn


def test_without_a_header_columns_go_by_position(tmp_path):
    (path := tmp_path / "a.csv").write_text("1,1,NA\n" + text(","))
    with pytest.warns(ModelWarning, match="line 1$"), pytest.warns(match="column3 as value"):
        assert numbers(path) == ROWS
    path.write_text(text(",7,"))
    with pytest.raises(InputError, match="no header"):
        numbers(path)
    assert numbers(path, columns={"x": "column1", "y": "column3", "value": "column5"}) == ROWS


def test_a_sheet_with_a_title_dates_and_merged_cells(tmp_path):
    rows = [
        [None, "Survey of 2019, all wells"],
        [],
        [None, "x", "y", "head\n(m)", "sampled"],
        [None, 512.25, 950, 1.234, (43466,)],
        [None, None, None, 1.5, (43467,)],
        [None, 144, 949.5, "25.125", (43468,)],
    ]
    sheets = {"Notes": [["Revision", 3]], "Wells": rows, "Old": ROWS, "Sheet3": []}
    path = write_workbook(tmp_path / "a.xlsx", sheets, ["B1:E1", "B4:B5", "C4:C5"], ["Old"])
    assert numbers(path) == [ROWS[0], [512.25, 950, 1.5], ROWS[1]]
    with pytest.raises(InputError, match="line 4, column 'sampled': '2019-01-01' is a date"):
        numbers(path, columns={"t": "sampled"}, timed=True)


def test_among_several_sheets_none_is_guessed(tmp_path):
    header = ["x", "y", "value"]
    path = write_workbook(
        tmp_path / "a#1.xlsx", {"May": [header, *ROWS], "June": [header, ROWS[0]]}
    )
    with pytest.raises(InputError, match=r"'May', 'June'; choose one, as in \"a#1.xlsx#May\""):
        numbers(path)
    assert numbers(f"{path}#june") == ROWS[:1]
    with pytest.raises(InputError, match="no sheet is named 'July'; it has 'May', 'June'"):
        numbers(f"{path}#July")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.kml", "<kml/>", "KML file; convert it: ogr2ogr -f GeoJSON a.geojson a.kml"),
        ("a.xlsx", "x,y,value", "cannot be read as a workbook"),
        ("a.csv", "x,y,As\n1,2,<0.5\n", "line 2, column 'As': '<0.5' is below a detection limit."),
        ("a.csv", "x,y,As\n1,2,ND\n1,3,ND\n1,4,2.5", "'ND' is below a detection limit that it"),
        ("a.csv", "x,y,As\n1,2,>100\n", "'>100' is above a limit"),
    ],
    ids=range(5),
)
def test_refusals_give_a_way_on(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        numbers(tmp_path / name)


def test_entries_below_a_limit_are_a_share_of_it(tmp_path):
    """However often they repeat and however far below the rest, they are no missing-value code."""
    values = ["< 0,5"] * 3 + [f"50,{n}" for n in range(30)]
    (path := tmp_path / "a.csv").write_text("x;y;As\n" + "".join(f"1;2;{x}\n" for x in values))
    with pytest.warns(ModelWarning, match="line 2, 3, 4: 3 of 33 entries"):
        assert [row[2] for row in numbers(path, below_limit=0.5)[:4]] == [0.25, 0.25, 0.25, 50]


def test_readings_that_round_to_a_code_are_kept(tmp_path):
    values = [1e7 + n / 100 for n in range(9)]
    (path := tmp_path / "a.csv").write_text("x,y,value\n" + "".join(f"1,2,{x}\n" for x in values))
    assert [row[2] for row in numbers(path)] == values


@pytest.mark.parallel
@pytest.mark.parametrize(("most", "likelihood"), [(1, "binomial"), (3, "poisson")])
def test_counts_get_a_hint(shared_tmp_path, monkeypatch, most, likelihood):
    monkeypatch.chdir(shared_tmp_path)
    x, y = np.random.default_rng(0).random((2, 24))
    write_csv(shared_tmp_path / "wells.csv", x=x, y=y, value=["<1", *np.arange(23) % (most + 1)])
    data = 'sensors = "wells.csv"\nbelow_limit = 0'
    summary = solved(shared_tmp_path, forward=None, noise="sd = 1", data=data)
    assert f'noise.likelihood = "{likelihood}"' in " ".join(summary["warnings"])
