import numpy as np
import pytest
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.io.tables import read_points, read_table
from bayes_fem.parallel import on_root

WORLD = MPI.COMM_WORLD


@pytest.fixture
def read(shared_tmp_path):
    def write_and_read(content, columns=None, dim=2, values=True):
        path = shared_tmp_path / "wells.csv"
        data = content if isinstance(content, bytes) else content.encode()
        on_root(WORLD, lambda: path.write_bytes(data))
        return read_points(path, WORLD, dim, columns, values=values)

    return write_and_read


SAME_TABLE = {
    "clean": "x,y,value\n0.5,1,1234.5\n2,0.25,-3\n",
    "excel": "\ufeffX,Y,Value\r\n0.5,1,1234.5\r\n2,0.25,-3\r\n,,\r\n",
    "decimal comma": "x;y;value\n0,5;1;1234,5\n2;0,25;-3\n",
    "german groups": "sep=;\nx;y;value\n0,5;1;1.234,5\n2;0,25;-3\n",
    "french groups": "x\ty\tvalue\n0,5\t1\t1\u202f234,5\n2\t0,25\t−3\n",
    "english groups": 'x,y,value\n0.5,1,"1,234.5"\n2,0.25,-3\n',
    "write.csv": '"","x","y","head"\n"1",0.5,1,1234.5\n"2",2,0.25,-3\n',
    "write.table": '"x" "y" "head"\n"1" 0.5 1 1234.5\n"2" 2 0.25 -3\n',
    "savetxt": "# made in 2024\n# x y value\n5e-01 1e+00 1.2345e+03\n2e+00 2.5e-01 -3e+00\n",
    "aligned": "  x     y   value\n0.5     1  1234.5\n  2  0.25      -3  \n",
    "title": "Survey of 2024,,\n\nx,y,value\n\n0.5,1,1234.5\n2,0.25,-3\nSource: us,,\n",
    "units": "x (m),y [m],head\nm,m,ft\n0.5,1,1234.5\n2,0.25,-3\n",
    "total": "id,x,y,head\nA,0.5,1,1234.5\n#2 b,2,0.25,-3\nTotal,2.5,1.25,1231.5\n",
    "labels": "id, y, x, head, on\nB 2, 1, 0.5, 1234.5, 1.2.2024\nC, 0.25, 2, -3, 3.2.2024\n",
    "latin-1": 'x,y,head,note\n0.5,1,1234.5,"Müller;\na,b"\n2,0.25,-3\n'.encode("latin-1"),
    "z as value": "x,y,z\n0.5,1,1234.5\n2,0.25,-3\n",
    "z as padding": "x,y,z,u\n0.5,1,0,1234.5\n2,0.25,0,-3\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_ordinary_forms_give_the_same_points(read, form):
    table = read(SAME_TABLE[form])
    assert table.points.tolist() == [[0.5, 1], [2, 0.25]]
    assert table.values.tolist() == [1234.5, -3]
    assert table.sd is None
    assert table.skipped == ()


@pytest.mark.parallel
@pytest.mark.filterwarnings("ignore:.*skipped 2 row")
def test_missing_entries_are_skipped_by_line(read):
    text = "Wells\nE,N,h,err,dist\n1,2,3,.1,7\n\n1,2,NA,.1,8\n,2,3,.1,9\n1,2,4,.2,10\n"
    table = read(text, {"x": "e", "y": "N", "value": "h", "sd": "err"})
    assert table.points.tolist() == [[1, 2], [1, 2]]
    assert (table.values.tolist(), table.sd.tolist()) == ([3, 4], [0.1, 0.2])
    assert (table.rows.tolist(), table.skipped) == ([3, 7], (5, 6))
    assert table.table.column("dist").tolist() == [7, 10]


def test_points_alone_ignore_the_other_columns(read):
    table = read("x,value,sd\n4500000.123456,?,0\n", dim=1, values=False)
    assert table.points.tolist() == [[4500000.123456]]
    assert table.values is None


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x;y;value\n1;2;1,234\n", 1.234),
        ("x;y;value\n1;2;1.234\n", 1.234),
        ("x\ty\tvalue\n0,5\t2\t1,234\n", 1.234),
        ('x,y,value\n0.5,2,"1,234"\n', 1234),
    ],
)
def test_the_rest_of_the_file_settles_three_digits_after_a_mark(read, text, value):
    assert read(text).values.tolist() == [value]


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("x,y,value\n", "no rows"),
        ("1,2,3,4\n4,5,6,7\n", "line 1: the numbers have no header"),
        (b"PK\x03\x04\x14\0\0\0", "UTF-8"),
        ("east,y,value\n1,2,3\n", "no column is named 'x'; the header has 'east'"),
        ("x,y,x,value\n1,2,3,4\n", "2 columns are named 'x'"),
        ("x,y,a,b\n1,2,3,4\n", "any of 'a', 'b'"),
        ("id,x,y,head\n1,1,2,3 m\n", "column 'head': '3 m' is not a number"),
        ("x,y\n1,2\n", "no column of values"),
        ("x,y,value\n1,2,NA\n", "no row has all"),
        ("x,y,value\n1,2,abc\n1,2,3\n1,2,3\n", "line 2, column 'value': 'abc' is not a number"),
        ("x,y,value\n1,2,1_0\n", "line 2.*not a number"),
        ("x,y,value\n1,2,3\n1,inf,3\n", "line 3.*not finite"),
        ("x,y,value,sd\n1,2,3,0\n", "line 2.*positive"),
        ("x,y,value\n1,2,3,5\n", "line 2: 4 cells"),
        ("x,y,value\n1,2,3\n1,2", "line 3: the row ends"),
        ('x,y,value,note\n1,2,3,"a\n4,5,6,b\n', "line 2: a quote"),
        ("x\ty\tvalue\n1\t2\t1,234\n", "line 2.*ambiguous"),
        ("x;y;value\n0,5;2;1.234\n", "line 2.*ambiguous"),
        ("x;y;value\n1;2;0,5\n1;2;1.234\n", "line 3.*decimal mark"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"wells\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"val": "h"}, "not a role"), ({"z": "h"}, "2D"), ({"value": "y"}, "both y and value")],
)
def test_bad_roles(read, columns, message):
    with pytest.raises(InputError, match=message):
        read("x,y,h\n1,2,3\n", columns)


@pytest.mark.parallel
def test_absent_file(shared_tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table(shared_tmp_path / "absent.csv", WORLD)


def test_wolfcamp_wells(shared_data):
    path = shared_data / "data/wolfcamp/wells.csv"
    table = read_points(path, WORLD, 2, {"value": "head"}, values=True)
    expected = np.loadtxt(path, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(np.column_stack([table.points, table.values]), expected[:, :3])
